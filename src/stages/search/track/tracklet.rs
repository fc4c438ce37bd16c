//! A tracklet, and the cuts on it as a whole: where it ends, and whether it moves.

use serde::{Deserialize, Serialize};

use super::config::SpeedRange;
use super::ends::{links_before, moving_part, without_stuck_end, without_stuck_start};
use super::frame_detections::STREAK_RADIUS;
use super::geometry::LineSegment;
use super::history::DetectionHistory;
use super::kalman::KalmanFilter;
use super::linked_detection::LinkedDetection;
use super::running_evidence::RunningEvidence;
use crate::core::frame::{Track, TrackMethod, TrackPoint};
use crate::core::statistics;
use crate::stages::common::clock::CadenceEstimate;
use crate::stages::common::motion::{LinearMotion, Vector, advance, distance_squared, length};
use crate::stages::common::trajectory::unnumbered_track;

/// A tracklet's speed must be this many standard errors, unless it has gone `LONG_WAY` widths, however unevenly.
const MIN_SPEED_SIGMAS: f64 = 6.0;
pub const LONG_WAY: f64 = 20.0;
/// An object is taken to move at most this many lengths of its streak from frame to frame.
const LENGTHS_PER_STEP: f64 = 50.0;
/// A bright object is linked down to this many pixels per frame, so that one below `min_speed` is listed as such.
const SLOWEST_BRIGHT: f64 = 0.02;
/// The same for one that has faded, as a slow one does when it enters the template. So do stars' residuals.
const SLOWEST_FADED: f64 = 0.1;
/// An object that reaches this significance, and has flared by `WAKE_CONTRAST` or swollen, leaves a wake.
const WAKE_SNR: f32 = 64.0;
/// What is this many times fainter than its peak, and on the path of its last `WAKE_FRAMES`, is that wake.
const WAKE_CONTRAST: f32 = 3.0;
const WAKE_FRAMES: u64 = 32;
/// One loss in so many frames is noted, since a blend gives one in each.
const LOSS_FRAMES: u64 = 8;
/// An object that never leaves is reported in pieces of this many points.
pub const MAX_POINTS: usize = 10_000;

/// The detections of one object so far, and the filter that predicts its next.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tracklet {
    /// In frame order; at least two.
    pub links: Vec<LinkedDetection>,
    /// The state after the last of them.
    #[serde(rename = "follower")]
    pub filter: KalmanFilter,
    /// The significance below which a detection on its path is its wake; 0 if it leaves none.
    wake_snr: f32,
    /// Where in `links` the piece begins that may end in chance detections: the one that was stitched on last.
    last_piece: usize,
    /// The evidence that it needed to start.
    pub threshold: f64,
    /// Some of the detections that it has lost to other tracklets, in order.
    pub losses: Vec<LostDetection>,
}

/// A detection that two tracklets would have taken.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LostDetection {
    pub serial: u64,
    slot: usize,
}

impl Tracklet {
    /// Claims `links`, which are in frame order, and keeps those from where its object moves.
    pub fn start(
        links: Vec<LinkedDetection>,
        threshold: f64,
        history: &mut DetectionHistory,
        timing: CadenceEstimate,
    ) -> Self {
        let filter = KalmanFilter::new(&links[0], &links[1], timing);
        let (kept, losses) = (Vec::with_capacity(links.len()), Vec::new());
        let mut tracklet = Self { links: kept, filter, wake_snr: 0.0, last_piece: 0, threshold, losses };
        for link in links {
            let mut filter = tracklet.filter;
            if tracklet.links.len() >= 2 {
                filter.update(&link);
            }
            history.claim(&link, filter.half_streak());
            tracklet.push(link, filter);
        }
        tracklet.links.drain(..tracklet.links.len() - without_stuck_start(&tracklet.links).len());
        tracklet
    }

    /// Adds a link, with the filter that has taken it in.
    pub fn push(&mut self, link: LinkedDetection, filter: KalmanFilter) {
        self.links.push(link);
        self.filter = filter;
        let (first, latest) = (self.links[0].point.detection, link.point.detection);
        if latest.snr >= WAKE_SNR && (latest.size > 0.0 || latest.snr >= WAKE_CONTRAST * first.snr) {
            self.wake_snr = self.wake_snr.max(latest.snr / WAKE_CONTRAST);
        }
    }

