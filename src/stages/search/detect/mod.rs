//! `detect`: points and streaks in the whitened frame.
//!
//! With `g` the stars' profile, `r` the residual and `w` its weight, the best estimate of a source's
//! flux at each pixel is `sum(g r w) / sum(g^2 w)`, and its significance is
//! `sum(g r w) / sqrt(sum(g^2 w))` ([`filter`]). That should have unit noise, but compression and
//! resampling correlate pixels, so its real noise is measured before peaks are picked ([`peaks`]).
//! Line filters through each peak then tell [`streaks`] from points.

mod filter;
mod join;
mod lines;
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
use filter::PsfProfile;
pub use join::join_streaks;
use peaks::PeakFinder;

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
        let profile = PsfProfile::new(frame.state.star_sigma);
        let mut score = std::mem::take(&mut frame.score);
        filter::score(frame, &profile, &mut score);
        frame.score = score;
        let score = ImageView::new(&frame.score, frame.shape);
        frame.scatter.measure(score, MeshKind::Score, 0.0);

        let picker = PeakFinder {
            frame,
            profile: &profile,
            score,
            scatter: &frame.scatter,
            tracer: streaks::StreakFinder::new(score, profile.sigma),
            config: self,
        };
        let rows = (0..frame.shape.height).into_par_iter().with_min_len(cpu::BAND);
        let mut found: Vec<_> = rows.flat_map_iter(|y| picker.pick_row(y)).collect();
        frame.state.peaks = found.len() as u32;
        found.truncate(self.limit as usize);
        let lit =
            found.par_iter().with_min_len(8).flat_map_iter(|found| peaks::lit(found, &profile, frame.shape));
        lit.collect::<Vec<_>>().into_iter().for_each(|pixel| frame.mask[pixel] = 1);
        frame.detections = found;
    }
}

/// The stage on a GPU. Mirrors `Detect` in `kernels/detect/filter.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Cuda {
    /// One bit per pixel, with rows padded to whole words.
    peak_bits: DevicePointer<u32>,
    row_peaks: DevicePointer<u32>,
    /// The pixel of each peak, in any order.
    places: DevicePointer<u32>,
    /// For each warp of a pane.
    summits: DevicePointer<f32>,
    threshold: f32,
    limit: u32,
    streaks: u32,
}

impl Cuda {
    /// Allocates it.
    pub fn new(config: &Config, shape: Shape, arena: &mut cuda::CudaArena) -> Result<Self> {
        // No two peaks are closer than this.
        let spacing = peaks::SEPARATION as usize + 1;
        Ok(Self {
            peak_bits: arena.zeros(shape.width.div_ceil(LaunchGrid::WARP) * shape.height)?,
            row_peaks: arena.zeros(shape.height)?,
            threshold: config.threshold as f32,
            limit: config.limit,
            streaks: config.streaks.into(),
            places: arena.zeros(shape.width.div_ceil(spacing) * shape.height.div_ceil(spacing))?,
            summits: arena.zeros(LaunchGrid::panes(shape).warp_count())?,
        })
    }
}

impl CudaStage for Cuda {
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if pass != Pass::Search {
            return Ok(());
        }
        let panes = LaunchGrid::panes(frame.shape());
        frame.listed = self.limit;
        // SAFETY: `Self` mirrors the kernels' struct, its planes have the frame's shape, and the frame
        // has room for `limit` detections.
        unsafe {
            gpu.launch("detect_score", panes, *frame, *self)?;
            gpu.launch(
                "detect_peaks",
                LaunchGrid::blocks(panes.warp_count().div_ceil(LaunchGrid::WARP)),
                *frame,
                *self,
            )?;
            gpu.launch("detect_measure", LaunchGrid::any(), *frame, *self)
        }
    }
}
