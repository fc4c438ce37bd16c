//! The shelf in host memory. Mirrors `kernels/stack.cu`.

use anyhow::Result;
use bytemuck::Zeroable;
use multiversion::multiversion;
use rayon::prelude::*;

use super::shelving::{
    BEST_QUALITY, FrameStoreLayout, STACK_CLIP, WIDEST_WIPE, WING_POWER, WING_SIGMAS, WIPED_SNR,
};
use super::{Config, sweep};
use crate::backend::cpu::{self, CpuArena};
use crate::core::frame::{Detection, Shape};
use crate::stages::common::frame_store::{
    BestSum, CoaddStamp, FrameStore, SIGNAL_UNIT, STAMP, StampCorner, StoredFrameInfo, VelocitySearch,
    WEIGHT_UNIT,
};
use crate::stages::common::image_view::{ImageView, SIDES, or_zero};
use crate::stages::common::workspace::CpuFrame;
use crate::stages::common::{CpuStage, Pass};

/// The stage on the CPU.
pub struct Cpu {
    pub(super) shelving: FrameStoreLayout,
    pub(super) signal: Vec<i8>,
    pub(super) weight: Vec<u8>,
    /// That of the latest frame.
    receipt: StoredFrameInfo,
}

impl Cpu {
    /// Allocates it.
    pub fn new(config: &Config, shape: Shape, arena: &mut CpuArena) -> Result<Self> {
        let shelving = FrameStoreLayout::new(shape, config.slots());
        let (signal, weight) = (arena.zeros(shelving.length())?, arena.zeros(shelving.length())?);
        Ok(Self { shelving, signal, weight, receipt: StoredFrameInfo::default() })
    }

    /// The stored frames, for the host to search.
    pub fn frame_store(&self) -> Box<dyn FrameStore + '_> {
        Box::new(self)
    }

    fn next_receipt(&self, CpuFrame { state, scatter, .. }: &CpuFrame) -> StoredFrameInfo {
        let depth = state.transparency / state.usual_transparency * state.usual_noise / state.noise;
        let quality = if depth > 0.0 && depth.is_finite() { (depth * depth).min(BEST_QUALITY) } else { 1.0 };
        StoredFrameInfo {
            slot: (self.receipt.slot + 1) % self.shelving.slots,
            per_sigma: 1.0 / scatter.typical.noise,
            quality,
            noise: state.noise * scatter.typical.noise * quality.sqrt(),
        }
    }

    /// The number, the signals and the weights of each row of a slot, with its margin.
    pub(super) fn rows(&mut self, slot: u32) -> impl ParallelIterator<Item = (usize, &mut [i8], &mut [u8])> {
        let (start, pitch) = (self.shelving.start(StampCorner { slot, at: [0; 2] }), self.shelving.pitch());
        let length = self.shelving.shape().height * pitch;
        let signals = cpu::rows(&mut self.signal[start..][..length], pitch);
        let weights = cpu::rows(&mut self.weight[start..][..length], pitch);
        signals.zip(weights).map(|((y, signals), (_, weights))| (y, signals, weights))
    }

    fn shelve(&mut self, frame: &CpuFrame) {
        let (receipt, width) = (self.receipt, frame.shape.width);
        self.rows(receipt.slot).for_each(|(y, signal, weight)| {
            let [score, known] = [&frame.score, &frame.weight].map(|plane| &plane[y * width..][..width]);
            quantise(&receipt, score, known, signal, weight);
        });
    }

    fn wipe(&mut self, bright: &Detection, star_sigma: f32) {
        let radius = (WING_SIGMAS * star_sigma * bright.snr.powf(WING_POWER)).min(WIDEST_WIPE);
        for [x, y] in bright.pixels_within(radius, self.shelving.shape()) {
            let pixel =
                self.shelving.start(StampCorner { slot: self.receipt.slot, at: [x as i32, y as i32] });
            (self.signal[pixel], self.weight[pixel]) = (0, 0);
        }
    }
}

