//! Divides the input into sequences by what can be seen without the pixels: size and time.
//! (The third way for a sequence to end, a lost field, is found by `shift`.)

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use tracing::{info, warn};

use super::Arrival;
use crate::frame::{Origin, RawImage, Shape};

/// A step in time is a jump when it is this many times the one before, and also this many seconds.
const JUMP_RATIO: f64 = 50.0;
const JUMP_SECONDS: f64 = 600.0;
/// How many frames ahead a change of size is checked, unreadable ones included.
const LOOK_AHEAD: usize = 64;

/// A frame whose place among the sequences is settled.
pub struct Item {
    pub origin: Origin,
    /// `None` when it is unreadable, which has been logged.
    pub image: Option<Arc<RawImage>>,
    starts_sequence: bool,
}

/// The frames still to be processed. Frames that were taken too early can be put back.
pub struct Queue<'a> {
    source: &'a mut dyn Iterator<Item = Arrival>,
    ahead: VecDeque<Arrival>,
    settled: VecDeque<Item>,
    shape: Option<Shape>,
    last_time: Option<Timestamp>,
    /// Seconds.
    last_step: Option<f64>,
}

impl<'a> Queue<'a> {
    pub fn new(source: &'a mut dyn Iterator<Item = Arrival>) -> Self {
        Self {
            source,
            ahead: VecDeque::new(),
            settled: VecDeque::new(),
            shape: None,
            last_time: None,
            last_step: None,
        }
    }

    /// Moves on to the next readable frame, reporting those before it, and returns its shape.
    pub fn start_sequence(
        &mut self,
        unreadable: &mut dyn FnMut(Origin) -> Result<()>,
    ) -> Result<Option<Shape>> {
        while let Some(item) = self.pop() {
            let Some(shape) = item.image.as_ref().map(|image| image.shape) else {
                unreadable(item.origin)?;
                continue;
            };
            self.settled.push_front(Item { starts_sequence: false, ..item });
            return Ok(Some(shape));
        }
        Ok(None)
    }

    /// The next frame, unless the sequence has ended.
    pub fn next_in_sequence(&mut self) -> Option<Item> {
        let item = self.pop()?;
        if item.starts_sequence {
            self.settled.push_front(item);
            return None;
        }
        Some(item)
    }

    /// Returns frames, given in input order, to the front.
    pub fn put_back(&mut self, items: impl DoubleEndedIterator<Item = Item>) {
        items.rev().for_each(|item| self.settled.push_front(item));
    }

    /// Ends the sequence before this frame.
    pub fn cut_before(&mut self, item: Item) {
        self.settled.push_front(Item { starts_sequence: true, ..item });
    }

    fn pop(&mut self) -> Option<Item> {
        self.settled.pop_front().or_else(|| {
            let arrival = self.ahead.pop_front().or_else(|| self.source.next())?;
            Some(self.settle(arrival))
        })
    }

    fn settle(&mut self, Arrival { origin, image }: Arrival) -> Item {
        let image = image.and_then(|image| match self.expected_instead_of(image.shape) {
            Some(expected) => Err(anyhow!("it is {}, but the frames around it are {expected}", image.shape)),
            None => Ok(image),
        });
        let image = match image {
            Ok(image) => image,
            Err(error) => {
                warn!(frame = origin.index, "{} is unreadable: {error:#}", origin.source);
                return Item { origin, image: None, starts_sequence: false };
            }
        };
        let resized = self.shape.replace(image.shape).is_some_and(|before| before != image.shape);
        let jumped = origin.time.is_some_and(|time| self.jumps_to(time));
        if resized || jumped {
            let reason = if resized { "the frame size has changed" } else { "the time jumps" };
            info!(frame = origin.index, "a new sequence starts at {}: {reason}", origin.source);
        }
        Item { origin, image: Some(image), starts_sequence: resized || jumped }
    }

    /// The size that a frame should have, when `shape` is a lone exception to it.
    fn expected_instead_of(&mut self, shape: Shape) -> Option<Shape> {
        match self.shape {
            Some(current) if current == shape => None,
            Some(current) => (self.shape_ahead(0) != Some(shape)).then_some(current),
            None => self.shape_ahead(0).filter(|&next| next != shape && self.shape_ahead(1) == Some(next)),
        }
    }

    /// The shape of the readable frame that comes after `skip` others.
    fn shape_ahead(&mut self, skip: usize) -> Option<Shape> {
        loop {
            let found =
                self.ahead.iter().filter_map(|arrival| Some(arrival.image.as_ref().ok()?.shape)).nth(skip);
            if found.is_some() || self.ahead.len() >= LOOK_AHEAD {
                return found;
            }
            self.ahead.push_back(self.source.next()?);
        }
    }

    fn jumps_to(&mut self, time: Timestamp) -> bool {
        let Some(last) = self.last_time.replace(time) else { return false };
        let step = time.duration_since(last).as_secs_f64().abs();
        let jumped = self.last_step.is_some_and(|usual| step > JUMP_SECONDS.max(JUMP_RATIO * usual));
        self.last_step = (!jumped).then_some(step);
        jumped
    }
}
