//! Keeps the queue filled, from the system's events and from listings.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::events::FileChange;
use super::known::{FileVersion, IngestStatus, KnownFiles, spelling};
use super::queue::{FileQueue, NaturalPath};
use super::tree::FolderTree;
use crate::formats::FormatFidelity;
use crate::sources::selection::{FormatCounts, FormatSelection};

/// After a search, the next waits so many times as long as it took: one of all files, one that found
/// no folder changed, and one that had some to list. This is what keeps a large folder cheap.
const FULL_REST: u32 = 1000;
const IDLE_REST: u32 = 250;
const BUSY_REST: u32 = 20;
/// But a share that hung for a while must not be left alone for the night.
const LONGEST_FULL_REST: Duration = Duration::from_secs(1800);
const LONGEST_REST: Duration = Duration::from_secs(60);

pub struct FileFinder {
    pub tree: FolderTree,
    pub intake: FileFilter,
    /// The shortest time between two searches.
    interval: Duration,
    /// Of the folders that have changed, and of all, since a folder's time may hide a change.
    next_search: Instant,
    next_full_search: Instant,
}

/// Lets files into the queue.
pub struct FileFilter {
    pub queue: FileQueue,
    pub known: KnownFiles,
    /// Of every file that has been seen.
    pub census: FormatCounts,
    pub choice: FormatSelection,
    pub root: PathBuf,
}

impl FileFinder {
    pub fn new(tree: FolderTree, known: KnownFiles, census: FormatCounts, interval: Duration) -> Self {
        let root = tree.scope.root.clone();
        let mut intake =
            FileFilter { queue: FileQueue::default(), known, census, choice: FormatSelection::BEST, root };
        intake.queue.reset();
        Self { tree, intake, interval, next_search: Instant::now(), next_full_search: Instant::now() }
    }

    /// Does what is due, and tells when more will be, if no event comes first.
    pub fn update(&mut self) -> Result<Option<Instant>> {
        if let Some(after) = self.intake.queue.start_refill() {
            self.search_all(&after)?;
        } else if !self.intake.queue.is_behind() && Instant::now() >= self.next_search {
            self.search()?;
        }
        // Those that come meanwhile must not hold up the files for ever.
        for _ in 0..self.tree.events.queue().len() {
            let Some((path, change)) = self.tree.events.next() else { break };
            self.hear(&path, change)?;
        }
        if self.tree.events.recover() {
            self.intake.queue.distrust();
        }
        Ok((!self.intake.queue.is_behind()).then_some(self.next_search))
    }

    fn search(&mut self) -> Result<()> {
        let started = Instant::now();
        if started >= self.next_full_search {
            return self.search_all(&NaturalPath::default());
        }
        let changed = self.tree.changed();
        self.list(&changed, &NaturalPath::default())?;
        let rest = started.elapsed() * if changed.is_empty() { IDLE_REST } else { BUSY_REST };
        self.next_search = Instant::now() + rest.min(LONGEST_REST).max(self.interval);
        Ok(())
    }

    fn search_all(&mut self, after: &NaturalPath) -> Result<()> {
        let started = Instant::now();
        self.list(&self.tree.all(), after)?;
        self.next_full_search = Instant::now() + (started.elapsed() * FULL_REST).min(LONGEST_FULL_REST);
        self.next_search = Instant::now() + self.interval;
        Ok(())
    }

    /// Offers the queue the files in `folders` that come `after` a name.
    fn list(&mut self, folders: &[PathBuf], after: &NaturalPath) -> Result<()> {
        let is_refill = self.intake.queue.waiting() == 0;
        let mut last = None;
        self.tree.list(folders, &mut |file, grade| {
            let name = NaturalPath(file);
            if name > *after && self.intake.offer(&name, grade, is_refill)? {
                last = last.take().max(Some(name));
            }
            Ok(())
        })?;
        // A listing may catch a file that came while it ran and miss the one before. The next has that one.
        let Some(last) = last.map(|last| self.intake.queue.clip(last)) else { return Ok(()) };
        self.tree.list(&self.tree.within(folders), &mut |file, grade| {
            let name = NaturalPath(file);
            if name > *after && name < last {
                self.intake.offer(&name, grade, false)?;
            }
            Ok(())
        })
    }

    fn hear(&mut self, path: &Path, change: FileChange) -> Result<()> {
        let Some(file) = self.tree.hear(path) else { return Ok(()) };
        if self.tree.has(file) || change != FileChange::Written && path.is_dir() {
            return self.list(&[file.into()], &NaturalPath::default());
        }
        let Some(grade) = self.tree.scope.grade(file) else { return Ok(()) };
        let name = NaturalPath(file.into());
        self.intake.offer(&name, grade, false)?;
        if let Some(candidate) = self.intake.queue.get_mut(&name) {
            candidate.hear(change);
        }
        Ok(())
    }
}

impl FileFilter {
    /// Offers the queue a file if it is new or has changed, and is no preview. Tells whether it did.
    fn offer(&mut self, name: &NaturalPath, grade: FormatFidelity, is_refill: bool) -> Result<bool> {
        if self.queue.get_mut(name).is_some() {
            return Ok(false);
        }
        let file = spelling(&name.0);
        let standing = self.known.standing(&file)?;
        if standing == IngestStatus::New {
            self.known.see(&file);
            self.census.add(grade);
        }
        let is_as_taken = || matches!(standing, IngestStatus::Taken(stamp) if stamp == FileVersion::at(&self.root.join(&name.0)));
        let is_wanted = self.choice.takes(grade) && !is_as_taken();
        if is_wanted {
            self.queue.offer(name.clone(), is_refill || standing == IngestStatus::New);
        }
        Ok(is_wanted)
    }
}
