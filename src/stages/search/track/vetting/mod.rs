//! Judges what a finished tracklet is: an object that is wanted, or something else.

use super::config::Config;
use super::history::{DetectionHistory, LinkedDetection};
use super::tracklet::{MotionFit, TrackletCuts, mean, median, residual_squared};
use crate::core::frame::Shape;
use crate::core::rejection::RejectionReason;
use crate::stages::common::motion::{distance_squared, length};

/// An object that moves less than this many star sigmas in a frame overlaps its last image.
const OVERLAP: f64 = 1.5;

/// What a tracklet is judged against.
pub struct VettingContext<'a> {
    pub history: &'a DetectionHistory,
    pub cuts: &'a TrackletCuts,
    pub config: &'a Config,
}

/// Accepts the three or more `links` of a closed tracklet, or says why not.
pub fn vet(links: &[LinkedDetection], context: &VettingContext) -> Result<(), RejectionReason> {
    let VettingContext { history, cuts, config } = context;
    let speed = length(MotionFit::fit(links).motion.velocity);
    let streaks = links.iter().filter(|link| link.is_streak()).count();
    let fastest = if streaks >= 2 { cuts.speeds.fastest_streak } else { cuts.speeds.fastest };
    let star_sigma = mean(links, |link| link.star_sigma);
    let overlaps = speed * cuts.timing.interval < OVERLAP * star_sigma;
    let travel = speed * (links[links.len() - 1].time - links[0].time);
    if speed < cuts.speeds.slowest {
        Err(RejectionReason::TooSlow)
    } else if speed > fastest {
        Err(RejectionReason::TooFast)
    } else if overlaps && travel < config.min_travel * star_sigma {
        Err(RejectionReason::ShortTravel)
    } else if history.oldest().is_some_and(|frame| stays_at_an_edge(links, frame.sensor)) {
        Err(RejectionReason::Edge)
    } else if is_sensor_defect(links) {
        Err(RejectionReason::Defect)
    } else {
        Ok(())
    }
}

/// Whether `links` never leave the outermost pixels of one side, along which a codec smears what it pads a frame with.
fn stays_at_an_edge(links: &[LinkedDetection], sensor: Shape) -> bool {
    /// In pixels.
    const EDGE_WIDTH: f32 = 2.0;
    let edges = [(0, 0), (0, sensor.width - 1), (1, 0), (1, sensor.height - 1)];
    edges.into_iter().any(|(axis, edge)| {
        let mut coordinates = links.iter().map(|link| [link.point.detection.x, link.point.detection.y][axis]);
        coordinates.all(|value| (value - edge as f32).abs() < EDGE_WIDTH)
    })
}

/// Whether `links` are a defect of the sensor, which moves against the stars when they drift.
///
/// A geostationary satellite stays on the sensor too. But it shakes with the stars when the telescope does, and has
/// no reason to sit on the centre of a pixel.
fn is_sensor_defect(links: &[LinkedDetection]) -> bool {
    /// The difference in chi-square that decides between the sensor and the sky.
    const DECISIVE: f64 = 15.0;
    /// No link counts for more than this in a chi-square.
    const OUTLIER: f64 = 12.0;
    /// With fewer links, a mean position is too uncertain to rule out a hot pixel.
    const MIN_LINKS: usize = 12;
    /// Pixels by which a hot pixel's neighbours and its trace in the template may displace it.
    const CENTRE_BIAS: f64 = 0.05;

    let on_sensor = |link: &LinkedDetection| [link.point.detection.x, link.point.detection.y].map(f64::from);
    let centre = [0, 1].map(|axis| median(links, |link| on_sensor(link)[axis]));
    let offset_squared = |link: &LinkedDetection| distance_squared(on_sensor(link), centre);
    let typical_offset = median(links, offset_squared).sqrt();
    if typical_offset > mean(links, |link| link.star_sigma) {
        return false;
    }
    let motion = MotionFit::fit(links).motion;
    let for_sky = |link: &LinkedDetection| {
        let chi_square = |offset_squared: f64| (offset_squared / link.variance).min(OUTLIER);
        chi_square(offset_squared(link)) - chi_square(residual_squared(link, &motion))
    };
    let for_sky: f64 = links.iter().map(for_sky).sum();
    if for_sky.abs() > DECISIVE {
        return for_sky < 0.0;
    }
    let off_centre = distance_squared(centre, centre.map(f64::round)).sqrt();
    links.len() < MIN_LINKS || off_centre < CENTRE_BIAS + 4.0 * typical_offset / (links.len() as f64).sqrt()
}
