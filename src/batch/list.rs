//! The list of a batch's sequences, which its shards and `merge` share.
//!
//! It is frozen from the first shard's start until a merge finds no sequence missing. No lock is needed, as
//! cluster file systems may have none: of the shards that start together, the first to link its file wins.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::shelf::SequenceFiles;
use super::stamp::FileDigest;
use super::store::BatchFolder;
use crate::store::folder::{cannot_write, remove};

const LATEST: &str = "list";
const FROZEN: &str = "frozen-list";

/// What was in the archive at one moment.
#[derive(Serialize, Deserialize)]
pub struct SequenceList {
    /// Canonical.
    pub archive: OsString,
    /// The pipeline's name.
    pub pipeline: String,
    /// Of the pipeline's options and skysift's version.
    pub recipe: FileDigest,
    /// In the natural order of their names.
    pub entries: Vec<SequenceListEntry>,
    /// The folders that could not be listed, each with the cause.
    pub unreadable: Vec<(OsString, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct SequenceListEntry {
    pub sequence: SequenceFiles,
    /// Of its folder, if the next listing may rely on that.
    pub shelf: Option<FileDigest>,
    /// Of all that its results depend on.
    pub stamp: FileDigest,
    /// Whether it had such results when it was listed.
    pub was_finished: bool,
}

impl SequenceList {
    /// The frozen list, if there is one.
    pub fn frozen(store: &BatchFolder) -> Result<Option<Self>> {
        Self::read(&store.bookkeeping(FROZEN))
    }

    /// The frozen list, or else the last that was made.
    pub fn latest(store: &BatchFolder) -> Result<Option<Self>> {
        Self::frozen(store)?.map_or_else(|| Self::read(&store.bookkeeping(LATEST)), |list| Ok(Some(list)))
    }

    /// Makes it the latest, with none frozen.
    pub fn save(&self, store: &BatchFolder) -> Result<()> {
        self.write(store.bookkeeping(LATEST), |file, path| file.persist(path))?;
        remove(&store.bookkeeping(FROZEN))
    }

    /// Makes it the frozen one.
    pub fn freeze(&self, store: &BatchFolder) -> Result<()> {
        self.write(store.bookkeeping(FROZEN), |file, path| file.persist(path))
    }

    /// Freezes it unless another shard was quicker, and gives the one that is frozen.
    pub fn freeze_first(self, store: &BatchFolder) -> Result<Self> {
        match self.write(store.bookkeeping(FROZEN), |file, path| file.persist_noclobber(path)) {
            Ok(()) => Ok(self),
            Err(cause) => Self::frozen(store)?.ok_or(cause),
        }
    }

    /// Lets the next shard list the archive again.
    pub fn thaw(store: &BatchFolder) -> Result<()> {
        let latest = store.bookkeeping(LATEST);
        match fs::rename(store.bookkeeping(FROZEN), &latest) {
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
        name: impl FnOnce(NamedTempFile, &Path) -> Result<File, tempfile::PersistError>,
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
            name(file, &path)?;
            Ok(())
        };
        write().with_context(|| cannot_write(&path))
    }
}
