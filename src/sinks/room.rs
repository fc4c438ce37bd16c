//! Keeps a daemon going on a disk that fills up: images give way, so that the tables have room.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Error;
use bytesize::ByteSize;

/// Images stop when less than this share of the disk is free, or at the latest at `LARGEST_RESERVE`.
const RESERVE_SHARE: u64 = 20;
const LARGEST_RESERVE: u64 = 1 << 30;
/// How long a failed write counts against the disk.
const GRUDGE: Duration = Duration::from_secs(3);

/// What is known of the disk.
#[derive(Default)]
pub struct FreeSpace {
    failure: Option<(String, Instant)>,
}

impl FreeSpace {
    pub fn note(&mut self, failure: &Error) {
        self.failure = Some((format!("{failure:#}"), Instant::now()));
    }

    /// Why no image should be written to `folder` now.
    pub fn trouble(&self, folder: &Path) -> Option<String> {
        let recent = self.failure.as_ref().filter(|(_, when)| when.elapsed() < GRUDGE);
        shortage(folder).or(recent.map(|(failure, _)| failure.clone()))
    }
}

/// Says so if the disk of `folder` is as good as full.
pub fn shortage(folder: &Path) -> Option<String> {
    let disk = rustix::fs::statvfs(folder).ok()?;
    let [free, total] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    let is_short = free < (total / RESERVE_SHARE).min(LARGEST_RESERVE);
    is_short.then(|| format!("the disk of {} is full, with {} free", folder.display(), ByteSize(free)))
}
