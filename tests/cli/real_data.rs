//! Real nights, which belong to other people and are not in the repository.
//!
//! `SKYSIFT_REAL_DATA` names a folder that holds `asteroids/` and `drifting/`, each laid out as
//! `skysift simulate` does.

use std::path::PathBuf;

use crate::common::{CPU, CUDA, Device, Score, list, rms, shift_rms};

fn night(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("SKYSIFT_REAL_DATA").expect("SKYSIFT_REAL_DATA is not set")).join(name)
}

fn both_bright_asteroids_are_one_track_each(device: Device) {
    let night = night("asteroids");
    let score = Score::new(&night, &device.run("asteroids", night.join("frames")));
    let whole = |mover| score.tracks[&mover] == 1 && !score.missed.contains(&mover);
    assert!(whole(1) && whole(2) && score.false_tracks <= 2, "{score:?}");
}

fn stacking_finds_all_four_asteroids(device: Device) {
    let night = night("asteroids");
    let score = Score::new(&night, &device.run("faint", night.join("frames")));
    assert!(score.missed.is_empty() && score.false_tracks <= 2, "{score:?}");
}

fn a_jumping_mount_is_followed(device: Device) {
    let night = night("drifting");
    let results = device.run("asteroids", night.join("frames"));
    let (error, tracks) = (shift_rms(&night, &results), results.table("tracks.csv").len());
    assert!(error <= 0.25 && tracks <= 1, "{error} px, {tracks} tracks");
}

#[test]
#[ignore = "needs SKYSIFT_REAL_DATA"]
fn asteroids() {
    both_bright_asteroids_are_one_track_each(CPU);
    stacking_finds_all_four_asteroids(CPU);
}

#[test]
#[ignore = "needs SKYSIFT_REAL_DATA"]
fn one_frames_solution_agrees_with_those_of_the_others() {
    let frames = night("asteroids").join("frames");
    let carried = format!("asteroids --set sky.solution={}", list(&frames)[30].display());
    let [own, carried] = ["asteroids", &carried]
        .map(|flags| CPU.run(flags, &frames).table("points.csv").numbers(["ra", "dec"]));
    let apart = |(&[ra, dec], other): (&[f64; 2], &[f64; 2])| {
        3600.0 * ((ra - other[0]) * dec.to_radians().cos()).hypot(dec - other[1])
    };
    let arcseconds = rms(own.iter().zip(&carried).map(apart));
    assert!(own.len() > 100 && arcseconds < 0.25, "{arcseconds} over {} points", own.len());
}

#[test]
#[ignore = "needs SKYSIFT_REAL_DATA"]
fn drifting() {
    a_jumping_mount_is_followed(CPU);
}

#[test]
#[ignore = "needs a GPU and SKYSIFT_REAL_DATA"]
fn asteroids_on_cuda() {
    both_bright_asteroids_are_one_track_each(CUDA);
    stacking_finds_all_four_asteroids(CUDA);
}

#[test]
#[ignore = "needs a GPU and SKYSIFT_REAL_DATA"]
fn drifting_on_cuda() {
    a_jumping_mount_is_followed(CUDA);
}
