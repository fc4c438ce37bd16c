//! Names out of order, wrong stamps, clocks that step, and coarse or missing times.

use std::fs;
use std::ops::Range;

use jiff::{SignedDuration, Timestamp};

use crate::common::{
    CPU, Device, Exit, Image, Night, Results, Station, assert_same_tables, on_each_device, skysift,
};

on_each_device! {
    a_clock_that_steps_either_way_splits_nothing,
}

const FRAMES: usize = 30;
const MOVERS: usize = 3;

fn images() -> Vec<Image> {
    Night::simulate(&format!(
        "--size 160x128 --frames {FRAMES} --movers {MOVERS} --snr 20 --speed 1..2 --seed 2"
    ))
    .images()
}

/// The `images`, each stamped so many `seconds` after ten o'clock.
fn stamped(images: &[Image], seconds: impl Fn(usize) -> f64) -> Night {
    let start: Timestamp = "2026-01-17T22:00:00Z".parse().unwrap();
    let date = |frame| (start + SignedDuration::from_secs_f64(seconds(frame))).to_string();
    Night::of((0..).zip(images).map(|(frame, image)| Image { date: Some(date(frame)), ..image.clone() }))
}

fn with_error(images: &[Image], wrong: &Range<usize>, error: f64) -> Night {
    stamped(images, |frame| frame as f64 / 2.0 + if wrong.contains(&frame) { error } else { 0.0 })
}

/// The results are those of the `sound` night, but that the `wrong` frames have a reason in place of a time.
#[track_caller]
fn assert_only_times_are_lost(results: &Results, sound: &Results, wrong: &Range<usize>) {
    assert_eq!(sound.table("tracks.csv").len(), MOVERS);
    for name in ["frames.csv", "points.csv"] {
        let (table, sound) = (results.table(name), sound.table(name));
        let frames = sound.column::<usize>("frame");
        let mut times = sound.column::<String>("time");
        times
            .iter_mut()
            .zip(&frames)
            .filter(|(_, frame)| wrong.contains(frame))
            .for_each(|(time, _)| time.clear());
        assert_eq!((table.column("frame"), table.column("time")), (frames, times), "{name}");
    }
    let columns = ["first_frame", "last_frame", "vx", "vy"];
    assert_eq!(results.table("tracks.csv").numbers(columns), sound.table("tracks.csv").numbers(columns));
    let frames = results.table("frames.csv");
    assert_eq!(frames.column::<u32>("sequence"), [0; FRAMES]);
    let explained = Vec::from_iter(frames.column::<String>("reason").iter().map(|reason| !reason.is_empty()));
    assert_eq!(explained, Vec::from_iter((0..FRAMES).map(|frame| wrong.contains(&frame))));
}

#[test]
fn run_and_batch_take_frames_in_order_of_time() {
    let night = with_error(&images(), &(0..0), 0.0);
    let name = |frame: usize| format!("Light_-10.{}C_{frame:04}.fit", frame * 7 % 3);
    for frame in 0..FRAMES {
        fs::rename(night.frames().join(format!("f{frame}.fits")), night.frames().join(name(frame))).unwrap();
    }
    let run = CPU.run("satellites", night.frames());
    assert_eq!(run.table("frames.csv").column::<String>("source"), Vec::from_iter((0..FRAMES).map(name)));
    assert_eq!(run.table("tracks.csv").len(), MOVERS);

    let output = tempfile::tempdir().unwrap();
    let mut batch = skysift(&["batch", "satellites", "--device", "cpu", "--input"]);
    Exit::expect(0, batch.arg(night.path()).arg("--output").arg(output.path()));
    assert_same_tables(&output.path().join("frames"), run.path());
}

#[test]
fn a_wrong_stamp_costs_only_its_own_time() {
    let images = images();
    let sound = CPU.run("satellites", with_error(&images, &(0..0), 0.0).frames());
    for (frame, error) in [(0, -3e8), (14, 300.0), (14, -3.2), (FRAMES - 1, 3e8)] {
        let wrong = frame..frame + 1;
        let results = CPU.run("satellites", with_error(&images, &wrong, error).frames());
        assert_only_times_are_lost(&results, &sound, &wrong);
        results.exit.assert_logged_once(&format!("f{frame}.fits is dated"));
    }
}

fn a_clock_that_steps_either_way_splits_nothing(device: Device) {
    let (images, later) = (images(), 16..FRAMES);
    let sound = device.run("satellites", with_error(&images, &(0..0), 0.0).frames());
    for (error, step) in
        [(-3600.0, "back by 3600"), (-2.25, "back by 2.25"), (5.0, "forward by 5"), (3e8, "forward")]
    {
        let results = device.run("satellites", with_error(&images, &later, error).frames());
        assert_only_times_are_lost(&results, &sound, &later);
        results.exit.assert_logged_once(&format!("the clock steps {step}"));
    }
}

#[test]
fn a_daemon_that_stops_around_a_step_gives_the_tables_of_run() {
    for error in [-20.0, 20.0] {
        let night = with_error(&images(), &(16..FRAMES), error);
        for frame in 0..FRAMES {
            fs::rename(night.frames().join(format!("f{frame}.fits")), night.frame(frame)).unwrap();
        }
        let station = Station::new(CPU, night, "");
        [0..16, 16..22, 22..FRAMES].into_iter().for_each(|frames| drop(station.observe(frames)));
        station.assert_equals_run();
        assert_eq!(station.table("tracks.csv").len(), MOVERS);
        assert_eq!(station.table("frames.csv").column::<String>("time")[16..], [""; FRAMES - 16]);
    }
}

#[test]
fn a_pause_keeps_its_times_and_its_tracks() {
    let mut images = images();
    images.drain(14..20);
    let results = CPU.run("satellites", Night::of(images).frames());
    assert_eq!(results.table("tracks.csv").len(), MOVERS);
    assert_eq!(results.run_file()["counts"]["untimed"], 0);
}

#[test]
fn whole_second_stamps_give_the_same_speeds() {
    let images = images();
    let speeds = |night: Night| {
        let mut speeds = CPU.run("satellites", night.frames()).table("tracks.csv").column::<f64>("vx");
        speeds.sort_by(f64::total_cmp);
        speeds
    };
    let exact = speeds(stamped(&images, |frame| frame as f64));
    for cadence in [0.3, 1.5] {
        let rounded = speeds(stamped(&images, |frame| (cadence * frame as f64).floor()));
        assert_eq!(rounded.len(), MOVERS);
        assert!(rounded.iter().zip(&exact).all(|(a, b)| (a - b).abs() < 0.04), "{rounded:?} for {exact:?}");
    }
}

#[test]
fn frames_with_no_time_are_reported() {
    let night = Night::of(images().into_iter().take(5).map(|image| Image { date: None, ..image }));
    let results = CPU.run("satellites", night.frames());
    results.exit.assert_logged_once("f0.fits has no time");
    assert_eq!(results.run_file()["counts"]["untimed"], 5);
}
