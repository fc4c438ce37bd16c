//! Makes the list of an archive's sequences.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use super::Batch;
use super::list::{SequenceList, SequenceListEntry};
use super::shelf::{FolderImages, FolderIndex, SequenceFiles};
use super::stamp::FileDigest;
use super::walk::FolderWalk;
use crate::formats::FORMATS;
use crate::sources::{self, InputFiles, natural_order, resolve};

impl Batch {
    /// Walks the archive. Headers are read only in folders that have changed since the last list.
    pub(super) fn survey(&self) -> Result<SequenceList> {
        let outline = self.blueprint.outline();
        let (mut known, output) = (self.known_shelves()?, resolve(self.store.root()));
        let (mut found, mut unreadable) = (Vec::new(), Vec::new());
        for (folder, contents) in FolderWalk::new(&self.archive, &output) {
            let contents = match contents {
                Err(cause) if !folder.as_os_str().is_empty() => {
                    warn!("can't list {}: {cause}", self.archive.join(&folder).display());
                    unreadable.push((folder.into(), cause.to_string()));
                    continue;
                }
                contents => contents.with_context(|| format!("can't list {}", self.archive.display()))?,
            };
            let images = FolderImages::among(contents, &self.archive, &folder);
            let stamp = images.stamp(self.recipe);
            let shelf = match known.remove(&stamp) {
                Some(sequences) => FolderIndex { stamp: Some(stamp), sequences },
                None => images.sort(&outline.source, stamp),
            };
            found.extend(shelf.sequences.into_iter().map(|sequence| (sequence, shelf.stamp)));
        }
        let entries = self.entries(found);
        ensure!(!entries.is_empty(), "no light frames in {FORMATS} files under {}", self.archive.display());
        self.warn_of_superseded(&entries);
        info!("sequences in {}: {}", self.archive.display(), entries.len());
        let (archive, pipeline) = (self.archive.clone().into(), outline.name.clone());
        Ok(SequenceList { archive, pipeline, recipe: self.recipe, entries, unreadable })
    }

    /// Results of a folder as one sequence look current, though its fields now have folders of their own.
    fn warn_of_superseded(&self, entries: &[SequenceListEntry]) {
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
    fn known_shelves(&self) -> Result<HashMap<FileDigest, Vec<SequenceFiles>>> {
        let mut shelves: HashMap<_, Vec<_>> = HashMap::new();
        if let Ok(Some(list)) = SequenceList::latest(&self.store) {
            self.ensure_same_archive(&list)?;
            for entry in list.entries {
                if let Some(stamp) = entry.shelf {
                    shelves.entry(stamp).or_default().push(entry.sequence);
                }
            }
        }
        Ok(shelves)
    }

    fn entries(&self, found: Vec<(SequenceFiles, Option<FileDigest>)>) -> Vec<SequenceListEntry> {
        let mut operands = AuxiliaryFiles::new(self);
        let entry = |(sequence, shelf): (SequenceFiles, _)| {
            let stamp = operands.stamp(&sequence, sequence.input);
            let was_finished = self.store.finished(sequence.name(), stamp).is_some();
            SequenceListEntry { sequence, shelf, stamp, was_finished }
        };
        let all: Vec<SequenceListEntry> = found.into_iter().map(entry).collect();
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
pub struct AuxiliaryFiles<'a> {
    batch: &'a Batch,
    /// By the path or the glob that names them.
    stamps: HashMap<PathBuf, FileDigest>,
    /// Canonical.
    files: HashSet<PathBuf>,
}

impl<'a> AuxiliaryFiles<'a> {
    pub fn new(batch: &'a Batch) -> Self {
        Self { batch, stamps: HashMap::new(), files: HashSet::new() }
    }

    /// Of all that a sequence's results depend on, if its own files have the stamp `input`.
    pub fn stamp(&mut self, sequence: &SequenceFiles, input: FileDigest) -> FileDigest {
        let Batch { blueprint, recipe, .. } = self.batch;
        let operands = blueprint.files_for(&self.batch.folder(sequence));
        operands.iter().map(|path| self.stamp_of(path)).chain([*recipe, input]).collect()
    }

    fn stamp_of(&mut self, operand: &Path) -> FileDigest {
        *self.stamps.entry(operand.to_owned()).or_insert_with(|| {
            // One that is missing fails its sequence when that is processed.
            let files =
                InputFiles::list(operand, &sources::Config { lights_only: false, ..Default::default() });
            let paths = files.as_ref().map_or(&[][..], InputFiles::paths);
            self.files.extend(paths.iter().map(|path| resolve(path)));
            paths.iter().map(|path| FileDigest::of_file(path).0).collect()
        })
    }

    fn hold_all_of(&self, sequence: &SequenceFiles) -> bool {
        !self.files.is_empty()
            && self.batch.paths(sequence).iter().all(|path| self.files.contains(&resolve(path)))
    }
}
