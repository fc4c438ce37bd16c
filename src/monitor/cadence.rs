//! How often frames come, and so when a pause has become a silence.

use std::collections::VecDeque;
use std::time::Instant;

use jiff::Timestamp;

use crate::core::frame::FrameOrigin;
use crate::core::statistics::median;

/// The usual step is the median of this many.
const STEPS: usize = 31;
/// A pause is a silence once it is this many usual steps long.
const SILENT_STEPS: f64 = 3.0;
/// No shorter pause is one, in seconds.
const SHORTEST_SILENCE: f64 = 10.0;

#[derive(Clone)]
pub struct FrameRateEstimator {
    /// When the latest frame came; before the first, when the watch began.
    heard: Instant,
    /// When one last entered the pipeline, which holds back those that open a sequence.
    entered: Option<Instant>,
    /// The latest frame's own time.
    stamp: Option<Timestamp>,
    has_frame: bool,
    /// Seconds.
    exposure: f64,
    /// Seconds between frames as they came.
    waits: VecDeque<f64>,
    /// Seconds between frames as they were taken. A backlog comes faster than the camera works.
    steps: VecDeque<f64>,
    /// When the latest batch came, and after how many seconds.
    batch: Option<(Instant, f64)>,
}

impl FrameRateEstimator {
    pub fn starting(now: Instant) -> Self {
        let (waits, steps) = Default::default();
        Self {
            heard: now,
            entered: None,
            stamp: None,
            has_frame: false,
            exposure: 0.0,
            waits,
            steps,
            batch: None,
        }
    }

    pub fn arrival(&mut self, now: Instant) {
        self.entered = Some(now);
    }

    pub fn frame(&mut self, origin: &FrameOrigin, now: Instant) {
        let wait = now.duration_since(self.heard).as_secs_f64();
        if self.has_frame {
            remember(&mut self.waits, wait);
        }
        if let Some((time, before)) = origin.time.zip(self.stamp) {
            let step = time.duration_since(before).as_secs_f64().abs();
            remember(&mut self.steps, step);
            // The camera worked on through the pause, so it delivers in batches, such as a clip a minute.
            if wait > SHORTEST_SILENCE && step < 0.5 * wait {
                self.batch = Some((now, wait));
            }
        }
        self.batch.take_if(|(came, pause)| now.duration_since(*came).as_secs_f64() > *pause);
        (self.heard, self.stamp, self.has_frame) = (now, origin.time, true);
        self.exposure = origin.exposure.unwrap_or(0.0);
    }

    /// Whether a frame has come since the watch began.
    pub fn has_frame(&self) -> bool {
        self.has_frame
    }

    /// Whether one has entered the pipeline since then.
    pub fn has_arrival(&self) -> bool {
        self.entered.is_some()
    }

    /// Seconds without a frame.
    pub fn quiet(&self, now: Instant) -> f64 {
        now.duration_since(self.entered.unwrap_or(self.heard).max(self.heard)).as_secs_f64()
    }

    /// The usual seconds from one frame to the next, once that is known.
    pub fn usual(&self) -> Option<f64> {
        let batch = self.batch.map_or(0.0, |(_, pause)| pause);
        let usual =
            [&self.waits, &self.steps].into_iter().filter_map(|recent| median(recent.iter().copied()));
        let longest = usual.fold(self.exposure.max(batch), f64::max);
        (longest > 0.0).then_some(longest)
    }

    pub fn is_silent(&self, now: Instant) -> bool {
        self.has_frame && self.quiet(now) > SHORTEST_SILENCE.max(SILENT_STEPS * self.usual().unwrap_or(0.0))
    }

    /// Frames processed per second, of late.
    pub fn rate(&self, now: Instant) -> f64 {
        let seconds: f64 = self.waits.iter().sum();
        if seconds > 0.0 && !self.is_silent(now) { self.waits.len() as f64 / seconds } else { 0.0 }
    }
}

fn remember(recent: &mut VecDeque<f64>, seconds: f64) {
    if recent.len() == STEPS {
        recent.pop_front();
    }
    recent.push_back(seconds);
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The whole seconds of quiet that make a silence, after frames that (came, were taken) at these seconds.
    fn patience(frames: impl IntoIterator<Item = (f64, Option<i64>)>) -> u64 {
        let start = Instant::now();
        let mut cadence = FrameRateEstimator::starting(start);
        for (came, taken) in frames {
            let time = taken.map(|second| Timestamp::from_second(second).unwrap());
            cadence.frame(
                &FrameOrigin { time, ..FrameOrigin::default() },
                start + Duration::from_secs_f64(came),
            );
        }
        (0..).find(|&quiet| cadence.is_silent(cadence.heard + Duration::from_secs(quiet + 1))).unwrap()
    }

    #[test]
    fn silence_is_judged_by_the_usual_step() {
        assert_eq!(patience((0..50).map(|n| (f64::from(n) * 0.04, None))), 10);
        assert_eq!(patience((0..50).map(|n| (f64::from(n) * 60.0, None))), 180);
    }

    #[test]
    fn frames_that_are_held_back_are_no_silence() {
        let start = Instant::now();
        let (mut cadence, after) =
            (FrameRateEstimator::starting(start), |seconds| start + Duration::from_secs(seconds));
        cadence.frame(&FrameOrigin::default(), start);
        cadence.arrival(after(60));
        assert!(!cadence.is_silent(after(65)) && cadence.is_silent(after(75)));
    }

    #[test]
    fn a_backlog_does_not_hurry_a_slow_camera() {
        assert_eq!(patience((0..50).map(|n| (n as f64 * 0.01, Some(n * 60)))), 180);
    }

    #[test]
    fn an_outage_does_not_excuse_the_next() {
        let seconds = (0..20).chain(3600..3605);
        assert_eq!(patience(seconds.map(|second| (second as f64, Some(second)))), 10);
    }

    #[test]
    fn batches_are_waited_for_until_frames_flow_again() {
        let batches = || (0..180).map(|second| ((second / 60 * 60) as f64, Some(second)));
        assert_eq!(patience(batches()), 180);
        assert_eq!(patience(batches().chain((180..300).map(|n| ((n - 59) as f64, Some(n))))), 10);
    }
}
