//! The sequences in one folder of an archive.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use tracing::info;

use super::fields::sort_apart;
use super::stamp::FileDigest;
use super::walk::FolderListing;
use crate::formats::{FormatFidelity, ImageFile, Pointing, names_calibration, split_image_name};
use crate::sources::{self, is_named_as_calibration, split_off_others, unused};

/// The results of frames that lie directly in the archive go here, as the merged files take their place.
const TOP_LEVEL: &str = "top-level";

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

/// A folder's sequences, which hold for as long as its stamp does.
#[derive(Clone, Serialize, Deserialize)]
pub struct FolderIndex {
    /// `None` if a header could not be read, which may be different next time.
    pub stamp: Option<FileDigest>,
    pub sequences: Vec<SequenceFiles>,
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
    stamp: FileDigest,
    bytes: u64,
}

/// What a file is to its folder.
#[derive(PartialEq)]
enum FileRole {
    /// A video, a SER file or a cube.
    Sequence,
    Frame(Pointing),
    /// A dark, a flat or a bias.
    Calibration,
    /// Or several frames of those.
    CalibrationSet,
    Unreadable,
}

impl<'a> FolderImages<'a> {
    /// Those that `run` would read, and the videos that it would pass over.
    pub fn among(contents: FolderListing, archive: &'a Path, folder: &'a Path) -> Self {
        let (mut names, others) = split_off_others(contents.files.into_iter().map(PathBuf::from).collect());
        names.extend(others.into_iter().filter(|name| is_video(name.as_ref())));
        let path = archive.join(folder);
        let images = names.into_par_iter().map(|name| {
            let (stamp, bytes) = FileDigest::of_file(&path.join(&name));
            ImageEntry { name: name.into(), stamp, bytes }
        });
        Self { archive, folder, subfolders: contents.folders, images: images.collect() }
    }

    /// Of all that the sequences depend on, if `reading` stands for the way that files are read.
    pub fn stamp(&self, reading: FileDigest) -> FileDigest {
        let names = self.subfolders.iter().map(OsString::as_os_str).chain([self.folder.as_os_str()]);
        let names = names.map(|name| FileDigest::of(name.as_encoded_bytes()));
        self.images.iter().map(|image| image.stamp).chain(names).chain([reading]).collect()
    }

    /// Reads the headers.
    pub fn sort(&self, source: &sources::Config, stamp: FileDigest) -> FolderIndex {
        let kinds: Vec<FileRole> =
            self.images.par_iter().map(|image| self.kind(&image.name, source)).collect();
        let (mut sequences, mut frames) = (Vec::new(), Vec::new());
        for (image, kind) in self.images.iter().zip(&kinds) {
            match kind {
                FileRole::Sequence => sequences.push(self.sequence(self.folder.join(&image.name), &[image])),
                FileRole::Frame(pointing) => frames.push((image, Some(pointing))),
                // They stay among the frames, so that the tables are those of `run`.
                FileRole::Calibration | FileRole::Unreadable => frames.push((image, None)),
                FileRole::CalibrationSet => {}
            }
        }
        let has_lights = kinds.iter().any(|kind| matches!(kind, FileRole::Frame(_)));
        let has_unreadable = kinds.contains(&FileRole::Unreadable);
        if has_lights || (has_unreadable && !kinds.contains(&FileRole::Calibration)) {
            sequences.extend(self.fields(&frames));
        }
        if sequences.is_empty() && !kinds.is_empty() {
            info!(
                "passing over {}, taken for darks, flats or biases",
                self.archive.join(self.folder).display()
            );
        }
        FolderIndex { stamp: (!has_unreadable).then_some(stamp), sequences }
    }

    fn kind(&self, name: &OsStr, source: &sources::Config) -> FileRole {
        let path = self.archive.join(self.folder).join(name);
        let is_ser = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("ser"));
        let is_movie = is_ser || is_video(name);
        // A movie's header would add nothing, and opening a video decodes part of it.
        let file = if is_movie { None } else { ImageFile::open(&path, &source.options()).ok() };
        let has_several = is_movie || file.as_ref().is_some_and(|file| file.frames() != Some(1));
        let by_name = || {
            let folder = self.folder.file_name().and_then(OsStr::to_str);
            is_named_as_calibration(&path) || folder.is_some_and(names_calibration)
        };
        let is_calibration =
            source.lights_only && file.as_ref().and_then(ImageFile::is_calibration).unwrap_or_else(by_name);
        match (is_calibration, has_several) {
            (true, true) => FileRole::CalibrationSet,
            (true, false) => FileRole::Calibration,
            (false, true) => FileRole::Sequence,
            (false, false) => file.map_or(FileRole::Unreadable, |file| FileRole::Frame(file.pointing())),
        }
    }

    /// One field takes the folder's name. Several each get a name of their own in it.
    fn fields(&self, frames: &[(&ImageEntry, Option<&Pointing>)]) -> Vec<SequenceFiles> {
        let (images, pointings): (Vec<_>, Vec<_>) = frames.iter().copied().unzip();
        let fields = sort_apart(&pointings);
        let neighbours = self.subfolders.iter().chain(self.images.iter().map(|image| &image.name));
        let mut taken: HashSet<String> =
            neighbours.map(|name| name.to_string_lossy().to_lowercase()).collect();
        let mut own_name = |wanted: &str| {
            let name = unused(wanted, |name| taken.contains(name));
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
            input: images.iter().map(|image| image.stamp).collect(),
        }
    }
}

fn is_video(name: &OsStr) -> bool {
    matches!(split_image_name(&name.to_string_lossy()), Some((_, FormatFidelity::Video)))
}
