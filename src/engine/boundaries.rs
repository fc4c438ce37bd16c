//! Divides the input into sequences by what can be seen without the pixels: size and time.
//! (The third way for a sequence to end, a lost field, is found by `shift`.)

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tracing::{debug, info, warn};

use crate::core::frame::{FrameOrigin, FrameStatus, RawImage, Shape};
use crate::sources::{Bookmark, DropReason, Feed, FeedFrame, FeedPoll};

/// A step in time is a jump when it is this many times the one before, and also this many seconds.
const JUMP_RATIO: f64 = 50.0;
const JUMP_SECONDS: f64 = 600.0;
/// How many frames ahead a change is checked, unreadable ones included.
const LOOK_AHEAD: usize = 64;

/// A frame whose place among the sequences is settled.
pub struct QueuedFrame {
    pub origin: FrameOrigin,
    /// Or why there is none, which has been logged.
    pub image: Result<Arc<RawImage>, FrameStatus>,
    starts_sequence: bool,
    before: (Bookmark, GapDetector),
}

/// What the queue has for the current sequence.
#[expect(clippy::large_enum_variant, reason = "it is nearly always ready")]
pub enum QueuePoll {
    Ready(QueuedFrame),
    Waiting,
    Ended,
}

/// What the frames so far lead one to expect of the next.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct GapDetector {
    shape: Option<Shape>,
    last_time: Option<Timestamp>,
    /// Seconds.
    last_step: Option<f64>,
}

impl GapDetector {
    fn step_to(&self, time: Option<Timestamp>) -> Option<f64> {
        seconds_between(self.last_time?, time?).into()
    }

    /// Whether `time` is far off, if steps have been `usual` seconds long.
    fn jumps_to(&self, time: Option<Timestamp>, usual: f64) -> bool {
        self.step_to(time).is_some_and(|step| step > JUMP_SECONDS.max(JUMP_RATIO * usual))
    }

    /// How many readable frames must follow a frame, to tell whether it is a lone exception.
    fn witnesses(&self, arrival: &FeedFrame) -> usize {
        match (&arrival.image, self.shape) {
            (Err(_), _) => 0,
            (Ok(_), None) => 2,
            (Ok(image), Some(shape)) => usize::from(
                image.shape != shape || self.jumps_to(arrival.origin.time, self.last_step.unwrap_or(0.0)),
            ),
        }
    }
}

fn seconds_between(first: Timestamp, second: Timestamp) -> f64 {
    second.duration_since(first).as_secs_f64().abs()
}

/// The frames still to be processed. Frames that were taken too early can be put back.
pub struct FrameQueue<'a> {
    /// `None` once it has ended, or is no longer listened to.
    feed: Option<&'a mut dyn Feed>,
    ahead: VecDeque<FeedFrame>,
    settled: VecDeque<QueuedFrame>,
    /// After the last settled frame.
    bookmark: Bookmark,
    rhythm: GapDetector,
    /// Whether the next readable frame opens the current sequence, whatever it is like.
    opens: bool,
}

impl<'a> FrameQueue<'a> {
    pub fn new(feed: &'a mut dyn Feed, bookmark: Bookmark, rhythm: GapDetector) -> Self {
        Self {
            feed: Some(feed),
            ahead: VecDeque::new(),
            settled: VecDeque::new(),
            bookmark,
            rhythm,
            opens: false,
        }
    }

    /// Lets the next readable frame through.
    pub fn start_sequence(&mut self) {
        self.opens = true;
    }

    /// Whether the next frame is known to belong to another sequence.
    pub fn is_between_sequences(&self) -> bool {
        !self.opens && self.settled.front().is_some_and(|item| item.starts_sequence)
    }

    /// The sequence's next frame, for which the feed is given this long.
    pub fn poll(&mut self, patience: Duration) -> Result<QueuePoll> {
        while self.settled.is_empty() {
            if self.can_settle()
                && let Some(arrival) = self.ahead.pop_front()
            {
                let item = self.settle(arrival);
                self.settled.push_back(item);
                break;
            }
            let Some(feed) = &mut self.feed else { break };
            match feed.next(patience)? {
                FeedPoll::Frame(arrival) => self.ahead.push_back(arrival),
                FeedPoll::Idle => return Ok(QueuePoll::Waiting),
                FeedPoll::End => self.close(),
            }
        }
        if self.is_between_sequences() {
            return Ok(QueuePoll::Ended);
        }
        Ok(self.settled.pop_front().map_or(QueuePoll::Ended, |item| {
            self.opens &= item.image.is_err();
            QueuePoll::Ready(QueuedFrame { starts_sequence: false, ..item })
        }))
    }

