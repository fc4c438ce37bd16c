//! Whether a sequence's frames fit the memory, and on which device.

use anyhow::Result;
use tracing::warn;

use super::Engine;
use super::executor::cpu::CpuExecutor;
use super::executor::cuda::CudaExecutor;
use crate::backend::Device;
use crate::backend::cpu::ensure_memory;
use crate::backend::cuda::Gpu;
use crate::core::frame::Shape;
use crate::core::memory::HostMemory;
use crate::measure::KEYFRAMES;
use crate::stages::StageKind;

/// Frames outside the executor: a warm-up, and those on their way to the preparer and the writer.
const HELD_FRAMES: usize = 12;
const FRAMES_PER_READER: usize = 3;
/// Threads, tables and tracks.
const FIXED_BYTES: usize = 32 << 20;

/// A run's estimated peak of memory, in bytes.
pub struct MemoryFootprint {
    pub host: usize,
    /// Zero without a GPU.
    pub device: usize,
}

impl<'a> Engine<'a> {
    /// Estimates the memory of a run on frames of this shape, which `readers` threads decode.
    pub fn footprint(&self, shape: Shape, readers: usize) -> Result<MemoryFootprint> {
        let layouts = self.plan.layouts(shape)?;
        let spec = self.executor_spec(&layouts);
        let frames = (HELD_FRAMES + FRAMES_PER_READER * readers) * shape.pixels() * size_of::<f32>();
        let keyframes =
            self.plan.search.track.as_ref().map_or(0, |_| KEYFRAMES * shape.pixels() * size_of::<f32>());
        let rest = frames + keyframes + FIXED_BYTES;
        Ok(match self.device {
            Device::Cpu => MemoryFootprint { host: CpuExecutor::bytes_needed(&spec)? + rest, device: 0 },
            Device::Cuda(gpu) => {
                let device = CudaExecutor::bytes_needed(&spec, gpu)?;
                MemoryFootprint { host: rest + if gpu.is_integrated() { device } else { 0 }, device }
            }
        })
    }

    /// Refuses frames of this shape if they fit no device that this engine may use.
    pub fn ensure_fits_somewhere(&self, shape: Shape) -> Result<()> {
        self.cause_to_use_cpu(shape).map(drop)
    }

    /// This engine, or its like on the CPU if that has to take frames of this shape.
    pub(super) fn fitted_to(&self, shape: Shape) -> Result<Self> {
        let Some(cause) = self.cause_to_use_cpu(shape)? else { return Ok(*self) };
        warn!("using {} for frames of {shape}: {cause:#}", Device::Cpu);
        Ok(self.on_cpu())
    }

    /// Why the GPU that `--device auto` chose can't take frames of this shape, if the CPU can.
    fn cause_to_use_cpu(&self, shape: Shape) -> Result<Option<anyhow::Error>> {
        let Device::Cuda(gpu) = self.device else { return self.ensure_fits(shape).map(|()| None) };
        match self.ensure_fits(shape).and_then(|()| self.ensure_launches_end_in_time(gpu)) {
            Err(cause) if gpu.is_optional() && self.plan.ensure_runs_on(&Device::Cpu).is_ok() => {
                self.on_cpu().ensure_fits(shape).map(|()| Some(cause))
            }
            fits => fits.map(|()| None),
        }
    }

    pub(super) fn on_cpu(&self) -> Self {
        Self { device: &Device::Cpu, ..*self }
    }

    /// Refuses frames of this shape if their peak would not fit this engine's own device, or the host.
    pub(super) fn ensure_fits(&self, shape: Shape) -> Result<()> {
        let needed = self.footprint(shape, self.device.readers().div_ceil(self.jobs))?;
        if let Device::Cuda(gpu) = self.device {
            ensure_memory(needed.device, gpu.memory()?.0, &format!("memory on {gpu}"))?;
        }
        ensure_memory(needed.host, HostMemory::now().usable(), "memory")
    }

    fn ensure_launches_end_in_time(&self, gpu: &Gpu) -> Result<()> {
        let mut kinds = self.plan.stages.iter().map(|stage| stage.kind());
        let has_long_launch = kinds.any(|kind| matches!(kind, StageKind::Op(op) if op.has_long_launch()));
        if has_long_launch { gpu.ensure_allows_long_launch() } else { Ok(()) }
    }
}
