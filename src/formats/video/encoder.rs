//! Writes an MP4 file that common players can show.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use ffmpeg_next::format::Pixel;
use ffmpeg_next::format::context::{Output, StreamIo};
use ffmpeg_next::{Error, Packet, Rational, codec, encoder, format, frame};

use super::library::ensure_available;
use crate::core::frame::Shape;

/// An encoder's name and options.
type EncoderOptions = (&'static str, &'static [(&'static str, &'static str)]);

/// H.264, or else MPEG-4, which every FFmpeg has. The count of threads is fixed since the bytes depend on it.
const ENCODERS: &[EncoderOptions] = &[
    ("libx264", &[("preset", "veryfast"), ("crf", "23"), ("threads", "4")]),
    ("mpeg4", &[("qmin", "4"), ("qmax", "4"), ("threads", "1")]),
];

/// A movie that is being written. It is whole only after [`VideoEncoder::finish`].
pub struct VideoEncoder {
    output: Output,
    encoder: encoder::Video,
    /// Seconds per frame.
    period: Rational,
    frames: i64,
}

impl VideoEncoder {
    /// Starts a movie in an empty file. Both sides of `shape` must be even.
    pub fn create(file: File, shape: Shape, frames_per_second: u16) -> Result<Self> {
        Self::with_first_of(ENCODERS, file, shape, frames_per_second)
    }

    fn with_first_of(
        encoders: &[EncoderOptions],
        file: File,
        shape: Shape,
        frames_per_second: u16,
    ) -> Result<Self> {
        ensure_available()?;
        let period = Rational(1, frames_per_second.into());
        let encoder = (encoders.iter().find_map(|options| open(options, shape, period).ok()))
            .with_context(|| format!("this FFmpeg can't encode {shape} pixels as H.264 or MPEG-4"))?;
        let mut output = format::output_to_stream(StreamIo::from_write_seek(file)?, None, Some("mp4"))?;
        output.add_stream_with(&encoder)?.set_time_base(period);
        output.write_header()?;
        Ok(Self { output, encoder, period, frames: 0 })
    }

    /// Adds a frame, given as planes of Y, U and V in the limited range. U and V have half the size each way.
    pub fn write(&mut self, planes: [&[u8]; 3]) -> Result<()> {
        // A new one each time, as the encoder may still hold the last.
        let mut picture = frame::Video::new(Pixel::YUV420P, self.encoder.width(), self.encoder.height());
        ensure!(picture.planes() == planes.len(), "can't allocate a frame of the movie");
        for (index, plane) in planes.into_iter().enumerate() {
            let (width, stride) = (picture.plane_width(index) as usize, picture.stride(index));
            for (padded, row) in picture.data_mut(index).chunks_mut(stride).zip(plane.chunks_exact(width)) {
                padded[..width].copy_from_slice(row);
            }
        }
        picture.set_pts(Some(self.frames));
        self.frames += 1;
        self.encoder.send_frame(&picture)?;
        self.store_packets()
    }

    /// Writes the frames that the encoder held back, and the file's index.
    pub fn finish(mut self) -> Result<()> {
        self.encoder.send_eof()?;
        self.store_packets()?;
        Ok(self.output.write_trailer()?)
    }

    fn store_packets(&mut self) -> Result<()> {
        let tick = self.output.stream(0).context("the movie has no stream")?.time_base();
        loop {
            let mut packet = Packet::empty();
            match self.encoder.receive_packet(&mut packet) {
                Err(Error::Eof | Error::Other { errno: ffmpeg_next::error::EAGAIN }) => return Ok(()),
                result => result?,
            }
            // Without a duration, players drop the last frame.
            packet.set_duration(1);
            packet.rescale_ts(self.period, tick);
            packet.write(&mut self.output)?;
        }
    }
}

fn open((name, options): &EncoderOptions, shape: Shape, period: Rational) -> Result<encoder::Video, Error> {
    let codec = encoder::find_by_name(name).ok_or(Error::EncoderNotFound)?;
    let mut encoder = codec::Context::new_with_codec(codec).encoder().video()?;
    encoder.set_width(shape.width as u32);
    encoder.set_height(shape.height as u32);
    encoder.set_format(Pixel::YUV420P);
    encoder.set_time_base(period);
    encoder.set_frame_rate(Some(period.invert()));
    encoder.set_flags(codec::Flags::GLOBAL_HEADER);
    encoder.open_with(options.iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::buffer::BufferPool;
    use crate::formats::video::reader;

    #[test]
    fn mpeg4_stands_in_for_an_encoder_that_is_missing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (encoders, shape) = ([("missing", &[][..]), ENCODERS[1]], Shape { width: 18, height: 16 });
        let mut encoder = VideoEncoder::with_first_of(&encoders, file.reopen().unwrap(), shape, 5).unwrap();
        let greys = [40, 120, 200];
        for grey in greys {
            encoder.write([&[grey; 18 * 16], &[128; 9 * 8], &[128; 9 * 8]]).unwrap();
        }
        encoder.finish().unwrap();
        let mut reader = reader::open(file.reopen().unwrap()).unwrap();
        let frames: Vec<_> = std::iter::from_fn(|| reader.next_frame(&BufferPool::on_heap())).collect();
        assert_eq!(frames.len(), greys.len());
        for (number, (frame, grey)) in (0..).zip(frames.into_iter().zip(greys)) {
            assert!((frame.metadata.timing.elapsed.unwrap() - f64::from(number) / 5.0).abs() < 1e-9);
            assert!(frame.image.unwrap().bytes.iter().all(|sample| sample.abs_diff(grey) <= 2));
        }
    }
}
