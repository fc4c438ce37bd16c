//! The watcher's thread. It takes the frames of the file whose turn it is, and never waits for the engine.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, Select, Sender, TryRecvError};

use super::completion::{BlankTailCheck, FrameTail, PendingFile};
use super::dispatcher::ReadingDispatcher;
use super::events::FileChange;
use super::finder::{FileFinder, has_counter};
use super::ingest::IngestEntry;
use super::queue::FileTurn;
use super::reading::ReadingMessage;
use super::recorder::{FileInTurn, IngestRecorder, WantedFrame};
use super::replay::is_intact;
use super::rewrites::{MIN_VERSION_LIFE, POLL_INTERVAL};
use super::version::{FileVersion, path_text};
use crate::sources::copies::series_pattern;
use crate::sources::feed::{FeedFrame, FeedStatusHandle, FrameDropReason};

/// How long to wait for a file that would change how the first is read: the original that it is a copy of, or
/// one with the same time in its name.
const GRACE_TIME: Duration = Duration::from_secs(1);

/// What a feed has to see to before it takes new files.
pub struct RestartWork {
    /// The files that an earlier feed took after the bookmark.
    pub taken: Vec<IngestEntry>,
    /// The file that the bookmark lies in.
    pub unfinished: Option<PathBuf>,
}

pub struct FileScheduler {
    finder: FileFinder,
    dispatcher: ReadingDispatcher,
    recorder: IngestRecorder,
    blank_tails: BlankTailCheck,
    restart: Option<RestartWork>,
    /// The file whose turn ended last, unless that was a copy.
    previous: Option<PathBuf>,
}

enum SchedulerStep {
    Done,
    /// Nothing can be done before an event, a poll, or a message from the reading at this place in the queue.
    Wait(Option<usize>),
}

impl FileScheduler {
    pub fn new(
        finder: FileFinder,
        dispatcher: ReadingDispatcher,
        recorder: IngestRecorder,
        restart: RestartWork,
    ) -> Self {
        let (blank_tails, restart) = (BlankTailCheck::default(), Some(restart));
        Self { finder, dispatcher, recorder, blank_tails, restart, previous: None }
    }

    /// Sends frames until `stop` is closed.
    pub fn run(
        mut self,
        output: &Sender<Result<FeedFrame>>,
        stop: &Receiver<()>,
        status: &FeedStatusHandle,
    ) -> Result<()> {
        while stop.try_recv() == Err(TryRecvError::Empty) {
            let next_scan = self.finder.update(&mut self.recorder.history.index);
            let step = self.step()?;
            let (queue, frames) = (&self.finder.queue, &mut self.recorder.frames);
            status.set_waiting(queue.waiting());
            status.set_camera_fault(self.recorder.frozen.fault.clone());
            if let Some(frame) = frames.pop_front_if(|_| !output.is_full()) {
                let _ = output.send(Ok(frame));
            } else if let SchedulerStep::Wait(place) = step {
                let mut select = Select::new();
                select.recv(stop);
                select.recv(&self.finder.tree.events.queue);
                if !frames.is_empty() {
                    select.send(output);
                }
                if let Some(reading) = place.and_then(|place| queue.turns[place].reading.as_ref()) {
                    select.recv(&reading.messages);
                }
                let poll = (!self.finder.is_idle()).then(|| Instant::now() + POLL_INTERVAL);
                let _ = select.ready_deadline(poll.map_or(next_scan, |poll| poll.min(next_scan)));
            }
        }
        Ok(())
    }

    fn step(&mut self) -> Result<SchedulerStep> {
        self.dispatcher.read_rewrites(&mut self.finder)?;
        if self.recorder.is_between_files() && !self.prepare()? {
            return Ok(SchedulerStep::Wait(None));
        }
        let is_gone = self.dispatcher.read_ahead(&mut self.finder)?;
        if !self.recorder.frames.is_empty() {
            return Ok(SchedulerStep::Wait(None));
        } else if is_gone {
            return self.drop_missing().map(|()| SchedulerStep::Done);
        }
        let Some(reading) = self.finder.queue.turns.front_mut().and_then(|turn| turn.reading.as_mut()) else {
            return Ok(SchedulerStep::Wait(None));
        };
        if reading.peek()?.is_none() {
            return Ok(SchedulerStep::Wait(Some(0)));
        }
        if self.recorder.is_between_files()
            && let Some(step) = self.look_ahead()?
        {
            return Ok(step);
        }
        self.take_message().map(|()| SchedulerStep::Done)
    }

