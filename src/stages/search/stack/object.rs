//! An object from its discovery on: its latest motion, and its points, each measured on a coadd of a few frames.

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::candidate::{CandidateSeed, CandidateTimeBin, StackCandidate};
use super::coadd::{Coadd, CoaddSpec, PsiPhi, find_peak, with_coadds};
use super::frame_store::FrameStore;
use super::window::{StackWindow, StoredFrame};
use crate::core::cutout::Cutout;
use crate::core::frame::{Detection, PointExposure, Track, TrackMethod, TrackPoint};
use crate::core::layout::ImageLayout;
use crate::stages::common::motion::{LinearMotion, Vector, advance, distance_squared, length};
use crate::stages::common::trajectory::{Trajectory, unnumbered_track};

/// A point is measured on enough frames to have about this many sigma.
const POINT_SNR: f64 = 5.0;
/// It is left out with fewer sigma than this.
const MIN_POINT_SNR: f64 = 2.5;
/// It is left out if it is further than this many star sigmas from the fitted motion.
const MAX_POINT_OFFSET: f64 = 2.0;
/// A track does not begin or end on a point below this, which noise beyond the object's ends would give.
const MIN_END_SNR: f32 = 3.5;
/// The fewest points of a track.
const MIN_POINTS: usize = 3;
/// A fit of a known object needs this many sigma to extend it.
const CONTINUATION_SNR: f64 = 5.0;
/// A time bin does not count for a candidate if the object would give it this share of the candidate's light.
const EXPLAINED_SHARE: f64 = 1.0 / 3.0;
/// A candidate that continues the object is within this many star sigmas of it.
const CONTINUATION_RADIUS: f64 = 4.0;
/// Within this many star sigmas, another's path is its own.
const MATCH_RADIUS: f64 = 2.5;
/// Points that span fewer star sigmas than this are a star's residual, whatever motion was fitted to it.
const MIN_TRAVEL: f64 = 3.0;
/// Two fits of one object diverge by fewer star sigmas than this in a window, even if one has barely found it.
const MAX_DIVERGENCE: f64 = 8.0;

/// An object that stacking has found, and looks for again in each window.
#[derive(Clone, Serialize, Deserialize)]
pub struct StackedObject {
    /// Fitted to the frames in which it was last seen.
    #[serde(rename = "line")]
    motion: LinearMotion,
    /// The time and the position among the stars at which its points begin.
    start: (f64, Vector),
    /// The times of the first and the last frame in which it was seen.
    seen: [f64; 2],
    /// The time of the last frame that went into a point.
    measured: f64,
    frames_per_point: usize,
    /// The frames in the windows that show it.
    window_size: usize,
    /// Whether some of its points have been closed as a track.
    is_reported: bool,
    /// The real noise of its sums.
    #[serde(rename = "scatter")]
    noise: f64,
    star_sigma: f64,
    /// The [`PsiPhi::brightness`] of its brightest fit.
    brightness: f64,
    /// Over all the frames that went into points.
    #[serde(rename = "light")]
    sum: PsiPhi,
    /// Where its first and its latest point lie among the stars.
    ends: Option<[Vector; 2]>,
    /// With neither a velocity nor a significance, until it is reported.
    #[serde(rename = "trail")]
    trajectory: Trajectory,
}

impl StackedObject {
    pub fn new(candidate: &StackCandidate, window: &StackWindow) -> Self {
        let first = window.exposures[candidate.core.start].time;
        let track = unnumbered_track(TrackMethod::Stack, Vec::new(), [0.0; 2], 0.0);
        let radius = (MATCH_RADIUS * window.star_sigma * window.layout.bin as f64) as f32;
        let mut object = Self {
            motion: candidate.motion,
            start: (first, candidate.motion.at_time(first)),
            seen: [first, f64::NEG_INFINITY],
            measured: f64::NEG_INFINITY,
            frames_per_point: 1,
            window_size: window.size,
            is_reported: false,
            noise: candidate.noise,
            star_sigma: window.star_sigma,
            brightness: 0.0,
            sum: PsiPhi::default(),
            ends: None,
            trajectory: Trajectory { track, path: Vec::new(), radius },
        };
        object.update_motion(candidate, window);
        object
    }

    /// Where to look for it again, in a window of its own length, unless it has been missing for all of that.
    pub fn seed(&self, window: &StackWindow) -> Option<CandidateSeed> {
        let (seen, around) = (self.frames(window.exposures), window.nearby_frames());
        let frames = seen.start.max(around.start)..around.end;
        let seed = CandidateSeed { motion: self.motion, frames, is_continuation: true };
        (self.window_size == window.size && seen.end > window.frames.start).then_some(seed)
    }

    /// Whether it has been missing for two of its windows, or in all stored frames. By then the longer ones have been searched for it too.
    pub fn is_lost(&self, exposures: &[StoredFrame]) -> bool {
        let seen = self.frames(exposures);
        seen.is_empty() || seen.end + 2 * self.window_size <= exposures.len()
    }

