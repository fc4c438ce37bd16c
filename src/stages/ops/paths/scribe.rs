//! The findings of `paths`, and the rows of `path.csv`.
//!
//! The findings are the first negative pixel and the path's number of pixels, and then each of those
//! with its distance, from the end back to the start.

use std::mem;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::Config;
use crate::core::frame::{FrameOrigin, Shape};
use crate::core::table::NumberFormat::{Fixed, Measure, Whole};
use crate::core::table::{StageOutput, StageTable};

/// A row for each pixel of the path, from its start.
pub const TABLE: StageTable = StageTable {
    file: "path.csv",
    columns: &[("step", Whole), ("x", Fixed(1)), ("y", Fixed(1)), ("distance", Measure)],
};

pub const NO_PIXEL: u32 = u32::MAX;
pub const HEADER_WORDS: usize = 2;
pub const STEP_WORDS: usize = 2;
/// Only a maze has a longer path.
const MOST_STEPS: usize = 1 << 20;

/// How many pixels of a path the findings hold.
pub fn room_for_steps(shape: Shape) -> usize {
    shape.pixels().min(MOST_STEPS)
}

/// Fills in the findings. Steps for which there is no room are only counted.
pub fn record(negative: Option<u32>, path: impl Iterator<Item = (u32, f32)>, words: &mut [u32]) {
    let (header, steps) = words.split_at_mut(HEADER_WORDS);
    let mut count = 0;
    for (pixel, distance) in path {
        if let Some(step) = steps.as_chunks_mut::<STEP_WORDS>().0.get_mut(count) {
            *step = [pixel, distance.to_bits()];
        }
        count += 1;
    }
    header.copy_from_slice(&[negative.unwrap_or(NO_PIXEL), count as u32]);
}

/// Reads the findings.
#[derive(Clone, Serialize, Deserialize)]
pub struct PathTable {
    /// Whether a frame without a path is still news.
    expects_path: bool,
}

impl PathTable {
    /// For a stage with these options.
    pub fn new(config: &Config) -> Self {
        Self { expects_path: config.to.is_some() }
    }

    /// The rows of a frame, unless it had a negative cost.
    pub fn write(
        &mut self,
        origin: &FrameOrigin,
        StageOutput { layout, words, .. }: &StageOutput,
    ) -> Result<Vec<f64>> {
        let place = |pixel: u32| {
            let working = [pixel as usize % layout.shape.width, pixel as usize / layout.shape.width];
            layout.to_input(working.map(|part| part as f64))
        };
        let (negative, count) = (words[0], words[1] as usize);
        if negative != NO_PIXEL {
            let [x, y] = place(negative);
            bail!(
                "the pixel at [{x}, {y}] is negative, and a cost can't be; raise the values, or use cost = \"darkness\""
            );
        }
        ensure!(
            count <= MOST_STEPS,
            "the path crosses {count} pixels, and the limit is {MOST_STEPS}; bin the frames"
        );
        if count == 0 && mem::take(&mut self.expects_path) {
            warn!(
                "blank pixels cover or part `from` and `to` in {}; such frames have no path",
                origin.source
            );
        }
        let steps = words[HEADER_WORDS..].as_chunks::<STEP_WORDS>().0[..count].iter().rev().zip(0..);
        let rows = steps.map(|(&[pixel, distance], step)| {
            let [x, y] = place(pixel);
            [f64::from(step), x, y, f32::from_bits(distance).into()]
        });
        Ok(rows.flatten().collect())
    }
}
