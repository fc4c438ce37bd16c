//! The wrapper around FFmpeg.
//!
//! FFmpeg is handed open files and never their names, so no name can pass for a URL or a pattern.
//! Only a [`VideoConnection`] takes an address.

mod connection;
mod demuxer;
mod encoder;
mod log;
mod pixels;
mod reader;

use std::sync::LazyLock;

use anyhow::{Context, Result};

pub use self::connection::VideoConnection;
pub use self::encoder::VideoEncoder;
pub(in crate::formats) use self::reader::open;

/// Sets FFmpeg up, the first time that it is called.
pub fn ensure_available() -> Result<()> {
    static STARTED: LazyLock<Result<(), ffmpeg_next::Error>> = LazyLock::new(|| {
        log::capture();
        ffmpeg_next::format::network::init();
        ffmpeg_next::init()
    });
    STARTED.context("can't start FFmpeg")
}
