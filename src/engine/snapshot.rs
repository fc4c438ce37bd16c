//! What the engine saves in order to carry on later.
//!
//! [`RunProgress`] is small, and holds for any pipeline, device and release. With the [`EngineState`] too, the
//! same pipeline on the same device carries on as if it had never stopped.

use std::io::Write;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::clock::SequenceClock;
use super::numbering::TrackNumbers;
use super::queue::GapDetector;
use super::records::TableBuilders;
use crate::core::byte_stream::ByteStream;
use crate::core::field::FieldSpan;
use crate::core::frame::{FrameOrigin, Shape, Track};
use crate::core::rejection::RejectedCandidate;
use crate::core::summary::RunSummary;
use crate::identify::{IdentificationState, TargetPredictor};
use crate::measure::{FrameSampler, Measurer};
use crate::sky::{Astrometry, SkyCalibrator, SolveFieldRunner};
use crate::sources::Bookmark;
use crate::stages::common::clock::timestamp_of;
use crate::stages::search::SearchChain;
use crate::stages::search::shift::{self, ReferenceManager, SensorDefects};
use crate::stages::search::stack::StackSearch;
use crate::stages::search::track::Linker;

/// Rises with every change after which an earlier [`EngineState`] would be misread.
pub const STATE_VERSION: u32 = 9;

/// The engine between two frames.
pub struct Snapshot {
    pub progress: RunProgress,
    /// Absent once the sequence is closed, or when the checkpoint does without it. The engine waits until it has been
    /// read or dropped.
    pub state: Option<EngineState<ByteStream>>,
    /// Whether the run was stopped with `StopMode::Close`, so that nothing comes after this.
    pub is_last: bool,
}

/// How far a run has come.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)] // A field that is added must not make stored ones unreadable.
pub struct RunProgress {
    /// That of the last frame with a record.
    pub bookmark: Bookmark,
    /// The counts of all results so far.
    pub summary: RunSummary,
    /// The tracks that would close if the sequence ended here.
    pub open_tracks: Vec<Track>,
    /// The candidates that would be turned down then.
    pub open_rejections: Vec<RejectedCandidate>,
    /// The spans that `fields.csv` would gain.
    pub open_fields: Vec<FieldSpan>,
    pub numbers: TrackNumbers,
}

/// The memory of every stage, as bytes that only the engine reads.
pub struct EngineState<Bytes = Vec<u8>> {
    /// What the host keeps, in MessagePack. [`StartPoint::within`] lists the parts.
    pub host: Bytes,
    /// What the executor keeps, which is chiefly the history of frames.
    pub stage_memory: Bytes,
}

/// A position in the input, between two frames.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InputPosition {
    pub bookmark: Bookmark,
    #[serde(rename = "rhythm")]
    pub gaps: GapDetector,
    pub clock: SequenceClock,
    /// The number of the sequence that is under way, or else of the next.
    pub sequence: u32,
}

/// A sequence that was under way at a snapshot.
#[derive(Serialize, Deserialize)]
pub struct SavedSequence {
    /// That of the input's frames.
    pub shape: Shape,
    /// Which back end's memory it holds. Under `--device auto`, the CPU takes what does not fit the GPU.
    pub is_on_cpu: bool,
    #[serde(rename = "course")]
    pub state: SequenceState,
    /// The executor's persistent memory, once it has been loaded. It is stored apart, straight from the executor.
    #[serde(skip)]
    pub stage_memory: Vec<u8>,
}

/// What the host remembers of a sequence from frame to frame.
#[derive(Clone, Serialize, Deserialize)]
pub struct SequenceState {
    #[serde(rename = "guide")]
    pub reference_manager: ReferenceManager,
    pub defects: SensorDefects,
    #[serde(rename = "first")]
    pub first_index: u64,
    #[serde(rename = "tempo")]
    pub timebase: FrameTimebase,
    #[serde(rename = "flowing")]
    pub is_warmed_up: bool,
    /// Whether the executor is halted, so that the next frame must resume it.
    pub halted: bool,
    pub solve_field: SolveFieldRunner,
    pub calibrator: SkyCalibrator,
    pub sampler: FrameSampler,
    #[serde(rename = "stacker")]
    pub stack_search: Option<StackSearch>,
    #[serde(default)]
    pub predictor: TargetPredictor,
}

