//! Makes the list of an archive's sequences.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use super::Batch;
use super::list::{Entry, List};
use super::shelf::{Images, Sequence, Shelf};
use super::stamp::Stamp;
use super::walk::Walk;
use crate::formats::FORMATS;
use crate::sources::{self, Files, natural_order, resolve};

impl Batch {
    /// Walks the archive. Headers are read only in folders that have changed since the last list.
    pub(super) fn survey(&self) -> Result<List> {
        let outline = self.blueprint.outline();
        let (mut known, output) = (self.known_shelves()?, resolve(self.store.root()));
        let (mut found, mut unreadable) = (Vec::new(), Vec::new());
        for (folder, contents) in Walk::new(&self.archive, &output) {
            let contents = match contents {
                Err(cause) if !folder.as_os_str().is_empty() => {
                    warn!("can't list {}: {cause}", self.archive.join(&folder).display());
                    unreadable.push((folder.into(), cause.to_string()));
                    continue;
                }
                contents => contents.with_context(|| format!("can't list {}", self.archive.display()))?,
            };
            let images = Images::among(contents, &self.archive, &folder);
            let stamp = images.stamp(self.recipe);
            let shelf = match known.remove(&stamp) {
                Some(sequences) => Shelf { stamp: Some(stamp), sequences },
                None => images.sort(&outline.source, stamp),
            };
            found.extend(shelf.sequences.into_iter().map(|sequence| (sequence, shelf.stamp)));
        }
        let entries = self.entries(found);
        ensure!(!entries.is_empty(), "no light frames in {FORMATS} files under {}", self.archive.display());
        self.warn_of_superseded(&entries);
        info!("sequences in {}: {}", self.archive.display(), entries.len());
        let (archive, pipeline) = (self.archive.clone().into(), outline.name.clone());
        Ok(List { archive, pipeline, recipe: self.recipe, entries, unreadable })
    }

    /// Results of a folder as one sequence look current, though its fields now have folders of their own.
    fn warn_of_superseded(&self, entries: &[Entry]) {
        let names: HashSet<_> = entries.iter().map(|entry| &entry.sequence.name).collect();
        let folders: BTreeSet<_> = entries.iter().map(|entry| &entry.sequence.folder).collect();
        for folder in folders.into_iter().filter(|folder| !names.contains(folder)).map(Path::new) {
            if self.store.receipt(folder).is_some() {
                let place = self.store.root().join(folder);
                warn!(
                    "the tables directly in {} are out of date; its subfolders take their place",
                    place.display()
                );
            }
        }
    }

    /// The last list's sequences, by the stamps of their folders.
    fn known_shelves(&self) -> Result<HashMap<Stamp, Vec<Sequence>>> {
        let mut shelves: HashMap<_, Vec<_>> = HashMap::new();
        if let Ok(Some(list)) = List::latest(&self.store) {
            self.ensure_same_archive(&list)?;
            for entry in list.entries {
                if let Some(stamp) = entry.shelf {
                    shelves.entry(stamp).or_default().push(entry.sequence);
                }
            }
        }
        Ok(shelves)
    }

    fn entries(&self, found: Vec<(Sequence, Option<Stamp>)>) -> Vec<Entry> {
        let mut operands = Operands::new(self);
        let entry = |(sequence, shelf): (Sequence, _)| {
            let stamp = operands.stamp(&sequence, sequence.input);
            let was_finished = self.store.finished(sequence.name(), stamp).is_some();
            Entry { sequence, shelf, stamp, was_finished }
        };
        let all: Vec<Entry> = found.into_iter().map(entry).collect();
        // A mask or a master in a folder of its own looks like a sequence.
        let (masters, mut entries): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|entry| operands.hold_all_of(&entry.sequence));
        // The list no longer tells all that is in their folders.
        let partial: HashSet<_> = masters.iter().map(|entry| entry.shelf).collect();
        entries
            .iter_mut()
            .filter(|entry| partial.contains(&entry.shelf))
            .for_each(|entry| entry.shelf = None);
        entries.sort_by(|a, b| natural_order(a.sequence.name(), b.sequence.name()));
        entries
    }
}

/// The files that the pipeline reads besides the frames. Each is looked at once.
pub struct Operands<'a> {
    batch: &'a Batch,
    /// By the path or the glob that names them.
    stamps: HashMap<PathBuf, Stamp>,
    /// Canonical.
    files: HashSet<PathBuf>,
}

impl<'a> Operands<'a> {
    pub fn new(batch: &'a Batch) -> Self {
        Self { batch, stamps: HashMap::new(), files: HashSet::new() }
    }

    /// Of all that a sequence's results depend on, if its own files have the stamp `input`.
    pub fn stamp(&mut self, sequence: &Sequence, input: Stamp) -> Stamp {
        let Batch { blueprint, recipe, .. } = self.batch;
        let operands = blueprint.files_for(&self.batch.folder(sequence));
        operands.iter().map(|path| self.stamp_of(path)).chain([*recipe, input]).collect()
    }

    fn stamp_of(&mut self, operand: &Path) -> Stamp {
        *self.stamps.entry(operand.to_owned()).or_insert_with(|| {
            // One that is missing fails its sequence when that is processed.
            let files = Files::list(operand, &sources::Config { lights_only: false, ..Default::default() });
            let paths = files.as_ref().map_or(&[][..], Files::paths);
            self.files.extend(paths.iter().map(|path| resolve(path)));
            paths.iter().map(|path| Stamp::of_file(path).0).collect()
        })
    }

    fn hold_all_of(&self, sequence: &Sequence) -> bool {
        !self.files.is_empty()
            && self.batch.paths(sequence).iter().all(|path| self.files.contains(&resolve(path)))
    }
}
