//! Means, medians, quantiles and samples of many values.

use std::cmp::Ordering;

use serde::{Serialize, Serializer};

super::share_with_cuda!("statistics");

/// The sigma of Gaussian noise over its median absolute deviation.
pub const SIGMAS_PER_MAD: f32 = 1.4826;
/// The median of a squared residual over its variance.
pub const MEDIAN_CHI_SQUARED: f64 = 0.455;

/// The mean of the values that are known. It serialises as its value, in single precision.
#[derive(Clone, Copy, Default)]
pub struct Mean {
    sum: f64,
    count: f64,
}

impl Mean {
    /// The mean of one value, or of none.
    pub fn of(value: Option<f64>) -> Self {
        value.filter(|value| value.is_finite()).map_or_else(Self::default, |sum| Self { sum, count: 1.0 })
    }

    /// The mean of the values of both.
    pub fn merged(self, other: Self) -> Self {
        Self { sum: self.sum + other.sum, count: self.count + other.count }
    }

    /// NaN if none is known.
    pub fn value(self) -> f64 {
        self.sum / self.count
    }
}

impl Serialize for Mean {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f32(self.value() as f32)
    }
}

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

/// An integer that sorts as this float does. Integers are ranked several times as fast, and only their maximum vectorises.
#[inline(always)]
pub fn sortable(value: f32) -> i32 {
    let bits = value.to_bits().cast_signed();
    bits ^ (bits >> 31 & i32::MAX)
}

/// The way back.
#[inline(always)]
pub fn from_sortable(key: i32) -> f32 {
    f32::from_bits(sortable(f32::from_bits(key.cast_unsigned())).cast_unsigned())
}

/// The indices of the values above zero, the highest first. Ties go to the lower index.
pub fn descending(values: impl Iterator<Item = f32>) -> impl Iterator<Item = usize> {
    // Positive floats sort as their bits do.
    let key = |(index, value): (u64, f32)| (value > 0.0).then(|| u64::from(!value.to_bits()) << 32 | index);
    let mut keys = Vec::from_iter((0..).zip(values).filter_map(key));
    keys.sort_unstable();
    keys.into_iter().map(|key| key as u32 as usize)
}

/// Roughly `count` of an image's pixels, evenly spaced.
pub fn sampled<I: ExactSizeIterator>(pixels: I, count: usize) -> std::iter::StepBy<I> {
    // An odd step does not keep to the same few columns of a frame whose width is a power of two.
    let step = (pixels.len() / count) | 1;
    pixels.step_by(step)
}

/// At most `limit` items, evenly spaced from the first to the last.
pub fn evenly_spaced<T>(items: &[T], limit: usize) -> impl Iterator<Item = &T> {
    let count = items.len().min(limit);
    (0..count).map(move |n| &items[n * (items.len() - 1) / (count - 1).max(1)])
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
