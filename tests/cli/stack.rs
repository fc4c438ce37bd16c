//! `faint` and its `stack` stage against the truth of simulated nights.

use std::thread;
use std::time::Duration;

use crate::common::{CPU, Device, Night, Results, Score, Station, on_each_device};

on_each_device! {
    movers_that_no_frame_shows_are_found,
    movers_that_only_a_long_window_shows_are_found_within_the_memory,
    a_velocity_that_is_given_is_searched_at_any_speed,
    a_night_without_movers_has_no_track,
    bright_movers_are_one_track_each_and_leave_no_ghosts,
    no_path_leads_from_one_brief_mover_to_the_next,
    a_night_shorter_than_a_window_is_searched,
    lines_are_straight_in_time_and_not_in_frames,
    a_daemon_that_is_stopped_and_killed_finds_the_same,
}

const FAINT: &str = "--scene faint --size 288x256 --frames 90 --movers 8";

fn methods(results: &Results) -> Vec<String> {
    results.table("tracks.csv").column("method")
}

fn movers_that_no_frame_shows_are_found(device: Device) {
    let night = Night::simulate(FAINT);
    let results = device.run("faint", night.frames());
    let score = Score::new(night.path(), &results);
    score.assert_good(1);
    assert!(methods(&results).iter().all(|method| method == "stack"));
    // Points that were read off a fitted line would be far closer than 5 sigma allows.
    assert!(score.position_rms > 0.25, "{score:?}");
    assert_eq!(Score::new(night.path(), &device.run("satellites", night.frames())).missed.len(), 8);
}

fn movers_that_only_a_long_window_shows_are_found_within_the_memory(device: Device) {
    let night = Night::simulate(
        "--scene faint --size 320x320 --frames 256 --first-mover 0 --life 256 --movers 8 --snr 0.8 --speed 0.3..0.6",
    );
    let score = |command| Score::new(night.path(), &device.run(command, night.frames()));
    score("faint").assert_good(1);
    assert!(score("faint --set stack.memory=0").missed.len() >= 4);
}

fn a_velocity_that_is_given_is_searched_at_any_speed(device: Device) {
    let flags = "--scene faint --size 320x320 --frames 48 --life 48 --first-mover 0 --movers 1 --speed 4..5";
    let [bright, faint] = [20.0, 2.0].map(|snr| Night::simulate(&format!("{flags} --snr {snr}")));
    let velocity = device.run("satellites", bright.frames()).table("tracks.csv").numbers(["vx", "vy"])[0];
    assert_eq!(device.run("faint", faint.frames()).table("tracks.csv").len(), 0);
    for binning in ["", "--set calibrate.bin=2"] {
        let command = format!("faint --set stack.velocity=[{},{}] {binning}", velocity[0], velocity[1]);
        let score = Score::new(faint.path(), &device.run(&command, faint.frames()));
        assert!(score.missed.is_empty() && score.false_tracks == 0, "{score:?}");
    }
    let unsolved = device.run("faint --set stack.sky_motion=[2,90]", faint.frames());
    unsolved.exit.assert_logged_once("`stack.sky_motion` needs the frames' times and a plate solution");
}

fn a_night_without_movers_has_no_track(device: Device) {
    let night = Night::simulate("--scene all --size 288x256 --frames 90 --movers 0");
    assert_eq!(device.run("faint", night.frames()).table("tracks.csv").len(), 0);
}

fn bright_movers_are_one_track_each_and_leave_no_ghosts(device: Device) {
    for flags in
        ["--scene all --snr 4.5", "--scene slow --snr 200", "--scene streaks --snr 30", "--scene rotate"]
    {
        println!("{flags}");
        let night = Night::simulate(&format!("{flags} --size 288x256 --frames 70 --movers 6"));
        Score::new(night.path(), &device.run("faint", night.frames())).assert_good(1);
    }
}

fn no_path_leads_from_one_brief_mover_to_the_next(device: Device) {
    let flags = "--size 256x256 --frames 96 --movers 150 --life 8 --snr 6 --speed 0.8..2";
    let false_tracks = |seed| {
        let night = Night::simulate(&format!("{flags} --seed {seed}"));
        Score::new(night.path(), &device.run("faint", night.frames())).false_tracks
    };
    // In such a crowd, the linker may join two movers now and then.
    let counts = [1, 2, 3, 4, 5].map(false_tracks);
    assert!(counts.iter().sum::<usize>() <= 2, "{counts:?}");
}

