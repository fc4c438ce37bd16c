//! Real skies: rotation, wide lenses, streaks, a drive that is off, and bad nights.

use crate::common::{Device, Image, Night, Score, on_each_device, shift_rms};

on_each_device! {
    a_turning_field_is_followed,
    a_wide_lens_is_followed_beyond_its_own_width,
    geostationary_satellites_are_no_hot_pixels,
    streaks_are_linked,
    a_close_pair_is_two_tracks_and_no_streak,
    five_frames_are_searched_from_the_first,
    cloud_and_stray_light_are_blind_and_end_nothing,
    a_slew_starts_afresh_with_no_false_track,
    uncalibrated_frames_work,
    a_bad_first_frame_spoils_nothing_after_it,
    a_streak_in_one_frame_is_reported_with_its_ends,
    results_are_in_the_inputs_pixels_after_a_crop_and_binning,
}

fn a_turning_field_is_followed(device: Device) {
    let night = Night::simulate("--scene rotate --rotation 0.1 --size 384x320 --frames 70 --movers 6");
    let results = device.run("satellites", night.frames());
    assert!(shift_rms(night.path(), &results) <= 0.02);
    Score::new(night.path(), &results).assert_good(0);
}

fn a_wide_lens_is_followed_beyond_its_own_width(device: Device) {
    let night = Night::simulate("--scene wide --drift 2.5 --size 384x288 --frames 180 --movers 8 --snr 12");
    let results = device.run("satellites", night.frames());
    assert_eq!(results.statuses(), ["ok"; 180]);
    assert_eq!(results.run_file()["counts"]["sequences"], 1);
    // The stars' coordinates are straightened once on the way, which may split the tracks that are open then.
    let score = Score::new(night.path(), &results);
    assert!(score.missed.is_empty() && score.false_tracks == 0 && score.position_rms < 0.5, "{score:?}");
    let mut starts = results.table("tracks.csv").column::<u32>("first_frame");
    starts.sort_unstable();
    starts.dedup();
    assert!(starts.len() <= score.tracks.len() + 1, "{starts:?}");
}

fn geostationary_satellites_are_no_hot_pixels(device: Device) {
    let night = Night::simulate("--scene geo --size 384x320 --frames 60 --movers 6");
    Score::new(night.path(), &device.run("satellites", night.frames())).assert_good(0);
}

fn streaks_are_linked(device: Device) {
    let night = Night::simulate("--scene streaks --size 384x320 --frames 60 --movers 8 --snr 20");
    let results = device.run("satellites", night.frames());
    let score = Score::new(night.path(), &results);
    assert!(score.missed.is_empty() && score.false_tracks <= 1, "{score:?}");
}

fn a_close_pair_is_two_tracks_and_no_streak(device: Device) {
    const ROWS: [f32; 2] = [100.0, 107.0];
    let mut images = Night::simulate("--size 256x224 --frames 50 --movers 0").images();
    for (image, column) in images[10..].iter_mut().zip((30..).step_by(5)) {
        for (index, pixel) in image.pixels.iter_mut().enumerate() {
            let [x, y] = [index % 256, index / 256].map(|place| place as f32);
            let light = |row: f32| 100.0 * (-0.5 * ((x - column as f32).hypot(y - row) / 1.4).powi(2)).exp();
            *pixel += ROWS.map(light).iter().sum::<f32>();
        }
    }
    let results = device.run("satellites", Night::of(images).frames());
    let points = results.table("points.csv").numbers(["y"]);
    let seen = ROWS.map(|row| points.iter().filter(|[y]| (y - f64::from(row)).abs() < 1.5).count());
    assert!(seen.iter().all(|&frames| frames >= 30), "{seen:?} of 40 frames");
    assert_eq!(results.table("tracks.csv").len(), 2);
}

fn five_frames_are_searched_from_the_first(device: Device) {
    let night = Night::simulate("--size 384x320 --frames 5 --movers 6 --snr 15 --speed 3..5");
    let results = device.run("asteroids", night.frames());
    Score::new(night.path(), &results).assert_good(1);
    assert!(results.table("tracks.csv").column::<u64>("first_frame").contains(&0));
}

