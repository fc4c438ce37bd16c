//! Measures the points of tracks again, on the host. `docs/measuring.md` gives the method.
//!
//! The template that finds an object holds some of it, and `detect` fits only a Gaussian's core. So the [`sampler`]
//! keeps a [`stamp`] of each strong detection, some [`stars`], and a few whole [`keyframes`]. Once an object's
//! [`path`] is known, those give a [`template`] without it, and its [`profile`] is [`fit`]ted to each point
//! ([`object`]), or a comet's [`coma`]. Points that only sums show are corrected by calculation ([`stacked`]), and those
//! near another object get greater errors ([`blends`]). A few [`comparison`] stars give each frame's light and seeing.

mod blends;
mod coma;
mod comparison;
mod estimate;
mod facts;
mod fit;
mod job;
mod keyframes;
mod object;
mod path;
mod profile;
mod sampled_frames;
mod sampler;
mod stacked;
mod stamp;
mod stars;
mod template;

use serde::{Deserialize, Serialize};

use self::blends::{LightPath, UNSEEN_FRAMES};
pub use self::job::{FittedTracks, MeasuringJob};
use self::job::{PassedFrames, PointMeasurements};
pub use self::keyframes::KEYFRAMES;
use self::sampled_frames::SampledFrames;
pub use self::sampler::{FrameSample, FrameSampler, UncutSample};
use crate::core::frame::{FrameRecord, Track};
use crate::stages::search::SearchChain;
use crate::stages::search::track::Linker;

/// Pixels are dropped for so many frames at once, since each time every open track's shape is fitted.
const BATCH_FRAMES: usize = 32;
/// No more frames keep their pixels, however many of them the linker has skipped as repeats.
const MAX_FRAMES_WITH_PIXELS: usize = 512;
/// An open track's path is known from this many frames before the points that are measured.
const PATH_FRAMES: u64 = 256;

/// Keeps what the points of one sequence's tracks are measured on, in bounded memory.
#[derive(Default, Serialize, Deserialize)]
pub struct Measurer {
    #[serde(rename = "kept")]
    sampled: SampledFrames,
    /// The points of tracks that were still open when their pixels were dropped.
    measured: PointMeasurements,
    /// The objects that have been reported, while others may yet prove to have met them.
    reported: Vec<LightPath>,
    /// How many frames the template of `whiten` has.
    #[serde(skip)]
    history: usize,
}

impl Measurer {
    /// Sets what a checkpoint does not hold.
    pub fn with_chain(mut self, chain: &SearchChain) -> Self {
        self.sampled.keyframes.iter_mut().for_each(|keyframe| keyframe.restore_masters(chain));
        Self { history: chain.whiten.as_ref().map_or(0, |whiten| whiten.config.history as usize), ..self }
    }

    /// Takes every record once the linker has, with the tracks that it has `closed`. Any job must be
    /// [completed](Self::complete), in turn.
    pub fn follow(
        &mut self,
        record: &FrameRecord,
        sample: Option<FrameSample>,
        linker: &Linker,
        closed: Vec<Track>,
    ) -> Option<MeasuringJob> {
        // The first record of a sequence closes the tracks of the one before, and no others.
        if self.sampled.facts.back().is_some_and(|last| last.sequence != record.sequence) {
            let job = MeasuringJob { ends_sequence: true, ..self.job_for(closed, Some(linker)) };
            self.sampled = SampledFrames::default();
            self.sampled.add(sample);
            return Some(job);
        }
        self.sampled.add(sample);
        let (pixels, claimable) = (&self.sampled.pixels, linker.earliest_claimable());
        let passed = pixels.partition_point(|pixels| pixels.index < claimable);
        let passed = passed.max(pixels.len().saturating_sub(MAX_FRAMES_WITH_PIXELS));
        if passed < BATCH_FRAMES {
            return (!closed.is_empty()).then(|| self.job_for(closed, Some(linker)));
        }
        let job = self.job_for(closed, Some(linker));
        Some(MeasuringJob { passed: Some(self.drop_pixels(passed, linker)), ..job })
    }

    /// Drops the pixels of so many frames, in which no new track can claim a point.
    fn drop_pixels(&mut self, count: usize, linker: &Linker) -> PassedFrames {
        let (pixels, horizon) = (&mut self.sampled.pixels, linker.horizon());
        let frames = pixels[0].index..=pixels[count - 1].index;
        pixels.drain(..count);
        self.sampled
            .drop_before(horizon.min(self.sampled.pixels.front().map_or(u64::MAX, |pixels| pixels.index)));
        PassedFrames { open: linker.unreported(frames.start().saturating_sub(PATH_FRAMES)), frames, horizon }
    }

    /// The job for tracks that are about to be reported, while the `linker` has others open.
    pub fn job_for(&self, tracks: Vec<Track>, linker: Option<&Linker>) -> MeasuringJob {
        let first = tracks.iter().map(|track| track.points[0].frame).min();
        let open = linker
            .zip(first)
            .map(|(linker, first)| linker.unreported(first.saturating_sub(2 * UNSEEN_FRAMES)));
        MeasuringJob {
            sampled: self.sampled.clone(),
            history: self.history,
            tracks,
            open: open.unwrap_or_default(),
            passed: None,
            ends_sequence: false,
        }
    }

    /// Gives the job's tracks, whose points now have their positions, their total light and their errors.
    pub fn complete(&mut self, mut fitted: FittedTracks) -> Vec<Track> {
        let (tracks, paths) = fitted.apply(&self.measured, &self.reported);
        self.reported.extend(paths);
        if let Some(PassedFrames { horizon, .. }) = fitted.job.passed {
            self.measured.extend(fitted.of_open);
            self.measured = self.measured.split_off(&(horizon, [0; 2]));
            self.reported.retain(|path| path.frames[1] >= horizon);
        }
        if fitted.job.ends_sequence {
            (self.measured, self.reported) = Default::default();
        }
        tracks
    }

    /// Measures tracks that would close if the sequence ended now. No job may be under way.
    pub fn preview(&self, tracks: Vec<Track>) -> Vec<Track> {
        self.job_for(tracks, None).run().apply(&self.measured, &self.reported).0
    }
}
