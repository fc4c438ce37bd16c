//! Decodes files on several threads and delivers their frames in order.
//!
//! The files are dealt out like cards, and each thread has a short queue of its own. Visiting the
//! queues in the order of the deal restores the order of the files, with nothing to sort or to hold back.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::anyhow;
use crossbeam_channel::{Receiver, Sender};

use super::names::Names;
use crate::buffer::Pool;
use crate::formats::{Frame, ImageFile};
use crate::frame::{Input, Origin};

/// Room for a frame and the end of its file, while the thread decodes the next.
const QUEUE_LENGTH: usize = 2;

enum Message {
    /// With its position, if its file has several.
    Frame(Box<Frame>, Option<u64>),
    EndOfFile,
}

/// The frames of a list of files.
pub struct Readers {
    root: PathBuf,
    paths: Arc<[PathBuf]>,
    names: Names,
    queues: Vec<Receiver<Message>>,
    threads: Vec<JoinHandle<()>>,
    next_file: usize,
    next_index: u64,
}

impl Readers {
    /// Starts on `paths`, which lie under `root`.
    pub fn start(root: &Path, paths: Arc<[PathBuf]>, pool: &Pool, threads: usize) -> Self {
        let count = threads.min(paths.len()).max(1);
        let (mut queues, mut threads) = (Vec::new(), Vec::new());
        for number in 0..count {
            let (sender, receiver) = crossbeam_channel::bounded(QUEUE_LENGTH);
            let (paths, pool) = (Arc::clone(&paths), pool.clone());
            let work = move || {
                paths.iter().skip(number).step_by(count).try_for_each(|path| send_file(path, &pool, &sender));
            };
            // A thread that can't start leaves its queue closed, which `next` reports.
            threads.extend(thread::Builder::new().name(format!("reader-{number}")).spawn(work));
            queues.push(receiver);
        }
        let names = Names::new(paths.iter().map(|path| relative(path, root)));
        Self { root: root.into(), paths, names, queues, threads, next_file: 0, next_index: 0 }
    }

    fn label(&mut self, frame: Frame, file: usize, position: Option<u64>) -> Input {
        let Frame { metadata, image } = frame;
        let origin = Origin {
            index: self.next_index,
            source: relative(&self.paths[file], &self.root).to_string_lossy().into_owned(),
            name: self.names.of(file, position),
            time: metadata.timing.middle(),
            exposure: metadata.timing.exposure,
            cards: metadata.cards,
        };
        self.next_index += 1;
        Input { origin, image }
    }
}

impl Iterator for Readers {
    type Item = Input;

    fn next(&mut self) -> Option<Input> {
        while self.next_file < self.paths.len() {
            let file = self.next_file;
            match self.queues[file % self.queues.len()].recv() {
                Ok(Message::Frame(frame, position)) => return Some(self.label(*frame, file, position)),
                Ok(Message::EndOfFile) => self.next_file += 1,
                Err(_) => {
                    self.next_file += 1;
                    let frame = Frame::unreadable(anyhow!("its reader thread is not running"));
                    return Some(self.label(frame, file, None));
                }
            }
        }
        None
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        // Each thread stops when it finds its queue closed.
        self.queues.clear();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

/// Sends a file's frames and then its end. `None` if nobody listens any more.
fn send_file(path: &Path, pool: &Pool, queue: &Sender<Message>) -> Option<()> {
    let send = |frame, position| queue.send(Message::Frame(Box::new(frame), position)).ok();
    match ImageFile::open(path) {
        Ok(mut file) => {
            let has_several = file.frames() > 1;
            for (position, frame) in (0..).zip(std::iter::from_fn(|| file.next_frame(pool))) {
                send(frame, has_several.then_some(position))?;
            }
        }
        Err(cause) => send(Frame::unreadable(cause), None)?,
    }
    queue.send(Message::EndOfFile).ok()
}

fn relative<'a>(path: &'a Path, root: &Path) -> &'a Path {
    path.strip_prefix(root).unwrap_or(path)
}
