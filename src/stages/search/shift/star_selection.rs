//! Selects the reference stars: the patches of a reference frame on which later frames are registered.
//!
//! A patch's strength is the smaller eigenvalue of its structure tensor, since it fixes a shift only as well
//! as its gradients do in their weakest direction. That favours bright stars, and works on any texture.

use std::array::from_fn;

use rayon::prelude::*;

use crate::backend::cpu::dot;
use crate::core::linear_system::solve;
use crate::core::statistics::sampled;
use crate::stages::common::image_view::{CORNERS, ImageView, SIDES, median};
use crate::stages::common::state::{FrameState, ReferenceStar, STAR_PATCH_SIDE, StarPatch};

/// Gradients are summed over blocks of this side; a candidate is 2x2 of them.
const BLOCK: usize = STAR_PATCH_SIDE / 2;
/// The least side of a region, in pixels. Each region gives at most one reference star.
const MIN_REGION: usize = 24;
/// The most unsaturated candidates that are tried in one region.
const TRIES_PER_REGION: usize = 12;
/// A candidate is this many times stronger than noise would be.
const MIN_CONTRAST: f32 = 2.0;
/// The strength of a candidate that holds only white noise of unit variance.
const NOISE_STRENGTH: f32 = 64.0;
/// Reference stars stay below this share of the way from the sky to saturation.
const MAX_SATURATION_SHARE: f32 = 0.75;
/// A peak that spreads less than this (see `hot_pixels`) is a cosmic ray.
const MIN_SPREAD: f32 = 0.08;
/// The widest Gaussian, in pixels of sigma, that counts as a star.
const MAX_STAR_SIGMA: f64 = 4.5;

/// A patch that was selected, with the PSF sigma in pixels if it holds a star and not some other texture.
pub struct SelectedStar {
    pub reference: ReferenceStar,
    pub star_sigma: Option<f32>,
}

/// Sums of `gx gx`, `gx gy` and `gy gy`, in units of the noise.
type StructureTensor = [f32; 3];

/// Selects at most `limit` reference stars, spread over the image.
pub fn select(image: ImageView, state: &FrameState, saturation: f32, limit: usize) -> Vec<SelectedStar> {
    let FrameState { sky, noise, .. } = *state;
    let (columns, rows) = (image.shape.width / BLOCK, image.shape.height / BLOCK);
    if columns < 2 || rows < 2 {
        return Vec::new();
    }
    let blocks: Vec<StructureTensor> =
        (0..rows).into_par_iter().flat_map_iter(|row| structure_tensors(image, row, noise)).collect();
    let strength = |column: usize, row: usize| {
        let tensors = [0, 1, columns, columns + 1].map(|step| &blocks[row * columns + column + step]);
        let [xx, xy, yy] = from_fn(|term| tensors.iter().map(|tensor| tensor[term]).sum::<f32>());
        0.5 * (xx + yy) - (0.5 * (xx - yy)).hypot(xy)
    };
    let typical =
        median((0..rows - 1).flat_map(|row| (0..columns - 1).map(move |column| strength(column, row))));
    let pixel_noise = (pixel_noise(image) / noise).max(0.01);
    let ceiling = sky + MAX_SATURATION_SHARE * (saturation - sky);

    let best_in = |[left, right, top, bottom]: [usize; 4], floor: f32| {
        let threshold = MIN_CONTRAST * floor.max(1e-3);
        let blocks_in_region = (top..bottom)
            .flat_map(|row| (left..right).map(move |column| (strength(column, row), column, row)));
        let mut candidates: Vec<_> = blocks_in_region.filter(|candidate| candidate.0 > threshold).collect();
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        let corners =
            || candidates.iter().filter_map(|&(_, column, row)| centred_patch(image, [column, row]));
        // Saturated stars centre well enough, when a region has nothing else.
        let unsaturated =
            corners().filter(|&corner| patch_pixels(image, corner).all(|(_, value)| value < ceiling));
        unsaturated
            .take(TRIES_PER_REGION)
            .chain(corners().take(1))
            .find_map(|corner| prepare_fit(image, corner, noise * pixel_noise))
    };
    let select_above = |floor: f32| {
        let best =
            regions(columns - 1, rows - 1, limit).into_par_iter().filter_map(|region| best_in(region, floor));
        without_overlaps(best.collect())
    };
    // On a star field the typical candidate is noise, whether white or correlated. On a texture it is not,
    // and candidates are compared with the noise from pixel to pixel.
    let (chosen, white) = (select_above(typical), NOISE_STRENGTH * pixel_noise * pixel_noise);
    if typical > 1.5 * white && !are_stars(&chosen) { select_above(white) } else { chosen }
}

