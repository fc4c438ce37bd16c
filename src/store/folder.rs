//! The output folder and its lock. Nothing outside its [`manifest`] is ever removed or replaced.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};

pub use crate::core::files::{BOOKKEEPING, CannotWrite, cannot_write, partial_of, remove, write_whole};
use crate::store::manifest;

/// The subfolder for images.
pub const FRAMES: &str = "frames";
/// How the names of checkpoints start.
pub const CHECKPOINT: &str = "skysift.checkpoint";

/// A folder that no other skysift writes to, while any clone of this lives.
///
/// Names are relative to it, with forward slashes.
#[derive(Clone)]
pub struct OutputFolder(Arc<FolderLock>);

struct FolderLock {
    path: PathBuf,
    ledger: File,
}

impl OutputFolder {
    /// Makes the folder if need be, and locks it.
    pub fn lock(path: &Path) -> Result<Self> {
        let failure = || format!("can't use {} as the output folder", path.display());
        ensure!(!path.as_os_str().is_empty(), "the output folder's name is empty");
        ensure!(!path.is_file(), "{}: it is a file", failure());
        fs::create_dir_all(path).with_context(failure)?;
        let ledger = File::options()
            .append(true)
            .create(true)
            .open(path.join(manifest::NAME))
            .with_context(failure)?;
        match ledger.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!("another skysift is writing to {}", path.display()),
            // Some cluster file systems are mounted without locks.
            Err(TryLockError::Error(error)) => {
                tracing::warn!("can't lock {} against a second skysift: {error}", path.display());
            }
        }
        Ok(Self(Arc::new(FolderLock { path: path.to_owned(), ledger })))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Where a file in it is.
    pub fn path_of(&self, name: &str) -> PathBuf {
        self.0.path.join(name)
    }

    /// Whether it holds nothing but bookkeeping.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.names()?.iter().all(|name| name.starts_with(BOOKKEEPING)))
    }

    /// What lies directly in it.
    pub fn names(&self) -> Result<Vec<String>> {
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        let names = fs::read_dir(self.path()).and_then(|entries| entries.map(name).collect());
        names.with_context(|| format!("can't list {}", self.path().display()))
    }

    /// Fails if there is something at `name` that skysift did not write.
    pub fn ensure_ours(&self, name: &str) -> Result<()> {
        let path = self.path_of(name);
        let is_ours = path.symlink_metadata().is_err() || self.entries(0)?.any(|entry| entry.name == name);
        if is_ours { Ok(()) } else { Err(in_the_way(&path)) }
    }

    /// Reserves `name` for a file, and returns its path.
    pub fn claim(&self, name: &str) -> Result<PathBuf> {
        self.ensure_ours(name)?;
        let path = self.path_of(name);
        if path.symlink_metadata().is_err() {
            self.own(name)?;
        }
        Ok(path)
    }

    /// Writes a file so that it is whole, old or new, at every moment.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        write_whole(&self.claim(name)?, |file| Ok(file.write_all(bytes)?))
    }

    pub fn entries(&self, start: u64) -> Result<impl Iterator<Item = manifest::ManifestEntry> + use<>> {
        manifest::entries(self.path(), start).with_context(|| format!("can't read {}", self.path().display()))
    }

    /// Removes the files that were claimed since the ledger was `length` long, and says if any was `spared`.
    pub fn remove_since(&self, length: u64, spared: impl Fn(&str) -> bool) -> Result<bool> {
        let mut has_spared = false;
        for entry in self.entries(length)? {
            let path = self.path_of(&entry.name);
            remove(&partial_of(&path))?;
            if spared(&entry.name) && path.exists() {
                has_spared = true;
            } else {
                remove(&path)?;
            }
        }
        // It stays if there is something in it.
        let _ = fs::remove_dir(self.path_of(FRAMES));
        Ok(has_spared)
    }

    /// Stops counting the files that were claimed since then as skysift's.
    pub fn disown(&self, length: u64) -> Result<()> {
        self.0.ledger.set_len(length).with_context(|| cannot_write(&self.path_of(manifest::NAME)))
    }

    /// Enters a name in the ledger, whether or not its file is there.
    pub fn own(&self, name: &str) -> Result<()> {
        manifest::enter(&self.0.ledger, name).with_context(|| cannot_write(&self.path_of(manifest::NAME)))
    }

    /// Removes the files whose names start with `prefix`, but never the ledger.
    pub fn remove_all(&self, prefix: &str) -> Result<()> {
        let names =
            self.names()?.into_iter().filter(|name| name.starts_with(prefix) && name != manifest::NAME);
        names.map(|name| self.path_of(&name)).try_for_each(|path| remove(&path))
    }
}

impl Drop for FolderLock {
    /// Leaves no trace in a folder that was refused.
    fn drop(&mut self) {
        if self.ledger.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            let _ = fs::remove_file(self.path.join(manifest::NAME));
        }
    }
}

/// Fails if results in `output` would land on or among `inputs`, through links too.
pub fn keep_apart(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    // `new/..` can't be resolved until `new` exists.
    if output.components().any(|part| part == Component::ParentDir) {
        let _ = fs::create_dir_all(output);
    }
    let written: Vec<PathBuf> =
        [output, &output.join(FRAMES)].iter().filter_map(|folder| folder.canonicalize().ok()).collect();
    if written.is_empty() {
        return Ok(());
    }
    for input in inputs {
        let as_listed = std::path::absolute(input).ok().and_then(|path| path.parent()?.canonicalize().ok());
        let as_stored = input.canonicalize().ok().and_then(|path| path.parent().map(Path::to_owned));
        if let Some(shared) = [as_listed, as_stored].iter().flatten().find(|folder| written.contains(folder))
        {
            bail!(
                "results would land among the input files in {}; choose another output folder",
                shared.display()
            );
        }
    }
    Ok(())
}

/// The refusal to replace somebody else's file.
pub fn in_the_way(path: &Path) -> anyhow::Error {
    anyhow!(
        "{} is in the way, and skysift has no record of writing it; move it, or choose another output folder",
        path.display()
    )
}
