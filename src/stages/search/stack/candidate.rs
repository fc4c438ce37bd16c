//! Fits seeds into candidates, and keeps those that neither noise nor an artefact explains.

use std::f64::consts::{PI, TAU};
use std::ops::Range;

use anyhow::Result;

use super::coadd::{Coadd, CoaddSpec, PsiPhi, coarse_fit, refine, sum_along, with_coadds};
use super::frame_store::FrameStore;
use super::window::{LinearMotion, StackWindow, StoredFrame, TOO_FEW_FRAMES};
use crate::core::statistics::{median, quantile};
use crate::stages::common::motion::{Vector, advance, between};

/// A candidate spans at least this share of a full window's frames, if there are that many.
const MIN_SPAN_SHARE: f64 = 0.75;
/// The radius of the ring on which a point source has faded: in star sigmas, and at most in pixels.
const RING_SIGMAS: f64 = 4.0;
const MAX_RING_RADIUS: f64 = 12.0;
const RING_SAMPLES: u32 = 16;

/// Choosing the best span of frames gives noise about this many tries for one.
const SPAN_TRIALS: f64 = 10.0;
/// However many false tracks are allowed, a candidate has this many sigma.
const MIN_THRESHOLD: f64 = 4.0;
/// The noise of a sum is taken to be no less than this share of what independent frames would give.
const MIN_NOISE: f64 = 0.85;
/// That noise is measured at this many positions along each axis.
const CONTROLS: usize = 8;
/// Each half of a candidate has this share of the threshold. An even one at the threshold has 0.71.
const HALF_SHARE: f64 = 0.35;
/// This share is left without its best quarter. An even one at the threshold keeps about 0.78.
const REST_SHARE: f64 = 0.68;
/// Nothing on the ring around it reaches this share of its own significance.
const RING_SHARE: f64 = 0.6;
/// Nothing stationary on its path reaches this share.
const STATIONARY_SHARE: f64 = 0.7;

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
pub struct TimeBin {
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
    /// The part of them that holds its light, which may be too short to prove it.
    pub core: Range<usize>,
    /// The time bins of `frames`, in order.
    pub bins: Vec<TimeBin>,
    /// The highest significance on a ring around it.
    pub ring_peak: f64,
}

impl StackCandidate {
    pub fn sum(&self) -> PsiPhi {
        self.bins.iter().map(|bin| bin.sum).sum()
    }
}

/// Narrows the search's motions down from a cell and a velocity block to about a pixel.
pub fn localise(
    frame_store: &dyn FrameStore,
    window: &StackWindow,
    motions: &[LinearMotion],
) -> Result<Vec<CandidateSeed>> {
    let (bins, frames) = (window.time_bins(window.frames.clone()), window.nearby_frames());
    let specs_of = |motion: &LinearMotion| bin_specs(window.exposures, &bins, motion);
    with_coadds(frame_store, motions, specs_of, |motion, coadds| {
        let correction = coarse_fit(coadds, window.time(), window.duration());
        let motion = corrected(motion, &correction, &window.exposures[window.frames.clone()]);
        CandidateSeed { motion, frames: frames.clone(), is_continuation: false }
    })
}

/// Fits the motion and the span of frames of each seed. One with too few frames gives nothing.
pub fn fit(
    frame_store: &dyn FrameStore,
    window: &StackWindow,
    seeds: &[CandidateSeed],
) -> Result<Vec<Option<StackCandidate>>> {
    let specs_of = |seed: &CandidateSeed| {
        bin_specs(window.exposures, &window.time_bins(seed.frames.clone()), &seed.motion)
    };
    let ring = (RING_SIGMAS * window.star_sigma()).min(MAX_RING_RADIUS);
    with_coadds(frame_store, seeds, specs_of, |seed, coadds| {
        let shortest = ((MIN_SPAN_SHARE * window.nominal_frames as f64) as usize)
            .min(seed.frames.len())
            .max(TOO_FEW_FRAMES + 1);
        let span = |correction: &LinearMotion| best_span(coadds, correction, shortest, seed.is_continuation);
        let correction = refine(span(&LinearMotion::default())?, &LinearMotion::default());
        let seen = span(&correction)?;
        let correction = refine(seen, &correction);
        let frames = frames_of(seen);
        let background = background(seen);
        let bin = |coadd: &Coadd| {
            let PsiPhi { psi, phi } = coadd.along(&correction);
            let sum = PsiPhi { psi: psi - background * phi, phi };
            TimeBin { frames: coadd.spec.frames.clone(), sum }
        };
        let on_ring = |sample: u32| {
            let (sin, cos) = (TAU * f64::from(sample) / f64::from(RING_SAMPLES)).sin_cos();
            sum_along(
                seen,
                &LinearMotion { position: advance(correction.position, [cos, sin], ring), ..correction },
            )
            .significance()
        };
        Some(StackCandidate {
            motion: corrected(&seed.motion, &correction, &window.exposures[frames.clone()]),
            frames,
            core: frames_of(best_span(seen, &correction, shortest / 3, seed.is_continuation)?),
            bins: seen.iter().map(bin).collect(),
            ring_peak: (0..RING_SAMPLES).map(on_ring).fold(0.0, f64::max),
        })
    })
}

