//! HCOMPRESS: the coefficients of an H-transform, coded as a quadtree for each of their bits.
//!
//! The H-transform is an integer Haar wavelet (White, Postman and Lattanzi 1992). Each level of its inverse
//! turns blocks of a sum, two slopes and a curvature into four sums of the next level. The transform drops
//! low bits that the others imply, and the rounding here must restore exactly those.

use std::ops::{Index, IndexMut};

use anyhow::{Context, Result, bail, ensure};

use super::bits::BitReader;

const SIGNATURE: u32 = 0xdd99;
/// Enough for any 32-bit image, and few enough that the inverse transform can't overflow.
const MAX_COEFFICIENT_BITS: u32 = 52;

/// Fills `values`. With `smooth`, the blocks that lossy compression leaves are softened.
pub fn decode(bytes: &[u8], smooth: bool, values: &mut [i64]) -> Result<()> {
    let mut bits = BitReader::new(bytes);
    ensure!(bits.take(16)? == SIGNATURE, "no HCOMPRESS signature");
    let (rows, columns) = (bits.take(32)? as usize, bits.take(32)? as usize);
    ensure!(rows.checked_mul(columns) == Some(values.len()), "its size is not the tile's");
    let scale = i64::from(bits.take(32)? as i32).max(1);
    let sum = i64::from(bits.take(32)?) << 32 | i64::from(bits.take(32)?);
    let mut grid = CoefficientArray { values, rows, columns, stride: columns };
    read_coefficients(&mut bits, &mut grid)?;
    grid.values[0] = sum;
    for value in grid.values.iter_mut() {
        let scaled =
            value.checked_mul(scale).filter(|value| value.unsigned_abs() < 1 << MAX_COEFFICIENT_BITS);
        *value = scaled.context("a coefficient is too large")?;
    }
    inverse_transform(&mut grid, if smooth { scale / 2 } else { 0 });
    Ok(())
}

/// Reads the magnitudes quadrant by quadrant, and then the signs.
fn read_coefficients(bits: &mut BitReader, grid: &mut CoefficientArray) -> Result<()> {
    let depths = [bits.take(8)?, bits.take(8)?, bits.take(8)?];
    ensure!(depths.iter().all(|&depth| depth <= MAX_COEFFICIENT_BITS), "a coefficient is too large");
    grid.values.fill(0);
    let half = |length: usize, second| if second == 1 { length / 2 } else { length.div_ceil(2) };
    for (lower, right) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let (top, left) = (lower * half(grid.rows, 0), right * half(grid.columns, 0));
        let (rows, columns) = (half(grid.rows, lower), half(grid.columns, right));
        for bit in (0..depths[lower + right]).rev() {
            let plane = read_bit_plane(bits, rows, columns)?;
            plane.for_each_set(rows, columns, |row, column| grid[(top + row, left + column)] |= 1 << bit);
        }
    }
    ensure!(bits.take(4)? == 0, "no end mark");
    bits.align();
    for value in grid.values.iter_mut().filter(|value| **value != 0) {
        if bits.take(1)? == 1 {
            *value = -*value;
        }
    }
    Ok(())
}

/// A bitmap as four bits for each block of 2x2, in reading order from the highest bit.
struct QuadBitmap(Vec<u8>);

impl QuadBitmap {
    /// Visits the set bits of a bitmap that has the given size.
    fn for_each_set(&self, rows: usize, columns: usize, mut visit: impl FnMut(usize, usize)) {
        for (block_row, blocks) in self.0.chunks(columns.div_ceil(2).max(1)).enumerate() {
            for (block_column, &block) in blocks.iter().enumerate().filter(|(_, block)| **block != 0) {
                for corner in (0..4).filter(|corner| block & 8 >> corner != 0) {
                    let (row, column) = (2 * block_row + corner / 2, 2 * block_column + corner % 2);
                    if row < rows && column < columns {
                        visit(row, column);
                    }
                }
            }
        }
    }
}

