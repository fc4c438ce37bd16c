//! The velocity search on the CPU. Mirrors `stack_search` in `kernels/stack.cu`.

use multiversion::multiversion;
use rayon::prelude::*;

use super::frame_store::*;

/// Along one axis, where the second quarter's sum is read, and where the first one's is for the velocities of a block
/// that share that; both from `BLOCK_RADIUS` early. The later quarters are shifted the other way.
const SHIFTS: [(usize, &[usize]); 3] = [(3, &[4]), (2, &[3, 2, 1]), (1, &[0])];
/// Neighbouring velocity blocks read much the same pixels, so this many sum a row while it is in the cache.
const BLOCKS_PER_GROUP: usize = 4;

type TileSums = [[i16; MARGIN_WIDTH]; MARGIN_HEIGHT];
type RowSums = [i16; STACK_TILE_WIDTH];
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
    let mut group = [[[[0; MARGIN_WIDTH]; MARGIN_HEIGHT]; QUARTERS]; BLOCKS_PER_GROUP];
    let mut starts = Vec::with_capacity(BLOCKS_PER_GROUP * drifts.len());
    for (first, blocks) in (0..).step_by(BLOCKS_PER_GROUP).zip(search.blocks.chunks(BLOCKS_PER_GROUP)) {
        starts.clear();
        for block in blocks {
            for (frame, drift) in search.frames.iter().zip(drifts) {
                let position =
                    [0, 1].map(|axis| corner[axis] + rounded(drift[axis] + block[axis] * frame.block_shift));
                starts.push(layout.start(StampCorner { slot: frame.slot, position }));
            }
        }
        let mut frames = 0..0;
        for (quarter, end) in search.quarter_ends.into_iter().enumerate() {
            frames = frames.end..end as usize;
            for y in 0..MARGIN_HEIGHT {
                for (quarters, starts) in group.iter_mut().zip(starts.chunks_exact(drifts.len())) {
                    add_rows(&psi[y * layout.pitch()..], &starts[frames.clone()], &mut quarters[quarter][y]);
                }
            }
        }
        for (number, quarters) in (first..).zip(&group[..blocks.len()]) {
            keep_highest(quarters, number, &mut cells);
        }
    }
    cells
}

/// Gives each cell the highest sum of the block with this number, if that is its best so far.
#[inline(always)]
fn keep_highest(quarters: &[TileSums; QUARTERS], number: usize, cells: &mut CellMaxima) {
    for (row, cells) in cells.iter_mut().enumerate() {
        let highest = highest_sums(quarters, row * STACK_CELL);
        for (best, sums) in cells.iter_mut().zip(highest.as_chunks::<STACK_CELL>().0) {
            *best =
                BestVelocitySum::new(sums.iter().copied().fold(i16::MIN, i16::max), number as u16).max(*best);
        }
    }
}

#[inline(always)]
fn rounded(offset: i32) -> i32 {
    (offset + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS
}

#[inline(always)]
fn add_rows(psi: &[i8], starts: &[usize], row: &mut [i16; MARGIN_WIDTH]) {
    // Two arrays, since the compiler sums one of `MARGIN_WIDTH` in vectors of half the width.
    let (mut sums, mut margin) = ([0i16; STACK_TILE_WIDTH], [0i16; MARGIN_WIDTH - STACK_TILE_WIDTH]);
    for &start in starts {
        let psi = &psi[start..][..MARGIN_WIDTH];
        add(&mut sums, psi);
        add(&mut margin, &psi[STACK_TILE_WIDTH..]);
    }
    row[..STACK_TILE_WIDTH].copy_from_slice(&sums);
    row[STACK_TILE_WIDTH..].copy_from_slice(&margin);
}

/// For each column, the highest sum of any of a block's velocities in one cell's rows.
#[inline(always)]
fn highest_sums(quarters: &[TileSums; QUARTERS], top: usize) -> RowSums {
    let mut highest = [i16::MIN; STACK_TILE_WIDTH];
    for y in top..top + STACK_CELL {
        for (inner_down, outer_downs) in SHIFTS {
            // `SHIFTS` across the row, written out so that its offsets are constants and the sums stay in registers.
            let mut outer = [[i16::MIN; STACK_TILE_WIDTH]; 3];
            for &down in outer_downs {
                for (inner, across) in [(0, 4), (1, 3), (1, 2), (1, 1), (2, 0)] {
                    raise(&mut outer[inner], pair_sums(quarters, y, 0, [across, down]));
                }
            }
            for (mut sums, (across, _)) in outer.into_iter().zip(SHIFTS) {
                add(&mut sums, &pair_sums(quarters, y, 1, [across, inner_down]));
                raise(&mut highest, sums);
            }
        }
    }
    highest
}

/// Row `y` of an `early` quarter under this shift, plus that of its counterpart under the opposite one.
#[inline(always)]
fn pair_sums(quarters: &[TileSums; QUARTERS], y: usize, early: usize, [across, down]: [usize; 2]) -> RowSums {
    let late = &quarters[QUARTERS - 1 - early][y + 2 * BLOCK_RADIUS - down][2 * BLOCK_RADIUS - across..];
    let mut sums = [0; STACK_TILE_WIDTH];
    add(&mut sums, &quarters[early][y + down][across..]);
    add(&mut sums, late);
    sums
}

#[inline(always)]
fn add<const N: usize>(sums: &mut [i16; N], values: &[impl Copy + Into<i16>]) {
    let values = &values[..N];
    for x in 0..N {
        sums[x] = sums[x].wrapping_add(values[x].into());
    }
}

#[inline(always)]
fn raise(highest: &mut RowSums, sums: RowSums) {
    for x in 0..STACK_TILE_WIDTH {
        highest[x] = highest[x].max(sums[x]);
    }
}
