//! One run of the engine: one pipeline on one night's frames, until either changes or the daemon stops.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::calendar::Calendar;
use super::desk::Desk;
use super::intake::Intake;
use crate::engine::{Event, Stop};
use crate::monitor::{Happening, Monitor, Trouble};
use crate::pipeline::Plan;
use crate::runner::{Attendant, Runner};
use crate::sinks::{Housekeeping, Summary};
use crate::sources::{Feed, Ledger, Next};

/// Looks after the run.
pub struct Vigil<'a> {
    desk: &'a Desk,
    plan: &'a Arc<Plan>,
    ledger: Option<Ledger>,
    is_listened_to: bool,
    night_is_over: AtomicBool,
}

impl<'a> Vigil<'a> {
    pub fn new(desk: &'a Desk, plan: &'a Arc<Plan>, ledger: Option<Ledger>, is_listened_to: bool) -> Self {
        Self { desk, plan, ledger, is_listened_to, night_is_over: false.into() }
    }

    /// Runs on the frames that belong in `folder`. Unless the summary is `interrupted`, that night is finished.
    pub fn keep(&self, runner: Runner, intake: &mut Intake, folder: &str) -> Result<Summary> {
        let progress = runner.progress();
        let mut frames = NightFrames {
            earlier: progress.bookmark.frames().saturating_sub(progress.summary.frames()),
            intake,
            monitor: &self.desk.monitor,
            calendar: Calendar::new(&self.plan.daemon),
            folder,
            opened: Timestamp::now(),
            is_over: &self.night_is_over,
        };
        let mut ended = runner.run(&mut frames, self)?;
        ended.summary.interrupted =
            ended.stopped != Some(Stop::Close) || !self.night_is_over.load(Ordering::Relaxed);
        ended.finish()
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

/// The frames of one night, numbered from 0. The first that lies beyond it stays in the intake.
struct NightFrames<'a> {
    intake: &'a mut Intake,
    monitor: &'a Monitor,
    calendar: Calendar<'a>,
    folder: &'a str,
    opened: Timestamp,
    /// How many frames went to other folders.
    earlier: u64,
    is_over: &'a AtomicBool,
}

impl Feed for NightFrames<'_> {
    fn next(&mut self, patience: Duration) -> Result<Next> {
        let next = self.intake.peek(patience)?.map(|arrival| &arrival.origin);
        // A feed that was given no time may well have more.
        if next.is_none() && patience.is_zero() {
            return Ok(Next::Idle);
        }
        if self.calendar.is_over(self.folder, self.opened, Timestamp::now(), next) {
            self.is_over.store(true, Ordering::Relaxed);
            return Ok(Next::Idle);
        }
        Ok(self.intake.take().map_or(Next::Idle, |mut arrival| {
            self.monitor.arrival();
            arrival.origin.index -= self.earlier;
            Next::Frame(arrival)
        }))
    }
}
