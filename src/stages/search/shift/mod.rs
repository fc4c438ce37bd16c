//! `shift`: registers each frame on a reference frame, to a few thousandths of a pixel.
//!
//! Every frame has its sky measured, its [`hot_pixels`] and [`bad_lines`] blanked and its larger [`defects`] subtracted. A few dozen
//! reference stars are then found in it ([`star_matching`]), and the motion on which they agree is its pose
//! ([`registration`]). When that fails the stages halt, and the host's [`ReferenceManager`] finds the frame's stars
//! ([`despike`], [`spots`], [`clusters`], [`star_field`]). It recognises them at any rotation ([`star_patterns`]), or
//! takes a new [`mod@reference`] from them ([`star_selection`], [`banding`]). A frame without stars may have a
//! [`texture`] instead ([`cross_correlation`]), and one with very few is [`starless`], or a [`sparse_field`]. That work is
//! rare and full of branches, so both back ends leave it to the CPU.

mod bad_lines;
mod banding;
mod clusters;
mod config;
mod cross_correlation;
mod defects;
mod despike;
mod hot_pixels;
mod manager;
mod pixel_range;
mod recovery;
mod reference;
mod registration;
mod sparse_field;
mod spots;
mod star_field;
mod star_matching;
mod star_patterns;
mod star_selection;
mod starless;
#[cfg(test)]
mod tests;
mod texture;

use anyhow::Result;
use rayon::prelude::*;

use crate::backend::cuda::{DevicePointer, LaunchGrid, Launcher};
use crate::backend::{cpu, cuda};
use crate::core::frame::Shape;
use crate::stages::common::image_view::ImageView;
use crate::stages::common::mesh::MeshKind;
use crate::stages::common::workspace::{CpuFrame, CudaFrame};
use crate::stages::common::{CpuStage, CudaStage, Pass};
pub use config::Config;
pub use defects::{DefectSurvey, SensorDefects};
pub use hot_pixels::{SHARPEST_STAR, hot_pixel_weight};
pub use manager::ReferenceManager;
pub use pixel_range::PixelValueRange;
pub use recovery::{BlindReason, HaltedFrame, RecoveryAction};
use registration::register;
use star_matching::match_star;

/// The stage on the CPU.
pub struct Cpu {
    mask_hot_pixels: bool,
    /// For each pixel, the running share of frames in which it was a spike, out of 255.
    evidence: Vec<u8>,
}

impl Cpu {
    /// Allocates the stage for frames of this shape.
    pub fn new(config: &Config, shape: Shape, arena: &mut cpu::CpuArena) -> Result<Self> {
        let pixels = if config.mask_hot_pixels { shape.pixels() } else { 0 };
        Ok(Self { mask_hot_pixels: config.mask_hot_pixels, evidence: arena.zeros(pixels)? })
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame) {
        if pass == Pass::Rebase {
            return;
        }
        let image = ImageView::new(&frame.image, frame.shape);
        frame.sky.measure(image, MeshKind::Sky, frame.state.params.noise_floor);
        (frame.state.sky, frame.state.noise) = (frame.sky.typical.level, frame.sky.typical.noise);
        if self.mask_hot_pixels {
            hot_pixels::mask(&mut frame.image, frame.shape, &frame.state, &mut self.evidence);
            defects::subtract(&mut frame.image, &frame.defects, frame.state.params.defect_scale);
        }
        if pass != Pass::HotPixelScan {
            let image = ImageView::new(&frame.image, frame.shape);
            let stars = frame.reference_stars.par_iter().with_min_len(8);
            let matches = stars.map(|star| match_star(star, image, &frame.state));
            matches.collect_into_vec(&mut frame.star_matches);
            register(frame);
        }
    }

    fn persistent(&mut self) -> Vec<&mut [u8]> {
        vec![&mut self.evidence]
    }
}

/// The arguments of the stage's kernels.
#[repr(C)]
#[derive(Clone, Copy)]
struct ShiftKernelArgs {
    evidence: DevicePointer<u8>,
    max_stars: u32,
    mask_hot_pixels: u32,
}

cuda::kernels! { shift_hot_pixels, shift_match_stars, shift_register: fn(CudaFrame, ShiftKernelArgs) }

/// The stage on a GPU.
pub struct Cuda(ShiftKernelArgs);

impl Cuda {
    /// Allocates the stage for frames of this shape.
    pub fn new(config: &Config, shape: Shape, arena: &mut cuda::CudaArena) -> Result<Self> {
        let pixels = if config.mask_hot_pixels { shape.pixels() } else { 0 };
        let (evidence, mask_hot_pixels) = (arena.persistent(pixels)?, config.mask_hot_pixels.into());
        Ok(Self(ShiftKernelArgs { evidence, max_stars: config.anchors, mask_hot_pixels }))
    }
}

impl CudaStage for Cuda {
    fn decodes(&self, pass: Pass) -> bool {
        self.0.mask_hot_pixels != 0 && pass != Pass::Rebase
    }

    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if pass == Pass::Rebase {
            return Ok(());
        }
        frame.sky.measure_sky(frame, gpu)?;
        if self.0.mask_hot_pixels != 0 {
            let regions = LaunchGrid::regions(frame.shape());
            // SAFETY: the evidence has the frame's shape.
            unsafe { gpu.queue(kernel::shift_hot_pixels, regions, *frame, self.0) }?;
            frame.decoded_into(frame.registration_image);
        }
        if pass != Pass::HotPixelScan {
            let stars = LaunchGrid::blocks(self.0.max_stars as usize);
            // SAFETY: the frame has room for `MAX_REFERENCE_STARS`, the most that the option allows.
            unsafe {
                gpu.queue(kernel::shift_match_stars, stars, *frame, self.0)?;
                gpu.queue(kernel::shift_register, LaunchGrid::blocks(1), *frame, self.0)?;
            }
        }
        Ok(())
    }
}

crate::core::share_with_cuda!("shift");
