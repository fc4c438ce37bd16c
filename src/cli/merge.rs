//! `skysift merge`.

use std::path::PathBuf;

use anyhow::Result;

use super::CommandOutcome;
use super::batch::conclude;
use crate::batch::merge;

/// Join a batch's results into DIR/tracks.csv and DIR/index.html
#[derive(clap::Args)]
pub struct Args {
    /// The batch's output folder
    #[arg(value_name = "DIR")]
    output: PathBuf,
}

pub fn run(args: &Args) -> Result<CommandOutcome> {
    conclude(&merge(&args.output)?)
}
