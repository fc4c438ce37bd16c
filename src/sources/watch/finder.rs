//! Keeps the queue filled, from the system's events and from listings.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::events::Change;
use super::known::{Known, Stamp, Standing, spelling};
use super::queue::{Name, Queue};
use super::tree::Tree;
use crate::formats::Grade;
use crate::sources::selection::{Census, Choice};

/// After a search, the next waits so many times as long as it took: one of all files, one that found
/// no folder changed, and one that had some to list. This is what keeps a large folder cheap.
const FULL_REST: u32 = 1000;
const IDLE_REST: u32 = 250;
const BUSY_REST: u32 = 20;
/// But a share that hung for a while must not be left alone for the night.
const LONGEST_FULL_REST: Duration = Duration::from_secs(1800);
const LONGEST_REST: Duration = Duration::from_secs(60);

pub struct Finder {
    pub tree: Tree,
    pub intake: Intake,
    /// The shortest time between two searches.
    interval: Duration,
    /// Of the folders that have changed, and of all, since a folder's time may hide a change.
    next_search: Instant,
    next_full_search: Instant,
}

/// Lets files into the queue.
pub struct Intake {
    pub queue: Queue,
    pub known: Known,
    /// Of every file that has been seen.
    pub census: Census,
    pub choice: Choice,
    pub root: PathBuf,
}

impl Finder {
    pub fn new(tree: Tree, known: Known, census: Census, interval: Duration) -> Self {
        let root = tree.scope.root.clone();
        let mut intake = Intake { queue: Queue::default(), known, census, choice: Choice::BEST, root };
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
            return self.search_all(&Name::default());
        }
        let changed = self.tree.changed();
        self.list(&changed, &Name::default())?;
        let rest = started.elapsed() * if changed.is_empty() { IDLE_REST } else { BUSY_REST };
        self.next_search = Instant::now() + rest.min(LONGEST_REST).max(self.interval);
        Ok(())
    }

    fn search_all(&mut self, after: &Name) -> Result<()> {
        let started = Instant::now();
        self.list(&self.tree.all(), after)?;
        self.next_full_search = Instant::now() + (started.elapsed() * FULL_REST).min(LONGEST_FULL_REST);
        self.next_search = Instant::now() + self.interval;
        Ok(())
    }

    /// Offers the queue the files in `folders` that come `after` a name.
    fn list(&mut self, folders: &[PathBuf], after: &Name) -> Result<()> {
        let is_refill = self.intake.queue.waiting() == 0;
        let mut last = None;
        self.tree.list(folders, &mut |file, grade| {
            let name = Name(file);
            if name > *after && self.intake.offer(&name, grade, is_refill)? {
                last = last.take().max(Some(name));
            }
            Ok(())
        })?;
        // A listing may catch a file that came while it ran and miss the one before. The next has that one.
        let Some(last) = last.map(|last| self.intake.queue.clip(last)) else { return Ok(()) };
        self.tree.list(&self.tree.within(folders), &mut |file, grade| {
            let name = Name(file);
            if name > *after && name < last {
                self.intake.offer(&name, grade, false)?;
            }
            Ok(())
        })
    }

    fn hear(&mut self, path: &Path, change: Change) -> Result<()> {
        let Some(file) = self.tree.hear(path) else { return Ok(()) };
        if self.tree.has(file) || change != Change::Written && path.is_dir() {
            return self.list(&[file.into()], &Name::default());
        }
        let Some(grade) = self.tree.scope.grade(file) else { return Ok(()) };
        let name = Name(file.into());
        self.intake.offer(&name, grade, false)?;
        if let Some(candidate) = self.intake.queue.get_mut(&name) {
            candidate.hear(change);
        }
        Ok(())
    }
}

impl Intake {
    /// Offers the queue a file if it is new or has changed, and is no preview. Tells whether it did.
    fn offer(&mut self, name: &Name, grade: Grade, is_refill: bool) -> Result<bool> {
        if self.queue.get_mut(name).is_some() {
            return Ok(false);
        }
        let file = spelling(&name.0);
        let standing = self.known.standing(&file)?;
        if standing == Standing::New {
            self.known.see(&file);
            self.census.add(grade);
        }
        let is_as_taken =
            || matches!(standing, Standing::Taken(stamp) if stamp == Stamp::at(&self.root.join(&name.0)));
        let is_wanted = self.choice.takes(grade) && !is_as_taken();
        if is_wanted {
            self.queue.offer(name.clone(), is_refill || standing == Standing::New);
        }
        Ok(is_wanted)
    }
}
