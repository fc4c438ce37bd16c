//! What differs between a run that somebody attends and a daemon, and how a daemon looks after its disk.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, mem};

use anyhow::Result;
use bytesize::ByteSize;

use super::folder::{MANIFEST, ManifestEntry, read_manifest};
use super::run_json::RunJson;
use crate::core::files::remove;
use crate::sinks::{FRAMES_FOLDER, is_part};

/// Images stop when less than one part in this many of the disk is free, or at the latest at `MAX_RESERVE` bytes.
const RESERVE_SHARE: u64 = 20;
const MAX_RESERVE: u64 = 1 << 30;
/// How long images stop after a failed write.
const FAILURE_PAUSE: Duration = Duration::from_secs(3);
/// The most bytes of a sink's part that wait to be published.
const MAX_PART_BYTES: u64 = 1 << 30;
/// The quota removes files down to this many tenths of the limit, so that it is seldom needed.
const TENTHS_LEFT: u64 = 9;

/// The default is that of an attended run, where a failure is an error.
#[derive(Clone, Copy, Default)]
pub struct RunPolicy {
    /// Whether the engine takes a snapshot before every sequence, since it can take none during a warm-up.
    pub snapshot_before_sequence: bool,
    /// Whether the engine reports its progress between snapshots, since the input may be gone after a kill.
    pub report_progress: bool,
    /// Whether a frame that a stage refuses only loses its image.
    pub tolerate_refused_frames: bool,
    /// Whether images give way to the tables on a full disk, and a failed write is reported but not fatal.
    pub tolerate_write_errors: bool,
    /// Whether sinks publish as the run goes, such as a movie in parts, and not only at its end.
    pub publish_while_running: bool,
}

/// What has happened on the disk since the last status.
#[derive(Default)]
pub struct DiskStatus {
    /// Why images are not being written.
    pub fault: Option<String>,
    /// Frames that were left without their images.
    pub skipped: u64,
    /// Files that the quota removed.
    pub removed: u64,
}

/// Applies a policy and a quota to the disk of one output folder.
#[derive(Default)]
pub struct DiskManager {
    folder: PathBuf,
    pub policy: RunPolicy,
    pub quota: Option<DiskQuota>,
    /// The last failed write.
    failure: Option<(String, Instant)>,
    pub status: DiskStatus,
}

impl DiskManager {
    pub fn new(folder: &Path, policy: RunPolicy, quota: Option<DiskQuota>) -> Self {
        Self { folder: folder.to_owned(), policy, quota, ..Self::default() }
    }

    /// Whether pictures may be written now.
    pub fn has_room(&self) -> bool {
        self.fault().is_none()
    }

    /// The size at which a sink's part ends.
    pub fn part_bytes(&self) -> u64 {
        self.quota.as_ref().map_or(MAX_PART_BYTES, |quota| MAX_PART_BYTES.min(quota.limit / 4))
    }

