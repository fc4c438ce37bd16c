//! Medians, quantiles and samples of many values.

use std::cmp::Ordering;

/// The value that has this share of the others below it, blanks aside.
pub fn quantile<T: Copy + PartialOrd>(values: impl IntoIterator<Item = T>, share: f64) -> Option<T> {
    let mut known: Vec<T> = values.into_iter().filter(|value| value.partial_cmp(value).is_some()).collect();
    let rank = ((share * known.len() as f64) as usize).min(known.len().checked_sub(1)?);
    Some(*known.select_nth_unstable_by(rank, |a, b| a.partial_cmp(b).unwrap_or(Ordering::Equal)).1)
}

/// The middle of the values that are not blank: the upper one of an even count.
pub fn median<T: Copy + PartialOrd>(values: impl IntoIterator<Item = T>) -> Option<T> {
    quantile(values, 0.5)
}

/// Roughly `count` of an image's pixels, evenly spaced.
pub fn sampled<I: ExactSizeIterator>(pixels: I, count: usize) -> std::iter::StepBy<I> {
    // An odd step does not keep to the same few columns of a frame whose width is a power of two.
    let step = (pixels.len() / count) | 1;
    pixels.step_by(step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blanks_have_no_rank() {
        let values = [4.0, f32::NAN, 1.0, 3.0, f32::NAN, 2.0];
        assert_eq!([0.0, 0.5, 1.0].map(|share| quantile(values, share)), [1.0, 3.0, 4.0].map(Some));
        assert_eq!(median([f32::NAN]), None);
    }
}
