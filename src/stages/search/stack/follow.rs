//! An object from its discovery on: its line of late, and its points, each measured on a sum of a few frames.

use std::ops::Range;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::candidate::{CandidateBlock, CandidateSeed, StackCandidate};
use super::exposure::{LinearMotion, StoredFrame, split};
use super::judge::AcceptedCandidate;
use super::view::{Coadd, CoaddSpec, PsiPhi, climb, look};
use super::window::StackWindow;
use crate::core::cutout::Cutout;
use crate::core::frame::{Detection, Track, TrackMethod, TrackPoint};
use crate::core::layout::ImageLayout;
use crate::stages::common::frame_store::FrameStore;
use crate::stages::common::trajectory::Trajectory;
use crate::stages::common::vector::{Vector, advance, distance_squared, length};

/// A point is measured on enough frames to have about this many sigma,
const POINT_SNR: f64 = 5.0;
/// and is left out with less than this,
const FAINTEST_POINT: f64 = 2.5;
/// or further than this many star sigmas from the line.
const POINT_REACH: f64 = 2.0;
/// A track does not begin or end on a point below this, which noise beyond the object's ends would give.
const FAINTEST_END: f32 = 3.5;
/// The fewest points of a track.
const FEWEST_POINTS: usize = 3;
/// A fit of a known object needs this many sigma to carry it on.
const FOLLOWED_SNR: f64 = 5.0;
/// Within this many star sigmas, the object's light would pass for another's.
const GLOW: f64 = 4.0;
/// Within this many, another's path is its own.
const SAME_PATH: f64 = 2.5;
/// Points that span fewer than this many are a star's residue, whatever line was fitted to it.
const SHORTEST_WAY: f64 = 3.0;
/// Two fits of one object part by less than this many in a window, even if one has barely found it.
const PARTING: f64 = 8.0;

#[derive(Clone, Serialize, Deserialize)]
pub struct StackedObject {
    /// Of the frames in which it was last seen.
    line: LinearMotion,
    /// Its time and place among the stars where its points begin.
    start: (f64, Vector),
    /// The times of the first and the last frame in which it was seen.
    seen: [f64; 2],
    /// The time of the last frame that went into a point.
    measured: f64,
    frames_per_point: usize,
    /// The real noise of its sums.
    scatter: f64,
    star_sigma: f64,
    /// Of all the frames that went into points.
    light: PsiPhi,
    /// Where its first and its latest point lie among the stars.
    ends: Option<[Vector; 2]>,
    /// With neither a velocity nor a significance, until it is reported.
    trail: Trajectory,
}

impl StackedObject {
    pub fn new(
        AcceptedCandidate { candidate, scatter }: &AcceptedCandidate,
        window: &StackWindow,
        layout: &ImageLayout,
    ) -> Self {
        let first = window.exposures[candidate.core.start].time;
        let track = Track {
            id: 0,
            points: vec![],
            velocity: [0.0; 2],
            snr: 0.0,
            method: TrackMethod::Stack,
            cutouts: vec![],
        };
        let radius = (SAME_PATH * window.star_sigma() * layout.bin as f64) as f32;
        let mut followed = Self {
            line: candidate.line,
            start: (first, candidate.line.at_time(first)),
            seen: [first, f64::NEG_INFINITY],
            measured: f64::NEG_INFINITY,
            frames_per_point: 1,
            scatter: *scatter,
            star_sigma: window.star_sigma(),
            light: PsiPhi::default(),
            ends: None,
            trail: Trajectory { track, path: Vec::new(), radius },
        };
        followed.adopt(candidate, window.exposures, layout);
        followed
    }

    /// Where to look for it again, unless it has been missing for a whole window.
    pub fn lead(&self, window: &StackWindow) -> Option<CandidateSeed> {
        let (seen, around) = (self.frames(window.exposures), window.surroundings());
        let frames = seen.start.max(around.start)..around.end;
        (seen.end > window.frames.start).then_some(CandidateSeed {
            line: self.line,
            frames,
            is_anchored: true,
        })
    }

    /// Takes a fit of its lead, if that shows it in later frames.
    pub fn carry_on(&mut self, fit: &StackCandidate, exposures: &[StoredFrame], layout: &ImageLayout) {
        if fit.light().significance() >= FOLLOWED_SNR * self.scatter {
            self.adopt(fit, exposures, layout);
        }
    }

