//! The order of frames, and what ends a sequence.

use crate::common::{CPU, Device, Image, Night, Score, on_each_device};

on_each_device! {
    a_slew_starts_a_sequence,
    a_lasting_change_of_size_starts_a_sequence,
    a_jump_in_time_starts_a_sequence,
    a_pause_on_the_same_stars_ends_nothing,
    frames_that_differ_by_a_few_rows_belong_together,
    fewer_than_three_frames_are_short,
    every_frame_of_a_brief_sequence_is_searched,
}

/// Frames in each half of a night.
const HALF: usize = 12;

fn field(seed: u32) -> Vec<Image> {
    Night::simulate(&format!("--size 320x256 --frames {} --movers 2 --snr 20 --seed {seed}", 2 * HALF))
        .images()
}

/// Runs the first half of one night and the second half of another, and expects a fresh start between them.
#[track_caller]
fn assert_split(device: Device, first: &[Image], second: &[Image], reason: &str) {
    let night = Night::of(first[..HALF].iter().chain(&second[HALF..]).cloned());
    let results = device.run("satellites", night.frames());
    let frames = results.table("frames.csv");
    assert_eq!(frames.column::<u32>("sequence"), [[0; HALF], [1; HALF]].concat());
    assert_eq!(results.statuses(), ["ok"; 2 * HALF]);
    assert_eq!(frames.numbers(["dx", "dy"])[HALF], [0.0; 2]);
    results.exit.assert_logged_once(&format!("a new sequence starts at f{HALF}.fits: {reason}"));

    let spans = results.table("tracks.csv").numbers(["first_frame", "last_frame"]);
    let halves: Vec<[usize; 2]> = spans.iter().map(|span| span.map(|frame| frame as usize / HALF)).collect();
    assert!(halves.contains(&[0, 0]) && halves.contains(&[1, 1]) && !halves.contains(&[0, 1]), "{spans:?}");
}

fn a_slew_starts_a_sequence(device: Device) {
    assert_split(device, &field(1), &field(2), "it shows another field");
}

fn a_lasting_change_of_size_starts_a_sequence(device: Device) {
    let whole = field(1);
    let cropped: Vec<_> = whole.iter().map(|image| image.cropped(280, 256)).collect();
    assert_split(device, &whole, &cropped, "the frame size has changed");
}

fn a_jump_in_time_starts_a_sequence(device: Device) {
    // Movers that went on as if there had been no pause would show a step of the clock.
    let (early, mut late) = (field(1), field(1));
    late.rotate_left(HALF);
    for image in &mut late {
        image.date = image.date.as_ref().map(|date| date.replace("-01-", "-02-"));
    }
    assert_split(device, &early, &late, "the time jumps");
}

fn a_pause_on_the_same_stars_ends_nothing(device: Device) {
    for first_late in [4, HALF] {
        let mut images = Night::simulate("--size 320x256 --frames 16 --movers 0").images();
        for image in &mut images[first_late..] {
            image.date = image.date.as_ref().map(|date| date.replace("T22:", "T23:"));
        }
        let results = device.run("satellites", Night::of(images).frames());
        assert_eq!(results.table("frames.csv").column::<u32>("sequence"), [0; 16]);
        assert_eq!(results.statuses(), ["ok"; 16]);
    }
}

fn frames_that_differ_by_a_few_rows_belong_together(device: Device) {
    let night = Night::simulate("--size 320x256 --frames 24 --movers 3 --snr 20");
    for lacking in [[0, 5, 2, 6], [6, 0, 3, 1]] {
        let images = night.images();
        let cropped = images.iter().zip(lacking.iter().cycle());
        let ragged = Night::of(cropped.map(|(image, rows)| image.cropped(320 - rows / 2, 256 - rows)));
        let results = device.run("satellites", ragged.frames());
        assert_eq!(results.statuses(), ["ok"; 24]);
        assert_eq!(results.run_file()["counts"]["sequences"], 1);
        Score::new(night.path(), &results).assert_good(0);
    }
}

fn fewer_than_three_frames_are_short(device: Device) {
    let images = field(1);
    for (count, status) in [(1, "short"), (2, "short"), (3, "ok")] {
        let results = device.run("satellites", Night::of(images[..count].to_vec()).frames());
        assert_eq!(results.statuses(), vec![status; count]);
        assert_eq!(results.exit.log.contains("needs at least 3 frames"), status == "short");
    }
}

fn every_frame_of_a_brief_sequence_is_searched(device: Device) {
    let night = Night::simulate("--size 256x256 --frames 5 --movers 3 --snr 30 --speed 4..6");
    Score::new(night.path(), &device.run("satellites", night.frames())).assert_good(1);
}

#[test]
fn a_lone_frame_of_another_size_is_unreadable_wherever_it_comes() {
    let images = field(1);
    for odd in [0, 1, 5, 9] {
        let mut images = images[..10].to_vec();
        images[odd] = images[odd].cropped(100, 90);
        let results = CPU.run_expecting(3, "satellites", Night::of(images).frames());
        let statuses: Vec<_> = (0..10).map(|frame| if frame == odd { "unreadable" } else { "ok" }).collect();
        assert_eq!(results.statuses(), statuses);
        assert_eq!(results.run_file()["counts"]["sequences"], 1);
        results.exit.assert_logged_once(&format!("f{odd}.fits is unreadable: it is 100x90"));
    }
}

#[test]
fn folders_and_globs_are_read_in_natural_order() {
    let night = Night::of(field(1).into_iter().take(12));
    let sources = |input| CPU.run("satellites", input).table("frames.csv").column::<String>("source");
    assert_eq!(sources(night.frames()), (0..12).map(|frame| format!("f{frame}.fits")).collect::<Vec<_>>());
    assert_eq!(sources(night.frames().join("f[12]*.fits")), ["f1.fits", "f2.fits", "f10.fits", "f11.fits"]);
}
