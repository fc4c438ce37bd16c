//! What `run` reports, the choice of device, and `demo`, `bench`, `doctor` and `inspect`.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::{
    CPU, CUDA, Device, Exit, Score, TESTDATA, Table, list, on_each_device, skysift, snapshot,
};
use crate::report::assert_whole;

on_each_device! {
    the_first_run_of_the_guide_finds_its_movers,
    demo_finds_its_movers_and_draws_them,
    bench_prints_its_figures_as_json,
    the_trace_shows_each_step_of_each_frame,
    doctor_passes,
}

fn the_first_run_of_the_guide_finds_its_movers(device: Device) {
    let results = device.run("satellites", TESTDATA);
    Score::new("testdata/night", &results).assert_good(0);
    assert!(results.exit.stdout.contains("frames      12 (12 ok)\n"), "{}", results.exit.stdout);
    assert!(results.exit.stdout.contains("tracks      2\n"), "{}", results.exit.stdout);
    assert_eq!(results.exit.log, "", "no warning, and no progress bar off a terminal");
    assert_eq!(results.table("frames.csv").column::<String>("time")[1], "2026-01-17T22:00:00.750000Z");

    let run = results.run_file();
    let detections = results.table("detections.csv").len();
    let counts = json!({ "frames": 12, "statuses": { "ok": 12 }, "untimed": 0, "starless": 0, "sequences": 1, "detections": detections, "tracks": 2, "rejected": {}, "rejected_unlisted": 0 });
    assert_eq!((&run["state"], &run["counts"]), (&json!("finished"), &counts));
    assert!(run["device"].as_str().unwrap().starts_with(device.0));
}

fn demo_finds_its_movers_and_draws_them(device: Device) {
    let folder = TempDir::new().unwrap();
    let demo = || Exit::expect(0, skysift(&["demo", "--device", device.0]).current_dir(&folder)).stdout;
    let printed = demo();
    assert!(printed.contains("Found 8 of 8 movers, with 0 false tracks."), "{printed}");
    let output = folder.path().join("skysift-demo");
    assert_eq!(Table::read(output.join("tracks.csv")).len(), 8);
    let picture = image::open(output.join("before-after.png")).unwrap();
    assert!(picture.width() > 2 * picture.height());
    assert_eq!(assert_whole(&output).len(), 8);
    // A second `make demo` must work too.
    demo();
}

fn bench_prints_its_figures_as_json(device: Device) {
    let mut command =
        skysift(&["bench", "--json", "--size", "160x128", "--frames", "20", "--device", device.0]);
    let figures: Value = serde_json::from_str(&Exit::expect(0, &mut command).stdout).unwrap();
    assert_eq!([&figures["width"], &figures["height"], &figures["frames"]], [160, 128, 20]);
    let is_measured = |key: &str| figures[key].as_f64().is_some_and(|figure| figure > 0.0);
    assert!(is_measured("frames_per_second") && is_measured("compute_ms"), "{figures}");
    for key in ["upload_ms", "download_ms", "single_stream_frames_per_second", "p99_latency_ms"] {
        assert_eq!(is_measured(key), device == CUDA, "{key}: {figures}");
    }
}

#[test]
fn the_seed_chooses_the_scene_of_a_bench() {
    let detections = |seed| {
        let mut command = skysift(&["bench", "--json", "--size", "160x128", "--frames", "20"]);
        command.args(["--device", "cpu", "--set", "detect.threshold=2.5", "--seed", seed]);
        let figures: Value = serde_json::from_str(&Exit::expect(0, &mut command).stdout).unwrap();
        figures["detections_per_frame"].as_f64().unwrap()
    };
    let [first, again, other] = ["1", "1", "2"].map(detections);
    assert!(first == again && first != other, "{first}, {again}, {other}");
}

fn the_trace_shows_each_step_of_each_frame(device: Device) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("trace.json");
    let mut command = device.command("satellites", TESTDATA, &folder.path().join("results"));
    Exit::expect(0, command.arg("--trace").arg(&path));
    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let steps: &[&str] = if device == CUDA { &["upload", "front", "back", "download"] } else { &["compute"] };
    for frame in 0..list(TESTDATA).len() {
        // The last of its passes.
        let span = |step: &&str| {
            let is_it = |event: &&Value| event["name"] == *step && event["args"]["frame"] == frame;
            let event = events.iter().rfind(is_it).unwrap_or_else(|| panic!("frame {frame} has no {step}"));
            (event["ts"].as_f64().unwrap(), event["tid"].as_u64().unwrap())
        };
        let spans: Vec<_> = steps.iter().chain(&["link"]).map(span).collect();
        let is_in_order = spans.windows(2).all(|pair| pair[0].0 < pair[1].0 && pair[0].1 != pair[1].1);
        assert!(is_in_order, "frame {frame}: {spans:?}");
    }
}

