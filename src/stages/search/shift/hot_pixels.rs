//! Hot pixels: those that are sharper than the optics allow, in most frames.
//!
//! With `c` a pixel, `s` its side neighbours and `d` its diagonal ones, a Gaussian PSF has `(s - d) / (c - d)
//! = r / (1 + r)` whatever the sky, where the falloff `r = exp(-1 / (2 sigma^2))` is measured on the stars. A hot pixel has 0. Masking by a
//! single frame would clip stars in good seeing, so each pixel keeps its evidence, the running share of
//! frames in which it was such a spike, and is blank while that is above a half.

use multiversion::multiversion;
use rayon::prelude::*;

use crate::backend::cpu::{self, LANES};
use crate::core::frame::Shape;
use crate::stages::common::image_view::{CORNERS, ImageView, SIDES, at_least, at_most};
use crate::stages::common::state::FrameState;

/// A spike stands this many sigma above its side neighbours.
const SPIKE_SIGMA: f32 = 3.0;
/// A spike spreads less than this share of what a star does.
const SPREAD_SHARE: f32 = 0.5;
/// Below this PSF sigma, in pixels, faint stars can't be told from hot pixels.
pub const SHARPEST_STAR: f32 = 0.6;
/// The falloff of such a star, which is assumed until one is measured.
pub const SHARPEST_FALLOFF: f32 = 0.25;
/// A pixel this many sigma below both its neighbours and the sky is dead or corrupt, and is blank at once.
const DEAD_SIGMA: f32 = 25.0;
/// Evidence, out of 255, above which a pixel is hot.
const HOT_EVIDENCE: u32 = 128;
/// The evidence is a running mean over about this many frames.
const EVIDENCE_FRAMES: u64 = 16;

/// The weight in the evidence, in 256ths, of the frame that follows `earlier` others.
pub fn hot_pixel_weight(earlier: u64) -> u32 {
    (256 / (earlier + 1).min(EVIDENCE_FRAMES)) as u32
}

/// One frame's thresholds for spikes and dead pixels. Heights and depths are in input units.
#[derive(Clone, Copy)]
struct HotPixelTest {
    min_height: f32,
    max_spread: f32,
    sky: f32,
    min_depth: f32,
    hot_pixel_weight: u32,
}

impl HotPixelTest {
    fn new(state: &FrameState) -> Self {
        let falloff = state.params.reference.falloff;
        Self {
            min_height: SPIKE_SIGMA * state.noise,
            max_spread: SPREAD_SHARE * falloff / (1.0 + falloff),
            sky: state.sky,
            min_depth: DEAD_SIGMA * state.noise,
            hot_pixel_weight: state.params.hot_pixel_weight,
        }
    }

    /// Whether [`Self::update`] may do more than let a pixel's evidence fade.
    #[inline(always)]
    fn is_suspect(self, centre: f32, sides: [f32; 4], evidence: u8) -> bool {
        let height = centre - middle_two(sides);
        (height > self.min_height) | (height < -self.min_depth) | (evidence > HOT_EVIDENCE as u8)
    }

    /// Updates a pixel's evidence, and returns whether it is to be blank.
    #[inline(always)]
    fn update(self, centre: f32, sides: [f32; 4], corners: [f32; 4], evidence: &mut u8) -> bool {
        let (side, corner) = (middle_two(sides), middle_two(corners));
        // Beside a brighter pixel lies either a hot pixel's tail or a star's flank. Only the corners that face
        // away from it tell them apart.
        let is_peak = sides.iter().fold(true, |is_peak, &side| is_peak & (centre >= side));
        let floor = if is_peak { corner } else { lowest_two(corners) };
        let is_spike =
            (side - floor < self.max_spread * (centre - floor)) & (centre - side > self.min_height);
        let before = u32::from(*evidence);
        // A star that passes over a hot pixel hides it; that is no sign that it has cooled.
        let is_hidden = (before > HOT_EVIDENCE) & ((side - corner).abs() > self.min_height);
        let target = if is_spike {
            255
        } else if is_hidden {
            before
        } else {
            0
        };
        let after = (before * (256 - self.hot_pixel_weight) + target * self.hot_pixel_weight) >> 8;
        *evidence = after as u8;
        let is_dead = (side - centre > self.min_depth) & (self.sky - centre > self.min_depth);
        (after > HOT_EVIDENCE) | is_dead
    }
}

