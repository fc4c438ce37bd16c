//! A candidate, and what its path says of it.

use super::super::clutter::{is_in_a_row, is_path_occupied};
use super::super::config::Config;
use super::super::geometry::heading;
use super::super::history::DetectionHistory;
use super::super::linked_detection::{LinkedDetection, OVERLAP};
use super::super::open_tracklets::ClosedTracklet;
use super::super::tracklet::{MotionFit, TrackletCuts, mean, residual_squared, to_track, velocity_of};
use crate::core::frame::{Track, TrackPoint};
use crate::core::rejection::RejectionReason;
use crate::core::statistics;
use crate::stages::common::motion::{LinearMotion, Vector, between, distance_squared, length};

/// Stars' residuals, leaves and a codec's blocks seldom creep further than this many star sigmas.
const CREEP: f64 = 12.0;
/// A candidate lasts if it spans this many searched frames, or half of those so far.
const LASTING_FRAMES: u64 = 32;
/// The frame's edge displaces an image that is within this many of its sigmas.
const EDGE_WIDTHS: f64 = 1.5;
/// Within this many pixels of that edge, the background is extrapolated.
const BORDER: f64 = 4.0;

/// A track that has yet to be vetted.
pub struct TrackCandidate {
    pub track: Track,
    /// The detections that it is made of. One that `stack` found has none: that has tested its shape, on deeper coadds.
    pub(super) links: Vec<LinkedDetection>,
    /// Why it is not reported whatever it looks like, if its path or the streaks around it settle that.
    pub excluded: Option<RejectionReason>,
    /// From end to end among the stars, in pixels.
    pub(super) travel: f64,
    pub(super) is_lasting: bool,
}

impl TrackCandidate {
    /// That of a tracklet of three or more links.
    pub fn linked(
        ClosedTracklet { links, is_noise }: ClosedTracklet,
        history: &DetectionHistory,
        cuts: &TrackletCuts,
        config: &Config,
    ) -> Self {
        let (first, last) = (links[0], links[links.len() - 1]);
        let speed = length(velocity_of(&links));
        let star_sigma = mean(&links, |link| link.star_sigma);
        let mut candidate = Self {
            track: to_track(&links, cuts.timing.interval),
            links,
            excluded: None,
            travel: speed * (last.time - first.time),
            is_lasting: last.serial - first.serial + 1 >= LASTING_FRAMES.min(history.searched() / 2),
        };
        let fastest = if candidate.has_streaks() { cuts.speeds.fastest_streak } else { cuts.speeds.fastest };
        candidate.excluded = if is_noise {
            Some(RejectionReason::Noise)
        } else if speed < cuts.speeds.slowest {
            Some(RejectionReason::TooSlow)
        } else if speed > fastest {
            Some(RejectionReason::TooFast)
        } else if candidate.is_fast(star_sigma)
            && candidate.is_far(star_sigma)
            && are_in_border(&candidate.links, history)
        {
            Some(RejectionReason::Edge)
        } else if !candidate.is_fast(star_sigma)
            && travel_within_frame(&candidate.links, history) < config.min_travel * star_sigma
        {
            Some(RejectionReason::ShortTravel)
        } else {
            (!config.stationary && candidate.is_on_sensor(star_sigma)).then_some(RejectionReason::Defect)
        };
        candidate
    }

    /// That of a lone streak, or of two in line.
    pub fn of_streaks(track: Track, links: Vec<LinkedDetection>, excluded: Option<RejectionReason>) -> Self {
        let travel = length(between(on_sensor(&track.points[0]), on_sensor(&track.points[1])));
        Self { track, links, excluded, travel, is_lasting: false }
    }

    /// That of a track which `stack` found. It has ruled out what stays on the sensor.
    pub fn stacked(track: Track) -> Self {
        let frames = track.points[track.points.len() - 1].frame - track.points[0].frame;
        let travel = length(track.velocity) * frames as f64;
        Self { track, links: Vec::new(), excluded: None, travel, is_lasting: true }
    }

