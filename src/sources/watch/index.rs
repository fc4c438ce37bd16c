//! What is held in memory of the ingest log: where it has each path and each frame, and the output names in use.
//!
//! It holds 64-bit hashes in place of names; among ten million, the chance that two collide is 3 in a million.
//! Trees grow evenly, where a hash table would need three times its memory whenever it doubled.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use super::ingest::{IngestEntry, IngestLine, IngestStep};
use super::version::FileVersion;
use crate::formats::{FormatFidelity, split_image_name};
use crate::sources::labeller::{frame_name, stem_of_frame_name, unused_name};
use crate::sources::selection::FormatCounts;

/// A file that is gone is remembered for at least this many more entries, in case it comes back.
const REMEMBERED_ENTRIES: usize = if cfg!(test) { 100 } else { 50_000 };
/// The size of the Bloom filter of old output names.
const FILTER_BITS: usize = 1 << 25;

/// The files that have been seen or taken.
#[derive(Default)]
pub struct IngestIndex {
    files: BTreeMap<u64, KnownFile>,
    /// For the identity of each first frame, where the entry of the file that delivered it starts.
    frames: BTreeMap<u64, u64>,
    pub stems: StemsInUse,
    /// The formats of the files seen under the input's present path.
    pub format_counts: FormatCounts,
    /// The log's length when files were last forgotten, and the entries since then.
    forgotten_at: u64,
    entries_since: usize,
}

#[derive(Default)]
struct KnownFile {
    /// Where its latest entry starts, if it has one.
    entry: Option<u64>,
    /// The version of which every frame has been taken.
    finished: Option<FileVersion>,
    /// Its key in `frames`.
    identity: u64,
    is_counted: bool,
}

/// The key of a file, from its path as text.
pub fn path_hash(file: &str) -> u64 {
    xxh3_64(file.as_bytes())
}

impl IngestIndex {
    /// Takes in a line of the log, both when it is written and when it is replayed.
    pub fn apply(&mut self, line: &IngestLine, bytes: Range<u64>) {
        match line {
            IngestLine::File(entry) => self.add(entry, bytes.start),
            IngestLine::Input { .. } => {
                self.format_counts = FormatCounts::default();
                self.files.values_mut().for_each(|file| file.is_counted = false);
            }
            IngestLine::Forgotten { forgotten, before } => {
                for hash in forgotten {
                    self.files.remove(hash);
                }
                let kept: HashSet<u64> = self.files.values().map(|file| file.identity).collect();
                self.frames.retain(|identity, entry| *entry >= *before || kept.contains(identity));
                self.stems.forget(*before);
                (self.forgotten_at, self.entries_since) = (bytes.end, 0);
            }
        }
    }

    fn add(&mut self, entry: &IngestEntry, start: u64) {
        if let Some((_, fidelity)) = split_image_name(&entry.file) {
            self.count(&entry.file, fidelity);
        }
        let file = self.files.entry(path_hash(&entry.file)).or_default();
        file.entry = Some(start);
        file.finished = entry.progress.is_none_or(|progress| progress.is_finished).then_some(entry.version);
        let by_name = || entry.version.file_key(Path::new(&entry.file));
        file.identity = entry.fingerprint().map_or_else(by_name, |first| first.identity);
        if entry.progress.is_some_and(|progress| progress.step == IngestStep::Skipped) {
            self.frames.entry(file.identity).or_insert(start);
        } else {
            self.frames.insert(file.identity, start);
        }
        self.stems.reserve(&entry.stem, entry.has_several, start);
        self.entries_since += 1;
    }

    /// Counts a file's format, once.
    pub fn count(&mut self, file: &str, fidelity: FormatFidelity) {
        if !std::mem::replace(&mut self.files.entry(path_hash(file)).or_default().is_counted, true) {
            self.format_counts.add(fidelity);
        }
    }

    /// Where the latest entry for a path starts.
    pub fn entry_of_path(&self, file: &str) -> Option<u64> {
        self.files.get(&path_hash(file))?.entry
    }

    /// Where the entry starts of the file whose first frame had this identity, or else that had this key.
    pub fn entry_of_frame(&self, identity: u64) -> Option<u64> {
        self.frames.get(&identity).copied()
    }

    /// The version of a file of which every frame has been taken.
    pub fn finished_version(&self, file: &str) -> Option<FileVersion> {
        self.files.get(&path_hash(file))?.finished
    }

    /// Whether to look for files that are gone. Only new entries bring that on, so a share that is away for a
    /// while is not forgotten, and the listings cost no more than the entries did.
    pub fn is_due_to_forget(&self) -> bool {
        self.entries_since >= REMEMBERED_ENTRIES.max(self.files.len() / 4)
    }