    /// Goes on as a candidate does, if that is seen later than itself.
    pub fn adopt(&mut self, candidate: &StackCandidate, exposures: &[StoredFrame], layout: &ImageLayout) {
        let (last, frames) = (exposures[candidate.core.end - 1].time, candidate.core.len());
        if last <= self.seen[1] {
            return;
        }
        let points = (candidate.light().significance() / (POINT_SNR * self.scatter)).powi(2);
        self.frames_per_point = (frames / (points as usize).max(FEWEST_POINTS)).max(1);
        self.line = candidate.line;
        let unseen = &exposures[self.frames(exposures).end..];
        self.trail.path.retain(|(frame, _)| *frame < unseen[0].origin.index);
        let place = |exposure| layout.to_input(candidate.line.on(exposure)).map(|part| part as f32);
        self.trail.path.extend(unseen.iter().map(|exposure| (exposure.origin.index, place(exposure))));
        self.seen[1] = last;
        // Frames in which it was hidden go into no point.
        self.measured = self.measured.max(exposures[candidate.core.start].time.next_down());
    }

    /// The shelved frames from the first to the last in which it was seen.
    pub fn frames(&self, exposures: &[StoredFrame]) -> Range<usize> {
        let end = exposures.partition_point(|exposure| exposure.time <= self.seen[1]);
        exposures.partition_point(|exposure| exposure.time < self.seen[0]).min(end)..end
    }

    /// Whether a block of a candidate passes close enough to have its light.
    pub fn lights(&self, candidate: &StackCandidate, block: &CandidateBlock, window: &StackWindow) -> bool {
        let (seen, own) = (self.frames(window.exposures), &window.exposures[block.frames.clone()]);
        let is_close = |exposure: &StoredFrame| self.is_within(GLOW, &candidate.line, exposure.time, window);
        let margin = block.frames.len();
        block.frames.start < seen.end + margin
            && block.frames.end + margin > seen.start
            && own.iter().any(is_close)
    }

    /// Whether a candidate is the same object, seen again after it was hidden.
    pub fn continues_as(&self, candidate: &StackCandidate, window: &StackWindow) -> bool {
        let times = [self.seen[1], window.exposures[candidate.core.start].time.max(self.seen[1])];
        let parting =
            distance_squared(self.line.velocity, candidate.line.velocity).sqrt() * window.duration();
        parting < PARTING * window.star_sigma()
            && self.is_within(GLOW, &candidate.line, times[0].midpoint(times[1]), window)
    }

    fn is_within(&self, sigmas: f64, other: &LinearMotion, time: f64, window: &StackWindow) -> bool {
        distance_squared(self.line.at_time(time), other.at_time(time))
            < (sigmas * window.star_sigma()).powi(2)
    }

    /// Pixels per tick, of late.
    pub fn speed(&self) -> f64 {
        length(self.line.velocity)
    }

    /// How many frames its path has.
    pub fn age(&self) -> usize {
        self.trail.path.len()
    }

    /// What it amounts to so far, with `pace` ticks to a frame, if it has moved and has enough points.
    pub fn report(&self, pace: f64, layout: &ImageLayout) -> Option<Trajectory> {
        let [first, latest] = self.ends?;
        let has_moved = distance_squared(first, latest).sqrt() >= SHORTEST_WAY * self.star_sigma;
        let mut trail =
            (has_moved && self.trail.track.points.len() >= FEWEST_POINTS).then(|| self.trail.clone())?;
        trim(&mut trail.track);
        let overall = LinearMotion::through(self.start, (self.seen[1], self.line.at_time(self.seen[1])));
        trail.track.velocity = overall.velocity.map(|per_tick| per_tick * pace * layout.bin as f64);
        trail.track.snr = self.light.significance() / self.scatter;
        Some(trail)
    }

    /// Forgets what has been reported, and goes on as a new track.
    pub fn start_anew(&mut self) {
        let Trajectory { track, path, .. } = &mut self.trail;
        let last = track.points.last().map_or(0, |point| point.frame);
        path.retain(|(frame, _)| *frame > last);
        (track.points, track.cutouts, self.light) = (Vec::new(), Vec::new(), PsiPhi::default());
        self.ends = None;
        self.start = (self.measured, self.line.at_time(self.measured));
    }

