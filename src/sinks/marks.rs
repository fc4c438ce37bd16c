//! How far every file of an output had come at a checkpoint.

use std::collections::BTreeMap;
use std::fs::File;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::folder::{Folder, cannot_write};
use super::{ledger, video};

/// Lengths to cut the files back to. The default is an empty output.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Marks {
    /// Bytes.
    pub(super) ledger: u64,
    /// Bytes of each table, those of earlier pipelines included.
    pub(super) tables: BTreeMap<String, u64>,
    /// The parts of the movie that are still to be encoded.
    pub(super) movie: Vec<video::Part>,
    /// Whether there is more to sync than the tables.
    #[serde(skip)]
    pub(super) has_images: bool,
}

impl Marks {
    /// Fails if a file no longer reaches its mark.
    pub fn verify(&self, folder: &Folder) -> Result<()> {
        self.lengths().try_for_each(|(name, length)| {
            let found = folder.path_of(name).metadata().map_or(0, |metadata| metadata.len());
            ensure!(found >= length, "{name} has been removed or shortened since");
            Ok(())
        })
    }

    /// Puts everything up to the marks on the disk itself.
    pub fn sync(&self, folder: &Folder) -> Result<()> {
        for path in self.lengths().map(|(name, _)| folder.path_of(name)) {
            File::open(&path).and_then(|file| file.sync_all()).with_context(|| cannot_write(&path))?;
        }
        // One call for thousands of images.
        #[cfg(target_os = "linux")]
        if self.has_images {
            let synced = File::open(folder.path()).and_then(|folder| Ok(rustix::fs::syncfs(folder)?));
            synced.with_context(|| cannot_write(folder.path()))?;
        }
        Ok(())
    }

    fn lengths(&self) -> impl Iterator<Item = (&str, u64)> {
        self.tables.iter().map(|(name, length)| (name.as_str(), *length)).chain([(ledger::NAME, self.ledger)])
    }
}
