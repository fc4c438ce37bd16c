//! A frame as the movie and the live page show it: binned, and stretched to greys.

use std::io::{self, Read, Write};

use super::stretch::DisplayStretch;
use crate::core::frame::{FloatImage, RawImage, Shape};

pub struct GreyPicture {
    pub shape: Shape,
    /// The frame's pixels along each side of one of these.
    pub bin: usize,
    pub greys: Vec<u8>,
}

impl GreyPicture {
    /// Stands for a frame with no image.
    pub const NONE: Self = Self { shape: Shape { width: 0, height: 0 }, bin: 1, greys: Vec::new() };

    /// A picture with no side longer than `max_size`.
    pub fn of(image: &FloatImage, max_size: usize) -> Self {
        Self::from_bins(image.shape, max_size, |bin| binned(image.pixels(), image.shape.width, bin))
    }

    /// The same of stored samples, which are converted a band at a time.
    pub fn of_raw(raw: &RawImage, max_size: usize) -> Self {
        let (width, sample_bytes, mut values) = (raw.shape.width, raw.encoding.sample.bytes(), Vec::new());
        Self::from_bins(raw.shape, max_size, |bin| {
            let means = raw.bytes.chunks(width * bin * sample_bytes).flat_map(|band| {
                values.resize(band.len() / sample_bytes, 0.0);
                raw.encoding.decode(band, &mut values);
                binned(&values, width, bin)
            });
            means.collect()
        })
    }

    /// `means` is given the side of a bin, and gives the mean of each.
    fn from_bins(
        Shape { width, height }: Shape,
        max_size: usize,
        means: impl FnOnce(usize) -> Vec<f32>,
    ) -> Self {
        let bin = width.max(height).div_ceil(max_size);
        let shape = Shape { width: width.div_ceil(bin), height: height.div_ceil(bin) };
        // Binning comes first, so that the stretch fits the noise that is left.
        let means = means(bin);
        Self { shape, bin, greys: DisplayStretch::fit(&means).apply(&means) }
    }

    pub fn store(&self, spool: &mut impl Write) -> io::Result<()> {
        spool.write_all(bytemuck::bytes_of(&[self.shape.width, self.shape.height, self.bin]))?;
        spool.write_all(&self.greys)
    }

    pub fn load(spool: &mut impl Read) -> io::Result<Self> {
        let mut header = [0usize; 3];
        spool.read_exact(bytemuck::bytes_of_mut(&mut header))?;
        let [width, height, bin] = header;
        let mut greys = vec![0; width * height];
        spool.read_exact(&mut greys)?;
        Ok(Self { shape: Shape { width, height }, bin, greys })
    }
}

/// The mean of what is not blank in each square of `bin` by `bin` pixels.
fn binned(pixels: &[f32], width: usize, bin: usize) -> Vec<f32> {
    let mut means = Vec::new();
    for band in pixels.chunks(width * bin) {
        let mut cells = vec![(0.0, 0.0); width.div_ceil(bin)];
        for row in band.chunks(width) {
            for ((sum, count), run) in cells.iter_mut().zip(row.chunks(bin)) {
                for value in run.iter().filter(|value| !value.is_nan()) {
                    (*sum, *count) = (*sum + value, *count + 1.0);
                }
            }
        }
        means.extend(cells.iter().map(|(sum, count)| sum / count));
    }
    means
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn binning_keeps_the_edges_and_leaves_out_blanks() {
        let pixels = [1.0, 2.0, 5.0, 3.0, f32::NAN, 7.0, 8.0, 10.0, 4.0];
        assert_eq!(binned(&pixels, 3, 2), [2.0, 6.0, 9.0, 4.0]);
    }
}
