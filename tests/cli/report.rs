//! `report.html` of runs and daemons: its data, and what becomes of it. `report_page` has the browser's side.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::{
    CPU, Daemon, Device, Exit, Night, SEARCH, Station, TESTDATA, Table, copy_folder, on_each_device, wait_for,
};

on_each_device! {
    it_agrees_with_the_tables,
    what_no_frame_shows_stands_out_in_its_stack,
    a_starless_video_is_searched_and_is_no_clear_sky,
    a_daemons_is_that_of_a_run_after_kills_and_stops,
}

const REPORT: &str = "sink = [{ type = 'report' }]\n";
const NIGHT: &str = "--size 96x96 --frames 48 --movers 2 --snr 15 --speed 1..2";

/// The markup before a report's data, the data, and the markup after it.
pub fn parts(folder: &Path) -> (String, Value, String) {
    const START: &str = "type=\"application/json\">";
    let page = fs::read_to_string(folder.join("report.html")).unwrap();
    let (before, rest) = page.split_at(page.find(START).unwrap() + START.len());
    let (data, after) = rest.split_at(rest.find("</script>").unwrap());
    (before.to_owned(), serde_json::from_str(data).unwrap(), after.to_owned())
}

fn data(folder: &Path) -> Value {
    parts(folder).1
}

/// Fails unless it has the frames and the tracks of the tables beside it. Returns those tracks.
#[track_caller]
pub fn assert_whole(folder: &Path) -> Vec<Value> {
    let (data, columns) = (data(folder), ["track", "first_frame", "last_frame", "points", "vx", "vy", "snr"]);
    assert_eq!(data["night"]["extent"]["frames"], Table::read(folder.join("frames.csv")).len());
    let tracks = data["tracks"].as_array().unwrap().clone();
    let shown = Vec::from_iter(tracks.iter().map(|track| columns.map(|name| track[name].as_f64().unwrap())));
    assert!(!shown.is_empty());
    assert_eq!(shown, Table::read(folder.join("tracks.csv")).numbers(columns));
    tracks
}

fn it_agrees_with_the_tables(device: Device) {
    let results = device.run("satellites", TESTDATA);
    let points = results.table("points.csv").numbers(["frame", "flux", "x"]);
    let shifts = results.table("frames.csv").column::<f64>("dx");
    let transparencies = results.table("frames.csv").column::<f64>("transparency");
    let tracks = assert_whole(results.path());
    let samples = Vec::from_iter(tracks.iter().flat_map(|track| track["samples"].as_array().unwrap()));
    assert_eq!(samples.len(), points.len());
    for (sample, [frame, flux, x]) in samples.into_iter().zip(points) {
        assert_eq!(sample[0].as_f64(), Some(frame));
        assert!(
            (sample[2].as_f64().unwrap() - flux / transparencies[frame as usize]).abs() < 0.01,
            "{sample}"
        );
        assert!((sample[4].as_f64().unwrap() - (x - shifts[frame as usize])).abs() < 0.2, "{sample}");
    }
    for track in tracks {
        assert_eq!(track["blinks"].as_array().unwrap().len(), 8);
        assert!(track["stack"]["step"].as_f64() > Some(0.125), "the stack has no bright object");
    }
    let picture = &data(results.path())["night"]["sequences"][0]["picture"];
    assert_eq!(json!([picture["frame"], picture["width"], picture["height"]]), json!([0, 128, 112]));
    assert!(!results.path().join(".skysift-report").exists());
}

fn a_starless_video_is_searched_and_is_no_clear_sky(device: Device) {
    let night = Night::simulate("--size 160x128 --frames 16 --movers 0 --overcast 0..15");
    let results = device.run("meteors", night.frames());
    assert_eq!(results.statuses(), ["ok"; 16]);
    assert_eq!(results.run_file()["counts"]["starless"], 16);
    assert!(results.exit.stdout.contains("starless    16 (searched, but no star is seen)"));
    let night = &data(results.path())["night"];
    let spell = &night["spells"][0];
    assert_eq!(json!([night["starless"], spell["status"], spell["frames"]]), json!([16, "starless", 16]));
}

