//! The folders of an archive, each once.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tracing::{debug, warn};

use crate::formats::split_image_name;
use crate::sources::{is_folder, is_hidden, natural_order};
use crate::store::folder::FRAMES;
use crate::store::handover::{holds_run, written_in};

/// What file systems and network stores keep for themselves.
const NOT_DATA: [&str; 5] = ["lost+found", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information"];

/// What lies directly in a folder, in natural order. Hidden names and skysift's results are left out.
#[derive(Default)]
pub struct FolderListing {
    pub files: Vec<OsString>,
    pub folders: Vec<OsString>,
}

/// Gives each folder's path, relative to the archive, with its contents.
pub struct FolderWalk<'a> {
    archive: &'a Path,
    output: &'a Path,
    waiting: Vec<PathBuf>,
    /// They wait until last, so that a folder goes by its own name if it has one in the archive.
    links: VecDeque<PathBuf>,
    visited: HashSet<PathBuf>,
}

impl<'a> FolderWalk<'a> {
    /// Both paths are canonical. Nothing in `output` is visited, unless it is in the archive itself.
    pub fn new(archive: &'a Path, output: &'a Path) -> Self {
        // A link to a folder above the archive is a loop too.
        let visited = archive.ancestors().skip(1).map(Path::to_owned).collect();
        Self { archive, output, waiting: vec![PathBuf::new()], links: VecDeque::new(), visited }
    }

    fn visit(&mut self, folder: &Path) -> io::Result<Option<FolderListing>> {
        let path = self.archive.join(folder).canonicalize()?;
        let is_in_both = path.starts_with(self.archive) && self.archive.starts_with(self.output);
        if (path.starts_with(self.output) && !is_in_both) || !self.visited.insert(path.clone()) {
            debug!("passing over {}, which is {}", folder.display(), path.display());
            return Ok(None);
        }
        let contents = read(&path, &self.output.join(folder))?;
        let subfolders = contents.folders.iter().map(|name| folder.join(name));
        let (links, own): (Vec<_>, Vec<_>) = subfolders.partition(|sub| self.archive.join(sub).is_symlink());
        self.waiting.extend(own.into_iter().rev());
        self.links.extend(links);
        Ok(Some(contents))
    }
}

impl Iterator for FolderWalk<'_> {
    type Item = (PathBuf, io::Result<FolderListing>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let folder = self.waiting.pop().or_else(|| self.links.pop_front())?;
            if let Some(contents) = self.visit(&folder).transpose() {
                return Some((folder, contents));
            }
        }
    }
}

/// `mirror` is where the folder's results go.
fn read(folder: &Path, mirror: &Path) -> io::Result<FolderListing> {
    let results = if holds_run(folder) { written_in(folder) } else { HashSet::new() };
    let has_frames = results.iter().any(|name| Path::new(name).starts_with(FRAMES));
    let is_other =
        |name: &str| NOT_DATA.contains(&name) || results.contains(name) || (has_frames && name == FRAMES);
    let mut contents = FolderListing::default();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if is_hidden(name.as_ref()) || name.to_str().is_some_and(is_other) {
            continue;
        }
        let is_dangling = entry.file_type().is_ok_and(|kind| kind.is_symlink()) && !entry.path().exists();
        if is_dangling {
            warn!("the link {} leads nowhere", entry.path().display());
        }
        // Its results must not drop out of the merge unnoticed because a disk is not mounted.
        let was_folder =
            is_dangling && split_image_name(&name.to_string_lossy()).is_none() && mirror.join(&name).is_dir();
        if was_folder || is_folder(&entry) { &mut contents.folders } else { &mut contents.files }.push(name);
    }
    for names in [&mut contents.files, &mut contents.folders] {
        names.sort_by(|a, b| natural_order(a.as_ref(), b.as_ref()));
    }
    Ok(contents)
}
