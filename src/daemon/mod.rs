//! Follows a folder or a stream, night after night, until it is stopped.
//!
//! Each [`NightRun`] opens a folder at its checkpoint, runs the engine, and leaves a checkpoint. So a restart,
//! a reload, a new night and the end of a disk's trouble all take the same path.

mod calendar;
mod desk;
mod intake;
mod night;
mod sun;
mod supervisor;
mod vigil;
mod whereabouts;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use tracing::info;

use self::calendar::NightCalendar;
use self::desk::DaemonState;
use self::intake::LiveFeed;
use self::night::OpenNight;
use self::supervisor::Supervisor;
use self::vigil::NightRun;
use self::whereabouts::NightCursor;
use crate::backend::Device;
use crate::core::summary::RunSummary;
use crate::formats::video;
use crate::monitor::{DaemonActivity, DaemonFault, DaemonInfo, HttpServer, Monitor};
use crate::pipeline::{Plan, PlanError};
use crate::runner::Runner;
use crate::sinks::{LockedOutput, shortage};
use crate::sources::{Bookmark, redact};
use crate::store::folder::{self, CannotWrite, OutputFolder};

/// How long it sleeps at a time, when it has nothing to do.
const NAP: Duration = Duration::from_millis(200);
/// How long a disk that is too full even for the tables is left alone.
const DISK_RETRY: Duration = Duration::from_secs(2);

/// What the command line and the signals say.
pub struct DaemonOptions<'a> {
    /// Reads the pipeline anew.
    pub load: &'a (dyn Fn() -> Result<Plan, PlanError> + Sync),
    /// In place of the pipeline's.
    pub input: Option<&'a Path>,
    /// In place of the pipeline's.
    pub output: Option<&'a Path>,
    /// Where to serve the live page.
    pub listen: Option<SocketAddr>,
    /// Raised to stop.
    pub stop: Arc<AtomicBool>,
    /// Raised to read the pipeline again.
    pub reload: Arc<AtomicBool>,
}

impl DaemonOptions<'_> {
    /// Refuses an input that could never work with this plan. One that is merely absent is waited for.
    fn check(&self, plan: &Plan) -> Result<()> {
        let (input, output) = (plan.input(self.input)?, plan.output(self.output)?);
        if intake::url(input).is_some() {
            return video::ensure_available();
        }
        ensure!(
            !input.is_file(),
            "{} is one file; give the daemon its folder, or use `skysift run`",
            input.display()
        );
        folder::keep_apart(output, &[input.join("frame")])
    }
}

/// Runs until it is told to stop, and returns the counts of the last night, if there was one.
pub fn run(plan: Plan, device: &Device, orders: &DaemonOptions) -> Result<Option<RunSummary>> {
    orders.check(&plan)?;
    let root = OutputFolder::lock(plan.output(orders.output)?)?;
    let whereabouts = NightCursor::read(&root)?;
    let desk = DaemonState::new(plan, Monitor::new(), Arc::clone(&orders.stop));
    let _server =
        orders.listen.map(|address| HttpServer::start(address, desk.monitor.clone())).transpose()?;
    let (running, done) = crossbeam_channel::bounded(0);
    thread::scope(|scope| {
        let _running = running;
        let supervisor = Supervisor::new(orders, &desk);
        let thread = thread::Builder::new().name("supervisor".to_owned());
        thread.spawn_scoped(scope, move || supervisor.run(&done)).context("can't start a thread")?;
        Daemon { orders, device, desk: &desk, root, whereabouts, intake: None, proven: None, summary: None }
            .run()
    })
}

struct Daemon<'a> {
    orders: &'a DaemonOptions<'a>,
    device: &'a Device,
    desk: &'a DaemonState,
    root: OutputFolder,
    whereabouts: NightCursor,
    intake: Option<LiveFeed>,
    /// The last pipeline to have shown that it works, to go back to if its successor fails.
    proven: Option<Arc<Plan>>,
    summary: Option<RunSummary>,
}

