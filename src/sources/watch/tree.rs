//! The folders of a watched input: which belong to it, and how they are found, watched and listed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};

use super::events::FolderEvents;
use super::version::FileVersion;
use crate::formats::{FormatFidelity, split_image_name};
use crate::sources::feed::FeedStatusHandle;
use crate::sources::selection::{canonical_path, is_folder, is_glob, is_hidden};

/// Which folders and files belong to an input, whether or not they exist yet.
pub struct WatchScope {
    /// The folder that files are named from. It is absolute.
    pub root: PathBuf,
    /// The same for every spelling of the input.
    pub identity: String,
    glob: Option<GlobPattern>,
    /// The output folder, with its links resolved.
    output: PathBuf,
}

struct GlobPattern {
    files: Pattern,
    /// For the folders at each depth, down to the files or to a `**`.
    folders: Vec<Pattern>,
    is_deep: bool,
}

impl WatchScope {
    /// A folder with its subfolders, a glob, or one file. A path that exists is never a glob.
    pub fn new(input: &Path, output: &Path) -> Result<Self> {
        let input = path::absolute(input).with_context(|| format!("can't follow {}", input.display()))?;
        let existing = input.ancestors().find(|folder| folder.is_dir()).unwrap_or(&input);
        let is_literal = |path: &&Path| !path.is_file() && !path.strip_prefix(existing).is_ok_and(is_glob);
        let root = input.ancestors().find(is_literal).unwrap_or(existing);
        let rest = input.strip_prefix(root)?;
        let glob = match &*rest.to_string_lossy() {
            "" => None,
            name if input.is_file() => Some(GlobPattern::new(&Pattern::escape(name))?),
            pattern => {
                Some(GlobPattern::new(pattern).with_context(|| format!("can't expand {}", input.display()))?)
            }
        };
        let output = canonical_path(output);
        ensure!(
            canonical_path(root) != output,
            "the output folder is the watched folder, {}; choose another, which may lie inside it",
            root.display()
        );
        // The last part stays as it is, since it may be a link that leads to another folder each night.
        let canonical =
            root.parent().zip(root.file_name()).map(|(parent, name)| canonical_path(parent).join(name));
        let identity = canonical.unwrap_or_else(|| canonical_path(root)).to_string_lossy().into_owned();
        Ok(Self { root: root.into(), identity, glob, output })
    }

    /// The fidelity of `file`, if it is an image of the input. It must be relative, and in one of its folders.
    pub fn fidelity(&self, file: &Path) -> Option<FormatFidelity> {
        let name = file.file_name()?.to_string_lossy();
        let (stem, fidelity) = split_image_name(&name)?;
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let matches = self.glob.as_ref().is_none_or(|glob| glob.files.matches_path_with(file, options));
        (matches && !is_temporary(stem) && !is_hidden(file)).then_some(fidelity)
    }

    /// Whether a folder may hold files of the input. It must be relative, and its parent must belong.
    pub fn may_enter(&self, folder: &Path) -> bool {
        let Some(name) = folder.file_name() else { return true };
        let matches = |glob: &GlobPattern| match glob.folders.get(folder.components().count() - 1) {
            Some(pattern) => pattern.matches_path(name.as_ref()),
            None => glob.is_deep,
        };
        !is_temporary(&name.to_string_lossy()) && !is_hidden(folder) && self.glob.as_ref().is_none_or(matches)
    }

    /// Whether a folder holds results. Both paths have their links resolved.
    pub fn is_output(&self, folder: &Path, root: &Path) -> bool {
        // The input itself may lie in the output folder.
        folder.starts_with(&self.output) && !(root.starts_with(&self.output) && folder.starts_with(root))
    }
}

impl GlobPattern {
    fn new(pattern: &str) -> Result<Self> {
        let parts: Vec<&str> = pattern.split(path::is_separator).collect();
        let depth = parts.iter().position(|&part| part == "**");
        let folders = parts[..depth.unwrap_or(parts.len() - 1)].iter().map(|part| Pattern::new(part));
        Ok(Self {
            files: Pattern::new(pattern)?,
            folders: folders.collect::<Result<_, _>>()?,
            is_deep: depth.is_some(),
        })
    }
}

/// Whether a name is one that programs give a file or a folder until it is complete.
fn is_temporary(name: &str) -> bool {
    let name = name.to_lowercase();
    ["~", "tmp"].iter().any(|start| name.starts_with(start))
        || [".tmp", ".temp", ".part", ".partial"].iter().any(|end| name.ends_with(end))
}

/// The folders of an input that exist now.
pub struct FolderTree {
    pub scope: WatchScope,
    pub events: FolderEvents,
    status: FeedStatusHandle,
    /// By their paths from the root, whose own is empty. All of them were there when last looked for.
    folders: BTreeMap<PathBuf, WatchedFolder>,
    /// The `resolved` path of each, so that no folder is entered by two links.
    resolved_paths: HashSet<PathBuf>,
}

