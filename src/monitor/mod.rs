//! What the daemon shows of itself: a live page, a health check, metrics and JSON.
//!
//! The daemon tells a [`Monitor`] what happens, and a [`HttpServer`] answers from it. A request copies what
//! it needs and lets go of the locks before it formats or sends anything, so no client delays a frame.

mod api;
mod cadence;
mod condition;
mod history;
mod http;
mod metrics;
mod previews;
mod routes;
mod server;
mod state;
mod tracks;

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

use self::condition::StatusHeadline;
use self::history::NightHistory;
use self::previews::PreviewRenderer;
pub use self::server::{HttpServer, parse_address};
use self::state::{DaemonStatus, LatestFrame};
use self::tracks::RecentTracks;
use crate::core::frame::{FrameRecord, Track};
use crate::core::summary::RunSummary;

/// What the daemon is working on. Every client can read it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct DaemonInfo {
    /// The pipeline's name.
    pub pipeline: String,
    /// What does the work.
    pub device: String,
    /// The folder or stream, with no password in it.
    pub input: String,
    /// The output folder.
    pub output: String,
    /// The night's name, when each has a folder of its own.
    pub night: Option<String>,
}

/// What the daemon means to be doing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DaemonActivity {
    /// Opening the device and the checkpoint.
    #[default]
    Starting,
    /// Taking frames as they come.
    Watching,
    /// Waiting for the dark.
    Resting {
        /// When that will be, if it is known.
        until: Option<Timestamp>,
    },
    /// Draining, and writing the open tracks.
    Stopping,
}

/// Something that is wrong until it is cleared, the gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DaemonFault {
    /// Frames wait, and the pipeline does not move.
    Stalled,
    /// The output can't be written.
    Disk,
    /// The input can't be read.
    Source,
    /// A reload was refused, and the old pipeline runs on.
    Pipeline,
}

impl DaemonFault {
    const ALL: [Self; 4] = [Self::Stalled, Self::Disk, Self::Source, Self::Pipeline];

    /// Its name in logs, JSON and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stalled => "stalled",
            Self::Disk => "disk",
            Self::Source => "source",
            Self::Pipeline => "pipeline",
        }
    }

    /// Whether it fails the health check.
    fn is_illness(self) -> bool {
        self != Self::Pipeline
    }
}

/// Something that is counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MetricEvent {
    /// A checkpoint was written.
    Checkpoint {
        /// How long that took.
        seconds: f64,
    },
    /// A new pipeline was taken up.
    Reload,
    /// A bad pipeline was not.
    RefusedReload,
    /// An image was not written, for want of room.
    ImageSkipped,
    /// An old image was removed, to keep within the quota.
    ImageRemoved,
}

/// The daemon's recent past, in bounded memory. Clones share it.
#[derive(Clone, Default)]
pub struct Monitor(Arc<MonitorData>);

#[derive(Default)]
struct MonitorData {
    state: Mutex<DaemonStatus>,
    history: Mutex<NightHistory>,
    tracks: Mutex<RecentTracks>,
    previews: PreviewRenderer,
}

impl Monitor {
    /// A monitor of a daemon that is starting.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says what the daemon works on. A new night starts with empty plots and no tracks.
    pub fn describe(&self, about: DaemonInfo) {
        let night = about.night.clone();
        let before = std::mem::replace(&mut self.0.state.lock().about, about);
        if before.night != night {
            *self.0.history.lock() = NightHistory::default();
            self.0.tracks.lock().clear();
        }
    }

    /// Counts on from these frames, detections and tracks.
    pub fn resume(&self, so_far: &RunSummary) {
        self.0.state.lock().summary = so_far.clone();
    }

    /// Takes note that the camera has delivered a frame, whose record may be some frames off.
    pub fn arrival(&self) {
        self.0.state.lock().cadence.arrival(Instant::now());
    }

    /// Takes note of a frame, and makes a preview of it if it has its raw pixels.
    pub fn frame(&self, record: &FrameRecord) {
        let (now, latest) = (Instant::now(), Arc::new(LatestFrame::of(record)));
        let view = self.0.tracks.lock().frame(record);
        self.0.previews.offer(record, view, now);
        self.0.history.lock().add(record, now);
        self.0.state.lock().frame(record, latest, now);
    }

    /// Takes note of a closed track, after the frames that it lies in.
    pub fn track(&self, track: &Track) {
        self.0.tracks.lock().add(track);
        *self.0.state.lock().summary.tracks.get_or_insert(0) += 1;
    }

    /// Whether the next frame's record should have its `raw` and its `image`. Never without a [`HttpServer`].
    pub fn wants_preview(&self) -> bool {
        self.0.previews.is_due(Instant::now())
    }

    /// Says what the daemon means to be doing.
    pub fn set_activity(&self, activity: DaemonActivity) {
        self.0.state.lock().set_activity(activity, Instant::now());
    }

    /// Reports a trouble with its cause, or with `None` that it is over.
    pub fn set_trouble(&self, trouble: DaemonFault, cause: Option<String>) {
        let troubles = &mut self.0.state.lock().troubles;
        match cause {
            Some(cause) => troubles.insert(trouble, cause),
            None => troubles.remove(&trouble),
        };
    }

    /// Counts one more.
    pub fn count(&self, happening: MetricEvent) {
        self.0.state.lock().tally.count(happening);
    }

    /// Says how often the source has reconnected so far, and how many files wait their turn.
    pub fn set_source(&self, reconnections: u64, waiting_files: u64) {
        let tally = &mut self.0.state.lock().tally;
        (tally.reconnections, tally.waiting_files) = (reconnections, waiting_files);
    }

    /// How things stand, in one line.
    pub fn headline(&self) -> String {
        let state = self.state();
        StatusHeadline::of(&state, Instant::now()).headline(&state.summary)
    }

    fn state(&self) -> DaemonStatus {
        self.0.state.lock().clone()
    }
}

#[cfg(test)]
mod tests;
