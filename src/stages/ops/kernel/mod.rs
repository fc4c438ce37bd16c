//! `kernel`: runs a user's own CUDA function on every frame.

mod cuda;
mod program;
pub mod selftest;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::cuda::{Cuda, MAX_HEIGHT};
use self::program::KernelProgram;
use crate::backend::Device;
use crate::backend::cuda::Gpu;
use crate::sources;
use crate::stages::op::prelude::*;

/// The length of the array that the function is given.
const MAX_NUMBERS: usize = 64;

/// Runs your own CUDA function on every frame. Needs a GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A .ptx file, or a .cu file where NVRTC is installed. Required.
    #[schemars(extend("format" = "path"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<PathBuf>,
    /// The function's name, if the file has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    /// Up to 64 numbers for the function.
    pub numbers: Vec<f64>,
    /// What `file` holds, once it is loaded.
    #[serde(skip)]
    program: Option<Arc<KernelProgram>>,
}

impl Op for Config {
    fn validate(&self, _earlier: &[&str]) -> Result<(), String> {
        if self.file.is_none() {
            Err("`kernel` needs its code; name it, as in file = \"mine.cu\"".to_owned())
        } else if self.numbers.len() > MAX_NUMBERS
            || self.numbers.iter().any(|&one| !(one as f32).is_finite())
        {
            Err(format!("`numbers` takes up to {MAX_NUMBERS} numbers, each within the range of a float"))
        } else {
            Ok(())
        }
    }

    fn load(&mut self, _source: &sources::Config) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let program = KernelProgram::read(file, self.function.as_deref());
        self.program = Some(Arc::new(program.with_context(|| format!("can't use file = {file:?}"))?));
        Ok(())
    }

    fn ensure_runs_on(&self, device: &Device) -> Result<()> {
        match (device, &self.program) {
            (Device::Cuda(gpu), Some(program)) => {
                gpu.load_function(&program.ptx, &program.function).map(drop)
            }
            (Device::Cuda(_), None) => Ok(()),
            (Device::Cpu, _) => match Gpu::count() {
                Ok(_) => bail!("CUDA code needs a GPU, and can't run on the CPU; pass --device cuda"),
                Err(cause) => bail!("CUDA code needs a GPU, and can't run on the CPU; {cause:#}"),
            },
        }
    }

    fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
        ensure!(given.shape.height <= MAX_HEIGHT, "it takes at most {MAX_HEIGHT} rows");
        Ok(given)
    }

    /// Only an estimate of memory gets this far.
    fn on_cpu(&self, _layout: &ImageLayout, _arena: &mut CpuArena) -> Result<Option<Box<dyn CpuStage>>> {
        Ok(None)
    }

    fn on_cuda(&self, layout: &ImageLayout, arena: &mut CudaArena) -> Result<Option<Box<dyn CudaStage>>> {
        let program = self.program.as_deref().context("the file has not been read")?;
        let mut numbers = Vec::from_iter(self.numbers.iter().map(|&number| number as f32));
        numbers.resize(MAX_NUMBERS, 0.0);
        Ok(Some(Box::new(Cuda::new(program, &numbers, layout.shape, arena)?)))
    }
}
