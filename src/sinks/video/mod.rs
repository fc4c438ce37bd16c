//! The `video` sink: a movie of the processed frames, with the tracks marked.
//!
//! A track closes long after its first frame has passed. So pictures and marks wait on disk, and are
//! put together when the run ends. A daemon never ends, and cuts its movie into parts.

mod canvas;
mod part;

use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::part::MoviePart;
use self::part::TrackMarker;
use crate::core::frame::{Detection, FrameRecord, Track, TrackPoint};
use crate::core::layout::ImageLayout;
use crate::formats::picture::GreyPicture;
use crate::store::folder::OutputFolder;

/// The movie's file, or that of its first part.
pub const NAME: &str = "movie.mp4";

/// Writes `movie.mp4`: the last image stage's output, stretched, with the tracks marked. Needs a build
/// with the `video` feature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Frames shown per second.
    #[schemars(range(min = 1, max = 240))]
    pub fps: u16,
    /// The longest side in pixels. Larger frames are binned by a whole factor to fit.
    #[schemars(range(min = 16, max = 4096))]
    pub max_size: u16,
}

impl Default for Config {
    fn default() -> Self {
        Self { fps: 10, max_size: 1280 }
    }
}

/// Whether a file that skysift wrote is a movie or a part of one.
pub fn is_movie(name: &str) -> bool {
    name.starts_with("movie") && name.ends_with(".mp4")
}

/// A movie in the making.
pub struct MovieSink {
    folder: OutputFolder,
    /// `None` if the pipeline has no such sink, though an earlier one may have left parts.
    config: Option<Config>,
    /// The part that grows.
    open: Option<MoviePart>,
    /// Parts that are cut off, oldest first.
    closed: Vec<MoviePart>,
    /// Works on the first of them.
    encoder: Option<JoinHandle<Result<u64>>>,
    /// Tracks are in the input's pixels, and pictures in the cropped and binned ones.
    layout: Option<ImageLayout>,
}

impl MovieSink {
    /// Goes on with the `parts` that `parts()` once gave.
    pub fn open(folder: &OutputFolder, config: Option<&Config>, parts: &[MoviePart]) -> Self {
        let mut closed: Vec<MoviePart> =
            parts.iter().filter(|part| part.is_on_disk(folder)).cloned().collect();
        let open = closed.pop_if(|last| !last.is_cut && Some(&last.config) == config);
        Self { folder: folder.clone(), config: config.cloned(), open, closed, encoder: None, layout: None }
    }

    pub fn wants_images(&self) -> bool {
        self.config.is_some()
    }

    /// What a checkpoint must hold.
    pub fn parts(&self) -> Vec<MoviePart> {
        self.closed.iter().chain(&self.open).cloned().collect()
    }

    /// Adds the next frame. One with no image stays black, so that the movie's frames keep their numbers.
    pub fn frame(&mut self, record: &FrameRecord) -> Result<()> {
        let Some(config) = &self.config else { return Ok(()) };
        // The movie's sides are rounded up to even numbers, which must not pass the limit.
        let max_size = usize::from(config.max_size) / 2 * 2;
        let picture =
            record.image.as_ref().map_or(GreyPicture::NONE, |image| GreyPicture::of(image, max_size));
        self.layout = record.layout.or(self.layout);
        let part = self.open.get_or_insert_with(|| MoviePart::new(config, record.origin.index));
        part.add_picture(&self.folder, record.origin.index, &picture)
    }

    pub fn track(&mut self, track: &Track) -> Result<()> {
        let Some(part) = &mut self.open else { return Ok(()) };
        let mark = |&TrackPoint { frame, detection, .. }: &TrackPoint| {
            let detection = self.layout.map_or(detection, |layout| in_working_pixels(detection, layout));
            TrackMarker { frame, track: track.id, detection }
        };
        part.add_marks(&self.folder, &Vec::from_iter(track.points.iter().map(mark)))
    }

    /// Cuts the open part off if it holds at least so many bytes.
    pub fn cut_at(&mut self, bytes: u64) -> Result<()> {
        if let Some(part) = self.open.as_mut().filter(|part| part.has_pictures() && part.bytes() >= bytes) {
            // Now, so that resuming from the next checkpoint does not remove the file.
            self.folder.claim(&part.name())?;
            part.is_cut = true;
            self.closed.extend(self.open.take());
        }
        Ok(())
    }

    /// Keeps the cut parts encoding in the background. Returns the size of one that is done.
    pub fn tend(&mut self) -> Result<u64> {
        let size = self
            .encoder
            .take_if(|encoder| encoder.is_finished())
            .map(|done| self.retire(done))
            .transpose()?;
        if let Some(part) = self.closed.first().filter(|_| self.encoder.is_none()).cloned() {
            let (folder, thread) = (self.folder.clone(), thread::Builder::new().name("movie".to_owned()));
            folder.claim(&part.name())?;
            self.encoder = Some(thread.spawn(move || part.encode(&folder)).context("can't start a thread")?);
        }
        Ok(size.unwrap_or(0))
    }

    /// Encodes all that is left. The open part stays on disk too if the run `goes_on` later.
    pub fn finish(&mut self, goes_on: bool) -> Result<()> {
        while !self.closed.is_empty() {
            self.tend()?;
            self.encoder.take().map(|encoder| self.retire(encoder)).transpose()?;
        }
        let Some(part) = self.open.take() else { return Ok(()) };
        if part.has_pictures() {
            self.folder.claim(&part.name())?;
            part.encode(&self.folder)?;
        } else {
            tracing::warn!("there is no {}, because no frame was processed", part.name());
        }
        if goes_on { Ok(()) } else { part.discard(&self.folder) }
    }

    fn retire(&mut self, encoder: JoinHandle<Result<u64>>) -> Result<u64> {
        let size = encoder.join().map_err(|_| anyhow!("the movie's encoder crashed"))??;
        self.closed.remove(0).discard(&self.folder)?;
        Ok(size)
    }
}

impl Drop for MovieSink {
    fn drop(&mut self) {
        // It must not write on after the folder has been given up.
        drop(self.encoder.take().map(JoinHandle::join));
    }
}

fn in_working_pixels(detection: Detection, layout: ImageLayout) -> Detection {
    let [x, y] = layout.to_working([detection.x.into(), detection.y.into()]).map(|place| place as f32);
    Detection { x, y, reach: detection.reach.map(|part| part / layout.bin as f32), ..detection }
}
