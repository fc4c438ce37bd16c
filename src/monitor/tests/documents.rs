use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{FOR_EVER, SHAPE, get, json, record, skipped, watching};
use crate::core::buffer::BufferPool;
use crate::core::cutout::Cutout;
use crate::core::frame::{
    Detection, FloatImage, FrameRecord, FrameStatus, RawImage, SampleEncoding, SampleType, Shape, Track,
    TrackMethod, TrackPoint,
};
use crate::core::layout::ImageLayout;
use crate::core::summary::RunSummary;
use crate::monitor::{DaemonActivity, DaemonFault, DaemonInfo, HttpServer, MetricEvent, Monitor, api};

/// Stays in column 50 of the sensor, and moves down it by a row a frame. Each cut-out is 2 sigma all over.
fn track(id: u64, frames: std::ops::Range<u64>) -> Track {
    let point = |frame| TrackPoint {
        frame,
        time: None,
        detection: Detection { x: 50.0, y: frame as f32, ..Detection::default() },
        sky: None,
    };
    let cutouts = frames.clone().map(|_| Cutout::around([0.0; 2], |_, _| 2.0)).collect();
    Track {
        id,
        points: frames.map(point).collect(),
        velocity: [-1.0, 1.0],
        snr: 9.0,
        method: TrackMethod::Link,
        cutouts,
    }
}

/// Gives the monitor this record with pixels, cropped and binned, and waits for its preview.
fn preview_of(record: FrameRecord, monitor: &Monitor, server: &HttpServer) -> Value {
    let (pool, shape) = (BufferPool::on_heap(), Shape { width: 100, height: 20 });
    let bytes = pool.take(2 * SHAPE.pixels()).unwrap();
    let raw = Arc::new(RawImage { shape: SHAPE, encoding: SampleEncoding::plain(SampleType::U16), bytes });
    let image = Some(FloatImage { shape, bytes: pool.take(4 * shape.pixels()).unwrap() }.into());
    let image_layout = record.image_layout.or(Some(ImageLayout::whole(SHAPE).binned([30, 10], 2, shape)));
    let (index, start) = (record.origin.index, Instant::now());
    monitor.frame(&FrameRecord { raw: Some(raw.clone()), image, image_layout, ..record });
    while start.elapsed() < FOR_EVER {
        let preview = json(server, "/api/preview")["preview"].take();
        if preview["frame"] == index {
            assert_eq!(Arc::strong_count(&raw), 1, "the pipeline's buffer is still held");
            return preview;
        }
        thread::sleep(Duration::from_millis(10));
    }
    panic!("no preview was made");
}

#[test]
fn status_and_metrics_count_on_from_a_restart() {
    let (monitor, server) = watching();
    let mut so_far = RunSummary { tracks: Some(7), ..RunSummary::default() };
    (0..10).for_each(|index| so_far.count(&record(index)));
    monitor.resume(&so_far);
    monitor.frame(&skipped(10, FrameStatus::Dropped));
    let found = (0..300).map(|n| Detection { snr: n as f32, ..Detection::default() });
    monitor.frame(&FrameRecord { detections: Some(found.collect()), ..record(11) });
    monitor.track(&track(8, 11..12));
    monitor.count(MetricEvent::Checkpoint { seconds: 0.25 });
    monitor.set_source(2, 5);

    let status = json(&server, "/api/status");
    assert_eq!(json!([status["frames"], status["statuses"]]), json!([12, { "dropped": 1, "ok": 11 }]));
    let latest = &status["latest"];
    assert_eq!(json!([latest["source"], latest["status"], latest["noise"]]), json!(["f11.fits", "ok", 0.1]));
    assert_eq!(json!([latest["detection_count"], latest["detections"][0]["snr"]]), json!([300, 299.0]));
    assert_eq!(monitor.headline(), "Watching (frames 12, tracks 8)");

    let metrics = get(&server, "/metrics");
    for line in [
        r#"skysift_frames_total{status="ok"} 11"#,
        r#"skysift_frames_total{status="dropped"} 1"#,
        r#"skysift_frames_total{status="blind"} 0"#,
        "skysift_tracks_total 8",
        "skysift_checkpoint_seconds_total 0.25",
        "skysift_reconnections_total 2",
        "skysift_waiting_files 5.0",
    ] {
        assert!(metrics.text().lines().any(|given| given == line), "{line} is not in {}", metrics.text());
    }
}

