//! The demo's picture: one raw frame, beside what whitening leaves of the whole night.

use std::io::Cursor;

use anyhow::Result;
use image::{ImageFormat, Rgb, RgbImage};

use super::Reel;
use crate::formats::stretch::Stretch;
use crate::frame::{Record, Shape, Track};
use crate::stages::common::plane::{Plane, or_zero};

/// Pixels between the two panels.
const GUTTER: usize = 8;
/// The significances that are drawn black and white on the right.
const SHOWN_SIGMA: Stretch = Stretch { black: 2.0, white: 7.5 };
const RING_RADIUS: f32 = 9.0;
const RING_COLOUR: Rgb<u8> = Rgb([255, 176, 46]);

/// Collects each pixel's highest significance over a night.
pub struct BeforeAndAfter<'a> {
    reel: &'a Reel<'a>,
    shape: Shape,
    highest: Vec<f32>,
}

impl<'a> BeforeAndAfter<'a> {
    /// An empty picture of this reel.
    pub fn new(reel: &'a Reel) -> Self {
        let shape = reel.frame(0).shape;
        Self { reel, shape, highest: vec![0.0; shape.pixels()] }
    }

    /// Adds a whitened frame.
    pub fn add(&mut self, record: &Record) {
        let Some(image) = &record.image else { return };
        // The simulator counts electrons, so a pixel's variance is about its value.
        let pixels = image.pixels().iter().zip(self.raw(record.origin.index));
        let significances: Vec<f32> = pixels.map(|(residual, raw)| or_zero(residual / raw.sqrt())).collect();
        let plane = Plane::new(&significances, self.shape);
        for (pixel, highest) in self.highest.iter_mut().enumerate() {
            let (x, y) = ((pixel % self.shape.width) as i32, (pixel / self.shape.width) as i32);
            // The clamp keeps a cosmic ray from spreading into a spot.
            let near: f32 = (0..9).map(|n| plane.at(x + n % 3 - 1, y + n / 3 - 1).clamp(-5.0, 5.0)).sum();
            *highest = highest.max(near / 3.0);
        }
    }

    /// The picture, with a ring at the end of every track.
    pub fn to_png(&self, tracks: &[Track]) -> Result<Vec<u8>> {
        let Shape { width, height } = self.shape;
        let raw = self.raw(0);
        let panels = [Stretch::fit(&raw).apply(&raw), SHOWN_SIGMA.apply(&self.highest)];
        let ends: Vec<_> = tracks.iter().filter_map(|track| track.points.last()).collect();
        let picture = RgbImage::from_fn((2 * width + GUTTER) as u32, height as u32, |column, y| {
            let (panel, x) = (column as usize / (width + GUTTER), column as usize % (width + GUTTER));
            let off_ring = |x: f32, y: f32| {
                ends.iter()
                    .all(|end| ((x - end.detection.x).hypot(y - end.detection.y) - RING_RADIUS).abs() > 0.7)
            };
            match panel {
                _ if x >= width => Rgb([255; 3]),
                1 if !off_ring(x as f32, y as f32) => RING_COLOUR,
                _ => Rgb([panels[panel][y as usize * width + x]; 3]),
            }
        });
        let mut png = Cursor::new(Vec::new());
        picture.write_to(&mut png, ImageFormat::Png)?;
        Ok(png.into_inner())
    }

    fn raw(&self, index: u64) -> Vec<f32> {
        let (frame, mut values) = (self.reel.frame(index), vec![0.0; self.shape.pixels()]);
        frame.encoding.decode(&frame.bytes, &mut values);
        values
    }
}
