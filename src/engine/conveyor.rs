//! Both ends of the pixel stages' thread: frames in, records out, and the stops and snapshots between.
//!
//! The work is *at rest* when every frame taken from the queue has its record, and the stages hold all
//! else that matters. Only then can it be saved.

use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::Sender;
use tracing::warn;

use super::boundaries::{FrameQueue, QueuePoll, QueuedFrame};
use super::linking::LinkerMessage;
use super::snapshot::{InputPosition, SavedSequence};
use super::{RunControl, StopMode, records};
use crate::backend::cuda::GpuTimings;
use crate::core::buffer::OutOfMemory;
use crate::core::frame::{FrameRecord, Shape};
use crate::sources::Feed;
use crate::stages::common::trajectory::StackResult;

/// How long the feed is waited for, before the driver is asked again.
const PATIENCE: Duration = Duration::from_millis(200);

/// Saves the sequence that is under way, if there is one.
pub type SaveSequence<'a> = &'a mut dyn FnMut() -> Result<Option<SavedSequence>>;

pub struct FrameScheduler<'a> {
    pub queue: FrameQueue<'a>,
    driver: &'a dyn RunControl,
    to_linker: Sender<LinkerMessage>,
    sequence: u32,
    pub stopped: Option<StopMode>,
    /// Whether there are records that no snapshot accounts for.
    unsaved: bool,
    /// The sum of the frames' timings, and how many there were.
    timed: (GpuTimings, u64),
}

impl<'a> FrameScheduler<'a> {
    pub fn new(
        feed: &'a mut dyn Feed,
        driver: &'a dyn RunControl,
        from: InputPosition,
        to_linker: Sender<LinkerMessage>,
    ) -> Self {
        Self {
            queue: FrameQueue::new(feed, from.bookmark, from.rhythm),
            driver,
            to_linker,
            sequence: from.sequence,
            stopped: None,
            unsaved: false,
            timed: Default::default(),
        }
    }

    /// The number of the sequence that is under way, or else of the next.
    pub fn sequence(&self) -> u32 {
        self.sequence
    }

    /// Moves on to the next readable frame, reporting those before it, and returns its shape.
    pub fn start_sequence(&mut self) -> Result<Option<Shape>> {
        self.queue.start_sequence();
        if self.unsaved && self.stopped.is_none() && self.driver.is_unattended() {
            self.snapshot(&mut || Ok(None))?;
        }
        while let Some(item) = self.next_at_rest(0, &mut || Ok(None))? {
            match &item.image {
                Ok(image) => {
                    let shape = image.shape;
                    self.queue.put_back([item].into_iter());
                    return Ok(Some(shape));
                }
                Err(status) => self.deliver(records::bare(item.origin, self.sequence, *status), None)?,
            }
        }
        Ok(None)
    }

    pub fn end_sequence(&mut self) {
        self.sequence += 1;
    }

    /// Waits for the sequence's next frame.
    pub fn next(&mut self) -> Result<Option<QueuedFrame>> {
        self.wait(|scheduler| {
            scheduler.obey(scheduler.driver.stop());
            Ok(())
        })
    }

    /// The same while the work is at rest, where a snapshot of about `bytes` may be taken.
    pub fn next_at_rest(&mut self, bytes: usize, save: SaveSequence) -> Result<Option<QueuedFrame>> {
        self.wait(|scheduler| scheduler.rest(bytes, save))
    }

    /// The next frame if it is at hand, unless the driver would have the work come to rest.
    pub fn next_in_passing(&mut self, bytes: usize) -> Result<Option<QueuedFrame>> {
        if self.stopped.is_none() && (self.driver.stop().is_some() || self.driver.wants_snapshot(bytes)) {
            return Ok(None);
        }
        Ok(if let QueuePoll::Ready(item) = self.queue.poll(Duration::ZERO)? { Some(item) } else { None })
    }

    pub fn wants_preview(&self) -> bool {
        self.driver.wants_preview()
    }

    /// Sends a record on, with the device's time for it if that was measured.
    pub fn deliver(&mut self, record: FrameRecord, timings: Option<GpuTimings>) -> Result<()> {
        if let Some(timings) = timings {
            self.timed = (self.timed.0.plus(timings), self.timed.1 + 1);
        }
        self.unsaved = true;
        self.send(LinkerMessage::Record(Box::new(record)))
    }

    /// Sends on what `stack` found in the frames so far.
    pub fn deliver_stacked(&self, stacked: StackResult) -> Result<()> {
        self.send(LinkerMessage::Stacked(stacked))
    }

    /// Closes the last sequence, and returns the mean time per frame.
    pub fn finish(&mut self) -> Result<Option<GpuTimings>> {
        self.send(LinkerMessage::End)?;
        if self.stopped == Some(StopMode::Close) {
            self.driver.begin_snapshot();
            self.send(LinkerMessage::Progress(self.place()))?;
        }
        let (total, frames) = self.timed;
        Ok((frames > 0).then(|| total.times(1.0 / frames as f64)))
    }

    fn wait(&mut self, mut meanwhile: impl FnMut(&mut Self) -> Result<()>) -> Result<Option<QueuedFrame>> {
        loop {
            // A frame that ended the sequence has left its mark on the stages, but has no record yet.
            if self.queue.is_between_sequences() {
                return Ok(None);
            }
            meanwhile(self)?;
            match self.queue.poll(PATIENCE)? {
                QueuePoll::Ready(item) => return Ok(Some(item)),
                QueuePoll::Waiting => self.send(LinkerMessage::Idle)?,
                QueuePoll::Ended => return Ok(None),
            }
        }
    }

    fn rest(&mut self, bytes: usize, save: SaveSequence) -> Result<()> {
        let stop = self.driver.stop();
        let wanted = stop.map_or_else(|| self.driver.wants_snapshot(bytes), |stop| stop == StopMode::Pause);
        if wanted && self.unsaved && self.stopped.is_none() {
            self.snapshot(save)?;
        }
        self.obey(stop);
        Ok(())
    }

    fn snapshot(&mut self, save: SaveSequence) -> Result<()> {
        self.unsaved = false;
        let parcel = match self.driver.begin_snapshot().then(save) {
            Some(Ok(saved)) => LinkerMessage::State(self.place(), saved.map(Box::new)),
            Some(Err(cause)) if cause.is::<OutOfMemory>() => {
                warn!("this checkpoint holds no history: {cause:#}");
                LinkerMessage::Progress(self.place())
            }
            Some(Err(cause)) => return Err(cause),
            None => LinkerMessage::Progress(self.place()),
        };
        self.send(parcel)
    }

    fn obey(&mut self, stop: Option<StopMode>) {
        if self.stopped.is_none() && stop.is_some() {
            self.stopped = stop;
            self.queue.close();
        }
    }

    fn place(&self) -> InputPosition {
        let (bookmark, rhythm) = self.queue.place();
        InputPosition { bookmark, rhythm, sequence: self.sequence }
    }

    fn send(&self, parcel: LinkerMessage) -> Result<()> {
        self.to_linker.send(parcel).ok().context("the linker has stopped")
    }
}
