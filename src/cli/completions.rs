//! `skysift completions`.

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, CommandOutcome, printed};

/// Print a script that completes commands and flags in a shell
#[derive(clap::Args)]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub fn run(args: &Args) -> Result<CommandOutcome> {
    // The generator panics if it can't write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "skysift", &mut script);
    printed(io::stdout().write_all(&script))?;
    Ok(CommandOutcome::Done)
}
