//! One run of the engine: one pipeline on one night's frames, until either changes or the daemon stops.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::calendar::NightCalendar;
use super::desk::DaemonState;
use super::intake::LiveFeed;
use super::night::{NightFeed, OpenNight};
use crate::core::frame::FrameStatus;
use crate::core::summary::RunSummary;
use crate::engine::{EngineEvent, StopMode};
use crate::monitor::{DaemonFault, MetricEvent};
use crate::pipeline::Plan;
use crate::runner::{RunObserver, Runner};
use crate::sinks::DiskStatus;
use crate::sources::IngestLog;

/// By this many searched frames, every stage has been at work.
const PROOF: u64 = 64;

/// Looks after the run.
pub struct NightRun<'a> {
    desk: &'a DaemonState,
    plan: &'a Arc<Plan>,
    ledger: Option<IngestLog>,
    is_listened_to: bool,
    night_is_over: AtomicBool,
    searched: AtomicU64,
}

impl<'a> NightRun<'a> {
    pub fn new(
        desk: &'a DaemonState,
        plan: &'a Arc<Plan>,
        ledger: Option<IngestLog>,
        is_listened_to: bool,
    ) -> Self {
        Self { desk, plan, ledger, is_listened_to, night_is_over: false.into(), searched: 0.into() }
    }

    /// Runs on the frames of a night. Unless the summary is `interrupted`, that night is finished.
    pub fn keep(&self, runner: Runner, intake: &mut LiveFeed, night: &OpenNight) -> Result<RunSummary> {
        let progress = runner.progress();
        let mut frames = NightFeed {
            earlier: progress.bookmark.frames().saturating_sub(progress.summary.frames()),
            intake,
            monitor: &self.desk.monitor,
            calendar: NightCalendar::new(&self.plan.daemon),
            night,
            started: Instant::now(),
            last_frame: Instant::now(),
            is_over: &self.night_is_over,
        };
        let mut ended = runner.run(&mut frames, self)?;
        ended.summary.interrupted =
            ended.stopped != Some(StopMode::Close) || !self.night_is_over.load(Ordering::Relaxed);
        ended.finish()
    }

    /// Whether the pipeline has shown that it works, so that a failure is not its fault.
    pub fn has_proved_itself(&self) -> bool {
        self.searched.load(Ordering::Relaxed) >= PROOF
    }
}

impl RunObserver for NightRun<'_> {
    fn stop(&self) -> Option<StopMode> {
        if self.night_is_over.load(Ordering::Relaxed) || !Arc::ptr_eq(self.plan, &self.desk.wanted.lock()) {
            return Some(StopMode::Close);
        }
        self.desk.is_stopping().then(|| if self.can_replay() { StopMode::Pause } else { StopMode::Close })
    }

    fn sees(&self, event: &EngineEvent) {
        self.desk.beat();
        match event {
            EngineEvent::Frame(record) => {
                self.desk.monitor.frame(record);
                self.searched.fetch_add((record.status == FrameStatus::Ok).into(), Ordering::Relaxed);
                if let Some(layout) = record.layout {
                    *self.desk.shape.lock() = Some(layout.input);
                }
            }
            EngineEvent::Track(track) => self.desk.monitor.track(track),
            EngineEvent::Idle | EngineEvent::Snapshot(_) => {}
        }
    }

    fn shows_pictures(&self) -> bool {
        self.is_listened_to
    }

    fn wants_preview(&self) -> bool {
        self.desk.monitor.wants_preview()
    }

    fn can_replay(&self) -> bool {
        self.ledger.is_some()
    }

    fn prepare_commit(&self) -> Result<()> {
        self.ledger.as_ref().map_or(Ok(()), IngestLog::sync)
    }

    fn committed(&self, took: Duration) {
        self.desk.monitor.count(MetricEvent::Checkpoint { seconds: took.as_secs_f64() });
    }

    fn hears(&self, DiskStatus { trouble, skipped, removed }: DiskStatus) {
        self.desk.set_trouble(DaemonFault::Disk, trouble);
        (0..skipped).for_each(|_| self.desk.monitor.count(MetricEvent::ImageSkipped));
        (0..removed).for_each(|_| self.desk.monitor.count(MetricEvent::ImageRemoved));
    }
}
