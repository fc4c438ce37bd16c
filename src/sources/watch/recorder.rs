//! Decides which frames of a file are new, enters the file in the ingest log, and labels those frames.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use jiff::Timestamp;

use super::frozen::FrozenPictureCheck;
use super::history::IngestHistory;
use super::ingest::{IngestEntry, IngestProgress, IngestStep};
use super::reading::WatchedFrame;
use super::version::{FileVersion, path_text};
use crate::formats::DecodedFrame;
use crate::formats::time::ExposureTiming;
use crate::sources::bookmark::{Bookmark, FeedPosition, FileProgress, PartlyReadFile, WatchCursor};
use crate::sources::config::Config;
use crate::sources::feed::{FeedFrame, FrameDropReason};
use crate::sources::labeller::{FrameLabeller, InputFile, output_stem};
use crate::sources::timestamps::FileNameTimes;

/// Turns the decoded frames of a watched folder into those of its feed.
pub struct IngestRecorder {
    pub history: IngestHistory,
    /// The frames that are ready for the feed.
    pub frames: VecDeque<FeedFrame>,
    pub frozen: FrozenPictureCheck,
    root: PathBuf,
    labeller: FrameLabeller,
    /// The path for which the log was begun.
    log_input: String,
    name_times: FileNameTimes,
    reads_names: bool,
    state: FileState,
    has_started: bool,
    has_logged_copy: bool,
}

/// The file whose frames come.
pub struct FileInTurn<'a> {
    pub file: &'a Path,
    pub version: FileVersion,
    /// The versions that were overwritten unread, just before this one.
    pub lost_before: u64,
}

/// How far the frames of a file have come.
#[derive(Default)]
enum FileState {
    #[default]
    Unopened,
    /// It starts like a file that was taken, but goes on differently. Its first frame is to come again.
    Replaced,
    /// It starts like a file that was taken, whose entry this is, with the timing of the first frame.
    Repeating(IngestEntry, IngestProgress, ExposureTiming),
    /// Its frames are new.
    Delivering(IngestEntry, IngestProgress),
}

/// Which frame of a file is wanted next.
pub enum WantedFrame {
    Next,
    At(u64),
    None,
}

impl IngestRecorder {
    pub fn new(
        root: PathBuf,
        history: IngestHistory,
        config: &Config,
        frames: u64,
        cursor: WatchCursor,
    ) -> Self {
        Self {
            history,
            frames: VecDeque::new(),
            frozen: FrozenPictureCheck::default(),
            root,
            labeller: FrameLabeller::new(config, frames, cursor.timestamper),
            log_input: cursor.input,
            name_times: cursor.name_times,
            reads_names: config.time_in_name,
            state: FileState::Unopened,
            has_started: false,
            has_logged_copy: false,
        }
    }

    pub fn is_between_files(&self) -> bool {
        matches!(self.state, FileState::Unopened)
    }

    /// Whether `file` would be the first with a time in its name.
    pub fn would_start_name_times(&self, file: &Path) -> bool {
        self.reads_names && self.name_times.would_start_with(file)
    }

