//! A tracklet, and the cuts on it as a whole: where it ends, and whether it moves.

use serde::{Deserialize, Serialize};

use super::config::SpeedRange;
use super::history::LinkedDetection;
use super::kalman::KalmanFilter;
use crate::core::frame::{Track, TrackMethod, TrackPoint};
use crate::core::statistics;
use crate::stages::common::clock::CadenceEstimate;
use crate::stages::common::motion::{LinearMotion, distance_squared, length};
use crate::stages::common::trajectory::unnumbered_track;

/// A tracklet's speed must be this many standard errors.
const MIN_SPEED_SIGMAS: f64 = 6.0;
/// An object is taken to move at most this many lengths of its streak from frame to frame.
const LENGTHS_PER_STEP: f64 = 50.0;

/// The detections of one object so far, and the filter that predicts its next.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tracklet {
    /// In frame order; at least two.
    pub links: Vec<LinkedDetection>,
    /// The state after the last of them.
    #[serde(rename = "follower")]
    pub filter: KalmanFilter,
}

impl Tracklet {
    /// The points that it would report.
    pub fn points(&self) -> impl Iterator<Item = &TrackPoint> + Clone {
        self.links.iter().map(|link| &link.point)
    }

    /// Itself without chance detections at its end, if it still passes the cuts as a whole.
    pub fn trimmed(mut self, cuts: &TrackletCuts) -> Option<Self> {
        trim_end(&mut self.links, cuts.timing);
        cuts.accepts(&self.links).then_some(self)
    }
}

/// What a tracklet must meet at the present cadence.
#[derive(Clone, Copy)]
pub struct TrackletCuts {
    /// Pixels per tick.
    pub speeds: SpeedRange,
    /// The fewest links, with a streak counted as two.
    pub min_points: usize,
    /// The least share of searched frames with a link.
    pub min_fill: f64,
    /// The most misses in a row.
    pub max_gap: u64,
    /// The cadence, and how well times are known.
    pub timing: CadenceEstimate,
}

impl TrackletCuts {
    /// Whether the object that left one streak could have left a later one.
    pub fn is_within_reach(&self, first: &LinkedDetection, second: &LinkedDetection) -> bool {
        let fastest =
            self.speeds.fastest_streak.min(LENGTHS_PER_STEP * 2.0 * first.half_length / self.timing.interval);
        let reach = fastest * (second.time - first.time + self.timing.error) + first.half_length;
        distance_squared(first.position, second.position) <= reach * reach
    }

    /// Whether `links`, in frame order, are many and dense enough, and truly move.
    pub fn accepts(&self, links: &[LinkedDetection]) -> bool {
        let [first, _, .., last] = links else { return false };
        let frames = (last.serial - first.serial + 1) as f64;
        let streaks = links.iter().filter(|link| link.is_streak()).count();
        if links.len() + streaks < self.min_points || (links.len() as f64) < self.min_fill * frames {
            return false;
        }
        let fit = MotionFit::fit(links);
        length(fit.motion.velocity) >= MIN_SPEED_SIGMAS * fit.speed_error
    }
}

/// A constant velocity, fitted by weighted least squares.
pub struct MotionFit {
    pub motion: LinearMotion,
    /// The standard error of the speed, from the scatter when that is more than expected.
    speed_error: f64,
}

impl MotionFit {
    /// Fits two or more links. The error of the speed takes three.
    pub fn fit(links: &[LinkedDetection]) -> Self {
        let half_length = median(links, |link| link.half_length);
        let variance = |link: &LinkedDetection| link.variance + link.along_track_variance(half_length);
        let weighted = |value: &dyn Fn(&LinkedDetection) -> f64| {
            links.iter().map(|link| value(link) / variance(link)).sum()
        };
        let weight: f64 = weighted(&|_| 1.0);
        let time = weighted(&|link| link.time) / weight;
        let position = [0, 1].map(|axis| weighted(&|link| link.position[axis]) / weight);
        let leverage = weighted(&|link| (link.time - time).powi(2));
        let velocity = [0, 1].map(|axis| {
            weighted(&|link| (link.time - time) * (link.position[axis] - position[axis])) / leverage
        });
        let motion = LinearMotion { time, position, velocity };
        let scatter = weighted(&|link| residual_squared(link, &motion)) / (2.0 * (links.len() as f64 - 2.0));
        Self { motion, speed_error: (scatter.max(1.0) / leverage).sqrt() }
    }
}

/// The squared distance of `link` from where `motion` puts the object then.
pub fn residual_squared(link: &LinkedDetection, motion: &LinearMotion) -> f64 {
    distance_squared(link.position, motion.at_time(link.time))
}

/// The track that two or more links make, not yet numbered.
pub fn to_track(links: &[LinkedDetection], timing: CadenceEstimate) -> Track {
    let total_snr: f64 = links.iter().map(|link| f64::from(link.point.detection.snr)).sum();
    let velocity = MotionFit::fit(links).motion.velocity.map(|per_tick| per_tick * timing.interval);
    let points = links.iter().map(|link| link.point).collect();
    unnumbered_track(TrackMethod::Link, points, velocity, total_snr / (links.len() as f64).sqrt())
}

/// Cuts `links` where their evidence peaks, so that chance detections past the object's last are dropped.
pub fn trim_end(links: &mut Vec<LinkedDetection>, timing: CadenceEstimate) {
    /// Each link must bring this much evidence.
    const LINK_PENALTY: f64 = 1.0;
    /// What follows more than `SHORT_GAP` misses must bring this much: more than one lucky detection can.
    const GAP_PENALTY: f64 = 10.0;
    const SHORT_GAP: u64 = 3;
    /// No single link can discredit more than this of what follows it.
    const MIN_EVIDENCE: f64 = -10.0;

    let [first, second, rest @ ..] = &links[..] else { return };
    let mut filter = KalmanFilter::new(first, second, timing);
    let (mut keep, mut balance) = (2, 0.0);
    for (count, link) in (3..).zip(rest) {
        let penalty = if filter.misses_before(link.serial) > SHORT_GAP { GAP_PENALTY } else { LINK_PENALTY };
        balance += filter.evidence(link).max(MIN_EVIDENCE) - penalty;
        if balance > 0.0 {
            (keep, balance) = (count, 0.0);
        }
        filter.update(link);
    }
    links.truncate(keep);
}

/// The mean of a value over `links`.
pub fn mean(links: &[LinkedDetection], value: impl Fn(&LinkedDetection) -> f64) -> f64 {
    links.iter().map(value).sum::<f64>() / links.len() as f64
}

/// The median of a value over `links`.
pub fn median(links: &[LinkedDetection], value: impl Fn(&LinkedDetection) -> f64) -> f64 {
    statistics::median(links.iter().map(value)).unwrap_or(f64::NAN)
}
