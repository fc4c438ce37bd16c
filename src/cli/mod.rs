//! The commands, one file each.

mod batch;
mod bench;
mod check;
mod completions;
mod daemon;
mod demo;
mod doctor;
mod init;
mod inspect;
mod logging;
mod manual;
mod merge;
mod paths;
mod run;
mod signals;
mod simulate;
mod stages;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};

use crate::backend::{Device, DeviceRequest};
use crate::core::trace;
use crate::pipeline::{BUILT_IN, BatchPipeline, Plan, PlanError};

const EXIT_STATUSES: &str = "0 done; 1 failed; 2 bad usage or pipeline; 3 done, but some input was skipped; 130 stopped by Ctrl-C or SIGTERM.";

/// Finds faint moving objects in telescope frames.
#[derive(Parser)]
#[command(version, after_help = format!("Exit status: {EXIT_STATUSES}"))]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Args,
    /// Write a timeline of the threads and the GPU's streams, which Perfetto opens. Keep it outside the output
    /// folder
    #[arg(long, global = true, value_name = "FILE")]
    trace: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Daemon(daemon::Args),
    Batch(batch::Args),
    Merge(merge::Args),
    Demo(demo::Args),
    Init(init::Args),
    Check(check::Args),
    Stages(stages::Args),
    Inspect(inspect::Args),
    Paths(paths::Args),
    Simulate(simulate::Args),
    Bench(bench::Args),
    Doctor(doctor::Args),
    Completions(completions::Args),
    Manual(manual::Args),
}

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
    fn of(interrupted: bool, skipped_input: bool) -> Self {
        match (interrupted, skipped_input) {
            (true, _) => Self::Interrupted,
            (false, true) => Self::Skipped,
            (false, false) => Self::Done,
        }
    }
}

/// Runs the command on the command line.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    logging::start(&cli.logging);
    let started = cli.trace.as_deref().map_or(Ok(()), trace::start);
    let result = started.and_then(|()| match &cli.command {
        Command::Run(args) => run::run(args),
        Command::Daemon(args) => daemon::run(args),
        Command::Batch(args) => batch::run(args),
        Command::Merge(args) => merge::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Init(args) => init::run(args),
        Command::Check(args) => check::run(args),
        Command::Stages(args) => stages::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Paths(args) => paths::run(args),
        Command::Simulate(args) => simulate::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Completions(args) => completions::run(args),
        Command::Manual(args) => manual::run(args),
    });
    let traced = trace::finish(result.is_err());
    match result.and_then(|outcome| traced.map(|()| outcome)) {
        Ok(outcome) => ExitCode::from(outcome as u8),
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::from(if error.is::<PlanError>() { 2 } else { 1 })
        }
    }
}

/// Writes a result and a newline to standard output.
fn print(result: impl Display) -> Result<()> {
    printed(writeln!(io::stdout().lock(), "{result}"))
}

/// Judges a write to standard output. A reader that has left, as `head` does, is no error.
fn printed(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("can't write to standard output"),
    }
}

/// The arguments of every command that takes a pipeline.
#[derive(clap::Args)]
struct PipelineArgs {
    #[arg(help = pipeline_help())]
    pipeline: String,
    /// Override an option, as in whiten.history=30; may be repeated
    #[arg(long = "set", value_name = "TYPE.KEY=VALUE")]
    overrides: Vec<String>,
}

impl PipelineArgs {
    fn load(&self) -> Result<Plan, PlanError> {
        Plan::load(&self.pipeline, &self.overrides)
    }

    fn blueprint(&self) -> Result<BatchPipeline, PlanError> {
        BatchPipeline::load(&self.pipeline, &self.overrides)
    }
}

/// The arguments of every command that processes frames.
#[derive(clap::Args)]
struct DeviceArgs {
    /// Where pixels are processed: auto, cpu, cuda or cuda:N
    #[arg(long, value_name = "DEVICE", default_value = "auto")]
    device: DeviceRequest,
    #[command(flatten)]
    threads: ThreadArgs,
}

impl DeviceArgs {
    fn start_threads(&self) -> Result<()> {
        self.threads.start()
    }

    fn open(&self) -> Result<Device> {
        Device::open(self.device)
    }
}

#[derive(clap::Args)]
struct ThreadArgs {
    /// Threads of the CPU back end and of tracking [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

impl ThreadArgs {
    /// Before anything else: loading a pipeline may already use them.
    fn start(&self) -> Result<()> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads.map_or(0, usize::from));
        pool.thread_name(|index| format!("pixels-{index}")).build_global().context("can't start the threads")
    }
}

fn pipeline_help() -> String {
    let names: Vec<&str> = BUILT_IN.iter().map(|(name, _)| *name).collect();
    format!("A TOML file, or a built-in pipeline: {}", names.join(", "))
}
