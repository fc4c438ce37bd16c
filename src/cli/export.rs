//! `skysift export`: writes the kept tracks of a result in a format that is submitted.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tracing::warn;

use super::common::{CommandOutcome, printed};
use crate::core::files::{cannot_write, size_or_zero, write_whole};
use crate::core::identity::ObjectKind;
use crate::export::{Export, TrackChoice};
use crate::formats::split_image_name;
use crate::pipeline::StationSettings;
use crate::sinks::submission::{self, Meteor, ecsv, ftpdetectinfo};
use crate::store::{REVIEW_FILE, written_in};

/// Write the tracks that a review keeps, in a format to submit
#[derive(clap::Args)]
pub struct Args {
    /// The output folder of a run, a batch or a daemon
    #[arg(value_name = "DIR")]
    results: PathBuf,
    /// The format
    #[arg(long, ignore_case = true)]
    format: ExportFormat,
    /// A pipeline with the station's details, in `[sky]` and the format's `[[sink]]` [default: the result's own]
    #[arg(long, value_name = "FILE")]
    pipeline: Option<String>,
    /// Override a detail, as in iod.station=1234; may be repeated
    #[arg(long = "set", value_name = "TYPE.KEY=VALUE")]
    overrides: Vec<String>,
    /// The file to write; for ecsv also a folder, as in meteors/, with a file for each [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write tracks of these kinds [default: the one that the format is meant for, and unknown]
    #[arg(long = "kind", value_name = "KIND", value_delimiter = ',', value_parser = kind_parser())]
    kinds: Vec<ObjectKind>,
    /// Write only these tracks, as in 3,7
    #[arg(long = "track", value_name = "N", value_delimiter = ',')]
    numbers: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ExportFormat {
    /// Asteroids and comets, for the Minor Planet Center
    Ades,
    /// Satellites, for their observers
    Iod,
    /// Satellites, as a CCSDS Tracking Data Message
    Tdm,
    /// Meteors, for RMS and CAMS networks
    Ftpdetectinfo,
    /// Meteors, in the layout of the Global Fireball Exchange
    Ecsv,
}

fn kind_parser() -> impl TypedValueParser<Value = ObjectKind> {
    use ObjectKind::*;
    let words = [Asteroid, Satellite, Meteor, Aircraft, Unknown].map(ObjectKind::as_str);
    PossibleValuesParser::new(words).try_map(|word| serde_json::from_value::<ObjectKind>(word.into()))
}

/// Nothing is written unless all of it can be.
pub fn run(args: &Args) -> Result<CommandOutcome> {
    let export = Export {
        folder: &args.results,
        station: StationSettings::open(args.pipeline.as_deref(), &args.overrides)?,
        choice: TrackChoice { kinds: args.kinds.clone(), numbers: args.numbers.clone() },
    };
    let folder = args.output.as_deref().filter(|path| path.is_dir() || path.to_string_lossy().ends_with('/'));
    match (folder, &args.output) {
        (Some(folder), _) => ensure!(args.format == ExportFormat::Ecsv, "{} is a folder", folder.display()),
        (None, Some(file)) => ensure_replaceable(file, args.pipeline.as_deref())?,
        (None, None) => {}
    }
    let submission = |sink| export.submission(sink).map(|text| (!text.is_empty(), text));
    let (has_tracks, text) = match (args.format, folder) {
        (ExportFormat::Ades, _) => submission("ades")?,
        (ExportFormat::Iod, _) => submission("iod")?,
        (ExportFormat::Tdm, _) => submission("tdm")?,
        (ExportFormat::Ftpdetectinfo, _) => {
            let meteors = export.meteors(false)?;
            (!meteors.is_empty(), ftpdetectinfo::text(&meteors))
        }
        (ExportFormat::Ecsv, None) => {
            let meteors = export.meteors(true)?;
            (!meteors.is_empty(), one_table(&meteors)?)
        }
        (ExportFormat::Ecsv, Some(folder)) => {
            return write_each(&export.meteors(true)?, folder).map(|()| CommandOutcome::Done);
        }
    };
    match &args.output {
        Some(file) => {
            ensure!(
                has_tracks || !holds_other_than(file, &text),
                "there is no track to write, so {} is left as it was; it is not of this export",
                file.display()
            );
            write(file, &text)?;
        }
        None => printed(io::stdout().write_all(text.as_bytes()))?,
    }
    Ok(CommandOutcome::Done)
}

fn holds_other_than(file: &Path, text: &str) -> bool {
    size_or_zero(file) > 0 && !fs::read(file).is_ok_and(|bytes| bytes == text.as_bytes())
}

/// An earlier file outlasts a write that fails. A pipe or a device is written to as it is.
fn write(file: &Path, text: &str) -> Result<()> {
    match file.canonicalize() {
        Ok(earlier) if earlier.is_file() => write_whole(&earlier, |new| Ok(new.write_all(text.as_bytes())?)),
        _ => fs::write(file, text).with_context(|| cannot_write(file)),
    }
}

/// A slip in --output must cost no result, review, pipeline or frame.
fn ensure_replaceable(file: &Path, pipeline: Option<&str>) -> Result<()> {
    let Ok(full) = file.canonicalize() else { return Ok(()) };
    let (Some(folder), Some(name)) = (full.parent(), full.file_name()) else { return Ok(()) };
    let name = &*name.to_string_lossy();
    let is_result = written_in(folder).contains(name) && !submission::NAMES.contains(&name);
    let is_pipeline = pipeline.and_then(|path| fs::canonicalize(path).ok()).is_some_and(|path| path == full);
    ensure!(
        !(is_result || is_pipeline || name == REVIEW_FILE || split_image_name(name).is_some()),
        "{} would be replaced; name another file as --output",
        file.display()
    );
    Ok(())
}

fn one_table(meteors: &[Meteor]) -> Result<String> {
    const REMEDY: &str = "for a file of each, name a folder, as in --output meteors/";
    ensure!(
        meteors.iter().all(|it| it.site == meteors[0].site),
        "the meteors are of several sites; {REMEDY}"
    );
    if meteors.len() > 1 {
        warn!("{} meteors are in one table, and networks take one at a time; {REMEDY}", meteors.len());
    }
    Ok(ecsv::text(meteors))
}

fn write_each(meteors: &[Meteor], folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| cannot_write(folder))?;
    let names = Vec::from_iter(meteors.iter().map(ecsv::file_name));
    for (meteor, name) in meteors.chunks(1).zip(&names) {
        write(&folder.join(name), &ecsv::text(meteor))?;
    }
    let present =
        fs::read_dir(folder)?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    let others = present.filter(|name| name.ends_with(".ecsv") && !names.contains(name)).count();
    if others > 0 {
        warn!("{} holds {others} more .ecsv files, which may be of meteors since rejected", folder.display());
    }
    Ok(())
}
