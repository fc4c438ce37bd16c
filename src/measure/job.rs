//! The measuring of some tracks. A job has its own share of what is kept, so it can run while more frames arrive.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::{mem, ptr};

use jiff::SignedDuration;
use rayon::prelude::*;

use super::blends::LightPath;
use super::fit::Measurement;
use super::object::ObjectModel;
use super::path::{ObjectPath, ObjectPoint, fitted_line};
use super::sampled_frames::SampledFrames;
use super::stacked;
use crate::core::frame::{Detection, PointErrors, Track, TrackMethod, TrackPoint};
use crate::stages::common::motion::{Vector, advance, between};

/// A point's frame, and the bits of its detection's column and row.
type PointKey = (u64, [u32; 2]);
pub type PointMeasurements = BTreeMap<PointKey, Measurement>;

/// Frames whose pixels are kept no longer, so that the open tracks' points in them are measured now.
pub struct PassedFrames {
    pub frames: RangeInclusive<u64>,
    pub open: Vec<Vec<TrackPoint>>,
    /// No track will have a point before this frame.
    pub horizon: u64,
}

/// The fits that are due after one frame.
pub struct MeasuringJob {
    pub(super) sampled: SampledFrames,
    /// How many frames the template of `whiten` has.
    pub(super) history: usize,
    /// Those that are about to be reported, and the points of any other objects that are not yet.
    pub(super) tracks: Vec<Track>,
    pub(super) open: Vec<Vec<TrackPoint>>,
    pub(super) passed: Option<PassedFrames>,
    pub(super) ends_sequence: bool,
}

/// A job that has run.
pub struct FittedTracks {
    pub(super) job: MeasuringJob,
    /// For each of its tracks: the points that still had their pixels, and where its light was.
    of_tracks: Vec<(PointMeasurements, Option<LightPath>)>,
    open_paths: Vec<LightPath>,
    /// The points in the passed frames.
    pub(super) of_open: Vec<(PointKey, Measurement)>,
}

impl FittedTracks {
    /// Takes the tracks, with their points as they were fitted now or `earlier`, and their paths. Points near another
    /// object, which may have been `reported`, get greater errors.
    pub(super) fn apply(
        &mut self,
        earlier: &PointMeasurements,
        reported: &[LightPath],
    ) -> (Vec<Track>, Vec<LightPath>) {
        let (mut tracks, job) = (mem::take(&mut self.job.tracks), &self.job);
        let paths = || self.of_tracks.iter().flat_map(|(_, path)| path);
        tracks.par_iter_mut().zip(&self.of_tracks).with_min_len(4).for_each(|(track, (fitted, own))| {
            let Some(own) = own else { return };
            job.measure_track(track, fitted, earlier);
            let others = paths().chain(&self.open_paths).chain(reported);
            for other in others.filter(|other| !ptr::eq(own, *other) && own.may_meet(other)) {
                for TrackPoint { frame, detection, errors, .. } in &mut track.points {
                    let position = [detection.x, detection.y].map(f64::from);
                    let known = errors.zip(job.sampled.facts_of(*frame));
                    *errors = known.map(|(errors, frame)| own.blended(other, frame, position, errors));
                }
            }
        });
        (tracks, self.of_tracks.drain(..).filter_map(|(_, path)| path).collect())
    }
}

impl MeasuringJob {
    /// Does nearly all of the work, which needs no other job's results.
    pub fn run(mut self) -> FittedTracks {
        let mut tracks = mem::take(&mut self.tracks);
        let light_path = |points: &[TrackPoint]| self.path_of(points).map(|path| LightPath::of(&path));
        let fit_track = |track: &mut Track| match track.method {
            TrackMethod::Streak => {
                self.measure_lone_streak(&mut track.points);
                Default::default()
            }
            TrackMethod::Stack => (BTreeMap::new(), light_path(&track.points)),
            TrackMethod::Link => {
                (self.fit_points(&track.points, |_| true).into_iter().collect(), light_path(&track.points))
            }
        };
        let fit_passed = |PassedFrames { frames, open, .. }: &PassedFrames| {
            let fit = |points: &Vec<TrackPoint>| self.fit_points(points, |frame| frames.contains(&frame));
            open.par_iter().flat_map_iter(fit).collect()
        };
        let (of_tracks, of_open) = rayon::join(
            || tracks.par_iter_mut().map(fit_track).collect(),
            || self.passed.as_ref().map_or_else(Vec::new, fit_passed),
        );
        let open_paths = self.open.iter().filter_map(|points| light_path(points)).collect();
        FittedTracks { job: Self { tracks, ..self }, of_tracks, open_paths, of_open }
    }

