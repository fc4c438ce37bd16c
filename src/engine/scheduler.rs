//! Hands frames to the pixel stages and their records to the linker, and stops or takes snapshots in between.
//!
//! A snapshot is only possible when every frame that was taken from the queue has its record, because only
//! then do the stages hold all else that matters.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracing::warn;

use super::clock::SequenceClock;
use super::executor::Executor;
use super::messages::{LinkerMessage, LinkerNotice, UncutRecord};
use super::progress::PROGRESS_INTERVAL;
use super::queue::{FrameQueue, QueuePoll, QueuedFrame};
use super::records::unprocessed;
use super::snapshot::{InputPosition, SavedSequence, SequenceState};
use crate::backend::cuda::GpuTimings;
use crate::core::byte_stream::ByteStream;
use crate::core::frame::{FrameRecord, FrameStatus, Shape};
use crate::measure::UncutSample;
use crate::sources::Feed;
use crate::stages::common::trajectory::StackResult;
use crate::store::{CheckpointTimer, RunPolicy};

/// How long to wait for the feed before checking again for a stop or a snapshot.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// How to stop before the feed ends. Either way, every frame that was taken from it is processed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopMode {
    /// Take a snapshot, and then end the sequence. A resumed run goes on within it.
    Pause,
    /// End the sequence, and then take a snapshot.
    Close,
}

/// Steers a running engine, which asks between frames.
pub trait RunControl {
    /// Whether to stop. Once it says so, it must keep saying so.
    fn stop(&self) -> Option<StopMode> {
        None
    }

    /// Whether the next record should carry its raw and processed images.
    fn wants_preview(&self) -> bool {
        false
    }
}

/// A flag that pauses the run once it is raised.
impl RunControl for AtomicBool {
    fn stop(&self) -> Option<StopMode> {
        self.load(Ordering::Relaxed).then_some(StopMode::Pause)
    }
}

/// The sequence that is under way, as a snapshot needs it.
pub struct RunningSequence<'a> {
    /// That of the input's frames.
    pub shape: Shape,
    pub is_on_cpu: bool,
    pub state: &'a SequenceState,
    pub executor: &'a mut dyn Executor,
}

/// Decides when the pixel stages get their next frame, when they stop, and when a snapshot is taken.
pub struct FrameScheduler<'a> {
    pub queue: FrameQueue<'a>,
    pub clock: SequenceClock,
    pub control: &'a dyn RunControl,
    checkpoints: Option<&'a CheckpointTimer>,
    policy: RunPolicy,
    to_preparer: SyncSender<LinkerMessage<UncutRecord>>,
    /// The number of the sequence that is under way, or else of the next.
    pub sequence: u32,
    pub stopped: Option<StopMode>,
    /// Whether there are records that no snapshot accounts for.
    has_unsaved_records: bool,
    /// The size of the latest sequence's state. Its keyframes outlast it, so a snapshot after it is large too.
    state_bytes: usize,
    /// When the first record was delivered that the linker has no bookmark for, if the policy wants one.
    unreported_since: Option<Instant>,
    /// The sum of the frames' timings, and how many there were.
    timings: (GpuTimings, u64),
}

impl<'a> FrameScheduler<'a> {
    pub fn new(
        feed: &'a mut dyn Feed,
        control: &'a dyn RunControl,
        checkpoints: Option<&'a CheckpointTimer>,
        policy: RunPolicy,
        from: InputPosition,
        to_preparer: SyncSender<LinkerMessage<UncutRecord>>,
    ) -> Self {
        Self {
            queue: FrameQueue::new(feed, from.bookmark, from.gaps),
            clock: from.clock,
            control,
            checkpoints,
            policy,
            to_preparer,
            sequence: from.sequence,
            stopped: None,
            has_unsaved_records: false,
            state_bytes: 0,
            unreported_since: None,
            timings: Default::default(),
        }
    }

    /// Moves on to the next readable frame, reporting those before it, and returns its shape.
    pub fn start_sequence(&mut self) -> Result<Option<Shape>> {
        self.queue.start_sequence();
        // No snapshot can be taken during the warm-up that is about to start.
        if self.policy.snapshot_before_sequence {
            self.snapshot(None)?;
        }
        while let Some(frame) = self.next(None)? {
            match &frame.image {
                Ok(image) => {
                    let shape = image.shape;
                    self.queue.put_back([frame].into_iter());
                    return Ok(Some(shape));
                }
                Err(status) => self.deliver(unprocessed(frame.origin, self.sequence, *status), None)?,
            }
        }
        Ok(None)
    }

    /// Reports the next frame as unreadable.
    pub fn skip_frame(&mut self, cause: &anyhow::Error) -> Result<()> {
        let Some(QueuedFrame { mut origin, .. }) = self.next_without_snapshot()? else { return Ok(()) };
        warn!(frame = origin.index, "{} is unreadable: {cause:#}", origin.source);
        origin.add_reason(format_args!("{cause:#}"));
        self.deliver(unprocessed(origin, self.sequence, FrameStatus::Unreadable), None)
    }

    /// Reports every frame of the sequence as unreadable, unless it was dropped.
    pub fn skip_sequence(&mut self, cause: &anyhow::Error) -> Result<()> {
        while let Some(mut frame) = self.next(None)? {
            if frame.image.is_ok() {
                frame.origin.add_reason(format_args!("{cause:#}"));
            }
            let status = frame.image.err().unwrap_or(FrameStatus::Unreadable);
            self.deliver(unprocessed(frame.origin, self.sequence, status), None)?;
        }
        Ok(())
    }

