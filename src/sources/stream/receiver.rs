//! The thread that keeps a stream open, for ever, and dates its frames.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver as Channel, RecvTimeoutError, TryRecvError};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::backlog::{StreamBacklog, StreamFrame};
use super::pace::StreamClock;
use super::redact;
use crate::core::buffer::BufferPool;
use crate::formats::DecodedFrame;
use crate::formats::time::add_seconds;
use crate::formats::video::VideoConnection;
use crate::sources::{Config, FeedStatusHandle, mosaic};

/// The pause between two attempts starts at the first, and doubles up to the second.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Seconds by which a frame follows the one before it, if the clock would put it earlier.
const LEAST_STEP: f64 = 1e-3;

pub struct StreamReceiver {
    pub address: String,
    pub options: Vec<(String, String)>,
    pub config: Config,
    pub pool: BufferPool,
    pub backlog: Arc<StreamBacklog>,
    pub status: FeedStatusHandle,
    /// Closed when it is time to stop.
    pub stop: Channel<()>,
    pub last_time: Option<Timestamp>,
}

impl StreamReceiver {
    pub fn run(mut self) {
        let shown = redact(&self.address);
        let timeout = Duration::from_secs_f64(self.config.stream_timeout);
        let mut pause = SHORTEST_PAUSE;
        loop {
            let fuse = ReadDeadline::new(timeout, self.stop.clone());
            let Err(mut error) = self.receive(&fuse, &shown);
            if fuse.is_stopped() {
                return;
            }
            if fuse.has_run_out() {
                error = anyhow!("no frame came for {} s (`source.stream_timeout`)", timeout.as_secs_f64());
            }
            pause = if self.status.get().connected { SHORTEST_PAUSE } else { (2 * pause).min(LONGEST_PAUSE) };
            self.status.fail(&error.context(format!("can't read {shown}")));
            if self.stop.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }

    /// Passes on the frames of one connection, until that fails.
    fn receive(&mut self, fuse: &ReadDeadline, shown: &str) -> Result<Infallible> {
        let watched = fuse.clone();
        let gives_up = move || watched.is_stopped() || watched.has_run_out();
        let mut connection = VideoConnection::open(&self.address, &self.options, gives_up)?;
        fuse.renew();
        let mosaics = self.config.bayer.unwrap_or(connection.is_mosaic()).then(BufferPool::on_heap);
        let mut pace = None;
        loop {
            let DecodedFrame { metadata, mut image } =
                connection.next_frame(mosaics.as_ref().unwrap_or(&self.pool))?;
            let arrival = Timestamp::now();
            let pace = pace.get_or_insert_with(|| StreamClock::new(arrival));
            let (time, is_dated) = match connection.has_timestamps() {
                true => {
                    (metadata.timing.elapsed.and_then(|stamp| pace.date(stamp, arrival)), pace.is_steady())
                }
                false => (Some(arrival), true),
            };
            if image.is_ok() && !fuse.has_run_out() {
                fuse.renew();
                if is_dated {
                    self.status.connect(shown);
                }
            }
            // The stream starts with its first sound frame that can be dated.
            if !self.status.get().connected {
                continue;
            }
            if mosaics.is_some() {
                image = image.and_then(|image| mosaic::blend(&image, &self.pool));
            }
            let time = time.and_then(|time| self.mid_exposure(time));
            self.backlog.push(StreamFrame { time, image });
        }
    }

    fn mid_exposure(&mut self, arrival: Timestamp) -> Option<Timestamp> {
        let time = add_seconds(arrival, self.config.time_offset - self.config.latency)?;
        self.last_time = match self.last_time {
            Some(last) if time <= last => add_seconds(last, LEAST_STEP),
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
    stop: Channel<()>,
}

impl ReadDeadline {
    fn new(timeout: Duration, stop: Channel<()>) -> Self {
        Self { timeout, renewed: Arc::new(Mutex::new(Instant::now())), stop }
    }

    fn renew(&self) {
        *self.renewed.lock() = Instant::now();
    }

    fn has_run_out(&self) -> bool {
        self.renewed.lock().elapsed() > self.timeout
    }

    fn is_stopped(&self) -> bool {
        self.stop.try_recv() != Err(TryRecvError::Empty)
    }
}
