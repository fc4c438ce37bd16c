//! Joins an engine to an output folder, so that the work survives `kill -9` at any moment.
//!
//! For a checkpoint, the engine takes a snapshot between two frames, the output says how far its files have
//! come, and a thread syncs them and stores both. To resume, the files are cut back to those offsets and the
//! engine starts from the snapshot. Whatever was written after it is written again, or else kept.

mod numbers;
mod resume;

use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rayon::prelude::*;
use tracing::{info, warn};

use self::resume::ResumePoint;
pub use self::resume::WatchedInput;
use crate::backend::Device;
use crate::core::byte_stream::ByteStream;
use crate::core::digest::FileDigest;
use crate::engine::{
    Engine, EngineEvent, EngineState, RunControl, RunOutcome, RunProgress, STATE_VERSION, Snapshot,
    StartPoint,
};
use crate::pipeline::Plan;
use crate::sources::{Bookmark, Feed, IngestLog, InputFiles};
use crate::store::{
    Checkpoint, CheckpointHeader, CheckpointTimer, DiskQuota, DiskStatus, LockedOutput, REVIEW_FILE,
    RunOutput, RunPolicy,
};

/// However busy the writer is, rows reach the files this often.
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

/// Is told what a run does, on the writer's thread.
pub trait RunObserver: Sync {
    /// Called before the event is written.
    fn on_event(&self, event: &EngineEvent);

    /// Called once a checkpoint is on the disk.
    fn on_checkpoint(&self, _took: Duration) {}

    fn on_disk_status(&self, _status: DiskStatus) {}
}

/// The settings of a run. The default is that of `skysift run`.
#[derive(Default)]
pub struct RunOptions {
    pub policy: RunPolicy,
    pub quota: Option<DiskQuota>,
    /// Whether the observer is given previews.
    pub previews: bool,
    /// How many runs share the cores, itself included, if there are several.
    pub jobs: Option<usize>,
    /// Whether the feed can't deliver a frame twice, so that there is no use in saving the stages' state.
    pub is_stream: bool,
    /// A watched folder's log. It is synced before each checkpoint, whose bookmark points into it.
    pub ingest_log: Option<IngestLog>,
}

/// A plan with its output folder, ready for frames.
pub struct Runner<'a> {
    plan: &'a Plan,
    device: &'a Device,
    start: StartPoint,
    output: RunOutput,
    fingerprint: String,
}

impl<'a> Runner<'a> {
    /// Resumes an unfinished run on `files` where that gives the very same results, and otherwise starts it afresh.
    ///
    /// Tracks that have been reviewed keep their numbers: the unfinished run's, or those in the folder that this run
    /// `replaces`.
    pub fn for_run(
        plan: &'a Plan,
        device: &'a Device,
        mut locked: LockedOutput,
        files: &InputFiles,
        replaces: Option<&Path>,
    ) -> Result<Self> {
        let (fingerprint, is_repeatable) =
            (fingerprint(plan, device)?, locked.set_digest(digest(plan, files)?));
        let found =
            locked.has_results().then(|| resume::for_run(&locked, &fingerprint, files, is_repeatable));
        let (start, output) = match found.transpose()?.flatten() {
            Some(mut found) => {
                if locked.folder().path_of(REVIEW_FILE).exists() {
                    numbers::reserve_beyond(&locked, &mut found.checkpoint.header);
                }
                let (Checkpoint { header, state }, output) = reopen(locked, found)?;
                (start_at(header.progress, state)?, output)
            }
            None => {
                let earlier = replaces.or(locked.has_results().then(|| locked.folder().path()));
                let numbers =
                    earlier.and_then(|folder| numbers::reviewed(folder, &locked)).unwrap_or_default();
                (StartPoint::after(RunProgress { numbers, ..RunProgress::default() }), locked.start_afresh()?)
            }
        };
        Ok(Self { plan, device, start, output, fingerprint })
    }

