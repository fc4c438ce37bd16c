//! Right ascension, declination and magnitudes for the points of tracks. `docs/sky.md` gives the method.
//!
//! A solution comes with a frame, from its header, from the [`SkyCalibrator`], which runs the built-in [`solver`] on
//! a [`catalogue`], or from the [`SolveFieldRunner`]; or else from a file.
//! [`Astrometry`] takes it to the frames that have none ([`propagation`]), and estimates the error of each
//! position ([`uncertainty`]).

mod calibrator;
mod catalogue;
mod config;
mod exposure;
mod propagation;
mod schedule;
mod site;
mod solve_field;
mod solver;
#[cfg(test)]
mod tests;
mod uncertainty;

use std::collections::VecDeque;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use sofars::consts::DR2AS;
use sofars::vm::{pdp, pmp, sepp};
use tracing::warn;

pub use self::calibrator::SkyCalibrator;
pub use self::config::{AstrometryProvenance, Config};
use self::config::{SolvedFrameId, SuppliedSolution};
pub use self::exposure::solve_frame;
use self::propagation::{AstrometryWarning, HeaderSolution, SolvedFrame};
pub use self::propagation::{EarthState, FrameGeometry};
pub use self::solve_field::SolveFieldRunner;
pub use self::solver::find_stars;
use self::uncertainty::SkyMeasurement;
use crate::core::frame::{FrameRecord, Track, TrackPoint};
use crate::core::wcs::{SkyDirection, Wcs, east_and_north, ra_dec};
use crate::formats::fits::SolvedImage;
use crate::formats::is_named_as_fits;

/// Times that differ by less than this are those of one frame.
const SAME_TIME: SignedDuration = SignedDuration::from_millis(1);

/// Keeps the solutions of the frames that tracks may still hold, and gives their points sky positions.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Astrometry {
    /// Both are in frame order.
    #[serde(rename = "views")]
    images: VecDeque<FrameGeometry>,
    solutions: VecDeque<SolvedFrame>,
    /// The latest that a sequence's first frame has given.
    #[serde(default)]
    header_site: Option<[f64; 3]>,
    #[serde(skip)]
    config: Config,
    #[serde(skip)]
    warned: Vec<AstrometryWarning>,
    #[serde(skip)]
    is_silent: bool,
}

impl Astrometry {
    /// Sets the options, which a checkpoint does not hold.
    pub fn with_config(self, config: &Config) -> Self {
        Self { config: config.clone(), ..self }
    }

    /// The same without warnings, for a second one that sees the same frames.
    pub fn silenced(self) -> Self {
        Self { is_silent: true, ..self }
    }

    /// Takes every record, in frame order.
    pub fn observe(&mut self, record: &FrameRecord) {
        let Some(mut image) = FrameGeometry::of(record) else { return };
        let source = &record.origin.source;
        if self.images.back().is_none_or(|last| last.sequence != image.sequence) {
            self.header_site = site::site_in_header(&record.origin).or(self.header_site);
        }
        if let Some(fresh) = &record.calibration.fresh {
            // What it has shown of the camera holds for the frames before it too.
            let earlier =
                self.solutions.iter_mut().rev().take_while(|earlier| {
                    earlier.errors.is_some() && earlier.image.sequence == image.sequence
                });
            earlier.for_each(|earlier| earlier.is_fixed = earlier.is_fixed.or(fresh.is_fixed));
            self.solutions.push_back(SolvedFrame::of(fresh, image));
        }
        match (&self.config.supplied, &record.origin.wcs) {
            // Programs that make a picture of a FITS frame put either its first or its last row at the top.
            (Some(SuppliedSolution { image: SolvedImage::Picture, .. }), _) if is_named_as_fits(source) => {
                self.warn_once(AstrometryWarning::UnknownRowOrder);
                image.header = HeaderSolution::Unsupported;
            }
            (Some(supplied), _) if self.solutions.is_empty() => {
                self.solutions.extend(self.apply_supplied(supplied, image, source))
            }
            (Some(_), _) | (None, None) => {}
            (None, Some(Ok(wcs))) => image.header = self.observe_header(wcs, image),
            (None, Some(Err(reason))) => {
                if self.is_first(AstrometryWarning::Unsupported) {
                    warn!("{}: {source}: {reason}", AstrometryWarning::Unsupported);
                }
                image.header = HeaderSolution::Unsupported;
            }
        }
        self.images.push_back(image);
    }

