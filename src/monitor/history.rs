//! The night so far, for the plots: means over runs of frames that lengthen as the night does.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::core::frame::{FrameRecord, FrameStatus};
use crate::core::statistics::Mean;

/// About one for each pixel of a plot's width.
pub const MAX_BINS: usize = 400;
/// Older bins make way for new ones, so that a daemon that has run for weeks still shows tonight.
const MAX_AGE: Duration = Duration::from_secs(12 * 3600);

#[derive(Clone, Default)]
pub struct NightHistory {
    pub bins: VecDeque<NightHistoryBin>,
    /// How often the bins have been joined in pairs.
    doublings: u32,
}

/// Consecutive frames.
#[derive(Clone, Copy)]
pub struct NightHistoryBin {
    /// The first one's index.
    pub frame: u64,
    /// The first one's time.
    pub time: Option<Timestamp>,
    pub frames: u64,
    /// Those that are not `ok`, or show no star.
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
        let bin = NightHistoryBin::of(record, self.bins.back(), now);
        match self.bins.back_mut() {
            Some(last) if last.frames < 1 << self.doublings => *last = last.joined(bin),
            _ => self.bins.push_back(bin),
        }
        if self.bins.len() > MAX_BINS {
            self.make_room(now);
        }
    }

    fn make_room(&mut self, now: Instant) {
        self.bins.retain(|bin| now.duration_since(bin.ended) < MAX_AGE);
        if self.bins.len() > MAX_BINS {
            let pairs = self.bins.make_contiguous().chunks(2);
            self.bins =
                pairs.filter_map(|pair| pair.iter().copied().reduce(NightHistoryBin::joined)).collect();
            self.doublings += 1;
        }
    }
}

impl NightHistoryBin {
    fn of(record: &FrameRecord, before: Option<&Self>, now: Instant) -> Self {
        Self {
            frame: record.origin.index,
            time: record.origin.time,
            frames: 1,
            missed: (record.status != FrameStatus::Ok || record.is_starless()).into(),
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
            wait: self.wait.merged(later.wait),
            dx: self.dx.merged(later.dx),
            dy: self.dy.merged(later.dy),
            sky: self.sky.merged(later.sky),
            noise: self.noise.merged(later.noise),
            ended: later.ended,
        }
    }
}