/// The mean of the middle two values, which a second hot pixel next door does not move.
#[inline(always)]
fn middle_two([a, b, c, d]: [f32; 4]) -> f32 {
    0.5 * (at_least(at_most(a, b), at_most(c, d)) + at_most(at_least(a, b), at_least(c, d)))
}

/// The mean of the lowest two values.
#[inline(always)]
fn lowest_two([a, b, c, d]: [f32; 4]) -> f32 {
    0.5 * at_most(at_most(a, b) + at_most(c, d), at_most(a + b, c + d))
}

/// Updates the evidence from an image, and blanks its hot and dead pixels.
pub fn mask(image: &mut [f32], shape: Shape, state: &FrameState, evidence: &mut [u8]) {
    let (test, view) = (HotPixelTest::new(state), ImageView::new(image, shape));
    let blank_pixels = |blanks: &mut Vec<bool>, (y, evidence)| {
        test_row(view, y as i32, test, evidence, blanks).map(move |x| y * shape.width + x)
    };
    // Pixels are blanked afterwards, since the test of each reads its neighbours.
    let rows = cpu::rows(evidence, shape.width).map_init(|| vec![false; shape.width], blank_pixels);
    rows.flatten_iter().collect::<Vec<_>>().into_iter().for_each(|pixel| image[pixel] = f32::NAN);
}

/// Returns the columns of row `y` that are to be blank. `blanks` is a scratch row.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn test_row(
    image: ImageView,
    y: i32,
    test: HotPixelTest,
    evidence: &mut [u8],
    blanks: &mut [bool],
) -> std::vec::IntoIter<usize> {
    let width = image.shape.width;
    for x in [0, width - 1].into_iter().take(width) {
        let column = x as i32;
        let (sides, corners) = (image.around(column, y, SIDES), image.around(column, y, CORNERS));
        blanks[x] = test.update(image.at(column, y), sides, corners, &mut evidence[x]);
    }
    let [above, row, below] = [image.row(y - 1), image.row(y), image.row(y + 1)];
    let inner = 1..(width - 1).max(1);
    let (evidence, flags) = (&mut evidence[inner.clone()], &mut blanks[inner]);
    let rows = above[1..].iter().zip(row.array_windows()).zip(&below[1..]);
    for (((&n, &[w, centre, e]), &s), (is_suspect, &evidence)) in rows.zip(flags.iter_mut().zip(&*evidence)) {
        *is_suspect = test.is_suspect(centre, [n, w, e, s], evidence);
    }
    // Few runs hold a suspect, and the whole test costs three times as much.
    let ((flag_runs, last_flags), (evidence_runs, last_evidence)) =
        (flags.as_chunks_mut::<LANES>(), evidence.as_chunks_mut::<LANES>());
    let (rows_from, kept) =
        (|x: usize| [&above[x..], &row[x..], &below[x..]], (256 - test.hot_pixel_weight) as u16);
    test_run(rows_from(LANES * flag_runs.len()), test, last_evidence, last_flags);
    for ((x, flags), evidence) in (0..).step_by(LANES).zip(flag_runs).zip(evidence_runs) {
        if *flags == [false; LANES] {
            evidence
                .iter_mut()
                .for_each(|evidence| *evidence = (u16::from(*evidence).wrapping_mul(kept) >> 8) as u8);
        } else {
            test_run(rows_from(x), test, evidence, flags);
        }
    }
    cpu::positions(blanks, |is_blank| is_blank)
}

/// Tests a run of pixels. The three `rows` start a pixel before it.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn test_run(rows: [&[f32]; 3], test: HotPixelTest, evidence: &mut [u8], blanks: &mut [bool]) {
    let [above, row, below] = rows;
    let rows = above.array_windows().zip(row.array_windows()).zip(below.array_windows());
    let outputs = blanks.iter_mut().zip(evidence);
    for (((&[nw, n, ne], &[w, centre, e]), &[sw, s, se]), (is_blank, evidence)) in rows.zip(outputs) {
        *is_blank = test.update(centre, [n, w, e, s], [nw, ne, sw, se], evidence);
    }
}

crate::core::share_with_cuda!("shift_hot_pixels");
