//! A window of stored frames: what is searched in it, and the threshold that follows from that.

use std::array::from_fn;
use std::f64::consts::{PI, TAU};
use std::ops::Range;

use jiff::Timestamp;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::frame_store::BLOCK_STEP;
use super::seed_fit::{FIT_SIDE, FIT_STEP, STEP_COUNT, SeedPath};
use super::summed_frames::{EIGHTHS, SummedFrame, SummedFrames};
use crate::core::frame::{FrameOrigin, Pose};
use crate::core::layout::ImageLayout;
use crate::stages::common::motion::{LinearMotion, Vector, advance, between, length};

/// The radius, in velocity blocks, of a disc that holds no more than `MAX_VELOCITY_BLOCKS`.
const MAX_SEARCH_RADIUS: f64 = 143.0;
/// A window with no more frames than this is not searched.
pub const TOO_FEW_FRAMES: usize = 3;
/// A full window has this many time bins. Within one, the error of a seed's velocity does not matter.
const TIME_BINS: usize = 8;
/// Choosing the best span of frames gives noise about this many tries for one.
const SPAN_TRIALS: f64 = 10.0;
/// However many false tracks are allowed, a candidate has this many sigma.
const MIN_THRESHOLD: f64 = 4.0;
/// Stands for a position that has no place on the sensor.
const FAR_OUTSIDE: Vector = [-1e6; 2];

/// What the host knows of a stored frame. Positions are in the working image's pixels.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StoredFrame {
    /// Only its index and its times are filled in.
    pub origin: FrameOrigin,
    /// The time that the clock is given.
    #[serde(rename = "stamp")]
    pub timestamp: Option<Timestamp>,
    /// In ticks. It is set once the clock has placed the frame.
    pub time: f64,
    pub slot: u32,
    pub pose: Pose,
    /// Whether the field has turned since the frame before, as at a meridian flip. No sum reaches across that.
    pub has_turned: bool,
    pub star_sigma: f64,
    /// The flux of a source that has one sigma in it, where the weight is 1.
    pub flux_unit: f64,
}

impl StoredFrame {
    /// Where a position among the stars lies on the sensor.
    pub fn to_sensor(&self, star: Vector) -> Vector {
        self.pose.to_frame(star).unwrap_or(FAR_OUTSIDE)
    }

    /// Where a motion among the stars is on the sensor in this frame.
    pub fn locate(&self, motion: &LinearMotion) -> Vector {
        self.to_sensor(motion.at_time(self.time))
    }

    /// Where a position on the sensor lies among the stars.
    pub fn to_stars(&self, [x, y]: Vector) -> Vector {
        self.pose.to_stars(x, y)
    }
}

/// Cuts `frames` into runs of `size`, from the last one back. A pause or a turn ends a run early, and the first
/// may begin before `frames` do.
pub fn split_from_end(
    all: &[StoredFrame],
    frames: Range<usize>,
    size: usize,
    interval: f64,
) -> Vec<Range<usize>> {
    let (mut runs, mut end) = (Vec::new(), frames.end);
    while end > frames.start {
        let earliest = all[end - 1].time - 2.0 * size as f64 * interval;
        let in_time = all.partition_point(|exposure| exposure.time < earliest);
        let start = end.saturating_sub(size).max(in_time).max(last_turn(&all[..end])).min(end - 1);
        runs.push(start..end);
        end = start;
    }
    runs.reverse();
    runs
}

/// The first of the frames that have the last one's orientation.
fn last_turn(frames: &[StoredFrame]) -> usize {
    frames.iter().rposition(|frame| frame.has_turned).unwrap_or(0)
}

/// The frames that are searched together.
#[derive(Clone)]
pub struct StackWindow<'a> {
    /// All stored frames, the oldest first.
    pub exposures: &'a [StoredFrame],
    /// Those that are in the window.
    pub frames: Range<usize>,
    pub layout: &'a ImageLayout,
    /// How many frames a window of its length has at most.
    pub size: usize,
    /// How many tracks noise may form in it, on average.
    pub false_tracks: f64,
    /// The median width of the PSF in its frames, in pixels.
    pub star_sigma: f64,
    /// Ticks per frame.
    pub interval: f64,
    /// The fastest speed that is asked for, in pixels per tick.
    pub wanted_speed: f64,
    /// How many squares of positions are tried, if only one target's motion is.
    pub target_squares: Option<usize>,
}

