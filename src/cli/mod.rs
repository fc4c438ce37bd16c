//! The commands, one file each.

mod check;
pub mod inspect;
pub mod logging;
mod stages;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};

use crate::pipeline::{BUILT_IN, Plan, PlanError};

const EXIT_STATUS: &str =
    "Exit status: 0 done; 1 failed; 2 bad usage or pipeline; 3 done, but some input was skipped.";

/// Finds faint moving objects in telescope frames.
#[derive(Parser)]
#[command(version, after_help = EXIT_STATUS)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Args,
}

#[derive(Subcommand)]
enum Command {
    Check(check::Args),
    Stages(stages::Args),
}

/// How a command ended, short of failing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// All is done.
    Done = 0,
    /// Done, but some input was skipped.
    Skipped = 3,
}

/// Runs the command on the command line.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    logging::start(&cli.logging);
    let result = match &cli.command {
        Command::Check(args) => check::run(args),
        Command::Stages(args) => stages::run(args),
    };
    match result {
        Ok(outcome) => ExitCode::from(outcome as u8),
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::from(if error.is::<PlanError>() { 2 } else { 1 })
        }
    }
}

/// Writes a result and a newline to standard output. A reader that has left, as `head` does, is no error.
fn print(result: impl Display) -> Result<()> {
    match writeln!(io::stdout().lock(), "{result}") {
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
}

fn pipeline_help() -> String {
    let names: Vec<&str> = BUILT_IN.iter().map(|(name, _)| *name).collect();
    format!("A TOML file, or a built-in pipeline: {}", names.join(", "))
}
