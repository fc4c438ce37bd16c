//! File formats: bytes in, values out.
//!
//! A format is a file that implements [`FrameReader`], with a line in [`open_by_signature`] and its
//! extensions in [`EXTENSIONS`].

pub mod fits;
pub mod graph;
mod jpeg;
pub mod npy;
pub mod picture;
pub mod png;
mod raster;
pub mod ser;
mod still;
pub mod stretch;
pub mod tiff;
pub mod time;
pub mod video;

#[cfg(test)]
pub(crate) mod fixtures;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};

use self::fits::Hdu;
use self::ser::ByteOrder;
use self::time::ExposureTiming;
use crate::core::buffer::BufferPool;
use crate::core::frame::{MAX_PIXELS, RawImage, Shape};
use crate::core::wcs::Wcs;

/// The formats, as messages list them.
pub const FORMATS: &str = "FITS, TIFF, SER, NumPy, PNG, JPEG or video";

/// The endings, in any letter case, that mark a file among others as an image.
const EXTENSIONS: &[(FormatFidelity, &[&str])] = &[
    (FormatFidelity::Raw, &[".fits", ".fit", ".fts", ".fits.gz", ".fit.gz", ".fts.gz"]),
    (FormatFidelity::Raw, &[".fits.fz", ".fit.fz", ".fts.fz", ".fz"]),
    (FormatFidelity::Raw, &[".tif", ".tiff", ".ser", ".npy"]),
    (FormatFidelity::Video, video::EXTENSIONS),
    (FormatFidelity::Picture, &[".png"]),
    (FormatFidelity::Lossy, &[".jpg", ".jpeg"]),
];

/// No deflate stream grows by more than this factor, so a file's length bounds what it can hold.
const MAX_DEFLATE_RATIO: u64 = 1032;

/// How much of what the camera measured a format keeps, in rising order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FormatFidelity {
    /// Usual for time-lapses of the frames beside it.
    Video,
    /// Usual for thumbnails.
    Lossy,
    /// Usual for previews.
    Picture,
    /// Made for measurements.
    Raw,
}

/// What the user says about how to read files. Whatever is `None` is left to the file.
#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    /// The FITS unit that holds the image.
    pub hdu: Option<Hdu>,
    /// Whether three FITS planes are the colours of one frame.
    pub rgb: Option<bool>,
    /// The FITS card that holds the time.
    pub time_keyword: Option<String>,
    /// Of 16-bit SER samples.
    pub ser_byte_order: Option<ByteOrder>,
    /// Bits in a SER sample.
    pub ser_depth: Option<u8>,
}

/// What a file says about one of its frames.
#[derive(Clone, Debug, Default)]
pub struct FrameMetadata {
    /// When it was taken.
    pub timing: ExposureTiming,
    /// Whether it maps pixels to right ascension and declination.
    pub has_wcs: bool,
    /// That map, or why it can't be used.
    pub wcs: Option<Result<Arc<Wcs>, String>>,
    /// The FITS cards that still hold for a processed copy, in strictly standard form.
    pub cards: Vec<[u8; 80]>,
}

/// What a file says that the telescope was looking at.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pointing {
    /// Right ascension and declination, in degrees.
    pub position: Option<[f64; 2]>,
    /// Degrees along the frame's shorter side.
    pub width: Option<f64>,
    /// The target's name.
    pub object: Option<String>,
    /// The filter's.
    pub filter: Option<String>,
}

impl Pointing {
    /// The position that capture programs write when they know none.
    pub const UNSET: [f64; 2] = [0.0, 0.0];
}

/// One frame of a file.
pub struct DecodedFrame {
    /// What is known of it, even when its pixels are lost.
    pub metadata: FrameMetadata,
    /// Its pixels, or why they can't be read.
    pub image: Result<RawImage>,
}

impl DecodedFrame {
    /// A frame of which nothing is known but why it can't be read.
    pub fn unreadable(cause: anyhow::Error) -> Self {
        Self { metadata: FrameMetadata::default(), image: Err(cause) }
    }
}

/// Decodes the frames of one file, front to back.
trait FrameReader {
    /// The format's name.
    fn format(&self) -> &'static str;

    /// How many frames the file claims to hold; `None` if only reading them all would tell.
    fn frames(&self) -> Option<u64>;

    /// About how many frames there are, for showing progress.
    fn expected_frames(&self) -> Option<u64> {
        self.frames()
    }

    /// Whether the file holds darks, flats or biases, if it says.
    fn is_calibration(&self) -> Option<bool> {
        None
    }

    /// Whether its pixels lie under a 2x2 pattern of colour filters.
    fn is_mosaic(&self) -> bool {
        false
    }

    /// What the telescope was looking at.
    fn pointing(&self) -> Pointing {
        Pointing::default()
    }

    /// The next frame, with its pixels in a buffer from `pool`.
    fn next_frame(&mut self, pool: &BufferPool) -> Option<DecodedFrame>;
}

/// How far a reader has got with a file's frames.
#[derive(Default)]
struct FrameCursor(u64);

impl FrameCursor {
    /// The position of the next of so many `frames`.
    fn advance(&mut self, frames: u64) -> Option<u64> {
        let position = self.0;
        (position < frames).then(|| self.0 += 1).map(|()| position)
    }

    /// Nothing follows the place where a file breaks off.
    fn break_off(&mut self) {
        self.0 = u64::MAX;
    }
}

/// An open file of any supported format.
pub struct ImageFile {
    reader: Box<dyn FrameReader>,
    panicked: bool,
}

