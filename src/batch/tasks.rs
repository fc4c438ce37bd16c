//! Lists an archive's sequences, and works out which of them are left to do.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use tracing::{info, warn};

use super::archive::{FolderImages, FolderWalk};
use super::folder::{BatchFolder, SequenceInputDigests};
use super::list::{SequenceFiles, SequenceList, SequenceListEntry, Shard};
use crate::core::digest::FileDigest;
use crate::core::summary::RunSummary;
use crate::formats::FORMATS;
use crate::pipeline::CheckedPipeline;
use crate::sources::{self, InputFiles, canonical_path, natural_order};
use crate::store::{holds_run, stored_pipeline};

/// A pipeline, an archive and an output folder.
pub struct Batch {
    pub(super) pipeline: CheckedPipeline,
    /// Of the pipeline's options and skysift's version.
    pipeline_digest: FileDigest,
    /// Canonical.
    pub(super) archive: PathBuf,
    pub(super) output: BatchFolder,
    /// Whether results from elsewhere may be replaced.
    pub(super) overwrite: bool,
}

/// The part of a list that one process is to do.
pub struct ShardTasks {
    pub tasks: Vec<SequenceTask>,
    /// The folders that could not be listed, each with the cause.
    pub(super) unreadable: Vec<(PathBuf, String)>,
}

/// A sequence, and whether anything is left to do.
pub struct SequenceTask {
    pub sequence: SequenceFiles,
    pub(super) version: SequenceInputDigests,
    /// Its counts, if its results still hold.
    pub finished: Option<RunSummary>,
}

impl Batch {
    /// Checks the folders, and changes nothing.
    pub fn new(pipeline: CheckedPipeline, archive: &Path, output: &Path, overwrite: bool) -> Result<Self> {
        let (shown, place) = (archive.display(), output.display());
        let archive = archive.canonicalize().with_context(|| format!("can't read the archive {shown}"))?;
        ensure!(archive.is_dir(), "the archive {shown} is not a folder; `skysift run` takes one file");
        ensure!(!output.as_os_str().is_empty(), "the output folder's name is empty");
        ensure!(
            canonical_path(output) != archive,
            "{place} is the archive itself; choose another output folder"
        );
        ensure!(!output.is_file(), "can't use {place} as the output folder: it is a file");
        ensure!(!holds_run(output), "{place} holds the results of one run; choose another output folder");
        let folder = BatchFolder::new(output);
        let is_foreign = !folder.exists() && fs::read_dir(output).is_ok_and(|mut all| all.next().is_some());
        if is_foreign && canonical_path(output).starts_with(&archive) {
            warn!("{place} is the output folder, so what it holds already is not searched");
        }
        let pipeline_digest = digest_of_options(&pipeline.options_fingerprint()?);
        Ok(Self { pipeline, pipeline_digest, archive, output: folder, overwrite })
    }

    /// All that is in the archive now, or a shard's part of the frozen list. A dry run writes nothing.
    pub fn tasks(&self, shard: Option<Shard>, is_dry_run: bool) -> Result<ShardTasks> {
        let frozen = if shard.is_some() { SequenceList::frozen(&self.output)? } else { None };
        let list = match frozen {
            Some(list) => self.use_frozen_list(list, is_dry_run)?,
            None if is_dry_run => self.scan()?,
            None if shard.is_some() => self.scan()?.freeze_first(&self.output)?,
            None => self.scan().and_then(|list| list.save(&self.output).map(|()| list))?,
        };
        let tasks: Vec<SequenceTask> = match shard {
            Some(shard) => self.recheck(shard.select(list.entries)),
            None => list.entries.into_par_iter().map(|entry| self.task(entry.digest, entry)).collect(),
        };
        for task in tasks.iter().filter(|task| task.finished.is_some() && !is_dry_run) {
            self.output.withdraw_attempt(task.sequence.name(), task.version.listed)?;
        }
        let unreadable = list.unreadable.into_iter().map(|(folder, cause)| (folder.into(), cause));
        Ok(ShardTasks { tasks, unreadable: unreadable.collect() })
    }

    /// Lists the archive for the shards that are to come.
    pub fn freeze(&self) -> Result<()> {
        self.scan()?.freeze(&self.output)
    }

