//! Turns a video's timestamps, which count ticks, into seconds since its first frame.
//!
//! In MPEG-TS they restart where recordings were joined or the encoder was reset. FFmpeg's libraries pass that on
//! as a step back, or take it for their counter's wrap and add 26 hours.

use std::collections::VecDeque;

use crate::formats::time::ExposureTiming;

/// A step forward is a restart when it is this many seconds, and also this many times the usual.
pub const RESTART_SECONDS: f64 = 3600.0;
const RESTART_RATIO: i64 = 50;
/// The next timestamp is expected from those of this many frames.
const RECENT_FRAMES: usize = 8;
const RESTARTED: &str = "the video's timestamps restart; the later frames are timed as if the recording had gone on without a pause";

#[derive(Default)]
pub struct TimestampConverter {
    /// Seconds.
    tick: f64,
    /// The timestamp of the first frame, or the container's start if that frame is lost. A restart moves it.
    start: Option<i64>,
    /// The positions and the timestamps of the last frames that had one, since the last restart.
    recent: VecDeque<(i64, i64)>,
}

impl TimestampConverter {
    pub fn new(tick: f64, start: Option<i64>) -> Self {
        Self { tick, start, ..Self::default() }
    }

    /// The timing of the frame at `position`. With `joins_restarts`, the seconds go on evenly over a restart.
    pub fn timing(&mut self, timestamp: Option<i64>, position: i64, joins_restarts: bool) -> ExposureTiming {
        // In an AVI with B-frames, the last frames have no timestamp.
        let Some(timestamp) = timestamp.or_else(|| self.expected_at(position)) else {
            return ExposureTiming::default();
        };
        let mut start = self.start.filter(|_| position > 0).unwrap_or(timestamp);
        let mut doubts = Vec::new();
        if joins_restarts
            && self.restarts_at(timestamp)
            && let Some(expected) = self.expected_at(position)
        {
            start = start.saturating_add(timestamp.saturating_sub(expected));
            doubts.push(RESTARTED.into());
            self.recent.clear();
        }
        if self.recent.len() == RECENT_FRAMES {
            self.recent.pop_front();
        }
        self.recent.push_back((position, timestamp));
        self.start = Some(start);
        let elapsed = timestamp.checked_sub(start).map(|ticks| ticks as f64 * self.tick);
        ExposureTiming { elapsed, doubts, ..ExposureTiming::default() }
    }

    /// Ticks per frame. Lost frames only lengthen a step, so it is the shortest.
    fn step(&self) -> Option<i64> {
        let pairs = self.recent.iter().zip(self.recent.iter().skip(1));
        let steps = pairs.map(|((from, earlier), (to, later))| later.saturating_sub(*earlier) / (to - from));
        steps.filter(|&step| step > 0).min()
    }

    fn expected_at(&self, position: i64) -> Option<i64> {
        let (step, &(_, last)) = (self.step()?, self.recent.back()?);
        // A lost B-frame is reported after the frames that it came before, so the earliest estimate holds.
        let from = |&(earlier, timestamp): &(i64, i64)| {
            timestamp.saturating_add(step.saturating_mul(position - earlier))
        };
        Some(self.recent.iter().map(from).min()?.max(last.saturating_add(step)))
    }

    fn restarts_at(&self, timestamp: i64) -> bool {
        let Some((usual, &(_, last))) = self.step().zip(self.recent.back()) else { return false };
        let step = timestamp.saturating_sub(last);
        let is_far = step > usual.saturating_mul(RESTART_RATIO) && step as f64 * self.tick > RESTART_SECONDS;
        // A smaller step back is two frames in the wrong order.
        step < -usual || is_far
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
            assert_eq!(elapsed(&[Some(18), Some(20), Some(24), None, Some(restart)]), [0, 2, 6, 8]);
        }
        assert_eq!(elapsed(&[14, 16, 18, 618, 620].map(Some)), [0, 2, 4, 604, 606]);
    }
}
