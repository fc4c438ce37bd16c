//! The demo's picture: one raw frame, beside the peaks of the whole night's difference images.

use anyhow::Result;
use image::codecs::png::{CompressionType, FilterType, PngEncoder};
use image::{Rgb, RgbImage};

use super::output::RenderedFrames;
use crate::core::frame::{Detection, FrameRecord, Shape, Track};
use crate::formats::picture::DisplayStretch;
use crate::stages::common::image_view::{ImageView, or_zero};

/// Pixels between the two panels.
const GUTTER: usize = 6;
/// The significances that are drawn black and at full brightness on the right.
const SHOWN_SIGMA: DisplayStretch = DisplayStretch { black: 2.6, white: 6.5 };
/// The share of a star's light that is counted as noise, since no template of it is exact.
const STAR_ERROR: f32 = 0.1;
/// The colours of the night's first, middle and last frame.
const TINTS: [[f32; 3]; 3] = [[0.15, 0.6, 1.0], [1.0, 1.0, 1.0], [1.0, 0.55, 0.1]];
const RING_RADIUS: f32 = 10.0;
const RING_COLOUR: [f32; 3] = [90.0, 235.0, 140.0];

/// Collects each pixel's highest significance over a night, and when it came.
pub struct BeforeAndAfterPicture<'a> {
    frames: &'a RenderedFrames<'a>,
    shape: Shape,
    highest: Vec<f32>,
    peak_frame: Vec<u64>,
    last_frame: u64,
}

impl<'a> BeforeAndAfterPicture<'a> {
    /// An empty picture of these frames.
    pub fn new(frames: &'a RenderedFrames) -> Self {
        let shape = frames.frame(0).shape;
        let (highest, peak_frame) = (vec![0.0; shape.pixels()], vec![0; shape.pixels()]);
        Self { frames, shape, highest, peak_frame, last_frame: 0 }
    }

    /// Adds a frame's difference image.
    pub fn add(&mut self, record: &FrameRecord) {
        let (Some(image), Some(conditions)) = (&record.image, record.conditions) else { return };
        self.last_frame = record.origin.index;
        // The simulator counts electrons, so a pixel's variance is about its value.
        let sigma = |raw: f32| (raw + (STAR_ERROR * (raw - conditions.sky)).powi(2)).sqrt();
        let pixels = image.pixels().iter().zip(self.raw(self.last_frame));
        let significances: Vec<f32> = pixels.map(|(residual, raw)| or_zero(residual / sigma(raw))).collect();
        let view = ImageView::new(&significances, self.shape);
        for (pixel, highest) in self.highest.iter_mut().enumerate() {
            let (x, y) = ((pixel % self.shape.width) as i32, (pixel / self.shape.width) as i32);
            // The clamp keeps a cosmic ray from spreading into a spot.
            let sum: f32 = (0..9).map(|n| view.at(x + n % 3 - 1, y + n / 3 - 1).clamp(-4.0, 4.0)).sum();
            if sum / 3.0 > *highest {
                (*highest, self.peak_frame[pixel]) = (sum / 3.0, self.last_frame);
            }
        }
    }

    /// The picture. On both sides, rings show where the tracks are in the middle frame, which is on the left.
    pub fn to_png(&self, tracks: &[Track]) -> Result<Vec<u8>> {
        let Shape { width, height } = self.shape;
        let middle = self.last_frame / 2;
        let raw = self.raw(middle);
        let (before, after) = (DisplayStretch::fit(&raw).apply(&raw), SHOWN_SIGMA.apply(&self.highest));
        let points = tracks.iter().flat_map(|track| &track.points);
        let ringed: Vec<_> =
            points.filter(|point| point.frame == middle).map(|point| point.detection).collect();
        let picture = RgbImage::from_fn((2 * width + GUTTER) as u32, height as u32, |column, row| {
            let (x, y) = (column as usize % (width + GUTTER), row as usize);
            if x >= width {
                return Rgb([255; 3]);
            }
            let pixel = y * width + x;
            let colour = if (column as usize) < width {
                [f32::from(before[pixel]); 3]
            } else {
                self.tint(self.peak_frame[pixel]).map(|share| share * f32::from(after[pixel]))
            };
            Rgb(blend(colour, RING_COLOUR, ring_cover(&ringed, x as f32, y as f32)).map(|value| value as u8))
        });
        let mut png = Vec::new();
        // Filters only make noise harder to compress.
        picture.write_with_encoder(PngEncoder::new_with_quality(
            &mut png,
            CompressionType::Best,
            FilterType::NoFilter,
        ))?;
        Ok(png)
    }

    fn tint(&self, frame: u64) -> [f32; 3] {
        let [first, middle, last] = TINTS;
        let from_middle = 2.0 * frame as f32 / self.last_frame.max(1) as f32 - 1.0;
        blend(middle, if from_middle < 0.0 { first } else { last }, from_middle.abs().sqrt())
    }

    fn raw(&self, index: u64) -> Vec<f32> {
        let (frame, mut values) = (self.frames.frame(index), vec![0.0; self.shape.pixels()]);
        frame.encoding.decode(&frame.bytes, &mut values);
        values
    }
}

/// The share of a pixel that a ring around any of `centres` covers.
fn ring_cover(centres: &[Detection], x: f32, y: f32) -> f32 {
    let cover = |centre: &Detection| 1.2 - ((x - centre.x).hypot(y - centre.y) - RING_RADIUS).abs();
    centres.iter().map(cover).fold(0.0, f32::max).min(1.0)
}

fn blend(from: [f32; 3], to: [f32; 3], share: f32) -> [f32; 3] {
    std::array::from_fn(|channel| from[channel] + share * (to[channel] - from[channel]))
}
