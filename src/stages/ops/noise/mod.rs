//! `noise`: a function of the seed, the frame's index and the pixel, and of nothing else.
//!
//! So a frame gets the same field however often it passes, on any device and any number of threads.

mod normal;
mod poisson;

use anyhow::Result;
use multiversion::multiversion;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::cuda::{LaunchGrid, Launcher};
use crate::stages::common::image_view::finite_or_blank;
use crate::stages::common::random::{philox, unit};
use crate::stages::common::workspace::{CpuFrame, CudaFrame};
use crate::stages::common::{CpuStage, CudaStage, Pass};

/// Counters that are drawn side by side, with SIMD.
const LANES: usize = 64;
/// Pixels per unit of parallel work: a multiple of four times `LANES`.
const SPAN: usize = 1 << 14;

/// Adds uniform or normal noise, or draws Poisson counts. Each frame gets a different field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// What is drawn.
    pub distribution: Distribution,
    /// For `normal`: the standard deviation, in input units.
    #[schemars(range(min = 0, max = 1e30))]
    pub sigma: f64,
    /// Chooses the fields. Two stages of one distribution need different seeds to be independent.
    pub seed: u64,
}

/// What is drawn for each pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[repr(u32)]
pub enum Distribution {
    /// Adds a number from 0 to 1.
    Uniform,
    /// Adds a Gaussian number with a mean of 0.
    Normal,
    /// Replaces the pixel by a count that has it as its mean; a negative one gives 0.
    Poisson,
}

impl Default for Config {
    fn default() -> Self {
        Self { distribution: Distribution::Normal, sigma: 1.0, seed: 1 }
    }
}

/// The stage on either back end. Mirrors `NoiseArgs` in `kernels/noise.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NoiseArgs {
    seed: u64,
    sigma: f32,
    distribution: Distribution,
}

impl NoiseArgs {
    /// It needs no memory.
    pub fn new(config: &Config) -> Self {
        Self { seed: config.seed, sigma: config.sigma as f32, distribution: config.distribution }
    }

    /// The random words of a place in a frame: a group of four pixels, or for counts a single one.
    #[inline(always)]
    fn words(self, frame: u64, place: usize, round: u32) -> [u32; 4] {
        let stream = round << 2 | self.distribution as u32;
        philox(self.seed, [place as u32, stream, frame as u32, (frame >> 32) as u32])
    }

    /// Those of the places from `first` on, with an array for each word.
    #[inline(always)]
    fn lanes(self, frame: u64, first: usize) -> [[u32; LANES]; 4] {
        let [mut a, mut b, mut c, mut d] = [[0; LANES]; 4];
        for lane in 0..LANES {
            [a[lane], b[lane], c[lane], d[lane]] = self.words(frame, first + lane, 0);
        }
        [a, b, c, d]
    }
}

impl CpuStage for NoiseArgs {
    fn process(&mut self, _pass: Pass, frame: &mut CpuFrame) {
        let draw = if self.distribution == Distribution::Poisson { draw_counts } else { add_noise };
        let spans = frame.image.par_chunks_mut(SPAN).enumerate();
        spans.for_each(|(span, pixels)| draw(*self, frame.state.params.index, span * SPAN, pixels));
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add_noise(noise: NoiseArgs, frame: u64, first: usize, pixels: &mut [f32]) {
    let mut terms = [[0.0; 4]; LANES];
    for (run, pixels) in pixels.chunks_mut(4 * LANES).enumerate() {
        let [a, b, c, d] = noise.lanes(frame, first / 4 + run * LANES);
        if noise.distribution == Distribution::Uniform {
            for lane in 0..LANES {
                terms[lane] = [unit(a[lane]), unit(b[lane]), unit(c[lane]), unit(d[lane])];
            }
        } else {
            for lane in 0..LANES {
                let ([p, q], [r, s]) = (normal::pair(a[lane], b[lane]), normal::pair(c[lane], d[lane]));
                terms[lane] = [noise.sigma * p, noise.sigma * q, noise.sigma * r, noise.sigma * s];
            }
        }
        for (pixel, term) in pixels.iter_mut().zip(terms.as_flattened()) {
            *pixel = finite_or_blank(*pixel + term);
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn draw_counts(noise: NoiseArgs, frame: u64, first: usize, pixels: &mut [f32]) {
    for (first, pixels) in (first..).step_by(LANES).zip(pixels.chunks_mut(LANES)) {
        let [a, b, c, d] = noise.lanes(frame, first);
        for (lane, pixel) in pixels.iter_mut().enumerate() {
            let later = |round| noise.words(frame, first + lane, round);
            *pixel = poisson::count(*pixel, [a[lane], b[lane], c[lane], d[lane]], later);
        }
    }
}

impl CudaStage for NoiseArgs {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        let pixels = frame.shape().pixels();
        let (kernel, threads) = match self.distribution {
            Distribution::Poisson => ("noise_poisson", pixels),
            Distribution::Uniform | Distribution::Normal => ("noise_add", pixels.div_ceil(4)),
        };
        // SAFETY: `Self` mirrors the kernels' struct, and holds no pointer.
        unsafe { gpu.launch(kernel, LaunchGrid::threads(threads), *frame, *self) }
    }
}
