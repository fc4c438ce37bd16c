//! The JSON documents. A value that is not known is `null`, and names follow the tables' columns.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::Monitor;
use super::condition::{StatusHeadline, title_of};
use super::history::HistoryBin;
use super::previews::{Preview, PreviewPanel};
use super::state::LatestFrame;
use super::tracks::LiveTrack;
use crate::core::cutout::Cutout;
use crate::core::frame::{Detection, TrackPoint};

/// Of a frame's detections, only the strongest are listed.
const MOST_DETECTIONS: usize = 100;
/// Fewer are ringed on a preview, and only those that noise hardly ever reaches.
const MOST_RINGS: usize = 20;
const RINGED_SNR: f32 = 5.5;

pub fn status(monitor: &Monitor, now: Instant) -> Value {
    let state = monitor.state();
    let condition = StatusHeadline::of(&state, now);
    let troubles = state.troubles.iter().map(
        |(&trouble, cause)| json!({ "kind": trouble.as_str(), "title": title_of(trouble), "detail": cause }),
    );
    json!({
        "state": condition.word,
        "title": condition.title,
        "detail": condition.detail,
        "healthy": state.illness().is_none(),
        "troubles": Vec::from_iter(troubles),
        "frames": state.summary.frames(),
        "statuses": state.summary.statuses,
        "sequences": state.summary.sequences,
        "detections": state.summary.detections,
        "tracks": state.summary.tracks,
        "frames_per_second": rounded(state.cadence.rate(now), 4),
        "latest": state.latest.as_deref().map(latest),
        "process": state.tally,
        "about": state.about,
        "version": env!("CARGO_PKG_VERSION"),
        "started": time(Some(state.started)),
        "now": time(Some(Timestamp::now())),
    })
}

fn latest(frame: &LatestFrame) -> Value {
    let listed = |detections| Value::from_iter(strongest(detections).take(MOST_DETECTIONS).map(detection));
    json!({
        "frame": frame.frame,
        "sequence": frame.sequence,
        "time": time(frame.time),
        "processed": time(Some(frame.processed)),
        "source": frame.source,
        "status": frame.status.as_str(),
        "dx": frame.shift.map(|[dx, _]| rounded(dx, 4)),
        "dy": frame.shift.map(|[_, dy]| rounded(dy, 4)),
        "sky": frame.conditions.map(|conditions| measure(conditions.sky)),
        "noise": frame.conditions.map(|conditions| measure(conditions.noise)),
        "star_sigma": frame.conditions.map(|conditions| rounded(conditions.star_sigma, 3)),
        "detection_count": frame.detections.as_ref().map(Vec::len),
        "detections": frame.detections.as_deref().map(listed),
    })
}

fn strongest(detections: &[Detection]) -> impl Iterator<Item = &Detection> {
    let mut sorted = Vec::from_iter(detections);
    sorted.sort_by(|one, other| other.snr.total_cmp(&one.snr));
    sorted.into_iter()
}

fn detection(found: &Detection) -> Value {
    json!({
        "x": rounded(found.x, 3),
        "y": rounded(found.y, 3),
        "flux": measure(found.flux),
        "snr": rounded(found.snr, 2),
        "ends": found.ends().map(|ends| ends.map(|end| end.map(|place| rounded(place, 3)))),
    })
}

pub fn tracks(monitor: &Monitor) -> Value {
    let recent = monitor.0.tracks.lock().recent.clone();
    json!({ "tracks": Vec::from_iter(recent.iter().map(|sighting| track(sighting))) })
}

fn track(LiveTrack { track, points, stack, .. }: &LiveTrack) -> Value {
    let sample = |(index, point): (usize, &TrackPoint)| {
        let mut sample = detection(&point.detection);
        sample["frame"] = point.frame.into();
        sample["time"] = time(point.time).into();
        sample["cutout"] = track.cutouts.get(index).map(|cutout| sigmas(cutout.sigmas())).into();
        sample
    };
    json!({
        "track": track.id,
        "first_frame": track.points.first().map(|point| point.frame),
        "last_frame": track.points.last().map(|point| point.frame),
        "points": points,
        "vx": rounded(track.velocity[0], 4),
        "vy": rounded(track.velocity[1], 4),
        "snr": rounded(track.snr, 2),
        "method": track.method,
        "stack": stack.map(sigmas),
        "samples": Vec::from_iter(track.points.iter().enumerate().map(sample)),
    })
}

/// The newest pictures, and the recent tracks as they lie in them.
pub fn preview(monitor: &Monitor, now: Instant) -> Value {
    let (recent, revision) = {
        let tracks = monitor.0.tracks.lock();
        (tracks.recent.clone(), tracks.revision)
    };
    let preview = monitor.0.previews.look(None, now).map(|preview| marked(&preview, &recent));
    json!({ "preview": preview, "tracks_revision": revision })
}

fn marked(preview: &Preview, recent: &VecDeque<Arc<LiveTrack>>) -> Value {
    let panel = |name: &str, PreviewPanel { corner, covered, .. }: &PreviewPanel| {
        let url = format!("{name}.png?{}", preview.id);
        let [x, y] = [0, 1].map(|axis| corner.map(|corner| corner[axis]));
        json!({ "url": url, "x": x, "y": y, "width": covered.width, "height": covered.height })
    };
    let paths = recent.iter().filter_map(|sighting| {
        let path = sighting.path_in(preview.view)?;
        let path = Vec::from_iter(path.iter().map(|place| place.map(|part| rounded(part, 1))));
        Some(json!({ "track": sighting.track.id, "method": sighting.track.method, "path": path }))
    });
    let ringed = strongest(&preview.detections).take(MOST_RINGS).filter(|found| found.snr >= RINGED_SNR);
    json!({
        "frame": preview.origin.index,
        "time": time(preview.origin.time),
        "source": preview.origin.source,
        "status": preview.status.as_str(),
        "raw": panel("raw", &preview.raw),
        "whitened": preview.whitened.as_ref().map(|whitened| panel("whitened", whitened)),
        "paths": Vec::from_iter(paths),
        "detections": Value::from_iter(ringed.map(detection)),
    })
}

/// One array for each quantity, with an entry for each span of frames.
pub fn history(monitor: &Monitor) -> Value {
    let spans = monitor.0.history.lock().spans.clone();
    let column = |value: fn(&HistoryBin) -> Value| Value::from_iter(spans.iter().map(value));
    json!({
        "frame": column(|span| span.frame.into()),
        "time": column(|span| time(span.time).into()),
        "frames": column(|span| span.frames.into()),
        "missed": column(|span| span.missed.into()),
        "wait": column(|span| measure(span.wait.value()).into()),
        "dx": column(|span| rounded(span.dx.value(), 3).into()),
        "dy": column(|span| rounded(span.dy.value(), 3).into()),
        "sky": column(|span| measure(span.sky.value()).into()),
        "noise": column(|span| measure(span.noise.value()).into()),
    })
}

fn time(time: Option<Timestamp>) -> Option<String> {
    time.map(|time| format!("{time:.6}"))
}

fn sigmas(pixels: [f32; Cutout::PIXELS]) -> Value {
    pixels.iter().map(|&pixel| rounded(pixel, 1)).collect()
}

fn rounded(value: impl Into<f64>, decimals: i32) -> f64 {
    let scale = 10f64.powi(decimals);
    (value.into() * scale).round() / scale
}

/// A number of any scale, to six digits.
fn measure(value: impl Into<f64>) -> f64 {
    format!("{:.5e}", value.into()).parse().unwrap_or(f64::NAN)
}
