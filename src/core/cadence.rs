//! The usual step from one frame's time to the next, from stamps that may be cut to whole seconds.

/// How far apart frames usually are.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cadence {
    /// Zero if the stamps don't rise.
    pub seconds: f64,
    /// Whether the steps vary because the stamps are cut to whole seconds.
    pub is_rounded: bool,
}

impl Cadence {
    /// That of some `steps`, in seconds and in input order. Pauses and wrong stamps among them do no harm.
    pub fn of(steps: &[f64]) -> Option<Self> {
        let middle = steps.len().checked_sub(1)? / 2;
        let median = steps.to_vec().select_nth_unstable_by(middle, f64::total_cmp).1.max(0.0);
        let is_usual = |step: &f64| *step >= 0.0 && (step - median).abs() <= 1.0;
        let mut usual: Vec<f64> = steps.iter().copied().filter(is_usual).collect();
        if usual.iter().all(|&step| step == median) || usual.iter().any(|step| step.fract() != 0.0) {
            return Some(Self { seconds: median, is_rounded: false });
        }
        if median == 0.0 {
            // Several frames share each second, and those next to a pause or an end fill only part of theirs.
            let whole: Vec<f64> =
                steps.split(|step| !is_usual(step)).flat_map(whole_seconds).copied().collect();
            usual = if whole.is_empty() { usual } else { whole };
        }
        Some(Self { seconds: usual.iter().sum::<f64>() / usual.len() as f64, is_rounded: true })
    }

    /// Whether a step of `seconds` may be that of so many `frames`.
    pub fn explains(self, seconds: f64, frames: f64) -> bool {
        let slack = if self.is_rounded { (self.seconds / 2.0).max(1.0) } else { self.seconds / 2.0 };
        seconds >= 0.0 && (seconds - frames * self.seconds).abs() <= slack
    }
}

/// The steps from the first that rises up to the last that does.
fn whole_seconds(steps: &[f64]) -> &[f64] {
    let rises = |step: &f64| *step > 0.0;
    &steps[steps.iter().position(rises).unwrap_or(0)..steps.iter().rposition(rises).unwrap_or(0)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_seconds_give_the_true_cadence_despite_a_pause() {
        for seconds in [0.04, 0.3, 0.5, 1.0, 1.5, 2.4, 60.7] {
            let stamp =
                |frame: u8| (0.7 + seconds * f64::from(frame) + f64::from(frame / 90) * 500.0).floor();
            let steps = Vec::from_iter((0..100).map(|frame| stamp(frame + 1) - stamp(frame)));
            let cadence = Cadence::of(&steps).unwrap();
            assert!((cadence.seconds / seconds - 1.0).abs() < 0.02, "{cadence:?} for {seconds}");
            assert_eq!(cadence.is_rounded, seconds != 1.0);
            assert_eq!(steps.iter().filter(|&&step| !cadence.explains(step, 1.0)).count(), 1);
        }
    }
}