    /// Takes a frame. The files `ahead` are those that wait.
    pub fn accept<'a>(
        &mut self,
        turn: &FileInTurn,
        frame: WatchedFrame,
        ahead: impl Iterator<Item = &'a Path>,
    ) -> Result<WantedFrame> {
        match std::mem::take(&mut self.state) {
            FileState::Unopened => {
                self.frozen.note(&frame, Instant::now());
                match self.history.original(&self.root, turn.file, turn.version, &frame)? {
                    Some(original) => return self.start_repeat(turn, original, frame),
                    None => self.start_new(turn, frame, ahead)?,
                }
            }
            FileState::Replaced => self.start_new(turn, frame, ahead)?,
            FileState::Repeating(entry, progress, timing) => {
                return self.repeat(turn, entry, progress, timing, frame);
            }
            FileState::Delivering(entry, progress) => self.deliver(turn.file, entry, progress, frame)?,
        }
        Ok(WantedFrame::Next)
    }

    /// Records how far the file's frames came, which was to its end if it `is_finished`.
    pub fn close_file(&mut self, is_finished: bool) -> Result<()> {
        match std::mem::take(&mut self.state) {
            FileState::Delivering(entry, progress) if entry.has_several => {
                self.record(&entry, IngestProgress { step: IngestStep::Advanced, is_finished, ..progress })
            }
            FileState::Repeating(entry, progress, _) if is_finished => {
                self.record(&entry, IngestProgress { step: IngestStep::Skipped, is_finished, ..progress })
            }
            _ => Ok(()),
        }
    }

    /// Records a skipped dark, flat or bias.
    pub fn skip_calibration<'a>(
        &mut self,
        turn: &FileInTurn,
        ahead: impl Iterator<Item = &'a Path>,
    ) -> Result<()> {
        let is_new = self.history.index.entry_of_path(&path_text(turn.file)).is_none();
        let name_time = is_new.then(|| self.name_time(turn.file, ahead)).flatten();
        self.labeller.skip(&InputFile { file: turn.file.into(), name_time });
        self.record(&self.new_entry(turn.file, turn.version), IngestProgress::skipped(None))
    }

    /// Delivers a dropped frame in place of one that can't be read any more.
    pub fn drop_frame(&mut self, file: &Path, reason: FrameDropReason) -> Result<()> {
        tracing::warn!("dropping {}: {reason}", file.display());
        let entry = self.new_entry(file, FileVersion::MISSING);
        self.record(&entry, IngestProgress { step: IngestStep::Lost, ..IngestProgress::skipped(None) })?;
        self.label(file, &entry, DecodedFrame::unreadable(reason.into()), None);
        Ok(())
    }

    fn start_new<'a>(
        &mut self,
        turn: &FileInTurn,
        first: WatchedFrame,
        ahead: impl Iterator<Item = &'a Path>,
    ) -> Result<()> {
        let before = self.history.entry_of_path(turn.file)?;
        let has_several = first.position.is_some();
        // The versions of a file that grows are no separate frames.
        let lost = before
            .as_ref()
            .map_or(0, |_| if has_several { turn.lost_before.min(1) } else { turn.lost_before });
        (0..lost).try_for_each(|_| self.drop_frame(turn.file, FrameDropReason::Overwritten))?;
        // The time in a name that is used again was the earlier file's.
        let name_time = before.is_none().then(|| self.name_time(turn.file, ahead)).flatten();
        let time = first.frame.metadata.timing.stated.as_ref().map(|stated| stated.utc).or(name_time);
        let entry = self.new_entry(turn.file, turn.version);
        let is_late = self.history.counters.is_late(&entry.file, time);
        if is_late {
            tracing::warn!("dropping {}: {}", entry.file, FrameDropReason::Late);
        }
        let progress = IngestProgress::skipped(first.fingerprint);
        self.deliver(
            turn.file,
            IngestEntry { time, has_several, is_processed: !is_late, ..entry },
            progress,
            first,
        )
    }

    /// Skips a copy, or looks for new frames at the end of a file that may have grown.
    fn start_repeat(
        &mut self,
        turn: &FileInTurn,
        original: IngestEntry,
        first: WatchedFrame,
    ) -> Result<WantedFrame> {
        let file = path_text(turn.file).into_owned();
        if original.file != file && !std::mem::replace(&mut self.has_logged_copy, true) {
            tracing::info!("skipping copies of frames that were taken, of which {file} is the first");
        }
        let earlier = original.progress.unwrap_or(IngestProgress::skipped(None));
        let is_unchanged = original.version == turn.version;
        let progress = IngestProgress { step: IngestStep::Skipped, first: first.fingerprint, ..earlier };
        let has_several = original.has_several || first.position.is_some();
        let entry = IngestEntry { file, version: turn.version, has_several, ..original };
        if first.position.is_none() || earlier.next == u64::MAX || earlier.is_finished && is_unchanged {
            self.record(&entry, IngestProgress { is_finished: true, ..progress })?;
            return Ok(WantedFrame::None);
        }
        // The last frame that was taken shows whether the file has only grown.
        let progress = IngestProgress { last: progress.last.filter(|_| !is_unchanged), ..progress };
        let timing = first.frame.metadata.timing.clone();
        self.repeat(turn, entry, progress, timing, first)
    }

    fn repeat(
        &mut self,
        turn: &FileInTurn,
        entry: IngestEntry,
        progress: IngestProgress,
        first_timing: ExposureTiming,
        frame: WatchedFrame,
    ) -> Result<WantedFrame> {
        let position = frame.position.unwrap_or(0);
        if position >= progress.next {
            self.labeller.return_to_file(&first_timing, entry.time);
            return self.deliver(turn.file, entry, progress, frame).map(|()| WantedFrame::Next);
        }
        let differs = progress.last.zip(frame.fingerprint).is_some_and(|(last, now)| last != now.pixels);
        if position + 1 == progress.next && differs {
            self.state = FileState::Replaced;
            return Ok(WantedFrame::At(0));
        }
        let wanted = progress.next - u64::from(progress.last.is_some());
        self.state = FileState::Repeating(entry, progress, first_timing);
        Ok(if wanted > position + 1 { WantedFrame::At(wanted) } else { WantedFrame::Next })
    }

    /// Delivers a new frame. The first of a reading is logged.
    fn deliver(
        &mut self,
        file: &Path,
        entry: IngestEntry,
        before: IngestProgress,
        frame: WatchedFrame,
    ) -> Result<()> {
        let WatchedFrame { mut frame, position, fingerprint, .. } = frame;
        let progress = IngestProgress {
            step: IngestStep::Started,
            next: position.unwrap_or(0) + 1,
            last: fingerprint.map(|fingerprint| fingerprint.pixels),
            is_finished: position.is_none(),
            ..before
        };
        if before.step != IngestStep::Started {
            self.record(&entry, progress)?;
        }
        if !entry.is_processed {
            frame.image = Err(FrameDropReason::Late.into());
        }
        self.label(file, &entry, frame, position);
        self.state = FileState::Delivering(entry, progress);
        Ok(())
    }

    fn label(&mut self, file: &Path, entry: &IngestEntry, frame: DecodedFrame, position: Option<u64>) {
        let name = self.history.index.stems.frame_name(&entry.stem, position);
        // A time that the frame states comes before this one.
        let input = InputFile { file: file.into(), name_time: entry.time };
        let (origin, FileProgress { next, timestamper }) =
            self.labeller.label(&input, name, frame.metadata, position);
        let cursor = WatchCursor {
            input: self.log_input.clone(),
            log_length: self.history.log_length,
            timestamper,
            name_times: self.name_times,
            unfinished: next.map(|next| PartlyReadFile { file: file.into(), next }),
        };
        let bookmark = Bookmark::new(self.labeller.frames(), FeedPosition::Watch(cursor));
        self.frames.push_back(FeedFrame { origin, image: frame.image.map(Arc::new), bookmark });
    }

    /// The time in a new file's name. The first name is checked against the whole backlog, as in `skysift run`.
    fn name_time<'a>(&mut self, file: &Path, ahead: impl Iterator<Item = &'a Path>) -> Option<Timestamp> {
        let ahead = ahead.take(if std::mem::replace(&mut self.has_started, true) { 1 } else { usize::MAX });
        // Those in other folders may be copies.
        let ahead = ahead.filter(|other| *other != file && other.parent() == file.parent());
        self.reads_names.then(|| self.name_times.read(file, ahead))?
    }

    /// The entry for a file, as if it were not processed.
    fn new_entry(&self, file: &Path, version: FileVersion) -> IngestEntry {
        let (index, text) = (&self.history.index, path_text(file).into_owned());
        let is_reused = index.entry_of_path(&text).is_some();
        let stem = index.stems.unused(&output_stem(file), is_reused, self.labeller.frames());
        IngestEntry {
            file: text,
            version,
            stem,
            has_several: false,
            is_processed: false,
            time: None,
            progress: None,
        }
    }

    fn record(&mut self, entry: &IngestEntry, progress: IngestProgress) -> Result<()> {
        self.history.record(IngestEntry { progress: Some(progress), ..entry.clone() })
    }
}
