//! A batch's output folder.
//!
//! ```text
//! NAME/                          a sequence's results, as `run` writes them
//! NAME/.skysift-receipt          what they were made from; it comes last, and is empty while they change
//! .skysift-batch/                the list of sequences, and Slurm's logs
//! .skysift-batch/work/DIGEST/    a sequence's results until they are whole, or why they failed
//! ```

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::core::files::{cannot_write, remove, write_whole};
use crate::core::summary::RunSummary;
use crate::sinks::columns::{CsvRow, FrameRow, TrackRow};
use crate::store::{OutputFolder, holds_run, move_results};

const STATE_FOLDER: &str = ".skysift-batch";
const COMPLETION_RECORD: &str = ".skysift-receipt";
const ATTEMPT: &str = "attempt.json";

/// A hash that changes when a file does. It rests on names, sizes and times, so no file is read, and it is the
/// same on every machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileDigest(u64);

impl FileDigest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(xxh3_64(bytes.as_ref()))
    }

    /// A file's digest and its size. A copy that keeps the times has the same, wherever it lies.
    pub fn of_file(path: &Path) -> (Self, u64) {
        let name = Self::of(path.file_name().unwrap_or_default().as_encoded_bytes());
        let Ok(status) = path.metadata() else { return (name, 0) };
        // Repairing a file's permissions leaves its time alone.
        let is_readable = access(path, Access::READ_OK).is_ok();
        let facts = [status.len(), status.mtime() as u64, status.mtime_nsec() as u64, is_readable.into()];
        (facts.map(Self).into_iter().chain([name]).collect(), status.len())
    }
}

impl FromIterator<Self> for FileDigest {
    fn from_iter<I: IntoIterator<Item = Self>>(digests: I) -> Self {
        Self::of(Vec::from_iter(digests.into_iter().flat_map(|digest| digest.0.to_le_bytes())))
    }
}

impl fmt::Display for FileDigest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}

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
            return SequenceStatus::Finished(record.summary);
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

    /// Clears away work on other input. Gives the counts if whole results only wait to be published.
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

    /// Puts the draft in place of the old results.
    pub fn publish(&self, summary: &RunSummary) -> Result<()> {
        let (draft, destination) =
            (OutputFolder::lock(&self.draft())?, OutputFolder::lock(&self.destination)?);
        let [from, to] = [&draft, &destination].map(|folder| folder.path_of(COMPLETION_RECORD));
        write(&from, &CompletionRecord { version: self.version, summary: summary.clone() })?;
        move_results(&draft, &destination, || write_whole(&to, |_| Ok(())))?;
        fs::rename(from, &to).with_context(|| cannot_write(&to))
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
            fs::remove_dir_all(&draft).with_context(|| format!("can't remove {}", draft.display()))?;
        }
        self.is_resumable = true;
        write(&self.folder.path_of(ATTEMPT), &AttemptRecord { version: self.version, failure })
    }
}

/// A record that is damaged counts as absent, which only costs the work that it stood for.
fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn write(path: &Path, record: &impl Serialize) -> Result<()> {
    write_whole(path, |file| Ok(file.write_all(&serde_json::to_vec(record)?)?))
}
