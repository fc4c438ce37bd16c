//! The one thing that somebody at the telescope should know first, in plain words.

use std::time::Instant;

use super::state::DaemonStatus;
use super::{DaemonActivity, DaemonFault};
use crate::core::frame::FrameStatus;
use crate::core::summary::RunSummary;

pub struct StatusHeadline {
    /// For programs.
    pub word: &'static str,
    /// For people.
    pub title: &'static str,
    /// What more there is to say; may be empty.
    pub detail: String,
}

impl StatusHeadline {
    pub fn of(state: &DaemonStatus, now: Instant) -> Self {
        if let Some((trouble, cause)) = state.illness() {
            return Self::new("trouble", title_of(trouble), cause);
        }
        match state.activity {
            DaemonActivity::Starting => Self::new("starting", "Starting", ""),
            DaemonActivity::Stopping => Self::new("stopping", "Stopping", ""),
            DaemonActivity::Resting { until } => {
                let until = until.map(|time| time.strftime("until %H:%M UTC on %Y-%m-%d").to_string());
                Self::new("resting", "Resting", until.as_deref().unwrap_or("until the Sun is low enough"))
            }
            DaemonActivity::Watching => Self::of_watch(state, now),
        }
    }

    fn of_watch(DaemonStatus { cadence, run, .. }: &DaemonStatus, now: Instant) -> Self {
        let quiet = span(cadence.quiet(now));
        if !cadence.has_frame() && cadence.has_arrival() {
            let detail =
                format!("a sequence's first results come with its 8th frame; the last came {quiet} ago");
            return Self::new("waiting", "Gathering frames", detail);
        }
        if !cadence.has_frame() {
            return Self::new("waiting", "Waiting for the camera", format!("no frame yet, after {quiet}"));
        }
        if cadence.is_silent(now) {
            let usual = cadence.usual().map(|step| format!("; the usual wait is {}", span(step)));
            let detail = format!("no frame for {quiet}{}", usual.unwrap_or_default());
            return Self::new("silent", "The camera is silent", detail);
        }
        match *run {
            Some((FrameStatus::Blind, length)) => {
                let detail = format!("the field can't be seen in {}", the_last(length));
                Self::new("blind", "The sky is blind", detail)
            }
            Some((FrameStatus::Unreadable, length)) => {
                Self::new("unreadable", "Frames are unreadable", format!("skipped {}", the_last(length)))
            }
            _ => Self::new("watching", "Watching", ""),
        }
    }

    fn new(word: &'static str, title: &'static str, detail: impl Into<String>) -> Self {
        Self { word, title, detail: detail.into() }
    }

    /// With the counts, and no line break, which would end the field in a message to systemd.
    pub fn headline(&self, summary: &RunSummary) -> String {
        let colon = if self.detail.is_empty() { "" } else { ": " };
        let tracks = summary.tracks.map(|tracks| format!(", tracks {tracks}")).unwrap_or_default();
        format!("{}{colon}{} (frames {}{tracks})", self.title, self.detail, summary.frames())
            .replace(char::is_control, " ")
    }
}

pub fn title_of(trouble: DaemonFault) -> &'static str {
    match trouble {
        DaemonFault::Stalled => "The pipeline has stalled",
        DaemonFault::Disk => "The output can't be written",
        DaemonFault::Source => "The input can't be read",
        DaemonFault::Pipeline => "The new pipeline was refused",
    }
}

fn the_last(frames: u64) -> String {
    if frames == 1 { "the last frame".into() } else { format!("the last {frames} frames") }
}

fn span(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}