struct WatchedFolder {
    /// Its path, with links resolved.
    resolved: PathBuf,
    /// Its version from before it was last listed.
    version: FileVersion,
    /// Whether the system has reported changes in it since `version`.
    has_events: bool,
    /// Whether a failure to list it has been logged.
    has_warned: bool,
}

impl FolderTree {
    pub fn new(scope: WatchScope, events: FolderEvents, status: FeedStatusHandle) -> Self {
        Self { scope, events, status, folders: BTreeMap::new(), resolved_paths: HashSet::new() }
    }

    pub fn exists(&self) -> bool {
        self.contains(Path::new(""))
    }

    pub fn contains(&self, folder: &Path) -> bool {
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

    /// The folders whose entries have changed without an event, or the root if it is missing.
    pub fn changed(&mut self) -> Vec<PathBuf> {
        if !self.exists() {
            return self.all();
        }
        let mut changed = Vec::new();
        for (path, folder) in &mut self.folders {
            let version = FileVersion::at(&self.scope.root.join(path));
            if std::mem::take(&mut folder.has_events) && version != FileVersion::MISSING {
                folder.version = version;
            } else if version != folder.version {
                changed.push(path.clone());
            }
        }
        changed
    }

    /// Records an event about `path`, and gives it relative to the root if it concerns the input.
    pub fn on_event<'a>(&mut self, path: &'a Path) -> Option<&'a Path> {
        let path = path.strip_prefix(&self.scope.root).ok()?;
        if let Some(parent) = path.parent() {
            self.folders.get_mut(parent)?.has_events = true;
        }
        Some(path)
    }

    /// Visits the images in `folders` and in new subfolders, by relative path. Parents must come first.
    pub fn list(&mut self, folders: &[PathBuf], mut visit: impl FnMut(PathBuf, FormatFidelity)) {
        let mut waiting: Vec<PathBuf> = folders.iter().rev().cloned().collect();
        while let Some(folder) = waiting.pop() {
            let Some(entries) = self.enter(&folder) else { continue };
            let mut subfolders = Vec::new();
            // A listing that breaks off is made up for by the next.
            for entry in entries.map_while(Result::ok) {
                let path = folder.join(entry.file_name());
                if is_folder(&entry) {
                    subfolders.extend(Some(path).filter(|path| !self.contains(path)));
                } else if let Some(fidelity) = self.scope.fidelity(&path) {
                    visit(path, fidelity);
                }
            }
            // Of two links to one folder, the same must win after every start.
            subfolders.sort_by(|a, b| b.cmp(a));
            waiting.extend(subfolders);
        }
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
            Err(error) if !std::mem::replace(&mut self.folders.get_mut(folder)?.has_warned, true) => {
                tracing::warn!("{error:#}");
            }
            Err(_) => {}
        }
        None
    }

    /// Watches a folder, which must come before listing it, and tells whether it belongs to the input.
    fn register(&mut self, folder: &Path, path: &Path) -> io::Result<bool> {
        let resolved = path.canonicalize()?;
        if self.folders.get(folder).is_none_or(|known| known.resolved != resolved) {
            self.forget(folder);
            if !self.admits(folder, &resolved) {
                return Ok(false);
            }
            self.resolved_paths.insert(resolved.clone());
        }
        self.events.watch(path);
        let has_warned = self.folders.get(folder).is_some_and(|known| known.has_warned);
        self.folders.insert(
            folder.into(),
            WatchedFolder { resolved, version: FileVersion::at(path), has_events: false, has_warned },
        );
        Ok(true)
    }

    fn admits(&self, folder: &Path, resolved: &Path) -> bool {
        let Some(parent) = folder.parent() else { return true };
        let Some((root, parent)) = self.folders.get(Path::new("")).zip(self.folders.get(parent)) else {
            return false;
        };
        let is_link = parent.resolved.join(folder.file_name().unwrap_or_default()) != resolved;
        // Such a link is a loop, or a second name for files that have one.
        let leads_back =
            is_link && (resolved.starts_with(&root.resolved) || root.resolved.starts_with(resolved));
        self.scope.may_enter(folder)
            && !leads_back
            && !self.resolved_paths.contains(resolved)
            && !self.scope.is_output(resolved, &root.resolved)
    }

    /// Drops a folder and those in it.
    fn forget(&mut self, folder: &Path) {
        for path in Vec::from_iter(self.inside(folder).cloned()) {
            self.events.unwatch(&self.scope.root.join(&path));
            self.folders.remove(&path).map(|folder| self.resolved_paths.remove(&folder.resolved));
        }
    }
}
