//! The sums of a window along every velocity, on the CPU. Mirrors `stack_sweep` in `kernels/stack.cu`.
//!
//! Each quarter of the window is summed along a fan's middle velocity, every frame at its true time. The
//! fan's 25 velocities then differ only in how those four sums are shifted, so each costs three additions.

use multiversion::multiversion;
use rayon::prelude::*;

use super::shelving::{FrameStoreLayout, MARGIN_HEIGHT, MARGIN_WIDTH};
use crate::stages::common::frame_store::{
    BestSum, FAN_REACH, FRACTION_BITS, PLOT, QUARTERS, SWATH_HEIGHT, SWATH_WIDTH, StampCorner,
    VelocitySearch, plots, swaths,
};

/// From one velocity of a fan to the next, in pixels over the whole window. The outer quarters, whose
/// middles lie 3/8 of a window from its own, then move by exactly one pixel.
pub const STEP: f64 = 8.0 / 3.0;
/// The same from one fan to the next.
pub const FAN_STEP: f64 = STEP * SHIFTS.len() as f64;

/// For each velocity of a fan along one axis, where each quarter's sum is read, from `FAN_REACH` early.
const SHIFTS: [[usize; QUARTERS]; 2 * FAN_REACH + 1] =
    [[4, 3, 1, 0], [3, 2, 2, 1], [2, 2, 2, 2], [1, 2, 2, 3], [0, 1, 3, 4]];

type TileSums = [[i16; MARGIN_WIDTH]; MARGIN_HEIGHT];
type CellMaxima = [[BestSum; SWATH_WIDTH / PLOT]; SWATH_HEIGHT / PLOT];

/// As [`Shelf::sweep`](crate::stages::common::frame_store::Shelf::sweep).
pub fn sweep(shelving: &FrameStoreLayout, signal: &[i8], plan: &VelocitySearch) -> Vec<BestSum> {
    let across = swaths(shelving.shape()).width;
    let drifts = plan.drifts.par_chunks(plan.frames.len()).enumerate();
    let swept: Vec<CellMaxima> = drifts
        .map(|(swath, drifts)| {
            let corner = [swath % across * SWATH_WIDTH, swath / across * SWATH_HEIGHT];
            sweep_swath(shelving, signal, plan, corner.map(|part| part as i32 - FAN_REACH as i32), drifts)
        })
        .collect();
    let mut best = Vec::with_capacity(plots(shelving.shape()).pixels());
    for band in swept.chunks(across) {
        (0..SWATH_HEIGHT / PLOT).for_each(|row| best.extend(band.iter().flat_map(|plots| plots[row])));
    }
    best
}

#[multiversion(targets("x86_64+avx2"))]
fn sweep_swath(
    shelving: &FrameStoreLayout,
    signal: &[i8],
    plan: &VelocitySearch,
    corner: [i32; 2],
    drifts: &[[i32; 2]],
) -> CellMaxima {
    let mut plots: CellMaxima = bytemuck::Zeroable::zeroed();
    let mut quarters = [[[0; MARGIN_WIDTH]; MARGIN_HEIGHT]; QUARTERS];
    let mut starts = Vec::with_capacity(drifts.len());
    for (number, fan) in plan.fans.iter().enumerate() {
        starts.clear();
        starts.extend(plan.frames.iter().zip(drifts).map(|(frame, drift)| {
            let at = [0, 1].map(|axis| corner[axis] + rounded(drift[axis] + fan[axis] * frame.lead));
            shelving.start(StampCorner { slot: frame.slot, at })
        }));
        let mut first = 0;
        for (quarter, end) in quarters.iter_mut().zip(plan.ends.map(|end| end as usize)) {
            add_frames(signal, &starts[first..end], shelving.pitch(), quarter);
            first = end;
        }
        for (row, plots) in plots.iter_mut().enumerate() {
            let highest = highest_sums(&quarters, row * PLOT);
            for (best, sums) in plots.iter_mut().zip(highest.as_chunks::<PLOT>().0) {
                *best = BestSum::new(sums.iter().copied().fold(i16::MIN, i16::max), number as u16).max(*best);
            }
        }
    }
    plots
}

#[inline(always)]
fn rounded(offset: i32) -> i32 {
    (offset + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS
}

#[inline(always)]
fn add_frames(signal: &[i8], starts: &[usize], pitch: usize, quarter: &mut TileSums) {
    for (y, row) in quarter.iter_mut().enumerate() {
        let mut sums = [0i16; MARGIN_WIDTH];
        for start in starts {
            let signal = &signal[start + y * pitch..][..MARGIN_WIDTH];
            for x in 0..MARGIN_WIDTH {
                sums[x] = sums[x].wrapping_add(signal[x].into());
            }
        }
        *row = sums;
    }
}

/// For each column, the highest sum of any of a fan's velocities in one plot's rows.
#[inline(always)]
fn highest_sums(quarters: &[TileSums; QUARTERS], top: usize) -> [i16; SWATH_WIDTH] {
    let mut highest = [i16::MIN; SWATH_WIDTH];
    for y in top..top + PLOT {
        for down in SHIFTS {
            let rows: [_; QUARTERS] = std::array::from_fn(|quarter| &quarters[quarter][y + down[quarter]]);
            for across in SHIFTS {
                let [a, b, c, d] =
                    std::array::from_fn(|quarter| &rows[quarter][across[quarter]..][..SWATH_WIDTH]);
                for x in 0..SWATH_WIDTH {
                    highest[x] =
                        highest[x].max(a[x].wrapping_add(b[x]).wrapping_add(c[x].wrapping_add(d[x])));
                }
            }
        }
    }
    highest
}
