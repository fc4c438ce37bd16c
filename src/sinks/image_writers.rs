//! Threads that encode and write the images of the `frames` sinks.

use std::num::NonZero;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fs, iter};

use anyhow::{Context, Error, Result, anyhow};
use crossbeam_channel::{Receiver, Sender};

use super::folder::{FRAMES, Folder, cannot_write};
use super::{Config, frames};
use crate::frame::{Image, Origin};

/// Each holds one image, and more would only wait for the disk.
const MAX_THREADS: usize = 4;

pub struct ImageWriters {
    sinks: Vec<frames::Config>,
    /// `None` once the threads have been told to end.
    queue: Option<Sender<(Origin, Arc<Image>)>>,
    /// A thread ends at its first failure.
    failures: Receiver<Error>,
    threads: Vec<JoinHandle<()>>,
}

impl ImageWriters {
    /// `None` if no sink wants images.
    pub fn start(folder: &Folder, sinks: &[Config]) -> Result<Option<Self>> {
        let sinks: Vec<frames::Config> = sinks.iter().filter_map(Config::as_frames).cloned().collect();
        if sinks.is_empty() {
            return Ok(None);
        }
        let path = folder.path_of(FRAMES);
        fs::create_dir_all(&path).with_context(|| cannot_write(&path))?;

        let count = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
        let (queue, jobs) = crossbeam_channel::bounded(1);
        let (report, failures) = crossbeam_channel::bounded(count);
        let work = {
            let sinks = sinks.clone();
            move || {
                let write = |(origin, image): (Origin, Arc<Image>)| {
                    sinks.iter().try_for_each(|sink| frames::write(&path, sink, &origin, &image))
                };
                if let Err(error) = jobs.iter().try_for_each(write) {
                    let _ = report.send(error);
                }
            }
        };
        let spawn = |work| thread::Builder::new().name("image writer".to_owned()).spawn(work);
        let threads = iter::repeat_n(work, count)
            .map(spawn)
            .collect::<Result<_, _>>()
            .context("can't start a thread")?;
        Ok(Some(Self { sinks, queue: Some(queue), failures, threads }))
    }

    /// Waits while every thread is busy.
    pub fn submit(&self, folder: &mut Folder, origin: Origin, image: Arc<Image>) -> Result<()> {
        for sink in &self.sinks {
            folder.claim(&format!("{FRAMES}/{}", frames::file_name(sink, &origin)))?;
        }
        let queued = self.queue.as_ref().is_some_and(|queue| queue.send((origin, image)).is_ok());
        self.verdict(queued)
    }

    /// Waits until every image is written.
    pub fn finish(&mut self) -> Result<()> {
        self.queue = None;
        let panics = self.threads.drain(..).filter_map(|thread| thread.join().err()).count();
        self.verdict(panics == 0)
    }

    fn verdict(&self, threads_are_sound: bool) -> Result<()> {
        match self.failures.try_recv() {
            Ok(failure) => Err(failure),
            Err(_) if threads_are_sound => Ok(()),
            Err(_) => Err(anyhow!("a thread that writes images has stopped")),
        }
    }
}

impl Drop for ImageWriters {
    fn drop(&mut self) {
        // Threads are left only when the run is failing, and it has its own error to report.
        let _ = self.finish();
    }
}
