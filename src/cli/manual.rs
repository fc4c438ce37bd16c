//! `skysift manual`.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_mangen::Man;

use super::{Cli, CommandOutcome};

/// What the first page has besides the help, in roff.
const MORE_SECTIONS: &str = include_str!("manual.roff");

/// Write the man pages, one for each command
#[derive(clap::Args)]
pub struct Args {
    /// The folder for them, such as ~/.local/share/man/man1; earlier pages in it are replaced
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
}

pub fn run(args: &Args) -> Result<CommandOutcome> {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    let page = |command: &Command| Man::new(command.clone()).source(root.render_version().trim());
    let write = || {
        fs::create_dir_all(&args.output)?;
        let mut commands = root.get_subcommands().filter(|command| !command.is_hide_set());
        commands.try_for_each(|command| page(command).generate_to(&args.output).map(drop))?;
        let first = page(&root);
        fs::write(args.output.join(first.get_filename()), first_page(&first)?)
    };
    write().with_context(|| format!("can't write to {}", args.output.display()))?;
    Ok(CommandOutcome::Done)
}

fn first_page(page: &Man) -> io::Result<Vec<u8>> {
    let mut roff = Vec::new();
    page.render_title(&mut roff)?;
    page.render_name_section(&mut roff)?;
    page.render_synopsis_section(&mut roff)?;
    page.render_subcommands_section(&mut roff)?;
    page.render_options_section(&mut roff)?;
    write!(roff, ".SH EXIT STATUS\n{}\n{MORE_SECTIONS}", super::EXIT_STATUSES)?;
    Ok(roff)
}
