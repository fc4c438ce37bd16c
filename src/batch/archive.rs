//! Walks the folders of an archive, and finds the sequences in each.

use std::collections::{HashSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::{fs, io};

use jiff::Timestamp;
use rayon::prelude::*;
use tracing::{debug, info, warn};

use super::fields::group_by_field;
use super::list::SequenceFiles;
use crate::core::digest::FileDigest;
use crate::formats::{FormatFidelity, ImageFile, Pointing, is_calibration_word, split_image_name};
use crate::sinks::SUBFOLDERS;
use crate::sources::{
    self, is_folder, is_hidden, is_named_as_calibration, natural_order, partition_frames, time_order,
    unused_name,
};
use crate::store::{holds_run, written_in};

/// What file systems and network stores keep for themselves.
const NOT_DATA: [&str; 5] = ["lost+found", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information"];
/// The results of frames that lie directly in the archive go here, as the merged files take their place.
const TOP_LEVEL: &str = "top-level";

/// What lies directly in a folder, in natural order. Hidden names and skysift's results are left out.
#[derive(Default)]
pub struct FolderListing {
    files: Vec<OsString>,
    folders: Vec<OsString>,
}

/// Gives each folder's path, relative to the archive, with its contents.
pub struct FolderWalk<'a> {
    archive: &'a Path,
    output: &'a Path,
    waiting: Vec<PathBuf>,
    /// Links wait until last, so that a folder goes by its own name if it has one in the archive.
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
        let contents = list_folder(&path, &self.output.join(folder))?;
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
fn list_folder(folder: &Path, mirror: &Path) -> io::Result<FolderListing> {
    let results = if holds_run(folder) { written_in(folder) } else { HashSet::new() };
    let is_in_use = |subfolder: &&str| results.iter().any(|name| Path::new(name).starts_with(subfolder));
    let subfolders = Vec::from_iter(SUBFOLDERS.into_iter().filter(is_in_use));
    let is_other =
        |name: &str| NOT_DATA.contains(&name) || results.contains(name) || subfolders.contains(&name);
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

/// A folder's images, before any is opened.
pub struct FolderImages<'a> {
    archive: &'a Path,
    folder: &'a Path,
    subfolders: Vec<OsString>,
    images: Vec<ImageEntry>,
}

struct ImageEntry {
    name: OsString,
    digest: FileDigest,
    bytes: u64,
}

/// What a file is to its folder.
#[derive(PartialEq)]
enum FileRole {
    /// A video, a SER file or a cube.
    Sequence,
    /// One frame, or the few seconds of an FF file.
    Frame(Pointing),
    /// A dark, a flat or a bias.
    Calibration,
    /// Several such frames in one file.
    CalibrationSet,
    Unreadable,
}

impl<'a> FolderImages<'a> {
    /// Takes the files that `run` would read, and the videos that it would pass over, except a meteor station's
    /// time-lapses.
    pub fn new(contents: FolderListing, archive: &'a Path, folder: &'a Path) -> Self {
        let (mut names, others) = partition_frames(contents.files.into_iter().map(PathBuf::from).collect());
        if !names.iter().any(|name| is_packed(name.as_ref())) {
            names.extend(others.into_iter().filter(|name| is_video(name.as_ref())));
        }
        let path = archive.join(folder);
        let images = names.into_par_iter().map(|name| {
            let (digest, bytes) = FileDigest::of_file(&path.join(&name));
            ImageEntry { name: name.into(), digest, bytes }
        });
        Self { archive, folder, subfolders: contents.folders, images: images.collect() }
    }

    /// The digest of all that the sequences depend on, where `reading` stands for the way that files are read.
    pub fn digest(&self, reading: FileDigest) -> FileDigest {
        let names = self.subfolders.iter().map(OsString::as_os_str).chain([self.folder.as_os_str()]);
        let names = names.map(|name| FileDigest::of(name.as_encoded_bytes()));
        self.images.iter().map(|image| image.digest).chain(names).chain([reading]).collect()
    }

    /// Reads the headers, and gives the sequences and whether all could be read. If not, the answer may be
    /// different next time.
    pub fn sequences(&self, source: &sources::Config) -> (Vec<SequenceFiles>, bool) {
        let (roles, times): (Vec<FileRole>, Vec<_>) =
            self.images.par_iter().map(|image| self.role_and_time(&image.name, source)).unzip();
        let (mut sequences, mut frames) = (Vec::new(), Vec::new());
        for ((image, role), time) in self.images.iter().zip(&roles).zip(times) {
            match role {
                FileRole::Sequence => sequences.push(self.sequence(self.folder.join(&image.name), &[image])),
                FileRole::Frame(pointing) => frames.push(((image, Some(pointing)), time)),
                // They stay among the frames, so that the tables are those of `run`.
                FileRole::Calibration | FileRole::Unreadable => frames.push(((image, None), time)),
                FileRole::CalibrationSet => {}
            }
        }
        let has_lights = roles.iter().any(|role| matches!(role, FileRole::Frame(_)));
        let has_unreadable = roles.contains(&FileRole::Unreadable);
        if has_lights || (has_unreadable && !roles.contains(&FileRole::Calibration)) {
            let (frames, times): (Vec<_>, Vec<_>) = frames.into_iter().unzip();
            let names = Vec::from_iter(frames.iter().map(|(image, _)| PathBuf::from(&image.name)));
            let path = self.archive.join(self.folder);
            let mut order = time_order(&path, &names, &times, source);
            let ordered = order.iter().map(|&place| names[place].clone()).collect();
            let copies = HashSet::<PathBuf>::from_iter(sources::partition_copies(&path, ordered, source).1);
            order.retain(|&place| !copies.contains(&names[place]));
            sequences.extend(self.fields(&Vec::from_iter(order.into_iter().map(|place| frames[place]))));
        }
        if sequences.is_empty() && !roles.is_empty() {
            info!(
                "passing over {}, taken for darks, flats or biases",
                self.archive.join(self.folder).display()
            );
        }
        (sequences, !has_unreadable)
    }

    fn role_and_time(&self, name: &OsStr, source: &sources::Config) -> (FileRole, Option<Timestamp>) {
        let path = self.archive.join(self.folder).join(name);
        let is_ser = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("ser"));
        let is_movie = is_ser || is_video(name);
        // A movie's header would add nothing, and opening a video decodes part of it.
        let file = if is_movie { None } else { ImageFile::open(&path, &source.options()).ok() };
        let is_sequence =
            is_movie || !is_packed(name) && file.as_ref().is_some_and(|file| file.frames() != Some(1));
        let by_name = || {
            let folder = self.folder.file_name().and_then(OsStr::to_str);
            is_named_as_calibration(&path) || folder.is_some_and(is_calibration_word)
        };
        let is_calibration = source.lights_only
            && file.as_ref().and_then(|file| file.is_calibration()).unwrap_or_else(by_name);
        let time = file.as_ref().and_then(|file| file.first_timing().middle());
        let role = match (is_calibration, is_sequence) {
            (true, true) => FileRole::CalibrationSet,
            (true, false) => FileRole::Calibration,
            (false, true) => FileRole::Sequence,
            (false, false) => file.map_or(FileRole::Unreadable, |file| FileRole::Frame(file.pointing())),
        };
        (role, time)
    }

    /// One field takes the folder's name. Several each get a name of their own in it.
    fn fields(&self, frames: &[(&ImageEntry, Option<&Pointing>)]) -> Vec<SequenceFiles> {
        let (images, pointings): (Vec<_>, Vec<_>) = frames.iter().copied().unzip();
        let fields = group_by_field(&pointings);
        let neighbours = self.subfolders.iter().chain(self.images.iter().map(|image| &image.name));
        let mut taken: HashSet<String> =
            neighbours.map(|name| name.to_string_lossy().to_lowercase()).collect();
        let mut own_name = |wanted: &str| {
            let name = unused_name(wanted, |name| taken.contains(name));
            taken.insert(name.to_lowercase());
            self.folder.join(name)
        };
        if fields.len() <= 1 {
            let name =
                if self.folder.as_os_str().is_empty() { own_name(TOP_LEVEL) } else { self.folder.into() };
            return vec![self.sequence(name, &images)];
        }
        let sequences = fields.iter().map(|field| {
            let members = Vec::from_iter(field.members.iter().map(|&member| images[member]));
            self.sequence(own_name(&field.name()), &members)
        });
        sequences.collect()
    }

    fn sequence(&self, name: PathBuf, images: &[&ImageEntry]) -> SequenceFiles {
        SequenceFiles {
            name: name.into(),
            folder: self.folder.into(),
            files: images.iter().map(|image| image.name.clone()).collect(),
            bytes: images.iter().map(|image| image.bytes).sum(),
            input: images.iter().map(|image| image.digest).collect(),
        }
    }
}

fn is_packed(name: &OsStr) -> bool {
    matches!(split_image_name(&name.to_string_lossy()), Some((_, FormatFidelity::Packed)))
}

fn is_video(name: &OsStr) -> bool {
    matches!(split_image_name(&name.to_string_lossy()), Some((_, FormatFidelity::Video)))
}
