//! Follows a folder: the files that are there, and then each new one once it is complete.
//!
//! ```text
//! events, listings -> finder -> scheduler -> readers -> recorder -> frames
//! ```
//!
//! The finder and the scheduler share a thread. What must outlast the process is in the bookmark, and in
//! an ingest log with a line for each file, whose length the bookmark holds.

mod completion;
mod events;
mod finder;
mod ingest;
mod recorder;
mod replay;
mod scheduler;
mod tree;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};

use self::events::FolderEvents;
use self::finder::{FileFilter, FileFinder};
pub use self::ingest::IngestLog;
use self::recorder::IngestRecorder;
pub use self::replay::{InputSince, input_since};
use self::scheduler::{FileScheduler, ReadAttempt, ReadyFile};
use self::tree::{FolderTree, WatchScope};
use super::bookmark::Bookmark;
use super::config::Config;
use super::feed::{Feed, FeedPoll, FeedStatusHandle};
use super::labeller::FrameLabeller;
use super::readers::{ReaderMessage, ReaderPool};
use crate::core::buffer::BufferPool;

/// The scheduler gets at most this many files ahead of the readers.
const MAX_READY_FILES: usize = 16;
/// A longer timeout might overflow when it is added to a time.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);

/// The feed of a watched folder. It never ends.
pub struct WatchFeed {
    root: PathBuf,
    ready: Receiver<ReadyFile>,
    /// The files that the readers have, oldest first.
    submitted: VecDeque<ReadyFile>,
    readers: ReaderPool,
    recorder: IngestRecorder,
    status: FeedStatusHandle,
    /// Dropping this stops the scheduler. Its thread is never joined, since a share may hang it.
    _stop: Sender<()>,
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
        let cursor = bookmark.watch_cursor(&scope.identity);
        let (root, status) = (scope.root.clone(), FeedStatusHandle::default());
        let labeller = FrameLabeller::new(config, bookmark.frames(), cursor.timestamper.clone());
        let (recorder, format_counts) = IngestRecorder::open(state_folder, cursor.clone(), labeller)?;
        let tree = FolderTree::new(scope, events, status.clone());
        let filter = FileFilter::new(root.clone(), recorder.index.clone(), format_counts);
        let finder = FileFinder::new(tree, filter, Duration::from_secs_f64(config.rescan));
        let scheduler = FileScheduler::new(finder, config, cursor);
        let ((sender, ready), (_stop, stop)) = (bounded(MAX_READY_FILES), bounded(0));
        let shared_status = status.clone();
        thread::Builder::new()
            .name("watcher".into())
            .spawn(move || scheduler.run(&sender, &stop, &shared_status))
            .context("can't start the watcher thread")?;
        Ok(Self { root, ready, submitted: VecDeque::new(), readers, recorder, status, _stop })
    }

    /// The ingest log, which must be synced before a bookmark is saved.
    pub fn ingest_log(&self) -> IngestLog {
        self.recorder.log.clone()
    }

    /// A handle on its status.
    pub fn status(&self) -> FeedStatusHandle {
        self.status.clone()
    }

    /// Gives the readers the files that are ready, and waits for one only if they have none.
    fn fill_readers(&mut self, deadline: Instant) -> Result<()> {
        while self.readers.has_room() {
            let is_idle = self.submitted.is_empty();
            let ready = match self.ready.recv_deadline(if is_idle { deadline } else { Instant::now() }) {
                Ok(ready) => ready,
                Err(RecvTimeoutError::Disconnected) if is_idle => {
                    bail!("the watcher has stopped: its thread crashed")
                }
                Err(_) => break,
            };
            let first = if let ReadAttempt::Resumed { next } = ready.attempt { next } else { 0 };
            self.readers.submit(self.root.join(&ready.input.file), first);
            self.submitted.push_back(ready);
        }
        Ok(())
    }
}

impl Feed for WatchFeed {
    fn next(&mut self, timeout: Duration) -> Result<FeedPoll> {
        let deadline = Instant::now() + timeout.min(MAX_TIMEOUT);
        loop {
            self.fill_readers(deadline)?;
            let Some((message, file)) = self.readers.receive(Some(deadline)).zip(self.submitted.front())
            else {
                return Ok(FeedPoll::Idle);
            };
            match message {
                ReaderMessage::Frame(frame, position) => {
                    if let Some(frame) = self.recorder.accept(file, *frame, position)? {
                        return Ok(FeedPoll::Frame(frame));
                    }
                }
                ReaderMessage::Skipped => self.recorder.skip(file)?,
                ReaderMessage::EndOfFile => {
                    self.submitted.pop_front();
                    self.status.add_in_flight(-1);
                }
            }
        }
    }
}

impl Drop for WatchFeed {
    fn drop(&mut self) {
        self.recorder.log.close();
    }
}
