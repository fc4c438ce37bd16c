//! FF files, into which meteor stations (RMS and CAMS) pack some seconds of video.
//!
//! They hold four images of 8 or 16 bits: each pixel's maximum, the frame of that maximum, the mean of the other frames, and
//! their standard deviation. So a frame is the mean, but for the pixels that were brightest in it. The deviation is
//! not read: RMS takes it about the truncated mean, which makes it follow the brightness more than the noise.

use std::fs::File;
use std::io::Read;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::raster::{NumberType, RasterLayout};
use super::reader::{DecodedFrame, FrameMetadata, FrameReader, Pointing, checked_shape, ensure_file_holds};
use super::time::{ExposureTiming, StatedTime, parse_timestamp};
use crate::core::buffer::BufferPool;
use crate::core::frame::{RawImage, SampleEncoding};
use crate::core::statistics::{quantile, sampled};

/// A frame's number is one byte. Files that state no count have this many.
const MAX_FRAMES: u64 = 256;
/// The noise is measured on about this many pixels.
const NOISE_SAMPLES: usize = 1 << 16;
/// In 256 frames of white noise, the patches around this share of the maxima stay below this many sigma.
const PATCH_QUANTILE: f64 = 0.99;
const PATCH_SIGMAS: f32 = 2.9;
/// The usual height of the maxima is above the median, since half of the frame may be a black landscape.
const EXCESS_QUANTILE: f64 = 0.8;
/// What opens the later form of a `.bin` file, where the earlier has its height.
const BIN_VERSION_MARK: u32 = u32::MAX;

const NO_RATE_DOUBT: &str =
    "the FF file states no frame rate, so only `source.interval` can time its later frames";

/// The maxima, their frames and the means.
type StoredImages = [RawImage; 3];

/// What the name of an FF file says, as in `FF_XX0001_20260301_211405_250_0000512` or `FF451_20260301_…`.
pub struct FfName<'a> {
    pub camera: &'a str,
    /// When its first frame began.
    pub start: Timestamp,
}

impl<'a> FfName<'a> {
    /// Reads a file's name, which may have folders before it and extensions after it.
    pub fn of(file: &'a str) -> Option<Self> {
        let stem = file.rsplit('/').next()?.strip_prefix("FF")?.split('.').next()?;
        let mut fields = stem.rsplitn(5, '_');
        let mut digits = |lengths: &[usize]| {
            let is_number = |field: &&str| field.bytes().all(|byte| byte.is_ascii_digit());
            fields.next().filter(|field| lengths.contains(&field.len())).filter(is_number)
        };
        let [_counter, fraction, clock, date] =
            [digits(&[7])?, digits(&[3, 6])?, digits(&[6])?, digits(&[8])?];
        let date = [&date[..4], &date[4..6], &date[6..]].join("-");
        let clock = [&clock[..2], &clock[2..4], &clock[4..]].join(":");
        let start = parse_timestamp(&format!("{date}T{clock}.{fraction}"))?;
        Some(Self { camera: fields.next()?.trim_start_matches('_'), start })
    }
}

/// What an FF file states, in either container.
#[derive(Default)]
pub(super) struct FfHeader {
    pub frames: Option<i64>,
    /// Frames per second.
    pub rate: Option<f64>,
    pub start: Option<StatedTime>,
    pub camera: Option<String>,
}

impl FfHeader {
    /// What the `name` says. Its time is left aside unless it `is_dated` by that.
    pub fn of_name(name: &FfName, is_dated: bool) -> Self {
        let start = is_dated.then(|| StatedTime::start(name.start, "the FF file's name"));
        Self { start, camera: Some(name.camera.into()), ..Self::default() }
    }
}

pub(super) struct FfReader {
    start: Option<StatedTime>,
    /// Seconds from each frame to the next, for which each is also exposed.
    interval: Option<f64>,
    camera: Option<String>,
    /// The first frame uses it up, so that opening a file costs only its header.
    read_images: Option<Box<dyn FnOnce() -> Result<StoredImages>>>,
    packed: Option<PackedFrames>,
    /// The positions of the frames still to be read.
    positions: Range<u64>,
}