    /// The sums on which its next points can be measured.
    fn piles(&self, exposures: &[StoredFrame]) -> Vec<CoaddSpec> {
        let waiting =
            exposures.partition_point(|exposure| exposure.time <= self.measured)..self.frames(exposures).end;
        let runs = split(waiting.clone(), waiting.len() / self.frames_per_point);
        runs.map(|frames| CoaddSpec::new(exposures, frames, |exposure| self.line.on(exposure))).collect()
    }

    /// The summit of a sum, as a point of the frame in its middle.
    fn point(&self, layer: &Coadd, exposures: &[StoredFrame], layout: &ImageLayout) -> Option<StackedPeak> {
        let own = &exposures[layer.pile.frames.clone()];
        let remoteness = |exposure: &StoredFrame| (exposure.time - layer.pile.time).abs();
        let middle = own.iter().min_by(|a, b| remoteness(a).total_cmp(&remoteness(b)))?;
        let sigmas = |offset| layer.at(offset).significance() / self.scatter;
        let offset = climb(sigmas);
        let (light, [x, y]) = (layer.at(offset), advance(self.line.on(middle), offset, 1.0));
        let holds = |part: f64, side: usize| (-0.5..side as f64 - 0.5).contains(&part);
        let is_sound = sigmas(offset) >= FAINTEST_POINT && length(offset) <= POINT_REACH * middle.star_sigma;
        if !(is_sound && holds(x, layout.shape.width) && holds(y, layout.shape.height)) {
            return None;
        }
        let flux_unit = own.iter().map(|exposure| exposure.flux_unit).sum::<f64>() / own.len() as f64;
        let among_stars = middle.among_stars([x, y]);
        let [x, y, flux, snr] =
            [x, y, flux_unit * light.signal / light.weight, sigmas(offset)].map(|part| part as f32);
        let detection = layout.detection(Detection { x, y, flux, snr, reach: [0.0; 2] });
        let time = middle.origin.time_at_row(detection.y.into());
        let cutout =
            Cutout::around([0.0; 2], |x, y| sigmas(advance(offset, [x.into(), y.into()], 1.0)) as f32);
        Some(StackedPeak {
            point: TrackPoint { frame: middle.origin.index, time, detection, sky: None },
            cutout,
            among_stars,
        })
    }

    fn add(&mut self, StackedPeak { point, cutout, among_stars }: StackedPeak) {
        self.trail.track.points.push(point);
        self.trail.track.cutouts.push(cutout);
        self.ends.get_or_insert([among_stars; 2])[1] = among_stars;
    }
}

struct StackedPeak {
    point: TrackPoint,
    cutout: Cutout,
    among_stars: Vector,
}

fn trim(track: &mut Track) {
    for is_start in [true, false] {
        while track.points.len() > FEWEST_POINTS {
            let end = if is_start { 0 } else { track.points.len() - 1 };
            if track.points[end].detection.snr >= FAINTEST_END {
                break;
            }
            track.points.remove(end);
            track.cutouts.remove(end);
        }
    }
}

/// Gives each object the points of the frames in which it has been seen since its last.
pub fn measure(
    frame_store: &dyn FrameStore,
    all: &mut [StackedObject],
    exposures: &[StoredFrame],
    layout: &ImageLayout,
) -> Result<()> {
    let read = |followed: &StackedObject, layers: &[Coadd]| -> Vec<_> {
        let reading = |layer: &Coadd| {
            (
                exposures[layer.pile.frames.end - 1].time,
                layer.at([0.0; 2]),
                followed.point(layer, exposures, layout),
            )
        };
        layers.iter().map(reading).collect()
    };
    let readings = look(frame_store, all, |followed| followed.piles(exposures), read)?;
    for (followed, readings) in all.iter_mut().zip(readings) {
        for (time, light, summit) in readings {
            (followed.measured, followed.light) = (time, followed.light + light);
            if let Some(summit) = summit {
                followed.add(summit);
            }
        }
    }
    Ok(())
}
