//! The `video` sink: a movie of the processed frames, with the tracks marked.
//!
//! A track closes long after its first frame has passed. So pictures and marks wait on disk, and are
//! put together when the run ends.

mod canvas;
mod marks;

use std::fs::File;
use std::io::{BufReader, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::canvas::Canvas;
use self::marks::Marks;
use super::folder::Folder;
use crate::formats::picture::Picture;
use crate::formats::video::Encoder;
use crate::frame::{Point, Record, Shape, Track};
use crate::layout::Layout;

/// The movie's file.
pub const NAME: &str = "movie.mp4";
/// Some players refuse anything smaller.
const SMALLEST: Shape = Shape { width: 16, height: 16 };
const CANNOT_SPOOL: &str = "can't write the movie's temporary files in the output folder";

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

/// A movie in the making. Its temporary files have no names, so even a kill leaves none behind.
pub struct Movie {
    config: Config,
    pictures: File,
    marks: Marks,
    frames: u64,
    /// Room for each picture so far; `None` until there is one.
    shape: Option<Shape>,
    /// Tracks are in the input's pixels, and pictures in the cropped and binned ones.
    layout: Layout,
}

impl Movie {
    pub fn start(folder: &Path, config: &Config) -> Result<Self> {
        let spool = || tempfile::tempfile_in(folder).context(CANNOT_SPOOL);
        let marks = Marks::new(spool()?, spool()?);
        Ok(Self {
            config: config.clone(),
            pictures: spool()?,
            marks,
            frames: 0,
            shape: None,
            layout: Layout::whole(SMALLEST),
        })
    }

    /// Adds the next frame. One with no image stays black, so that the movie's frames keep their numbers.
    pub fn frame(&mut self, record: &Record) -> Result<()> {
        // The movie's sides are rounded up to even numbers, which must not pass the limit.
        let max_size = usize::from(self.config.max_size) / 2 * 2;
        let picture = record.image.as_ref().map_or(Picture::NONE, |image| Picture::of(image, max_size));
        if record.image.is_some() {
            let Shape { width, height } = self.shape.unwrap_or(SMALLEST);
            self.shape = Some(Shape {
                width: width.max(picture.shape.width).next_multiple_of(2),
                height: height.max(picture.shape.height).next_multiple_of(2),
            });
        }
        self.frames += 1;
        self.layout = record.layout.unwrap_or(self.layout);
        picture.store(&mut self.pictures).context(CANNOT_SPOOL)
    }

    pub fn track(&mut self, track: &Track) -> Result<()> {
        let mut track = track.clone();
        for Point { detection, .. } in &mut track.points {
            [detection.x, detection.y] =
                self.layout.to_working([detection.x.into(), detection.y.into()]).map(|place| place as f32);
            detection.reach = detection.reach.map(|part| part / self.layout.bin as f32);
        }
        self.marks.add(&track).context(CANNOT_SPOOL)
    }

    /// Draws and encodes every frame. The file appears whole or not at all.
    pub fn finish(self, folder: &mut Folder) -> Result<()> {
        let Some(shape) = self.shape else {
            tracing::warn!("there is no {NAME}, because no frame was processed");
            return Ok(());
        };
        tracing::info!("encoding {} frames as {NAME}", self.frames);
        folder.ensure_ours(NAME)?;
        folder.replace_with(NAME, |file| self.encode(file.try_clone()?, shape))
    }

    fn encode(mut self, file: File, shape: Shape) -> Result<()> {
        let mut encoder = Encoder::create(file, shape, self.config.fps)?;
        self.pictures.rewind()?;
        let mut pictures = BufReader::new(self.pictures);
        for frame in 0..self.frames {
            let mut canvas = Canvas::showing(&Picture::load(&mut pictures)?, shape);
            self.marks.of_frame(frame)?.iter().for_each(|mark| canvas.draw(mark));
            encoder.write(canvas.planes())?;
        }
        encoder.finish()
    }
}
