//! `paths`: the frame becomes each pixel's distance from one of them, by the cheapest way.
//!
//! The pixels are turned into costs and joined into a graph ([`grid`]), which [`crate::graph`] searches
//! in `f64`. The path to `to` is then traced back from there.

mod grid;
pub mod selftest;

use std::mem;

use anyhow::{bail, ensure};
use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::backend::cpu;
use crate::core::edge::MAX_ARCS;
use crate::core::table::NumberFormat::{Fixed, Measure, Whole};
use crate::graph::CudaPathSearch;
use crate::graph::cpu::CpuPathSearch;
use crate::stages::op::prelude::*;
use grid::CostGrid;

const NO_PIXEL: u32 = u32::MAX;
/// Only a maze has a longer path.
const MAX_STEPS: usize = 1 << 20;

/// Replaces the frame by the distances from one pixel, and traces the path to another into `path.csv`.
/// Blank pixels are walls, and what can't be reached is blank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The column and row to start from, in the input's pixels. Without it, the image's first pixel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<[u32; 2]>,
    /// The column and row to trace the path to, in the input's pixels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<[u32; 2]>,
    /// What it costs to cross a pixel.
    pub cost: PixelCost,
}

/// What it costs to cross a pixel.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PixelCost {
    /// Its value, which must not be negative.
    #[default]
    Value,
    /// 1 on the sky, and `1 / (1 + z^2)` at `z` sigma above it.
    Darkness,
}

/// The options, with positions as indices of the working image's pixels.
#[repr(C)]
#[derive(Clone, Copy)]
struct ShortestPathQuery {
    from: u32,
    /// `NO_PIXEL` for none.
    to: u32,
    cost: PixelCost,
    /// How many steps of the path the output holds.
    max_steps: u32,
}

/// The start of the stage's output. The path's steps follow, from its end back to its start.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ShortestPathHeader {
    /// The first pixel with a negative cost, or `NO_PIXEL`.
    negative: u32,
    /// The path's number of steps, including any for which the output has no room.
    count: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ShortestPathStep {
    pixel: u32,
    distance: f32,
}

const HEADER_WORDS: usize = size_of::<ShortestPathHeader>() / size_of::<u32>();

impl Op for Config {
    fn has_long_launch(&self) -> bool {
        true
    }

    fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
        self.query(&given).map(|_| given)
    }

    fn on_cpu(&self, layout: &ImageLayout, arena: &mut CpuArena) -> Result<Option<Box<dyn CpuStage>>> {
        let query = self.query(layout)?;
        let search = CpuPathSearch::new(layout.shape.pixels(), arena)?;
        Ok(Some(Box::new(Cpu { query, search, output: arena.zeros(query.words())? })))
    }

    fn on_cuda(&self, layout: &ImageLayout, arena: &mut CudaArena) -> Result<Option<Box<dyn CudaStage>>> {
        let query = self.query(layout)?;
        let search = CudaPathSearch::new(layout.shape.pixels(), query.from, arena)?;
        Ok(Some(Box::new(PathsKernelArgs {
            query,
            search,
            output: arena.zeros::<u32>(query.words())?.cast(),
        })))
    }
}

impl Config {
    fn query(&self, layout: &ImageLayout) -> Result<ShortestPathQuery> {
        ensure!(
            grid::NEIGHBOURS * layout.shape.pixels() <= MAX_ARCS,
            "{} is more than the {} pixels that it can search; crop or bin the frames",
            layout.shape,
            MAX_ARCS / grid::NEIGHBOURS
        );
        let from = self.from.map_or(Ok(0), |position| pixel_at("from", position, layout))?;
        let to = self.to.map_or(Ok(NO_PIXEL), |position| pixel_at("to", position, layout))?;
        let max_steps = if self.to.is_some() { layout.shape.pixels().min(MAX_STEPS) } else { 0 };
        Ok(ShortestPathQuery { from, to, cost: self.cost, max_steps: max_steps as u32 })
    }
}

fn pixel_at(option: &str, position: [u32; 2], layout: &ImageLayout) -> Result<u32> {
    let ImageLayout { shape, corner: [left, top], bin, .. } = layout.ensure_traceable()?;
    let ([x, y], covered) = (position.map(|part| part as usize), layout.covered());
    let (right, bottom) = (left + covered.width - 1, top + covered.height - 1);
    ensure!(
        (left..=right).contains(&x) && (top..=bottom).contains(&y),
        "{option} = {position:?} lies outside the image, which has columns {left} to {right} and rows {top} to {bottom}"
    );
    Ok(((y - top) / bin * shape.width + (x - left) / bin) as u32)
}

