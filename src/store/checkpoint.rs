//! Checkpoints: what one holds, when the next is due, and its file.
//!
//! ```text
//! "skysift checkpoint\n", the format's version (u32)
//! three times a length (u64) and that many bytes: the header (MessagePack), and the engine's two states
//! the CRC-32 of all that (u32)
//! ```
//!
//! Numbers are little-endian. The one before is kept, in case the newest is found damaged.
//!
//! The progress record has the same format and no state. It is written often and not synced, so it outlasts a
//! kill, but may not outlast a power cut.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Cursor, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use crc32fast::Hasher;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::folder::{CHECKPOINT, MANIFEST, OutputFolder, PROGRESS};
use crate::core::buffer::{OutOfMemory, zeroed};
use crate::core::byte_stream::ByteStream;
use crate::core::files::{cannot_write, checksum, partial_of, remove, size_or_zero, write_whole};
use crate::sinks::SinkOffsets;

const PREVIOUS: &str = "skysift.checkpoint.previous";
const MAGIC: &[u8; 19] = b"skysift checkpoint\n";
/// Rises when an older release could no longer read the header rightly.
const FORMAT_VERSION: u32 = 1;
/// The CRC-32 of any bytes that are followed by their own CRC-32.
const CRC_RESIDUE: u32 = 0x2144_df1c;
/// How much of a table's end is checked for edits.
const END_BYTES: u64 = 256;

/// Checkpoints are this many times further apart than one takes to write.
const SPACING: f64 = 100.0;
/// What a disk is taken to write, in bytes per second, unless it has proved slower.
const DISK_SPEED: f64 = 300e6;
/// The least seconds between checkpoints that hold the stages' state. Files can be read again, and disks wear.
const STATE_INTERVAL: f64 = 30.0;
/// The same for those that hold none, and are small.
pub const STATELESS_INTERVAL: f64 = 2.0;

/// Changes when the machine starts. It is empty where the system does not tell.
static BOOT_ID: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());

/// All that it takes to resume. `Progress` is the engine's account of how far it had come.
pub struct Checkpoint<Progress, State = Vec<u8>> {
    pub header: CheckpointHeader<Progress>,
    /// The stages' state, from the host and from the executor, as bytes that only the engine reads.
    pub state: Option<[State; 2]>,
}

/// Bytes that go into a checkpoint.
pub trait CheckpointSection {
    /// Hands them to `put`, in pieces of any size.
    fn write(&self, put: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()>;
}

impl CheckpointSection for Vec<u8> {
    fn write(&self, mut put: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
        Ok(put(self)?)
    }
}

impl CheckpointSection for ByteStream {
    fn write(&self, put: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
        self.read(put)
    }
}

/// Writes a section after its length, which is known only at its end.
fn write_section(
    section: Option<&impl CheckpointSection>,
    file: &mut (impl Write + Seek),
    checksum: &mut Hasher,
) -> Result<()> {
    let (start, mut own) = (file.stream_position()?, Hasher::new());
    file.write_all(&[0; 8])?;
    if let Some(section) = section {
        section.write(|piece| file.write_all(piece).map(|()| own.update(piece)))?;
    }
    let length = (file.stream_position()? - start - 8).to_le_bytes();
    file.seek(SeekFrom::Start(start))?;
    file.write_all(&length)?;
    file.seek(SeekFrom::End(0))?;
    checksum.update(&length);
    checksum.combine(&own);
    Ok(())
}

/// The part that every release and every pipeline can resume from.
#[derive(Serialize, Deserialize)]
pub struct CheckpointHeader<Progress> {
    /// Whether a daemon wrote it, and not `run`.
    pub by_daemon: bool,
    /// All that the state depends on.
    pub fingerprint: String,
    pub progress: Progress,
    #[serde(rename = "marks")]
    pub offsets: FileOffsets,
    #[serde(default)]
    boot_id: String,
}

impl<Progress: Serialize + DeserializeOwned> CheckpointHeader<Progress> {
    pub fn new(by_daemon: bool, fingerprint: String, progress: Progress, offsets: FileOffsets) -> Self {
        Self { by_daemon, fingerprint, progress, offsets, boot_id: BOOT_ID.clone() }
    }

