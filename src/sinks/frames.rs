//! The `frames` sink: one image file for each processed frame.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::core::frame::{FloatImage, FrameOrigin};
use crate::formats::stretch::DisplayStretch;
use crate::formats::{fits, npy, png, tiff};
use crate::store::folder::{cannot_write, partial_of};

/// Writes the last image stage's output to `frames/`, with each file named after its input.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// `fits`, `tiff` and `npy` hold 32-bit floats, `fits` with the input's header; `png` is stretched to 8 bits.
    pub format: ImageFormat,
}

/// The kind of file to write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ImageFormat {
    /// 32-bit floats, with the input's header cards.
    #[default]
    Fits,
    /// 32-bit floats.
    Tiff,
    /// 32-bit floats, as a NumPy array.
    Npy,
    /// 8-bit greys, stretched for viewing.
    Png,
}

/// What the file of a frame is called.
pub fn file_name(config: &Config, origin: &FrameOrigin) -> String {
    let extension = match config.format {
        ImageFormat::Fits => "fits",
        ImageFormat::Tiff => "tiff",
        ImageFormat::Npy => "npy",
        ImageFormat::Png => "png",
    };
    format!("{}.{extension}", origin.name)
}

/// Writes a frame into `folder`, creating that if need be. The file appears whole or not at all.
/// Returns its size.
pub fn write(folder: &Path, config: &Config, origin: &FrameOrigin, image: &FloatImage) -> Result<u64> {
    fs::create_dir_all(folder).with_context(|| format!("can't create {}", folder.display()))?;
    let path = folder.join(file_name(config, origin));
    let partial = partial_of(&path);
    let result =
        encode(&partial, config.format, origin, image).and_then(|()| Ok(fs::rename(&partial, &path)?));
    if result.is_err() {
        // The first error is the one to report.
        let _ = fs::remove_file(&partial);
    }
    result.and_then(|()| Ok(path.metadata()?.len())).with_context(|| cannot_write(&path))
}

fn encode(path: &Path, format: ImageFormat, origin: &FrameOrigin, image: &FloatImage) -> Result<()> {
    let pixels = image.pixels();
    match format {
        ImageFormat::Fits => fits::write_f32(path, image.shape, pixels, origin),
        ImageFormat::Tiff => tiff::write_f32(path, image.shape, pixels),
        ImageFormat::Npy => npy::write_f32(path, image.shape, pixels),
        ImageFormat::Png => png::write_grey(path, image.shape, &DisplayStretch::fit(pixels).apply(pixels)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::buffer::BufferPool;
    use crate::core::frame::Shape;
    use crate::formats::fixtures::{assert_same, only_frame};

    const PIXELS: [f32; 6] = [0.0, 0.0, 0.0, 0.25, f32::NAN, 1.25];

    fn write_into(folder: &Path, format: ImageFormat) -> Result<u64> {
        let mut bytes = BufferPool::on_heap().take(size_of_val(&PIXELS)).unwrap();
        bytes.copy_from_slice(bytemuck::cast_slice(&PIXELS));
        let image = FloatImage { shape: Shape { width: 3, height: 2 }, bytes };
        write(
            folder,
            &Config { format },
            &FrameOrigin { name: "sky.1".into(), ..FrameOrigin::default() },
            &image,
        )
    }

    #[test]
    fn every_format_reads_back() {
        for (format, name, expected) in [
            (ImageFormat::Fits, "sky.1.fits", PIXELS),
            (ImageFormat::Tiff, "sky.1.tiff", PIXELS),
            (ImageFormat::Npy, "sky.1.npy", PIXELS),
            (ImageFormat::Png, "sky.1.png", [0.0, 0.0, 0.0, 51.0, 0.0, 255.0]),
        ] {
            let output = tempfile::tempdir().unwrap();
            let folder = output.path().join("frames");
            write_into(&folder, format).unwrap();
            assert_same(&only_frame(&fs::read(folder.join(name)).unwrap()), &expected);
            assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
        }
    }

    #[test]
    fn a_failure_names_the_file_and_leaves_nothing_behind() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("sky.1.fits")).unwrap();
        let error = write_into(folder.path(), ImageFormat::Fits).unwrap_err();
        assert!(error.to_string().contains("sky.1.fits"), "{error}");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
