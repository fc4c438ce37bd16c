//! A night rendered into memory, to be played into the engine with no files in between.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::SimulatedNight;
use crate::backend::cpu::free_memory;
use crate::core::buffer::BufferPool;
use crate::core::frame::{RawImage, SampleEncoding, SampleType};
use crate::sources::{Bookmark, FeedFrame};

/// Every frame of a night, as a 16-bit camera delivers them.
pub struct RenderedFrames<'a> {
    night: &'a SimulatedNight,
    frames: Vec<Arc<RawImage>>,
}

impl<'a> RenderedFrames<'a> {
    /// Renders the night into buffers from `pool`.
    pub fn render(night: &'a SimulatedNight, pool: &BufferPool) -> Result<Self> {
        Self::render_with(night, pool, |_| false)
    }

    /// The same, with a dead patch on the sensor and a sprinkling of dead pixels.
    pub fn render_with_blanks(night: &'a SimulatedNight, pool: &BufferPool) -> Result<Self> {
        let width = night.scene().shape.width;
        Self::render_with(night, pool, |pixel| pixel % 997 == 0 || (pixel % width < 45 && pixel / width < 40))
    }

    fn render_with(
        night: &'a SimulatedNight,
        pool: &BufferPool,
        dead: impl Fn(usize) -> bool + Sync,
    ) -> Result<Self> {
        let (shape, encoding) = (
            night.scene().shape,
            SampleEncoding { blank: Some(0), ..SampleEncoding::plain(SampleType::U16) },
        );
        let (needed, free) =
            ((2 * shape.pixels() as u64 * night.scene().frames) >> 20, free_memory() as u64 >> 20);
        ensure!(
            needed <= free,
            "the simulated frames need {needed} MiB of memory, but only {free} MiB is free"
        );
        let render = |frame| {
            let mut bytes = pool.take(2 * shape.pixels())?;
            let samples = bytemuck::cast_slice_mut::<u8, u16>(&mut bytes).iter_mut();
            for (pixel, (sample, value)) in samples.zip(night.render(frame)).enumerate() {
                *sample = if dead(pixel) { 0 } else { value };
            }
            Ok(Arc::new(RawImage { shape, encoding, bytes }))
        };
        Ok(Self {
            night,
            frames: (0..night.scene().frames).into_par_iter().map(render).collect::<Result<_>>()?,
        })
    }

    /// The pixels of a frame; past the last, the reel starts again.
    pub fn frame(&self, index: u64) -> &Arc<RawImage> {
        &self.frames[(index % self.frames.len() as u64) as usize]
    }

    /// This many frames, for the engine.
    pub fn play(&self, frames: u64) -> impl Iterator<Item = FeedFrame> {
        (0..frames).map(|index| FeedFrame {
            bookmark: Bookmark::default(),
            origin: self.night.origin(index),
            image: Ok(Arc::clone(self.frame(index))),
        })
    }
}
