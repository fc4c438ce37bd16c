//! Taking an output folder: what may be in it, and whether that is carried on, removed or set aside.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::tables::ResultTables;
use super::{Config, FileOffsets, OutputSpec, RunOutput, report, video};
use crate::store::folder::{self, BOOKKEEPING, CHECKPOINT, OutputFolder};
use crate::store::manifest;
use crate::store::run_file::{self, RunFile};

/// A locked folder in which nothing has been changed yet.
pub struct LockedOutput<'a> {
    folder: OutputFolder,
    contents: &'a OutputSpec,
    run_file: RunFile,
    earlier: Option<RunFile>,
}

impl<'a> LockedOutput<'a> {
    /// Takes the folder at `path` for a run on the files `inputs`.
    pub fn for_run(
        path: &Path,
        contents: &'a OutputSpec,
        inputs: &[PathBuf],
        overwrite: bool,
    ) -> Result<Self> {
        folder::keep_apart(path, inputs)?;
        let mut booking = Self::new(OutputFolder::lock(path)?, contents, RunFile::new(contents, inputs))?;
        booking.earlier.take_if(|earlier| overwrite || !booking.run_file.resumes(earlier));
        ensure!(
            overwrite || booking.earlier.is_some() || booking.folder.is_empty()?,
            "{} is not empty; choose another output folder, or pass --overwrite to replace skysift's files in it",
            path.display()
        );
        Ok(booking)
    }

    /// Takes a folder for a daemon that follows `input`.
    pub fn for_daemon(folder: OutputFolder, contents: &'a OutputSpec, input: &str) -> Result<Self> {
        Self::new(folder, contents, RunFile::following(contents, input))
    }

    fn new(folder: OutputFolder, contents: &'a OutputSpec, run_file: RunFile) -> Result<Self> {
        let earlier = RunFile::read(folder.path());
        if earlier.is_none() && !folder.path_of(CHECKPOINT).exists() {
            // The results were deleted, so a file that has one of their names is somebody else's.
            folder.disown(0)?;
        }
        let movie = contents.sinks.iter().find_map(Config::as_video).map(|_| video::NAME);
        // Results that began without a report are worth carrying on without one.
        let report = contents.sinks.iter().find_map(Config::as_report).filter(|_| earlier.is_none());
        let others = [Some(run_file::NAME), movie, report.map(|_| report::NAME)];
        let mut names = ResultTables::names(contents).into_iter().chain(others.into_iter().flatten());
        names.try_for_each(|name| folder.ensure_ours(name))?;
        Ok(Self { folder, contents, run_file, earlier })
    }

    /// The folder.
    pub fn folder(&self) -> &OutputFolder {
        &self.folder
    }

    /// Whether the folder holds results to be carried on: for a run, those of the same run, cut short.
    pub fn has_results(&self) -> bool {
        self.earlier.is_some()
    }

    /// Cuts the results back to `marks`, and goes on from there.
    pub fn carry_on(self, marks: &FileOffsets) -> Result<RunOutput> {
        let run_file = self.run_file.continuing(self.earlier.as_ref());
        // A movie's pictures may be gone. If they are not, it is encoded again.
        if !self.folder.remove_since(marks.ledger, video::is_movie)? {
            self.folder.disown(marks.ledger)?;
        }
        run_file.write(&self.folder, None)?;
        RunOutput::open(self.folder, self.contents, run_file, marks)
    }

    /// Removes all that skysift wrote, and starts from nothing.
    pub fn start_afresh(self) -> Result<RunOutput> {
        // First, so that the old results never pass for whole once their removal has begun.
        self.folder.remove_all(CHECKPOINT)?;
        self.run_file.write(&self.folder, None)?;
        if !self.run_file.is_following() {
            // A daemon's tells of more than this folder's results.
            self.folder.remove_all(BOOKKEEPING)?;
        }
        self.folder.remove_since(0, |name| name == run_file::NAME)?;
        self.folder.disown(0)?;
        self.folder.own(run_file::NAME)?;
        RunOutput::open(self.folder, self.contents, self.run_file, &FileOffsets::default())
    }

    /// Moves any results into a new subfolder, which it returns, so that starting afresh loses nothing.
    pub fn set_aside(&self) -> Result<Option<PathBuf>> {
        if !ResultTables::have_rows(&self.folder) {
            return Ok(None);
        }
        let mut unused = (1..).map(|number| self.folder.path_of(&format!("earlier-{number}")));
        let aside = unused.find(|path| !path.exists()).context("no name is left")?;
        let entries = self.folder.entries(0)?;
        let moved = || {
            fs::create_dir(&aside)?;
            fs::copy(self.folder.path_of(manifest::NAME), aside.join(manifest::NAME))?;
            for entry in entries.filter(|entry| self.folder.path_of(&entry.name).exists()) {
                let to = aside.join(&entry.name);
                to.parent().map(fs::create_dir_all).transpose()?;
                fs::rename(self.folder.path_of(&entry.name), to)?;
            }
            std::io::Result::Ok(())
        };
        moved().with_context(|| format!("can't move the earlier results to {}", aside.display()))?;
        Ok(Some(aside))
    }
}