    /// Whether it is among others, as a letter is: they keep its path occupied, or are close ahead and behind.
    pub(super) fn is_among_others(&self, history: &DetectionHistory) -> bool {
        if self.links.len() < 3 {
            return false;
        }
        let (links, velocity) = (&self.links, velocity_of(&self.links));
        is_path_occupied(history, links, velocity) || is_in_a_row(history, links, velocity)
    }

    /// Whether most of its detections are diffuse, as patches of lit cloud are.
    pub(super) fn is_diffuse(&self) -> bool {
        2 * self.links.iter().filter(|link| link.is_diffuse()).count() > self.links.len()
    }

    pub(super) fn has_streaks(&self) -> bool {
        self.track.points.iter().filter(|point| point.detection.length() > 0.0).count() >= 2
    }

    /// Whether it leaves its last image behind in each frame.
    pub(super) fn is_fast(&self, star_sigma: f64) -> bool {
        length(self.track.velocity) >= OVERLAP * star_sigma
    }

    /// Whether its points usually depart from the line between their neighbours by half a step, beyond what the noise
    /// and its own width explain. The brightest place of something larger does.
    pub(super) fn is_erratic(&self) -> bool {
        let departure = |[before, link, after]: &[LinkedDetection; 3]| {
            let line = LinearMotion::through((before.time, before.position), (after.time, after.position));
            let error = (3.0 / f64::from(link.point.detection.snr) + 0.1) * link.width();
            residual_squared(link, &line).sqrt() - error
        };
        statistics::median(self.links.array_windows().map(departure))
            .is_some_and(|usual| usual > 0.5 * length(self.track.velocity))
    }

    /// Whether its points usually lie off a straight path at an even pace, beyond what the noise explains. Those of two
    /// leaves or flaws that were linked do.
    pub(super) fn is_crooked(&self) -> bool {
        /// In its own widths. What lasts may have left a trace in the first templates, which displaces it.
        const BRIEF_DEPARTURE: f64 = 0.3;
        const LASTING_DEPARTURE: f64 = 0.75;
        if self.links.len() < 3 {
            return false;
        }
        let line = MotionFit::fit(&self.links).motion;
        let departure = |link: &LinkedDetection| {
            residual_squared(link, &line).sqrt() / link.width() - 2.0 / f64::from(link.point.detection.snr)
        };
        let limit = if self.is_lasting { LASTING_DEPARTURE } else { BRIEF_DEPARTURE };
        statistics::median(self.links.iter().map(departure)) > Some(limit)
    }

    /// Whether noise has lifted most of its detections over the threshold. Such noise is as wide as a star, whatever
    /// lies under it.
    pub(super) fn is_at_threshold(&self) -> bool {
        /// In sigma.
        const NEAR_THRESHOLD: f32 = 7.0;
        statistics::median(self.links.iter().map(|link| link.point.detection.snr)) < Some(NEAR_THRESHOLD)
    }

    pub(super) fn is_far(&self, star_sigma: f64) -> bool {
        self.travel >= CREEP * star_sigma
    }

    /// Whether it lasts and gets on among the stars, as a comet does and a piece of a ghost's rim does not.
    pub(super) fn may_be_comet(&self, star_sigma: f64) -> bool {
        self.is_lasting && self.is_far(star_sigma)
    }

    /// Whether it moves far less on the sensor than among the stars.
    pub(super) fn is_followed(&self) -> bool {
        // The points of a straight path lie a quarter of its length from its middle.
        4.0 * spread(self.track.points.iter()).1 < 0.5 * self.travel
    }

    /// Whether a candidate that stays on the sensor does so as a hot pixel would. `stack` passes on no such thing.
    pub(super) fn has_path_of_hot_pixel(&self) -> bool {
        self.links.len() >= 3 && has_path_of_hot_pixel(&self.links)
    }

    pub(super) fn is_on_sensor(&self, star_sigma: f64) -> bool {
        self.is_followed() && spread(self.track.points.iter()).1 <= star_sigma
    }