    /// Drops what only the frames before `horizon` need.
    pub fn drop_before(&mut self, horizon: u64) {
        self.images.drain(..self.images.partition_point(|image| image.frame < horizon));
        let passed = self.solutions.partition_point(|solved| solved.image.frame <= horizon);
        self.solutions.drain(..passed.saturating_sub(1));
    }

    /// Fills in the points that have a solution, and returns why the others have none.
    pub fn locate(&self, track: &mut Track) -> Option<AstrometryWarning> {
        let (mut measurements, mut warning) = (Vec::new(), None);
        let longest = uncertainty::streak_length(&track.points);
        for (point_index, point) in track.points.iter().enumerate() {
            match self.measure(point_index, point, longest) {
                Ok(measurement) => measurements.push(measurement),
                Err(reason) => warning = warning.or(reason),
            }
        }
        uncertainty::set_positions(&measurements, &mut track.points);
        measurements
            .iter()
            .for_each(|measured| self.describe(&mut track.points[measured.point_index], &measured.direction));
        warning
    }

    /// Adds the magnitude, the azimuth and the elevation to a point that has its position.
    fn describe(&self, point: &mut TrackPoint, direction: &SkyDirection) {
        let magnitude = self
            .image_of(point.frame)
            .and_then(|image| image.zero_point?.magnitude(&point.detection, point.flux_error()));
        let TrackPoint { time, sky: Some(sky), .. } = point else { return };
        sky.magnitude = magnitude;
        sky.horizontal = self.site().and_then(|[latitude, longitude, _]| {
            Some(EarthState::at((*time)?)?.horizontal(direction, latitude, longitude))
        });
    }

    /// The latitude, longitude and height: the pipeline's, or else the frames'.
    pub fn site(&self) -> Option<[f64; 3]> {
        self.config.site().or(self.header_site)
    }

    /// Where positions in a frame look, if it has a solution.
    pub fn directions<const N: usize>(
        &self,
        image: &FrameGeometry,
        positions: [[f64; 2]; N],
    ) -> Option<[SkyDirection; N]> {
        let solved = self.solution_for(image).ok()?;
        match image.header {
            HeaderSolution::Unsupported => None,
            HeaderSolution::Latest => Some(positions.map(|position| solved.wcs.direction(position))),
            HeaderSolution::Absent => {
                solved.propagate(image, positions, self.config.carries_by_earth(solved.is_fixed)).ok()
            }
        }
    }

    /// What is kept of a searched frame.
    pub fn image_of(&self, frame: u64) -> Option<&FrameGeometry> {
        self.images.get(self.images.binary_search_by_key(&frame, |image| image.frame).ok()?)
    }

    /// The same for a track that is final: the reason goes to the log.
    pub fn report(&mut self, track: &mut Track) {
        if let Some(warning) = self.locate(track) {
            self.warn_once(warning);
        }
    }

    /// The supplied solution, once its frame has come. A fixed camera's needs only its time.
    fn apply_supplied(
        &self,
        supplied: &SuppliedSolution,
        image: FrameGeometry,
        source: &str,
    ) -> Option<SolvedFrame> {
        let SuppliedSolution { wcs, shape, frame_id, .. } = supplied;
        let is_at =
            |time: Timestamp| image.time.is_some_and(|own| own.duration_since(time).abs() < SAME_TIME);
        let time = match *frame_id {
            SolvedFrameId::Time(time) if self.config.is_fixed() || is_at(time) => Some(time),
            SolvedFrameId::Frame(frame) if frame == image.frame => image.time,
            SolvedFrameId::File(ref name) if Path::new(source).ends_with(name) => image.time,
            _ => return None,
        };
        let image = FrameGeometry { time, shape: shape.unwrap_or(image.shape), ..image };
        let is_flipped = supplied.image != SolvedImage::Stored && !is_named_as_fits(source);
        let wcs = if is_flipped { wcs.clone().flipped(image.shape.height) } else { wcs.clone() };
        Some(SolvedFrame::stated(image, wcs))
    }

