//! The daemon's feed, which lasts from one night or pipeline to the next.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::state::stream_url;
use crate::backend::Device;
use crate::sources::{
    self, Bookmark, Feed, FeedFrame, FeedPoll, FeedStatusHandle, IngestLog, StreamFeed, WatchFeed,
};

/// A watched folder or a stream, whose next frames can be looked at before they are taken.
pub struct LiveFeed {
    feed: Box<dyn Feed>,
    pub status: FeedStatusHandle,
    /// A folder's record of the files that it has delivered. A stream has none, and can deliver nothing twice.
    pub ingest_log: Option<IngestLog>,
    input: PathBuf,
    config: sources::Config,
    peeked: VecDeque<FeedFrame>,
    /// That of the last frame taken.
    bookmark: Bookmark,
}

impl LiveFeed {
    pub fn open(
        input: &Path,
        config: &sources::Config,
        root: &Path,
        bookmark: &Bookmark,
        device: &Device,
    ) -> Result<Self> {
        let (status, ingest_log, feed): (_, _, Box<dyn Feed>) = match stream_url(input) {
            Some(url) => {
                let stream = StreamFeed::open(url, config, bookmark, device.pool())?;
                (stream.status(), None, Box::new(stream))
            }
            None => {
                let watch = WatchFeed::open(input, config, root, bookmark, device.pool(), device.readers())?;
                (watch.status(), Some(watch.ingest_log()), Box::new(watch))
            }
        };
        let (input, config, bookmark) = (input.into(), config.clone(), bookmark.clone());
        Ok(Self { feed, status, ingest_log, input, config, peeked: VecDeque::new(), bookmark })
    }

    /// Whether opening it anew would give the same.
    pub fn matches(&self, input: &Path, config: &sources::Config, bookmark: &Bookmark) -> bool {
        self.input == input && self.config == *config && self.bookmark == *bookmark
    }

    /// The frame after `skipped` others that have been shown, if it comes within `timeout`.
    pub fn peek(&mut self, skipped: usize, timeout: Duration) -> Result<Option<&FeedFrame>> {
        if self.peeked.len() == skipped
            && let FeedPoll::Frame(frame) = self.feed.next(timeout)?
        {
            self.peeked.push_back(frame);
        }
        Ok(self.peeked.get(skipped))
    }

    /// The first frame that `peek` showed.
    pub fn take(&mut self) -> Option<FeedFrame> {
        let frame = self.peeked.pop_front()?;
        self.bookmark = frame.bookmark.with_earlier_folders(&self.bookmark);
        Some(FeedFrame { bookmark: self.bookmark.clone(), ..frame })
    }

    /// Where the frames that were taken end.
    pub fn bookmark(&self) -> &Bookmark {
        &self.bookmark
    }
}