impl FfReader {
    pub fn new(
        header: FfHeader,
        read_images: impl FnOnce() -> Result<StoredImages> + 'static,
    ) -> Result<Self> {
        // RMS writes -1 for what it does not know.
        let frames = header.frames.filter(|&frames| frames > 0).map_or(MAX_FRAMES, i64::cast_unsigned);
        ensure!(frames <= MAX_FRAMES, "the header claims {frames} frames, and an FF file holds {MAX_FRAMES}");
        Ok(Self {
            start: header.start,
            interval: header.rate.map(f64::recip).filter(|interval| interval.is_normal() && *interval > 0.0),
            camera: header.camera,
            read_images: Some(Box::new(read_images)),
            packed: None,
            positions: 0..frames,
        })
    }

    /// Opens the form of CAMS, a `.bin` file: little-endian words, and then the images.
    pub fn open_bin(mut file: File, length: u64, named: FfHeader) -> Result<Self> {
        let (height, width, frames, rate) = match read_words(&mut file)? {
            [BIN_VERSION_MARK, height, width, frames, _counter] => {
                let [_camera, _decimation, _interlacing, millihertz] = read_words(&mut file)?;
                (height, width, frames.cast_signed().into(), Some(f64::from(millihertz) / 1e3))
            }
            [height, width, frame_bits, _counter, _camera] => {
                (height, width, 2_i64.saturating_pow(frame_bits), None)
            }
        };
        let shape = checked_shape(width.into(), height.into())?;
        ensure_file_holds(shape, 3 * shape.pixels() as u64, length)?;
        let layout = RasterLayout { shape, number: NumberType::U8, channels: 1, planar: false };
        Self::new(FfHeader { frames: Some(frames), rate, ..named }, move || {
            let mut next = || {
                layout.load(&BufferPool::on_heap(), |bytes| {
                    file.read_exact(bytes).context("truncated: the file ends among the pixels")
                })
            };
            Ok([next()?, next()?, next()?])
        })
    }

    fn timing(&self, position: u64) -> ExposureTiming {
        ExposureTiming {
            stated: self.start.clone().filter(|_| position == 0),
            exposure: self.interval,
            elapsed: self.interval.map(|interval| interval * position as f64),
            doubts: Vec::from_iter(self.interval.is_none().then(|| NO_RATE_DOUBT.into())),
        }
    }
}

impl FrameReader for FfReader {
    fn format(&self) -> &'static str {
        "FF"
    }

    fn frames(&self) -> Option<u64> {
        Some(self.positions.end)
    }

    /// A camera that is fixed has one field.
    fn pointing(&self) -> Pointing {
        Pointing { object: self.camera.clone(), ..Pointing::default() }
    }

    fn first_timing(&self) -> ExposureTiming {
        self.timing(0)
    }

    fn next_frame(&mut self, pool: &BufferPool) -> Option<DecodedFrame> {
        let position = self.positions.next()?;
        let frames_to_middle = (self.positions.end - 1) as f64 / 2.0 - position as f64;
        let star_delay = frames_to_middle * self.interval.unwrap_or(0.0);
        let metadata = FrameMetadata { star_delay, ..FrameMetadata::with_timing(self.timing(position)) };
        if let Some(read_images) = self.read_images.take() {
            match read_images().and_then(|images| PackedFrames::new(images, self.positions.end)) {
                Ok(packed) => self.packed = Some(packed),
                Err(cause) => return Some(DecodedFrame { metadata, image: Err(cause) }),
            }
        }
        Some(DecodedFrame { metadata, image: self.packed.as_ref()?.frame(position as u8, pool) })
    }
}

fn read_words<const N: usize>(file: &mut File) -> Result<[u32; N]> {
    let mut words = [[0; 4]; N];
    file.read_exact(words.as_flattened_mut()).context("truncated: the file ends in the FF header")?;
    Ok(words.map(u32::from_le_bytes))
}

/// The images of a file, checked against each other.
struct PackedFrames {
    maximum: RawImage,
    frame_of_maximum: Vec<u8>,
    mean: RawImage,
    noise: f32,
}

