//! `whiten` on a GPU: the same steps as on the CPU, each a kernel of `kernels/whiten.cu`.

use std::cell::Cell;

use anyhow::{Result, ensure};

use super::recipe::TemplateModel;
use super::ring::ring_shape;
use super::{Config, TemplateMethod, fit};
use crate::backend::cuda::{CudaArena, DevicePointer, LaunchGrid, Launcher};
use crate::core::frame::Shape;
use crate::stages::common::mesh::CudaMesh;
use crate::stages::common::state::MAX_REFERENCE_STARS;
use crate::stages::common::workspace::CudaFrame;
use crate::stages::common::{CudaStage, Pass};

/// Threads of the block that fits the variance.
const FITTER_THREADS: usize = 256;
/// Cells that a block of `whiten_amend` scans.
const STRETCH: usize = 12288;

/// Mirrors `Whiten` in `kernels/whiten/recipe.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
struct WhitenArgs {
    recipe: DevicePointer<TemplateModel>,
    slots: DevicePointer<i32>,
    sum: DevicePointer<i32>,
    count: DevicePointer<u8>,
    held: DevicePointer<u8>,
    input: DevicePointer<f32>,
    model: DevicePointer<f32>,
    residual: DevicePointer<f32>,
    stamp_sums: DevicePointer<f32>,
    stamp_used: DevicePointer<u32>,
    /// Mirrors `Tallies`.
    tallies: DevicePointer<[u32; 5]>,
    system: DevicePointer<f64>,
    samples: DevicePointer<[f32; 4]>,
    leftover: CudaMesh,
    ridge: f64,
    method: TemplateMethod,
    history: u32,
    degree: u32,
    hold: u32,
    unknowns: u32,
    pass: Pass,
    moved_slot: u32,
}

/// The stage on a GPU.
pub struct Cuda {
    /// `process` notes the input and the pass in them, for `update_history`.
    arguments: Cell<WhitenArgs>,
}

impl Cuda {
    /// Allocates it.
    pub fn new(config: &Config, shape: Shape, arena: &mut CudaArena) -> Result<Self> {
        let (cells, unknowns) = (ring_shape(shape).pixels(), fit::unknowns(config));
        ensure!(i32::try_from(cells).is_ok(), "frames of {shape} are too long and narrow for a GPU");
        let residual = arena.zeros(shape.pixels())?;
        let arguments = WhitenArgs {
            recipe: arena.persistent(1)?,
            slots: arena.persistent(cells * config.history as usize)?,
            sum: arena.persistent(cells)?,
            count: arena.persistent(cells)?,
            held: arena.persistent(cells)?,
            input: residual,
            model: arena.zeros(shape.pixels())?,
            residual,
            stamp_sums: arena.zeros(MAX_REFERENCE_STARS * unknowns * (unknowns + 1))?,
            stamp_used: arena.zeros(MAX_REFERENCE_STARS)?,
            tallies: arena.zeros(1)?,
            system: arena.zeros(unknowns * (unknowns + 1))?,
            samples: arena.zeros(MAX_REFERENCE_STARS * fit::STAMP_PIXELS)?,
            leftover: CudaMesh::new(shape, arena)?,
            ridge: config.ridge,
            method: config.method,
            history: config.history,
            degree: config.degree,
            hold: config.hold,
            unknowns: unknowns as u32,
            pass: Pass::HotPixelScan,
            moved_slot: 0,
        };
        Ok(Self { arguments: Cell::new(arguments) })
    }

    fn launch(&self, kernel: &str, grid: LaunchGrid, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: `WhitenArgs` mirrors the kernels' struct, with planes sized for the frame's shape,
        // and each caller in this file passes the grid that its kernel's comment asks for.
        unsafe { gpu.launch(kernel, grid, *frame, self.arguments.get()) }
    }

    fn rebase(&self, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        (0..self.arguments.get().history).try_for_each(|moved_slot| {
            self.arguments.update(|old| WhitenArgs { moved_slot, ..old });
            self.launch("whiten_lift_slot", LaunchGrid::tiles(frame.shape()), frame, gpu)?;
            self.launch("whiten_rebase_slot", LaunchGrid::any(), frame, gpu)
        })
    }

    fn whiten(&self, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        let WhitenArgs { method, residual, unknowns, .. } = self.arguments.get();
        let (tiles, panes) = (LaunchGrid::tiles(frame.shape()), LaunchGrid::panes(frame.shape()));
        let unknowns = unknowns as usize;
        let build_model = |kernel| {
            self.launch(kernel, tiles, frame, gpu)?;
            self.launch("whiten_bend", LaunchGrid::any(), frame, gpu)
        };
        if unknowns > 0 {
            self.launch("whiten_stamp_sums", LaunchGrid::blocks(MAX_REFERENCE_STARS), frame, gpu)?;
            self.launch("whiten_add_stamps", LaunchGrid::warps(unknowns * (unknowns + 1)), frame, gpu)?;
            self.launch("whiten_solve", LaunchGrid::any(), frame, gpu)?;
        }
        match method {
            TemplateMethod::Matched => {}
            TemplateMethod::Polynomial | TemplateMethod::Regression => build_model("whiten_weighted")?,
            TemplateMethod::Median => build_model("whiten_median")?,
        }
        self.launch("whiten_subtract", panes, frame, gpu)?;
        self.launch("whiten_sample_variance", LaunchGrid::blocks(MAX_REFERENCE_STARS), frame, gpu)?;
        self.launch("whiten_fit_variance", LaunchGrid::single(FITTER_THREADS), frame, gpu)?;
        self.launch("whiten_finish", panes, frame, gpu)?;
        frame.image = residual;
        gpu.aside(|gpu| self.absorb_unmasked(frame, gpu))
    }

    fn absorb_unmasked(&self, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        self.launch("whiten_absorb", LaunchGrid::panes(ring_shape(frame.shape())), frame, gpu)
    }
}

impl CudaStage for Cuda {
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if pass == Pass::HotPixelScan {
            return Ok(());
        }
        self.arguments.update(|old| WhitenArgs { input: frame.image, pass, ..old });
        self.launch("whiten_begin", LaunchGrid::any(), frame, gpu)?;
        match pass {
            Pass::Search => self.whiten(frame, gpu),
            Pass::Rebase => self.rebase(frame, gpu),
            Pass::HotPixelScan | Pass::FillHistory => Ok(()),
        }
    }

    fn update_history(&self, pass: Pass, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        match pass {
            Pass::HotPixelScan | Pass::Rebase => return Ok(()),
            Pass::FillHistory => self.absorb_unmasked(frame, gpu)?,
            Pass::Search => gpu.rejoin()?,
        }
        let stretches = ring_shape(frame.shape()).pixels().div_ceil(STRETCH);
        self.launch("whiten_amend", LaunchGrid::blocks(stretches.max(LaunchGrid::ANY_BLOCKS)), frame, gpu)
    }
}
