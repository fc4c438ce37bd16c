//! The daemon's signals, and pipelines that change.

use std::fs;

use crate::common::{CPU, Device, Exit, Image, Night, SEARCH, Station, list, on_each_device, wait_for};

on_each_device!(a_reload_starts_a_new_sequence_and_loses_no_frame);

fn sequences(station: &Station) -> Vec<u32> {
    station.table("frames.csv").column("sequence")
}

#[test]
fn either_signal_writes_the_open_tracks() {
    for signal in ["TERM", "INT"] {
        let station = Station::new(CPU, Night::long(40), "");
        station.expose(0..25);
        let mut daemon = station.start();
        assert_eq!(daemon.wait_for_frames(25)["tracks"], 0);
        daemon.signal(signal);
        assert_eq!(daemon.wait().code(), Some(0));
        assert!(station.table("tracks.csv").len() > 0);
        station.assert_equals_run();
    }
}

fn a_reload_starts_a_new_sequence_and_loses_no_frame(device: Device) {
    let station = Station::new(device, Night::long(60), "");
    station.expose(0..30);
    let daemon = station.start();
    daemon.wait_for_frames(30);
    station.edit(&format!("{SEARCH}sink = [{{ type = 'frames' }}]"));
    daemon.signal("HUP");
    daemon.wait_for_log("from frame 30");
    station.expose(30..60);
    daemon.wait_for_frames(60);
    daemon.stop();
    assert_eq!(sequences(&station), [[0; 30], [1; 30]].concat());
    assert_eq!(list(station.output.join("frames")).len(), 30);
    station.assert_whole(60);
}

#[test]
fn a_bad_or_unchanged_reload_changes_nothing() {
    let station = Station::new(CPU, Night::long(60), "");
    station.expose(0..30);
    let daemon = station.start();
    daemon.wait_for_frames(30);
    let dark = station.input().with_file_name("dark.fits");
    Image::filled(8, 8, 1.0).write(dark);
    let misfit = SEARCH.replace("[{", "[{ type = 'calibrate', dark = 'dark.fits' }, {");
    for (refusals, (pipeline, cause)) in
        (1..).zip([("stage = [{ type = 'shfit' }]", "shfit"), (&misfit, "8x8")])
    {
        station.edit(pipeline);
        daemon.signal("HUP");
        let status =
            daemon.wait_for_status("a refusal", |status| status["process"]["refused_reloads"] == refusals);
        assert!(status["healthy"] == true && daemon.log().contains(cause), "{status}");
    }
    station.edit(SEARCH);
    daemon.signal("HUP");
    daemon.wait_for_log("has not changed");
    station.expose(30..60);
    daemon.wait_for_frames(60);
    daemon.stop();
    station.assert_equals_run();
}

#[test]
fn a_reloaded_pipeline_that_fails_gives_way_to_the_old_one() {
    let untimed = Night::of([]);
    for (index, image) in Night::long(60).images().iter().enumerate() {
        Image { date: None, ..image.clone() }.write(untimed.frame(index));
    }
    let station = Station::new(CPU, untimed, "");
    station.expose(0..30);
    let daemon = station.start();
    daemon.wait_for_frames(30);
    station.edit(&SEARCH.replace("'track'", "'track', max_speed = '3 px/s'"));
    daemon.signal("HUP");
    daemon.wait_for_log("from frame 30");
    station.expose(30..60);
    daemon.wait_for_log("the old one keeps running");
    daemon.wait_for_frames(60);
    daemon.stop();
    station.assert_whole(60);
}

#[test]
fn a_pipeline_that_is_edited_before_a_restart_keeps_what_is_there() {
    let station = Station::new(CPU, Night::long(90), "");
    station.observe(0..30);
    let tracks = std::fs::read(station.output.join("points.csv")).unwrap();
    station.edit(&SEARCH.replace("'whiten'", "'whiten', history = 9"));
    assert!(station.observe(30..60).contains("a new sequence starts"));
    station.assert_whole(60);
    assert!(std::fs::read(station.output.join("points.csv")).unwrap().starts_with(&tracks));

    // Tables whose stages are gone stay, with the tracks that were open.
    let points = station.table("points.csv").len();
    station.edit("stage = [{ type = 'shift' }]");
    station.observe(60..90);
    assert_eq!(station.table("points.csv").len(), points);
    assert_eq!(sequences(&station), [[0; 30], [1; 30], [2; 30]].concat());
}

#[test]
fn what_could_never_work_is_refused_at_once() {
    let station = Station::new(CPU, Night::long(40), "");
    station.expose(0..1);
    let file = &list(station.input())[0];
    Exit::expect(1, &mut CPU.daemon("satellites", file, &station.output)).assert_logged_once("skysift run");
    Exit::expect(1, &mut CPU.daemon("satellites", station.input(), &station.input()))
        .assert_logged_once("among the input");
    let mut siteless =
        CPU.daemon("satellites --set daemon.sun_altitude=-6", station.input(), &station.output);
    Exit::expect(2, &mut siteless).assert_logged_once("latitude and longitude");
    assert!(!station.output.exists());
}

#[test]
#[cfg(target_os = "linux")]
fn sighup_before_the_daemon_has_a_handler_kills_nothing() {
    use rustix::process::{Pid, Signal, kill_process};

    let station = Station::new(CPU, Night::simulate("--size 160x128 --frames 12"), "");
    station.expose(0..12);
    let daemon = station.start();
    // Nothing can act before the loader has mapped the program. From then on, one of these masks has SIGHUP.
    wait_for("the program's first instructions", || {
        let status = fs::read_to_string(format!("/proc/{}/status", daemon.id())).unwrap();
        let mask = |name| u64::from_str_radix(status.split(name).nth(1)?.split_whitespace().next()?, 16).ok();
        ((mask("SigBlk:")? | mask("SigCgt:")?) & 1 == 1).then_some(())
    });
    kill_process(Pid::from_raw(daemon.id() as i32).unwrap(), Signal::HUP).unwrap();
    daemon.wait_for_log("reloaded the pipeline, which has not changed");
    daemon.wait_for_frames(12);
    daemon.stop();
}
