//! The `frames` sink: one image file for each processed frame.

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fs, iter};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sink::{SharedFolder, Sink, SinkKind, SinkNeeds, SinkOptions, SinkRole};
use crate::core::files::{cannot_write, partial_of};
use crate::core::frame::{FloatImage, FrameOrigin, FrameRecord};
use crate::formats::picture::{DisplayStretch, write_png};
use crate::formats::{fits, npy, tiff};

/// The subfolder for the images.
pub const FRAMES_FOLDER: &str = "frames";
/// Each thread holds one image, and more would only wait for the disk.
const MAX_THREADS: usize = 4;
const STOPPED: &str = "a thread that writes images has stopped";

pub const KIND: SinkKind = SinkKind {
    name: "frames",
    role: SinkRole::QueuedImages,
    files: |_| Vec::new(),
    open: |spec, folder, _| Ok(Box::new(FramesSink::start(folder, spec.options().cloned().collect())?)),
    is_part: |_| false,
};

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

impl SinkOptions for Config {
    fn needs(&self) -> SinkNeeds {
        SinkNeeds { images: true, ..SinkNeeds::default() }
    }

    fn may_repeat(&self) -> bool {
        true
    }
}

/// Threads that write each frame in every format that the pipeline asks for.
struct FramesSink {
    folder: SharedFolder,
    configs: Vec<Config>,
    /// `None` if there are no threads, or they have been told to end.
    queue: Option<Sender<(FrameOrigin, Arc<FloatImage>)>>,
    /// For each frame, the bytes that were written.
    results: Receiver<Result<u64>>,
    /// Frames whose results have not been taken.
    pending: usize,
    threads: Vec<JoinHandle<()>>,
}

impl FramesSink {
    fn start(folder: &SharedFolder, configs: Vec<Config>) -> Result<Self> {
        let (queue, jobs) = crossbeam_channel::bounded::<(FrameOrigin, Arc<FloatImage>)>(1);
        let (answer, results) = crossbeam_channel::unbounded();
        let (all, path) = (configs.clone(), folder.path().join(FRAMES_FOLDER));
        let work = move || {
            for (origin, image) in jobs {
                let _ = answer.send(all.iter().map(|config| write(&path, config, &origin, &image)).sum());
            }
        };
        let queue = (!configs.is_empty()).then_some(queue);
        let count = queue.as_ref().map_or(0, |_| thread::available_parallelism().map_or(1, NonZero::get));
        let spawn = |work| thread::Builder::new().name("image writer".to_owned()).spawn(work);
        let threads = iter::repeat_n(work, count.min(MAX_THREADS)).map(spawn);
        let threads = threads.collect::<Result<_, _>>().context("can't start a thread")?;
        Ok(Self { folder: folder.clone(), configs, queue, results, pending: 0, threads })
    }
}

impl Sink for FramesSink {
    /// Waits while every thread is busy.
    fn write_frame(&mut self, record: &FrameRecord, _: &dyn Fn() -> bool) -> Result<()> {
        let (Some(queue), Some(image)) = (&self.queue, &record.image) else { return Ok(()) };
        for config in &self.configs {
            self.folder.claim(&format!("{FRAMES_FOLDER}/{}", file_name(config, &record.origin)))?;
        }
        queue.send((record.origin.clone(), Arc::clone(image))).ok().context(STOPPED)?;
        self.pending += 1;
        Ok(())
    }

    fn next_written(&mut self, wait: bool) -> Option<Result<u64>> {
        let result = match wait && self.pending > 0 {
            true => self.results.recv().context(STOPPED).flatten(),
            false => self.results.try_recv().ok()?,
        };
        self.pending -= 1;
        Some(result)
    }
}

impl Drop for FramesSink {
    fn drop(&mut self) {
        self.queue = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn file_name(config: &Config, origin: &FrameOrigin) -> String {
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
fn write(folder: &Path, config: &Config, origin: &FrameOrigin, image: &FloatImage) -> Result<u64> {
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
        ImageFormat::Png => write_png(path, image.shape, &DisplayStretch::fit(pixels).apply(pixels)),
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
        let origin = FrameOrigin { name: "sky.1".into(), ..FrameOrigin::default() };
        write(folder, &Config { format }, &origin, &image)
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
