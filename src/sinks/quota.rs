//! Holds results to a size, by removing the oldest images and movies.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::video;
use crate::store::folder::{FRAMES, remove};
use crate::store::manifest;
use crate::store::run_file::RunFile;

/// Removal goes on to this many tenths of the limit, so that it is seldom needed.
const TENTHS_LEFT: u64 = 9;

/// The limit on an output folder and the nights' folders in it.
pub struct DiskQuota {
    limit: u64,
    /// Oldest first.
    shelves: Vec<EvictionQueue>,
    /// Bytes at the last count, and those written since.
    used: u64,
}

/// One folder's files, of which the oldest have been gone through.
struct EvictionQueue {
    folder: PathBuf,
    /// The part of its ledger that has been.
    passed: u64,
    /// What is not gone of that part: tables, and movies that were still being encoded.
    spared: Vec<String>,
}

impl DiskQuota {
    /// For the results under `root`, where those in `current` are the newest. It counts them at first use.
    pub fn new(limit: u64, root: &Path, current: &Path) -> Self {
        let mut folders: Vec<PathBuf> =
            fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        folders.push(root.to_owned());
        folders.retain(|folder| !folder.is_symlink() || folder == root);
        // What `run` wrote here may be somebody's input.
        folders.retain(|folder| RunFile::read(folder).is_some_and(|run| run.is_following()));
        let written =
            |folder: &Path| folder.join(manifest::NAME).metadata().and_then(|file| file.modified()).ok();
        folders.sort_by_cached_key(|folder| (folder == current, written(folder)));
        let shelves =
            folders.into_iter().map(|folder| EvictionQueue { folder, passed: 0, spared: Vec::new() });
        Self { limit, shelves: shelves.collect(), used: u64::MAX }
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Notes that more was written, and says whether it is time to `enforce`.
    pub fn add(&mut self, bytes: u64) -> bool {
        self.used = self.used.saturating_add(bytes);
        self.used > self.limit
    }

    /// Removes what is too much, and returns the number of files. No image may be on its way to the disk.
    pub fn enforce(&mut self) -> Result<u64> {
        let used: u64 = self.shelves.iter().map(EvictionQueue::size).sum();
        if used <= self.limit {
            self.used = used;
            return Ok(0);
        }
        let (goal, mut removed) = (self.limit / 10 * TENTHS_LEFT, 0);
        let mut excess = used.saturating_sub(goal);
        // If the tables alone are too much, another count would show nothing new.
        self.used = goal;
        for shelf in &mut self.shelves {
            removed += shelf.free(&mut excess)?;
        }
        Ok(removed)
    }
}

impl EvictionQueue {
    fn rest(&self) -> impl Iterator<Item = manifest::ManifestEntry> + use<> {
        manifest::entries(&self.folder, self.passed).into_iter().flatten()
    }

    fn size_of(&self, name: &str) -> Option<u64> {
        self.folder.join(name).metadata().ok().map(|file| file.len())
    }

    fn size(&self) -> u64 {
        let names = self.spared.iter().cloned().chain(self.rest().map(|entry| entry.name));
        names.filter_map(|name| self.size_of(&name)).sum()
    }

    /// Removes files until `excess` is used up, and returns their number.
    fn free(&mut self, excess: &mut u64) -> Result<u64> {
        let mut removed = 0;
        for name in std::mem::take(&mut self.spared) {
            removed += self.give_up(name, excess)?;
        }
        for entry in self.rest() {
            if *excess == 0 {
                break;
            }
            self.passed = entry.end;
            removed += self.give_up(entry.name, excess)?;
        }
        Ok(removed)
    }

    fn give_up(&mut self, name: String, excess: &mut u64) -> Result<u64> {
        let is_image = Path::new(&name).starts_with(FRAMES);
        match self.size_of(&name) {
            Some(size) if *excess > 0 && (is_image || video::is_movie(&name)) => {
                remove(&self.folder.join(name))?;
                *excess = excess.saturating_sub(size);
                return Ok(1);
            }
            _ if is_image => {}
            _ => self.spared.push(name),
        }
        Ok(0)
    }
}
