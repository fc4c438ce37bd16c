//! `paths`: the frame becomes each pixel's distance from one of them, by the cheapest way.
//!
//! The pixels are turned into [`costs`], the [`terrain`] joins them into a graph, and
//! [`crate::graph`] searches it in `f64`. The path to `to` is then traced back from there.

mod costs;
mod scribe;
mod terrain;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::cuda::{DevicePointer, Launcher};
use crate::backend::{cpu, cuda};
use crate::core::layout::ImageLayout;
use crate::graph;
use crate::stages::common::workspace::{CpuFrame, CudaFrame};
use crate::stages::common::{CpuStage, CudaStage, Pass};
use scribe::{HEADER_WORDS, NO_PIXEL, STEP_WORDS, room_for_steps};
pub use scribe::{PathTable, TABLE};
use terrain::CostGrid;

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

/// The options, with places as indices of the working image's pixels.
#[repr(C)]
#[derive(Clone, Copy)]
struct PathQuery {
    from: u32,
    /// `NO_PIXEL` for none.
    to: u32,
    cost: PixelCost,
    /// Of the findings, in steps.
    room: u32,
}

impl Config {
    /// The layout that it is given, if its places lie within that.
    pub fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
        self.quest(&given).map(|_| given)
    }

    fn quest(&self, layout: &ImageLayout) -> Result<PathQuery> {
        ensure!(
            terrain::WAYS * layout.shape.pixels() <= graph::MAX_ARCS,
            "{} is more than the {} pixels that it can search; crop or bin the frames",
            layout.shape,
            graph::MAX_ARCS / terrain::WAYS
        );
        let from = self.from.map_or(Ok(0), |place| pixel_at("from", place, layout))?;
        let to = self.to.map_or(Ok(NO_PIXEL), |place| pixel_at("to", place, layout))?;
        let room = if self.to.is_some() { room_for_steps(layout.shape) } else { 0 };
        Ok(PathQuery { from, to, cost: self.cost, room: room as u32 })
    }
}

fn pixel_at(option: &str, place: [u32; 2], layout: &ImageLayout) -> Result<u32> {
    let ImageLayout { shape, corner: [left, top], bin, .. } = layout.with_positions()?;
    let ([x, y], covered) = (place.map(|part| part as usize), layout.covered());
    let (right, bottom) = (left + covered.width - 1, top + covered.height - 1);
    ensure!(
        (left..=right).contains(&x) && (top..=bottom).contains(&y),
        "{option} = {place:?} lies outside the image, which has columns {left} to {right} and rows {top} to {bottom}"
    );
    Ok(((y - top) / bin * shape.width + (x - left) / bin) as u32)
}

impl PathQuery {
    fn words(&self) -> usize {
        HEADER_WORDS + STEP_WORDS * self.room as usize
    }
}

/// The stage on the CPU.
pub struct Cpu {
    quest: PathQuery,
    search: graph::cpu::CpuPathSearch,
    stage_output: Vec<u32>,
}

impl Cpu {
    /// Allocates it.
    pub fn new(config: &Config, layout: &ImageLayout, arena: &mut cpu::CpuArena) -> Result<Self> {
        let quest = config.quest(layout)?;
        let search = graph::cpu::CpuPathSearch::new(layout.shape.pixels(), arena)?;
        Ok(Self { quest, search, stage_output: arena.zeros(quest.words())? })
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, _pass: Pass, frame: &mut CpuFrame) {
        let PathQuery { from, to, cost, .. } = self.quest;
        let negative = costs::assign(cost, frame.shape, &mut frame.image);
        let terrain = CostGrid { costs: &frame.image, shape: frame.shape };
        self.search.run(&terrain, from);

        let path =
            terrain.trace_back(&self.search, to).map(|pixel| (pixel, self.search.distance(pixel) as f32));
        scribe::record(negative, path, &mut self.stage_output);
        cpu::rows(&mut frame.image, frame.shape.width).for_each(|(y, row)| {
            for (pixel, value) in ((y * row.len()) as u32..).zip(row) {
                let distance = self.search.distance(pixel) as f32;
                *value = if distance.is_finite() && !value.is_nan() { distance } else { f32::NAN };
            }
        });
    }

    fn stage_output(&self) -> Option<&[u32]> {
        Some(&self.stage_output)
    }
}

/// The stage on a GPU. Mirrors `Paths` in `kernels/paths/stage.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Cuda {
    quest: PathQuery,
    search: graph::cuda::CudaPathSearch,
    stage_output: DevicePointer<u32>,
}

impl Cuda {
    /// Allocates it.
    pub fn new(config: &Config, layout: &ImageLayout, arena: &mut cuda::CudaArena) -> Result<Self> {
        let quest = config.quest(layout)?;
        let search = graph::cuda::CudaPathSearch::new(layout.shape.pixels(), quest.from, arena)?;
        Ok(Self { quest, search, stage_output: arena.zeros(quest.words())? })
    }
}

impl CudaStage for Cuda {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: `Self` mirrors the kernel's struct, and `Config::quest` keeps its places within the frame.
        unsafe { gpu.launch("paths_in_frame", graph::cuda::CudaPathSearch::GRID, *frame, *self) }
    }

    fn stage_output(&self) -> Option<(DevicePointer<u32>, usize)> {
        Some((self.stage_output, self.quest.words()))
    }
}
