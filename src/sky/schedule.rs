//! When the built-in solver is next tried. It goes by the frames' numbers and times and never by the clock, so that
//! results repeat.

use serde::{Deserialize, Serialize};

use super::propagation::FrameGeometry;

/// The frames that pass before any attempt but the first. A wait grows and shrinks by this factor, up to a limit.
const MIN_WAIT: u64 = 8;
const WAIT_GROWTH: u64 = 4;
const MAX_WAIT: u64 = 8192;
/// The wait after a first solution, and the least after any.
const FIRST_CHECK: u64 = 256;
const MIN_CHECK: u64 = 64;
/// The least wait for a field that is too small for the built-in stars.
const LONG_WAIT: u64 = 2048;
/// After so many seconds any wait is over: for a fixed camera, and for another.
const FIXED_INTERVAL: f64 = 300.0;
const USUAL_INTERVAL: f64 = 3600.0;
/// A solution that is carried by the stars is renewed once they have moved by this share of the frame.
const MAX_DRIFT: f64 = 0.1;
/// A motion of this many pixels tells a fixed camera from one that tracks, or that has been moved.
pub const TELLING_PIXELS: f64 = 4.0;

/// How an attempt has ended.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum AttemptOutcome {
    /// No solution, as under cloud.
    Failed,
    /// None is to be expected of this field.
    Hopeless,
    /// The sequence's first solution.
    Solved,
    /// A solution that the one before had predicted.
    Confirmed,
    /// One that it had not.
    Corrected,
}

/// How a solution is carried from frame to frame.
#[derive(Clone, Copy)]
pub struct CarryMode {
    pub is_by_earth: bool,
    /// Whether that is only assumed.
    pub is_in_doubt: bool,
    /// Pixels a second by which the Earth's rotation would move a star on the equator.
    pub sidereal_speed: f64,
}

/// The last attempt of a sequence, and the wait after it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AttemptSchedule {
    last: Option<(FrameGeometry, AttemptOutcome)>,
    /// In frames.
    wait: u64,
    pub attempts: u64,
}

impl AttemptSchedule {
    pub fn is_due(&self, frame: &FrameGeometry, carry: CarryMode) -> bool {
        let Some((last, outcome)) = &self.last else { return true };
        let (frames, seconds) = (frame.frame - last.frame, frame.seconds_since(last).unwrap_or(0.0));
        let interval = if carry.is_by_earth { FIXED_INTERVAL } else { USUAL_INTERVAL };
        let has_moved = || {
            let (drift, turned) = (frame.drift_since(last), seconds * carry.sidereal_speed);
            let would_tell = carry.is_in_doubt && turned > TELLING_PIXELS;
            match carry.is_by_earth {
                // A wide lens's corners have more pixels to a degree than its centre.
                true => would_tell || drift > 2.0 * turned + TELLING_PIXELS,
                false => {
                    would_tell && drift > TELLING_PIXELS
                        || drift > MAX_DRIFT * frame.shape.width.min(frame.shape.height) as f64
                }
            }
        };
        let is_solved = !matches!(outcome, AttemptOutcome::Failed | AttemptOutcome::Hopeless);
        frames >= MIN_WAIT && (frames >= self.wait || seconds >= interval || is_solved && has_moved())
    }

    pub fn note(&mut self, frame: FrameGeometry, outcome: AttemptOutcome) {
        let has_failed = self.last.is_some_and(|(_, earlier)| earlier == AttemptOutcome::Failed);
        let wait = match outcome {
            AttemptOutcome::Failed if has_failed => self.wait * WAIT_GROWTH,
            AttemptOutcome::Failed => MIN_WAIT,
            AttemptOutcome::Hopeless => LONG_WAIT.max(self.wait * WAIT_GROWTH),
            AttemptOutcome::Solved => FIRST_CHECK,
            AttemptOutcome::Confirmed => FIRST_CHECK.max(self.wait * WAIT_GROWTH),
            AttemptOutcome::Corrected => {
                MIN_CHECK.max(self.wait.min(FIRST_CHECK * WAIT_GROWTH) / WAIT_GROWTH)
            }
        };
        *self = Self { last: Some((frame, outcome)), wait: wait.min(MAX_WAIT), attempts: self.attempts + 1 };
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::core::frame::{Pose, Shape};
    use crate::sky::propagation::HeaderSolution;

    /// The frames, one a second, that are tried if the stars have moved by `shift` and each attempt ends alike.
    fn attempts(outcome: AttemptOutcome, is_by_earth: bool, shift: fn(u64) -> f64) -> Vec<u64> {
        let (mut schedule, carry) =
            (AttemptSchedule::default(), CarryMode { is_by_earth, is_in_doubt: false, sidereal_speed: 0.01 });
        let is_tried = |&index: &u64| {
            let frame = FrameGeometry {
                frame: index,
                sequence: 0,
                time: None,
                steady_time: Timestamp::from_second(index as i64).ok(),
                shape: Shape { width: 400, height: 300 },
                pose: Pose::shifted(shift(index), 0.0),
                star_sigma: 1.0,
                header: HeaderSolution::Absent,
                zero_point: None,
            };
            schedule.is_due(&frame, carry).then(|| schedule.note(frame, outcome)).is_some()
        };
        (0..3000).filter(is_tried).collect()
    }

    #[test]
    fn attempts_that_fail_or_find_nothing_new_become_rare() {
        assert_eq!(attempts(AttemptOutcome::Hopeless, false, |frame| frame as f64), [0, 2048]);
        assert_eq!(attempts(AttemptOutcome::Failed, false, |_| 0.0), [0, 8, 40, 168, 680, 2728]);
        assert_eq!(attempts(AttemptOutcome::Confirmed, false, |_| 0.0), [0, 256, 1280]);
    }

    #[test]
    fn a_solution_is_renewed_after_a_drift_and_a_fixed_cameras_after_five_minutes_or_a_knock() {
        assert_eq!(attempts(AttemptOutcome::Confirmed, false, |frame| frame as f64)[..3], [0, 31, 62]);
        let knocked = attempts(AttemptOutcome::Confirmed, true, |frame| if frame < 600 { 0.0 } else { 6.0 });
        assert_eq!(knocked[..5], [0, 256, 556, 600, 900]);
    }
}
