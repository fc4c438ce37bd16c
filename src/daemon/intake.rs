//! The daemon's feed, which lasts from one night or pipeline to the next.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::backend::Device;
use crate::sources::{self, Arrival, Bookmark, Feed, FeedStatus, Ledger, Next, Stream, Watch};

/// A watched folder or a stream, whose next frame can be looked at before it is taken.
pub struct Intake {
    feed: Box<dyn Feed>,
    pub status: FeedStatus,
    /// A folder's record of the files that it has delivered. A stream has none, and can deliver nothing twice.
    pub ledger: Option<Ledger>,
    input: PathBuf,
    config: sources::Config,
    next: Option<Arrival>,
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
            next: None,
            bookmark: bookmark.clone(),
        })
    }

    /// Whether opening it anew would give the same.
    pub fn is(&self, input: &Path, config: &sources::Config, bookmark: &Bookmark) -> bool {
        self.input == input && self.config == *config && self.bookmark == *bookmark
    }

    /// The next frame, if it comes within `patience`.
    pub fn peek(&mut self, patience: Duration) -> Result<Option<&Arrival>> {
        if self.next.is_none()
            && let Next::Frame(arrival) = self.feed.next(patience)?
        {
            self.next = Some(arrival);
        }
        Ok(self.next.as_ref())
    }

    /// The frame that `peek` showed.
    pub fn take(&mut self) -> Option<Arrival> {
        self.next.take().inspect(|arrival| self.bookmark = arrival.bookmark.clone())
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
