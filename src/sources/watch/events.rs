//! File system events for the watched folders. There are none for other machines' writes to a share.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use notify::event::{AccessKind, AccessMode, EventKindMask, ModifyKind, RenameMode};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};

/// Events beyond this many are lost, and a listing makes up for them.
const MAX_EVENTS: usize = if cfg!(test) { 32 } else { 16_384 };

/// What an event says about a path.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum FileChange {
    /// A name has appeared or gone. Its file may or may not be finished.
    #[default]
    Unspecified,
    Written,
    /// A writer has closed it, or it has been renamed into place.
    Finished,
}

pub struct FileEvent {
    pub path: PathBuf,
    pub change: FileChange,
    /// Whether the name was removed, and not renamed.
    pub is_deletion: bool,
    pub time: Instant,
}

/// A subscription to the events of some folders, and the queue of those events.
pub struct FolderEvents {
    /// Dropping it ends the events.
    watcher: Option<RecommendedWatcher>,
    /// For waiting on. Take events with [`Self::next`].
    pub queue: Receiver<FileEvent>,
    has_overflowed: Arc<AtomicBool>,
    has_warned: bool,
}

impl FolderEvents {
    pub fn start() -> Self {
        let (sender, queue) = crossbeam_channel::bounded(MAX_EVENTS);
        let has_overflowed = Arc::new(AtomicBool::new(false));
        let mut forwarder =
            EventForwarder { sender, has_overflowed: Arc::clone(&has_overflowed), last: None };
        let kinds = EventKindMask::CREATE
            | EventKindMask::REMOVE
            | EventKindMask::MODIFY_NAME
            | EventKindMask::MODIFY_DATA
            | EventKindMask::ACCESS_CLOSE;
        let config = notify::Config::default().with_event_kinds(kinds);
        let mut events = Self { has_overflowed, ..Self::none() };
        match RecommendedWatcher::new(move |event| forwarder.forward(event), config) {
            Ok(watcher) => (events.watcher, events.queue) = (Some(watcher), queue),
            Err(error) => events.warn(&error),
        }
        events
    }

    /// A subscription that gives no events, as on a network share.
    pub fn none() -> Self {
        Self {
            watcher: None,
            queue: crossbeam_channel::never(),
            has_overflowed: Arc::default(),
            has_warned: false,
        }
    }

    /// Watches the entries of a folder. Calling it again renews the watch, for a folder that was replaced.
    pub fn watch(&mut self, folder: &Path) {
        if let Some(Err(error)) =
            self.watcher.as_mut().map(|watcher| watcher.watch(folder, RecursiveMode::NonRecursive))
            && folder.is_dir()
        {
            self.warn(&error);
        }
    }

    pub fn unwatch(&mut self, folder: &Path) {
        // The system has usually done so itself.
        let _ = self.watcher.as_mut().map(|watcher| watcher.unwatch(folder));
    }

    /// The next event, unless there is none or some were lost.
    pub fn next(&self) -> Option<FileEvent> {
        self.queue.try_recv().ok().filter(|_| !self.has_overflowed.load(Ordering::SeqCst))
    }

    /// Whether events were lost. If so, those that wait are thrown away too.
    pub fn take_overflow(&self) -> bool {
        let has_overflowed = self.has_overflowed.load(Ordering::SeqCst);
        if has_overflowed {
            self.queue.try_iter().for_each(drop);
            self.has_overflowed.store(false, Ordering::SeqCst);
        }
        has_overflowed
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
    sender: Sender<FileEvent>,
    has_overflowed: Arc<AtomicBool>,
    last: Option<(PathBuf, FileChange)>,
}

impl EventForwarder {
    fn forward(&mut self, event: notify::Result<Event>) {
        let Some(event) = event.ok().filter(|event| !event.need_rescan()) else {
            return self.has_overflowed.store(true, Ordering::SeqCst);
        };
        let change = match event.kind {
            EventKind::Access(AccessKind::Close(AccessMode::Write))
            | EventKind::Modify(ModifyKind::Name(RenameMode::To)) => FileChange::Finished,
            EventKind::Modify(ModifyKind::Name(RenameMode::Both)) | EventKind::Access(_) => return,
            // Only Linux reports the close that ends a write.
            EventKind::Modify(ModifyKind::Data(_)) if cfg!(target_os = "linux") => FileChange::Written,
            _ => FileChange::Unspecified,
        };
        let is_deletion = event.kind.is_remove();
        for event in event.paths.into_iter().map(|path| (path, change)) {
            // One file may take thousands of writes.
            let is_repeat = change == FileChange::Written && self.last.as_ref() == Some(&event);
            if self.has_overflowed.load(Ordering::SeqCst) || is_repeat && !self.sender.is_empty() {
                continue;
            }
            self.last = Some(event.clone());
            if self
                .sender
                .try_send(FileEvent { path: event.0, change, is_deletion, time: Instant::now() })
                .is_err()
            {
                self.has_overflowed.store(true, Ordering::SeqCst);
            }
        }
    }
}
