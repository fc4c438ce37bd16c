//! The queue of input frames, which divides them into sequences where their size changes or their time jumps.
//! A sequence also ends when the field changes, but only `shift` can see that.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use tracing::{debug, info, warn};

use super::clock::StampCheck;
use super::frame_size::{are_alike, resized};
use crate::core::buffer::BufferPool;
use crate::core::frame::{FrameOrigin, FrameStatus, RawImage, Shape};
use crate::sources::{Bookmark, Feed, FeedFrame, FeedPoll, FrameDropReason};

/// How many frames ahead a change is checked, unreadable ones included.
const LOOK_AHEAD: usize = 64;

/// A frame that has been assigned to a sequence.
pub struct QueuedFrame {
    pub origin: FrameOrigin,
    /// The pixels, or why there are none. The cause has been logged.
    pub image: Result<Arc<RawImage>, FrameStatus>,
    starts_sequence: Option<SequenceStart>,
    /// The queue's position just before this frame.
    before: (Bookmark, GapDetector),
}

/// Why a frame starts a sequence.
#[derive(Clone, Copy, PartialEq)]
enum SequenceStart {
    NewSize,
    TimeJump,
    /// Whoever ended the last sequence has said why.
    Ended,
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
    stamps: StampCheck,
}

impl GapDetector {
    /// How many readable frames must follow a frame, to tell whether it is a lone exception.
    fn frames_to_confirm(&self, incoming: &FeedFrame) -> usize {
        let Ok(image) = &incoming.image else { return 0 };
        let for_size = self.shape.map_or(2, |shape| usize::from(image.shape != shape));
        for_size.max(self.stamps.frames_to_confirm(&incoming.origin))
    }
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
    /// Memory for frames that are given the size of those before them. Without it, sizes must be equal.
    pub resized_frames: Option<BufferPool>,
}

impl<'a> FrameQueue<'a> {
    pub fn new(feed: &'a mut dyn Feed, bookmark: Bookmark, gaps: GapDetector) -> Self {
        let (ahead, assigned) = Default::default();
        Self { feed: Some(feed), ahead, assigned, bookmark, gaps, is_starting: false, resized_frames: None }
    }

    /// Starts a sequence with the next readable frame.
    pub fn start_sequence(&mut self) {
        self.is_starting = true;
    }

    /// Whether the next frame is known to belong to another sequence.
    pub fn is_between_sequences(&self) -> bool {
        !self.is_starting && self.assigned.front().is_some_and(|frame| frame.starts_sequence.is_some())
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
            log_sequence_start(&frame);
            QueuePoll::Ready(QueuedFrame { starts_sequence: None, ..frame })
        }))
    }

    /// The next frame, if only a jump in its time keeps it out of the sequence. Put back, it still starts the next.
    pub fn take_after_jump(&mut self) -> Option<QueuedFrame> {
        self.assigned.pop_front_if(|frame| frame.starts_sequence == Some(SequenceStart::TimeJump))
    }

    /// Keeps the next frame in the sequence, if only a pause of at most so many seconds keeps it out.
    pub fn ignore_pause(&mut self, longest: f64) -> bool {
        let Some(frame) = self.assigned.front_mut() else { return false };
        let is_short = frame.origin.pause.is_some_and(|pause| pause.seconds <= longest);
        frame.starts_sequence.take_if(|start| is_short && *start == SequenceStart::TimeJump).is_some()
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
        self.assigned.push_front(QueuedFrame { starts_sequence: Some(SequenceStart::Ended), ..frame });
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
            None => self.resize(image),
        });
        let image = match image {
            Ok(image) => image,
            Err(cause) => {
                let image = Err(record_failure(&mut origin, &cause));
                return QueuedFrame { origin, image, starts_sequence: None, before };
            }
        };
        let has_new_size = self.gaps.shape.replace(image.shape).is_some_and(|before| before != image.shape);
        let ahead = self.ahead.iter().filter(|incoming| incoming.image.is_ok());
        let jumped = self.gaps.stamps.check(&mut origin, ahead.map(|incoming| &incoming.origin));
        let starts_sequence = match (has_new_size, jumped) {
            (true, _) => Some(SequenceStart::NewSize),
            (false, true) => Some(SequenceStart::TimeJump),
            (false, false) => None,
        };
        QueuedFrame { origin, image: Ok(image), starts_sequence, before }
    }

    /// The size that a frame should have, when `shape` is a lone exception to it.
    fn expected_instead_of(&self, shape: Shape) -> Option<Shape> {
        let mut ahead = self.ahead.iter().filter_map(|incoming| Some(incoming.image.as_ref().ok()?.shape));
        let fits = |one: Shape, other: Option<Shape>| {
            other
                .is_some_and(|other| one == other || (self.resized_frames.is_some() && are_alike(one, other)))
        };
        match self.gaps.shape {
            Some(current) if fits(current, Some(shape)) => None,
            Some(current) => (!fits(shape, ahead.next())).then_some(current),
            None => ahead.next().filter(|&next| !fits(next, Some(shape)) && fits(next, ahead.next())),
        }
    }

    /// Gives a frame the size of those before it, if it is nearly that.
    fn resize(&self, image: Arc<RawImage>) -> Result<Arc<RawImage>> {
        match self.gaps.shape.zip(self.resized_frames.as_ref()) {
            Some((shape, pool)) if shape != image.shape && are_alike(shape, image.shape) => {
                resized(&image, shape, pool).map(Arc::new)
            }
            _ => Ok(image),
        }
    }
}

fn log_sequence_start(QueuedFrame { origin, starts_sequence, .. }: &QueuedFrame) {
    let reason = match starts_sequence {
        Some(SequenceStart::NewSize) => "the frame size has changed",
        Some(SequenceStart::TimeJump) => "the time jumps",
        Some(SequenceStart::Ended) | None => return,
    };
    info!(frame = origin.index, "a new sequence starts at {}: {reason}", origin.source);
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
