//! Enters each file in the ingest log as its first frame comes, and drops files that are late or repeated.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use parking_lot::Mutex;

use super::ingest::{FileVersion, IngestEntry, IngestIndex, IngestLog, IngestStatus, path_text};
use super::scheduler::{ReadAttempt, ReadyFile};
use crate::formats::{DecodedFrame, split_image_name};
use crate::sources::bookmark::{Bookmark, FeedPosition, FileProgress, PartlyReadFile, WatchCursor};
use crate::sources::feed::{FeedFrame, FrameDropReason};
use crate::sources::labeller::{FrameLabeller, output_stem};
use crate::sources::selection::{FormatCounts, natural_order};

/// Only this many of the most recent series are remembered.
const MAX_SERIES: usize = 256;

/// Turns the decoded frames of a watched folder into those of its feed, and records their files.
pub struct IngestRecorder {
    pub log: IngestLog,
    pub index: Arc<Mutex<IngestIndex>>,
    series: NumberedFileSeries,
    labeller: FrameLabeller,
    /// Its `unfinished` is the file that is being read, or `None` if that is a repeat.
    cursor: WatchCursor,
    has_warned: bool,
}

impl IngestRecorder {
    /// Cuts the log in `folder` back to `cursor`, rebuilds the index from it, and counts its files' formats.
    pub fn open(folder: &Path, cursor: WatchCursor, labeller: FrameLabeller) -> Result<(Self, FormatCounts)> {
        let (mut index, mut series) = (IngestIndex::default(), NumberedFileSeries::default());
        let mut counts = FormatCounts::default();
        let log = IngestLog::open(folder, &cursor.input, cursor.log_length, |entry| {
            if index.mark_taken(&entry.file, entry.version) == IngestStatus::New
                && let Some((_, fidelity)) = split_image_name(&entry.file)
            {
                counts.add(fidelity);
            }
            apply(&entry, &mut index, &mut series);
        })?;
        let index = Arc::new(Mutex::new(index));
        Ok((Self { log, index, series, labeller, cursor, has_warned: false }, counts))
    }

    /// Labels a frame, which is at `position` if its file has several. `None` if the file is a repeat.
    pub fn accept(
        &mut self,
        ready: &ReadyFile,
        frame: DecodedFrame,
        position: Option<u64>,
    ) -> Result<Option<FeedFrame>> {
        let ReadyFile { input, name_times, attempt } = ready;
        if let (ReadAttempt::First(version) | ReadAttempt::Again(version), None | Some(0)) =
            (attempt, position)
        {
            let time = frame.metadata.timing.stated.as_ref().map(|stated| stated.utc).or(input.name_time);
            self.cursor.unfinished = self.start_file(ready, *version, time, position.is_some())?;
        }
        let Some(file) = self.cursor.unfinished.clone() else { return Ok(None) };
        let name = self.index.lock().frame_name(&file.stem, position);
        let (origin, FileProgress { next, timestamper }) =
            self.labeller.label(input, name, frame.metadata, position);
        let image = if file.is_late { Err(FrameDropReason::Late.into()) } else { frame.image.map(Arc::new) };
        let unfinished = next.map(|next| PartlyReadFile { next, ..file });
        let cursor = WatchCursor { timestamper, name_times: *name_times, unfinished, ..self.cursor.clone() };
        let bookmark = Bookmark::new(self.labeller.frames(), FeedPosition::Watch(cursor));
        Ok(Some(FeedFrame { origin, image, bookmark }))
    }

    /// Records a skipped dark, flat or bias.
    pub fn skip(&mut self, ready: &ReadyFile) -> Result<()> {
        self.labeller.skip(&ready.input);
        let (ReadAttempt::First(version) | ReadAttempt::Again(version)) = ready.attempt else {
            return Ok(());
        };
        self.record(&self.new_entry(ready, version))
    }

    /// Records a file whose first frame was taken at `time`. `None` if it only repeats an earlier file.
    fn start_file(
        &mut self,
        ready: &ReadyFile,
        version: FileVersion,
        time: Option<Timestamp>,
        has_several: bool,
    ) -> Result<Option<PartlyReadFile>> {
        let entry = self.new_entry(ready, version);
        let file = &entry.file;
        let is_repeat = matches!(ready.attempt, ReadAttempt::Again(_)) && !self.series.is_newer(file, time);
        let is_late = !is_repeat && self.series.is_late(file, time);
        if is_late {
            tracing::warn!("dropping {file}: {}", FrameDropReason::Late);
        }
        if is_repeat && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "{file} has changed since it was taken; such files are read again only if they state a later time"
            );
        }
        let entry = IngestEntry { time, has_several, is_processed: !is_repeat && !is_late, ..entry };
        if is_repeat {
            return self.record(&IngestEntry { stem: String::new(), ..entry }).map(|()| None);
        }
        self.record(&entry)?;
        let (file, name_time) = (ready.input.file.clone().into(), ready.input.name_time);
        Ok(Some(PartlyReadFile { file, name_time, stem: entry.stem, is_late, next: 0 }))
    }

    /// The entry for a file, as if it were not processed.
    fn new_entry(&self, ready: &ReadyFile, version: FileVersion) -> IngestEntry {
        let mut stem = output_stem(&ready.input.file);
        // Counting its copies would take longer with each, for a camera that has one name for every frame.
        if matches!(ready.attempt, ReadAttempt::Again(_)) {
            stem = format!("{stem}-{}", self.labeller.frames());
        }
        let (file, stem) = (path_text(&ready.input.file).into(), self.index.lock().unused_stem(&stem));
        IngestEntry { file, version, stem, has_several: false, is_processed: false, time: None }
    }

    fn record(&mut self, entry: &IngestEntry) -> Result<()> {
        apply(entry, &mut self.index.lock(), &mut self.series);
        self.cursor.log_length = self.log.add(entry)?;
        Ok(())
    }
}

