//! Which night is open, the run of the engine on it, and where it ends.

use std::io::{ErrorKind, Write};
use std::path::{Component, Path};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::calendar::NightCalendar;
use super::feed::LiveFeed;
use super::state::SharedDaemonState;
use crate::core::files::write_whole;
use crate::core::frame::FrameStatus;
use crate::core::summary::RunSummary;
use crate::engine::{EngineEvent, RunControl, RunOutcome, RunProgress, StopMode};
use crate::monitor::{DaemonFault, MetricEvent};
use crate::pipeline::Plan;
use crate::runner::{RunObserver, RunOptions, Runner};
use crate::sources::{Bookmark, Feed, FeedPoll};
use crate::store::{DiskQuota, DiskStatus, OutputFolder, RunPolicy};

/// A feed that has had nothing for this long has no backlog. Finding files and letting them settle takes less.
const QUIET_TIME: Duration = Duration::from_secs(8);
/// By this many searched frames, every stage has been at work.
const TRIAL_FRAMES: u64 = 64;
const CURSOR_FILE: &str = ".skysift-night";

/// Nobody is there to help a daemon, and its run has no end.
const POLICY: RunPolicy = RunPolicy {
    snapshot_before_sequence: true,
    report_progress: true,
    tolerate_refused_frames: true,
    tolerate_write_errors: true,
    publish_while_running: true,
};

/// A night that is not finished.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenNight {
    /// Its subfolder, or empty for the output folder itself.
    pub folder: String,
    /// When the daemon began it.
    pub opened: Timestamp,
}

/// Which folder the daemon is writing to, which it must know before it can look for a checkpoint. It is kept
/// in the output folder itself, and changes only between nights.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NightCursor {
    pub open: Option<OpenNight>,
    /// Where the nights before it ended.
    pub bookmark: Bookmark,
}

impl NightCursor {
    pub fn read(root: &OutputFolder) -> Result<Self> {
        let path = root.path_of(CURSOR_FILE);
        let parse = |bytes: Vec<u8>| {
            let found: Self = serde_json::from_slice(&bytes)?;
            let mut parts = found.open.iter().flat_map(|open| Path::new(&open.folder).components());
            ensure!(parts.all(|part| matches!(part, Component::Normal(_))), "it names another folder");
            Ok(found)
        };
        match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            read => read.map_err(Into::into).and_then(parse),
        }
        .with_context(|| format!("can't read {}; choose another output folder", path.display()))
    }

    /// Changes only if the disk has taken it.
    pub fn move_to(&mut self, root: &OutputFolder, next: Self) -> Result<()> {
        write_whole(&root.path_of(CURSOR_FILE), |file| Ok(file.write_all(&serde_json::to_vec(&next)?)?))?;
        *self = next;
        Ok(())
    }
}

/// One run of the engine: one pipeline on one night's frames, until either changes, or the camera or the daemon
/// stops.
pub struct NightRun<'a> {
    state: &'a SharedDaemonState<'a>,
    plan: &'a Arc<Plan>,
    night: &'a OpenNight,
    calendar: NightCalendar<'a>,
    /// A stream can't deliver its frames again, so a stop must close the sequence.
    is_stream: bool,
    night_is_over: AtomicBool,
    camera_has_stopped: AtomicBool,
    searched: AtomicU64,
}

impl<'a> NightRun<'a> {
    pub fn new(
        state: &'a SharedDaemonState,
        plan: &'a Arc<Plan>,
        night: &'a OpenNight,
        feed: &LiveFeed,
    ) -> Self {
        let (calendar, is_stream) = (NightCalendar::new(&plan.daemon), feed.ingest_log.is_none());
        let (night_is_over, camera_has_stopped, searched) = Default::default();
        Self { state, plan, night, calendar, is_stream, night_is_over, camera_has_stopped, searched }
    }

    /// Unless the summary is `interrupted`, the night is finished.
    pub fn run(&self, runner: Runner, feed: &mut LiveFeed, quota: Option<DiskQuota>) -> Result<RunSummary> {
        let (is_stream, ingest_log) = (self.is_stream, feed.ingest_log.clone());
        let previews = self.state.options.listen.is_some();
        let options = RunOptions { policy: POLICY, quota, previews, jobs: None, is_stream, ingest_log };
        let (progress, started) = (runner.progress(), Instant::now());
        let earlier_frames = progress.bookmark.frames().saturating_sub(progress.summary.frames());
        let mut frames = NightFeed { run: self, feed, earlier_frames, started, last_frame: started };
        let (RunOutcome { mut summary, stopped, .. }, output) =
            runner.run(&mut frames, self, self, options)?;
        summary.interrupted = stopped != Some(StopMode::Close) || !self.night_is_over.load(Ordering::Relaxed);
        output.finish(&summary).map(|()| summary)
    }

    /// Whether it has ended because no frame came.
    pub fn has_camera_stopped(&self) -> bool {
        self.camera_has_stopped.load(Ordering::Relaxed)
    }

    /// Whether the pipeline has shown that it works, so that a failure is not its fault.
    pub fn has_passed_trial(&self) -> bool {
        self.searched.load(Ordering::Relaxed) >= TRIAL_FRAMES
    }
}

