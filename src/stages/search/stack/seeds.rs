//! Seeds: the paths that stand out in one window, and are fitted again in windows twice as long.
//!
//! Every velocity is searched only in the shortest windows. An object that a long one shows clearly is among the best
//! sums in one of its short ones, so following those finds it at a small share of the work.

use std::array::from_fn;
use std::collections::HashSet;

use anyhow::Result;
use foldhash::fast::FixedState;
use rayon::prelude::*;

use super::coadd::PsiPhi;
use super::frame_store::{
    BLOCK_STEP, BestVelocitySum, FrameStore, STACK_CELL, STACK_TILE_HEIGHT, STACK_TILE_WIDTH, cells,
};
use super::seed_fit::{SeedFit, SeedPath};
use super::summed_frames::SummedFrames;
use super::window::StackWindow;
use crate::core::frame::Shape;
use crate::core::statistics::{descending, median, sortable};
use crate::core::trace;
use crate::stages::common::motion::LinearMotion;

/// The velocity search gives a seed for one cell in this many.
const CELLS_PER_SEED: usize = 5;
/// A window passes on a seed for one cell in this many.
const CELLS_PER_KEPT_SEED: usize = 10;
/// A small frame counts as having this many cells, since a few objects would take all its seeds.
const MIN_CELLS: usize = 2048;
/// Seeds whose positions, and whose travels, round to the same multiples of these many pixels are one.
const SAME_PATH: [f32; 2] = [3.0, 6.0];
/// An object at the threshold keeps these shares of it on a seed's coarse path, in the best of windows that are half a
/// window apart, and a quarter. It keeps the second in a window with no frames before it too, since it fills most of that.
const HALF_WINDOW_SHARE: f64 = 0.7;
const QUARTER_WINDOW_SHARE: f64 = 0.8;
/// Fewer seeds do not repay waking a thread.
const SEEDS_PER_TASK: usize = 512;

/// A path among the stars, with its sums over a window.
pub struct Seed {
    pub motion: LinearMotion,
    pub sum: PsiPhi,
}

/// The paths that were tried in one window, each moved to the best one near it.
pub struct FittedPaths<'a> {
    window: &'a StackWindow<'a>,
    fits: Vec<(SeedPath, PsiPhi)>,
}

impl<'a> FittedPaths<'a> {
    /// The best of all velocities.
    pub fn of_every_velocity(store: &dyn FrameStore, window: &'a StackWindow) -> Result<Self> {
        let (frames, blocks) = (window.summed_frames(), window.velocity_blocks());
        let best = trace::in_span("sweep", None, || store.search_velocities(&frames, &blocks))?;
        let cells = cells(window.layout.shape);
        let path = |cell: usize| SeedPath {
            position: [cell % cells.width, cell / cells.width]
                .map(|index| (index * STACK_CELL + STACK_CELL / 2) as f32),
            travel: blocks[best[cell].block()].map(|steps| (BLOCK_STEP * f64::from(steps)) as f32),
        };
        let chosen = highest(&contrasts(&best, cells), best.len().max(MIN_CELLS) / CELLS_PER_SEED);
        Ok(Self { window, fits: fit_in(store, &frames, &Vec::from_iter(chosen.into_iter().map(path)))? })
    }

    /// Those `motions` of shorter windows that lie within this one.
    pub fn of_shorter(
        store: &dyn FrameStore,
        window: &'a StackWindow,
        motions: &[LinearMotion],
    ) -> Result<Self> {
        let is_within =
            |motion: &&LinearMotion| 2.0 * (motion.time - window.time()).abs() < window.duration();
        let within = motions.par_iter().with_min_len(SEEDS_PER_TASK).filter(is_within);
        let paths: Vec<SeedPath> = within.map(|motion| window.path_of(motion)).collect();
        Ok(Self { window, fits: fit_paths(store, window, &paths)? })
    }

    /// The few seeds that could be [`promising`], the best first.
    pub fn strong_seeds(&self) -> Vec<Seed> {
        self.seeds_from(HALF_WINDOW_SHARE * self.window.threshold(self.window.frames.clone()))
    }

    /// The motions of all the seeds, which a longer window takes up.
    pub fn motions(&self) -> impl Iterator<Item = LinearMotion> {
        self.seeds_from(0.0).into_iter().map(|seed| seed.motion)
    }

    /// The best of those that have this significance and differ from each other, in order.
    fn seeds_from(&self, least: f64) -> Vec<Seed> {
        let count = cells(self.window.layout.shape).pixels().max(MIN_CELLS) / CELLS_PER_KEPT_SEED;
        let strong = Vec::from_iter(self.fits.iter().filter(|(_, sum)| sum.significance() >= least));
        let round = |(path, _): &&(SeedPath, PsiPhi)| {
            let rounded = |vector: [f32; 2], step: f32| vector.map(|part| (part / step).round() as i32);
            [rounded(path.position, SAME_PATH[0]), rounded(path.travel, SAME_PATH[1])]
        };
        let (ranked, rounded): (_, Vec<_>) = rayon::join(
            || descending(strong.iter().map(|(_, sum)| sum.significance() as f32)),
            || strong.par_iter().with_min_len(SEEDS_PER_TASK).map(round).collect(),
        );
        let mut taken = HashSet::with_capacity_and_hasher(count.min(strong.len()), FixedState::default());
        let kept = ranked.filter(|&index| taken.insert(rounded[index])).take(count);
        let kept = Vec::from_iter(kept.map(|index| strong[index]));
        let seed = |&(path, sum): &(SeedPath, PsiPhi)| Seed { motion: self.window.motion_of(&path), sum };
        kept.into_par_iter().with_min_len(SEEDS_PER_TASK).map(seed).collect()
    }
}