    /// Whether the machine has run ever since, so that all that was handed to the system is still there.
    pub fn is_of_this_boot(&self) -> bool {
        !self.boot_id.is_empty() && self.boot_id == *BOOT_ID
    }

    /// The progress record, if there is a whole one.
    pub fn load_progress(folder: &OutputFolder) -> Option<Self> {
        Checkpoint::read(File::open(folder.path_of(PROGRESS)).ok()?).ok().map(|found| found.header)
    }

    /// Makes it the progress record.
    pub fn store_progress(&self, folder: &OutputFolder) -> Result<()> {
        let (path, mut bytes) = (folder.path_of(PROGRESS), Cursor::new(Vec::new()));
        self.write(None::<&[Vec<u8>; 2]>, &mut bytes)?;
        let partial = partial_of(&path);
        fs::write(&partial, bytes.into_inner())
            .and_then(|()| fs::rename(&partial, &path))
            .with_context(|| cannot_write(&path))
    }

    fn write(
        &self,
        state: Option<&[impl CheckpointSection; 2]>,
        file: &mut (impl Write + Seek),
    ) -> Result<()> {
        let (start, mut checksum) = ([&MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat(), Hasher::new());
        file.write_all(&start)?;
        checksum.update(&start);
        write_section(Some(&rmp_serde::to_vec_named(self)?), file, &mut checksum)?;
        for part in 0..2 {
            write_section(state.map(|state| &state[part]), file, &mut checksum)?;
        }
        Ok(file.write_all(&checksum.finalize().to_le_bytes())?)
    }
}

/// A checkpoint that is intact, but not for this release to read or to replace.
#[derive(Debug, thiserror::Error)]
#[error("it has format version {0}, which takes a newer skysift")]
struct NewerCheckpointVersion(u32);

impl<Progress: Serialize + DeserializeOwned> Checkpoint<Progress> {
    /// The newest one that is whole. Any newer one is removed.
    pub fn load(folder: &OutputFolder) -> Result<Option<Self>> {
        for path in [CHECKPOINT, PREVIOUS].map(|name| folder.path_of(name)) {
            let file = match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => opened.with_context(|| format!("can't read {}", path.display()))?,
            };
            match Self::read(file) {
                Ok(found) => return Ok(Some(found)),
                Err(cause) if cause.is::<NewerCheckpointVersion>() || cause.is::<OutOfMemory>() => {
                    return Err(cause.context(format!("can't carry on from {}", path.display())));
                }
                Err(cause) => {
                    let path = path.display();
                    warn!("the checkpoint {path} is damaged, and is passed over: {cause:#}");
                }
            }
            remove(&path)?;
        }
        Ok(None)
    }