/// The bright summits of the significance. `detect` does not list those that are cosmic rays.
fn spikes(frame: &CpuFrame, per_sigma: f32) -> Vec<Detection> {
    let score = ImageView::new(&frame.score, frame.shape);
    let spike = |x: i32, y: i32| {
        let peak = score.at(x, y);
        let is_lower = score.around(x, y, SIDES).iter().any(|&side| side > peak);
        let snr = peak * per_sigma;
        (!is_lower).then_some(Detection { x: x as f32, y: y as f32, flux: 0.0, snr, reach: [0.0; 2] })
    };
    let row = |y: i32| {
        let bright = cpu::positions(score.row(y), |peak| peak * per_sigma >= WIPED_SNR);
        bright.filter_map(move |x| spike(x as i32, y))
    };
    (0..frame.shape.height as i32).into_par_iter().with_min_len(cpu::BAND).flat_map_iter(row).collect()
}

#[multiversion(targets("x86_64+avx2"))]
fn quantise(
    receipt: &StoredFrameInfo,
    scores: &[f32],
    weights: &[f32],
    signals: &mut [i8],
    stored: &mut [u8],
) {
    /// Adding it leaves a small float's nearest whole number in the low bits, which SIMD can take.
    const ROUNDER: f32 = 12_582_912.0;
    for (((&score, &weight), signal), stored) in scores.iter().zip(weights).zip(signals).zip(stored) {
        let weight = or_zero(weight * receipt.quality).clamp(0.0, f32::from(u8::MAX) / WEIGHT_UNIT);
        let sigmas = or_zero(score * receipt.per_sigma).clamp(-STACK_CLIP, STACK_CLIP);
        *signal = (SIGNAL_UNIT * sigmas * weight.sqrt() + ROUNDER).to_bits() as i8;
        *stored = (WEIGHT_UNIT * weight + ROUNDER).to_bits() as u8;
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame) {
        if pass != Pass::Search {
            return;
        }
        self.receipt = self.next_receipt(frame);
        self.shelve(frame);
        let spikes = spikes(frame, self.receipt.per_sigma);
        for bright in frame.detections.iter().filter(|found| found.snr >= WIPED_SNR).chain(&spikes) {
            self.wipe(bright, frame.state.star_sigma);
        }
    }

    fn persistent(&mut self) -> Vec<&mut [u8]> {
        let receipt = bytemuck::bytes_of_mut(&mut self.receipt);
        vec![bytemuck::cast_slice_mut(&mut self.signal), &mut self.weight, receipt]
    }

    fn stage_output(&self) -> Option<&[u32]> {
        Some(bytemuck::cast_slice(std::slice::from_ref(&self.receipt)))
    }

    fn frame_store(&self) -> Option<Box<dyn FrameStore + '_>> {
        Some(self.frame_store())
    }
}

impl FrameStore for &Cpu {
    fn sweep(&self, plan: &VelocitySearch) -> Result<Vec<BestSum>> {
        Ok(sweep::sweep(&self.shelving, &self.signal, plan))
    }

    fn add_up(&self, piles: &[&[StampCorner]]) -> Result<Vec<CoaddStamp>> {
        Ok(piles.par_iter().with_min_len(16).map(|pile| add_up(self, pile)).collect())
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add_up(frame_store: &Cpu, pile: &[StampCorner]) -> CoaddStamp {
    let mut stamp = CoaddStamp::zeroed();
    for &corner in pile {
        let starts = (frame_store.shelving.start(corner)..).step_by(frame_store.shelving.pitch());
        for ((signals, weights), start) in stamp.signal.iter_mut().zip(&mut stamp.weight).zip(starts) {
            let (signal, weight) =
                (&frame_store.signal[start..][..STAMP], &frame_store.weight[start..][..STAMP]);
            for x in 0..STAMP {
                signals[x] = signals[x].wrapping_add(signal[x].into());
                weights[x] = weights[x].wrapping_add(weight[x].into());
            }
        }
    }
    stamp
}
