//! The history from which templates are made: the last frames, less their sky, aligned on the stars.
//!
//! A slot holds one frame, or the sum of a few. It is a torus a little larger than the frame. A star keeps its place on
//! it, its cell, however far the field drifts. Values are whole numbers of a fixed-point unit, the quantum, with 0
//! for blank. So the running sum stays exact, and the mean costs the same for any length of history.
//!
//! A slot keeps 11 significant bits of each, as a 16-bit float does. Where frames share it, up to 3 of those count the
//! frames that have seen the cell. The mean's rounding stays below the photon noise of one frame.

use std::ops::Range;

use anyhow::Result;
use multiversion::multiversion;
use rayon::prelude::*;

use super::model::{Config, HISTORY_MARGIN, TemplateModel};
use crate::backend::cpu::{self, CpuArena};
use crate::core::frame::Shape;
use crate::stages::common::distortion::{WarpDirection, resample_row};
use crate::stages::common::image_view::{ImageView, at_least, at_most};
use crate::stages::common::mesh::MeshRow;
use crate::stages::common::workspace::CpuFrame;

/// The largest value of a frame, in quanta. The sum of the longest history fits an `i32`.
const MAX_QUANTA: f32 = 16777216.0;
/// A stored value has the sign of an `f32`, and its other bits less this bias and without so many of the lowest.
const STORED_BIAS: u32 = 126 << 23;
const DROPPED_BITS: u32 = 13;
/// Under a sky this many sigma above zero, a pixel without light is padding, as around frames that another program has
/// aligned. It is not stored, since its hole in the template would pass for an object.
const PADDING_SIGMAS: f32 = 6.0;

/// The shape of the history's planes for frames of this shape.
pub fn history_shape(frame: Shape) -> Shape {
    Shape { width: frame.width + HISTORY_MARGIN, height: frame.height + HISTORY_MARGIN }
}

/// The last frames in host memory, less their sky and aligned on the stars.
pub struct HistoryBuffer {
    /// The size of a frame. The planes are larger.
    pub frame: Shape,
    shape: Shape,
    /// One plane each. [`quanta_of`] reads one that holds a single frame.
    pub slots: Vec<Vec<u16>>,
    /// Their sum.
    pub sum: Vec<i32>,
    /// How many frames that is of.
    pub count: Vec<u8>,
    /// For how many frames in a row a cell has been masked.
    masked_frames: Vec<u8>,
    /// See [`Config::count_mask`].
    count_mask: u32,
}

/// Where a row of the frame lies in the history: its columns and their cells, in two runs since it may wrap.
type WrappedHistoryRow = [(Range<usize>, Range<usize>); 2];

/// How an image goes into a slot.
#[derive(Clone, Copy)]
struct SlotChange {
    /// How many frames the image is the sum of.
    frames: u32,
    /// From its units to quanta.
    scale: f32,
    /// Whether it is added to what is there.
    adds: bool,
}

impl SlotChange {
    /// For an image in quanta.
    fn replacing(frames: u32) -> Self {
        Self { frames, scale: 1.0, adds: false }
    }
}

impl HistoryBuffer {
    /// Allocates an empty history.
    pub fn new(frame: Shape, config: &Config, arena: &mut CpuArena) -> Result<Self> {
        let shape = history_shape(frame);
        Ok(Self {
            frame,
            shape,
            slots: (0..config.slots()).map(|_| arena.zeros(shape.pixels())).collect::<Result<_>>()?,
            count_mask: config.count_mask(),
            sum: arena.zeros(shape.pixels())?,
            count: arena.zeros(shape.pixels())?,
            masked_frames: arena.zeros(shape.pixels())?,
        })
    }

    /// Every plane, in the order in which checkpoints hold them.
    pub fn planes(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let slots = self.slots.iter_mut().map(|plane| bytemuck::cast_slice_mut(plane));
        slots.chain([bytemuck::cast_slice_mut(&mut self.sum), &mut self.count[..], &mut self.masked_frames])
    }

    /// Pairs of the frame's columns and the cells that hold them, for its row `y`.
    #[inline(always)]
    pub fn row_runs(&self, model: &TemplateModel, y: usize) -> WrappedHistoryRow {
        self.runs_from(model, [0, y], self.frame.width)
    }

