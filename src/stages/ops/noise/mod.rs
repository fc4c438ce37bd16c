//! `noise`: a function of the seed, the frame's index and the pixel, and of nothing else.
//!
//! So a frame gets the same noise however often it passes, on any device and any number of threads.

pub mod selftest;

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, PI};
use std::f64::consts::TAU;

use multiversion::multiversion;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::stages::common::image_view::finite_or_blank;
use crate::stages::common::random::{philox, unit};
use crate::stages::op::prelude::*;

/// Counters that are drawn side by side, with SIMD.
const LANES: usize = 64;
/// Pixels per unit of parallel work: a multiple of four times `LANES`.
const CHUNK_PIXELS: usize = 1 << 14;
/// From this mean on, Poisson counts are drawn by rejection.
const MIN_REJECTION_MEAN: f64 = 10.0;
/// Each round makes two attempts, and fewer than one attempt in three fails.
const MAX_REJECTION_ROUNDS: u32 = 32;

/// Adds uniform or normal noise, or draws Poisson counts. Each frame gets a different field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// What is drawn.
    pub distribution: NoiseDistribution,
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
pub enum NoiseDistribution {
    /// Adds a number from 0 to 1.
    Uniform,
    /// Adds a Gaussian number with a mean of 0.
    Normal,
    /// Replaces the pixel by a count that has it as its mean; a negative one gives 0.
    Poisson,
}

impl Default for Config {
    fn default() -> Self {
        Self { distribution: NoiseDistribution::Normal, sigma: 1.0, seed: 1 }
    }
}

impl Op for Config {
    fn random_stream(&self) -> Option<(u64, u32)> {
        Some((self.seed, self.distribution as u32))
    }

    fn on_cpu(&self, _layout: &ImageLayout, _arena: &mut CpuArena) -> Result<Option<Box<dyn CpuStage>>> {
        Ok(Some(Box::new(NoiseKernelArgs::new(self))))
    }

    fn on_cuda(&self, _layout: &ImageLayout, _arena: &mut CudaArena) -> Result<Option<Box<dyn CudaStage>>> {
        Ok(Some(Box::new(NoiseKernelArgs::new(self))))
    }
}

/// The stage on either back end.
#[repr(C)]
#[derive(Clone, Copy)]
struct NoiseKernelArgs {
    seed: u64,
    sigma: f32,
    distribution: NoiseDistribution,
}

impl NoiseKernelArgs {
    fn new(config: &Config) -> Self {
        Self { seed: config.seed, sigma: config.sigma as f32, distribution: config.distribution }
    }

    /// The random words for one counter of a frame. A counter serves four pixels, or one Poisson count.
    #[inline(always)]
    fn words(self, frame: u64, counter: usize, round: u32) -> [u32; 4] {
        let stream = round << 2 | self.distribution as u32;
        philox(self.seed, [counter as u32, stream, frame as u32, (frame >> 32) as u32])
    }

    /// The words of `LANES` counters from `first` on, with an array for each of the four words.
    #[inline(always)]
    fn lanes(self, frame: u64, first: usize) -> [[u32; LANES]; 4] {
        let [mut a, mut b, mut c, mut d] = [[0; LANES]; 4];
        for lane in 0..LANES {
            [a[lane], b[lane], c[lane], d[lane]] = self.words(frame, first + lane, 0);
        }
        [a, b, c, d]
    }
}

