//! Finds the files of a watched folder, from events and from listings, and queues them in natural order.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::completion::PendingFile;
use super::events::FileChange;
use super::ingest::{FileVersion, IngestIndex, IngestStatus, path_text};
use super::tree::FolderTree;
use crate::formats::FormatFidelity;
use crate::sources::selection::{FormatCounts, FormatSelection, natural_order};

/// After a scan, the next waits this many times as long as it took, which keeps a large folder cheap. They
/// are for a scan of all files, one that found no folder changed, and one that had some to list.
const FULL_PAUSE_FACTOR: u32 = 1000;
const IDLE_PAUSE_FACTOR: u32 = 250;
const BUSY_PAUSE_FACTOR: u32 = 20;
/// The pauses are limited, so that a share that hung for a while is not left alone for the night.
const MAX_FULL_PAUSE: Duration = Duration::from_secs(1800);
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// The most files in the queue.
const QUEUE_CAPACITY: usize = if cfg!(test) { 16 } else { 4096 };

/// Keeps the queue of files filled.
pub struct FileFinder {
    pub tree: FolderTree,
    pub filter: FileFilter,
    /// The shortest time between two scans.
    interval: Duration,
    /// When to list the folders that have changed.
    next_scan: Instant,
    /// When to list all folders, since a folder's time may hide a change.
    next_full_scan: Instant,
}

/// The queue, and what decides which files enter it.
pub struct FileFilter {
    pub queue: FileQueue,
    pub index: Arc<Mutex<IngestIndex>>,
    /// The formats of all files that have been seen.
    pub format_counts: FormatCounts,
    pub selection: FormatSelection,
    pub root: PathBuf,
}

impl FileFinder {
    pub fn new(tree: FolderTree, filter: FileFilter, interval: Duration) -> Self {
        Self { tree, filter, interval, next_scan: Instant::now(), next_full_scan: Instant::now() }
    }

    /// Does what is due, and tells when more will be, if no event comes first.
    pub fn update(&mut self) -> Option<Instant> {
        if let Some(after) = self.filter.queue.start_refill() {
            self.scan_all(&after);
        } else if !self.filter.queue.is_behind() && Instant::now() >= self.next_scan {
            self.scan();
        }
        // Events that come meanwhile must not hold up the files for ever.
        for _ in 0..self.tree.events.queue.len() {
            let Some((path, change)) = self.tree.events.next() else { break };
            self.on_event(&path, change);
        }
        if self.tree.events.take_overflow() {
            self.filter.queue.mark_gaps();
        }
        (!self.filter.queue.is_behind()).then_some(self.next_scan)
    }

    fn scan(&mut self) {
        let started = Instant::now();
        if started >= self.next_full_scan {
            return self.scan_all(&NaturallySortedPath::default());
        }
        let changed = self.tree.changed();
        self.list(&changed, &NaturallySortedPath::default());
        let pause =
            started.elapsed() * if changed.is_empty() { IDLE_PAUSE_FACTOR } else { BUSY_PAUSE_FACTOR };
        self.next_scan = Instant::now() + pause.min(MAX_PAUSE).max(self.interval);
    }

    fn scan_all(&mut self, after: &NaturallySortedPath) {
        let started = Instant::now();
        self.list(&self.tree.all(), after);
        self.next_full_scan = Instant::now() + (started.elapsed() * FULL_PAUSE_FACTOR).min(MAX_FULL_PAUSE);
        self.next_scan = Instant::now() + self.interval;
    }

    /// Offers the queue the files in `folders` that come `after` a name.
    fn list(&mut self, folders: &[PathBuf], after: &NaturallySortedPath) {
        let is_refill = self.filter.queue.waiting() == 0;
        let mut last = None;
        self.tree.list(folders, |file, fidelity| {
            let name = NaturallySortedPath(file);
            if name > *after && self.filter.offer(&name, fidelity, is_refill) {
                last = last.take().max(Some(name));
            }
        });
        // A listing may catch a file that came while it ran and miss the one before. The next has that one.
        let Some(last) = last.map(|last| self.filter.queue.clip(last)) else { return };
        self.tree.list(&self.tree.within(folders), |file, fidelity| {
            let name = NaturallySortedPath(file);
            if name > *after && name < last {
                self.filter.offer(&name, fidelity, false);
            }
        });
    }

