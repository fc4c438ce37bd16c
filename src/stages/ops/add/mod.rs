//! `add`: `frame + scale * with`. A pixel that is blank in either is blank.

pub mod selftest;

use anyhow::ensure;
use multiversion::multiversion;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::sources;
use crate::stages::common::image_view::finite_or_blank;
use crate::stages::common::operand::ImageOperand;
use crate::stages::op::prelude::*;

/// Pixels per unit of parallel work.
const CHUNK_PIXELS: usize = 1 << 16;

/// Adds a multiple of another image to every frame.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The image, which is required. It has the size that frames have at this stage.
    #[schemars(with = "Option<String>", extend("format" = "path"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub with: Option<ImageOperand>,
    /// What the image is multiplied by; -1 subtracts it.
    #[schemars(range(min = -1e30, max = 1e30))]
    pub scale: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { with: None, scale: 1.0 }
    }
}

impl Op for Config {
    fn validate(&self, _earlier: &[&str]) -> Result<(), String> {
        let missing = || "`add` needs an image; name it, as in with = \"sky.fits\"".to_owned();
        self.with.as_ref().map(drop).ok_or_else(missing)
    }

    fn load(&mut self, source: &sources::Config) -> Result<()> {
        // An image that was made from the frames seldom has their extensions.
        let plain = sources::Config { hdu: None, ..source.clone() };
        let Some(with) = &mut self.with else { return Ok(()) };
        with.load("with", source).or_else(|_| with.load("with", &plain))
    }

    fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
        let shape = self.with.as_ref().map_or(given.shape, |with| with.view().shape);
        ensure!(shape == given.shape, "`with` is {shape}, but the frames that reach it are {}", given.shape);
        Ok(given)
    }

    fn on_cpu(&self, _layout: &ImageLayout, _arena: &mut CpuArena) -> Result<Option<Box<dyn CpuStage>>> {
        Ok(Some(Box::new(self.clone())))
    }

    fn on_cuda(&self, _layout: &ImageLayout, arena: &mut CudaArena) -> Result<Option<Box<dyn CudaStage>>> {
        Ok(Some(Box::new(AddKernelArgs {
            with: arena.copy(self.pixels())?.cast(),
            scale: self.scale as f32,
        })))
    }
}

impl Config {
    fn pixels(&self) -> &[f32] {
        self.with.as_ref().map_or(&[], |with| with.view().pixels)
    }
}

/// On the CPU it needs nothing but its options.
impl CpuStage for Config {
    fn process(&mut self, _pass: Pass, frame: &mut CpuFrame) {
        let chunks = frame.image.par_chunks_mut(CHUNK_PIXELS).zip(self.pixels().par_chunks(CHUNK_PIXELS));
        chunks.for_each(|(pixels, others)| add(self.scale as f32, others, pixels));
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add(scale: f32, others: &[f32], pixels: &mut [f32]) {
    for (pixel, other) in pixels.iter_mut().zip(others) {
        *pixel = finite_or_blank(*pixel + scale * other);
    }
}

/// The stage on a GPU, which reads four pixels at a time.
#[repr(C)]
#[derive(Clone, Copy)]
struct AddKernelArgs {
    with: DevicePointer<[f32; 4]>,
    scale: f32,
}

impl CudaStage for AddKernelArgs {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        let grid = LaunchGrid::threads(frame.shape().pixels().div_ceil(4));
        // SAFETY: `Config::layout` has compared the shapes.
        unsafe { gpu.queue(kernel::add, grid, *frame, *self) }
    }
}

kernels! { add: fn(CudaFrame, AddKernelArgs) }
share_with_cuda!("add");
