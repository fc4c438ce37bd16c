//! Stages that alter the frame, at each place in a search.

use super::add::stage as add;
use super::case::{pixels, worst};
use super::testing::{on_both_back_ends, stage};
use super::{ODD, TestCase};
use crate::backend::Device;
use crate::simulate::{Scene, ScenePreset, SimulatedNight};
use crate::stages::Config;

on_both_back_ends!(a_stage_after_the_search_leaves_it_alone, noise_is_the_same_on_every_pass);

/// A search of a night with a knock, which halts the line, and with `extra` at `place` among its stages.
fn search(place: usize, extra: &[Config]) -> TestCase {
    let night = SimulatedNight::new(&Scene {
        shape: ODD,
        frames: 24,
        movers: 3,
        snr: 20.0,
        ..ScenePreset::All.into()
    })
    .unwrap();
    let frames = (0..24).map(|frame| night.render(frame).into_iter().map(f32::from).collect()).collect();
    let mut stages = Vec::from(["shift", "whiten", "detect"].map(|name| stage(&format!("type = '{name}'"))));
    stages.splice(place..place, extra.iter().cloned());
    TestCase { stages, shape: ODD, frames }
}

fn a_stage_after_the_search_leaves_it_alone(device: &Device) {
    let plain = search(0, &[]).run(device).unwrap();
    let altered = search(3, &[add(ODD, vec![-400.0; ODD.pixels()])]).run(device).unwrap();
    assert!(plain.iter().zip(&altered).all(|(plain, altered)| plain.detections == altered.detections));
    let expected: Vec<f64> = pixels(&plain).iter().map(|pixel| pixel + 1000.0).collect();
    assert!(worst(&pixels(&altered), &expected) < 1e-6);
}

fn noise_is_the_same_on_every_pass(device: &Device) {
    let noise = [stage("type = 'noise', sigma = 20")];
    let noisy = TestCase { stages: noise.to_vec(), ..search(0, &[]) }.run(device).unwrap();
    let frames = noisy.iter().flat_map(|record| &record.image).map(|image| image.pixels().to_vec()).collect();
    let beforehand = TestCase { frames, ..search(0, &[]) }.run(device).unwrap();
    assert_eq!(worst(&pixels(&search(0, &noise).run(device).unwrap()), &pixels(&beforehand)), 0.0);
}