    fn on_event(&mut self, path: &Path, change: FileChange) {
        let Some(file) = self.tree.on_event(path) else { return };
        if self.tree.contains(file) || change != FileChange::Written && path.is_dir() {
            return self.list(&[file.into()], &NaturallySortedPath::default());
        }
        let Some(fidelity) = self.tree.scope.fidelity(file) else { return };
        let name = NaturallySortedPath(file.into());
        self.filter.offer(&name, fidelity, false);
        if let Some(pending) = self.filter.queue.files.get_mut(&name) {
            pending.on_event(change);
        }
    }
}

impl FileFilter {
    /// Starts with a queue that is due for a listing.
    pub fn new(root: PathBuf, index: Arc<Mutex<IngestIndex>>, format_counts: FormatCounts) -> Self {
        let mut queue = FileQueue::default();
        queue.reset();
        Self { queue, index, format_counts, selection: FormatSelection::BEST, root }
    }

    /// Offers the queue a file if it is new or has changed, and is no preview. Tells whether it did.
    fn offer(&mut self, name: &NaturallySortedPath, fidelity: FormatFidelity, is_refill: bool) -> bool {
        if self.queue.files.contains_key(name) {
            return false;
        }
        let status = self.index.lock().mark_seen(&path_text(&name.0));
        if status == IngestStatus::New {
            self.format_counts.add(fidelity);
        }
        let is_unchanged = || match status {
            IngestStatus::Taken(version) => version == FileVersion::at(&self.root.join(&name.0)),
            _ => false,
        };
        let is_wanted = self.selection.includes(fidelity) && !is_unchanged();
        if is_wanted {
            self.queue.offer(name.clone(), is_refill || status == IngestStatus::New);
        }
        is_wanted
    }
}

/// A path relative to the input, which sorts naturally. The default comes before all others.
#[derive(Clone, Default, PartialEq, Eq)]
struct NaturallySortedPath(PathBuf);

impl Ord for NaturallySortedPath {
    fn cmp(&self, other: &Self) -> Ordering {
        natural_order(&self.0, &other.0)
    }
}

impl PartialOrd for NaturallySortedPath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The next few thousand files. The rest stay in their folders until there is room.
#[derive(Default)]
pub struct FileQueue {
    files: BTreeMap<NaturallySortedPath, PendingFile>,
    /// Files after this are left out, and it takes a listing to find them.
    horizon: Option<NaturallySortedPath>,
    /// About how many those are.
    beyond: u64,
    /// Whether files before the horizon may be missing too.
    has_gaps: bool,
}

impl FileQueue {
    /// Adds a file that is before the horizon. One beyond it is only counted, and only if it `is_uncounted`.
    fn offer(&mut self, name: NaturallySortedPath, is_uncounted: bool) {
        if self.horizon.as_ref().is_some_and(|horizon| name > *horizon) {
            self.beyond += u64::from(is_uncounted);
            return;
        }
        self.files.entry(name).or_default();
        if self.files.len() > QUEUE_CAPACITY {
            self.files.pop_last();
            self.horizon = self.files.keys().next_back().cloned();
            self.beyond += 1;
        }
    }

    /// Notes that files may have been missed. Those that are here still come first.
    fn mark_gaps(&mut self) {
        self.horizon = Some(self.files.keys().next_back().cloned().unwrap_or_default());
        self.has_gaps = true;
        self.files.values_mut().for_each(PendingFile::forget_last_change);
    }

    /// Starts afresh, with a listing.
    pub fn reset(&mut self) {
        self.files.clear();
        self.mark_gaps();
    }

    /// If it is time for a listing, makes way for it, and gives the name after which files are wanted.
    fn start_refill(&mut self) -> Option<NaturallySortedPath> {
        let horizon = self.horizon.take_if(|_| self.files.is_empty())?;
        self.beyond = 0;
        Some(if std::mem::take(&mut self.has_gaps) { NaturallySortedPath::default() } else { horizon })
    }

    /// `name`, or the horizon if that comes first.
    fn clip(&self, name: NaturallySortedPath) -> NaturallySortedPath {
        self.horizon.iter().cloned().fold(name, NaturallySortedPath::min)
    }

    /// Whether files are left out, so that a listing is due once the queue is empty.
    pub fn is_behind(&self) -> bool {
        self.horizon.is_some()
    }

    pub fn waiting(&self) -> u64 {
        self.files.len() as u64 + self.beyond
    }

    pub fn names(&self) -> impl Iterator<Item = &Path> {
        self.files.keys().map(|name| &*name.0)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&Path, &mut PendingFile)> {
        self.files.iter_mut().map(|(name, pending)| (&*name.0, pending))
    }

    pub fn pop(&mut self) -> Option<PathBuf> {
        self.files.pop_first().map(|(name, _)| name.0)
    }
}
