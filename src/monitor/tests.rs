//! A monitor is told of made-up frames, and asked over loopback.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::history::{MAX_BINS, NightHistory};
use super::*;
use crate::core::buffer::BufferPool;
use crate::core::cutout::Cutout;
use crate::core::frame::{
    Detection, FloatImage, FrameOrigin, FrameRecord, FrameStatus, Pose, RawImage, SampleEncoding, SampleType,
    Shape, SkyConditions, Track, TrackMethod, TrackPoint,
};
use crate::core::layout::ImageLayout;
use crate::core::summary::RunSummary;
use crate::http::HttpServer;
use crate::http::tests::{HANG_TIMEOUT, get, send};
use crate::sources::FrameDropReason;

const SHAPE: Shape = Shape { width: 2100, height: 60 };

/// A frame of a field that drifts along the rows by a pixel a frame.
fn record(index: u64) -> FrameRecord {
    FrameRecord {
        origin: FrameOrigin { index, source: format!("f{index}.fits"), ..FrameOrigin::default() },
        layout: Some(ImageLayout::whole(SHAPE)),
        status: FrameStatus::Ok,
        pose: Some(Pose::shifted(index as f64, 0.0)),
        conditions: Some(SkyConditions {
            sky: 100.0,
            noise: 0.1,
            star_sigma: 1.5,
            measured_star_sigma: Some(1.5),
            stars: 40,
            transparency: Some(1.0),
            ..SkyConditions::default()
        }),
        detections: Some(Vec::new()),
        ..FrameRecord::default()
    }
}

fn skipped(index: u64, status: FrameStatus) -> FrameRecord {
    FrameRecord { status, pose: None, conditions: None, detections: None, ..record(index) }
}

fn watching() -> (Monitor, HttpServer) {
    let monitor = Monitor::new();
    monitor.set_activity(DaemonActivity::Watching);
    (monitor.clone(), monitor.serve("0".parse().unwrap()).unwrap())
}

fn json(server: &HttpServer, target: &str) -> Value {
    serde_json::from_slice(&get(server, target).body).unwrap()
}

