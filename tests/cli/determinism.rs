//! The same input, pipeline and device give the same bytes.

use std::fs;

use crate::common::{Device, Night, assert_same_results, on_each_device};

on_each_device! {
    tables_are_the_same_on_repeat_and_with_any_threads,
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

fn whitened_frames_are_the_same_with_any_threads(device: Device) {
    let night = Night::simulate("--scene all --size 211x173 --frames 16 --knock 5");
    for method in ["matched", "polynomial", "regression", "median"] {
        let arguments = format!("whiten --set whiten.method={method} --set whiten.history=9");
        let [one, five] =
            [1, 5].map(|threads| device.run(&format!("{arguments} --threads {threads}"), night.frames()));
        assert_same_results(one.path(), five.path());
    }
}