    /// Takes in a frame's own solution. Capture programs may go on writing one that no longer holds.
    fn observe_header(&mut self, wcs: &Wcs, image: FrameGeometry) -> HeaderSolution {
        if let Some(earlier) = self.solutions.back().filter(|earlier| earlier.wcs == *wcs) {
            if self.config.carries_repeats() {
                return HeaderSolution::Absent;
            }
            if earlier.image.sequence == image.sequence {
                if self.config.is_fixed() || earlier.has_moved_in(&image) {
                    self.warn_once(AstrometryWarning::Stale);
                }
                return HeaderSolution::Latest;
            }
            self.warn_once(AstrometryWarning::Inherited);
        }
        self.solutions.push_back(SolvedFrame::stated(image, wcs.clone()));
        HeaderSolution::Latest
    }

    /// The latest solution that can serve a frame, or else the next.
    fn solution_for(&self, image: &FrameGeometry) -> Result<&SolvedFrame, Option<AstrometryWarning>> {
        // The built-in solver tries every sequence, and one that it fails on may be of another camera.
        let serves = |solved: &&SolvedFrame| {
            solved.image.sequence == image.sequence || self.config.is_fixed() && solved.errors.is_none()
        };
        let next = self.solutions.partition_point(|solved| solved.image.frame <= image.frame);
        let mut neighbours = self.solutions.range(next.saturating_sub(1)..).take(2).filter(serves);
        neighbours.find(|solved| solved.image.shape == image.shape).ok_or_else(|| {
            if self.solutions.is_empty() {
                self.config.supplied.as_ref().and(Some(AstrometryWarning::SolvedFrameUnseen))
            } else if self.solutions.iter().any(|solved| serves(&solved)) {
                Some(AstrometryWarning::OtherShape)
            } else {
                Some(AstrometryWarning::OtherSequence)
            }
        })
    }

    /// Fails without a warning where there is nothing to add: most frames have no WCS, and need none.
    fn measure(
        &self,
        point_index: usize,
        point: &TrackPoint,
        streak_length: f64,
    ) -> Result<SkyMeasurement, Option<AstrometryWarning>> {
        let image = self.image_of(point.frame).ok_or(None)?;
        if image.header == HeaderSolution::Unsupported {
            return Err(None);
        }
        let solved = self.solution_for(image)?;
        // As points.csv has it, so that each row agrees with itself at any pixel scale.
        let position =
            [point.detection.x, point.detection.y].map(|pixels| (f64::from(pixels) * 1e3).round() / 1e3);
        let positions = [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]].map(|[x, y]| [position[0] + x, position[1] + y]);
        let propagated = || solved.propagate(image, positions, self.config.carries_by_earth(solved.is_fixed));
        let stated = || positions.map(|position| solved.wcs.direction(position));
        let ([direction, beside @ ..], staleness) = match image.header {
            HeaderSolution::Latest if solved.image.frame == image.frame => (stated(), 0.0),
            // A repeated solution may be stale, by as much as propagating would change it.
            HeaderSolution::Latest => {
                let (stated, propagated) = (stated(), propagated()?);
                (stated, DR2AS * sepp(&stated[0], &propagated[0]))
            }
            _ => (propagated()?, 0.0),
        };
        let steps = beside.map(|beside| pmp(&beside, &direction));
        let scale =
            east_and_north(ra_dec(&direction)).map(|axis| steps.map(|step| DR2AS * pdp(&axis, &step)));
        // An absurd header may overflow.
        if !scale.as_flattened().iter().map(|part| part.abs()).sum::<f64>().is_normal() {
            return Err(Some(AstrometryWarning::Unsupported));
        }
        let bias = f64::hypot(staleness, self.config.solution_error.unwrap_or(solved.error_at(position)));
        let variances = uncertainty::noise_variances(point, image.star_sigma.into(), streak_length, scale);
        Ok(SkyMeasurement { point_index, direction, scale, variances, bias })
    }

    fn is_first(&mut self, warning: AstrometryWarning) -> bool {
        let is_first = !self.is_silent && !self.warned.contains(&warning);
        self.warned.extend(is_first.then_some(warning));
        is_first
    }

    fn warn_once(&mut self, warning: AstrometryWarning) {
        if self.is_first(warning) {
            warn!("{warning}");
        }
    }
}
