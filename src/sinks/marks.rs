//! How far every file of an output had come at a checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{report, video};
use crate::store::folder::{OutputFolder, cannot_write};
use crate::store::manifest;

const END_BYTES: u64 = 256;

/// Lengths to cut the files back to. The default is an empty output.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FileOffsets {
    /// Bytes.
    pub(super) ledger: u64,
    /// Bytes of each table, those of earlier pipelines included.
    pub(super) tables: BTreeMap<String, u64>,
    /// The checksum of each table's last bytes, which shows an edit that has moved the rows.
    pub(super) ends: BTreeMap<String, u32>,
    /// The parts of the movie that are still to be encoded.
    pub(super) movie: Vec<video::MoviePart>,
    /// Bytes of the report's journal. The results can be carried on without it.
    pub(super) report: u64,
    /// Whether there is more to sync than the tables.
    #[serde(skip)]
    pub(super) has_images: bool,
}

impl FileOffsets {
    /// Notes how the tables end.
    pub(super) fn with_ends(mut self, folder: &OutputFolder) -> Self {
        self.ends = self.read_ends(folder);
        self
    }

    /// Fails if a file no longer reaches its mark, or has been edited.
    pub fn verify(&self, folder: &OutputFolder) -> Result<()> {
        self.lengths().try_for_each(|(name, length)| {
            let found = folder.path_of(name).metadata().map_or(0, |metadata| metadata.len());
            ensure!(found >= length, "{name} has been removed or shortened since");
            Ok(())
        })?;
        let found = self.read_ends(folder);
        let edited = self.ends.iter().find(|(name, end)| found.get(*name) != Some(end));
        edited.map_or(Ok(()), |(name, _)| bail!("{name} has been edited since"))
    }

    fn read_ends(&self, folder: &OutputFolder) -> BTreeMap<String, u32> {
        let end = |(name, &length): (&String, &u64)| {
            let mut bytes = vec![0; length.min(END_BYTES) as usize];
            File::open(folder.path_of(name))
                .ok()?
                .read_exact_at(&mut bytes, length.saturating_sub(END_BYTES))
                .ok()?;
            Some((name.clone(), crc32fast::hash(&bytes)))
        };
        self.tables.iter().filter_map(end).collect()
    }

    /// Puts everything up to the marks on the disk itself.
    pub fn sync(&self, folder: &OutputFolder) -> Result<()> {
        let journal = Some(folder.path_of(report::JOURNAL)).filter(|path| path.exists());
        for path in self.lengths().map(|(name, _)| folder.path_of(name)).chain(journal) {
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
        self.tables
            .iter()
            .map(|(name, length)| (name.as_str(), *length))
            .chain([(manifest::NAME, self.ledger)])
    }
}
