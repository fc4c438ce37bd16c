//! The latest frames, kept on the device as psi and phi, and the sums that the host asks of them.
//!
//! As in KBMOD, psi is the weighted signal and phi the weight, so a path's significance is
//! `sum(psi) / sqrt(sum(phi))`. Both are whole numbers, so the back ends agree exactly.

use std::ops::Deref;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::seed_fit::{SeedFit, SeedPath};
use super::summed_frames::SummedFrames;
use crate::core::frame::Shape;

crate::core::share_with_cuda!("stack_frame_store");

/// A stored psi is the significance, times the root of the weight, times this.
pub const PSI_UNIT: f32 = 24.0;
/// A stored phi is the weight times this. The weight is 1 for clear sky in a frame of the usual quality.
pub const PHI_UNIT: f32 = 160.0;

/// A tile is the rectangle of pixels that is searched as one, and is taken to move rigidly with the stars.
pub const STACK_TILE_WIDTH: usize = 64;
/// See [`STACK_TILE_WIDTH`].
pub const STACK_TILE_HEIGHT: usize = 32;
/// The side of a cell, in pixels. Each cell keeps only its best sum.
pub const STACK_CELL: usize = 8;
/// The velocity search cuts a window's time into this many equal parts.
pub const QUARTERS: usize = 4;
/// A velocity block has the velocities up to this many steps to either side of its central one, on each axis.
pub const BLOCK_RADIUS: usize = 2;
/// The side of a [`CoaddStamp`], in pixels.
pub const COADD_SIDE: usize = 32;
/// A stamp is placed to one in so many parts of a pixel.
pub const SUBPIXELS: u32 = 16;
/// The most frames in a velocity search.
pub const MAX_WINDOW_FRAMES: usize = 128;
/// The most frames that are stored.
pub const MAX_STORED_FRAMES: usize = 1024;
/// A [`BestVelocitySum`] can number this many velocity blocks.
pub const MAX_VELOCITY_BLOCKS: usize = 1 << 16;
/// From one velocity block to the next, in pixels over the whole window. Velocities are 8/3 apart, so that the
/// outer quarters, whose middles lie 3/8 of a window from its own, move by exactly one pixel.
pub const BLOCK_STEP: f64 = 8.0 / 3.0 * (2 * BLOCK_RADIUS + 1) as f64;
/// The widest rectangle that is read: a tile and a block's radius to either side, in whole SIMD vectors.
pub const MARGIN_WIDTH: usize = 80;
/// The tallest one.
pub const MARGIN_HEIGHT: usize = STACK_TILE_HEIGHT + 2 * BLOCK_RADIUS;

/// No pixel counts for more than this many sigma, so that a cosmic ray or a glint can't make a candidate.
pub const STACK_CLIP: f32 = 4.0;
/// The most that a good frame's weights are raised by.
pub const MAX_QUALITY: f32 = 1.5;
/// A detection or a spike of this many sigma is masked with its wings. `track` links such a mover however brief it is,
/// and in the sums it would light every path that leads from it to another.
pub const MASKED_SNR: f32 = 5.0;
/// The mask reaches this many star sigmas, times a power of the significance: a real PSF's wings fall as a
/// power, and stacking shows them far below the noise.
pub const WING_SIGMAS: f32 = 4.0;
pub const WING_POWER: f32 = 0.2;
/// In pixels.
pub const MAX_MASK_RADIUS: f32 = 48.0;

/// The stored frames, on either device.
pub trait FrameStore: Sync {
    /// For each cell, row after row, the highest sum of psi along any velocity of these `blocks`. Each is given by its
    /// central velocity, in units of [`BLOCK_STEP`].
    fn search_velocities(&self, window: &SummedFrames, blocks: &[[i32; 2]]) -> Result<Vec<BestVelocitySum>>;

    /// For each seed, the best of the paths around it.
    fn fit_seeds(&self, window: &SummedFrames, seeds: &[SeedPath]) -> Result<Vec<SeedFit>>;

    /// Sums each list of stamps into one. There must be a list, and a list holds no frame twice.
    fn coadd(&self, stamps: &[&[SubpixelCorner]]) -> Result<CoaddStamps>;
}

/// Stamps in whatever memory suits the device that has summed them.
pub type CoaddStamps = Box<dyn Deref<Target = [CoaddStamp]>>;

/// How many tiles cover a frame, across and down.
pub fn tiles(shape: Shape) -> Shape {
    Shape { width: shape.width.div_ceil(STACK_TILE_WIDTH), height: shape.height.div_ceil(STACK_TILE_HEIGHT) }
}

/// How many cells those tiles have.
pub fn cells(shape: Shape) -> Shape {
    let Shape { width, height } = tiles(shape);
    Shape { width: width * STACK_TILE_WIDTH / STACK_CELL, height: height * STACK_TILE_HEIGHT / STACK_CELL }
}

/// What the stage tells the host about the frame that it has just stored.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct StoredFrameInfo {
    /// The slot that holds the frame.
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
    pub position: [i32; 2],
}

/// The corner of a stamp that lies between pixels, and so is interpolated linearly.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SubpixelCorner {
    pub pixel: StampCorner,
    /// How many [`SUBPIXELS`] further it lies, across and down.
    pub offset: [u32; 2],
}

/// The sums of a square of pixels over some frames, times the square of [`SUBPIXELS`].
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct CoaddStamp {
    /// The sums of psi, row after row.
    pub psi: [[i32; COADD_SIDE]; COADD_SIDE],
    /// The sums of phi.
    pub phi: [[i32; COADD_SIDE]; COADD_SIDE],
}

/// A sum in the high 16 bits and its velocity block in the low ones, so that higher sums compare as greater.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct BestVelocitySum(u32);

impl BestVelocitySum {
    /// Packs a sum with the index of its block.
    pub fn new(sum: i16, block: u16) -> Self {
        Self(((i32::from(sum) - i32::from(i16::MIN)) as u32) << 16 | u32::from(block))
    }

    /// The sum of psi.
    pub fn sum(self) -> i32 {
        (self.0 >> 16) as i32 + i32::from(i16::MIN)
    }

    /// The index of its velocity block.
    pub fn block(self) -> usize {
        (self.0 & 0xffff) as usize
    }
}

/// Where the frames lie in the planes of psi and phi.
///
/// Each plane is one tall image, with zeros between the rows and between the frames. A rectangle that reaches
/// beyond a frame reads those, so no sum needs to check its bounds.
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
        let (width, height) = (shape.width as i32, shape.height as i32);
        Self { width, height, pitch: pitch as u32, slots: slots as u32 }
    }

    pub fn shape(&self) -> Shape {
        Shape { width: self.width as usize, height: self.height as usize }
    }

    /// Pixels from one row to the next.
    pub fn pitch(&self) -> usize {
        self.pitch as usize
    }

    /// Pixels in a plane.
    pub fn length(&self) -> usize {
        self.start(StampCorner { slot: self.slots, position: [0; 2] }) + self.pitch()
    }

    /// Where a rectangle starts in a plane.
    #[inline(always)]
    pub fn start(&self, StampCorner { slot, position: [x, y] }: StampCorner) -> usize {
        let top = slot as usize * (self.height as usize + MARGIN_HEIGHT) + MARGIN_HEIGHT + 1;
        let row = top.wrapping_add_signed(y.clamp(-(MARGIN_HEIGHT as i32), self.height) as isize);
        (row * self.pitch()).wrapping_add_signed(x.clamp(-(MARGIN_WIDTH as i32), self.width) as isize)
    }
}