fn read_bit_plane(bits: &mut BitReader, rows: usize, columns: usize) -> Result<QuadBitmap> {
    match bits.take(4)? {
        0 => {
            let count = rows.div_ceil(2) * columns.div_ceil(2);
            (0..count).map(|_| Ok(bits.take(4)? as u8)).collect::<Result<_>>().map(QuadBitmap)
        }
        0xf => read_quadtree(bits, rows, columns),
        _ => bail!("bad bit plane"),
    }
}

/// Each set bit of one level stands for a block of the next that is not empty.
fn read_quadtree(bits: &mut BitReader, rows: usize, columns: usize) -> Result<QuadBitmap> {
    let mut blocks = QuadBitmap(vec![read_block(bits)?]);
    for level in (1..levels(rows, columns)).rev() {
        let (rows, columns) = (rows.div_ceil(1 << level), columns.div_ceil(1 << level));
        let mut finer = vec![0; rows * columns];
        blocks.for_each_set(rows, columns, |row, column| finer[row * columns + column] = 1);
        for block in finer.iter_mut().rev().filter(|block| **block != 0) {
            *block = read_block(bits)?;
        }
        blocks = QuadBitmap(finer);
    }
    Ok(blocks)
}

/// Reads one block in the format's fixed Huffman code, of three to six bits.
fn read_block(bits: &mut BitReader) -> Result<u8> {
    let mut code = bits.take(3)? as usize;
    loop {
        match code {
            0..=3 => return Ok(1 << code),
            8..=12 => return Ok([3, 5, 10, 12, 15][code - 8]),
            26..=30 => return Ok([6, 7, 9, 11, 13][code - 26]),
            62..=63 => return Ok([0, 14][code - 62]),
            _ => code = code << 1 | bits.take(1)? as usize,
        }
    }
}

/// The top left corner of an array, indexed by row and column.
struct CoefficientArray<'a> {
    values: &'a mut [i64],
    rows: usize,
    columns: usize,
    /// From one row to the next.
    stride: usize,
}

impl Index<(usize, usize)> for CoefficientArray<'_> {
    type Output = i64;

    fn index(&self, (row, column): (usize, usize)) -> &i64 {
        &self.values[row * self.stride + column]
    }
}

impl IndexMut<(usize, usize)> for CoefficientArray<'_> {
    fn index_mut(&mut self, (row, column): (usize, usize)) -> &mut i64 {
        &mut self.values[row * self.stride + column]
    }
}

/// How many halvings leave one cell.
fn levels(rows: usize, columns: usize) -> u32 {
    rows.max(columns).next_power_of_two().ilog2()
}

/// Turns coefficients into pixels. Smoothing may change each coefficient by up to `max_change`.
fn inverse_transform(grid: &mut CoefficientArray, max_change: i64) {
    let levels = levels(grid.rows, grid.columns);
    if levels > 0 {
        grid.values[0] = round_to(grid.values[0], 2 << levels);
    }
    for level in (0..levels).rev() {
        let (rows, columns) = (grid.rows.div_ceil(1 << level), grid.columns.div_ceil(1 << level));
        let mut corner = CoefficientArray { values: grid.values, rows, columns, stride: grid.stride };
        corner.gather_blocks();
        if max_change > 0 {
            corner.smooth_slopes(max_change);
            corner.smooth_curvatures(max_change);
        }
        corner.expand_blocks(level);
    }
}

/// The nearest multiple of a power of two, with halves rounded away from zero.
fn round_to(value: i64, unit: i64) -> i64 {
    value.signum() * ((value.abs() + unit / 2) & -unit)
}

