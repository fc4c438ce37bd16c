//! What the report shows that the tables don't hold, in a file that only grows.
//!
//! Each entry is its length and its CRC-32 (u32, little-endian), and then MessagePack with named fields.
//! A checkpoint holds the file's length. Damage costs the pictures from there on, and nothing else.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result};
use image::ExtendedColorType;
use image::codecs::jpeg::JpegEncoder;
use serde::{Deserialize, Serialize};

use crate::core::append_log::AppendLog;
use crate::core::cutout::Cutout;
use crate::core::files::cannot_write;
use crate::core::frame::{FrameRecord, FrameStatus, Pose, RawImage, Shape, Track};
use crate::core::layout::ImageLayout;
use crate::core::statistics::evenly_spaced;
use crate::formats::picture::GreyPicture;

pub const NAME: &str = ".skysift-report";

/// One frame in this many may replace its sequence's picture.
pub const PICTURE_INTERVAL: u64 = 32;
/// It does if its noise is below this share of the picture's, as when twilight is over.
const CLEARER_NOISE: f32 = 0.8;
/// The longest side of a picture in pixels, from each sequence on. Later sequences get less, so that a survey's
/// hundreds fit on the page.
const PICTURE_SIZES: [(u32, usize); 3] = [(0, 1024), (16, 512), (64, 256)];
const JPEG_QUALITY: u8 = 70;
/// A keyframe holds until it is wrong by this share of the frame, and by a pixel.
const KEYFRAME_ERROR: f64 = 1.0 / 512.0;
/// The cutouts of a track that are shown one by one.
const BLINKS: usize = 8;
/// In sigmas. Finer levels would show nothing more.
const FINEST_STEP: f32 = 0.125;

#[derive(Serialize, Deserialize)]
pub enum JournalEntry {
    /// Replaces any earlier one of its sequence.
    Field(FieldPicture),
    #[serde(rename = "Bearing")]
    Pose(PoseKeyframe),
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

/// A track's cutouts.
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

/// Chooses what goes into the journal, and appends it. Of nearly every frame, that is nothing.
pub struct JournalWriter {
    log: AppendLog,
    latest: LatestJournalEntries,
}

#[derive(Default)]
struct LatestJournalEntries {
    /// The last picture's sequence and noise.
    picture: Option<(u32, f32)>,
    keyframe: PoseKeyframe,
}

impl LatestJournalEntries {
    fn update(&mut self, entry: &JournalEntry) {
        match entry {
            JournalEntry::Field(field) => self.picture = Some((field.sequence, field.noise)),
            JournalEntry::Pose(keyframe) => self.keyframe = *keyframe,
            JournalEntry::Track(..) => {}
        }
    }
}

impl JournalWriter {
    /// Cuts the file back to `length`, or to where it is damaged.
    pub fn open(path: &Path, length: u64) -> Result<Self> {
        let (mut latest, mut valid) = (LatestJournalEntries::default(), 0);
        if path.exists() {
            let mut entries = JournalReader::open(path, length)?;
            entries.by_ref().for_each(|entry| latest.update(&entry));
            valid = entries.end;
        }
        Ok(Self { log: AppendLog::open(path, valid).with_context(|| cannot_write(path))?, latest })
    }

    pub fn length(&self) -> u64 {
        self.log.length()
    }

    /// Records what the tables don't say of a frame. Its picture is taken only if the disk `has_room`.
    pub fn add_frame(&mut self, record: &FrameRecord, has_room: &dyn Fn() -> bool) -> Result<()> {
        let (FrameStatus::Ok, Some(layout)) = (record.status, record.layout) else { return Ok(()) };
        let (frame, sequence, pose) = (record.origin.index, record.sequence, record.pose.unwrap_or_default());
        if self.has_turned(pose, layout.input) {
            self.append(&JournalEntry::Pose(PoseKeyframe { frame, pose }))?;
        }
        let Some(raw) = &record.raw else { return Ok(()) };
        let noise = record.conditions.map_or(f32::NAN, |conditions| conditions.noise);
        // Other frames have their pixels too when the live page is open, which must make no difference.
        let current = self.latest.picture.filter(|(pictured, _)| *pictured == sequence);
        let is_better = current.is_none_or(|(_, before)| {
            frame.is_multiple_of(PICTURE_INTERVAL) && noise < CLEARER_NOISE * before
        });
        if is_better && has_room() {
            let (covered, jpeg) = encode_picture(raw, sequence)?;
            self.append(&JournalEntry::Field(FieldPicture { sequence, frame, pose, noise, covered, jpeg }))?;
        }
        Ok(())
    }

