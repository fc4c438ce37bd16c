//! Where frames come from.

mod bookmark;
mod clock;
mod config;
mod feed;
mod files;
mod label;
mod listed;
mod memory;
mod mosaic;
mod name_time;
mod names;
mod readers;
mod selection;
mod status;
mod stream;
mod watch;

#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Context, Result};

pub use self::bookmark::{Bookmark, resolve};
pub use self::clock::Timestamper;
pub use self::config::Config;
pub use self::feed::{DropReason, Feed, FeedFrame, FeedPoll};
pub use self::files::{InputFiles, is_folder, is_hidden, natural_order};
pub use self::memory::ChannelFeed;
pub use self::names::unused;
pub use self::selection::{is_named_as_calibration, split_off_others};
pub use self::status::FeedStatusHandle;
pub use self::stream::{StreamFeed, is_stream, redact};
pub use self::watch::{IngestLog, WatchFeed};
use crate::core::buffer::BufferPool;
use crate::core::frame::{InputFrame, Shape};

/// The values of every frame in a file, a folder or a glob, one frame at a time, darks and flats included.
pub fn read_all(
    input: &Path,
    config: &Config,
) -> Result<impl Iterator<Item = Result<(Shape, Vec<f32>)>> + use<>> {
    // Their times are of no use, and so are messages about them.
    let config = Config { lights_only: false, time_in_name: false, time_keyword: None, ..config.clone() };
    Ok(InputFiles::list(input, &config)?.read(BufferPool::on_heap(), 1).map(
        |InputFrame { origin, image }| {
            let image = image.with_context(|| format!("can't read {}", origin.source))?;
            Ok((image.shape, image.values()?))
        },
    ))
}
