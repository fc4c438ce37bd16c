//! On a warm sensor, hot pixels lie side by side by chance, and pass for stars.
//!
//! How many do, and how bright they are, is measured on the frame itself. Its spikes are scrambled, which takes the
//! stars apart and leaves chance as it was, and the spots are counted again.

use anyhow::Result;
use rayon::prelude::*;

use super::despike::DespikedImage;
use super::spots::{MIN_SIGNIFICANCE, Spot};
use crate::backend::cpu;
use crate::core::buffer::zeroed;
use crate::core::frame::Shape;
use crate::core::statistics::{quantile, sampled};
use crate::stages::common::image_view::{ImageView, median};

/// A sensor is warm if this share of its pixels are spikes of this many times the despiked noise. Gaussian noise
/// gives 5.
const WARM_SHARE: f64 = 0.01;
const WARM_SPIKE: f32 = 8.0;
/// That is the median of so many tiles each way, which scenery does not raise, with so many samples each.
const TILES: usize = 4;
const SAMPLES_PER_TILE: usize = 2000;
/// Each line of pixels is moved this much further along itself than the one before.
const SCRAMBLE_STEP: usize = 37;
/// Spots are kept down to where they are this many times as many as the chance ones, even if those were this many
/// times as bright.
const MIN_EXCESS: usize = 3;
const BRIGHTNESS_MARGIN: f32 = 2.0;
/// The brightest few sharp spots may be luck.
const MIN_SHARP_SPOTS: usize = 4;

/// A frame's spikes, scrambled. A sensor that is not warm needs none.
pub struct ChanceClusters {
    shape: Shape,
    /// One image keeps the rows whole and one the columns, since a hot pixel's tail runs along either.
    scrambled: Vec<Vec<f32>>,
}

impl ChanceClusters {
    /// Takes a frame and its median.
    pub fn new(image: ImageView, despiked: &DespikedImage) -> Result<Self> {
        let shape @ Shape { width, height } = image.shape;
        let spike = |x: usize, y: usize| {
            let [x, y] = [x as i32, y as i32];
            image.at(x, y) - despiked.sky_at([x, y]) - despiked.view().at(x, y)
        };
        let [across, down] = [width / TILES, height / TILES];
        let in_tile = |tile: usize| {
            let (left, top) = (tile % TILES * across, tile / TILES * down);
            let samples = sampled(0..across * down, SAMPLES_PER_TILE);
            quantile(samples.map(|n| spike(left + n % across, top + n / across)), 1.0 - WARM_SHARE)
        };
        let mut scrambled = Vec::new();
        if median((0..TILES * TILES).filter_map(in_tile)) > WARM_SPIKE * despiked.mesh.typical.noise {
            for [along_rows, along_columns] in [[SCRAMBLE_STEP, 0], [0, SCRAMBLE_STEP]] {
                let mut spikes = zeroed(shape.pixels())?;
                cpu::rows(&mut spikes, width).for_each(|(y, row)| {
                    for (x, value) in row.iter_mut().enumerate() {
                        *value = spike((x + along_rows * y) % width, (y + along_columns * x) % height);
                    }
                });
                scrambled.push(spikes);
            }
        }
        Ok(Self { shape, scrambled })
    }

    /// Drops the `spots` that chance explains. `find` is the search that gave them.
    pub fn sift(
        &self,
        mut spots: Vec<Spot>,
        find: impl Fn(ImageView) -> Result<Vec<Spot>>,
    ) -> Result<Vec<Spot>> {
        for spikes in &self.scrambled {
            let chance = find(ImageView::new(spikes, self.shape))?;
            let [least_sharp, least_wide] =
                [(true, MIN_SHARP_SPOTS), (false, 1)].map(|(is_sharp, fewest)| {
                    least_significance(
                        &significances(&spots, is_sharp),
                        &significances(&chance, is_sharp),
                        fewest,
                    )
                });
            spots.retain(|spot| spot.significance >= if spot.is_sharp() { least_sharp } else { least_wide });
        }
        Ok(spots)
    }
}

/// Those of the spots that are sharp, or of those that are not, the highest first.
fn significances(spots: &[Spot], is_sharp: bool) -> Vec<f32> {
    let of_kind = spots.iter().filter(|spot| spot.is_sharp() == is_sharp);
    let mut significances: Vec<f32> = of_kind.map(|spot| spot.significance).collect();
    significances.sort_by(|a, b| b.total_cmp(a));
    significances
}

/// The least significance down to which the `found` spots clearly outnumber those of `chance`.
fn least_significance(found: &[f32], chance: &[f32], fewest: usize) -> f32 {
    let outnumbers = |&(brighter, &least): &(usize, &f32)| {
        brighter + 1
            >= fewest + MIN_EXCESS * chance.partition_point(|other| BRIGHTNESS_MARGIN * other >= least)
    };
    // Fainter ones would have to be compared with chance spots that are too faint to be found.
    let comparable = found.partition_point(|&own| own >= BRIGHTNESS_MARGIN * MIN_SIGNIFICANCE);
    found[..comparable].iter().enumerate().rfind(outnumbers).map_or(f32::INFINITY, |(_, &least)| least)
}
