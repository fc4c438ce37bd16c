//! The writer's thread: puts the engine's events into the output, and commits its snapshots.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use super::RunObserver;
use super::checkpoint::{Checkpoint, CheckpointHeader};
use crate::engine::{EngineEvent, Snapshot};
use crate::sinks::RunOutput;
use crate::store::CheckpointTimer;

/// However busy it is, rows reach the files this often.
const HOUSEKEEPING: Duration = Duration::from_secs(1);

pub struct ResultWriter {
    pub output: RunOutput,
    pub pace: Arc<CheckpointTimer>,
    pub by_daemon: bool,
    fingerprint: String,
    /// Writes a checkpoint, and says how long that took.
    committing: Option<JoinHandle<Result<Duration>>>,
    kept_house: Instant,
}

impl ResultWriter {
    pub fn new(output: RunOutput, pace: CheckpointTimer, by_daemon: bool, fingerprint: String) -> Self {
        Self {
            output,
            pace: pace.into(),
            by_daemon,
            fingerprint,
            committing: None,
            kept_house: Instant::now(),
        }
    }

    pub fn take(&mut self, event: EngineEvent, attendant: &dyn RunObserver) -> Result<()> {
        attendant.sees(&event);
        let is_idle = matches!(event, EngineEvent::Idle);
        match event {
            EngineEvent::Frame(record) => self.output.frame(record)?,
            EngineEvent::Track(track) => self.output.track(&track)?,
            EngineEvent::Idle => {}
            EngineEvent::Snapshot(snapshot) => {
                self.report_commit(attendant);
                let is_last = snapshot.is_last;
                match attendant.prepare_commit().and_then(|()| self.commit(*snapshot)) {
                    // Whatever comes next relies on this one.
                    started if is_last => started
                        .and_then(|()| self.await_commit())?
                        .into_iter()
                        .for_each(|took| attendant.committed(took)),
                    Ok(()) => {}
                    Err(cause) => {
                        self.pace.end(Duration::ZERO);
                        self.bear(cause);
                    }
                }
            }
        }
        if self.committing.as_ref().is_some_and(JoinHandle::is_finished) {
            self.report_commit(attendant);
        }
        if is_idle || self.kept_house.elapsed() > HOUSEKEEPING {
            attendant.hears(self.output.keep_house()?);
            self.kept_house = Instant::now();
        }
        Ok(())
    }

    /// Starts to write a checkpoint in the background.
    pub fn commit(&mut self, Snapshot { progress, state, is_last }: Snapshot) -> Result<()> {
        let marks = self.output.mark(is_last)?;
        let head = CheckpointHeader {
            by_daemon: self.by_daemon,
            fingerprint: self.fingerprint.clone(),
            progress,
            marks,
        };
        let (folder, pace) = (self.output.folder().clone(), Arc::clone(&self.pace));
        let store = move || {
            let started = Instant::now();
            let stored = Checkpoint { head, state }.store(&folder);
            pace.end(started.elapsed());
            stored.map(|()| started.elapsed())
        };
        let thread = thread::Builder::new().name("checkpoint".to_owned()).spawn(store);
        self.committing = Some(thread.context("can't start a thread")?);
        Ok(())
    }

    /// Waits for the checkpoint that is being written, if one is, and says how long it took.
    pub fn await_commit(&mut self) -> Result<Option<Duration>> {
        let join =
            |thread: JoinHandle<_>| thread.join().map_err(|_| anyhow!("the checkpoint's thread crashed"))?;
        self.committing.take().map(join).transpose()
    }

    fn report_commit(&mut self, attendant: &dyn RunObserver) {
        match self.await_commit() {
            Ok(took) => took.into_iter().for_each(|took| attendant.committed(took)),
            Err(cause) => self.bear(cause),
        }
    }

    /// The results are worth having without a checkpoint, and the one before still holds.
    fn bear(&mut self, cause: anyhow::Error) {
        if let Err(cause) = self.output.bear::<()>(Err(cause)) {
            tracing::warn!("going on without a new checkpoint: {cause:#}");
        }
    }
}
