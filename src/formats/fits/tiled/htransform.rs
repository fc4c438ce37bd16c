//! The inverse of the H-transform, an integer Haar wavelet (White, Postman and Lattanzi 1992).
//!
//! Each level turns blocks of a sum, two slopes and a twist into four sums of the next level. The
//! transform drops low bits that the others imply, and the rounding here must restore exactly those.

use std::ops::{Index, IndexMut};

/// The top left corner of an array, indexed by row and column.
pub struct CoefficientArray<'a> {
    pub values: &'a mut [i64],
    pub rows: usize,
    pub columns: usize,
    /// From one row to the next.
    pub stride: usize,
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
pub fn levels(rows: usize, columns: usize) -> u32 {
    rows.max(columns).next_power_of_two().ilog2()
}

/// Turns coefficients into pixels. Smoothing may change each coefficient by up to `leeway`.
pub fn invert(grid: &mut CoefficientArray, leeway: i64) {
    let levels = levels(grid.rows, grid.columns);
    if levels > 0 {
        grid.values[0] = round_to(grid.values[0], 2 << levels);
    }
    for level in (0..levels).rev() {
        let (rows, columns) = (grid.rows.div_ceil(1 << level), grid.columns.div_ceil(1 << level));
        let mut corner = CoefficientArray { values: grid.values, rows, columns, stride: grid.stride };
        corner.gather_blocks();
        if leeway > 0 {
            corner.smooth_slopes(leeway);
            corner.smooth_twists(leeway);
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
    fn smooth_slopes(&mut self, leeway: i64) {
        for (down, across) in [(1, 0), (0, 1)] {
            for (row, column) in self.blocks(2 * down, 2 * across) {
                let before = self[(row, column)] - self[(row - 2 * down, column - 2 * across)];
                let after = self[(row + 2 * down, column + 2 * across)] - self[(row, column)];
                let limits = [4 * before.max(after).min(0), 4 * before.min(after).max(0)];
                nudge(&mut self[(row + down, column + across)], before + after, limits, 8, leeway);
            }
        }
    }

    fn smooth_twists(&mut self, leeway: i64) {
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
            nudge(&mut self[(row + 1, column + 1)], wanted, [low, high], 64, leeway);
        }
    }
}

/// Moves a coefficient toward `wanted`, which like its limits is `factor` times too large.
fn nudge(coefficient: &mut i64, wanted: i64, [low, high]: [i64; 2], factor: i64, leeway: i64) {
    if low < high {
        *coefficient += ((wanted.clamp(low, high) - *coefficient * factor) / factor).clamp(-leeway, leeway);
    }
}

/// The four sums that one block's coefficients stand for, in reading order.
fn expand([sum, across, down, twist]: [i64; 4], level: u32) -> [i64; 4] {
    let unit = 1 << level;
    let twist = round_to(twist, unit);
    let low_bit = twist & unit;
    let [across, down] = [across, down].map(|slope| match round_to(slope, 2 * unit) {
        slope @ 0.. => slope - low_bit,
        slope => slope + low_bit,
    });
    let high_bit = (twist ^ across ^ down) & (2 * unit);
    let sum = if sum < 0 && low_bit == 0 { sum + high_bit } else { sum + low_bit - high_bit };
    let shift = if level == 0 { 2 } else { 1 };
    [-down - across + twist, -down + across - twist, down - across - twist, down + across + twist]
        .map(|detail| (sum + detail) >> shift)
}
