//! Fits seeds into candidates, and keeps those that neither noise nor an artefact explains.

use std::f64::consts::TAU;
use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::coadd::{Coadd, CoaddSpec, PsiPhi, find_peak, refine, sum_along, with_coadds};
use super::frame_store::FrameStore;
use super::window::{StackWindow, StoredFrame, TOO_FEW_FRAMES};
use crate::core::rejection::RejectionReason;
use crate::core::statistics::{from_sortable, median, sortable};
use crate::stages::common::motion::{LinearMotion, Vector, advance, between, length};

/// A candidate spans at least this share of a full window's frames, if there are that many.
const MIN_SPAN_SHARE: f64 = 0.75;
/// A time bin belongs to its core if it adds this much to the chi-square. The fit leans toward noise beyond its ends.
const CORE_COST: f64 = 2.0;
/// The radius of the ring on which a point source has faded: in star sigmas, and at most in pixels.
const RING_SIGMAS: f64 = 4.0;
const MAX_RING_RADIUS: f64 = 12.0;
const RING_SAMPLES: u32 = 16;

/// The noise of a sum is taken to be no less than this share of what independent frames would give.
const MIN_NOISE: f64 = 0.85;
/// That noise is measured at this many positions along each axis.
const CONTROLS: usize = 8;
/// Each half of a candidate has this share of the threshold. An even one at the threshold has 0.71.
const HALF_SHARE: f64 = 0.35;
/// This share is left without its two best eighths. An even one at the threshold keeps about 0.73.
const REST_SHARE: f64 = 0.68;
/// Nothing on the ring around it reaches this share of its own significance.
const RING_SHARE: f64 = 0.6;
/// Nothing stationary on its path reaches this share.
const STATIONARY_SHARE: f64 = 0.7;
/// What stays within this many star sigmas on the sensor may be a target that the mount follows.
const FOLLOWED_SIGMAS: f64 = 2.0;
/// This many star sigmas to either side, it keeps more than this share of its significance. A point source keeps
/// 0.57, and a single pixel 0.32.
const FLANK_SIGMAS: f64 = 1.5;
const MIN_FLANK_SHARE: f64 = 0.45;

/// Where to look for a candidate.
pub struct CandidateSeed {
    /// Among the stars.
    pub motion: LinearMotion,
    /// The frames that it may be seen in.
    pub frames: Range<usize>,
    /// Whether it continues a known object, and so must begin in the first of them.
    pub is_continuation: bool,
}

/// What a few consecutive frames show of a candidate.
pub struct CandidateTimeBin {
    pub frames: Range<usize>,
    /// With the background taken off.
    pub sum: PsiPhi,
}

/// A seed that has been fitted.
pub struct StackCandidate {
    /// Among the stars.
    pub motion: LinearMotion,
    /// The frames on which it is judged.
    pub frames: Range<usize>,
    /// The part of them that holds its light, which may be too short to test it on.
    pub core: Range<usize>,
    /// The time bins of `frames`, in order.
    pub bins: Vec<CandidateTimeBin>,
    /// The noise of sums along its velocity, in sigma. It is `MIN_NOISE` until [`test_motion`] measures it.
    pub noise: f64,
    /// What else explains it, if anything does.
    pub rejection: Option<RejectionReason>,
}

impl StackCandidate {
    pub fn sum(&self) -> PsiPhi {
        self.bins.iter().map(|bin| bin.sum).sum()
    }

    /// Whether it passes the threshold all along, without the time bins that a known object explains.
    pub fn passes_threshold(
        &self,
        window: &StackWindow,
        is_explained: impl Fn(&CandidateTimeBin) -> bool,
    ) -> bool {
        let threshold = window.threshold(self.frames.clone()) * self.noise;
        let sums: Vec<PsiPhi> =
            self.bins.iter().filter(|bin| !is_explained(bin)).map(|bin| bin.sum).collect();
        let significance =
            |parts: [&[PsiPhi]; 2]| parts.into_iter().flatten().copied().sum::<PsiPhi>().significance();
        let (count, quarter) = (sums.len(), sums.len().div_ceil(4));
        let halves = [&sums[..count.div_ceil(2)], &sums[count / 2..]];
        let without = |start: usize| significance([&sums[..start], &sums[start + quarter..]]);
        significance([&sums, &[]]) >= threshold
            && halves.iter().all(|half| significance([half, &[]]) >= HALF_SHARE * threshold)
            && (0..=count - quarter).all(|start| without(start) >= REST_SHARE * threshold)
    }

    fn middle<'a>(&self, exposures: &'a [StoredFrame]) -> &'a StoredFrame {
        &exposures[self.frames.start.midpoint(self.frames.end)]
    }
}

