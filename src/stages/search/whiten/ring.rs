//! The history: the last frames, less their sky, fixed to the stars.
//!
//! Each plane is a torus a little larger than a frame, on which a star keeps its cell however far
//! the field drifts; cells that come into view are wiped. Values are fixed-point, with 0 for blank,
//! so the running sum is exact for ever and the mean costs the same for any length of history.

use std::ops::Range;

use anyhow::Result;
use multiversion::multiversion;
use rayon::prelude::*;

use super::recipe::{SLACK, TemplateModel};
use crate::backend::cpu::{self, CpuArena};
use crate::core::frame::Shape;

/// The largest stored value, in quanta. The sum of the longest history fits an `i32`.
const LARGEST_VALUE: f32 = 16777216.0;

/// The shape of the ring for frames of this shape.
pub fn ring_shape(frame: Shape) -> Shape {
    Shape { width: frame.width + SLACK, height: frame.height + SLACK }
}

/// The history in host memory.
pub struct HistoryBuffer {
    frame: Shape,
    shape: Shape,
    /// One plane per frame of history.
    pub slots: Vec<Vec<i32>>,
    /// Their sum.
    pub sum: Vec<i32>,
    /// How many of them are not blank.
    pub count: Vec<u8>,
    /// For how many frames in a row a cell has been masked.
    held: Vec<u8>,
}

/// Where a row of the frame lies in the ring's planes: a run of cells, and a second where it wraps.
pub type WrappedRow = [(Range<usize>, Range<usize>); 2];

impl HistoryBuffer {
    /// Allocates an empty history.
    pub fn new(frame: Shape, history: usize, arena: &mut CpuArena) -> Result<Self> {
        let shape = ring_shape(frame);
        Ok(Self {
            frame,
            shape,
            slots: (0..history).map(|_| arena.zeros(shape.pixels())).collect::<Result<_>>()?,
            sum: arena.zeros(shape.pixels())?,
            count: arena.zeros(shape.pixels())?,
            held: arena.zeros(shape.pixels())?,
        })
    }

    /// All that it remembers.
    pub fn planes(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let wide = self.slots.iter_mut().chain([&mut self.sum]).map(|plane| bytemuck::cast_slice_mut(plane));
        wide.chain([&mut self.count[..], &mut self.held])
    }

    /// Pairs of the frame's columns and the cells that hold them, for its row `y`.
    #[inline(always)]
    pub fn runs(&self, recipe: &TemplateModel, y: usize) -> WrappedRow {
        let Shape { width, height } = self.shape;
        let (first, start) =
            (recipe.first_cell[0] as usize, (y + recipe.first_cell[1] as usize) % height * width);
        let split = (width - first).min(self.frame.width);
        [
            (0..split, start + first..start + first + split),
            (split..self.frame.width, start..start + self.frame.width - split),
        ]
    }

    /// The cell that holds a pixel of the frame.
    #[inline(always)]
    pub fn cell(&self, recipe: &TemplateModel, x: i32, y: i32) -> usize {
        let Shape { width, height } = self.shape;
        (y + recipe.first_cell[1]) as usize % height * width + (x + recipe.first_cell[0]) as usize % width
    }

    /// Wipes the columns and rows that the window has just moved onto.
    pub fn uncover(&mut self, recipe: &TemplateModel) {
        let Shape { width, height } = self.shape;
        let entering = |axis: usize, length: usize| {
            let (now, before) = (recipe.window[axis], recipe.last_window[axis]);
            (now.min(before)..now.max(before))
                .take(length)
                .map(move |star| star.rem_euclid(length as i32) as usize)
        };
        let (columns, rows): (Vec<_>, Vec<_>) = (entering(0, width).collect(), entering(1, height).collect());
        if columns.is_empty() && rows.is_empty() {
            return;
        }
        fn wipe<T: Copy + Default>(plane: &mut [T], width: usize, columns: &[usize], rows: &[usize]) {
            rows.iter().for_each(|row| plane[row * width..][..width].fill(T::default()));
            for row in plane.chunks_exact_mut(width) {
                columns.iter().for_each(|&column| row[column] = T::default());
            }
        }
        self.slots
            .par_iter_mut()
            .chain([&mut self.sum])
            .for_each(|plane| wipe(plane, width, &columns, &rows));
        [&mut self.count, &mut self.held].into_iter().for_each(|plane| wipe(plane, width, &columns, &rows));
    }

    /// Counts for how long each cell has been masked. Returns, for each row of the frame, the columns where that
    /// is at most `hold` frames.
    pub fn count_masks(&mut self, recipe: &TemplateModel, mask: &[u8], hold: u8) -> Vec<Vec<usize>> {
        let (width, [left, top]) = (self.shape.width, recipe.first_cell.map(|first| first as usize));
        let (wrapped, held) = self.held.split_at_mut(top * width);
        let held = held.par_chunks_mut(width).chain(wrapped.par_chunks_mut(width));
        let rows = mask.par_chunks(self.frame.width).zip(held).with_min_len(cpu::BAND);
        rows.map(|(mask, held)| count_masks_row(mask, hold, left, held)).collect()
    }

    /// Replaces a slot by the frame-sized image that `fill(y, row)` writes; the rest is blank.
    pub fn replace(
        &mut self,
        recipe: &TemplateModel,
        slot: usize,
        quantum: f32,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let (Shape { width, height }, frame) = (self.shape, self.frame);
        let [left, top] = recipe.first_cell.map(|first| first as usize);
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
                replace_run(
                    straight,
                    1.0 / quantum,
                    &mut stored[left..],
                    &mut sum[left..],
                    &mut count[left..],
                );
                replace_run(wrapped, 1.0 / quantum, stored, sum, count);
            },
        );
    }
}

/// Rounds to fixed point. Only a blank gives 0.
#[inline(always)]
fn quantise(quanta: f32) -> i32 {
    let rounded = quanta.clamp(-LARGEST_VALUE, LARGEST_VALUE).round_ties_even();
    let stored = if rounded.is_nan() {
        0.0
    } else if rounded == 0.0 {
        1.0
    } else {
        rounded
    };
    // SAFETY: it is finite and within 2^24. The checked conversion does not vectorise.
    unsafe { stored.to_int_unchecked() }
}

/// `held` is a row of the ring, whose cell `left` holds the frame's first column.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn count_masks_row(mask: &[u8], hold: u8, left: usize, held: &mut [u8]) -> Vec<usize> {
    let width = held.len();
    // A remainder would take a division for each.
    let wrapped = |index: usize| if index < width { index } else { index - width };
    for cell in cpu::positions(held, |frames| frames != 0) {
        if mask.get(wrapped(cell + width - left)) == Some(&0) {
            held[cell] = 0;
        }
    }
    let is_obeyed = |x: &usize| {
        let frames = &mut held[wrapped(x + left)];
        *frames = frames.saturating_add(1);
        *frames <= hold
    };
    cpu::positions(mask, |masked| masked != 0).filter(is_obeyed).collect()
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn replace_run(values: &[f32], per_quantum: f32, stored: &mut [i32], sum: &mut [i32], count: &mut [u8]) {
    for (((value, old), sum), count) in values.iter().zip(stored).zip(sum).zip(count) {
        let new = quantise(value * per_quantum);
        *sum = sum.wrapping_add(new.wrapping_sub(*old));
        *count = count.wrapping_add(u8::from(new != 0)).wrapping_sub(u8::from(*old != 0));
        *old = new;
    }
}
