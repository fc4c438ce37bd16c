//! Floats that were scaled to integers, perhaps with a known random offset on each.

use std::iter;
use std::sync::LazyLock;

use anyhow::{Result, bail};

use crate::formats::fits::header::FitsHeader;

const RANDOM_COUNT: usize = 10_000;
/// With `SUBTRACTIVE_DITHER_2`, this stands for exactly 0.
const EXACT_ZERO: i64 = -2_147_483_646;

/// The standard's table of random numbers, from Park and Miller's generator.
static RANDOM: LazyLock<Vec<f32>> = LazyLock::new(|| {
    const MODULUS: u64 = (1 << 31) - 1;
    let states = iter::successors(Some(1), |state| Some(state * 16_807 % MODULUS));
    states.skip(1).take(RANDOM_COUNT).map(|state| (state as f64 / MODULUS as f64) as f32).collect()
});

/// The offsets that were added before rounding.
#[derive(Clone, Copy)]
pub struct Dither {
    /// Where the first tile enters the table; `None` for no offsets.
    seed: Option<usize>,
    keeps_zeros: bool,
}

impl Dither {
    pub fn of(header: &FitsHeader) -> Result<Self> {
        let seed = header.integer("ZDITHER0").unwrap_or(1).saturating_sub(1).rem_euclid(RANDOM_COUNT as i64);
        let seed = Some(seed as usize);
        Ok(match header.text("ZQUANTIZ") {
            None | Some("NONE" | "NO_DITHER") => Self { seed: None, keeps_zeros: false },
            Some("SUBTRACTIVE_DITHER_1") => Self { seed, keeps_zeros: false },
            Some("SUBTRACTIVE_DITHER_2") => Self { seed, keeps_zeros: true },
            Some(other) => bail!("the quantisation {other} is not supported"),
        })
    }

    /// Gives the floats of a tile. It must be called for every integer, in order.
    pub fn restorer(self, tile: usize, scale: f64, zero: f64) -> impl FnMut(i64) -> f64 {
        let runs = self.seed.into_iter().flat_map(move |seed| seed + tile..);
        let mut offsets = runs.flat_map(|run| &RANDOM[(RANDOM[run % RANDOM_COUNT] * 500.0) as usize..]);
        move |integer| match offsets.next() {
            _ if self.keeps_zeros && integer == EXACT_ZERO => 0.0,
            Some(&offset) => (integer as f64 - f64::from(offset) + 0.5) * scale + zero,
            None => integer as f64 * scale + zero,
        }
    }
}
