//! The status in Prometheus's text format.

use std::fmt;
use std::time::Instant;

use jiff::Timestamp;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::status::{
    DaemonActivity, DaemonCounters, DaemonFault, DaemonStatus, ProcessedFrame, StatusHeadline,
};
use crate::core::frame::{FrameStatus, Pose};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn encode(status: &DaemonStatus, now: Instant) -> Result<String, fmt::Error> {
    let mut metrics = Metrics(Registry::with_prefix("skysift"));
    metrics.health(status, now);
    metrics.register_progress(status, now);
    metrics.counters(&status.counters);
    if let Some(latest) = &status.latest {
        metrics.latest_frame(latest);
    }
    let mut text = String::new();
    prometheus_text::encode(&mut text, &metrics.0)?;
    Ok(text)
}

/// Filled anew for each request, so that nothing is counted in two places.
struct Metrics(Registry);

impl Metrics {
    fn health(&mut self, status: &DaemonStatus, now: Instant) {
        let word = StatusHeadline::of(status, now).word;
        let is_resting = matches!(status.activity, DaemonActivity::Resting { .. });
        self.gauge("healthy", "Whether the health check passes", status.failing_fault().is_none());
        self.gauge("resting", "Whether the daemon waits for the dark", is_resting);
        self.gauge("silent", "Whether frames have stopped coming", word == "silent");
        self.gauge("blind", "Whether the field can't be seen", word == "blind");
        self.gauge("starless", "Whether frames are searched with no star in sight", word == "starless");
        self.gauge("start_time_seconds", "When the process started", unix_seconds(status.started));
        let faults = Family::<_, Gauge>::default();
        for fault in DaemonFault::ALL {
            let is_present = status.faults.contains_key(&fault);
            faults.get_or_create(&[("kind", fault.as_str())]).set(is_present.into());
        }
        self.0.register("trouble", "Whether there is trouble of this kind", faults);
    }

    fn register_progress(&mut self, DaemonStatus { summary, frame_rate, .. }: &DaemonStatus, now: Instant) {
        let frames = Family::<_, Counter>::default();
        // A series that starts at 0 shows its first rise, which an alert on drops needs.
        let always = [
            FrameStatus::Ok,
            FrameStatus::Short,
            FrameStatus::Blind,
            FrameStatus::Unreadable,
            FrameStatus::Dropped,
        ];
        let counted = summary.statuses.iter().map(|(word, &count)| (word.clone(), count));
        for (word, count) in always.map(|kind| (kind.as_str().to_owned(), 0)).into_iter().chain(counted) {
            frames.get_or_create(&[("status", word)]).inc_by(count);
        }
        self.0.register("frames", "Frames, by what became of them", frames);
        self.counter("sequences", "Sequences", summary.sequences.into());
        self.counter("detections", "Detections", summary.detections.unwrap_or(0));
        self.counter("tracks", "Closed tracks", summary.tracks.unwrap_or(0));
        self.gauge("frames_per_second", "Frames processed per second, of late", frame_rate.rate(now));
    }

    fn counters(&mut self, counters: &DaemonCounters) {
        self.counter("checkpoints", "Checkpoints written", counters.checkpoints);
        let seconds = ConstCounter::new(counters.checkpoint_seconds);
        self.0.register("checkpoint_seconds", "Time spent on checkpoints", seconds);
        self.counter("reloads", "Pipelines taken up", counters.reloads);
        self.counter("refused_reloads", "Pipelines refused", counters.refused_reloads);
        self.counter("images_skipped", "Images not written, for want of room", counters.images_skipped);
        self.counter("images_removed", "Images removed to keep within the quota", counters.images_removed);
        self.counter("reconnections", "Reconnections to the stream", counters.reconnections);
        self.gauge("waiting_files", "Files that wait their turn", counters.waiting_files as f64);
    }

    fn latest_frame(&mut self, ProcessedFrame { record, processed }: &ProcessedFrame) {
        self.gauge(
            "last_frame_time_seconds",
            "When the latest frame was processed",
            unix_seconds(*processed),
        );
        if let Some(Pose { dx, dy, .. }) = record.pose {
            self.gauge("shift_x_pixels", "How far the stars have moved toward higher columns", dx);
            self.gauge("shift_y_pixels", "How far the stars have moved toward higher rows", dy);
        }
        if let Some(conditions) = record.conditions {
            self.gauge("sky", "Median sky level, in the input's units", conditions.sky);
            self.gauge("noise", "Noise per pixel, in the input's units", conditions.noise);
            if let Some(sigma) = conditions.measured_star_sigma {
                self.gauge("star_sigma_pixels", "Gaussian sigma of a star", sigma);
            }
        }
    }

    fn counter(&mut self, name: &str, help: &str, count: u64) {
        self.0.register(name, help, ConstCounter::new(count));
    }

    fn gauge(&mut self, name: &str, help: &str, value: impl Into<f64>) {
        self.0.register(name, help, ConstGauge::new(value.into()));
    }
}

fn unix_seconds(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}
