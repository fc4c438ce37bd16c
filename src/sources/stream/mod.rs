//! Follows a live stream: RTSP, or any other input of FFmpeg's.

mod clock;
mod receiver;

#[cfg(all(test, feature = "video"))]
#[path = "../../../tests/cli/common/camera.rs"]
mod camera;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use crossbeam_channel::{Sender, TryRecvError, bounded};

use self::clock::MachineClock;
use self::receiver::{StreamBacklog, StreamFrame, StreamReceiver};
use super::address::redact;
use super::bookmark::{Bookmark, FeedPosition};
use super::config::Config;
use super::feed::{Feed, FeedFrame, FeedPoll, FeedStatusHandle};
use crate::core::buffer::BufferPool;
use crate::core::frame::FrameOrigin;
use crate::formats::video;

/// FFmpeg notices a stop within this time, unless it is looking up a name. Then it is left behind.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// The feed of a live stream. It never ends.
pub struct StreamFeed {
    /// The address, without its password.
    source: String,
    row_time: f64,
    exposure: Option<f64>,
    frames: u64,
    backlog: Arc<StreamBacklog>,
    status: FeedStatusHandle,
    /// Dropping this stops the receiver, which then closes `stopped`.
    stop: Option<Sender<()>>,
    stopped: crossbeam_channel::Receiver<()>,
}

impl StreamFeed {
    /// Starts to receive from `address`, which need not answer yet, into buffers from `pool`.
    pub fn open(address: &str, config: &Config, bookmark: &Bookmark, pool: BufferPool) -> Result<Self> {
        let source = redact(address);
        video::ensure_available().with_context(|| format!("can't read {source}"))?;
        let status = FeedStatusHandle::default();
        let backlog = Arc::new(StreamBacklog::new(config.stream_queue, status.clone()));
        let ((stop, stopping), (running, stopped)) = (bounded(0), bounded::<()>(0));
        let receiver = StreamReceiver {
            address: address.into(),
            options: options(config)?,
            config: config.clone(),
            pool,
            backlog: Arc::clone(&backlog),
            status: status.clone(),
            stop: stopping,
            clock: MachineClock::start(),
            last_time: None,
        };
        let receive = move || {
            receiver.run();
            drop(running);
        };
        thread::Builder::new()
            .name("receiver".into())
            .spawn(receive)
            .context("can't start the receiver thread")?;
        let (row_time, exposure, frames) = (config.row_time, config.exposure, bookmark.frames());
        Ok(Self { source, row_time, exposure, frames, backlog, status, stop: Some(stop), stopped })
    }

    /// A handle on its status.
    pub fn status(&self) -> FeedStatusHandle {
        self.status.clone()
    }
}

impl Feed for StreamFeed {
    fn next(&mut self, timeout: Duration) -> Result<FeedPoll> {
        ensure!(
            self.stopped.try_recv() == Err(TryRecvError::Empty),
            "the receiver of {} crashed",
            self.source
        );
        let Some(StreamFrame { time, steady_time, image }) = self.backlog.pop(timeout) else {
            return Ok(FeedPoll::Idle);
        };
        let origin = FrameOrigin {
            index: self.frames,
            source: self.source.clone(),
            name: format!("stream_{:08}", self.frames),
            time,
            steady_time,
            exposure: self.exposure,
            row_time: self.row_time,
            ..FrameOrigin::default()
        };
        self.frames += 1;
        let bookmark = Bookmark::new(self.frames, FeedPosition::Stream(time));
        Ok(FeedPoll::Frame(FeedFrame { origin, image: image.map(Arc::new), bookmark }))
    }
}

impl Drop for StreamFeed {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.stopped.recv_timeout(STOP_TIMEOUT);
    }
}

fn options(config: &Config) -> Result<Vec<(String, String)>> {
    let words = config.stream_options.iter().flat_map(|options| options.split_whitespace());
    let options = words.map(|word| word.split_once('=').map(|(key, value)| (key.into(), value.into())));
    options.collect::<Option<_>>().context("write `source.stream_options` as KEY=VALUE, between spaces")
}