fn cloud_and_stray_light_are_blind_and_end_nothing(device: Device) {
    let night = Night::simulate(
        "--scene drift --size 384x320 --frames 60 --movers 6 --overcast 12..24 --flooded 40..43",
    );
    let results = device.run("satellites", night.frames());
    let status =
        |frame| if (12..=24).contains(&frame) || (40..=43).contains(&frame) { "blind" } else { "ok" };
    assert_eq!(results.statuses(), (0..60).map(status).collect::<Vec<_>>());
    Score::new(night.path(), &results).assert_good(0);
}

fn a_slew_starts_afresh_with_no_false_track(device: Device) {
    let night = Night::simulate("--size 384x320 --frames 50 --movers 0 --slew 27");
    let results = device.run("satellites", night.frames());
    let expected: Vec<u32> = (0..50).map(|frame| u32::from(frame >= 27)).collect();
    assert_eq!(results.table("frames.csv").column::<u32>("sequence"), expected);
    assert_eq!((results.statuses(), results.table("tracks.csv").len()), (vec!["ok".to_owned(); 50], 0));
}

fn a_bad_first_frame_spoils_nothing_after_it(device: Device) {
    let images = Night::simulate("--size 256x224 --frames 14 --movers 0").images();
    let noise_only =
        Night::simulate("--size 256x224 --frames 1 --movers 0 --overcast 0..0").images().remove(0);
    let mut wild = images[0].clone();
    wild.pixels[999] = 1e12;
    for first in [
        Image::filled(256, 224, f32::NAN),
        Image::filled(256, 224, 65535.0),
        noise_only.mapped(|pixel| pixel / 20.0),
        wild,
    ] {
        let night = Night::of([first].into_iter().chain(images[1..].iter().cloned()));
        assert_eq!(device.run("satellites", night.frames()).statuses()[1..], ["ok"; 13]);
    }
}

fn a_streak_in_one_frame_is_reported_with_its_ends(device: Device) {
    let mut images = Night::simulate("--size 256x224 --frames 16 --movers 0").images();
    for (row, light) in (98..).zip([40.0, 110.0, 150.0, 110.0, 40.0]) {
        images[11].pixels[row * 256..][30..=220].iter_mut().for_each(|pixel| *pixel += light);
    }
    let results = device.run("satellites", Night::of(images).frames());
    assert_eq!(results.table("tracks.csv").column::<String>("method"), ["streak"]);
    let ends = results.table("points.csv").numbers(["frame", "x", "y"]);
    let has_end =
        |column: f64| ends.iter().any(|&[frame, x, y]| frame == 11.0 && (x - column).hypot(y - 100.0) < 3.0);
    assert!(ends.len() == 2 && has_end(30.0) && has_end(220.0), "{ends:?}");
}

fn uncalibrated_frames_work(device: Device) {
    let night = Night::simulate("--scene all --uncalibrated --size 384x320 --frames 60 --movers 6 --snr 12");
    Score::new(night.path(), &device.run("satellites", night.frames())).assert_good(0);
}

fn results_are_in_the_inputs_pixels_after_a_crop_and_binning(device: Device) {
    let night =
        Night::simulate("--scene drift --star-sigma 2.5 --size 512x448 --frames 40 --movers 5 --snr 15");
    let pipeline = night.path().join("binned.toml");
    let others = r#"{ type = "shift" }, { type = "whiten" }, { type = "detect" }, { type = "track" }"#;
    Image::filled(512, 448, 50.0).write(night.path().join("dark.fits"));
    let text = format!(
        r#"stage = [{{ type = "calibrate", dark = "dark.fits", crop = [13, 9, 490, 430], bin = 2 }}, {others}]"#
    );
    std::fs::write(&pipeline, text).unwrap();
    let results = device.run(pipeline.to_str().unwrap(), night.frames());
    assert!(shift_rms(night.path(), &results) <= 0.05);
    Score::new(night.path(), &results).assert_good(0);
}
