//! The output folder, its lock and its manifest. No file outside the manifest is ever removed or replaced.
//!
//! The manifest lists skysift's files in the order that they were made, as one JSON string per line. A name
//! enters it before its file is made, so it is complete even after `kill -9`. It is read from the disk when
//! needed, as a night's images are too many to hold in memory.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;

use crate::core::append_log::AppendLog;
use crate::core::files::{BOOKKEEPING, cannot_write, partial_of, remove, write_whole};
use crate::sinks::{FRAMES_FOLDER, SUBFOLDERS, SinkFolder};

pub const MANIFEST: &str = ".skysift-files";
pub const RUN_FILE: &str = "run.json";
/// How the names of checkpoints start.
pub const CHECKPOINT: &str = "skysift.checkpoint";
/// The progress record: a checkpoint without the stages' state, which keeps up with the rows.
pub const PROGRESS: &str = ".skysift-progress";

/// A folder that no other skysift writes to, while any clone of this lives.
///
/// Names are relative to it, with forward slashes.
#[derive(Clone)]
pub struct OutputFolder(Arc<FolderLock>);

struct FolderLock {
    path: PathBuf,
    /// The lock is on this file.
    manifest: Mutex<AppendLog>,
}

pub struct ManifestEntry {
    pub name: String,
    /// The byte at which the rest of the manifest starts.
    pub end: u64,
}

impl OutputFolder {
    /// Makes the folder if need be, and locks it.
    pub fn lock(path: &Path) -> Result<Self> {
        let failure = || format!("can't use {} as the output folder", path.display());
        ensure!(!path.as_os_str().is_empty(), "the output folder's name is empty");
        ensure!(!path.is_file(), "{}: it is a file", failure());
        fs::create_dir_all(path).with_context(failure)?;
        let file =
            File::options().append(true).create(true).open(path.join(MANIFEST)).with_context(failure)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!("another skysift is writing to {}", path.display()),
            // Some cluster file systems are mounted without locks.
            Err(TryLockError::Error(error)) => {
                tracing::warn!("can't lock {} against a second skysift: {error}", path.display());
            }
        }
        let length = file.metadata().with_context(failure)?.len();
        let manifest = AppendLog::new(path.join(MANIFEST), file, length).into();
        Ok(Self(Arc::new(FolderLock { path: path.to_owned(), manifest })))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.0.path.join(name)
    }

    /// Whether it holds nothing but bookkeeping.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.names()?.iter().all(|name| name.starts_with(BOOKKEEPING)))
    }

    /// What lies directly in it.
    fn names(&self) -> Result<Vec<String>> {
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        let names = fs::read_dir(self.path()).and_then(|entries| entries.map(name).collect());
        names.with_context(|| format!("can't list {}", self.path().display()))
    }

    /// As [`SinkFolder::claim`].
    pub fn claim(&self, name: &str) -> Result<PathBuf> {
        self.ensure_ours(name)?;
        let path = self.path_of(name);
        if path.symlink_metadata().is_err() {
            self.record(name)?;
        }
        Ok(path)
    }

    /// Writes a file so that it is whole, old or new, at every moment.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        write_whole(&self.claim(name)?, |file| Ok(file.write_all(bytes)?))
    }

    pub fn entries(&self, start: u64) -> Result<impl Iterator<Item = ManifestEntry> + use<>> {
        read_manifest(self.path(), start).with_context(|| format!("can't read {}", self.path().display()))
    }

    /// Removes the files that were claimed since the manifest was `length` long, and says if any was `spared`.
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
        self.remove_empty_subfolders();
        Ok(has_spared)
    }

    fn remove_empty_subfolders(&self) {
        SUBFOLDERS.iter().for_each(|name| drop(fs::remove_dir(self.path_of(name))));
    }

    /// Removes all that a run wrote, with its checkpoints and its bookkeeping.
    pub fn clear(&self) -> Result<()> {
        self.remove_all(CHECKPOINT)?;
        self.remove_all(BOOKKEEPING)?;
        self.remove_since(0, |_| false)?;
        self.truncate_manifest(0)
    }

    /// Cuts the manifest back, so that the files claimed since no longer count as skysift's.
    pub fn truncate_manifest(&self, length: u64) -> Result<()> {
        self.0.manifest.lock().truncate(length).with_context(|| cannot_write(&self.path_of(MANIFEST)))
    }

    /// Enters a name in the manifest, whether or not its file is there.
    pub fn record(&self, name: &str) -> Result<()> {
        // The newline comes first, so that a line torn by a crash can't swallow the next.
        let line = format!("\n{}", serde_json::Value::from(name));
        self.0.manifest.lock().append(line.as_bytes()).with_context(|| cannot_write(&self.path_of(MANIFEST)))
    }

    /// Removes the files whose names start with `prefix`, but never the manifest.
    pub fn remove_all(&self, prefix: &str) -> Result<()> {
        let names = self.names()?.into_iter().filter(|name| name.starts_with(prefix) && name != MANIFEST);
        names.map(|name| self.path_of(&name)).try_for_each(|path| remove(&path))
    }
}