impl ShortestPathQuery {
    fn words(&self) -> usize {
        HEADER_WORDS + self.max_steps as usize * size_of::<ShortestPathStep>() / size_of::<u32>()
    }
}

/// The stage on the CPU.
struct Cpu {
    query: ShortestPathQuery,
    search: CpuPathSearch,
    output: Vec<u32>,
}

impl CpuStage for Cpu {
    fn process(&mut self, _pass: Pass, frame: &mut CpuFrame) {
        let ShortestPathQuery { from, to, cost, .. } = self.query;
        let negative = grid::assign_costs(cost, frame.shape, &mut frame.image);
        let grid = CostGrid { costs: &frame.image, shape: frame.shape };
        self.search.run(&grid, from);

        let (header, steps) = self.output.split_at_mut(HEADER_WORDS);
        let (steps, mut count) = (bytemuck::cast_slice_mut(steps), 0);
        for pixel in grid.trace_back(&self.search, to) {
            if let Some(step) = steps.get_mut(count as usize) {
                *step = ShortestPathStep { pixel, distance: self.search.distance(pixel) as f32 };
            }
            count += 1;
        }
        bytemuck::cast_slice_mut(header)[0] =
            ShortestPathHeader { negative: negative.unwrap_or(NO_PIXEL), count };
        cpu::rows(&mut frame.image, frame.shape.width).for_each(|(y, row)| {
            for (pixel, value) in ((y * row.len()) as u32..).zip(row) {
                let distance = self.search.distance(pixel) as f32;
                *value = if distance.is_finite() && !value.is_nan() { distance } else { f32::NAN };
            }
        });
    }

    fn stage_output(&self) -> Option<&[u32]> {
        Some(&self.output)
    }
}

/// The stage on a GPU.
#[repr(C)]
#[derive(Clone, Copy)]
struct PathsKernelArgs {
    query: ShortestPathQuery,
    search: CudaPathSearch,
    output: DevicePointer<ShortestPathHeader>,
}

impl CudaStage for PathsKernelArgs {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: `Config::query` keeps its pixels within the frame.
        unsafe { gpu.queue(kernel::paths_in_frame, CudaPathSearch::GRID, *frame, *self) }
    }

    fn stage_output(&self) -> Option<(DevicePointer<u32>, usize)> {
        Some((self.output.cast(), self.query.words()))
    }
}

/// Builds `path.csv`, which has a row for each pixel of the path, from its start.
#[derive(Clone, Serialize, Deserialize)]
pub struct PathTable {
    /// Whether to warn of a frame that has no path. It does so once.
    expects_path: bool,
}

impl From<&Config> for PathTable {
    fn from(config: &Config) -> Self {
        Self { expects_path: config.to.is_some() }
    }
}

impl OpTable for PathTable {
    const TABLE: StageTable = StageTable {
        file: "path.csv",
        columns: &[("step", Whole), ("x", Fixed(1)), ("y", Fixed(1)), ("distance", Measure)],
    };

    fn write(&mut self, record: &FrameRecord, output: Option<&StageOutput>, _: u64) -> Result<Vec<f64>> {
        let Some(StageOutput { layout, words, .. }) = output else { return Ok(Vec::new()) };
        let position = |pixel: u32| {
            let working = [pixel as usize % layout.shape.width, pixel as usize / layout.shape.width];
            layout.to_input(working.map(|part| part as f64))
        };
        let (header, steps) = words.split_at(HEADER_WORDS);
        let ShortestPathHeader { negative, count } = bytemuck::cast_slice(header)[0];
        if negative != NO_PIXEL {
            let [x, y] = position(negative);
            bail!(
                "the pixel at [{x}, {y}] is negative, and a cost can't be; raise the values, or use cost = \"darkness\""
            );
        }
        ensure!(
            count as usize <= MAX_STEPS,
            "the path crosses {count} pixels, and the limit is {MAX_STEPS}; bin the frames"
        );
        if count == 0 && mem::take(&mut self.expects_path) {
            warn!(
                "blank pixels cover or part `from` and `to` in {}; such frames have no path",
                record.origin.source
            );
        }
        let steps = bytemuck::cast_slice(steps)[..count as usize].iter().rev().zip(0..);
        let rows = steps.map(|(&ShortestPathStep { pixel, distance }, step)| {
            let [x, y] = position(pixel);
            [f64::from(step), x, y, distance.into()]
        });
        Ok(rows.flatten().collect())
    }
}

kernels! { paths_in_frame: fn(CudaFrame, PathsKernelArgs) }
share_with_cuda!("paths");
