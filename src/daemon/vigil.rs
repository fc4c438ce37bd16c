//! One run of the engine: one pipeline on one night's frames, until either changes or the daemon stops.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::calendar::Calendar;
use super::desk::Desk;
use super::intake::Intake;
use super::night::{Frames, Night};
use crate::engine::{Event, Stop};
use crate::frame::Status;
use crate::monitor::{Happening, Trouble};
use crate::pipeline::Plan;
use crate::runner::{Attendant, Runner};
use crate::sinks::{Housekeeping, Summary};
use crate::sources::Ledger;

/// By this many searched frames, every stage has been at work.
const PROOF: u64 = 64;

/// Looks after the run.
pub struct Vigil<'a> {
    desk: &'a Desk,
    plan: &'a Arc<Plan>,
    ledger: Option<Ledger>,
    is_listened_to: bool,
    night_is_over: AtomicBool,
    searched: AtomicU64,
}

impl<'a> Vigil<'a> {
    pub fn new(desk: &'a Desk, plan: &'a Arc<Plan>, ledger: Option<Ledger>, is_listened_to: bool) -> Self {
        Self { desk, plan, ledger, is_listened_to, night_is_over: false.into(), searched: 0.into() }
    }

    /// Runs on the frames of a night. Unless the summary is `interrupted`, that night is finished.
    pub fn keep(&self, runner: Runner, intake: &mut Intake, night: &Night) -> Result<Summary> {
        let progress = runner.progress();
        let mut frames = Frames {
            earlier: progress.bookmark.frames().saturating_sub(progress.summary.frames()),
            intake,
            monitor: &self.desk.monitor,
            calendar: Calendar::new(&self.plan.daemon),
            night,
            started: Instant::now(),
            last_frame: Instant::now(),
            is_over: &self.night_is_over,
        };
        let mut ended = runner.run(&mut frames, self)?;
        ended.summary.interrupted =
            ended.stopped != Some(Stop::Close) || !self.night_is_over.load(Ordering::Relaxed);
        ended.finish()
    }

    /// Whether the pipeline has shown that it works, so that a failure is not its fault.
    pub fn has_proved_itself(&self) -> bool {
        self.searched.load(Ordering::Relaxed) >= PROOF
    }
}

impl Attendant for Vigil<'_> {
    fn stop(&self) -> Option<Stop> {
        if self.night_is_over.load(Ordering::Relaxed) || !Arc::ptr_eq(self.plan, &self.desk.wanted.lock()) {
            return Some(Stop::Close);
        }
        self.desk.is_stopping().then(|| if self.can_replay() { Stop::Pause } else { Stop::Close })
    }

    fn sees(&self, event: &Event) {
        self.desk.beat();
        match event {
            Event::Frame(record) => {
                self.desk.monitor.frame(record);
                self.searched.fetch_add((record.status == Status::Ok).into(), Ordering::Relaxed);
                if let Some(layout) = record.layout {
                    *self.desk.shape.lock() = Some(layout.input);
                }
            }
            Event::Track(track) => self.desk.monitor.track(track),
            Event::Idle | Event::Snapshot(_) => {}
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
        self.ledger.as_ref().map_or(Ok(()), Ledger::sync)
    }

    fn committed(&self, took: Duration) {
        self.desk.monitor.count(Happening::Checkpoint { seconds: took.as_secs_f64() });
    }

    fn hears(&self, Housekeeping { trouble, skipped, removed }: Housekeeping) {
        self.desk.set_trouble(Trouble::Disk, trouble);
        (0..skipped).for_each(|_| self.desk.monitor.count(Happening::ImageSkipped));
        (0..removed).for_each(|_| self.desk.monitor.count(Happening::ImageRemoved));
    }
}
