//! Chooses the patches of a reference frame that are worth following, and solves their fits.
//!
//! A patch fixes a shift as well as its gradients do in their weakest direction: the smaller
//! eigenvalue of their 2x2 sums. That favours bright stars, and serves on any other texture too.

use std::array::from_fn;

use rayon::prelude::*;

use crate::backend::cpu::dot;
use crate::core::linear_system::solve;
use crate::core::statistics::sampled;
use crate::stages::common::image_view::{CORNERS, ImageView, SIDES, median};
use crate::stages::common::state::{PATCH, ReferenceStar, StarPatch};

/// Gradients are summed over blocks of this side; a candidate is 2x2 of them.
const BLOCK: usize = PATCH / 2;
/// The least side of the region that gives one anchor, in pixels.
const LEAST_REGION: usize = 24;
/// Candidates tried per region.
const TRIES: usize = 12;
/// A candidate is this many times stronger than noise would be.
const LEAST_CONTRAST: f32 = 2.0;
/// The strength of a candidate that holds only white noise of unit variance.
const NOISE_STRENGTH: f32 = 64.0;
/// Anchors stay below this share of the way from the sky to saturation.
const HEADROOM: f32 = 0.75;
/// A peak that spreads less than this (see `hot_pixels`) is a cosmic ray.
const LEAST_SPREAD: f32 = 0.08;
/// The widest Gaussian, in pixels of sigma, that counts as a star.
const WIDEST_STAR: f64 = 4.5;

/// An anchor, with the Gaussian sigma of the star at its centre if there is one.
pub struct SelectedStar {
    pub reference_star: ReferenceStar,
    pub star_sigma: Option<f32>,
}

/// Sums of `gx gx`, `gx gy` and `gy gy`, in units of the noise.
type StructureTensor = [f32; 3];

/// At most `most` anchors, spread over the image.
pub fn choose(image: ImageView, sky: f32, noise: f32, saturation: f32, most: usize) -> Vec<SelectedStar> {
    let (columns, rows) = (image.shape.width / BLOCK, image.shape.height / BLOCK);
    if columns < 2 || rows < 2 {
        return Vec::new();
    }
    let blocks: Vec<StructureTensor> =
        (0..rows).into_par_iter().flat_map_iter(|row| block_row(image, row, noise)).collect();
    let strength = |column: usize, row: usize| {
        let [xx, xy, yy] = from_fn(|term| {
            [0, 1, columns, columns + 1]
                .iter()
                .map(|step| blocks[row * columns + column + step][term])
                .sum::<f32>()
        });
        0.5 * (xx + yy) - (0.5 * (xx - yy)).hypot(xy)
    };
    let typical =
        median((0..rows - 1).flat_map(|row| (0..columns - 1).map(move |column| strength(column, row))));
    let pixel_noise = (pixel_noise(image) / noise).max(0.01);
    let ceiling = sky + HEADROOM * (saturation - sky);

    let best_in = |[left, right, top, bottom]: [usize; 4], floor: f32| {
        let least = LEAST_CONTRAST * floor.max(1e-3);
        let places = (top..bottom)
            .flat_map(|row| (left..right).map(move |column| (strength(column, row), column, row)));
        let mut candidates: Vec<_> = places.filter(|candidate| candidate.0 > least).collect();
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        let corners = || candidates.iter().filter_map(|&(_, column, row)| centred(image, [column, row]));
        // Saturated stars centre well enough, when a region has nothing else.
        let unsaturated =
            corners().filter(|&corner| pixels_of(image, corner).all(|(_, value)| value < ceiling));
        unsaturated
            .take(TRIES)
            .chain(corners().take(1))
            .find_map(|corner| fit(image, corner, noise * pixel_noise))
    };
    let above = |floor: f32| {
        let best =
            regions(columns - 1, rows - 1, most).into_par_iter().filter_map(|region| best_in(region, floor));
        without_overlaps(best.collect())
    };
    // On a star field the typical candidate is noise, of whatever colour. On a texture it is not, and
    // the bar is the noise from pixel to pixel.
    let (chosen, white) = (above(typical), NOISE_STRENGTH * pixel_noise * pixel_noise);
    if typical > 1.5 * white && !are_stars(&chosen) { above(white) } else { chosen }
}

/// Whether most of these are stars.
pub fn are_stars(choices: &[SelectedStar]) -> bool {
    2 * choices.iter().filter(|choice| choice.star_sigma.is_some()).count() > choices.len()
}

/// Neighbouring regions may choose the same star.
fn without_overlaps(choices: Vec<SelectedStar>) -> Vec<SelectedStar> {
    let mut kept: Vec<SelectedStar> = Vec::new();
    for choice in choices {
        let overlaps = |other: &SelectedStar| {
            (0..2).all(|axis| {
                other.reference_star.corner[axis].abs_diff(choice.reference_star.corner[axis]) < BLOCK as u32
            })
        };
        if !kept.iter().any(overlaps) {
            kept.push(choice);
        }
    }
    kept
}

/// At most `most` near-square ranges of candidates: left, right, top, bottom.
fn regions(columns: usize, rows: usize, most: usize) -> Vec<[usize; 4]> {
    let side = ((columns * rows) as f64 / most as f64).sqrt().max((LEAST_REGION / BLOCK) as f64);
    let across = ((columns as f64 / side).round() as usize).clamp(1, most);
    let down = ((rows as f64 / side).round() as usize).clamp(1, most / across);
    let region =
        |i, j| [i * columns / across, (i + 1) * columns / across, j * rows / down, (j + 1) * rows / down];
    (0..down).flat_map(|j| (0..across).map(move |i| region(i, j))).collect()
}

