//! The few pixels around a detection, kept because the frame is gone by the time its track closes.

use std::array::from_fn;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

/// Quantisation levels per sigma of the noise.
const CUTOUT_LEVELS: f32 = 8.0;
const CUTOUT_SIDE: usize = 16;
const BLANK: i8 = i8::MIN;
/// In a [`CutoutPair`], each level beyond this one is `LEVEL_RATIO` times the one before, up to 3,000 sigma.
const LINEAR_LEVELS: f32 = 64.0;
const LEVEL_RATIO: f32 = 1.1;
/// A pair is binned until its object's sigma is at most this many pixels, but by no more than `MAX_CUTOUT_BIN`.
pub const MAX_CUTOUT_SIGMA: f32 = 2.0;
const MAX_CUTOUT_BIN: f32 = 16.0;

/// A square of the difference image, in the working image's pixels, binned if the object is wide. The detection lies in the pixel
/// (`SIDE / 2`, `SIDE / 2`).
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Serialize, Deserialize)]
#[serde(from = "StoredCutout", into = "StoredCutout")]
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
                    *level = quantise(value);
                }
            }
        }
        cutout
    }

    /// One with these pixels, dimmed if the brightest would be clipped.
    pub fn dimmed(sigmas: [f32; Self::PIXELS]) -> Self {
        let excess =
            sigmas.iter().map(|sigmas| sigmas * CUTOUT_LEVELS / f32::from(i8::MAX)).fold(1.0, f32::max);
        Self { levels: sigmas.map(|sigmas| if sigmas.is_nan() { BLANK } else { quantise(sigmas / excess) }) }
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

#[derive(Serialize, Deserialize)]
struct StoredCutout(#[serde(with = "serde_bytes")] [u8; Cutout::PIXELS]);

impl From<Cutout> for StoredCutout {
    fn from(cutout: Cutout) -> Self {
        Self(cutout.levels.map(i8::cast_unsigned))
    }
}

impl From<StoredCutout> for Cutout {
    fn from(StoredCutout(bytes): StoredCutout) -> Self {
        Self { levels: bytes.map(u8::cast_signed) }
    }
}

/// What `detect` keeps of a detection for the vetting: the same square of the difference image and of the template.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct CutoutPair {
    difference_levels: [i8; CUTOUT_SIDE * CUTOUT_SIDE],
    template_levels: [i8; CUTOUT_SIDE * CUTOUT_SIDE],
    /// The detection's column and row in the square.
    pub centre: [f32; 2],
    /// The side of one of its pixels, in those of the image.
    pub bin: f32,
}

impl CutoutPair {
    /// Stands in for one that was not taken.
    pub const BLANK: Self = Self {
        difference_levels: Cutout::BLANK.levels,
        template_levels: Cutout::BLANK.levels,
        centre: [0.0; 2],
        bin: 0.0,
    };

    /// Takes the square around an object of this `sigma`. `sigmas` gives a pixel of the difference image and of the
    /// template in units of the noise, or NaN.
    #[inline(always)]
    pub fn around(centre: [f32; 2], sigma: f32, sigmas: impl Fn(i32, i32) -> [f32; 2]) -> Self {
        let bin = Self::bin_for(sigma);
        let corner = centre.map(|part| (part + 1.0 - 0.5 * bin).floor() - (CUTOUT_SIDE / 2) as f32 * bin);
        let centre = [0, 1].map(|axis| (centre[axis] - corner[axis] + 0.5) / bin - 0.5);
        let (mut pair, side) = (Self { centre, bin, ..Self::BLANK }, bin as i32);
        let [left, top] = corner.map(|part| part as i32);
        let mut planes = [[0.0; Cutout::PIXELS]; 2];
        let [difference, template] = &mut planes;
        for (pixel, (difference, template)) in (0..).zip(difference.iter_mut().zip(template)) {
            let [x, y] = [left + pixel % CUTOUT_SIDE as i32 * side, top + pixel / CUTOUT_SIDE as i32 * side];
            [*difference, *template] = if side == 1 { sigmas(x, y) } else { binned([x, y], side, &sigmas) };
        }
        [pair.difference_levels, pair.template_levels] = [compress(&planes[0]), compress(&planes[1])];
        pair
    }

    /// The `bin` of an object of this `sigma`.
    #[inline(always)]
    pub fn bin_for(sigma: f32) -> f32 {
        (sigma / MAX_CUTOUT_SIGMA).ceil().clamp(1.0, MAX_CUTOUT_BIN)
    }

    /// Where the pair of a frame's peak is listed, if it has one. A frame with more `peaks` than there is `room` for
    /// has pairs of an even sample, so that no part of it goes without.
    pub fn slot(peak: usize, peaks: usize, room: usize) -> Option<usize> {
        let slot = |peak: usize| peak * room.min(peaks) / peaks;
        (slot(peak + 1) > slot(peak)).then(|| slot(peak))
    }

    /// Blanks the template.
    pub fn drop_template(&mut self) {
        self.template_levels = Cutout::BLANK.levels;
    }

    pub fn is_blank(&self) -> bool {
        self.bin == 0.0
    }

    /// The difference image in units of the noise, row after row; NaN where blank.
    pub fn difference(&self) -> [f32; Cutout::PIXELS] {
        look_up(&SIGMAS, &self.difference_levels)
    }

    /// The template less the sky at the detection, likewise. Added to the difference, it gives the frame.
    pub fn template(&self) -> [f32; Cutout::PIXELS] {
        look_up(&SIGMAS, &self.template_levels)
    }

    /// The difference image, as it is shown.
    pub fn cutout(&self) -> Cutout {
        Cutout { levels: look_up(&LINEAR, &self.difference_levels) }
    }
}

/// For each level of a pair, taken as unsigned: its value in units of the noise, and its level in a [`Cutout`].
static SIGMAS: LazyLock<[f32; 256]> = LazyLock::new(|| from_fn(|level| expand(level as i8)));
static LINEAR: LazyLock<[i8; 256]> =
    LazyLock::new(|| SIGMAS.map(|sigmas| if sigmas.is_nan() { BLANK } else { quantise(sigmas) }));

fn look_up<T: Copy>(table: &[T; 256], levels: &[i8; Cutout::PIXELS]) -> [T; Cutout::PIXELS] {
    from_fn(|pixel| table[usize::from(levels[pixel] as u8)])
}

#[inline(always)]
fn quantise(sigmas: f32) -> i8 {
    ((CUTOUT_LEVELS * sigmas).round_ties_even() as i8).max(-i8::MAX)
}

/// The means of both planes over the square with this corner, in units of their noise, which is `side` times less.
fn binned([left, top]: [i32; 2], side: i32, sigmas: impl Fn(i32, i32) -> [f32; 2]) -> [f32; 2] {
    let (mut sums, mut counts) = ([0.0; 2], [0.0; 2]);
    for (x, y) in (top..top + side).flat_map(|y| (left..left + side).map(move |x| (x, y))) {
        for (plane, value) in sigmas(x, y).into_iter().enumerate().filter(|(_, value)| !value.is_nan()) {
            (sums[plane], counts[plane]) = (sums[plane] + value, counts[plane] + 1.0);
        }
    }
    from_fn(|plane| sums[plane] / counts[plane] * side as f32)
}

#[inline(always)]
fn compress(pixels: &[f32; Cutout::PIXELS]) -> [i8; Cutout::PIXELS] {
    let mut compressed = [BLANK; Cutout::PIXELS];
    for (compressed, row) in
        compressed.as_chunks_mut::<CUTOUT_SIDE>().0.iter_mut().zip(pixels.as_chunks::<CUTOUT_SIDE>().0)
    {
        let mut has_bright = false;
        for (level, &sigmas) in compressed.iter_mut().zip(row) {
            let levels = CUTOUT_LEVELS * sigmas;
            let linear = if levels.abs() <= LINEAR_LEVELS { levels.round_ties_even() } else { BLANK.into() };
            // SAFETY: it is finite and in range. The checked conversion does not vectorise.
            *level = unsafe { linear.to_int_unchecked::<i32>() } as i8;
            has_bright |= levels.abs() > LINEAR_LEVELS;
        }
        if has_bright {
            for (level, sigmas) in
                compressed.iter_mut().zip(row).filter(|(level, sigmas)| **level == BLANK && !sigmas.is_nan())
            {
                let beyond = (CUTOUT_LEVELS * sigmas.abs() / LINEAR_LEVELS).ln() / LEVEL_RATIO.ln();
                *level = quantise((LINEAR_LEVELS + beyond).copysign(*sigmas) / CUTOUT_LEVELS);
            }
        }
    }
    compressed
}

fn expand(level: i8) -> f32 {
    let beyond = i32::from(level).abs() - LINEAR_LEVELS as i32;
    match level {
        BLANK => f32::NAN,
        _ if beyond <= 0 => f32::from(level) / CUTOUT_LEVELS,
        _ => f32::from(level.signum()) * LINEAR_LEVELS / CUTOUT_LEVELS * LEVEL_RATIO.powi(beyond),
    }
}

crate::core::share_with_cuda!("cutout");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_keeps_faint_and_bright_pixels() {
        for value in [0.0, -0.5, 7.9, 8.3, -40.0, 3000.0] {
            let pair = CutoutPair::around([0.0; 2], 1.0, |_, _| [value, f32::NAN]);
            assert!((pair.difference()[0] - value).abs() <= 0.05 * value.abs(), "{value}");
            assert!(pair.template()[0].is_nan());
        }
    }

    #[test]
    fn a_wide_object_is_binned_about_its_centre() {
        for (sigma, bin) in [(1.0, 1.0), (3.0, 2.0), (5.5, 3.0)] {
            let pair = CutoutPair::around([20.3, 9.6], sigma, |x, y| {
                [(x as f32 - 20.3) / bin, (y as f32 - 9.6) / bin]
            });
            let offsets =
                [pair.difference(), pair.template()].map(|pixels| pixels[8 * Cutout::SIDE + 8] / bin);
            assert_eq!(pair.bin, bin);
            for (offset, centre) in offsets.into_iter().zip(pair.centre) {
                assert!(offset.abs() <= 0.55 && (centre + offset - 8.0).abs() < 0.07, "{offset}, {centre}");
            }
        }
    }

    #[test]
    fn a_flooded_frame_has_pairs_from_top_to_bottom() {
        let slots = |peaks| Vec::from_iter((0..peaks).map(|peak| CutoutPair::slot(peak, peaks, 3)));
        assert_eq!(slots(2), [Some(0), Some(1)]);
        assert_eq!(slots(6), [None, Some(0), None, Some(1), None, Some(2)]);
    }
}
