//! `skysift init`.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use super::{CommandOutcome, print};
use crate::pipeline::PipelineTemplate;

/// Write a commented copy of a built-in pipeline, to edit
#[derive(clap::Args)]
pub struct Args {
    /// The pipeline to start from
    #[arg(value_name = "NAME", default_value = "satellites", value_parser = templates())]
    template: PipelineTemplate,
    /// The file to write, or - for standard output [default: NAME.toml]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
}

pub fn run(Args { template, output, overwrite }: &Args) -> Result<CommandOutcome> {
    let path = output.clone().unwrap_or_else(|| format!("{}.toml", template.name).into());
    let called = as_argument(&path);
    let text = template.copy(called);
    if path == Path::new("-") {
        print(text.trim_end())?;
    } else {
        write(&path, &text, *overwrite)?;
        print(format_args!(
            "Wrote {}. Edit it, and then:\n\n    skysift run {called} --input frames/ --output results/",
            path.display()
        ))?;
    }
    Ok(CommandOutcome::Done)
}

fn templates() -> impl TypedValueParser<Value = PipelineTemplate> {
    let names =
        PipelineTemplate::all().map(|template| PossibleValue::new(template.name).help(template.purpose()));
    PossibleValuesParser::new(names).try_map(|name| {
        PipelineTemplate::all().find(|template| template.name == name).ok_or("no such pipeline")
    })
}

/// The path, if it can be typed as it is and can't be taken for a flag or a built-in pipeline; or else a placeholder.
fn as_argument(path: &Path) -> &str {
    let is_plain = |letter: char| letter.is_alphanumeric() || "._-/".contains(letter);
    let can_be_typed =
        |text: &&str| text.chars().all(is_plain) && text.contains('.') && !text.starts_with('-');
    path.to_str().filter(can_be_typed).unwrap_or("FILE")
}

fn write(path: &Path, text: &str, overwrite: bool) -> Result<()> {
    let shown = path.display();
    match if overwrite { File::create(path) } else { File::create_new(path) } {
        Err(_) if path.is_dir() => bail!("{shown} is a folder; name a file with --output"),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{shown} exists; name another file with --output, or replace it with --overwrite")
        }
        file => file
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("can't write {shown}")),
    }
}
