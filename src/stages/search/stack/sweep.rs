//! The velocity search on the CPU. Mirrors `stack_search` in `kernels/stack.cu`.

use multiversion::multiversion;
use rayon::prelude::*;

use super::frame_store::*;
use super::summed_frames::{SummedFrame, SummedFrames};

/// Neighbouring velocity blocks read much the same pixels, so this many sum a row while it is in the cache.
const BLOCKS_PER_GROUP: usize = 4;
/// The sums that fill a SIMD vector.
const LANES: usize = 16;
const PATCH_ROWS: usize = 4;

type TileSums = [[i16; MARGIN_WIDTH]; MARGIN_HEIGHT];
type PatchRows = [[i16; MARGIN_WIDTH]; PATCH_ROWS + 2 * BLOCK_RADIUS];
type LaneSums = [i16; LANES];
/// For each row of a patch, the highest sums of the outer quarters that go with each shift down of the inner ones.
type OuterSums = [[LaneSums; 3]; PATCH_ROWS];
type CellMaxima = [[BestVelocitySum; STACK_TILE_WIDTH / STACK_CELL]; STACK_TILE_HEIGHT / STACK_CELL];

/// Each quarter of the window is summed along a block's central velocity, every frame at its true time. The block's
/// 25 velocities then differ only in how those four sums are shifted.
pub fn search_tiles(
    layout: &FrameStoreLayout,
    psi: &[i8],
    window: &SummedFrames,
    blocks: &[[i32; 2]],
) -> Vec<BestVelocitySum> {
    let tiles = tiles(layout.shape());
    let search =
        |tile: usize| search_tile(layout, psi, window, blocks, [tile % tiles.width, tile / tiles.width]);
    let maxima: Vec<CellMaxima> = (0..tiles.pixels()).into_par_iter().map(search).collect();
    let mut best = Vec::with_capacity(cells(layout.shape()).pixels());
    for band in maxima.chunks(tiles.width) {
        (0..STACK_TILE_HEIGHT / STACK_CELL)
            .for_each(|row| best.extend(band.iter().flat_map(|cells| cells[row])));
    }
    best
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn search_tile(
    layout: &FrameStoreLayout,
    psi: &[i8],
    window: &SummedFrames,
    blocks: &[[i32; 2]],
    tile: [usize; 2],
) -> CellMaxima {
    let corners = Vec::from_iter(window.frames.iter().map(|frame| tile_corner(layout, frame, tile)));
    let mut cells: CellMaxima = bytemuck::Zeroable::zeroed();
    let mut group = [[[[0; MARGIN_WIDTH]; MARGIN_HEIGHT]; QUARTERS]; BLOCKS_PER_GROUP];
    let mut starts = Vec::with_capacity(BLOCKS_PER_GROUP * corners.len());
    for (first, blocks) in (0..).step_by(BLOCKS_PER_GROUP).zip(blocks.chunks(BLOCKS_PER_GROUP)) {
        starts.clear();
        for block in blocks {
            let travel = block.map(|steps| steps as f32 * BLOCK_STEP as f32);
            for (frame, corner) in window.frames.iter().zip(&corners) {
                let position =
                    [0, 1].map(|axis| (corner[axis] + travel[axis] * frame.share).round_ties_even() as i32);
                starts.push(layout.start(StampCorner { slot: frame.slot, position }));
            }
        }
        let mut frames = 0..0;
        for (quarter, &[_, end]) in window.eighth_ends.as_chunks().0.iter().enumerate() {
            frames = frames.end..end as usize;
            for y in 0..MARGIN_HEIGHT {
                for (quarters, starts) in group.iter_mut().zip(starts.chunks_exact(corners.len())) {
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

/// Where a tile's margin starts in a frame, once it has moved with the stars at its centre.
#[inline(always)]
fn tile_corner(layout: &FrameStoreLayout, frame: &SummedFrame, tile: [usize; 2]) -> [f32; 2] {
    let half = [STACK_TILE_WIDTH / 2, STACK_TILE_HEIGHT / 2];
    let centre = frame.locate(layout.shape(), [0, 1].map(|axis| ((2 * tile[axis] + 1) * half[axis]) as f32));
    [0, 1].map(|axis| centre[axis] - (half[axis] + BLOCK_RADIUS) as f32)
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

/// For each column, the highest sum of any of a block's velocities in the rows of the cell that starts at `top`.
///
/// Along each axis the outer quarters have the shifts 0 to 4, and the inner ones 1, 2, 2, 2 and 3 with them. The
/// shifts are written out, so that the offsets are constants and the sums stay in registers.
#[inline(always)]
fn highest_sums(quarters: &[TileSums; QUARTERS], top: usize) -> [i16; STACK_TILE_WIDTH] {
    let mut columns = [i16::MIN; STACK_TILE_WIDTH];
    for (left, column) in (0..).step_by(LANES).zip(columns.as_chunks_mut().0) {
        let mut highest = *column;
        for top in (top..top + STACK_CELL).step_by(PATCH_ROWS) {
            let patch = SumPatch { rows: quarters.each_ref().map(|sums| rows_from(sums, top)), left };
            let mut middle = patch.outer_sums(1);
            for other in [patch.outer_sums(2), patch.outer_sums(3)] {
                raise(middle.as_flattened_mut().as_flattened_mut(), other.as_flattened().as_flattened());
            }
            patch.add_inner_and_raise(2, middle, &mut highest);
            patch.add_inner_and_raise(1, patch.outer_sums(0), &mut highest);
            patch.add_inner_and_raise(3, patch.outer_sums(4), &mut highest);
        }
        *column = highest;
    }
    columns
}

#[inline(always)]
fn rows_from(sums: &TileSums, top: usize) -> &PatchRows {
    sums[top..].first_chunk().expect("a tile has a margin below it")
}

/// What `PATCH_ROWS` rows of `LANES` pixels need of the quarters' sums. Those rows read much the same values, and
/// reading takes longer than adding.
struct SumPatch<'a> {
    rows: [&'a PatchRows; QUARTERS],
    left: usize,
}

impl SumPatch<'_> {
    /// The highest sums of the outer quarters under this shift across.
    #[inline(always)]
    fn outer_sums(&self, across: usize) -> OuterSums {
        let mut sums: OuterSums = bytemuck::Zeroable::zeroed();
        for (y, sums) in sums.iter_mut().enumerate() {
            let mut middle = self.pair_sums(0, y, [across, 1]);
            raise(&mut middle, &self.pair_sums(0, y, [across, 2]));
            raise(&mut middle, &self.pair_sums(0, y, [across, 3]));
            *sums = [self.pair_sums(0, y, [across, 0]), middle, self.pair_sums(0, y, [across, 4])];
        }
        sums
    }

    /// Adds the inner quarters under this shift across, and raises `highest` to the totals.
    #[inline(always)]
    fn add_inner_and_raise(&self, across: usize, outer: OuterSums, highest: &mut LaneSums) {
        for (y, outer) in outer.iter().enumerate() {
            for (down, outer) in (1..4).zip(outer) {
                let mut sums = self.pair_sums(1, y, [across, down]);
                add(&mut sums, outer);
                raise(highest, &sums);
            }
        }
    }

    /// Row `y` of an `early` quarter under this shift, plus that of its counterpart under the opposite one.
    #[inline(always)]
    fn pair_sums(&self, early: usize, y: usize, [across, down]: [usize; 2]) -> LaneSums {
        let late = &self.rows[QUARTERS - 1 - early][y + 2 * BLOCK_RADIUS - down];
        let mut sums = [0; LANES];
        add(&mut sums, &self.rows[early][y + down][self.left + across..]);
        add(&mut sums, &late[self.left + 2 * BLOCK_RADIUS - across..]);
        sums
    }
}

#[inline(always)]
fn add<const N: usize>(sums: &mut [i16; N], values: &[impl Copy + Into<i16>]) {
    let values = &values[..N];
    for x in 0..N {
        sums[x] = sums[x].wrapping_add(values[x].into());
    }
}

#[inline(always)]
fn raise(highest: &mut [i16], sums: &[i16]) {
    for (highest, &sum) in highest.iter_mut().zip(sums) {
        *highest = sum.max(*highest);
    }
}