impl CpuStage for NoiseKernelArgs {
    fn process(&mut self, _pass: Pass, frame: &mut CpuFrame) {
        let draw = if self.distribution == NoiseDistribution::Poisson { draw_counts } else { add_noise };
        let chunks = frame.image.par_chunks_mut(CHUNK_PIXELS).enumerate();
        chunks
            .for_each(|(chunk, pixels)| draw(*self, frame.state.params.index, chunk * CHUNK_PIXELS, pixels));
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add_noise(noise: NoiseKernelArgs, frame: u64, first: usize, pixels: &mut [f32]) {
    let mut terms = [[0.0; 4]; LANES];
    for (run, pixels) in pixels.chunks_mut(4 * LANES).enumerate() {
        let [a, b, c, d] = noise.lanes(frame, first / 4 + run * LANES);
        if noise.distribution == NoiseDistribution::Uniform {
            for lane in 0..LANES {
                terms[lane] = [unit(a[lane]), unit(b[lane]), unit(c[lane]), unit(d[lane])];
            }
        } else {
            for lane in 0..LANES {
                let ([p, q], [r, s]) = (normal_pair(a[lane], b[lane]), normal_pair(c[lane], d[lane]));
                terms[lane] = [noise.sigma * p, noise.sigma * q, noise.sigma * r, noise.sigma * s];
            }
        }
        for (pixel, term) in pixels.iter_mut().zip(terms.as_flattened()) {
            *pixel = finite_or_blank(*pixel + term);
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn draw_counts(noise: NoiseKernelArgs, frame: u64, first: usize, pixels: &mut [f32]) {
    for (first, pixels) in (first..).step_by(LANES).zip(pixels.chunks_mut(LANES)) {
        let [a, b, c, d] = noise.lanes(frame, first);
        for (lane, pixel) in pixels.iter_mut().enumerate() {
            let later = |round| noise.words(frame, first + lane, round);
            *pixel = poisson_count(*pixel, [a[lane], b[lane], c[lane], d[lane]], later);
        }
    }
}

impl CudaStage for NoiseKernelArgs {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        let pixels = frame.shape().pixels();
        let (kernel, threads) = match self.distribution {
            NoiseDistribution::Poisson => (kernel::noise_poisson, pixels),
            NoiseDistribution::Uniform | NoiseDistribution::Normal => (kernel::noise_add, pixels.div_ceil(4)),
        };
        // SAFETY: it touches only the frame's image.
        unsafe { gpu.queue(kernel, LaunchGrid::threads(threads), *frame, *self) }
    }
}

/// Two independent normal deviates, of up to 6.7 sigma, by the Box-Muller transform. The logarithm and the
/// sine are series, good to the rounding of `f32`, because the library's functions have no SIMD.
#[inline(always)]
fn normal_pair(radial: u32, angular: u32) -> [f32; 2] {
    let share = ((radial >> 1) as i32 as f32 + 0.5) / (1u32 << 31) as f32;
    let radius = (-2.0 * logarithm(share)).sqrt();
    // Half of the angle lies where the series converge quickly.
    let (sin, cos) = sin_cos(PI * (unit(angular) - 0.5));
    [radius * (cos - sin) * (cos + sin), radius * 2.0 * sin * cos]
}

/// The argument must be positive, and not subnormal.
#[inline(always)]
fn logarithm(value: f32) -> f32 {
    const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;
    let bits = value.to_bits() as i32;
    let exponent = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> MANTISSA_BITS;
    let near_one = f32::from_bits(bits.wrapping_sub(exponent << MANTISSA_BITS) as u32);
    let ratio = (near_one - 1.0) / (near_one + 1.0);
    exponent as f32 * LN_2 + ratio * series(ratio * ratio, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0])
}

/// The angle must be within a quarter turn of 0.
#[inline(always)]
fn sin_cos(angle: f32) -> (f32, f32) {
    let sine = [1.0, 6.0, 120.0, 5040.0, 362_880.0, 39_916_800.0].map(f32::recip);
    let cosine = [1.0, 2.0, 24.0, 720.0, 40320.0, 3_628_800.0, 479_001_600.0].map(f32::recip);
    (angle * series(-angle * angle, sine), series(-angle * angle, cosine))
}

/// The polynomial with these coefficients, the constant first.
#[inline(always)]
fn series<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    coefficients[..N - 1].iter().rfold(coefficients[N - 1], |sum, coefficient| sum * x + coefficient)
}

/// A Poisson count, exact for every mean, from the words of its `first` round and, seldom, of `later` ones.
/// It is drawn in `f64`, so that both back ends accept the same draws.
#[inline(always)]
fn poisson_count(mean: f32, first: [u32; 4], later: impl Fn(u32) -> [u32; 4]) -> f32 {
    let wide = f64::from(mean);
    if !mean.is_finite() {
        return f32::NAN;
    }
    if wide < MIN_REJECTION_MEAN {
        return by_inversion(wide.max(0.0), open_unit(first[0])) as f32;
    }
    let round = |[a, b, c, d]: [u32; 4]| by_rejection(wide, a, b).or_else(|| by_rejection(wide, c, d));
    round(first).or_else(|| (1..MAX_REJECTION_ROUNDS).map(later).find_map(round)).unwrap_or(wide) as f32
}

/// A word as a number that is neither 0 nor 1.
#[inline(always)]
fn open_unit(word: u32) -> f64 {
    (f64::from(word) + 0.5) / (1u64 << 32) as f64
}

/// Adds up probabilities until they pass `share`, which stays far enough from 1 for that to happen.
#[inline(always)]
fn by_inversion(mean: f64, mut share: f64) -> f64 {
    let (mut count, mut probability) = (0.0, (-mean).exp());
    while share > probability {
        share -= probability;
        count += 1.0;
        probability *= mean / count;
    }
    count
}

/// Hörmann's transformed rejection with squeeze (PTRS, 1993), in the paper's letters.
#[inline(always)]
fn by_rejection(mean: f64, first: u32, second: u32) -> Option<f64> {
    let b = 0.931 + 2.53 * mean.sqrt();
    let a = -0.059 + 0.02483 * b;
    let (u, v) = (open_unit(first) - 0.5, open_unit(second));
    let us = 0.5 - u.abs();
    let count = ((2.0 * a / us + b) * u + mean + 0.43).floor();
    if us >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2.0) {
        return Some(count);
    }
    let height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (us * us) + b);
    (count >= 0.0 && height <= poisson_probability(count, mean)).then_some(count)
}

/// Uses Stirling's series, in a form that loses no digits to a huge mean.
fn poisson_probability(count: f64, mean: f64) -> f64 {
    let next = count + 1.0;
    let (excess, small) = (next - mean, 1.0 / (next * next));
    let correction = (1.0 / 12.0 - (1.0 / 360.0 - small / 1260.0) * small) / next;
    (excess - count * (excess / mean).ln_1p() - correction).exp() / (TAU * next).sqrt()
}

kernels! { noise_add, noise_poisson: fn(CudaFrame, NoiseKernelArgs) }
share_with_cuda!("noise");
