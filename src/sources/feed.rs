//! What every source of frames offers to the engine, and the status that a live one reports.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use serde::Serialize;

use super::bookmark::Bookmark;
use crate::core::frame::{FrameOrigin, RawImage};

/// A source of frames, in order.
pub trait Feed {
    /// Waits up to `timeout` for a frame; with zero it does not wait. A finite feed may take longer.
    fn next(&mut self, timeout: Duration) -> Result<FeedPoll>;
}

/// The result of asking a feed for a frame.
#[expect(clippy::large_enum_variant, reason = "nearly every result is a frame")]
pub enum FeedPoll {
    /// The next frame.
    Frame(FeedFrame),
    /// None has come yet.
    Idle,
    /// None will come.
    End,
}

/// A frame for the engine. Its pixels are shared, so that a frame in memory can be fed many times.
pub struct FeedFrame {
    /// Where it came from.
    pub origin: FrameOrigin,
    /// Its pixels, or why they can't be read, which may be a [`FrameDropReason`].
    pub image: Result<Arc<RawImage>>,
    /// A feed that is opened with this delivers the frames after this one.
    pub bookmark: Bookmark,
}

/// Why a frame that may be valid is not processed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameDropReason {
    /// A live frame made room for a newer one.
    #[error("the stream brings frames faster than they are processed")]
    Overload,
    /// A file belongs before frames that have been processed.
    #[error("the file came after later ones of its series")]
    Late,
    /// A file's next version came before there was room or time to read it.
    #[error("the file was overwritten before it could be read")]
    Overwritten,
    /// A file went while it waited for its turn.
    #[error("the file was deleted before it could be read")]
    Deleted,
    /// A file had been read when the daemon stopped, and can't be read again.
    #[error("the daemon stopped before it was processed, and its file is gone or overwritten")]
    Interrupted,
}

/// The state of a live feed at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct FeedStatus {
    /// Whether the folder is there, or the stream brings frames.
    pub connected: bool,
    /// Why it was last disconnected. This never holds a password.
    pub last_error: Option<String>,
    /// How often it has come back after it was lost.
    pub reconnections: u64,
    /// Files, or frames of a stream, that wait for their turn.
    pub waiting: u64,
    /// What is wrong with the camera, although it is connected.
    pub camera_fault: Option<String>,
}

#[derive(Debug, Default)]
struct SharedFeedStatus {
    status: FeedStatus,
    was_connected: bool,
}

/// Lets other threads read the status of a live feed.
#[derive(Clone, Debug, Default)]
pub struct FeedStatusHandle(Arc<Mutex<SharedFeedStatus>>);

impl FeedStatusHandle {
    /// The state now.
    pub fn get(&self) -> FeedStatus {
        self.0.lock().status.clone()
    }

    pub(super) fn set_waiting(&self, waiting: u64) {
        self.0.lock().status.waiting = waiting;
    }

    pub(super) fn set_camera_fault(&self, fault: Option<String>) {
        self.0.lock().status.camera_fault = fault;
    }

    /// Marks `input` as connected, and logs that if it was not.
    pub(super) fn connect(&self, input: &str) {
        let mut shared = self.0.lock();
        if !std::mem::replace(&mut shared.status.connected, true) {
            shared.status.reconnections += u64::from(std::mem::replace(&mut shared.was_connected, true));
            drop(shared);
            tracing::info!("reading {input}");
        }
    }

    /// Records a failure, and warns of it unless it repeats the last one.
    pub(super) fn fail(&self, error: &anyhow::Error) {
        let error = format!("{error:#}");
        let mut shared = self.0.lock();
        let is_new =
            std::mem::take(&mut shared.status.connected) || shared.status.last_error.as_ref() != Some(&error);
        shared.status.last_error = Some(error.clone());
        drop(shared);
        if is_new {
            tracing::warn!("{error}; trying again until it works");
        }
    }
}
