//! Which files have been seen, which taken, and which names are in use. It is rebuilt at every start.

use std::borrow::Cow;
use std::fs::{self, Metadata};
use std::io;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::index::Index;
use crate::sources::names;

/// A file's length and the time of its last change, in one number that is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileVersion(u64);

impl FileVersion {
    /// A broken link has no `status`.
    pub fn of(status: Option<&Metadata>) -> Self {
        let nanoseconds = status.and_then(modified).map_or(0, |time| time.as_nanosecond() as u64);
        Self((nanoseconds ^ status.map_or(0, Metadata::len).reverse_bits()).max(1))
    }

    pub fn at(path: &Path) -> Self {
        Self::of(fs::metadata(path).ok().as_ref())
    }
}

pub fn modified(status: &Metadata) -> Option<Timestamp> {
    status.modified().ok()?.try_into().ok()
}

/// What is known of a file.
#[derive(Clone, Copy, PartialEq)]
pub enum IngestStatus {
    New,
    Seen,
    Taken(FileVersion),
}

#[derive(Hash)]
enum KnownFileKey<'a> {
    File(&'a str),
    /// In lower case. Its value tells whether the file has several frames.
    Stem(&'a str),
}

#[derive(Clone)]
pub struct KnownFiles(Arc<Mutex<Index>>);

impl KnownFiles {
    /// Knows nothing yet, and will keep what it learns on the disk of `folder`.
    pub fn new(folder: &Path) -> Self {
        Self(Arc::new(Mutex::new(Index::new(folder))))
    }

    pub fn standing(&self, file: &str) -> io::Result<IngestStatus> {
        Ok(match self.0.lock().get(KnownFileKey::File(file))? {
            None => IngestStatus::New,
            Some(0) => IngestStatus::Seen,
            Some(stamp) => IngestStatus::Taken(FileVersion(stamp)),
        })
    }

    pub fn see(&self, file: &str) {
        self.0.lock().set(KnownFileKey::File(file), 0);
    }

    pub fn take(&self, file: &str, stamp: FileVersion) {
        self.0.lock().set(KnownFileKey::File(file), stamp.0);
    }

    pub fn claim(&self, stem: &str, has_several: bool) {
        self.0.lock().set(KnownFileKey::Stem(&stem.to_lowercase()), has_several.into());
    }

    /// The first name like `wanted` that neither a file has, nor a frame of one.
    pub fn unused_stem(&self, wanted: &str) -> String {
        let is_of_frame = |name: &str| names::file_of_frame(name).and_then(|stem| self.stem(stem)) == Some(1);
        names::unused(wanted, |name| self.stem(name).is_some() || is_of_frame(name))
    }

    /// The name of a file's only frame, or of the frame at `position` among several.
    pub fn frame_name(&self, stem: &str, position: Option<u64>) -> String {
        names::of_frame(stem, position, |name| self.stem(name).is_some())
    }

    /// A disk that can't be read stops the search for files, which reports it.
    fn stem(&self, name: &str) -> Option<u64> {
        self.0.lock().get(KnownFileKey::Stem(name)).ok()?
    }
}

/// A path as text, which tells apart even those that are not UTF-8.
pub fn spelling(file: &Path) -> Cow<'_, str> {
    let escaped = || file.as_os_str().as_encoded_bytes().escape_ascii().to_string().into();
    file.to_str().map_or_else(escaped, Cow::from)
}