    /// Does what is due between two files, and tells whether the next may be taken.
    fn prepare(&mut self) -> Result<bool> {
        if !self.finder.update_selection(&self.recorder.history.index) {
            return Ok(false);
        }
        if let Some(RestartWork { taken, unfinished }) = self.restart.take_if(|_| self.finder.tree.exists()) {
            for entry in &taken {
                let file = Path::new(&entry.file);
                if !self.finder.queue.is_moved(file, entry.version)
                    && !is_intact(self.finder.root(), entry, &self.dispatcher.decoder)
                {
                    self.recorder.drop_frame(file, FrameDropReason::Interrupted)?;
                }
            }
            // They came in an order that their names and times may not show.
            let (root, queue) = (&self.finder.tree.scope.root, &mut self.finder.queue);
            queue.order_arrivals(root, &self.dispatcher.config);
            queue.put_first(unfinished.into_iter().chain(taken.into_iter().map(|entry| entry.file.into())));
        }
        if self.recorder.history.index.is_due_to_forget() && self.finder.tree.exists() {
            self.recorder.history.forget_all_but(&self.finder.present_files())?;
        }
        Ok(true)
    }

    /// Holds back the first file if the second may change how it is read, or lets the second go first.
    fn look_ahead(&mut self) -> Result<Option<SchedulerStep>> {
        if self.finder.queue.turns.front().is_some_and(|turn| !self.finder.is_selected(&turn.file)) {
            self.end_turn();
            return Ok(Some(SchedulerStep::Done));
        }
        let mut turns = self.finder.queue.turns.iter_mut();
        let Some(FileTurn { file, reading: Some(reading), held_bytes, .. }) = turns.next() else {
            return Ok(None);
        };
        let wait = |place| (reading.started.elapsed() < GRACE_TIME).then_some(SchedulerStep::Wait(place));
        let (wait_for_file, wait_for_frame) = (wait(None), wait(Some(1)));
        let series = |file: &Path| series_pattern(&path_text(file));
        // A copy may be written before its original, whose name the results should have.
        let may_be_copy = held_bytes.is_some() && self.previous.as_deref().map(series) != Some(series(file));
        let Some(second) = turns.next() else {
            // One name can't show whether the names are times.
            return Ok(wait_for_file.filter(|_| may_be_copy || self.recorder.would_start_name_times(file)));
        };
        if !may_be_copy || second.held_bytes.is_some() && second.file == *file {
            return Ok(None);
        }
        let Some(next) = &mut second.reading else { return Ok(wait_for_file) };
        let is_same = match (reading.peek()?, next.peek()?) {
            (Some(ReadingMessage::Frame(first)), Some(ReadingMessage::Frame(next))) => {
                first.fingerprint.is_some() && first.fingerprint == next.fingerprint
            }
            (_, None) => return Ok(wait_for_frame),
            _ => false,
        };
        // Of two rewritten names, one with a counter is the original.
        if is_same && (second.held_bytes.is_none() || has_counter(&second.file) && !has_counter(file)) {
            self.finder.queue.turns.swap(0, 1);
            return Ok(Some(SchedulerStep::Done));
        }
        Ok(None)
    }

    /// Acts on the next message of the first file's reading.
    fn take_message(&mut self) -> Result<()> {
        let mut turns = self.finder.queue.turns.iter_mut();
        let Some(FileTurn { file, reading: Some(reading), lost_before, .. }) = turns.next() else {
            return Ok(());
        };
        let (settled, started, ahead) = (reading.file, reading.started, turns.map(|turn| &*turn.file));
        let turn = FileInTurn { file, version: settled.version, lost_before: *lost_before };
        match reading.next()? {
            Some(ReadingMessage::Frame(frame)) => {
                let tail = FrameTail {
                    zeros: frame.trailing_zeros,
                    pixels: frame.fingerprint.map(|fingerprint| fingerprint.pixels),
                    time: frame.frame.metadata.timing.stated.as_ref().map(|stated| stated.utc),
                };
                if frame.position.is_none() && self.blank_tails.is_replacement(file, tail) {
                    self.recorder.drop_frame(file, FrameDropReason::Overwritten)?;
                }
                if !self.blank_tails.accepts(file, tail, settled.is_final) {
                    return self.try_again(true, false);
                }
                if let Ok(image) = &frame.frame.image {
                    self.dispatcher.frame_bytes = image.bytes.len() as u64;
                    self.finder.queue.rewritten.on_frame(file);
                }
                match self.recorder.accept(&turn, *frame, ahead)? {
                    WantedFrame::Next => {}
                    WantedFrame::At(position) => {
                        *reading = self.dispatcher.read_from(
                            self.finder.tree.scope.root.join(file),
                            settled,
                            position,
                        )?;
                    }
                    WantedFrame::None => {
                        self.finish_file();
                        self.previous = None;
                    }
                }
            }
            Some(ReadingMessage::End) => self.recorder.close_file(true).map(|()| self.finish_file())?,
            Some(ReadingMessage::Calibration) => {
                self.recorder.close_file(false)?;
                self.recorder.skip_calibration(&turn, ahead).map(|()| self.finish_file())?;
            }
            Some(ReadingMessage::Incomplete) => self.try_again(true, false)?,
            Some(ReadingMessage::Interrupted(time)) => {
                self.try_again(false, time - started >= MIN_VERSION_LIFE)?
            }
            None => {}
        }
        Ok(())
    }

