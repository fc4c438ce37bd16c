//! The few pixels around a detection, kept because the frame is gone by the time its track closes.

use bytemuck::{Pod, Zeroable};

/// Quantisation levels per sigma of the noise.
const CUTOUT_LEVELS: f32 = 8.0;
const CUTOUT_SIDE: usize = 16;
const BLANK: i8 = i8::MIN;

/// A square of the difference image, in the working image's pixels. The detection lies in the pixel
/// (`SIDE / 2`, `SIDE / 2`).
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Cutout {
    levels: [i8; CUTOUT_SIDE * CUTOUT_SIDE],
}

impl Cutout {
    /// Pixels along each side.
    pub const SIDE: usize = CUTOUT_SIDE;
    /// Pixels in the whole square.
    pub const PIXELS: usize = Self::SIDE * Self::SIDE;
    /// Stands in for one that was not taken.
    pub const BLANK: Self = Self { levels: [BLANK; Self::PIXELS] };

    /// Takes the square around `centre` from `sigmas`, which gives a pixel in units of the noise, or NaN.
    #[inline(always)]
    pub fn around(centre: [f32; 2], sigmas: impl Fn(i32, i32) -> f32) -> Self {
        let [left, top] = centre.map(|part| (part + 0.5).floor() as i32 - Self::SIDE as i32 / 2);
        let mut cutout = Self::BLANK;
        for (y, row) in (top..).zip(cutout.levels.as_chunks_mut::<{ Self::SIDE }>().0) {
            for (x, level) in (left..).zip(row) {
                let value = sigmas(x, y);
                if !value.is_nan() {
                    *level = ((CUTOUT_LEVELS * value).round_ties_even() as i8).max(-i8::MAX);
                }
            }
        }
        cutout
    }

    /// The pixels in units of the noise, row after row, clipped at 16 either way; NaN where blank.
    pub fn sigmas(&self) -> [f32; Self::PIXELS] {
        self.levels.map(|level| if level == BLANK { f32::NAN } else { f32::from(level) / CUTOUT_LEVELS })
    }

    /// The sum of several cutouts, in sigmas of the sum's noise; NaN where all are blank.
    pub fn stacked<'a>(cutouts: impl Iterator<Item = &'a Self>) -> [f32; Self::PIXELS] {
        let mut cells = [(0.0, 0.0f32); Self::PIXELS];
        for cutout in cutouts {
            for ((sum, count), sigmas) in cells.iter_mut().zip(cutout.sigmas()) {
                if !sigmas.is_nan() {
                    (*sum, *count) = (*sum + sigmas, *count + 1.0);
                }
            }
        }
        cells.map(|(sum, count)| sum / count.sqrt())
    }
}

crate::core::share_with_cuda!("cutout");