/// Fits the motion and the span of frames of each seed. One with too few frames gives nothing.
pub fn fit(
    store: &dyn FrameStore,
    window: &StackWindow,
    seeds: &[CandidateSeed],
) -> Result<Vec<Option<StackCandidate>>> {
    let specs_of = |seed: &CandidateSeed| {
        let bins = window.time_bins(seed.frames.clone()).into_iter();
        bins.map(|bin| CoaddSpec::along(window.exposures, bin, &seed.motion)).collect()
    };
    let usual_span = (MIN_SPAN_SHARE * window.size as f64) as usize;
    let ring = (RING_SIGMAS * window.star_sigma).min(MAX_RING_RADIUS);
    with_coadds(store, seeds, specs_of, |seed, coadds| {
        let shortest = usual_span.min(seed.frames.len()).max(TOO_FEW_FRAMES + 1);
        let span =
            |correction: &LinearMotion| best_span(coadds, correction, shortest, seed.is_continuation, 0.0);
        let correction = refine(span(&LinearMotion::default())?, &LinearMotion::default());
        let seen = span(&correction)?;
        let correction = refine(seen, &correction);
        let frames = frames_of(seen);
        let background = background(seen);
        let bin = |coadd: &Coadd| {
            let PsiPhi { psi, phi } = coadd.along(&correction);
            let sum = PsiPhi { psi: psi - background * phi, phi };
            CandidateTimeBin { frames: coadd.spec.frames.clone(), sum }
        };
        let on_ring = |sample: u32| {
            let (sin, cos) = (TAU * f64::from(sample) / f64::from(RING_SAMPLES)).sin_cos();
            let position = advance(correction.position, [cos, sin], ring);
            sum_along(seen, &LinearMotion { position, ..correction }).significance()
        };
        let bins = Vec::from_iter(seen.iter().map(bin));
        let ring_peak = (0..RING_SAMPLES).map(on_ring).fold(0.0, f64::max);
        // A wide point source has not quite faded on the ring.
        let ring_share = RING_SHARE + (1.0 - RING_SHARE) * (-(0.5 * ring / window.star_sigma).powi(2)).exp();
        let is_point_like =
            ring_peak < ring_share * bins.iter().map(|bin| bin.sum).sum::<PsiPhi>().significance();
        Some(StackCandidate {
            motion: corrected(&seed.motion, &correction, &window.exposures[frames.clone()]),
            frames,
            core: frames_of(best_span(seen, &correction, shortest / 3, seed.is_continuation, CORE_COST)?),
            bins,
            rejection: (!is_point_like).then_some(RejectionReason::Edge),
            noise: MIN_NOISE,
        })
    })
}

fn frames_of(coadds: &[Coadd]) -> Range<usize> {
    coadds[0].spec.frames.start..coadds[coadds.len() - 1].spec.frames.end
}

/// Adds `correction`, a motion within the stamps around `motion`, and returns the result among the stars.
fn corrected(motion: &LinearMotion, correction: &LinearMotion, exposures: &[StoredFrame]) -> LinearMotion {
    let [from, to] = [&exposures[0], &exposures[exposures.len() - 1]].map(|exposure| {
        let position = advance(exposure.locate(motion), correction.at_time(exposure.time), 1.0);
        (exposure.time, exposure.to_stars(position))
    });
    LinearMotion::through(from, to)
}

/// The most significant run of coadds that has at least `shortest` frames, if each costs `cost` in chi-square.
fn best_span<'a, 'b>(
    coadds: &'a [Coadd<'b>],
    correction: &LinearMotion,
    shortest: usize,
    is_continuation: bool,
    cost: f64,
) -> Option<&'a [Coadd<'b>]> {
    let sums: Vec<PsiPhi> = coadds.iter().map(|coadd| coadd.along(correction)).collect();
    let mut best = (f64::NEG_INFINITY, None);
    for first in 0..if is_continuation { 1 } else { coadds.len() } {
        let mut sum = PsiPhi::default();
        for last in first..coadds.len() {
            sum = sum + sums[last];
            let worth = sum.significance() * sum.significance().abs() - cost * (last - first) as f64;
            if worth > best.0 && frames_of(&coadds[first..=last]).len() >= shortest {
                best = (worth, Some(&coadds[first..=last]));
            }
        }
    }
    best.1
}

/// The psi per phi that the whole neighbourhood has, as in a bright star's halo. It is never below zero.
fn background(coadds: &[Coadd]) -> f64 {
    const STEP: usize = 3;
    let mut sums: Vec<PsiPhi> = coadds[0].pixels(STEP).collect();
    for coadd in &coadds[1..] {
        sums.iter_mut().zip(coadd.pixels(STEP)).for_each(|(sum, pixel)| *sum = *sum + pixel);
    }
    median(sums.iter().map(|sum| sum.psi / sum.phi)).unwrap_or(0.0).max(0.0)
}

