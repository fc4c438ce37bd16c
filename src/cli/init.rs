//! `skysift init`.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::builder::PossibleValuesParser;

use super::{Outcome, print};
use crate::pipeline::{BUILT_IN, built_in_text, template};

/// Write a commented copy of a built-in pipeline, to edit
#[derive(clap::Args)]
pub struct Args {
    /// The built-in pipeline
    #[arg(default_value = "satellites", value_parser = PossibleValuesParser::new(BUILT_IN.iter().map(|(name, _)| *name)))]
    name: String,
    /// The file to write, or - for standard output [default: NAME.toml]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
    /// Only print the names of the built-in pipelines
    #[arg(long, conflicts_with_all = ["name", "output", "overwrite"])]
    list: bool,
}

pub fn run(args: &Args) -> Result<Outcome> {
    let Args { name, output, overwrite, list } = args;
    let copy = |called: &str| -> Result<String> {
        let text = template(built_in_text(name)?);
        Ok(text.replace(&format!("skysift run {name} "), &format!("skysift run {called} ")))
    };
    match output.clone().unwrap_or_else(|| format!("{name}.toml").into()) {
        _ if *list => BUILT_IN.iter().try_for_each(|(name, _)| print(name))?,
        path if path == Path::new("-") => print(copy("FILE")?.trim_end())?,
        path => {
            let called = as_argument(&path);
            write(&path, &copy(called)?, *overwrite)?;
            print(format_args!(
                "Wrote {}. Edit it, and then:\n\n    skysift run {called} --input frames/ --output results/",
                path.display()
            ))?;
        }
    }
    Ok(Outcome::Done)
}

/// The path, if it can be typed as it is and can't be taken for a built-in pipeline; or else a placeholder.
fn as_argument(path: &Path) -> &str {
    let is_plain = |letter: char| letter.is_alphanumeric() || "._-/".contains(letter);
    let text = path.to_str().filter(|text| text.chars().all(is_plain) && built_in_text(text).is_err());
    text.unwrap_or("FILE")
}

fn write(path: &Path, text: &str, overwrite: bool) -> Result<()> {
    match if overwrite { File::create(path) } else { File::create_new(path) } {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && !path.is_dir() => {
            bail!(
                "{} exists; name another file with --output, or replace it with --overwrite",
                path.display()
            )
        }
        Err(_) if path.is_dir() => bail!("{} is a folder; name a file with --output", path.display()),
        file => file
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("can't write {}", path.display())),
    }
}
