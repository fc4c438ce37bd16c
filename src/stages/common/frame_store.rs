//! The latest significance images, kept on the device, and the two ways in which the host has them summed.
//!
//! Both sums are of whole numbers, so the back ends agree exactly. Mirrors `kernels/stack.cu`.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use crate::core::frame::Shape;

/// A stored signal is the significance, times the root of the weight, times this.
pub const SIGNAL_UNIT: f32 = 24.0;
/// A stored weight is this for a pixel of clear sky in a frame of the usual quality.
pub const WEIGHT_UNIT: f32 = 160.0;

/// The rectangle of pixels that is swept as one, and taken to move rigidly with the stars.
pub const SWATH_WIDTH: usize = 64;
/// See [`SWATH_WIDTH`].
pub const SWATH_HEIGHT: usize = 32;
/// Side of the squares of pixels that each keep their best sum.
pub const PLOT: usize = 8;
/// A window's time is cut into this many equal parts.
pub const QUARTERS: usize = 4;
/// A fan has the velocities up to this many steps to either side of its middle one, along each axis.
pub const FAN_REACH: usize = 2;
/// Offsets in a [`VelocitySearch`] have this many bits of fraction.
pub const FRACTION_BITS: usize = 8;
/// Side of a [`CoaddStamp`].
pub const STAMP: usize = 32;

/// Stored frames, by slot.
pub trait FrameStore {
    /// For each plot, row after row, the highest sum of signals along any velocity of any fan.
    fn sweep(&self, sweep: &VelocitySearch) -> Result<Vec<BestSum>>;

    /// For each list of squares, their sum. A list holds at most two windows of frames.
    fn add_up(&self, piles: &[&[StampCorner]]) -> Result<Vec<CoaddStamp>>;
}

/// How many swaths cover a frame.
pub fn swaths(shape: Shape) -> Shape {
    Shape { width: shape.width.div_ceil(SWATH_WIDTH), height: shape.height.div_ceil(SWATH_HEIGHT) }
}

/// How many plots those have.
pub fn plots(shape: Shape) -> Shape {
    let Shape { width, height } = swaths(shape);
    Shape { width: width * SWATH_WIDTH / PLOT, height: height * SWATH_HEIGHT / PLOT }
}

/// What a stage that shelves a frame tells the host, as its findings.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct StoredFrameInfo {
    /// Where the frame is.
    pub slot: u32,
    /// Turns its significances into sigmas of their real noise.
    pub per_sigma: f32,
    /// The factor on its weights: below 1 under cloud or a brighter sky.
    pub quality: f32,
    /// The noise of a pixel, in input units, that a weight of 1 stands for.
    pub noise: f32,
}

/// The top left pixel of a rectangle in a stored frame. Beyond the frame's edges, all is zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct StampCorner {
    /// The frame.
    pub slot: u32,
    /// Column and row.
    pub at: [i32; 2],
}

/// The sums of a square of pixels over some frames.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct CoaddStamp {
    /// Row after row.
    pub signal: [[i16; STAMP]; STAMP],
    /// The same.
    pub weight: [[u16; STAMP]; STAMP],
}

/// A window of frames, and the velocities along which to sum it.
#[derive(Default)]
pub struct VelocitySearch {
    /// In the order of their times.
    pub frames: Vec<VelocitySearchFrame>,
    /// How many frames come before the end of each quarter.
    pub ends: [u32; QUARTERS],
    /// For each swath and then each frame, how far the stars there are from their place in the window's middle.
    pub drifts: Vec<[i32; 2]>,
    /// The middle velocity of each fan, counted in fans. At most 65,536.
    pub fans: Vec<[i32; 2]>,
}

/// One frame of a [`VelocitySearch`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct VelocitySearchFrame {
    /// Where it is.
    pub slot: u32,
    /// How far an object of the first fan has come since the window's middle.
    pub lead: i32,
}

/// A sum, above the number of the fan that gave it. So the higher sum compares as the greater.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct BestSum(u32);

impl BestSum {
    /// Packs them.
    pub fn new(sum: i16, fan: u16) -> Self {
        Self(((i32::from(sum) - i32::from(i16::MIN)) as u32) << 16 | u32::from(fan))
    }

    /// Of signals.
    pub fn sum(self) -> i32 {
        (self.0 >> 16) as i32 + i32::from(i16::MIN)
    }

    /// Its place in [`VelocitySearch::fans`].
    pub fn fan(self) -> usize {
        (self.0 & 0xffff) as usize
    }
}
