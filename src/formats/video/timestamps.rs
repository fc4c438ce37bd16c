//! Turns a video's timestamps, which count ticks, into seconds since its first frame.
//!
//! In MPEG-TS they restart where recordings were joined or the encoder was reset. FFmpeg's libraries pass that on
//! as a step back, or take it for their counter's wrap and add 26 hours.

use crate::formats::time::ExposureTiming;

/// A step forward is a restart when it is this many seconds, and also this many times the last.
const RESTART_SECONDS: f64 = 3600.0;
const RESTART_RATIO: i64 = 50;
const RESTARTED: &str = "the video's timestamps restart; the later frames are timed as if the recording had gone on without a pause";

#[derive(Default)]
pub struct TimestampConverter {
    /// Seconds.
    tick: f64,
    /// The timestamp of the first frame, or the container's start if that frame is lost. A restart moves it.
    start: Option<i64>,
    /// The position and the timestamp of the last frame that had one.
    last: Option<(i64, i64)>,
    /// Ticks per frame up to `last`.
    step: Option<i64>,
}

impl TimestampConverter {
    pub fn new(tick: f64, start: Option<i64>) -> Self {
        Self { tick, start, ..Self::default() }
    }

    /// The timing of the frame at `position`. With `joins_restarts`, the seconds go on evenly over a restart.
    pub fn timing(&mut self, timestamp: Option<i64>, position: i64, joins_restarts: bool) -> ExposureTiming {
        let expected = self
            .last
            .zip(self.step)
            .map(|((earlier, last), step)| last.saturating_add(step.saturating_mul(position - earlier)));
        // In an AVI with B-frames, the last frames have no timestamp.
        let Some(timestamp) = timestamp.or(expected) else { return ExposureTiming::default() };
        let mut start = self.start.filter(|_| position > 0).unwrap_or(timestamp);
        let mut doubts = Vec::new();
        if let Some((earlier, last)) = self.last.replace((position, timestamp)) {
            let step = timestamp.saturating_sub(last) / (position - earlier);
            match expected.filter(|_| joins_restarts && self.is_restart(step)) {
                Some(expected) => {
                    start = start.saturating_add(timestamp.saturating_sub(expected));
                    doubts.push(RESTARTED.into());
                }
                None => self.step = Some(step),
            }
        }
        self.start = Some(start);
        let elapsed = timestamp.checked_sub(start).map(|ticks| ticks as f64 * self.tick);
        ExposureTiming { elapsed, doubts, ..ExposureTiming::default() }
    }

    fn is_restart(&self, step: i64) -> bool {
        // Less than that is two frames in the wrong order.
        let is_back = self.step.is_some_and(|last| step < -last.abs());
        let is_far = self.step.is_some_and(|last| step > last.saturating_mul(RESTART_RATIO));
        is_back || is_far && step as f64 * self.tick > RESTART_SECONDS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds of the frames that have these timestamps, in tenths. Those without are lost.
    fn elapsed(timestamps: &[Option<i64>]) -> Vec<i64> {
        let mut converter = TimestampConverter::new(0.1, None);
        let timed = (0..).zip(timestamps).filter(|(_, timestamp)| timestamp.is_some());
        let seconds = timed.map(|(position, &timestamp)| converter.timing(timestamp, position, true).elapsed);
        seconds.map(|seconds| (10.0 * seconds.unwrap()).round() as i64).collect()
    }

    #[test]
    fn a_restart_is_closed_up_and_a_gap_is_kept() {
        for restart in [14, 954_437] {
            assert_eq!(elapsed(&[14, 16, 18, restart, restart + 2].map(Some)), [0, 2, 4, 6, 8]);
            assert_eq!(elapsed(&[Some(18), Some(20), Some(22), None, Some(restart)]), [0, 2, 4, 8]);
        }
        assert_eq!(elapsed(&[14, 16, 18, 618, 620].map(Some)), [0, 2, 4, 604, 606]);
    }
}
