//! The counts and timings of a run.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::frame::{FrameRecord, FrameStatus, InjectionRecovery};
use super::rejection::RejectionReason;

/// For each reason, `rejected.csv` takes this many rows, and one more for every `FRAMES_PER_REJECTION` frames.
const FIRST_REJECTIONS: u64 = 1000;
const FRAMES_PER_REJECTION: u64 = 10;

/// How a run went. Displays as the closing summary.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)] // A field that is added must not make stored ones unreadable.
pub struct RunSummary {
    /// Frames, by the word for their status.
    pub statuses: BTreeMap<String, u64>,
    /// Frames that were searched, and have no time.
    pub untimed: u64,
    /// Frames that were searched, and show no star.
    pub starless: u64,
    /// The number of sequences.
    pub sequences: u32,
    /// Detections, or `None` if no frame was searched.
    pub detections: Option<u64>,
    /// Tracks, or `None` if the pipeline has no `track`.
    pub tracks: Option<u64>,
    /// Why no object could have given a track, if that is so.
    pub why_no_track: Option<String>,
    /// The rows of `rejected.csv`, by the word for their reason.
    pub rejected: BTreeMap<String, u64>,
    /// The rejections for which it had no room.
    pub rejected_unlisted: u64,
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
        self.starless += u64::from(record.is_starless());
        if record.layout.is_some() {
            self.sequences = self.sequences.max(record.sequence.saturating_add(1));
        }
        if let Some(detections) = &record.detections {
            *self.detections.get_or_insert(0) += detections.len() as u64;
            self.untimed += u64::from(record.origin.time.is_none());
        }
    }

    /// Counts a rejection, and says whether `rejected.csv` has room for it.
    pub fn count_rejection(&mut self, reason: RejectionReason) -> bool {
        let room = FIRST_REJECTIONS + self.frames() / FRAMES_PER_REJECTION;
        let listed = self.rejected.entry(reason.as_str().to_owned()).or_default();
        let has_room = *listed < room;
        *(if has_room { listed } else { &mut self.rejected_unlisted }) += 1;
        has_room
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
                "starless": self.starless,
                "sequences": self.sequences,
                "detections": self.detections,
                "tracks": self.tracks,
                "rejected": self.rejected,
                "rejected_unlisted": self.rejected_unlisted,
            },
            "injections": self.injections.iter().map(injection).collect::<Value>(),
            "why_no_track": self.why_no_track,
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
        if self.starless > 0 {
            writeln!(out, "starless    {} (searched, but no star is seen)", self.starless)?;
        }
        writeln!(out, "sequences   {}", self.sequences)?;
        if let Some(detections) = self.detections {
            writeln!(out, "detections  {detections}")?;
        }
        if let Some(tracks) = self.tracks {
            let why = self.why_no_track.as_ref().map(|why| format!(" (no track was possible: {why})"));
            writeln!(out, "tracks      {tracks}{}", why.unwrap_or_default())?;
        }
        if !self.rejected.is_empty() {
            let reasons = Vec::from_iter(self.rejected.iter().map(|(word, count)| format!("{count} {word}")));
            write!(out, "rejected    {} ({})", self.rejected.values().sum::<u64>(), reasons.join(", "))?;
            match self.rejected_unlisted {
                0 => writeln!(out)?,
                more => writeln!(out, ", and {more} that are not listed")?,
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_rejections_is_bounded_and_leaves_room_for_other_reasons() {
        let mut summary = RunSummary { statuses: [("ok".to_owned(), 50)].into(), ..RunSummary::default() };
        assert_eq!((0..2000).filter(|_| summary.count_rejection(RejectionReason::Edge)).count(), 1005);
        assert!(summary.count_rejection(RejectionReason::TooFast));
        let line = "rejected    1006 (1005 edge, 1 too_fast), and 995 that are not listed\n";
        assert!(summary.to_string().contains(line), "{summary}");
    }
}
