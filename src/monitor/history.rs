//! The night so far, for the plots: means over runs of frames that lengthen as the night does.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::core::frame::{FrameRecord, FrameStatus};
use crate::core::statistics::Mean;

/// About one for each pixel of a plot's width.
const MOST_SPANS: usize = 400;
/// Older spans make way for new ones, so that a daemon that has run for weeks still shows tonight.
const KEPT: Duration = Duration::from_secs(12 * 3600);

#[derive(Clone, Default)]
pub struct NightHistory {
    pub spans: VecDeque<HistoryBin>,
    /// How often the spans have been joined in pairs.
    doublings: u32,
}

/// Consecutive frames.
#[derive(Clone, Copy)]
pub struct HistoryBin {
    /// The first one's index.
    pub frame: u64,
    /// The first one's time.
    pub time: Option<Timestamp>,
    pub frames: u64,
    /// Those that are not `ok`.
    pub missed: u64,
    /// Seconds since the frame before.
    pub wait: Mean,
    pub dx: Mean,
    pub dy: Mean,
    pub sky: Mean,
    pub noise: Mean,
    /// When the last one came.
    ended: Instant,
}

impl NightHistory {
    pub fn add(&mut self, record: &FrameRecord, now: Instant) {
        let span = HistoryBin::of(record, self.spans.back(), now);
        match self.spans.back_mut() {
            Some(last) if last.frames < 1 << self.doublings => *last = last.joined(span),
            _ => self.spans.push_back(span),
        }
        if self.spans.len() > MOST_SPANS {
            self.make_room(now);
        }
    }

    fn make_room(&mut self, now: Instant) {
        self.spans.retain(|span| now.duration_since(span.ended) < KEPT);
        if self.spans.len() > MOST_SPANS {
            let pairs = self.spans.make_contiguous().chunks(2);
            self.spans = pairs.filter_map(|pair| pair.iter().copied().reduce(HistoryBin::joined)).collect();
            self.doublings += 1;
        }
    }
}

impl HistoryBin {
    fn of(record: &FrameRecord, before: Option<&Self>, now: Instant) -> Self {
        Self {
            frame: record.origin.index,
            time: record.origin.time,
            frames: 1,
            missed: (record.status != FrameStatus::Ok).into(),
            wait: Mean::of(before.map(|before| now.duration_since(before.ended).as_secs_f64())),
            dx: Mean::of(record.pose.map(|pose| pose.dx)),
            dy: Mean::of(record.pose.map(|pose| pose.dy)),
            sky: Mean::of(record.conditions.map(|conditions| conditions.sky.into())),
            noise: Mean::of(record.conditions.map(|conditions| conditions.noise.into())),
            ended: now,
        }
    }

    fn joined(self, later: Self) -> Self {
        Self {
            frame: self.frame,
            time: self.time.or(later.time),
            frames: self.frames + later.frames,
            missed: self.missed + later.missed,
            wait: self.wait.with(later.wait),
            dx: self.dx.with(later.dx),
            dy: self.dy.with(later.dy),
            sky: self.sky.with(later.sky),
            noise: self.noise.with(later.noise),
            ended: later.ended,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::monitor::tests::record;

    fn history(frames: u64, step: Duration) -> NightHistory {
        let (mut history, start) = (NightHistory::default(), Instant::now());
        (0..frames).for_each(|index| history.add(&record(index), start + step * index as u32));
        history
    }

    #[test]
    fn a_long_night_is_kept_whole_as_means() {
        let NightHistory { spans, .. } = history(10_000, Duration::from_millis(250));
        assert!((MOST_SPANS / 2..=MOST_SPANS).contains(&spans.len()));
        assert_eq!(spans.iter().map(|span| span.frames).sum::<u64>(), 10_000);
        for span in spans {
            // The test's field drifts by a pixel a frame.
            assert_eq!(span.dx.value(), span.frame as f64 + 0.5 * (span.frames - 1) as f64);
            assert_eq!(span.wait.value(), 0.25);
        }
    }

    #[test]
    fn earlier_days_make_way() {
        let NightHistory { spans, .. } = history(20_000, Duration::from_secs(60));
        assert!(spans[0].frame > 19_000 && spans[0].frames == 2);
    }
}