    /// The same for so many columns from a pixel, which count from 0 again.
    #[inline(always)]
    pub fn runs_from(&self, model: &TemplateModel, [x, y]: [usize; 2], length: usize) -> WrappedHistoryRow {
        let Shape { width, height } = self.shape;
        let (first, start) =
            ((x + model.first_cell[0] as usize) % width, (y + model.first_cell[1] as usize) % height * width);
        let split = (width - first).min(length);
        [(0..split, start + first..start + first + split), (split..length, start..start + length - split)]
    }

    /// The cell that holds a pixel of the frame.
    #[inline(always)]
    pub fn cell(&self, model: &TemplateModel, x: i32, y: i32) -> usize {
        let Shape { width, height } = self.shape;
        (y + model.first_cell[1]) as usize % height * width + (x + model.first_cell[0]) as usize % width
    }

    /// Clears the columns and rows that the field's drift has just brought into view.
    pub fn clear_new_cells(&mut self, model: &TemplateModel) {
        let Shape { width, height } = self.shape;
        let entering = |axis: usize, length: usize| {
            let (now, before) = (model.window[axis], model.last_window[axis]);
            (now.min(before)..now.max(before))
                .take(length)
                .map(move |line| line.rem_euclid(length as i32) as usize)
        };
        let (columns, rows): (Vec<_>, Vec<_>) = (entering(0, width).collect(), entering(1, height).collect());
        if columns.is_empty() && rows.is_empty() {
            return;
        }
        fn clear<T: Copy + Default>(plane: &mut [T], width: usize, columns: &[usize], rows: &[usize]) {
            rows.iter().for_each(|row| plane[row * width..][..width].fill(T::default()));
            for row in plane.chunks_exact_mut(width) {
                columns.iter().for_each(|&column| row[column] = T::default());
            }
        }
        self.slots.par_iter_mut().for_each(|plane| clear(plane, width, &columns, &rows));
        clear(&mut self.sum, width, &columns, &rows);
        clear(&mut self.count, width, &columns, &rows);
        clear(&mut self.masked_frames, width, &columns, &rows);
    }

    /// Puts `input`, the frame as `whiten` received it, into the model's slot. A distorted one passes through
    /// `scratch`. With a `hold`, the frame's image is the difference, and is subtracted from the masked
    /// pixels.
    pub fn add_frame(
        &mut self,
        model: &TemplateModel,
        frame: &CpuFrame,
        input: ImageView,
        hold: Option<u8>,
        scratch: &mut [f32],
    ) {
        let (shape, state) = (frame.shape, &frame.state);
        let masked = hold.map(|hold| self.count_masks(model, &frame.mask, hold));
        let clean = |y: usize, row: &mut [f32]| {
            subtract_sky(input, y, frame.sky.row(y), PADDING_SIGMAS * state.noise, row);
            remove_sources(frame, y, masked.as_ref().map_or(&[], |rows| &rows[y]), row);
        };
        let slot = model.slot as usize;
        let change =
            SlotChange { frames: 1, scale: 1.0 / state.params.reference.quantum, adds: model.adds != 0 };
        if state.distortion.degree == 0 {
            return self.change_slot(model, slot, change, clean);
        }
        cpu::rows(scratch, shape.width).for_each(|(y, row)| clean(y, row));
        let cleaned = ImageView::new(scratch, shape);
        self.change_slot(model, slot, change, |y, row| {
            resample_row(cleaned, &state.distortion, WarpDirection::Undistort, [0.0; 2], y, row)
        });
    }

    /// Empties the model's slot, so that a warm-up frame is no part of its own template.
    pub fn remove_frame(&mut self, model: &TemplateModel) {
        self.change_slot(model, model.slot as usize, SlotChange::replacing(1), |_, row| row.fill(f32::NAN));
    }

    /// Resamples every slot onto the current frame, which is about to become the reference.
    pub fn rebase(&mut self, model: &TemplateModel, frame: &CpuFrame, scratch: &mut [f32]) {
        for (slot, entry) in model.used_slots() {
            cpu::rows(scratch, frame.shape.width).for_each(|(y, row)| {
                for (columns, cells) in self.row_runs(model, y) {
                    for (value, &stored) in row[columns].iter_mut().zip(&self.slots[slot][cells]) {
                        // Sums of different frames can't be interpolated.
                        let (quanta, frames) = sum_of(stored.into(), self.count_mask);
                        *value = if frames == entry.frames { quanta } else { f32::NAN };
                    }
                }
            });
            let stored = ImageView::new(scratch, frame.shape);
            // The slot keeps its offset from the frame, which a rotation would otherwise turn too.
            let offset = frame.state.distortion.slope(frame.shape, model.offset_of(entry));
            self.change_slot(model, slot, SlotChange::replacing(entry.frames), |y, row| {
                resample_row(stored, &frame.state.distortion, WarpDirection::Distort, offset, y, row)
            });
        }
    }

