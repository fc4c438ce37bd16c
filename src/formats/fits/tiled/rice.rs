//! Rice coding: differences between neighbours, in blocks that each choose how many low bits are noise.

use anyhow::{Result, bail, ensure};

use super::bits::BitReader;

/// Fills `values` with integers that are `width` bytes wide and were coded `block` at a time.
pub fn decode(bytes: &[u8], block: usize, width: usize, values: &mut [i64]) -> Result<()> {
    // A block opens with a code: 0 for no change, `verbatim`, or else one more than its noise bits.
    let (code_bits, verbatim, widen): (u32, u32, fn(u32) -> i64) = match width {
        1 => (3, 7, |value| (value as u8).into()),
        2 => (4, 15, |value| (value as i16).into()),
        4 => (5, 26, |value| (value as i32).into()),
        _ => bail!("Rice coding of {width}-byte integers is not supported"),
    };
    ensure!(block > 0, "the Rice block size is 0");
    let value_bits = 8 * width as u32;
    let mut bits = BitReader::new(bytes);
    let mut last = bits.take(value_bits)?;
    for block in values.chunks_mut(block) {
        let code = bits.take(code_bits)?;
        ensure!(code <= verbatim, "bad Rice code");
        for value in block {
            let folded = match code {
                0 => 0,
                _ if code == verbatim => bits.take(value_bits)?,
                _ => bits.unary()? << (code - 1) | bits.take(code - 1)?,
            };
            // Even numbers are rises and odd ones are falls.
            last = last.wrapping_add((folded >> 1) ^ (folded & 1).wrapping_neg());
            *value = widen(last);
        }
    }
    Ok(())
}
