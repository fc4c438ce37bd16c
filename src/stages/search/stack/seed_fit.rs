//! The search of the few paths around a seed, over a window of any length. Mirrors `stack_fit_seeds` in
//! `kernels/stack.cu`.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};
use multiversion::multiversion;

use super::frame_store::{FrameStoreLayout, StampCorner};
use super::summed_frames::{EIGHTHS, SummedFrame, SummedFrames};

crate::core::share_with_cuda!("stack_seed_fit");

/// The side of the square of positions that are tried: a cell and a margin.
pub const FIT_SIDE: usize = 12;
/// The travel over the window is changed by up to this many steps to either side, on each axis.
pub const FIT_STEPS: usize = 3;
/// In pixels. The outer eighths move by about one pixel for each step.
pub const FIT_STEP: f64 = 2.0;
/// The side of the square that is summed along the seed, in each eighth of the window.
pub const FIT_STAMP_SIDE: usize = FIT_SIDE + 2 * FIT_STEPS;
/// A sum and the number of its path are compared as one integer, of which the number takes this many bits.
pub const FIT_NUMBER_BITS: usize = 13;

/// A straight path, in the pixels of the window's middle frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SeedPath {
    /// Half-way through the window.
    pub position: [f32; 2],
    /// From the window's start to its end.
    pub travel: [f32; 2],
}

/// The path with the highest sum of psi, of those around a seed.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct SeedFit {
    /// The sum of psi.
    pub psi: i32,
    /// The sum of phi.
    pub phi: i32,
    /// Counts the paths by the step down, the step across, the row and the column.
    pub number: u32,
}

impl SeedFit {
    /// The path's step and its place in the square, each across and down.
    fn steps_and_place(self) -> ([usize; 2], [usize; 2]) {
        let (steps, place) = (self.number as usize / FIT_SIDE.pow(2), self.number as usize % FIT_SIDE.pow(2));
        ([steps % STEP_COUNT, steps / STEP_COUNT], [place % FIT_SIDE, place / FIT_SIDE])
    }

    /// The path that was found around `seed`.
    pub fn path(self, seed: &SeedPath) -> SeedPath {
        let (steps, place) = self.steps_and_place();
        let step = |axis: usize| steps[axis] as f32 - FIT_STEPS as f32;
        SeedPath {
            position: from_fn(|axis| seed.position[axis] + place[axis] as f32 - (FIT_SIDE / 2) as f32),
            travel: from_fn(|axis| seed.travel[axis] + FIT_STEP as f32 * step(axis)),
        }
    }
}

/// How many travels are tried on each axis.
pub const STEP_COUNT: usize = 2 * FIT_STEPS + 1;

/// Where an eighth's sum is read for a step, from [`FIT_STEPS`] early.
#[inline(always)]
fn shift(step: usize, eighth: usize) -> usize {
    let sixteenths = (step as i32 - FIT_STEPS as i32) * (4 * eighth as i32 - 14);
    (FIT_STEPS as i32 + ((sixteenths + 8) >> 4)) as usize
}

/// Where the square around a seed starts in a frame's planes.
#[inline(always)]
fn stamp_start(layout: &FrameStoreLayout, frame: &SummedFrame, seed: &SeedPath) -> usize {
    let centre =
        frame.locate(layout.shape(), from_fn(|axis| seed.position[axis] + seed.travel[axis] * frame.share));
    let position = centre.map(|part| (part - (FIT_STAMP_SIDE / 2) as f32).round_ties_even() as i32);
    layout.start(StampCorner { slot: frame.slot, position })
}

/// Fits one seed on planes in host memory.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn fit_seed(
    layout: &FrameStoreLayout,
    psi: &[i8],
    phi: &[u8],
    window: &SummedFrames,
    seed: &SeedPath,
) -> SeedFit {
    /// Rows are added in whole SIMD vectors.
    const STAMP_LANES: usize = 32;
    const FIT_LANES: usize = 16;
    let starts = Vec::from_iter(window.frames.iter().map(|frame| stamp_start(layout, frame, seed)));
    let starts_of = |eighth: usize| {
        let first = eighth.checked_sub(1).map_or(0, |before| window.eighth_ends[before]);
        &starts[first as usize..window.eighth_ends[eighth] as usize]
    };
    let mut stamps = [[[0i32; STAMP_LANES]; FIT_STAMP_SIDE]; EIGHTHS];
    for (eighth, stamp) in stamps.iter_mut().enumerate() {
        for (y, row) in stamp.iter_mut().enumerate() {
            let mut sums = [0; STAMP_LANES];
            for start in starts_of(eighth) {
                let psi = &psi[start + y * layout.pitch()..][..STAMP_LANES];
                for x in 0..STAMP_LANES {
                    sums[x] = i32::wrapping_add(sums[x], psi[x].into());
                }
            }
            *row = sums;
        }
    }
    let mut highest = [i32::MIN; FIT_LANES];
    for steps in 0..STEP_COUNT * STEP_COUNT {
        let [across, down]: [[usize; EIGHTHS]; 2] =
            [steps % STEP_COUNT, steps / STEP_COUNT].map(|step| from_fn(|eighth| shift(step, eighth)));
        for y in 0..FIT_SIDE {
            let mut sums = [0i32; FIT_LANES];
            for eighth in 0..EIGHTHS {
                let row = &stamps[eighth][y + down[eighth]][across[eighth]..][..FIT_LANES];
                for x in 0..FIT_LANES {
                    sums[x] = sums[x].wrapping_add(row[x]);
                }
            }
            let first = ((steps * FIT_SIDE + y) * FIT_SIDE) as i32;
            for x in 0..FIT_LANES {
                highest[x] = highest[x].max(sums[x] << FIT_NUMBER_BITS | first.wrapping_add(x as i32));
            }
        }
    }
    let best = highest[..FIT_SIDE].iter().copied().fold(i32::MIN, i32::max);
    let fit = SeedFit { psi: best >> FIT_NUMBER_BITS, phi: 0, number: best as u32 % (1 << FIT_NUMBER_BITS) };
    let (steps, place) = fit.steps_and_place();
    let weight = |eighth: usize| {
        let [x, y] = from_fn(|axis| place[axis] + shift(steps[axis], eighth));
        starts_of(eighth).iter().map(|start| i32::from(phi[start + y * layout.pitch() + x])).sum::<i32>()
    };
    SeedFit { phi: (0..EIGHTHS).map(weight).sum(), ..fit }
}