#[test]
fn a_trace_that_cannot_be_written_is_named() {
    let exit = Exit::expect(1, &mut skysift(&["stages", "--trace", "no/such/folder/trace.json"]));
    assert!(exit.log.contains("can't write the trace no/such/folder/trace.json"), "{}", exit.log);
}

#[test]
fn a_trace_replaces_only_a_trace() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("file");
    let trace = |status| Exit::expect(status, skysift(&["stages", "--trace"]).arg(&path));
    trace(0);
    trace(0);
    std::fs::write(&path, "SIMPLE  = T").unwrap();
    trace(1).assert_logged_once("is no trace");
    assert_eq!(std::fs::read(&path).unwrap(), b"SIMPLE  = T");
}

#[test]
fn a_mistaken_command_starts_no_trace() {
    let folder = TempDir::new().unwrap();
    let mut command = CPU.command("satelites", TESTDATA, &folder.path().join("results"));
    Exit::expect(2, command.arg("--trace").arg(folder.path().join("trace.json")));
    assert!(list(folder.path()).is_empty());
}

#[test]
fn a_mistaken_command_leaves_the_earlier_trace_and_a_good_one_replaces_all_of_it() {
    let folder = TempDir::new().unwrap();
    let (path, results) = (folder.path().join("trace.json"), folder.path().join("results"));
    let trace = |status, command: &mut std::process::Command| {
        Exit::expect(status, command.arg("--trace").arg(&path));
        serde_json::from_slice::<Vec<Value>>(&std::fs::read(&path).unwrap()).unwrap()
    };
    let earlier = trace(0, &mut CPU.command("satellites", TESTDATA, &results));
    assert_eq!(trace(2, &mut CPU.command("satelites", TESTDATA, &results)), earlier);
    assert!(trace(0, &mut skysift(&["stages"])).len() < earlier.len());
}

fn doctor_passes(device: Device) {
    let report = Exit::expect(0, &mut skysift(&["doctor", "--device", device.0])).stdout;
    assert!(report.contains("  ok ") && !report.contains("FAILED"), "{report}");
    assert_eq!(report.contains("CUDA checks skipped"), device == CPU, "{report}");
    assert_eq!(report.contains("whiten median"), device == CUDA, "{report}");
}

#[test]
fn demo_keeps_a_real_run() {
    let results = CPU.run("satellites", TESTDATA);
    let before = snapshot(results.path());
    Exit::expect(1, skysift(&["demo", "--output"]).arg(results.path())).assert_logged_once("--overwrite");
    assert!(snapshot(results.path()) == before);
}

#[test]
fn without_a_gpu_only_auto_falls_back_and_it_says_why() {
    let output = TempDir::new().unwrap();
    let run = |status, device: Device| {
        Exit::expect(
            status,
            device.command("satellites", TESTDATA, output.path()).env("CUDA_VISIBLE_DEVICES", "-1"),
        )
    };
    run(1, CUDA).assert_logged_once("can't use cuda:0");
    run(2, Device("gpu")).assert_logged_once("expected auto, cpu, cuda or cuda:N");
    assert!(list(output.path()).is_empty());
    run(0, Device("auto")).assert_logged_once("using cpu");
}

#[test]
fn a_json_log_is_one_object_per_line() {
    let results = Device("auto").run("satellites --log-format json -v", TESTDATA);
    let events: Vec<Value> =
        results.exit.log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(events.iter().all(|event| event["timestamp"].is_string() && event["message"].is_string()));
    assert!(["INFO", "DEBUG"].iter().all(|level| events.iter().any(|event| event["level"] == *level)));
}

#[test]
fn a_scene_that_cannot_be_simulated_is_bad_usage() {
    let folder = TempDir::new().unwrap();
    for command in [&["bench", "--device", "cpu"][..], &["simulate", "--output", "night"]] {
        let exit = Exit::expect(2, skysift(command).args(["--size", "0x5"]).current_dir(&folder));
        exit.assert_logged_once("at least 16x16");
    }
}

#[test]
fn inspect_shows_size_and_times() {
    let exit = Exit::expect(0, skysift(&["inspect", "--json"]).arg(&list(TESTDATA)[0]));
    let shown: Value = serde_json::from_str(&exit.stdout).unwrap();
    assert_eq!([&shown["frames"], &shown["width"], &shown["height"], &shown["blank"]], [1, 128, 112, 0]);
    assert_eq!(shown["exposure"], 0.5);
    assert!(shown["time"].as_str().unwrap().starts_with("2026-01-17T22:00:00.25"), "{shown}");
}
