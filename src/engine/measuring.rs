//! Has tracks measured on other threads while the linker goes on, and gives the results back in order.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, bounded};
use rayon::ThreadPool;

use crate::core::trace;
use crate::measure::{FittedTracks, MeasuringJob};

/// Items that each wait for their own job, if they have one, and for those before them.
pub struct MeasuringQueue<T> {
    pool: ThreadPool,
    /// So many may wait.
    room: usize,
    waiting: VecDeque<(T, Option<Receiver<FittedTracks>>)>,
}

impl<T> MeasuringQueue<T> {
    pub fn new(pool: ThreadPool, room: usize) -> Self {
        Self { pool, room, waiting: VecDeque::new() }
    }

    pub fn push(&mut self, item: T, job: Option<MeasuringJob>) {
        let start = |job: MeasuringJob| {
            let (sender, fitted) = bounded(1);
            self.pool.spawn_fifo(move || _ = sender.send(trace::in_span("measure", None, || job.run())));
            fitted
        };
        let fitted = job.map(start);
        self.waiting.push_back((item, fitted));
    }

    /// The oldest, if its job is done. It waits for that if the queue is too full, or is to be `emptied`.
    pub fn pop(&mut self, emptied: bool) -> Result<Option<(T, Option<FittedTracks>)>> {
        let waits = emptied || self.waiting.len() > self.room;
        let oldest = self
            .waiting
            .pop_front_if(|(_, fitted)| waits || !fitted.as_ref().is_some_and(Receiver::is_empty));
        let Some((item, fitted)) = oldest else { return Ok(None) };
        let fitted = fitted.map(|fitted| fitted.recv().ok().context("a thread that measures tracks crashed"));
        Ok(Some((item, fitted.transpose()?)))
    }
}
