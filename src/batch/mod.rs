//! Processes every sequence of an archive, on one machine or on many.
//!
//! A [`Batch`] makes a [`SequenceList`] of the archive, and takes its [`ShardTasks`] from that. A [`WorkerPool`] does the work,
//! and [`merge()`] joins the results.

mod budget;
mod crew;
mod fields;
mod index;
mod job;
mod list;
mod merge;
mod progress;
mod shard;
mod shelf;
mod slurm;
mod stamp;
mod store;
mod survey;
mod tally;
mod walk;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use tracing::{info, warn};

pub use self::crew::WorkerPool;
use self::list::{SequenceList, SequenceListEntry};
pub use self::merge::merge;
pub use self::progress::BatchProgress;
pub use self::shard::Shard;
use self::shelf::SequenceFiles;
pub use self::slurm::{SlurmOptions, gpu_count};
use self::stamp::FileDigest;
use self::store::{BatchFolder, InputVersion};
use self::survey::AuxiliaryFiles;
pub use self::tally::{BatchSummary, spelled};
use crate::core::summary::RunSummary;
use crate::pipeline::BatchPipeline;
use crate::sources::resolve;
use crate::store::handover::holds_run;

/// A pipeline, an archive and an output folder.
pub struct Batch {
    blueprint: BatchPipeline,
    /// Of the pipeline's options and skysift's version.
    recipe: FileDigest,
    /// Canonical.
    archive: PathBuf,
    store: BatchFolder,
    /// Whether results from elsewhere may be replaced.
    overwrite: bool,
}

/// The part of a list that one process is to do.
pub struct ShardTasks {
    pub tasks: Vec<SequenceTask>,
    /// The folders that could not be listed, each with the cause.
    unreadable: Vec<(PathBuf, String)>,
}

/// A sequence, and whether anything is left to do.
pub struct SequenceTask {
    pub sequence: SequenceFiles,
    basis: InputVersion,
    /// Its counts, if its results still hold.
    pub finished: Option<RunSummary>,
}

impl Batch {
    /// Checks the folders, and changes nothing.
    pub fn new(blueprint: BatchPipeline, archive: &Path, output: &Path, overwrite: bool) -> Result<Self> {
        let (shown, place) = (archive.display(), output.display());
        let archive = archive.canonicalize().with_context(|| format!("can't read the archive {shown}"))?;
        ensure!(archive.is_dir(), "the archive {shown} is not a folder; `skysift run` takes one file");
        ensure!(!output.as_os_str().is_empty(), "the output folder's name is empty");
        ensure!(resolve(output) != archive, "{place} is the archive itself; choose another output folder");
        ensure!(!output.is_file(), "can't use {place} as the output folder: it is a file");
        ensure!(!holds_run(output), "{place} holds the results of one run; choose another output folder");
        let store = BatchFolder::new(output);
        let is_foreign = !store.exists() && fs::read_dir(output).is_ok_and(|mut all| all.next().is_some());
        if is_foreign && resolve(output).starts_with(&archive) {
            warn!("{place} is the output folder, so what it holds already is not searched");
        }
        let recipe = FileDigest::of(format!("{} {}", env!("CARGO_PKG_VERSION"), blueprint.recipe()?));
        Ok(Self { blueprint, recipe, archive, store, overwrite })
    }

    /// All that is in the archive now, or a shard's part of the frozen list. A dry run writes nothing.
    pub fn work(&self, shard: Option<Shard>, is_dry_run: bool) -> Result<ShardTasks> {
        let frozen = if shard.is_some() { SequenceList::frozen(&self.store)? } else { None };
        let list = match frozen {
            Some(list) => self.adopt(list, is_dry_run)?,
            None if is_dry_run => self.survey()?,
            None if shard.is_some() => self.survey()?.freeze_first(&self.store)?,
            None => self.survey().and_then(|list| list.save(&self.store).map(|()| list))?,
        };
        let tasks: Vec<SequenceTask> = match shard {
            Some(shard) => self.look_again(shard.select(list.entries)),
            None => list.entries.into_par_iter().map(|entry| self.task(entry.stamp, entry)).collect(),
        };
        for task in tasks.iter().filter(|task| task.finished.is_some() && !is_dry_run) {
            self.store.withdraw_attempt(task.sequence.name(), task.basis.listed)?;
        }
        let unreadable = list.unreadable.into_iter().map(|(folder, cause)| (folder.into(), cause));
        Ok(ShardTasks { tasks, unreadable: unreadable.collect() })
    }

    /// Lists the archive for the shards that are to come.
    pub fn freeze(&self) -> Result<()> {
        self.survey()?.freeze(&self.store)
    }

    /// Takes up a frozen list. If the pipeline has changed, `merge` must not accept the earlier results.
    fn adopt(&self, mut list: SequenceList, is_dry_run: bool) -> Result<SequenceList> {
        self.ensure_same_archive(&list)?;
        info!(
            "keeping to the frozen list of sequences; new files count once `skysift merge` has found it done"
        );
        if list.recipe != self.recipe {
            let mut operands = AuxiliaryFiles::new(self);
            for entry in &mut list.entries {
                entry.stamp = operands.stamp(&entry.sequence, entry.sequence.input);
            }
            (list.recipe, list.pipeline) = (self.recipe, self.blueprint.outline().name.clone());
            if !is_dry_run {
                list.freeze(&self.store)?;
            }
        }
        Ok(list)
    }

    /// The tasks of entries whose files may have changed since they were listed.
    fn look_again(&self, entries: Vec<SequenceListEntry>) -> Vec<SequenceTask> {
        let mut operands = AuxiliaryFiles::new(self);
        let task = |entry: SequenceListEntry| {
            let paths = self.paths(&entry.sequence);
            let stamps: Vec<FileDigest> = paths.par_iter().map(|path| FileDigest::of_file(path).0).collect();
            self.task(operands.stamp(&entry.sequence, stamps.into_iter().collect()), entry)
        };
        entries.into_iter().map(task).collect()
    }

    fn task(
        &self,
        stamp: FileDigest,
        SequenceListEntry { sequence, stamp: listed, .. }: SequenceListEntry,
    ) -> SequenceTask {
        SequenceTask {
            finished: self.store.finished(sequence.name(), stamp),
            sequence,
            basis: InputVersion { stamp, listed },
        }
    }

    /// Two archives may have folders of one name, whose results would replace each other. One may move.
    fn ensure_same_archive(&self, earlier: &SequenceList) -> Result<()> {
        let other = Path::new(&earlier.archive);
        ensure!(
            self.overwrite || other.canonicalize().ok().is_none_or(|other| other == self.archive),
            "{} holds the results of another archive, {}; choose another output folder, or pass --overwrite",
            self.store.root().display(),
            other.display()
        );
        Ok(())
    }

    fn folder(&self, sequence: &SequenceFiles) -> PathBuf {
        self.archive.join(&sequence.folder)
    }

    fn paths(&self, sequence: &SequenceFiles) -> Vec<PathBuf> {
        let folder = self.folder(sequence);
        sequence.files.iter().map(|file| folder.join(file)).collect()
    }
}
