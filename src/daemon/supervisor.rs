//! The thread beside the pipeline: it answers SIGHUP, and tells systemd and the monitor how things stand.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use sd_notify::NotifyState;
use tracing::{debug, info};

use super::DaemonOptions;
use super::desk::DaemonState;
use crate::monitor::{DaemonActivity, DaemonFault, MetricEvent};
use crate::pipeline::Plan;

const TICK: Duration = Duration::from_millis(200);
/// A pipeline that has not moved for this long is reported as stalled.
const STALL: Duration = Duration::from_secs(120);

pub struct Supervisor<'a> {
    orders: &'a DaemonOptions<'a>,
    desk: &'a DaemonState,
    /// The pipeline that was last wanted, with its fingerprint of that time.
    known: (Arc<Plan>, Option<String>),
    /// The latest pulse, and when it was first seen.
    pulse: (u64, Instant),
    status: String,
    has_said_stopping: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(orders: &'a DaemonOptions, desk: &'a DaemonState) -> Self {
        let known = fingerprinted(desk.wanted.lock().clone());
        Self {
            orders,
            desk,
            known,
            pulse: (0, Instant::now()),
            status: String::new(),
            has_said_stopping: false,
        }
    }

    /// Runs until the other end of `done` is dropped.
    pub fn run(mut self, done: &Receiver<()>) {
        notify(&[NotifyState::Ready]);
        while done.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            if self.desk.is_stopping() {
                self.say_stopping();
            } else if self.orders.reload.swap(false, Ordering::Relaxed) {
                self.reload();
            }
            self.take_pulse();
            self.report();
        }
        self.say_stopping();
    }

    fn say_stopping(&mut self) {
        self.desk.monitor.set_activity(DaemonActivity::Stopping);
        if !std::mem::replace(&mut self.has_said_stopping, true) {
            notify(&[NotifyState::Stopping]);
        }
    }

    fn reload(&mut self) {
        notify(&Vec::from_iter(
            [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()),
        ));
        match self.load() {
            Ok(plan) => self.adopt(plan),
            Err(cause) => self.desk.refuse_reload(&cause),
        }
        notify(&[NotifyState::Ready]);
    }

    fn load(&self) -> Result<Plan> {
        let (plan, running) = ((self.orders.load)()?, &self.known.0);
        self.orders.check(&plan)?;
        let output = self.orders.output;
        ensure!(plan.output(output)? == running.output(output)?, "another output folder takes a restart");
        self.desk.shape.lock().map(|shape| plan.layouts(shape)).transpose()?;
        Ok(plan)
    }

    fn adopt(&mut self, plan: Plan) {
        self.desk.monitor.set_trouble(DaemonFault::Pipeline, None);
        self.desk.monitor.count(MetricEvent::Reload);
        let (new, mut wanted) = (fingerprinted(plan.into()), self.desk.wanted.lock());
        let settings = |(plan, fingerprint): &(Arc<Plan>, Option<String>)| {
            let Plan { source, output, daemon, sinks, .. } = Plan::clone(plan);
            (source, output, daemon, sinks, fingerprint.clone())
        };
        if Arc::ptr_eq(&wanted, &self.known.0) && settings(&new) == settings(&self.known) {
            info!("reloaded the pipeline, which has not changed");
            return;
        }
        info!("reloaded the pipeline; a new sequence starts");
        *wanted = Arc::clone(&new.0);
        self.known = new;
    }

    /// The watchdog is fed only when the pipeline has moved, so that one that hangs is restarted.
    fn take_pulse(&mut self) {
        let pulse = self.desk.pulse();
        if pulse != self.pulse.0 {
            self.pulse = (pulse, Instant::now());
            if sd_notify::watchdog_enabled().is_some() {
                notify(&[NotifyState::Watchdog]);
            }
        }
        let stalled = self.pulse.1.elapsed() > STALL;
        let cause = || format!("the pipeline has not moved for {} s", self.pulse.1.elapsed().as_secs());
        self.desk.set_trouble(DaemonFault::Stalled, stalled.then(cause));
    }

    fn report(&mut self) {
        let monitor = &self.desk.monitor;
        let feed = self.desk.feed.lock().as_ref().map(|feed| feed.get());
        feed.iter().for_each(|feed| monitor.set_source(feed.reconnections, feed.waiting));
        // The feed logs its own troubles.
        monitor.set_trouble(
            DaemonFault::Source,
            feed.filter(|feed| !feed.connected).and_then(|feed| feed.last_error),
        );
        let status = monitor.headline();
        if status != self.status {
            notify(&[NotifyState::Status(&status)]);
            self.status = status;
        }
    }
}

fn fingerprinted(plan: Arc<Plan>) -> (Arc<Plan>, Option<String>) {
    let fingerprint = plan.fingerprint().ok();
    (plan, fingerprint)
}

/// Does nothing outside systemd.
fn notify(states: &[NotifyState]) {
    sd_notify::notify(states).unwrap_or_else(|error| debug!("can't notify systemd: {error}"));
}
