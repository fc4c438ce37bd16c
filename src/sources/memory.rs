//! Frames that another thread hands over. They are timed like those of one multi-frame file.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};

use super::label::{FrameLabeller, InputFile};
use super::{Bookmark, Config, Feed, FeedFrame, FeedPoll, clock, mosaic};
use crate::core::buffer::BufferPool;
use crate::core::frame::RawImage;
use crate::formats::FrameMetadata;

/// Frames that may wait before their giver has to.
const BACKLOG: usize = 2;

/// A feed that ends when its sender is dropped.
pub struct ChannelFeed {
    frames: Receiver<(FrameMetadata, RawImage)>,
    labeller: FrameLabeller,
    /// For the blended frames, if those that come are mosaics.
    blends: Option<BufferPool>,
}

impl ChannelFeed {
    /// The feed, and the way into it.
    pub fn new(config: &Config, pool: BufferPool) -> (Self, Sender<(FrameMetadata, RawImage)>) {
        let (sender, frames) = bounded(BACKLOG);
        let labeller = FrameLabeller::new(config, 0, clock::TimestamperState::default());
        (Self { frames, labeller, blends: (config.bayer == Some(true)).then_some(pool) }, sender)
    }
}

impl Feed for ChannelFeed {
    fn next(&mut self, patience: Duration) -> Result<FeedPoll> {
        let (metadata, image) = match self.frames.recv_timeout(patience) {
            Ok(frame) => frame,
            Err(RecvTimeoutError::Timeout) => return Ok(FeedPoll::Idle),
            Err(RecvTimeoutError::Disconnected) => return Ok(FeedPoll::End),
        };
        let image = match &self.blends {
            Some(pool) => mosaic::blend(&image, pool),
            None => Ok(image),
        };
        let index = self.labeller.frames();
        let name = format!("frame {index}");
        let entry = InputFile { file: PathBuf::from(&name), name_time: None };
        let (origin, _) = self.labeller.label(&entry, name, metadata, Some(index));
        Ok(FeedPoll::Frame(FeedFrame { origin, image: image.map(Arc::new), bookmark: Bookmark::default() }))
    }
}
