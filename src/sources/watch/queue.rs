//! The files that wait, in the order in which they will be taken.
//!
//! Files that have come since the last were put in order are sorted together, as `run` sorts a folder, when the
//! readers need them. So a backlog is sorted once, and a file that comes alone not at all.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::completion::PendingFile;
use super::events::FileChange;
use super::reading::FileReading;
use super::rewrites::RewrittenFiles;
use super::version::FileVersion;
use crate::sources::config::Config;
use crate::sources::copies::partition_copies;
use crate::sources::order::sort_by_time;
use crate::sources::selection::natural_order;

#[derive(Default)]
pub struct FileQueue {
    pub turns: VecDeque<FileTurn>,
    /// The files that have no turn yet, in order of arrival.
    arrived: Vec<PathBuf>,
    /// For each file that has arrived or has a turn, unless that turn is for a version that was read ahead.
    pub pending: HashMap<PathBuf, PendingFile>,
    pub rewritten: RewrittenFiles,
    /// The name under which each version of a waiting file was last seen, which tells a move from a deletion.
    names: HashMap<FileVersion, PathBuf>,
}

/// A place in the order.
pub struct FileTurn {
    pub file: PathBuf,
    /// When the file, or this version of it, was heard of.
    pub arrived: Instant,
    pub reading: Option<FileReading>,
    /// The memory that is set aside for a version of a rewritten file, which was read ahead of its turn.
    pub held_bytes: Option<u64>,
    /// The versions of the file that were overwritten unread, just before this one.
    pub lost_before: u64,
}

impl FileQueue {
    /// Adds a file that has `version` now, unless it waits already.
    pub fn add(&mut self, file: &Path, version: FileVersion) {
        if !self.pending.contains_key(file) {
            self.pending.insert(file.into(), PendingFile::seen_as(version));
            self.arrived.push(file.into());
        }
    }

    /// Adds a `version` of a rewritten file, ahead of the files that came after it. It replaces any turn of that file
    /// that is not being read.
    pub fn add_version(&mut self, turn: FileTurn, version: FileVersion, root: &Path, config: &Config) {
        self.order_arrivals(root, config);
        let is_unread = |other: &FileTurn| other.file == turn.file && other.reading.is_none();
        if let Some(pending) = self.pending.remove(&turn.file)
            && let Some(place) = self.turns.iter().position(is_unread)
        {
            // The files behind the first have waited for it to be completed, and a listing may precede the events.
            if place == 0 || pending.found.is_some_and(|(found, _)| found == version) {
                let FileTurn { arrived, lost_before, .. } = self.turns[place];
                self.turns[place] = FileTurn { arrived, lost_before: lost_before + turn.lost_before, ..turn };
                return;
            }
            self.turns.remove(place);
        }
        let stays_ahead = |(place, other): (usize, &FileTurn)| {
            other.arrived <= turn.arrived || place == 0 && other.reading.is_some()
        };
        let place = self.turns.iter().enumerate().rposition(stays_ahead).map_or(0, |last| last + 1);
        self.turns.insert(place, turn);
    }

    /// Passes on a count of lost versions to the file's next version.
    pub fn add_lost(&mut self, file: &Path, lost: u64) {
        match self.turns.iter_mut().find(|turn| turn.file == file) {
            Some(next) => next.lost_before += lost,
            None => self.rewritten.add_lost(file, lost),
        }
    }

    /// Records what an event or a listing says of a file, which has `version` now.
    pub fn on_event(&mut self, file: &Path, change: FileChange, version: FileVersion) {
        let is_there = version != FileVersion::MISSING;
        if let Some(pending) = self.pending.get_mut(file) {
            pending.on_event(change);
            is_there.then(|| pending.observe(version));
        }
        if is_there && change != FileChange::Written && self.waiting() > 0 {
            self.names.insert(version, file.into());
        }
    }

    /// Moves the turns of `files` to the front, in this order.
    pub fn put_first(&mut self, files: impl IntoIterator<Item = PathBuf>) {
        let mut places = HashMap::new();
        for (place, file) in files.into_iter().enumerate() {
            places.entry(file).or_insert(place);
        }
        self.turns
            .make_contiguous()
            .sort_by_cached_key(|turn| places.get(&turn.file).map_or(usize::MAX, |&at| at));
    }

    /// Whether a version has been seen under another name than `file`.
    pub fn is_moved(&self, file: &Path, version: FileVersion) -> bool {
        self.names.get(&version).is_some_and(|name| name != file)
    }

    /// Gives turns to the files that have arrived.
    pub fn order_arrivals(&mut self, root: &Path, config: &Config) {
        let mut files = std::mem::take(&mut self.arrived);
        if files.len() > 1 {
            // The file that is being written has no time yet.
            let is_begun =
                |file: &PathBuf| root.join(file).metadata().is_ok_and(|metadata| metadata.len() == 0);
            let is_written =
                |file| self.pending.get(file).is_some_and(|file| file.last_change == FileChange::Written);
            let whole = files.iter().rposition(|file| !is_written(file) && !is_begun(file));
            let unfinished = files.split_off(whole.map_or(0, |last| last + 1));
            files.sort_by(|a, b| natural_order(a, b));
            sort_by_time(root, &mut files, config);
            // A copy goes behind its original, by which it is then known.
            let (frames, copies) = partition_copies(root, files, config);
            files = [frames, copies, unfinished].concat();
        }
        for file in files {
            let found = self.pending.get(&file).and_then(|pending| pending.found);
            let arrived = found.map_or_else(Instant::now, |(_, time)| time);
            self.turns.push_back(FileTurn { file, arrived, reading: None, held_bytes: None, lost_before: 0 });
        }
    }

    /// Takes away the first turn, with what is known of its file.
    pub fn pop(&mut self) -> Option<(FileTurn, Option<PendingFile>)> {
        let turn = self.turns.pop_front()?;
        let pending = turn.held_bytes.is_none().then(|| self.pending.remove(&turn.file)).flatten();
        // The room that a backlog took is given back.
        if self.waiting() == 0 {
            (self.turns, self.pending, self.names) = Default::default();
        } else if self.names.len() > 4 * self.waiting() as usize {
            self.names.retain(|_, file| self.pending.contains_key(file));
        }
        Some((turn, pending))
    }

    /// Forgets the files that can be found again by a listing.
    pub fn clear(&mut self) {
        self.turns.retain(|turn| turn.held_bytes.is_some());
        self.arrived.clear();
        self.pending.clear();
    }

    /// For when events were lost, since a close may be among them.
    pub fn forget_changes(&mut self) {
        self.pending.values_mut().for_each(|pending| pending.last_change = FileChange::Unspecified);
        self.rewritten.forget_changes();
    }

    pub fn waiting(&self) -> u64 {
        (self.turns.len() + self.arrived.len()) as u64
    }
}