/// Whether most of these patches hold stars.
pub fn are_stars(selected: &[SelectedStar]) -> bool {
    2 * selected.iter().filter(|star| star.star_sigma.is_some()).count() > selected.len()
}

/// Drops the duplicates that arise when neighbouring regions select the same star.
fn without_overlaps(selected: Vec<SelectedStar>) -> Vec<SelectedStar> {
    let mut kept: Vec<SelectedStar> = Vec::new();
    for star in selected {
        let [x, y] = star.reference.corner;
        let overlaps = |[u, v]: [i32; 2]| u.abs_diff(x).max(v.abs_diff(y)) < BLOCK as u32;
        if !kept.iter().any(|other| overlaps(other.reference.corner)) {
            kept.push(star);
        }
    }
    kept
}

/// Divides the grid of candidates into at most `limit` near-square regions: left, right, top, bottom.
fn regions(columns: usize, rows: usize, limit: usize) -> Vec<[usize; 4]> {
    let side = ((columns * rows) as f64 / limit as f64).sqrt().max((MIN_REGION / BLOCK) as f64);
    let across = ((columns as f64 / side).round() as usize).clamp(1, limit);
    let down = ((rows as f64 / side).round() as usize).clamp(1, limit / across);
    let region =
        |i, j| [i * columns / across, (i + 1) * columns / across, j * rows / down, (j + 1) * rows / down];
    (0..down).flat_map(|j| (0..across).map(move |i| region(i, j))).collect()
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
fn pixel_noise(image: ImageView) -> f32 {
    let (width, pixels) = (image.shape.width, image.shape.pixels());
    let roughness = sampled(0..pixels, 10_000).map(|index| {
        let (x, y) = ((index % width) as i32, (index / width) as i32);
        (image.at(x, y) - image.estimate(x, y)).abs()
    });
    // With the estimate's own noise the difference has 1.5 sigma, so its median size is 1.01 sigma.
    median(roughness)
}

/// The position and the value of each pixel of a patch, with blanks interpolated.
fn patch_pixels(image: ImageView, [left, top]: [i32; 2]) -> impl Iterator<Item = ([i32; 2], f32)> {
    let side = STAR_PATCH_SIDE as i32;
    (top..top + side).flat_map(move |y| (left..left + side).map(move |x| ([x, y], image.patched(x, y))))
}

/// The corner of the patch on a candidate's brightest pixel; `None` for a cosmic ray or near the edge.
fn centred_patch(image: ImageView, block: [usize; 2]) -> Option<[i32; 2]> {
    let known =
        patch_pixels(image, block.map(|index| (index * BLOCK) as i32)).filter(|(_, value)| !value.is_nan());
    let ([x, y], peak) = known.max_by(|a, b| a.1.total_cmp(&b.1))?;
    let [side, diagonal] =
        [SIDES, CORNERS].map(|offsets| image.around(x, y, offsets).iter().sum::<f32>() / 4.0);
    let corner = [x, y].map(|centre| centre - BLOCK as i32);
    let is_sharp = side - diagonal < MIN_SPREAD * (peak - diagonal);
    (!is_sharp && image.holds(corner.map(|start| start - 2), STAR_PATCH_SIDE + 4)).then_some(corner)
}

/// Solves `patch = gain (R - offset . grad R + blur lap R / 2) + sky` in advance, where `R` is the reference
/// patch, so that fitting a later patch takes one dot product per unknown.
fn prepare_fit(image: ImageView, corner: [i32; 2], noise: f32) -> Option<SelectedStar> {
    // Gain, offset in x and in y, blur and sky.
    const TERMS: usize = 5;
    let raw = |x: i32, y: i32| f64::from(image.patched(x, y));
    let spline = |before: f64, at: f64, after: f64| (before + 4.0 * at + after) / 6.0;
    let across = |x, y| spline(raw(x - 1, y), raw(x, y), raw(x + 1, y));
    let down = |x, y| spline(raw(x, y - 1), raw(x, y), raw(x, y + 1));
    let smooth = |x, y| spline(across(x, y - 1), across(x, y), across(x, y + 1));
    let mut terms: Vec<[f64; TERMS]> = patch_pixels(image, corner)
        .map(|([x, y], _)| {
            let curvature =
                SIDES.iter().map(|[dx, dy]| smooth(x + dx, y + dy)).sum::<f64>() - 4.0 * smooth(x, y);
            let slope = [down(x + 1, y) - down(x - 1, y), across(x, y + 1) - across(x, y - 1)];
            [smooth(x, y), -0.5 * slope[0], -0.5 * slope[1], 0.5 * curvature, 1.0]
        })
        .collect();
    let mean = terms.iter().map(|term| term[0]).sum::<f64>() / terms.len() as f64;
    terms.iter_mut().for_each(|term| term[0] -= mean);

    // The taper keeps a neighbour that straddles the patch's edge from pulling as the seeing changes.
    let taper = |index: usize| (1.0 - ((index as f64 - BLOCK as f64) / (BLOCK as f64 + 1.0)).powi(2)).powi(2);
    let weight = |pixel: usize| taper(pixel % STAR_PATCH_SIDE) * taper(pixel / STAR_PATCH_SIDE);
    let normal: [[f64; TERMS]; TERMS] = from_fn(|i| {
        from_fn(|j| terms.iter().enumerate().map(|(pixel, term)| weight(pixel) * term[i] * term[j]).sum())
    });
    // The weights whose dot product with a patch is the least-squares value of one unknown.
    let estimator = |unknown: usize| -> Option<StarPatch> {
        let mut system: [[f64; TERMS + 1]; TERMS] =
            from_fn(|i| from_fn(|j| if j < TERMS { normal[i][j] } else { f64::from(i == unknown) }));
        // On a texture of one wavelength, blur and gain are the same thing.
        system[3][3] *= 1.001;
        let row = solve(system.as_flattened_mut(), TERMS)?;
        Some(from_fn(|pixel| {
            (weight(pixel) * terms[pixel].iter().zip(&row).map(|(a, b)| a * b).sum::<f64>()) as f32
        }))
    };

    let length = terms.iter().map(|term| term[0] * term[0]).sum::<f64>().sqrt();
    let offset = [estimator(1)?, estimator(2)?];
    let variance_of = |weights: &StarPatch| {
        let scaled = weights.map(|weight| weight * noise);
        dot(&scaled, &scaled)
    };
    let reference = ReferenceStar {
        corner,
        variance: offset.iter().map(variance_of).sum(),
        shape: from_fn(|pixel| (terms[pixel][0] / length) as f32),
        gain: estimator(0)?,
        offset,
        blur: estimator(3)?,
    };
    Some(SelectedStar { reference, star_sigma: psf_sigma(image, corner) })
}

/// The sigma of the Gaussian that best matches the patch's centre, if it is round and stands alone.
///
/// Second moments under a Gaussian weight of the star's own width are half its variance.
fn psf_sigma(image: ImageView, corner: [i32; 2]) -> Option<f32> {
    let middle = corner.map(|start| start + BLOCK as i32);
    let on_rim = |[x, y]: [i32; 2]| (x - middle[0]).abs().max((y - middle[1]).abs()) >= BLOCK as i32 - 1;
    let rim =
        || patch_pixels(image, corner).filter(|(position, _)| on_rim(*position)).map(|(_, value)| value);
    let sky = median(rim());
    if image.patched(middle[0], middle[1]) - sky < 6.0 * median(rim().map(|value| (value - sky).abs())) {
        return None;
    }
    let (mut centre, mut spread) = (middle.map(f64::from), [2.0, 2.0]);
    for _ in 0..20 {
        let variance = 0.5 * (spread[0] + spread[1]);
        let (mut light, mut first, mut second) = (0.0, [0.0; 2], [0.0; 2]);
        for (position, value) in patch_pixels(image, corner) {
            let offset @ [dx, dy]: [f64; 2] = from_fn(|axis| f64::from(position[axis]) - centre[axis]);
            let weighted = f64::from(value - sky) * (-0.5 * (dx * dx + dy * dy) / variance).exp();
            light += weighted;
            first = from_fn(|axis| first[axis] + weighted * offset[axis]);
            second = from_fn(|axis| second[axis] + weighted * offset[axis] * offset[axis]);
        }
        centre = from_fn(|axis| centre[axis] + first[axis] / light);
        spread = second.map(|moment| (2.0 * moment / light).max(0.1));
    }
    let sigma = (0.5 * (spread[0] + spread[1])).sqrt();
    let is_round = spread[0].max(spread[1]) < 2.0 * spread[0].min(spread[1]);
    let is_centred = (0..2).all(|axis| (centre[axis] - f64::from(middle[axis])).abs() < 3.0);
    (is_round && is_centred && sigma < MAX_STAR_SIGMA).then_some(sigma as f32)
}
