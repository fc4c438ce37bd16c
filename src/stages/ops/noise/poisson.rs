//! Poisson counts, exact for every mean. In f64, so that both back ends accept the same draws.

use std::f64::consts::TAU;

/// From this mean on, counts are drawn by rejection.
const LARGE_MEAN: f64 = 10.0;
/// Each round makes two attempts, and fewer than one attempt in three fails.
const MOST_ROUNDS: u32 = 32;

/// A count of this mean, from the words of its `first` round and, seldom, those of `later` ones.
#[inline(always)]
pub fn count(mean: f32, first: [u32; 4], later: impl Fn(u32) -> [u32; 4]) -> f32 {
    let wide = f64::from(mean);
    if !mean.is_finite() {
        return f32::NAN;
    }
    if wide < LARGE_MEAN {
        return by_inversion(wide.max(0.0), open_unit(first[0])) as f32;
    }
    let round = |[a, b, c, d]: [u32; 4]| attempt(wide, a, b).or_else(|| attempt(wide, c, d));
    round(first).or_else(|| (1..MOST_ROUNDS).map(later).find_map(round)).unwrap_or(wide) as f32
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
fn attempt(mean: f64, first: u32, second: u32) -> Option<f64> {
    let b = 0.931 + 2.53 * mean.sqrt();
    let a = -0.059 + 0.02483 * b;
    let (u, v) = (open_unit(first) - 0.5, open_unit(second));
    let us = 0.5 - u.abs();
    let count = ((2.0 * a / us + b) * u + mean + 0.43).floor();
    if us >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2.0) {
        return Some(count);
    }
    let height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (us * us) + b);
    (count >= 0.0 && height <= probability(count, mean)).then_some(count)
}

/// By Stirling's series, in a form that loses no digits to a huge mean.
fn probability(count: f64, mean: f64) -> f64 {
    let next = count + 1.0;
    let (excess, small) = (next - mean, 1.0 / (next * next));
    let correction = (1.0 / 12.0 - (1.0 / 360.0 - small / 1260.0) * small) / next;
    (excess - count * (excess / mean).ln_1p() - correction).exp() / (TAU * next).sqrt()
}
