//! Judges a whole chain of detections: where it ends, whether it moves, and whether it is in the sky.

use super::config::SpeedRange;
use super::follower::KalmanFilter;
use super::link::LinkedDetection;
use crate::core::frame::{Shape, Track, TrackMethod};
use crate::core::statistics;
use crate::stages::common::clock::CadenceEstimate;
use crate::stages::common::vector::{Vector, advance, distance_squared, length};

/// An object that moves less than this many star sigmas in a frame overlaps its last image.
const OVERLAP: f64 = 1.5;
/// A track's speed must be this many standard errors.
const MIN_SPEED_SIGMAS: f64 = 6.0;
/// An object is taken to move at most this many lengths of its streak from frame to frame.
const LENGTHS_PER_STEP: f64 = 50.0;

/// What a track must meet at present.
#[derive(Clone, Copy)]
pub struct TrackCuts {
    /// Pixels per tick.
    pub speeds: SpeedRange,
    /// The fewest links, with a streak counted as two.
    pub min_points: usize,
    /// The least share of searched frames with a link.
    pub min_fill: f64,
    /// Star sigmas, for an object whose images overlap.
    pub min_travel: f64,
    /// The most misses in a row.
    pub max_gap: u64,
    /// The size of the input frames.
    pub sensor: Option<Shape>,
    /// The cadence, and how well times are known.
    pub timing: CadenceEstimate,
}

impl TrackCuts {
    /// Whether the object that left one streak could have left a later one.
    pub fn is_within_reach(&self, first: &LinkedDetection, second: &LinkedDetection) -> bool {
        let fastest = self.speeds.fastest_streak.min(LENGTHS_PER_STEP * 2.0 * first.half / self.timing.pace);
        let reach = fastest * (second.time - first.time + self.timing.error) + first.half;
        distance_squared(first.at, second.at) <= reach * reach
    }

    /// Whether `links`, in frame order, are many and dense enough and truly move at a wanted speed.
    pub fn admit(&self, links: &[LinkedDetection]) -> bool {
        let [first, _, .., last] = links else { return false };
        let frames = (last.serial - first.serial + 1) as f64;
        let streaks = links.iter().filter(|link| link.is_streak()).count();
        if links.len() + streaks < self.min_points || (links.len() as f64) < self.min_fill * frames {
            return false;
        }
        let line = MotionFit::fit(links);
        let speed = length(line.velocity);
        let star_sigma = mean(links, |link| link.star_sigma);
        let fastest = if streaks >= 2 { self.speeds.fastest_streak } else { self.speeds.fastest };
        let creeps = speed * self.timing.pace < OVERLAP * star_sigma;
        (self.speeds.slowest..=fastest).contains(&speed)
            && (!creeps || speed * (last.time - first.time) >= self.min_travel * star_sigma)
            && speed >= MIN_SPEED_SIGMAS * line.speed_error
            && !self.sensor.is_some_and(|sensor| hugs_an_edge(links, sensor))
    }
}

/// Whether `links` never leave the outermost pixels of one side, along which a codec smears what it pads a frame with.
fn hugs_an_edge(links: &[LinkedDetection], sensor: Shape) -> bool {
    /// Pixels.
    const RIM: f32 = 2.0;
    let edges = [(0, 0), (0, sensor.width - 1), (1, 0), (1, sensor.height - 1)];
    edges.into_iter().any(|(axis, edge)| {
        let mut places = links.iter().map(|link| [link.point.detection.x, link.point.detection.y][axis]);
        places.all(|place| (place - edge as f32).abs() < RIM)
    })
}

/// Steady motion, fitted by weighted least squares.
pub struct MotionFit {
    /// Pixels per tick.
    pub velocity: Vector,
    /// The standard error of the speed, from the scatter when that is more than expected.
    speed_error: f64,
    time: f64,
    at: Vector,
}

impl MotionFit {
    /// Fits two or more links. The error of the speed takes three.
    pub fn fit(links: &[LinkedDetection]) -> Self {
        let half = median(links, |link| link.half);
        let weighted = |value: &dyn Fn(&LinkedDetection) -> f64| {
            links.iter().map(|link| value(link) / (link.variance + link.slack(half))).sum()
        };
        let weight: f64 = weighted(&|_| 1.0);
        let time = weighted(&|link| link.time) / weight;
        let at = [0, 1].map(|axis| weighted(&|link| link.at[axis]) / weight);
        let leverage = weighted(&|link| (link.time - time).powi(2));
        let velocity =
            [0, 1].map(|axis| weighted(&|link| (link.time - time) * (link.at[axis] - at[axis])) / leverage);
        let line = Self { velocity, speed_error: 0.0, time, at };
        let scatter = weighted(&|link| line.offset_squared(link)) / (2.0 * (links.len() as f64 - 2.0));
        Self { speed_error: (scatter.max(1.0) / leverage).sqrt(), ..line }
    }

