//! One window of frames: the sweep that searches it, and the leads that the sweep gives.

use std::cmp::Reverse;
use std::ops::Range;

use rayon::prelude::*;

use super::exposure::{LinearMotion, StoredFrame, runs};
use super::sweep::FAN_STEP;
use crate::core::frame::{Pose, Shape};
use crate::core::statistics::{median, quantile};
use crate::stages::common::frame_store::{
    BestSum, FRACTION_BITS, PLOT, QUARTERS, SWATH_HEIGHT, SWATH_WIDTH, VelocitySearch, VelocitySearchFrame,
    plots, swaths,
};
use crate::stages::common::vector::{Vector, advance, between, length};

/// A [`BestSum`] has room for this many.
pub const MOST_FANS: usize = 1 << 16;
/// The radius, in fans, of a disc that holds no more.
const FURTHEST_FAN: f64 = 143.0;
/// The most frames of a window.
pub const LONGEST_WINDOW: usize = 128;
/// A window with no more frames than this is not searched.
pub const TOO_FEW: usize = 3;
/// A block of frames, in which a lead's errors don't matter, is this share of a full window.
pub const BLOCKS: usize = 8;
/// A lead's plot is above the median by this many times the spread of the poorer half. Noise gives
/// about one such plot in a hundred.
const LEAD_SPREADS: f64 = 3.0;
/// A flooded window gives one lead for this many plots, and a few more.
const PLOTS_PER_LEAD: usize = 32;
const FEW_LEADS: usize = 256;
/// Pixels. Nothing that far off is in the frame, and the sweep's numbers stay small.
const FURTHEST_DRIFT: f64 = 1e6;

pub struct StackWindow<'a> {
    /// All that are shelved, the oldest first.
    pub exposures: &'a [StoredFrame],
    /// Those of them that it holds.
    pub frames: Range<usize>,
    pub shape: Shape,
    /// How many frames it would hold in an even stream.
    pub full: usize,
    /// Ticks per frame.
    pub pace: f64,
    /// The fastest speed that is asked for, in pixels per tick.
    pub wanted_speed: f64,
}

impl StackWindow<'_> {
    fn own(&self) -> &[StoredFrame] {
        &self.exposures[self.frames.clone()]
    }

    /// The frame on whose pixels the sweep's sums lie.
    fn middle(&self) -> &StoredFrame {
        &self.own()[self.frames.len() / 2]
    }

    /// In ticks, with half a frame's time to either side.
    pub fn duration(&self) -> f64 {
        self.exposures[self.frames.end - 1].time - self.own()[0].time + self.pace
    }

    /// The time half-way through.
    pub fn time(&self) -> f64 {
        self.own()[0].time + 0.5 * (self.duration() - self.pace)
    }

    /// The fastest speed that is searched.
    pub fn speed(&self) -> f64 {
        self.wanted_speed.min(FURTHEST_FAN * FAN_STEP / self.duration())
    }

    /// Of its stars, in pixels.
    pub fn star_sigma(&self) -> f64 {
        median(self.own().iter().map(|exposure| exposure.star_sigma)).unwrap_or(1.0)
    }

    /// The shelved frames that are close enough in time for a lead to be carried on to them.
    pub fn surroundings(&self) -> Range<usize> {
        let (time, reach) = (self.time(), 2.0 * self.duration());
        let before = |time| self.exposures.partition_point(|exposure| exposure.time < time);
        before(time - reach)..before(time + reach)
    }

    /// Cuts frames into blocks.
    pub fn blocks(&self, frames: Range<usize>) -> Vec<Range<usize>> {
        let blocks = runs(self.exposures, frames.clone(), (self.full / BLOCKS).max(1), self.pace);
        blocks.into_iter().map(|block| block.start.max(frames.start)..block.end).collect()
    }

    pub fn sweep(&self) -> VelocitySearch {
        let (time, duration) = (self.time(), self.duration());
        let share = |exposure: &StoredFrame| (exposure.time - time) / duration;
        let swept = |exposure: &StoredFrame| VelocitySearchFrame {
            slot: exposure.slot,
            lead: fixed(FAN_STEP * share(exposure)),
        };
        let end = |quarter: usize| (quarter + 1) as f64 / QUARTERS as f64 - 0.5;
        let mut ends = std::array::from_fn(|quarter| {
            self.own().partition_point(|exposure| share(exposure) < end(quarter)) as u32
        });
        ends[QUARTERS - 1] = self.frames.len() as u32;
        let fans = fans(self.speed() * duration / FAN_STEP);
        VelocitySearch { frames: self.own().iter().map(swept).collect(), ends, drifts: self.drifts(), fans }
    }

    fn drifts(&self) -> Vec<[i32; 2]> {
        // A cubic is much quicker to evaluate than a pose is to invert.
        let from_middle = |exposure: &StoredFrame| {
            Pose::fitted(self.shape, |pixel| exposure.locate(self.middle().among_stars(pixel)))
        };
        let (maps, swaths): (Vec<Pose>, _) =
            (self.own().iter().map(from_middle).collect(), swaths(self.shape));
        let drifts = |swath: usize| {
            let centre = [(swath % swaths.width, SWATH_WIDTH), (swath / swaths.width, SWATH_HEIGHT)];
            let [x, y] = centre.map(|(number, side)| (number as f64 + 0.5) * side as f64);
            maps.iter().map(move |map| between([x, y], map.to_stars(x, y)).map(fixed))
        };
        (0..swaths.pixels()).into_par_iter().with_min_len(64).flat_map_iter(drifts).collect()
    }

    /// The middle lines of the fans that stand out from the noise around them, the best first.
    pub fn leads(&self, sweep: &VelocitySearch, best: &[BestSum]) -> Vec<LinearMotion> {
        let plots = plots(self.shape);
        let contrasts = contrasts(best, plots);
        let lit = || contrasts.iter().copied().filter(|&contrast| contrast > 0.0);
        let (Some(low), Some(usual)) = (quantile(lit(), 0.16), median(lit())) else { return Vec::new() };
        let cut = usual + LEAD_SPREADS * (usual - low);
        let is_summit = |&plot: &usize| {
            let around = |at: usize, length: usize| at.saturating_sub(1)..(at + 2).min(length);
            let row = |y: usize| &best[y * plots.width..][around(plot % plots.width, plots.width)];
            around(plot / plots.width, plots.height).flat_map(row).all(|&other| other <= best[plot])
        };
        let mut summits: Vec<usize> =
            (0..best.len()).filter(|&plot| contrasts[plot] > cut).filter(is_summit).collect();
        summits.sort_by_key(|&plot| Reverse(contrasts[plot].to_bits()));
        summits.truncate(best.len() / PLOTS_PER_LEAD + FEW_LEADS);
        let lead = |plot: usize| {
            let centre =
                [plot % plots.width, plot / plots.width].map(|at| (at as f64 + 0.5) * PLOT as f64 - 0.5);
            self.line(centre, sweep.fans[best[plot].fan()].map(|fans| FAN_STEP * f64::from(fans)))
        };
        summits.into_iter().map(lead).collect()
    }

    /// The line among the stars that is at a pixel of the middle frame, and comes this far in the window.
    fn line(&self, pixel: Vector, travel: Vector) -> LinearMotion {
        let [from, to] = [-0.5, 0.5].map(|share| {
            (self.time() + share * self.duration(), self.middle().among_stars(advance(pixel, travel, share)))
        });
        LinearMotion::through(from, to)
    }
}