/// The indices of the `count` highest values, of which ties go to the lower. They stay in order, since neighbouring
/// seeds read the same memory.
fn highest(values: &[f32], count: usize) -> Vec<usize> {
    let mut keys = Vec::from_iter(values.iter().map(|&value| sortable(value)));
    let Some(below) = values.len().checked_sub(count) else { return Vec::from_iter(0..values.len()) };
    let (_, &mut least, above) = keys.select_nth_unstable(below);
    let mut ties = 1 + above.iter().filter(|&&key| key == least).count();
    let (mut chosen, mut taken) = (vec![0; count + 1], 0);
    // A branch here could not be predicted.
    for (index, key) in values.iter().map(|&value| sortable(value)).enumerate() {
        let is_tie = (key == least) & (ties > 0);
        chosen[taken] = index;
        (taken, ties) = (taken + usize::from((key > least) | is_tie), ties - usize::from(is_tie));
    }
    chosen.truncate(taken);
    chosen
}

/// The motions of those `seeds` that may reach the threshold once they are fitted on coadds. Those cost far more than
/// this choice does, and noise gives hundreds of seeds in a large frame.
pub fn promising(store: &dyn FrameStore, window: &StackWindow, seeds: &[Seed]) -> Result<Vec<LinearMotion>> {
    let threshold = window.threshold(window.frames.clone());
    let reaches = |sum: PsiPhi, share: f64| sum.significance() >= share * threshold;
    let seeds = &seeds[..seeds.partition_point(|seed| reaches(seed.sum, HALF_WINDOW_SHARE))];
    let (sure, doubtful) =
        seeds.split_at(seeds.partition_point(|seed| reaches(seed.sum, QUARTER_WINDOW_SHARE)));
    let earlier = window.quarter_earlier();
    let paths = Vec::from_iter(doubtful.iter().map(|seed| earlier.path_of(&seed.motion)));
    let confirmed = (doubtful.iter().zip(fit_paths(store, &earlier, &paths)?))
        .filter_map(|(seed, (_, sum))| reaches(sum, QUARTER_WINDOW_SHARE).then_some(seed));
    Ok(sure.iter().chain(confirmed).map(|seed| seed.motion).collect())
}

/// The best path near each of these, and its sums.
pub fn fit_paths(
    store: &dyn FrameStore,
    window: &StackWindow,
    paths: &[SeedPath],
) -> Result<Vec<(SeedPath, PsiPhi)>> {
    if paths.is_empty() { Ok(Vec::new()) } else { fit_in(store, &window.summed_frames(), paths) }
}

fn fit_in(
    store: &dyn FrameStore,
    frames: &SummedFrames,
    paths: &[SeedPath],
) -> Result<Vec<(SeedPath, PsiPhi)>> {
    let fits = trace::in_span("fit seeds", None, || store.fit_seeds(frames, paths))?;
    let fitted =
        |(fit, path): (&SeedFit, _)| (fit.path(path), PsiPhi::stored(fit.psi.into(), fit.phi.into()));
    Ok(fits.iter().zip(paths).map(fitted).collect())
}

/// Each cell's sum over the median of its tile, so that a noisy corner does not take all the seeds.
fn contrasts(best: &[BestVelocitySum], cells: Shape) -> Vec<f32> {
    /// A tile that is mostly blank counts as having this share of the usual sums.
    const MIN_LEVEL: f32 = 0.7;
    const TILE_CELLS: usize = STACK_TILE_WIDTH * STACK_TILE_HEIGHT / STACK_CELL.pow(2);
    let (wide, high) = (STACK_TILE_WIDTH / STACK_CELL, STACK_TILE_HEIGHT / STACK_CELL);
    let across = cells.width / wide;
    let level = |tile: usize| {
        let row = |y: usize| &best[(tile / across * high + y) * cells.width + tile % across * wide..][..wide];
        let mut sums: [i32; TILE_CELLS] = from_fn(|cell| row(cell / wide)[cell % wide].sum());
        *sums.select_nth_unstable(TILE_CELLS / 2).1 as f32
    };
    let levels: Vec<f32> =
        (0..best.len() / (wide * high)).into_par_iter().with_min_len(256).map(level).collect();
    let least = MIN_LEVEL * median(levels.iter().copied().filter(|&level| level > 0.0)).unwrap_or(1.0);
    let mut contrasts = Vec::with_capacity(best.len());
    for (y, row) in best.chunks(cells.width).enumerate() {
        for (sums, level) in row.chunks(wide).zip(&levels[y / high * across..]) {
            contrasts.extend(sums.iter().map(|best| best.sum() as f32 / level.max(least)));
        }
    }
    contrasts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_keep_their_order_and_ties_go_to_the_first() {
        let values = [1.0, -3.0, 7.0, 1.0, 1.0, 2.0, -0.5];
        assert_eq!(highest(&values, 4), [0, 2, 3, 5]);
        assert_eq!(highest(&values, 6), [0, 2, 3, 4, 5, 6]);
        assert_eq!(highest(&values, 9), [0, 1, 2, 3, 4, 5, 6]);
    }
}
