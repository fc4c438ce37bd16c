//! Judges a streak that joins no tracklet by the other streaks of its frame and of those nearby.

use super::super::config::Config;
use super::super::frame_detections::FrameDetections;
use super::super::geometry::{LineSegment, along_and_across, heading};
use super::super::history::DetectionHistory;
use super::super::linked_detection::LinkedDetection;
use crate::core::frame::Shape;
use crate::core::rejection::RejectionReason;
use crate::core::statistics::{median, quantile};

/// More lone streaks than this in one frame are trailed stars or the edges of clouds, unless they are a train.
const MAX_PER_FRAME: usize = 4;
/// A train's streaks are at least this many star sigmas long, and parallel to within this many radians.
const TRAIN_LENGTH: f64 = 50.0;
const TRAIN_ANGLE: f64 = 0.1;
/// Its best streak is at most this many times as significant as its median one. Stars differ far more.
const TRAIN_CONTRAST: f32 = 2.5;
/// A lone streak is this many times as significant as the best stray one of a usual frame. Gaussian noise
/// leaves none, but clipped or heavily compressed noise leaves some in every frame.
const ABOVE_STRAYS: f32 = 2.5;
/// Where this many streaks in the frames nearby only just fail, a lone one is this many times as significant
/// as those. The contours of a sky with few grey levels leave them, and so does a step in the gain.
const NEAR_MISSES: usize = 3;
const ABOVE_NEAR_MISSES: f32 = 1.5;
/// Streaks within this many of their own widths are on the same line.
pub const SAME_LINE: f64 = 3.0;

/// A streak, and why the streaks around it show it to be no object, if they do.
pub type LoneStreak = (LinkedDetection, Option<RejectionReason>);

pub fn snr(link: &LinkedDetection) -> f32 {
    link.point.detection.snr
}

pub fn is_strong(streak: &LinkedDetection, config: &Config) -> bool {
    f64::from(snr(streak)) >= config.lone_streak_snr
}

/// A star sigma counts as at least a pixel.
pub fn is_long(streak: &LinkedDetection, config: &Config) -> bool {
    2.0 * streak.half_length >= config.lone_streak_length * streak.star_sigma.max(1.0)
}

/// The significance that noise reaches, to judge by the unclaimed streaks of the frames nearby.
pub fn stray_level(history: &DetectionHistory, serial: u64, config: &Config) -> f32 {
    let others = || history.frames_around(serial).filter(|frame| frame.serial != serial);
    let best = others().map(|frame| {
        frame
            .free_streaks()
            .find(|streak| !crosses_field(streak, frame.shape))
            .map_or(0.0, |streak| snr(&streak))
    });
    let is_near_miss = |streak: &LinkedDetection| is_long(streak, config) && !is_strong(streak, config);
    let streaks = history.frames_around(serial).flat_map(FrameDetections::free_streaks);
    let mut near_misses: Vec<f32> = streaks.filter(is_near_miss).map(|streak| snr(&streak)).collect();
    near_misses.sort_by(|a, b| b.total_cmp(a));
    // The lower of two middle values, so that one other object in a short sequence is no pattern.
    let usual = quantile(best, 0.49).unwrap_or(0.0);
    (ABOVE_STRAYS * usual).max(ABOVE_NEAR_MISSES * near_misses.get(NEAR_MISSES - 1).unwrap_or(&0.0))
}

/// Of a crowd of streaks, leaves only a train of satellites.
pub fn exclude_crowd(streaks: &mut [LoneStreak]) {
    let mut crowd = Vec::from_iter(streaks.iter_mut().filter(|(_, excluded)| excluded.is_none()));
    if crowd.len() <= MAX_PER_FRAME {
        return;
    }
    let strongest = crowd[0].0;
    let is_in_train = |streak: &LinkedDetection| {
        let [_, across] = along_and_across(heading(streak.reach), heading(strongest.reach));
        across.abs() <= TRAIN_ANGLE && 2.0 * streak.half_length >= TRAIN_LENGTH * streak.star_sigma
    };
    let train =
        Vec::from_iter(crowd.iter().map(|lone| &lone.0).filter(|streak| is_in_train(streak)).map(snr));
    let is_train = 2 * train.len() > crowd.len()
        && median(train).is_some_and(|usual| snr(&strongest) <= TRAIN_CONTRAST * usual);
    for (streak, excluded) in &mut crowd {
        *excluded = (!is_train || !is_in_train(streak)).then_some(RejectionReason::Formation);
    }
}

