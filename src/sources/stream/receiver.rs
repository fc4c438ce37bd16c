//! The thread that keeps a stream open and dates its frames, and the queue that it puts them in.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver, RecvTimeoutError, TryRecvError};
use jiff::Timestamp;
use parking_lot::{Condvar, Mutex};

use super::clock::{MachineClock, StreamClock};
use crate::core::buffer::BufferPool;
use crate::core::frame::RawImage;
use crate::formats::DecodedFrame;
use crate::formats::time::add_seconds;
use crate::formats::video::VideoConnection;
use crate::sources::address::{redact, split_device};
use crate::sources::bayer;
use crate::sources::config::Config;
use crate::sources::feed::{FeedStatusHandle, FrameDropReason};

/// The pause between two attempts starts at the first, and doubles up to the second.
const MIN_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(5);
/// Seconds by which a frame follows the one before it, if its timestamp would put it earlier.
const MIN_STEP: f64 = 1e-3;
/// This many of the newest dropped frames keep their times. Older ones are only counted.
const MAX_DROPPED_TIMES: usize = 4096;

/// Receives from one address, and reconnects after every failure.
pub struct StreamReceiver {
    pub address: String,
    pub options: Vec<(String, String)>,
    pub config: Config,
    pub pool: BufferPool,
    pub backlog: Arc<StreamBacklog>,
    pub status: FeedStatusHandle,
    /// Closed when it is time to stop.
    pub stop: Receiver<()>,
    pub clock: MachineClock,
    /// The last frame's steady time.
    pub last_time: Option<Timestamp>,
}

impl StreamReceiver {
    pub fn run(mut self) {
        let redacted = redact(&self.address);
        let timeout = Duration::from_secs_f64(self.config.stream_timeout);
        let mut pause = MIN_PAUSE;
        loop {
            let deadline = ReadDeadline::new(timeout, self.stop.clone());
            let Err(mut error) = self.receive(&deadline, &redacted);
            if deadline.is_stopped() {
                return;
            }
            if deadline.has_expired() {
                error = anyhow!("no frame came for {} s (`source.stream_timeout`)", timeout.as_secs_f64());
            }
            pause = if self.status.get().connected { MIN_PAUSE } else { (2 * pause).min(MAX_PAUSE) };
            self.status.fail(&error.context(format!("can't read {redacted}")));
            if self.stop.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }

    /// Passes on the frames of one connection, until that fails.
    fn receive(&mut self, deadline: &ReadDeadline, redacted: &str) -> Result<Infallible> {
        let watched = deadline.clone();
        let should_abort = move || watched.is_stopped() || watched.has_expired();
        let (device_kind, name) = split_device(&self.address).unzip();
        let name = name.unwrap_or(&self.address);
        let mut connection = VideoConnection::open(device_kind, name, &self.options, should_abort)?;
        deadline.renew();
        let mosaic_pool = self.config.bayer.unwrap_or(connection.is_mosaic()).then(BufferPool::on_heap);
        let mut clock = None;
        loop {
            let DecodedFrame { metadata, mut image } =
                connection.next_frame(mosaic_pool.as_ref().unwrap_or(&self.pool))?;
            let arrival = self.clock.now();
            let clock = clock.get_or_insert_with(|| StreamClock::new(arrival));
            let (time, is_dated) = match connection.has_timestamps() {
                true => {
                    (metadata.timing.elapsed.and_then(|stamp| clock.date(stamp, arrival)), clock.is_steady())
                }
                false => (Some(arrival), true),
            };
            if image.is_ok() && !deadline.has_expired() {
                deadline.renew();
                if is_dated {
                    self.status.connect(redacted);
                }
            }
            // The stream starts with its first valid frame that can be dated.
            if !self.status.get().connected {
                continue;
            }
            if mosaic_pool.is_some() {
                image = image.and_then(|image| bayer::blend(&image, &self.pool));
            }
            let steady_time = time.and_then(|time| self.mid_exposure(time));
            let time = steady_time.and_then(|time| self.clock.time_of_day(time));
            self.backlog.push(StreamFrame { time, steady_time, image });
        }
    }

    fn mid_exposure(&mut self, arrival: Timestamp) -> Option<Timestamp> {
        let time = add_seconds(arrival, self.config.time_offset - self.config.latency)?;
        self.last_time = match self.last_time {
            Some(last) if time <= last => add_seconds(last, MIN_STEP),
            _ => Some(time),
        };
        self.last_time
    }
}

/// Tells FFmpeg when to give up waiting.
#[derive(Clone)]
struct ReadDeadline {
    timeout: Duration,
    renewed: Arc<Mutex<Instant>>,
    stop: Receiver<()>,
}

impl ReadDeadline {
    fn new(timeout: Duration, stop: Receiver<()>) -> Self {
        Self { timeout, renewed: Arc::new(Mutex::new(Instant::now())), stop }
    }

