//! `whiten`: difference imaging against a template of earlier frames, which leaves noise and whatever moved.
//!
//! ```text
//! difference = frame - sky - kernel * template - background
//! ```
//!
//! The [`history`] is aligned on the stars at whole-pixel offsets, so only a field that rotates or warps is
//! resampled on its way in. Its frames are combined into a [`template`], [`psf_matching`] fits the kernel to
//! this frame's stars for the [`subtraction`], an uneven [`background`] is taken off, and [`variance`] gives each pixel of the
//! difference image its weight.

mod background;
mod history;
mod model;
mod psf_matching;
mod subtraction;
mod template;
mod variance;

use std::cell::Cell;

use anyhow::{Result, ensure};
use bytemuck::Zeroable;
use rayon::prelude::*;

use crate::backend::cpu::CpuArena;
use crate::backend::cuda::{self, CudaArena, DevicePointer, Kernel, LaunchGrid, Launcher, TaskCounter};
use crate::core::frame::Shape;
use crate::stages::common::image_view::ImageView;
use crate::stages::common::mesh::{CpuMesh, CudaMesh, MeshKind};
use crate::stages::common::state::MAX_REFERENCE_STARS;
use crate::stages::common::workspace::{CpuFrame, CudaFrame};
use crate::stages::common::{CpuStage, CudaStage, Pass};
use background::{CLOUD_NODE_SIDE, UnevenBackground};
use history::{HistoryBuffer, history_shape};
use model::TemplateModel;
pub use model::{Config, TemplateMethod, WARM_UP_FRAMES};
use psf_matching::{STAMP_PIXELS, match_psf, stamp_corners, unknowns};
use subtraction::subtract;
use template::{TemplateRows, TemplateSource};
pub use variance::MISMATCH_MARGIN;
use variance::{VarianceSample, fit_variance, sample_stamp, weigh_pixels};

/// The stage on the CPU.
pub struct Cpu {
    config: Config,
    model: TemplateModel,
    history: HistoryBuffer,
    template: Vec<f32>,
    /// The level and the noise of the difference image.
    background: CpuMesh,
}

impl Cpu {
    /// Allocates the stage for frames of this shape.
    pub fn new(config: &Config, shape: Shape, arena: &mut CpuArena) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            model: TemplateModel::zeroed(),
            history: HistoryBuffer::new(shape, config, arena)?,
            template: arena.zeros(shape.pixels())?,
            background: CpuMesh::new(shape, arena)?,
        })
    }

    fn make_difference(&mut self, frame: &mut CpuFrame) {
        // The difference goes into the spare plane, which then trades places with the image.
        let mut difference = std::mem::take(&mut frame.unsubtracted);
        // The weights are set later, so their plane is free meanwhile.
        let mut spare = std::mem::take(&mut frame.weight);
        self.subtract_template(frame, &mut spare, &mut difference);
        frame.weight = spare;
        let Self { model, history, template, background, .. } = self;
        let template = ImageView::new(template, frame.shape);
        let noise_floor = frame.state.params.difference_noise_floor;
        background.is_banded = frame.state.params.reference.has_offsets[0] != 0;
        background.measure(ImageView::new(&difference, frame.shape), MeshKind::Residual, noise_floor);
        if let Some(uneven) = UnevenBackground::of(background, &frame.state) {
            uneven.subtract(&mut difference, frame.shape, &frame.sky);
            background.measure(ImageView::new(&difference, frame.shape), MeshKind::Residual, noise_floor);
        }
        let view = ImageView::new(&difference, frame.shape);
        frame.state.noise = background.typical.noise;
        let sample = |corner| sample_stamp(&frame.state, template, view, background, model, corner);
        let samples: Vec<_> = stamp_corners(frame).into_par_iter().with_min_len(8).map(sample).collect();
        fit_variance(&samples, model);
        (frame.state.photon, frame.state.mismatch) = (model.photon, model.mismatch);
        weigh_pixels(frame, history, template, background, model, &mut difference);
        frame.unsubtracted = std::mem::replace(&mut frame.image, difference);
    }

    /// Makes the template, matches it to the frame and subtracts it.
    fn subtract_template(&mut self, frame: &CpuFrame, spare: &mut [f32], difference: &mut [f32]) {
        let Self { config, model, history, template, .. } = self;
        let (distortion, quantum, prior) =
            (&frame.state.distortion, frame.state.params.reference.quantum, *model);
        if unknowns(config) > 0 {
            let source = TemplateSource { history, model: &prior, quantum };
            let mean = TemplateRows::new(TemplateMethod::Matched, source, distortion, spare, difference);
            match_psf(config, frame, history, mean, model);
            if config.method == TemplateMethod::Matched {
                return subtract(frame, mean, &model.kernel, template, difference);
            }
        }
        let rows = TemplateRows::new(
            config.method,
            TemplateSource { history, model, quantum },
            distortion,
            spare,
            difference,
        );
        subtract(frame, rows, &model.kernel, template, difference);
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame) {
        if pass == Pass::HotPixelScan {
            return;
        }
        self.model.begin(&self.config, frame.shape, &frame.state);
        self.history.clear_new_cells(&self.model);
        if pass == Pass::Rebase {
            self.history.rebase(&self.model, frame, &mut self.template);
        } else if pass == Pass::Search {
            if frame.state.params.warm_up >= 0 {
                self.history.remove_frame(&self.model);
            }
            self.make_difference(frame);
        }
    }

    fn update_history(&mut self, pass: Pass, frame: &CpuFrame) {
        let (input, hold) = match pass {
            Pass::HotPixelScan | Pass::Rebase => return,
            Pass::FillHistory => (frame.plane(), None),
            Pass::Search => (ImageView::new(&frame.unsubtracted, frame.shape), Some(self.config.hold as u8)),
        };
        self.history.add_frame(&self.model, frame, input, hold, &mut self.template);
        self.model.commit(&self.config, &frame.state);
    }

    fn persistent(&mut self) -> Vec<&mut [u8]> {
        self.history.planes().chain([bytemuck::bytes_of_mut(&mut self.model)]).collect()
    }
}

