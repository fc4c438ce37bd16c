//! How the daemon stands now: small enough to copy for each request.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use serde::Serialize;

use super::cadence::FrameRateEstimator;
use super::{DaemonActivity, DaemonFault, DaemonInfo, MetricEvent};
use crate::core::frame::{Detection, FrameRecord, FrameStatus, SkyConditions};
use crate::core::summary::RunSummary;

#[derive(Clone)]
pub struct DaemonStatus {
    pub about: DaemonInfo,
    pub started: Timestamp,
    pub activity: DaemonActivity,
    /// Each with its cause.
    pub troubles: BTreeMap<DaemonFault, String>,
    pub summary: RunSummary,
    pub tally: DaemonCounters,
    pub cadence: FrameRateEstimator,
    pub latest: Option<Arc<LatestFrame>>,
    /// The status of the latest frame that was not dropped, and how many in a row have had it.
    pub run: Option<(FrameStatus, u64)>,
}

impl Default for DaemonStatus {
    fn default() -> Self {
        Self {
            about: DaemonInfo::default(),
            started: Timestamp::now(),
            activity: DaemonActivity::default(),
            troubles: BTreeMap::new(),
            summary: RunSummary::default(),
            tally: DaemonCounters::default(),
            cadence: FrameRateEstimator::starting(Instant::now()),
            latest: None,
            run: None,
        }
    }
}

impl DaemonStatus {
    pub fn frame(&mut self, record: &FrameRecord, latest: Arc<LatestFrame>, now: Instant) {
        self.summary.count(record);
        self.cadence.frame(&record.origin, now);
        self.latest = Some(latest);
        self.run = match self.run {
            run if record.status == FrameStatus::Dropped => run,
            Some((status, length)) if status == record.status => Some((status, length + 1)),
            _ => Some((record.status, 1)),
        };
    }

    pub fn set_activity(&mut self, activity: DaemonActivity, now: Instant) {
        if activity == DaemonActivity::Watching && self.activity != activity {
            // A day's rest is no silence of the camera's, and this morning's cloud is no news.
            (self.cadence, self.run) = (FrameRateEstimator::starting(now), None);
        }
        self.activity = activity;
    }

    /// The gravest trouble that fails the health check.
    pub fn illness(&self) -> Option<(DaemonFault, &str)> {
        self.troubles.iter().map(|(&trouble, cause)| (trouble, &**cause)).find(|(kind, _)| kind.is_illness())
    }
}

/// What is counted besides frames and tracks, since the process started.
#[derive(Clone, Copy, Default, Serialize)]
pub struct DaemonCounters {
    pub checkpoints: u64,
    pub checkpoint_seconds: f64,
    pub reloads: u64,
    pub refused_reloads: u64,
    pub images_skipped: u64,
    pub images_removed: u64,
    pub reconnections: u64,
    pub waiting_files: u64,
}

impl DaemonCounters {
    pub fn count(&mut self, happening: MetricEvent) {
        match happening {
            MetricEvent::Checkpoint { seconds } => {
                self.checkpoints += 1;
                self.checkpoint_seconds += seconds;
            }
            MetricEvent::Reload => self.reloads += 1,
            MetricEvent::RefusedReload => self.refused_reloads += 1,
            MetricEvent::ImageSkipped => self.images_skipped += 1,
            MetricEvent::ImageRemoved => self.images_removed += 1,
        }
    }
}

/// A record without its pixels.
pub struct LatestFrame {
    pub frame: u64,
    pub sequence: u32,
    pub source: String,
    pub time: Option<Timestamp>,
    pub processed: Timestamp,
    pub status: FrameStatus,
    /// `dx` and `dy`.
    pub shift: Option<[f64; 2]>,
    pub conditions: Option<SkyConditions>,
    pub detections: Option<Vec<Detection>>,
}

impl LatestFrame {
    pub fn of(record: &FrameRecord) -> Self {
        Self {
            frame: record.origin.index,
            sequence: record.sequence,
            source: record.origin.source.clone(),
            time: record.origin.time,
            processed: Timestamp::now(),
            status: record.status,
            shift: record.pose.map(|pose| [pose.dx, pose.dy]),
            conditions: record.conditions,
            detections: record.detections.clone(),
        }
    }
}
