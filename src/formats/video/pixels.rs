//! One brightness per pixel from a decoded picture, in the units that it was stored in.

use anyhow::{Context, Result, ensure};
use ffmpeg_next::ffi::{self, AVPixFmtDescriptor};
use ffmpeg_next::format::Pixel;
use ffmpeg_next::frame;

use crate::core::buffer::BufferPool;
use crate::core::frame::RawImage;
use crate::formats::raster::{NumberType, RasterLayout};
use crate::formats::reader::checked_shape;

/// The luma of a YUV or grey picture, or the mean of red, green and blue.
pub fn brightness(picture: &frame::Video, pool: &BufferPool) -> Result<RawImage> {
    let shape = checked_shape(picture.width().into(), picture.height().into())?;
    let samples = VideoSamples::of(picture)?;
    let load = |channels, number, fill: &dyn Fn(&mut [u8])| {
        RasterLayout { shape, number, channels, planar: true }.load(pool, |bytes| {
            fill(bytes);
            Ok(())
        })
    };
    if samples.has(ffi::AV_PIX_FMT_FLAG_PAL as u64) {
        load(1, NumberType::F32, &|bytes| samples.apply_palette(bytemuck::cast_slice_mut(bytes)))
    } else if samples.has(ffi::AV_PIX_FMT_FLAG_RGB as u64) {
        load(3, NumberType::U16, &|bytes| samples.copy_colours(bytemuck::cast_slice_mut(bytes)))
    } else if samples.depth(0) <= 8 {
        load(1, NumberType::U8, &|bytes| samples.copy_bytes(bytes))
    } else {
        load(1, NumberType::U16, &|bytes| samples.copy(0, bytemuck::cast_slice_mut(bytes)))
    }
}

/// The grey format that is laid out as this one is, if this is a Bayer mosaic.
pub fn mosaic_as_grey(format: Pixel) -> Option<Pixel> {
    let name = format.descriptor()?.name().strip_prefix("bayer_")?;
    let deep = [("16le", Pixel::GRAY16LE), ("16be", Pixel::GRAY16BE)];
    Some(deep.iter().find(|(ending, _)| name.ends_with(ending)).map_or(Pixel::GRAY8, |&(_, grey)| grey))
}

/// A picture in main memory, with integers of up to 16 bits that lie as `layout` says.
struct VideoSamples<'a> {
    picture: &'a ffi::AVFrame,
    layout: &'static AVPixFmtDescriptor,
    width: usize,
}

impl<'a> VideoSamples<'a> {
    fn of(picture: &'a frame::Video) -> Result<Self> {
        let format = mosaic_as_grey(picture.format()).unwrap_or(picture.format());
        let descriptor = format.descriptor().context("the video has no pixel format")?;
        let width = picture.width() as usize;
        // SAFETY: a `Video` owns a valid frame, and descriptors are statics of FFmpeg's.
        let samples = unsafe { Self { picture: &*picture.as_ptr(), layout: &*descriptor.as_ptr(), width } };
        let is_unsupported = samples.has((ffi::AV_PIX_FMT_FLAG_FLOAT | ffi::AV_PIX_FMT_FLAG_HWACCEL) as u64);
        ensure!(
            !is_unsupported && samples.depth(0) <= 16,
            "the video's pixel format {} is not supported",
            descriptor.name()
        );
        Ok(samples)
    }

    fn has(&self, flags: u64) -> bool {
        self.layout.flags & flags != 0
    }

    /// A channel's depth in bits.
    fn depth(&self, channel: usize) -> i32 {
        self.layout.comp[channel].depth
    }

    fn copy(&self, channel: usize, plane: &mut [u16]) {
        self.rows(plane).for_each(|(y, row)| self.read_row(channel, y, row));
    }

    /// Red, green and blue, one plane after another.
    fn copy_colours(&self, planes: &mut [u16]) {
        let deepest = self.depth(0).max(self.depth(1));
        for (channel, plane) in planes.chunks_exact_mut(planes.len() / 3).enumerate() {
            self.copy(channel, plane);
            // RGB565 and the like give green more bits.
            let shift = (deepest - self.depth(channel)).max(0);
            plane.iter_mut().for_each(|sample| *sample <<= shift);
        }
    }

    fn copy_bytes(&self, plane: &mut [u8]) {
        let luma = self.layout.comp[0];
        if (luma.plane, luma.step, luma.offset, luma.depth) != (0, 1, 0, 8) {
            return self.convert(plane, |sample| sample as u8);
        }
        for (y, row) in self.rows(plane) {
            // SAFETY: `y` is a row of the picture, whose first plane has `width` bytes every `linesize`.
            row.copy_from_slice(unsafe {
                let start = self.picture.data[0].offset(y as isize * self.picture.linesize[0] as isize);
                std::slice::from_raw_parts(start, self.width)
            });
        }
    }

    fn apply_palette(&self, plane: &mut [f32]) {
        // SAFETY: the second plane of a picture with a palette is 256 words of ARGB.
        let palette = unsafe { self.picture.data[1].cast::<[u32; 256]>().read_unaligned() };
        let greys =
            palette.map(|argb| argb.to_be_bytes()[1..].iter().copied().map(f32::from).sum::<f32>() / 3.0);
        self.convert(plane, |index| greys[usize::from(index as u8)]);
    }

    fn convert<T>(&self, plane: &mut [T], convert: impl Fn(u16) -> T) {
        let mut samples = vec![0; self.width];
        for (y, row) in self.rows(plane) {
            self.read_row(0, y, &mut samples);
            row.iter_mut().zip(&samples).for_each(|(value, &sample)| *value = convert(sample));
        }
    }

    /// The rows of `plane`, each with its number in the picture.
    fn rows<'p, T>(&self, plane: &'p mut [T]) -> impl Iterator<Item = (i32, &'p mut [T])> + use<'p, T> {
        (0..self.picture.height).zip(plane.chunks_exact_mut(self.width))
    }

    fn read_row(&self, channel: usize, y: i32, row: &mut [u16]) {
        let (mut data, strides) = (self.picture.data.map(<*mut u8>::cast_const), self.picture.linesize);
        // SAFETY: `y` comes from `rows` and `row` is `width` long. Only luma and RGB channels are asked
        // for, and those have a sample for every pixel.
        unsafe {
            ffi::av_read_image_line(
                row.as_mut_ptr(),
                data.as_mut_ptr(),
                strides.as_ptr(),
                self.layout,
                0,
                y,
                channel as i32,
                row.len() as i32,
                0,
            );
        }
    }
}
