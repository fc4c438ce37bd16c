//! Takes FFmpeg's place in a build without it, and says how to get it.

use std::fs::File;

use anyhow::{Result, bail};

use super::reader::{DecodedFrame, FrameReader};
use crate::core::buffer::BufferPool;
use crate::core::frame::Shape;

const REMEDY: &str = "this skysift was built without video; in its source folder, run \
    `scripts/install-ffmpeg.sh` and then `cargo install --locked --path . --features video`";

pub fn ensure_available() -> Result<()> {
    bail!(REMEDY)
}

pub(super) fn open(_: File) -> Result<Box<dyn FrameReader>> {
    bail!(REMEDY)
}

/// It has no values, since none can be made without FFmpeg.
pub enum VideoConnection {}

impl VideoConnection {
    pub fn open(
        _: Option<&str>,
        _: &str,
        _: &[(String, String)],
        _: impl Fn() -> bool + Clone + Send + 'static,
    ) -> Result<Self> {
        bail!(REMEDY)
    }

    pub fn is_mosaic(&self) -> bool {
        match *self {}
    }

    pub fn has_timestamps(&self) -> bool {
        match *self {}
    }

    pub fn next_frame(&mut self, _: &BufferPool) -> Result<DecodedFrame> {
        match *self {}
    }
}

/// It has no values, since none can be made without FFmpeg.
pub enum VideoEncoder {}

impl VideoEncoder {
    pub fn create(_: File, _: Shape, _: u16) -> Result<Self> {
        bail!(REMEDY)
    }

    pub fn write(&mut self, _: [&[u8]; 3]) -> Result<()> {
        match *self {}
    }

    pub fn finish(self) -> Result<()> {
        match self {}
    }
}