    fn read(file: File) -> Result<Self> {
        let (mut left, mut checksum) = (file.metadata()?.len(), Hasher::new());
        let mut file = BufReader::new(file);
        // A damaged length must not be believed beyond what the file holds.
        let mut take = |length: u64| -> Result<Vec<u8>> {
            left = left.checked_sub(length).context("it is cut short")?;
            let mut bytes = zeroed(usize::try_from(length)?)?;
            file.read_exact(&mut bytes)?;
            checksum.update(&bytes);
            Ok(bytes)
        };
        ensure!(take(MAGIC.len() as u64)? == MAGIC, "it does not start as one");
        let version = u32::from_le_bytes(take(4)?[..].try_into()?);
        let mut section = || take(8).and_then(|length| take(u64::from_le_bytes(length[..].try_into()?)));
        let (header, host, executor) = (section()?, section()?, section()?);
        take(4)?;
        ensure!(checksum.finalize() == CRC_RESIDUE && left == 0, "its checksum is wrong");
        ensure!(version <= FORMAT_VERSION, NewerCheckpointVersion(version));
        let state = (!host.is_empty()).then_some([host, executor]);
        Ok(Self { header: rmp_serde::from_slice(&header)?, state })
    }
}

impl<Progress: Serialize + DeserializeOwned, State: CheckpointSection> Checkpoint<Progress, State> {
    /// Syncs the files that it describes, and then makes it the newest.
    pub fn store(&self, folder: &OutputFolder) -> Result<()> {
        let newest = folder.path_of(CHECKPOINT);
        write_whole(&newest, |file| {
            self.header.write(self.state.as_ref(), file)?;
            // The engine has waited for that write, and need not wait for these.
            self.header.offsets.sync(folder)?;
            // Until it is on the disk, both of the old ones stay.
            file.sync_all()?;
            match fs::rename(&newest, folder.path_of(PREVIOUS)) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                renamed => Ok(renamed?),
            }
        })
    }
}

/// How far every file of an output had come. The default is an empty output.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)] // A field that is added must not make stored ones unreadable.
pub struct FileOffsets {
    /// Bytes.
    #[serde(rename = "ledger")]
    pub manifest: u64,
    #[serde(flatten)]
    pub sinks: SinkOffsets,
    /// The checksum of each table's last bytes, which shows an edit that has moved the rows.
    ends: BTreeMap<String, u32>,
    /// Whether there are images to sync too.
    #[serde(skip)]
    has_images: bool,
}

impl FileOffsets {
    /// Adds to what the sinks have flushed how long the manifest is, and how the tables end.
    pub fn measure(folder: &OutputFolder, sinks: SinkOffsets, has_images: bool) -> Result<Self> {
        let manifest = folder.path_of(MANIFEST).metadata().context("the output folder is gone")?.len();
        Ok(Self { manifest, ends: read_ends(folder, &sinks), sinks, has_images })
    }

    /// The tables and submissions that no longer reach their offsets, or have been edited before them.
    pub fn changed_files(&self, folder: &OutputFolder) -> Vec<String> {
        let ends = read_ends(folder, &self.sinks);
        let is_changed = |(name, length): &(&String, &u64)| {
            let (path, written) = (folder.path_of(name), self.sinks.written.get(*name));
            size_or_zero(&path) < **length
                || self.ends.get(*name).is_some_and(|end| **length > 0 && ends.get(*name) != Some(end))
                || written.is_some_and(|written| {
                    checksum(&path, written.start..**length).unwrap_or(0) != written.checksum
                })
        };
        self.sinks.lengths.iter().filter(is_changed).map(|(name, _)| name.clone()).collect()
    }

    /// Whether a file breaks off in the middle of a line before its offset, as after a crash of the system.
    pub fn is_torn(&self, folder: &OutputFolder, name: &str) -> bool {
        let (path, mut last) = (folder.path_of(name), [0]);
        let length = size_or_zero(&path);
        (1..self.sinks.lengths.get(name).copied().unwrap_or(0)).contains(&length)
            && File::open(path).and_then(|file| file.read_exact_at(&mut last, length - 1)).is_ok()
            && last != *b"\n"
    }

    /// Puts everything up to the offsets on the disk itself.
    fn sync(&self, folder: &OutputFolder) -> Result<()> {
        sync_logs(folder, &self.sinks)?;
        // One call for thousands of images.
        #[cfg(target_os = "linux")]
        if self.has_images {
            let synced = File::open(folder.path()).and_then(|folder| Ok(rustix::fs::syncfs(folder)?));
            synced.with_context(|| cannot_write(folder.path()))?;
        }
        Ok(())
    }
}