    /// Passes a result on, unless the policy tolerates its error. That is then kept as the fault.
    pub fn tolerate_error<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(cause) if self.policy.tolerate_write_errors => {
                self.failure = Some((format!("{cause:#}"), Instant::now()));
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    /// The same for a frame's images, which count as skipped after an error. Gives the bytes written.
    pub fn tolerate_image_error(&mut self, written: Result<u64>) -> Result<u64> {
        self.status.skipped += u64::from(written.is_err());
        Ok(self.tolerate_error(written)?.unwrap_or(0))
    }

    /// As [`DiskQuota::enforce`].
    pub fn enforce_quota(&mut self) -> Result<()> {
        let removed = self.quota.as_mut().map_or(Ok(0), DiskQuota::enforce);
        self.status.removed += self.tolerate_error(removed)?.unwrap_or(0);
        Ok(())
    }

    pub fn take_status(&mut self) -> DiskStatus {
        DiskStatus { fault: self.fault(), ..mem::take(&mut self.status) }
    }

    fn fault(&self) -> Option<String> {
        if !self.policy.tolerate_write_errors {
            return None;
        }
        let recent = self.failure.as_ref().filter(|(_, when)| when.elapsed() < FAILURE_PAUSE);
        disk_shortage(&self.folder).or(recent.map(|(failure, _)| failure.clone()))
    }
}

/// Says so if the disk of `folder` is as good as full.
pub fn disk_shortage(folder: &Path) -> Option<String> {
    let disk = rustix::fs::statvfs(folder).ok()?;
    let [free, total] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    let is_short = free < (total / RESERVE_SHARE).min(MAX_RESERVE);
    is_short.then(|| format!("the disk of {} is full, with {} free", folder.display(), ByteSize(free)))
}

/// The limit on an output folder and the nights' folders in it.
pub struct DiskQuota {
    /// In bytes.
    limit: u64,
    /// Oldest first.
    queues: Vec<EvictionQueue>,
    /// Bytes at the last count, and those written since.
    used: u64,
}

/// One folder's files, in the order of its manifest.
struct EvictionQueue {
    folder: PathBuf,
    /// Bytes of the manifest that have been gone through.
    visited: u64,
    /// The files of that stretch that were kept: tables, and movies that were still being encoded.
    spared: Vec<String>,
}

impl DiskQuota {
    /// For the results under `root`, where those in `current` are the newest. It counts them at first use.
    pub fn new(limit: u64, root: &Path, current: &Path) -> Self {
        let mut folders: Vec<PathBuf> =
            fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        folders.push(root.to_owned());
        folders.retain(|folder| !folder.is_symlink() || folder == root);
        // What `run` wrote here may be somebody's input.
        folders.retain(|folder| RunJson::read(folder).is_some_and(|run| run.is_following()));
        let written = |folder: &Path| folder.join(MANIFEST).metadata().and_then(|file| file.modified()).ok();
        folders.sort_by_cached_key(|folder| (folder == current, written(folder)));
        let queue = |folder| EvictionQueue { folder, visited: 0, spared: Vec::new() };
        Self { limit, queues: folders.into_iter().map(queue).collect(), used: u64::MAX }
    }

    /// Notes that more was written, and says whether it is time to `enforce`.
    pub fn add(&mut self, bytes: u64) -> bool {
        self.used = self.used.saturating_add(bytes);
        self.used > self.limit
    }

    /// Removes what is too much, and returns the number of files. No image may be on its way to the disk.
    fn enforce(&mut self) -> Result<u64> {
        let used: u64 = self.queues.iter().map(EvictionQueue::size).sum();
        if used <= self.limit {
            self.used = used;
            return Ok(0);
        }
        let (goal, mut removed) = (self.limit / 10 * TENTHS_LEFT, 0);
        let mut excess = used.saturating_sub(goal);
        // If the tables alone are too much, another count would show nothing new.
        self.used = goal;
        for queue in &mut self.queues {
            removed += queue.free(&mut excess)?;
        }
        Ok(removed)
    }
}

impl EvictionQueue {
    fn unvisited(&self) -> impl Iterator<Item = ManifestEntry> + use<> {
        read_manifest(&self.folder, self.visited).into_iter().flatten()
    }

    fn size_of(&self, name: &str) -> Option<u64> {
        self.folder.join(name).metadata().ok().map(|file| file.len())
    }

    fn size(&self) -> u64 {
        let names = self.spared.iter().cloned().chain(self.unvisited().map(|entry| entry.name));
        names.filter_map(|name| self.size_of(&name)).sum()
    }

    /// Removes files until `excess` is used up, and returns their number.
    fn free(&mut self, excess: &mut u64) -> Result<u64> {
        let mut removed = 0;
        for name in std::mem::take(&mut self.spared) {
            removed += self.evict(name, excess)?;
        }
        for entry in self.unvisited() {
            if *excess == 0 {
                break;
            }
            self.visited = entry.end;
            removed += self.evict(entry.name, excess)?;
        }
        Ok(removed)
    }

    /// Removes the file if it may go and there is `excess`. Returns the number of files removed.
    fn evict(&mut self, name: String, excess: &mut u64) -> Result<u64> {
        let is_image = Path::new(&name).starts_with(FRAMES_FOLDER);
        match self.size_of(&name) {
            Some(size) if *excess > 0 && (is_image || is_part(&name)) => {
                remove(&self.folder.join(name))?;
                *excess = excess.saturating_sub(size);
                return Ok(1);
            }
            _ if is_image => {}
            _ => self.spared.push(name),
        }
        Ok(0)
    }
}