impl Daemon<'_> {
    fn run(mut self) -> Result<Option<RunSummary>> {
        while !self.desk.is_stopping() {
            self.desk.beat();
            let plan = self.desk.wanted.lock().clone();
            match self.step(&plan) {
                Ok(()) => {}
                Err(cause) if self.desk.is_stopping() => return Err(cause),
                Err(cause) if is_out_of_room(&cause, self.root.path()) => {
                    self.desk.set_trouble(DaemonFault::Disk, Some(format!("{cause:#}")));
                    self.sleep(DISK_RETRY);
                }
                Err(cause) => match self.proven.take().filter(|proven| !Arc::ptr_eq(proven, &plan)) {
                    Some(proven) => {
                        self.desk.refuse_reload(&cause);
                        *self.desk.wanted.lock() = proven;
                    }
                    None => return Err(cause),
                },
            }
        }
        Ok(self.summary)
    }

    /// Rests, or waits a moment for a night's first frame, or keeps a vigil.
    fn step(&mut self, plan: &Arc<Plan>) -> Result<()> {
        let calendar = NightCalendar::new(&plan.daemon);
        if let Some(night) = self.whereabouts.open.clone() {
            return self.keep_vigil(plan, &night);
        }
        // A finished night stays on the page until the next begins.
        if self.summary.is_none() {
            self.desk.monitor.describe(self.about(plan, "")?);
        }
        self.look_at_disk();
        if calendar.is_day(Timestamp::now()) {
            self.rest(plan, &calendar);
            return Ok(());
        }
        self.desk.monitor.set_activity(DaemonActivity::Watching);
        let bookmark = self.whereabouts.bookmark.clone();
        let folder = if plan.daemon.nightly {
            let Some(first) = self.intake(plan, &bookmark)?.peek(0, NAP)? else { return Ok(()) };
            calendar.folder(first.origin.time.unwrap_or_else(Timestamp::now))
        } else {
            String::new()
        };
        self.whereabouts.move_to(
            &self.root,
            NightCursor { open: Some(OpenNight { folder, opened: Timestamp::now() }), bookmark },
        )
    }

    /// Until dusk, a reload or a stop. A camera is let go of, and files wait.
    fn rest(&mut self, plan: &Arc<Plan>, calendar: &NightCalendar) {
        (self.intake, *self.desk.feed.lock()) = (None, None);
        let until = calendar.dusk(Timestamp::now());
        self.desk.monitor.set_activity(DaemonActivity::Resting { until });
        info!(
            "resting while the Sun is up{}",
            until.map_or(String::new(), |dusk| format!(", until {dusk:.0}"))
        );
        while calendar.is_day(Timestamp::now())
            && Arc::ptr_eq(plan, &self.desk.wanted.lock())
            && !self.desk.is_stopping()
        {
            self.sleep(NAP);
            self.look_at_disk();
        }
    }

    /// Between nights. During one, the output does it.
    fn look_at_disk(&self) {
        self.desk.set_trouble(DaemonFault::Disk, shortage(self.root.path()));
    }

    fn keep_vigil(&mut self, plan: &Arc<Plan>, night: &OpenNight) -> Result<()> {
        let name = &night.folder;
        let folder =
            if name.is_empty() { self.root.clone() } else { OutputFolder::lock(&self.root.path_of(name))? };
        let about = self.about(plan, name)?;
        let contents = plan.contents(&about.device)?;
        let booking = LockedOutput::for_daemon(folder.clone(), &contents, &about.input)?;
        let mut runner = Runner::for_daemon(plan, self.device, booking, &self.whereabouts.bookmark)?;
        runner.output().leave_unattended(self.root.path(), plan.daemon.quota.map(|quota| quota.as_u64()));

        let (desk, is_listened_to, progress) = (self.desk, self.orders.listen.is_some(), runner.progress());
        let tracks = progress.summary.tracks.or(contents.tracks.then_some(0));
        desk.monitor.resume(&RunSummary { tracks, ..progress.summary.clone() });
        desk.monitor.describe(about.clone());
        desk.monitor.set_activity(DaemonActivity::Watching);
        info!(
            "following {} into {}, from frame {}",
            about.input,
            folder.path().display(),
            progress.summary.frames()
        );
        let intake = self.intake(plan, &progress.bookmark)?;
        let vigil = NightRun::new(desk, plan, intake.ledger.clone(), is_listened_to);
        let (kept, bookmark) = (vigil.keep(runner, intake, night), intake.bookmark().clone());
        if kept.is_ok() || vigil.has_proved_itself() {
            self.proven = Some(Arc::clone(plan));
        }
        let summary = kept?;

        if !summary.interrupted {
            info!("the night in {} is finished", folder.path().display());
            self.whereabouts.move_to(&self.root, NightCursor { open: None, bookmark })?;
        }
        self.summary = Some(summary);
        Ok(())
    }

    /// The feed at this bookmark. One that is there already stays open, so that a camera loses no frame.
    fn intake(&mut self, plan: &Plan, bookmark: &Bookmark) -> Result<&mut LiveFeed> {
        let input = plan.input(self.orders.input)?;
        let intake = match self.intake.take().filter(|open| open.is(input, &plan.source, bookmark)) {
            Some(open) => open,
            None => LiveFeed::open(input, &plan.source, self.root.path(), bookmark, self.device)?,
        };
        *self.desk.feed.lock() = Some(intake.status.clone());
        Ok(self.intake.insert(intake))
    }

    fn about(&self, plan: &Plan, night: &str) -> Result<DaemonInfo> {
        Ok(DaemonInfo {
            pipeline: plan.name.clone(),
            device: self.device.to_string(),
            input: redact(&plan.input(self.orders.input)?.to_string_lossy()),
            output: self.root.path().display().to_string(),
            night: (!night.is_empty()).then(|| night.to_owned()),
        })
    }

    fn sleep(&self, duration: Duration) {
        let started = Instant::now();
        while started.elapsed() < duration && !self.desk.is_stopping() {
            thread::sleep(NAP);
            self.desk.beat();
        }
    }
}

fn is_out_of_room(cause: &anyhow::Error, folder: &Path) -> bool {
    // FFmpeg has errors of its own.
    if cause.is::<CannotWrite>() && shortage(folder).is_some() {
        return true;
    }
    let mut kinds = cause.chain().filter_map(|link| link.downcast_ref::<io::Error>()).map(io::Error::kind);
    kinds.any(|kind| {
        matches!(kind, ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge)
    })
}
