//! One line of `doctor`'s report.

use std::fmt;

/// One measured disagreement, and the most that is allowed.
pub struct ToleranceCheck {
    stage: String,
    what: &'static str,
    error: f64,
    limit: f64,
}

impl ToleranceCheck {
    /// `what` names the error and its unit, in at most 43 letters.
    pub fn new(stage: &str, what: &'static str, error: f64, limit: f64) -> Self {
        Self { stage: stage.to_owned(), what, error, limit }
    }

    /// Whether it is within its limit. A blank never is.
    pub fn passed(&self) -> bool {
        self.error <= self.limit
    }
}

impl fmt::Display for ToleranceCheck {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stage, what, error, limit } = self;
        let verdict = if self.passed() { "ok" } else { "FAILED" };
        write!(out, "{verdict:<7}{stage:<19}{what:<44}{error:>9.6} (at most {limit})")
    }
}