    /// The unit vector along its path on the sensor, to either side.
    pub(super) fn heading(&self) -> [f32; 2] {
        // Doubling the angles makes steps before and after a meridian flip agree. Each step has one vote.
        let (points, mut votes) = (&self.track.points, [0.0; 2]);
        for (from, to) in points.iter().zip(&points[points.len().div_ceil(4).min(points.len() - 1)..]) {
            let [cos, sin] = heading(between(on_sensor(from), on_sensor(to)));
            votes = [votes[0] + cos * cos - sin * sin, votes[1] + 2.0 * cos * sin];
        }
        let (sin, cos) = (0.5 * votes[1].atan2(votes[0])).sin_cos();
        [cos as f32, sin as f32]
    }
}

pub fn on_sensor(point: &TrackPoint) -> Vector {
    [point.detection.x, point.detection.y].map(f64::from)
}

/// How many pixels lie between a link and the sensor's outermost.
fn clearance(link: &LinkedDetection, history: &DetectionHistory) -> f64 {
    let ([x, y], Some(frame)) = (on_sensor(&link.point), history.oldest()) else { return 0.0 };
    x.min(y).min(frame.sensor.width as f64 - 1.0 - x).min(frame.sensor.height as f64 - 1.0 - y)
}

/// Whether most of them lie in the frame's border, or are diffuse and cut by its edge. A mover soon crosses that, but
/// cloud drifts along it.
fn are_in_border(links: &[LinkedDetection], history: &DetectionHistory) -> bool {
    let border = |link: &LinkedDetection| {
        if link.is_diffuse() { BORDER.max(EDGE_WIDTHS * link.width()) } else { BORDER }
    };
    2 * links.iter().filter(|link| clearance(link, history).abs() < border(link)).count() > links.len()
}

/// How far it goes while the frame's edge does not cut it. A star that drifts in or out seems to move while that does.
fn travel_within_frame(links: &[LinkedDetection], history: &DetectionHistory) -> f64 {
    let is_whole = |link: &LinkedDetection| clearance(link, history) >= EDGE_WIDTHS * link.width();
    let whole = Vec::from_iter(links.iter().copied().filter(is_whole));
    let [first, _, .., last] = whole[..] else { return 0.0 };
    length(velocity_of(&whole)) * (last.time - first.time)
}

/// The middle of these points on the sensor, and their typical distance from it.
fn spread<'a>(points: impl Iterator<Item = &'a TrackPoint> + Clone) -> (Vector, f64) {
    let typical = |value: &dyn Fn(Vector) -> f64| {
        statistics::median(points.clone().map(on_sensor).map(value)).unwrap_or(f64::NAN)
    };
    let middle = [0, 1].map(|axis| typical(&|position| position[axis]));
    (middle, typical(&|position| distance_squared(position, middle)).sqrt())
}

/// An object in the sky shakes with the stars when the telescope does, and has no reason to sit on a pixel's centre.
fn has_path_of_hot_pixel(links: &[LinkedDetection]) -> bool {
    /// The difference in chi-square that decides between the sensor and the sky.
    const DECISIVE: f64 = 15.0;
    /// No link counts for more than this in a chi-square.
    const OUTLIER: f64 = 12.0;
    /// With fewer links, a mean position is too uncertain to rule out a hot pixel.
    const MIN_LINKS: usize = 12;
    /// Pixels by which a hot pixel's neighbours and its trace in the template may displace it.
    const CENTRE_BIAS: f64 = 0.05;

    let (middle, typical_offset) = spread(links.iter().map(|link| &link.point));
    let motion = MotionFit::fit(links).motion;
    let for_sky = |link: &LinkedDetection| {
        let chi_square = |offset_squared: f64| (offset_squared / link.variance).min(OUTLIER);
        chi_square(distance_squared(on_sensor(&link.point), middle))
            - chi_square(residual_squared(link, &motion))
    };
    let for_sky: f64 = links.iter().map(for_sky).sum();
    if for_sky.abs() > DECISIVE {
        return for_sky < 0.0;
    }
    let off_centre = distance_squared(middle, middle.map(f64::round)).sqrt();
    links.len() < MIN_LINKS || off_centre < CENTRE_BIAS + 4.0 * typical_offset / (links.len() as f64).sqrt()
}
