//! Puts a frame into the history. Mirrors `kernels/whiten/absorb.cuh` and `amend.cuh`.

use multiversion::multiversion;
use rayon::prelude::*;

use super::recipe::TemplateModel;
use super::ring::HistoryBuffer;
use crate::backend::cpu;
use crate::stages::common::distortion::{WarpDirection, resample_row};
use crate::stages::common::image_view::{ImageView, at_least};
use crate::stages::common::mesh::MeshRow;
use crate::stages::common::workspace::CpuFrame;

/// A frame on its way into the history.
pub struct HistoryUpdate<'a> {
    /// Its image is the residual, and its mask holds the later stages' marks too.
    pub frame: &'a CpuFrame,
    /// As `whiten` received it.
    pub input: ImageView<'a>,
    /// For a searched frame: the most frames in a row for which a cell's mask is obeyed.
    pub hold: Option<u8>,
}

impl HistoryUpdate<'_> {
    /// Replaces the recipe's slot. `scratch` is a plane that a bent frame passes through.
    pub fn update_history(&self, ring: &mut HistoryBuffer, recipe: &TemplateModel, scratch: &mut [f32]) {
        let (shape, state) = (self.frame.shape, &self.frame.state);
        let excluded = self.hold.map(|hold| ring.count_masks(recipe, &self.frame.mask, hold));
        let clean = |y: usize, row: &mut [f32]| {
            self.clean_row(y, excluded.as_ref().map_or(&[], |rows| &rows[y]), row)
        };
        let (slot, quantum) = (recipe.slot as usize, state.params.reference.quantum);
        if state.distortion.degree == 0 {
            return ring.replace(recipe, slot, quantum, clean);
        }
        cpu::rows(scratch, shape.width).for_each(|(y, row)| clean(y, row));
        let cleaned = ImageView::new(scratch, shape);
        ring.replace(recipe, slot, quantum, |y, row| {
            resample_row(cleaned, &state.distortion, WarpDirection::Undistort, y, row)
        });
    }

    /// A row less its sky, with the prediction in the `excluded` columns.
    fn clean_row(&self, y: usize, excluded: &[usize], row: &mut [f32]) {
        subtract_sky(self.input, y, self.frame.sky.row(y), row);
        let (residual, is_opening) = (self.frame.plane().row(y as i32), self.frame.state.params.warm_up >= 0);
        for &x in excluded.iter().filter(|&&x| !residual[x].is_nan()) {
            // In the opening, the prediction holds the mover's later places, and rings around later cosmic rays.
            // So it may darken a pixel, and no further than to the sky.
            row[x] -= if is_opening { at_least(residual[x].min(row[x]), 0.0) } else { residual[x] };
        }
    }
}

/// Moves every slot onto the current frame, which is about to become the reference.
pub fn rebase(frame: &CpuFrame, ring: &mut HistoryBuffer, recipe: &TemplateModel, scratch: &mut [f32]) {
    for (slot, _) in recipe.filled() {
        cpu::rows(scratch, frame.shape.width).for_each(|(y, row)| {
            for (columns, cells) in ring.runs(recipe, y) {
                for (value, &stored) in row[columns].iter_mut().zip(&ring.slots[slot][cells]) {
                    *value = if stored == 0 { f32::NAN } else { stored as f32 };
                }
            }
        });
        let stored = ImageView::new(scratch, frame.shape);
        ring.replace(recipe, slot, 1.0, |y, row| {
            resample_row(stored, &frame.state.distortion, WarpDirection::Distort, y, row)
        });
    }
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn subtract_sky(input: ImageView, y: usize, sky: MeshRow, row: &mut [f32]) {
    let mut blanks = 0;
    for ((value, pixel), level) in row.iter_mut().zip(input.row(y as i32)).zip(sky.levels()) {
        *value = pixel - level;
        blanks += u32::from(pixel.is_nan());
    }
    if blanks == 0 {
        return;
    }
    // A hot pixel stays put while the stars do, and would leave a hole for good.
    for x in cpu::positions(input.row(y as i32), f32::is_nan) {
        row[x] = input.estimate(x as i32, y as i32) - sky.level(x);
    }
}
