//! Threads that encode and write the images of the `frames` sinks.

use std::iter;
use std::num::NonZero;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};

use super::{Config, frames};
use crate::core::frame::{FloatImage, FrameOrigin};
use crate::store::folder::{FRAMES, OutputFolder};

/// Each holds one image, and more would only wait for the disk.
const MAX_THREADS: usize = 4;
const STOPPED: &str = "a thread that writes images has stopped";

pub struct ImageWriters {
    sinks: Vec<frames::Config>,
    /// `None` once the threads have been told to end.
    queue: Option<Sender<(FrameOrigin, Arc<FloatImage>)>>,
    /// For each frame, the bytes that were written.
    results: Receiver<Result<u64>>,
    unanswered: usize,
    threads: Vec<JoinHandle<()>>,
}

impl ImageWriters {
    /// `None` if no sink wants images.
    pub fn start(folder: &OutputFolder, sinks: &[Config]) -> Result<Option<Self>> {
        let sinks: Vec<frames::Config> = sinks.iter().filter_map(Config::as_frames).cloned().collect();
        if sinks.is_empty() {
            return Ok(None);
        }
        let count = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
        let (queue, jobs) = crossbeam_channel::bounded::<(FrameOrigin, Arc<FloatImage>)>(1);
        let (answer, results) = crossbeam_channel::unbounded();
        let work = {
            let (sinks, path) = (sinks.clone(), folder.path_of(FRAMES));
            move || {
                for (origin, image) in jobs {
                    let _ = answer
                        .send(sinks.iter().map(|sink| frames::write(&path, sink, &origin, &image)).sum());
                }
            }
        };
        let spawn = |work| thread::Builder::new().name("image writer".to_owned()).spawn(work);
        let threads = iter::repeat_n(work, count)
            .map(spawn)
            .collect::<Result<_, _>>()
            .context("can't start a thread")?;
        Ok(Some(Self { sinks, queue: Some(queue), results, unanswered: 0, threads }))
    }

    /// Waits while every thread is busy.
    pub fn submit(
        &mut self,
        folder: &OutputFolder,
        origin: FrameOrigin,
        image: Arc<FloatImage>,
    ) -> Result<()> {
        for sink in &self.sinks {
            folder.claim(&format!("{FRAMES}/{}", frames::file_name(sink, &origin)))?;
        }
        self.queue.as_ref().and_then(|queue| queue.send((origin, image)).ok()).context(STOPPED)?;
        self.unanswered += 1;
        Ok(())
    }

    /// How many bytes an earlier frame took, if one is done, or with `wait` if one is under way.
    pub fn next_result(&mut self, wait: bool) -> Option<Result<u64>> {
        let result = match wait && self.unanswered > 0 {
            true => self.results.recv().context(STOPPED).flatten(),
            false => self.results.try_recv().ok()?,
        };
        self.unanswered -= 1;
        Some(result)
    }
}

impl Drop for ImageWriters {
    fn drop(&mut self) {
        self.queue = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
