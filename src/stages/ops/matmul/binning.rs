//! Recognises a matrix that only crops and bins, so that later stages can report the input's pixels.

use super::MatrixProduct;

/// Along one axis.
#[derive(Clone, Copy)]
pub struct Binning {
    /// The first pixel that is used.
    pub start: usize,
    /// Pixels that make one of the result.
    pub bin: usize,
}

impl Binning {
    /// What an absent matrix does.
    pub const NONE: Self = Self { start: 0, bin: 1 };

    /// `None` unless each line gives one and the same weight to the next `bin` pixels, and none to the rest.
    pub fn of(product: &MatrixProduct) -> Option<Self> {
        let extent = product.weights();
        let weight = |line, term| product.matrix.pixels[extent.index(line, term)];
        let start = (0..extent.terms).find(|&term| weight(0, term) != 0.0)?;
        let share = weight(0, start);
        let bin = (start..extent.terms).take_while(|&term| weight(0, term) == share).count();
        let is_a_bin = |line: usize| {
            let own = start + line * bin..start + (line + 1) * bin;
            own.end <= extent.terms
                && (0..extent.terms)
                    .all(|term| weight(line, term) == if own.contains(&term) { share } else { 0.0 })
        };
        (0..extent.lines).all(is_a_bin).then_some(Self { start, bin })
    }
}
