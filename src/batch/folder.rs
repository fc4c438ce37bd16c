//! A batch's output folder.
//!
//! ```text
//! NAME/                          a sequence's results, as `run` writes them
//! NAME/.skysift-receipt          what they were made from; it comes last, and is empty while they change
//! NAME/earlier-N/                results that newer ones do not supersede
//! .skysift-batch/                the list of sequences, and Slurm's logs
//! .skysift-batch/work/DIGEST/    a sequence's results until they are whole, or why they failed
//! ```

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::core::digest::FileDigest;
use crate::core::files::{asides_in, cannot_write, remove, size_or_zero, unused_aside, write_whole};
use crate::core::summary::RunSummary;
use crate::sinks::columns::{CsvRow, FrameRow, TrackRow};
use crate::store::{
    OutputFolder, holds_run, is_half_set_aside, is_superseded, move_results, results_checksum, set_aside,
};

const STATE_FOLDER: &str = ".skysift-batch";
const COMPLETION_RECORD: &str = ".skysift-receipt";
const ATTEMPT: &str = "attempt.json";

/// The output folder. Nothing is made until it is written to.
pub struct BatchFolder {
    root: PathBuf,
}

/// The digests of all that a sequence's results are made from.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SequenceInputDigests {
    /// When the work began.
    #[serde(rename = "stamp")]
    pub digest: FileDigest,
    /// The list's, which is older if a file has changed since the list was frozen.
    pub listed: FileDigest,
}

impl SequenceInputDigests {
    /// Whether work on it counts for a list that has this digest.
    fn counts_for(self, listed: FileDigest) -> bool {
        self.digest == listed || self.listed == listed
    }
}

/// Says that a sequence's results are complete, and what they were made from.
#[derive(Serialize, Deserialize)]
pub struct CompletionRecord {
    #[serde(rename = "basis")]
    pub version: SequenceInputDigests,
    pub summary: RunSummary,
    /// Shows whether they have been edited.
    #[serde(default)]
    checksum: Option<u32>,
}

/// Says that work on a sequence has begun, and why it failed if it has.
#[derive(Serialize, Deserialize)]
struct AttemptRecord {
    #[serde(rename = "basis")]
    version: SequenceInputDigests,
    failure: Option<String>,
}

/// What has become of a listed sequence.
pub enum SequenceStatus {
    Finished(Box<RunSummary>),
    Failed(String),
    Missing,
}

impl BatchFolder {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether a batch has written to it.
    pub fn exists(&self) -> bool {
        self.root.join(STATE_FOLDER).exists()
    }

    /// The path of one of the batch's own files.
    pub fn state_path(&self, name: &str) -> PathBuf {
        self.root.join(STATE_FOLDER).join(name)
    }

    /// The completion record of a sequence whose tables are still there.
    pub fn completion(&self, name: &Path) -> Option<CompletionRecord> {
        let folder = self.root.join(name);
        let record: CompletionRecord = read(&folder.join(COMPLETION_RECORD))?;
        let tables = [Some(FrameRow::TABLE), record.summary.tracks.map(|_| TrackRow::TABLE)];
        tables.into_iter().flatten().all(|table| folder.join(table).is_file()).then_some(record)
    }

    /// The counts of a sequence whose results have this digest.
    pub fn finished(&self, name: &Path, digest: FileDigest) -> Option<RunSummary> {
        self.completion(name).filter(|record| record.version.digest == digest).map(|record| record.summary)
    }

    /// Results from before the list was made count for nothing, unless they still hold.
    pub fn status(&self, name: &Path, listed: FileDigest) -> SequenceStatus {
        let attempt = self.attempt(name, listed);
        // A shard has found that its files changed after the list was frozen.
        let is_outdated = |digest| attempt.as_ref().is_some_and(|later| later.version.digest != digest);
        let completion = self.completion(name).filter(|record| record.version.counts_for(listed));
        if let Some(record) = completion.filter(|record| !is_outdated(record.version.digest)) {
            return SequenceStatus::Finished(Box::new(record.summary));
        }
        attempt.and_then(|attempt| attempt.failure).map_or(SequenceStatus::Missing, SequenceStatus::Failed)
    }

    /// Forgets any work on a finished sequence that was for a change which has since been undone.
    pub fn withdraw_attempt(&self, name: &Path, listed: FileDigest) -> Result<()> {
        self.attempt(name, listed).map_or(Ok(()), |_| remove(&self.work_folder(name).join(ATTEMPT)))
    }

    fn attempt(&self, name: &Path, listed: FileDigest) -> Option<AttemptRecord> {
        read::<AttemptRecord>(&self.work_folder(name).join(ATTEMPT))
            .filter(|attempt| attempt.version.counts_for(listed))
    }

    fn work_folder(&self, name: &Path) -> PathBuf {
        self.state_path("work").join(FileDigest::of(name.as_os_str().as_encoded_bytes()).to_string())
    }
}

