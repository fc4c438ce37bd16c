//! Tells whether the files that a run has read are still the same, without reading them again in full.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A file is known by its length and this many blocks, evenly spaced from its start to its end.
const BLOCKS: u64 = 5;
const BLOCK_BYTES: u64 = 2048;

/// The digest of some files, in order. The default is that of none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InputDigest {
    /// Of their names and samples of their bytes, which a copy shares.
    content: u64,
    /// Of their modification times, which show any edit in place.
    modified: u64,
}

impl InputDigest {
    /// That of one file. One that can't be read has only its name.
    pub fn of_file(path: &Path) -> Self {
        let name = xxh3_64(path.file_name().unwrap_or_default().as_encoded_bytes());
        // Opening a FIFO would wait for a writer.
        let status = path.metadata().ok().filter(Metadata::is_file);
        let sample = status.as_ref().and_then(|status| sample(path, status.len()).ok());
        Self {
            content: xxh3_64_with_seed(&sample.unwrap_or_default(), name),
            modified: status.map_or(0, |status| combine(status.mtime() as u64, status.mtime_nsec() as u64)),
        }
    }

    /// That of these files and then the `next`.
    pub fn then(self, next: Self) -> Self {
        Self { content: combine(self.content, next.content), modified: combine(self.modified, next.modified) }
    }

    /// Whether the `other` files are these, or copies of them.
    pub fn has_content_of(self, other: Self) -> bool {
        self.content == other.content
    }
}

fn sample(path: &Path, length: u64) -> io::Result<Vec<u8>> {
    let (file, size) = (File::open(path)?, length.min(BLOCK_BYTES));
    let mut sample = vec![0; (BLOCKS * size) as usize];
    for (block, bytes) in (0..).zip(sample.chunks_mut(size.max(1) as usize)) {
        file.read_exact_at(bytes, (length - size) / (BLOCKS - 1) * block)?;
    }
    sample.extend(length.to_le_bytes());
    Ok(sample)
}

fn combine(first: u64, second: u64) -> u64 {
    xxh3_64_with_seed(&second.to_le_bytes(), first)
}
