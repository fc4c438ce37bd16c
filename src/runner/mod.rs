//! Joins an engine to an output folder, so that the work survives `kill -9` at any moment.
//!
//! To commit, the engine takes a snapshot between two frames, the output marks how far its files have come,
//! and a thread syncs them and writes both down as a checkpoint. To carry on, the files are cut back to
//! their marks and the engine starts from the snapshot. Whatever was written after it is written again.

mod checkpoint;
mod scribe;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

use self::checkpoint::Checkpoint;
use self::scribe::ResultWriter;
use crate::backend::Device;
use crate::core::summary::RunSummary;
use crate::engine::{
    Engine, EngineEvent, RunControl, RunProgress, STATE_VERSION, Snapshot, StartPoint, StopMode,
};
use crate::pipeline::Plan;
use crate::sinks::{DiskStatus, LockedOutput, RunOutput};
use crate::sources::{Bookmark, Feed};
use crate::store::CheckpointTimer;
use crate::store::folder::CHECKPOINT;

/// Whoever looks after a run. It is called from the engine's thread and from the writer's.
pub trait RunObserver: Sync {
    /// As [`RunControl::stop`].
    fn stop(&self) -> Option<StopMode>;

    /// Sees each event before it is written.
    fn sees(&self, event: &EngineEvent);

    /// Whether it is told of previews and cut-outs.
    fn shows_pictures(&self) -> bool {
        false
    }

    /// As [`RunControl::wants_preview`].
    fn wants_preview(&self) -> bool {
        false
    }

    /// As [`Engine::jobs`].
    fn jobs(&self) -> usize {
        1
    }

    /// Whether the feed can deliver frames a second time. If not, there is no use in saving the history.
    fn can_replay(&self) -> bool {
        true
    }

    /// Puts on the disk whatever the feed needs to make sense of its bookmarks.
    fn prepare_commit(&self) -> Result<()> {
        Ok(())
    }

    /// Hears that a checkpoint has been written.
    fn committed(&self, _took: Duration) {}

    /// Hears how the disk is doing.
    fn hears(&self, _news: DiskStatus) {}
}

/// A plan with its output folder, ready for frames.
pub struct Runner<'a> {
    plan: &'a Plan,
    device: &'a Device,
    start: StartPoint,
    scribe: ResultWriter,
}

impl<'a> Runner<'a> {
    /// Resumes an unfinished run where that gives the very same results, and otherwise starts it afresh.
    pub fn for_run(plan: &'a Plan, device: &'a Device, booking: LockedOutput) -> Result<Self> {
        let (fingerprint, place) =
            (fingerprint(plan, device)?, booking.folder().path().display().to_string());
        let found = if booking.has_results() { Checkpoint::load(booking.folder())? } else { None };
        let (output, start) = match found {
            Some(Checkpoint { head, state: Some(state) }) if head.fingerprint == fingerprint => {
                let frame = head.progress.summary.frames();
                info!("{place} holds an unfinished run of this pipeline; resuming it at frame {frame}");
                let start = StartPoint::within(head.progress, state)?;
                (booking.carry_on(&head.marks)?, start)
            }
            _ => {
                if booking.has_results() {
                    info!(
                        "{place} holds an unfinished run with no checkpoint to go by; redoing it from the start"
                    );
                }
                (booking.start_afresh()?, StartPoint::default())
            }
        };
        Ok(Self {
            plan,
            device,
            start,
            scribe: ResultWriter::new(
                output,
                CheckpointTimer::new(plan.output.checkpoint_every),
                false,
                fingerprint,
            ),
        })
    }

