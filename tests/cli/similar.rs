//! `similar`: its examples do their jobs, and its history outlives a restart.

use std::fs;

use crate::common::{Device, Image, Night, Station, on_each_device};
use crate::examples::run_example;

on_each_device!(artefacts, frozen, neighbours, a_restart_keeps_the_history);

fn artefacts(device: Device) {
    // A doughnut that lights up in one place in every seventh frame.
    let mut images = Night::simulate("--size 256x224 --frames 40 --movers 0").images();
    for image in images.iter_mut().skip(9).step_by(7) {
        for (pixel, value) in image.pixels.iter_mut().enumerate() {
            let radius = ((pixel % 256) as f32 - 100.0).hypot((pixel / 256) as f32 - 80.0);
            *value += 150.0 * (-(radius - 1.5).powi(2)).exp();
        }
    }
    let results = run_example(device, "artefacts", &Night::of(images));
    let detections = results.table("detections.csv").numbers(["frame", "x", "y"]);
    let pairs = results.table("similar.csv").numbers(["frame", "item", "match"]);
    assert!(pairs.len() >= 4, "{pairs:?}");
    for [frame, item, other] in pairs {
        let [item, other] = [item, other].map(|row| detections[row as usize]);
        assert!(item[0] == frame && other[0] < frame);
        assert!(
            [item, other].iter().all(|[_, x, y]| (x - 100.0).hypot(y - 80.0) < 3.0),
            "{item:?} {other:?}"
        );
    }
}

fn frozen(device: Device) {
    // The camera repeats frame 2. The mount leaves at frame 6, and is back at frame 10.
    let images = Night::simulate("--size 256x224 --frames 12 --slew 6 --movers 0").images();
    let night = Night::of(
        [0, 1, 2, 2, 3, 4, 6, 7, 8, 9, 5].map(|index| Image { date: None, ..images[index].clone() }),
    );
    let rows =
        run_example(device, "frozen", &night).table("similar.csv").numbers(["item", "match", "cosine"]);
    assert_eq!(rows.len(), 10);
    for [frame, other, cosine] in rows {
        assert_eq!(cosine == 1.0, (frame, other) == (3.0, 2.0), "{frame} {other} {cosine}");
        assert_eq!(cosine < 0.5, frame == 6.0, "{frame} {other} {cosine}");
        assert!(frame != 10.0 || other < 6.0);
    }
}

fn neighbours(device: Device) {
    // Four waves of each period, at four strengths.
    let wave = |n: usize| (1 + n / 64 / 25) as f32 * (0.1 * (1 + n / 64 % 25) as f32 * (n % 64) as f32).sin();
    let curves = Image { pixels: (0..6400).map(wave).collect(), ..Image::filled(64, 100, 0.0) };
    let rows = run_example(device, "neighbours", &Night::of([curves])).table("similar.csv");
    assert_eq!(rows.len(), 300);
    for [item, other, cosine] in rows.numbers(["item", "match", "cosine"]) {
        assert!(item != other && item % 25.0 == other % 25.0 && cosine > 0.999999, "{item} {other} {cosine}");
    }
}

fn a_restart_keeps_the_history(device: Device) {
    let station = Station::new(device, Night::simulate("--size 160x128 --frames 40 --movers 3"), "");
    station.edit(
        "stage = [{ type = 'similar', name = 'views', over = 'frames', history = 7 }, { type = 'shift' },
            { type = 'whiten' }, { type = 'detect' }, { type = 'similar', over = 'detections', history = 30 }]",
    );
    for frames in [0..17, 17..29, 29..40] {
        station.observe(frames);
    }
    let run = device.run(&station.pipeline(), station.input());
    let [daemons, runs] =
        [&*station.output, run.path()].map(|folder| fs::read(folder.join("similar.csv")).unwrap());
    assert!(daemons == runs);
    let stages = run.table("similar.csv").column::<String>("stage");
    assert!(
        ["views", "similar"].iter().all(|name| stages.iter().filter(|stage| stage == name).count() > 100)
    );
}
