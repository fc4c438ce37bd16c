//! What the report shows that the tables don't hold, in a file that only grows.
//!
//! Each entry is its length and its CRC-32 (u32, little-endian), and then MessagePack with named fields.
//! A checkpoint holds the file's length. Damage costs the pictures from there on, and nothing else.

use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::core::frame::{Pose, Shape};
use crate::store::folder::{OutputFolder, cannot_write};

pub const NAME: &str = ".skysift-report";

#[derive(Serialize, Deserialize)]
pub enum JournalEntry {
    /// Replaces any earlier one of its sequence.
    Field(FieldPicture),
    Bearing(PoseKeyframe),
    Track(u64, TrackCutouts),
}

/// A picture of a sequence's stars.
#[derive(Serialize, Deserialize)]
pub struct FieldPicture {
    pub sequence: u32,
    pub frame: u64,
    pub pose: Pose,
    /// NaN if it is not known.
    pub noise: f32,
    /// In the input's pixels.
    pub covered: Shape,
    #[serde(with = "serde_bytes")]
    pub jpeg: Vec<u8>,
}

/// A frame's pose, which holds for later frames too, but for their shifts.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct PoseKeyframe {
    pub frame: u64,
    pub pose: Pose,
}

impl PoseKeyframe {
    /// Where a place in a frame with this shift lies among the stars.
    pub fn to_stars(self, [x, y]: [f64; 2], [dx, dy]: [f64; 2]) -> [f64; 2] {
        self.pose.to_stars(x - dx + self.pose.dx, y - dy + self.pose.dy)
    }
}

/// A track's cut-outs.
#[derive(Serialize, Deserialize)]
pub struct TrackCutouts {
    pub stack: QuantisedCutout,
    /// Some of its points, by frame.
    pub blinks: Vec<(u64, QuantisedCutout)>,
}

/// A square of pixels, as signed bytes of which the lowest is blank.
#[derive(Serialize, Deserialize)]
pub struct QuantisedCutout {
    /// Sigmas per level.
    pub step: f32,
    #[serde(with = "serde_bytes")]
    pub levels: Vec<u8>,
}

pub struct ReportJournal {
    path: PathBuf,
    file: File,
    length: u64,
}

impl ReportJournal {
    /// Cuts the file back to `mark`, or to where it is damaged, and shows `recall` the entries that are left.
    pub fn open(folder: &OutputFolder, mark: u64, recall: impl FnMut(JournalEntry)) -> Result<Self> {
        let path = folder.claim(NAME)?;
        let opened = File::options().write(true).create(true).truncate(false).open(&path);
        let file = opened.with_context(|| cannot_write(&path))?;
        let mut entries = JournalReader::of(folder, mark)?;
        entries.by_ref().for_each(recall);
        file.set_len(entries.end).with_context(|| cannot_write(&path))?;
        Ok(Self { path, file, length: entries.end })
    }

    /// After a failure, the next entry takes the place of this one.
    pub fn append(&mut self, entry: &JournalEntry) -> Result<()> {
        let body = rmp_serde::to_vec_named(entry)?;
        let head = [u32::try_from(body.len())?, crc32fast::hash(&body)].map(u32::to_le_bytes);
        let bytes = [head.as_flattened(), &body].concat();
        self.file.write_all_at(&bytes, self.length).with_context(|| cannot_write(&self.path))?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    pub fn length(&self) -> u64 {
        self.length
    }
}

/// A journal's entries, up to a length or to the first that is damaged.
pub struct JournalReader {
    file: std::io::Take<BufReader<File>>,
    /// Where the last sound one ends.
    end: u64,
}

impl JournalReader {
    pub fn of(folder: &OutputFolder, length: u64) -> Result<Self> {
        let path = folder.path_of(NAME);
        let file = File::open(&path).with_context(|| format!("can't read {}", path.display()))?;
        Ok(Self { file: BufReader::new(file).take(length), end: 0 })
    }

    fn read(&mut self) -> Option<JournalEntry> {
        let (mut head, mut body) = ([[0; 4]; 2], Vec::new());
        self.file.read_exact(head.as_flattened_mut()).ok()?;
        let [length, checksum] = head.map(u32::from_le_bytes);
        self.file.by_ref().take(length.into()).read_to_end(&mut body).ok()?;
        let entry = (crc32fast::hash(&body) == checksum).then(|| rmp_serde::from_slice(&body).ok())??;
        self.end += (size_of_val(&head) + body.len()) as u64;
        Some(entry)
    }
}

impl Iterator for JournalReader {
    type Item = JournalEntry;

    fn next(&mut self) -> Option<JournalEntry> {
        self.read().or_else(|| {
            self.file.set_limit(0);
            None
        })
    }
}
