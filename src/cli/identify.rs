//! `skysift identify`: names the tracks of finished results from other orbits.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracing::{info, warn};

use super::common::{CommandOutcome, print};
use crate::batch;
use crate::core::identity::TrackIdentity;
use crate::identify::{Identifier, IdentifySettings, RevisedIdentity};
use crate::orbits::OrbitFiles;
use crate::pipeline::{PlanError, StationSettings};
use crate::sinks::columns::{CsvRow, TrackRow};
use crate::sinks::submission;

/// Name a finished result's tracks from newer orbits
#[derive(clap::Args)]
pub struct Args {
    /// The output folder of a run, a batch or a daemon
    #[arg(value_name = "DIR")]
    results: PathBuf,
    /// A pipeline with the orbits and the site, in `[sky]` [default: those last used for the result]
    #[arg(long, value_name = "FILE")]
    pipeline: Option<String>,
    /// Override a setting, as in sky.satellites=active.tle; may be repeated
    #[arg(long = "set", value_name = "TYPE.KEY=VALUE")]
    overrides: Vec<String>,
}

/// The paths of the satellites and of the asteroids, and the clock's error.
type OrbitSettings = ([Option<PathBuf>; 2], Option<f64>);

/// Of several results, one that fails is skipped, as is the night that a daemon is writing.
pub fn run(args: &Args) -> Result<CommandOutcome> {
    let station = StationSettings::open(args.pipeline.as_deref(), &args.overrides)?;
    let (folders, mut has_skipped) = (batch::result_folders(&args.results)?, false);
    // Results with the same settings share one reading of the orbits.
    let mut latest: Option<(OrbitSettings, Identifier)> = None;
    for folder in &folders {
        let stored = IdentifySettings::read(folder);
        let mut sky = station.sky(&stored.pipeline)?;
        if sky.orbit_paths() == [None; 2] {
            let path = |key: &str| stored.pipeline["sky"][key].as_str().map(PathBuf::from);
            (sky.satellites, sky.asteroids) = (path("satellites"), path("asteroids"));
        }
        let settings = ([sky.satellites.clone(), sky.asteroids.clone()], sky.time_uncertainty);
        let current = match latest.take().filter(|(earlier, _)| *earlier == settings) {
            Some(current) => current,
            None => (settings, Identifier::new(&read_orbits(sky.orbit_paths())?, sky.time_uncertainty)),
        };
        match latest.insert(current).1.revise(folder, sky.site()) {
            Ok(revised) => stored.write(&sky).and_then(|()| announce(folder, &revised))?,
            Err(cause) if folders.len() == 1 => return Err(cause),
            Err(cause) => {
                warn!("{} is skipped: {cause:#}", folder.display());
                has_skipped = true;
            }
        }
    }
    let is_merged_batch = folders != [args.results.clone()] && args.results.join(TrackRow::TABLE).exists();
    if is_merged_batch {
        batch::merge(&args.results).context("can't merge the results again")?;
    }
    Ok(CommandOutcome::of(false, has_skipped))
}

fn read_orbits(paths: [Option<&Path>; 2]) -> Result<OrbitFiles, PlanError> {
    if paths == [None; 2] {
        return Err(PlanError::new("[sky]", "there are no orbits; set `sky.satellites` or `sky.asteroids`"));
    }
    paths.iter().flatten().for_each(|path| info!("reading the orbits in {}", path.display()));
    OrbitFiles::open(paths).map_err(|cause| PlanError::new("[sky]", format!("{cause:#}")))
}

/// Prints a result's counts, and the tracks whose names have changed.
fn announce(folder: &Path, revised: &[RevisedIdentity]) -> Result<()> {
    let count = |has: fn(&TrackIdentity) -> bool| revised.iter().filter(|one| has(&one.after)).count();
    let (named, doubtful) = (count(|one| one.object.is_some()), count(|one| one.candidates.is_some()));
    print(format_args!(
        "{}: {named} of {} tracks named, {doubtful} in doubt",
        folder.display(),
        revised.len()
    ))?;
    let mut has_changed = false;
    for RevisedIdentity { track, before, after } in revised {
        let [before, after] = [before, after].map(label);
        if before != after {
            let earlier = before.map(|before| format!(", was {before}")).unwrap_or_default();
            print(format_args!("  track {track}: {}{earlier}", after.as_deref().unwrap_or("no name")))?;
            has_changed = true;
        }
    }
    if let Some(name) = submission::NAMES.iter().find(|name| has_changed && folder.join(name).exists()) {
        warn!("{} has the earlier names; `skysift export` writes the new ones", folder.join(name).display());
    }
    Ok(())
}

fn label(TrackIdentity { object, candidates, .. }: &TrackIdentity) -> Option<String> {
    let id = object.as_ref().map(|object| format!("{} {}", object.kind.as_str(), object.id));
    id.or_else(|| candidates.as_ref().map(|candidates| format!("perhaps {candidates}")))
}
