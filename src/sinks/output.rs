//! An open output folder, which hands each result to the tables and the sinks.

use std::mem;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::folder::Folder;
use super::image_writers::ImageWriters;
use super::quota::Quota;
use super::room::Room;
use super::run_file::RunFile;
use super::tables::Tables;
use super::video::Movie;
use super::{Booking, Config, Contents, Marks, Summary, ledger};
use crate::frame::{Record, Track};

/// The most pictures of a daemon's movie that wait to be encoded, in bytes.
const LARGEST_PART: u64 = 1 << 30;

/// An output folder, locked for one run.
///
/// Dropped without [`Output::finish`], it leaves whole files and a run that counts as unfinished.
pub struct Output {
    tables: Tables,
    images: Option<ImageWriters>,
    movie: Movie,
    run_file: RunFile,
    unattended: Option<Unattended>,
    // Last, so that the lock is released after everything is written.
    folder: Folder,
}

/// What only a daemon's output has.
struct Unattended {
    room: Room,
    quota: Option<Quota>,
    part_bytes: u64,
    /// Of all tables, when they were last flushed.
    table_bytes: u64,
    news: Housekeeping,
}

/// What an unattended output has to tell.
#[derive(Default)]
pub struct Housekeeping {
    /// Why images are not being written.
    pub trouble: Option<String>,
    /// Frames that were left without their images.
    pub skipped: u64,
    /// Files that the quota took.
    pub removed: u64,
}

impl Output {
    /// Takes the folder at `path` for a run on the files `inputs`, and clears away an earlier run's files.
    pub fn create(path: &Path, contents: &Contents, inputs: &[PathBuf], overwrite: bool) -> Result<Self> {
        Booking::for_run(path, contents, inputs, overwrite)?.start_afresh()
    }

    pub(super) fn open(
        folder: Folder,
        contents: &Contents,
        run_file: RunFile,
        marks: &Marks,
    ) -> Result<Self> {
        Ok(Self {
            tables: Tables::open(&folder, contents, &marks.tables)?,
            images: ImageWriters::start(&folder, &contents.sinks)?,
            movie: Movie::open(&folder, contents.sinks.iter().find_map(Config::as_video), &marks.movie),
            run_file,
            unattended: None,
            folder,
        })
    }

    /// From now on it does without images when the disk is full, cuts its movie into parts, and keeps the
    /// results under `root` within `quota` bytes.
    pub fn leave_unattended(&mut self, root: &Path, quota: Option<u64>) {
        self.unattended = Some(Unattended {
            room: Room::default(),
            quota: quota.map(|limit| Quota::new(limit, root, self.folder.path())),
            part_bytes: quota.map_or(LARGEST_PART, |limit| LARGEST_PART.min(limit / 4)),
            table_bytes: 0,
            news: Housekeeping::default(),
        });
    }

    /// The folder.
    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    /// Whether records should carry their image.
    pub fn wants_images(&self) -> bool {
        self.images.is_some() || self.movie.wants_images()
    }

    /// Writes a frame's rows and queues its image. The error may be that of an earlier frame's image.
    pub fn frame(&mut self, record: Record) -> Result<()> {
        self.tables.frame(&record)?;
        if !self.wants_images() {
            return Ok(());
        }
        if let Some(unattended) = &mut self.unattended
            && unattended.room.trouble(self.folder.path()).is_some()
        {
            unattended.news.skipped += u64::from(record.image.is_some());
            return Ok(());
        }
        let queued = self.movie.frame(&record).and_then(|()| match (&mut self.images, record.image) {
            (Some(writers), Some(image)) => writers.submit(&self.folder, record.origin, image),
            _ => Ok(()),
        });
        self.bear_with_image(queued.map(|()| 0))?;
        self.collect_images(false)
    }

    /// Writes a closed track and its points.
    pub fn track(&mut self, track: &Track) -> Result<()> {
        let drawn = self.movie.track(track);
        self.bear(drawn)?;
        self.tables.track(track)
    }

