//! A lead, fitted: its line, and the stretch of frames in which it is seen.

use std::f64::consts::TAU;
use std::ops::Range;

use anyhow::Result;

use super::exposure::{Exposure, Line};
use super::view::{Layer, Light, Pile, along, look, polished, rough_line};
use super::window::{TOO_FEW, Window};
use crate::stages::common::shelf::Shelf;
use crate::stages::common::vector::advance;
use crate::statistics::median;

/// A stretch holds at least this share of a full window's frames, if there are that many.
const SHORTEST_STRETCH: f64 = 0.75;
/// The ring on which a point source has faded: in star sigmas, and at most in pixels.
const RING_SIGMAS: f64 = 4.0;
const WIDEST_RING: f64 = 12.0;
const RING_SAMPLES: u32 = 16;

/// Where to look for a candidate.
pub struct Lead {
    /// Among the stars.
    pub line: Line,
    /// The frames that it may be seen in.
    pub frames: Range<usize>,
    /// Whether it is known to be there in the first of them.
    pub is_anchored: bool,
}

/// What a few frames show of a candidate.
pub struct Block {
    pub frames: Range<usize>,
    /// Less the background.
    pub light: Light,
}

pub struct Candidate {
    /// Among the stars.
    pub line: Line,
    /// The frames on which it is judged.
    pub frames: Range<usize>,
    /// The part of them that holds its light, which may be too short to prove it.
    pub core: Range<usize>,
    /// All of them, in order.
    pub blocks: Vec<Block>,
    /// The highest significance on a ring around it.
    pub surroundings: f64,
}

impl Candidate {
    pub fn light(&self) -> Light {
        self.blocks.iter().map(|block| block.light).sum()
    }
}

/// Narrows the sweep's lines down from a plot and a fan to about a pixel.
pub fn sharpen(shelf: &dyn Shelf, window: &Window, lines: &[Line]) -> Result<Vec<Lead>> {
    let (blocks, frames) = (window.blocks(window.frames.clone()), window.surroundings());
    let aim = |line: &Line| piles(window.exposures, &blocks, line);
    look(shelf, lines, aim, |line, layers| {
        let nudge = rough_line(layers, window.time(), window.duration());
        let line = nudged(line, &nudge, &window.exposures[window.frames.clone()]);
        Lead { line, frames: frames.clone(), is_anchored: false }
    })
}

/// Fits each lead. One with too few frames gives nothing.
pub fn fit(shelf: &dyn Shelf, window: &Window, leads: &[Lead]) -> Result<Vec<Option<Candidate>>> {
    let aim = |lead: &Lead| piles(window.exposures, &window.blocks(lead.frames.clone()), &lead.line);
    let ring = (RING_SIGMAS * window.star_sigma()).min(WIDEST_RING);
    look(shelf, leads, aim, |lead, layers| {
        let shortest =
            ((SHORTEST_STRETCH * window.full as f64) as usize).min(lead.frames.len()).max(TOO_FEW + 1);
        let stretch = |nudge: &Line| best_stretch(layers, nudge, shortest, lead.is_anchored);
        let nudge = polished(stretch(&Line::default())?, &Line::default());
        let seen = stretch(&nudge)?;
        let nudge = polished(seen, &nudge);
        let frames = frames_of(seen);
        let background = background(seen);
        let block = |layer: &Layer| {
            let Light { signal, weight } = layer.along(&nudge);
            let light = Light { signal: signal - background * weight, weight };
            Block { frames: layer.pile.frames.clone(), light }
        };
        let beside = |sample: u32| {
            let (sin, cos) = (TAU * f64::from(sample) / f64::from(RING_SAMPLES)).sin_cos();
            along(seen, &Line { at: advance(nudge.at, [cos, sin], ring), ..nudge }).significance()
        };
        Some(Candidate {
            line: nudged(&lead.line, &nudge, &window.exposures[frames.clone()]),
            frames,
            core: frames_of(best_stretch(seen, &nudge, shortest / 3, lead.is_anchored)?),
            blocks: seen.iter().map(block).collect(),
            surroundings: (0..RING_SAMPLES).map(beside).fold(0.0, f64::max),
        })
    })
}

fn piles(exposures: &[Exposure], blocks: &[Range<usize>], line: &Line) -> Vec<Pile> {
    blocks.iter().map(|frames| Pile::new(exposures, frames.clone(), |exposure| line.on(exposure))).collect()
}

fn frames_of(layers: &[Layer]) -> Range<usize> {
    layers[0].pile.frames.start..layers[layers.len() - 1].pile.frames.end
}

/// The line among the stars that `nudge`, a line within the stamps around `line`, stands for in these frames.
fn nudged(line: &Line, nudge: &Line, exposures: &[Exposure]) -> Line {
    let [from, to] = [&exposures[0], &exposures[exposures.len() - 1]].map(|exposure| {
        (exposure.time, exposure.among_stars(advance(line.on(exposure), nudge.at_time(exposure.time), 1.0)))
    });
    Line::through(from, to)
}

/// The most significant run of layers that has at least `shortest` frames.
fn best_stretch<'a, 'b>(
    layers: &'a [Layer<'b>],
    nudge: &Line,
    shortest: usize,
    is_anchored: bool,
) -> Option<&'a [Layer<'b>]> {
    let lights: Vec<Light> = layers.iter().map(|layer| layer.along(nudge)).collect();
    let mut best = (f64::NEG_INFINITY, None);
    for first in 0..if is_anchored { 1 } else { layers.len() } {
        let mut light = Light::default();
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
fn background(layers: &[Layer]) -> f64 {
    const STEP: usize = 3;
    let mut sums: Vec<Light> = layers[0].pixels(STEP).collect();
    for layer in &layers[1..] {
        sums.iter_mut().zip(layer.pixels(STEP)).for_each(|(sum, light)| *sum = *sum + light);
    }
    median(sums.iter().map(|sum| sum.signal / sum.weight)).unwrap_or(0.0).max(0.0)
}