    fn renew(&self) {
        *self.renewed.lock() = Instant::now();
    }

    fn has_expired(&self) -> bool {
        self.renewed.lock().elapsed() > self.timeout
    }

    fn is_stopped(&self) -> bool {
        self.stop.try_recv() != Err(TryRecvError::Empty)
    }
}

/// A frame of a stream.
pub struct StreamFrame {
    pub time: Option<Timestamp>,
    /// The same, but for the steps of the machine's clock.
    pub steady_time: Option<Timestamp>,
    pub image: Result<RawImage>,
}

/// The frames between the receiver and the pipeline. When they are too many, the oldest lose their pixels.
pub struct StreamBacklog {
    queue: Mutex<BacklogQueue>,
    not_empty: Condvar,
    capacity: usize,
    status: FeedStatusHandle,
}

/// The fields go from the oldest frames to the newest, and so does each queue.
#[derive(Default)]
struct BacklogQueue {
    /// Dropped frames whose times were not kept.
    undated: u64,
    dropped: VecDeque<Option<Timestamp>>,
    frames: VecDeque<StreamFrame>,
}

impl StreamBacklog {
    /// With room for the pixels of `capacity` frames.
    pub fn new(capacity: usize, status: FeedStatusHandle) -> Self {
        Self { queue: Mutex::default(), not_empty: Condvar::new(), capacity, status }
    }

    pub fn push(&self, frame: StreamFrame) {
        let queue = &mut *self.queue.lock();
        queue.frames.push_back(frame);
        if queue.frames.len() > self.capacity {
            if queue.dropped.len() == MAX_DROPPED_TIMES {
                queue.dropped.pop_front();
                queue.undated += 1;
            }
            queue.dropped.extend(queue.frames.pop_front().map(|frame| frame.time));
        }
        self.status.set_waiting(queue.frames.len() as u64);
        self.not_empty.notify_one();
    }

    /// The oldest frame, dropped or not, if there is one within `timeout`.
    pub fn pop(&self, timeout: Duration) -> Option<StreamFrame> {
        let is_empty = |queue: &mut BacklogQueue| queue.frames.is_empty() && queue.dropped.is_empty();
        let mut queue = self.queue.lock();
        self.not_empty.wait_while_for(&mut queue, is_empty, timeout);
        let dropped =
            |time| StreamFrame { time, steady_time: None, image: Err(FrameDropReason::Overload.into()) };
        if queue.undated > 0 {
            queue.undated -= 1;
            return Some(dropped(None));
        }
        let frame = queue.dropped.pop_front().map(dropped).or_else(|| queue.frames.pop_front());
        self.status.set_waiting(queue.frames.len() as u64);
        frame
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_drop_comes_out_in_its_place_however_long_the_stall() {
        let backlog = StreamBacklog::new(3, FeedStatusHandle::default());
        let count = MAX_DROPPED_TIMES as i64 + 13;
        for second in 0..count {
            backlog.push(StreamFrame {
                time: Timestamp::from_second(second).ok(),
                steady_time: None,
                image: Err(anyhow::anyhow!("kept")),
            });
        }
        assert_eq!(backlog.status.get().waiting, 3);
        let frames = std::iter::from_fn(|| backlog.pop(Duration::ZERO));
        let frames = frames.map(|frame| {
            (
                frame.time.map(Timestamp::as_second),
                frame.image.is_err_and(|error| error.is::<FrameDropReason>()),
            )
        });
        assert!(frames.eq((0..count).map(|second| ((second >= 10).then_some(second), second < count - 3))));
    }
}
