//! How the daemon stands now: small enough to copy for each request.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use serde::Serialize;

use super::cadence::Cadence;
use super::{About, Activity, Happening, Trouble};
use crate::frame::{Conditions, Detection, Record, Status};
use crate::sinks::Summary;

#[derive(Clone)]
pub struct State {
    pub about: About,
    pub started: Timestamp,
    pub activity: Activity,
    /// Each with its cause.
    pub troubles: BTreeMap<Trouble, String>,
    pub summary: Summary,
    pub tally: Tally,
    pub cadence: Cadence,
    pub latest: Option<Arc<Latest>>,
    /// The status of the latest frame that was not dropped, and how many in a row have had it.
    pub run: Option<(Status, u64)>,
}

impl Default for State {
    fn default() -> Self {
        Self {
            about: About::default(),
            started: Timestamp::now(),
            activity: Activity::default(),
            troubles: BTreeMap::new(),
            summary: Summary::default(),
            tally: Tally::default(),
            cadence: Cadence::starting(Instant::now()),
            latest: None,
            run: None,
        }
    }
}

impl State {
    pub fn frame(&mut self, record: &Record, latest: Arc<Latest>, now: Instant) {
        self.summary.count(record);
        self.cadence.frame(&record.origin, now);
        self.latest = Some(latest);
        self.run = match self.run {
            run if record.status == Status::Dropped => run,
            Some((status, length)) if status == record.status => Some((status, length + 1)),
            _ => Some((record.status, 1)),
        };
    }

    pub fn set_activity(&mut self, activity: Activity, now: Instant) {
        if activity == Activity::Watching && self.activity != activity {
            // A day's rest is no silence of the camera's, and this morning's cloud is no news.
            (self.cadence, self.run) = (Cadence::starting(now), None);
        }
        self.activity = activity;
    }

    /// The gravest trouble that fails the health check.
    pub fn illness(&self) -> Option<(Trouble, &str)> {
        self.troubles.iter().map(|(&trouble, cause)| (trouble, &**cause)).find(|(kind, _)| kind.is_illness())
    }
}

/// What is counted besides frames and tracks, since the process started.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Tally {
    pub checkpoints: u64,
    pub checkpoint_seconds: f64,
    pub reloads: u64,
    pub refused_reloads: u64,
    pub images_skipped: u64,
    pub images_removed: u64,
    pub reconnections: u64,
    pub waiting_files: u64,
}

impl Tally {
    pub fn count(&mut self, happening: Happening) {
        match happening {
            Happening::Checkpoint { seconds } => {
                self.checkpoints += 1;
                self.checkpoint_seconds += seconds;
            }
            Happening::Reload => self.reloads += 1,
            Happening::RefusedReload => self.refused_reloads += 1,
            Happening::ImageSkipped => self.images_skipped += 1,
            Happening::ImageRemoved => self.images_removed += 1,
        }
    }
}

/// A record without its pixels.
pub struct Latest {
    pub frame: u64,
    pub sequence: u32,
    pub source: String,
    pub time: Option<Timestamp>,
    pub processed: Timestamp,
    pub status: Status,
    /// `dx` and `dy`.
    pub shift: Option<[f64; 2]>,
    pub conditions: Option<Conditions>,
    pub detections: Option<Vec<Detection>>,
}

impl Latest {
    pub fn of(record: &Record) -> Self {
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