    /// Resumes whatever a daemon left in the folder, or else starts beside what is there.
    ///
    /// The frames before `earliest` belong to other folders. A stream has no `input`.
    pub fn for_daemon(
        plan: &'a Plan,
        device: &'a Device,
        locked: LockedOutput,
        earliest: &Bookmark,
        input: Option<&WatchedInput>,
    ) -> Result<Self> {
        let fingerprint = fingerprint(plan, device)?;
        let (mut output, progress, state) = match resume::for_daemon(&locked, &fingerprint, input)? {
            Some(mut found) => {
                if found.checkpoint.header.fingerprint != fingerprint
                    && found.checkpoint.state.take().is_some()
                {
                    info!("the pipeline, its files or the device have changed, so a new sequence starts");
                }
                numbers::reserve_beyond(&locked, &mut found.checkpoint.header);
                let (Checkpoint { header, state }, output) = reopen(locked, found)?;
                (output, Some(header.progress), state)
            }
            None => (locked.start_afresh()?, None, None),
        };
        let start = match progress {
            Some(progress) if progress.bookmark.frames() >= earliest.frames() => {
                start_at(progress.clone(), state).unwrap_or_else(|cause| {
                    warn!("a new sequence starts: {cause:#}");
                    StartPoint::after(progress)
                })
            }
            _ => {
                let progress = RunProgress { bookmark: earliest.clone(), ..progress.unwrap_or_default() };
                let first = Snapshot { progress: progress.clone(), state: None, is_last: true };
                checkpoint(&mut output, &fingerprint, first)?.store(output.folder())?;
                StartPoint::after(progress)
            }
        };
        Ok(Self { plan, device, start, output, fingerprint })
    }

    /// How far the work had come. The feed is to be opened at its bookmark.
    pub fn progress(&self) -> &RunProgress {
        self.start.progress()
    }

    /// Processes frames until the feed ends or `control` stops it. The output is still to be finished.
    pub fn run(
        self,
        feed: &mut dyn Feed,
        control: &dyn RunControl,
        observer: &dyn RunObserver,
        options: RunOptions,
    ) -> Result<(RunOutcome, RunOutput)> {
        let Self { plan, device, start, mut output, fingerprint } = self;
        let RunOptions { policy, quota, previews, jobs, is_stream, ingest_log } = options;
        output.set_policy(policy, quota);
        let timer = &Arc::new(CheckpointTimer::new(plan.output.checkpoint_every, !is_stream));
        let engine = Engine::new(plan, device);
        let (images, jobs) = (output.wants_images(), jobs.unwrap_or(1));
        let engine = Engine { images, previews, jobs, policy, checkpoints: Some(timer), ..engine };
        let maintained = Instant::now();
        let mut writer =
            ResultWriter { output, observer, timer, fingerprint, ingest_log, storing: None, maintained };
        let outcome = engine.run_from(feed, control, start, |event| writer.write(event));
        if let Err(cause) = writer.join_checkpoint() {
            warn!("the last checkpoint is missing: {cause:#}");
        }
        let outcome = outcome?;
        // The last progress record's bookmark points into it.
        writer.ingest_log.iter().try_for_each(IngestLog::sync)?;
        Ok((outcome, writer.output))
    }
}

/// All that a state depends on, besides the frames.
fn fingerprint(plan: &Plan, device: &Device) -> Result<String> {
    let back_end = if matches!(device, Device::Cpu) { "cpu" } else { "cuda" };
    Ok(format!("{} {STATE_VERSION} {back_end} {}", env!("CARGO_PKG_VERSION"), plan.fingerprint()?))
}

/// All that a run's rows are made from.
fn digest(plan: &Plan, files: &InputFiles) -> Result<FileDigest> {
    let options = FileDigest::of(fingerprint(plan, &Device::Cpu)?);
    let files: Vec<FileDigest> = files.paths().par_iter().map(|path| FileDigest::of_file(path).0).collect();
    Ok(files.into_iter().chain([options]).collect())
}

/// Opens the output at a point, and makes that the checkpoint unless it is already.
///
/// Opening migrates the tables, which changes their lengths. After a kill in the middle they pass for edited since
/// the progress record, and are taken as they are.
fn reopen(locked: LockedOutput, point: ResumePoint) -> Result<(Checkpoint<RunProgress>, RunOutput)> {
    let ResumePoint { checkpoint: mut found, is_stored } = point;
    found.header.store_progress(locked.folder())?;
    let mut output = locked.resume(&found.header.offsets)?;
    let offsets = output.offsets()?;
    if !is_stored || offsets.sinks.lengths != found.header.offsets.sinks.lengths {
        found.header.offsets = offsets;
        found.header.store_progress(output.folder())?;
        found.store(output.folder())?;
    }
    Ok((found, output))
}

fn start_at(progress: RunProgress, state: Option<[Vec<u8>; 2]>) -> Result<StartPoint> {
    match state {
        Some([host, stage_memory]) => StartPoint::within(progress, EngineState { host, stage_memory }),
        None => Ok(StartPoint::after(progress)),
    }
}

