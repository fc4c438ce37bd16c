//! Chooses what goes into the journal. Of nearly every frame, that is nothing.

use anyhow::Result;
use image::ExtendedColorType;
use image::codecs::jpeg::JpegEncoder;

use super::journal::{
    FieldPicture, JournalEntry, PoseKeyframe, QuantisedCutout, ReportJournal, TrackCutouts,
};
use crate::core::cutout::Cutout;
use crate::core::frame::{FrameRecord, FrameStatus, Pose, RawImage, Shape, Track};
use crate::core::layout::ImageLayout;
use crate::core::statistics::spread;
use crate::formats::picture::GreyPicture;
use crate::store::folder::OutputFolder;

/// One frame in this many may replace its sequence's picture.
pub const CANDIDATE_EVERY: u64 = 32;
/// It does if its noise is below this share of the picture's, as when twilight is over.
const CLEARER: f32 = 0.8;
/// The longest side of a picture. Later sequences get less, so that a survey's hundreds fit on the page.
const PICTURE_SIZES: [(u32, usize); 3] = [(0, 1024), (16, 512), (64, 256)];
const JPEG_QUALITY: u8 = 70;
/// A bearing holds until it is wrong by this share of the frame, and by a pixel.
const BEARING_ERROR: f64 = 1.0 / 512.0;
/// The cut-outs of a track that are shown one by one.
const BLINKS: usize = 8;
/// In sigmas. Finer levels would show nothing more.
const FINEST_STEP: f32 = 0.125;

/// Whether a frame should come with its raw pixels, besides the first that is searched of each sequence.
/// Those are still on the host, so nothing is downloaded.
pub fn considers(frame: u64) -> bool {
    frame.is_multiple_of(CANDIDATE_EVERY)
}

pub struct ThumbnailSelector {
    journal: ReportJournal,
    latest: LastJournalled,
}

/// What the journal says last.
#[derive(Default)]
struct LastJournalled {
    /// Its sequence and its noise.
    picture: Option<(u32, f32)>,
    bearing: PoseKeyframe,
}

impl LastJournalled {
    fn note(&mut self, entry: &JournalEntry) {
        match entry {
            JournalEntry::Field(field) => self.picture = Some((field.sequence, field.noise)),
            JournalEntry::Bearing(bearing) => self.bearing = *bearing,
            JournalEntry::Track(..) => {}
        }
    }
}

impl ThumbnailSelector {
    pub fn open(folder: &OutputFolder, mark: u64) -> Result<Self> {
        let mut latest = LastJournalled::default();
        Ok(Self { journal: ReportJournal::open(folder, mark, |entry| latest.note(&entry))?, latest })
    }

    pub fn mark(&self) -> u64 {
        self.journal.length()
    }

    pub fn frame(&mut self, record: &FrameRecord, has_room: impl FnOnce() -> bool) -> Result<()> {
        let (FrameStatus::Ok, Some(layout)) = (record.status, record.layout) else { return Ok(()) };
        let (frame, sequence, pose) = (record.origin.index, record.sequence, record.pose.unwrap_or_default());
        if self.has_turned(pose, layout.input) {
            self.enter(&JournalEntry::Bearing(PoseKeyframe { frame, pose }))?;
        }
        let Some(raw) = &record.raw else { return Ok(()) };
        let noise = record.conditions.map_or(f32::NAN, |conditions| conditions.noise);
        // Other frames have their pixels too when somebody watches, and must make no difference.
        let is_better = match self.latest.picture {
            Some((pictured, before)) if pictured == sequence => considers(frame) && noise < CLEARER * before,
            _ => true,
        };
        if is_better && has_room() {
            let (covered, jpeg) = picture(raw, sequence)?;
            self.enter(&JournalEntry::Field(FieldPicture { sequence, frame, pose, noise, covered, jpeg }))?;
        }
        Ok(())
    }

    pub fn track(&mut self, track: &Track) -> Result<()> {
        let pairs = track.points.iter().map(|point| point.frame).zip(&track.cutouts);
        let mut taken: Vec<(u64, &Cutout)> = pairs.filter(|(_, cutout)| **cutout != Cutout::BLANK).collect();
        // The two ends of a lone streak share one.
        taken.dedup_by_key(|(frame, _)| *frame);
        if taken.is_empty() {
            return Ok(());
        }
        let stack = tile(Cutout::stacked(taken.iter().map(|(_, cutout)| *cutout)));
        let blinks = spread(&taken, BLINKS).map(|(frame, cutout)| (*frame, tile(cutout.sigmas()))).collect();
        self.enter(&JournalEntry::Track(track.id, TrackCutouts { stack, blinks }))
    }

    /// Whether the last bearing would misplace a corner of a frame with this pose.
    fn has_turned(&self, pose: Pose, shape: Shape) -> bool {
        let [width, height] = [shape.width as f64, shape.height as f64];
        let allowed = (BEARING_ERROR * width.max(height)).max(1.0);
        [[0.0, 0.0], [width, 0.0], [0.0, height], [width, height]].into_iter().any(|[x, y]| {
            let [u, v] = self.latest.bearing.to_stars([x, y], [pose.dx, pose.dy]);
            let [true_u, true_v] = pose.to_stars(x, y);
            (u - true_u).abs().max((v - true_v).abs()) > allowed
        })
    }

    fn enter(&mut self, entry: &JournalEntry) -> Result<()> {
        self.journal.append(entry).map(|()| self.latest.note(entry))
    }
}

/// What it covers, and its file.
fn picture(raw: &RawImage, sequence: u32) -> Result<(Shape, Vec<u8>)> {
    let size = PICTURE_SIZES.iter().rfind(|(first, _)| sequence >= *first).unwrap_or(&PICTURE_SIZES[0]).1;
    let (GreyPicture { shape, bin, greys }, mut jpeg) = (GreyPicture::of_raw(raw, size), Vec::new());
    let mut encoder = JpegEncoder::new_with_quality(&mut jpeg, JPEG_QUALITY);
    encoder.encode(&greys, shape.width.try_into()?, shape.height.try_into()?, ExtendedColorType::L8)?;
    Ok((ImageLayout::whole(raw.shape).binned([0; 2], bin, shape).covered(), jpeg))
}

fn tile(sigmas: [f32; Cutout::PIXELS]) -> QuantisedCutout {
    let largest = sigmas.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
    let step = (largest / f32::from(i8::MAX)).max(FINEST_STEP);
    let level = |value: f32| if value.is_nan() { i8::MIN } else { (value / step).round() as i8 };
    QuantisedCutout { step, levels: sigmas.map(|value| level(value).cast_unsigned()).to_vec() }
}