fn bin_specs(exposures: &[StoredFrame], bins: &[Range<usize>], motion: &LinearMotion) -> Vec<CoaddSpec> {
    let spec =
        |bin: &Range<usize>| CoaddSpec::new(exposures, bin.clone(), |exposure| motion.on_sensor(exposure));
    bins.iter().map(spec).collect()
}

fn frames_of(coadds: &[Coadd]) -> Range<usize> {
    coadds[0].spec.frames.start..coadds[coadds.len() - 1].spec.frames.end
}

/// Adds `correction`, a motion within the stamps around `motion`, and returns the result among the stars.
fn corrected(motion: &LinearMotion, correction: &LinearMotion, exposures: &[StoredFrame]) -> LinearMotion {
    let [from, to] = [&exposures[0], &exposures[exposures.len() - 1]].map(|exposure| {
        (
            exposure.time,
            exposure.to_stars(advance(motion.on_sensor(exposure), correction.at_time(exposure.time), 1.0)),
        )
    });
    LinearMotion::through(from, to)
}

/// The most significant run of coadds that has at least `shortest` frames.
fn best_span<'a, 'b>(
    coadds: &'a [Coadd<'b>],
    correction: &LinearMotion,
    shortest: usize,
    is_continuation: bool,
) -> Option<&'a [Coadd<'b>]> {
    let sums: Vec<PsiPhi> = coadds.iter().map(|coadd| coadd.along(correction)).collect();
    let mut best = (f64::NEG_INFINITY, None);
    for first in 0..if is_continuation { 1 } else { coadds.len() } {
        let mut sum = PsiPhi::default();
        for last in first..coadds.len() {
            sum = sum + sums[last];
            if sum.significance() > best.0 && frames_of(&coadds[first..=last]).len() >= shortest {
                best = (sum.significance(), Some(&coadds[first..=last]));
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

/// Tells objects from noise and artefacts.
pub struct CandidateFilter<'a> {
    pub window: &'a StackWindow<'a>,
    /// How many false tracks this window may give, on average.
    pub false_tracks: f64,
}

/// A candidate that nothing else explains, and the real noise of sums along its velocity.
pub struct AcceptedCandidate {
    pub candidate: StackCandidate,
    pub noise: f64,
}

impl CandidateFilter<'_> {
    /// The significance that noise reaches `false_tracks` times, on spans as long as the candidate's.
    ///
    /// The sums are a smooth Gaussian field over two positions and two velocities, whose peaks above `u` number
    /// `volume (2 pi)^(-5/2) (u^3 - 3u) exp(-u^2 / 2)`, with the volume in units of its roughness.
    fn threshold(&self, candidate: &StackCandidate) -> f64 {
        let window = self.window;
        let frames = &window.exposures[candidate.frames.clone()];
        let duration = frames[frames.len() - 1].time - frames[0].time;
        let roughness = 0.5 / window.star_sigma().powi(2);
        let positions = window.shape.pixels() as f64 * roughness;
        let velocities = PI * (window.speed() * duration).powi(2) / 12.0 * roughness;
        let odds = SPAN_TRIALS * positions * velocities.max(1.0) * TAU.powf(-2.5) / self.false_tracks;
        let refine = |u: f64, _| (2.0 * (odds * (u.powi(3) - 3.0 * u)).ln()).sqrt().max(MIN_THRESHOLD);
        (0..8).fold(MIN_THRESHOLD, refine)
    }

    /// Whether it is worth the further coadds that [`reject_stationary`](Self::reject_stationary) takes.
    pub fn is_promising(&self, candidate: &StackCandidate, is_explained: impl Fn(&TimeBin) -> bool) -> bool {
        candidate.ring_peak < RING_SHARE * candidate.sum().significance()
            && self.passes_threshold(candidate, MIN_NOISE, is_explained)
    }

    /// Whether it passes the threshold all along, without the time bins that a known object explains.
    pub fn passes_threshold(
        &self,
        candidate: &StackCandidate,
        noise: f64,
        is_explained: impl Fn(&TimeBin) -> bool,
    ) -> bool {
        let threshold = self.threshold(candidate) * noise;
        let sums: Vec<PsiPhi> =
            candidate.bins.iter().filter(|bin| !is_explained(bin)).map(|bin| bin.sum).collect();
        let significance =
            |parts: [&[PsiPhi]; 2]| parts.into_iter().flatten().copied().sum::<PsiPhi>().significance();
        let (count, quarter) = (sums.len(), sums.len().div_ceil(4));
        let halves = [&sums[..count.div_ceil(2)], &sums[count / 2..]];
        let without = |start: usize| significance([&sums[..start], &sums[start + quarter..]]);
        significance([&sums, &[]]) >= threshold
            && halves.iter().all(|half| significance([half, &[]]) >= HALF_SHARE * threshold)
            && (0..=count - quarter).all(|start| without(start) >= REST_SHARE * threshold)
    }

    /// Drops the candidates that something stationary explains as well, and measures the noise of the others.
    pub fn reject_stationary(
        &self,
        frame_store: &dyn FrameStore,
        candidates: Vec<StackCandidate>,
    ) -> Result<Vec<AcceptedCandidate>> {
        let exposures = self.window.exposures;
        let specs_of = |candidate: &StackCandidate| {
            let spec = |path: &dyn Fn(&StoredFrame) -> Vector| {
                CoaddSpec::new(exposures, candidate.frames.clone(), path)
            };
            let stationary = StationarySource::BOTH
                .map(|source| spec(&|exposure| source.position_in(exposure, candidate, exposures)));
            let here = candidate.motion.on_sensor(middle(candidate, exposures));
            let controls = self.control_positions().map(|there| {
                spec(&|exposure| advance(candidate.motion.on_sensor(exposure), between(here, there), 1.0))
            });
            stationary.into_iter().chain(controls).collect()
        };
        let noises = with_coadds(frame_store, &candidates, specs_of, |candidate, coadds| {
            let (stationary, controls) = coadds.split_at(StationarySource::BOTH.len());
            let stationary_peak = |(source, coadd): (StationarySource, &Coadd)| {
                let offset = |exposure| {
                    between(
                        source.position_in(exposure, candidate, exposures),
                        candidate.motion.on_sensor(exposure),
                    )
                };
                let on_path =
                    exposures[candidate.frames.clone()].iter().map(|exposure| coadd.sample(offset(exposure)));
                on_path.map(PsiPhi::significance).fold(0.0, f64::max)
            };
            let limit = STATIONARY_SHARE * candidate.sum().significance();
            let moves =
                StationarySource::BOTH.into_iter().zip(stationary).all(|pair| stationary_peak(pair) < limit);
            moves.then(|| measure_noise(controls, candidate.sum().phi))
        })?;
        let accepted =
            |(candidate, noise): (_, Option<f64>)| Some(AcceptedCandidate { candidate, noise: noise? });
        Ok(candidates.into_iter().zip(noises).filter_map(accepted).collect())
    }

    fn control_positions(&self) -> impl Iterator<Item = Vector> {
        let shape = self.window.shape;
        let spread = |step: usize, length: usize| (step as f64 + 0.5) / CONTROLS as f64 * length as f64;
        (0..CONTROLS * CONTROLS)
            .map(move |place| [spread(place % CONTROLS, shape.width), spread(place / CONTROLS, shape.height)])
    }
}

/// What does not move: a star's residual, or a defect of the sensor.
#[derive(Clone, Copy)]
enum StationarySource {
    AmongStars,
    OnSensor,
}

impl StationarySource {
    const BOTH: [Self; 2] = [Self::AmongStars, Self::OnSensor];

    /// Its position in a frame, if it is where the candidate is half-way.
    fn position_in(
        self,
        exposure: &StoredFrame,
        candidate: &StackCandidate,
        exposures: &[StoredFrame],
    ) -> Vector {
        let middle = middle(candidate, exposures);
        match self {
            Self::AmongStars => exposure.to_sensor(candidate.motion.at_time(middle.time)),
            Self::OnSensor => candidate.motion.on_sensor(middle),
        }
    }
}

fn middle<'a>(candidate: &StackCandidate, exposures: &'a [StoredFrame]) -> &'a StoredFrame {
    &exposures[candidate.frames.start.midpoint(candidate.frames.end)]
}

/// The spread of the significance where the weight is like the candidate's. The template correlates the frames, so
/// it is not quite 1, and least so for slow motions.
fn measure_noise(controls: &[Coadd], phi: f64) -> f64 {
    let pixels = controls.iter().flat_map(|coadd| coadd.pixels(2));
    let sample: Vec<f64> = pixels.filter(|sum| sum.phi > 0.5 * phi).map(PsiPhi::significance).collect();
    // 1.28 sigma to either side of the middle.
    let [low, high] = [0.1, 0.9].map(|share| quantile(sample.iter().copied(), share));
    high.zip(low).map_or(1.0, |(high, low)| (high - low) / 2.563).max(MIN_NOISE)
}
