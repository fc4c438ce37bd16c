//! The queue of input frames, which divides them into sequences where their size changes or their time jumps.
//! A sequence also ends when the field changes, but only `shift` can see that.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tracing::{debug, info, warn};

use crate::core::frame::{FrameOrigin, FrameStatus, RawImage, Shape};
use crate::sources::{Bookmark, Feed, FeedFrame, FeedPoll, FrameDropReason};

/// A step in time is a jump when it is this many times the one before, and also this many seconds.
const JUMP_RATIO: f64 = 50.0;
const JUMP_SECONDS: f64 = 600.0;
/// How many frames ahead a change is checked, unreadable ones included.
const LOOK_AHEAD: usize = 64;

/// A frame that has been assigned to a sequence.
pub struct QueuedFrame {
    pub origin: FrameOrigin,
    /// The pixels, or why there are none. The cause has been logged.
    pub image: Result<Arc<RawImage>, FrameStatus>,
    starts_sequence: bool,
    /// The queue's position just before this frame.
    before: (Bookmark, GapDetector),
}

/// What the queue has for the current sequence.
#[expect(clippy::large_enum_variant, reason = "it is nearly always ready")]
pub enum QueuePoll {
    Ready(QueuedFrame),
    Waiting,
    Ended,
}

/// Remembers the last frames' size and cadence, to notice when the next frame breaks with them.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct GapDetector {
    shape: Option<Shape>,
    last_time: Option<Timestamp>,
    /// In seconds.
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
    fn frames_to_confirm(&self, incoming: &FeedFrame) -> usize {
        match (&incoming.image, self.shape) {
            (Err(_), _) => 0,
            (Ok(_), None) => 2,
            (Ok(image), Some(shape)) => usize::from(
                image.shape != shape || self.jumps_to(incoming.origin.time, self.last_step.unwrap_or(0.0)),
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
    /// Frames that are not yet assigned to a sequence.
    ahead: VecDeque<FeedFrame>,
    assigned: VecDeque<QueuedFrame>,
    /// The bookmark after the last assigned frame.
    bookmark: Bookmark,
    gaps: GapDetector,
    /// Whether the next readable frame starts the current sequence, whatever it is like.
    is_starting: bool,
}

impl<'a> FrameQueue<'a> {
    pub fn new(feed: &'a mut dyn Feed, bookmark: Bookmark, gaps: GapDetector) -> Self {
        let (ahead, assigned) = Default::default();
        Self { feed: Some(feed), ahead, assigned, bookmark, gaps, is_starting: false }
    }

    /// Starts a sequence with the next readable frame.
    pub fn start_sequence(&mut self) {
        self.is_starting = true;
    }

    /// Whether the next frame is known to belong to another sequence.
    pub fn is_between_sequences(&self) -> bool {
        !self.is_starting && self.assigned.front().is_some_and(|frame| frame.starts_sequence)
    }

    /// The sequence's next frame. Each wait for the feed lasts at most `timeout`.
    pub fn poll(&mut self, timeout: Duration) -> Result<QueuePoll> {
        while self.assigned.is_empty() {
            if self.can_assign()
                && let Some(incoming) = self.ahead.pop_front()
            {
                let frame = self.assign(incoming);
                self.assigned.push_back(frame);
                break;
            }
            let Some(feed) = &mut self.feed else { break };
            match feed.next(timeout)? {
                FeedPoll::Frame(incoming) => self.ahead.push_back(incoming),
                FeedPoll::Idle => return Ok(QueuePoll::Waiting),
                FeedPoll::End => self.close(),
            }
        }
        if self.is_between_sequences() {
            return Ok(QueuePoll::Ended);
        }
        Ok(self.assigned.pop_front().map_or(QueuePoll::Ended, |frame| {
            self.is_starting &= frame.image.is_err();
            QueuePoll::Ready(QueuedFrame { starts_sequence: false, ..frame })
        }))
    }

    /// Takes no more from the feed.
    pub fn close(&mut self) {
        self.feed = None;
    }

    /// Returns frames, given in input order, to the front.
    pub fn put_back(&mut self, frames: impl DoubleEndedIterator<Item = QueuedFrame>) {
        frames.rev().for_each(|frame| self.assigned.push_front(frame));
    }

    /// Ends the sequence before this frame.
    pub fn end_sequence_before(&mut self, frame: QueuedFrame) {
        self.assigned.push_front(QueuedFrame { starts_sequence: true, ..frame });
    }

    /// The arguments with which a new queue would go on with the next frame.
    pub fn position(&self) -> (Bookmark, GapDetector) {
        self.assigned.front().map_or_else(|| (self.bookmark.clone(), self.gaps), |frame| frame.before.clone())
    }

    fn can_assign(&self) -> bool {
        let Some(first) = self.ahead.front() else { return false };
        let readable = self.ahead.iter().skip(1).filter(|incoming| incoming.image.is_ok());
        self.feed.is_none()
            || self.ahead.len() > LOOK_AHEAD
            || readable.count() >= self.gaps.frames_to_confirm(first)
    }

    fn assign(&mut self, FeedFrame { mut origin, image, bookmark }: FeedFrame) -> QueuedFrame {
        let before = (mem::replace(&mut self.bookmark, bookmark), self.gaps);
        let image = image.and_then(|image| match self.expected_instead_of(image.shape) {
            Some(expected) => Err(anyhow!("it is {}, but the frames around it are {expected}", image.shape)),
            None => Ok(image),
        });
        let image = match image {
            Ok(image) => image,
            Err(cause) => {
                let image = Err(record_failure(&mut origin, &cause));
                return QueuedFrame { origin, image, starts_sequence: false, before };
            }
        };
        let resized = self.gaps.shape.replace(image.shape).is_some_and(|before| before != image.shape);
        let jumped = self.check_time(&mut origin);
        if resized || jumped {
            let reason = if resized { "the frame size has changed" } else { "the time jumps" };
            info!(frame = origin.index, "a new sequence starts at {}: {reason}", origin.source);
        }
        QueuedFrame { origin, image: Ok(image), starts_sequence: resized || jumped, before }
    }

    /// The readable frames that follow the one that is being assigned.
    fn readable_ahead(&self) -> impl Iterator<Item = (Shape, Option<Timestamp>)> {
        self.ahead
            .iter()
            .filter_map(|incoming| Some((incoming.image.as_ref().ok()?.shape, incoming.origin.time)))
    }

    /// The size that a frame should have, when `shape` is a lone exception to it.
    fn expected_instead_of(&self, shape: Shape) -> Option<Shape> {
        let mut ahead = self.readable_ahead().map(|(shape, _)| shape);
        match self.gaps.shape {
            Some(current) if current == shape => None,
            Some(current) => (ahead.next() != Some(shape)).then_some(current),
            None => ahead.next().filter(|&next| next != shape && ahead.next() == Some(next)),
        }
    }

    /// Whether the time jumps at this frame. If the next frame jumps back, this one loses its time instead.
    fn check_time(&mut self, origin: &mut FrameOrigin) -> bool {
        let Some(time) = origin.time else { return false };
        let next = self.readable_ahead().next().and_then(|(_, time)| time);
        // The first step can only be compared with the second.
        let usual = self.gaps.last_step.or(next.map(|next| seconds_between(time, next)));
        let jumped = usual.is_some_and(|usual| self.gaps.jumps_to(Some(time), usual));
        if jumped && next.is_some() && usual.is_some_and(|usual| !self.gaps.jumps_to(next, usual)) {
            warn!("{} is dated {time}, far from the frames around it; its time is left out", origin.source);
            origin.add_reason(format_args!("its time, {time}, is far from those of the frames around it"));
            origin.time = None;
            return false;
        }
        self.gaps.last_step = self.gaps.step_to(Some(time)).filter(|_| !jumped);
        self.gaps.last_time = Some(time);
        jumped
    }
}

/// Says in the log and in the frame's row why it has no pixels, and returns its status.
fn record_failure(origin: &mut FrameOrigin, cause: &anyhow::Error) -> FrameStatus {
    origin.add_reason(format_args!("{cause:#}"));
    if cause.is::<FrameDropReason>() {
        // They may come by the thousand, and the feed sums them up.
        debug!(frame = origin.index, "{} is dropped: {cause:#}", origin.source);
        return FrameStatus::Dropped;
    }
    warn!(frame = origin.index, "{} is unreadable: {cause:#}", origin.source);
    FrameStatus::Unreadable
}
