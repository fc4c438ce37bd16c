//! The thread that decides which file is next, and when.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Select, Sender, TryRecvError};

use super::completion::{Completeness, CompletionCheck};
use super::finder::{FileFilter, FileFinder};
use super::ingest::{FileVersion, IngestStatus, path_text};
use crate::sources::bookmark::{PartlyReadFile, WatchCursor};
use crate::sources::config::Config;
use crate::sources::feed::FeedStatusHandle;
use crate::sources::labeller::InputFile;
use crate::sources::timestamps::FileNameTimes;

/// How often an incomplete file is checked, besides when there is an event for it.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long to wait for a file that would change how the first is read: the frame that it previews, or
/// one with the same time in its name.
const GRACE_TIME: Duration = Duration::from_secs(1);

/// A complete file whose turn has come.
pub struct ReadyFile {
    pub input: InputFile,
    /// The state after this file's name.
    pub name_times: FileNameTimes,
    pub attempt: ReadAttempt,
}

/// Whether a file has been read before.
pub enum ReadAttempt {
    First(FileVersion),
    /// A file of this name has been taken, and this one differs from it.
    Again(FileVersion),
    /// It was partly read before a restart, up to the frame at the position `next`.
    Resumed {
        next: u64,
    },
}

/// Takes files from the head of the queue as they become complete.
pub struct FileScheduler {
    finder: FileFinder,
    completion: CompletionCheck,
    name_times: FileNameTimes,
    reads_names: bool,
    /// A file to resume before any other.
    unfinished: Option<PartlyReadFile>,
    /// Since when the counts of the formats have called for another selection than the current one.
    reselect_since: Option<Instant>,
    /// Since when the first file with a time in its name has been waiting for a second.
    alone_since: Option<Instant>,
    has_taken: bool,
}

enum SchedulerAction {
    Take(ReadyFile),
    /// Wait for an event or the next scan, but at most this long.
    Wait(Duration),
}

impl FileScheduler {
    pub fn new(finder: FileFinder, config: &Config, cursor: WatchCursor) -> Self {
        Self {
            finder,
            completion: CompletionCheck::new(config),
            name_times: cursor.name_times,
            reads_names: config.time_in_name,
            unfinished: cursor.unfinished,
            reselect_since: None,
            alone_since: None,
            has_taken: false,
        }
    }

    /// Sends files until `stop` is closed.
    pub fn run(mut self, output: &Sender<ReadyFile>, stop: &Receiver<()>, status: &FeedStatusHandle) {
        while stop.try_recv() == Err(TryRecvError::Empty) {
            let next_scan = self.finder.update();
            let is_full = output.is_full();
            let step = if is_full { SchedulerAction::Wait(Duration::MAX) } else { self.step() };
            status.set_waiting(self.finder.filter.queue.waiting());
            match step {
                SchedulerAction::Take(ready) => {
                    status.add_in_flight(1);
                    let _ = output.send(ready);
                }
                SchedulerAction::Wait(longest) => {
                    let mut select = Select::new();
                    select.recv(stop);
                    select.recv(&self.finder.tree.events.queue);
                    if is_full {
                        select.send(output);
                    }
                    let until_scan = next_scan.map(|time| time.saturating_duration_since(Instant::now()));
                    let _ = select.ready_timeout(longest.min(until_scan.unwrap_or(GRACE_TIME)));
                }
            }
        }
    }

    fn step(&mut self) -> SchedulerAction {
        if let Some(ready) = self.finder.tree.exists().then(|| self.resume()).flatten() {
            return SchedulerAction::Take(ready);
        }
        if !self.update_selection() || self.awaits_second_name() {
            return SchedulerAction::Wait(POLL_INTERVAL);
        }
        let FileFilter { queue, root, .. } = &mut self.finder.filter;
        let Some((file, pending)) = queue.iter_mut().next() else {
            return SchedulerAction::Wait(if queue.is_behind() { Duration::ZERO } else { Duration::MAX });
        };
        let version = match self.completion.check(&root.join(file), pending) {
            Completeness::Complete(version) => Some(version),
            Completeness::Gone => None,
            Completeness::Incomplete => {
                // The files behind it can settle meanwhile.
                queue.iter_mut().for_each(|(file, pending)| pending.start_timing(|| root.join(file)));
                return SchedulerAction::Wait(POLL_INTERVAL);
            }
        };
        let ready = queue.pop().zip(version).and_then(|(file, version)| self.take(file, version));
        ready.map_or(SchedulerAction::Wait(Duration::ZERO), SchedulerAction::Take)
    }

    fn resume(&mut self) -> Option<ReadyFile> {
        let unfinished = self.unfinished.take()?;
        let input = InputFile { file: unfinished.file.into(), name_time: unfinished.name_time };
        let exists = self.finder.filter.root.join(&input.file).exists();
        let attempt = ReadAttempt::Resumed { next: unfinished.next };
        exists.then_some(ReadyFile { input, name_times: self.name_times, attempt })
    }

    /// Selects the formats that their counts call for, and tells whether they were selected already.
    /// A preview may come before its frame, so worse formats are let in only after a while.
    fn update_selection(&mut self) -> bool {
        let filter = &mut self.finder.filter;
        let selection = filter.format_counts.selection().unwrap_or(filter.selection);
        if selection == filter.selection {
            self.reselect_since = None;
            return true;
        }
        if selection > filter.selection || grace_has_passed(&mut self.reselect_since) {
            (filter.selection, self.reselect_since) = (selection, None);
            filter.queue.reset();
        }
        false
    }

    /// Whether to wait for a second file, since one name can't show whether the names are times.
    fn awaits_second_name(&mut self) -> bool {
        let queue = &self.finder.filter.queue;
        let is_alone =
            queue.waiting() == 1 && queue.names().any(|file| self.name_times.would_start_with(file));
        self.reads_names && is_alone && !grace_has_passed(&mut self.alone_since)
    }

    /// Takes a complete file, unless this version of it has been taken.
    fn take(&mut self, file: PathBuf, version: FileVersion) -> Option<ReadyFile> {
        let FileFilter { index, queue, .. } = &self.finder.filter;
        let status = index.lock().mark_taken(&path_text(&file), version);
        let (attempt, name_time) = match status {
            IngestStatus::Taken(taken) if taken == version => return None,
            // The time in its name was the earlier file's.
            IngestStatus::Taken(_) => (ReadAttempt::Again(version), None),
            IngestStatus::New | IngestStatus::Seen => {
                // The first name is checked against the whole backlog, as in `skysift run`.
                let ahead = queue.names().take(if self.has_taken { 1 } else { usize::MAX });
                let name_time = self.reads_names.then(|| self.name_times.read(&file, ahead));
                (ReadAttempt::First(version), name_time.flatten())
            }
        };
        self.has_taken = true;
        Some(ReadyFile { input: InputFile { file, name_time }, name_times: self.name_times, attempt })
    }
}

/// The wait starts with the first call.
fn grace_has_passed(since: &mut Option<Instant>) -> bool {
    since.get_or_insert_with(Instant::now).elapsed() >= GRACE_TIME
}
