//! `whiten` on a GPU: the same steps as on the CPU, each a kernel of `kernels/whiten.cu`.

use std::cell::Cell;

use anyhow::{Result, ensure};

use super::recipe::Recipe;
use super::ring::ring_shape;
use super::{Config, Method, fit};
use crate::backend::cuda::{Arena, Grid, Launcher, Pointer};
use crate::frame::Shape;
use crate::stages::common::mesh::CudaMesh;
use crate::stages::common::state::MAX_ANCHORS;
use crate::stages::common::workspace::CudaFrame;
use crate::stages::common::{CudaStage, Pass};

/// Threads of the block that fits the variance.
const FITTER_THREADS: usize = 256;
/// Cells that a block of `whiten_amend` scans.
const STRETCH: usize = 12288;

/// Mirrors `Whiten` in `kernels/whiten/recipe.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Arguments {
    recipe: Pointer<Recipe>,
    slots: Pointer<i32>,
    sum: Pointer<i32>,
    count: Pointer<u8>,
    held: Pointer<u8>,
    input: Pointer<f32>,
    model: Pointer<f32>,
    residual: Pointer<f32>,
    stamp_sums: Pointer<f32>,
    stamp_used: Pointer<u32>,
    /// Mirrors `Tallies`.
    tallies: Pointer<[u32; 5]>,
    system: Pointer<f64>,
    samples: Pointer<[f32; 4]>,
    leftover: CudaMesh,
    ridge: f64,
    method: Method,
    history: u32,
    degree: u32,
    hold: u32,
    unknowns: u32,
    pass: Pass,
    moved_slot: u32,
}

/// The stage on a GPU.
pub struct Cuda {
    /// `process` notes the input and the pass in them, for `absorb`.
    arguments: Cell<Arguments>,
}

impl Cuda {
    /// Allocates it.
    pub fn new(config: &Config, shape: Shape, arena: &mut Arena) -> Result<Self> {
        let (cells, unknowns) = (ring_shape(shape).pixels(), fit::unknowns(config));
        ensure!(i32::try_from(cells).is_ok(), "frames of {shape} are too long and narrow for a GPU");
        let residual = arena.zeros(shape.pixels())?;
        let arguments = Arguments {
            recipe: arena.kept(1)?,
            slots: arena.kept(cells * config.history as usize)?,
            sum: arena.kept(cells)?,
            count: arena.kept(cells)?,
            held: arena.kept(cells)?,
            input: residual,
            model: arena.zeros(shape.pixels())?,
            residual,
            stamp_sums: arena.zeros(MAX_ANCHORS * unknowns * (unknowns + 1))?,
            stamp_used: arena.zeros(MAX_ANCHORS)?,
            tallies: arena.zeros(1)?,
            system: arena.zeros(unknowns * (unknowns + 1))?,
            samples: arena.zeros(MAX_ANCHORS * fit::STAMP_PIXELS)?,
            leftover: CudaMesh::new(shape, arena)?,
            ridge: config.ridge,
            method: config.method,
            history: config.history,
            degree: config.degree,
            hold: config.hold,
            unknowns: unknowns as u32,
            pass: Pass::Survey,
            moved_slot: 0,
        };
        Ok(Self { arguments: Cell::new(arguments) })
    }

    fn launch(&self, kernel: &str, grid: Grid, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: `Arguments` mirrors the kernels' struct, with planes sized for the frame's shape,
        // and each caller in this file passes the grid that its kernel's comment asks for.
        unsafe { gpu.launch(kernel, grid, *frame, self.arguments.get()) }
    }

    fn rebase(&self, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        (0..self.arguments.get().history).try_for_each(|moved_slot| {
            self.arguments.update(|old| Arguments { moved_slot, ..old });
            self.launch("whiten_lift_slot", Grid::tiles(frame.shape()), frame, gpu)?;
            self.launch("whiten_rebase_slot", Grid::any(), frame, gpu)
        })
    }

    fn whiten(&self, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        let Arguments { method, residual, unknowns, .. } = self.arguments.get();
        let (tiles, panes) = (Grid::tiles(frame.shape()), Grid::panes(frame.shape()));
        let unknowns = unknowns as usize;
        let build_model = |kernel| {
            self.launch(kernel, tiles, frame, gpu)?;
            self.launch("whiten_bend", Grid::any(), frame, gpu)
        };
        if unknowns > 0 {
            self.launch("whiten_stamp_sums", Grid::blocks(MAX_ANCHORS), frame, gpu)?;
            self.launch("whiten_add_stamps", Grid::warps(unknowns * (unknowns + 1)), frame, gpu)?;
            self.launch("whiten_solve", Grid::any(), frame, gpu)?;
        }
        match method {
            Method::Matched => {}
            Method::Polynomial | Method::Regression => build_model("whiten_weighted")?,
            Method::Median => build_model("whiten_median")?,
        }
        self.launch("whiten_subtract", panes, frame, gpu)?;
        self.launch("whiten_sample_variance", Grid::blocks(MAX_ANCHORS), frame, gpu)?;
        self.launch("whiten_fit_variance", Grid::single(FITTER_THREADS), frame, gpu)?;
        self.launch("whiten_finish", panes, frame, gpu)?;
        frame.image = residual;
        gpu.aside(|gpu| self.absorb_unmasked(frame, gpu))
    }

    fn absorb_unmasked(&self, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        self.launch("whiten_absorb", Grid::panes(ring_shape(frame.shape())), frame, gpu)
    }
}

impl CudaStage for Cuda {
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if pass == Pass::Survey {
            return Ok(());
        }
        self.arguments.update(|old| Arguments { input: frame.image, pass, ..old });
        self.launch("whiten_begin", Grid::any(), frame, gpu)?;
        match pass {
            Pass::Search => self.whiten(frame, gpu),
            Pass::Rebase => self.rebase(frame, gpu),
            Pass::Survey | Pass::Prime => Ok(()),
        }
    }

    fn absorb(&self, pass: Pass, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        match pass {
            Pass::Survey | Pass::Rebase => return Ok(()),
            Pass::Prime => self.absorb_unmasked(frame, gpu)?,
            Pass::Search => gpu.rejoin()?,
        }
        let stretches = ring_shape(frame.shape()).pixels().div_ceil(STRETCH);
        self.launch("whiten_amend", Grid::blocks(stretches.max(Grid::ANY_BLOCKS)), frame, gpu)
    }
}
