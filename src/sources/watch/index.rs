//! A hash table in a nameless file, so that memory does not grow with what it holds.
//!
//! A key lives in the first of its buckets that has room. It has one in each level, and each level is
//! larger than the last, so nothing is ever moved. The file is sparse.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, Hash, RandomState};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

/// A key's hash, which is never 0, and its value.
type Slot = [u64; 2];
type Bucket = [Slot; 16];

const FIRST_LEVEL_BUCKETS: u64 = if cfg!(test) { 4 } else { 1 << 14 };
const GROWTH: u64 = 4;

pub struct Index {
    /// There is none if the disk was full from the start.
    file: Option<File>,
    hasher: RandomState,
    /// What the disk had no room for.
    overflow: HashMap<u64, u64>,
}

impl Index {
    /// An empty table on the disk of `folder`.
    pub fn new(folder: &Path) -> Self {
        let file = tempfile::tempfile_in(folder).ok();
        Self { file, hasher: RandomState::new(), overflow: HashMap::new() }
    }

    pub fn get(&self, key: impl Hash) -> io::Result<Option<u64>> {
        let hash = self.hash(key);
        match (self.overflow.get(&hash), &self.file) {
            (None, Some(file)) => Ok(find(file, hash)?.1),
            (value, _) => Ok(value.copied()),
        }
    }

    pub fn set(&mut self, key: impl Hash, value: u64) {
        let hash = self.hash(key);
        if self.write(hash, value) {
            self.overflow.remove(&hash);
            self.empty_overflow();
        } else {
            self.overflow.insert(hash, value);
        }
    }

    fn hash(&self, key: impl Hash) -> u64 {
        self.hasher.hash_one(key).max(1)
    }

    /// Whether it worked.
    fn write(&self, hash: u64, value: u64) -> bool {
        let write = |mut file: &File| {
            file.seek(SeekFrom::Start(find(file, hash)?.0))?;
            file.write_all(bytemuck::bytes_of(&[hash, value]))
        };
        self.file.as_ref().is_some_and(|file| write(file).is_ok())
    }

    fn empty_overflow(&mut self) {
        while let Some((&hash, &value)) = self.overflow.iter().next() {
            if !self.write(hash, value) {
                return;
            }
            self.overflow.remove(&hash);
        }
        self.overflow.shrink_to_fit();
    }
}

/// The offset of the slot that has `hash`, with its value, or else of the slot that it would get.
fn find(mut file: &File, hash: u64) -> io::Result<(u64, Option<u64>)> {
    let (mut first, mut buckets) = (0, FIRST_LEVEL_BUCKETS);
    loop {
        let start = file.seek(SeekFrom::Start((first + hash % buckets) * size_of::<Bucket>() as u64))?;
        let mut bucket = Bucket::default();
        // What lies beyond the file's end stays zero, which means empty.
        io::copy(&mut file.take(size_of::<Bucket>() as u64), &mut bytemuck::bytes_of_mut(&mut bucket))?;
        let mut slots = (start..).step_by(size_of::<Slot>()).zip(bucket);
        if let Some((offset, [found, value])) = slots.find(|&(_, [found, _])| found == hash || found == 0) {
            return Ok((offset, (found == hash).then_some(value)));
        }
        (first, buckets) = (first + buckets, buckets * GROWTH);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_many_levels_and_rides_out_a_disk_that_takes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let name = folder.path().join("index");
        let writable = File::create_new(&name).unwrap();
        let mut index = Index { file: writable.try_clone().ok(), ..Index::new(folder.path()) };
        (0..1000).for_each(|key| index.set(key, key));
        index.file = File::open(&name).ok();
        (500..2000).for_each(|key| index.set(key, 2 * key));
        let expected = |key| (key < 2000).then_some(if key < 500 { key } else { 2 * key });
        assert!(
            index.overflow.len() == 1500 && (0..3000).all(|key| index.get(key).unwrap() == expected(key))
        );
        index.file = Some(writable);
        index.set(0_u64, 0);
        assert!(index.overflow.is_empty() && (0..3000).all(|key| index.get(key).unwrap() == expected(key)));
    }
}
