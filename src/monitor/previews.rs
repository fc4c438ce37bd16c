//! Small pictures of a recent frame, raw and whitened, made on a thread of their own.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::Sender;
use jiff::Timestamp;
use parking_lot::Mutex;

use super::tracks::CameraPose;
use crate::core::frame::{Detection, FloatImage, FrameOrigin, FrameRecord, FrameStatus, RawImage, Shape};
use crate::core::layout::ImageLayout;
use crate::formats::picture::GreyPicture;
use crate::formats::png;

/// The longest side of a picture.
const MAX_SIZE: usize = 1024;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Previews go on while nobody looks, for whoever comes once the camera has stopped. They are then
/// spaced so as to read this many pixels a second: 2048x2048 every 14 s.
const UNSEEN_PIXELS_PER_SECOND: f64 = 3e5;
/// For how long after a request somebody is taken to be looking.
const ATTENTION: Duration = Duration::from_secs(10);
/// A client that was told of one preview can still fetch it when the next is ready.
const KEPT: usize = 2;

/// The newest first.
type RecentPreviews = Mutex<VecDeque<Arc<Preview>>>;

#[derive(Default)]
pub struct PreviewRenderer {
    schedule: Mutex<PreviewSchedule>,
    shelf: Arc<RecentPreviews>,
    /// Set once there is a server to show them.
    painter: OnceLock<Sender<PreviewJob>>,
}

pub struct Preview {
    /// When it was made, in microseconds: a name that no restart gives again.
    pub id: i64,
    pub origin: FrameOrigin,
    pub status: FrameStatus,
    pub view: CameraPose,
    pub detections: Vec<Detection>,
    pub raw: PreviewPanel,
    pub whitened: Option<PreviewPanel>,
}

pub struct PreviewPanel {
    pub png: Arc<[u8]>,
    /// The input's column and row at which it starts; `None` if its pixels have no places in the input.
    pub corner: Option<[usize; 2]>,
    /// What it covers, in the input's pixels if it has a corner.
    pub covered: Shape,
}

impl PreviewRenderer {
    /// Starts the thread, which ends when these are dropped.
    pub fn start(&self) -> Result<()> {
        // While it is busy, one frame may wait. Any more are passed over.
        let (painter, jobs) = crossbeam_channel::bounded::<PreviewJob>(1);
        let shelf = self.shelf.clone();
        let paint = move || jobs.iter().for_each(|job| job.paint_onto(&shelf));
        thread::Builder::new().name("previews".into()).spawn(paint).context("can't start a thread")?;
        self.painter.get_or_init(|| painter);
        Ok(())
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.painter.get().is_some() && self.schedule.lock().claim(now)
    }

    /// Passes on a record that has its raw pixels, without waiting.
    pub fn offer(&self, record: &FrameRecord, view: CameraPose, now: Instant) {
        let (Some(painter), Some(raw)) = (self.painter.get(), &record.raw) else { return };
        // It was picked for the report alone.
        if record.status == FrameStatus::Ok && record.image.is_none() {
            return;
        }
        let job = PreviewJob {
            origin: record.origin.clone(),
            status: record.status,
            layout: record.image_layout.unwrap_or(ImageLayout::whole(raw.shape)),
            view,
            detections: record.detections.clone().unwrap_or_default(),
            raw: raw.clone(),
            image: record.image.clone(),
        };
        if painter.try_send(job).is_ok() {
            self.schedule.lock().made(raw.shape, now);
        }
    }

    /// The preview with this id if it is still kept, or else the newest. Somebody is looking.
    pub fn look(&self, id: Option<i64>, now: Instant) -> Option<Arc<Preview>> {
        self.schedule.lock().attended_until = Some(now + ATTENTION);
        let shelf = self.shelf.lock();
        shelf.iter().find(|preview| Some(preview.id) == id).or(shelf.front()).cloned()
    }
}

#[derive(Default)]
struct PreviewSchedule {
    /// No frame is asked for before this.
    next: Option<Instant>,
    /// Nor before this, unless somebody is looking. A frame that brought no pixels does not put it off.
    next_unseen: Option<Instant>,
    attended_until: Option<Instant>,
}

impl PreviewSchedule {
    fn claim(&mut self, now: Instant) -> bool {
        let is_ahead = |moment: Option<Instant>| moment.is_some_and(|moment| now < moment);
        let is_due = !is_ahead(self.next) && (is_ahead(self.attended_until) || !is_ahead(self.next_unseen));
        if is_due {
            self.next = Some(now + SHORTEST_PAUSE);
        }
        is_due
    }

    fn made(&mut self, shape: Shape, now: Instant) {
        let pause = Duration::from_secs_f64(shape.pixels() as f64 / UNSEEN_PIXELS_PER_SECOND);
        self.next_unseen = Some(now + pause.min(LONGEST_PAUSE));
    }
}

/// A frame to be made into a preview. It holds buffers of the pipeline's.
struct PreviewJob {
    origin: FrameOrigin,
    status: FrameStatus,
    layout: ImageLayout,
    view: CameraPose,
    detections: Vec<Detection>,
    raw: Arc<RawImage>,
    image: Option<Arc<FloatImage>>,
}

impl PreviewJob {
    fn paint_onto(self, shelf: &RecentPreviews) {
        match self.paint() {
            Ok(preview) => {
                let mut shelf = shelf.lock();
                shelf.truncate(KEPT - 1);
                shelf.push_front(Arc::new(preview));
            }
            Err(error) => tracing::warn!("can't make a preview: {error:#}"),
        }
    }

    fn paint(self) -> Result<Preview> {
        let Self { origin, status, layout, view, detections, raw, image } = self;
        let whitened = image.map(|image| GreyPicture::of(&image, MAX_SIZE));
        let (whole, small) = (ImageLayout::whole(raw.shape), GreyPicture::of_raw(&raw, MAX_SIZE));
        drop(raw);
        let raw = PreviewPanel::of(&small, whole)?;
        let whitened = whitened.map(|picture| PreviewPanel::of(&picture, layout)).transpose()?;
        Ok(Preview { id: Timestamp::now().as_microsecond(), origin, status, view, detections, raw, whitened })
    }
}

impl PreviewPanel {
    /// Of a picture of the working image of `layout`.
    fn of(picture: &GreyPicture, layout: ImageLayout) -> Result<Self> {
        let mut bytes = Vec::new();
        png::encode_grey(&mut bytes, picture.shape, &picture.greys)?;
        let covered = ImageLayout { shape: picture.shape, bin: picture.bin * layout.bin, ..layout }.covered();
        Ok(Self { png: bytes.into(), corner: layout.traceable.then_some(layout.corner), covered })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a minute's frames of 2048x2048, at 10 a second, are asked for.
    fn asked_for(is_attended: bool, are_readable: bool) -> usize {
        let start = Instant::now();
        let attended_until = is_attended.then(|| start + Duration::from_secs(60));
        let mut schedule = PreviewSchedule { attended_until, ..PreviewSchedule::default() };
        let ask = |&now: &Instant| {
            let is_due = schedule.claim(now);
            if is_due && are_readable {
                schedule.made(Shape { width: 2048, height: 2048 }, now);
            }
            is_due
        };
        (0..600).map(|frame| start + Duration::from_millis(100 * frame)).filter(ask).count()
    }

    #[test]
    fn previews_are_rare_unless_somebody_looks_or_the_last_one_failed() {
        assert_eq!(asked_for(true, true), 60);
        assert_eq!(asked_for(false, true), 5);
        assert_eq!(asked_for(false, false), 60);
    }
}
