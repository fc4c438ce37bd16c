//! Streaks that joined no tracklet: objects that crossed the field within a frame or two.

use std::cell::LazyCell;

use super::clutter::is_streak_occupied;
use super::config::Config;
use super::frame_detections::FrameDetections;
use super::geometry::LineSegment;
use super::history::DetectionHistory;
use super::kalman::KalmanFilter;
use super::linked_detection::LinkedDetection;
use super::open_tracklets::OpenTracklets;
use super::tracklet::{Tracklet, TrackletCuts, to_track, velocity_of};
use super::vetting::TrackCandidate;
use super::vetting::streaks::{
    LoneStreak, SAME_LINE, exclude_crowd, is_long, is_strong, recurring_artefact, snr, stray_level,
};
use crate::core::frame::{Detection, Track, TrackMethod, TrackPoint};
use crate::core::rejection::RejectionReason;
use crate::stages::common::motion::{advance, distance_squared};
use crate::stages::common::trajectory::unnumbered_track;

/// A tracklet explains streaks up to this many frames from one of its detections.
pub const EXPLAINED_FRAMES: u64 = 4;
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
                    (to_track(&[first, second], self.cuts.timing.interval), vec![first, second])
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
        let stray_level = LazyCell::new(|| stray_level(history, serial, self.config));
        let path = |open: &Tracklet| TrackedMotion::in_frame(&open.links, serial, frame.time);
        let paths = LazyCell::new(|| Vec::from_iter(self.tracklets.iter().filter_map(path)));
        let longest = self.cuts.speeds.fastest_streak * self.cuts.timing.interval;
        for streak in frame
            .free_streaks()
            .filter(|streak| is_strong(streak, self.config) && is_long(streak, self.config))
        {
            let is_whole_of = |(other, excluded): &LoneStreak| {
                excluded.is_none()
                    && other.segment().is_in_line_with(&streak.segment(), SAME_LINE * other.width())
            };
            if lone.iter().any(is_whole_of) || paths.iter().any(|path| path.explains(&streak)) {
                continue;
            }
            let excluded = recurring_artefact(history, &streak, frame.shape)
                .or_else(|| (snr(&streak) < *stray_level).then_some(RejectionReason::Noise))
                .or_else(|| (2.0 * streak.half_length > longest).then_some(RejectionReason::TooFast));
            lone.push((streak, excluded));
        }
        exclude_crowd(&mut lone);
        // Last, since a trailed star with glare counts in the crowd.
        for (streak, excluded) in &mut lone {
            *excluded = excluded
                .or_else(|| is_streak_occupied(history, streak).then_some(RejectionReason::Formation));
        }
        lone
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
            let velocity = velocity_of(nearby);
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

fn from_end_to_end(frame: &FrameDetections, streak: Detection) -> Track {
    let end = |[x, y]: [f32; 2]| -> TrackPoint { frame.point(Detection { x, y, reach: [0.0; 2], ..streak }) };
    let points = streak.ends().into_iter().flatten().map(end).collect();
    unnumbered_track(TrackMethod::Streak, points, [f64::NAN; 2], streak.snr.into())
}