#[test]
fn only_a_refused_pipeline_leaves_the_daemon_healthy() {
    let (monitor, server) = watching();
    for trouble in DaemonFault::ALL {
        monitor.set_trouble(trouble, Some("two\nlines".into()));
        assert_eq!(get(&server, "/healthz").code, if trouble == DaemonFault::Pipeline { 200 } else { 503 });
        assert_eq!(json(&server, "/api/status")["troubles"][0]["detail"], "two\nlines");
        assert!(!monitor.headline().contains('\n'));
        monitor.set_trouble(trouble, None);
        assert_eq!(get(&server, "/healthz").code, 200);
    }
}

#[test]
fn the_state_tells_a_blind_sky_from_a_silent_camera_and_a_rest() {
    let (monitor, _server) = watching();
    let after = |seconds| api::status(&monitor, Instant::now() + Duration::from_secs(seconds));
    assert_eq!(after(0)["state"], "waiting");
    monitor.arrival();
    assert_eq!(after(0)["title"], "Gathering frames");
    monitor.frame(&record(0));
    assert_eq!(after(0)["state"], "watching");
    for (index, status) in (1..).zip([FrameStatus::Blind, FrameStatus::Dropped, FrameStatus::Blind]) {
        monitor.frame(&skipped(index, status));
    }
    assert_eq!(after(0)["detail"], "the field can't be seen in the last 2 frames");
    assert_eq!(after(600)["state"], "silent");
    monitor.set_activity(DaemonActivity::Resting { until: "2026-03-01T18:30:00Z".parse().ok() });
    assert_eq!(monitor.headline(), "Resting: until 18:30 UTC on 2026-03-01 (frames 4)");
    monitor.set_activity(DaemonActivity::Watching);
    assert_eq!(after(600)["state"], "waiting");
}

#[test]
fn previews_are_wanted_only_with_a_server() {
    assert!(!Monitor::new().wants_preview());
    assert!(watching().0.wants_preview());
}

#[test]
fn pictures_say_which_of_the_inputs_pixels_they_cover() {
    let (monitor, server) = watching();
    let preview = preview_of(record(0), &monitor, &server);
    for (name, area, size) in
        [("raw", [0, 0, 2100, 60], (700, 20)), ("whitened", [30, 10, 200, 40], (100, 20))]
    {
        assert_eq!(json!(["x", "y", "width", "height"].map(|key| &preview[name][key])), json!(area));
        let png = get(&server, &format!("/{}", preview[name]["url"].as_str().unwrap())).body;
        assert_eq!(image::load_from_memory(&png).unwrap().into_luma8().dimensions(), size);
    }
    let image_layout = Some(ImageLayout::whole(SHAPE).scrambled(Shape { width: 100, height: 20 }));
    let preview = preview_of(FrameRecord { image_layout, ..record(1) }, &monitor, &server);
    assert_eq!(json!([preview["raw"]["x"], preview["whitened"]["x"]]), json!([0, null]));
}

#[test]
fn a_track_is_drawn_where_its_stars_now_are_and_only_in_its_own_field() {
    let (monitor, server) = watching();
    (0..10).for_each(|index| monitor.frame(&record(index)));
    monitor.track(&track(1, 2..4));
    let preview = preview_of(record(10), &monitor, &server);
    assert_eq!(preview["paths"][0]["path"], json!([[58.0, 2.0], [57.0, 3.0]]));
    assert_eq!(preview_of(skipped(11, FrameStatus::Blind), &monitor, &server)["paths"], preview["paths"]);
    assert_eq!(preview_of(FrameRecord { sequence: 1, ..record(12) }, &monitor, &server)["paths"], json!([]));
}

#[test]
fn the_newest_tracks_are_listed_with_their_cutouts_until_the_next_night() {
    let (monitor, server) = watching();
    (1..=100).for_each(|id| monitor.track(&track(id, 0..9)));
    let tracks = json(&server, "/api/tracks")["tracks"].take();
    assert_eq!(tracks.as_array().unwrap().len(), 48);
    let newest = &tracks[0];
    assert_eq!(json!([newest["track"], newest["last_frame"], newest["points"]]), json!([100, 8, 9]));
    assert_eq!(json!([newest["samples"][4]["cutout"][255], newest["stack"][255]]), json!([2.0, 6.0]));

    monitor.describe(DaemonInfo { night: Some("2026-03-02".into()), ..DaemonInfo::default() });
    assert_eq!(json(&server, "/api/tracks")["tracks"], json!([]));
}