    /// The line that forgets the old files, except for those whose hashes are `present`.
    pub fn line_to_forget(&self, present: &HashSet<u64>) -> IngestLine {
        let before = self.forgotten_at;
        let old = self.files.iter().filter(|(_, file)| file.entry.is_none_or(|entry| entry < before));
        let forgotten = old.map(|(&hash, _)| hash).filter(|hash| !present.contains(hash)).collect();
        IngestLine::Forgotten { forgotten, before }
    }

    /// How many paths, frames and names it holds.
    #[cfg(test)]
    pub fn size(&self) -> usize {
        self.files.len() + self.frames.len() + self.stems.recent.len()
    }
}

/// The output names that files have been given. They are in lower case, since some file systems don't tell the
/// cases apart.
#[derive(Default)]
pub struct StemsInUse {
    /// With where its entry starts, and whether its file has several frames.
    recent: BTreeMap<u64, (u64, bool)>,
    /// A Bloom filter of the others, whose images may still be there. A false match only adds a number to a name.
    old: Vec<u8>,
}

impl StemsInUse {
    fn reserve(&mut self, stem: &str, has_several: bool, entry: u64) {
        self.recent.insert(path_hash(&stem.to_lowercase()), (entry, has_several));
    }

    fn forget(&mut self, before: u64) {
        for (hash, _) in self.recent.extract_if(.., |_, (entry, _)| *entry < before) {
            self.old.resize(FILTER_BITS / 8, 0);
            filter_bits(hash).into_iter().for_each(|(byte, bit)| self.old[byte] |= bit);
        }
    }

    /// A name like `wanted` that neither a file has, nor a frame of one. `frame` is the number of the next frame.
    pub fn unused(&self, wanted: &str, is_path_reused: bool, frame: u64) -> String {
        let lower = wanted.to_lowercase();
        let may_be_old = [Some(&*lower), stem_of_frame_name(&lower)].into_iter().flatten().any(|stem| {
            let is_set = |&(byte, bit): &(usize, u8)| self.old.get(byte).is_some_and(|bits| bits & bit != 0);
            filter_bits(path_hash(stem)).iter().all(is_set)
        });
        // Counting its copies would take longer with each, for a camera that has one name for every frame.
        let wanted = if is_path_reused || may_be_old { format!("{wanted}-{frame}") } else { wanted.into() };
        let has_frames =
            |stem: &str| self.recent.get(&path_hash(stem)).is_some_and(|&(_, has_several)| has_several);
        unused_name(&wanted, |name| self.is_recent(name) || stem_of_frame_name(name).is_some_and(has_frames))
    }

    /// The name of a file's only frame, or of the frame at `position` among several.
    pub fn frame_name(&self, stem: &str, position: Option<u64>) -> String {
        frame_name(stem, position, |name| self.is_recent(name))
    }

    fn is_recent(&self, name: &str) -> bool {
        self.recent.contains_key(&path_hash(name))
    }
}

/// The bytes of the Bloom filter that stand for a hash, each with its bit.
fn filter_bits(hash: u64) -> [(usize, u8); 2] {
    [hash, hash >> 32].map(|part| (part as usize % FILTER_BITS / 8, 1 << (part % 8)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stem_avoids_other_stems_and_the_names_of_their_frames() {
        let mut stems = StemsInUse::default();
        stems.reserve("Cube", true, 0);
        stems.reserve("still", false, 0);
        let unused = |stems: &StemsInUse| {
            ["cube", "cube_000001", "still_1"].map(|wanted| stems.unused(wanted, false, 9))
        };
        assert_eq!(unused(&stems), ["cube-2", "cube_000001-2", "still_1"]);
        stems.forget(1);
        assert_eq!(unused(&stems), ["cube-9", "cube_000001-9", "still_1"]);
    }

    #[test]
    fn files_that_are_gone_are_forgotten_and_one_that_stays_is_not() {
        let (mut index, present) = (IngestIndex::default(), HashSet::from([path_hash("0.fits")]));
        for number in 0..20 * REMEMBERED_ENTRIES as u64 {
            let (file, stem, version) = (format!("{number}.fits"), number.to_string(), FileVersion::MISSING);
            let entry = IngestEntry {
                file,
                version,
                stem,
                has_several: false,
                is_processed: true,
                time: None,
                progress: None,
            };
            index.apply(&IngestLine::File(entry), 2 * number..2 * number + 1);
            if index.is_due_to_forget() {
                index.apply(&index.line_to_forget(&present), 2 * number + 1..2 * number + 2);
            }
            assert!(index.size() <= 3 * (2 * REMEMBERED_ENTRIES + 1));
        }
        let is_known = ["0.fits", "1.fits", "1900.fits"].map(|file| index.entry_of_path(file).is_some());
        assert_eq!(is_known, [true, false, true]);
        assert!(index.entry_of_frame(FileVersion::MISSING.file_key("0.fits".as_ref())).is_some());
    }
}