fn block_row(image: ImageView, row: usize, noise: f32) -> Vec<StructureTensor> {
    let mut blocks = vec![[0.0; 3]; image.shape.width / BLOCK];
    for y in (row * BLOCK..).take(BLOCK).map(|y| y as i32) {
        let rows = image
            .row(y - 1)
            .array_windows()
            .zip(image.row(y).array_windows())
            .zip(image.row(y + 1).array_windows());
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
    // The estimate's own noise makes the difference's 1.5 sigma, whose median size is 1.01 sigma.
    median(roughness)
}

fn pixels_of(image: ImageView, [left, top]: [i32; 2]) -> impl Iterator<Item = ([i32; 2], f32)> {
    let side = PATCH as i32;
    (top..top + side).flat_map(move |y| (left..left + side).map(move |x| ([x, y], image.patched(x, y))))
}

/// The patch around a candidate's brightest pixel, unless that is a cosmic ray or too near the edge.
fn centred(image: ImageView, block: [usize; 2]) -> Option<[i32; 2]> {
    let known =
        pixels_of(image, block.map(|index| (index * BLOCK) as i32)).filter(|(_, value)| !value.is_nan());
    let ([x, y], peak) = known.max_by(|a, b| a.1.total_cmp(&b.1))?;
    let [side, diagonal] =
        [SIDES, CORNERS].map(|offsets| image.around(x, y, offsets).iter().sum::<f32>() / 4.0);
    let corner = [x, y].map(|centre| centre - BLOCK as i32);
    let sharp = side - diagonal < LEAST_SPREAD * (peak - diagonal);
    (!sharp && image.holds(corner.map(|start| start - 2), PATCH + 4)).then_some(corner)
}

/// Solves `patch = gain (R - offset . grad R + blur lap R / 2) + sky` for any patch to come.
fn fit(image: ImageView, corner: [i32; 2], noise: f32) -> Option<SelectedStar> {
    const TERMS: usize = 5;
    let raw = |x: i32, y: i32| f64::from(image.patched(x, y));
    let spline = |before: f64, at: f64, after: f64| (before + 4.0 * at + after) / 6.0;
    let across = |x, y| spline(raw(x - 1, y), raw(x, y), raw(x + 1, y));
    let down = |x, y| spline(raw(x, y - 1), raw(x, y), raw(x, y + 1));
    let smooth = |x, y| spline(across(x, y - 1), across(x, y), across(x, y + 1));
    let mut terms: Vec<[f64; TERMS]> = pixels_of(image, corner)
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
    let weight = |pixel: usize| taper(pixel % PATCH) * taper(pixel / PATCH);
    let normal: [[f64; TERMS]; TERMS] = from_fn(|i| {
        from_fn(|j| terms.iter().enumerate().map(|(pixel, term)| weight(pixel) * term[i] * term[j]).sum())
    });
    let probe = |unknown: usize| -> Option<StarPatch> {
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
    let offset = [probe(1)?, probe(2)?];
    let reference_star = ReferenceStar {
        corner,
        variance: offset
            .iter()
            .map(|probe| probe.map(|value| value * noise))
            .map(|probe| dot(&probe, &probe))
            .sum(),
        shape: from_fn(|pixel| (terms[pixel][0] / length) as f32),
        gain: probe(0)?,
        offset,
        blur: probe(3)?,
    };
    Some(SelectedStar { reference_star, star_sigma: star_sigma(image, corner) })
}

/// The sigma of the Gaussian that best matches the patch's centre, if it is round and stands alone.
///
/// Second moments under a Gaussian weight of the star's own width are half its variance.
fn star_sigma(image: ImageView, corner: [i32; 2]) -> Option<f32> {
    let middle = corner.map(|start| start + BLOCK as i32);
    let on_rim = |[x, y]: [i32; 2]| (x - middle[0]).abs().max((y - middle[1]).abs()) >= BLOCK as i32 - 1;
    let rim = || pixels_of(image, corner).filter(|(place, _)| on_rim(*place)).map(|(_, value)| value);
    let sky = median(rim());
    if image.patched(middle[0], middle[1]) - sky < 6.0 * median(rim().map(|value| (value - sky).abs())) {
        return None;
    }
    let (mut centre, mut spread) = (middle.map(f64::from), [2.0, 2.0]);
    for _ in 0..20 {
        let variance = 0.5 * (spread[0] + spread[1]);
        let (mut light, mut first, mut second) = (0.0, [0.0; 2], [0.0; 2]);
        for (place, value) in pixels_of(image, corner) {
            let away: [f64; 2] = from_fn(|axis| f64::from(place[axis]) - centre[axis]);
            let weighted =
                f64::from(value - sky) * (-0.5 * (away[0] * away[0] + away[1] * away[1]) / variance).exp();
            light += weighted;
            first = from_fn(|axis| first[axis] + weighted * away[axis]);
            second = from_fn(|axis| second[axis] + weighted * away[axis] * away[axis]);
        }
        centre = from_fn(|axis| centre[axis] + first[axis] / light);
        spread = second.map(|moment| (2.0 * moment / light).max(0.1));
    }
    let sigma = (0.5 * (spread[0] + spread[1])).sqrt();
    let round = spread[0].max(spread[1]) < 2.0 * spread[0].min(spread[1]);
    let stayed = (0..2).all(|axis| (centre[axis] - f64::from(middle[axis])).abs() < 3.0);
    (round && stayed && sigma < WIDEST_STAR).then_some(sigma as f32)
}
