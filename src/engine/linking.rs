//! The linker's thread: passes the records on with the tracks that each one closes, and counts both.

use std::time::Instant;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::EngineEvent;
use super::scribes::TableBuilders;
use super::snapshot::{EngineState, InputPosition, RunProgress, SavedSequence, Snapshot};
use crate::core::frame::{FrameRecord, Track};
use crate::core::summary::RunSummary;
use crate::core::trace;
use crate::pipeline::Plan;
use crate::sky::Astrometry;
use crate::stages::Config;
use crate::stages::common::trajectory::StackResult;
use crate::stages::search::track::Linker;

/// More gain little, since what the searches find is claimed in turn.
const MOST_THREADS: usize = 8;

/// The threads for [`LinkerThread::run`]. They wait on channels, which would starve the pixel stages' pool.
pub fn pool(jobs: usize) -> Result<ThreadPool> {
    let threads = (rayon::current_num_threads() / jobs).clamp(1, MOST_THREADS);
    let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "linker".to_owned());
    pool.build().context("can't start the linker's threads")
}

/// What the pixel stages' thread sends.
pub enum LinkerMessage {
    Record(Box<FrameRecord>),
    Stacked(StackResult),
    Idle,
    /// The start of a snapshot without a state.
    Progress(InputPosition),
    /// The start of one with it.
    State(InputPosition, Option<Box<SavedSequence>>),
    /// The last sequence has ended. If the thread fails, there is none of these.
    End,
}

pub struct LinkerThread {
    linker: Option<Linker>,
    astrometry: Astrometry,
    table_builders: TableBuilders,
    summary: RunSummary,
    /// When `summary.seconds` was brought up to date.
    timed: Instant,
    has_ended: bool,
    is_unattended: bool,
    to_writer: Sender<EngineEvent>,
}

impl LinkerThread {
    /// Goes on with a `restored` linker and `table_builders`, or else makes the plan's.
    pub fn new(
        plan: &Plan,
        restored: Option<Linker>,
        astrometry: Astrometry,
        table_builders: Option<TableBuilders>,
        mut summary: RunSummary,
        is_unattended: bool,
        to_writer: Sender<EngineEvent>,
    ) -> Self {
        let stacks = plan.stages.iter().any(|stage| matches!(stage, Config::Stack(_)));
        let fresh = plan.stages.iter().find_map(|stage| match stage {
            Config::Track(config) if stacks => Some(Linker::merging(config)),
            Config::Track(config) => Some(Linker::new(config)),
            _ => None,
        });
        summary.tracks = summary.tracks.or(fresh.is_some().then_some(0));
        let table_builders = table_builders.unwrap_or_else(|| TableBuilders::new(plan, &summary));
        Self {
            linker: restored.or(fresh),
            astrometry: astrometry.with(&plan.sky),
            table_builders,
            summary,
            timed: Instant::now(),
            has_ended: false,
            is_unattended,
            to_writer,
        }
    }

    /// Reports the tracks `left_open` by an earlier sequence, and then takes parcels until they end.
    pub fn run(mut self, left_open: Vec<Track>, parcels: &Receiver<LinkerMessage>) -> Result<RunSummary> {
        self.report(left_open)?;
        for parcel in parcels {
            match parcel {
                LinkerMessage::Record(record) => {
                    trace::during("link", Some(record.origin.index), || self.link(*record))
                }
                LinkerMessage::Stacked(stacked) => {
                    self.summary.stacked_speed = Some(stacked.speed);
                    let whole = self.linker.as_mut().map(|linker| linker.merge(stacked));
                    self.report(whole.unwrap_or_default())
                }
                LinkerMessage::Idle => self.send(EngineEvent::Idle),
                LinkerMessage::Progress(place) => self.snapshot(place, None),
                LinkerMessage::State(place, saved) => {
                    let state = EngineState::new(
                        &place,
                        self.linker.as_ref(),
                        &self.astrometry,
                        &self.table_builders,
                        saved.map(|saved| *saved),
                    )?;
                    self.snapshot(place, Some(state))
                }
                LinkerMessage::End => {
                    self.has_ended = true;
                    let closed = self.linker.as_mut().map(Linker::finish).transpose()?;
                    self.report(closed.unwrap_or_default())
                }
            }?;
        }
        Ok(self.summary())
    }

    fn link(&mut self, mut record: FrameRecord) -> Result<()> {
        self.table_builders.write(&mut record, &self.summary, self.is_unattended)?;
        self.summary.count(&record);
        let Some(linker) = &mut self.linker else { return self.send(EngineEvent::Frame(record)) };
        self.astrometry.observe(&record);
        let (closed, horizon) = (linker.push(&record)?, linker.horizon());
        self.send(EngineEvent::Frame(record))?;
        self.report(closed)?;
        self.astrometry.forget(horizon);
        Ok(())
    }

    /// Numbers the tracks, puts them on the sky, and sends them on.
    fn report(&mut self, tracks: Vec<Track>) -> Result<()> {
        self.table_builders.credit(&tracks);
        tracks.into_iter().try_for_each(|mut track| {
            self.astrometry.report(&mut track);
            let count = self.summary.tracks.get_or_insert(0);
            *count += 1;
            let id = *count;
            self.send(EngineEvent::Track(Track { id, ..track }))
        })
    }

    fn snapshot(
        &mut self,
        InputPosition { bookmark, .. }: InputPosition,
        state: Option<EngineState>,
    ) -> Result<()> {
        let mut open_tracks =
            self.linker.clone().map(|mut copy| copy.finish()).transpose()?.unwrap_or_default();
        for track in &mut open_tracks {
            self.astrometry.locate(track);
        }
        // Whoever carries on without the state can no longer match those tracks.
        let mut table_builders = self.table_builders.clone();
        table_builders.credit(&open_tracks);
        let summary = RunSummary { injections: table_builders.injections(), ..self.summary() };
        let progress = RunProgress { bookmark, summary, open_tracks };
        self.send(EngineEvent::Snapshot(Box::new(Snapshot { progress, state, is_last: self.has_ended })))
    }

    fn summary(&mut self) -> RunSummary {
        let now = Instant::now();
        self.summary.seconds += (now - std::mem::replace(&mut self.timed, now)).as_secs_f64();
        if let Some(linker) = &self.linker {
            self.summary.speeds = linker.searched_speeds().or(self.summary.speeds);
            self.summary.streak_speed = linker.searched_streak_speed().or(self.summary.streak_speed);
        }
        self.summary.injections = self.table_builders.injections();
        self.summary.clone()
    }

    fn send(&self, event: EngineEvent) -> Result<()> {
        self.to_writer.send(event).ok().context("the writer has stopped")
    }
}