fn what_no_frame_shows_stands_out_in_its_stack(device: Device) {
    let night = Night::simulate("--scene faint --size 128x112 --frames 64 --movers 3");
    let mut tracks = assert_whole(device.run("faint", night.frames()).path());
    tracks.retain(|track| track["method"] == "stack");
    assert!(!tracks.is_empty());
    for track in tracks {
        let levels = BASE64_STANDARD.decode(track["stack"]["levels"].as_str().unwrap()).unwrap();
        let middle = f64::from(levels[8 * 16 + 8].cast_signed()) * track["stack"]["step"].as_f64().unwrap();
        assert!(middle > 0.5 * track["snr"].as_f64().unwrap(), "{track}");
        assert_eq!(
            track["blinks"].as_array().unwrap().len() as u64,
            track["points"].as_u64().unwrap().min(8)
        );
    }
}

fn a_daemons_is_that_of_a_run_after_kills_and_stops(device: Device) {
    let station =
        Station::new(device, Night::simulate(NIGHT), &format!("{REPORT}output.checkpoint_every = 0.02"));
    for end in [12, 24, 36] {
        station.expose(end - 12..end);
        let daemon = station.start();
        daemon.wait_for_frames(end);
        if end == 24 {
            daemon.stop();
            assert_whole(&station.output);
        } else {
            assert!(daemon.kill());
        }
    }
    station.observe(36..48);
    let run = device.run(&station.pipeline(), station.input());
    let mut expected = data(run.path());
    expected["state"] = "interrupted".into();
    assert!(data(&station.output) == expected);
}

#[test]
fn a_daemon_writes_it_as_it_goes_and_takes_up_a_new_title() {
    let night = Night::simulate("--size 160x128 --frames 24 --movers 2 --snr 15");
    let station = Station::new(CPU, night, &format!("{REPORT}daemon.nightly = true"));
    station.expose(0..12);
    let (daemon, night) = (station.start(), station.output.join("2026-01-17"));
    wait_for("a report", || night.join("report.html").exists().then_some(()));
    station.edit(&format!("{SEARCH}daemon.nightly = true\nsink = [{{ type = 'report', title = 'North' }}]"));
    daemon.signal("HUP");
    daemon.wait_for_status("the reload", |status| status["process"]["reloads"] == 1);
    station.expose(12..24);
    daemon.wait_for_frames(24);
    daemon.stop();
    assert_whole(&night);
    assert_eq!(data(&night)["title"], "North");
}

#[test]
fn a_run_that_began_without_one_is_resumed_and_reported_whole() {
    let station = Station::new(CPU, Night::long(200), "output.checkpoint_every = 0");
    station.expose(0..200);
    let run = Daemon::start(&mut CPU.command(&station.pipeline(), station.input(), &station.output));
    wait_for("a checkpoint", || station.output.join("skysift.checkpoint.previous").exists().then_some(()));
    assert!(run.kill(), "it finished too soon");
    Exit::expect(0, &mut CPU.command("satellites", station.input(), &station.output))
        .assert_logged_once("resuming it at frame");
    assert!(assert_whole(&station.output).last().unwrap()["stack"].is_object());
}

#[test]
fn a_stored_night_of_version_1_gets_one() {
    let (night, output) = (Night::simulate(NIGHT).a_day_later(), TempDir::new().unwrap());
    copy_folder("testdata/stopped-v1", output.path());
    let daemon =
        Daemon::start(&mut CPU.daemon("satellites --set whiten.history=4", night.frames(), output.path()));
    daemon.wait_for_frames(78);
    daemon.stop();
    assert!(assert_whole(output.path())[0]["first_frame"].as_u64() < Some(30));
}

#[test]
fn overwrite_removes_it_and_never_one_of_yours() {
    let results = CPU.run("satellites", TESTDATA);
    Exit::expect(0, &mut CPU.command("whiten --overwrite", TESTDATA, results.path()));
    assert!(!results.path().join("report.html").exists());

    let (empty, mine) = (TempDir::new().unwrap(), |folder: &Path| folder.join("report.html"));
    for (folder, status) in [(results.path(), 0), (empty.path(), 1)] {
        fs::write(mine(folder), "mine").unwrap();
        Exit::expect(status, &mut CPU.command("satellites --overwrite", TESTDATA, folder))
            .assert_logged_once("report.html is in the way");
        assert_eq!(fs::read(mine(folder)).unwrap(), b"mine");
    }
}