impl RunControl for NightRun<'_> {
    fn stop(&self) -> Option<StopMode> {
        if self.night_is_over.load(Ordering::Relaxed) || !self.state.is_current_plan(self.plan) {
            return Some(StopMode::Close);
        }
        (self.state.is_stopping() || self.has_camera_stopped()).then_some(if self.is_stream {
            StopMode::Close
        } else {
            StopMode::Pause
        })
    }

    fn wants_preview(&self) -> bool {
        self.state.monitor.wants_preview()
    }
}

impl RunObserver for NightRun<'_> {
    fn on_event(&self, event: &EngineEvent) {
        self.state.heartbeat();
        let show = |progress: &RunProgress| {
            self.state.monitor.set_why_no_track(progress.summary.why_no_track.clone());
            self.state.monitor.set_open_tracks(&progress.open_tracks);
        };
        match event {
            EngineEvent::Frame(record) => {
                self.state.monitor.frame(record);
                self.searched.fetch_add((record.status == FrameStatus::Ok).into(), Ordering::Relaxed);
                if let Some(layout) = record.layout {
                    *self.state.shape.lock() = Some(layout.input);
                }
            }
            EngineEvent::Track(track) => self.state.monitor.track(track),
            EngineEvent::Snapshot(snapshot) => show(&snapshot.progress),
            EngineEvent::Progress(progress) => show(progress),
            EngineEvent::Rejection(_) | EngineEvent::Survey(_) | EngineEvent::Idle => {}
        }
    }

    fn on_checkpoint(&self, took: Duration) {
        self.state.monitor.count(MetricEvent::Checkpoint { seconds: took.as_secs_f64() });
    }

    fn on_disk_status(&self, DiskStatus { fault, skipped, removed }: DiskStatus) {
        self.state.set_fault(DaemonFault::Disk, fault);
        (0..skipped).for_each(|_| self.state.monitor.count(MetricEvent::ImageSkipped));
        (0..removed).for_each(|_| self.state.monitor.count(MetricEvent::ImageRemoved));
    }
}

/// One night's frames, numbered from 0. The first that lies beyond it stays in the live feed.
struct NightFeed<'a> {
    run: &'a NightRun<'a>,
    feed: &'a mut LiveFeed,
    /// How many frames went to other folders.
    earlier_frames: u64,
    started: Instant,
    last_frame: Instant,
}

enum NightFeedAction {
    Deliver,
    Wait,
    Pause,
    End,
}

impl NightFeed<'_> {
    fn next_action(&mut self, timeout: Duration) -> Result<NightFeedAction> {
        use NightFeedAction::{Deliver, End, Pause, Wait};
        let next = self.feed.peek(0, timeout)?.map(|frame| (frame.origin.time, frame.image.is_ok()));
        let (OpenNight { folder, opened }, calendar, now) =
            (self.run.night, &self.run.calendar, Timestamp::now());
        let has_ended = || calendar.has_ended(folder, *opened, now);
        let is_quiet = || self.last_frame.elapsed() > QUIET_TIME && has_ended();
        Ok(match next {
            None if is_quiet() && self.has_caught_up() => End,
            None if self.is_silent() && !has_ended() => Pause,
            None => Wait,
            // A frame of another night ends this one, unless the clock disagrees and the next frame does too.
            Some((Some(time), true)) if !calendar.is_in_night(folder, time, now) => {
                if [&calendar.folder(now), folder].contains(&&calendar.folder(time)) {
                    return Ok(End);
                }
                match self.feed.peek(1, timeout)?.map(|second| second.origin.time) {
                    None if is_quiet() => End,
                    None => Wait,
                    Some(Some(second)) if calendar.folder(second) == *folder => Deliver,
                    Some(_) => End,
                }
            }
            Some((None, true)) if has_ended() && self.has_caught_up() => End,
            Some(_) => Deliver,
        })
    }

    /// Whether to write the open tracks. On a full disk, that would lose the rows that wait in memory.
    fn is_silent(&self) -> bool {
        let chosen = self.run.plan.daemon.close_after.map(|seconds| Duration::from_secs(seconds.into()));
        self.feed.bookmark().frames() > self.earlier_frames
            && self.last_frame.elapsed() > chosen.unwrap_or_else(|| self.run.state.silence.lock().get())
            && !self.run.state.has_fault(DaemonFault::Disk)
    }

    /// Whether no more frames wait, which might be the night's.
    fn has_caught_up(&self) -> bool {
        self.started.elapsed() > QUIET_TIME && self.feed.status.get().waiting == 0
    }
}

impl Feed for NightFeed<'_> {
    fn next(&mut self, timeout: Duration) -> Result<FeedPoll> {
        match self.next_action(timeout)? {
            NightFeedAction::Deliver => {}
            NightFeedAction::Wait => return Ok(FeedPoll::Idle),
            NightFeedAction::Pause => {
                self.run.camera_has_stopped.store(true, Ordering::Relaxed);
                return Ok(FeedPoll::Idle);
            }
            NightFeedAction::End => {
                self.run.night_is_over.store(true, Ordering::Relaxed);
                return Ok(FeedPoll::Idle);
            }
        }
        self.last_frame = Instant::now();
        self.run.state.silence.lock().note_arrival(self.last_frame);
        Ok(self.feed.take().map_or(FeedPoll::Idle, |mut frame| {
            self.run.state.monitor.arrival(frame.origin.exposure);
            frame.origin.index -= self.earlier_frames;
            FeedPoll::Frame(frame)
        }))
    }
}
