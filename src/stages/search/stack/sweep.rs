//! The velocity search on the CPU. Mirrors `stack_search` in `kernels/stack.cu`.

use multiversion::multiversion;
use rayon::prelude::*;

use super::frame_store::*;

/// Along one axis, where the second quarter's sum is read, and where the first one's is for the velocities of a block
/// that share that; both from `BLOCK_RADIUS` early. The later quarters are shifted the other way.
const SHIFTS: [(usize, &[usize]); 3] = [(3, &[4]), (2, &[3, 2, 1]), (1, &[0])];

type TileSums = [[i16; MARGIN_WIDTH]; MARGIN_HEIGHT];
type CellMaxima = [[BestVelocitySum; STACK_TILE_WIDTH / STACK_CELL]; STACK_TILE_HEIGHT / STACK_CELL];

/// Each quarter of the window is summed along a block's central velocity, every frame at its true time. The block's
/// 25 velocities then differ only in how those four sums are shifted.
pub fn search_tiles(layout: &FrameStoreLayout, psi: &[i8], search: &VelocitySearch) -> Vec<BestVelocitySum> {
    let across = tiles(layout.shape()).width;
    let drifts = search.drifts.par_chunks(search.frames.len()).enumerate();
    let maxima: Vec<CellMaxima> = drifts
        .map(|(tile, drifts)| {
            let corner = [tile % across * STACK_TILE_WIDTH, tile / across * STACK_TILE_HEIGHT];
            search_tile(layout, psi, search, corner.map(|part| part as i32 - BLOCK_RADIUS as i32), drifts)
        })
        .collect();
    let mut best = Vec::with_capacity(cells(layout.shape()).pixels());
    for band in maxima.chunks(across) {
        (0..STACK_TILE_HEIGHT / STACK_CELL)
            .for_each(|row| best.extend(band.iter().flat_map(|cells| cells[row])));
    }
    best
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn search_tile(
    layout: &FrameStoreLayout,
    psi: &[i8],
    search: &VelocitySearch,
    corner: [i32; 2],
    drifts: &[[i32; 2]],
) -> CellMaxima {
    let mut cells: CellMaxima = bytemuck::Zeroable::zeroed();
    let mut quarters = [[[0; MARGIN_WIDTH]; MARGIN_HEIGHT]; QUARTERS];
    let mut starts = Vec::with_capacity(drifts.len());
    for (number, block) in search.blocks.iter().enumerate() {
        starts.clear();
        starts.extend(search.frames.iter().zip(drifts).map(|(frame, drift)| {
            let position =
                [0, 1].map(|axis| corner[axis] + rounded(drift[axis] + block[axis] * frame.block_shift));
            layout.start(StampCorner { slot: frame.slot, position })
        }));
        let mut first = 0;
        for (quarter, end) in quarters.iter_mut().zip(search.quarter_ends.map(|end| end as usize)) {
            add_frames(psi, &starts[first..end], layout.pitch(), quarter);
            first = end;
        }
        for (row, cells) in cells.iter_mut().enumerate() {
            let highest = highest_sums(&quarters, row * STACK_CELL);
            for (best, sums) in cells.iter_mut().zip(highest.as_chunks::<STACK_CELL>().0) {
                *best = BestVelocitySum::new(sums.iter().copied().fold(i16::MIN, i16::max), number as u16)
                    .max(*best);
            }
        }
    }
    cells
}

#[inline(always)]
fn rounded(offset: i32) -> i32 {
    (offset + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS
}

#[inline(always)]
fn add_frames(psi: &[i8], starts: &[usize], pitch: usize, quarter: &mut TileSums) {
    for (y, row) in quarter.iter_mut().enumerate() {
        let mut sums = [0i16; MARGIN_WIDTH];
        for start in starts {
            let psi = &psi[start + y * pitch..][..MARGIN_WIDTH];
            for x in 0..MARGIN_WIDTH {
                sums[x] = sums[x].wrapping_add(psi[x].into());
            }
        }
        *row = sums;
    }
}

/// For each column, the highest sum of any of a block's velocities in one cell's rows.
#[inline(always)]
fn highest_sums(quarters: &[TileSums; QUARTERS], top: usize) -> [i16; STACK_TILE_WIDTH] {
    let mut highest = [i16::MIN; STACK_TILE_WIDTH];
    for y in top..top + STACK_CELL {
        for (inner_down, outer_downs) in SHIFTS {
            for (inner_across, outer_acrosses) in SHIFTS {
                let mut outer = [i16::MIN; STACK_TILE_WIDTH];
                for &down in outer_downs {
                    for &across in outer_acrosses {
                        let sums = pair_sums(quarters, y, 0, [across, down]);
                        for x in 0..STACK_TILE_WIDTH {
                            outer[x] = outer[x].max(sums[x]);
                        }
                    }
                }
                let inner = pair_sums(quarters, y, 1, [inner_across, inner_down]);
                for x in 0..STACK_TILE_WIDTH {
                    highest[x] = highest[x].max(outer[x].wrapping_add(inner[x]));
                }
            }
        }
    }
    highest
}

/// Row `y` of an `early` quarter under this shift, plus that of its counterpart under the opposite one.
#[inline(always)]
fn pair_sums(
    quarters: &[TileSums; QUARTERS],
    y: usize,
    early: usize,
    [across, down]: [usize; 2],
) -> [i16; STACK_TILE_WIDTH] {
    let late = &quarters[QUARTERS - 1 - early][y + 2 * BLOCK_RADIUS - down][2 * BLOCK_RADIUS - across..];
    let (early, mut sums) = (&quarters[early][y + down][across..], [0; STACK_TILE_WIDTH]);
    let (early, late) = (&early[..STACK_TILE_WIDTH], &late[..STACK_TILE_WIDTH]);
    for x in 0..STACK_TILE_WIDTH {
        sums[x] = early[x].wrapping_add(late[x]);
    }
    sums
}