/// Threads of the block that fits the variance.
const VARIANCE_THREADS: usize = 256;
/// Cells that a block of `whiten_remove_sources` scans.
const SCAN_BYTES: usize = 12288;

/// How far the blocks of the kernels have got with the current frame.
#[repr(C)]
struct WhitenCounters {
    begun: u32,
    averaged: TaskCounter,
    scanned: TaskCounter,
    cloud_measured: TaskCounter,
    cloud_subtracted: TaskCounter,
    rows_levelled: TaskCounter,
    columns_levelled: TaskCounter,
    remeasured: TaskCounter,
}

/// The arguments of the stage's kernels. `slots` to `masked_frames` are the planes of a [`HistoryBuffer`].
#[repr(C)]
#[derive(Clone, Copy)]
struct WhitenKernelArgs {
    model: DevicePointer<TemplateModel>,
    slots: DevicePointer<u16>,
    sum: DevicePointer<i32>,
    count: DevicePointer<u8>,
    masked_frames: DevicePointer<u8>,
    input: DevicePointer<f32>,
    template_image: DevicePointer<f32>,
    difference: DevicePointer<f32>,
    /// Each stamp's share of the normal equations, and whether it counts.
    stamp_sums: DevicePointer<f32>,
    stamp_used: DevicePointer<u32>,
    counters: DevicePointer<WhitenCounters>,
    system: DevicePointer<f64>,
    samples: DevicePointer<VarianceSample>,
    background: CudaMesh,
    /// The level of each square on which cloud is measured.
    cloud: DevicePointer<f32>,
    ridge: f64,
    method: TemplateMethod,
    slot_count: u32,
    frames_per_slot: u32,
    count_mask: u32,
    degree: u32,
    hold: u32,
    unknowns: u32,
    pass: Pass,
    rebased_slot: u32,
}

cuda::kernels! {
    whiten_begin, whiten_stamp_sums, whiten_normal_equations, whiten_solve, whiten_weighted_sum,
    whiten_median, whiten_distort, whiten_subtract, whiten_background, whiten_sample_variance, whiten_fit_variance,
    whiten_weigh_pixels, whiten_add_frame, whiten_remove_sources, whiten_copy_slot,
    whiten_rebase_slot: fn(CudaFrame, WhitenKernelArgs)
}
type WhitenKernel = Kernel<CudaFrame, WhitenKernelArgs>;

/// The stage on a GPU.
pub struct Cuda {
    /// `process` notes the input and the pass in them, for `update_history`.
    arguments: Cell<WhitenKernelArgs>,
}

impl Cuda {
    /// Allocates the stage for frames of this shape.
    pub fn new(config: &Config, shape: Shape, arena: &mut CudaArena) -> Result<Self> {
        let (cells, unknowns) = (history_shape(shape).pixels(), unknowns(config));
        ensure!(i32::try_from(cells).is_ok(), "frames of {shape} are too long and narrow for a GPU");
        let difference = arena.zeros(shape.pixels())?;
        let arguments = WhitenKernelArgs {
            model: arena.persistent(1)?,
            slots: arena.persistent(cells * config.slots() as usize)?,
            sum: arena.persistent(cells)?,
            count: arena.persistent(cells)?,
            masked_frames: arena.persistent(cells)?,
            input: difference,
            template_image: arena.zeros(shape.pixels())?,
            difference,
            stamp_sums: arena.zeros(MAX_REFERENCE_STARS * unknowns * (unknowns + 1))?,
            stamp_used: arena.zeros(MAX_REFERENCE_STARS)?,
            counters: arena.zeros(1)?,
            system: arena.zeros(unknowns * (unknowns + 1))?,
            samples: arena.zeros(MAX_REFERENCE_STARS * STAMP_PIXELS)?,
            background: CudaMesh::new(shape, arena)?,
            cloud: arena
                .zeros(shape.width.div_ceil(CLOUD_NODE_SIDE) * shape.height.div_ceil(CLOUD_NODE_SIDE))?,
            ridge: config.ridge,
            method: config.method,
            slot_count: config.slots(),
            frames_per_slot: config.frames_per_slot(),
            count_mask: config.count_mask(),
            degree: config.degree,
            hold: config.hold,
            unknowns: unknowns as u32,
            pass: Pass::HotPixelScan,
            rebased_slot: 0,
        };
        Ok(Self { arguments: Cell::new(arguments) })
    }

