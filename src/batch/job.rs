//! Takes one sequence from its files to its published results.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use tracing::{debug, warn};

use super::folder::SequenceWorkFolder;
use super::merge::place_in_index;
use super::progress::JobProgress;
use super::tasks::{Batch, SequenceTask};
use super::workers::{DeviceSlot, MemoryReservation, WorkerPool};
use crate::core::frame::Shape;
use crate::core::summary::RunSummary;
use crate::engine::{Engine, EngineEvent, RunOutcome};
use crate::runner::{RunObserver, RunOptions, Runner};
use crate::sources::{InputFiles, canonical_path};
use crate::store::LockedOutput;

pub struct SequenceJob<'a> {
    pub batch: &'a Batch,
    pub task: &'a SequenceTask,
    pub pool: &'a WorkerPool,
    pub slot: &'a DeviceSlot,
    /// Threads that decode its frames.
    pub readers: usize,
    pub stop: &'a AtomicBool,
    pub progress: &'a JobProgress<'a>,
}

impl SequenceJob<'_> {
    /// Gives no summary if it was stopped first. A failure is also recorded for `merge`.
    pub fn run(&self) -> Result<Option<RunSummary>> {
        let (output, SequenceTask { sequence, version, .. }) = (&self.batch.output, self.task);
        let mut work_folder = SequenceWorkFolder::lock(output, sequence.name(), *version)?;
        let ended = match output.finished(sequence.name(), version.digest) {
            // By another batch, since this one looked.
            Some(summary) => Ok(Some(summary)),
            None => panic::catch_unwind(AssertUnwindSafe(|| self.complete(&mut work_folder)))
                .unwrap_or_else(|_| Err(anyhow!("the pipeline crashed"))),
        };
        match &ended {
            Ok(Some(_)) => work_folder.remove(),
            Ok(None) => {}
            Err(cause) => work_folder.fail(&format!("{cause:#}")).unwrap_or_else(|cause| warn!("{cause:#}")),
        }
        ended
    }

    fn complete(&self, work_folder: &mut SequenceWorkFolder) -> Result<Option<RunSummary>> {
        let Batch { archive, output, overwrite, .. } = self.batch;
        ensure!(
            !canonical_path(work_folder.destination()).starts_with(archive)
                || canonical_path(output.root()).starts_with(archive),
            "its results would land in the archive; choose another output folder"
        );
        let summary = match work_folder.begin(*overwrite)? {
            Some(summary) => Some(summary),
            None => self.process(work_folder)?,
        };
        let Some(summary) = summary else { return Ok(None) };
        let has_set_aside = work_folder.publish(&summary)?;
        Ok(Some(RunSummary { has_set_aside, ..summary }))
    }

    fn process(&self, work_folder: &SequenceWorkFolder) -> Result<Option<RunSummary>> {
        let (sequence, device) = (&self.task.sequence, &self.slot.device);
        let (folder, admission) = (self.batch.folder(sequence), self.pool.admission.lock());
        let plan = self.batch.pipeline.plan_for(&folder)?;
        if plan.sky.solution == self.batch.pipeline.options().sky.solution {
            plan.sky.ensure_dated("sequence")?;
        }
        let files = InputFiles::within(&folder, &sequence.files, &plan.source);
        let engine = Engine { jobs: self.pool.slots.len(), ..Engine::new(&plan, device) };
        let _reservations = plan.check_input(&files, |shape| {
            let reservations = self.reserve_memory(&engine, shape)?;
            // Only now have other jobs made room. The sequence fails, so that a larger machine can take it later.
            engine.ensure_fits_somewhere(shape).map(|()| reservations)
        })?;
        drop(admission);
        if self.stop.load(Ordering::Relaxed) {
            return Ok(None);
        }

        let mut spec = plan.output_spec(&device.to_string())?;
        spec.place = place_in_index(sequence.name());
        let lock = |overwrite| LockedOutput::for_run(&work_folder.draft(), &spec, files.paths(), overwrite);
        // A draft that is refused is of these same files, which can make its rows again.
        let locked = lock(false).or_else(|_| lock(true))?;
        let runner = Runner::for_run(&plan, device, locked, &files, Some(work_folder.destination()))?;
        let frame_bytes = files.expected_frames().map_or(0, |frames| sequence.bytes / frames.max(1));
        let bookmark = &runner.progress().bookmark;
        self.progress.skip(frame_bytes.saturating_mul(bookmark.frames()));
        let mut feed = files.feed(device.pool(), self.readers, bookmark);
        let observer = JobObserver { progress: self.progress, frame_bytes };
        let options = RunOptions { jobs: Some(self.pool.slots.len()), ..RunOptions::default() };
        let (RunOutcome { summary, .. }, output) = runner.run(&mut feed, self.stop, &observer, options)?;
        output.finish(&summary)?;
        if summary.interrupted {
            return Ok(None);
        }
        if summary.sequences == 0 && (summary.has_unreadable_frames() || summary.frames() == 0) {
            let first = files.read(device.pool(), 1).next().and_then(|input| input.image.err());
            bail!("no frame can be read{}", first.map(|cause| format!(": {cause:#}")).unwrap_or_default());
        }
        if let Some(reason) = summary.why_nothing_was_processed() {
            warn!("no frame could be processed: {reason}");
        } else if let Some(reason) = &summary.why_no_track {
            warn!("no track was possible: {reason}");
        }
        Ok(Some(summary))
    }

    /// Waits until the host and the device have room for frames of this shape.
    fn reserve_memory(
        &self,
        engine: &Engine,
        shape: Shape,
    ) -> Result<(MemoryReservation<'_>, Option<MemoryReservation<'_>>)> {
        let needed = engine.footprint(shape, self.readers)?;
        let [host, budget] = [needed.host, self.pool.memory.limit].map(|bytes| ByteSize(bytes as u64));
        debug!("it needs about {host} of memory on {}", self.slot.device);
        if host > budget {
            warn!("it may need {host} of memory, and the budget is {budget}; running it alone");
        }
        let on_device = self.slot.memory.as_ref().map(|memory| memory.reserve(needed.device));
        Ok((self.pool.memory.reserve(needed.host), on_device))
    }
}

struct JobObserver<'a> {
    progress: &'a JobProgress<'a>,
    frame_bytes: u64,
}

impl RunObserver for JobObserver<'_> {
    fn on_event(&self, event: &EngineEvent) {
        if let EngineEvent::Frame(_) = event {
            self.progress.advance(self.frame_bytes);
        }
    }
}