impl SequenceState {
    /// The state before the first frame. Without `shift`, no stage needs a warm-up.
    pub fn new(SearchChain { shift, stack, .. }: &SearchChain) -> Self {
        let default = shift::Config::default();
        Self {
            reference_manager: ReferenceManager::new(shift.as_ref().map_or(&default, |shift| &shift.config)),
            defects: SensorDefects::default(),
            first_index: 0,
            timebase: FrameTimebase::default(),
            is_warmed_up: shift.is_none(),
            halted: false,
            solve_field: SolveFieldRunner::default(),
            calibrator: SkyCalibrator::default(),
            sampler: FrameSampler::default(),
            stack_search: stack.as_ref().map(|stack| StackSearch::new(&stack.config)),
            predictor: TargetPredictor::default(),
        }
    }
}

/// Counts time in frames, at the cadence of a sequence's warm-up. By default, a frame's time is its index.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FrameTimebase {
    /// A time at the start, and the median seconds per frame, if the warm-up's times rise.
    #[serde(rename = "beat")]
    start_and_cadence: Option<(Timestamp, f64)>,
}

impl FrameTimebase {
    pub fn of<'a>(warm_up: impl Iterator<Item = &'a FrameOrigin>) -> Self {
        let timed: Vec<_> =
            warm_up.filter_map(|origin| Some((origin.index, timestamp_of(origin)?))).collect();
        let step = |[(from, earlier), (to, later)]: &[(u64, Timestamp); 2]| {
            later.duration_since(*earlier).as_secs_f64() / (to - from) as f64
        };
        let mut steps: Vec<f64> = timed.array_windows().map(step).collect();
        steps.sort_by(f64::total_cmp);
        let rises = steps.first().is_some_and(|&least| least > 0.0);
        Self { start_and_cadence: rises.then(|| (timed[0].1, steps[(steps.len() - 1) / 2])) }
    }

    /// Only differences between two such times mean anything.
    pub fn time_in_frames(&self, origin: &FrameOrigin) -> f64 {
        match self.start_and_cadence.zip(timestamp_of(origin)) {
            Some(((start, cadence), time)) => time.duration_since(start).as_secs_f64() / cadence,
            None => origin.index as f64,
        }
    }
}

/// Where an engine starts. The default is the beginning of the input.
#[derive(Default)]
pub struct StartPoint {
    pub(super) progress: RunProgress,
    pub(super) position: InputPosition,
    pub(super) linker: Option<Linker>,
    pub(super) measurer: Measurer,
    pub(super) astrometry: Astrometry,
    pub(super) identification: IdentificationState,
    pub(super) table_builders: Option<TableBuilders>,
    pub(super) sequence: Option<SavedSequence>,
}

impl StartPoint {
    /// Ends the old sequence, with its open tracks, and goes on with a new one.
    pub fn after(progress: RunProgress) -> Self {
        let (bookmark, sequence) = (progress.bookmark.clone(), progress.summary.sequences);
        let position = InputPosition { bookmark, sequence, ..InputPosition::default() };
        Self { progress, position, ..Self::default() }
    }

    /// Goes on within the sequence. `state` must come from the same pipeline, device and [`STATE_VERSION`].
    pub fn within(progress: RunProgress, state: EngineState) -> Result<Self> {
        let (position, linker, measurer, astrometry, identification, table_builders, sequence): (
            _,
            _,
            _,
            _,
            _,
            _,
            Option<SavedSequence>,
        ) = rmp_serde::from_slice(&state.host).context("can't read the stages' state")?;
        let sequence = sequence.map(|saved| SavedSequence { stage_memory: state.stage_memory, ..saved });
        let RunProgress { bookmark, summary, numbers, .. } = progress;
        let progress = RunProgress { bookmark, summary, numbers, ..RunProgress::default() };
        Ok(Self {
            progress,
            position,
            linker,
            measurer,
            astrometry,
            identification,
            table_builders: Some(table_builders),
            sequence,
        })
    }

    /// How far the run had come.
    pub fn progress(&self) -> &RunProgress {
        &self.progress
    }
}

/// Encodes what [`StartPoint::within`] decodes.
pub(super) fn write_host_state(
    mut into: &mut dyn Write,
    parts: (
        &InputPosition,
        Option<&Linker>,
        &Measurer,
        &Astrometry,
        &IdentificationState,
        &TableBuilders,
        Option<&SavedSequence>,
    ),
) -> Result<()> {
    rmp_serde::encode::write_named(&mut into, &parts).context("can't save the stages' state")
}
