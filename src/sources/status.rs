//! How a live feed is doing, for those who look on from another thread.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;

/// A live feed at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct FeedStatus {
    /// Whether the folder is there, or the stream brings frames.
    pub connected: bool,
    /// Why it last was not. It never holds a password.
    pub last_error: Option<String>,
    /// How often it has come back after it was lost.
    pub reconnections: u64,
    /// Files, or frames of a stream, that wait for their turn.
    pub waiting: u64,
}

#[derive(Debug, Default)]
struct FeedStatusData {
    state: FeedStatus,
    was_connected: bool,
    /// Files that have left the count of those that wait, and have yet to be read.
    under_way: u64,
}

/// A handle on the state of a live feed.
#[derive(Clone, Debug, Default)]
pub struct FeedStatusHandle(Arc<Mutex<FeedStatusData>>);

impl FeedStatusHandle {
    /// The state now.
    pub fn get(&self) -> FeedStatus {
        let shared = self.0.lock();
        FeedStatus { waiting: shared.state.waiting + shared.under_way, ..shared.state.clone() }
    }

    pub(super) fn set_waiting(&self, waiting: u64) {
        self.0.lock().state.waiting = waiting;
    }

    pub(super) fn add_under_way(&self, files: i64) {
        let mut shared = self.0.lock();
        shared.under_way = shared.under_way.saturating_add_signed(files);
    }

    /// Notes that `input` is there, and says so if it was not.
    pub(super) fn connect(&self, input: &str) {
        let mut shared = self.0.lock();
        if !std::mem::replace(&mut shared.state.connected, true) {
            shared.state.reconnections += u64::from(std::mem::replace(&mut shared.was_connected, true));
            drop(shared);
            tracing::info!("reading {input}");
        }
    }

    /// Notes a failure, and warns of it unless it only repeats the last one.
    pub(super) fn fail(&self, error: &anyhow::Error) {
        let error = format!("{error:#}");
        let mut shared = self.0.lock();
        let is_news =
            std::mem::take(&mut shared.state.connected) || shared.state.last_error.as_ref() != Some(&error);
        shared.state.last_error = Some(error.clone());
        drop(shared);
        if is_news {
            tracing::warn!("{error}; trying again until it works");
        }
    }
}
