//! Whether a file has been written to its end.
//!
//! It has when its writer is done with it and its last frame can be read. Where the system does not tell
//! of the writer, the file must have been left alone for a while.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::events::FileChange;
use super::known::{FileVersion, modified};
use crate::core::buffer::BufferPool;
use crate::formats::{ImageFile, ReadOptions};
use crate::sources::Config;

/// How long a file must be left alone if its header says how much is to come, and if it need not.
const SETTLING: Duration = Duration::from_secs(1);
const OPEN_ENDED_SETTLING: Duration = Duration::from_secs(5);
/// How far a file server's clock may be behind.
const CLOCK_SKEW: Duration = Duration::from_secs(600);
/// Up to this length, examining a queue of files is quicker than letting them settle.
const QUICK_BYTES: u64 = 1 << 17;
/// A frame may end in so many zero bytes by chance.
const CHANCE_ZEROS: usize = 16;

/// A file that waits for its turn.
pub struct PendingFile {
    last_change: FileChange,
    /// Its stamp, and since when it has had that.
    seen: Option<(FileVersion, Instant)>,
    /// What it held then.
    content: Option<FileProbe>,
}

#[derive(Clone, Copy)]
struct FileProbe {
    is_readable: bool,
    /// Whether it may read well when more frames are to come.
    is_open_ended: bool,
    /// The zero bytes that end its last frame, if they stand out.
    blank_end: usize,
}

pub enum Completeness {
    /// Complete, or incomplete for so long that it will stay so.
    Ripe(FileVersion),
    Unripe,
    Gone,
}

impl PendingFile {
    pub fn new() -> Self {
        Self { last_change: FileChange::Named, seen: None, content: None }
    }

    pub fn hear(&mut self, change: FileChange) {
        *self = Self { last_change: change, ..Self::new() };
    }

    /// For when events were lost, among which may be its close.
    pub fn doubt(&mut self) {
        self.last_change = FileChange::Named;
    }

    /// Starts the count of how long it is left alone, unless that is running.
    pub fn start_timing(&mut self, path: impl FnOnce() -> PathBuf) {
        self.seen.get_or_insert_with(|| (FileVersion::at(&path()), Instant::now()));
    }

    /// For how long it is known to have had `stamp`.
    fn quiet(&mut self, stamp: FileVersion) -> Duration {
        if self.seen.is_none_or(|(seen, _)| seen != stamp) {
            (self.seen, self.content) = (Some((stamp, Instant::now())), None);
        }
        self.seen.map_or(Duration::ZERO, |(_, since)| since.elapsed())
    }
}

pub struct CompletionCheck {
    options: ReadOptions,
    timeout: Duration,
    pool: BufferPool,
    /// That of the last file, since some cameras leave their last rows black.
    usual_blank_end: usize,
}

impl CompletionCheck {
    pub fn new(config: &Config) -> Self {
        let timeout = Duration::from_secs_f64(config.file_timeout);
        Self { options: config.options(), timeout, pool: BufferPool::on_heap(), usual_blank_end: 0 }
    }

    pub fn judge(&mut self, path: &Path, candidate: &mut PendingFile) -> Completeness {
        let status = fs::metadata(path).ok();
        if status.is_none() && !path.is_symlink() {
            return Completeness::Gone;
        }
        let stamp = FileVersion::of(status.as_ref());
        if !self.is_ripe(path, status.as_ref(), candidate) {
            return Completeness::Unripe;
        }
        self.usual_blank_end = candidate.content.map_or(self.usual_blank_end, |content| content.blank_end);
        Completeness::Ripe(stamp)
    }

    fn is_ripe(&self, path: &Path, status: Option<&Metadata>, candidate: &mut PendingFile) -> bool {
        let stamp = FileVersion::of(status);
        let quiet = candidate.quiet(stamp);
        let change = candidate.last_change;
        let age = status.filter(|_| change == FileChange::Named).and_then(age).unwrap_or_default();
        // An old backlog needs no examining, once it is plain that nothing is writing to it.
        let is_old = age >= self.timeout + CLOCK_SKEW;
        if quiet >= self.timeout || is_old && quiet >= SETTLING {
            return true;
        }
        let has_settled =
            |time| change == FileChange::Finished || change == FileChange::Named && quiet.max(age) >= time;
        if !has_settled(SETTLING) || is_old && status.is_some_and(|status| status.len() > QUICK_BYTES) {
            return false;
        }
        let content = *candidate.content.get_or_insert_with(|| self.examine(path));
        // A file that was given its full length at the start reads well, and is blank where nothing is yet.
        let is_filled = content.blank_end <= self.usual_blank_end + CHANCE_ZEROS;
        let is_over = !content.is_open_ended || has_settled(OPEN_ENDED_SETTLING);
        content.is_readable && is_filled && is_over && FileVersion::at(path) == stamp
    }

    fn examine(&self, path: &Path) -> FileProbe {
        let Ok(mut file) = ImageFile::open(path, &self.options) else {
            return FileProbe { is_readable: false, is_open_ended: false, blank_end: 0 };
        };
        let last =
            std::iter::from_fn(|| file.next_frame(&self.pool)).last().and_then(|frame| frame.image.ok());
        let may_be_unfilled = matches!(file.format(), "FITS" | "TIFF" | "SER");
        FileProbe {
            is_readable: last.is_some(),
            is_open_ended: !matches!(file.format(), "FITS" | "PNG" | "JPEG"),
            blank_end: last.filter(|_| may_be_unfilled).map_or(0, |image| blank_end(&image.bytes)),
        }
    }
}

/// By the clock of the machine that holds it.
fn age(status: &Metadata) -> Option<Duration> {
    // A copy may have the original's time from its start, but it can't hide when it was created.
    let created = status.created().ok().and_then(|time| Timestamp::try_from(time).ok());
    Timestamp::now().duration_since(modified(status).max(created)?).try_into().ok()
}

/// How many zeros `bytes` end in, or 0 if such runs are common in them, as in a sky that is clipped to black.
fn blank_end(bytes: &[u8]) -> usize {
    let mut runs = bytes.rsplit(|&byte| byte != 0).map(<[u8]>::len);
    let last = runs.next().unwrap_or(0);
    if last > CHANCE_ZEROS && runs.all(|run| 2 * run < last) { last } else { 0 }
}