impl StackWindow<'_> {
    /// The frames that are in the window.
    pub fn window_frames(&self) -> &[StoredFrame] {
        &self.exposures[self.frames.clone()]
    }

    /// The frame on whose pixels the search's sums lie.
    fn middle(&self) -> &StoredFrame {
        &self.window_frames()[self.frames.len() / 2]
    }

    /// In ticks, with half a frame's time to either side.
    pub fn duration(&self) -> f64 {
        self.exposures[self.frames.end - 1].time - self.window_frames()[0].time + self.interval
    }

    /// The time half-way through.
    pub fn time(&self) -> f64 {
        self.window_frames()[0].time + 0.5 * (self.duration() - self.interval)
    }

    /// The fastest speed that is searched.
    pub fn speed(&self) -> f64 {
        self.wanted_speed.min(MAX_SEARCH_RADIUS * BLOCK_STEP / self.duration())
    }

    /// The stored frames that are close enough in time for a seed to be extended to them.
    pub fn nearby_frames(&self) -> Range<usize> {
        let (time, reach) = (self.time(), 2.0 * self.duration());
        let before = |time| self.exposures.partition_point(|exposure| exposure.time < time);
        let (earlier, later) = self.exposures.split_at(self.frames.end);
        let until_turn = earlier.len() + later.iter().take_while(|frame| !frame.has_turned).count();
        before(time - reach).max(last_turn(earlier))..before(time + reach).min(until_turn)
    }

    /// The window that begins a quarter of its frames earlier, or as far before as there are frames.
    pub fn quarter_earlier(&self) -> Self {
        let shift = (self.frames.len() / 4).min(self.frames.start.saturating_sub(self.nearby_frames().start));
        Self { frames: self.frames.start - shift..self.frames.end - shift, ..self.clone() }
    }

    /// Cuts frames into time bins.
    pub fn time_bins(&self, frames: Range<usize>) -> Vec<Range<usize>> {
        let size = (self.size / TIME_BINS).max(1);
        let bins = split_from_end(self.exposures, frames.clone(), size, self.interval);
        bins.into_iter().map(|bin| bin.start.max(frames.start)..bin.end).collect()
    }

    /// The significance that noise reaches `false_tracks` times, on spans as long as these stored frames.
    ///
    /// The sums are a smooth Gaussian field over two positions and two velocities, whose peaks above `u` number
    /// `volume (2 pi)^(-5/2) (u^3 - 3u) exp(-u^2 / 2)`, with the volume in units of its roughness.
    pub fn threshold(&self, frames: Range<usize>) -> f64 {
        let duration = self.exposures[frames.end - 1].time - self.exposures[frames.start].time;
        let roughness = 0.5 / self.star_sigma.powi(2);
        let (pixels, travels) = match self.target_squares {
            Some(squares) => (squares * FIT_SIDE.pow(2), (STEP_COUNT as f64 * FIT_STEP).powi(2)),
            None => (self.layout.shape.pixels(), PI * (self.speed() * duration).powi(2)),
        };
        let (positions, velocities) = (pixels as f64 * roughness, travels / 12.0 * roughness);
        let odds = SPAN_TRIALS * positions * velocities.max(1.0) * TAU.powf(-2.5) / self.false_tracks;
        let refine = |u: f64, _| (2.0 * (odds * (u.powi(3) - 3.0 * u)).ln()).sqrt().max(MIN_THRESHOLD);
        (0..8).fold(MIN_THRESHOLD, refine)
    }

    /// A frame's time since the window's middle, as a share of the window's.
    fn share(&self, exposure: &StoredFrame) -> f64 {
        (exposure.time - self.time()) / self.duration()
    }

    /// The velocity blocks that hold every velocity up to [`speed`](Self::speed).
    pub fn velocity_blocks(&self) -> Vec<[i32; 2]> {
        blocks_within(self.speed() * self.duration() / BLOCK_STEP)
    }

    /// Its frames, as the frame store takes them.
    pub fn summed_frames(&self) -> SummedFrames {
        let summed = |exposure: &StoredFrame| SummedFrame {
            slot: exposure.slot,
            share: self.share(exposure) as f32,
            drift: self.map_from_middle(exposure).coefficients().map(|terms| terms.map(|term| term as f32)),
        };
        let frames_until = |share| self.window_frames().partition_point(|frame| self.share(frame) <= share);
        SummedFrames {
            frames: self.window_frames().par_iter().with_min_len(16).map(summed).collect(),
            eighth_ends: from_fn(|eighth| frames_until((eighth + 1) as f64 / EIGHTHS as f64 - 0.5) as u32),
        }
    }

    /// A motion among the stars as a path in the middle frame.
    pub fn path_of(&self, motion: &LinearMotion) -> SeedPath {
        let [from, to] = [-0.5, 0.5]
            .map(|share| self.middle().to_sensor(motion.at_time(self.time() + share * self.duration())));
        let travel = between(from, to);
        SeedPath {
            position: advance(from, travel, 0.5).map(|part| part as f32),
            travel: travel.map(|part| part as f32),
        }
    }

    /// The way back.
    pub fn motion_of(&self, path: &SeedPath) -> LinearMotion {
        let [from, to] = [-0.5, 0.5].map(|share| {
            let pixel = advance(path.position.map(f64::from), path.travel.map(f64::from), share);
            (self.time() + share * self.duration(), self.middle().to_stars(pixel))
        });
        let motion = LinearMotion::through(from, to);
        LinearMotion { time: self.time(), position: motion.at_time(self.time()), ..motion }
    }

    /// Where the stars of the middle frame are in another. A cubic is much quicker to evaluate than a pose is to invert.
    fn map_from_middle(&self, exposure: &StoredFrame) -> Pose {
        Pose::fitted(self.layout.shape, |pixel| exposure.to_sensor(self.middle().to_stars(pixel)))
    }
}

/// The velocity blocks that reach into a disc of this radius, in blocks.
fn blocks_within(radius: f64) -> Vec<[i32; 2]> {
    let steps = -(radius.round() as i32)..=radius.round() as i32;
    let square = steps.clone().flat_map(|y| steps.clone().map(move |x| [x, y]));
    square
        .filter(|block| length(block.map(|blocks| (f64::from(blocks.abs()) - 0.5).max(0.0))) <= radius)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stages::search::stack::frame_store::MAX_VELOCITY_BLOCKS;

    #[test]
    fn the_velocity_blocks_cover_the_disc_and_can_be_numbered() {
        assert_eq!(blocks_within(0.4), [[0, 0]]);
        let disc = blocks_within(4.8);
        for turn in 0..360 {
            let (sin, cos) = f64::from(turn).to_radians().sin_cos();
            assert!(disc.contains(&[cos, sin].map(|part| (4.8 * part).round() as i32)), "{turn}");
        }
        assert!(disc.len() < 100 && blocks_within(MAX_SEARCH_RADIUS).len() <= MAX_VELOCITY_BLOCKS);
    }
}