    /// Carries on whatever a daemon left in the folder, or else starts beside what is there.
    ///
    /// The frames before `earliest` belong to other folders.
    pub fn for_daemon(
        plan: &'a Plan,
        device: &'a Device,
        booking: LockedOutput,
        earliest: &Bookmark,
    ) -> Result<Self> {
        let fingerprint = fingerprint(plan, device)?;
        let (output, progress, state) = match Checkpoint::load(booking.folder())? {
            Some(Checkpoint { head, state }) if head.by_daemon => {
                let is_same = head.fingerprint == fingerprint;
                if state.is_some() && !is_same {
                    info!("the pipeline, its files or the device have changed, so a new sequence starts");
                }
                (booking.carry_on(&head.marks)?, Some(head.progress), state.filter(|_| is_same))
            }
            _ => {
                if let Some(aside) = booking.set_aside()? {
                    warn!(
                        "the results that were here can't be carried on, and are now in {}",
                        aside.display()
                    );
                }
                (booking.start_afresh()?, None, None)
            }
        };
        let mut scribe =
            ResultWriter::new(output, CheckpointTimer::new(plan.output.checkpoint_every), true, fingerprint);
        let start = match progress {
            Some(progress) if progress.bookmark.frames() >= earliest.frames() => match state {
                Some(state) => StartPoint::within(progress, state)?,
                None => StartPoint::after(progress),
            },
            _ => {
                let progress = RunProgress { bookmark: earliest.clone(), ..progress.unwrap_or_default() };
                scribe.commit(Snapshot { progress: progress.clone(), state: None, is_last: true })?;
                scribe.await_commit()?;
                StartPoint::after(progress)
            }
        };
        Ok(Self { plan, device, start, scribe })
    }

    /// How far the work had come. The feed is to be opened at its bookmark.
    pub fn progress(&self) -> &RunProgress {
        self.start.progress()
    }

    /// Where the results go.
    pub fn output(&mut self) -> &mut RunOutput {
        &mut self.scribe.output
    }

    /// Processes frames until the feed ends or `attendant` stops it. The output is still to be finished.
    pub fn run(self, feed: &mut dyn Feed, attendant: &dyn RunObserver) -> Result<CompletedRun> {
        let Self { plan, device, start, mut scribe } = self;
        let (engine, pictures) = (Engine::new(plan, device), attendant.shows_pictures());
        let (images, jobs) = (scribe.output.wants_images(), attendant.jobs());
        let cutouts = engine.cutouts || pictures;
        let engine = Engine { images, previews: pictures, cutouts, jobs, ..engine };
        let (pace, by_daemon) = (Arc::clone(&scribe.pace), scribe.by_daemon);
        let report = engine.drive(feed, &Reins { attendant, pace: &pace, by_daemon }, start, |event| {
            scribe.take(event, attendant)
        });
        if let Err(cause) = scribe.await_commit() {
            warn!("the last checkpoint is missing: {cause:#}");
        }
        let report = report?;
        Ok(CompletedRun { summary: report.summary, stopped: report.stopped, output: scribe.output })
    }
}

/// A run whose frames are all processed.
pub struct CompletedRun {
    /// Its counts.
    pub summary: RunSummary,
    /// How it was stopped, if the feed did not end.
    pub stopped: Option<StopMode>,
    output: RunOutput,
}

impl CompletedRun {
    /// Writes the last files. A feed that has ended needs no checkpoint any more.
    pub fn finish(self) -> Result<RunSummary> {
        let folder = self.output.folder().clone();
        self.output.finish(&self.summary)?;
        if self.stopped.is_none() {
            folder.remove_all(CHECKPOINT)?;
        }
        Ok(self.summary)
    }
}

/// All that a state depends on, besides the frames.
fn fingerprint(plan: &Plan, device: &Device) -> Result<String> {
    let back_end = if matches!(device, Device::Cpu) { "cpu" } else { "cuda" };
    Ok(format!("{} {STATE_VERSION} {back_end} {}", env!("CARGO_PKG_VERSION"), plan.fingerprint()?))
}

struct Reins<'a> {
    attendant: &'a dyn RunObserver,
    pace: &'a CheckpointTimer,
    by_daemon: bool,
}

impl RunControl for Reins<'_> {
    fn stop(&self) -> Option<StopMode> {
        self.attendant.stop()
    }

    fn wants_snapshot(&self, bytes: usize) -> bool {
        self.pace.is_due(if self.attendant.can_replay() { bytes } else { 0 })
    }

    fn is_unattended(&self) -> bool {
        self.by_daemon
    }

    fn begin_snapshot(&self) -> bool {
        self.pace.begin();
        self.attendant.can_replay()
    }

    fn wants_preview(&self) -> bool {
        self.attendant.wants_preview()
    }
}
