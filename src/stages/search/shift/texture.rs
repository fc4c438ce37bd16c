//! Finds patches to register on in a frame that shows a texture and no stars, such as the ground or the Moon.
//!
//! A patch's strength is the smaller eigenvalue of its structure tensor, since it fixes a shift only as well
//! as its gradients do in their weakest direction.

use std::array::from_fn;

use rayon::prelude::*;

use crate::core::statistics::sampled;
use crate::stages::common::image_view::{ImageView, median, or_zero};
use crate::stages::common::motion::Vector;
use crate::stages::common::state::STAR_PATCH_SIDE;

/// Gradients are summed over blocks of this side; a candidate is 2x2 of them.
const BLOCK: usize = STAR_PATCH_SIDE / 2;
/// Twice the strength of a candidate that holds only white noise of unit variance.
const MIN_STRENGTH: f32 = 128.0;
/// A candidate's brightest pixel is this many times the noise above the sky, as none in a shadow of dust is.
const MIN_PEAK: f32 = 6.0;
/// Its pixels differ from the sky by this share of that on average, as those around a lone defect don't.
const MIN_RELIEF: f32 = 0.15;

/// Sums of `gx gx`, `gx gy` and `gy gy`, in units of the noise.
type StructureTensor = [f32; 3];

/// The centres of the patches that can be registered on, the strongest first. `light` is the frame without its
/// sky and its hot pixels, and `noise` is its [`pixel_noise`].
pub fn strong_patches(light: ImageView, noise: f32) -> Vec<Vector> {
    let (columns, rows) = (light.shape.width / BLOCK, light.shape.height / BLOCK);
    let blocks: Vec<StructureTensor> =
        (0..rows).into_par_iter().flat_map_iter(|row| structure_tensors(light, row, noise)).collect();
    let candidate = |column: usize, row: usize| {
        let tensors = [0, 1, columns, columns + 1].map(|step| &blocks[row * columns + column + step]);
        let [xx, xy, yy] = from_fn(|term| tensors.iter().map(|tensor| tensor[term]).sum::<f32>());
        let strength = 0.5 * (xx + yy) - (0.5 * (xx - yy)).hypot(xy);
        let pixels = (strength > MIN_STRENGTH).then(|| patch_pixels(light, [column, row]))?;
        let ([x, y], peak) = pixels.clone().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let relief = pixels.map(|(_, light)| light.abs()).sum::<f32>() / STAR_PATCH_SIDE.pow(2) as f32;
        (peak > MIN_PEAK * noise && relief > MIN_RELIEF * peak)
            .then_some((strength, [f64::from(x), f64::from(y)]))
    };
    let in_row = |row| (1..columns).filter_map(move |column| candidate(column - 1, row - 1));
    let mut candidates: Vec<(f32, Vector)> = (1..rows).into_par_iter().flat_map_iter(in_row).collect();
    candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
    candidates.into_iter().map(|(_, centre)| centre).collect()
}

/// The position and the light of each pixel of the patch that starts at this block.
fn patch_pixels(light: ImageView, block: [usize; 2]) -> impl Iterator<Item = ([i32; 2], f32)> + Clone {
    let ([left, top], side) = (block.map(|index| (index * BLOCK) as i32), STAR_PATCH_SIDE as i32);
    (top..top + side).flat_map(move |y| (left..left + side).map(move |x| ([x, y], or_zero(light.at(x, y)))))
}

/// The structure tensor of each block in one row of blocks.
fn structure_tensors(image: ImageView, row: usize, noise: f32) -> Vec<StructureTensor> {
    let mut blocks = vec![[0.0; 3]; image.shape.width / BLOCK];
    for y in (row * BLOCK..).take(BLOCK).map(|y| y as i32) {
        let [above, row, below] = [image.row(y - 1), image.row(y), image.row(y + 1)];
        let rows = above.array_windows().zip(row.array_windows()).zip(below.array_windows());
        for (x, ((&[nw, n, ne], &[w, _, e]), &[sw, s, se])) in (1..blocks.len() * BLOCK).zip(rows) {
            let gx = (4.0 * (e - w) + (ne - nw) + (se - sw)) / (12.0 * noise);
            let gy = (4.0 * (s - n) + (sw - nw) + (se - ne)) / (12.0 * noise);
            if (gx + gy).is_finite() {
                let [xx, xy, yy] = &mut blocks[x / BLOCK];
                (*xx, *xy, *yy) = (*xx + gx * gx, *xy + gx * gy, *yy + gy * gy);
            }
        }
    }
    blocks
}

/// The noise from pixel to pixel, which a smooth texture does not raise.
pub fn pixel_noise(image: ImageView) -> f32 {
    let (width, pixels) = (image.shape.width, image.shape.pixels());
    let roughness = sampled(0..pixels, 10_000).map(|index| {
        let (x, y) = ((index % width) as i32, (index / width) as i32);
        (image.at(x, y) - image.estimate(x, y)).abs()
    });
    // With the estimate's own noise the difference has 1.5 sigma, so its median size is 1.01 sigma.
    median(roughness)
}
