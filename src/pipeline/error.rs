//! Why a pipeline is refused, in words that say how to fix it.

use std::fmt::Display;

use crate::sources::redact;

/// A fault in a pipeline or in an override of it.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct PlanError {
    /// A file and line, a variable or a flag.
    place: String,
    /// What is wrong there, and the remedy.
    problem: String,
}

impl PlanError {
    pub fn new(place: impl Display, problem: impl Display) -> Self {
        // Either may quote a camera's URL.
        Self { place: redact(&place.to_string()), problem: redact(&problem.to_string()) }
    }
}

/// The remedy for a name that is not among `valid`: the nearest if one is near, or else all of them.
pub(super) fn suggest<'a>(wrong: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    const MIN_SIMILARITY: f64 = 0.5;
    let valid: Vec<&str> = valid.into_iter().collect();
    let wrong = wrong.to_lowercase();
    let similarity = |name: &str| {
        let is_part = wrong.len() >= 3 && (name.contains(&wrong) || wrong.contains(name));
        strsim::normalized_damerau_levenshtein(&wrong, name) + if is_part { MIN_SIMILARITY } else { 0.0 }
    };
    // Reversed, because `max_by` keeps the last of equals.
    match valid.iter().rev().max_by(|a, b| similarity(a).total_cmp(&similarity(b))) {
        Some(nearest) if similarity(nearest) >= MIN_SIMILARITY => format!("did you mean `{nearest}`?"),
        Some(_) => format!("choose from `{}`", valid.join("`, `")),
        None => "remove it".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_a_near_name_or_lists_them_all() {
        let valid = ["history", "method", "mask_hot_pixels"];
        assert_eq!(suggest("histroy", valid), "did you mean `history`?");
        assert_eq!(suggest("METHOD", valid), "did you mean `method`?");
        assert_eq!(suggest("hot", valid), "did you mean `mask_hot_pixels`?");
        assert_eq!(suggest("zebra", valid), "choose from `history`, `method`, `mask_hot_pixels`");
    }
}
