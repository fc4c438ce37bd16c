//! The daemon's status: what it is doing, what is wrong, and what it has counted.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use serde::Serialize;

use super::frame_rate::FrameRateEstimator;
use crate::core::frame::{FrameRecord, FrameStatus};
use crate::core::summary::RunSummary;
use crate::sources::FrameDropReason;

/// With this many frames in a row left out, the daemon is not doing its work.
const MAX_LEFT_OUT: u64 = 5;

/// What the daemon is working on. Every client can read it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct DaemonInfo {
    /// The pipeline's name.
    pub pipeline: String,
    /// The CPU or GPU that processes the pixels.
    pub device: String,
    /// The folder or stream, with no password in it.
    pub input: String,
    /// The output folder.
    pub output: String,
    /// The night's name, when each has a folder of its own.
    pub night: Option<String>,
    /// Where the night's report is, once it has one.
    #[serde(skip)]
    pub report: PathBuf,
}

/// What the daemon is doing, faults aside.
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

/// Something that is wrong until it is cleared, the most serious first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DaemonFault {
    /// Frames wait, and the pipeline does not move.
    Stalled,
    /// The output can't be written.
    Disk,
    /// The input can't be read.
    Source,
    /// The latest frames have all been dropped or unreadable.
    Frames,
    /// A reload was refused, and the old pipeline runs on.
    Pipeline,
}

impl DaemonFault {
    pub(super) const ALL: [Self; 5] = [Self::Stalled, Self::Disk, Self::Source, Self::Frames, Self::Pipeline];

    /// Its name in logs, JSON and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stalled => "stalled",
            Self::Disk => "disk",
            Self::Source => "source",
            Self::Frames => "frames",
            Self::Pipeline => "pipeline",
        }
    }

    /// Its description for people.
    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Stalled => "The pipeline has stalled",
            Self::Disk => "The output can't be written",
            Self::Source => "The input can't be read",
            Self::Frames => "Every frame is left out",
            Self::Pipeline => "The new pipeline was refused",
        }
    }
}

/// An event that the metrics count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MetricEvent {
    /// A checkpoint was written.
    Checkpoint {
        /// How long that took.
        seconds: f64,
    },
    /// A new pipeline was loaded.
    Reload,
    /// A new pipeline was refused.
    RefusedReload,
    /// An image was not written, for want of room.
    ImageSkipped,
    /// An old image was removed, to keep within the quota.
    ImageRemoved,
}

/// How the daemon stands now. It is small enough to copy for each request.
#[derive(Clone)]
pub struct DaemonStatus {
    pub info: DaemonInfo,
    pub started: Timestamp,
    pub activity: DaemonActivity,
    /// Each with its cause.
    pub faults: BTreeMap<DaemonFault, String>,
    pub summary: RunSummary,
    pub counters: DaemonCounters,
    pub frame_rate: FrameRateEstimator,
    pub latest: Option<Arc<ProcessedFrame>>,
    /// The latest frames that are alike, drops aside.
    spell: Option<FrameSpell>,
    /// How many frames in a row have been dropped or unreadable.
    left_out: u64,
}

impl Default for DaemonStatus {
    fn default() -> Self {
        Self {
            info: DaemonInfo::default(),
            started: Timestamp::now(),
            activity: DaemonActivity::default(),
            faults: BTreeMap::new(),
            summary: RunSummary::default(),
            counters: DaemonCounters::default(),
            frame_rate: FrameRateEstimator::starting(Instant::now()),
            latest: None,
            spell: None,
            left_out: 0,
        }
    }
}

impl DaemonStatus {
    pub fn frame(&mut self, latest: Arc<ProcessedFrame>, now: Instant) {
        let record = &latest.record;
        self.summary.count(record);
        self.frame_rate.frame(&record.origin, now);
        if record.status != FrameStatus::Dropped {
            self.spell = Some(FrameSpell::ending_with(record, self.spell.take()));
        }
        self.count_left_out(record);
        self.latest = Some(latest);
    }

    fn count_left_out(&mut self, FrameRecord { status, origin, .. }: &FrameRecord) {
        if !matches!(status, FrameStatus::Dropped | FrameStatus::Unreadable) {
            return self.clear_left_out();
        }
        let reason = origin.reason.as_deref().unwrap_or(status.as_str());
        // A stream that is too fast drops frames only to make room for others.
        self.left_out += u64::from(reason != FrameDropReason::Overload.to_string());
        if self.left_out >= MAX_LEFT_OUT {
            let cause = format!("{}, up to {}: {reason}", last_frames(self.left_out), origin.source);
            self.faults.insert(DaemonFault::Frames, cause);
        }
    }

    fn clear_left_out(&mut self) {
        self.left_out = 0;
        self.faults.remove(&DaemonFault::Frames);
    }

    pub fn set_activity(&mut self, activity: DaemonActivity, now: Instant) {
        if activity == DaemonActivity::Watching && self.activity != activity {
            // The daytime pause must not count as a silent camera, nor last night's clouded frames as current.
            (self.frame_rate, self.spell) = (FrameRateEstimator::starting(now), None);
        }
        if matches!(activity, DaemonActivity::Resting { .. }) {
            self.clear_left_out();
        }
        self.activity = activity;
    }