    fn offset_squared(&self, link: &LinkedDetection) -> f64 {
        distance_squared(link.at, advance(self.at, self.velocity, link.time - self.time))
    }
}

/// The track that two or more links make, not yet numbered.
pub fn linked(links: &[LinkedDetection], timing: CadenceEstimate) -> Track {
    let total_snr: f64 = links.iter().map(|link| f64::from(link.point.detection.snr)).sum();
    Track {
        id: 0,
        points: links.iter().map(|link| link.point).collect(),
        velocity: MotionFit::fit(links).velocity.map(|per_tick| per_tick * timing.pace),
        snr: total_snr / (links.len() as f64).sqrt(),
        method: TrackMethod::Link,
        cutouts: Vec::new(),
    }
}

/// Cuts `links` where their evidence peaks, so that chance detections past the object's last are dropped.
pub fn trim_end(links: &mut Vec<LinkedDetection>, timing: CadenceEstimate) {
    /// Each link must bring this much evidence,
    const TOLL: f64 = 1.0;
    /// and what follows more than `SHORT_GAP` misses this much more: more than one lucky detection can.
    const GAP_TOLL: f64 = 10.0;
    const SHORT_GAP: u64 = 3;
    /// No single link can discredit more than this of what follows it.
    const WORST: f64 = -10.0;

    let [first, second, rest @ ..] = &links[..] else { return };
    let mut follower = KalmanFilter::new(first, second, timing);
    let (mut keep, mut balance) = (2, 0.0);
    for (count, link) in (3..).zip(rest) {
        let toll = if follower.misses_before(link.serial) > SHORT_GAP { GAP_TOLL } else { TOLL };
        balance += follower.evidence(link).max(WORST) - toll;
        if balance > 0.0 {
            (keep, balance) = (count, 0.0);
        }
        follower.absorb(link);
    }
    links.truncate(keep);
}

/// Whether `links` are a flaw of the sensor, which moves against the stars when they drift.
///
/// A geostationary satellite stays on the sensor too. But it shakes with the stars when the telescope
/// does, and has no reason to sit on the centre of a pixel.
pub fn is_sensor_defect(links: &[LinkedDetection]) -> bool {
    /// The difference in chi-square that decides between the sensor and the sky.
    const DECISIVE: f64 = 15.0;
    /// No link counts for more than this in a chi-square.
    const OUTLIER: f64 = 12.0;
    /// With fewer links, a mean position says too little to clear a suspect.
    const ENOUGH: usize = 12;
    /// Pixels by which a hot pixel's neighbours and its trace in the history may displace it.
    const CENTRE_BIAS: f64 = 0.05;

    let on_sensor = |link: &LinkedDetection| [link.point.detection.x, link.point.detection.y].map(f64::from);
    let place = [0, 1].map(|axis| median(links, |link| on_sensor(link)[axis]));
    let offset_squared = |link: &LinkedDetection| distance_squared(on_sensor(link), place);
    let typical_offset = median(links, offset_squared).sqrt();
    if typical_offset > mean(links, |link| link.star_sigma) {
        return false;
    }
    let line = MotionFit::fit(links);
    let misfit = |offset_squared: f64, link: &LinkedDetection| (offset_squared / link.variance).min(OUTLIER);
    let for_sky: f64 = links
        .iter()
        .map(|link| misfit(offset_squared(link), link) - misfit(line.offset_squared(link), link))
        .sum();
    if for_sky.abs() > DECISIVE {
        return for_sky < 0.0;
    }
    let off_centre = distance_squared(place, place.map(f64::round)).sqrt();
    links.len() < ENOUGH || off_centre < CENTRE_BIAS + 4.0 * typical_offset / (links.len() as f64).sqrt()
}

fn mean(links: &[LinkedDetection], value: impl Fn(&LinkedDetection) -> f64) -> f64 {
    links.iter().map(value).sum::<f64>() / links.len() as f64
}

fn median(links: &[LinkedDetection], value: impl Fn(&LinkedDetection) -> f64) -> f64 {
    statistics::median(links.iter().map(value)).unwrap_or(f64::NAN)
}
