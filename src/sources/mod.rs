//! Where frames come from: a list of files, a watched folder, a live stream or another thread.
//!
//! Each is a [`Feed`], and all but the last can resume from a [`Bookmark`].

mod address;
mod bayer;
mod bookmark;
mod channel;
mod config;
mod copies;
mod digest;
mod feed;
mod files;
mod labeller;
mod order;
mod readers;
mod selection;
mod stream;
mod timestamps;
mod watch;

#[cfg(test)]
mod tests;

pub use self::address::{ensure_not_address, is_stream, redact, redact_words};
pub use self::bayer::blend as blend_mosaic;
pub use self::bookmark::Bookmark;
pub use self::channel::ChannelFeed;
pub use self::config::Config;
pub use self::copies::partition_copies;
pub use self::feed::{Feed, FeedFrame, FeedPoll, FeedStatusHandle, FrameDropReason};
pub use self::files::{InputFiles, read_all};
pub use self::labeller::unused_name;
pub use self::order::time_order;
pub use self::selection::{
    canonical_path, is_folder, is_hidden, is_named_as_calibration, natural_order, partition_frames,
};
pub use self::stream::StreamFeed;
pub use self::timestamps::FrameTime;
pub use self::watch::{IngestLog, InputSince, WatchFeed, input_since};
