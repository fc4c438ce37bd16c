//! The daemon's feed, which lasts from one night or pipeline to the next.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::backend::Device;
use crate::sources::{
    self, Bookmark, Feed, FeedFrame, FeedPoll, FeedStatusHandle, IngestLog, StreamFeed, WatchFeed,
};

/// A watched folder or a stream, whose next frames can be looked at before they are taken.
pub struct LiveFeed {
    feed: Box<dyn Feed>,
    pub status: FeedStatusHandle,
    /// A folder's record of the files that it has delivered. A stream has none, and can deliver nothing twice.
    pub ledger: Option<IngestLog>,
    input: PathBuf,
    config: sources::Config,
    ahead: VecDeque<FeedFrame>,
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
        let (status, ledger, feed): (_, _, Box<dyn Feed>) = match url(input) {
            Some(url) => {
                let stream = StreamFeed::open(url, config, bookmark, device.pool())?;
                (stream.status(), None, Box::new(stream))
            }
            None => {
                let watch = WatchFeed::open(input, config, root, bookmark, device.pool(), device.readers())?;
                (watch.status(), Some(watch.ledger()), Box::new(watch))
            }
        };
        Ok(Self {
            feed,
            status,
            ledger,
            input: input.into(),
            config: config.clone(),
            ahead: VecDeque::new(),
            bookmark: bookmark.clone(),
        })
    }

    /// Whether opening it anew would give the same.
    pub fn is(&self, input: &Path, config: &sources::Config, bookmark: &Bookmark) -> bool {
        self.input == input && self.config == *config && self.bookmark == *bookmark
    }

    /// The frame after `skipped` others that have been shown, if it comes within `patience`.
    pub fn peek(&mut self, skipped: usize, patience: Duration) -> Result<Option<&FeedFrame>> {
        if self.ahead.len() == skipped
            && let FeedPoll::Frame(arrival) = self.feed.next(patience)?
        {
            self.ahead.push_back(arrival);
        }
        Ok(self.ahead.get(skipped))
    }

    /// The first frame that `peek` showed.
    pub fn take(&mut self) -> Option<FeedFrame> {
        let arrival = self.ahead.pop_front()?;
        self.bookmark = arrival.bookmark.after(&self.bookmark);
        Some(FeedFrame { bookmark: self.bookmark.clone(), ..arrival })
    }

    /// Where the frames that were taken end.
    pub fn bookmark(&self) -> &Bookmark {
        &self.bookmark
    }
}

/// The input, if it is a stream.
pub fn url(input: &Path) -> Option<&str> {
    input.to_str().filter(|text| sources::is_stream(text))
}
