//! A stretch of the movie that waits on disk: its pictures in one file, and the tracks' points in another.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::canvas::MovieFrame;
use super::{Config, NAME};
use crate::core::frame::{Detection, Shape};
use crate::formats::picture::GreyPicture;
use crate::formats::video::VideoEncoder;
use crate::store::folder::{BOOKKEEPING, OutputFolder, cannot_write, remove, write_whole};

/// Some players refuse anything smaller.
const SMALLEST: Shape = Shape { width: 16, height: 16 };

/// One point of one track, in the pictures' frame before binning.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TrackMarker {
    pub frame: u64,
    pub track: u64,
    pub detection: Detection,
}

/// What is in the two files. They may be longer, after a crash or a failed write.
#[derive(Clone, Serialize, Deserialize)]
pub struct MoviePart {
    pub config: Config,
    /// Whether it has stopped growing.
    pub is_cut: bool,
    /// The index of its first frame.
    first: u64,
    frames: u64,
    /// Room for each picture so far; `None` until there is one.
    shape: Option<Shape>,
    picture_bytes: u64,
    mark_bytes: u64,
}

impl MoviePart {
    pub fn new(config: &Config, first: u64) -> Self {
        Self {
            config: config.clone(),
            is_cut: false,
            first,
            frames: 0,
            shape: None,
            picture_bytes: 0,
            mark_bytes: 0,
        }
    }

    /// The movie's file.
    pub fn name(&self) -> String {
        if self.first == 0 { NAME.to_owned() } else { format!("movie_{:06}.mp4", self.first) }
    }

    pub fn has_pictures(&self) -> bool {
        self.shape.is_some()
    }

    pub fn bytes(&self) -> u64 {
        self.picture_bytes
    }

    /// Whether its files are there. They are removed once it is encoded.
    pub fn is_on_disk(&self, folder: &OutputFolder) -> bool {
        let lengths = self.paths(folder).map(|path| path.metadata().map_or(0, |file| file.len()));
        lengths[0] >= self.picture_bytes && lengths[1] >= self.mark_bytes
    }

    pub fn add_picture(&mut self, folder: &OutputFolder, frame: u64, picture: &GreyPicture) -> Result<()> {
        let mut bytes = frame.to_le_bytes().to_vec();
        picture.store(&mut bytes)?;
        let [path, _] = self.paths(folder);
        append(path, &mut self.picture_bytes, &bytes)?;
        self.frames += 1;
        if !picture.greys.is_empty() {
            let Shape { width, height } = self.shape.unwrap_or(SMALLEST);
            self.shape = Some(Shape {
                width: width.max(picture.shape.width).next_multiple_of(2),
                height: height.max(picture.shape.height).next_multiple_of(2),
            });
        }
        Ok(())
    }

    pub fn add_marks(&mut self, folder: &OutputFolder, marks: &[TrackMarker]) -> Result<()> {
        let [_, path] = self.paths(folder);
        append(path, &mut self.mark_bytes, bytemuck::cast_slice(marks))
    }

    /// Draws and encodes every frame, under a name that has been claimed. Returns the movie's size.
    pub fn encode(&self, folder: &OutputFolder) -> Result<u64> {
        let (Some(shape), path) = (self.shape, folder.path_of(&self.name())) else { return Ok(0) };
        tracing::info!("encoding {} frames as {}", self.frames, self.name());
        write_whole(&path, |file| {
            self.draw(folder, VideoEncoder::create(file.try_clone()?, shape, self.config.fps)?, shape)
        })?;
        Ok(path.metadata().map_or(0, |file| file.len()))
    }

    pub fn discard(&self, folder: &OutputFolder) -> Result<()> {
        self.paths(folder).iter().try_for_each(|path| remove(path))
    }

    fn draw(&self, folder: &OutputFolder, mut encoder: VideoEncoder, shape: Shape) -> Result<()> {
        let [pictures, marks] = self.paths(folder);
        let (mut pictures, marks) = (BufReader::new(File::open(pictures)?), self.read_marks(marks)?);
        for _ in 0..self.frames {
            let mut index = [0; 8];
            pictures.read_exact(&mut index)?;
            let (frame, mut canvas) =
                (u64::from_le_bytes(index), MovieFrame::showing(&GreyPicture::load(&mut pictures)?, shape));
            let from_here = &marks[marks.partition_point(|mark| mark.frame < frame)..];
            from_here.iter().take_while(|mark| mark.frame == frame).for_each(|mark| canvas.draw(mark));
            encoder.write(canvas.planes())?;
        }
        encoder.finish()
    }

    fn read_marks(&self, path: PathBuf) -> io::Result<Vec<TrackMarker>> {
        let mut marks = vec![TrackMarker::zeroed(); self.mark_bytes as usize / size_of::<TrackMarker>()];
        if !marks.is_empty() {
            File::open(path)?.read_exact(bytemuck::cast_slice_mut(&mut marks))?;
        }
        marks.sort_by_key(|mark| mark.frame);
        Ok(marks)
    }

    fn paths(&self, folder: &OutputFolder) -> [PathBuf; 2] {
        ["pictures", "marks"].map(|kind| folder.path_of(&format!("{BOOKKEEPING}movie-{}.{kind}", self.first)))
    }
}

/// Writes over whatever lies beyond `length`.
fn append(path: PathBuf, length: &mut u64, bytes: &[u8]) -> Result<()> {
    let file = File::options().write(true).create(true).truncate(false).open(&path);
    file.and_then(|file| file.write_all_at(bytes, *length)).with_context(|| cannot_write(&path))?;
    *length += bytes.len() as u64;
    Ok(())
}
