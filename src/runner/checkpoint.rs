//! The checkpoint's file.
//!
//! ```text
//! "skysift checkpoint\n", the format's version (u32)
//! three times a length (u64) and that many bytes: the head (MessagePack), the host's state, the line's
//! the CRC-32 of all that (u32)
//! ```
//!
//! Numbers are little-endian. The one before is kept, in case the newest is found damaged.

use std::fs::{self, File};
use std::io::{BufReader, ErrorKind, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use crc32fast::Hasher;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::core::buffer::{OutOfMemory, zeroed};
use crate::engine::{EngineState, RunProgress};
use crate::sinks::FileOffsets;
use crate::store::folder::{CHECKPOINT, OutputFolder, remove, write_whole};

const MAGIC: &[u8; 19] = b"skysift checkpoint\n";
/// Rises when an older release could no longer read the head rightly.
const FORMAT_VERSION: u32 = 1;

/// What every release and every pipeline can carry on from.
#[derive(Serialize, Deserialize)]
pub struct CheckpointHeader {
    /// Whether a daemon wrote it, and not `run`.
    pub by_daemon: bool,
    /// All that the state depends on.
    pub fingerprint: String,
    pub progress: RunProgress,
    pub marks: FileOffsets,
}

pub struct Checkpoint {
    pub head: CheckpointHeader,
    pub state: Option<EngineState>,
}

/// A checkpoint that is sound, but not for this release to read or to replace.
#[derive(Debug, thiserror::Error)]
#[error("it has format version {0}, which takes a newer skysift")]
struct NewerCheckpointVersion(u32);

impl Checkpoint {
    /// The newest one that is whole and fits the folder's files. Any newer one is removed.
    pub fn load(folder: &OutputFolder) -> Result<Option<Self>> {
        for path in [CHECKPOINT, &previous()].map(|name| folder.path_of(name)) {
            let file = match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => opened.with_context(|| format!("can't read {}", path.display()))?,
            };
            match Self::read(file).and_then(|found| found.head.marks.verify(folder).map(|()| found)) {
                Ok(found) => return Ok(Some(found)),
                Err(cause) if cause.is::<NewerCheckpointVersion>() || cause.is::<OutOfMemory>() => {
                    return Err(cause.context(format!("can't carry on from {}", path.display())));
                }
                Err(cause) => {
                    warn!(
                        "the checkpoint {} is damaged or outdated, and is passed over: {cause:#}",
                        path.display()
                    )
                }
            }
            remove(&path)?;
        }
        Ok(None)
    }

    /// Syncs the files that it describes, and then makes it the newest.
    pub fn store(&self, folder: &OutputFolder) -> Result<()> {
        self.head.marks.sync(folder)?;
        let newest = folder.path_of(CHECKPOINT);
        write_whole(&newest, |file| {
            self.write(file)?;
            // Until it is on the disk, both of the old ones stay.
            file.sync_all()?;
            demote(&newest, &folder.path_of(&previous()))
        })
    }

    fn write(&self, file: &mut impl Write) -> Result<()> {
        let head = rmp_serde::to_vec_named(&self.head)?;
        let [host, line] = self.state.as_ref().map_or([&[][..]; 2], |state| [&state.host, &state.line]);
        let mut checksum = Hasher::new();
        let mut put = |bytes: &[u8]| {
            checksum.update(bytes);
            file.write_all(bytes)
        };
        put(MAGIC)?;
        put(&FORMAT_VERSION.to_le_bytes())?;
        for section in [&head, host, line] {
            put(&(section.len() as u64).to_le_bytes())?;
            put(section)?;
        }
        Ok(file.write_all(&checksum.finalize().to_le_bytes())?)
    }

    fn read(file: File) -> Result<Self> {
        let left = file.metadata()?.len();
        let mut reader = ChecksumReader { file: BufReader::new(file), left, checksum: Hasher::new() };
        ensure!(reader.array()? == *MAGIC, "it does not start as one");
        let version = u32::from_le_bytes(reader.array()?);
        let (head, host, line) = (reader.section()?, reader.section()?, reader.section()?);
        let expected = reader.checksum.clone().finalize();
        ensure!(u32::from_le_bytes(reader.array()?) == expected && reader.left == 0, "its checksum is wrong");
        ensure!(version <= FORMAT_VERSION, NewerCheckpointVersion(version));
        let state = (!host.is_empty()).then_some(EngineState { host, line });
        Ok(Self { head: rmp_serde::from_slice(&head)?, state })
    }
}

fn previous() -> String {
    format!("{CHECKPOINT}.previous")
}

fn demote(newest: &Path, previous: &Path) -> Result<()> {
    match fs::rename(newest, previous) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        renamed => Ok(renamed?),
    }
}

/// Reads no more than the file holds, and sums it up.
struct ChecksumReader {
    file: BufReader<File>,
    left: u64,
    checksum: Hasher,
}

impl ChecksumReader {
    fn bytes(&mut self, length: u64) -> Result<Vec<u8>> {
        self.left = self.left.checked_sub(length).context("it is cut short")?;
        let mut bytes = zeroed(usize::try_from(length)?)?;
        self.file.read_exact(&mut bytes)?;
        self.checksum.update(&bytes);
        Ok(bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.bytes(N as u64)?[..].try_into()?)
    }

    fn section(&mut self) -> Result<Vec<u8>> {
        let length = u64::from_le_bytes(self.array()?);
        self.bytes(length)
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use tempfile::TempDir;

    use super::*;
    use crate::core::summary::RunSummary;

    fn store(folder: &OutputFolder, sequences: u32) {
        let progress = RunProgress {
            summary: RunSummary { sequences, ..RunSummary::default() },
            ..RunProgress::default()
        };
        let head = CheckpointHeader {
            by_daemon: true,
            fingerprint: String::new(),
            progress,
            marks: FileOffsets::default(),
        };
        Checkpoint { head, state: Some(EngineState { host: vec![1; 9], line: vec![2; 99] }) }
            .store(folder)
            .unwrap();
    }

    fn loaded(folder: &OutputFolder) -> Option<u32> {
        Checkpoint::load(folder).unwrap().map(|found| found.head.progress.summary.sequences)
    }

    #[test]
    fn any_damage_falls_back_to_the_one_before() {
        let root = TempDir::new().unwrap();
        let folder = OutputFolder::lock(root.path()).unwrap();
        assert_eq!(loaded(&folder), None);
        store(&folder, 1);
        store(&folder, 2);
        assert_eq!(loaded(&folder), Some(2));
        let (path, mut random) = (folder.path_of(CHECKPOINT), rand_pcg::Pcg64::seed_from_u64(1));
        let whole = fs::read(&path).unwrap();
        for place in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[place] ^= 1 << random.random_range(0..8);
            for damaged in [&flipped, &whole[..place]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(loaded(&folder), Some(1), "at byte {place}");
            }
        }
    }

    #[test]
    fn one_from_a_newer_release_is_refused_and_kept() {
        let root = TempDir::new().unwrap();
        let folder = OutputFolder::lock(root.path()).unwrap();
        store(&folder, 1);
        let path = folder.path_of(CHECKPOINT);
        let mut bytes = fs::read(&path).unwrap();
        bytes[MAGIC.len()] += 1;
        bytes.truncate(bytes.len() - 4);
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        fs::write(&path, &bytes).unwrap();
        let message = format!("{:#}", Checkpoint::load(&folder).err().unwrap());
        assert!(message.contains("takes a newer skysift") && path.exists(), "{message}");
    }
}
