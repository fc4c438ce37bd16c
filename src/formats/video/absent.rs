//! Takes FFmpeg's place in a build without it, and says how to get it.

use std::fs::File;

use anyhow::{Result, bail};

use crate::core::buffer::Pool;
use crate::core::frame::Shape;
use crate::formats::{Frame, Reader};

const REMEDY: &str = "this skysift was built without video; in its source folder, run \
    `scripts/install-ffmpeg.sh` and then `cargo install --locked --path . --features video`";

pub fn ensure_available() -> Result<()> {
    bail!(REMEDY)
}

pub(in crate::formats) fn open(_: File) -> Result<Box<dyn Reader>> {
    bail!(REMEDY)
}

/// There can be none.
pub enum VideoConnection {}

impl VideoConnection {
    pub fn open(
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

    pub fn next_frame(&mut self, _: &Pool) -> Result<Frame> {
        match *self {}
    }
}

/// There can be none.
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