    /// Takes no more from the feed.
    pub fn close(&mut self) {
        self.feed = None;
    }

    /// Returns frames, given in input order, to the front.
    pub fn put_back(&mut self, items: impl DoubleEndedIterator<Item = QueuedFrame>) {
        items.rev().for_each(|item| self.settled.push_front(item));
    }

    /// Ends the sequence before this frame.
    pub fn cut_before(&mut self, item: QueuedFrame) {
        self.settled.push_front(QueuedFrame { starts_sequence: true, ..item });
    }

    /// What makes a new queue that goes on with the next frame.
    pub fn place(&self) -> (Bookmark, GapDetector) {
        self.settled.front().map_or_else(|| (self.bookmark.clone(), self.rhythm), |item| item.before.clone())
    }

    fn can_settle(&self) -> bool {
        let Some(first) = self.ahead.front() else { return false };
        let readable = self.ahead.iter().skip(1).filter(|arrival| arrival.image.is_ok());
        self.feed.is_none()
            || self.ahead.len() > LOOK_AHEAD
            || readable.count() >= self.rhythm.witnesses(first)
    }

    fn settle(&mut self, FeedFrame { mut origin, image, bookmark }: FeedFrame) -> QueuedFrame {
        let before = (mem::replace(&mut self.bookmark, bookmark), self.rhythm);
        let image = image.and_then(|image| match self.expected_instead_of(image.shape) {
            Some(expected) => Err(anyhow!("it is {}, but the frames around it are {expected}", image.shape)),
            None => Ok(image),
        });
        let image = match image {
            Ok(image) => image,
            Err(cause) => {
                return QueuedFrame {
                    image: Err(excuse(&origin, &cause)),
                    origin,
                    starts_sequence: false,
                    before,
                };
            }
        };
        let resized = self.rhythm.shape.replace(image.shape).is_some_and(|before| before != image.shape);
        let jumped = self.keep_time(&mut origin);
        if resized || jumped {
            let reason = if resized { "the frame size has changed" } else { "the time jumps" };
            info!(frame = origin.index, "a new sequence starts at {}: {reason}", origin.source);
        }
        QueuedFrame { origin, image: Ok(image), starts_sequence: resized || jumped, before }
    }

    /// The readable frames that follow the one being settled.
    fn witnesses(&self) -> impl Iterator<Item = (Shape, Option<Timestamp>)> {
        self.ahead
            .iter()
            .filter_map(|arrival| Some((arrival.image.as_ref().ok()?.shape, arrival.origin.time)))
    }

    /// The size that a frame should have, when `shape` is a lone exception to it.
    fn expected_instead_of(&self, shape: Shape) -> Option<Shape> {
        let mut ahead = self.witnesses().map(|(shape, _)| shape);
        match self.rhythm.shape {
            Some(current) if current == shape => None,
            Some(current) => (ahead.next() != Some(shape)).then_some(current),
            None => ahead.next().filter(|&next| next != shape && ahead.next() == Some(next)),
        }
    }

    /// Whether the time jumps at this frame. If the next frame jumps back, this one loses its time instead.
    fn keep_time(&mut self, origin: &mut FrameOrigin) -> bool {
        let Some(time) = origin.time else { return false };
        let next = self.witnesses().next().and_then(|(_, time)| time);
        // The first step can only be compared with the second.
        let usual = self.rhythm.last_step.or(next.map(|next| seconds_between(time, next)));
        let jumped = usual.is_some_and(|usual| self.rhythm.jumps_to(Some(time), usual));
        if jumped && next.is_some() && usual.is_some_and(|usual| !self.rhythm.jumps_to(next, usual)) {
            warn!("{} is dated {time}, far from the frames around it; its time is left out", origin.source);
            origin.time = None;
            return false;
        }
        self.rhythm.last_step = self.rhythm.step_to(Some(time)).filter(|_| !jumped);
        self.rhythm.last_time = Some(time);
        jumped
    }
}

/// Logs why a frame has no pixels, and returns its status.
fn excuse(origin: &FrameOrigin, cause: &anyhow::Error) -> FrameStatus {
    if cause.is::<DropReason>() {
        // They may come by the thousand, and the feed sums them up.
        debug!(frame = origin.index, "{} is dropped: {cause:#}", origin.source);
        return FrameStatus::Dropped;
    }
    warn!(frame = origin.index, "{} is unreadable: {cause:#}", origin.source);
    FrameStatus::Unreadable
}