impl ImageFile {
    /// Opens a file and reads its header. Its first bytes decide the format, whatever its name.
    pub fn open(path: &Path, options: &ReadOptions) -> Result<Self> {
        // Opening a FIFO would wait for a writer, perhaps for ever.
        let status = fs::metadata(path)?;
        ensure!(status.is_file(), "not a regular file");
        ensure!(status.len() > 0, "the file is empty");
        let file = File::open(path)?;
        let reader = catch_panic(|| open_by_signature(path, file, status.len(), options))??;
        Ok(Self { reader, panicked: false })
    }

    /// The format's name.
    pub fn format(&self) -> &'static str {
        self.reader.format()
    }

    /// How many frames the file claims to hold, if it says. A damaged one may deliver fewer.
    pub fn frames(&self) -> Option<u64> {
        self.reader.frames()
    }

    /// About how many frames there are, for showing progress.
    pub fn expected_frames(&self) -> Option<u64> {
        self.reader.expected_frames()
    }

    /// Whether the file holds darks, flats or biases, if it says.
    pub fn is_calibration(&self) -> Option<bool> {
        self.reader.is_calibration()
    }

    /// Whether its pixels lie under a 2x2 pattern of colour filters.
    pub fn is_mosaic(&self) -> bool {
        self.reader.is_mosaic()
    }

    /// What the telescope was looking at, as far as the file says.
    pub fn pointing(&self) -> Pointing {
        self.reader.pointing()
    }

    /// The next frame, with its pixels in a buffer from `pool`. The first call always gives one.
    pub fn next_frame(&mut self, pool: &BufferPool) -> Option<DecodedFrame> {
        if self.panicked {
            return None;
        }
        catch_panic(|| self.reader.next_frame(pool)).unwrap_or_else(|cause| {
            self.panicked = true;
            Some(DecodedFrame::unreadable(cause))
        })
    }
}

/// A file's name without its image extension and the grade of that, or `None` if it has no such extension.
pub fn split_image_name(name: &str) -> Option<(&str, FormatFidelity)> {
    let stem = |extension: &&str| {
        let (stem, ending) = name.split_at_checked(name.len().checked_sub(extension.len())?)?;
        ending.eq_ignore_ascii_case(extension).then_some(stem)
    };
    EXTENSIONS.iter().find_map(|&(grade, extensions)| Some((extensions.iter().find_map(stem)?, grade)))
}

/// Whether a word, such as `DARK`, `flats` or `MasterBias`, names a kind of calibration frame.
pub fn names_calibration(word: &str) -> bool {
    const KINDS: [&str; 9] =
        ["dark", "bias", "zero", "offset", "flat", "flatfield", "skyflat", "domeflat", "darkflat"];
    let word = word.to_ascii_lowercase();
    let word = word.trim_start_matches("master");
    KINDS.iter().any(|kind| matches!(word.strip_prefix(kind), Some("" | "s" | "es" | "dark" | "frame")))
}

fn open_by_signature(
    path: &Path,
    mut file: File,
    length: u64,
    options: &ReadOptions,
) -> Result<Box<dyn FrameReader>> {
    let mut signature = Vec::with_capacity(8);
    (&file).take(8).read_to_end(&mut signature)?;
    file.rewind()?;
    let is_named_as_video =
        matches!(split_image_name(&path.to_string_lossy()), Some((_, FormatFidelity::Video)));
    Ok(match signature[..] {
        [b'S', b'I', b'M', b'P', b'L', b'E', ..] => Box::new(fits::FitsReader::plain(file, length, options)?),
        [0x1f, 0x8b, ..] => Box::new(fits::FitsReader::gzipped(file, length, options)?),
        [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => {
            Box::new(tiff::TiffReader::open(file, length)?)
        }
        [0x89, b'P', b'N', b'G', ..] => Box::new(png::open(file, length)?),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Box::new(npy::NpyReader::open(file, length)?),
        // Motion JPEG starts in the same way.
        [0xff, 0xd8, 0xff, ..] if !is_named_as_video => Box::new(jpeg::open(file, length)?),
        [b'L', b'U', b'C', b'A', b'M', ..] => Box::new(ser::SerReader::open(file, length, options)?),
        _ if is_named_as_video || video::has_signature(&signature) => video::open(file)?,
        // Some programs put their own name in place of SER's signature.
        _ if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("ser")) => {
            Box::new(ser::SerReader::open(file, length, options)?)
        }
        // FFmpeg knows many more containers.
        _ => video::open(file).map_err(|_| anyhow!("not a {FORMATS} file"))?,
    })
}

/// Keeps a decoder's panic on a damaged file from ending the run.
fn catch_panic<T>(decode: impl FnOnce() -> T) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(decode)).map_err(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str);
        let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no reason given");
        anyhow!("the decoder failed: {message}")
    })
}

/// The size that a header claims, if a frame may have it.
fn checked_shape(width: u64, height: u64) -> Result<Shape> {
    let pixels = width.saturating_mul(height);
    ensure!(pixels > 0, "the image has no pixels");
    ensure!(
        pixels <= MAX_PIXELS as u64,
        "the header claims {width}x{height} pixels, and the limit is {MAX_PIXELS} pixels"
    );
    Ok(Shape { width: width as usize, height: height as usize })
}

/// Refuses a frame of `needed` bytes from a file that has room for only `capacity`.
fn ensure_room(shape: Shape, needed: u64, capacity: u64) -> Result<()> {
    ensure!(needed <= capacity, "truncated: the file is too short for a frame of {shape} pixels");
    Ok(())
}