/// Where one sequence is worked on, locked against other batches.
pub struct SequenceWorkFolder {
    folder: OutputFolder,
    destination: PathBuf,
    version: SequenceInputDigests,
    /// Whether the work in the folder was made from the same input.
    is_resumable: bool,
}

impl SequenceWorkFolder {
    pub fn lock(output: &BatchFolder, name: &Path, version: SequenceInputDigests) -> Result<Self> {
        let folder = OutputFolder::lock(&output.work_folder(name))?;
        let earlier = read::<AttemptRecord>(&folder.path_of(ATTEMPT));
        let is_resumable = earlier.is_some_and(|earlier| earlier.version.digest == version.digest);
        Ok(Self { folder, destination: output.root.join(name), version, is_resumable })
    }

    /// Where the results will go.
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// Where they are made.
    pub fn draft(&self) -> PathBuf {
        self.folder.path_of("results")
    }

    /// Sets aside work on other input. Gives the counts if whole results only wait to be published.
    pub fn begin(&mut self, overwrite: bool) -> Result<Option<RunSummary>> {
        ensure!(
            overwrite || !holds_run(&self.destination) || self.destination.join(COMPLETION_RECORD).exists(),
            "{} holds results that no batch made; pass --overwrite to replace them",
            self.destination.display()
        );
        self.record_attempt(None)?;
        Ok(read::<CompletionRecord>(&self.draft().join(COMPLETION_RECORD)).map(|record| record.summary))
    }

    /// Records why it failed, for `merge`.
    pub fn fail(&mut self, cause: &str) -> Result<()> {
        self.record_attempt(Some(cause.to_owned()))
    }

    /// Puts the draft in place of the old results, and sets those aside that it does not supersede. Says whether
    /// there were any.
    pub fn publish(&self, summary: &RunSummary) -> Result<bool> {
        let asides = asides_in(&self.destination);
        let (draft, destination) =
            (OutputFolder::lock(&self.draft())?, OutputFolder::lock(&self.destination)?);
        let [from, to] = [&draft, &destination].map(|folder| folder.path_of(COMPLETION_RECORD));
        // An earlier attempt may have moved some of the draft's files already.
        let checksum = read::<CompletionRecord>(&from)
            .map_or_else(|| Some(results_checksum(draft.path())), |record| record.checksum);
        write(&from, &CompletionRecord { version: self.version, summary: summary.clone(), checksum })?;
        move_results(&draft, &destination, || {
            keep_old_results(&destination, draft.path())?;
            write_whole(&to, |_| Ok(()))
        })?;
        self.keep_earlier_drafts()?;
        fs::rename(from, &to).with_context(|| cannot_write(&to))?;
        Ok(asides_in(&self.destination) != asides)
    }

    /// Moves unfinished work on other input beside the published results, unless these supersede it.
    fn keep_earlier_drafts(&self) -> Result<()> {
        let drafts = asides_in(&self.draft()).into_iter().map(|name| self.draft().join(name));
        for draft in drafts.filter(|draft| !is_superseded(draft, &self.destination, false)) {
            let aside = unused_aside(&self.destination);
            fs::rename(draft, &aside).with_context(|| cannot_write(&aside))?;
            warn!("the rows of an unfinished run on other input or options are now in {}", aside.display());
        }
        Ok(())
    }

    /// Removes the folder with all that is in it.
    pub fn remove(self) {
        let path = self.folder.path().to_owned();
        // NFS keeps a folder in which a file is open.
        drop(self);
        let _ = fs::remove_dir_all(path);
    }

    fn record_attempt(&mut self, failure: Option<String>) -> Result<()> {
        let draft = self.draft();
        if !self.is_resumable && draft.exists() {
            remove(&self.folder.path_of(ATTEMPT))?;
            let draft = OutputFolder::lock(&draft)?;
            set_aside(&draft)?;
            draft.clear()?;
        }
        self.is_resumable = true;
        write(&self.folder.path_of(ATTEMPT), &AttemptRecord { version: self.version, failure })
    }
}

/// Sets aside a batch's earlier results, unless the `draft` supersedes them.
fn keep_old_results(destination: &OutputFolder, draft: &Path) -> Result<()> {
    let (path, record) = (destination.path(), destination.path_of(COMPLETION_RECORD));
    // With an empty record the files are being replaced already, and with none `--overwrite` has given them up.
    if size_or_zero(&record) == 0 {
        return Ok(());
    }
    let is_edited =
        read::<CompletionRecord>(&record).and_then(|record| record.checksum) != Some(results_checksum(path));
    if (is_half_set_aside(path) || !is_superseded(path, draft, is_edited))
        && let Some(aside) = set_aside(destination)?
    {
        warn!("the earlier results have rows that the new ones lack, and are now in {}", aside.display());
    }
    Ok(())
}

/// A record that is damaged counts as absent, which only costs the work that it stood for.
fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn write(path: &Path, record: &impl Serialize) -> Result<()> {
    write_whole(path, |file| Ok(file.write_all(&serde_json::to_vec(record)?)?))
}