    /// Writes one more file, which a later `--overwrite` will know as skysift's.
    pub fn attach(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.folder.replace(name, bytes)
    }

    /// Brings the files up to date for whoever reads them, looks after the disk, and says what has happened.
    pub fn keep_house(&mut self) -> Result<Housekeeping> {
        let flushed = self.tables.flush();
        let table_bytes = self.bear(flushed)?.map(|lengths| lengths.values().sum());
        self.collect_images(false)?;
        let Some(unattended) = &mut self.unattended else { return Ok(Housekeeping::default()) };
        let grown = table_bytes.map_or(0, |now: u64| now - mem::replace(&mut unattended.table_bytes, now));
        let trouble = unattended.room.trouble(self.folder.path());
        let encoded = if trouble.is_none() { self.movie.tend() } else { Ok(0) };
        let encoded = self.bear(encoded)?.unwrap_or(0);
        self.count(grown + encoded)?;
        let news = self.unattended.as_mut().map(|unattended| mem::take(&mut unattended.news));
        Ok(Housekeeping { trouble, ..news.unwrap_or_default() })
    }

    /// Writes out all that has been given to it, and says how far that goes. If a sequence has been closed,
    /// an unattended movie's part ends too.
    pub fn mark(&mut self, closed: bool) -> Result<Marks> {
        self.collect_images(true)?;
        if let Some(unattended) = &self.unattended {
            self.movie.cut_at(if closed { 0 } else { unattended.part_bytes })?;
        }
        let ledger = self.folder.path_of(ledger::NAME).metadata().context("the output folder is gone")?.len();
        let (movie, has_images) = (self.movie.parts(), self.wants_images());
        Ok(Marks { ledger, tables: self.tables.flush()?, movie, has_images, ..Marks::default() }
            .with_ends(&self.folder))
    }

    /// Passes a result on. An unattended output keeps a failure as its trouble instead, and gives `None`.
    pub fn bear<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match (result, &mut self.unattended) {
            (Err(failure), Some(unattended)) => {
                unattended.room.note(&failure);
                Ok(None)
            }
            (result, _) => result.map(Some),
        }
    }

    /// Waits for every file, and then marks the run as finished or interrupted.
    pub fn finish(mut self, summary: &Summary) -> Result<()> {
        self.collect_images(true)?;
        let tables = self.tables.flush()?;
        Marks { tables, ..Marks::default() }.sync(&self.folder)?;
        self.movie.finish(summary.interrupted)?;
        self.count(u64::MAX)?;
        self.run_file.write(&self.folder, Some(summary))
    }

    /// Hears from the image writers: from all that are busy, if it may `wait`.
    fn collect_images(&mut self, wait: bool) -> Result<()> {
        while let Some(result) = self.images.as_mut().and_then(|writers| writers.next_result(wait)) {
            self.bear_with_image(result)?;
        }
        Ok(())
    }

    fn bear_with_image(&mut self, written: Result<u64>) -> Result<()> {
        if let Some(unattended) = &mut self.unattended {
            unattended.news.skipped += u64::from(written.is_err());
        }
        self.bear(written)?.map_or(Ok(()), |bytes| self.count(bytes))
    }

    /// Counts bytes against the quota, and enforces it.
    fn count(&mut self, bytes: u64) -> Result<()> {
        let full = |unattended: &mut Unattended| unattended.quota.take_if(|quota| quota.add(bytes));
        let Some(mut quota) = self.unattended.as_mut().and_then(full) else { return Ok(()) };
        self.collect_images(true)?;
        let removed = quota.enforce();
        let removed = self.bear(removed)?.unwrap_or(0);
        if let Some(unattended) = &mut self.unattended {
            unattended.quota = Some(quota);
            unattended.news.removed += removed;
        }
        Ok(())
    }
}
