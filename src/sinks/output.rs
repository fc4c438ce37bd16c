//! An open output folder, which hands each result to the tables and the sinks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracing::warn;

use super::image_writers::ImageWriters;
use super::report::ReportSink;
use super::tables::ResultTables;
use super::upkeep::{DiskPolicy, DiskStatus};
use super::video::MovieSink;
use super::{Config, FileOffsets, LockedOutput, OutputSpec};
use crate::core::frame::{FrameRecord, Track};
use crate::core::summary::RunSummary;
use crate::store::folder::OutputFolder;
use crate::store::manifest;
use crate::store::run_file::RunFile;

/// An output folder, locked for one run.
///
/// Dropped without [`RunOutput::finish`], it leaves whole files and a run that counts as unfinished.
pub struct RunOutput {
    tables: ResultTables,
    images: Option<ImageWriters>,
    movie: MovieSink,
    report: ReportSink,
    run_file: RunFile,
    upkeep: DiskPolicy,
    // Last, so that the lock is released after everything is written.
    folder: OutputFolder,
}

impl RunOutput {
    /// Takes the folder at `path` for a run on the files `inputs`, and clears away an earlier run's files.
    pub fn create(path: &Path, contents: &OutputSpec, inputs: &[PathBuf], overwrite: bool) -> Result<Self> {
        LockedOutput::for_run(path, contents, inputs, overwrite)?.start_afresh()
    }

    pub(super) fn open(
        folder: OutputFolder,
        contents: &OutputSpec,
        run_file: RunFile,
        marks: &FileOffsets,
    ) -> Result<Self> {
        Ok(Self {
            tables: ResultTables::open(&folder, contents, &marks.tables)?,
            images: ImageWriters::start(&folder, &contents.sinks)?,
            movie: MovieSink::open(&folder, contents.sinks.iter().find_map(Config::as_video), &marks.movie),
            report: ReportSink::open(&folder, contents, marks.report)?,
            run_file,
            upkeep: DiskPolicy::default(),
            folder,
        })
    }

    /// From now on it does without images when the disk is full, cuts its movie into parts, and keeps the
    /// results under `root` within `quota` bytes.
    pub fn leave_unattended(&mut self, root: &Path, quota: Option<u64>) {
        self.upkeep = DiskPolicy::unattended(self.folder.path(), root, quota);
    }

    /// The folder.
    pub fn folder(&self) -> &OutputFolder {
        &self.folder
    }

    /// Whether records should carry their image.
    pub fn wants_images(&self) -> bool {
        self.images.is_some() || self.movie.wants_images()
    }

    /// As `frame`.
    pub fn write_frame(&mut self, record: &FrameRecord) -> Result<()> {
        self.frame(record)
    }

    /// As `track`.
    pub fn write_track(&mut self, track: &Track) -> Result<()> {
        self.track(track)
    }

    /// Writes a frame's rows and queues its image. The error may be that of an earlier frame's image.
    pub fn frame(&mut self, record: impl std::borrow::Borrow<FrameRecord>) -> Result<()> {
        let record = record.borrow();
        self.tables.frame(record)?;
        let noted = self.report.frame(record, || self.upkeep.has_room());
        self.bear(noted)?;
        if !self.wants_images() {
            return Ok(());
        }
        if !self.upkeep.has_room() {
            if record.image.is_some() {
                self.upkeep.skip_image();
            }
            return Ok(());
        }
        let queued = self.movie.frame(record).and_then(|()| match (&mut self.images, record.image.clone()) {
            (Some(writers), Some(image)) => writers.submit(&self.folder, record.origin.clone(), image),
            _ => Ok(()),
        });
        self.bear_with_image(queued.map(|()| 0))?;
        self.collect_images(false)
    }

    /// Writes a closed track and its points.
    pub fn track(&mut self, track: &Track) -> Result<()> {
        let drawn = self.movie.track(track);
        self.bear(drawn)?;
        let kept = self.report.track(track, || self.upkeep.has_room());
        self.bear(kept)?;
        self.tables.track(track)
    }

