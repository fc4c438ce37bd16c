//! The next few thousand files, in natural order. The rest stay in their folders until there is room.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::ripeness::PendingFile;
use crate::sources::files::natural_order;

const CAPACITY: usize = if cfg!(test) { 16 } else { 4096 };

/// A path relative to the input, which sorts naturally. The default comes before all others.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct NaturalPath(pub PathBuf);

impl Ord for NaturalPath {
    fn cmp(&self, other: &Self) -> Ordering {
        natural_order(&self.0, &other.0)
    }
}

impl PartialOrd for NaturalPath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Default)]
pub struct FileQueue {
    files: BTreeMap<NaturalPath, PendingFile>,
    /// Files after this are left out, and it takes a listing to find them.
    horizon: Option<NaturalPath>,
    /// About how many those are.
    beyond: u64,
    /// Whether files before the horizon may be missing too.
    has_gaps: bool,
}

impl FileQueue {
    /// Adds a file, if it is before the horizon. One that `is_uncounted` is counted if it is not.
    pub fn offer(&mut self, name: NaturalPath, is_uncounted: bool) {
        if self.horizon.as_ref().is_some_and(|horizon| name > *horizon) {
            self.beyond += u64::from(is_uncounted);
            return;
        }
        self.files.entry(name).or_insert_with(PendingFile::new);
        if self.files.len() > CAPACITY {
            self.files.pop_last();
            self.horizon = self.last().cloned();
            self.beyond += 1;
        }
    }

    /// Notes that files may have been missed. Those that are here still come first.
    pub fn distrust(&mut self) {
        self.horizon = Some(self.last().cloned().unwrap_or_default());
        self.has_gaps = true;
        self.files.values_mut().for_each(PendingFile::doubt);
    }

    /// Starts afresh, with a listing.
    pub fn reset(&mut self) {
        self.files.clear();
        self.distrust();
    }

    /// If it is time for a listing, makes way for it, and gives the name after which files are wanted.
    pub fn start_refill(&mut self) -> Option<NaturalPath> {
        let horizon = self.horizon.take_if(|_| self.files.is_empty())?;
        self.beyond = 0;
        Some(if std::mem::take(&mut self.has_gaps) { NaturalPath::default() } else { horizon })
    }

    /// `name`, or the horizon if that comes first.
    pub fn clip(&self, name: NaturalPath) -> NaturalPath {
        self.horizon.iter().cloned().fold(name, NaturalPath::min)
    }

    pub fn is_behind(&self) -> bool {
        self.horizon.is_some()
    }

    pub fn waiting(&self) -> u64 {
        self.files.len() as u64 + self.beyond
    }

    pub fn names(&self) -> impl Iterator<Item = &Path> {
        self.files.keys().map(|name| &*name.0)
    }

    pub fn candidates(&mut self) -> impl Iterator<Item = (&Path, &mut PendingFile)> {
        self.files.iter_mut().map(|(name, candidate)| (&*name.0, candidate))
    }

    pub fn get_mut(&mut self, name: &NaturalPath) -> Option<&mut PendingFile> {
        self.files.get_mut(name)
    }

    pub fn pop(&mut self) -> Option<PathBuf> {
        self.files.pop_first().map(|(name, _)| name.0)
    }

    fn last(&self) -> Option<&NaturalPath> {
        self.files.keys().next_back()
    }
}