    fn measure_track(&self, track: &mut Track, fitted: &PointMeasurements, earlier: &PointMeasurements) {
        let Some(path) = self.path_of(&track.points) else { return };
        let is_stacked =
            |point: &TrackPoint| track.method == TrackMethod::Stack || point.exposure.stacked.is_some();
        let is_masked = |frame: u64| {
            let slot = track.points.binary_search_by_key(&frame, |point| point.frame);
            slot.is_ok_and(|slot| !is_stacked(&track.points[slot]))
        };
        let measurement = |point: &TrackPoint| match is_stacked(point) {
            true => stacked::corrected(&self.sampled, &path, point, self.history, is_masked),
            false => fitted.get(&key_of(point)).or(earlier.get(&key_of(point))).copied(),
        };
        let measurements = Vec::from_iter(track.points.iter().map(measurement));
        let mut moves = Vec::new();
        for (point, measurement) in track.points.iter_mut().zip(measurements) {
            let Some(frame) = self.sampled.facts_of(point.frame) else { continue };
            let Some(Measurement { source, errors, .. }) = measurement else {
                // A detection's own flux lacks the wings, unless it is a sum.
                if point.detection.size == 0.0 {
                    point.detection.flux /=
                        self.sampled.profile_at(frame).filtered(0.0)[0].clamp(0.5, 1.0) as f32;
                }
                continue;
            };
            let detected = ObjectPoint::new(frame, point.detection).position;
            moves.push((frame.moment, between(detected, frame.to_stars(source.centre))));
            set_point(point, source.centre, source.flux, errors, frame.row_time);
        }
        // The velocity was fitted to the detections, and moves with them.
        if track.method == TrackMethod::Link && 2 * moves.len() > track.points.len() {
            track.velocity = advance(track.velocity, fitted_line(&moves).velocity, 1.0);
        }
    }

    /// Its two points are its ends.
    fn measure_lone_streak(&self, ends: &mut [TrackPoint]) -> Option<()> {
        let frame = self.sampled.facts_of(ends[0].frame)?;
        let streak = self.sampled.pixels_of(frame.index)?.streak_to(&ends[0].detection)?;
        let path = ObjectPath(vec![ObjectPoint::new(frame, streak)]);
        let Measurement { source, end_errors, .. } =
            ObjectModel::new(&self.sampled, &path, self.history as u64).measure(&[0]).pop()??;
        for (point, side) in ends.iter_mut().zip([-1.0, 1.0]) {
            let end = advance(source.centre, source.reach(), side);
            // Where the frame's edge cuts it, nothing shows how far it went on.
            let is_seen = frame.used.shape.holds(frame.used.cell(end));
            let detected = [point.detection.x, point.detection.y].map(f64::from);
            set_point(point, if is_seen { end } else { detected }, source.flux, end_errors, frame.row_time);
        }
        Some(())
    }

    /// Measures those of an object's points that are in `wanted` frames, and still have their pixels.
    fn fit_points(
        &self,
        points: &[TrackPoint],
        wanted: impl Fn(u64) -> bool,
    ) -> Vec<(PointKey, Measurement)> {
        let Some(path) = self.path_of(points) else { return Vec::new() };
        let is_due = |&slot: &usize| {
            let frame = path.0[slot].frame.index;
            wanted(frame) && self.sampled.pixels_of(frame).is_some()
        };
        let slots = Vec::from_iter((0..path.0.len()).filter(is_due));
        if slots.is_empty() {
            return Vec::new();
        }
        let measurements = ObjectModel::new(&self.sampled, &path, self.history as u64).measure(&slots);
        let keys = slots.into_iter().map(|slot| key_at(path.0[slot].frame.index, &path.0[slot].detection));
        keys.zip(measurements).filter_map(|(key, measurement)| Some((key, measurement?))).collect()
    }

    fn path_of(&self, points: &[TrackPoint]) -> Option<ObjectPath<'_>> {
        let point =
            |point: &TrackPoint| Some(ObjectPoint::new(self.sampled.facts_of(point.frame)?, point.detection));
        Some(ObjectPath(points.iter().filter_map(point).collect())).filter(|path| !path.0.is_empty())
    }
}

fn key_of(point: &TrackPoint) -> PointKey {
    key_at(point.frame, &point.detection)
}

fn key_at(frame: u64, detection: &Detection) -> PointKey {
    (frame, [detection.x, detection.y].map(f32::to_bits))
}

/// With a rolling shutter, its time follows its row.
fn set_point(point: &mut TrackPoint, [x, y]: Vector, flux: f64, errors: PointErrors, row_time: f64) {
    let delay = SignedDuration::try_from_secs_f64((y - f64::from(point.detection.y)) * row_time);
    point.time = point.time.map(|time| time.checked_add(delay.unwrap_or_default()).unwrap_or(time));
    point.detection = Detection { x: x as f32, y: y as f32, flux: flux as f32, ..point.detection };
    point.errors = Some(errors);
}