fn fixed(pixels: f64) -> i32 {
    (pixels.clamp(-FURTHEST_DRIFT, FURTHEST_DRIFT) * f64::from(1 << FRACTION_BITS)).round() as i32
}

/// The fans that reach into a disc of this radius, in fans.
fn fans(radius: f64) -> Vec<[i32; 2]> {
    let steps = -(radius.round() as i32)..=radius.round() as i32;
    let square = steps.clone().flat_map(|y| steps.clone().map(move |x| [x, y]));
    square.filter(|fan| length(fan.map(|fans| (f64::from(fans.abs()) - 0.5).max(0.0))) <= radius).collect()
}

/// Each plot's sum over the median of its swath, so that a noisy corner does not take all the leads.
fn contrasts(best: &[BestSum], plots: Shape) -> Vec<f64> {
    /// A swath that is mostly blank counts as having this share of the usual sums.
    const LEAST_LEVEL: f64 = 0.7;
    let (wide, high) = (SWATH_WIDTH / PLOT, SWATH_HEIGHT / PLOT);
    let across = plots.width / wide;
    let level = |swath: usize| {
        let row =
            |y: usize| &best[(swath / across * high + y) * plots.width + swath % across * wide..][..wide];
        median((0..high).flat_map(row).map(|best| f64::from(best.sum()))).unwrap_or(0.0)
    };
    let levels: Vec<f64> = (0..best.len() / (wide * high)).map(level).collect();
    let least = LEAST_LEVEL * median(levels.iter().copied().filter(|&level| level > 0.0)).unwrap_or(1.0);
    let contrast = |(plot, best): (usize, &BestSum)| {
        f64::from(best.sum())
            / levels[plot / plots.width / high * across + plot % plots.width / wide].max(least)
    };
    best.iter().enumerate().map(contrast).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fans_cover_the_disc_and_can_be_numbered() {
        assert_eq!(fans(0.4), [[0, 0]]);
        let fans_within = fans(4.8);
        for turn in 0..360 {
            let (sin, cos) = f64::from(turn).to_radians().sin_cos();
            assert!(fans_within.contains(&[cos, sin].map(|part| (4.8 * part).round() as i32)), "{turn}");
        }
        assert!(fans_within.len() < 100 && fans(FURTHEST_FAN).len() <= MOST_FANS);
    }
}
