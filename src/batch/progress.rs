//! How far a batch has come, by the bytes of its input.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The state of the sequences that were left to do.
#[derive(Clone, Copy)]
pub struct BatchProgress {
    /// Those that have ended, for better or worse.
    pub ended: usize,
    /// All of them.
    pub sequences: usize,
    /// Bytes.
    done: u64,
    /// The bytes of `done` that took no time: they were resumed after, or failed.
    leapt: u64,
    total: u64,
    started: Instant,
}

impl BatchProgress {
    /// From 0 to 1.
    pub fn share(&self) -> f64 {
        self.done as f64 / self.total.max(1) as f64
    }

    /// At the pace so far, once there is one.
    pub fn time_left(&self) -> Option<Duration> {
        let ratio = (self.total - self.done) as f64 / (self.done - self.leapt) as f64;
        Duration::try_from_secs_f64(self.started.elapsed().as_secs_f64() * ratio).ok()
    }
}

/// Gathers the progress of all jobs, and shows each change.
pub struct ProgressAggregator<'a> {
    progress: Mutex<BatchProgress>,
    show: &'a (dyn Fn(&BatchProgress) + Sync),
}

/// One sequence's part of a meter.
pub struct JobProgress<'a> {
    meter: &'a ProgressAggregator<'a>,
    bytes_left: Mutex<u64>,
}

impl<'a> ProgressAggregator<'a> {
    pub fn new(sequences: usize, total: u64, show: &'a (dyn Fn(&BatchProgress) + Sync)) -> Self {
        let progress =
            BatchProgress { ended: 0, sequences, done: 0, leapt: 0, total, started: Instant::now() };
        Self { progress: Mutex::new(progress), show }
    }

    pub fn dial(&self, bytes: u64) -> JobProgress<'_> {
        JobProgress { meter: self, bytes_left: Mutex::new(bytes) }
    }
}

impl JobProgress<'_> {
    /// Counts bytes that were processed just now.
    pub fn advance(&self, bytes: u64) {
        self.turn(bytes, |_, _| {});
    }

    /// Counts bytes that took no time.
    pub fn leap(&self, bytes: u64) {
        self.turn(bytes, |progress, bytes| progress.leapt += bytes);
    }

    /// Counts the rest of the sequence.
    pub fn end(self) -> BatchProgress {
        self.turn(u64::MAX, |progress, _| progress.ended += 1)
    }

    fn turn(&self, bytes: u64, also: impl FnOnce(&mut BatchProgress, u64)) -> BatchProgress {
        let (mut left, mut progress) = (self.bytes_left.lock(), self.meter.progress.lock());
        let bytes = bytes.min(*left);
        *left -= bytes;
        progress.done += bytes;
        also(&mut progress, bytes);
        (self.meter.show)(&progress);
        *progress
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_took_no_time_does_not_flatter_the_estimate() {
        let meter = ProgressAggregator::new(2, 1000, &|_| {});
        meter.progress.lock().started -= Duration::from_secs(10);
        let dial = meter.dial(600);
        dial.leap(500);
        assert_eq!(meter.progress.lock().time_left(), None);
        dial.advance(7000);
        let progress = dial.end();
        assert_eq!((progress.ended, progress.share()), (1, 0.6));
        assert!((40..60).contains(&progress.time_left().unwrap().as_secs()));
    }
}
