//! The thread that decides which file is next, and when.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, Select, Sender, TryRecvError};

use super::finder::{FileFilter, FileFinder};
use super::known::{FileVersion, IngestStatus, spelling};
use super::ripeness::{Completeness, CompletionCheck};
use super::{PartlyReadFile, ReadAttempt, ReadyFile};
use crate::sources::label::InputFile;
use crate::sources::name_time::FileNameTimes;
use crate::sources::{Config, FeedStatusHandle};

/// How often a file that is not ripe is looked at, besides when the system speaks of it.
const POLL: Duration = Duration::from_millis(100);
/// How long to wait for a file that would change how the first is read: the frame that it previews, or
/// one with the same time in its name.
const GRACE: Duration = Duration::from_secs(1);

pub struct FileScheduler {
    finder: FileFinder,
    judge: CompletionCheck,
    name_times: FileNameTimes,
    reads_names: bool,
    /// A file to go back to before any other.
    unfinished: Option<PartlyReadFile>,
    /// Since when the census has asked for other grades than are taken.
    overruled_since: Option<Instant>,
    /// Since when the first file with a time in its name has been waiting for a second.
    alone_since: Option<Instant>,
    has_taken: bool,
}

enum SchedulerAction {
    Take(ReadyFile),
    /// For an event or the next search, and at most so long.
    Wait(Duration),
}

impl FileScheduler {
    pub fn new(
        finder: FileFinder,
        config: &Config,
        name_times: FileNameTimes,
        unfinished: Option<PartlyReadFile>,
    ) -> Self {
        Self {
            finder,
            judge: CompletionCheck::new(config),
            name_times,
            reads_names: config.time_in_name,
            unfinished,
            overruled_since: None,
            alone_since: None,
            has_taken: false,
        }
    }

    /// Sends tickets until `stop` is closed.
    pub fn run(
        mut self,
        tickets: &Sender<ReadyFile>,
        stop: &Receiver<()>,
        status: &FeedStatusHandle,
    ) -> Result<()> {
        while stop.try_recv() == Err(TryRecvError::Empty) {
            let next_search = self.finder.update()?;
            let is_full = tickets.is_full();
            let step = if is_full { SchedulerAction::Wait(Duration::MAX) } else { self.step()? };
            status.set_waiting(self.finder.intake.queue.waiting());
            match step {
                SchedulerAction::Take(ticket) => {
                    status.add_under_way(1);
                    let _ = tickets.send(ticket);
                }
                SchedulerAction::Wait(longest) => {
                    let mut select = Select::new();
                    select.recv(stop);
                    select.recv(self.finder.tree.events.queue());
                    if is_full {
                        select.send(tickets);
                    }
                    let until_search = next_search.map(|time| time.saturating_duration_since(Instant::now()));
                    let _ = select.ready_timeout(longest.min(until_search.unwrap_or(GRACE)));
                }
            }
        }
        Ok(())
    }

    fn step(&mut self) -> Result<SchedulerAction> {
        if let Some(ticket) = self.finder.tree.exists().then(|| self.go_back()).flatten() {
            return Ok(SchedulerAction::Take(ticket));
        }
        if !self.agrees_with_census() || self.awaits_second_name() {
            return Ok(SchedulerAction::Wait(POLL));
        }
        let FileFilter { queue, root, .. } = &mut self.finder.intake;
        let Some((file, candidate)) = queue.candidates().next() else {
            return Ok(SchedulerAction::Wait(if queue.is_behind() { Duration::ZERO } else { Duration::MAX }));
        };
        let stamp = match self.judge.judge(&root.join(file), candidate) {
            Completeness::Ripe(stamp) => Some(stamp),
            Completeness::Gone => None,
            Completeness::Unripe => {
                // Those behind it do their waiting meanwhile.
                queue.candidates().for_each(|(file, candidate)| candidate.start_timing(|| root.join(file)));
                return Ok(SchedulerAction::Wait(POLL));
            }
        };
        let ticket = queue.pop().zip(stamp).map(|(file, stamp)| self.take(file, stamp)).transpose()?;
        Ok(ticket.flatten().map_or(SchedulerAction::Wait(Duration::ZERO), SchedulerAction::Take))
    }

    fn go_back(&mut self) -> Option<ReadyFile> {
        let unfinished = self.unfinished.take()?;
        let entry = InputFile { file: unfinished.file.clone().into(), name_time: unfinished.name_time };
        let exists = self.finder.intake.root.join(&entry.file).exists();
        exists.then_some(ReadyFile {
            entry,
            name_times: self.name_times,
            visit: ReadAttempt::Resumed(unfinished),
        })
    }

    /// Whether the queue holds the grades that the census asks for. A preview may come before its frame,
    /// so worse grades are let in only after a while.
    fn agrees_with_census(&mut self) -> bool {
        let intake = &mut self.finder.intake;
        let Some(choice) = intake.census.choice().filter(|&choice| choice != intake.choice) else {
            self.overruled_since = None;
            return true;
        };
        if choice > intake.choice || self.overruled_since.get_or_insert_with(Instant::now).elapsed() >= GRACE
        {
            (intake.choice, self.overruled_since) = (choice, None);
            intake.queue.reset();
        }
        false
    }

    fn awaits_second_name(&mut self) -> bool {
        let queue = &self.finder.intake.queue;
        let is_alone =
            queue.waiting() == 1 && queue.names().any(|file| self.name_times.would_start_with(file));
        self.reads_names && is_alone && self.alone_since.get_or_insert_with(Instant::now).elapsed() < GRACE
    }

    /// The ticket for a ripe file, unless it has been taken as it is.
    fn take(&mut self, file: PathBuf, stamp: FileVersion) -> Result<Option<ReadyFile>> {
        let FileFilter { known, queue, .. } = &self.finder.intake;
        let (visit, name_time) = match known.standing(&spelling(&file))? {
            IngestStatus::Taken(taken) if taken == stamp => return Ok(None),
            // The time in its name was the earlier file's.
            IngestStatus::Taken(_) => (ReadAttempt::Again(stamp), None),
            IngestStatus::New | IngestStatus::Seen => {
                // The whole backlog has a say, as it has in a run.
                let ahead = queue.names().take(if self.has_taken { 1 } else { usize::MAX });
                (
                    ReadAttempt::First(stamp),
                    self.reads_names.then(|| self.name_times.read(&file, ahead)).flatten(),
                )
            }
        };
        self.has_taken = true;
        known.take(&spelling(&file), stamp);
        Ok(Some(ReadyFile { entry: InputFile { file, name_time }, name_times: self.name_times, visit }))
    }
}
