//! A quantity that several points or stars measure together.

use crate::core::statistics::{MEDIAN_CHI_SQUARED, median};

/// A value counts as no further from the others than this many times its error, and this share of the prior's.
const CLIP_SIGMAS: f64 = 3.0;
const CLIP_SHARE: f64 = 0.25;

/// A value and its standard error.
#[derive(Clone, Copy)]
pub struct Estimate {
    pub value: f64,
    pub error: f64,
}

impl Estimate {
    /// Weighs this prior with values and their variances.
    pub fn given(self, values: &[(f64, f64)]) -> Self {
        let known = || values.iter().filter(|(value, variance)| (value + variance).is_finite());
        let middle = median(known().map(|(value, _)| *value)).unwrap_or(self.value);
        let (mut sum, mut weight) = (self.value / self.error.powi(2), self.error.powi(-2));
        for &(value, variance) in known() {
            let limit = CLIP_SIGMAS * (variance + (CLIP_SHARE * self.error).powi(2)).sqrt();
            sum += value.max(middle - limit).min(middle + limit) / variance;
            weight += variance.recip();
        }
        Self { value: sum / weight, error: weight.sqrt().recip() }
    }

    /// The same for values that scatter beyond their variances: by as much as they show, and by `least` at least.
    pub fn given_scattered(self, values: impl Iterator<Item = (f64, f64)>, least: f64) -> Self {
        let mut values = Vec::from_iter(values);
        let middle = median(values.iter().map(|(value, _)| *value)).unwrap_or(self.value);
        let excess =
            |(value, variance): &(f64, f64)| (value - middle).powi(2) / MEDIAN_CHI_SQUARED - variance;
        let excess = median(values.iter().map(excess)).unwrap_or(0.0).max(least * least);
        values.iter_mut().for_each(|(_, variance)| *variance += excess);
        self.given(&values)
    }

    /// Whether another is within its error.
    pub fn is_near(self, other: Self) -> bool {
        (self.value - other.value).abs() < self.error
    }
}
