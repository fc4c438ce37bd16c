//! When the next checkpoint is due.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Checkpoints are this many times further apart than one takes to write.
const SPACING: f64 = 100.0;
/// What a disk is taken to write, in bytes per second, unless it has proved slower.
const DISK_SPEED: f64 = 300e6;
/// The least seconds between checkpoints that hold a history. Files can be read again, and disks wear.
const WITH_HISTORY: f64 = 30.0;
/// The same for those that hold none, and are small.
const WITHOUT: f64 = 2.0;

/// Shared by the engine, which asks, and the thread that writes checkpoints.
pub struct CheckpointTimer {
    /// Seconds, if the pipeline fixes them.
    interval: Option<f64>,
    /// Whether checkpoints hold the stages' state.
    pub saves_state: AtomicBool,
    last: Mutex<LastCheckpoint>,
}

struct LastCheckpoint {
    /// `None` while one is under way.
    ended: Option<Instant>,
    took: Duration,
}

impl CheckpointTimer {
    pub fn new(interval: Option<f64>) -> Self {
        Self {
            interval,
            saves_state: true.into(),
            last: Mutex::new(LastCheckpoint { ended: Some(Instant::now()), took: Duration::ZERO }),
        }
    }

    /// For a checkpoint with this much history.
    pub fn is_due(&self, bytes: usize) -> bool {
        let bytes = if self.saves_state.load(Ordering::Relaxed) { bytes } else { 0 };
        let last = self.last.lock();
        let interval = self.interval.unwrap_or_else(|| match bytes {
            0 => WITHOUT,
            _ => WITH_HISTORY.max(SPACING * last.took.as_secs_f64().max(bytes as f64 / DISK_SPEED)),
        });
        last.ended.is_some_and(|ended| ended.elapsed().as_secs_f64() >= interval)
    }

    pub fn begin(&self) -> bool {
        self.last.lock().ended = None;
        self.saves_state.load(Ordering::Relaxed)
    }

    pub fn end(&self, took: Duration) {
        *self.last.lock() = LastCheckpoint { ended: Some(Instant::now()), took };
    }
}
