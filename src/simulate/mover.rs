//! The moving objects of a night.

use std::f64::consts::TAU;

use rand::{Rng, RngExt};

use super::Scene;
use super::view::SensorProjection;

/// The most frames in which a mover shines.
const LONGEST_LIFE: u64 = 60;
/// Movers keep this share of the frame's shorter side away from its edges.
const MARGIN: f64 = 0.1;

/// An object that moves steadily against the stars.
#[derive(Clone, Debug, PartialEq)]
pub struct SimulatedMover {
    /// The frame in which it appears.
    pub first_frame: u64,
    /// How many frames it shines for. In a looped night they may go on past the last frame into the first.
    pub life: u64,
    /// Against the stars, in pixels per frame.
    pub velocity: [f64; 2],
    /// Where it appears: among the stars as its `Night` lays them out, or on the sensor if it is geostationary.
    pub(super) start: [f64; 2],
}

impl SimulatedMover {
    /// A mover whose whole path fits the field as it lies in the middle of its life, by that frame's `view`.
    ///
    /// `drift` is the stars' motion, in pixels per frame.
    pub(super) fn random(
        scene: &Scene,
        drift: [f64; 2],
        view: impl Fn(u64) -> SensorProjection,
        random: &mut impl Rng,
    ) -> Self {
        let speed = random.random_range(scene.speeds[0]..=scene.speeds[1]);
        let velocity = toward(random, if scene.geostationary { 0.0 } else { speed });
        let sides = [scene.shape.width as f64, scene.shape.height as f64];
        let margin = MARGIN * sides[0].min(sides[1]);
        let room = sides.map(|side| side - 1.0 - 2.0 * margin);

        let frames_to_cross = (room[0] / velocity[0].abs()).min(room[1] / velocity[1].abs());
        let life = (frames_to_cross as u64).clamp(1, LONGEST_LIFE).min(scene.frames - scene.first_mover);
        let latest = if scene.looped { scene.frames - 1 } else { scene.frames - life };
        let first_frame = random.random_range(scene.first_mover..=latest);
        let life =
            scene.slew.filter(|&slew| slew > first_frame).map_or(life, |slew| life.min(slew - first_frame));

        let [x, y] = [0, 1].map(|axis| {
            let travel = velocity[axis] * (life - 1) as f64;
            margin + (room[axis] - travel.abs()) * random.random::<f64>() - travel.min(0.0)
        });
        let mover = Self { first_frame, life, velocity, start: [x, y] };
        if scene.geostationary {
            return Self { velocity: drift.map(|pixels| -pixels), ..mover };
        }
        Self { start: view(mover.middle_frame()).to_stars([x, y]), ..mover }
    }

    /// The frame half-way through its life.
    pub(super) fn middle_frame(&self) -> u64 {
        self.first_frame + self.life / 2
    }
}

/// A vector of this length in a random direction.
pub(super) fn toward(random: &mut impl Rng, length: f64) -> [f64; 2] {
    let (sin, cos) = random.random_range(0.0..TAU).sin_cos();
    [length * cos, length * sin]
}