fn a_night_shorter_than_a_window_is_searched(device: Device) {
    let night = Night::simulate("--size 256x256 --frames 27 --movers 6 --first-mover 0 --snr 3 --speed 1.5");
    let results = device.run("faint --set stack.frames=64 --set detect.threshold=7", night.frames());
    Score::new(night.path(), &results).assert_good(1);
    assert!(methods(&results).iter().all(|method| method == "stack"));
}

/// Five frames of every twelve are never taken, so a line in frame numbers is off by pixels.
fn lines_are_straight_in_time_and_not_in_frames(device: Device) {
    let whole =
        Night::simulate("--size 320x320 --frames 96 --movers 6 --first-mover 0 --snr 2.5 --speed 1.2");
    let mut taken = Vec::new();
    for (second, mut image) in whole.images().into_iter().enumerate().filter(|(second, _)| second % 12 < 7) {
        image.date = Some(format!("2026-03-01T21:{:02}:{:02}", second / 60, second % 60));
        taken.push(image);
    }
    let results = device.run("faint", Night::of(taken).frames());
    let speeds = results.table("tracks.csv").numbers(["vx", "vy"]);
    assert!(speeds.len() >= 4, "{speeds:?}");
    assert!(speeds.iter().all(|[vx, vy]| (vx.hypot(*vy) - 1.2).abs() < 0.08), "{speeds:?}");
}

fn a_daemon_that_is_stopped_and_killed_finds_the_same(device: Device) {
    let station = Station::new(device, Night::simulate(FAINT), "");
    station.edit(&format!(
        "output = {{ checkpoint_every = 0.02 }}\n{}",
        include_str!("../../pipelines/faint.toml")
    ));
    let mut exposed = 0;
    for (round, end) in [5, 16, 37, 48, 49, 70].into_iter().enumerate() {
        station.expose(exposed..end);
        exposed = end;
        let daemon = station.start();
        daemon.wait_for_log("following");
        thread::sleep(Duration::from_millis(300));
        if round % 2 == 0 {
            daemon.stop();
        } else {
            assert!(daemon.kill());
        }
    }
    station.observe(exposed..90);
    station.assert_equals_run_but_for_numbers();
    assert!(station.table("tracks.csv").len() >= 6);
}

#[test]
fn the_first_search_has_a_whole_window_and_noise_gives_it_few_seeds_to_coadd() {
    let night = Night::simulate("--size 768x768 --frames 48 --movers 0");
    let log = CPU.run("faint -v", night.frames()).exit.log;
    let seeds =
        log.split("seeds=").skip(1).map(|rest| rest.split(' ').next().unwrap().parse::<usize>().unwrap());
    let seeds: usize = seeds.sum();
    assert!(!log.contains("searched a window frame=15") && (1..60).contains(&seeds), "{log}");
}

#[test]
fn more_false_tracks_are_allowed_and_come_when_asked_for() {
    let night = Night::simulate("--size 384x384 --frames 120 --movers 0");
    let tracks = |rate| {
        CPU.run(&format!("faint --set stack.false_tracks={rate}"), night.frames()).table("tracks.csv").len()
    };
    assert_eq!(tracks(0.1), 0);
    assert!((1..=60).contains(&tracks(500.0)));
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let night = Night::simulate("--size 96x96 --frames 4");
    for (setting, cause) in [
        ("frames=4", "frames"),
        ("frames=500", "frames"),
        ("max_speed=0", "max_speed"),
        ("max_speed=fast", "max_speed"),
        ("false_tracks=0", "false_tracks"),
        ("sky_motion=[0,90]", "rate must be above 0"),
        ("velocity=[1]", "velocity"),
    ] {
        let results = CPU.run_expecting(2, &format!("faint --set stack.{setting}"), night.frames());
        assert!(results.exit.log.contains(cause), "{setting}: {}", results.exit.log);
    }
}