/// Joins a snapshot to the offsets of the results that it accounts for.
fn checkpoint(
    output: &mut RunOutput,
    fingerprint: &str,
    snapshot: Snapshot,
) -> Result<Checkpoint<RunProgress, ByteStream>> {
    let Snapshot { progress, state, is_last } = snapshot;
    let (offsets, by_daemon) = (output.offsets_for_checkpoint(is_last)?, output.is_following());
    let header = CheckpointHeader::new(by_daemon, fingerprint.to_owned(), progress, offsets);
    header.store_progress(output.folder())?;
    Ok(Checkpoint { header, state: state.map(|state| [state.host, state.stage_memory]) })
}

/// The writer's thread. It puts the engine's events into the output, and stores its snapshots.
struct ResultWriter<'a> {
    output: RunOutput,
    observer: &'a dyn RunObserver,
    timer: &'a Arc<CheckpointTimer>,
    fingerprint: String,
    ingest_log: Option<IngestLog>,
    /// Stores a checkpoint, and says how long that took.
    storing: Option<JoinHandle<Result<Duration>>>,
    maintained: Instant,
}

impl ResultWriter<'_> {
    fn write(&mut self, event: EngineEvent) -> Result<()> {
        self.observer.on_event(&event);
        let flushes = matches!(event, EngineEvent::Idle | EngineEvent::Progress(_));
        match event {
            EngineEvent::Frame(record) => self.output.write_frame(&record)?,
            EngineEvent::Track(track) => self.output.write_track(&track)?,
            EngineEvent::Rejection(rejected) => self.output.write_rejection(&rejected)?,
            EngineEvent::Survey(survey) => self.output.write_survey(&survey)?,
            EngineEvent::Idle => {}
            EngineEvent::Progress(progress) => {
                self.record_progress(*progress).or_else(|cause| self.output.tolerate_error(cause))?;
            }
            // Whatever comes next relies on the last checkpoint, so its failure is an error.
            EngineEvent::Snapshot(snapshot) if snapshot.is_last => {
                self.start_checkpoint(*snapshot)?;
                self.join_checkpoint()?.inspect(|took| self.observer.on_checkpoint(*took));
            }
            EngineEvent::Snapshot(snapshot) => {
                if let Err(cause) = self.start_checkpoint(*snapshot) {
                    self.timer.end(Duration::ZERO);
                    self.skip_checkpoint(cause);
                }
            }
        }
        if self.storing.as_ref().is_some_and(JoinHandle::is_finished) {
            self.report_checkpoint();
        }
        if flushes || self.maintained.elapsed() > MAINTENANCE_INTERVAL {
            self.observer.on_disk_status(self.output.maintain()?);
            self.maintained = Instant::now();
        }
        Ok(())
    }

    fn record_progress(&mut self, progress: RunProgress) -> Result<()> {
        let (offsets, by_daemon) = (self.output.offsets()?, self.output.is_following());
        CheckpointHeader::new(by_daemon, self.fingerprint.clone(), progress, offsets)
            .store_progress(self.output.folder())
    }

    /// Starts to store a checkpoint in the background, once the one before is done.
    fn start_checkpoint(&mut self, snapshot: Snapshot) -> Result<()> {
        self.report_checkpoint();
        self.ingest_log.iter().try_for_each(IngestLog::sync)?;
        let checkpoint = checkpoint(&mut self.output, &self.fingerprint, snapshot)?;
        let (folder, timer) = (self.output.folder().clone(), Arc::clone(self.timer));
        let store = move || {
            let started = Instant::now();
            let stored = checkpoint.store(&folder);
            timer.end(started.elapsed());
            stored.map(|()| started.elapsed())
        };
        let thread = thread::Builder::new().name("checkpoint".to_owned()).spawn(store);
        self.storing = Some(thread.context("can't start a thread")?);
        Ok(())
    }

    /// Waits for the checkpoint that is being stored, if one is, and says how long it took.
    fn join_checkpoint(&mut self) -> Result<Option<Duration>> {
        let Some(thread) = self.storing.take() else { return Ok(None) };
        thread.join().map_err(|_| anyhow!("the checkpoint's thread crashed"))?.map(Some)
    }

    fn report_checkpoint(&mut self) {
        match self.join_checkpoint() {
            Ok(took) => took.into_iter().for_each(|took| self.observer.on_checkpoint(took)),
            Err(cause) => self.skip_checkpoint(cause),
        }
    }

    /// The results are worth having without a checkpoint, and the one before still holds.
    fn skip_checkpoint(&mut self, cause: anyhow::Error) {
        if let Err(cause) = self.output.tolerate_error(cause) {
            warn!("going on without a new checkpoint: {cause:#}");
        }
    }
}
