//! A batch's output folder.
//!
//! ```text
//! NAME/                          a sequence's results, as `run` writes them
//! NAME/.skysift-receipt          what they were made from; it comes last, and is empty while they change
//! .skysift-batch/                the list of sequences, and Slurm's logs
//! .skysift-batch/work/DIGEST/    a sequence's results until they are whole, or why they failed
//! ```

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::list::SequenceListEntry;
use super::stamp::FileDigest;
use crate::core::summary::RunSummary;
use crate::sinks::columns::{CsvRow, FrameRow, TrackRow};
use crate::store::folder::{OutputFolder, cannot_write, remove, write_whole};
use crate::store::handover::{hand_over, holds_run};

const BOOKKEEPING: &str = ".skysift-batch";
const RECEIPT: &str = ".skysift-receipt";
const ATTEMPT: &str = "attempt.json";

/// The output folder. Nothing is made until it is written to.
pub struct BatchFolder {
    root: PathBuf,
}

/// What results are made from.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct InputVersion {
    /// When the work began.
    pub stamp: FileDigest,
    /// The list's, which is older if a file has changed since the list was frozen.
    pub listed: FileDigest,
}

impl InputVersion {
    /// Whether work on it counts for a list that has this stamp.
    fn serves(self, listed: FileDigest) -> bool {
        self.stamp == listed || self.listed == listed
    }
}

/// Vouches for whole results.
#[derive(Serialize, Deserialize)]
pub struct CompletionRecord {
    pub basis: InputVersion,
    pub summary: RunSummary,
}

#[derive(Serialize, Deserialize)]
struct AttemptRecord {
    basis: InputVersion,
    failure: Option<String>,
}

/// What has become of a listed sequence.
pub enum SequenceStatus {
    Finished(RunSummary),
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
        self.root.join(BOOKKEEPING).exists()
    }

    pub fn bookkeeping(&self, name: &str) -> PathBuf {
        self.root.join(BOOKKEEPING).join(name)
    }

    /// The receipt of a sequence whose tables are still there.
    pub fn receipt(&self, name: &Path) -> Option<CompletionRecord> {
        let folder = self.root.join(name);
        let receipt: CompletionRecord = read(&folder.join(RECEIPT))?;
        let tables = [Some(FrameRow::TABLE), receipt.summary.tracks.map(|_| TrackRow::TABLE)];
        tables.into_iter().flatten().all(|table| folder.join(table).is_file()).then_some(receipt)
    }

    /// The counts of a sequence whose results have this stamp.
    pub fn finished(&self, name: &Path, stamp: FileDigest) -> Option<RunSummary> {
        self.receipt(name).filter(|receipt| receipt.basis.stamp == stamp).map(|receipt| receipt.summary)
    }

    /// Results from before the list was made count for nothing, unless they still hold.
    pub fn standing(&self, SequenceListEntry { sequence, stamp, .. }: &SequenceListEntry) -> SequenceStatus {
        let attempt = self.attempt(sequence.name(), *stamp);
        // A shard has found that its files changed after the list was frozen.
        let is_outdated =
            |basis: InputVersion| attempt.as_ref().is_some_and(|later| later.basis.stamp != basis.stamp);
        match self.receipt(sequence.name()) {
            Some(CompletionRecord { basis, summary }) if basis.serves(*stamp) && !is_outdated(basis) => {
                SequenceStatus::Finished(summary)
            }
            _ => attempt
                .and_then(|attempt| attempt.failure)
                .map_or(SequenceStatus::Missing, SequenceStatus::Failed),
        }
    }

    /// For a finished sequence: forgets any work on a change that has been undone.
    pub fn withdraw_attempt(&self, name: &Path, listed: FileDigest) -> Result<()> {
        self.attempt(name, listed).map_or(Ok(()), |_| remove(&self.workplace(name).join(ATTEMPT)))
    }

    fn attempt(&self, name: &Path, listed: FileDigest) -> Option<AttemptRecord> {
        read::<AttemptRecord>(&self.workplace(name).join(ATTEMPT))
            .filter(|attempt| attempt.basis.serves(listed))
    }

    fn workplace(&self, name: &Path) -> PathBuf {
        self.bookkeeping("work").join(FileDigest::of(name.as_os_str().as_encoded_bytes()).to_string())
    }
}

/// Where one sequence is worked on, locked against other batches.
pub struct SequenceWorkFolder {
    folder: OutputFolder,
    destination: PathBuf,
    basis: InputVersion,
    /// Whether what lies here was made from the same.
    is_resumable: bool,
}

impl SequenceWorkFolder {
    pub fn take(store: &BatchFolder, name: &Path, basis: InputVersion) -> Result<Self> {
        let folder = OutputFolder::lock(&store.workplace(name))?;
        let earlier = read::<AttemptRecord>(&folder.path_of(ATTEMPT));
        let is_resumable = earlier.is_some_and(|earlier| earlier.basis.stamp == basis.stamp);
        Ok(Self { folder, destination: store.root.join(name), basis, is_resumable })
    }

    /// Where the results will go.
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// Where they are made.
    pub fn draft(&self) -> PathBuf {
        self.folder.path_of("results")
    }

    /// Clears away work on other input. Gives the counts if whole results only wait to be published.
    pub fn begin(&mut self, overwrite: bool) -> Result<Option<RunSummary>> {
        ensure!(
            overwrite || !holds_run(&self.destination) || self.destination.join(RECEIPT).exists(),
            "{} holds results that no batch made; pass --overwrite to replace them",
            self.destination.display()
        );
        self.note(None)?;
        Ok(read::<CompletionRecord>(&self.draft().join(RECEIPT)).map(|receipt| receipt.summary))
    }

    /// Records why it failed, for `merge`.
    pub fn fail(&mut self, cause: &str) -> Result<()> {
        self.note(Some(cause.to_owned()))
    }

    /// Puts the draft in place of the old results.
    pub fn publish(&self, summary: &RunSummary) -> Result<()> {
        let (draft, destination) =
            (OutputFolder::lock(&self.draft())?, OutputFolder::lock(&self.destination)?);
        let receipt = destination.path_of(RECEIPT);
        write(&draft.path_of(RECEIPT), &CompletionRecord { basis: self.basis, summary: summary.clone() })?;
        hand_over(&draft, &destination, || write_whole(&receipt, |_| Ok(())))?;
        fs::rename(draft.path_of(RECEIPT), &receipt).with_context(|| cannot_write(&receipt))
    }

    /// Leaves nothing behind.
    pub fn vacate(self) {
        let path = self.folder.path().to_owned();
        // NFS keeps a folder in which a file is open.
        drop(self);
        let _ = fs::remove_dir_all(path);
    }

    fn note(&mut self, failure: Option<String>) -> Result<()> {
        let draft = self.draft();
        if !self.is_resumable && draft.exists() {
            remove(&self.folder.path_of(ATTEMPT))?;
            fs::remove_dir_all(&draft).with_context(|| format!("can't remove {}", draft.display()))?;
        }
        self.is_resumable = true;
        write(&self.folder.path_of(ATTEMPT), &AttemptRecord { basis: self.basis, failure })
    }
}

/// A note that is damaged counts as absent, which only costs the work that it stood for.
fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn write(path: &Path, note: &impl Serialize) -> Result<()> {
    write_whole(path, |file| Ok(file.write_all(&serde_json::to_vec(note)?)?))
}