    /// Counts for how many frames each cell has been masked. Returns, for each row of the frame, the masked
    /// columns where that is at most `hold`.
    fn count_masks(&mut self, model: &TemplateModel, mask: &[u8], hold: u8) -> Vec<Vec<usize>> {
        let (width, [left, top]) = (self.shape.width, model.first_cell.map(|first| first as usize));
        let (wrapped, masked_frames) = self.masked_frames.split_at_mut(top * width);
        let masked_frames = masked_frames.par_chunks_mut(width).chain(wrapped.par_chunks_mut(width));
        let rows = mask.par_chunks(self.frame.width).zip(masked_frames).with_min_len(cpu::BAND);
        rows.map(|(mask, masked_frames)| count_masks_row(mask, hold, left, masked_frames)).collect()
    }

    /// Stores the frame-sized image that `fill(y, row)` writes in a slot; the rest is blank.
    fn change_slot(
        &mut self,
        model: &TemplateModel,
        slot: usize,
        change: SlotChange,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let (Shape { width, height }, frame, mask) = (self.shape, self.frame, self.count_mask);
        let [left, top] = model.first_cell.map(|first| first as usize);
        let totals = self.sum.par_chunks_mut(width).zip(self.count.par_chunks_mut(width));
        cpu::rows(&mut self.slots[slot], width).zip(totals).for_each_init(
            || vec![0.0; width],
            |values, ((row, stored), (sum, count))| {
                let y = (row + height - top) % height;
                let known = if y < frame.height { frame.width } else { 0 };
                values[known..].fill(f32::NAN);
                if known > 0 {
                    fill(y, &mut values[..known]);
                }
                let (straight, wrapped) = values.split_at(width - left);
                change_run(straight, change, mask, &mut stored[left..], &mut sum[left..], &mut count[left..]);
                change_run(wrapped, change, mask, stored, sum, count);
            },
        );
    }
}

/// Rounds the sum of so many frames, a whole number, to what a slot stores. Only that of none gives 0.
#[inline(always)]
fn quantise(quanta: f32, frames: u32, count_mask: u32) -> u32 {
    let (bits, half_step) = (at_least(quanta.abs(), 1.0).to_bits(), (count_mask + 1) << (DROPPED_BITS - 1));
    let magnitude = bits.wrapping_add(half_step).wrapping_sub(STORED_BIAS) >> DROPPED_BITS & !count_mask;
    if frames == 0 { 0 } else { magnitude | (quanta.to_bits() >> 31) << 15 | frames.wrapping_sub(1) }
}

/// The quanta of a slot's value, and how many frames they are of. A blank gives less than one of each.
#[inline(always)]
fn sum_of(stored: u32, count_mask: u32) -> (f32, u32) {
    let bits = (((stored & 0x7fff & !count_mask) << DROPPED_BITS) + STORED_BIAS) | (stored >> 15) << 31;
    (f32::from_bits(bits), (stored & count_mask).wrapping_add((stored != 0).into()))
}

/// Those quanta as a whole number.
#[inline(always)]
fn to_integer(quanta: f32) -> i32 {
    // SAFETY: five bits of exponent keep it below 2^31. The checked conversion does not vectorise.
    unsafe { quanta.to_int_unchecked() }
}

/// What the value of a single frame stands for; 0 for a blank.
#[inline(always)]
pub fn quanta_of(stored: u16) -> i32 {
    to_integer(sum_of(stored.into(), 0).0)
}

