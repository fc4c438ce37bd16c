//! Starts the readings: of the next few files in turn, and of each version of a rewritten file at once.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::completion::{Readiness, SETTLE_TIME, SettledFile};
use super::finder::FileFinder;
use super::queue::FileTurn;
use super::reading::{FileReading, ReadAhead};
use super::rewrites::SettledRewrite;
use crate::sources::config::Config;
use crate::sources::readers::InputDecoder;

/// The memory for versions of rewritten files that wait for their turns. A few always may, however large.
const MAX_HELD_BYTES: u64 = if cfg!(test) { 64 << 10 } else { 256 << 20 };
const MIN_HELD_FILES: u64 = 2;

pub struct ReadingDispatcher {
    pub decoder: InputDecoder,
    pub config: Config,
    /// How many files are read at a time.
    depth: usize,
    held_bytes: u64,
    /// The size of the latest frame, which tells what a compressed file will take.
    pub frame_bytes: u64,
}

impl ReadingDispatcher {
    pub fn new(decoder: InputDecoder, config: &Config, threads: usize) -> Self {
        Self { decoder, config: config.clone(), depth: threads.max(1) + 1, held_bytes: 0, frame_bytes: 0 }
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.config.file_timeout)
    }

    /// Reads the rewritten files that are closed, while there is room.
    pub fn read_rewrites(&mut self, finder: &mut FileFinder) -> Result<()> {
        let (root, queue) = (&finder.tree.scope.root, &mut finder.queue);
        while self.held_bytes < MAX_HELD_BYTES.max(MIN_HELD_FILES * self.frame_bytes)
            && let Some(rewrite) = queue.rewritten.next_settled(root, self.timeout())
        {
            let SettledRewrite { file, settled, has_grown, lost_before, changed } = rewrite;
            // The frames of a file that grows will still be there.
            let limit = if has_grown { 0 } else { settled.length.min(MAX_HELD_BYTES / MIN_HELD_FILES) };
            let reading =
                FileReading::start(&self.decoder, root.join(&file), settled, 0, ReadAhead::Bytes(limit))?;
            let held_bytes = self.frame_bytes.max(settled.length.min(MAX_HELD_BYTES / MIN_HELD_FILES));
            self.held_bytes += held_bytes;
            let (reading, held_bytes) = (Some(reading), Some(held_bytes));
            let turn = FileTurn { file, arrived: changed, reading, held_bytes, lost_before };
            queue.add_version(turn, settled.version, root, &self.config);
        }
        Ok(())
    }

    /// Frees the room of a version that was read ahead of its turn.
    pub fn release(&mut self, turn: &mut FileTurn) {
        self.held_bytes -= turn.held_bytes.take().unwrap_or(0);
    }

    /// Reads the next files, up to one that has not settled. Tells whether the first is gone.
    pub fn read_ahead(&mut self, finder: &mut FileFinder) -> Result<bool> {
        let (root, queue) = (&finder.tree.scope.root, &mut finder.queue);
        if queue.turns.len() < self.depth {
            queue.order_arrivals(root, &self.config);
        }
        let turns = queue.turns.iter_mut().take(self.depth).enumerate();
        for (place, turn) in turns.filter(|(_, turn)| turn.reading.is_none()) {
            let (path, pending) = (root.join(&turn.file), queue.pending.get_mut(&turn.file));
            match pending.map_or(Readiness::Gone, |pending| pending.check(&path, SETTLE_TIME, self.timeout()))
            {
                Readiness::Settled(settled) => turn.reading = Some(self.read_from(path, settled, 0)?),
                Readiness::Unsettled => break,
                Readiness::Gone => return Ok(place == 0),
            }
        }
        Ok(false)
    }

    /// Reads a file from its frame at `position`, as fast as its frames are taken.
    pub fn read_from(&self, path: PathBuf, settled: SettledFile, position: u64) -> Result<FileReading> {
        FileReading::start(&self.decoder, path, settled, position, ReadAhead::OneFrame)
    }
}
