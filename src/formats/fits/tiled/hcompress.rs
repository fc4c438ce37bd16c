//! HCOMPRESS: the coefficients of an H-transform, coded as a quadtree for each of their bits.

use anyhow::{Context, Result, bail, ensure};

use super::bits::BitReader;
use super::htransform::{self, CoefficientArray, levels};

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
    htransform::invert(&mut grid, if smooth { scale / 2 } else { 0 });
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
