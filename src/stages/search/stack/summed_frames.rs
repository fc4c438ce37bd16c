//! A window's frames, as either device takes them to sum along paths.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use crate::core::frame::Shape;
use crate::core::pose::{TERMS, monomials};

crate::core::share_with_cuda!("stack_summed_frames");

/// The window's time is cut into this many equal parts.
pub const EIGHTHS: usize = 8;
/// A frame's drift is not extrapolated further than this from its centre, in half frames.
pub const MAX_EXTRAPOLATION: f32 = 2.0;

/// The frames of one window.
pub struct SummedFrames {
    /// In the order of their times.
    pub frames: Vec<SummedFrame>,
    /// How many frames come before the end of each eighth.
    pub eighth_ends: [u32; EIGHTHS],
}

/// One of them.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SummedFrame {
    /// The slot that holds the frame.
    pub slot: u32,
    /// Its time since the window's middle, as a share of the window's.
    pub share: f32,
    /// For x and for y, a cubic that gives how far a star of the middle frame has moved by this one.
    pub drift: [[f32; TERMS]; 2],
}

impl SummedFrame {
    /// Where the star is that has this pixel in the middle frame.
    #[inline(always)]
    pub fn locate(&self, shape: Shape, pixel: [f32; 2]) -> [f32; 2] {
        let sides = [shape.width, shape.height];
        let terms = monomials(from_fn(|axis| {
            ((2.0 * pixel[axis] + 1.0) / sides[axis] as f32 - 1.0)
                .clamp(-MAX_EXTRAPOLATION, MAX_EXTRAPOLATION)
        }));
        from_fn(|axis| (0..TERMS).fold(pixel[axis], |sum, term| sum + self.drift[axis][term] * terms[term]))
    }
}
