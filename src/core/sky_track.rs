//! What a track's points say of it as a whole, on the sky.

use sofars::consts::DR2AS;
use sofars::vm::pdp;

use super::detection::Track;
use super::photometry::Band;
use super::statistics::median;
use super::wcs::east_and_north;

impl Track {
    /// The straight line's fit about its middle point: arcseconds per minute, and degrees from north through east.
    pub fn sky_motion(&self) -> Option<[f64; 2]> {
        let placed = Vec::from_iter(self.points.iter().filter_map(|point| point.time.zip(point.sky)));
        let ((start, _), (_, middle)) = (*placed.first()?, placed[placed.len() / 2]);
        let (centre, axes) = (middle.direction(), east_and_north([middle.ra, middle.dec]));
        let minutes =
            Vec::from_iter(placed.iter().map(|(time, _)| time.duration_since(start).as_secs_f64() / 60.0));
        let mean = minutes.iter().sum::<f64>() / minutes.len() as f64;
        let (mut sums, mut squares) = ([0.0; 2], 0.0);
        for ((_, sky), minutes) in placed.iter().zip(minutes) {
            let direction = sky.direction();
            let [east, north] = axes.map(|axis| pdp(&axis, &direction));
            // Along the sphere, so that a long arc is not foreshortened.
            let sine = east.hypot(north).max(f64::MIN_POSITIVE);
            let weight = (minutes - mean) * sine.atan2(pdp(&centre, &direction)) / sine;
            (sums, squares) =
                ([sums[0] + weight * east, sums[1] + weight * north], squares + (minutes - mean).powi(2));
        }
        // Which way a lone streak went is not known, even where a rolling shutter gives its ends different times.
        let is_timed = squares > 0.0 && self.points[0].frame != self.points[self.points.len() - 1].frame;
        is_timed.then(|| {
            [DR2AS * sums[0].hypot(sums[1]) / squares, sums[0].atan2(sums[1]).to_degrees().rem_euclid(360.0)]
        })
    }

    /// The median of its points' magnitudes, and their band.
    pub fn magnitude(&self) -> Option<(f32, Band)> {
        let magnitudes = || self.points.iter().filter_map(|point| point.sky?.magnitude);
        median(magnitudes().map(|magnitude| magnitude.value)).zip(magnitudes().next().map(|first| first.band))
    }
}
