//! The kinds of night that real observers have, each searched by a built-in pipeline as it ships.

use crate::common::{Device, Night, Results, Score, on_each_device, shift_rms};

on_each_device! {
    a_warm_sensor_is_registered_on_its_stars,
    tracks_cross_a_meridian_flip,
    ring_shaped_stars_are_stars,
    very_wide_stars_need_no_binning,
    a_comet_is_one_track,
    lit_cloud_hides_no_mover,
    three_frames_are_enough,
    frames_of_unequal_height_belong_together,
    a_followed_target_is_found_among_trailed_stars,
    a_flashing_satellite_is_one_track,
    a_fireball_is_one_track,
    a_shaking_camera_is_followed,
    a_clouded_start_is_blind,
    repeated_video_frames_give_no_false_track,
    frames_that_another_program_aligned_give_no_false_track,
    banding_is_no_streak,
    tracks_cross_the_pauses_between_bursts,
    bleeding_stars_are_no_movers,
    a_followed_target_that_no_frame_shows_is_stacked,
}

/// Searches a simulated night. Fails unless each mover is one track, and nothing else is.
#[track_caller]
fn search(device: Device, pipeline: &str, flags: &str) -> (Night, Results) {
    let night = Night::simulate(&format!("--size 320x256 {flags}"));
    let results = device.run(pipeline, night.frames());
    let score = Score::new(night.path(), &results);
    let is_whole = score.missed.is_empty() && score.tracks.values().all(|&tracks| tracks == 1);
    assert!(!score.tracks.is_empty() && is_whole && score.false_tracks == 0, "{score:?}");
    (night, results)
}

/// Fails unless every track begins before the frame `first` and ends after `last`.
#[track_caller]
fn assert_tracks_span(results: &Results, first: f64, last: f64) {
    let spans = results.table("tracks.csv").numbers(["first_frame", "last_frame"]);
    assert!(spans.iter().all(|&[from, to]| from < first && to > last), "{spans:?}");
}

fn a_warm_sensor_is_registered_on_its_stars(device: Device) {
    let flags = "--trouble warm --weather --drift 0.4 --frames 30 --movers 4 --snr 12 --speed 1..2";
    let (night, results) = search(device, "asteroids", flags);
    assert!(shift_rms(night.path(), &results) <= 0.1);
}

fn tracks_cross_a_meridian_flip(device: Device) {
    let flags = "--trouble flip,warm --drift 0.2 --frames 32 --movers 4 --snr 12 --speed 0.7..1.5";
    let (_, results) = search(device, "asteroids", flags);
    assert_eq!(results.statuses(), ["ok"; 32]);
    assert_tracks_span(&results, 8.0, 20.0);
}

fn ring_shaped_stars_are_stars(device: Device) {
    let flags = "--trouble defocused --defects --drift 0.3 --frames 30 --movers 4 --snr 12 --speed 2..4";
    let (night, results) = search(device, "asteroids", flags);
    assert!(shift_rms(night.path(), &results) <= 0.1);
}

fn very_wide_stars_need_no_binning(device: Device) {
    let flags = "--star-sigma 5 --defects --drift 0.3 --frames 30 --movers 3 --snr 15 --speed 3..5";
    let (night, results) = search(device, "asteroids", flags);
    assert!(shift_rms(night.path(), &results) <= 0.3);
}

fn a_comet_is_one_track(device: Device) {
    search(device, "asteroids", "--trouble comets --drift 0.2 --frames 30 --movers 1 --snr 60 --speed 1.5");
}

fn lit_cloud_hides_no_mover(device: Device) {
    let (_, results) = search(device, "satellites", "--trouble lit-cloud --frames 30 --movers 4 --snr 14");
    assert_eq!(results.statuses(), ["ok"; 30]);
}

fn three_frames_are_enough(device: Device) {
    search(device, "asteroids", "--defects --jitter 3 --frames 3 --movers 4 --snr 25 --speed 6..12");
}

fn frames_of_unequal_height_belong_together(device: Device) {
    let (_, results) = search(device, "asteroids", "--trouble ragged --frames 24 --movers 4 --snr 12");
    assert_eq!(results.statuses(), ["ok"; 24]);
    assert_eq!(results.run_file()["counts"]["sequences"], 1);
}

fn a_followed_target_is_found_among_trailed_stars(device: Device) {
    search(device, "asteroids", "--scene geo --drift 7 --frames 20 --movers 1 --snr 30");
}

fn a_flashing_satellite_is_one_track(device: Device) {
    search(device, "satellites", "--trouble flashing --frames 40 --movers 3 --snr 20 --speed 2..4");
}

fn a_fireball_is_one_track(device: Device) {
    let flags = "--trouble fireballs --jitter 0 --trail 1 --frames 60 --movers 1 --snr 20 --speed 7";
    search(device, "meteors", flags);
}

fn a_shaking_camera_is_followed(device: Device) {
    search(device, "meteors", "--jitter 1.5 --trail 1 --frames 50 --movers 3 --snr 15 --speed 6..10");
}

fn a_clouded_start_is_blind(device: Device) {
    let flags = "--overcast 0..13 --defects --frames 40 --first-mover 14 --movers 4 --snr 12";
    let (_, results) = search(device, "satellites", flags);
    assert_eq!(results.statuses(), [&["blind"; 14][..], &["ok"; 26]].concat());
}

fn repeated_video_frames_give_no_false_track(device: Device) {
    search(device, "meteors", "--trouble repeated --jitter 0 --frames 60 --movers 3 --snr 15 --speed 2..3");
}

fn frames_that_another_program_aligned_give_no_false_track(device: Device) {
    let flags = "--trouble aligned --defects --drift 0.6 --frames 30 --movers 4 --snr 12 --speed 1..2";
    let (night, results) = search(device, "asteroids", flags);
    assert!(shift_rms(night.path(), &results) <= 0.05);
}

fn banding_is_no_streak(device: Device) {
    search(device, "satellites", "--trouble banding --frames 30 --movers 4");
}

fn tracks_cross_the_pauses_between_bursts(device: Device) {
    let flags = "--trouble bursts --drift 0.1 --frames 32 --movers 4 --snr 12 --speed 0.4..0.6";
    assert_tracks_span(&search(device, "asteroids", flags).1, 8.0, 23.0);
}

fn bleeding_stars_are_no_movers(device: Device) {
    let flags = "--trouble blooming --weather --drift 0.3 --frames 30 --movers 4 --snr 12 --speed 1..3";
    let night = Night::simulate(&format!("--size 320x256 {flags}"));
    // The trails cross much of so small a frame, and may hide a mover.
    Score::new(night.path(), &device.run("asteroids", night.frames())).assert_good(1);
}

fn a_followed_target_that_no_frame_shows_is_stacked(device: Device) {
    search(device, "faint", "--scene geo --defects --drift 1.2 --frames 40 --movers 2 --snr 3");
}
