//! `inject`: simulated movers on real frames, to measure what a pipeline can find.
//!
//! They come in batches, so the input's length need not be known ([`mover`]). Each is a Gaussian as
//! wide as the PSF, whose peak `snr * noise / (sigma * sqrt(pi))` gives a matched filter that
//! significance on the sky. The [`InjectionTable`] lists their true positions, and matches tracks to them.

mod mover;
pub mod selftest;
mod table;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::stages::common::mesh::{CpuMesh, CudaMesh, MeshKind};
use crate::stages::op::prelude::*;
use mover::{INJECT_STREAM, InjectedMover, InjectionFrame, InjectionParams, MoverPosition};
pub use table::InjectionTable;

/// Adds simulated movers, lists them in `injected.csv`, and counts those that `track` recovers.
/// Put it right after `shift`, so that they have the stars' width and move against the stars.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How many movers there are at a time.
    #[schemars(range(min = 1, max = 1000))]
    pub count: u32,
    /// Each one's significance in one frame, to a matched filter, in sigma of the sky.
    #[schemars(range(min = 0, max = 1e4))]
    pub snr: f64,
    /// Chooses their places and velocities.
    pub seed: u64,
    /// After this many frames at the cadence of the sequence's start, new movers take their place.
    #[schemars(range(min = 4, max = 1000))]
    pub life: u32,
    /// The lowest speed, in pixels per frame.
    #[schemars(range(min = 0, max = 1000))]
    pub min_speed: f64,
    /// The highest speed, in pixels per frame. They do not trail.
    #[schemars(range(min = 0, max = 1000))]
    pub max_speed: f64,
    /// Their Gaussian sigma in pixels, where no `shift` has measured the stars'.
    #[schemars(range(min = 0.5, max = 20))]
    pub star_sigma: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { count: 10, snr: 8.0, seed: 1, life: 100, min_speed: 1.0, max_speed: 4.0, star_sigma: 1.4 }
    }
}

impl Op for Config {
    fn validate(&self, earlier: &[&str]) -> Result<(), String> {
        let Self { min_speed, max_speed, .. } = self;
        if min_speed > max_speed {
            return Err(format!("min_speed is {min_speed}, more than max_speed, which is {max_speed}"));
        }
        // Below these stages, its count of recovered movers would mislead.
        let problem = earlier.iter().skip_while(|&&stage| stage != "shift").find_map(|&stage| match stage {
            "detect" => Some("`inject` comes too late to be detected; move it above `detect`"),
            "noise" | "diffuse" | "paths" => {
                Some("`inject` goes by the noise that `shift` measured, which a stage between them changes; move that stage above `shift`")
            }
            _ => None,
        });
        problem.map_or(Ok(()), |problem| Err(problem.to_owned()))
    }

    fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
        given.ensure_traceable()
    }

    fn builds_on_shift(&self) -> bool {
        true
    }

    fn random_stream(&self) -> Option<(u64, u32)> {
        Some((self.seed, INJECT_STREAM))
    }

    fn on_cpu(&self, layout: &ImageLayout, arena: &mut CpuArena) -> Result<Option<Box<dyn CpuStage>>> {
        Ok(Some(Box::new(Cpu {
            params: self.params(layout),
            movers: arena.zeros(self.count as usize)?,
            positions: arena.zeros(self.count as usize)?,
            sky: (!layout.registered).then(|| CpuMesh::new(layout.shape, arena)).transpose()?,
        })))
    }

    fn on_cuda(&self, layout: &ImageLayout, arena: &mut CudaArena) -> Result<Option<Box<dyn CudaStage>>> {
        let arguments = InjectKernelArgs {
            params: self.params(layout),
            movers: arena.persistent(self.count as usize)?,
            positions: arena.zeros(self.count as usize)?,
            count: self.count,
        };
        let sky = (!layout.registered).then(|| CudaMesh::new(layout.shape, arena)).transpose()?;
        Ok(Some(Box::new(Cuda { arguments, sky })))
    }
}

impl Config {
    fn params(&self, layout: &ImageLayout) -> InjectionParams {
        let bin = layout.bin as f64;
        InjectionParams {
            seed: self.seed,
            speeds: [self.min_speed / bin, self.max_speed / bin],
            life: self.life.into(),
            snr: self.snr as f32,
            star_sigma: if layout.registered { 0.0 } else { (self.star_sigma / bin).max(0.5) as f32 },
        }
    }
}

impl From<&Config> for InjectionTable {
    fn from(_config: &Config) -> Self {
        Self::default()
    }
}

/// The stage on the CPU.
struct Cpu {
    params: InjectionParams,
    movers: Vec<InjectedMover>,
    positions: Vec<MoverPosition>,
    /// Measures the noise, if no `shift` comes earlier.
    sky: Option<CpuMesh>,
}

impl CpuStage for Cpu {
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame) {
        if pass == Pass::Rebase {
            let target = InjectionFrame::new(&self.params, frame.shape, &frame.state);
            return self.movers.iter_mut().for_each(|mover| mover.rebase(&target));
        }
        if let Some(sky) = &mut self.sky {
            sky.measure(frame.plane(), MeshKind::Sky, frame.state.params.noise_floor);
            (frame.state.sky, frame.state.noise) = (sky.typical.level, sky.typical.noise);
        }
        let target = InjectionFrame::new(&self.params, frame.shape, &frame.state);
        for (number, (mover, position)) in (0..).zip(self.movers.iter_mut().zip(&mut self.positions)) {
            *position = mover.advance(number, &self.params, &target);
            position.draw(frame.shape, &mut frame.image);
        }
    }

    fn persistent(&mut self) -> Vec<&mut [u8]> {
        vec![bytemuck::cast_slice_mut(&mut self.movers)]
    }

    fn stage_output(&self) -> Option<&[u32]> {
        Some(bytemuck::cast_slice(&self.positions))
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct InjectKernelArgs {
    params: InjectionParams,
    movers: DevicePointer<InjectedMover>,
    positions: DevicePointer<MoverPosition>,
    count: u32,
}

/// The stage on a GPU.
struct Cuda {
    arguments: InjectKernelArgs,
    sky: Option<CudaMesh>,
}

impl CudaStage for Cuda {
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        let count = self.arguments.count as usize;
        // SAFETY: there is room for `count` movers and positions.
        let launch = |kernel, grid| unsafe { gpu.queue(kernel, grid, *frame, self.arguments) };
        if pass == Pass::Rebase {
            return launch(kernel::inject_rebase, LaunchGrid::threads(count));
        }
        if let Some(sky) = self.sky {
            sky.measure_sky(frame, gpu)?;
        }
        launch(kernel::inject_advance, LaunchGrid::threads(count))?;
        launch(kernel::inject_draw, LaunchGrid::blocks(count))
    }

    fn stage_output(&self) -> Option<(DevicePointer<u32>, usize)> {
        Some((self.arguments.positions.cast(), self.arguments.count as usize * MoverPosition::WORDS))
    }
}

kernels! { inject_advance, inject_draw, inject_rebase: fn(CudaFrame, InjectKernelArgs) }
share_with_cuda!("inject");
