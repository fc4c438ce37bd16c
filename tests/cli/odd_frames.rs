//! Frames that can be read, but are not what the stages hope for.

use crate::common::{Device, Image, Night, Score, on_each_device};

on_each_device! {
    tiny_and_thin_frames_are_processed,
    frames_without_a_picture_are_blind,
    a_track_outlasts_blind_frames,
    the_units_of_the_pixels_do_not_matter,
    pixels_that_are_not_finite_are_blank,
    the_shortest_and_longest_histories_work,
}

fn night() -> Night {
    Night::simulate("--size 224x192 --frames 30 --movers 3 --snr 15")
}

fn tiny_and_thin_frames_are_processed(device: Device) {
    let images = Night::simulate("--size 200x200 --frames 10 --movers 0").images();
    for (width, height) in [(1, 1), (1, 200), (200, 1), (17, 5), (33, 33)] {
        let night = Night::of(images.iter().map(|image| image.cropped(width, height)));
        let results = device.run("satellites", night.frames());
        assert_eq!(
            (results.statuses().len(), results.table("tracks.csv").len()),
            (10, 0),
            "{width}x{height}"
        );
    }
}

fn frames_without_a_picture_are_blind(device: Device) {
    for value in [0.0, 65535.0, f32::NAN] {
        let results = device.run("satellites", Night::of(vec![Image::filled(96, 80, value); 10]).frames());
        assert_eq!(results.statuses(), ["blind"; 10], "{value}");
        results.exit.assert_logged_once("no frame could be processed");
    }
}

fn a_track_outlasts_blind_frames(device: Device) {
    let night = night();
    for (frame, value) in [(13, 65535.0), (14, f32::NAN), (15, 0.0)] {
        Image::read(night.frame(frame)).mapped(|_| value).write(night.frame(frame));
    }
    let results = device.run("satellites", night.frames());
    assert_eq!(results.statuses(), [&["ok"; 13][..], &["blind"; 3], &["ok"; 14]].concat());
    assert!(!results.exit.log.contains("no frame could be processed"));
    Score::new(night.path(), &results).assert_good(0);
}

fn the_units_of_the_pixels_do_not_matter(device: Device) {
    let night = night();
    let noise_in = |scale: f32, offset: f32| {
        let changed =
            Night::of(night.images().iter().map(|image| image.mapped(|value| value * scale + offset)));
        let results = device.run("satellites", changed.frames());
        Score::new(night.path(), &results).assert_good(0);
        results.table("frames.csv").column::<f32>("noise")[29] / scale
    };
    let usual = noise_in(1.0, 0.0);
    for (scale, offset) in [(1e-20, 0.0), (1e30, 0.0), (1.0, -70_000.0)] {
        let noise = noise_in(scale, offset);
        assert!((noise / usual - 1.0).abs() < 0.01, "times {scale} plus {offset}: {noise} against {usual}");
    }
}

fn pixels_that_are_not_finite_are_blank(device: Device) {
    let night = night();
    let spoiled = |frame: usize| (0..12).map(move |count| 3001 * count + 97 * frame);
    for (frame, mut image) in night.images().into_iter().enumerate() {
        for (pixel, &value) in spoiled(frame).zip([f32::NAN, f32::INFINITY, f32::NEG_INFINITY].iter().cycle())
        {
            image.pixels[pixel] = value;
        }
        image.write(night.frame(frame));
    }
    Score::new(night.path(), &device.run("satellites", night.frames())).assert_good(0);
    let last = Image::read(device.run("whiten", night.frames()).path().join("frames/sky_00029.fits"));
    assert!(spoiled(29).all(|pixel| last.pixels[pixel].is_nan()));
    assert!(last.pixels.iter().filter(|pixel| !pixel.is_finite()).count() < last.pixels.len() / 20);
}

fn the_shortest_and_longest_histories_work(device: Device) {
    let night = Night::simulate("--size 224x192 --frames 72 --movers 3 --snr 20 --speed 2..4");
    for history in [2, 64] {
        let results = device.run(&format!("satellites --set whiten.history={history}"), night.frames());
        Score::new(night.path(), &results).assert_good(0);
    }
}
