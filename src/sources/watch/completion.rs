//! Whether a file's writer is done with it, so that it is worth reading.
//!
//! Where no event reports the close, the file must have stayed unchanged for a while. Reading it shows the rest.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::events::FileChange;
use super::version::{FileVersion, modified};
use crate::formats::{FormatFidelity, split_image_name};

/// How long a file must stay unchanged: as a rule, if it is written again and again, and if it is a recording,
/// whose times or index come last.
pub const SETTLE_TIME: Duration = Duration::from_secs(1);
pub const REWRITE_SETTLE_TIME: Duration = Duration::from_millis(100);
const RECORDING_SETTLE_TIME: Duration = Duration::from_secs(5);
/// How far a file server's clock may be behind.
const CLOCK_SKEW: Duration = Duration::from_secs(600);
/// A frame may end in this many zero bytes by chance.
const CHANCE_ZEROS: usize = 16;

/// What is known of a file that waits to be read.
#[derive(Clone, Default)]
pub struct PendingFile {
    pub last_change: FileChange,
    /// The version as which it was found, and when.
    pub found: Option<(FileVersion, Instant)>,
    /// Its version, and since when it has had that.
    seen: Option<(FileVersion, Instant)>,
    first_seen: Option<Instant>,
    /// The version that proved incomplete.
    pub incomplete: Option<FileVersion>,
    /// Whether it was closed and then deleted.
    pub is_deleted: bool,
}

/// A file whose writer seems to be done.
#[derive(Clone, Copy)]
pub struct SettledFile {
    pub version: FileVersion,
    pub length: u64,
    /// Whether it has been unchanged for so long that what is missing will stay so.
    pub is_final: bool,
}

/// Whether a file may be read now.
pub enum Readiness {
    Settled(SettledFile),
    Unsettled,
    Gone,
}

impl PendingFile {
    /// A file that has `version` now. Its time to settle starts.
    pub fn seen_as(version: FileVersion) -> Self {
        let found = Some((version, Instant::now()));
        Self { found, seen: found, ..Self::default() }
    }

    pub fn on_event(&mut self, change: FileChange) {
        if change == FileChange::Written {
            *self = Self { found: self.found, ..Self::default() };
        }
        if change != FileChange::Unspecified {
            self.last_change = change;
        }
    }

    pub fn on_deletion(&mut self) {
        self.is_deleted = self.last_change == FileChange::Finished && self.incomplete.is_none();
    }

    /// Notes the version that the file has now.
    pub fn observe(&mut self, version: FileVersion) -> Duration {
        self.first_seen.get_or_insert_with(Instant::now);
        self.seen.take_if(|(seen, _)| *seen != version);
        self.seen.get_or_insert_with(|| (version, Instant::now())).1.elapsed()
    }

    pub fn has_seen_other_than(&self, version: FileVersion) -> bool {
        self.seen.is_none_or(|(seen, _)| seen != version)
    }

    /// The version that was last seen, unless that was being written or proved incomplete.
    pub fn whole_version(&self) -> Option<FileVersion> {
        let is_whole = self.last_change != FileChange::Written && self.incomplete.is_none();
        self.seen.map(|(version, _)| version).filter(|&version| is_whole && version != FileVersion::MISSING)
    }

