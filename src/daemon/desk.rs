//! What the daemon's threads share.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use tracing::{info, warn};

use crate::core::frame::Shape;
use crate::monitor::{DaemonFault, MetricEvent, Monitor};
use crate::pipeline::Plan;
use crate::sources::FeedStatusHandle;

pub struct DaemonState {
    pub monitor: Monitor,
    /// The pipeline that should be running.
    pub wanted: Mutex<Arc<Plan>>,
    /// That of the latest frames, which a new pipeline must fit.
    pub shape: Mutex<Option<Shape>>,
    pub feed: Mutex<Option<FeedStatusHandle>>,
    stop: Arc<AtomicBool>,
    pulse: AtomicU64,
    troubles: Mutex<BTreeSet<DaemonFault>>,
}

impl DaemonState {
    pub fn new(plan: Plan, monitor: Monitor, stop: Arc<AtomicBool>) -> Self {
        let (shape, feed, pulse, troubles) = Default::default();
        Self { monitor, wanted: Mutex::new(plan.into()), shape, feed, stop, pulse, troubles }
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    /// Says that the pipeline has moved, or has found nothing to do.
    pub fn beat(&self) {
        self.pulse.fetch_add(1, Ordering::Relaxed);
    }

    /// The number of beats so far.
    pub fn pulse(&self) -> u64 {
        self.pulse.load(Ordering::Relaxed)
    }

    /// Shows a trouble or its end, and logs the change.
    pub fn set_trouble(&self, trouble: DaemonFault, cause: Option<String>) {
        let mut troubles = self.troubles.lock();
        match &cause {
            Some(cause) if troubles.insert(trouble) => warn!("{cause}"),
            None if troubles.remove(&trouble) => info!("the {} trouble is over", trouble.as_str()),
            _ => {}
        }
        self.monitor.set_trouble(trouble, cause);
    }

    pub fn refuse_reload(&self, cause: &anyhow::Error) {
        let message = format!("the new pipeline is refused, and the old one keeps running: {cause:#}");
        tracing::error!("{message}");
        self.monitor.count(MetricEvent::RefusedReload);
        self.monitor.set_trouble(DaemonFault::Pipeline, Some(message));
    }
}