    /// Writes one more file, which a later `--overwrite` will know as skysift's.
    pub fn attach(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.folder.replace(name, bytes)
    }

    /// Brings the files up to date for whoever reads them, looks after the disk, and says what has happened.
    pub fn keep_house(&mut self) -> Result<DiskStatus> {
        let flushed = self.tables.flush();
        let tables = self.bear(flushed)?;
        self.collect_images(false)?;
        if let Some(tables) = tables.filter(|_| self.upkeep.is_unattended()) {
            let mut bytes = self.upkeep.growth(tables.values().sum::<u64>() + self.report.mark());
            if self.upkeep.has_room() {
                for written in [self.movie.tend(), self.report.refresh(&tables)] {
                    bytes += self.bear(written)?.unwrap_or(0);
                }
            }
            self.count(bytes)?;
        }
        Ok(self.upkeep.news())
    }

    /// Writes out all that has been given to it, and says how far that goes. If a sequence has been closed,
    /// an unattended movie's part ends too.
    pub fn mark(&mut self, closed: bool) -> Result<FileOffsets> {
        self.collect_images(true)?;
        if self.upkeep.is_unattended() {
            self.movie.cut_at(if closed { 0 } else { self.upkeep.part_bytes() })?;
        }
        let ledger =
            self.folder.path_of(manifest::NAME).metadata().context("the output folder is gone")?.len();
        let (movie, report, has_images) = (self.movie.parts(), self.report.mark(), self.wants_images());
        Ok(FileOffsets {
            ledger,
            tables: self.tables.flush()?,
            movie,
            report,
            has_images,
            ..FileOffsets::default()
        }
        .with_ends(&self.folder))
    }

    /// Passes a result on. An unattended output keeps a failure as its trouble instead, and gives `None`.
    pub fn bear<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        self.upkeep.bear(result)
    }

    /// Waits for every file, and then marks the run as finished or interrupted.
    pub fn finish(mut self, summary: &RunSummary) -> Result<()> {
        self.collect_images(true)?;
        let tables = self.tables.flush()?;
        let marks = FileOffsets { tables, report: self.report.mark(), ..FileOffsets::default() };
        marks.sync(&self.folder)?;
        self.movie.finish(summary.interrupted)?;
        match self.report.finish(&marks.tables, summary) {
            Err(cause) if self.upkeep.is_unattended() => warn!("the report is not up to date: {cause:#}"),
            written => written?,
        }
        self.count(u64::MAX)?;
        self.run_file.write(&self.folder, Some(summary))?;
        // A late file may open a daemon's night again.
        if summary.interrupted || self.run_file.is_following() {
            Ok(())
        } else {
            self.report.close_for_good()
        }
    }

    /// Hears from the image writers: from all that are busy, if it may `wait`.
    fn collect_images(&mut self, wait: bool) -> Result<()> {
        while let Some(written) = self.next_image(wait) {
            let bytes = self.bear_with_image(written)?;
            self.count(bytes)?;
        }
        Ok(())
    }

    fn next_image(&mut self, wait: bool) -> Option<Result<u64>> {
        self.images.as_mut()?.next_result(wait)
    }

    /// The bytes that were written.
    fn bear_with_image(&mut self, written: Result<u64>) -> Result<u64> {
        if written.is_err() {
            self.upkeep.skip_image();
        }
        Ok(self.bear(written)?.unwrap_or(0))
    }

    /// Counts bytes against the quota, and enforces it.
    fn count(&mut self, bytes: u64) -> Result<()> {
        if self.upkeep.count(bytes) {
            // The quota counts them itself.
            while let Some(written) = self.next_image(true) {
                self.bear_with_image(written)?;
            }
            self.upkeep.enforce()?;
        }
        Ok(())
    }
}
