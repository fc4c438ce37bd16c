//! Frames that another thread hands over. They are timed like those of one multi-frame file.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};

use super::bayer;
use super::bookmark::Bookmark;
use super::config::Config;
use super::feed::{Feed, FeedFrame, FeedPoll};
use super::labeller::{FrameLabeller, InputFile};
use crate::core::buffer::BufferPool;
use crate::core::frame::RawImage;
use crate::formats::FrameMetadata;

/// The sender blocks once this many frames are waiting.
const CAPACITY: usize = 2;

/// A feed that ends when its sender is dropped.
pub struct ChannelFeed {
    frames: Receiver<(FrameMetadata, RawImage)>,
    labeller: FrameLabeller,
    /// For the blended frames, if the input is Bayer mosaics.
    blend_pool: Option<BufferPool>,
}

impl ChannelFeed {
    /// The feed and its sender.
    pub fn new(config: &Config, pool: BufferPool) -> (Self, Sender<(FrameMetadata, RawImage)>) {
        let (sender, frames) = bounded(CAPACITY);
        let labeller = FrameLabeller::new(config, 0, Default::default());
        (Self { frames, labeller, blend_pool: (config.bayer == Some(true)).then_some(pool) }, sender)
    }
}

impl Feed for ChannelFeed {
    fn next(&mut self, timeout: Duration) -> Result<FeedPoll> {
        let (metadata, image) = match self.frames.recv_timeout(timeout) {
            Ok(frame) => frame,
            Err(RecvTimeoutError::Timeout) => return Ok(FeedPoll::Idle),
            Err(RecvTimeoutError::Disconnected) => return Ok(FeedPoll::End),
        };
        let image = match &self.blend_pool {
            Some(pool) => bayer::blend(&image, pool),
            None => Ok(image),
        };
        let index = self.labeller.frames();
        let name = format!("frame {index}");
        let entry = InputFile { file: PathBuf::from(&name), name_time: None };
        let (origin, _) = self.labeller.label(&entry, name, metadata, Some(index));
        Ok(FeedPoll::Frame(FeedFrame { origin, image: image.map(Arc::new), bookmark: Bookmark::default() }))
    }
}
