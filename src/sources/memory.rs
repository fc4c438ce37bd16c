//! Frames that another thread hands over. They are timed like those of one multi-frame file.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};

use super::label::{Entry, Labeller};
use super::{Arrival, Bookmark, Config, Feed, Next, clock, mosaic};
use crate::buffer::Pool;
use crate::formats::Metadata;
use crate::frame::RawImage;

/// Frames that may wait before their giver has to.
const BACKLOG: usize = 2;

/// A feed that ends when its sender is dropped.
pub struct Handed {
    frames: Receiver<(Metadata, RawImage)>,
    labeller: Labeller,
    /// For the blended frames, if those that come are mosaics.
    blends: Option<Pool>,
}

impl Handed {
    /// The feed, and the way into it.
    pub fn new(config: &Config, pool: Pool) -> (Self, Sender<(Metadata, RawImage)>) {
        let (sender, frames) = bounded(BACKLOG);
        let labeller = Labeller::new(config, 0, clock::State::default());
        (Self { frames, labeller, blends: (config.bayer == Some(true)).then_some(pool) }, sender)
    }
}

impl Feed for Handed {
    fn next(&mut self, patience: Duration) -> Result<Next> {
        let (metadata, image) = match self.frames.recv_timeout(patience) {
            Ok(frame) => frame,
            Err(RecvTimeoutError::Timeout) => return Ok(Next::Idle),
            Err(RecvTimeoutError::Disconnected) => return Ok(Next::End),
        };
        let image = match &self.blends {
            Some(pool) => mosaic::blend(&image, pool),
            None => Ok(image),
        };
        let index = self.labeller.frames();
        let name = format!("frame {index}");
        let entry = Entry { file: PathBuf::from(&name), name_time: None };
        let (origin, _) = self.labeller.label(&entry, name, metadata, Some(index));
        Ok(Next::Frame(Arrival { origin, image: image.map(Arc::new), bookmark: Bookmark::default() }))
    }
}
