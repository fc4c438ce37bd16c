//! Finds the new and changed files of a watched folder, from events and from listings.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::events::{FileChange, FileEvent};
use super::index::{IngestIndex, path_hash};
use super::queue::FileQueue;
use super::rewrites::POLL_INTERVAL;
use super::tree::FolderTree;
use super::version::{FileVersion, path_text};
use crate::formats::{FormatFidelity, split_image_name};
use crate::sources::copies::split_counter;
use crate::sources::selection::{FormatSelection, natural_order};

/// After a scan, the next waits this many times as long as it took, which keeps a large folder cheap. They
/// are for a scan of all files, one that found no folder changed, one that had some to list, and one that
/// made up for lost events.
const FULL_PAUSE_FACTOR: u32 = 1000;
const IDLE_PAUSE_FACTOR: u32 = 250;
const BUSY_PAUSE_FACTOR: u32 = 20;
const OVERFLOW_PAUSE_FACTOR: u32 = 4;
/// The pauses are limited, so that a share that hung for a while is not left alone for the night.
const MAX_FULL_PAUSE: Duration = Duration::from_secs(1800);
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// How long to wait for the frame that a file may be the preview of.
const PREVIEW_WAIT: Duration = Duration::from_secs(1);

/// Keeps the queue of files filled.
pub struct FileFinder {
    pub tree: FolderTree,
    pub queue: FileQueue,
    selection: FormatSelection,
    /// Since when the counts of the formats have called for another selection than the current one.
    reselect_since: Option<Instant>,
    /// The shortest time between two scans.
    interval: Duration,
    /// When to list the folders that have changed.
    next_scan: Instant,
    /// When to list all folders, since a folder's time may hide a change.
    next_full_scan: Instant,
    /// Whether files may have been missed, and from when on a listing may make up for that.
    has_gaps: bool,
    next_recovery: Instant,
    caught_up: Option<Instant>,
}

impl FileFinder {
    pub fn new(tree: FolderTree, interval: Duration) -> Self {
        let now = Instant::now();
        Self {
            tree,
            queue: FileQueue::default(),
            selection: FormatSelection::BEST,
            reselect_since: None,
            interval,
            next_scan: now,
            next_full_scan: now,
            has_gaps: false,
            next_recovery: now,
            caught_up: None,
        }
    }

    pub fn root(&self) -> &Path {
        &self.tree.scope.root
    }

    /// Does what is due, and tells when more will be, if no event comes first.
    pub fn update(&mut self, index: &mut IngestIndex) -> Instant {
        if self.tree.events.take_overflow() {
            self.has_gaps = true;
            self.queue.forget_changes();
        }
        let now = Instant::now();
        if self.has_gaps && now < self.next_recovery {
            // Newer files must not get ahead of those that were missed.
            self.tree.events.queue.try_iter().for_each(drop);
            return self.next_recovery;
        }
        if self.has_gaps || now >= self.next_scan.max(self.next_full_scan) {
            self.scan_all(index);
        } else if now >= self.next_scan {
            self.scan_changed(index);
        }
        // Events that come meanwhile must not hold up the files for ever.
        for _ in 0..self.tree.events.queue.len() {
            let Some(event) = self.tree.events.next() else { return now };
            self.on_event(&event, index);
        }
        self.next_scan
    }

    /// Catches up with the events and with the folders' changes, unless that has just been done.
    pub fn catch_up(&mut self, index: &mut IngestIndex) {
        if self.caught_up.is_none_or(|time| time.elapsed() >= POLL_INTERVAL) {
            self.next_scan = Instant::now();
            self.update(index);
            self.caught_up = Some(Instant::now());
        }
    }

    /// Lists the folders that have changed without an event.
    fn scan_changed(&mut self, index: &mut IngestIndex) {
        let started = Instant::now();
        let changed = self.tree.changed();
        self.list(&changed, index);
        let pause =
            started.elapsed() * if changed.is_empty() { IDLE_PAUSE_FACTOR } else { BUSY_PAUSE_FACTOR };
        self.next_scan = Instant::now() + pause.min(MAX_PAUSE).max(self.interval);
    }

    fn scan_all(&mut self, index: &mut IngestIndex) {
        let started = Instant::now();
        if std::mem::take(&mut self.has_gaps) {
            self.queue.forget_changes();
        }
        self.list(&self.tree.all(), index);
        let (now, took) = (Instant::now(), started.elapsed());
        self.next_full_scan = now + (took * FULL_PAUSE_FACTOR).min(MAX_FULL_PAUSE);
        self.next_recovery = now + (took * OVERFLOW_PAUSE_FACTOR).min(MAX_PAUSE);
        self.next_scan = now + self.interval;
    }