/// `masked_frames` is a row of the history, whose cell `left` holds the frame's first column.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn count_masks_row(mask: &[u8], hold: u8, left: usize, masked_frames: &mut [u8]) -> Vec<usize> {
    let width = masked_frames.len();
    // A remainder would cost a division for each cell.
    let wrapped = |index: usize| if index < width { index } else { index - width };
    for cell in cpu::positions(masked_frames, |frames| frames != 0) {
        if mask.get(wrapped(cell + width - left)) == Some(&0) {
            masked_frames[cell] = 0;
        }
    }
    let is_within_hold = |x: &usize| {
        let frames = &mut masked_frames[wrapped(x + left)];
        *frames = frames.saturating_add(1);
        *frames <= hold
    };
    cpu::positions(mask, |masked| masked != 0).filter(is_within_hold).collect()
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn change_run(
    values: &[f32],
    change: SlotChange,
    count_mask: u32,
    stored: &mut [u16],
    sum: &mut [i32],
    count: &mut [u8],
) {
    let SlotChange { frames, scale, adds } = change;
    let limit = MAX_QUANTA * frames as f32;
    for (((value, stored), sum), count) in values.iter().zip(stored).zip(sum).zip(count) {
        let (old, old_frames) = sum_of((*stored).into(), count_mask);
        // A negative zero leaves its own sign to a value that rounds to zero.
        let (mut quanta, mut held) = if adds & (old_frames > 0) { (old, old_frames) } else { (-0.0, 0) };
        if !value.is_nan() {
            quanta += at_most(at_least(value * scale, -limit), limit).round_ties_even();
            held = held.wrapping_add(frames);
        }
        let new = quantise(quanta, held, count_mask);
        *sum = sum.wrapping_add(to_integer(sum_of(new, count_mask).0).wrapping_sub(to_integer(old)));
        (*stored, *count) = (new as u16, count.wrapping_add(held.wrapping_sub(old_frames) as u8));
    }
}

/// Replaces the `masked` columns of row `y` by the matched template.
fn remove_sources(frame: &CpuFrame, y: usize, masked: &[usize], row: &mut [f32]) {
    let (difference, is_warm_up) = (frame.plane().row(y as i32), frame.state.params.warm_up >= 0);
    for &x in masked.iter().filter(|&&x| !difference[x].is_nan()) {
        // In the warm-up, the template holds an object's later positions, and rings around later cosmic rays.
        // So it may only darken a pixel, and no further than to the sky.
        row[x] -= if is_warm_up { at_least(difference[x].min(row[x]), 0.0) } else { difference[x] };
    }
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn subtract_sky(input: ImageView, y: usize, sky: MeshRow, least_lit_sky: f32, row: &mut [f32]) {
    let above_sky = |pixel: f32, level: f32| {
        if (pixel <= 0.0) & (level > least_lit_sky) { f32::NAN } else { pixel - level }
    };
    let mut blanks = 0;
    for ((value, &pixel), level) in row.iter_mut().zip(input.row(y as i32)).zip(sky.levels()) {
        *value = above_sky(pixel, level);
        blanks += u32::from(pixel.is_nan());
    }
    if blanks == 0 {
        return;
    }
    // A hot pixel is interpolated: on a field that holds still it would leave a lasting hole.
    for x in cpu::positions(input.row(y as i32), f32::is_nan) {
        row[x] = above_sky(input.estimate(x as i32, y as i32), sky.level(x));
    }
}

crate::core::share_with_cuda!("whiten_history");

#[cfg(test)]
mod tests {
    use super::*;

    /// The total and the count of a cell after these values have been added to one slot.
    fn stored(values: &[f32], count_mask: u32) -> (i32, u8) {
        let (mut slot, mut sum, mut count) = ([0], [0], [0]);
        let change = SlotChange { frames: 1, scale: 1.0, adds: true };
        for &value in values {
            change_run(&[value], change, count_mask, &mut slot, &mut sum, &mut count);
        }
        (sum[0], count[0])
    }

    #[test]
    fn a_stored_value_keeps_eleven_bits_and_only_a_blank_is_zero() {
        let stored = |quanta: f32| stored(&[quanta], 0).0;
        assert_eq!([f32::NAN, 0.2, -0.2, 2.6, -2047.0].map(stored), [0, 1, -1, 3, -2047]);
        assert_eq!([f32::INFINITY, -1e30].map(stored), [1 << 24, -1 << 24]);
        for quanta in (1..1 << 24).step_by(997) {
            assert!((stored(quanta as f32) - quanta).abs() <= quanta >> 11, "{quanta}");
        }
    }

    #[test]
    fn a_sum_counts_the_frames_that_are_not_blank() {
        assert_eq!(stored(&[f32::NAN, 70.0, f32::NAN, -20.0, 5.0], 7), (55, 3));
        for quanta in (1..1 << 24).step_by(997) {
            let (sum, count) = stored(&[quanta as f32; 6], 7);
            assert!((sum - 6 * quanta).abs() <= quanta / 12 && count == 6, "{quanta}: {sum}");
        }
    }
}