/// Stays in column 50 of the sensor, and moves down it by a row a frame. Each cutout is 2 sigma all over.
fn track(id: u64, frames: std::ops::Range<u64>) -> Track {
    let point = |frame| TrackPoint {
        exposure: Default::default(),
        errors: None,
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
        identity: Default::default(),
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
    while start.elapsed() < HANG_TIMEOUT {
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
    for fault in DaemonFault::ALL {
        monitor.set_fault(fault, Some("two\nlines".into()));
        assert_eq!(get(&server, "/healthz").code, if fault == DaemonFault::Pipeline { 200 } else { 503 });
        assert_eq!(json(&server, "/api/status")["troubles"][0]["detail"], "two\nlines");
        assert!(!monitor.headline().contains('\n'));
        monitor.set_fault(fault, None);
        assert_eq!(get(&server, "/healthz").code, 200);
    }
}

#[test]
fn a_daemon_that_leaves_every_frame_out_is_not_healthy() {
    let (monitor, server) = watching();
    let leave_out = |reason: FrameDropReason| {
        let mut record = skipped(1, FrameStatus::Dropped);
        record.origin.add_reason(reason);
        monitor.frame(&record);
    };
    (0..20).for_each(|_| leave_out(FrameDropReason::Overload));
    (0..4).for_each(|_| monitor.frame(&skipped(0, FrameStatus::Unreadable)));
    assert_eq!(get(&server, "/healthz").code, 200);
    leave_out(FrameDropReason::Late);
    let health = get(&server, "/healthz");
    let cause = "the last 5 frames, up to f1.fits: the file came after later ones of its series";
    assert!(health.code == 503 && health.text().contains(cause), "{}", health.text());
    let status = json(&server, "/api/status");
    assert_eq!(json!([status["state"], status["detail"]]), json!(["trouble", cause]));
    monitor.frame(&skipped(2, FrameStatus::Blind));
    assert_eq!(get(&server, "/healthz").code, 200);
}

#[test]
fn the_state_tells_a_blind_sky_from_a_silent_camera_and_a_rest() {
    let (monitor, _server) = watching();
    let after = |seconds| documents::status(&monitor, Instant::now() + Duration::from_secs(seconds));
    assert_eq!(after(0)["state"], "waiting");
    assert_eq!(after(11)["state"], "silent");
    monitor.arrival(None);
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
    assert_eq!([&after(0)["state"], &after(600)["state"]], ["waiting", "silent"]);
}

#[test]
fn only_a_searched_sky_with_stars_is_plain_watching() {
    let (monitor, server) = watching();
    let starless = |index| FrameRecord { conditions: Some(SkyConditions::default()), ..record(index) };
    monitor.frame(&record(0));
    (1..4).for_each(|index| monitor.frame(&starless(index)));
    let headline = "No star is seen: searched the last 3 frames, but the sky may be clouded (frames 4)";
    assert_eq!(monitor.headline(), headline);
    let status = json(&server, "/api/status");
    assert_eq!(json!([status["state"], status["starless"], status["healthy"]]), json!(["starless", 3, true]));
    assert!(get(&server, "/metrics").text().contains("\nskysift_starless 1"));

    let mut clouded = skipped(4, FrameStatus::Blind);
    clouded.origin.add_reason("no star is seen");
    monitor.frame(&clouded);
    let detail = "the field can't be seen in the last frame: no star is seen";
    assert_eq!(json(&server, "/api/status")["detail"], detail);
    monitor.frame(&skipped(5, FrameStatus::Short));
    assert_eq!(json(&server, "/api/status")["state"], "short");

    monitor.frame(&record(6));
    monitor.set_why_no_track(Some("too slow".into()));
    let headline = "Watching: so far no track was possible: too slow (frames 7)";
    assert_eq!(monitor.headline(), headline);
    monitor.track(&track(1, 6..7));
    assert_eq!(monitor.headline(), "Watching (frames 7, tracks 1)");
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
    let image_layout = Some(ImageLayout::whole(SHAPE).untraceable(Shape { width: 100, height: 20 }));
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

#[test]
fn a_track_is_open_or_closed_and_never_both() {
    let (monitor, server) = watching();
    let numbers = |key: &str| {
        Value::from_iter(
            json(&server, "/api/tracks")[key].as_array().unwrap().iter().map(|one| one["track"].clone()),
        )
    };
    (0..9).for_each(|index| monitor.frame(&record(index)));
    [1, 2].into_iter().for_each(|id| monitor.track(&track(id, 0..4)));
    monitor.set_open_tracks(&[track(0, 5..9), track(2, 0..9)]);
    assert_eq!([numbers("open"), numbers("tracks")], [json!([2, null]), json!([1])]);
    assert_eq!(json(&server, "/api/status")["open_tracks"], 2);
    [2, 3, 1].into_iter().for_each(|id| monitor.track(&track(id, 0..9)));
    monitor.set_open_tracks(&[]);
    assert_eq!([numbers("open"), numbers("tracks")], [json!([]), json!([1, 3, 2])]);
}

#[test]
fn frames_and_tracks_have_their_published_keys_in_order() {
    let (monitor, server) = watching();
    let streak = Detection { x: 1.0, y: 2.0, flux: 1234.5678, snr: 7.129, reach: [0.5, 0.0], size: 0.0 };
    let mut frame = FrameRecord { detections: Some(vec![streak]), ..record(3) };
    (frame.origin.source, frame.origin.time) = ("=a".into(), "2026-03-01T00:00:00.9999999Z".parse().ok());
    monitor.frame(&frame);
    monitor.track(&Track { cutouts: Vec::new(), ..track(1, 3..4) });

    let latest = json(&server, "/api/status")["latest"].take();
    let expected = json!({
        "frame": 3, "sequence": 0, "time": "2026-03-01T00:00:00.999999Z", "processed": latest["processed"],
        "source": "=a", "status": "ok", "dx": 3.0, "dy": 0.0, "sky": 100.0, "noise": 0.1, "star_sigma": 1.5,
        "reason": null, "stars": 40, "transparency": 1.0, "zero_point": null, "limiting_mag": null,
        "solution_rms": null, "band": null, "detection_count": 1,
        "detections": [{ "x": 1.0, "y": 2.0, "flux": 1234.57, "snr": 7.13, "ends": [[0.5, 2.0], [1.5, 2.0]] }],
    });
    assert_eq!(latest.to_string(), expected.to_string());
    let expected = json!({
        "track": 1, "first_frame": 3, "last_frame": 3, "points": 1, "vx": -1.0, "vy": 1.0, "snr": 9.0,
        "method": "link", "start_time": null, "end_time": null, "rate": null, "angle": null, "mag": null,
        "band": null, "kind": "unknown", "object": null, "object_name": null, "offset": null, "delay": null,
        "cospar_id": null, "candidates": null, "stack": null,
        "samples": [
            {
                "x": 50.0, "y": 3.0, "flux": 0.0, "snr": 0.0, "ends": null, "frame": 3, "time": null,
                "mag": null, "mag_error": null, "exposure": null, "stacked": null, "flux_error": null,
                "cutout": null,
            },
        ],
    });
    assert_eq!(json(&server, "/api/tracks")["tracks"][0].to_string(), expected.to_string());
}

fn history(frames: u64, step: Duration) -> NightHistory {
    let (mut history, start) = (NightHistory::default(), Instant::now());
    (0..frames).for_each(|index| history.add(&record(index), start + step * index as u32));
    history
}

#[test]
fn a_long_night_is_kept_whole_as_means() {
    let NightHistory { bins, .. } = history(10_000, Duration::from_millis(250));
    assert!((MAX_BINS / 2..=MAX_BINS).contains(&bins.len()));
    assert_eq!(bins.iter().map(|bin| bin.frames).sum::<u64>(), 10_000);
    for bin in bins {
        // The test's field drifts by a pixel a frame.
        assert_eq!(bin.dx.value(), bin.frame as f64 + 0.5 * (bin.frames - 1) as f64);
        assert_eq!(bin.wait.value(), 0.25);
    }
}

#[test]
fn earlier_days_make_way() {
    let NightHistory { bins, .. } = history(20_000, Duration::from_secs(60));
    assert!(bins[0].frame > 19_000 && bins[0].frames == 2);
}

#[test]
fn all_that_the_page_names_is_served_from_here() {
    let (_, server) = watching();
    let page = get(&server, "/");
    assert!(page.head.contains("Content-Security-Policy: default-src 'none';"));
    let links = ["src=\"", "href=\""].iter().flat_map(|attribute| page.text().split(attribute).skip(1));
    let links = Vec::from_iter(links.map(|rest| rest.split_once('"').unwrap().0));
    assert!(links.contains(&"live.js"));
    for link in links.into_iter().filter(|link| *link != "report.html") {
        assert_eq!(get(&server, &format!("/{link}")).code, 200, "{link}");
    }
}

#[test]
fn head_is_get_without_the_body() {
    let (_, server) = watching();
    let (whole, head) = (get(&server, "/healthz?probe"), send(&server, "HEAD /healthz HTTP/1.0\r\n\r\n"));
    assert_eq!((whole.text(), head.text()), ("ok\n", ""));
    assert_eq!(whole.head, head.head);
}

#[test]
fn nothing_else_is_served_and_nothing_is_written() {
    let (_, server) = watching();
    assert_eq!(["/Cargo.toml", "/raw.png", "/report.html"].map(|path| get(&server, path).code), [404; 3]);
    assert_eq!(send(&server, "POST /api/status HTTP/1.1\r\n\r\n").code, 405);
}
