//! The frames between the receiver and the pipeline. When they are too many, the oldest lose their pixels.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use parking_lot::{Condvar, Mutex};

use crate::core::frame::RawImage;
use crate::sources::{DropReason, FeedStatusHandle};

/// Of the frames that were dropped, so many of the newest keep their times. The rest are only counted.
const MOST_TIMES: usize = 4096;

/// A frame of a stream.
pub struct StreamFrame {
    pub time: Option<Timestamp>,
    pub image: Result<RawImage>,
}

pub struct StreamBacklog {
    line: Mutex<BacklogQueue>,
    has_grown: Condvar,
    capacity: usize,
    status: FeedStatusHandle,
}

/// Oldest first, from field to field and within each.
#[derive(Default)]
struct BacklogQueue {
    forgotten: u64,
    dropped: VecDeque<Option<Timestamp>>,
    shots: VecDeque<StreamFrame>,
}

impl StreamBacklog {
    /// With room for the pixels of `capacity` frames.
    pub fn new(capacity: usize, status: FeedStatusHandle) -> Self {
        Self { line: Mutex::default(), has_grown: Condvar::new(), capacity, status }
    }

    pub fn push(&self, shot: StreamFrame) {
        let line = &mut *self.line.lock();
        line.shots.push_back(shot);
        if line.shots.len() > self.capacity {
            if line.dropped.len() == MOST_TIMES {
                line.dropped.pop_front();
                line.forgotten += 1;
            }
            line.dropped.extend(line.shots.pop_front().map(|shot| shot.time));
        }
        self.status.set_waiting(line.shots.len() as u64);
        self.has_grown.notify_one();
    }

    /// The oldest frame, dropped or not, if there is one within `patience`.
    pub fn pop(&self, patience: Duration) -> Option<StreamFrame> {
        let is_empty = |line: &mut BacklogQueue| line.shots.is_empty() && line.dropped.is_empty();
        let mut line = self.line.lock();
        self.has_grown.wait_while_for(&mut line, is_empty, patience);
        let dropped = |time| StreamFrame { time, image: Err(DropReason::Overload.into()) };
        if line.forgotten > 0 {
            line.forgotten -= 1;
            return Some(dropped(None));
        }
        let shot = line.dropped.pop_front().map(dropped).or_else(|| line.shots.pop_front());
        self.status.set_waiting(line.shots.len() as u64);
        shot
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_drop_comes_out_in_its_place_however_long_the_stall() {
        let backlog = StreamBacklog::new(3, FeedStatusHandle::default());
        let count = MOST_TIMES as i64 + 13;
        for second in 0..count {
            backlog.push(StreamFrame {
                time: Timestamp::from_second(second).ok(),
                image: Err(anyhow::anyhow!("kept")),
            });
        }
        assert_eq!(backlog.status.get().waiting, 3);
        let shots = std::iter::from_fn(|| backlog.pop(Duration::ZERO));
        let shots = shots.map(|shot| {
            (shot.time.map(Timestamp::as_second), shot.image.is_err_and(|error| error.is::<DropReason>()))
        });
        assert!(shots.eq((0..count).map(|second| ((second >= 10).then_some(second), second < count - 3))));
    }
}
