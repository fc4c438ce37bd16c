//! Follows a folder: the files that are there, and then each new one once it is complete.
//!
//! ```text
//! events, listings -> finder -> queue -> dispatcher -> readings -> recorder -> frames
//! ```
//!
//! Each reading has a thread, and the scheduler runs the rest on another. What must outlast the process is in the
//! bookmark, and in an ingest log with a line for each file, whose length the bookmark holds.

mod completion;
mod counters;
mod dispatcher;
mod events;
mod finder;
mod frozen;
mod history;
mod index;
mod ingest;
mod queue;
mod reading;
mod recorder;
mod replay;
mod rewrites;
mod scheduler;
mod tree;
mod version;

#[cfg(test)]
mod tests;

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};

use self::dispatcher::ReadingDispatcher;
use self::events::FolderEvents;
use self::finder::FileFinder;
use self::history::IngestHistory;
pub use self::ingest::IngestLog;
use self::recorder::IngestRecorder;
use self::replay::taken_since;
pub use self::replay::{InputSince, input_since};
use self::scheduler::{FileScheduler, RestartWork};
use self::tree::{FolderTree, WatchScope};
use super::bookmark::Bookmark;
use super::config::Config;
use super::feed::{Feed, FeedFrame, FeedPoll, FeedStatusHandle};
use super::readers::InputDecoder;
use crate::core::buffer::BufferPool;

/// How long a feed that is dropped waits for its thread, which a share may have hung.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// The feed of a watched folder. It never ends.
pub struct WatchFeed {
    frames: Receiver<Result<FeedFrame>>,
    log: IngestLog,
    status: FeedStatusHandle,
    /// Dropping this stops the scheduler.
    stop: Option<Sender<()>>,
}

impl WatchFeed {
    /// Follows `input`, a folder or a glob that need not exist yet, from `bookmark` on.
    ///
    /// The ingest log is kept in `state_folder`, which is never watched, and is cut back to the bookmark:
    /// an earlier feed with that folder must have been dropped.
    pub fn open(
        input: &Path,
        config: &Config,
        state_folder: &Path,
        bookmark: &Bookmark,
        pool: BufferPool,
        threads: usize,
    ) -> Result<Self> {
        let dispatcher = ReadingDispatcher::new(InputDecoder::new(config, &pool), config, threads);
        Self::start(input, config, state_folder, bookmark, dispatcher, FolderEvents::start())
    }

    fn start(
        input: &Path,
        config: &Config,
        state_folder: &Path,
        bookmark: &Bookmark,
        dispatcher: ReadingDispatcher,
        events: FolderEvents,
    ) -> Result<Self> {
        let scope = WatchScope::new(input, state_folder)?;
        fs::create_dir_all(state_folder)
            .with_context(|| format!("can't create {}", state_folder.display()))?;
        let cursor = bookmark.watch_cursor(&scope.identity);
        let restart = RestartWork {
            taken: taken_since(state_folder, &cursor).unwrap_or_default(),
            unfinished: cursor.unfinished.as_ref().map(|unfinished| unfinished.file.clone().into()),
        };
        let history = IngestHistory::open(state_folder, &scope.identity, bookmark, &cursor)?;
        let (log, status) = (history.log.clone(), FeedStatusHandle::default());
        let recorder = IngestRecorder::new(scope.root.clone(), history, config, bookmark.frames(), cursor);
        let tree = FolderTree::new(scope, events, status.clone());
        let finder = FileFinder::new(tree, Duration::from_secs_f64(config.rescan));
        let scheduler = FileScheduler::new(finder, dispatcher, recorder, restart);
        let ((sender, frames), (stop, stopped)) = (bounded(1), bounded(0));
        let shared_status = status.clone();
        let work = move || {
            if let Err(cause) = scheduler.run(&sender, &stopped, &shared_status) {
                let _ = sender.send(Err(cause));
            }
        };
        thread::Builder::new()
            .name("watcher".into())
            .spawn(work)
            .context("can't start the watcher thread")?;
        Ok(Self { frames, log, status, stop: Some(stop) })
    }

    /// The ingest log, which must be synced before a bookmark is saved.
    pub fn ingest_log(&self) -> IngestLog {
        self.log.clone()
    }

    /// A handle on its status.
    pub fn status(&self) -> FeedStatusHandle {
        self.status.clone()
    }
}

impl Feed for WatchFeed {
    fn next(&mut self, timeout: Duration) -> Result<FeedPoll> {
        match self.frames.recv_timeout(timeout) {
            Ok(frame) => frame.map(FeedPoll::Frame),
            Err(RecvTimeoutError::Timeout) => Ok(FeedPoll::Idle),
            Err(RecvTimeoutError::Disconnected) => bail!("the watcher has stopped: its thread crashed"),
        }
    }
}

impl Drop for WatchFeed {
    fn drop(&mut self) {
        self.stop = None;
        let deadline = Instant::now() + STOP_TIMEOUT;
        while self.frames.recv_deadline(deadline).is_ok() {}
        self.log.close();
    }
}
