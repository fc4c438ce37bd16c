//! The frame store in host memory, and its sums. Mirrors `kernels/stack.cu`.

use anyhow::Result;
use bytemuck::Zeroable;
use multiversion::multiversion;
use rayon::prelude::*;

use super::config::Config;
use super::frame_store::*;
use super::seed_fit::{SeedFit, SeedPath, fit_seed};
use super::summed_frames::SummedFrames;
use super::sweep::search_tiles;
use crate::backend::cpu::{self, CpuArena};
use crate::core::frame::{Detection, Shape};
use crate::stages::common::image_view::{ImageView, SIDES, or_zero};
use crate::stages::common::workspace::CpuFrame;
use crate::stages::common::{CpuStage, Pass};

/// The stage on the CPU.
pub struct Cpu {
    pub(super) layout: FrameStoreLayout,
    pub(super) psi: Vec<i8>,
    pub(super) phi: Vec<u8>,
    /// Describes the latest frame.
    info: StoredFrameInfo,
}

impl Cpu {
    /// Allocates an empty frame store.
    pub fn new(config: &Config, shape: Shape, arena: &mut CpuArena) -> Result<Self> {
        let layout = FrameStoreLayout::new(shape, config.slots(shape));
        let (psi, phi) = (arena.zeros(layout.length())?, arena.zeros(layout.length())?);
        Ok(Self { layout, psi, phi, info: StoredFrameInfo::default() })
    }

    /// The stored frames, for the host to search.
    pub fn frame_store(&self) -> Box<dyn FrameStore + '_> {
        Box::new(self)
    }

    fn next_info(&self, CpuFrame { state, score_noise, .. }: &CpuFrame) -> StoredFrameInfo {
        let depth = state.transparency / state.usual_transparency * state.usual_noise / state.noise;
        let quality = if depth > 0.0 && depth.is_finite() { (depth * depth).min(MAX_QUALITY) } else { 1.0 };
        StoredFrameInfo {
            slot: (self.info.slot + 1) % self.layout.slots,
            per_sigma: 1.0 / score_noise.typical.noise,
            quality,
            noise: state.noise * score_noise.typical.noise * quality.sqrt(),
        }
    }

    /// The number, psi and phi of each row of a slot, with its margin.
    pub(super) fn rows(&mut self, slot: u32) -> impl ParallelIterator<Item = (usize, &mut [i8], &mut [u8])> {
        let (start, pitch) = (self.layout.start(StampCorner { slot, position: [0; 2] }), self.layout.pitch());
        let length = self.layout.shape().height * pitch;
        let psis = cpu::rows(&mut self.psi[start..][..length], pitch);
        let phis = cpu::rows(&mut self.phi[start..][..length], pitch);
        psis.zip(phis).map(|((y, psis), (_, phis))| (y, psis, phis))
    }

    fn store(&mut self, frame: &CpuFrame) {
        let (info, width) = (self.info, frame.shape.width);
        self.rows(info.slot).for_each(|(y, psi, phi)| {
            let [score, weight] = [&frame.score, &frame.weight].map(|plane| &plane[y * width..][..width]);
            quantise(&info, score, weight, psi, phi);
        });
    }

    fn mask(&mut self, bright: &Detection, star_sigma: f32) {
        let radius =
            (WING_SIGMAS * star_sigma.max(bright.size) * bright.snr.powf(WING_POWER)).min(MAX_MASK_RADIUS);
        for [x, y] in bright.pixels_within(radius, self.layout.shape()) {
            let pixel =
                self.layout.start(StampCorner { slot: self.info.slot, position: [x as i32, y as i32] });
            (self.psi[pixel], self.phi[pixel]) = (0, 0);
        }
    }
}

/// The bright peaks of the significance image. `detect` does not list those that are cosmic rays.
fn spikes(frame: &CpuFrame, per_sigma: f32) -> Vec<Detection> {
    let score = ImageView::new(&frame.score, frame.shape);
    let spike = |x: i32, y: i32| {
        let peak = score.at(x, y);
        let is_lower = score.around(x, y, SIDES).iter().any(|&side| side > peak);
        let snr = peak * per_sigma;
        (!is_lower).then_some(Detection {
            x: x as f32,
            y: y as f32,
            flux: 0.0,
            snr,
            reach: [0.0; 2],
            size: 0.0,
        })
    };
    let row = |y: i32| {
        let bright = cpu::positions(score.row(y), |peak| peak * per_sigma >= MASKED_SNR);
        bright.filter_map(move |x| spike(x as i32, y))
    };
    (0..frame.shape.height as i32).into_par_iter().with_min_len(cpu::BAND).flat_map_iter(row).collect()
}

