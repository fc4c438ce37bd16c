//! Targets: objects whose motion is known, from an orbit or from the user.
//!
//! Each is sought only along that motion, in windows of every length. So few paths allow a lower threshold.

use anyhow::Result;

use super::config::Config;
use super::frame_store::FrameStore;
use super::seed_fit::{FIT_SIDE, SeedPath};
use super::seeds::{Seed, fit_paths};
use super::window::StackWindow;
use crate::stages::common::motion::{LinearMotion, Vector, advance, between, length};

/// A target gives a seed for one of its squares in this many.
const SQUARES_PER_SEED: usize = 20;

/// An object's expected way through a window, among the stars and in the input's pixels.
pub struct StackTarget {
    /// From the window's first frame to its last.
    pub travel: Vector,
    /// Where it is half-way between them; `None` if it may be anywhere.
    pub region: Option<TargetRegion>,
}

/// All within `radius` of the line from `centre - reach` to `centre + reach`.
pub struct TargetRegion {
    pub centre: Vector,
    pub reach: Vector,
    pub radius: f64,
}

/// What the search for one target gave.
pub struct TargetSeeds {
    /// The best first.
    pub seeds: Vec<Seed>,
    /// How many squares of positions were tried.
    pub squares: usize,
    /// In pixels per tick.
    pub speed: f64,
}

/// A window's targets: those that `predict` gives between its first and last frames, and any `velocity`.
pub fn of(
    window: &StackWindow,
    config: &Config,
    predict: &mut dyn FnMut([u64; 2]) -> Vec<StackTarget>,
) -> Vec<StackTarget> {
    let mut targets =
        predict([window.frames.start, window.frames.end - 1].map(|end| window.exposures[end].origin.index));
    let frames = window.duration() / window.interval - 1.0;
    let given = |velocity: Vector| StackTarget { travel: velocity.map(|speed| speed * frames), region: None };
    targets.extend(config.velocity.map(given));
    targets
}

/// Fits the paths that each target may have taken.
pub fn seeds_of(
    store: &dyn FrameStore,
    window: &StackWindow,
    targets: &[StackTarget],
) -> Result<Vec<TargetSeeds>> {
    let paths = Vec::from_iter(targets.iter().map(|target| target.paths(window)));
    let mut fits = fit_paths(store, window, &paths.concat())?.into_iter();
    let seeds = |(target, paths): (&StackTarget, &Vec<SeedPath>)| {
        let mut fitted = Vec::from_iter(fits.by_ref().take(paths.len()));
        fitted.sort_by(|(_, a), (_, b)| b.significance().total_cmp(&a.significance()));
        let best = fitted.into_iter().take(paths.len().div_ceil(SQUARES_PER_SEED));
        let seeds = best.map(|(path, sum)| Seed { motion: window.motion_of(&path), sum }).collect();
        TargetSeeds { seeds, squares: paths.len(), speed: length(target.velocity(window)) }
    };
    Ok(targets.iter().zip(&paths).filter(|(_, paths)| !paths.is_empty()).map(seeds).collect())
}

impl StackTarget {
    /// In working pixels per tick.
    fn velocity(&self, window: &StackWindow) -> Vector {
        self.travel.map(|pixels| pixels / window.layout.bin as f64 / (window.duration() - window.interval))
    }

    /// One for each square that touches both the frame and its region.
    fn paths(&self, window: &StackWindow) -> Vec<SeedPath> {
        let (layout, side) = (window.layout, FIT_SIDE as f64);
        let path_at = |position| {
            let position = layout.to_working(position);
            window.path_of(&LinearMotion { time: window.time(), position, velocity: self.velocity(window) })
        };
        let anywhere = TargetRegion { centre: layout.input.centre(), reach: [0.0; 2], radius: f64::INFINITY };
        let region = self.region.as_ref().unwrap_or(&anywhere);
        let [central, furthest] =
            [0.0, 1.0].map(|share| path_at(advance(region.centre, region.reach, share)));
        let centre = central.position.map(f64::from);
        let reach = between(centre, furthest.position.map(f64::from));
        let radius = region.radius / layout.bin as f64 + 0.5 * side;
        let steps = |axis: usize, pixels: usize| {
            let extent = reach[axis].abs() + radius;
            let first = (-extent).max(-centre[axis] - 0.5 * side);
            let last = extent.min(pixels as f64 - centre[axis] + 0.5 * side);
            ((first / side).ceil() as i64..=(last / side).floor() as i64).map(move |step| step as f64 * side)
        };
        let is_near = |offset: &Vector| {
            let share = (offset[0] * reach[0] + offset[1] * reach[1]) / length(reach).powi(2).max(1.0);
            length(advance(*offset, reach, -share.clamp(-1.0, 1.0))) <= radius
        };
        let offsets =
            steps(1, layout.shape.height).flat_map(|y| steps(0, layout.shape.width).map(move |x| [x, y]));
        let path =
            |offset| SeedPath { position: advance(centre, offset, 1.0).map(|part| part as f32), ..central };
        // A path that crosses the frame in a fraction of the window can't be summed over it.
        let is_in_reach =
            length(central.travel.map(f64::from)) < 2.0 * (layout.shape.width + layout.shape.height) as f64;
        offsets.filter(|offset| is_in_reach && is_near(offset)).map(path).collect()
    }
}