/// Applies an entry to what is held in memory, both when it is written and when it is replayed.
fn apply(entry: &IngestEntry, index: &mut IngestIndex, series: &mut NumberedFileSeries) {
    index.reserve_stem(&entry.stem, entry.has_several);
    if entry.is_processed {
        series.extend(&entry.file, entry.time);
    }
}

/// Tells a file that comes too late from one that merely sorts early.
///
/// A series is the files of one folder whose names differ only in their numbers. A number within a
/// word, as in `M31_007` or `cam2_007`, is part of the name unless it is the last.
#[derive(Default)]
struct NumberedFileSeries {
    /// The most recent first.
    ends: VecDeque<LastFileOfSeries>,
}

/// The last file that was processed of one series.
struct LastFileOfSeries {
    pattern: PathBuf,
    file: String,
    time: Option<Timestamp>,
}

impl NumberedFileSeries {
    /// Notes that `file`, taken at `time`, is processed.
    fn extend(&mut self, file: &str, time: Option<Timestamp>) {
        let pattern = pattern(file);
        let before = self.ends.iter().position(|end| end.pattern == pattern);
        let time = time.or(before.and_then(|before| self.ends.remove(before)?.time));
        self.ends.push_front(LastFileOfSeries { pattern, file: file.into(), time });
        self.ends.truncate(MAX_SERIES);
    }

    /// Whether `file` belongs before the last of its series.
    fn is_late(&self, file: &str, time: Option<Timestamp>) -> bool {
        let end = self.end(file).filter(|end| natural_order(Path::new(file), Path::new(&end.file)).is_lt());
        end.is_some_and(|end| match time.zip(end.time) {
            Some((time, last)) => time <= last,
            // Without times, only a counter proves an order.
            None => before_last_number(file) == before_last_number(&end.file),
        })
    }

    /// Whether `time` shows `file` to be newer than the last of its series. If that had the same name, any
    /// other time does, or one wrong date would shut out a camera that has one name for every frame.
    fn is_newer(&self, file: &str, time: Option<Timestamp>) -> bool {
        let is_after = |end: &LastFileOfSeries| {
            time.zip(end.time).is_some_and(|(time, last)| time > last || end.file == file && time != last)
        };
        self.end(file).is_some_and(is_after)
    }

    fn end(&self, file: &str) -> Option<&LastFileOfSeries> {
        let pattern = pattern(file);
        self.ends.iter().find(|end| end.pattern == pattern)
    }
}

/// What the files of a series have in common.
fn pattern(file: &str) -> PathBuf {
    let stem = Path::new(stem(file));
    let name = stem.file_name().unwrap_or_default().to_string_lossy();
    let head = name.rfind(is_digit).map_or(&*name, |last| name[..last].trim_end_matches(is_digit));
    let words = head.split_inclusive(|letter: char| !letter.is_alphanumeric());
    let mut pattern: String = words
        .map(|word| if word.starts_with(is_digit) { word.replace(is_digit, "") } else { word.into() })
        .collect();
    pattern.push_str(name[head.len()..].trim_start_matches(is_digit));
    stem.with_file_name(pattern + "#")
}

fn before_last_number(file: &str) -> &str {
    stem(file).trim_end_matches(|letter| !is_digit(letter)).trim_end_matches(is_digit)
}

fn stem(file: &str) -> &str {
    split_image_name(file).map_or(file, |(stem, _)| stem)
}

fn is_digit(letter: char) -> bool {
    letter.is_ascii_digit()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_earlier_file_of_the_same_series_is_late() {
        let at = |second| Timestamp::from_second(second).ok();
        for (last, file, time, is_late) in [
            ("f10.fits", "f9.fits", at(9), true),
            ("f10.fits", "f9.fits", None, true),
            ("10.png", "9.png", None, true),
            ("n/2026-03-02T00-00-01_-10.1C.fits", "n/2026-03-01T23-59-59_-9.9C.fits", at(9), true),
            ("f10.fits", "f1.fits", at(11), false),
            ("f10.fits", "f11.fits", at(9), false),
            ("M42_010.fits", "M31_001.fits", at(9), false),
            ("NGC 7000_10.tif", "NGC 891_1.tif", None, false),
            ("n2/f10.fits", "n1/f9.fits", at(9), false),
            ("f10_red.fits", "f9_blue.fits", at(9), false),
        ] {
            let mut series = NumberedFileSeries::default();
            series.extend(last, at(10));
            series.extend("other_1.fits", at(0));
            assert_eq!(series.is_late(file, time), is_late, "{file} after {last}");
        }
    }

    #[test]
    fn one_wrong_date_does_not_shut_out_a_camera_with_one_file_name() {
        let (at, mut series) = (|second| Timestamp::from_second(second).ok(), NumberedFileSeries::default());
        series.extend("latest.fits", at(1_000_000));
        assert!(series.is_newer("latest.fits", at(11)) && !series.is_newer("latest.fits", at(1_000_000)));
    }
}