impl PackedFrames {
    fn new(images: StoredImages, frames: u64) -> Result<Self> {
        let [maximum, frame_of_maximum, mean] = images;
        ensure!(
            [&frame_of_maximum, &mean].iter().all(|image| image.shape == maximum.shape),
            "the FF file's images differ in size"
        );
        ensure!(
            mean.encoding == maximum.encoding && mean.encoding.sample.bytes() <= 2,
            "the FF file's maximum and mean must both have 8 bits, or both 16"
        );
        let numbers = frame_of_maximum.values()?;
        let last = numbers.iter().copied().fold(0.0, f32::max);
        ensure!(last < frames as f32, "the FF file claims {frames} frames, but has pixels of frame {last}");
        let frame_of_maximum = numbers.into_iter().map(|number| number as u8).collect();
        let packed = Self { maximum, frame_of_maximum, mean, noise: 0.0 };
        Ok(Self { noise: packed.measure_noise(), ..packed })
    }

    fn frame(&self, position: u8, pool: &BufferPool) -> Result<RawImage> {
        let mut bytes = pool.take(self.mean.bytes.len())?;
        match self.mean.encoding.sample.bytes() {
            1 => self.unpack::<1>(position, &mut bytes),
            _ => self.unpack::<2>(position, &mut bytes),
        }
        let encoding = SampleEncoding { lost_noise: self.noise, ..self.mean.encoding };
        Ok(RawImage { shape: self.mean.shape, encoding, bytes })
    }

    /// Copies a frame's samples, of `N` bytes each.
    fn unpack<const N: usize>(&self, position: u8, bytes: &mut [u8]) {
        let [maxima, means] = [&self.maximum, &self.mean].map(|image| image.bytes.as_chunks::<N>().0);
        let stored = maxima.iter().zip(&self.frame_of_maximum).zip(means);
        for (pixel, ((&maximum, &frame), &mean)) in bytes.as_chunks_mut().0.iter_mut().zip(stored) {
            *pixel = if frame == position { maximum } else { mean };
        }
    }

    /// The noise of the video, which no frame shows: it is the mean in nearly every pixel.
    ///
    /// What is left of the noise are its peaks, and a camera's filters and codec make patches of those. So this is
    /// the white noise whose patches would be as bright. Where many are an object's light, single pixels limit it.
    fn measure_noise(&self) -> f32 {
        let sample = || sampled(0..self.frame_of_maximum.len(), NOISE_SAMPLES);
        let patch = quantile(sample().map(|pixel| self.patch_light(pixel)), PATCH_QUANTILE);
        let single = quantile(sample().map(|pixel| self.excess(pixel)), EXCESS_QUANTILE);
        patch.zip(single).map_or(0.0, |(patch, single)| single.min(patch / PATCH_SIGMAS))
    }

    fn excess(&self, pixel: usize) -> f32 {
        let [maximum, mean] = [&self.maximum, &self.mean].map(|RawImage { encoding, bytes, .. }| {
            let mut value = [0.0];
            encoding.decode(&bytes[pixel * encoding.sample.bytes()..], &mut value);
            value[0]
        });
        (maximum - mean).max(0.0)
    }

    /// The light around a pixel in the frame of its maximum, under a filter that leaves white noise as it is.
    fn patch_light(&self, pixel: usize) -> f32 {
        const TAPS: [(isize, f32); 3] = [(-1, 1.0), (0, 2.0), (1, 1.0)];
        const NORM: f32 = 6.0;
        let (frames, width) = (&self.frame_of_maximum, self.mean.shape.width.cast_signed());
        let taps =
            TAPS.iter().flat_map(|(dy, down)| TAPS.map(|(dx, across)| (dy * width + dx, down * across)));
        let light = taps.filter_map(|(offset, weight)| {
            let other = pixel.checked_add_signed(offset)?;
            (*frames.get(other)? == frames[pixel]).then(|| weight * self.excess(other))
        });
        light.sum::<f32>() / NORM
    }
}
