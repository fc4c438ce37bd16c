//! Whether a candidate is an object: more than noise, and no artefact.

use std::f64::consts::{PI, TAU};

use anyhow::Result;

use super::candidate::{CandidateBlock, StackCandidate};
use super::exposure::StoredFrame;
use super::view::{Coadd, CoaddSpec, PsiPhi, look};
use super::window::StackWindow;
use crate::core::statistics::quantile;
use crate::stages::common::frame_store::FrameStore;
use crate::stages::common::vector::{Vector, advance, between};

/// Choosing among stretches of frames gives noise about this many tries for one.
const STRETCHES: f64 = 10.0;
/// However many false tracks are allowed, a candidate has this many sigma.
const LOWEST_THRESHOLD: f64 = 4.0;
/// The noise of a sum is taken to be no less than this share of what independent frames would give.
const LEAST_SCATTER: f64 = 0.85;
/// That noise is measured at this many places each way.
const CONTROLS: usize = 8;
/// Each half of a candidate has this share of the threshold. An even one at the threshold has 0.71.
const HALF_SHARE: f64 = 0.35;
/// So much is left without its best quarter. An even one at the threshold keeps about 0.78.
const REST_SHARE: f64 = 0.68;
/// Nothing on the ring around it reaches this share of its own significance,
const RING_SHARE: f64 = 0.6;
/// and nothing that holds still on its path, this share.
const STILL_SHARE: f64 = 0.7;

pub struct CandidateFilter<'a> {
    pub window: &'a StackWindow<'a>,
    /// How many false tracks this window may give, on average.
    pub false_tracks: f64,
}

/// A candidate that nothing else explains, and the real noise of sums along its velocity.
pub struct AcceptedCandidate {
    pub candidate: StackCandidate,
    pub scatter: f64,
}

