//! Small pictures of a recent frame, raw and as a difference image, made on a thread of their own.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::Sender;
use jiff::Timestamp;
use parking_lot::Mutex;

use super::status::ProcessedFrame;
use super::tracks::CameraPose;
use crate::core::frame::{FloatImage, FrameRecord, FrameStatus, RawImage, Shape};
use crate::core::layout::ImageLayout;
use crate::formats::picture::{GreyPicture, encode_png};

/// The longest side of a picture.
const MAX_SIZE: usize = 1024;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Previews go on while nobody looks, for whoever comes once the camera has stopped. They are then
/// spaced so as to read this many pixels a second: 2048x2048 every 14 s.
const UNSEEN_PIXELS_PER_SECOND: f64 = 3e5;
/// For how long after a request somebody is taken to be looking.
const VIEWING_TIME: Duration = Duration::from_secs(10);
/// A client that was told of one preview can still fetch it when the next is ready.
const KEPT_PREVIEWS: usize = 2;

/// Decides when a preview is due, has it made, and keeps the latest.
#[derive(Default)]
pub struct PreviewRenderer {
    schedule: Mutex<PreviewSchedule>,
    /// The newest first.
    recent: Arc<Mutex<VecDeque<Arc<Preview>>>>,
    /// Set once there is a server to show them.
    sender: OnceLock<Sender<PreviewJob>>,
}

pub struct Preview {
    /// When it was made, in microseconds: a name that no restart gives again.
    pub id: i64,
    pub frame: Arc<ProcessedFrame>,
    pub view: CameraPose,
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
    /// Starts the thread, which ends when this is dropped.
    pub fn start(&self) -> Result<()> {
        // While it is busy, one frame may wait. Any more are passed over.
        let (sender, jobs) = crossbeam_channel::bounded::<PreviewJob>(1);
        let recent = self.recent.clone();
        let render = move || {
            for job in jobs {
                match job.render() {
                    Ok(preview) => {
                        let mut recent = recent.lock();
                        recent.truncate(KEPT_PREVIEWS - 1);
                        recent.push_front(Arc::new(preview));
                    }
                    Err(error) => tracing::warn!("can't make a preview: {error:#}"),
                }
            }
        };
        thread::Builder::new().name("previews".into()).spawn(render).context("can't start a thread")?;
        self.sender.get_or_init(|| sender);
        Ok(())
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.sender.get().is_some() && self.schedule.lock().claim(now)
    }

    /// Passes on a record that has its raw pixels, without waiting.
    pub fn offer(&self, record: &FrameRecord, frame: &Arc<ProcessedFrame>, view: CameraPose, now: Instant) {
        let (Some(sender), Some(raw)) = (self.sender.get(), &record.raw) else { return };
        // It was picked for the report alone.
        if record.status == FrameStatus::Ok && record.image.is_none() {
            return;
        }
        let job = PreviewJob { frame: frame.clone(), view, raw: raw.clone(), image: record.image.clone() };
        if sender.try_send(job).is_ok() {
            self.schedule.lock().on_rendered(raw.shape, now);
        }
    }

    /// The preview with this id if it is still kept, or else the newest. Asking makes previews frequent.
    pub fn request(&self, id: Option<i64>, now: Instant) -> Option<Arc<Preview>> {
        self.schedule.lock().viewed_until = Some(now + VIEWING_TIME);
        let recent = self.recent.lock();
        recent.iter().find(|preview| Some(preview.id) == id).or(recent.front()).cloned()
    }
}

#[derive(Default)]
struct PreviewSchedule {
    /// No frame is asked for before this.
    next: Option<Instant>,
    /// Nor before this, unless somebody is looking. A frame that brought no pixels does not put it off.
    next_unseen: Option<Instant>,
    viewed_until: Option<Instant>,
}

impl PreviewSchedule {
    fn claim(&mut self, now: Instant) -> bool {
        let is_ahead = |moment: Option<Instant>| moment.is_some_and(|moment| now < moment);
        let is_due = !is_ahead(self.next) && (is_ahead(self.viewed_until) || !is_ahead(self.next_unseen));
        if is_due {
            self.next = Some(now + SHORTEST_PAUSE);
        }
        is_due
    }

    fn on_rendered(&mut self, shape: Shape, now: Instant) {
        let pause = Duration::from_secs_f64(shape.pixels() as f64 / UNSEEN_PIXELS_PER_SECOND);
        self.next_unseen = Some(now + pause.min(LONGEST_PAUSE));
    }
}

/// A frame to be made into a preview. It holds buffers of the pipeline's.
struct PreviewJob {
    frame: Arc<ProcessedFrame>,
    view: CameraPose,
    raw: Arc<RawImage>,
    image: Option<Arc<FloatImage>>,
}

impl PreviewJob {
    fn render(self) -> Result<Preview> {
        let Self { frame, view, raw, image } = self;
        let whitened = image.map(|image| GreyPicture::of(&image, MAX_SIZE));
        let (whole, small) = (ImageLayout::whole(raw.shape), GreyPicture::of_raw(&raw, MAX_SIZE));
        drop(raw);
        let layout = frame.record.image_layout.unwrap_or(whole);
        let raw = PreviewPanel::of(&small, whole)?;
        let whitened = whitened.map(|picture| PreviewPanel::of(&picture, layout)).transpose()?;
        Ok(Preview { id: Timestamp::now().as_microsecond(), frame, view, raw, whitened })
    }
}

impl PreviewPanel {
    /// Of a picture of the working image of `layout`.
    fn of(picture: &GreyPicture, layout: ImageLayout) -> Result<Self> {
        let mut bytes = Vec::new();
        encode_png(&mut bytes, picture.shape, &picture.greys)?;
        let covered = ImageLayout { shape: picture.shape, bin: picture.bin * layout.bin, ..layout }.covered();
        Ok(Self { png: bytes.into(), corner: layout.traceable.then_some(layout.corner), covered })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a minute's frames of 2048x2048, at 10 a second, are asked for.
    fn asked_for(is_viewed: bool, are_readable: bool) -> usize {
        let start = Instant::now();
        let viewed_until = is_viewed.then(|| start + Duration::from_secs(60));
        let mut schedule = PreviewSchedule { viewed_until, ..PreviewSchedule::default() };
        let ask = |&now: &Instant| {
            let is_due = schedule.claim(now);
            if is_due && are_readable {
                schedule.on_rendered(Shape { width: 2048, height: 2048 }, now);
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
