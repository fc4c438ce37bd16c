//! What the file system says of a file, by which it is known without being read.

use std::borrow::Cow;
use std::fs::{self, Metadata};
use std::num::NonZeroU64;
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A file's length and the time of its last change, in one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileVersion(NonZeroU64);

impl FileVersion {
    /// That of a file that is not there, or of a broken link.
    pub const MISSING: Self = Self(NonZeroU64::MIN);

    pub fn of(metadata: Option<&Metadata>) -> Self {
        let nanoseconds = metadata.and_then(modified).map_or(0, |time| time.as_nanosecond() as u64);
        let number = nanoseconds ^ metadata.map_or(0, Metadata::len).reverse_bits();
        NonZeroU64::new(number).map_or(Self::MISSING, Self)
    }

    pub fn at(path: &Path) -> Self {
        Self::of(fs::metadata(path).ok().as_ref())
    }

    /// A hash of it and of the file's own name, which a move to another folder leaves alone.
    pub fn file_key(self, file: &Path) -> u64 {
        xxh3_64_with_seed(path_text(file.file_name().unwrap_or_default().as_ref()).as_bytes(), self.0.get())
    }
}

pub fn modified(metadata: &Metadata) -> Option<Timestamp> {
    metadata.modified().ok()?.try_into().ok()
}

/// A path as text, which tells apart even those that are not UTF-8.
pub fn path_text(file: &Path) -> Cow<'_, str> {
    let escaped = || file.as_os_str().as_encoded_bytes().escape_ascii().to_string().into();
    file.to_str().map_or_else(escaped, Cow::from)
}
