//! The closing summary of a batch or a merge.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::core::summary::RunSummary;

/// What became of the sequences.
#[derive(Default)]
pub struct BatchSummary {
    /// How many there are of each kind, by its word.
    kinds: Vec<(&'static str, usize)>,
    frames: u64,
    tracks: Option<u64>,
    troubles: Vec<BatchProblem>,
    /// Whether a signal ended the batch early.
    pub interrupted: bool,
}

/// A sequence or a folder that needs looking into.
pub struct BatchProblem {
    /// As in "failed".
    pub word: &'static str,
    pub name: PathBuf,
    pub cause: String,
}

impl BatchSummary {
    /// Whether any input has no results.
    pub fn skipped_input(&self) -> bool {
        !self.troubles.is_empty()
    }

    pub(super) fn troubles(&self) -> &[BatchProblem] {
        &self.troubles
    }

    /// Counts a sequence that has results.
    pub(super) fn add_results(&mut self, word: &'static str, name: &Path, summary: &RunSummary) {
        self.add(word);
        self.frames += summary.frames();
        if let Some(tracks) = summary.tracks {
            *self.tracks.get_or_insert(0) += tracks;
        }
        if summary.skipped_input() {
            self.note("incomplete", name, "some frames are unreadable; frames.csv names them");
        }
    }

    /// Counts a sequence that has none.
    pub(super) fn add_trouble(&mut self, word: &'static str, name: &Path, cause: &str) {
        self.add(word);
        self.note(word, name, cause);
    }

    pub(super) fn add_altered_table(&mut self, name: &Path, held: u64, found: u64) {
        let cause =
            format!("its tracks.csv has {held} tracks, not {found}; remove it to have the sequence redone");
        self.note("altered", name, &cause);
    }

    pub(super) fn add_unreadable_folder(&mut self, name: &Path, cause: &str) {
        self.note("unreadable", name, &format!("can't list the folder: {cause}"));
    }

    /// Counts a sequence.
    pub(super) fn add(&mut self, word: &'static str) {
        match self.kinds.iter_mut().find(|(known, _)| *known == word) {
            Some((_, count)) => *count += 1,
            None => self.kinds.push((word, 1)),
        }
    }

    fn note(&mut self, word: &'static str, name: &Path, cause: &str) {
        self.troubles.push(BatchProblem { word, name: name.into(), cause: cause.into() });
    }

    /// The counts, each with its label.
    pub(super) fn totals(&self) -> Vec<(&'static str, String)> {
        let kinds = Vec::from_iter(self.kinds.iter().map(|(word, count)| format!("{count} {word}")));
        let all: usize = self.kinds.iter().map(|(_, count)| count).sum();
        let sequences = if all == 0 { "0".to_owned() } else { format!("{all} ({})", kinds.join(", ")) };
        let mut totals = vec![("sequences", sequences), ("frames", self.frames.to_string())];
        totals.extend(self.tracks.map(|tracks| ("tracks", tracks.to_string())));
        totals
    }
}

/// A name as text. Bytes that are not UTF-8 are written as `\xe9`, so that two names stay two.
pub fn spelled(name: &Path) -> String {
    let chunks = name.as_os_str().as_encoded_bytes().utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

impl fmt::Display for BatchSummary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.interrupted {
            writeln!(out, "Interrupted; the same command carries on from here.")?;
        }
        let trouble = |BatchProblem { word, name, cause }: &BatchProblem| {
            (*word, format!("{}: {cause}", spelled(name)))
        };
        let lines = self.totals().into_iter().chain(self.troubles.iter().map(trouble));
        let lines = lines.map(|(label, text)| format!("{label:<12}{}", text.replace(char::is_control, "?")));
        out.write_str(&Vec::from_iter(lines).join("\n"))
    }
}