    /// Uses a frozen list. If the pipeline has changed, `merge` must not accept the earlier results.
    fn use_frozen_list(&self, mut list: SequenceList, is_dry_run: bool) -> Result<SequenceList> {
        self.ensure_same_archive(&list)?;
        info!(
            "keeping to the frozen list of sequences; new files count once `skysift merge` has found it done"
        );
        if list.pipeline_digest != self.pipeline_digest {
            let mut auxiliary = AuxiliaryFiles::new(self);
            for entry in &mut list.entries {
                entry.digest = auxiliary.digest(&entry.sequence, entry.sequence.input);
            }
            list.pipeline_digest = self.pipeline_digest;
            list.pipeline.clone_from(&self.pipeline.options().name);
            if !is_dry_run {
                list.freeze(&self.output)?;
            }
        }
        Ok(list)
    }

    /// The tasks of entries whose files may have changed since they were listed.
    fn recheck(&self, entries: Vec<SequenceListEntry>) -> Vec<SequenceTask> {
        let mut auxiliary = AuxiliaryFiles::new(self);
        let task = |entry: SequenceListEntry| {
            let paths = self.paths(&entry.sequence);
            let digests: Vec<FileDigest> = paths.par_iter().map(|path| FileDigest::of_file(path).0).collect();
            self.task(auxiliary.digest(&entry.sequence, digests.into_iter().collect()), entry)
        };
        entries.into_iter().map(task).collect()
    }

    fn task(&self, digest: FileDigest, entry: SequenceListEntry) -> SequenceTask {
        let version = SequenceInputDigests { digest, listed: entry.digest };
        let finished = self.output.finished(entry.sequence.name(), digest);
        SequenceTask { sequence: entry.sequence, version, finished }
    }

    /// Two archives may have folders of one name, whose results would replace each other.
    /// An archive that has been moved is accepted.
    fn ensure_same_archive(&self, earlier: &SequenceList) -> Result<()> {
        let other = Path::new(&earlier.archive);
        ensure!(
            self.overwrite || other.canonicalize().ok().is_none_or(|other| other == self.archive),
            "{} holds the results of another archive, {}; choose another output folder, or pass --overwrite",
            self.output.root().display(),
            other.display()
        );
        Ok(())
    }

    pub(super) fn folder(&self, sequence: &SequenceFiles) -> PathBuf {
        self.archive.join(&sequence.folder)
    }

    fn paths(&self, sequence: &SequenceFiles) -> Vec<PathBuf> {
        let folder = self.folder(sequence);
        sequence.files.iter().map(|file| folder.join(file)).collect()
    }

    /// Walks the archive. Headers are read only in folders that have changed since the last list.
    fn scan(&self) -> Result<SequenceList> {
        let options = self.pipeline.options();
        let (mut known, output) = (self.known_folders()?, canonical_path(self.output.root()));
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
            let images = FolderImages::new(contents, &self.archive, &folder);
            let digest = images.digest(self.pipeline_digest);
            let (sequences, is_readable) = known
                .remove(&digest)
                .map_or_else(|| images.sequences(&options.source), |known| (known, true));
            found.extend(sequences.into_iter().map(|sequence| (sequence, is_readable.then_some(digest))));
        }
        let entries = self.entries(found);
        ensure!(!entries.is_empty(), "no light frames in {FORMATS} files under {}", self.archive.display());
        self.warn_of_superseded(&entries);
        info!("sequences in {}: {}", self.archive.display(), entries.len());
        let (archive, pipeline) = (self.archive.clone().into(), options.name.clone());
        Ok(SequenceList { archive, pipeline, pipeline_digest: self.pipeline_digest, entries, unreadable })
    }

    /// Warns of a folder that was one sequence and now has several fields, as its old tables look current.
    fn warn_of_superseded(&self, entries: &[SequenceListEntry]) {
        let names: HashSet<_> = entries.iter().map(|entry| &entry.sequence.name).collect();
        let folders: BTreeSet<_> = entries.iter().map(|entry| &entry.sequence.folder).collect();
        for folder in folders.into_iter().filter(|folder| !names.contains(folder)).map(Path::new) {
            if self.output.completion(folder).is_some() {
                let place = self.output.root().join(folder);
                warn!(
                    "the tables directly in {} are out of date; its subfolders take their place",
                    place.display()
                );
            }
        }
    }

    /// The last list's sequences, by the digests of their folders.
    fn known_folders(&self) -> Result<HashMap<FileDigest, Vec<SequenceFiles>>> {
        let mut folders: HashMap<_, Vec<_>> = HashMap::new();
        if let Ok(Some(list)) = SequenceList::latest(&self.output) {
            self.ensure_same_archive(&list)?;
            for entry in list.entries {
                if let Some(digest) = entry.folder_digest {
                    folders.entry(digest).or_default().push(entry.sequence);
                }
            }
        }
        Ok(folders)
    }

    fn entries(&self, found: Vec<(SequenceFiles, Option<FileDigest>)>) -> Vec<SequenceListEntry> {
        let mut auxiliary = AuxiliaryFiles::new(self);
        let entry = |(sequence, folder_digest): (SequenceFiles, _)| {
            let digest = auxiliary.digest(&sequence, sequence.input);
            let was_finished = self.output.finished(sequence.name(), digest).is_some();
            SequenceListEntry { sequence, folder_digest, digest, was_finished }
        };
        let all: Vec<SequenceListEntry> = found.into_iter().map(entry).collect();
        // A mask or a master in a folder of its own looks like a sequence.
        let (masters, mut entries): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|entry| auxiliary.contain_all_of(&entry.sequence));
        // The list no longer tells all that is in their folders.
        let partial: HashSet<_> = masters.iter().filter_map(|entry| entry.folder_digest).collect();
        for entry in &mut entries {
            entry.folder_digest.take_if(|digest| partial.contains(digest));
        }
        entries.sort_by(|a, b| natural_order(a.sequence.name(), b.sequence.name()));
        entries
    }
}