    /// The most serious fault that fails the health check. A refused reload does not.
    pub fn failing_fault(&self) -> Option<(DaemonFault, &str)> {
        let mut faults = self.faults.iter().map(|(&fault, cause)| (fault, &**cause));
        faults.find(|&(fault, _)| fault != DaemonFault::Pipeline)
    }
}

/// Frames in a row that have one status, and all show stars or none.
#[derive(Clone)]
struct FrameSpell {
    status: FrameStatus,
    is_starless: bool,
    frames: u64,
    /// The last one's.
    reason: Option<String>,
}

impl FrameSpell {
    fn ending_with(record: &FrameRecord, before: Option<Self>) -> Self {
        let (status, is_starless) = (record.status, record.is_starless());
        let alike = before.filter(|spell| (spell.status, spell.is_starless) == (status, is_starless));
        let frames = alike.map_or(0, |spell| spell.frames) + 1;
        Self { status, is_starless, frames, reason: record.origin.reason.clone() }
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
    pub fn count(&mut self, event: MetricEvent) {
        match event {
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

/// A frame's record, without the pipeline's buffers.
pub struct ProcessedFrame {
    pub record: FrameRecord,
    /// When the monitor was told of it.
    pub processed: Timestamp,
}

impl ProcessedFrame {
    pub fn of(record: &FrameRecord) -> Self {
        let record = FrameRecord {
            origin: record.origin.clone(),
            detections: record.detections.clone(),
            calibration: record.calibration.clone(),
            image: None,
            raw: None,
            cutouts: None,
            streaks: Vec::new(),
            stage_output: Vec::new(),
            rows: Vec::new(),
            ..*record
        };
        Self { record, processed: Timestamp::now() }
    }
}

/// What somebody at the telescope should know first, in plain words.
pub struct StatusHeadline {
    /// For programs.
    pub word: &'static str,
    /// For people.
    pub title: &'static str,
    /// What more there is to say; may be empty.
    pub detail: String,
}

impl StatusHeadline {
    pub fn of(daemon: &DaemonStatus, now: Instant) -> Self {
        if let Some((fault, cause)) = daemon.failing_fault() {
            return Self::new("trouble", fault.title(), cause);
        }
        match daemon.activity {
            DaemonActivity::Starting => Self::new("starting", "Starting", ""),
            DaemonActivity::Stopping => Self::new("stopping", "Stopping", ""),
            DaemonActivity::Resting { until } => {
                let until = until.map(|time| time.strftime("until %H:%M UTC on %Y-%m-%d").to_string());
                Self::new("resting", "Resting", until.as_deref().unwrap_or("until the Sun is low enough"))
            }
            DaemonActivity::Watching => Self::while_watching(daemon, now),
        }
    }

    fn while_watching(daemon: &DaemonStatus, now: Instant) -> Self {
        let DaemonStatus { frame_rate, spell, summary, .. } = daemon;
        let idle = duration_text(frame_rate.idle_seconds(now));
        if frame_rate.is_silent(now) {
            let usual = frame_rate
                .usual_interval()
                .map(|step| format!("; the usual wait is {}", duration_text(step)));
            let detail = format!("no frame for {idle}{}", usual.unwrap_or_default());
            return Self::new("silent", "The camera is silent", detail);
        }
        if frame_rate.is_warming_up() {
            let detail =
                format!("a sequence's first results come with its 8th frame; the last came {idle} ago");
            return Self::new("waiting", "Gathering frames", detail);
        }
        if !frame_rate.has_frame {
            return Self::new("waiting", "Waiting for the camera", format!("no frame yet, after {idle}"));
        }
        spell.as_ref().and_then(Self::of_spell).unwrap_or_else(|| {
            let why = summary.why_no_track.as_ref();
            let detail = why.map(|why| format!("so far no track was possible: {why}"));
            Self::new("watching", "Watching", detail.unwrap_or_default())
        })
    }

    /// `None` if the frames were searched and show stars.
    fn of_spell(spell: &FrameSpell) -> Option<Self> {
        let frames = last_frames(spell.frames);
        let (word, title, detail) = match spell.status {
            FrameStatus::Blind => {
                let reason = spell.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
                ("blind", "The sky is blind", format!("the field can't be seen in {frames}{reason}"))
            }
            FrameStatus::Unreadable => ("unreadable", "Frames are unreadable", format!("skipped {frames}")),
            FrameStatus::Short => {
                ("short", "Sequences are too short", format!("skipped {frames}: a field needs at least 3"))
            }
            FrameStatus::Ok if spell.is_starless => {
                ("starless", "No star is seen", format!("searched {frames}, but the sky may be clouded"))
            }
            FrameStatus::Ok | FrameStatus::Dropped => return None,
        };
        Some(Self::new(word, title, detail))
    }

    fn new(word: &'static str, title: &'static str, detail: impl Into<String>) -> Self {
        Self { word, title, detail: detail.into() }
    }

    /// With the counts, and no line break, which would end the field in a message to systemd.
    pub fn line(&self, summary: &RunSummary) -> String {
        let colon = if self.detail.is_empty() { "" } else { ": " };
        let tracks = summary.tracks.map(|tracks| format!(", tracks {tracks}")).unwrap_or_default();
        format!("{}{colon}{} (frames {}{tracks})", self.title, self.detail, summary.frames())
            .replace(char::is_control, " ")
    }
}

fn last_frames(frames: u64) -> String {
    if frames == 1 { "the last frame".into() } else { format!("the last {frames} frames") }
}

fn duration_text(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}
