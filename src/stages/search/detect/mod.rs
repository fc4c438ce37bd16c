//! `detect`: finds points and streaks in the difference image.
//!
//! With `g` the PSF, `d` the difference and `w` its weight, the best estimate of a source's flux at each
//! pixel is `sum(g d w) / sum(g^2 w)`, and its significance, or score, is `sum(g d w) / sqrt(sum(g^2 w))`
//! ([`gaussian_filter`] or [`measured_filter`], as the [`profile`] asks). That should have unit noise, but
//! compression and resampling correlate pixels, so its real noise is measured before [`peaks`] are picked.
//! Line filters through each peak then tell [`streaks`] from points, and a wider filter finds [`extended`]
//! objects.

mod cutouts;
mod extended;
mod gaussian_filter;
mod join_streaks;
mod measured_filter;
mod merge_extended;
mod peaks;
mod profile;
mod streaks;
#[cfg(test)]
mod tests;

use anyhow::Result;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::cuda::{DevicePointer, LaunchGrid, Launcher, TaskCounter};
use crate::backend::{cpu, cuda};
use crate::core::frame::{Detection, Shape};
use crate::stages::common::image_view::ImageView;
use crate::stages::common::workspace::{CpuFrame, CudaFrame};
use crate::stages::common::{CpuStage, CudaStage, Pass};
pub use cutouts::take_cutouts;
use extended::{ExtendedFinder, NODE_SPACING, most_tiles};
use join_streaks::join_streaks;
use merge_extended::merge_extended;
use peaks::{PeakFinder, masked_pixels};
use profile::{PEAK_SEPARATION, PsfProfile};

/// Finds star-shaped peaks, streaks and extended objects in the whitened frame.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The least significance of a detection, in sigma. Keep it low: `track` judges whole tracks.
    #[schemars(range(min = 2.5, max = 1e6))]
    pub threshold: f64,
    /// The most detections kept per frame; beyond it, those furthest down the frame are dropped.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub limit: u32,
    /// Try line filters through every peak, to find objects that trail during the exposure.
    pub streaks: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { threshold: 3.8, limit: 16384, streaks: true }
    }
}

impl Config {
    /// The detections in the frame's significance image, by the rows of their peaks, with those of the wide filter
    /// last in each. Where that one's peak is no extended object, the significance is 0: a GPU has given it its place
    /// in the list before it knows.
    fn find(&self, frame: &CpuFrame, psf: &PsfProfile) -> Vec<Detection> {
        let finder = PeakFinder::new(frame, psf, self.threshold as f32, self.streaks);
        let rows = (0..frame.shape.height).into_par_iter().with_min_len(cpu::BAND);
        let (mut found, mut extended): (Vec<_>, _) = rayon::join(
            || rows.flat_map_iter(|y| finder.find_in_row(y)).collect(),
            || ExtendedFinder::new(frame, psf, self.threshold as f32).find(),
        );
        extended.sort_by_key(|&(pixel, _)| pixel);
        found.append(&mut extended);
        found.sort_by_key(|&(pixel, _)| pixel / frame.shape.width);
        found.into_iter().map(|(_, detection)| detection).collect()
    }
}

/// Makes one detection of each object that has given several. It runs on the host, after either back end.
pub fn merge_detections(detections: &mut Vec<Detection>, star_sigma: f32) {
    detections.retain(|found| found.snr > 0.0);
    merge_extended(detections);
    join_streaks(detections, star_sigma);
}

impl CpuStage for Config {
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame) {
        if pass != Pass::Search {
            return;
        }
        let psf = PsfProfile::new(&frame.state);
        let mut score = std::mem::take(&mut frame.score);
        let filter = if psf.is_gaussian { gaussian_filter::apply } else { measured_filter::apply };
        filter(frame, &psf, &mut score);
        frame.score = score;
        frame.score_noise.measure_score(ImageView::new(&frame.score, frame.shape), psf.spacing(frame.shape));

        let mut found = self.find(frame, &psf);
        frame.state.peaks = found.len() as u32;
        found.truncate(self.limit as usize);
        let masks = found.par_iter().with_min_len(8).filter(|found| found.snr > 0.0);
        let masked: Vec<_> = masks.flat_map_iter(|found| masked_pixels(found, &psf, frame)).collect();
        masked.into_iter().for_each(|pixel| frame.mask[pixel] = 1);
        frame.detections = found;
    }
}

/// How many of the `warp_maxima` a block looks at.
const PARTS_PER_BLOCK: usize = 64;

/// The arguments of the stage's kernels.
#[repr(C)]
#[derive(Clone, Copy)]
struct DetectKernelArgs {
    /// For each row, one bit per pixel and one per node of the wide filter, padded to whole words.
    peak_bits: DevicePointer<u32>,
    row_peaks: DevicePointer<u32>,
    /// The pixel of each peak, in any order. The top bit marks one of the wide filter.
    peak_pixels: DevicePointer<u32>,
    /// The scatter around each of those, by the square of twice `NODE_SPACING` in which it lies.
    wide_scatters: DevicePointer<f32>,
    spread_scores: DevicePointer<TaskCounter>,
    /// The highest score of each warp's part of the image.
    warp_maxima: DevicePointer<f32>,
    threshold: f32,
    limit: u32,
    streaks: u32,
}

cuda::kernels! { detect_score, detect_peaks, detect_measure: fn(CudaFrame, DetectKernelArgs) }

/// The stage on a GPU.
pub struct Cuda(DetectKernelArgs);

impl Cuda {
    /// Allocates the stage for frames of this shape.
    pub fn new(config: &Config, shape: Shape, arena: &mut cuda::CudaArena) -> Result<Self> {
        // No two peaks of one filter lie in the same square of its side.
        let squares = |side: usize| shape.width.div_ceil(side) * shape.height.div_ceil(side);
        let (points, extended) = (squares(PEAK_SEPARATION + 1), squares(2 * NODE_SPACING));
        Ok(Self(DetectKernelArgs {
            peak_bits: arena.zeros(
                (shape.width + shape.width / NODE_SPACING).div_ceil(LaunchGrid::WARP) * shape.height,
            )?,
            row_peaks: arena.zeros(shape.height)?,
            threshold: config.threshold as f32,
            limit: config.limit,
            streaks: config.streaks.into(),
            peak_pixels: arena.zeros(points + extended)?,
            wide_scatters: arena.zeros(extended)?,
            spread_scores: arena.zeros(1)?,
            warp_maxima: arena.zeros(LaunchGrid::regions(shape).warp_count())?,
        }))
    }
}

impl CudaStage for Cuda {
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if pass != Pass::Search {
            return Ok(());
        }
        let regions = LaunchGrid::regions(frame.shape());
        let peaks =
            LaunchGrid::blocks(regions.warp_count().div_ceil(PARTS_PER_BLOCK) + most_tiles(frame.shape()));
        frame.detection_limit = self.0.limit;
        // SAFETY: the arguments were allocated for the frame's shape, and it has room for `limit` detections.
        unsafe {
            gpu.queue(kernel::detect_score, regions, *frame, self.0)?;
            gpu.queue(kernel::detect_peaks, peaks, *frame, self.0)?;
            gpu.queue(kernel::detect_measure, LaunchGrid::grid_stride(), *frame, self.0)
        }
    }
}

crate::core::share_with_cuda!("detect");
