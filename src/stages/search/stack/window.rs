//! A window of stored frames: the velocities that are searched in it, and the seeds that the search gives.

use std::cmp::Reverse;
use std::ops::Range;

use jiff::Timestamp;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::frame_store::{
    BLOCK_STEP, BestVelocitySum, FRACTION_BITS, QUARTERS, STACK_CELL, STACK_TILE_HEIGHT, STACK_TILE_WIDTH,
    VelocitySearch, VelocitySearchFrame, cells, tiles,
};
use crate::core::frame::{FrameOrigin, Pose, Shape};
use crate::core::layout::ImageLayout;
use crate::core::statistics::{median, quantile};
use crate::stages::common::motion::{LinearMotion, Vector, advance, between, length};

/// The radius, in velocity blocks, of a disc that holds no more than `MAX_VELOCITY_BLOCKS`.
const MAX_SEARCH_RADIUS: f64 = 143.0;
/// A window with no more frames than this is not searched.
pub const TOO_FEW_FRAMES: usize = 3;
/// A full window has this many time bins. Within one, the error of a seed's velocity does not matter.
const TIME_BINS: usize = 8;
/// A seed's cell is above the median by this many times the spread of the lower half. Noise gives about one such
/// cell in a hundred.
const SEED_SPREADS: f64 = 3.0;
/// A flooded window gives at most one seed for this many cells, and `EXTRA_SEEDS` more.
const CELLS_PER_SEED: usize = 32;
const EXTRA_SEEDS: usize = 256;
/// In pixels. Nothing that far off is in the frame, and the search's numbers stay small.
const MAX_DRIFT: f64 = 1e6;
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
pub struct StackWindow<'a> {
    /// All stored frames, the oldest first.
    pub exposures: &'a [StoredFrame],
    /// Those that are in the window.
    pub frames: Range<usize>,
    pub layout: &'a ImageLayout,
    pub config: &'a Config,
    /// Ticks per frame.
    pub interval: f64,
    /// The fastest speed that is asked for, in pixels per tick.
    pub wanted_speed: f64,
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

    /// The median width of the PSF, in pixels.
    pub fn star_sigma(&self) -> f64 {
        median(self.window_frames().iter().map(|exposure| exposure.star_sigma)).unwrap_or(1.0)
    }

    /// The stored frames that are close enough in time for a seed to be extended to them.
    pub fn nearby_frames(&self) -> Range<usize> {
        let (time, reach) = (self.time(), 2.0 * self.duration());
        let before = |time| self.exposures.partition_point(|exposure| exposure.time < time);
        let (earlier, later) = self.exposures.split_at(self.frames.end);
        let until_turn = earlier.len() + later.iter().take_while(|frame| !frame.has_turned).count();
        before(time - reach).max(last_turn(earlier))..before(time + reach).min(until_turn)
    }

    /// Cuts frames into time bins.
    pub fn time_bins(&self, frames: Range<usize>) -> Vec<Range<usize>> {
        let size = (self.config.window() / TIME_BINS).max(1);
        let bins = split_from_end(self.exposures, frames.clone(), size, self.interval);
        bins.into_iter().map(|bin| bin.start.max(frames.start)..bin.end).collect()
    }

    /// The search of every velocity up to [`speed`](Self::speed).
    pub fn velocity_search(&self) -> VelocitySearch {
        let (time, duration) = (self.time(), self.duration());
        let share = |exposure: &StoredFrame| (exposure.time - time) / duration;
        let search_frame = |exposure: &StoredFrame| VelocitySearchFrame {
            slot: exposure.slot,
            block_shift: fixed_point(BLOCK_STEP * share(exposure)),
        };
        let end = |quarter: usize| (quarter + 1) as f64 / QUARTERS as f64 - 0.5;
        let mut quarter_ends = std::array::from_fn(|quarter| {
            self.window_frames().partition_point(|exposure| share(exposure) < end(quarter)) as u32
        });
        quarter_ends[QUARTERS - 1] = self.frames.len() as u32;
        let blocks = blocks_within(self.speed() * duration / BLOCK_STEP);
        let frames = self.window_frames().iter().map(search_frame).collect();
        VelocitySearch { frames, quarter_ends, drifts: self.drifts(), blocks }
    }

    fn drifts(&self) -> Vec<[i32; 2]> {
        // A cubic is much quicker to evaluate than a pose is to invert.
        let from_middle = |exposure: &StoredFrame| {
            Pose::fitted(self.layout.shape, |pixel| exposure.to_sensor(self.middle().to_stars(pixel)))
        };
        let (maps, tiles): (Vec<Pose>, _) =
            (self.window_frames().iter().map(from_middle).collect(), tiles(self.layout.shape));
        let drifts = |tile: usize| {
            let centre = [(tile % tiles.width, STACK_TILE_WIDTH), (tile / tiles.width, STACK_TILE_HEIGHT)];
            let [x, y] = centre.map(|(number, side)| (number as f64 + 0.5) * side as f64);
            maps.iter().map(move |map| between([x, y], map.to_stars(x, y)).map(fixed_point))
        };
        (0..tiles.pixels()).into_par_iter().with_min_len(64).flat_map_iter(drifts).collect()
    }

    /// For each cell that stands out from the noise around it, its best block's central motion; the best first.
    pub fn seeds(&self, search: &VelocitySearch, best: &[BestVelocitySum]) -> Vec<LinearMotion> {
        let cells = cells(self.layout.shape);
        let contrasts = contrasts(best, cells);
        let positive = || contrasts.iter().copied().filter(|&contrast| contrast > 0.0);
        let (Some(low), Some(usual)) = (quantile(positive(), 0.16), median(positive())) else {
            return Vec::new();
        };
        let cut = usual + SEED_SPREADS * (usual - low);
        let is_peak = |&cell: &usize| {
            let around = |index: usize, length: usize| index.saturating_sub(1)..(index + 2).min(length);
            let row = |y: usize| &best[y * cells.width..][around(cell % cells.width, cells.width)];
            around(cell / cells.width, cells.height).flat_map(row).all(|&other| other <= best[cell])
        };
        let mut peaks: Vec<usize> =
            (0..best.len()).filter(|&cell| contrasts[cell] > cut).filter(is_peak).collect();
        peaks.sort_by_key(|&cell| Reverse(contrasts[cell].to_bits()));
        peaks.truncate(best.len() / CELLS_PER_SEED + EXTRA_SEEDS);
        let seed = |cell: usize| {
            let centre = [cell % cells.width, cell / cells.width]
                .map(|index| (index as f64 + 0.5) * STACK_CELL as f64 - 0.5);
            // How far it travels in the window, in pixels of the middle frame.
            let travel = search.blocks[best[cell].block()].map(|blocks| BLOCK_STEP * f64::from(blocks));
            let [from, to] = [-0.5, 0.5].map(|share| {
                let position = self.middle().to_stars(advance(centre, travel, share));
                (self.time() + share * self.duration(), position)
            });
            LinearMotion::through(from, to)
        };
        peaks.into_iter().map(seed).collect()
    }
}