/// What a streak is if it lies along a row or a column, or recurs.
pub fn recurring_artefact(
    history: &DetectionHistory,
    streak: &LinkedDetection,
    shape: Shape,
) -> Option<RejectionReason> {
    (is_banding(history, streak, shape).then_some(RejectionReason::Defect))
        .or_else(|| recurrence(history, streak, shape))
}

/// The sensor's axis along which a streak lies, if it does.
fn axis_of(streak: &LinkedDetection) -> Option<usize> {
    /// The pixels by which its ends may differ across that.
    const SLANT: f32 = 2.0;
    (0..2).find(|axis| 2.0 * streak.point.detection.reach[1 - axis].abs() <= SLANT)
}

/// Whether it is long and slanted, as a satellite's trail in a long exposure is and no artefact.
fn crosses_field(streak: &LinkedDetection, shape: Shape) -> bool {
    4.0 * streak.half_length >= shape.width.min(shape.height) as f64 && axis_of(streak).is_none()
}

/// Whether a streak is an offset of a row or column: it fills one, or others nearby lie along theirs too.
fn is_banding(history: &DetectionHistory, streak: &LinkedDetection, shape: Shape) -> bool {
    let Some(axis) = axis_of(streak) else { return false };
    let is_other_band = |other: &LinkedDetection| {
        axis_of(other) == Some(axis)
            && ABOVE_STRAYS * snr(other) > snr(streak)
            && 2.0 * other.half_length >= streak.half_length
            && !streak.segment().is_in_line_with(&other.segment(), SAME_LINE * streak.width())
    };
    // A train of satellites may lie along the rows too, but within one frame.
    let others = history.frames_around(streak.serial).filter(|frame| frame.serial != streak.serial);
    2.0 * streak.half_length >= 0.9 * [shape.width, shape.height][axis] as f64
        || others.flat_map(FrameDetections::free_streaks).any(|other| is_other_band(&other))
}

/// What a streak is if a nearby frame has one in the same place, among the stars or on the sensor.
fn recurrence(history: &DetectionHistory, streak: &LinkedDetection, shape: Shape) -> Option<RejectionReason> {
    /// The share of half a streak's length by which its middle may slide. A mover's slides by 2.
    const SLIDE: f64 = 0.8;
    let covers = |one: LineSegment, other: LineSegment| {
        let [along, across] = one.offsets(other.middle);
        along <= SLIDE * one.half_length() && across <= SAME_LINE * streak.width()
    };
    // Trails across the field meet by chance, and those of a train share a path.
    let crosses_field = crosses_field(streak, shape);
    let coincide = |a: LineSegment, b: LineSegment| {
        let (longer, shorter) = if a.half_length() > b.half_length() { (a, b) } else { (b, a) };
        covers(longer, shorter)
            && shorter.half_length() >= 0.25 * longer.half_length()
            && (!crosses_field || longer.is_in_line_with(&shorter, SAME_LINE * streak.width()))
    };
    let on_sensor = |link: &LinkedDetection| LineSegment::on_sensor(&link.point.detection);
    let reason = |other: LinkedDetection| {
        (coincide(streak.segment(), other.segment()).then_some(RejectionReason::Star))
            .or_else(|| coincide(on_sensor(streak), on_sensor(&other)).then_some(RejectionReason::Defect))
    };
    let others = || history.frames_around(streak.serial).filter(|frame| frame.serial != streak.serial);
    let allowed = if crosses_field { others().count() / 8 } else { 0 };
    others().filter_map(|frame| frame.streaks().find_map(reason)).nth(allowed)
}