    fn launch(
        &self,
        kernel: WhitenKernel,
        grid: LaunchGrid,
        frame: &CudaFrame,
        gpu: &Launcher,
    ) -> Result<()> {
        // SAFETY: the planes were allocated for the frame's shape, and each caller passes its kernel's grid.
        unsafe { gpu.queue(kernel, grid, *frame, self.arguments.get()) }
    }

    fn rebase(&self, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        (0..self.arguments.get().slot_count).try_for_each(|rebased_slot| {
            self.arguments.update(|old| WhitenKernelArgs { rebased_slot, ..old });
            self.launch(kernel::whiten_copy_slot, LaunchGrid::tiles(frame.shape()), frame, gpu)?;
            self.launch(kernel::whiten_rebase_slot, LaunchGrid::grid_stride(), frame, gpu)
        })
    }

    fn make_difference(&self, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        let WhitenKernelArgs { method, difference, unknowns, .. } = self.arguments.get();
        let (tiles, regions) = (LaunchGrid::tiles(frame.shape()), LaunchGrid::regions(frame.shape()));
        let unknowns = unknowns as usize;
        let build = |kernel| {
            self.launch(kernel, tiles, frame, gpu)?;
            self.launch(kernel::whiten_distort, LaunchGrid::grid_stride(), frame, gpu)
        };
        if unknowns > 0 {
            self.launch(kernel::whiten_stamp_sums, LaunchGrid::blocks(MAX_REFERENCE_STARS), frame, gpu)?;
            self.launch(
                kernel::whiten_normal_equations,
                LaunchGrid::warps(unknowns * (unknowns + 1)),
                frame,
                gpu,
            )?;
            self.launch(kernel::whiten_solve, LaunchGrid::grid_stride(), frame, gpu)?;
        }
        match method {
            TemplateMethod::Matched => {}
            TemplateMethod::Polynomial | TemplateMethod::Regression => build(kernel::whiten_weighted_sum)?,
            TemplateMethod::Median => build(kernel::whiten_median)?,
        }
        self.launch(kernel::whiten_subtract, regions, frame, gpu)?;
        self.launch(kernel::whiten_background, LaunchGrid::grid_stride(), frame, gpu)?;
        self.launch(kernel::whiten_sample_variance, LaunchGrid::blocks(MAX_REFERENCE_STARS), frame, gpu)?;
        self.launch(kernel::whiten_fit_variance, LaunchGrid::single(VARIANCE_THREADS), frame, gpu)?;
        self.launch(kernel::whiten_weigh_pixels, regions, frame, gpu)?;
        (frame.unsubtracted, frame.image) = (frame.image, difference);
        gpu.on_side_stream(|gpu| self.add_frame(frame, gpu))
    }

    fn add_frame(&self, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        self.launch(kernel::whiten_add_frame, LaunchGrid::regions(history_shape(frame.shape())), frame, gpu)
    }
}

impl CudaStage for Cuda {
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if pass == Pass::HotPixelScan {
            return Ok(());
        }
        self.arguments.update(|old| WhitenKernelArgs { input: frame.image, pass, ..old });
        self.launch(kernel::whiten_begin, LaunchGrid::grid_stride(), frame, gpu)?;
        match pass {
            Pass::Search => self.make_difference(frame, gpu),
            Pass::Rebase => self.rebase(frame, gpu),
            Pass::HotPixelScan | Pass::FillHistory => Ok(()),
        }
    }

    fn update_history(&self, pass: Pass, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        match pass {
            Pass::HotPixelScan | Pass::Rebase => return Ok(()),
            Pass::FillHistory => self.add_frame(frame, gpu)?,
            Pass::Search => gpu.join_side_stream()?,
        }
        let scans = history_shape(frame.shape()).pixels().div_ceil(SCAN_BYTES);
        self.launch(
            kernel::whiten_remove_sources,
            LaunchGrid::blocks(scans.max(LaunchGrid::GRID_STRIDE_BLOCKS)),
            frame,
            gpu,
        )
    }
}

crate::core::share_with_cuda!("whiten");
