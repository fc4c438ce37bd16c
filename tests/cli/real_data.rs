//! Real nights, which belong to other people and are not in the repository.
//!
//! `SKYSIFT_REAL_DATA` names a folder that holds `asteroids/` and `drifting/`, each laid out as
//! `skysift simulate` does.

use std::path::PathBuf;

use crate::common::{CPU, CUDA, Device, Score, shift_rms};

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
