//! Where results go: the output folder, its tables, and the sinks that a pipeline asks for.

mod cell;
mod folder;
pub mod frames;
mod image_writers;
mod run_file;
mod summary;
mod tables;
mod video;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::folder::Folder;
use self::image_writers::ImageWriters;
use self::run_file::RunFile;
pub use self::summary::Summary;
use self::tables::Tables;
use self::video::Movie;
use crate::formats;
use crate::frame::{Record, Track};

/// A `[[sink]]` of a pipeline file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Config {
    Frames(frames::Config),
    Video(video::Config),
}

impl Config {
    /// Fails if this build can't write it.
    pub fn validate(&self) -> Result<()> {
        self.as_video().map_or(Ok(()), |_| formats::video::ensure_available())
    }

    /// Whether both would write the same files.
    pub fn clashes_with(&self, other: &Self) -> bool {
        self == other || matches!((self, other), (Self::Video(_), Self::Video(_)))
    }

    fn as_frames(&self) -> Option<&frames::Config> {
        if let Self::Frames(config) = self { Some(config) } else { None }
    }

    fn as_video(&self) -> Option<&video::Config> {
        if let Self::Video(config) = self { Some(config) } else { None }
    }
}

/// What a run puts in its output folder.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// The pipeline's name.
    pub name: String,
    /// The resolved pipeline. An unfinished run is taken up again only if this is the same.
    pub pipeline: serde_json::Value,
    /// What does the work.
    pub device: String,
    /// Whether there is a `detections.csv`.
    pub detections: bool,
    /// Whether there are `tracks.csv` and `points.csv`.
    pub tracks: bool,
    /// The stages that have tables of their own.
    pub authors: Vec<crate::table::Author>,
    /// What is written besides the tables.
    pub sinks: Vec<Config>,
}

/// An output folder, locked for one run.
///
/// Dropped without [`Output::finish`], it leaves whole files and a run that counts as unfinished.
pub struct Output {
    tables: Tables,
    images: Option<ImageWriters>,
    movie: Option<Movie>,
    run_file: RunFile,
    // Last, so that the lock is released after everything is written.
    folder: Folder,
}

impl Output {
    /// Takes the folder at `path` for a run on the files `inputs`, and clears away an earlier run's files.
    pub fn create(path: &Path, contents: &Contents, inputs: &[PathBuf], overwrite: bool) -> Result<Self> {
        folder::keep_apart(path, inputs)?;
        let run_file = RunFile::new(contents, inputs);
        let mut folder = Folder::lock(path)?;
        let earlier = RunFile::read(path);
        if earlier.is_none() {
            // The results were deleted, so a file that has one of their names is somebody else's.
            folder.disown();
        }
        let resumes = !overwrite && earlier.is_some_and(|earlier| run_file.resumes(&earlier));
        let names = Tables::names(contents);
        let video = contents.sinks.iter().find_map(Config::as_video);
        for name in names.iter().chain(&[run_file::NAME]).chain(video.map(|_| &video::NAME)) {
            folder.ensure_ours(name)?;
        }
        ensure!(
            overwrite || resumes || folder.is_empty()?,
            "{} is not empty; choose another output folder, or pass --overwrite to replace skysift's files in it",
            path.display()
        );
        if resumes {
            tracing::info!(
                "{} holds an unfinished run of this pipeline; redoing it from the start",
                path.display()
            );
        }

        // First, so that the old results never pass for whole once their removal has begun.
        folder.replace(run_file::NAME, &run_file.to_bytes(None)?)?;
        folder.clear_except(run_file::NAME)?;
        let tables = Tables::create(&mut folder, contents)?;
        let images = ImageWriters::start(&folder, &contents.sinks)?;
        let movie = video.map(|config| Movie::start(path, config)).transpose()?;
        Ok(Self { tables, images, movie, run_file, folder })
    }

    /// Whether records should carry their image.
    pub fn wants_images(&self) -> bool {
        self.images.is_some() || self.movie.is_some()
    }

    /// Writes a frame's rows and queues its image. The error may be that of an earlier frame's image.
    pub fn frame(&mut self, record: Record) -> Result<()> {
        self.tables.frame(&record)?;
        if let Some(movie) = &mut self.movie {
            movie.frame(&record)?;
        }
        match (&self.images, record.image) {
            (Some(writers), Some(image)) => writers.submit(&mut self.folder, record.origin, image),
            _ => Ok(()),
        }
    }

    /// Writes a closed track and its points.
    pub fn track(&mut self, track: &Track) -> Result<()> {
        if let Some(movie) = &mut self.movie {
            movie.track(track)?;
        }
        self.tables.track(track)
    }

    /// Writes one more file, which a later `--overwrite` will know as skysift's.
    pub fn attach(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.folder.ensure_ours(name)?;
        self.folder.replace(name, bytes)
    }

    /// Waits for every file, and then marks the run as finished or interrupted.
    pub fn finish(mut self, summary: &Summary) -> Result<()> {
        if let Some(writers) = &mut self.images {
            writers.finish()?;
        }
        self.tables.finish()?;
        if let Some(movie) = self.movie.take() {
            movie.finish(&mut self.folder)?;
        }
        self.folder.replace(run_file::NAME, &self.run_file.to_bytes(Some(summary))?)
    }
}

#[cfg(test)]
mod tests;
