//! The list of a batch's sequences, which `merge` and the shards share, and each shard's part of it.
//!
//! It is frozen from the first shard's start until a merge finds no sequence missing. No lock is needed, as
//! cluster file systems may have none: of the shards that start together, the first to link its file wins.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::folder::BatchFolder;
use crate::core::digest::FileDigest;
use crate::core::files::{cannot_write, remove};

const LATEST: &str = "list";
const FROZEN: &str = "frozen-list";

/// Files that are processed as one run. Paths are `OsString`s so that any name can be stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SequenceFiles {
    /// Of its results, relative to the output folder.
    pub name: OsString,
    /// Relative to the archive.
    pub folder: OsString,
    /// In that folder, in order.
    pub files: Vec<OsString>,
    pub bytes: u64,
    /// Of the files, when they were listed.
    pub input: FileDigest,
}

impl SequenceFiles {
    pub fn name(&self) -> &Path {
        self.name.as_ref()
    }
}

/// What was in the archive at one moment.
#[derive(Serialize, Deserialize)]
pub struct SequenceList {
    /// Canonical.
    pub archive: OsString,
    /// The pipeline's name.
    pub pipeline: String,
    /// Of the pipeline's options and skysift's version.
    #[serde(rename = "recipe")]
    pub pipeline_digest: FileDigest,
    /// In the natural order of their names.
    pub entries: Vec<SequenceListEntry>,
    /// The folders that could not be listed, each with the cause.
    pub unreadable: Vec<(OsString, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct SequenceListEntry {
    pub sequence: SequenceFiles,
    /// Of its folder, if the next listing may rely on that.
    #[serde(rename = "shelf")]
    pub folder_digest: Option<FileDigest>,
    /// Of all that its results depend on.
    #[serde(rename = "stamp")]
    pub digest: FileDigest,
    /// Whether it had such results when it was listed.
    pub was_finished: bool,
}

impl SequenceList {
    /// The frozen list, if there is one.
    pub fn frozen(output: &BatchFolder) -> Result<Option<Self>> {
        Self::read(&output.state_path(FROZEN))
    }

    /// The frozen list, or else the last that was made.
    pub fn latest(output: &BatchFolder) -> Result<Option<Self>> {
        Self::frozen(output)?.map_or_else(|| Self::read(&output.state_path(LATEST)), |list| Ok(Some(list)))
    }

    /// Makes it the latest, with none frozen.
    pub fn save(&self, output: &BatchFolder) -> Result<()> {
        self.write(output.state_path(LATEST), |file, path| file.persist(path))?;
        remove(&output.state_path(FROZEN))
    }

    /// Makes it the frozen one.
    pub fn freeze(&self, output: &BatchFolder) -> Result<()> {
        self.write(output.state_path(FROZEN), |file, path| file.persist(path))
    }

    /// Freezes it unless another shard was quicker, and gives the one that is frozen.
    pub fn freeze_first(self, output: &BatchFolder) -> Result<Self> {
        match self.write(output.state_path(FROZEN), |file, path| file.persist_noclobber(path)) {
            Ok(()) => Ok(self),
            Err(cause) => Self::frozen(output)?.ok_or(cause),
        }
    }

    /// Lets the next shard list the archive again.
    pub fn unfreeze(output: &BatchFolder) -> Result<()> {
        let latest = output.state_path(LATEST);
        match fs::rename(output.state_path(FROZEN), &latest) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            renamed => renamed.with_context(|| cannot_write(&latest)),
        }
    }

    fn read(path: &Path) -> Result<Option<Self>> {
        let file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.with_context(|| format!("can't read {}", path.display()))?,
        };
        rmp_serde::from_read(BufReader::new(file)).map(Some).with_context(|| {
            format!("{} is damaged; `skysift batch` without --shard makes a new list", path.display())
        })
    }

    fn write(
        &self,
        path: PathBuf,
        persist: impl FnOnce(NamedTempFile, &Path) -> Result<File, tempfile::PersistError>,
    ) -> Result<()> {
        let bytes = rmp_serde::to_vec_named(self)?;
        let write = || -> io::Result<()> {
            let folder = path.parent().unwrap_or(&path);
            fs::create_dir_all(folder)?;
            // As for any other file, so that colleagues can merge.
            let mut file =
                tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
            file.write_all(&bytes)?;
            file.as_file().sync_all()?;
            persist(file, &path)?;
            Ok(())
        };
        write().with_context(|| cannot_write(&path))
    }
}

/// One of several parts of a batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    index: usize,
    count: usize,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers =
            text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        let shard = numbers.map(|(index, count)| Self { index, count });
        shard.filter(|shard| shard.index < shard.count).ok_or("expected I/N, with I from 0 to N-1, as in 0/4")
    }
}

impl Shard {
    /// Its entries, in their order.
    pub(super) fn select(self, entries: Vec<SequenceListEntry>) -> Vec<SequenceListEntry> {
        let mut is_mine = vec![false; entries.len()];
        // The two groups are divided separately, so that the few new nights of a large archive are spread evenly too.
        for was_finished in [false, true] {
            let group = entries.iter().enumerate().filter(|(_, entry)| entry.was_finished == was_finished);
            for place in self.assign(group.map(|(place, entry)| (place, entry.sequence.bytes)).collect()) {
                is_mine[place] = true;
            }
        }
        entries.into_iter().zip(is_mine).filter_map(|(entry, is_mine)| is_mine.then_some(entry)).collect()
    }

    /// Gives each (index, bytes), largest first, to the shard with the fewest bytes so far. Returns its own.
    fn assign(self, mut sizes: Vec<(usize, u64)>) -> Vec<usize> {
        sizes.sort_by_key(|&(_, bytes)| Reverse(bytes));
        let mut loads: BinaryHeap<_> =
            (0..self.count.min(sizes.len())).map(|shard| Reverse((0, shard))).collect();
        let place_next = |(place, bytes): (usize, u64)| {
            let Reverse((load, shard)) = &mut *loads.peek_mut()?;
            *load += u128::from(bytes.max(1));
            (*shard == self.index).then_some(place)
        };
        sizes.into_iter().filter_map(place_next).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assignments(count: usize, sizes: &[u64]) -> Vec<Vec<usize>> {
        let assign = |index| Shard { index, count }.assign(sizes.iter().copied().enumerate().collect());
        (0..count).map(assign).collect()
    }

    #[test]
    fn shards_are_even_by_size_and_not_by_number() {
        assert_eq!(assignments(2, &[1, 2, 9, 3, 3]), [vec![2], vec![3, 4, 1, 0]]);
        assert_eq!(assignments(3, &[0, 0]), [vec![0], vec![1], vec![]]);
    }

    #[test]
    fn shards_count_from_zero() {
        assert_eq!("3/4".parse(), Ok(Shard { index: 3, count: 4 }));
        for text in ["4/4", "0/0", "-1/2", "1", "a/b"] {
            assert!(text.parse::<Shard>().is_err(), "{text}");
        }
    }
}
