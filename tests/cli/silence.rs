//! A daemon whose camera stops, or never starts.

use std::fs;

use crate::common::{CPU, Daemon, Night, SEARCH, Station, wait_for};
use crate::report_page::body_of;

const IMPATIENT: &str = "daemon.close_after = 1\nsink = [{ type = 'report' }]\n";

/// Until it has written the open tracks after at least so many frames.
fn wait_for_pause(daemon: &Daemon, frames: usize) {
    let pauses = || daemon.log().matches("the open tracks have been written").count();
    daemon.wait_for_frames(frames);
    wait_for("a pause", || (pauses() == daemon.log().matches(", from frame ").count()).then_some(()));
}

#[test]
fn by_default_the_open_tracks_are_written_and_reported() {
    let station = Station::new(CPU, Night::long(40), "sink = [{ type = 'report' }]");
    station.expose(0..25);
    let daemon = station.start();
    wait_for_pause(&daemon, 25);
    station.assert_equals_run();
    let (status, tracks) = (daemon.status(), station.table("tracks.csv").len());
    assert!(tracks > 0 && status["tracks"] == tracks && status["open_tracks"] == 0, "{status}");
    let (code, report) = daemon.get("/report.html");
    assert!(code == 200 && report.contains(&format!("\"track_count\":{tracks},")));
}

#[test]
fn they_go_on_if_the_camera_does() {
    let station = Station::new(CPU, Night::long(40), IMPATIENT);
    let daemon = station.start();
    for frames in [0..5, 5..20, 20..40] {
        station.expose(frames.clone());
        wait_for_pause(&daemon, frames.end);
    }
    assert_eq!(daemon.status()["tracks"], station.table("tracks.csv").len());
    daemon.stop();
    station.assert_equals_run_but_for_numbers();
}

#[test]
fn a_reload_meanwhile_loses_no_track_that_only_the_last_stack_shows() {
    let night = Night::simulate("--scene faint --size 128x112 --frames 48 --movers 3");
    let station = Station::new(CPU, night, "");
    let faint = fs::read_to_string("pipelines/faint.toml").unwrap();
    station.edit(&format!("{faint}\n[daemon]\nclose_after = 1"));
    station.expose(0..48);
    let daemon = station.start();
    wait_for_pause(&daemon, 48);
    let written = fs::read_to_string(station.output.join("points.csv")).unwrap();
    assert!(station.table("tracks.csv").column::<String>("method").contains(&"stack".into()));
    station.edit(SEARCH);
    daemon.signal("HUP");
    wait_for("the new pipeline", || (daemon.log().matches("from frame 48").count() >= 2).then_some(()));
    daemon.stop();
    assert_eq!(fs::read_to_string(station.output.join("points.csv")).unwrap(), written);
}

#[test]
fn a_camera_that_is_dead_from_the_start_is_silent() {
    let station = Station::new(CPU, Night::of([]), "daemon.nightly = true");
    let status = station.start().wait_for_status("silence", |status| status["state"] == "silent");
    assert_eq!(status["frames"], 0);
}

#[test]
#[ignore = "needs chromium"]
fn chromium_does_not_say_in_its_report_that_a_running_daemon_has_stopped() {
    let station = Station::new(CPU, Night::long(40), IMPATIENT);
    station.observe(0..25);
    let daemon = station.start();
    wait_for_pause(&daemon, 25);
    let page = body_of(&station.output.join("report.html"));
    assert!(page.contains("id=\"detail\">Not finished") && !page.contains("Stopped"), "{page}");
}
