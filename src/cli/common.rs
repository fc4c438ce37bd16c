//! What the commands share: their exit status, standard output, and the arguments that several take.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};

use crate::backend::{Device, DeviceRequest};
use crate::pipeline::{BUILT_IN, CheckedPipeline, Plan, PlanError};

/// How a command ended, short of failing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandOutcome {
    /// All is done.
    Done = 0,
    /// Done, but some input was skipped.
    Skipped = 3,
    /// Stopped by a signal, with whole files.
    Interrupted = 130,
}

impl CommandOutcome {
    pub fn of(interrupted: bool, skipped_input: bool) -> Self {
        match (interrupted, skipped_input) {
            (true, _) => Self::Interrupted,
            (false, true) => Self::Skipped,
            (false, false) => Self::Done,
        }
    }
}

/// Writes a result and a newline to standard output.
pub fn print(result: impl Display) -> Result<()> {
    printed(writeln!(io::stdout().lock(), "{result}"))
}

/// Checks the result of a write to standard output. A reader that has left, as `head` does, is no error.
pub fn printed(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("can't write to standard output"),
    }
}

/// The arguments of every command that takes a pipeline.
#[derive(clap::Args)]
pub struct PipelineFlags {
    #[arg(help = pipeline_help())]
    pub pipeline: String,
    /// Override an option, as in whiten.history=30; may be repeated
    #[arg(long = "set", value_name = "TYPE.KEY=VALUE")]
    pub overrides: Vec<String>,
}

impl PipelineFlags {
    pub fn load(&self) -> Result<Plan, PlanError> {
        Plan::load(&self.pipeline, &self.overrides)
    }

    pub fn load_for_folders(&self) -> Result<CheckedPipeline, PlanError> {
        CheckedPipeline::load(&self.pipeline, &self.overrides)
    }
}

/// The arguments of every command that processes frames.
#[derive(clap::Args)]
pub struct DeviceFlags {
    /// Where pixels are processed: auto, cpu, cuda or cuda:N
    #[arg(long, value_name = "DEVICE", default_value = "auto")]
    pub device: DeviceRequest,
    #[command(flatten)]
    pub threads: ThreadFlags,
}

impl DeviceFlags {
    pub fn start_threads(&self) -> Result<()> {
        self.threads.start()
    }

    pub fn open(&self) -> Result<Device> {
        let device = Device::open(self.device)?;
        if let Device::Cuda(gpu) = &device {
            gpu.release_stack_reserve()?;
        }
        Ok(device)
    }
}

#[derive(clap::Args)]
pub struct ThreadFlags {
    /// Threads of the CPU back end and of tracking [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

impl ThreadFlags {
    /// Before anything else: loading a pipeline may already use them.
    pub fn start(&self) -> Result<()> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads.map_or(0, usize::from));
        pool.thread_name(|index| format!("pixels-{index}")).build_global().context("can't start the threads")
    }
}

fn pipeline_help() -> String {
    let names: Vec<&str> = BUILT_IN.iter().map(|(name, _)| *name).collect();
    format!("A TOML file, or a built-in pipeline: {}", names.join(", "))
}
