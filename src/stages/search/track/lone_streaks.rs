//! Streaks that joined no tracklet: objects that crossed the field within a frame or two.

use std::cell::LazyCell;

use super::config::Config;
use super::frame_detections::FrameDetections;
use super::geometry::{LineSegment, along_and_across, heading};
use super::history::DetectionHistory;
use super::kalman::KalmanFilter;
use super::linked_detection::LinkedDetection;
use super::open_tracklets::OpenTracklets;
use super::tracklet::{MotionFit, Tracklet, TrackletCuts, to_track};
use super::vetting::TrackCandidate;
use crate::core::frame::{Detection, Shape, Track, TrackMethod, TrackPoint};
use crate::core::rejection::RejectionReason;
use crate::core::statistics::{median, quantile};
use crate::stages::common::motion::{advance, distance_squared};
use crate::stages::common::trajectory::unnumbered_track;

/// A tracklet explains streaks up to this many frames from one of its detections.
pub const EXPLAINED_FRAMES: u64 = 4;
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
const SAME_LINE: f64 = 3.0;

/// A streak, and why the streaks around it show it to be no object, if they do.
type LoneStreak = (LinkedDetection, Option<RejectionReason>);

fn snr(link: &LinkedDetection) -> f32 {
    link.point.detection.snr
}

/// Finds the streaks that stand alone.
pub struct LoneStreakSearch<'a> {
    /// The tracklets that are alive around that time.
    pub tracklets: &'a OpenTracklets,
    pub config: &'a Config,
    pub cuts: &'a TrackletCuts,
}

impl LoneStreakSearch<'_> {
    /// The candidates that the lone streaks of a frame make.
    ///
    /// One that goes on in the next frame is linked to that streak. Any other is a track of its two ends.
    pub fn candidates(&self, history: &mut DetectionHistory, serial: u64) -> Vec<TrackCandidate> {
        let lone = self.unexplained(history, serial);
        if lone.is_empty() {
            return Vec::new();
        }
        let mut later = self.unexplained(history, serial + 1);
        later.retain(|(_, excluded)| excluded.is_none());
        let candidate_of = |(first, excluded): LoneStreak| {
            let goes_on =
                |(second, _): &LoneStreak| excluded.is_none() && continues(&first, second, self.cuts);
            let (track, links) = match later.iter().position(goes_on).map(|next| later.remove(next)) {
                Some((second, _)) => {
                    history.claim(&second, second.reach);
                    (to_track(&[first, second], self.cuts.timing), vec![first, second])
                }
                None => (from_end_to_end(history.frame(serial)?, first.point.detection), vec![first]),
            };
            Some(TrackCandidate::of_streaks(track, links, excluded))
        };
        lone.into_iter().filter_map(candidate_of).collect()
    }

    /// The streaks of a frame that meet the options and are no part of another object, the most significant first.
    fn unexplained(&self, history: &DetectionHistory, serial: u64) -> Vec<LoneStreak> {
        let mut lone: Vec<LoneStreak> = Vec::new();
        let Some(frame) = history.frame(serial) else { return lone };
        let stray_level = LazyCell::new(|| self.stray_level(history, serial));
        let path = |open: &Tracklet| TrackedMotion::in_frame(&open.links, serial, frame.time);
        let paths = LazyCell::new(|| Vec::from_iter(self.tracklets.iter().filter_map(path)));
        let longest = self.cuts.speeds.fastest_streak * self.cuts.timing.interval;
        for streak in
            frame.free_streaks().filter(|streak| self.accepts_snr(streak) && self.accepts_length(streak))
        {
            let is_whole_of = |(other, excluded): &LoneStreak| {
                excluded.is_none()
                    && other.segment().is_in_line_with(&streak.segment(), SAME_LINE * other.width())
            };
            if lone.iter().any(is_whole_of) || paths.iter().any(|path| path.explains(&streak)) {
                continue;
            }
            let excluded = (is_banding(history, &streak, frame.shape).then_some(RejectionReason::Defect))
                .or_else(|| recurrence(history, &streak))
                .or_else(|| (snr(&streak) < *stray_level).then_some(RejectionReason::Noise))
                .or_else(|| (2.0 * streak.half_length > longest).then_some(RejectionReason::TooFast));
            lone.push((streak, excluded));
        }
        exclude_crowd(&mut lone);
        lone
    }

    fn accepts_snr(&self, streak: &LinkedDetection) -> bool {
        f64::from(snr(streak)) >= self.config.lone_streak_snr
    }

    /// A star sigma counts as at least a pixel.
    fn accepts_length(&self, streak: &LinkedDetection) -> bool {
        2.0 * streak.half_length >= self.config.lone_streak_length * streak.star_sigma.max(1.0)
    }

    /// The significance that noise reaches, to judge by the unclaimed streaks of the frames nearby.
    fn stray_level(&self, history: &DetectionHistory, serial: u64) -> f32 {
        let others = || history.frames_around(serial).filter(|frame| frame.serial != serial);
        let best = others().map(|frame| frame.free_streaks().next().map_or(0.0, |streak| snr(&streak)));
        let is_near_miss =
            |streak: &LinkedDetection| self.accepts_length(streak) && !self.accepts_snr(streak);
        let streaks = history.frames_around(serial).flat_map(FrameDetections::free_streaks);
        let mut near_misses: Vec<f32> = streaks.filter(is_near_miss).map(|streak| snr(&streak)).collect();
        near_misses.sort_by(|a, b| b.total_cmp(a));
        // The lower of two middle values, so that one other object in a short sequence is no pattern.
        let usual = quantile(best, 0.49).unwrap_or(0.0);
        (ABOVE_STRAYS * usual).max(ABOVE_NEAR_MISSES * near_misses.get(NEAR_MISSES - 1).unwrap_or(&0.0))
    }
}

