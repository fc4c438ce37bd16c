//! For the tests of feeds that never end.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::sources::{DropReason, Feed, FeedFrame, FeedPoll};

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn take(feed: &mut impl Feed, count: usize) -> Vec<FeedFrame> {
    let mut arrivals = Vec::new();
    while arrivals.len() < count {
        let FeedPoll::Frame(arrival) = feed.next(PATIENCE).unwrap() else {
            panic!("only {} of {count} frames came", arrivals.len())
        };
        arrivals.push(arrival);
    }
    arrivals
}

#[track_caller]
pub fn assert_idle(feed: &mut impl Feed, seconds: f64) {
    if let FeedPoll::Frame(arrival) = feed.next(Duration::from_secs_f64(seconds)).unwrap() {
        panic!("{} came", arrival.origin.source);
    }
}

#[track_caller]
pub fn wait_until(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE);
        sleep(Duration::from_millis(10));
    }
}

pub fn dropped(arrival: &FeedFrame) -> Option<DropReason> {
    arrival.image.as_ref().err()?.downcast_ref().copied()
}