impl SinkFolder for OutputFolder {
    fn path(&self) -> &Path {
        &self.0.path
    }

    fn ensure_ours(&self, name: &str) -> Result<()> {
        let path = self.path_of(name);
        let is_ours = path.symlink_metadata().is_err() || self.entries(0)?.any(|entry| entry.name == name);
        if is_ours { Ok(()) } else { Err(in_the_way(&path)) }
    }

    fn claim(&self, name: &str) -> Result<PathBuf> {
        Self::claim(self, name)
    }
}

impl Drop for FolderLock {
    /// Leaves no trace in a folder that was refused.
    fn drop(&mut self) {
        if self.manifest.get_mut().file().metadata().is_ok_and(|metadata| metadata.len() == 0) {
            let _ = fs::remove_file(self.path.join(MANIFEST));
        }
    }
}

/// The entries of the manifest in `folder`, from the byte `start` on.
pub fn read_manifest(folder: &Path, start: u64) -> io::Result<impl Iterator<Item = ManifestEntry> + use<>> {
    let mut file = File::open(folder.join(MANIFEST))?;
    file.seek(SeekFrom::Start(start))?;
    let mut next_line = start;
    Ok(BufReader::new(file).split(b'\n').map_while(Result::ok).filter_map(move |line| {
        let end = next_line + line.len() as u64;
        next_line = end + 1;
        let name: String = serde_json::from_slice(&line).ok()?;
        let stays_inside = Path::new(&name).components().all(|part| matches!(part, Component::Normal(_)));
        stays_inside.then_some(ManifestEntry { name, end })
    }))
}

/// Whether a run has written to `folder`.
pub fn holds_run(folder: &Path) -> bool {
    [RUN_FILE, MANIFEST].iter().all(|name| folder.join(name).exists())
}

/// The files that skysift wrote in `folder`, relative to it.
pub fn written_in(folder: &Path) -> HashSet<String> {
    read_manifest(folder, 0).into_iter().flatten().map(|entry| entry.name).collect()
}

/// Replaces skysift's files in `to` by those in `from`. If that is cut short, a second call completes it.
///
/// `begin` is called once nothing is in the way, and before anything changes.
pub fn move_results(
    from: &OutputFolder,
    to: &OutputFolder,
    begin: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let new: HashSet<String> = from.entries(0)?.map(|entry| entry.name).collect();
    let old: HashSet<String> = to.entries(0)?.map(|entry| entry.name).collect();
    let mut added = new.difference(&old).map(|name| to.path_of(name));
    if let Some(path) = added.find(|path| path.symlink_metadata().is_ok()) {
        return Err(in_the_way(&path));
    }
    begin()?;
    to.remove_all(CHECKPOINT)?;
    new.difference(&old).try_for_each(|name| to.record(name))?;
    for name in new.iter().filter(|name| from.path_of(name).exists()) {
        let path = to.path_of(name);
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        made.and_then(|()| fs::rename(from.path_of(name), &path)).with_context(|| cannot_write(&path))?;
    }
    old.difference(&new).try_for_each(|name| remove(&to.path_of(name)))?;
    to.remove_empty_subfolders();
    write_whole(&to.path_of(MANIFEST), |file| Ok(file.write_all(&fs::read(from.path_of(MANIFEST))?)?))
}

/// Fails if results in `output` would land on or among `inputs`, through links too.
pub fn ensure_apart_from_inputs(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    // `new/..` can't be resolved until `new` exists.
    if output.components().any(|part| part == Component::ParentDir) {
        let _ = fs::create_dir_all(output);
    }
    let folders = [output, &output.join(FRAMES_FOLDER)];
    let written = Vec::from_iter(folders.iter().filter_map(|folder| folder.canonicalize().ok()));
    if written.is_empty() {
        return Ok(());
    }
    for input in inputs {
        let as_listed = std::path::absolute(input).ok().and_then(|path| path.parent()?.canonicalize().ok());
        let as_stored = input.canonicalize().ok().and_then(|path| path.parent().map(Path::to_owned));
        let shared = [as_listed, as_stored].into_iter().flatten().find(|folder| written.contains(folder));
        if let Some(shared) = shared.as_deref().map(Path::display) {
            bail!("results would land among the input files in {shared}; choose another output folder");
        }
    }
    Ok(())
}

/// The refusal to replace somebody else's file.
fn in_the_way(path: &Path) -> anyhow::Error {
    anyhow!(
        "{} is in the way, and skysift has no record of writing it; move it, or choose another output folder",
        path.display()
    )
}
