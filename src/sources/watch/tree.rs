//! The folders of an input: finds them, listens to them and lists them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::events::FolderEvents;
use super::known::FileVersion;
use super::scope::WatchScope;
use crate::formats::FormatFidelity;
use crate::sources::FeedStatusHandle;
use crate::sources::files::is_folder;

pub struct FolderTree {
    pub scope: WatchScope,
    pub events: FolderEvents,
    status: FeedStatusHandle,
    /// By their paths from the root, whose own is empty. All of them were there when last looked for.
    folders: BTreeMap<PathBuf, WatchedFolder>,
    /// The `real` of each.
    places: HashSet<PathBuf>,
}

struct WatchedFolder {
    /// With its links resolved.
    real: PathBuf,
    /// From before it was last listed.
    stamp: FileVersion,
    /// Whether the system has reported changes in it since `stamp`.
    is_heard: bool,
    is_refused: bool,
}

/// Takes an image, relative to the root.
pub type FileVisitor<'a> = dyn FnMut(PathBuf, FormatFidelity) -> Result<()> + 'a;

impl FolderTree {
    pub fn new(scope: WatchScope, events: FolderEvents, status: FeedStatusHandle) -> Self {
        Self { scope, events, status, folders: BTreeMap::new(), places: HashSet::new() }
    }

    pub fn exists(&self) -> bool {
        self.has(Path::new(""))
    }

    pub fn has(&self, folder: &Path) -> bool {
        self.folders.contains_key(folder)
    }

    /// The root, and every other folder that is known.
    pub fn all(&self) -> Vec<PathBuf> {
        if self.exists() { self.folders.keys().cloned().collect() } else { vec![PathBuf::new()] }
    }

    /// The known folders among `folders`, and those inside them.
    pub fn within(&self, folders: &[PathBuf]) -> Vec<PathBuf> {
        let inside = folders.iter().flat_map(|folder| self.inside(folder));
        BTreeSet::from_iter(inside).into_iter().cloned().collect()
    }

    fn inside<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
        let from = self.folders.range(folder.to_owned()..).map(|(path, _)| path);
        from.take_while(move |path| path.starts_with(folder))
    }

    /// The folders whose entries have changed with no word from the system, or the root if it is missing.
    pub fn changed(&mut self) -> Vec<PathBuf> {
        if !self.exists() {
            return self.all();
        }
        let mut changed = Vec::new();
        for (path, folder) in &mut self.folders {
            let stamp = FileVersion::at(&self.scope.root.join(path));
            if std::mem::take(&mut folder.is_heard) && stamp != FileVersion::of(None) {
                folder.stamp = stamp;
            } else if stamp != folder.stamp {
                changed.push(path.clone());
            }
        }
        changed
    }

    /// Notes an event about `path`, and gives it relative to the root if it concerns the input.
    pub fn hear<'a>(&mut self, path: &'a Path) -> Option<&'a Path> {
        let path = path.strip_prefix(&self.scope.root).ok()?;
        if let Some(parent) = path.parent() {
            self.folders.get_mut(parent)?.is_heard = true;
        }
        Some(path)
    }

    /// Visits the images in `folders`, and in the subfolders that are new. Parents must come first.
    pub fn list(&mut self, folders: &[PathBuf], visit: &mut FileVisitor) -> Result<()> {
        let mut waiting: Vec<PathBuf> = folders.iter().rev().cloned().collect();
        while let Some(folder) = waiting.pop() {
            let Some(entries) = self.enter(&folder) else { continue };
            let mut subfolders = Vec::new();
            // A listing that breaks off is made up for by the next.
            for entry in entries.map_while(Result::ok) {
                let path = folder.join(entry.file_name());
                if is_folder(&entry) {
                    subfolders.extend(Some(path).filter(|path| !self.has(path)));
                } else if let Some(grade) = self.scope.grade(&path) {
                    visit(path, grade)?;
                }
            }
            // Of two links to one folder, the same must win after every start.
            subfolders.sort_by(|a, b| b.cmp(a));
            waiting.extend(subfolders);
        }
        Ok(())
    }

    /// The entries of a folder, if it is there and belongs to the input.
    fn enter(&mut self, folder: &Path) -> Option<fs::ReadDir> {
        let path = self.scope.root.join(folder);
        let entries = match self.register(folder, &path) {
            Ok(false) => return None,
            Ok(true) => fs::read_dir(&path),
            Err(error) => Err(error),
        };
        let is_gone =
            |error: &io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
        let is_root = folder.as_os_str().is_empty();
        if entries.as_ref().is_err_and(|error| is_root || is_gone(error)) {
            self.forget(folder);
        }
        match entries.with_context(|| format!("can't list {}", path.components().as_path().display())) {
            Ok(entries) if is_root => {
                self.status.connect(&self.scope.root.to_string_lossy());
                return Some(entries);
            }
            Ok(entries) => return Some(entries),
            Err(error) if is_root => self.status.fail(&error),
            Err(error) if !std::mem::replace(&mut self.folders.get_mut(folder)?.is_refused, true) => {
                tracing::warn!("{error:#}");
            }
            Err(_) => {}
        }
        None
    }

    /// Listens to a folder, which must come before listing it, and tells whether it belongs to the input.
    fn register(&mut self, folder: &Path, path: &Path) -> io::Result<bool> {
        let real = path.canonicalize()?;
        if self.folders.get(folder).is_none_or(|known| known.real != real) {
            self.forget(folder);
            if !self.admits(folder, &real) {
                return Ok(false);
            }
            self.places.insert(real.clone());
        }
        self.events.listen(path);
        let is_refused = self.folders.get(folder).is_some_and(|known| known.is_refused);
        self.folders.insert(
            folder.into(),
            WatchedFolder { real, stamp: FileVersion::at(path), is_heard: false, is_refused },
        );
        Ok(true)
    }

    fn admits(&self, folder: &Path, real: &Path) -> bool {
        let Some(parent) = folder.parent() else { return true };
        let Some((root, parent)) = self.folders.get(Path::new("")).zip(self.folders.get(parent)) else {
            return false;
        };
        let is_link = parent.real.join(folder.file_name().unwrap_or_default()) != real;
        // Such a link is a loop, or a second name for files that have one.
        let leads_back = is_link && (real.starts_with(&root.real) || root.real.starts_with(real));
        self.scope.may_enter(folder)
            && !leads_back
            && !self.places.contains(real)
            && !self.scope.is_output(real, &root.real)
    }

    /// Drops a folder and those in it.
    fn forget(&mut self, folder: &Path) {
        for path in Vec::from_iter(self.inside(folder).cloned()) {
            self.events.ignore(&self.scope.root.join(&path));
            self.folders.remove(&path).map(|folder| self.places.remove(&folder.real));
        }
    }
}
