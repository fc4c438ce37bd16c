//! How far a batch has come, by the bytes of its input, and how it has ended.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::core::summary::RunSummary;

/// The state of the sequences that were left to do.
#[derive(Clone, Copy)]
pub struct BatchProgress {
    /// Those that have ended, whether or not they failed.
    pub ended: usize,
    /// All of them.
    pub sequences: usize,
    /// Bytes.
    done: u64,
    /// The bytes of `done` that took no time: an earlier run did them, or their job failed.
    skipped: u64,
    total: u64,
    started: Instant,
}

impl BatchProgress {
    /// From 0 to 1.
    pub fn fraction_done(&self) -> f64 {
        self.done as f64 / self.total.max(1) as f64
    }

    /// At the pace so far, once there is one.
    pub fn time_left(&self) -> Option<Duration> {
        let ratio = (self.total - self.done) as f64 / (self.done - self.skipped) as f64;
        Duration::try_from_secs_f64(self.started.elapsed().as_secs_f64() * ratio).ok()
    }
}

/// Gathers the progress of all jobs, and shows each change.
pub struct ProgressAggregator<'a> {
    progress: Mutex<BatchProgress>,
    show: &'a (dyn Fn(&BatchProgress) + Sync),
}

/// One sequence's part of the progress.
pub struct JobProgress<'a> {
    aggregator: &'a ProgressAggregator<'a>,
    bytes_left: Mutex<u64>,
}

impl<'a> ProgressAggregator<'a> {
    pub fn new(sequences: usize, total: u64, show: &'a (dyn Fn(&BatchProgress) + Sync)) -> Self {
        let progress =
            BatchProgress { ended: 0, sequences, done: 0, skipped: 0, total, started: Instant::now() };
        Self { progress: Mutex::new(progress), show }
    }

    pub fn job(&self, bytes: u64) -> JobProgress<'_> {
        JobProgress { aggregator: self, bytes_left: Mutex::new(bytes) }
    }
}

impl JobProgress<'_> {
    /// Counts bytes that were processed just now.
    pub fn advance(&self, bytes: u64) {
        self.count(bytes, |_, _| {});
    }

    /// Counts bytes that took no time.
    pub fn skip(&self, bytes: u64) {
        self.count(bytes, |progress, bytes| progress.skipped += bytes);
    }

    /// Counts the rest of the sequence.
    pub fn end(self) -> BatchProgress {
        self.count(u64::MAX, |progress, _| progress.ended += 1)
    }

    fn count(&self, bytes: u64, also: impl FnOnce(&mut BatchProgress, u64)) -> BatchProgress {
        let (mut left, mut progress) = (self.bytes_left.lock(), self.aggregator.progress.lock());
        let bytes = bytes.min(*left);
        *left -= bytes;
        progress.done += bytes;
        also(&mut progress, bytes);
        (self.aggregator.show)(&progress);
        *progress
    }
}

/// What became of the sequences: the closing summary of a batch or a merge.
#[derive(Default)]
pub struct BatchSummary {
    /// How many there are in each state.
    states: Vec<(&'static str, usize)>,
    frames: u64,
    tracks: Option<u64>,
    /// The sequences whose earlier results were set aside.
    set_aside: Vec<String>,
    pub(super) problems: Vec<BatchProblem>,
    /// Whether a signal ended the batch early.
    pub interrupted: bool,
}

/// A sequence or a folder that needs looking into.
pub struct BatchProblem {
    /// As in "failed".
    pub state: &'static str,
    pub name: PathBuf,
    pub cause: String,
}

impl BatchSummary {
    /// Whether any input has no results.
    pub fn skipped_input(&self) -> bool {
        !self.problems.is_empty()
    }

    /// Counts a sequence that has results.
    pub(super) fn add_results(&mut self, state: &'static str, name: &Path, summary: &RunSummary) {
        self.add(state);
        self.frames += summary.frames();
        if let Some(tracks) = summary.tracks {
            *self.tracks.get_or_insert(0) += tracks;
        }
        self.set_aside.extend(summary.has_set_aside.then(|| escape_name(name)));
        if summary.has_unreadable_frames() {
            self.add_problem("incomplete", name, "some frames are unreadable; frames.csv names them");
        }
    }

    /// Counts a sequence that has none.
    pub(super) fn add_without_results(&mut self, state: &'static str, name: &Path, cause: &str) {
        self.add(state);
        self.add_problem(state, name, cause);
    }

    pub(super) fn add_unreadable_folder(&mut self, name: &Path, cause: &str) {
        self.add_problem("unreadable", name, &format!("can't list the folder: {cause}"));
    }

    /// Counts a sequence.
    pub(super) fn add(&mut self, state: &'static str) {
        match self.states.iter_mut().find(|(known, _)| *known == state) {
            Some((_, count)) => *count += 1,
            None => self.states.push((state, 1)),
        }
    }

    /// Lists something that needs looking into, without counting a sequence.
    pub(super) fn add_problem(&mut self, state: &'static str, name: &Path, cause: &str) {
        self.problems.push(BatchProblem { state, name: name.into(), cause: cause.into() });
    }

    /// The counts, each with its label.
    pub(super) fn counts(&self) -> Vec<(&'static str, String)> {
        let states = Vec::from_iter(self.states.iter().map(|(state, count)| format!("{count} {state}")));
        let all: usize = self.states.iter().map(|(_, count)| count).sum();
        let sequences = if all == 0 { "0".to_owned() } else { format!("{all} ({})", states.join(", ")) };
        let mut counts = vec![("sequences", sequences), ("frames", self.frames.to_string())];
        counts.extend(self.tracks.map(|tracks| ("tracks", tracks.to_string())));
        if !self.set_aside.is_empty() {
            counts.push(("set aside", format!("the earlier results of {}", self.set_aside.join(", "))));
        }
        counts
    }
}

/// A name as text. Bytes that are not UTF-8 are written as `\xe9`, so that two names stay two.
pub fn escape_name(name: &Path) -> String {
    let chunks = name.as_os_str().as_encoded_bytes().utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

impl fmt::Display for BatchSummary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.interrupted {
            writeln!(out, "Interrupted; the same command carries on from here.")?;
        }
        let problem = |BatchProblem { state, name, cause }: &BatchProblem| {
            (*state, format!("{}: {cause}", escape_name(name)))
        };
        let lines = self.counts().into_iter().chain(self.problems.iter().map(problem));
        let lines = lines.map(|(label, text)| format!("{label:<12}{}", text.replace(char::is_control, "?")));
        out.write_str(&Vec::from_iter(lines).join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_took_no_time_does_not_shorten_the_estimate() {
        let aggregator = ProgressAggregator::new(2, 1000, &|_| {});
        aggregator.progress.lock().started -= Duration::from_secs(10);
        let job = aggregator.job(600);
        job.skip(500);
        assert_eq!(aggregator.progress.lock().time_left(), None);
        job.advance(7000);
        let progress = job.end();
        assert_eq!((progress.ended, progress.fraction_done()), (1, 0.6));
        assert!((40..60).contains(&progress.time_left().unwrap().as_secs()));
    }
}
