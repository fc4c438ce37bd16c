//! The thread beside the pipeline: it answers SIGHUP, and tells systemd and the monitor how things stand.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use sd_notify::NotifyState;
use tracing::{debug, info};

use super::state::SharedDaemonState;
use crate::monitor::{DaemonActivity, DaemonFault, MetricEvent};
use crate::pipeline::Plan;

const TICK: Duration = Duration::from_millis(200);
/// A pipeline that has not moved for this long is reported as stalled.
const STALL_TIME: Duration = Duration::from_secs(120);

pub struct Supervisor<'a> {
    state: &'a SharedDaemonState<'a>,
    /// The pipeline that was last asked for, with its fingerprint of that time.
    loaded: (Arc<Plan>, Option<String>),
    /// The latest count of heartbeats, and when it was first seen.
    heartbeats: (u64, Instant),
    status: String,
    has_notified_stopping: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(state: &'a SharedDaemonState<'a>) -> Self {
        let loaded = fingerprinted(state.wanted_plan.lock().clone());
        let heartbeats = (0, Instant::now());
        Self { state, loaded, heartbeats, status: String::new(), has_notified_stopping: false }
    }

    /// Runs until the other end of `done` is dropped.
    pub fn run(mut self, done: &Receiver<()>) {
        notify(&[NotifyState::Ready]);
        while done.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            if self.state.is_stopping() {
                self.notify_stopping();
            } else if self.state.options.reload.swap(false, Ordering::Relaxed) {
                self.reload();
            }
            self.check_heartbeat();
            self.report_status();
        }
        self.notify_stopping();
    }

    fn notify_stopping(&mut self) {
        self.state.monitor.set_activity(DaemonActivity::Stopping);
        if !std::mem::replace(&mut self.has_notified_stopping, true) {
            notify(&[NotifyState::Stopping]);
        }
    }

    fn reload(&mut self) {
        let reloading = [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now());
        notify(&Vec::from_iter(reloading));
        match self.load() {
            Ok(plan) => self.switch_to(plan),
            Err(cause) => self.state.refuse_reload(&cause),
        }
        notify(&[NotifyState::Ready]);
    }

    fn load(&self) -> Result<Plan> {
        let (plan, running) = ((self.state.options.load)()?, &self.loaded.0);
        self.state.options.check(&plan)?;
        let output = self.state.options.output;
        ensure!(plan.output(output)? == running.output(output)?, "another output folder takes a restart");
        self.state.shape.lock().map(|shape| plan.layouts(shape)).transpose()?;
        Ok(plan)
    }

    fn switch_to(&mut self, plan: Plan) {
        self.state.monitor.set_fault(DaemonFault::Pipeline, None);
        self.state.monitor.count(MetricEvent::Reload);
        let (new, mut wanted_plan) = (fingerprinted(plan.into()), self.state.wanted_plan.lock());
        let settings = |(plan, fingerprint): &(Arc<Plan>, Option<String>)| {
            let Plan { source, output, daemon, sinks, .. } = Plan::clone(plan);
            (source, output, daemon, sinks, fingerprint.clone())
        };
        if Arc::ptr_eq(&wanted_plan, &self.loaded.0) && settings(&new) == settings(&self.loaded) {
            info!("reloaded the pipeline, which has not changed");
            return;
        }
        info!("reloaded the pipeline; a new sequence starts");
        *wanted_plan = Arc::clone(&new.0);
        self.loaded = new;
    }

    /// The watchdog is fed only when the pipeline has moved, so that one that hangs is restarted.
    fn check_heartbeat(&mut self) {
        let heartbeats = self.state.heartbeats.load(Ordering::Relaxed);
        if heartbeats != self.heartbeats.0 {
            self.heartbeats = (heartbeats, Instant::now());
            if sd_notify::watchdog_enabled().is_some() {
                notify(&[NotifyState::Watchdog]);
            }
        }
        let stalled = self.heartbeats.1.elapsed() > STALL_TIME;
        let cause = || format!("the pipeline has not moved for {} s", self.heartbeats.1.elapsed().as_secs());
        self.state.set_fault(DaemonFault::Stalled, stalled.then(cause));
    }

    fn report_status(&mut self) {
        let monitor = &self.state.monitor;
        let feed = self.state.feed_status.lock().as_ref().map(|feed| feed.get());
        feed.iter().for_each(|feed| monitor.set_source(feed.reconnections, feed.waiting));
        // The feed logs its own faults.
        let fault = feed.and_then(|feed| if feed.connected { feed.camera_fault } else { feed.last_error });
        monitor.set_fault(DaemonFault::Source, fault);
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
