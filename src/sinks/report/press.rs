//! When pages are written: at the end, and by a daemon now and then, in the background.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use super::document::{ReportHeading, ReportRenderJob};
use super::{NAME, TableLengths};
use crate::core::summary::RunSummary;
use crate::store::folder::OutputFolder;

/// A daemon writes its first page this soon, and later ones at least this far apart.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_secs(60);
/// They are also this many times further apart than one takes to write.
const SPACING: u32 = 100;

pub struct ReportWriter {
    folder: OutputFolder,
    heading: ReportHeading,
    /// Writes a page, and gives its size and when the next is due.
    printer: Option<JoinHandle<(Result<u64>, Instant)>>,
    due: Instant,
    /// How far the last page went.
    printed: TableLengths,
}

impl ReportWriter {
    pub fn new(folder: &OutputFolder, heading: ReportHeading) -> Self {
        let due = Instant::now() + FIRST_PAUSE;
        Self { folder: folder.clone(), heading, printer: None, due, printed: TableLengths::new() }
    }

    /// Starts a page of the night so far, if one is due. Returns the size of one that has been finished.
    pub fn refresh(&mut self, tables: &TableLengths, journal: u64) -> Result<u64> {
        if self.printer.as_ref().is_some_and(JoinHandle::is_finished) {
            return self.await_printer();
        }
        let started = Instant::now();
        if self.printer.is_none() && started >= self.due && *tables != self.printed {
            self.due = started + PAUSE;
            let edition = self.edition(tables, journal, None)?;
            let print = move || (edition.write(), started + PAUSE.max(SPACING * started.elapsed()));
            let thread = thread::Builder::new().name("report".to_owned()).spawn(print);
            (self.printer, self.printed) = (Some(thread.context("can't start a thread")?), tables.clone());
        }
        Ok(0)
    }

    /// Writes the last page.
    pub fn finish(&mut self, tables: &TableLengths, journal: u64, summary: &RunSummary) -> Result<()> {
        // Whatever became of that one, this one replaces it.
        let _ = self.await_printer();
        self.edition(tables, journal, Some(summary))?.write().map(drop)
    }

    fn edition(
        &self,
        tables: &TableLengths,
        journal: u64,
        summary: Option<&RunSummary>,
    ) -> Result<ReportRenderJob> {
        Ok(ReportRenderJob {
            path: self.folder.claim(NAME)?,
            folder: self.folder.clone(),
            heading: self.heading.clone(),
            tables: tables.clone(),
            journal,
            summary: summary.cloned(),
        })
    }

    fn await_printer(&mut self) -> Result<u64> {
        let Some(printer) = self.printer.take() else { return Ok(0) };
        let (written, due) = printer.join().map_err(|_| anyhow!("the report's thread crashed"))?;
        self.due = due;
        written.inspect_err(|_| self.printed.clear())
    }
}

impl Drop for ReportWriter {
    /// The printer holds the folder's lock, and reads files that the next run cuts back.
    fn drop(&mut self) {
        let _ = self.await_printer();
    }
}
