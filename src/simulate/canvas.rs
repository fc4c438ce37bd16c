//! Draws points and trails, and reads the result out as a camera does. One count is one electron.

use std::f64::consts::TAU;
use std::ops::Range;

use rand::Rng;
use rand_distr::{Distribution, StandardNormal};

use crate::core::frame::Shape;

/// Electrons.
const READ_NOISE: f32 = 6.0;
/// A star is three Gaussians, for a core and wings: each one's share of the light, and its width in core sigmas.
const PROFILE: [(f64, f64); 3] = [(0.82, 1.0), (0.15, 1.9), (0.03, 3.4)];
/// Wings are drawn until they fall below this many electrons per pixel.
const FAINTEST: f64 = 0.05;
/// No source is drawn farther than this many core sigmas.
pub const REACH: f64 = 20.0;

/// The flux at which a source that trails by `length` pixels stands `snr` sigma above a `sky`, to a matched filter.
pub fn flux_for(snr: f64, sky: f64, sigma: f64, length: f64) -> f64 {
    let steps = steps_for(length, sigma);
    // The mean overlap of two of the trail's sources, which are `apart` steps apart.
    let dilution = |variance: f64| -> f64 {
        let overlap = |apart: usize| {
            let pairs = (steps - apart) * if apart == 0 { 1 } else { 2 };
            pairs as f64 * (-0.5 * (length * apart as f64 / steps as f64).powi(2) / variance).exp()
        };
        (0..steps).map(overlap).sum::<f64>() / (steps * steps) as f64
    };
    let overlap = |(share, variance): (f64, f64)| -> f64 {
        let with = |(other_share, other): (f64, f64)| {
            share * other_share / (TAU * (variance + other)) * dilution(variance + other)
        };
        components(sigma).map(with).sum()
    };
    let profile_squared: f64 = components(sigma).map(overlap).sum();
    snr * ((sky + f64::from(READ_NOISE).powi(2)) / profile_squared).sqrt()
}

/// How many point sources make a smooth trail.
fn steps_for(length: f64, sigma: f64) -> usize {
    const MOST: usize = 4096;
    ((length / sigma).ceil() as usize).clamp(1, MOST)
}

/// Each Gaussian's share and variance. A pixel's own width adds 1/12.
fn components(sigma: f64) -> impl Iterator<Item = (f64, f64)> {
    PROFILE.into_iter().map(move |(share, width)| (share, (width * sigma).powi(2) + 1.0 / 12.0))
}

/// The light that each pixel expects, in electrons.
pub struct ElectronImage {
    shape: Shape,
    light: Vec<f32>,
    /// Scratch space for one source's profile along a row.
    across: Vec<f32>,
}

impl ElectronImage {
    /// An empty sky, a little brighter toward the last row.
    pub fn new(shape: Shape, sky: f64) -> Self {
        const SLOPE: f64 = 0.08;
        let mut light = Vec::with_capacity(shape.pixels());
        for row in 0..shape.height {
            let level = sky * (1.0 + SLOPE * (row as f64 / shape.height as f64 - 0.5));
            light.resize(light.len() + shape.width, level as f32);
        }
        Self { shape, light, across: Vec::new() }
    }

    /// Adds a source that moves from one place to another. It may lie partly or wholly outside.
    pub fn add_trail(&mut self, [from, to]: [[f64; 2]; 2], flux: f64, sigma: f64) {
        let steps = steps_for((to[0] - from[0]).hypot(to[1] - from[1]), sigma);
        for step in 0..steps {
            let share = (step as f64 + 0.5) / steps as f64;
            let at = [0, 1].map(|axis| from[axis] + share * (to[axis] - from[axis]));
            self.add_source(at, flux / steps as f64, sigma);
        }
    }

    /// Replaces each pixel's light by a function of its place and its light.
    pub fn change(&mut self, change: impl Fn([f64; 2], f64) -> f64) {
        for (y, row) in self.light.chunks_mut(self.shape.width).enumerate() {
            for (x, light) in row.iter_mut().enumerate() {
                *light = change([x as f64, y as f64], f64::from(*light)) as f32;
            }
        }
    }

    fn add_source(&mut self, [x, y]: [f64; 2], flux: f64, sigma: f64) {
        for (share, variance) in components(sigma) {
            let peak = share * flux / (TAU * variance);
            let reach = (2.0 * variance * (peak / FAINTEST).ln().max(0.0)).sqrt().min(REACH * sigma);
            let falloff =
                |pixel: usize, centre: f64| ((pixel as f64 - centre).powi(2) / (-2.0 * variance)) as f32;
            let columns = pixels_within(x, reach, self.shape.width);
            self.across.clear();
            self.across.extend(columns.clone().map(|column| falloff(column, x).exp()));
            for row in pixels_within(y, reach, self.shape.height) {
                let height = peak as f32 * falloff(row, y).exp();
                let pixels = &mut self.light[row * self.shape.width..][columns.clone()];
                pixels.iter_mut().zip(&self.across).for_each(|(pixel, across)| *pixel += height * across);
            }
        }
    }

    /// Adds charge to one pixel, counted row after row.
    pub fn add_charge(&mut self, pixel: usize, electrons: f64) {
        self.light[pixel] += electrons as f32;
    }

    /// Counts with photon and read noise, clipped at 65535. On so bright a sky, photon noise is Gaussian.
    pub fn read_out(&self, random: &mut impl Rng) -> Vec<u16> {
        let count = |&light: &f32| {
            let deviate: f32 = StandardNormal.sample(random);
            (light + deviate * (light + READ_NOISE * READ_NOISE).sqrt() + 0.5) as u16
        };
        self.light.iter().map(count).collect()
    }
}

fn pixels_within(centre: f64, reach: f64, length: usize) -> Range<usize> {
    let end = ((centre + reach + 1.0) as usize).min(length);
    ((centre - reach).ceil() as usize).min(end)..end
}
