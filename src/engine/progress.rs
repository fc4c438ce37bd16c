//! When a daemon's engine reports its progress between snapshots.

use std::time::{Duration, Instant};

use crate::sources::Bookmark;

/// The time between reports while frames keep coming.
pub const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// Reports are also this many times further apart than one takes, which is chiefly to close the open tracks.
const SPACING: u32 = 50;

pub struct ProgressTimer {
    /// The bookmark after the last record, if it is known and has yet to be reported.
    pub reached: Option<Bookmark>,
    /// When the last report began, and how long it took.
    last: (Instant, Duration),
}

impl ProgressTimer {
    pub fn new() -> Self {
        Self { reached: None, last: (Instant::now(), Duration::ZERO) }
    }

    /// The bookmark to report now, if any. An idle engine does not wait for the interval, and the last is always due.
    pub fn take_if_due(&mut self, is_idle: bool, is_last: bool) -> Option<Bookmark> {
        let (began, took) = self.last;
        let interval = (SPACING * took).max(if is_idle { Duration::ZERO } else { PROGRESS_INTERVAL });
        let due = self.reached.take_if(|_| is_last || began.elapsed() >= interval);
        due.inspect(|_| self.last.0 = Instant::now())
    }

    /// Notes that the report has been made.
    pub fn end(&mut self) {
        self.last.1 = self.last.0.elapsed();
    }
}
