//! What the system says about changes in folders. It says nothing of other machines' writes to a share.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::{Receiver, Sender};
use notify::event::{AccessKind, AccessMode, EventKindMask, ModifyKind, RenameMode};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};

/// More than these are lost, and a listing makes up for them.
const MOST_EVENTS: usize = if cfg!(test) { 32 } else { 2048 };

#[derive(Clone, Copy, PartialEq)]
pub enum FileChange {
    /// A name has come or gone, with no word on whether its file is finished.
    Named,
    Written,
    /// A writer has closed it, or it has been renamed into place.
    Finished,
}

pub struct FolderEvents {
    /// Dropping it ends the events.
    watcher: Option<RecommendedWatcher>,
    queue: Receiver<(PathBuf, FileChange)>,
    has_lost: Arc<AtomicBool>,
    has_warned: bool,
}

impl FolderEvents {
    pub fn start() -> Self {
        let (sender, queue) = crossbeam_channel::bounded(MOST_EVENTS);
        let has_lost = Arc::new(AtomicBool::new(false));
        let mut relay = EventForwarder { sender, has_lost: Arc::clone(&has_lost), last: None };
        let kinds = EventKindMask::CREATE
            | EventKindMask::REMOVE
            | EventKindMask::MODIFY_NAME
            | EventKindMask::MODIFY_DATA
            | EventKindMask::ACCESS_CLOSE;
        let config = notify::Config::default().with_event_kinds(kinds);
        let mut events = Self { has_lost, ..Self::none() };
        match RecommendedWatcher::new(move |event| relay.pass(event), config) {
            Ok(watcher) => (events.watcher, events.queue) = (Some(watcher), queue),
            Err(error) => events.warn(&error),
        }
        events
    }

    /// As on a network share.
    pub fn none() -> Self {
        Self { watcher: None, queue: crossbeam_channel::never(), has_lost: Arc::default(), has_warned: false }
    }

    /// Listens to the entries of a folder. Doing so again renews it, for a folder that was replaced.
    pub fn listen(&mut self, folder: &Path) {
        if let Some(Err(error)) =
            self.watcher.as_mut().map(|watcher| watcher.watch(folder, RecursiveMode::NonRecursive))
            && folder.is_dir()
        {
            self.warn(&error);
        }
    }

    pub fn ignore(&mut self, folder: &Path) {
        // The system has usually done so itself.
        let _ = self.watcher.as_mut().map(|watcher| watcher.unwatch(folder));
    }

    /// To wait on.
    pub fn queue(&self) -> &Receiver<(PathBuf, FileChange)> {
        &self.queue
    }

    /// The next event, unless there is none or some were lost.
    pub fn next(&self) -> Option<(PathBuf, FileChange)> {
        self.queue.try_recv().ok().filter(|_| !self.has_lost.load(Ordering::SeqCst))
    }

    /// Whether events were lost. If so, those that wait are thrown away too.
    pub fn recover(&self) -> bool {
        let has_lost = self.has_lost.load(Ordering::SeqCst);
        if has_lost {
            self.queue.try_iter().for_each(drop);
            self.has_lost.store(false, Ordering::SeqCst);
        }
        has_lost
    }

    fn warn(&mut self, error: &notify::Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "the system won't report new files ({error}); looking every `source.rescan` seconds"
            );
        }
    }
}

/// Runs on the watcher's thread, which must never wait.
struct EventForwarder {
    sender: Sender<(PathBuf, FileChange)>,
    has_lost: Arc<AtomicBool>,
    last: Option<(PathBuf, FileChange)>,
}

impl EventForwarder {
    fn pass(&mut self, event: notify::Result<Event>) {
        let Some(event) = event.ok().filter(|event| !event.need_rescan()) else {
            return self.has_lost.store(true, Ordering::SeqCst);
        };
        let change = match event.kind {
            EventKind::Access(AccessKind::Close(AccessMode::Write))
            | EventKind::Modify(ModifyKind::Name(RenameMode::To)) => FileChange::Finished,
            EventKind::Modify(ModifyKind::Name(RenameMode::Both)) | EventKind::Access(_) => return,
            // Only Linux reports the close that ends a write.
            EventKind::Modify(ModifyKind::Data(_)) if cfg!(target_os = "linux") => FileChange::Written,
            _ => FileChange::Named,
        };
        for event in event.paths.into_iter().map(|path| (path, change)) {
            // One file may take thousands of writes.
            let is_repeat = change == FileChange::Written && self.last.as_ref() == Some(&event);
            if self.has_lost.load(Ordering::SeqCst) || is_repeat && !self.sender.is_empty() {
                continue;
            }
            self.last = Some(event.clone());
            if self.sender.try_send(event).is_err() {
                self.has_lost.store(true, Ordering::SeqCst);
            }
        }
    }
}
