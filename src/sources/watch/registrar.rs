//! Enters each file in the ledger as its first frame comes, and decides what becomes of its frames.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::known::{FileVersion, IngestStatus, KnownFiles, spelling};
use super::ledger::{IngestEntry, IngestLog};
use super::series::FileSeries;
use super::{PartlyReadFile, ReadAttempt, ReadyFile, WatchCursor};
use crate::formats::{DecodedFrame, split_image_name};
use crate::sources::bookmark::FeedPosition;
use crate::sources::label::FrameLabeller;
use crate::sources::selection::FormatCounts;
use crate::sources::{Bookmark, DropReason, FeedFrame, names};

pub struct IngestRecorder {
    pub ledger: IngestLog,
    /// The ledger's, in bytes.
    length: u64,
    input: String,
    known: KnownFiles,
    series: FileSeries,
    labeller: FrameLabeller,
    /// Of the file that is being read, unless that is passed over.
    current: Option<IngestDecision>,
    has_met_a_repeat: bool,
}

#[derive(Clone)]
struct IngestDecision {
    stem: String,
    is_late: bool,
}

impl IngestRecorder {
    /// Takes the ledger in `folder` back to `mark`, tells `known` what is in it, and counts those files.
    pub fn open(
        folder: &Path,
        mark: &WatchCursor,
        known: KnownFiles,
        labeller: FrameLabeller,
    ) -> Result<(Self, FormatCounts)> {
        let (mut series, mut census) = (FileSeries::default(), FormatCounts::default());
        let ledger = IngestLog::open(folder, &mark.input, mark.ledger, |line| {
            if let (IngestStatus::New, Some((_, grade))) =
                (known.standing(&line.file)?, split_image_name(&line.file))
            {
                census.add(grade);
            }
            known.take(&line.file, line.stamp);
            learn(&line, &known, &mut series);
            Ok(())
        })?;
        let current = mark
            .unfinished
            .clone()
            .map(|PartlyReadFile { stem, is_late, .. }| IngestDecision { stem, is_late });
        let (length, input) = (mark.ledger, mark.input.clone());
        Ok((
            Self { ledger, length, input, known, series, labeller, current, has_met_a_repeat: false },
            census,
        ))
    }

    /// The arrival of a frame, at `position` if its file has several, unless the file is no news.
    pub fn admit(
        &mut self,
        ticket: &ReadyFile,
        frame: DecodedFrame,
        position: Option<u64>,
    ) -> Result<Option<FeedFrame>> {
        let ReadyFile { entry, name_times, visit } = ticket;
        if let (ReadAttempt::First(stamp) | ReadAttempt::Again(stamp), None | Some(0)) = (visit, position) {
            let time = frame.metadata.timing.stated.as_ref().map(|stated| stated.utc).or(entry.name_time);
            self.current = self.start_file(ticket, *stamp, time, position.is_some())?;
        }
        let Some(IngestDecision { stem, is_late }) = self.current.clone() else { return Ok(None) };
        let name = self.known.frame_name(&stem, position);
        let (origin, progress) = self.labeller.label(entry, name, frame.metadata, position);
        let unfinished = progress.next.map(|next| PartlyReadFile {
            file: entry.file.clone().into(),
            name_time: entry.name_time,
            stem,
            is_late,
            next,
        });
        let (input, ledger, clock) = (self.input.clone(), self.length, progress.clock);
        let mark = WatchCursor { input, ledger, clock, name_times: *name_times, unfinished };
        Ok(Some(FeedFrame {
            origin,
            image: if is_late { Err(DropReason::Late.into()) } else { frame.image.map(Arc::new) },
            bookmark: Bookmark::new(self.labeller.frames(), FeedPosition::Watch(mark)),
        }))
    }

    /// Passes over a dark, a flat or a bias.
    pub fn skip(&mut self, ticket: &ReadyFile) -> Result<()> {
        self.labeller.skip(&ticket.entry);
        let (ReadAttempt::First(stamp) | ReadAttempt::Again(stamp)) = ticket.visit else { return Ok(()) };
        self.enter(&self.line(ticket, stamp))
    }

    fn start_file(
        &mut self,
        ticket: &ReadyFile,
        stamp: FileVersion,
        time: Option<Timestamp>,
        has_several: bool,
    ) -> Result<Option<IngestDecision>> {
        let line = self.line(ticket, stamp);
        let file = &line.file;
        let is_repeat = matches!(ticket.visit, ReadAttempt::Again(_)) && !self.series.is_newer(file, time);
        let is_late = !is_repeat && self.series.is_late(file, time);
        if is_late {
            tracing::warn!("dropping {file}: {}", DropReason::Late);
        }
        if is_repeat && !std::mem::replace(&mut self.has_met_a_repeat, true) {
            tracing::warn!(
                "{file} has changed since it was taken; such files are read again only if they state a later time"
            );
        }
        let line = IngestEntry { time, has_several, is_processed: !is_repeat && !is_late, ..line };
        if is_repeat {
            return self.enter(&IngestEntry { stem: String::new(), ..line }).map(|()| None);
        }
        self.enter(&line)?;
        Ok(Some(IngestDecision { stem: line.stem, is_late }))
    }

    /// The line of a file that is not processed.
    fn line(&self, ticket: &ReadyFile, stamp: FileVersion) -> IngestEntry {
        let mut stem = names::stem(&ticket.entry.file);
        // Counting its copies would take longer with each, for a camera that has one name for every frame.
        if matches!(ticket.visit, ReadAttempt::Again(_)) {
            stem = format!("{stem}-{}", self.labeller.frames());
        }
        let (file, stem) = (spelling(&ticket.entry.file).into(), self.known.unused_stem(&stem));
        IngestEntry { file, stamp, stem, has_several: false, is_processed: false, time: None }
    }

    fn enter(&mut self, line: &IngestEntry) -> Result<()> {
        learn(line, &self.known, &mut self.series);
        self.length = self.ledger.add(line)?;
        Ok(())
    }
}

fn learn(line: &IngestEntry, known: &KnownFiles, series: &mut FileSeries) {
    known.claim(&line.stem, line.has_several);
    if line.is_processed {
        series.extend(&line.file, line.time);
    }
}
