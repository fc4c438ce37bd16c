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
use super::selection::is_calibration;
use super::{Clock, Config, mosaic};
use crate::buffer::Pool;
use crate::formats::{Frame, ImageFile};
use crate::frame::{Input, Origin};

/// Room for a frame and the end of its file, while the thread decodes the next.
const QUEUE_LENGTH: usize = 2;

enum Message {
    /// With its position, if its file has several.
    Frame(Box<Frame>, Option<u64>),
    /// In place of the frames of a dark, a flat or a bias.
    Skipped,
    EndOfFile,
}

/// The frames of a list of files.
pub struct Readers {
    root: PathBuf,
    paths: Arc<[PathBuf]>,
    names: Names,
    clock: Clock,
    row_time: f64,
    has_skipped: bool,
    queues: Vec<Receiver<Message>>,
    threads: Vec<JoinHandle<()>>,
    next_file: usize,
    next_index: u64,
}

impl Readers {
    /// Starts on `paths`, which lie under `root`.
    pub fn start(root: &Path, paths: Arc<[PathBuf]>, config: &Config, pool: &Pool, threads: usize) -> Self {
        let count = threads.min(paths.len()).max(1);
        let (mut queues, mut threads) = (Vec::new(), Vec::new());
        for number in 0..count {
            let (sender, receiver) = crossbeam_channel::bounded(QUEUE_LENGTH);
            let paths = Arc::clone(&paths);
            let worker = Worker {
                config: config.clone(),
                pool: pool.clone(),
                mosaics: Pool::on_heap(),
                queue: sender,
            };
            let work = move || {
                paths.iter().skip(number).step_by(count).try_for_each(|path| worker.send_file(path));
            };
            // A thread that can't start leaves its queue closed, which `next` reports.
            threads.extend(thread::Builder::new().name(format!("reader-{number}")).spawn(work));
            queues.push(receiver);
        }
        let names = Names::new(paths.iter().map(|path| relative(path, root)));
        Self {
            root: root.into(),
            clock: Clock::new(&paths, config),
            row_time: config.row_time,
            has_skipped: false,
            paths,
            names,
            queues,
            threads,
            next_file: 0,
            next_index: 0,
        }
    }

    fn label(&mut self, frame: Frame, file: usize, position: Option<u64>) -> Input {
        let Frame { metadata, image } = frame;
        let reading = self.clock.read(&metadata.timing, file, position);
        let origin = Origin {
            index: self.next_index,
            source: relative(&self.paths[file], &self.root).to_string_lossy().into_owned(),
            name: self.names.of(file, position),
            time: reading.time,
            exposure: metadata.timing.exposure,
            elapsed: reading.elapsed,
            row_time: self.row_time,
            cards: metadata.cards,
        };
        self.next_index += 1;
        Input { origin, image }
    }

    fn report_skipped(&mut self, file: usize) {
        if !std::mem::replace(&mut self.has_skipped, true) {
            let first = relative(&self.paths[file], &self.root).display();
            tracing::info!("skipping darks, flats and biases, of which {first} is the first");
        }
    }
}

impl Iterator for Readers {
    type Item = Input;

    fn next(&mut self) -> Option<Input> {
        while self.next_file < self.paths.len() {
            let file = self.next_file;
            match self.queues[file % self.queues.len()].recv() {
                Ok(Message::Frame(frame, position)) => return Some(self.label(*frame, file, position)),
                Ok(Message::Skipped) => self.report_skipped(file),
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

/// One thread's means of decoding. Its methods give `None` when nobody listens any more.
struct Worker {
    config: Config,
    pool: Pool,
    /// For frames that are yet to be blended, so that the buffers of `pool` are all of one size.
    mosaics: Pool,
    queue: Sender<Message>,
}

impl Worker {
    fn send_file(&self, path: &Path) -> Option<()> {
        match ImageFile::open(path, &self.config.options()) {
            Ok(file) if self.config.lights_only && is_calibration(&file, path) => self.send(Message::Skipped),
            Ok(file) => self.send_frames(file),
            Err(cause) => self.send(Message::Frame(Box::new(Frame::unreadable(cause)), None)),
        }?;
        self.send(Message::EndOfFile)
    }

    fn send_frames(&self, mut file: ImageFile) -> Option<()> {
        let has_several = file.frames() != Some(1);
        let is_mosaic = self.config.bayer.unwrap_or(file.is_mosaic());
        let pool = if is_mosaic { &self.mosaics } else { &self.pool };
        for (position, mut frame) in (0..).zip(std::iter::from_fn(|| file.next_frame(pool))) {
            if is_mosaic {
                frame.image = frame.image.and_then(|image| mosaic::blend(&image, &self.pool));
            }
            self.send(Message::Frame(Box::new(frame), has_several.then_some(position)))?;
        }
        Some(())
    }

    fn send(&self, message: Message) -> Option<()> {
        self.queue.send(message).ok()
    }
}

fn relative<'a>(path: &'a Path, root: &Path) -> &'a Path {
    path.strip_prefix(root).unwrap_or(path)
}
