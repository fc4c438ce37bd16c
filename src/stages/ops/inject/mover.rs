//! Where the movers are, and how they are drawn.

use std::array::from_fn;
use std::f32::consts::PI;
use std::f64::consts::TAU;

use bytemuck::{Pod, Zeroable};

use crate::core::frame::Shape;
use crate::stages::common::distortion::{Distortion, WarpDirection};
use crate::stages::common::random::{philox, unit};
use crate::stages::common::state::{FrameParams, FrameState};

/// Movers start this share of the frame's shorter side away from its edges.
const EDGE_MARGIN_SHARE: f64 = 0.05;
/// A mover is drawn out to this many sigma along each axis.
const DRAWN_SIGMAS: f32 = 5.0;
/// Keeps the random words apart from those of a `noise` stage with the same seed.
pub const INJECT_STREAM: u32 = 3;

/// The options, in the working image's pixels.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct InjectionParams {
    pub seed: u64,
    pub speeds: [f64; 2],
    pub life: f64,
    pub snr: f32,
    /// The PSF's sigma, or 0 after `shift`, which has measured it.
    pub star_sigma: f32,
}

/// What is known of the frame that the movers are drawn on.
pub struct InjectionFrame {
    shape: Shape,
    params: FrameParams,
    pose: [f64; 2],
    distortion: Distortion,
    noise: f32,
    star_sigma: f32,
}

impl InjectionFrame {
    /// Without `shift` before the stage, the stars are taken to hold still.
    pub fn new(options: &InjectionParams, shape: Shape, state: &FrameState) -> Self {
        let FrameState { params, pose, distortion, noise, star_sigma, .. } = *state;
        let frame = Self { shape, params, pose, distortion, noise, star_sigma };
        if options.star_sigma > 0.0 {
            return Self {
                pose: [0.0; 2],
                distortion: Distortion::default(),
                star_sigma: options.star_sigma,
                ..frame
            };
        }
        frame
    }

    fn sides(&self) -> [f64; 2] {
        [self.shape.width as f64, self.shape.height as f64]
    }

    /// Where a position in the reference frame is in this frame.
    fn position(&self, in_reference: [f64; 2]) -> [f64; 2] {
        let shifted: [f64; 2] = from_fn(|axis| in_reference[axis] + self.pose[axis]);
        // The distortion model means nothing outside the frame.
        let clamped = from_fn(|axis| shifted[axis].clamp(0.0, self.sides()[axis]) as f32);
        let distorted = self.distortion.source(self.shape, WarpDirection::Undistort, clamped);
        from_fn(|axis| shifted[axis] + f64::from(distorted[axis] - clamped[axis]))
    }
}

/// An object that moves steadily against the stars.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct InjectedMover {
    /// In the reference frame's pixels.
    start: [f64; 2],
    /// In pixels per unit of `FrameParams::moment`.
    velocity: [f64; 2],
    /// The moment at which it was at `start`.
    start_time: f64,
    /// One more than the index of the frame in which it appeared; 0 before the first.
    batch: u64,
}

impl InjectedMover {
    /// A mover that starts in view, and stays there for as much of its life as its speed allows.
    fn random(number: u32, params: &InjectionParams, frame: &InjectionFrame) -> Self {
        let FrameParams { index, moment, .. } = frame.params;
        let words = philox(params.seed, [number, INJECT_STREAM, index as u32, (index >> 32) as u32]);
        let draws = words.map(|word| f64::from(unit(word)));
        let speed = params.speeds[0] + draws[2] * (params.speeds[1] - params.speeds[0]);
        let (sin, cos) = (TAU * draws[3]).sin_cos();
        let (velocity, sides) = ([speed * cos, speed * sin], frame.sides());
        let margin = EDGE_MARGIN_SHARE * sides[0].min(sides[1]);
        let start = from_fn(|axis| {
            let extent = (sides[axis] - 1.0 - 2.0 * margin).max(0.0);
            let travel = (velocity[axis] * params.life).clamp(-extent, extent);
            margin + (extent - travel.abs()) * draws[axis] - travel.min(0.0) - frame.pose[axis]
        });
        Self { start, velocity, start_time: moment, batch: index + 1 }
    }

    fn position(&self, frame: &InjectionFrame, age: f64) -> [f64; 2] {
        frame.position(from_fn(|axis| self.start[axis] + age * self.velocity[axis]))
    }

    /// Its position in this frame. If the frame is not within its life, a new one takes its place.
    pub fn advance(
        &mut self,
        number: u32,
        params: &InjectionParams,
        frame: &InjectionFrame,
    ) -> MoverPosition {
        if self.batch == 0 || !(0.0..params.life).contains(&(frame.params.moment - self.start_time)) {
            *self = Self::random(number, params, frame);
        }
        MoverPosition {
            centre: self.position(frame, frame.params.moment - self.start_time).map(|pixels| pixels as f32),
            velocity: self.velocity.map(|pixels| pixels as f32),
            peak: params.snr * frame.noise / (frame.star_sigma * PI.sqrt()),
            sigma: frame.star_sigma,
            batch: self.batch as u32,
        }
    }

    /// Carries its path over to a distorted frame that is about to become the reference.
    pub fn rebase(&mut self, frame: &InjectionFrame) {
        let age = frame.params.moment - self.start_time;
        let (now, next) = (self.position(frame, age), self.position(frame, age + 1.0));
        self.velocity = from_fn(|axis| next[axis] - now[axis]);
        self.start = from_fn(|axis| now[axis] - frame.pose[axis] - age * self.velocity[axis]);
    }
}

/// A mover in one frame, in the working image's pixels.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct MoverPosition {
    pub centre: [f32; 2],
    pub velocity: [f32; 2],
    pub peak: f32,
    pub sigma: f32,
    /// Changes when new movers take over.
    pub batch: u32,
}

impl MoverPosition {
    pub const WORDS: usize = size_of::<Self>() / size_of::<u32>();

    /// Adds it to an image. It may lie partly or wholly outside.
    pub fn draw(&self, shape: Shape, image: &mut [f32]) {
        let ([x, y], reach) = (self.centre, DRAWN_SIGMAS * self.sigma);
        let within = |centre: f32, length: usize| {
            (centre - reach).ceil() as usize..((centre + reach).ceil() as usize).min(length)
        };
        for row in within(y, shape.height) {
            for column in within(x, shape.width) {
                let squared = (column as f32 - x).powi(2) + (row as f32 - y).powi(2);
                image[row * shape.width + column] += self.peak * (-0.5 * squared / self.sigma.powi(2)).exp();
            }
        }
    }
}

crate::core::share_with_cuda!("inject_mover");