    /// Notes that another tracklet has claimed `link` first.
    pub fn note_loss(&mut self, link: &LinkedDetection) {
        if self.losses.last().is_none_or(|last| last.serial + LOSS_FRAMES <= link.serial) {
            self.losses.push(LostDetection { serial: link.serial, slot: link.slot });
        }
    }

    /// Whether it is the one that claimed that detection.
    pub fn has(&self, lost: LostDetection) -> bool {
        let found = self.links.binary_search_by_key(&lost.serial, |link| link.serial);
        found.is_ok_and(|index| self.links[index].slot == lost.slot)
    }

    /// Takes `links` in place of its own from before the frame `serial`. At least two must follow.
    pub fn replace_before(&mut self, serial: u64, links: Vec<LinkedDetection>) {
        let replaced = links_before(&self.links, serial).len();
        self.last_piece = self.last_piece.saturating_sub(replaced) + links.len();
        self.links.splice(..replaced, links);
    }

    /// Goes on as `later`, which is of the same object.
    pub fn stitch(&mut self, mut later: Self) {
        self.links.truncate(without_stuck_end(&self.links, &later.links).len());
        self.links.retain(|link| link.serial < later.links[0].serial);
        self.last_piece = self.links.len();
        self.links.append(&mut later.links);
        self.losses.append(&mut later.losses);
        self.filter = later.filter;
        self.wake_snr = self.wake_snr.max(later.wake_snr);
    }

    /// Takes the links of `other`, which is of the same object. Both have been [`trimmed`](Self::trimmed).
    pub fn join(&mut self, other: Self) {
        if other.filter.time > self.filter.time {
            self.filter = other.filter;
        }
        if other.links.len() > self.links.len() {
            self.threshold = other.threshold;
        }
        self.links.extend(other.links);
        self.links.sort_by_key(|link| link.serial);
        self.links.dedup_by_key(|link| link.serial);
        self.last_piece = self.links.len() - 2;
    }

    /// Claims the train and the fragments that a fireball has left on its path by the frame `serial`.
    pub fn claim_wake(&self, history: &mut DetectionHistory, serial: u64) {
        if self.wake_snr == 0.0 {
            return;
        }
        let Some(frame) = history.frame_mut(serial) else { return };
        let passed = links_before(&self.links, serial + 1);
        let steps = passed.windows(2).rev().take_while(|step| serial - step[1].serial < WAKE_FRAMES);
        let path = steps.map(|step| {
            (LineSegment::between(step[0].position, step[1].position), STREAK_RADIUS * step[1].width())
        });
        path.clone().for_each(|(step, radius)| frame.claim_along(step, radius, self.wake_snr));
        // A train may be detected as one streak that spans many steps.
        let is_train = |streak: &LinkedDetection| {
            let is_on_path = |part: f64| {
                let place = advance(streak.position, streak.reach, part);
                path.clone().any(|(step, radius)| step.distance(place) <= radius)
            };
            streak.point.detection.snr < self.wake_snr && [-1.0, 0.0, 1.0].into_iter().all(is_on_path)
        };
        let trains = Vec::from_iter(frame.free_streaks().filter(is_train));
        trains.iter().for_each(|train| frame.claim(train.slot));
    }

    /// The points that it would report.
    pub fn points(&self) -> impl Iterator<Item = &TrackPoint> + Clone {
        self.links.iter().map(|link| &link.point)
    }

    /// Its links without trailing chance detections or stuck ends, if they still pass the cuts as a whole.
    pub fn trimmed_links(&self, cuts: &TrackletCuts) -> Option<&[LinkedDetection]> {
        let evidence = RunningEvidence::of(&self.links[self.last_piece..], cuts.timing)?;
        let links = &self.links[..self.last_piece + evidence.best_length];
        Some(moving_part(links)).filter(|links| cuts.accepts(links))
    }

