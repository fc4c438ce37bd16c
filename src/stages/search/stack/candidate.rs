//! A lead, fitted: its line, and the stretch of frames in which it is seen.

use std::f64::consts::TAU;
use std::ops::Range;

use anyhow::Result;

use super::exposure::{LinearMotion, StoredFrame};
use super::view::{Coadd, CoaddSpec, PsiPhi, along, look, polished, rough_line};
use super::window::{StackWindow, TOO_FEW};
use crate::core::statistics::median;
use crate::stages::common::frame_store::FrameStore;
use crate::stages::common::vector::advance;

/// A stretch holds at least this share of a full window's frames, if there are that many.
const SHORTEST_STRETCH: f64 = 0.75;
/// The ring on which a point source has faded: in star sigmas, and at most in pixels.
const RING_SIGMAS: f64 = 4.0;
const WIDEST_RING: f64 = 12.0;
const RING_SAMPLES: u32 = 16;

/// Where to look for a candidate.
pub struct CandidateSeed {
    /// Among the stars.
    pub line: LinearMotion,
    /// The frames that it may be seen in.
    pub frames: Range<usize>,
    /// Whether it is known to be there in the first of them.
    pub is_anchored: bool,
}

/// What a few frames show of a candidate.
pub struct CandidateBlock {
    pub frames: Range<usize>,
    /// Less the background.
    pub light: PsiPhi,
}

pub struct StackCandidate {
    /// Among the stars.
    pub line: LinearMotion,
    /// The frames on which it is judged.
    pub frames: Range<usize>,
    /// The part of them that holds its light, which may be too short to prove it.
    pub core: Range<usize>,
    /// All of them, in order.
    pub blocks: Vec<CandidateBlock>,
    /// The highest significance on a ring around it.
    pub surroundings: f64,
}

impl StackCandidate {
    pub fn light(&self) -> PsiPhi {
        self.blocks.iter().map(|block| block.light).sum()
    }
}

/// Narrows the sweep's lines down from a plot and a fan to about a pixel.
pub fn sharpen(
    frame_store: &dyn FrameStore,
    window: &StackWindow,
    lines: &[LinearMotion],
) -> Result<Vec<CandidateSeed>> {
    let (blocks, frames) = (window.blocks(window.frames.clone()), window.surroundings());
    let aim = |line: &LinearMotion| piles(window.exposures, &blocks, line);
    look(frame_store, lines, aim, |line, layers| {
        let nudge = rough_line(layers, window.time(), window.duration());
        let line = nudged(line, &nudge, &window.exposures[window.frames.clone()]);
        CandidateSeed { line, frames: frames.clone(), is_anchored: false }
    })
}

/// Fits each lead. One with too few frames gives nothing.
pub fn fit(
    frame_store: &dyn FrameStore,
    window: &StackWindow,
    leads: &[CandidateSeed],
) -> Result<Vec<Option<StackCandidate>>> {
    let aim = |lead: &CandidateSeed| piles(window.exposures, &window.blocks(lead.frames.clone()), &lead.line);
    let ring = (RING_SIGMAS * window.star_sigma()).min(WIDEST_RING);
    look(frame_store, leads, aim, |lead, layers| {
        let shortest =
            ((SHORTEST_STRETCH * window.full as f64) as usize).min(lead.frames.len()).max(TOO_FEW + 1);
        let stretch = |nudge: &LinearMotion| best_stretch(layers, nudge, shortest, lead.is_anchored);
        let nudge = polished(stretch(&LinearMotion::default())?, &LinearMotion::default());
        let seen = stretch(&nudge)?;
        let nudge = polished(seen, &nudge);
        let frames = frames_of(seen);
        let background = background(seen);
        let block = |layer: &Coadd| {
            let PsiPhi { signal, weight } = layer.along(&nudge);
            let light = PsiPhi { signal: signal - background * weight, weight };
            CandidateBlock { frames: layer.pile.frames.clone(), light }
        };
        let beside = |sample: u32| {
            let (sin, cos) = (TAU * f64::from(sample) / f64::from(RING_SAMPLES)).sin_cos();
            along(seen, &LinearMotion { at: advance(nudge.at, [cos, sin], ring), ..nudge }).significance()
        };
        Some(StackCandidate {
            line: nudged(&lead.line, &nudge, &window.exposures[frames.clone()]),
            frames,
            core: frames_of(best_stretch(seen, &nudge, shortest / 3, lead.is_anchored)?),
            blocks: seen.iter().map(block).collect(),
            surroundings: (0..RING_SAMPLES).map(beside).fold(0.0, f64::max),
        })
    })
}

fn piles(exposures: &[StoredFrame], blocks: &[Range<usize>], line: &LinearMotion) -> Vec<CoaddSpec> {
    blocks
        .iter()
        .map(|frames| CoaddSpec::new(exposures, frames.clone(), |exposure| line.on(exposure)))
        .collect()
}

fn frames_of(layers: &[Coadd]) -> Range<usize> {
    layers[0].pile.frames.start..layers[layers.len() - 1].pile.frames.end
}

/// The line among the stars that `nudge`, a line within the stamps around `line`, stands for in these frames.
fn nudged(line: &LinearMotion, nudge: &LinearMotion, exposures: &[StoredFrame]) -> LinearMotion {
    let [from, to] = [&exposures[0], &exposures[exposures.len() - 1]].map(|exposure| {
        (exposure.time, exposure.among_stars(advance(line.on(exposure), nudge.at_time(exposure.time), 1.0)))
    });
    LinearMotion::through(from, to)
}

/// The most significant run of layers that has at least `shortest` frames.
fn best_stretch<'a, 'b>(
    layers: &'a [Coadd<'b>],
    nudge: &LinearMotion,
    shortest: usize,
    is_anchored: bool,
) -> Option<&'a [Coadd<'b>]> {
    let lights: Vec<PsiPhi> = layers.iter().map(|layer| layer.along(nudge)).collect();
    let mut best = (f64::NEG_INFINITY, None);
    for first in 0..if is_anchored { 1 } else { layers.len() } {
        let mut light = PsiPhi::default();
        for last in first..layers.len() {
            light = light + lights[last];
            if light.significance() > best.0 && frames_of(&layers[first..=last]).len() >= shortest {
                best = (light.significance(), Some(&layers[first..=last]));
            }
        }
    }
    best.1
}

/// The signal per weight that the whole neighbourhood has, as in a bright star's halo. Never below zero.
fn background(layers: &[Coadd]) -> f64 {
    const STEP: usize = 3;
    let mut sums: Vec<PsiPhi> = layers[0].pixels(STEP).collect();
    for layer in &layers[1..] {
        sums.iter_mut().zip(layer.pixels(STEP)).for_each(|(sum, light)| *sum = *sum + light);
    }
    median(sums.iter().map(|sum| sum.signal / sum.weight)).unwrap_or(0.0).max(0.0)
}