    /// Queues the new and changed files in `folders`.
    fn list(&mut self, folders: &[PathBuf], index: &mut IngestIndex) {
        let mut found = self.wanted_in(folders, index, |_| true);
        // A listing may catch a file that came while it ran and miss the one before. The next has that one.
        let Some(last) = found.iter().map(|(file, _)| file).max_by(|a, b| natural_order(a, b)) else {
            return;
        };
        let listed: HashSet<&Path> = found.iter().map(|(file, _)| &**file).collect();
        let is_missed = |file: &Path| !listed.contains(file) && natural_order(file, last).is_lt();
        let missed = self.wanted_in(&self.tree.within(folders), index, is_missed);
        found.extend(missed);
        found.sort_by(|(a, _), (b, _)| natural_order(a, b));
        for (file, version) in found {
            self.queue.add(&file, version);
            self.queue.on_event(&file, FileChange::Unspecified, version);
        }
    }

    fn wanted_in(
        &mut self,
        folders: &[PathBuf],
        index: &mut IngestIndex,
        filter: impl Fn(&Path) -> bool,
    ) -> Vec<(PathBuf, FileVersion)> {
        let (mut wanted, root) = (Vec::new(), self.root().to_owned());
        self.tree.list(folders, |file, fidelity| {
            if !filter(&file) || self.queue.pending.contains_key(&file) {
                return;
            }
            index.count(&path_text(&file), fidelity);
            let version = self.selection.includes(fidelity).then(|| FileVersion::at(&root.join(&file)));
            let is_new = |&version: &FileVersion| {
                index.finished_version(&path_text(&file)) != Some(version)
                    && !self.queue.rewritten.covers(&file, version)
            };
            wanted.extend(version.filter(is_new).map(|version| (file, version)));
        });
        wanted
    }

    fn on_event(&mut self, event: &FileEvent, index: &mut IngestIndex) {
        let FileEvent { path, change, is_deletion, time } = event;
        let Some(file) = self.tree.on_event(path) else { return };
        if self.tree.contains(file) || *change != FileChange::Written && path.is_dir() {
            return self.list(&[file.into()], index);
        }
        let Some(fidelity) = self.tree.scope.fidelity(file) else { return };
        let (text, version) = (path_text(file), FileVersion::at(path));
        let is_there = version != FileVersion::MISSING || path.is_symlink();
        // After a write even a known version is read, since two writes in one tick of the clock give the same.
        let is_known = *change == FileChange::Unspecified && index.finished_version(&text) == Some(version);
        if is_there && !is_known {
            index.count(&text, fidelity);
            let may_be_selected =
                index.format_counts.selection().is_some_and(|wanted| wanted.includes(fidelity));
            let may_be_rewritten =
                may_be_selected && (index.entry_of_path(&text).is_some() || !has_counter(file));
            if !(may_be_rewritten && self.queue.rewritten.on_event(file, *change, *time))
                && self.selection.includes(fidelity)
            {
                self.queue.add(file, version);
            }
        } else if !is_there && self.selection.includes(fidelity) && index.entry_of_path(&text).is_none() {
            // It went before its close was heard of. The events to come tell a deletion from a move.
            if *change == FileChange::Finished {
                self.queue.add(file, version);
            } else if *is_deletion && let Some(pending) = self.queue.pending.get_mut(file) {
                pending.on_deletion();
            }
        }
        self.queue.on_event(file, *change, version);
    }

    /// Whether only an event or a scan can bring work.
    pub fn is_idle(&self) -> bool {
        self.queue.waiting() == 0
            && self.queue.rewritten.is_empty()
            && self.reselect_since.is_none()
            && !self.has_gaps
    }

    /// Selects the formats that their counts call for, and tells whether they were selected already.
    /// A preview may come before its frame, so worse formats are let in only after a while.
    pub fn update_selection(&mut self, index: &IngestIndex) -> bool {
        let selection = index.format_counts.selection().unwrap_or(self.selection);
        if selection == self.selection {
            self.reselect_since = None;
            return true;
        }
        if selection > self.selection
            || self.reselect_since.get_or_insert_with(Instant::now).elapsed() >= PREVIEW_WAIT
        {
            (self.selection, self.reselect_since) = (selection, None);
            (self.has_gaps, self.next_recovery) = (true, Instant::now());
            self.queue.clear();
        }
        false
    }

    /// Whether a file is of a format that is selected.
    pub fn is_selected(&self, file: &Path) -> bool {
        let is_included = |(_, fidelity): (_, FormatFidelity)| self.selection.includes(fidelity);
        split_image_name(&file.to_string_lossy()).is_some_and(is_included)
    }

    /// The hashes of the paths of all images that are there.
    pub fn present_files(&mut self) -> HashSet<u64> {
        let mut present = HashSet::new();
        self.tree.list(&self.tree.all(), |file, _| present.extend([path_hash(&path_text(&file))]));
        // The folders now count as listed, so this listing must not hide their new files.
        (self.next_scan, self.next_full_scan) = (Instant::now(), Instant::now());
        present
    }
}

/// Whether a file's own name holds a number. A camera is likely to use any other name again.
pub fn has_counter(file: &Path) -> bool {
    split_counter(&path_text(file)).is_some()
}