#[multiversion(targets("x86_64+avx2"))]
fn quantise(info: &StoredFrameInfo, scores: &[f32], weights: &[f32], psis: &mut [i8], phis: &mut [u8]) {
    /// Adding it leaves a small float's nearest whole number in the low bits, which SIMD can take.
    const ROUNDER: f32 = 12_582_912.0;
    for (((&score, &weight), psi), phi) in scores.iter().zip(weights).zip(psis).zip(phis) {
        let weight = or_zero(weight * info.quality).clamp(0.0, f32::from(u8::MAX) / PHI_UNIT);
        let sigmas = or_zero(score * info.per_sigma).clamp(-STACK_CLIP, STACK_CLIP);
        *psi = (PSI_UNIT * sigmas * weight.sqrt() + ROUNDER).to_bits() as i8;
        *phi = (PHI_UNIT * weight + ROUNDER).to_bits() as u8;
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame) {
        if pass != Pass::Search {
            return;
        }
        self.info = self.next_info(frame);
        self.store(frame);
        let spikes = spikes(frame, self.info.per_sigma);
        for bright in frame.detections.iter().filter(|found| found.snr >= MASKED_SNR).chain(&spikes) {
            self.mask(bright, frame.state.star_sigma);
        }
    }

    fn persistent(&mut self) -> Vec<&mut [u8]> {
        let info = bytemuck::bytes_of_mut(&mut self.info);
        vec![bytemuck::cast_slice_mut(&mut self.psi), &mut self.phi, info]
    }

    fn stage_output(&self) -> Option<&[u32]> {
        Some(bytemuck::cast_slice(std::slice::from_ref(&self.info)))
    }
}

impl FrameStore for &Cpu {
    fn search_velocities(&self, window: &SummedFrames, blocks: &[[i32; 2]]) -> Result<Vec<BestVelocitySum>> {
        Ok(search_tiles(&self.layout, &self.psi, window, blocks))
    }

    fn fit_seeds(&self, window: &SummedFrames, seeds: &[SeedPath]) -> Result<Vec<SeedFit>> {
        let fit = |seed| fit_seed(&self.layout, &self.psi, &self.phi, window, seed);
        Ok(seeds.par_iter().with_min_len(16).map(fit).collect())
    }

    fn coadd(&self, stamps: &[&[SubpixelCorner]]) -> Result<CoaddStamps> {
        Ok(Box::new(
            stamps.par_iter().with_min_len(16).map(|corners| coadd(self, corners)).collect::<Vec<_>>(),
        ))
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn coadd(stage: &Cpu, corners: &[SubpixelCorner]) -> CoaddStamp {
    let (mut stamp, pitch) = (CoaddStamp::zeroed(), stage.layout.pitch());
    for corner in corners {
        let start = stage.layout.start(corner.pixel);
        add_interpolated(
            &stage.psi[start..],
            pitch,
            corner.offset,
            |sum| sum.cast_signed().into(),
            &mut stamp.psi,
        );
        add_interpolated(&stage.phi[start..], pitch, corner.offset, i32::from, &mut stamp.phi);
    }
    stamp
}

/// An interpolated byte fits 16 bits, of which `widen` knows whether they have a sign.
#[inline(always)]
fn add_interpolated<T: Copy + Into<i16>>(
    plane: &[T],
    pitch: usize,
    offset: [u32; 2],
    widen: impl Fn(u16) -> i32,
    sums: &mut [[i32; COADD_SIDE]; COADD_SIDE],
) {
    let between = |from: u16, to: u16, axis: usize| {
        let [far, near] = [offset[axis], SUBPIXELS - offset[axis]].map(|share| share as u16);
        from.wrapping_mul(near).wrapping_add(to.wrapping_mul(far))
    };
    let mut rows = [[0; COADD_SIDE]; COADD_SIDE + 1];
    for (y, row) in rows.iter_mut().enumerate() {
        let pixels = &plane[y * pitch..][..=COADD_SIDE];
        for x in 0..COADD_SIDE {
            row[x] = between(pixels[x].into().cast_unsigned(), pixels[x + 1].into().cast_unsigned(), 0);
        }
    }
    for (sums, [above, below]) in sums.iter_mut().zip(rows.array_windows()) {
        for x in 0..COADD_SIDE {
            sums[x] = sums[x].wrapping_add(widen(between(above[x], below[x], 1)));
        }
    }
}