/// Puts the files that only grow on the disk itself.
pub fn sync_logs(folder: &OutputFolder, sinks: &SinkOffsets) -> Result<()> {
    let needed = sinks.lengths.keys().map(String::as_str).chain([MANIFEST]).map(|name| folder.path_of(name));
    let journals = sinks.journals.keys().map(String::as_str).chain([PROGRESS]);
    let journals = journals.map(|name| folder.path_of(name)).filter(|path| path.exists());
    for path in needed.chain(journals) {
        File::open(&path).and_then(|file| file.sync_all()).with_context(|| cannot_write(&path))?;
    }
    Ok(())
}

fn read_ends(folder: &OutputFolder, sinks: &SinkOffsets) -> BTreeMap<String, u32> {
    let end = |(name, &length): (&String, &u64)| {
        let start = length.saturating_sub(END_BYTES);
        let mut bytes = vec![0; (length - start) as usize];
        File::open(folder.path_of(name)).ok()?.read_exact_at(&mut bytes, start).ok()?;
        Some((name.clone(), crc32fast::hash(&bytes)))
    };
    sinks.lengths.iter().filter_map(end).collect()
}

/// Says when a checkpoint is due. The engine asks it, and the thread that writes checkpoints resets it.
pub struct CheckpointTimer {
    /// Seconds, if the pipeline fixes them.
    interval: Option<f64>,
    saves_state: bool,
    /// When the last checkpoint ended and how long it took; `None` while one is under way.
    last: Mutex<Option<(Instant, Duration)>>,
}

impl CheckpointTimer {
    pub fn new(interval: Option<f64>, saves_state: bool) -> Self {
        Self { interval, saves_state, last: Some((Instant::now(), Duration::ZERO)).into() }
    }

    /// `state_bytes` is about the size of the stages' state.
    pub fn is_due(&self, state_bytes: usize) -> bool {
        let Some((ended, took)) = *self.last.lock() else { return false };
        let write_seconds = took.as_secs_f64().max(state_bytes as f64 / DISK_SPEED);
        let has_state = self.saves_state && state_bytes > 0;
        let automatic =
            if has_state { STATE_INTERVAL.max(SPACING * write_seconds) } else { STATELESS_INTERVAL };
        ended.elapsed().as_secs_f64() >= self.interval.unwrap_or(automatic)
    }

    /// Notes that a checkpoint is under way, and says whether it should hold the stages' state.
    pub fn begin(&self) -> bool {
        *self.last.lock() = None;
        self.saves_state
    }

    pub fn end(&self, took: Duration) {
        *self.last.lock() = Some((Instant::now(), took));
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use tempfile::TempDir;

    use super::*;

    fn store(folder: &OutputFolder, progress: u32) {
        let (fingerprint, offsets) = Default::default();
        let header = CheckpointHeader::new(true, fingerprint, progress, offsets);
        Checkpoint { header, state: Some([vec![1; 9], vec![2; 99]]) }.store(folder).unwrap();
    }

    fn loaded(folder: &OutputFolder) -> Option<u32> {
        Checkpoint::load(folder).unwrap().map(|found| found.header.progress)
    }

    #[test]
    fn offsets_keep_their_stored_form() {
        let stored = serde_json::json!({
            "ledger": 90, "tables": { "frames.csv": 1 }, "ends": { "frames.csv": 7 }, "movie": [], "report": 12
        });
        let offsets: FileOffsets = rmp_serde::from_slice(&rmp_serde::to_vec_named(&stored).unwrap()).unwrap();
        assert_eq!((offsets.manifest, offsets.sinks.state("report")), (90, 12));
        assert_eq!(serde_json::to_value(offsets).unwrap(), stored);
    }

    #[test]
    fn a_sinks_state_that_is_unreadable_counts_as_none() {
        let mut offsets = SinkOffsets::default();
        offsets.set_state("report", "twelve").unwrap();
        assert_eq!(offsets.state::<u64>("report"), 0);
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
        let message = format!("{:#}", Checkpoint::<u32>::load(&folder).err().unwrap());
        assert!(message.contains("takes a newer skysift") && path.exists(), "{message}");
    }
}
