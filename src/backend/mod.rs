//! Where pixels are processed. A back end describes memory and launching only; it knows no stage.

pub mod cpu;
pub mod cuda;

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use tracing::info;

use crate::core::buffer::BufferPool;
use cuda::Gpu;

/// More readers than this gain nothing, and each holds a few frames.
const MAX_READERS: usize = 12;

/// What `--device` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceRequest {
    /// The first GPU if there is one and the work fits it, or else the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this ordinal, or an error.
    Cuda(usize),
}

impl FromStr for DeviceRequest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => (text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| "expected auto, cpu, cuda or cuda:N".to_owned()),
        }
    }
}

impl fmt::Display for DeviceRequest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => write!(formatter, "auto"),
            Self::Cpu => write!(formatter, "cpu"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
        }
    }
}

/// An opened device.
#[derive(Clone)]
pub enum Device {
    /// This machine's cores.
    Cpu,
    /// An NVIDIA GPU.
    Cuda(Gpu),
}

impl Device {
    /// Opens the device. Only `Auto` falls back, and it says so.
    pub fn open(request: DeviceRequest) -> Result<Self> {
        match request {
            DeviceRequest::Cpu => Ok(Self::Cpu),
            DeviceRequest::Cuda(ordinal) => Gpu::open(ordinal)
                .map(Self::Cuda)
                .with_context(|| format!("can't use cuda:{ordinal} (--device cpu runs without a GPU)")),
            DeviceRequest::Auto => {
                let (device, reason) = match Gpu::open(0) {
                    Ok(gpu) => (Self::Cuda(gpu.optional()), "it is the first GPU".to_owned()),
                    Err(error) => (Self::Cpu, format!("{error:#}")),
                };
                info!("using {device}: {reason}");
                Ok(device)
            }
        }
    }

    /// How many threads should read frames. A GPU needs many to keep it fed; the CPU needs its cores.
    pub fn readers(&self) -> usize {
        let cores = rayon::current_num_threads();
        let share = match self {
            Self::Cpu => cores / 4,
            Self::Cuda(_) => cores * 3 / 4,
        };
        share.clamp(1, MAX_READERS)
    }

    /// Host memory for frames on their way to this device.
    pub fn pool(&self) -> BufferPool {
        match self {
            Self::Cpu => BufferPool::on_heap(),
            Self::Cuda(gpu) => gpu.pinned_pool(),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => write!(formatter, "cpu ({})", cpu::describe()),
            Self::Cuda(gpu) => gpu.fmt(formatter),
        }
    }
}