fn fixed_point(pixels: f64) -> i32 {
    (pixels.clamp(-MAX_DRIFT, MAX_DRIFT) * f64::from(1 << FRACTION_BITS)).round() as i32
}

/// The velocity blocks that reach into a disc of this radius, in blocks.
fn blocks_within(radius: f64) -> Vec<[i32; 2]> {
    let steps = -(radius.round() as i32)..=radius.round() as i32;
    let square = steps.clone().flat_map(|y| steps.clone().map(move |x| [x, y]));
    square
        .filter(|block| length(block.map(|blocks| (f64::from(blocks.abs()) - 0.5).max(0.0))) <= radius)
        .collect()
}

/// Each cell's sum over the median of its tile, so that a noisy corner does not take all the seeds.
fn contrasts(best: &[BestVelocitySum], cells: Shape) -> Vec<f64> {
    /// A tile that is mostly blank counts as having this share of the usual sums.
    const MIN_LEVEL: f64 = 0.7;
    let (wide, high) = (STACK_TILE_WIDTH / STACK_CELL, STACK_TILE_HEIGHT / STACK_CELL);
    let across = cells.width / wide;
    let level = |tile: usize| {
        let row = |y: usize| &best[(tile / across * high + y) * cells.width + tile % across * wide..][..wide];
        median((0..high).flat_map(row).map(|best| f64::from(best.sum()))).unwrap_or(0.0)
    };
    let levels: Vec<f64> = (0..best.len() / (wide * high)).map(level).collect();
    let least = MIN_LEVEL * median(levels.iter().copied().filter(|&level| level > 0.0)).unwrap_or(1.0);
    let contrast = |(cell, best): (usize, &BestVelocitySum)| {
        f64::from(best.sum())
            / levels[cell / cells.width / high * across + cell % cells.width / wide].max(least)
    };
    best.iter().enumerate().map(contrast).collect()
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