/// Marks the candidates that something stationary explains as well, and measures the noise of all.
pub fn test_motion(
    store: &dyn FrameStore,
    window: &StackWindow,
    candidates: Vec<StackCandidate>,
) -> Result<Vec<StackCandidate>> {
    let (exposures, shape) = (window.exposures, window.layout.shape);
    let spread = |step: usize, length: usize| (step as f64 + 0.5) / CONTROLS as f64 * length as f64;
    let control =
        |index: usize| [spread(index % CONTROLS, shape.width), spread(index / CONTROLS, shape.height)];
    let specs_of = |candidate: &StackCandidate| {
        let StackCandidate { motion, frames, .. } = candidate;
        let stationary = StationarySource::both_kinds(candidate, exposures)
            .map(|source| CoaddSpec::new(exposures, frames.clone(), |frame| source.on_sensor(frame)));
        let own = CoaddSpec::along(exposures, frames.clone(), motion);
        let here = candidate.middle(exposures).locate(motion);
        let controls = (0..CONTROLS * CONTROLS)
            .map(|index| own.moved(between(here, control(index)).map(|part| part as i32)));
        stationary.into_iter().chain(controls).collect()
    };
    let results = with_coadds(store, &candidates, specs_of, |candidate, coadds| {
        let sources = StationarySource::both_kinds(candidate, exposures);
        let (stationary, controls) = coadds.split_at(sources.len());
        let limit = STATIONARY_SHARE * candidate.sum().significance();
        let explanation = sources.iter().zip(stationary).find(|(source, coadd)| {
            let offset = |frame| between(source.on_sensor(frame), frame.locate(&candidate.motion));
            let on_path = exposures[candidate.frames.clone()].iter().map(|frame| coadd.sample(offset(frame)));
            on_path.map(PsiPhi::significance).fold(0.0, f64::max) >= limit
                && !source.is_followed_target(candidate, coadd, window)
        });
        (explanation.map(|(source, _)| source.reason()), measure_noise(controls, candidate.sum().phi))
    })?;
    let tested = |(candidate, (rejection, noise))| StackCandidate { noise, rejection, ..candidate };
    Ok(candidates.into_iter().zip(results).map(tested).collect())
}

/// What does not move, with its position: a star's residual, or a defect of the sensor.
enum StationarySource {
    AmongStars(Vector),
    OnSensor(Vector),
}

impl StationarySource {
    /// One of each kind, where a candidate is half-way through its frames.
    fn both_kinds(candidate: &StackCandidate, exposures: &[StoredFrame]) -> [Self; 2] {
        let (motion, middle) = (&candidate.motion, candidate.middle(exposures));
        // Between pixels, interpolation would widen a defect.
        [Self::AmongStars(motion.at_time(middle.time)), Self::OnSensor(middle.locate(motion).map(f64::round))]
    }

    /// Whether it is the candidate itself, held on the sensor and as wide as a star. `coadd` is its own.
    fn is_followed_target(&self, candidate: &StackCandidate, coadd: &Coadd, window: &StackWindow) -> bool {
        let Self::OnSensor(position) = *self else { return false };
        let (frames, sigma) = (&window.exposures[candidate.frames.clone()], window.star_sigma);
        let ends = [&frames[0], &frames[frames.len() - 1]];
        let stays = |frame: &&StoredFrame| {
            length(between(position, frame.locate(&candidate.motion))) < FOLLOWED_SIGMAS * sigma
        };
        // Its own trace in the template lies along the stars' drift, so its width is measured across that.
        let star = candidate.motion.at_time(ends[0].time);
        let [dx, dy] = between(ends[0].to_sensor(star), ends[1].to_sensor(star));
        let at = |offset: Vector| coadd.sample(offset).significance();
        let (peak, step) = (find_peak(at), FLANK_SIGMAS * sigma / length([dx, dy]).max(f64::MIN_POSITIVE));
        let flanks: f64 = [-step, step].iter().map(|&step| at(advance(peak, [-dy, dx], step))).sum();
        ends.iter().all(stays) && 0.5 * flanks > MIN_FLANK_SHARE * at(peak)
    }

    fn reason(&self) -> RejectionReason {
        match self {
            Self::AmongStars(_) => RejectionReason::Star,
            Self::OnSensor(_) => RejectionReason::Defect,
        }
    }

    fn on_sensor(&self, exposure: &StoredFrame) -> Vector {
        match *self {
            Self::AmongStars(position) => exposure.to_sensor(position),
            Self::OnSensor(position) => position,
        }
    }
}

/// The spread of the significance where the weight is like the candidate's. The template correlates the frames, so
/// it is not quite 1, and least so for slow motions.
fn measure_noise(controls: &[Coadd], phi: f64) -> f64 {
    let of_control = |coadd: &Coadd| {
        let alike = coadd.pixels(2).filter(|sum| sum.phi > 0.5 * phi);
        Vec::from_iter(alike.map(|sum| sortable(sum.significance() as f32)))
    };
    let mut sample = controls.par_iter().with_min_len(8).map(of_control).collect::<Vec<_>>().concat();
    let Some(last) = sample.len().checked_sub(1) else { return 1.0 };
    // 1.28 sigma to either side of the middle.
    let [low, high] =
        [last / 10, last - last / 10].map(|rank| from_sortable(*sample.select_nth_unstable(rank).1));
    (f64::from(high - low) / 2.563).max(MIN_NOISE)
}
