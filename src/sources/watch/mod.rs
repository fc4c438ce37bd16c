//! Follows a folder: the files that are there, and then each new one once it is complete.
//!
//! ```text
//! events, listings -> finder -> queue -> scout -> tickets -> readers -> registrar -> frames
//! ```
//!
//! The scout has a thread of its own. What must outlast the process is in the bookmark, and in a ledger
//! with a line for each file, whose length the bookmark holds.

mod events;
mod finder;
mod index;
mod known;
mod ledger;
mod queue;
mod registrar;
mod ripeness;
mod scope;
mod scout;
mod series;
mod tree;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use self::events::FolderEvents;
use self::finder::FileFinder;
use self::known::{FileVersion, KnownFiles};
pub use self::ledger::IngestLog;
use self::registrar::IngestRecorder;
use self::scope::WatchScope;
use self::scout::FileScheduler;
use self::tree::FolderTree;
use super::bookmark::FeedPosition;
use super::feed::deadline;
use super::label::{FrameLabeller, InputFile};
use super::name_time::FileNameTimes;
use super::readers::{ReaderMessage, ReaderPool};
use super::{Bookmark, Config, Feed, FeedPoll, FeedStatusHandle, clock};
use crate::core::buffer::BufferPool;

/// Files that are ripe and in their final order, ahead of the readers.
const TICKETS: usize = 16;

/// The feed of a watched folder. It never ends.
pub struct WatchFeed {
    root: PathBuf,
    tickets: Receiver<ReadyFile>,
    /// Those that the readers have, oldest first.
    dealt: VecDeque<ReadyFile>,
    readers: ReaderPool,
    registrar: IngestRecorder,
    status: FeedStatusHandle,
    /// It is joined only when it has failed, since a share may hang it.
    scout: Option<JoinHandle<Result<()>>>,
    /// Dropping this stops the scout.
    _stop: Sender<()>,
}

/// A watch's part of a bookmark.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct WatchCursor {
    pub input: String,
    /// The ledger's length in bytes.
    pub ledger: u64,
    clock: clock::TimestamperState,
    name_times: FileNameTimes,
    unfinished: Option<PartlyReadFile>,
}

/// A file that is in the ledger, and may have more frames.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PartlyReadFile {
    file: OsString,
    name_time: Option<Timestamp>,
    stem: String,
    is_late: bool,
    /// The position of its next frame.
    next: u64,
}

/// A file whose turn has come.
struct ReadyFile {
    entry: InputFile,
    /// With this file's name counted.
    name_times: FileNameTimes,
    visit: ReadAttempt,
}

enum ReadAttempt {
    First(FileVersion),
    /// A file of this name has been taken, and this one differs from it.
    Again(FileVersion),
    Resumed(PartlyReadFile),
}

impl WatchFeed {
    /// Follows `input`, a folder or a glob that need not exist yet, from `bookmark` on.
    ///
    /// The ledger is kept in `state_folder`, which is never watched, and is cut back to the bookmark: an
    /// earlier watch with that folder must have been dropped.
    pub fn open(
        input: &Path,
        config: &Config,
        state_folder: &Path,
        bookmark: &Bookmark,
        pool: BufferPool,
        threads: usize,
    ) -> Result<Self> {
        let readers = ReaderPool::start(config, &pool, threads);
        Self::start(input, config, state_folder, bookmark, readers, FolderEvents::start())
    }

    fn start(
        input: &Path,
        config: &Config,
        state_folder: &Path,
        bookmark: &Bookmark,
        readers: ReaderPool,
        events: FolderEvents,
    ) -> Result<Self> {
        let scope = WatchScope::new(input, state_folder)?;
        fs::create_dir_all(state_folder)
            .with_context(|| format!("can't create {}", state_folder.display()))?;
        let mark = match bookmark.place() {
            Some(FeedPosition::Watch(mark)) if mark.input == scope.identity => mark.clone(),
            _ => WatchCursor {
                input: scope.identity.clone(),
                ledger: bookmark.ledger_of(&scope.identity),
                ..WatchCursor::default()
            },
        };
        let (root, known, status) =
            (scope.root.clone(), KnownFiles::new(state_folder), FeedStatusHandle::default());
        let labeller = FrameLabeller::new(config, bookmark.frames(), mark.clock.clone());
        let (registrar, census) = IngestRecorder::open(state_folder, &mark, known.clone(), labeller)?;
        let tree = FolderTree::new(scope, events, status.clone());
        let finder = FileFinder::new(tree, known, census, Duration::from_secs_f64(config.rescan));
        let scout = FileScheduler::new(finder, config, mark.name_times, mark.unfinished);
        let ((sender, tickets), (_stop, stop)) =
            (crossbeam_channel::bounded(TICKETS), crossbeam_channel::bounded(0));
        let shown = status.clone();
        let scout =
            thread::Builder::new().name("watcher".into()).spawn(move || scout.run(&sender, &stop, &shown));
        let scout = Some(scout.context("can't start the watcher thread")?);
        Ok(Self { root, tickets, dealt: VecDeque::new(), readers, registrar, status, scout, _stop })
    }

    /// What must be synced before a bookmark is saved.
    pub fn ledger(&self) -> IngestLog {
        self.registrar.ledger.clone()
    }

    /// A handle on how it is doing.
    pub fn status(&self) -> FeedStatusHandle {
        self.status.clone()
    }

    /// Gives the readers the files that are ripe, and waits for one only if they have none.
    fn deal(&mut self, deadline: Instant) -> Result<()> {
        while self.readers.has_room() {
            let ticket = match self.tickets.recv_deadline(if self.dealt.is_empty() {
                deadline
            } else {
                Instant::now()
            }) {
                Ok(ticket) => ticket,
                Err(RecvTimeoutError::Disconnected) if self.dealt.is_empty() => return Err(self.failure()),
                Err(_) => break,
            };
            let first =
                if let ReadAttempt::Resumed(unfinished) = &ticket.visit { unfinished.next } else { 0 };
            self.readers.deal(self.root.join(&ticket.entry.file), first);
            self.dealt.push_back(ticket);
        }
        Ok(())
    }

    fn failure(&mut self) -> anyhow::Error {
        let cause = self.scout.take().and_then(|scout| scout.join().ok()?.err());
        cause.unwrap_or_else(|| anyhow!("its thread crashed")).context("the watcher has stopped")
    }
}

impl Feed for WatchFeed {
    fn next(&mut self, patience: Duration) -> Result<FeedPoll> {
        let deadline = deadline(patience);
        loop {
            self.deal(deadline)?;
            let Some((message, ticket)) = self.readers.receive(Some(deadline)).zip(self.dealt.front()) else {
                return Ok(FeedPoll::Idle);
            };
            match message {
                ReaderMessage::Frame(frame, position) => {
                    if let Some(arrival) = self.registrar.admit(ticket, *frame, position)? {
                        return Ok(FeedPoll::Frame(arrival));
                    }
                }
                ReaderMessage::Skipped => self.registrar.skip(ticket)?,
                ReaderMessage::EndOfFile => {
                    self.dealt.pop_front();
                    self.status.add_under_way(-1);
                }
            }
        }
    }
}

impl Drop for WatchFeed {
    fn drop(&mut self) {
        self.registrar.ledger.close();
    }
}
