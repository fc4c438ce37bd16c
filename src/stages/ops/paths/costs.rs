//! From pixels to what they cost. Mirrors `kernels/paths/costs.cuh`, bit for bit.

use rayon::prelude::*;

use super::PixelCost;
use crate::backend::cpu;
use crate::core::frame::Shape;
use crate::stages::common::image_view::{median, or_zero};

/// The sky is measured on a lattice of this many pixels each way.
const LATTICE: usize = 32;
const SIGMAS_PER_MAD: f32 = 1.4826;

/// Replaces each pixel by its cost, or by a blank for a wall. Gives the first that was negative.
pub fn assign(cost: PixelCost, shape: Shape, image: &mut [f32]) -> Option<u32> {
    let sky = (cost == PixelCost::Darkness).then(|| SkyLevel::measure(shape, image));
    let negatives = cpu::rows(image, shape.width).filter_map(|(y, row)| {
        if let Some(sky) = sky {
            row.iter_mut().for_each(|value| *value = sky.darkness(*value));
        }
        let negative = row.iter().position(|&cost| cost < 0.0);
        row.iter_mut()
            .for_each(|cost| *cost = if (0.0..f32::INFINITY).contains(cost) { *cost } else { f32::NAN });
        negative.map(|x| (y * shape.width + x) as u32)
    });
    negatives.min()
}

#[derive(Clone, Copy)]
struct SkyLevel {
    level: f32,
    noise: f32,
}

impl SkyLevel {
    /// With no spread to measure, as in a drawing or a coarse video, the noise is one input unit.
    fn measure(shape: Shape, image: &[f32]) -> Self {
        let along = |length: usize| (0..LATTICE).map(move |n| (2 * n + 1) * length / (2 * LATTICE));
        let samples =
            || along(shape.height).flat_map(|y| along(shape.width).map(move |x| image[y * shape.width + x]));
        let level = or_zero(median(samples()));
        let spread = median(samples().map(|value| (value - level).abs()));
        Self { level, noise: if spread > 0.0 { SIGMAS_PER_MAD * spread } else { 1.0 } }
    }

    fn darkness(self, value: f32) -> f32 {
        let sigmas = (value - self.level) / self.noise;
        if sigmas < 0.0 { 1.0 } else { 1.0 / (1.0 + sigmas * sigmas) }
    }
}
