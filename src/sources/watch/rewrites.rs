//! The names that a camera writes again and again, such as `latest.fits`.
//!
//! Such a file can't wait for its turn. Each version is read as soon as it is closed, and waits in memory.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::completion::{PendingFile, REWRITE_SETTLE_TIME, Readiness, SettledFile};
use super::events::FileChange;
use super::version::FileVersion;

/// The most names that are followed so. Others wait for their turn.
const MAX_NAMES: usize = 64;
/// The latest few are also checked this often, since a share shows no change when a file is overwritten.
const POLLED_NAMES: usize = 4;
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A file that is opened again sooner after its close is being completed, not overwritten.
pub const MIN_VERSION_LIFE: Duration = Duration::from_millis(30);

/// The files that may be overwritten at any moment, in the order in which they last changed.
#[derive(Default)]
pub struct RewrittenFiles {
    files: Vec<RewrittenFile>,
    polled: Option<Instant>,
}

struct RewrittenFile {
    file: PathBuf,
    /// Present while it has a version that no reading has started on.
    pending: Option<PendingFile>,
    /// The version that was last read, and its length.
    read: Option<(FileVersion, u64)>,
    /// The versions that have been overwritten unread since then.
    lost: u64,
    /// When its last change was heard of.
    changed: Instant,
    /// When the version that is pending was closed.
    closed: Option<Instant>,
    /// Since when no version has been complete.
    failing_since: Option<Instant>,
}

/// A version that is to be read at once.
pub struct SettledRewrite {
    pub file: PathBuf,
    pub settled: SettledFile,
    /// Whether it is longer than the version before, so that it has probably been extended.
    pub has_grown: bool,
    pub lost_before: u64,
    /// When its last change was heard of.
    pub changed: Instant,
}

impl RewrittenFiles {
    fn get_mut(&mut self, file: &Path) -> Option<&mut RewrittenFile> {
        self.files.iter_mut().find(|rewritten| rewritten.file == file)
    }

    /// Follows a file, unless too many others have changed.
    fn follow(&mut self, file: &Path) -> Option<&mut RewrittenFile> {
        let rewritten = match self.files.iter().position(|rewritten| rewritten.file == file) {
            Some(place) => self.files.remove(place),
            None => {
                if self.files.len() == MAX_NAMES {
                    self.files.remove(self.files.iter().position(|rewritten| rewritten.pending.is_none())?);
                }
                RewrittenFile {
                    file: file.into(),
                    pending: None,
                    read: None,
                    lost: 0,
                    changed: Instant::now(),
                    closed: None,
                    failing_since: None,
                }
            }
        };
        self.files.push(rewritten);
        self.files.last_mut()
    }

    /// Records an event of this `time`, and tells whether the file is followed.
    pub fn on_event(&mut self, file: &Path, change: FileChange, time: Instant) -> bool {
        let Some(rewritten) = self.follow(file) else { return false };
        if change != FileChange::Unspecified {
            let closed =
                std::mem::replace(&mut rewritten.closed, (change == FileChange::Finished).then_some(time));
            rewritten.lost += u64::from(closed.is_some_and(|closed| time - closed >= MIN_VERSION_LIFE));
        }
        rewritten.changed = Instant::now();
        rewritten.pending.get_or_insert_default().on_event(change);
        true
    }

    /// Whether this version of a file is being seen to.
    pub fn covers(&self, file: &Path, version: FileVersion) -> bool {
        let rewritten = self.files.iter().find(|rewritten| rewritten.file == file);
        rewritten
            .is_some_and(|file| file.pending.is_some() || file.read.is_some_and(|(read, _)| read == version))
    }

    pub fn add_lost(&mut self, file: &Path, lost: u64) {
        self.get_mut(file).into_iter().for_each(|rewritten| rewritten.lost += lost);
    }

    /// Notes that a version has proved incomplete.
    pub fn on_failure(&mut self, file: &Path) {
        self.get_mut(file).map(|rewritten| rewritten.failing_since.get_or_insert_with(Instant::now));
    }

    /// Notes that a version has given a sound frame.
    pub fn on_frame(&mut self, file: &Path) {
        self.get_mut(file).map(|rewritten| rewritten.failing_since.take());
    }

    /// Follows a file that has been read in its turn.
    pub fn on_read(&mut self, file: &Path, settled: SettledFile) {
        if let Some(rewritten) = self.follow(file) {
            rewritten.read = Some((settled.version, settled.length));
        }
    }

    /// For when events were lost, since a close may be among them.
    pub fn forget_changes(&mut self) {
        let pending = self.files.iter_mut().filter_map(|rewritten| rewritten.pending.as_mut());
        pending.for_each(|pending| pending.last_change = FileChange::Unspecified);
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// The first version whose writer is done. It counts as read.
    pub fn next_settled(&mut self, root: &Path, timeout: Duration) -> Option<SettledRewrite> {
        let is_poll_due = self.polled.is_none_or(|polled| polled.elapsed() >= POLL_INTERVAL);
        if is_poll_due {
            self.poll(root);
        }
        let mut place = 0;
        while let Some(rewritten) = self.files.get_mut(place) {
            let is_due =
                |pending: &&mut PendingFile| is_poll_due || pending.last_change == FileChange::Finished;
            let check = |pending: &mut PendingFile| {
                pending.check(&root.join(&rewritten.file), REWRITE_SETTLE_TIME, timeout)
            };
            match rewritten.pending.as_mut().filter(is_due).map(check) {
                Some(Readiness::Settled(settled)) => return Some(rewritten.take(settled, timeout)),
                Some(Readiness::Gone) => drop(self.files.remove(place)),
                Some(Readiness::Unsettled) | None => place += 1,
            }
        }
        if is_poll_due {
            self.polled = Some(Instant::now());
        }
        None
    }

    fn poll(&mut self, root: &Path) {
        for rewritten in self.files.iter_mut().rev().take(POLLED_NAMES) {
            let version = FileVersion::at(&root.join(&rewritten.file));
            if rewritten.pending.is_none() && rewritten.read.is_some_and(|(read, _)| read != version) {
                (rewritten.pending, rewritten.changed) =
                    (Some(PendingFile::seen_as(version)), Instant::now());
            }
        }
    }
}

impl RewrittenFile {
    fn take(&mut self, mut settled: SettledFile, timeout: Duration) -> SettledRewrite {
        // A file that is always replaced before its timeout would otherwise be broken in silence.
        settled.is_final |= self.failing_since.is_some_and(|since| since.elapsed() >= timeout);
        let before = self.read.replace((settled.version, settled.length));
        (self.pending, self.closed) = (None, None);
        SettledRewrite {
            file: self.file.clone(),
            settled,
            has_grown: before.is_some_and(|(_, length)| length < settled.length),
            lost_before: std::mem::take(&mut self.lost),
            changed: self.changed,
        }
    }
}
