//! How frames lie on the shelf. Mirrors `kernels/stack.cu`.
//!
//! Signals and weights each have one tall plane, with zeros between the rows and between the frames. A
//! rectangle that reaches beyond a frame reads those, so no sum needs to check its bounds.

use crate::core::frame::Shape;
use crate::stages::common::frame_store::{FAN_REACH, SWATH_HEIGHT, StampCorner};

/// The widest rectangle: a swath and a fan's reach to either side, rounded up to whole SIMD vectors.
pub const MARGIN_WIDTH: usize = 80;
/// The tallest.
pub const MARGIN_HEIGHT: usize = SWATH_HEIGHT + 2 * FAN_REACH;

/// No pixel counts for more than this many sigma, so that a cosmic ray or a glint can't make a trail.
pub const STACK_CLIP: f32 = 4.0;
/// The most that a good frame's weights are raised by.
pub const BEST_QUALITY: f32 = 1.5;
/// A detection or a spike of this many sigma is wiped from the shelf with its wings. `track` has the former.
pub const WIPED_SNR: f32 = 7.0;
/// Those reach this many star sigmas, times a power of its significance: real wings fall as a power, and
/// stacking shows them far below the noise.
pub const WING_SIGMAS: f32 = 4.0;
pub const WING_POWER: f32 = 0.2;
/// Pixels.
pub const WIDEST_WIPE: f32 = 48.0;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct FrameStoreLayout {
    width: i32,
    height: i32,
    pitch: u32,
    pub slots: u32,
}

impl FrameStoreLayout {
    pub fn new(shape: Shape, slots: usize) -> Self {
        let pitch = (shape.width + MARGIN_WIDTH).next_multiple_of(16);
        Self {
            width: shape.width as i32,
            height: shape.height as i32,
            pitch: pitch as u32,
            slots: slots as u32,
        }
    }

    pub fn shape(&self) -> Shape {
        Shape { width: self.width as usize, height: self.height as usize }
    }

    /// From one row to the next.
    pub fn pitch(&self) -> usize {
        self.pitch as usize
    }

    /// Of a plane.
    pub fn length(&self) -> usize {
        self.start(StampCorner { slot: self.slots, at: [0; 2] }) + self.pitch()
    }

    /// Where a rectangle starts in a plane.
    #[inline(always)]
    pub fn start(&self, StampCorner { slot, at: [x, y] }: StampCorner) -> usize {
        let top = slot as usize * (self.height as usize + MARGIN_HEIGHT) + MARGIN_HEIGHT + 1;
        let row = top.wrapping_add_signed(y.clamp(-(MARGIN_HEIGHT as i32), self.height) as isize);
        (row * self.pitch()).wrapping_add_signed(x.clamp(-(MARGIN_WIDTH as i32), self.width) as isize)
    }
}
