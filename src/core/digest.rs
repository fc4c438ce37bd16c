//! Digests, by which work is known to have been done on the same files.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// A hash that changes when a file does. It rests on names, sizes and times, so no file is read, and it is the
/// same on every machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileDigest(u64);

impl FileDigest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(xxh3_64(bytes.as_ref()))
    }

    /// A file's digest and its size. A copy that keeps the times has the same, wherever it lies.
    pub fn of_file(path: &Path) -> (Self, u64) {
        let name = Self::of(path.file_name().unwrap_or_default().as_encoded_bytes());
        let Ok(status) = path.metadata() else { return (name, 0) };
        // Repairing a file's permissions leaves its time alone.
        let is_readable = access(path, Access::READ_OK).is_ok();
        let facts = [status.len(), status.mtime() as u64, status.mtime_nsec() as u64, is_readable.into()];
        (facts.map(Self).into_iter().chain([name]).collect(), status.len())
    }
}

impl FromIterator<Self> for FileDigest {
    fn from_iter<I: IntoIterator<Item = Self>>(digests: I) -> Self {
        Self::of(Vec::from_iter(digests.into_iter().flat_map(|digest| digest.0.to_le_bytes())))
    }
}

impl fmt::Display for FileDigest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}