    /// Whether a candidate is this object, and shows all that is known of it and much more.
    pub fn is_part_of(&self, candidate: &StackCandidate, window: &StackWindow) -> bool {
        /// How many times as long the candidate lasts.
        const LONGER: f64 = 1.25;
        let [first, last] =
            [candidate.core.start, candidate.core.end - 1].map(|frame| window.exposures[frame].time);
        let (known, slack) = (self.seen[1] - self.seen[0], 0.5 * self.window_duration(window));
        !self.is_reported
            && first <= self.seen[0] + slack
            && last >= self.seen[1] - slack
            && last - first > LONGER * known
            && candidate.sum().significance() > self.sum.significance()
            && self.continues_as(candidate, window)
    }

    /// In ticks.
    fn window_duration(&self, window: &StackWindow) -> f64 {
        window.duration() * (self.window_size as f64 / window.size as f64).min(1.0)
    }

    /// Takes a fit of its seed, if that is significant enough.
    pub fn extend(&mut self, fit: &StackCandidate, window: &StackWindow) {
        if fit.sum().significance() >= CONTINUATION_SNR * self.noise {
            self.update_motion(fit, window);
        }
    }

    /// Takes over a candidate's motion, if the candidate is seen later than the object.
    pub fn update_motion(&mut self, candidate: &StackCandidate, window: &StackWindow) {
        let StackWindow { exposures, layout, .. } = *window;
        let (last, frames) = (exposures[candidate.core.end - 1].time, candidate.core.len());
        if last <= self.seen[1] {
            return;
        }
        let points = (candidate.sum().significance() / (POINT_SNR * self.noise)).powi(2);
        // One point to spare, since noise may take one.
        self.frames_per_point = (frames / (points as usize).max(MIN_POINTS + 1)).max(1);
        (self.motion, self.window_size) = (candidate.motion, window.size);
        self.brightness = self.brightness.max(candidate.sum().brightness());
        let unseen = &exposures[self.frames(exposures).end.max(window.nearby_frames().start)..];
        let path = &mut self.trajectory.path;
        path.retain(|(frame, _)| *frame < unseen[0].origin.index);
        let position =
            |frame: &StoredFrame| layout.to_input(frame.locate(&candidate.motion)).map(|part| part as f32);
        path.extend(unseen.iter().map(|frame| (frame.origin.index, position(frame))));
        self.seen[1] = last;
        // Frames in which it was hidden go into no point.
        self.measured = self.measured.max(exposures[candidate.core.start].time.next_down());
    }

    /// The stored frames from the first to the last in which it was seen.
    pub fn frames(&self, exposures: &[StoredFrame]) -> Range<usize> {
        let end = exposures.partition_point(|exposure| exposure.time <= self.seen[1]);
        exposures.partition_point(|exposure| exposure.time < self.seen[0]).min(end)..end
    }

    /// Whether a time bin of a candidate passes close enough to owe much of its light to this object.
    pub fn explains(&self, candidate: &StackCandidate, bin: &CandidateTimeBin, window: &StackWindow) -> bool {
        let (seen, own) = (self.frames(window.exposures), &window.exposures[bin.frames.clone()]);
        let margin = bin.frames.len();
        if bin.frames.start >= seen.end + margin || bin.frames.end + margin <= seen.start {
            return false;
        }
        // A Moffat profile with the core of a filtered star, since real ones have wings.
        let response = |exposure: &StoredFrame| {
            let apart = self.sigmas_from(&candidate.motion, exposure.time, window);
            (1.0 + apart * apart / 8.0).powi(-2)
        };
        let light = self.brightness * own.iter().map(response).sum::<f64>() / own.len() as f64;
        light > EXPLAINED_SHARE * candidate.sum().brightness()
    }

    /// Whether a candidate is the same object, seen again after it was hidden.
    pub fn continues_as(&self, candidate: &StackCandidate, window: &StackWindow) -> bool {
        let times = [self.seen[1], window.exposures[candidate.core.start].time.max(self.seen[1])];
        let divergence = distance_squared(self.motion.velocity, candidate.motion.velocity).sqrt()
            * self.window_duration(window);
        divergence < MAX_DIVERGENCE * window.star_sigma
            && self.sigmas_from(&candidate.motion, times[0].midpoint(times[1]), window) < CONTINUATION_RADIUS
    }

    /// Its distance from another motion at some time, in star sigmas.
    fn sigmas_from(&self, other: &LinearMotion, time: f64, window: &StackWindow) -> f64 {
        distance_squared(self.motion.at_time(time), other.at_time(time)).sqrt() / window.star_sigma
    }

    /// Its latest speed, in pixels per tick.
    pub fn speed(&self) -> f64 {
        length(self.motion.velocity)
    }

    /// How many frames its path has.
    pub fn path_length(&self) -> usize {
        self.trajectory.path.len()
    }