impl CoefficientArray<'_> {
    /// Brings together the four coefficients of each block, which lie in a quadrant for each kind.
    fn gather_blocks(&mut self) {
        let mut line = Vec::new();
        let mut interleave = |start: usize, step: usize, count: usize| {
            line.clear();
            line.extend((0..count).map(|index| self.values[start + index * step]));
            for index in 0..count {
                self.values[start + index * step] = line[index / 2 + index % 2 * count.div_ceil(2)];
            }
        };
        (0..self.rows).for_each(|row| interleave(row * self.stride, 1, self.columns));
        (0..self.columns).for_each(|column| interleave(column, self.stride, self.rows));
    }

    /// The top left cell of each block that is at least the given number of cells from the edges.
    fn blocks(
        &self,
        row_margin: usize,
        column_margin: usize,
    ) -> impl Iterator<Item = (usize, usize)> + use<> {
        let inner = |length: usize, margin| (margin..length.saturating_sub(margin)).step_by(2);
        let columns = inner(self.columns, column_margin);
        inner(self.rows, row_margin).flat_map(move |row| columns.clone().map(move |column| (row, column)))
    }

    fn expand_blocks(&mut self, level: u32) {
        let (rows, columns) = (self.rows, self.columns);
        for (row, column) in self.blocks(0, 0) {
            let cells = [(row, column), (row, column + 1), (row + 1, column), (row + 1, column + 1)];
            // A block at an odd edge lacks cells, whose coefficients count as 0.
            let cells = cells.map(|(row, column)| (row < rows && column < columns).then_some((row, column)));
            let sums = expand(cells.map(|cell| cell.map_or(0, |cell| self[cell])), level);
            for (cell, sum) in cells.into_iter().zip(sums) {
                if let Some(cell) = cell {
                    self[cell] = sum;
                }
            }
        }
    }

    /// Moves each slope toward that of its neighbours' sums, as far as it makes no new peak.
    fn smooth_slopes(&mut self, max_change: i64) {
        for (down, across) in [(1, 0), (0, 1)] {
            for (row, column) in self.blocks(2 * down, 2 * across) {
                let before = self[(row, column)] - self[(row - 2 * down, column - 2 * across)];
                let after = self[(row + 2 * down, column + 2 * across)] - self[(row, column)];
                let limits = [4 * before.max(after).min(0), 4 * before.min(after).max(0)];
                move_toward(&mut self[(row + down, column + across)], before + after, limits, 8, max_change);
            }
        }
    }

    fn smooth_curvatures(&mut self, max_change: i64) {
        for (row, column) in self.blocks(2, 2) {
            let sum = self[(row, column)];
            let (down, across) = (2 * self[(row + 1, column)], 2 * self[(row, column + 1)]);
            // Toward each diagonal neighbour: the change of the sums, and the slopes' share in it.
            let diagonals = [
                (self[(row + 2, column + 2)] - sum, -down - across),
                (sum - self[(row + 2, column - 2)], down - across),
                (sum - self[(row - 2, column + 2)], across - down),
                (self[(row - 2, column - 2)] - sum, down + across),
            ];
            let (mut wanted, mut low, mut high) = (0, i64::MIN, i64::MAX);
            for (change, slopes) in diagonals {
                wanted += change;
                low = low.max(16 * (change.min(0) + slopes));
                high = high.min(16 * (change.max(0) + slopes));
            }
            move_toward(&mut self[(row + 1, column + 1)], wanted, [low, high], 64, max_change);
        }
    }
}

/// Moves a coefficient toward `wanted`, which like its limits is `factor` times too large.
fn move_toward(coefficient: &mut i64, wanted: i64, [low, high]: [i64; 2], factor: i64, max_change: i64) {
    if low < high {
        *coefficient +=
            ((wanted.clamp(low, high) - *coefficient * factor) / factor).clamp(-max_change, max_change);
    }
}

/// The four sums that one block's coefficients stand for, in reading order.
fn expand([sum, across, down, curvature]: [i64; 4], level: u32) -> [i64; 4] {
    let unit = 1 << level;
    let curvature = round_to(curvature, unit);
    let low_bit = curvature & unit;
    let [across, down] = [across, down].map(|slope| match round_to(slope, 2 * unit) {
        slope @ 0.. => slope - low_bit,
        slope => slope + low_bit,
    });
    let high_bit = (curvature ^ across ^ down) & (2 * unit);
    let sum = if sum < 0 && low_bit == 0 { sum + high_bit } else { sum + low_bit - high_bit };
    let shift = if level == 0 { 2 } else { 1 };
    [
        -down - across + curvature,
        -down + across - curvature,
        down - across - curvature,
        down + across + curvature,
    ]
    .map(|detail| (sum + detail) >> shift)
}