impl CandidateFilter<'_> {
    /// The significance that noise reaches `false_tracks` times, on stretches as long as the candidate's.
    ///
    /// The sums are a smooth Gaussian field over two positions and two velocities, whose summits above `u`
    /// number `volume (2 pi)^(-5/2) (u^3 - 3u) exp(-u^2 / 2)`, with the volume in units of its roughness.
    fn threshold(&self, candidate: &StackCandidate) -> f64 {
        let window = self.window;
        let frames = &window.exposures[candidate.frames.clone()];
        let duration = frames[frames.len() - 1].time - frames[0].time;
        let roughness = 0.5 / window.star_sigma().powi(2);
        let places = window.shape.pixels() as f64 * roughness;
        let velocities = PI * (window.speed() * duration).powi(2) / 12.0 * roughness;
        let odds = STRETCHES * places * velocities.max(1.0) * TAU.powf(-2.5) / self.false_tracks;
        let refine = |u: f64, _| (2.0 * (odds * (u.powi(3) - 3.0 * u)).ln()).sqrt().max(LOWEST_THRESHOLD);
        (0..8).fold(LOWEST_THRESHOLD, refine)
    }

    /// Whether it is worth the further sums that [`prove`](Self::prove) takes.
    pub fn is_promising(
        &self,
        candidate: &StackCandidate,
        is_taken: impl Fn(&CandidateBlock) -> bool,
    ) -> bool {
        candidate.surroundings < RING_SHARE * candidate.light().significance()
            && self.stands(candidate, LEAST_SCATTER, is_taken)
    }

    /// Whether it passes the threshold all along, without the blocks in which it passes a known object.
    pub fn stands(
        &self,
        candidate: &StackCandidate,
        scatter: f64,
        is_taken: impl Fn(&CandidateBlock) -> bool,
    ) -> bool {
        let threshold = self.threshold(candidate) * scatter;
        let lights: Vec<PsiPhi> =
            candidate.blocks.iter().filter(|block| !is_taken(block)).map(|block| block.light).collect();
        let significance =
            |parts: [&[PsiPhi]; 2]| parts.into_iter().flatten().copied().sum::<PsiPhi>().significance();
        let (count, quarter) = (lights.len(), lights.len().div_ceil(4));
        let halves = [&lights[..count.div_ceil(2)], &lights[count / 2..]];
        let without = |start: usize| significance([&lights[..start], &lights[start + quarter..]]);
        significance([&lights, &[]]) >= threshold
            && halves.iter().all(|half| significance([half, &[]]) >= HALF_SHARE * threshold)
            && (0..=count - quarter).all(|start| without(start) >= REST_SHARE * threshold)
    }

    /// Measures the noise of each candidate's sum, and drops those that something motionless explains as well.
    pub fn prove(
        &self,
        frame_store: &dyn FrameStore,
        candidates: Vec<StackCandidate>,
    ) -> Result<Vec<AcceptedCandidate>> {
        let exposures = self.window.exposures;
        let aim = |candidate: &StackCandidate| {
            let pile = |path: &dyn Fn(&StoredFrame) -> Vector| {
                CoaddSpec::new(exposures, candidate.frames.clone(), path)
            };
            let stills = StationarySource::BOTH
                .map(|still| pile(&|exposure| still.on(exposure, candidate, exposures)));
            let here = candidate.line.on(middle(candidate, exposures));
            let controls = self.control_places().map(|there| {
                pile(&|exposure| advance(candidate.line.on(exposure), between(here, there), 1.0))
            });
            stills.into_iter().chain(controls).collect()
        };
        let verdicts = look(frame_store, &candidates, aim, |candidate, layers| {
            let (stills, controls) = layers.split_at(StationarySource::BOTH.len());
            let rival = |(still, layer): (StationarySource, &Coadd)| {
                let passed =
                    |exposure| between(still.on(exposure, candidate, exposures), candidate.line.on(exposure));
                let on_path =
                    exposures[candidate.frames.clone()].iter().map(|exposure| layer.at(passed(exposure)));
                on_path.map(PsiPhi::significance).fold(0.0, f64::max)
            };
            let bar = STILL_SHARE * candidate.light().significance();
            let moves = StationarySource::BOTH.into_iter().zip(stills).all(|pair| rival(pair) < bar);
            moves.then(|| scatter(controls, candidate.light().weight))
        })?;
        let proven =
            |(candidate, scatter): (_, Option<f64>)| Some(AcceptedCandidate { candidate, scatter: scatter? });
        Ok(candidates.into_iter().zip(verdicts).filter_map(proven).collect())
    }

    fn control_places(&self) -> impl Iterator<Item = Vector> {
        let shape = self.window.shape;
        let spread = |step: usize, length: usize| (step as f64 + 0.5) / CONTROLS as f64 * length as f64;
        (0..CONTROLS * CONTROLS)
            .map(move |place| [spread(place % CONTROLS, shape.width), spread(place / CONTROLS, shape.height)])
    }
}

/// What holds still: a star's residue, or a flaw of the sensor.
#[derive(Clone, Copy)]
enum StationarySource {
    AmongStars,
    OnSensor,
}

impl StationarySource {
    const BOTH: [Self; 2] = [Self::AmongStars, Self::OnSensor];

    /// Its place in a frame, if it is where the candidate is half-way.
    fn on(self, exposure: &StoredFrame, candidate: &StackCandidate, exposures: &[StoredFrame]) -> Vector {
        let middle = middle(candidate, exposures);
        match self {
            Self::AmongStars => exposure.locate(candidate.line.at_time(middle.time)),
            Self::OnSensor => candidate.line.on(middle),
        }
    }
}

fn middle<'a>(candidate: &StackCandidate, exposures: &'a [StoredFrame]) -> &'a StoredFrame {
    &exposures[candidate.frames.start.midpoint(candidate.frames.end)]
}

/// The spread of the significance where the weight is like the candidate's. Whitening ties frames
/// together, so it is not quite 1, and least so for slow lines.
fn scatter(controls: &[Coadd], weight: f64) -> f64 {
    let pixels = controls.iter().flat_map(|layer| layer.pixels(2));
    let sample: Vec<f64> =
        pixels.filter(|light| light.weight > 0.5 * weight).map(PsiPhi::significance).collect();
    // 1.28 sigma to either side of the middle.
    let [low, high] = [0.1, 0.9].map(|share| quantile(sample.iter().copied(), share));
    high.zip(low).map_or(1.0, |(high, low)| (high - low) / 2.563).max(LEAST_SCATTER)
}
