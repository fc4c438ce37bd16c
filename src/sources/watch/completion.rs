//! Whether a file has been written to its end.
//!
//! It has when its writer is done with it and its last frame can be read. Where no event reports
//! the close, the file must have stayed unchanged for a while.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::events::FileChange;
use super::ingest::{FileVersion, modified};
use crate::core::buffer::BufferPool;
use crate::formats::{ImageFile, ReadOptions};
use crate::sources::config::Config;

/// How long a file must stay unchanged if its header states its full length, and if it is open-ended.
const SETTLE_TIME: Duration = Duration::from_secs(1);
const OPEN_ENDED_SETTLE_TIME: Duration = Duration::from_secs(5);
/// How far a file server's clock may be behind.
const CLOCK_SKEW: Duration = Duration::from_secs(600);
/// Up to this length, reading a queue of files is quicker than waiting for them to settle.
const MAX_QUICK_BYTES: u64 = 1 << 17;
/// A frame may end in this many zero bytes by chance.
const CHANCE_ZEROS: usize = 16;

/// A file that waits for its turn.
#[derive(Default)]
pub struct PendingFile {
    last_change: FileChange,
    /// Its version, and since when it has had that.
    seen: Option<(FileVersion, Instant)>,
    /// What reading that version showed.
    probe: Option<FileProbe>,
}

/// The result of a trial reading of a file.
#[derive(Clone, Copy)]
struct FileProbe {
    is_readable: bool,
    /// Whether it may read well when more frames are to come.
    is_open_ended: bool,
    /// The zero bytes that end its last frame, unless such runs are common in it.
    trailing_zeros: usize,
}

/// Whether a file may be read now.
pub enum Completeness {
    /// Complete, or incomplete for so long that it will stay so.
    Complete(FileVersion),
    Incomplete,
    Gone,
}

impl PendingFile {
    pub fn on_event(&mut self, change: FileChange) {
        *self = Self { last_change: change, ..Self::default() };
    }

    /// For when events were lost, since its close may be among them.
    pub fn forget_last_change(&mut self) {
        self.last_change = FileChange::Unspecified;
    }

    /// Starts timing how long it stays unchanged, unless that is running.
    pub fn start_timing(&mut self, path: impl FnOnce() -> PathBuf) {
        self.seen.get_or_insert_with(|| (FileVersion::at(&path()), Instant::now()));
    }

    /// For how long it is known to have had `version`.
    fn unchanged_for(&mut self, version: FileVersion) -> Duration {
        if self.seen.is_none_or(|(seen, _)| seen != version) {
            (self.seen, self.probe) = (Some((version, Instant::now())), None);
        }
        self.seen.map_or(Duration::ZERO, |(_, since)| since.elapsed())
    }
}

/// Decides whether files are complete.
pub struct CompletionCheck {
    options: ReadOptions,
    timeout: Duration,
    pool: BufferPool,
    /// The trailing zeros of the last file, since some cameras leave their last rows black.
    usual_trailing_zeros: usize,
}

impl CompletionCheck {
    pub fn new(config: &Config) -> Self {
        let timeout = Duration::from_secs_f64(config.file_timeout);
        Self { options: config.options(), timeout, pool: BufferPool::on_heap(), usual_trailing_zeros: 0 }
    }

    pub fn check(&mut self, path: &Path, pending: &mut PendingFile) -> Completeness {
        let metadata = fs::metadata(path).ok();
        if metadata.is_none() && !path.is_symlink() {
            return Completeness::Gone;
        }
        if !self.is_complete(path, metadata.as_ref(), pending) {
            return Completeness::Incomplete;
        }
        if let Some(probe) = pending.probe {
            self.usual_trailing_zeros = probe.trailing_zeros;
        }
        Completeness::Complete(FileVersion::of(metadata.as_ref()))
    }

    fn is_complete(&self, path: &Path, metadata: Option<&Metadata>, pending: &mut PendingFile) -> bool {
        let version = FileVersion::of(metadata);
        let unchanged_for = pending.unchanged_for(version);
        let change = pending.last_change;
        let age = metadata.filter(|_| change == FileChange::Unspecified).and_then(age).unwrap_or_default();
        // An old backlog needs no trial reading, once it is plain that nothing is writing to it.
        let is_old = age >= self.timeout + CLOCK_SKEW;
        if unchanged_for >= self.timeout || is_old && unchanged_for >= SETTLE_TIME {
            return true;
        }
        let has_settled = |time| match change {
            FileChange::Finished => true,
            FileChange::Written => false,
            FileChange::Unspecified => unchanged_for.max(age) >= time,
        };
        if !has_settled(SETTLE_TIME) || is_old && metadata.map_or(0, Metadata::len) > MAX_QUICK_BYTES {
            return false;
        }
        let probe = *pending.probe.get_or_insert_with(|| self.probe(path));
        // A file that was given its full length at the start reads well, and is blank where nothing is yet.
        let is_filled = probe.trailing_zeros <= self.usual_trailing_zeros + CHANCE_ZEROS;
        let has_ended = !probe.is_open_ended || has_settled(OPEN_ENDED_SETTLE_TIME);
        probe.is_readable && is_filled && has_ended && FileVersion::at(path) == version
    }

    fn probe(&self, path: &Path) -> FileProbe {
        let Ok(mut file) = ImageFile::open(path, &self.options) else {
            return FileProbe { is_readable: false, is_open_ended: false, trailing_zeros: 0 };
        };
        let last =
            std::iter::from_fn(|| file.next_frame(&self.pool)).last().and_then(|frame| frame.image.ok());
        let may_be_unfilled = matches!(file.format(), "FITS" | "TIFF" | "SER");
        FileProbe {
            is_readable: last.is_some(),
            is_open_ended: !matches!(file.format(), "FITS" | "PNG" | "JPEG"),
            trailing_zeros: last.filter(|_| may_be_unfilled).map_or(0, |image| trailing_zeros(&image.bytes)),
        }
    }
}

/// The time since a file last changed, which is only as good as the clock of the machine that holds it.
fn age(metadata: &Metadata) -> Option<Duration> {
    // A copy may have the original's time from its start, but it can't hide when it was created.
    let created = metadata.created().ok().and_then(|time| Timestamp::try_from(time).ok());
    Timestamp::now().duration_since(modified(metadata).max(created)?).try_into().ok()
}

/// How many zeros `bytes` end in, or 0 if such runs are common in them, as in a sky that is clipped to black.
fn trailing_zeros(bytes: &[u8]) -> usize {
    let mut runs = bytes.rsplit(|&byte| byte != 0).map(<[u8]>::len);
    let last = runs.next().unwrap_or(0);
    if last > CHANCE_ZEROS && runs.all(|run| 2 * run < last) { last } else { 0 }
}
