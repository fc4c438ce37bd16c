//! The orbits, the site and the clock's error that a result was last identified with.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, path};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::core::files::{BOOKKEEPING, write_whole};
use crate::sky;
use crate::store::stored_pipeline;

/// A result's pipeline, with what `skysift identify` has been given since.
pub struct IdentifySettings {
    pub pipeline: Value,
    file: PathBuf,
    record: SettingsRecord,
}

#[derive(Serialize, Deserialize)]
struct SettingsRecord {
    /// The `[sky]` of the run. Once a daemon has another, that is the later word.
    run: Value,
    /// The options that take the place of the run's.
    given: Map<String, Value>,
}

impl IdentifySettings {
    pub fn read(folder: &Path) -> Self {
        let mut pipeline = stored_pipeline(folder).unwrap_or_default();
        let (file, run) = (folder.join(format!("{BOOKKEEPING}identify")), pipeline["sky"].clone());
        let stored = fs::read(&file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let record = stored.filter(|record: &SettingsRecord| record.run == run);
        let record = record.unwrap_or(SettingsRecord { run, given: Map::new() });
        if let Some(tables) = pipeline.as_object_mut() {
            let mut sky = record.run.as_object().cloned().unwrap_or_default();
            sky.extend(record.given.clone());
            tables.insert("sky".into(), sky.into());
        }
        Self { pipeline, file, record }
    }

    /// Notes that the result has been identified with these. A kind for which they have no orbits keeps its own.
    pub fn write(mut self, sky: &sky::Config) -> Result<()> {
        let given = &mut self.record.given;
        for (key, orbits) in ["satellites", "asteroids"].into_iter().zip(sky.orbit_paths()) {
            if let Some(orbits) = orbits {
                given.insert(key.into(), path::absolute(orbits)?.to_string_lossy().into());
            }
        }
        let numbers = [
            ("latitude", sky.latitude),
            ("longitude", sky.longitude),
            ("height", sky.height),
            ("time_uncertainty", sky.time_uncertainty),
        ];
        given.extend(numbers.map(|(key, number)| (key.to_owned(), number.into())));
        write_whole(&self.file, |file| Ok(file.write_all(&serde_json::to_vec(&self.record)?)?))
    }
}
