//! Which points of a track are fit to submit, and how their numbers are rounded.

use jiff::{SignedDuration, Timestamp};

use crate::core::frame::{SkyPosition, Track, TrackMethod};

/// IOD can't tell closer times apart.
const LEAST_STEP: SignedDuration = SignedDuration::from_millis(1);

/// A position with its time.
#[derive(Clone, Copy)]
pub struct Observation {
    pub time: Timestamp,
    pub sky: SkyPosition,
    pub snr: f32,
}

/// Why a point is none.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum OmissionReason {
    #[error("a lone streak does not show when the object was at either end")]
    LoneStreak,
    #[error("the frames have no time; `skysift inspect` shows what is read, and `source.start` can give one")]
    NoTime,
    #[error("the frames have no usable WCS; set `sky.solution` or `sky.solve`")]
    NoPosition,
    #[error("the frames' times do not rise")]
    Unordered,
}

impl Observation {
    /// The standard error of the position as a whole, in arcseconds.
    pub fn error(&self) -> f64 {
        self.sky.errors[0].hypot(self.sky.errors[1]).into()
    }
}

/// A track's observations in rising time, and why some points are not among them.
pub fn of(track: &Track) -> (Vec<Observation>, Option<OmissionReason>) {
    let (mut observations, mut omission) = (Vec::<Observation>::new(), None);
    for point in &track.points {
        let reason = match (point.time, point.sky) {
            _ if track.method == TrackMethod::Streak => OmissionReason::LoneStreak,
            (None, _) => OmissionReason::NoTime,
            (_, None) => OmissionReason::NoPosition,
            (Some(time), Some(sky)) => {
                observations.push(Observation { time, sky, snr: point.detection.snr });
                continue;
            }
        };
        omission = omission.or(Some(reason));
    }
    let mut rising = longest_rising(&observations);
    if rising.len() < observations.len() {
        omission = omission.or(Some(OmissionReason::Unordered));
        // One time for every frame is that of none of them.
        if rising.len() == 1 {
            rising.clear();
        }
    }
    (rising, omission)
}

/// As many as can be kept, so that one wrong time costs only its own point.
fn longest_rising(observations: &[Observation]) -> Vec<Observation> {
    // For each length, the earliest last one of a run that long; and for each one, the one before it.
    let (mut lasts, mut before) = (Vec::<usize>::new(), Vec::new());
    for (index, Observation { time, .. }) in observations.iter().enumerate() {
        let length =
            lasts.partition_point(|&last| time.duration_since(observations[last].time) >= LEAST_STEP);
        before.push(lasts[..length].last().copied());
        match lasts.get_mut(length) {
            Some(last) if *time < observations[*last].time => *last = index,
            Some(_) => {}
            None => lasts.push(index),
        }
    }
    let run = std::iter::successors(lasts.last().copied(), |&index| before[index]);
    let mut rising: Vec<Observation> = run.map(|index| observations[index]).collect();
    rising.reverse();
    rising
}

/// At most `count`, evenly spaced from the first to the last. Each is the best one near its place.
pub fn spaced(observations: &[Observation], count: Option<usize>) -> Vec<Observation> {
    let Some(count) = count.filter(|&count| (2..observations.len()).contains(&count)) else {
        return observations.to_vec();
    };
    let (last, steps) = (observations.len() - 1, count - 1);
    let leeway = last / (4 * steps);
    let best_near = |step: usize| {
        let place = step * last / steps;
        let near = &observations[place.saturating_sub(leeway)..=last.min(place + leeway)];
        near.iter().copied().min_by(|a, b| a.error().total_cmp(&b.error()))
    };
    (0..count).filter_map(best_near).collect()
}

/// An uncertainty from 0.000001 to 99999, rounded up to two digits or to a whole number.
pub fn rounded_up(uncertainty: f64, most_decimals: usize) -> String {
    let decimals = ((1.0 - uncertainty.log10().floor()) as usize).min(most_decimals);
    let scale = 10f64.powi(decimals as i32);
    format!("{:.decimals$}", (ceiling(uncertainty * scale).max(1.0) / scale).min(99_999.0))
}

/// The next whole number, unless only the error of binary fractions lifts it above one.
pub fn ceiling(value: f64) -> f64 {
    (value * (1.0 - 1e-6)).ceil()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_time_costs_only_its_own_point() {
        let kept = |seconds: &[i64]| -> Vec<i64> {
            let sky = SkyPosition { ra: 0.0, dec: 0.0, errors: [1.0; 2] };
            let at = |&second| Observation { time: Timestamp::from_second(second).unwrap(), sky, snr: 5.0 };
            let observations: Vec<Observation> = seconds.iter().map(at).collect();
            longest_rising(&observations).iter().map(|one| one.time.as_second()).collect()
        };
        assert_eq!(kept(&[80, 2, 3, 4]), [2, 3, 4]);
        assert_eq!(kept(&[1, 2, 80, 4, 5, 0, 7, 7]), [1, 2, 4, 5, 7]);
    }
}
