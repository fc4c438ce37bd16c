//! The frames of one night, and where that night ends.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::calendar::NightCalendar;
use super::intake::LiveFeed;
use crate::monitor::Monitor;
use crate::sources::{Feed, FeedPoll};

/// A feed that has had nothing for this long has no backlog. Finding files and letting them settle takes less.
const LULL: Duration = Duration::from_secs(8);

/// A night that is not finished.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenNight {
    /// Its subfolder, or empty for the output folder itself.
    pub folder: String,
    /// When the daemon began it.
    pub opened: Timestamp,
}

/// Its frames, numbered from 0. The first that lies beyond it stays in the intake.
pub struct NightFeed<'a> {
    pub night: &'a OpenNight,
    pub calendar: NightCalendar<'a>,
    pub intake: &'a mut LiveFeed,
    pub monitor: &'a Monitor,
    /// How many frames went to other folders.
    pub earlier: u64,
    pub is_over: &'a AtomicBool,
    pub started: Instant,
    pub last_frame: Instant,
}

enum NightFeedAction {
    Deliver,
    Wait,
    End,
}

impl NightFeed<'_> {
    fn step(&mut self, patience: Duration) -> Result<NightFeedAction> {
        let next = self.intake.peek(0, patience)?.map(|arrival| (arrival.origin.time, arrival.image.is_ok()));
        let (OpenNight { folder, opened }, now) = (self.night, Timestamp::now());
        let has_ended = || self.calendar.has_ended(folder, *opened, now);
        Ok(match next {
            None if self.last_frame.elapsed() > LULL && has_ended() && self.has_caught_up() => {
                NightFeedAction::End
            }
            None => NightFeedAction::Wait,
            Some((Some(time), true)) if !self.calendar.belongs(folder, time, now) => {
                return self.stranger(time, now, patience);
            }
            Some((None, true)) if has_ended() && self.has_caught_up() => NightFeedAction::End,
            Some(_) => NightFeedAction::Deliver,
        })
    }

    /// Whether no more frames wait, which might be the night's.
    fn has_caught_up(&self) -> bool {
        self.started.elapsed() > LULL && self.intake.status.get().waiting == 0
    }

    /// A frame of another night ends this one, unless the clock disagrees and the next frame does too.
    fn stranger(&mut self, time: Timestamp, now: Timestamp, patience: Duration) -> Result<NightFeedAction> {
        if self.calendar.folder(time) == self.calendar.folder(now)
            || self.calendar.folder(time) == self.night.folder
        {
            return Ok(NightFeedAction::End);
        }
        Ok(match self.intake.peek(1, patience)?.map(|second| second.origin.time) {
            None if self.last_frame.elapsed() > LULL
                && self.calendar.has_ended(&self.night.folder, self.night.opened, now) =>
            {
                NightFeedAction::End
            }
            None => NightFeedAction::Wait,
            Some(Some(second)) if self.calendar.folder(second) == self.night.folder => {
                NightFeedAction::Deliver
            }
            Some(_) => NightFeedAction::End,
        })
    }
}

impl Feed for NightFeed<'_> {
    fn next(&mut self, patience: Duration) -> Result<FeedPoll> {
        match self.step(patience)? {
            NightFeedAction::Deliver => {}
            NightFeedAction::Wait => return Ok(FeedPoll::Idle),
            NightFeedAction::End => {
                self.is_over.store(true, Ordering::Relaxed);
                return Ok(FeedPoll::Idle);
            }
        }
        self.monitor.arrival();
        self.last_frame = Instant::now();
        Ok(self.intake.take().map_or(FeedPoll::Idle, |mut arrival| {
            arrival.origin.index -= self.earlier;
            FeedPoll::Frame(arrival)
        }))
    }
}