    /// With no event to go by, the file must be unchanged for `settle_time`. After `timeout` it is final.
    pub fn check(&mut self, path: &Path, settle_time: Duration, timeout: Duration) -> Readiness {
        let metadata = fs::metadata(path).ok();
        if metadata.is_none() && !path.is_symlink() {
            return Readiness::Gone;
        }
        let (version, length) =
            (FileVersion::of(metadata.as_ref()), metadata.as_ref().map_or(0, Metadata::len));
        let unchanged_for = self.observe(version);
        let age = metadata
            .filter(|_| self.last_change == FileChange::Unspecified)
            .and_then(age)
            .unwrap_or_default();
        let is_final =
            unchanged_for >= timeout || age >= timeout + CLOCK_SKEW && unchanged_for >= SETTLE_TIME;
        // One that is overwritten again and again would never settle.
        let keeps_changing = self.first_seen.is_some_and(|time| time.elapsed() >= 2 * SETTLE_TIME);
        let settle_time = if keeps_changing { REWRITE_SETTLE_TIME } else { settle_time };
        let has_settled = match self.last_change {
            FileChange::Finished => true,
            FileChange::Written => false,
            FileChange::Unspecified if is_recording(path) => unchanged_for.max(age) >= RECORDING_SETTLE_TIME,
            FileChange::Unspecified => unchanged_for.max(age) >= settle_time,
        };
        if is_final || has_settled && self.incomplete != Some(version) {
            Readiness::Settled(SettledFile { version, length, is_final })
        } else {
            Readiness::Unsettled
        }
    }
}

/// Notices a file that was given its full length at the start. It reads well, and is blank where nothing is yet.
#[derive(Default)]
pub struct BlankTailCheck {
    /// The trailing zeros of the last frame, since some cameras leave their last rows black.
    usual: usize,
    /// The last frame and its file, if it was refused.
    refused: Option<(PathBuf, FrameTail)>,
}

/// How a frame ends, and what tells it from another.
#[derive(Clone, Copy)]
pub struct FrameTail {
    pub zeros: usize,
    /// The hash of its pixels.
    pub pixels: Option<u64>,
    pub time: Option<Timestamp>,
}

impl FrameTail {
    /// A file that is overwritten never becomes final, but may show the same black rows in another frame.
    fn has_black_rows_of(self, earlier: Self) -> bool {
        earlier.zeros.abs_diff(self.zeros) <= CHANCE_ZEROS && earlier.pixels != self.pixels
    }
}

impl BlankTailCheck {
    /// Whether the frame that was refused last was a whole one after all, which this one has replaced.
    pub fn is_replacement(&self, file: &Path, tail: FrameTail) -> bool {
        self.refused_in(file).is_some_and(|earlier| {
            tail.has_black_rows_of(earlier) || earlier.time.zip(tail.time).is_some_and(|(a, b)| a != b)
        })
    }

    /// Whether a frame is filled.
    pub fn accepts(&mut self, file: &Path, tail: FrameTail, is_final: bool) -> bool {
        let has_black_rows = self.refused_in(file).is_some_and(|earlier| tail.has_black_rows_of(earlier));
        let is_filled = is_final || has_black_rows || tail.zeros <= self.usual + CHANCE_ZEROS;
        if is_filled {
            self.usual = tail.zeros;
        }
        self.refused = (!is_filled).then(|| (file.into(), tail));
        is_filled
    }

    fn refused_in(&self, file: &Path) -> Option<FrameTail> {
        self.refused.as_ref().filter(|(earlier, _)| earlier == file).map(|&(_, tail)| tail)
    }
}

/// How many zeros `bytes` end in, or 0 if such runs are common in them, as in a sky that is clipped to black.
pub fn trailing_zeros(bytes: &[u8]) -> usize {
    let mut runs = bytes.rsplit(|&byte| byte != 0).map(<[u8]>::len);
    let last = runs.next().unwrap_or(0);
    if last > CHANCE_ZEROS && runs.all(|run| 2 * run < last) { last } else { 0 }
}

fn is_recording(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("ser"))
        || matches!(split_image_name(&path.to_string_lossy()), Some((_, FormatFidelity::Video)))
}

/// The time since a file last changed, which is only as good as the clock of the machine that holds it.
fn age(metadata: Metadata) -> Option<Duration> {
    // A copy may have the original's time from its start, but it can't hide when it was created.
    let created = metadata.created().ok().and_then(|time| Timestamp::try_from(time).ok());
    Timestamp::now().duration_since(modified(&metadata).max(created)?).try_into().ok()
}
