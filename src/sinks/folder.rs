//! The output folder: its lock, and the ledger of the files in it that are skysift's.
//!
//! A name enters the ledger before its file is made, so the ledger is complete even after `kill -9`.
//! Nothing outside the ledger is ever removed or replaced.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// The subfolder for images.
pub const FRAMES: &str = "frames";
/// One JSON string per line. It also carries the lock.
const LEDGER: &str = ".skysift-files";
/// A file on its way to replacing another.
const PARTIAL: &str = ".skysift-partial";

/// A folder that no other skysift writes to. Names are relative to it, with forward slashes.
pub struct Folder {
    path: PathBuf,
    ledger: File,
    /// What earlier runs wrote, until it is cleared. This run's names are only on disk.
    inherited: BTreeSet<String>,
}

impl Folder {
    /// Makes the folder if need be, and locks it until this is dropped.
    pub fn lock(path: &Path) -> Result<Self> {
        let failure = || format!("can't use {} as the output folder", path.display());
        ensure!(!path.as_os_str().is_empty(), "the output folder's name is empty");
        ensure!(!path.is_file(), "{}: it is a file", failure());
        fs::create_dir_all(path).with_context(failure)?;
        let mut ledger = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path.join(LEDGER))
            .with_context(failure)?;
        match ledger.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!("another skysift is writing to {}", path.display()),
            // Some cluster file systems are mounted without locks.
            Err(TryLockError::Error(error)) => {
                tracing::warn!("can't lock {} against a second skysift: {error}", path.display());
            }
        }
        let mut bytes = Vec::new();
        ledger.read_to_end(&mut bytes).with_context(failure)?;
        let names = bytes.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let inherited = names.filter(|name: &String| stays_inside(name)).collect();
        Ok(Self { path: path.to_owned(), ledger, inherited })
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Whether it holds nothing but this module's own bookkeeping.
    pub fn is_empty(&self) -> Result<bool> {
        let mut entries =
            fs::read_dir(&self.path).with_context(|| format!("can't list {}", self.path.display()))?;
        Ok(entries.all(|entry| {
            entry.is_ok_and(|entry| entry.file_name() == LEDGER || entry.file_name() == PARTIAL)
        }))
    }

    /// Stops counting any earlier file as skysift's.
    pub fn disown(&mut self) {
        self.inherited.clear();
    }

    /// Fails if there is something at `name` that no earlier run wrote.
    pub fn ensure_ours(&self, name: &str) -> Result<()> {
        let path = self.path_of(name);
        ensure!(
            self.inherited.contains(name) || path.symlink_metadata().is_err(),
            "{} is in the way, and skysift has no record of writing it; move it, or choose another output folder",
            path.display()
        );
        Ok(())
    }

    /// Removes what earlier runs wrote, and starts the ledger again with `kept`.
    pub fn clear_except(&mut self, kept: &str) -> Result<()> {
        for name in std::mem::take(&mut self.inherited).iter().filter(|name| *name != kept) {
            let path = self.path_of(name);
            remove(&path).with_context(|| format!("can't remove {}", path.display()))?;
        }
        // It stays if the user keeps something in it.
        let _ = fs::remove_dir(self.path_of(FRAMES));
        self.ledger.set_len(0).with_context(|| cannot_write(&self.path_of(LEDGER)))?;
        self.enter(kept)
    }

    /// Reserves `name` for a new file, and returns its path.
    pub fn claim(&mut self, name: &str) -> Result<PathBuf> {
        self.ensure_ours(name)?;
        self.enter(name)?;
        Ok(self.path_of(name))
    }

    /// Writes a file so that it is whole, old or new, at every moment.
    pub fn replace(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.replace_with(name, |file| Ok(file.write_all(bytes)?))
    }

    /// The same, for what `fill` writes into an empty file.
    pub fn replace_with(&mut self, name: &str, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        self.enter(name)?;
        let (partial, path) = (self.path_of(PARTIAL), self.path_of(name));
        let write = || -> Result<()> {
            remove(&partial)?;
            let mut file = File::create_new(&partial)?;
            fill(&mut file)?;
            file.sync_all()?;
            Ok(fs::rename(&partial, &path)?)
        };
        write().inspect_err(|_| drop(remove(&partial))).with_context(|| cannot_write(&path))?;
        // Makes the rename durable where a folder can be synced, which is not everywhere.
        let _ = File::open(&self.path).and_then(|folder| folder.sync_all());
        Ok(())
    }

    fn enter(&mut self, name: &str) -> Result<()> {
        // The newline comes first, so that a line torn by a full disk can't swallow the next.
        let line = format!("\n{}", serde_json::Value::from(name));
        self.ledger.write_all(line.as_bytes()).with_context(|| cannot_write(&self.path_of(LEDGER)))
    }
}

impl Drop for Folder {
    /// Leaves no trace in a folder that was refused.
    fn drop(&mut self) {
        if self.ledger.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            let _ = fs::remove_file(self.path_of(LEDGER));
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

/// The context of a failed write.
pub fn cannot_write(path: &Path) -> String {
    format!("can't write {}", path.display())
}

fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
