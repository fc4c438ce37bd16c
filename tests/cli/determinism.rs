//! The same input, pipeline and device give the same bytes.

use std::fs;

use crate::common::{Device, Night, assert_same_results, on_each_device};

on_each_device! {
    tables_are_the_same_on_repeat_and_with_any_threads,
    rejections_that_overflow_their_table_are_the_same_on_repeat,
    whitened_frames_are_the_same_with_any_threads,
}

fn tables_are_the_same_on_repeat_and_with_any_threads(device: Device) {
    let night = Night::simulate("--scene all --size 333x251 --frames 48 --movers 4 --snr 12");
    // A bad frame just after the knock, where frames in flight are fed again.
    fs::write(night.frame(25), "").unwrap();
    let run = |threads| device.run_expecting(3, &format!("satellites --threads {threads}"), night.frames());
    let first = run(1);
    assert!(first.table("tracks.csv").len() > 0);
    // Sixteen also brings several readers.
    for threads in [2, 5, 5, 16] {
        assert_same_results(first.path(), run(threads).path());
    }
}

/// Tracks are measured while later frames are linked, which must not decide what there is room for.
fn rejections_that_overflow_their_table_are_the_same_on_repeat(device: Device) {
    let night =
        Night::simulate("--size 384x384 --frames 500 --movers 2500 --life 10 --snr 25 --speed 0.8..3");
    let options = "--set track.min_speed=2.3 --set track.max_speed=4 --set track.max_gap=3";
    let [one, two] =
        [1, 2].map(|threads| device.run(&format!("asteroids --threads {threads} {options}"), night.frames()));
    assert!(one.table("rejected.csv").len() > 1000);
    assert_same_results(one.path(), two.path());
}

fn whitened_frames_are_the_same_with_any_threads(device: Device) {
    let night = Night::simulate("--scene all --size 211x173 --frames 16 --knock 5");
    for method in ["matched", "polynomial", "regression", "median"] {
        let arguments = format!("whiten --set whiten.method={method} --set whiten.history=9");
        let [one, five] =
            [1, 5].map(|threads| device.run(&format!("{arguments} --threads {threads}"), night.frames()));
        assert_same_results(one.path(), five.path());
    }
}