    fn end_turn(&mut self) -> Option<(FileTurn, Option<PendingFile>)> {
        let (mut turn, pending) = self.finder.queue.pop()?;
        self.dispatcher.release(&mut turn);
        Some((turn, pending))
    }

    /// Ends the turn of a file that has been read to its end, and sees to what was written to it meanwhile.
    fn finish_file(&mut self) {
        let Some((FileTurn { file, reading: Some(reading), .. }, pending)) = self.end_turn() else { return };
        if let Some(pending) = pending {
            let has_changed = pending.has_seen_other_than(reading.file.version);
            let (queue, previous) = (&mut self.finder.queue, self.previous.as_deref());
            // A name is worth polling if it has no counter, or is all that the camera writes.
            if has_changed || previous == Some(&file) || !has_counter(&file) {
                queue.rewritten.on_read(&file, reading.file);
            }
            if has_changed && !queue.rewritten.on_event(&file, pending.last_change, Instant::now()) {
                queue.add(&file, FileVersion::MISSING);
            }
        }
        self.previous = Some(file);
    }

    /// Keeps the turn of a file whose reading broke off, unless a later version has a turn of its own.
    /// `was_whole` is whether this version lasted long enough to have been a frame.
    fn try_again(&mut self, is_incomplete: bool, was_whole: bool) -> Result<()> {
        self.recorder.close_file(false)?;
        let (root, queue) = (&self.finder.tree.scope.root, &mut self.finder.queue);
        let Some(turn) = queue.turns.front_mut() else { return Ok(()) };
        let Some(settled) = turn.reading.take().map(|reading| reading.file) else { return Ok(()) };
        let (file, version) = (turn.file.clone(), FileVersion::at(&root.join(&turn.file)));
        let is_superseded =
            turn.held_bytes.is_some() && version != settled.version && version != FileVersion::MISSING;
        if is_incomplete {
            queue.rewritten.on_failure(&file);
        }
        if is_superseded {
            let lost = turn.lost_before + u64::from(was_whole);
            self.end_turn();
            self.finder.queue.add_lost(&file, lost);
            return Ok(());
        }
        if turn.held_bytes.is_some() {
            self.dispatcher.release(turn);
            queue
                .pending
                .entry(file.clone())
                .or_insert_with(|| PendingFile::seen_as(settled.version))
                .on_event(FileChange::Finished);
        }
        if let Some(pending) = queue.pending.get_mut(&file).filter(|_| is_incomplete) {
            pending.incomplete = Some(settled.version);
        }
        Ok(())
    }

    /// Ends the turn of a file that is gone. If it was whole and has been deleted, a dropped frame stands for it.
    fn drop_missing(&mut self) -> Result<()> {
        // It may have turned up under another name.
        self.finder.catch_up(&mut self.recorder.history.index);
        let queue = &self.finder.queue;
        let Some(file) = queue.turns.front().filter(|turn| turn.reading.is_none()).map(|turn| &turn.file)
        else {
            return Ok(());
        };
        let path = self.finder.root().join(file);
        if queue.pending.contains_key(file) && path.exists() {
            return Ok(());
        }
        let pending = queue.pending.get(file);
        let is_taken =
            |version| self.recorder.history.index.finished_version(&path_text(file)) == Some(version);
        let is_lost = match pending.and_then(PendingFile::whole_version) {
            Some(version) => !queue.is_moved(file, version) && !is_taken(version),
            None => pending.is_some_and(|pending| pending.is_deleted),
        };
        // The files of a folder that has gone may come back with it.
        if is_lost && path.parent().is_some_and(Path::is_dir) {
            self.recorder.drop_frame(file, FrameDropReason::Deleted)?;
        }
        self.end_turn();
        Ok(())
    }
}