/// Of a crowd of streaks, leaves only a train of satellites.
fn exclude_crowd(streaks: &mut [LoneStreak]) {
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

/// Whether `second` lies where the object that left `first` was heading.
fn continues(first: &LinkedDetection, second: &LinkedDetection, cuts: &TrackletCuts) -> bool {
    let (longer, shorter) =
        if first.half_length > second.half_length { (first, second) } else { (second, first) };
    cuts.is_within_reach(first, second)
        && longer.segment().is_in_line_with(&shorter.segment(), SAME_LINE * longer.width())
        && KalmanFilter::pair_evidence(first, second, cuts.timing) > 0.0
}

/// Whether a streak is an offset of a row or column: it fills one, or others nearby lie along theirs too.
fn is_banding(history: &DetectionHistory, streak: &LinkedDetection, shape: Shape) -> bool {
    /// The pixels by which such a streak's ends may differ across it.
    const SLANT: f32 = 2.0;
    let axis_of = |link: &LinkedDetection| {
        (0..2).find(|axis| 2.0 * link.point.detection.reach[1 - axis].abs() <= SLANT)
    };
    let Some(axis) = axis_of(streak) else { return false };
    let is_other_band = |other: &LinkedDetection| {
        axis_of(other).is_some()
            && ABOVE_STRAYS * snr(other) > snr(streak)
            && 2.0 * other.half_length >= streak.half_length
            && !streak.segment().is_in_line_with(&other.segment(), SAME_LINE * streak.width())
    };
    // A train of satellites may lie along the rows too, but within one frame.
    let others = history.frames_around(streak.serial).filter(|frame| frame.serial != streak.serial);
    2.0 * streak.half_length >= 0.9 * [shape.width, shape.height][axis] as f64
        || others.flat_map(FrameDetections::free_streaks).any(|other| is_other_band(&other))
}

/// Where a tracked object is in one frame, and where it is heading.
struct TrackedMotion {
    line: LineSegment,
    /// The width of its image, in pixels.
    width: f64,
}

impl TrackedMotion {
    /// `None` if the object was not detected around then.
    fn in_frame(links: &[LinkedDetection], serial: u64, time: f64) -> Option<Self> {
        let next = links.partition_point(|link| link.serial < serial);
        let nearby = &links[next.saturating_sub(6)..links.len().min(next + 6)];
        let nearest = nearby.iter().min_by_key(|link| link.serial.abs_diff(serial))?;
        (nearest.serial.abs_diff(serial) <= EXPLAINED_FRAMES).then(|| {
            let velocity = MotionFit::fit(nearby).motion.velocity;
            let line = LineSegment {
                middle: advance(nearest.position, velocity, time - nearest.time),
                reach: velocity,
            };
            Self { line, width: nearest.width() }
        })
    }

    /// Whether `streak` is a piece of the object, of its wake, or of its glare.
    fn explains(&self, streak: &LinkedDetection) -> bool {
        let width = SAME_LINE * self.width.max(streak.width());
        self.line.is_in_line_with(&streak.segment(), width)
            || distance_squared(self.line.middle, streak.position) <= (2.0 * width).powi(2)
    }
}

/// What a streak is if a nearby frame has one in the same place, among the stars or on the sensor.
fn recurrence(history: &DetectionHistory, streak: &LinkedDetection) -> Option<RejectionReason> {
    /// The share of half a streak's length by which its middle may slide. A mover's slides by 2.
    const SLIDE: f64 = 0.8;
    let covers = |one: LineSegment, other: LineSegment| {
        let [along, across] = one.offsets(other.middle);
        along <= SLIDE * one.half_length() && across <= SAME_LINE * streak.width()
    };
    let coincide = |a: LineSegment, b: LineSegment| {
        let (longer, shorter) = if a.half_length() > b.half_length() { (a, b) } else { (b, a) };
        covers(longer, shorter) && shorter.half_length() >= 0.25 * longer.half_length()
    };
    let on_sensor = |link: &LinkedDetection| LineSegment::on_sensor(&link.point.detection);
    let frames = history.frames_around(streak.serial);
    frames.flat_map(FrameDetections::streaks).filter(|other| other.serial != streak.serial).find_map(
        |other| {
            (coincide(streak.segment(), other.segment()).then_some(RejectionReason::Star))
                .or_else(|| coincide(on_sensor(streak), on_sensor(&other)).then_some(RejectionReason::Defect))
        },
    )
}

fn from_end_to_end(frame: &FrameDetections, streak: Detection) -> Track {
    let end = |[x, y]: [f32; 2]| -> TrackPoint { frame.point(Detection { x, y, reach: [0.0; 2], ..streak }) };
    let points = streak.ends().into_iter().flatten().map(end).collect();
    unnumbered_track(TrackMethod::Streak, points, [f64::NAN; 2], streak.snr.into())
}