fn digest_of_options(fingerprint: &str) -> FileDigest {
    FileDigest::of(format!("{} {fingerprint}", env!("CARGO_PKG_VERSION")))
}

/// The files that the pipeline reads besides the frames. Each is looked at once.
struct AuxiliaryFiles<'a> {
    batch: &'a Batch,
    /// By the path or the glob that names them.
    digests: HashMap<PathBuf, FileDigest>,
    /// Canonical.
    files: HashSet<PathBuf>,
}

impl<'a> AuxiliaryFiles<'a> {
    fn new(batch: &'a Batch) -> Self {
        Self { batch, digests: HashMap::new(), files: HashSet::new() }
    }

    /// The digest of all that a sequence's results depend on, if its own files have the digest `input`.
    ///
    /// Results keep theirs if all that has changed is that skysift has gained options, and these are not set.
    fn digest(&mut self, sequence: &SequenceFiles, input: FileDigest) -> FileDigest {
        let Batch { pipeline, pipeline_digest, output, .. } = self.batch;
        let patterns = pipeline.files_for(&self.batch.folder(sequence));
        let files = Vec::from_iter(patterns.iter().map(|path| self.digest_of(path)));
        let with_options = |options| files.iter().copied().chain([options, input]).collect();
        let digest = with_options(*pipeline_digest);
        let still_holds = |stored: &FileDigest| {
            let options = stored_pipeline(&output.root().join(sequence.name()));
            let fingerprint = options.and_then(|options| pipeline.options_fingerprint_as_of(&options).ok());
            fingerprint.is_some_and(|fingerprint| with_options(digest_of_options(&fingerprint)) == *stored)
        };
        let stored = output.completion(sequence.name()).map(|record| record.version.digest);
        stored.filter(|stored| *stored != digest && still_holds(stored)).unwrap_or(digest)
    }

    fn digest_of(&mut self, pattern: &Path) -> FileDigest {
        *self.digests.entry(pattern.to_owned()).or_insert_with(|| {
            // One that is missing fails its sequence when that is processed.
            let files =
                InputFiles::list(pattern, &sources::Config { lights_only: false, ..Default::default() });
            let paths = files.as_ref().map_or(&[][..], InputFiles::paths);
            self.files.extend(paths.iter().map(|path| canonical_path(path)));
            paths.iter().map(|path| FileDigest::of_file(path).0).collect()
        })
    }

    fn contain_all_of(&self, sequence: &SequenceFiles) -> bool {
        !self.files.is_empty()
            && self.batch.paths(sequence).iter().all(|path| self.files.contains(&canonical_path(path)))
    }
}
