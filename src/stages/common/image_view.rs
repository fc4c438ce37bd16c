//! Reading an image in host memory, at its edges and across its blanks too.

use crate::core::frame::Shape;
use crate::core::statistics;

/// Offsets of the four pixels that share a side with a pixel.
pub const SIDES: [[i32; 2]; 4] = [[0, -1], [-1, 0], [1, 0], [0, 1]];
/// Offsets of the four that share only a corner.
pub const CORNERS: [[i32; 2]; 4] = [[-1, -1], [1, -1], [-1, 1], [1, 1]];

/// A borrowed image. Beyond its edges it repeats the nearest pixel.
#[derive(Clone, Copy)]
pub struct ImageView<'a> {
    /// Row after row.
    pub pixels: &'a [f32],
    /// Its size.
    pub shape: Shape,
}

impl<'a> ImageView<'a> {
    /// A view of `pixels`.
    pub fn new(pixels: &'a [f32], shape: Shape) -> Self {
        Self { pixels, shape }
    }

    /// Whether a square of `side` pixels with this top left corner lies within the image.
    #[inline(always)]
    pub fn holds(self, [x, y]: [i32; 2], side: usize) -> bool {
        x >= 0 && y >= 0 && x as usize + side <= self.shape.width && y as usize + side <= self.shape.height
    }

    /// Row `y`.
    #[inline(always)]
    pub fn row(self, y: i32) -> &'a [f32] {
        let y = y.clamp(0, self.shape.height as i32 - 1) as usize;
        &self.pixels[y * self.shape.width..][..self.shape.width]
    }

    /// One pixel.
    #[inline(always)]
    pub fn at(self, x: i32, y: i32) -> f32 {
        self.row(y)[x.clamp(0, self.shape.width as i32 - 1) as usize]
    }

    /// The pixels at these offsets from one.
    #[inline(always)]
    pub fn around<const N: usize>(self, x: i32, y: i32, offsets: [[i32; 2]; N]) -> [f32; N] {
        // `map` would not be inlined.
        let mut pixels = [0.0; N];
        for (pixel, [dx, dy]) in pixels.iter_mut().zip(offsets) {
            *pixel = self.at(x + dx, y + dy);
        }
        pixels
    }

    /// One pixel, or if it is blank an estimate from its neighbours; blank only when they are too.
    #[inline(always)]
    pub fn patched(self, x: i32, y: i32) -> f32 {
        let value = self.at(x, y);
        if value.is_nan() { self.estimate(x, y) } else { value }
    }

    /// A pixel's value as its neighbours predict it.
    pub fn estimate(self, x: i32, y: i32) -> f32 {
        let sides = self.around(x, y, SIDES);
        // Exact for any quadratic surface, so that it restores most of a star's peak.
        let curved = 0.5 * sides.iter().sum::<f32>() - 0.25 * self.around(x, y, CORNERS).iter().sum::<f32>();
        let known = || sides.iter().filter(|side| !side.is_nan());
        if curved.is_nan() { known().sum::<f32>() / known().count() as f32 } else { curved }
    }
}

/// Fills the `margin` values at each end of a row with their nearest neighbour.
#[inline(always)]
pub fn repeat_edges(row: &mut [f32], margin: usize) {
    let end = row.len() - margin;
    let (first, last) = (row[margin], row[end - 1]);
    row[..margin].fill(first);
    row[end..].fill(last);
}

/// The larger value, or `least` when `value` is blank. Unlike `f32::max` it is one instruction.
#[inline(always)]
pub fn at_least(value: f32, least: f32) -> f32 {
    if value > least { value } else { least }
}

/// The smaller value, or `most` when `value` is blank.
#[inline(always)]
pub fn at_most(value: f32, most: f32) -> f32 {
    if value < most { value } else { most }
}

/// The value, or 0 when it is blank.
#[inline(always)]
pub fn or_zero(value: f32) -> f32 {
    if value.is_nan() { 0.0 } else { value }
}

/// The value, or blank when it has overflowed.
#[inline(always)]
pub fn finite_or_blank(value: f32) -> f32 {
    if value.is_finite() { value } else { f32::NAN }
}

/// The middle of the values that are not blank (the upper one of an even count), or blank.
pub fn median(values: impl IntoIterator<Item = f32>) -> f32 {
    statistics::median(values).unwrap_or(f32::NAN)
}