    /// Waits for the sequence's next frame. Meanwhile it may save the one that is `running`.
    pub fn next(&mut self, mut running: Option<RunningSequence>) -> Result<Option<QueuedFrame>> {
        self.state_bytes =
            running.as_ref().map_or(self.state_bytes, |running| running.executor.persistent_bytes());
        if self.unreported_since.take().is_some() {
            self.notify(LinkerNotice::Reached(self.position().bookmark))?;
        }
        self.wait(|scheduler, stop| {
            let wanted = stop.map_or_else(|| scheduler.is_snapshot_due(), |stop| stop == StopMode::Pause);
            if wanted { scheduler.snapshot(running.as_mut()) } else { Ok(()) }
        })
    }

    /// Waits for the sequence's next frame, while earlier ones still lack their records.
    pub fn next_without_snapshot(&mut self) -> Result<Option<QueuedFrame>> {
        self.wait(|_, _| Ok(()))
    }

    /// The next frame if it is ready, unless the executor should run empty for a stop or a snapshot.
    pub fn try_next(&mut self) -> Result<Option<QueuedFrame>> {
        let is_due = self.is_snapshot_due()
            || self.unreported_since.is_some_and(|since| since.elapsed() > PROGRESS_INTERVAL);
        if self.stopped.is_none() && (self.control.stop().is_some() || is_due) {
            return Ok(None);
        }
        Ok(if let QueuePoll::Ready(frame) = self.queue.poll(Duration::ZERO)? { Some(frame) } else { None })
    }

    /// Sends a record on, with the device's time for it if that was measured.
    pub fn deliver(&mut self, mut record: FrameRecord, timings: Option<GpuTimings>) -> Result<()> {
        self.clock.check(&mut record);
        self.deliver_checked(record, None, timings)
    }

    /// The same for a record that `clock` has checked, with what is kept of its pixels.
    pub fn deliver_checked(
        &mut self,
        record: FrameRecord,
        sample: Option<UncutSample>,
        timings: Option<GpuTimings>,
    ) -> Result<()> {
        if let Some(timings) = timings {
            self.timings = (self.timings.0.plus(timings), self.timings.1 + 1);
        }
        self.has_unsaved_records = true;
        if self.policy.report_progress {
            self.unreported_since.get_or_insert_with(Instant::now);
        }
        self.send(LinkerMessage::Record(Box::new(UncutRecord { record, sample })))
    }

    /// Sends on what `stack` found in the frames so far.
    pub fn deliver_stacked(&self, stacked: StackResult) -> Result<()> {
        self.notify(LinkerNotice::Stacked(stacked))
    }

    /// Closes the last sequence, and returns the mean time per frame.
    pub fn finish(&mut self) -> Result<Option<GpuTimings>> {
        self.notify(LinkerNotice::End)?;
        if self.stopped == Some(StopMode::Close) {
            self.checkpoints.map(CheckpointTimer::begin);
            self.notify(LinkerNotice::SaveProgress(self.position()))?;
        } else if self.stopped.is_some() {
            self.notify(LinkerNotice::Reached(self.position().bookmark))?;
        }
        let (total, frames) = self.timings;
        Ok((frames > 0).then(|| total.times(1.0 / frames as f64)))
    }

    /// Polls the queue until it gives a frame or the sequence ends. Each round shows `before_poll` the
    /// request to stop, if there is one, before that takes effect.
    fn wait(
        &mut self,
        mut before_poll: impl FnMut(&mut Self, Option<StopMode>) -> Result<()>,
    ) -> Result<Option<QueuedFrame>> {
        // A frame that ended the sequence has changed the stages' state but has no record, so it bars a snapshot.
        while !self.queue.is_between_sequences() {
            let stop = self.control.stop();
            before_poll(self, stop)?;
            if self.stopped.is_none() && stop.is_some() {
                self.stopped = stop;
                self.queue.close();
            }
            match self.queue.poll(POLL_INTERVAL)? {
                QueuePoll::Ready(frame) => return Ok(Some(frame)),
                QueuePoll::Waiting => self.notify(LinkerNotice::Idle)?,
                QueuePoll::Ended => break,
            }
        }
        Ok(None)
    }

    fn is_snapshot_due(&self) -> bool {
        self.checkpoints.is_some_and(|timer| timer.is_due(self.state_bytes))
    }

    /// Takes a snapshot, unless nothing is new since the last one or the run has stopped.
    fn snapshot(&mut self, running: Option<&mut RunningSequence>) -> Result<()> {
        if !self.has_unsaved_records || self.stopped.is_some() {
            return Ok(());
        }
        self.has_unsaved_records = false;
        if !self.checkpoints.is_some_and(CheckpointTimer::begin) {
            return self.notify(LinkerNotice::SaveProgress(self.position()));
        }
        let saved = running.as_deref().map(|&RunningSequence { shape, is_on_cpu, state, .. }| {
            Box::new(SavedSequence { shape, is_on_cpu, state: state.clone(), stage_memory: Vec::new() })
        });
        let (sender, stage_memory) = ByteStream::new();
        self.notify(LinkerNotice::SaveState(self.position(), saved, stage_memory))?;
        sender.send(|into| running.map_or(Ok(()), |running| running.executor.save(into)))
    }

    fn position(&self) -> InputPosition {
        let (bookmark, gaps) = self.queue.position();
        InputPosition { bookmark, gaps, clock: self.clock.clone(), sequence: self.sequence }
    }

    fn notify(&self, notice: LinkerNotice) -> Result<()> {
        self.send(LinkerMessage::Notice(Box::new(notice)))
    }

    fn send(&self, message: LinkerMessage<UncutRecord>) -> Result<()> {
        self.to_preparer.send(message).ok().context("the linker has stopped")
    }
}
