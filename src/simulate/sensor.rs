//! The simulated camera: draws points and trails, passes them through the optics, and reads them out with noise.
//! One count is one electron.

use std::f64::consts::TAU;
use std::ops::Range;

use rand::{Rng, RngExt};
use rand_distr::{Distribution, StandardNormal};

use crate::core::frame::Shape;

/// The read noise, in electrons.
const READ_NOISE: f32 = 6.0;
/// A star is three Gaussians, for a core and wings: each one's share of the light, and its width in core sigmas.
const PSF: [(f64, f64); 3] = [(0.82, 1.0), (0.15, 1.9), (0.03, 3.4)];
/// Wings are drawn until they fall below this many electrons per pixel.
const MIN_WING_ELECTRONS: f64 = 0.05;
/// No source is drawn farther than this many core sigmas.
pub const MAX_RADIUS_SIGMAS: f64 = 20.0;
/// The share of light lost in the corners.
const VIGNETTING: f64 = 0.4;
const DUST_GRAINS: usize = 8;
/// Electrons in every pixel, lit or not.
const BIAS: f64 = 300.0;
/// One column in this many is overscan, at the right.
const COLUMNS_PER_OVERSCAN: usize = 32;

/// The flux at which a source that trails by `length` pixels stands `snr` sigma above a `sky`, to a matched filter.
pub fn flux_for_snr(snr: f64, sky: f64, sigma: f64, length: f64) -> f64 {
    let steps = trail_steps(length, sigma);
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
        psf_components(sigma).map(with).sum()
    };
    let profile_squared: f64 = psf_components(sigma).map(overlap).sum();
    snr * ((sky + f64::from(READ_NOISE).powi(2)) / profile_squared).sqrt()
}

/// How many point sources make a smooth trail.
fn trail_steps(length: f64, sigma: f64) -> usize {
    const MAX_STEPS: usize = 4096;
    ((length / sigma).ceil() as usize).clamp(1, MAX_STEPS)
}

/// Each Gaussian's share and variance. A pixel's own width adds 1/12.
pub fn psf_components(sigma: f64) -> impl Iterator<Item = (f64, f64)> {
    PSF.into_iter().map(move |(share, width)| (share, (width * sigma).powi(2) + 1.0 / 12.0))
}

/// The light that each pixel expects, in electrons.
pub struct ElectronImage {
    pub(super) shape: Shape,
    pub(super) light: Vec<f32>,
    /// Scratch space for one source's profile along a row.
    row_profile: Vec<f32>,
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
        Self { shape, light, row_profile: Vec::new() }
    }

    /// Adds a source that moves from one place to another. It may lie partly or wholly outside.
    pub fn add_trail(&mut self, [from, to]: [[f64; 2]; 2], flux: f64, sigma: f64) {
        let steps = trail_steps((to[0] - from[0]).hypot(to[1] - from[1]), sigma);
        for step in 0..steps {
            let share = (step as f64 + 0.5) / steps as f64;
            let at = [0, 1].map(|axis| from[axis] + share * (to[axis] - from[axis]));
            self.add_source(at, flux / steps as f64, sigma);
        }
    }

    /// Adds what darks and flats would remove: vignetting, dust, a bias and an overscan strip.
    pub fn add_instrument_signature(&mut self, random: &mut impl Rng) {
        let sides = [self.shape.width as f64, self.shape.height as f64];
        let grains = [(); DUST_GRAINS].map(|()| {
            let centre = sides.map(|side| side * random.random::<f64>());
            (centre, random.random_range(6.0..20.0), random.random_range(0.05..0.25))
        });
        let corner_squared = 0.25 * (sides[0].powi(2) + sides[1].powi(2));
        for (y, row) in self.light.chunks_mut(self.shape.width).enumerate() {
            let (lit, overscan) = row.split_at_mut(lit_columns(self.shape));
            overscan.fill(BIAS as f32);
            for (x, light) in lit.iter_mut().enumerate() {
                let squared_distance = |[u, v]: [f64; 2]| (x as f64 - u).powi(2) + (y as f64 - v).powi(2);
                // A grain's shadow is a ring, since it is an image of the telescope's aperture.
                let transmission = |&(centre, radius, depth): &([f64; 2], f64, f64)| {
                    let radii = squared_distance(centre).sqrt() / radius;
                    1.0 - depth * (1.0 - (2.5 * (radii - 1.0)).powi(2)).max(0.0)
                };
                let dust: f64 = grains.iter().map(transmission).product();
                let off_axis = squared_distance(sides.map(|side| 0.5 * side)) / corner_squared;
                *light = (BIAS + f64::from(*light) * dust * (1.0 - VIGNETTING * off_axis)) as f32;
            }
        }
    }

    fn add_source(&mut self, [x, y]: [f64; 2], flux: f64, sigma: f64) {
        for (share, variance) in psf_components(sigma) {
            let peak = share * flux / (TAU * variance);
            let reach = (2.0 * variance * (peak / MIN_WING_ELECTRONS).ln().max(0.0))
                .sqrt()
                .min(MAX_RADIUS_SIGMAS * sigma);
            let falloff =
                |pixel: usize, centre: f64| ((pixel as f64 - centre).powi(2) / (-2.0 * variance)) as f32;
            let columns = pixels_within(x, reach, self.shape.width);
            self.row_profile.clear();
            self.row_profile.extend(columns.clone().map(|column| falloff(column, x).exp()));
            for row in pixels_within(y, reach, self.shape.height) {
                let height = peak as f32 * falloff(row, y).exp();
                let pixels = &mut self.light[row * self.shape.width..][columns.clone()];
                pixels
                    .iter_mut()
                    .zip(&self.row_profile)
                    .for_each(|(pixel, row_profile)| *pixel += height * row_profile);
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

/// The columns that see the sky.
pub fn lit_columns(shape: Shape) -> usize {
    shape.width - shape.width.div_ceil(COLUMNS_PER_OVERSCAN)
}
