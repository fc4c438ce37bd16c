//! The counts and timings of a run.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::frame::{FrameRecord, FrameStatus, InjectionRecovery};

/// How a run went. Displays as the closing summary.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)] // A field that is added must not make stored ones unreadable.
pub struct RunSummary {
    /// Frames, by the word for their status.
    pub statuses: BTreeMap<String, u64>,
    /// Frames that were searched, and have no time.
    pub untimed: u64,
    /// The number of sequences.
    pub sequences: u32,
    /// Detections, or `None` if no frame was searched.
    pub detections: Option<u64>,
    /// Tracks, or `None` if the pipeline has no `track`.
    pub tracks: Option<u64>,
    /// The count of each `inject` stage, by its label.
    pub injections: BTreeMap<String, InjectionRecovery>,
    /// The lowest and highest speed searched, in pixels per frame.
    pub speeds: Option<[f64; 2]>,
    /// The fastest speed searched for among streaks, in pixels per frame.
    pub streak_speed: Option<f64>,
    /// The fastest speed that `stack` searched for, in pixels per frame.
    pub stacked_speed: Option<f64>,
    /// Wall-clock time.
    pub seconds: f64,
    /// The name of the device that did the work.
    pub device: String,
    /// Whether it was stopped before the end of its input, or of its night.
    pub interrupted: bool,
    /// Whether a batch set earlier results aside as it published these.
    #[serde(skip)]
    pub has_set_aside: bool,
}

impl RunSummary {
    /// Adds a frame to the counts.
    pub fn count(&mut self, record: &FrameRecord) {
        *self.statuses.entry(record.status.as_str().to_owned()).or_default() += 1;
        if record.layout.is_some() {
            self.sequences = self.sequences.max(record.sequence.saturating_add(1));
        }
        if let Some(detections) = &record.detections {
            *self.detections.get_or_insert(0) += detections.len() as u64;
            self.untimed += u64::from(record.origin.time.is_none());
        }
    }

    /// Frames of every status.
    pub fn frames(&self) -> u64 {
        self.statuses.values().sum()
    }

    /// Whether any frame was unreadable.
    pub fn has_unreadable_frames(&self) -> bool {
        self.statuses.contains_key(FrameStatus::Unreadable.as_str())
    }

    /// The chief cause, if there were frames and none is `ok`. Such a run must not pass for an empty sky.
    pub fn why_nothing_was_processed(&self) -> Option<&'static str> {
        let count = |status: FrameStatus| self.statuses.get(status.as_str());
        let causes = [
            (FrameStatus::Short, "whitening needs at least 3 frames of one field"),
            (FrameStatus::Blind, "the frames are blank or flat, or the field can't be seen"),
            (FrameStatus::Unreadable, "the files are unreadable"),
        ];
        let counted = causes.into_iter().filter_map(|(status, cause)| Some((count(status)?, cause)));
        counted.max().filter(|_| count(FrameStatus::Ok).is_none()).map(|(_, cause)| cause)
    }

    /// The end of `run.json`.
    pub fn to_json(&self) -> Value {
        let injection = |(stage, count): (&String, &InjectionRecovery)| {
            let recovered = self.tracks.and(Some(count.recovered));
            json!({ "stage": stage, "injected": count.injected, "recovered": recovered })
        };
        json!({
            "counts": {
                "frames": self.frames(),
                "statuses": self.statuses,
                "untimed": self.untimed,
                "sequences": self.sequences,
                "detections": self.detections,
                "tracks": self.tracks,
            },
            "injections": self.injections.iter().map(injection).collect::<Value>(),
            "searched_px_per_frame": self.speeds,
            "searched_streak_px_per_frame": self.streak_speed,
            "searched_stacked_px_per_frame": self.stacked_speed,
            "timings": { "seconds": self.seconds, "frames_per_second": self.frames_per_second() },
        })
    }

    fn frames_per_second(&self) -> f64 {
        if self.seconds > 0.0 { self.frames() as f64 / self.seconds } else { 0.0 }
    }
}

impl fmt::Display for RunSummary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.interrupted {
            writeln!(out, "Interrupted; these are the results so far.")?;
        }
        let statuses: Vec<String> =
            self.statuses.iter().map(|(word, count)| format!("{count} {word}")).collect();
        match &statuses[..] {
            [] => writeln!(out, "frames      0")?,
            _ => writeln!(out, "frames      {} ({})", self.frames(), statuses.join(", "))?,
        }
        if self.untimed > 0 {
            writeln!(out, "untimed     {} (searched, but with no time)", self.untimed)?;
        }
        writeln!(out, "sequences   {}", self.sequences)?;
        if let Some(detections) = self.detections {
            writeln!(out, "detections  {detections}")?;
        }
        if let Some(tracks) = self.tracks {
            writeln!(out, "tracks      {tracks}")?;
        }
        for (label, InjectionRecovery { injected, recovered }) in &self.injections {
            let found = self.tracks.map(|_| format!(", {recovered} recovered")).unwrap_or_default();
            let by = if self.injections.len() > 1 { format!(" ({label})") } else { String::new() };
            writeln!(out, "injected    {injected} movers{found}{by}")?;
        }
        if let Some(speeds) = self.speeds {
            let rounded = |speed: f64| (speed * 1e3).round() / 1e3;
            let [slowest, fastest] = speeds.map(rounded);
            write!(out, "searched    {slowest} to {fastest} px/frame")?;
            if let Some(streaks) = self.streak_speed.filter(|&streaks| streaks != speeds[1]) {
                write!(out, ", streaks to {}", rounded(streaks))?;
            }
            if let Some(stacked) = self.stacked_speed {
                write!(out, ", stacked to {}", rounded(stacked))?;
            }
            writeln!(out)?;
        }
        writeln!(out, "time        {:.2} s, {:.1} frames/s", self.seconds, self.frames_per_second())?;
        write!(out, "device      {}", self.device)
    }
}
