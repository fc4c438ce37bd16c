//! Reads a compressed tile bit by bit, most significant first.

use anyhow::{Result, ensure};

pub struct BitReader<'a> {
    bytes: &'a [u8],
    /// The next bit.
    position: usize,
}

impl<'a> BitReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    /// The next `count` bits, at most 32, as a number.
    #[inline]
    pub fn take(&mut self, count: u32) -> Result<u32> {
        let value = self.peek() >> 32 >> (32 - count);
        self.advance(count)?;
        Ok(value as u32)
    }

    /// Counts the zeros before the next one, and moves past that.
    #[inline]
    pub fn unary(&mut self) -> Result<u32> {
        let mut zeros = 0u32;
        loop {
            let run = self.peek().leading_zeros().min(32);
            zeros = zeros.wrapping_add(run);
            if run < 32 {
                self.advance(run + 1)?;
                return Ok(zeros);
            }
            self.advance(run)?;
        }
    }

    /// Skips what is left of the current byte.
    pub fn align(&mut self) {
        self.position = self.position.next_multiple_of(8);
    }

    /// At least 57 coming bits, with zeros beyond the end.
    #[inline]
    fn peek(&self) -> u64 {
        let rest = self.bytes.get(self.position / 8..).unwrap_or_default();
        let word = rest.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 8];
            padded[..rest.len()].copy_from_slice(rest);
            padded
        });
        u64::from_be_bytes(word) << (self.position % 8)
    }

    #[inline]
    fn advance(&mut self, count: u32) -> Result<()> {
        self.position += count as usize;
        ensure!(self.position <= self.bytes.len() * 8, "it ends too soon");
        Ok(())
    }
}
