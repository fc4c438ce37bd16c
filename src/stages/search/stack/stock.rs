//! A shelf that is filled by hand, for trials.

use anyhow::Result;
use rayon::prelude::*;

use super::exposure::StoredFrame;
use super::sweep::FAN_STEP;
use super::window::StackWindow;
use super::{Config, Cpu, Cuda};
use crate::backend::cuda::{GpuStreams, StreamMode};
use crate::backend::{Device, cpu, cuda};
use crate::core::frame::{FrameOrigin, Pose, Shape};
use crate::stages::common::frame_store::{FrameStore, StampCorner, VelocitySearch};

/// One window of frames, in the first slots.
pub struct TestWindow {
    config: Config,
    frame_store: Cpu,
}

impl TestWindow {
    /// `pixel` gives the signal and the weight that are stored at a place.
    pub fn new(shape: Shape, frames: u32, pixel: impl Fn(StampCorner) -> (i8, u8) + Sync) -> Result<Self> {
        let config = Config { frames, ..Config::default() };
        let mut frame_store = cpu::CpuArena::build(|arena| Cpu::new(&config, shape, arena))?;
        for slot in 0..frames {
            frame_store.rows(slot).for_each(|(y, signals, weights)| {
                for x in 0..shape.width {
                    (signals[x], weights[x]) = pixel(StampCorner { slot, at: [x as i32, y as i32] });
                }
            });
        }
        Ok(Self { config, frame_store })
    }

    /// The search of frames that were taken at these times, in a field that holds still, up to a speed.
    pub fn sweep(&self, times: &[f64], speed: f64) -> VelocitySearch {
        let exposure = |(slot, &time): (u32, &f64)| StoredFrame {
            origin: FrameOrigin::default(),
            stamp: None,
            time,
            slot,
            pose: Pose::default(),
            star_sigma: 1.0,
            flux_unit: 1.0,
        };
        let exposures: Vec<StoredFrame> = (0..).zip(times).map(exposure).collect();
        let (frames, shape, full) = (0..times.len(), self.frame_store.shelving.shape(), self.config.window());
        StackWindow { exposures: &exposures, frames, shape, full, pace: 1.0, wanted_speed: speed }.sweep()
    }

    /// The same at an even pace, along a square of velocities that has this many fans to either side.
    pub fn square_sweep(&self, reach: i32) -> VelocitySearch {
        let times: Vec<f64> = (0..self.config.frames).map(f64::from).collect();
        let fans = (-reach..=reach).flat_map(|y| (-reach..=reach).map(move |x| [x, y])).collect();
        VelocitySearch { fans, ..self.sweep(&times, FAN_STEP) }
    }

    /// Puts the frames on a device, and works on them there.
    pub fn on<T>(&self, device: &Device, work: impl FnOnce(&dyn FrameStore) -> Result<T>) -> Result<T> {
        let Device::Cuda(gpu) = device else { return work(&&self.frame_store) };
        let shape = self.frame_store.shelving.shape();
        let (_memory, stage) = cuda::CudaArena::build(gpu, |arena| Cuda::new(&self.config, shape, arena))?;
        let transfer = GpuStreams::new(gpu, StreamMode::Single)?;
        work(&stage.stocked(&self.frame_store, &transfer)?)
    }
}
