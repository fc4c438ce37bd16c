//! What goes wrong on real nights, and what that does to the frames' times and sizes and to the movers' light.

use std::f64::consts::PI;

use super::scene::Scene;
use crate::core::frame::Shape;

/// Something that real nights have, and that can be added to any scene.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Trouble {
    /// A sensor with far more hot pixels than stars, which gets warmer
    Warm,
    /// A meridian flip half-way, which takes as long as 12 frames
    Flip,
    /// Another program has resampled the frames onto the first one's stars
    Aligned,
    /// Stars and movers are rings
    Defocused,
    /// The movers have a coma and a tail
    Comets,
    /// Patches of lit cloud blow past
    LitCloud,
    /// Each row and column has an offset, anew in every frame
    Banding,
    /// After every 8 frames, a pause as long as 20
    Bursts,
    /// Frames lack up to 6 of their last rows
    Ragged,
    /// The movers show only in every fourth frame
    Flashing,
    /// The movers swell, to 200 times their light and 3 times their width
    Fireballs,
    /// Each exposure is delivered three times, as by an integrating video camera
    Repeated,
    /// A few stars are bright enough to bleed along the columns
    Blooming,
}

/// In the time of one frame.
const FLIP_PAUSE: u64 = 12;
const BURST_PAUSE: u64 = 20;
const BURST_FRAMES: u64 = 8;
/// No mount turns by exactly half a circle, or comes back to the same place. Degrees, and pixels.
const FLIP_TURN: f64 = 180.6;
const FLIP_SHIFT: [f64; 2] = [9.3, -6.4];
const MAX_MISSING_ROWS: usize = 6;
const REPEATS: u64 = 3;
const FRAMES_PER_FLASH: u64 = 4;
/// A fireball's light and width at its peak, over those at its ends.
const FIREBALL_LIGHT: f64 = 200.0;
const FIREBALL_WIDTH: f64 = 3.0;

impl Scene {
    pub(super) fn has(&self, trouble: Trouble) -> bool {
        self.troubles.contains(&trouble)
    }

    fn is_flipped(&self, frame: u64) -> bool {
        self.has(Trouble::Flip) && frame >= self.frames.div_ceil(2)
    }

    /// How long the camera has paused from frame `first` to `frame`, in the time of one frame.
    pub(super) fn pauses(&self, first: u64, frame: u64) -> f64 {
        let before = |frame: u64| {
            let bursts = if self.has(Trouble::Bursts) { frame / BURST_FRAMES } else { 0 };
            (bursts * BURST_PAUSE + u64::from(self.is_flipped(frame)) * FLIP_PAUSE) as f64
        };
        before(frame) - before(first)
    }

    /// By how many radians and pixels a flip has turned and moved the field from frame `first` to `frame`.
    pub(super) fn flip(&self, first: u64, frame: u64) -> (f64, [f64; 2]) {
        let has_flipped = self.is_flipped(frame) && !self.is_flipped(first);
        if has_flipped { (FLIP_TURN.to_radians(), FLIP_SHIFT) } else { (0.0, [0.0; 2]) }
    }

    /// The frame whose exposure this one shows.
    pub(super) fn exposed_frame(&self, frame: u64) -> u64 {
        if self.has(Trouble::Repeated) { frame - frame % REPEATS } else { frame }
    }

    /// How much of a frame is saved.
    pub(super) fn saved_shape(&self, frame: u64) -> Shape {
        // Steps of 3 visit every remainder of 7.
        let missing = if self.has(Trouble::Ragged) { 3 * frame as usize % (MAX_MISSING_ROWS + 1) } else { 0 };
        Shape { height: self.shape.height - missing, ..self.shape }
    }

    /// A mover's light and width at this `age` of its `life`, both in frames, over those of a steady one.
    pub(super) fn mover_light_and_width(&self, age: u64, life: u64) -> (f64, f64) {
        let is_dark = self.has(Trouble::Flashing) && !age.is_multiple_of(FRAMES_PER_FLASH);
        // It rises slowly, peaks at seven tenths of its life, and fades fast.
        let progress = age as f64 / life as f64;
        let swelling = if self.has(Trouble::Fireballs) { (PI * progress.powi(2)).sin() } else { 0.0 };
        (if is_dark { 0.0 } else { FIREBALL_LIGHT.powf(swelling) }, FIREBALL_WIDTH.powf(swelling.powi(2)))
    }
}
