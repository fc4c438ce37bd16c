//! Decodes files on several threads and delivers their frames in order.
//!
//! The files go to the threads in turn, and each thread has a short queue of its own. Visiting the
//! queues in the same turn restores the order of the files, with nothing to sort or to hold back.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::bayer;
use super::config::Config;
use super::digest::InputDigest;
use super::selection::is_calibration;
use crate::core::buffer::BufferPool;
use crate::core::trace;
use crate::formats::{DecodedFrame, ImageFile};

/// Room for a frame and the end of its file, while the thread decodes the next.
const QUEUE_LENGTH: usize = 2;

/// What the readers deliver for the oldest file that they have.
pub enum ReaderMessage {
    /// With its position, if its file has several.
    Frame(Box<DecodedFrame>, Option<u64>),
    /// In place of the frames of a dark, a flat or a bias.
    Skipped,
    EndOfFile,
}

/// The decoding threads. Dropping this stops them.
pub struct ReaderPool {
    handles: Vec<ReaderHandle>,
    threads: Vec<JoinHandle<()>>,
    submitted: usize,
    finished: usize,
    /// Whether the oldest file has been reported as lost with its thread.
    is_lost: bool,
}

/// The channels to one thread and back.
struct ReaderHandle {
    files: Sender<ReaderJob>,
    queue: Receiver<ReaderMessage>,
}

struct ReaderJob {
    path: PathBuf,
    /// The position of the first frame that is wanted.
    first: u64,
    digest: Option<Sender<InputDigest>>,
}

impl ReaderPool {
    /// Starts `threads` threads, or one, which decode into buffers from `pool`.
    pub fn start(config: &Config, pool: &BufferPool, threads: usize) -> Self {
        let mut readers =
            Self { handles: Vec::new(), threads: Vec::new(), submitted: 0, finished: 0, is_lost: false };
        for number in 0..threads.max(1) {
            let (files, jobs) = crossbeam_channel::unbounded::<ReaderJob>();
            let (sender, queue) = crossbeam_channel::bounded(QUEUE_LENGTH);
            let worker = ReaderThread { decoder: InputDecoder::new(config, pool), queue: sender };
            let span = tracing::Span::current();
            let work = move || {
                let _entered = span.enter();
                jobs.iter().try_for_each(|ReaderJob { path, first, digest }| {
                    let _ = digest.map(|digest| digest.send(InputDigest::of_file(&path)));
                    worker.send_file(&path, first)
                });
            };
            // A thread that can't start leaves its queue closed, which `receive` reports.
            readers.threads.extend(thread::Builder::new().name(format!("reader-{number}")).spawn(work));
            readers.handles.push(ReaderHandle { files, queue });
        }
        readers
    }

    /// There is room for a file for each thread, and the one that is being delivered. More would only fill memory.
    pub fn has_room(&self) -> bool {
        self.submitted - self.finished <= self.handles.len()
    }

    /// Adds a file, to be read from its frame at the position `first`.
    pub fn submit(&mut self, path: PathBuf, first: u64) {
        self.add(ReaderJob { path, first, digest: None });
    }

    /// Adds a whole file, whose digest comes before its first frame.
    pub fn submit_for_digest(&mut self, path: PathBuf) -> Receiver<InputDigest> {
        let (sender, digest) = crossbeam_channel::bounded(1);
        self.add(ReaderJob { path, first: 0, digest: Some(sender) });
        digest
    }

    fn add(&mut self, job: ReaderJob) {
        let _ = self.handles[self.submitted % self.handles.len()].files.send(job);
        self.submitted += 1;
    }

    /// The next message, unless every file is finished or the `deadline` passes.
    pub fn receive(&mut self, deadline: Option<Instant>) -> Option<ReaderMessage> {
        if self.finished == self.submitted {
            return None;
        }
        let queue = &self.handles[self.finished % self.handles.len()].queue;
        let received = match deadline {
            Some(deadline) => queue.recv_deadline(deadline),
            None => queue.recv().map_err(RecvTimeoutError::from),
        };
        let message = match received {
            Ok(message) => message,
            Err(RecvTimeoutError::Timeout) => return None,
            Err(RecvTimeoutError::Disconnected) if std::mem::take(&mut self.is_lost) => {
                ReaderMessage::EndOfFile
            }
            Err(RecvTimeoutError::Disconnected) => {
                self.is_lost = true;
                ReaderMessage::unreadable(anyhow!("its reader thread is not running"))
            }
        };
        self.finished += usize::from(matches!(message, ReaderMessage::EndOfFile));
        Some(message)
    }
}

impl Drop for ReaderPool {
    fn drop(&mut self) {
        // Each thread stops when it finds its queue closed.
        self.handles.clear();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl ReaderMessage {
    fn unreadable(cause: anyhow::Error) -> Self {
        Self::Frame(Box::new(DecodedFrame::unreadable(cause)), None)
    }
}

/// Opens and decodes files as the `[source]` table says.
#[derive(Clone)]
pub struct InputDecoder {
    config: Arc<Config>,
    pool: BufferPool,
    /// For frames that are yet to be blended, so that the buffers of `pool` are all of one size.
    mosaic_pool: BufferPool,
}

impl InputDecoder {
    /// One that decodes into buffers from `pool`.
    pub fn new(config: &Config, pool: &BufferPool) -> Self {
        Self { config: Arc::new(config.clone()), pool: pool.clone(), mosaic_pool: BufferPool::on_heap() }
    }

    /// `None` for a dark, a flat or a bias that is to be skipped.
    pub fn open(&self, path: &Path) -> Result<Option<ImageFile>> {
        let file = ImageFile::open(path, &self.config.options())?;
        Ok((!self.config.lights_only || !is_calibration(&file, path)).then_some(file))
    }

    /// The frames from the position `first` on, each with its position if the file has several.
    pub fn frames(
        &self,
        mut file: ImageFile,
        first: u64,
    ) -> impl Iterator<Item = (DecodedFrame, Option<u64>)> {
        let has_several = file.frames() != Some(1);
        let is_mosaic = self.config.bayer.unwrap_or(file.is_mosaic());
        let pool = if is_mosaic { &self.mosaic_pool } else { &self.pool };
        file.skip_frames(first);
        (first..).map_while(move |position| {
            let mut frame = trace::in_span("read", None, || file.next_frame(pool))?;
            if is_mosaic {
                frame.image = frame.image.and_then(|image| bayer::blend(&image, &self.pool));
            }
            Some((frame, has_several.then_some(position)))
        })
    }
}

/// The state of one decoding thread. Its methods give `None` once its queue is closed.
struct ReaderThread {
    decoder: InputDecoder,
    queue: Sender<ReaderMessage>,
}

impl ReaderThread {
    fn send_file(&self, path: &Path, first: u64) -> Option<()> {
        match self.decoder.open(path) {
            Ok(Some(file)) => {
                let mut frames = self.decoder.frames(file, first);
                frames.try_for_each(|(frame, position)| {
                    self.send(ReaderMessage::Frame(Box::new(frame), position))
                })
            }
            Ok(None) => self.send(ReaderMessage::Skipped),
            Err(cause) => self.send(ReaderMessage::unreadable(cause)),
        }?;
        self.send(ReaderMessage::EndOfFile)
    }

    fn send(&self, message: ReaderMessage) -> Option<()> {
        self.queue.send(message).ok()
    }
}
