//! The daemon's feed, which lasts from one night or pipeline to the next.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::backend::Device;
use crate::sources::{self, Arrival, Bookmark, Feed, FeedStatus, Ledger, Next, Stream, Watch};

/// A watched folder or a stream, whose next frames can be looked at before they are taken.
pub struct Intake {
    feed: Box<dyn Feed>,
    pub status: FeedStatus,
    /// A folder's record of the files that it has delivered. A stream has none, and can deliver nothing twice.
    pub ledger: Option<Ledger>,
    input: PathBuf,
    config: sources::Config,
    ahead: VecDeque<Arrival>,
    /// That of the last frame taken.
    bookmark: Bookmark,
}

impl Intake {
    pub fn open(
        input: &Path,
        config: &sources::Config,
        root: &Path,
        bookmark: &Bookmark,
        device: &Device,
    ) -> Result<Self> {
        let (status, ledger, feed): (_, _, Box<dyn Feed>) = match url(input) {
            Some(url) => {
                let stream = Stream::open(url, config, bookmark, device.pool())?;
                (stream.status(), None, Box::new(stream))
            }
            None => {
                let watch = Watch::open(input, config, root, bookmark, device.pool(), device.readers())?;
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
    pub fn peek(&mut self, skipped: usize, patience: Duration) -> Result<Option<&Arrival>> {
        if self.ahead.len() == skipped
            && let Next::Frame(arrival) = self.feed.next(patience)?
        {
            self.ahead.push_back(arrival);
        }
        Ok(self.ahead.get(skipped))
    }

    /// The first frame that `peek` showed.
    pub fn take(&mut self) -> Option<Arrival> {
        let arrival = self.ahead.pop_front()?;
        self.bookmark = arrival.bookmark.after(&self.bookmark);
        Some(Arrival { bookmark: self.bookmark.clone(), ..arrival })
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
