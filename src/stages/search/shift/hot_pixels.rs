//! Hot pixels: those that are sharper than the optics allow, in most frames.
//!
//! With `c` a pixel, `s` its side neighbours and `d` its diagonal ones, a Gaussian star has
//! `(s - d) / (c - d) = r / (1 + r)`, where `r = exp(-1 / (2 sigma^2))`, whatever the sky. A hot pixel
//! has 0. One frame's verdict would clip stars in good seeing, so each pixel keeps a running share
//! of such spikes, and is blank while that share is above a half.

use multiversion::multiversion;
use rayon::prelude::*;

use crate::backend::cpu;
use crate::core::frame::Shape;
use crate::stages::common::image_view::{CORNERS, ImageView, SIDES};
use crate::stages::common::state::FrameState;

/// A spike stands this many sigma above its side neighbours.
const SPIKE_SIGMA: f32 = 3.0;
/// A spike spreads less than this share of what a star does.
const SPREAD_SHARE: f32 = 0.5;
/// The least star sigma that tells stars from hot pixels, in pixels. It is assumed until one is measured.
pub const SHARPEST_STAR: f32 = 0.6;
/// A pixel this many sigma below both its neighbours and the sky is dead or corrupt, and is blank at once.
const PIT_SIGMA: f32 = 25.0;
/// Evidence, out of 255, above which a pixel is hot.
const HOT: u32 = 128;
/// Frames that the evidence remembers.
const MEMORY: u64 = 16;

/// The share in the evidence, in 256ths, of the frame that follows `earlier` others.
pub fn hot_pixel_weight(earlier: u64) -> u32 {
    (256 / (earlier + 1).min(MEMORY)) as u32
}

#[derive(Clone, Copy)]
struct HotPixelTest {
    least_height: f32,
    most_spread: f32,
    sky: f32,
    least_depth: f32,
    hot_pixel_weight: u32,
}

impl HotPixelTest {
    fn new(state: &FrameState) -> Self {
        let sigma = state.params.reference.star_sigma.max(SHARPEST_STAR);
        let fall = (-0.5 / (sigma * sigma)).exp();
        let most_spread = SPREAD_SHARE * fall / (1.0 + fall);
        Self {
            least_height: SPIKE_SIGMA * state.noise,
            most_spread,
            sky: state.sky,
            least_depth: PIT_SIGMA * state.noise,
            hot_pixel_weight: state.params.hot_pixel_weight,
        }
    }

    /// Updates a pixel's evidence, and returns whether it is to be blank.
    #[inline(always)]
    fn judge(self, centre: f32, sides: [f32; 4], corners: [f32; 4], evidence: &mut u8) -> bool {
        let (side, corner) = (middle_two(sides), middle_two(corners));
        // On a star's flank the ratio means nothing, so only a summit can be a spike.
        let summit = sides.iter().fold(true, |summit, &side| summit & (centre >= side));
        let sharp = side - corner < self.most_spread * (centre - corner);
        let spike = summit & sharp & (centre - side > self.least_height);
        let before = u32::from(*evidence);
        // A star that passes over a hot pixel hides it; that is no sign that it has cooled.
        let hidden = (before > HOT) & ((side - corner).abs() > self.least_height);
        let target = if spike {
            255
        } else if hidden {
            before
        } else {
            0
        };
        let after = (before * (256 - self.hot_pixel_weight) + target * self.hot_pixel_weight) >> 8;
        *evidence = after as u8;
        let pit = (side - centre > self.least_depth) & (self.sky - centre > self.least_depth);
        (after > HOT) | pit
    }
}

/// The mean of the middle two values, which a second hot pixel next door does not move.
#[inline(always)]
fn middle_two([a, b, c, d]: [f32; 4]) -> f32 {
    let low = |p: f32, q: f32| if p < q { p } else { q };
    let high = |p: f32, q: f32| if p > q { p } else { q };
    0.5 * (high(low(a, b), low(c, d)) + low(high(a, b), high(c, d)))
}

/// Learns from an image, and blanks its hot pixels.
pub fn mask(image: &mut [f32], shape: Shape, state: &FrameState, evidence: &mut [u8]) {
    let (judge, plane) = (HotPixelTest::new(state), ImageView::new(image, shape));
    let judged = |verdicts: &mut Vec<bool>, (y, evidence)| {
        judge_row(plane, y as i32, judge, evidence, verdicts).map(move |x| y * shape.width + x)
    };
    // They are blanked afterwards, since each is its neighbours' neighbour.
    let rows = cpu::rows(evidence, shape.width).map_init(|| vec![false; shape.width], judged);
    rows.flatten_iter().collect::<Vec<_>>().into_iter().for_each(|pixel| image[pixel] = f32::NAN);
}

/// Returns the columns that are to be blank.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn judge_row(
    image: ImageView,
    y: i32,
    judge: HotPixelTest,
    evidence: &mut [u8],
    verdicts: &mut [bool],
) -> std::vec::IntoIter<usize> {
    let width = image.shape.width;
    for x in [0, width - 1].into_iter().take(width) {
        let column = x as i32;
        let (sides, corners) = (image.around(column, y, SIDES), image.around(column, y, CORNERS));
        verdicts[x] = judge.judge(image.at(column, y), sides, corners, &mut evidence[x]);
    }
    let rows = image
        .row(y - 1)
        .array_windows()
        .zip(image.row(y).array_windows())
        .zip(image.row(y + 1).array_windows());
    for (((&[nw, n, ne], &[w, centre, e]), &[sw, s, se]), (registration, evidence)) in
        rows.zip(verdicts[1..].iter_mut().zip(&mut evidence[1..]))
    {
        *registration = judge.judge(centre, [n, w, e, s], [nw, ne, sw, se], evidence);
    }
    cpu::positions(verdicts, |is_blank| is_blank)
}
