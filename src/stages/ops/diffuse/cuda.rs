//! The steps on a GPU, several in each pass over the field.

use std::mem;

use anyhow::{Result, ensure};

use super::{Config, EdgeValues, PixelSelection, Precision};
use crate::backend::cuda::{CudaArena, DevicePointer, LaunchGrid, Launcher};
use crate::core::frame::Shape;
use crate::stages::common::workspace::CudaFrame;
use crate::stages::common::{CudaStage, Pass};

/// Steps per pass, and so the width of the ring that a block reads around its core.
const HALO: usize = 8;
/// Side of the square that a block advances.
const CORE: usize = 48;
/// The kernels count a field's places in 32 bits.
const MAX_PLACES: usize = 1 << 30;

/// Mirrors `Diffuse` in `kernels/diffuse.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct DiffuseArgs {
    from: DevicePointer<u8>,
    to: DevicePointer<u8>,
    rate: f64,
    edges: EdgeValues,
    pitch: i32,
    rows: i32,
    wide: i32,
    steps: i32,
}

/// The stage on a GPU.
pub struct Cuda {
    fields: DiffuseArgs,
    kernel: &'static str,
    cores: usize,
    steps: usize,
}

impl Cuda {
    /// Allocates its two fields.
    pub fn new(config: &Config, shape: Shape, arena: &mut CudaArena) -> Result<Self> {
        let cores = [shape.width, shape.height].map(|side| side.div_ceil(CORE));
        let [pitch, rows] = cores.map(|cores| cores * CORE + 2 * HALO);
        ensure!(
            pitch * rows <= MAX_PLACES,
            "frames of {shape} are too thin to diffuse on a GPU; use the CPU"
        );
        let wide = config.precision == Precision::F64;
        let bytes = pitch * rows * if wide { size_of::<f64>() } else { size_of::<f32>() };
        let fields = DiffuseArgs {
            from: arena.zeros(bytes)?,
            to: arena.zeros(bytes)?,
            rate: config.rate,
            edges: config.boundary.edges(),
            pitch: pitch as i32,
            rows: rows as i32,
            wide: wide.into(),
            steps: 0,
        };
        let kernel = match (config.only, config.precision) {
            (PixelSelection::Known, Precision::F32) => "diffuse_smooth_f32",
            (PixelSelection::Known, Precision::F64) => "diffuse_smooth_f64",
            (PixelSelection::Blank, Precision::F32) => "diffuse_fill_f32",
            (PixelSelection::Blank, Precision::F64) => "diffuse_fill_f64",
        };
        Ok(Self { fields, kernel, cores: cores[0] * cores[1], steps: config.steps as usize })
    }
}

impl CudaStage for Cuda {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: `DiffuseArgs` mirrors the kernels' struct, and its fields cover the frame with whole cores.
        let launch = |kernel, grid, fields: DiffuseArgs| unsafe { gpu.launch(kernel, grid, *frame, fields) };
        let mut fields = self.fields;
        launch("diffuse_enter", LaunchGrid::threads((fields.pitch * fields.rows) as usize), fields)?;
        for taken in (0..self.steps).step_by(HALO) {
            fields.steps = HALO.min(self.steps - taken) as i32;
            launch(self.kernel, LaunchGrid::blocks(self.cores), fields)?;
            mem::swap(&mut fields.from, &mut fields.to);
        }
        launch("diffuse_leave", LaunchGrid::threads(frame.shape().pixels()), fields)
    }
}
