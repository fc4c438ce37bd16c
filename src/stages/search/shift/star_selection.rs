//! Selects the reference stars: the patches of a reference frame on which later frames are registered.

use std::array::from_fn;

use rayon::prelude::*;

use super::star_matching::{binned_pixel, holds_patch};
use crate::backend::cpu::dot;
use crate::core::frame::Shape;
use crate::core::linear_system::solve;
use crate::stages::common::image_view::{ImageView, SIDES};
use crate::stages::common::motion::Vector;
use crate::stages::common::state::{ReferenceStar, STAR_PATCH_SIDE, StarPatch};

const HALF_SIDE: usize = STAR_PATCH_SIDE / 2;
/// Pixels around a patch that its spline and its derivatives read.
const MARGIN: usize = 2;
/// The least side of a region, in pixels. Each region gives at most one reference star.
const MIN_REGION: usize = 24;
/// The most candidates that are tried in one region.
const TRIES_PER_REGION: usize = 24;

/// A patch's binned pixels, with its margin.
type MarginedPatch = [[f32; STAR_PATCH_SIDE + 2 * MARGIN]; STAR_PATCH_SIDE + 2 * MARGIN];

/// Cuts reference stars out of a frame.
pub struct StarSelector<'a> {
    pub image: ImageView<'a>,
    /// The frame's pixels along each side of a patch's pixel.
    pub bin: usize,
    /// The frame's noise from pixel to pixel.
    pub noise: f32,
    /// The value from which a pixel counts as saturated.
    pub ceiling: f32,
}

impl StarSelector<'_> {
    /// Selects at most `limit` of the `candidates`, which are given best first, spread over the frame.
    pub fn select(&self, candidates: &[Vector], limit: usize) -> Vec<ReferenceStar> {
        let regions = by_region(candidates, self.image.shape, limit);
        let mut kept: Vec<ReferenceStar> = Vec::new();
        for star in regions.par_iter().filter_map(|region| self.best_of(region)).collect::<Vec<_>>() {
            // Neighbouring regions may have selected the same light.
            let [x, y] = star.corner;
            let overlaps = |[u, v]: [i32; 2]| u.abs_diff(x).max(v.abs_diff(y)) < HALF_SIDE as u32;
            if !kept.iter().any(|other| overlaps(other.corner)) {
                kept.push(star);
            }
        }
        kept
    }

    fn best_of(&self, candidates: &[Vector]) -> Option<ReferenceStar> {
        let patches = || {
            candidates.iter().filter_map(|&centre| Some((self.cut(centre)?, centre))).take(TRIES_PER_REGION)
        };
        let is_unsaturated =
            |patch: &MarginedPatch| patch.as_flattened().iter().all(|&value| value < self.ceiling);
        // Saturated stars centre well enough, when a region has nothing else.
        let mut in_order = patches().filter(|(patch, _)| is_unsaturated(patch)).chain(patches().take(1));
        // A binned pixel has less noise, and is as much wider.
        in_order.find_map(|(patch, centre)| prepare_fit(&patch, centre, self.noise))
    }

    fn cut(&self, centre: Vector) -> Option<MarginedPatch> {
        let (corner, index) = (corner_at(centre), |index: usize| index as i32 - MARGIN as i32);
        holds_patch(self.image, corner, self.bin, MARGIN).then(|| {
            from_fn(|j| from_fn(|i| binned_pixel(self.image, corner, self.bin, [index(i), index(j)])))
        })
    }
}

fn corner_at(centre: Vector) -> [i32; 2] {
    centre.map(|part| part.round() as i32 - HALF_SIDE as i32)
}

/// Divides the frame into at most `limit` near-square regions, and the candidates among them.
fn by_region(candidates: &[Vector], Shape { width, height }: Shape, limit: usize) -> Vec<Vec<Vector>> {
    let side = ((width * height) as f64 / limit as f64).sqrt().max(MIN_REGION as f64);
    let across = ((width as f64 / side).round() as usize).clamp(1, limit);
    let down = ((height as f64 / side).round() as usize).clamp(1, limit / across);
    let mut regions = vec![Vec::new(); across * down];
    for &[x, y] in candidates {
        let (column, row) = (x as usize * across / width, y as usize * down / height);
        regions[row.min(down - 1) * across + column.min(across - 1)].push([x, y]);
    }
    regions
}

/// Solves `patch = gain (R - offset . grad R + blur lap R / 2) + sky` in advance, where `R` is the reference
/// patch, so that fitting a later patch takes one dot product per unknown.
fn prepare_fit(patch: &MarginedPatch, centre: Vector, noise: f32) -> Option<ReferenceStar> {
    // Gain, offset in x and in y, blur and sky.
    const TERMS: usize = 5;
    let raw = |x: i32, y: i32| f64::from(patch[y as usize][x as usize]);
    let spline = |before: f64, at: f64, after: f64| (before + 4.0 * at + after) / 6.0;
    let across = |x, y| spline(raw(x - 1, y), raw(x, y), raw(x + 1, y));
    let down = |x, y| spline(raw(x, y - 1), raw(x, y), raw(x, y + 1));
    let smooth = |x, y| spline(across(x, y - 1), across(x, y), across(x, y + 1));
    let inner = || MARGIN as i32..(MARGIN + STAR_PATCH_SIDE) as i32;
    let mut terms: Vec<[f64; TERMS]> = (inner().flat_map(|y| inner().map(move |x| [x, y])))
        .map(|[x, y]| {
            let curvature =
                SIDES.iter().map(|[dx, dy]| smooth(x + dx, y + dy)).sum::<f64>() - 4.0 * smooth(x, y);
            let slope = [down(x + 1, y) - down(x - 1, y), across(x, y + 1) - across(x, y - 1)];
            [smooth(x, y), -0.5 * slope[0], -0.5 * slope[1], 0.5 * curvature, 1.0]
        })
        .collect();
    let mean = terms.iter().map(|term| term[0]).sum::<f64>() / terms.len() as f64;
    terms.iter_mut().for_each(|term| term[0] -= mean);

    // The taper keeps a neighbour that straddles the patch's edge from pulling as the seeing changes.
    let taper =
        |index: usize| (1.0 - ((index as f64 - HALF_SIDE as f64) / (HALF_SIDE as f64 + 1.0)).powi(2)).powi(2);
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
    Some(ReferenceStar {
        corner: corner_at(centre),
        centre: centre.map(|part| part as f32),
        variance: offset.iter().map(variance_of).sum(),
        shape: from_fn(|pixel| (terms[pixel][0] / length) as f32),
        gain: estimator(0)?,
        offset,
        blur: estimator(3)?,
    })
}
