//! IRAF's pixel lists: 16-bit instructions that paint runs of zero or of a current level.

use anyhow::{Context, Result, ensure};

const ZEROS: u16 = 0;
const SET_LEVEL: u16 = 1;
const RAISE: u16 = 2;
const LOWER: u16 = 3;
const RUN: u16 = 4;
const ZEROS_THEN_ONE: u16 = 5;
const RAISE_AND_PAINT: u16 = 6;
const LOWER_AND_PAINT: u16 = 7;

/// Fills `values`. What the list leaves unpainted is 0.
pub fn decode(bytes: &[u8], values: &mut [i64]) -> Result<()> {
    let list = instructions(bytes.as_chunks().0).context("bad PLIO header")?;
    let mut words = list.iter().map(|&word| u16::from_be_bytes(word));
    let (mut level, mut painted) = (1, 0);
    values.fill(0);
    while let Some(word) = words.next() {
        let (operation, operand) = (word >> 12, word & 0xfff);
        ensure!(operation <= LOWER_AND_PAINT, "bad PLIO instruction");
        let (amount, count) = (i64::from(operand), usize::from(operand));
        match operation {
            SET_LEVEL => level = i64::from(words.next().context("it ends too soon")?) << 12 | amount,
            RAISE | RAISE_AND_PAINT => level += amount,
            LOWER | LOWER_AND_PAINT => level -= amount,
            _ => {}
        }
        let (zeros, run) = match operation {
            ZEROS => (count, 0),
            RUN => (0, count),
            ZEROS_THEN_ONE if count > 0 => (count - 1, 1),
            RAISE_AND_PAINT | LOWER_AND_PAINT => (0, 1),
            _ => (0, 0),
        };
        let start = painted + zeros;
        painted = start + run;
        values.get_mut(start..painted).context("it holds too many pixels")?.fill(level);
    }
    Ok(())
}

/// The words after the header, which has an old and a new form.
fn instructions(words: &[[u8; 2]]) -> Option<&[[u8; 2]]> {
    let field = |index: usize| usize::try_from(i16::from_be_bytes(*words.get(index)?)).ok();
    match field(2) {
        Some(length @ 1..) => words.get(3..length),
        _ => words.get(field(1)?..field(4)? << 15 | field(3)?),
    }
}