    /// Its trajectory so far, if it has moved and has enough points. `interval` is in ticks per frame.
    pub fn report(&self, interval: f64, layout: &ImageLayout) -> Option<Trajectory> {
        let [first, latest] = self.ends?;
        let has_moved = distance_squared(first, latest).sqrt() >= MIN_TRAVEL * self.star_sigma;
        let mut trajectory = (has_moved && self.trajectory.track.points.len() >= MIN_POINTS)
            .then(|| self.trajectory.clone())?;
        trim(&mut trajectory.track);
        let overall = LinearMotion::through(self.start, (self.seen[1], self.motion.at_time(self.seen[1])));
        trajectory.track.velocity = overall.velocity.map(|per_tick| per_tick * interval * layout.bin as f64);
        trajectory.track.snr = self.sum.significance() / self.noise;
        Some(trajectory)
    }

    /// Forgets what has been reported, and goes on as a new track.
    pub fn restart(&mut self) {
        let Trajectory { track, path, .. } = &mut self.trajectory;
        let last = track.points.last().map_or(0, |point| point.frame);
        path.retain(|(frame, _)| *frame > last);
        (track.points, track.cutouts, self.sum) = (Vec::new(), Vec::new(), PsiPhi::default());
        (self.ends, self.is_reported) = (None, true);
        self.start = (self.measured, self.motion.at_time(self.measured));
    }

    /// The coadds on which its next points can be measured, as alike in length as can be.
    fn point_specs(&self, exposures: &[StoredFrame]) -> Vec<CoaddSpec> {
        let waiting =
            exposures.partition_point(|exposure| exposure.time <= self.measured)..self.frames(exposures).end;
        let count = waiting.len() / self.frames_per_point;
        let edge = |run| waiting.start + run * waiting.len() / count;
        (0..count).map(|run| CoaddSpec::along(exposures, edge(run)..edge(run + 1), &self.motion)).collect()
    }

    /// The peak of a coadd as a point of the frame in its middle, with its cutout and its position among the stars.
    fn point(&self, coadd: &Coadd, window: &StackWindow) -> Option<(TrackPoint, Cutout, Vector)> {
        let (own, layout) = (&window.exposures[coadd.spec.frames.clone()], window.layout);
        let time_offset = |exposure: &StoredFrame| (exposure.time - coadd.spec.time).abs();
        let middle = own.iter().min_by(|a, b| time_offset(a).total_cmp(&time_offset(b)))?;
        let sigmas = |offset| coadd.sample(offset).significance() / self.noise;
        let offset = find_peak(sigmas);
        let (sum, [x, y]) = (coadd.sample(offset), advance(middle.locate(&self.motion), offset, 1.0));
        let is_inside = |part: f64, side: usize| (-0.5..side as f64 - 0.5).contains(&part);
        let is_valid =
            sigmas(offset) >= MIN_POINT_SNR && length(offset) <= MAX_POINT_OFFSET * middle.star_sigma;
        if !(is_valid && is_inside(x, layout.shape.width) && is_inside(y, layout.shape.height)) {
            return None;
        }
        let flux_unit = own.iter().map(|exposure| exposure.flux_unit).sum::<f64>() / own.len() as f64;
        let registered = middle.to_stars([x, y]);
        let [x, y, flux, snr] = [x, y, flux_unit * sum.psi / sum.phi, sigmas(offset)].map(|part| part as f32);
        let detection = layout.detection(Detection { x, y, flux, snr, reach: [0.0; 2], size: 0.0 });
        let time = middle.origin.time_at_row(detection.y.into());
        let cutout =
            Cutout::around([0.0; 2], |x, y| sigmas(advance(offset, [x.into(), y.into()], 1.0)) as f32);
        let exposure = PointExposure {
            seconds: own.iter().map(|frame| frame.origin.exposure).sum(),
            stacked: Some(own.len() as u32).filter(|&frames| frames > 1),
        };
        Some((
            TrackPoint { frame: middle.origin.index, time, detection, sky: None, exposure, errors: None },
            cutout,
            registered,
        ))
    }
}

/// Drops faint points from both ends.
fn trim(track: &mut Track) {
    for is_start in [true, false] {
        while track.points.len() > MIN_POINTS {
            let end = if is_start { 0 } else { track.points.len() - 1 };
            if track.points[end].detection.snr >= MIN_END_SNR {
                break;
            }
            track.points.remove(end);
            track.cutouts.remove(end);
        }
    }
}

/// Gives each object the points of the frames in which it has been seen since its last.
pub fn measure_points(
    store: &dyn FrameStore,
    window: &StackWindow,
    objects: &mut [StackedObject],
) -> Result<()> {
    let specs_of = |object: &StackedObject| object.point_specs(window.exposures);
    let results = with_coadds(store, objects, specs_of, |object, coadds| {
        let time = |coadd: &Coadd| window.exposures[coadd.spec.frames.end - 1].time;
        let result = |coadd| (time(coadd), coadd.sample([0.0; 2]), object.point(coadd, window));
        coadds.par_iter().map(result).collect::<Vec<_>>()
    })?;
    for (object, results) in objects.iter_mut().zip(results) {
        for (time, sum, peak) in results {
            (object.measured, object.sum) = (time, object.sum + sum);
            let Some((point, cutout, registered)) = peak else { continue };
            object.trajectory.track.points.push(point);
            object.trajectory.track.cutouts.push(cutout);
            object.ends.get_or_insert([registered; 2])[1] = registered;
        }
    }
    Ok(())
}
