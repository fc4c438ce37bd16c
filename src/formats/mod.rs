//! File formats: bytes in, values out.
//!
//! An image format is a module that implements [`FrameReader`], with a line in [`open_by_signature`] and
//! its extensions in [`EXTENSIONS`].

mod ff;
pub mod fits;
pub mod graph;
mod kind;
pub mod npy;
pub mod picture;
mod raster;
mod reader;
mod ser;
mod still;
pub mod tiff;
pub mod time;
#[cfg_attr(not(feature = "video"), path = "no_video.rs")]
pub mod video;
mod xisf;

#[cfg(test)]
pub(crate) mod fixtures;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Deref;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};

pub use self::ff::FfName;
use self::ff::{FfHeader, FfReader};
pub use self::kind::{FrameKind, is_calibration_word};
use self::reader::FrameReader;
pub use self::reader::{ByteOrder, DecodedFrame, FrameMetadata, Hdu, Pointing, ReadOptions};
use crate::core::buffer::BufferPool;
use crate::core::input_file::open_regular;

/// The formats, as messages list them.
pub const FORMATS: &str = "FITS, XISF, TIFF, SER, NumPy, PNG, JPEG or video";

/// The extensions, in any letter case, that mark a file in a folder as an image.
const EXTENSIONS: &[(FormatFidelity, &[&str])] = &[
    (FormatFidelity::Raw, FITS_EXTENSIONS),
    (FormatFidelity::Raw, &[".xisf", ".tif", ".tiff", ".ser", ".npy"]),
    (FormatFidelity::Video, VIDEO_EXTENSIONS),
    (FormatFidelity::Picture, &[".png"]),
    (FormatFidelity::Lossy, &[".jpg", ".jpeg"]),
];

const FITS_EXTENSIONS: &[&str] =
    &[".fits", ".fit", ".fts", ".fits.gz", ".fit.gz", ".fts.gz", ".fits.fz", ".fit.fz", ".fts.fz", ".fz"];

/// Only with the name of an FF file, since stations keep other things under it too.
const FF_BIN_EXTENSION: &str = ".bin";

const VIDEO_EXTENSIONS: &[&str] = &[
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".flv",
    ".y4m", ".h264", ".264", ".h265", ".hevc", ".mjpeg", ".mjpg",
];

/// How much of what the camera measured a format keeps, in rising order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FormatFidelity {
    /// Usual for time-lapses of the frames beside it.
    Video,
    /// Usual for thumbnails.
    Lossy,
    /// Usual for previews.
    Picture,
    /// A meteor station's FF file, which lies among many plots and thumbnails.
    Packed,
    /// Made for measurements.
    Raw,
}

/// An open file of any supported format. It dereferences to its reader, for what the header says.
pub struct ImageFile {
    reader: Box<dyn FrameReader>,
    panicked: bool,
}

impl ImageFile {
    /// Opens a file and reads its header. Its first bytes decide the format, whatever its name.
    pub fn open(path: &Path, options: &ReadOptions) -> Result<Self> {
        let file = open_regular(path)?;
        let length = file.metadata()?.len();
        ensure!(length > 0, "the file is empty");
        let reader = catch_panic(|| open_by_signature(path, file, length, options))??;
        Ok(Self { reader, panicked: false })
    }

    /// How many frames, from the first on, have all their bytes in the file; `None` if only decoding would tell.
    pub fn whole_frames(&mut self) -> Option<u64> {
        catch_panic(|| self.reader.whole_frames()).ok().flatten()
    }

    /// Passes over the first `count` frames of a file that was just opened, and decodes as few as it can.
    pub fn skip_frames(&mut self, count: u64) {
        if count == 0 {
            return;
        }
        let whole = self.whole_frames().unwrap_or(0).min(count);
        let passed = if self.reader.seek(whole) { whole } else { 0 };
        let pool = BufferPool::on_heap();
        (passed..count).map_while(|_| self.next_frame(&pool)).for_each(drop);
    }