    pub fn add_track(&mut self, track: &Track) -> Result<()> {
        let pairs = track.points.iter().map(|point| point.frame).zip(&track.cutouts);
        let mut taken: Vec<(u64, &Cutout)> = pairs.filter(|(_, cutout)| **cutout != Cutout::BLANK).collect();
        // The two ends of a lone streak share one.
        taken.dedup_by_key(|(frame, _)| *frame);
        if taken.is_empty() {
            return Ok(());
        }
        let stack = quantise(Cutout::stacked(taken.iter().map(|(_, cutout)| *cutout)));
        let blinks = evenly_spaced(&taken, BLINKS)
            .map(|(frame, cutout)| (*frame, quantise(cutout.sigmas())))
            .collect();
        self.append(&JournalEntry::Track(track.id, TrackCutouts { stack, blinks }))
    }

    /// Whether the last keyframe would misplace a corner of a frame with this pose.
    fn has_turned(&self, pose: Pose, shape: Shape) -> bool {
        let [width, height] = [shape.width as f64, shape.height as f64];
        let allowed = (KEYFRAME_ERROR * width.max(height)).max(1.0);
        [[0.0, 0.0], [width, 0.0], [0.0, height], [width, height]].into_iter().any(|[x, y]| {
            let [u, v] = self.latest.keyframe.to_stars([x, y], [pose.dx, pose.dy]);
            let [true_u, true_v] = pose.to_stars(x, y);
            (u - true_u).abs().max((v - true_v).abs()) > allowed
        })
    }

    fn append(&mut self, entry: &JournalEntry) -> Result<()> {
        let body = rmp_serde::to_vec_named(entry)?;
        let head = [u32::try_from(body.len())?, crc32fast::hash(&body)].map(u32::to_le_bytes);
        self.log
            .append(&[head.as_flattened(), &body].concat())
            .with_context(|| cannot_write(self.log.path()))?;
        self.latest.update(entry);
        Ok(())
    }
}

/// The part of the frame that the picture covers, and its JPEG file.
fn encode_picture(raw: &RawImage, sequence: u32) -> Result<(Shape, Vec<u8>)> {
    let size = PICTURE_SIZES.iter().rfind(|(first, _)| sequence >= *first).unwrap_or(&PICTURE_SIZES[0]).1;
    let (GreyPicture { shape, bin, greys }, mut jpeg) = (GreyPicture::of_raw(raw, size), Vec::new());
    let mut encoder = JpegEncoder::new_with_quality(&mut jpeg, JPEG_QUALITY);
    encoder.encode(&greys, shape.width.try_into()?, shape.height.try_into()?, ExtendedColorType::L8)?;
    Ok((ImageLayout::whole(raw.shape).binned([0; 2], bin, shape).covered(), jpeg))
}

fn quantise(sigmas: [f32; Cutout::PIXELS]) -> QuantisedCutout {
    let largest = sigmas.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
    let step = (largest / f32::from(i8::MAX)).max(FINEST_STEP);
    let level = |value: f32| if value.is_nan() { i8::MIN } else { (value / step).round() as i8 };
    QuantisedCutout { step, levels: sigmas.map(|value| level(value).cast_unsigned()).to_vec() }
}

/// A journal's entries, up to a length or to the first that is damaged.
pub struct JournalReader {
    file: std::io::Take<BufReader<File>>,
    /// Where the last intact one ends.
    end: u64,
}

impl JournalReader {
    pub fn open(path: &Path, length: u64) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("can't read {}", path.display()))?;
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
