//! `detect`: finds points and streaks in the difference image.
//!
//! With `g` the PSF, `d` the difference and `w` its weight, the best estimate of a source's flux at each
//! pixel is `sum(g d w) / sum(g^2 w)`, and its significance, or score, is `sum(g d w) / sqrt(sum(g^2 w))`
//! ([`matched_filter`]). That should have unit noise, but compression and resampling correlate pixels, so its
//! real noise is measured before [`peaks`] are picked. Line filters through each peak then tell [`streaks`]
//! from points.

mod cutouts;
mod join_streaks;
mod matched_filter;
mod peaks;
mod streaks;

use anyhow::Result;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::cuda::{DevicePointer, LaunchGrid, Launcher};
use crate::backend::{cpu, cuda};
use crate::core::frame::Shape;
use crate::stages::common::image_view::ImageView;
use crate::stages::common::mesh::MeshKind;
use crate::stages::common::workspace::{CpuFrame, CudaFrame};
use crate::stages::common::{CpuStage, CudaStage, Pass};
pub use cutouts::take_cutouts;
pub use join_streaks::join_streaks;
use matched_filter::PsfProfile;
use peaks::{PEAK_SEPARATION, PeakFinder, masked_pixels};

/// Finds star-shaped peaks and streaks in the whitened frame.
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

impl CpuStage for Config {
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame) {
        if pass != Pass::Search {
            return;
        }
        let psf = PsfProfile::new(frame.state.star_sigma);
        let mut score = std::mem::take(&mut frame.score);
        matched_filter::apply(frame, &psf, &mut score);
        frame.score = score;
        frame.score_noise.measure(ImageView::new(&frame.score, frame.shape), MeshKind::Score, 0.0);

        let finder = PeakFinder::new(frame, &psf, self.threshold as f32, self.streaks);
        let rows = (0..frame.shape.height).into_par_iter().with_min_len(cpu::BAND);
        let mut found: Vec<_> = rows.flat_map_iter(|y| finder.find_in_row(y)).collect();
        frame.state.peaks = found.len() as u32;
        found.truncate(self.limit as usize);
        let masks = found.par_iter().with_min_len(8);
        let masked: Vec<_> = masks.flat_map_iter(|found| masked_pixels(found, &psf, frame.shape)).collect();
        masked.into_iter().for_each(|pixel| frame.mask[pixel] = 1);
        frame.detections = found;
    }
}

/// The arguments of the stage's kernels.
#[repr(C)]
#[derive(Clone, Copy)]
struct DetectKernelArgs {
    /// One bit per pixel, with rows padded to whole words.
    peak_bits: DevicePointer<u32>,
    row_peaks: DevicePointer<u32>,
    /// The pixel of each peak, in any order.
    peak_pixels: DevicePointer<u32>,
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
        // No two peaks are closer than this.
        let spacing = PEAK_SEPARATION as usize + 1;
        Ok(Self(DetectKernelArgs {
            peak_bits: arena.zeros(shape.width.div_ceil(LaunchGrid::WARP) * shape.height)?,
            row_peaks: arena.zeros(shape.height)?,
            threshold: config.threshold as f32,
            limit: config.limit,
            streaks: config.streaks.into(),
            peak_pixels: arena.zeros(shape.width.div_ceil(spacing) * shape.height.div_ceil(spacing))?,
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
        let maxima = LaunchGrid::blocks(regions.warp_count().div_ceil(LaunchGrid::WARP));
        frame.detection_limit = self.0.limit;
        // SAFETY: the arguments were allocated for the frame's shape, and it has room for `limit` detections.
        unsafe {
            gpu.queue(kernel::detect_score, regions, *frame, self.0)?;
            gpu.queue(kernel::detect_peaks, maxima, *frame, self.0)?;
            gpu.queue(kernel::detect_measure, LaunchGrid::grid_stride(), *frame, self.0)
        }
    }
}

crate::core::share_with_cuda!("detect");