    /// The next frame, with its pixels in a buffer from `pool`. Every file has a first one.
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

impl Deref for ImageFile {
    type Target = dyn FrameReader;

    fn deref(&self) -> &Self::Target {
        &*self.reader
    }
}

/// Reads the plate solution in a solved frame, or in the bare header that a solver leaves.
pub fn read_solution(path: &Path, options: &ReadOptions) -> Result<fits::SolutionFile> {
    xisf::read_solution(path, options)?.map_or_else(|| fits::SolutionFile::read(path, options), Ok)
}

/// A file's name without its image extension and the fidelity of that format, or `None` if it has no such extension.
pub fn split_image_name(name: &str) -> Option<(&str, FormatFidelity)> {
    let stem = |extension: &&str| {
        let (stem, ending) = name.split_at_checked(name.len().checked_sub(extension.len())?)?;
        ending.eq_ignore_ascii_case(extension).then_some(stem)
    };
    if FfName::of(name).is_some()
        && let Some(stem) = FITS_EXTENSIONS.iter().chain([&FF_BIN_EXTENSION]).find_map(stem)
    {
        return Some((stem, FormatFidelity::Packed));
    }
    EXTENSIONS.iter().find_map(|&(fidelity, extensions)| Some((extensions.iter().find_map(stem)?, fidelity)))
}

/// Whether a file's name ends as that of a FITS file.
pub fn is_named_as_fits(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    FITS_EXTENSIONS.iter().any(|extension| name.ends_with(extension))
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
    let name = path.to_string_lossy();
    let is_named_as_video = matches!(split_image_name(&name), Some((_, FormatFidelity::Video)));
    let has_extension =
        |wanted| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted));
    let ff = FfName::of(&name).map(|name| FfHeader::of_name(&name, !options.ignores_name));
    Ok(match signature[..] {
        [b'S', b'I', b'M', b'P', b'L', b'E', ..] | [0x1f, 0x8b, ..] => {
            let image = fits::FitsReader::open(file, length, signature[0] == 0x1f, options)?;
            if options.hdu.is_none() && image.starts_ff(ff.is_some()) {
                Box::new(image.into_ff(ff.unwrap_or_default())?)
            } else {
                Box::new(image)
            }
        }
        [0xff, 0xff, 0xff, 0xff, _, _, 0, 0] => {
            Box::new(FfReader::open_bin(file, length, ff.unwrap_or_default())?)
        }
        // The earlier form has no signature.
        _ if ff.is_some() && has_extension("bin") => {
            Box::new(FfReader::open_bin(file, length, ff.unwrap_or_default())?)
        }
        [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => {
            Box::new(tiff::TiffReader::open(file, length)?)
        }
        _ if signature == xisf::SIGNATURE => Box::new(xisf::XisfReader::open(file, length, options)?),
        [0x89, b'P', b'N', b'G', ..] => Box::new(still::open_png(file, length)?),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Box::new(npy::NpyReader::open(file, length)?),
        // Motion JPEG starts in the same way.
        [0xff, 0xd8, 0xff, ..] if !is_named_as_video => Box::new(still::open_jpeg(file, length)?),
        [b'L', b'U', b'C', b'A', b'M', ..] | [b'I', b'N', b'D', b'I', b'-', ..] => {
            Box::new(ser::SerReader::open(file, length, options)?)
        }
        _ if is_named_as_video || has_video_signature(&signature) => video::open(file)?,
        // Some programs put their own name in place of SER's signature.
        _ if has_extension("ser") => Box::new(ser::SerReader::open(file, length, options)?),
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

/// Whether a file's first bytes are those of a common video container.
fn has_video_signature(start: &[u8]) -> bool {
    matches!(
        start,
        [_, _, _, _, b'f', b't', b'y', b'p', ..]
            | [0x1a, 0x45, 0xdf, 0xa3, ..]
            | [b'R', b'I', b'F', b'F', ..]
    )
}