    /// Itself with only those.
    pub fn trimmed(mut self, cuts: &TrackletCuts) -> Option<Self> {
        self.links = self.trimmed_links(cuts)?.to_vec();
        self.last_piece = self.links.len() - 2;
        Some(self)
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
    /// Roughly how many tracklets chance may form in a sequence.
    pub false_tracks: f64,
    /// The cadence, and how well times are known.
    pub timing: CadenceEstimate,
}

impl TrackletCuts {
    /// The speed below which a chain is given up, in pixels per tick.
    pub fn slowest_linked(&self, is_bright: bool, was_bright: bool) -> f64 {
        let listed = match (is_bright, was_bright) {
            (true, _) => SLOWEST_BRIGHT,
            (false, true) => SLOWEST_FADED,
            (false, false) => f64::INFINITY,
        };
        self.speeds.slowest.min(listed / self.timing.interval)
    }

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
        let has_gone_a_long_way =
            distance_squared(first.position, last.position) > (LONG_WAY * first.width()).powi(2);
        (has_gone_a_long_way || MotionFit::fit(links).speed_sigmas() >= MIN_SPEED_SIGMAS)
            && !is_one_jump(links)
    }
}

/// Whether `links` stand at one place and then at another. Any two things that last a while fit such a line.
fn is_one_jump(links: &[LinkedDetection]) -> bool {
    let span = |from: usize, to: usize| distance_squared(links[from].position, links[to].position).sqrt();
    let longest = (1..links.len()).max_by(|&a, &b| span(a - 1, a).total_cmp(&span(b - 1, b))).unwrap_or(1);
    let stands = |part: &[LinkedDetection]| {
        part.len() < 2 || MotionFit::fit(part).speed_sigmas() < 0.5 * MIN_SPEED_SIGMAS
    };
    !links[longest - 1].overlaps(&links[longest])
        && 2.0 * span(longest - 1, longest) > span(0, links.len() - 1)
        && stands(&links[..longest])
        && stands(&links[longest..])
}

/// A constant velocity, fitted by weighted least squares.
pub struct MotionFit {
    pub motion: LinearMotion,
    /// The standard error of the speed, from the scatter when that is more than expected.
    speed_error: f64,
}

impl MotionFit {
    /// Fits two or more links.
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
        let scatter =
            weighted(&|link| residual_squared(link, &motion)) / (2.0 * (links.len() as f64 - 2.0)).max(1.0);
        Self { motion, speed_error: (scatter.max(1.0) / leverage).sqrt() }
    }

    /// What the speed is sure to exceed, in pixels per tick.
    pub fn least_speed(&self) -> f64 {
        length(self.motion.velocity) - 3.0 * self.speed_error
    }

    /// The speed, in its standard errors.
    fn speed_sigmas(&self) -> f64 {
        length(self.motion.velocity) / self.speed_error
    }
}

/// The velocity of two or more links, in pixels per tick.
pub fn velocity_of(links: &[LinkedDetection]) -> Vector {
    MotionFit::fit(links).motion.velocity
}

/// The squared distance of `link` from where `motion` puts the object then.
pub fn residual_squared(link: &LinkedDetection, motion: &LinearMotion) -> f64 {
    distance_squared(link.position, motion.at_time(link.time))
}

/// The track that two or more links make, not yet numbered.
pub fn to_track(links: &[LinkedDetection], interval: f64) -> Track {
    let total_snr: f64 = links.iter().map(|link| f64::from(link.point.detection.snr)).sum();
    let velocity = velocity_of(links).map(|per_tick| per_tick * interval);
    let points = links.iter().map(|link| link.point).collect();
    unnumbered_track(TrackMethod::Link, points, velocity, total_snr / (links.len() as f64).sqrt())
}

/// The mean of a value over `links`.
pub fn mean(links: &[LinkedDetection], value: impl Fn(&LinkedDetection) -> f64) -> f64 {
    links.iter().map(value).sum::<f64>() / links.len() as f64
}

/// The median of a value over `links`.
pub fn median(links: &[LinkedDetection], value: impl Fn(&LinkedDetection) -> f64) -> f64 {
    statistics::median(links.iter().map(value)).unwrap_or(f64::NAN)
}
