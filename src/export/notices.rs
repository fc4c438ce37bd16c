//! What an export tells the observer: each thing once, with the tracks that it is about.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use tracing::{info, warn};

use crate::sinks::submission::{TrackNotice, placeholder_caution};
use crate::store::REVIEW_FILE;

/// A longer list ends with a count.
const MAX_LISTED: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TrackLabel {
    /// Its result's place among those of the export.
    pub result: usize,
    pub track: u64,
}

#[derive(Default)]
pub struct ExportNotices {
    /// Each result's folder, and what is added to its tracks' numbers.
    results: Vec<(PathBuf, u64)>,
    unreviewed: Vec<usize>,
    placeholders: Vec<&'static str>,
    /// The others about the station's details.
    cautions: Vec<String>,
    tracks: Vec<(TrackNotice, BTreeSet<TrackLabel>)>,
    found: usize,
    not_kept: usize,
    written: Vec<TrackLabel>,
}

impl ExportNotices {
    /// Returns the place of the next result.
    pub fn begin(&mut self, folder: &Path, numbers_used: u64) -> usize {
        self.results.push((folder.to_owned(), numbers_used));
        self.results.len() - 1
    }

    pub fn note_placeholders(&mut self, options: impl IntoIterator<Item = &'static str>) {
        add_new(&mut self.placeholders, options);
    }

    pub fn caution(&mut self, cautions: impl IntoIterator<Item = String>) {
        add_new(&mut self.cautions, cautions);
    }

    pub fn note(&mut self, label: &TrackLabel, notice: TrackNotice) {
        match self.tracks.iter_mut().find(|(earlier, _)| *earlier == notice) {
            Some((_, labels)) => drop(labels.insert(*label)),
            None => self.tracks.push((notice, [*label].into())),
        }
    }

    pub fn note_unreviewed(&mut self, result: usize) {
        self.unreviewed.push(result);
    }

    pub fn count_found(&mut self) {
        self.found += 1;
    }

    pub fn count_not_kept(&mut self) {
        self.not_kept += 1;
    }

    pub fn count_written(&mut self, label: &TrackLabel) {
        self.written.push(*label);
    }

    pub fn log(&self) {
        let folder = |result: usize| self.results[result].0.display();
        let name = |&TrackLabel { result, track }: &TrackLabel| match self.results.len() {
            1 => track.to_string(),
            _ => format!("{track} of {}", folder(result)),
        };
        for (notice, labels) in &self.tracks {
            let noun = if labels.len() == 1 { "track" } else { "tracks" };
            warn!("{noun} {}: {notice}", listed(labels.iter().map(name)));
        }
        if self.written.is_empty() {
            return warn!(
                "no track is written: {} found, {} not kept by a review",
                self.found, self.not_kept
            );
        }
        if !self.unreviewed.is_empty() {
            let folders = listed(self.unreviewed.iter().map(|&result| folder(result).to_string()));
            warn!("there is no {REVIEW_FILE} in {folders}, so tracks are written that nobody has looked at");
        }
        let placeholders = placeholder_caution(self.placeholders.iter().copied());
        placeholders.iter().chain(&self.cautions).for_each(|caution| warn!("{caution}"));
        for result in BTreeSet::from_iter(self.written.iter().map(|label| label.result)) {
            if let (folder, used @ 1..) = &self.results[result] {
                info!("the tracks of {} are numbered from {}", folder.display(), used.saturating_add(1));
            }
        }
        info!(
            "tracks: {} found, {} not kept by a review, {} written",
            self.found,
            self.not_kept,
            self.written.len()
        );
    }
}

fn add_new<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

fn listed(names: impl ExactSizeIterator<Item = String>) -> String {
    let more = names.len().saturating_sub(MAX_LISTED);
    let first = Vec::from_iter(names.take(MAX_LISTED)).join(", ");
    if more == 0 { first } else { format!("{first} and {more} more") }
}
