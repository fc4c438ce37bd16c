//! The history: the last frames, less their sky, fixed to the stars.
//!
//! Each plane is a torus a little larger than a frame, on which a star keeps its cell however far
//! the field drifts; cells that come into view are wiped. Values are fixed-point, with 0 for blank,
//! so the running sum is exact for ever and the mean costs the same for any length of history.

use std::ops::Range;

use anyhow::Result;
use multiversion::multiversion;
use rayon::prelude::*;

use super::recipe::{Recipe, SLACK};
use crate::backend::cpu::Arena;
use crate::frame::Shape;
use crate::stages::common::mesh::MeshRow;
use crate::stages::common::plane::Plane;
use crate::stages::common::workspace::CpuFrame;

/// The largest stored value, in quanta. The sum of the longest history fits an `i32`.
const LARGEST_VALUE: f32 = 16777216.0;

/// The shape of the ring for frames of this shape.
pub fn ring_shape(frame: Shape) -> Shape {
    Shape { width: frame.width + SLACK, height: frame.height + SLACK }
}

/// The history in host memory.
pub struct Ring {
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
pub type Runs = [(Range<usize>, Range<usize>); 2];

/// What a searched frame adds to its pixels on their way into the ring.
#[derive(Clone, Copy)]
pub struct Exclusions<'a> {
    /// Subtracted from masked pixels, which leaves their prediction.
    pub residual: &'a [f32],
    /// The most frames in a row for which a cell's mask is obeyed.
    pub hold: u8,
}

impl Ring {
    /// Allocates an empty history.
    pub fn new(frame: Shape, history: usize, arena: &mut Arena) -> Result<Self> {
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

    /// Pairs of the frame's columns and the cells that hold them, for its row `y`.
    #[inline(always)]
    pub fn runs(&self, recipe: &Recipe, y: usize) -> Runs {
        let Shape { width, height } = self.shape;
        let start = (y as i32 - recipe.offset[1]).rem_euclid(height as i32) as usize * width;
        let first = (-recipe.offset[0]).rem_euclid(width as i32) as usize;
        let split = (width - first).min(self.frame.width);
        [
            (0..split, start + first..start + first + split),
            (split..self.frame.width, start..start + self.frame.width - split),
        ]
    }

    /// The cell that holds a pixel of the frame.
    #[inline(always)]
    pub fn cell(&self, recipe: &Recipe, x: i32, y: i32) -> usize {
        let Shape { width, height } = self.shape;
        let row = (y - recipe.offset[1]).rem_euclid(height as i32) as usize;
        row * width + (x - recipe.offset[0]).rem_euclid(width as i32) as usize
    }

    /// Wipes the columns and rows that the window has just moved onto.
    pub fn uncover(&mut self, recipe: &Recipe) {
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

    /// Empties the recipe's slot.
    pub fn forget(&mut self, recipe: &Recipe) {
        self.replace_slot(recipe, |_, _, _| {});
    }

    /// Puts `input` into the recipe's slot, in place of what was there.
    pub fn absorb(
        &mut self,
        recipe: &Recipe,
        frame: &CpuFrame,
        input: Plane,
        exclusions: Option<Exclusions>,
    ) {
        let (Shape { width, height }, per_quantum) = (self.shape, 1.0 / frame.state.cue.reference.quantum);
        let first = (-recipe.offset[0]).rem_euclid(width as i32) as usize;
        self.replace_slot(recipe, |row, values, held| {
            let y = (row as i32 + recipe.offset[1]).rem_euclid(height as i32) as usize;
            if y >= input.shape.height {
                return;
            }
            // Both rows are turned to the frame's order of columns, and back.
            let (light, sky) = (&mut values[..input.shape.width], frame.sky.row(y));
            quantise_row(input, y, sky, per_quantum, light);
            if let Some(Exclusions { residual, hold }) = exclusions {
                let pixels = y * light.len()..(y + 1) * light.len();
                held.rotate_left(first);
                exclude_row(&frame.mask[pixels.clone()], &residual[pixels], per_quantum, hold, held, light);
                held.rotate_right(first);
            }
            values.rotate_right(first);
        });
    }

    /// Replaces each row of the slot by what `fill` writes into a blank one.
    fn replace_slot(&mut self, recipe: &Recipe, fill: impl Fn(usize, &mut [i32], &mut [u8]) + Sync) {
        let width = self.shape.width;
        let slot = crate::backend::cpu::rows(&mut self.slots[recipe.slot as usize], width);
        let totals = self.sum.par_chunks_mut(width).zip(self.count.par_chunks_mut(width));
        slot.zip(totals).zip(self.held.par_chunks_mut(width)).for_each_init(
            || vec![0; width],
            |values, (((row, slot), (sum, count)), held)| {
                values.fill(0);
                fill(row, values, held);
                replace_row(values, slot, sum, count);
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

#[multiversion(targets = "simd")]
fn quantise_row(input: Plane, y: usize, sky: MeshRow, per_quantum: f32, values: &mut [i32]) {
    for ((value, pixel), level) in values.iter_mut().zip(input.row(y as i32)).zip(sky.levels()) {
        *value = quantise((pixel - level) * per_quantum);
    }
    // A hot pixel stays put while the stars do, and would leave a hole for good.
    for (run, values) in values.chunks_mut(32).enumerate() {
        if values.iter().fold(false, |blank, &value| blank | (value == 0)) {
            for (x, value) in (32 * run..).zip(values).filter(|(_, value)| **value == 0) {
                *value = quantise((input.estimate(x as i32, y as i32) - sky.level(x)) * per_quantum);
            }
        }
    }
}

#[multiversion(targets = "simd")]
fn exclude_row(
    mask: &[u8],
    residual: &[f32],
    per_quantum: f32,
    hold: u8,
    held: &mut [u8],
    values: &mut [i32],
) {
    for (held, &masked) in held.iter_mut().zip(mask) {
        *held = if masked != 0 { held.saturating_add(1) } else { 0 };
    }
    for (run, held) in held[..mask.len()].chunks(32).enumerate() {
        if held.iter().fold(0, |any, held| any | held) != 0 {
            for (x, _) in
                (32 * run..).zip(held).filter(|&(x, held)| (1..=hold).contains(held) && !residual[x].is_nan())
            {
                values[x] = quantise(values[x] as f32 - residual[x] * per_quantum);
            }
        }
    }
}

#[multiversion(targets = "simd")]
fn replace_row(values: &[i32], slot: &mut [i32], sum: &mut [i32], count: &mut [u8]) {
    for (((&new, old), sum), count) in values.iter().zip(slot).zip(sum).zip(count) {
        *sum = sum.wrapping_add(new.wrapping_sub(*old));
        *count = count.wrapping_add(u8::from(new != 0)).wrapping_sub(u8::from(*old != 0));
        *old = new;
    }
}
