//! Frames in memory and the stages to put them through.

use std::sync::Arc;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::ToleranceCheck;
use crate::backend::Device;
use crate::core::buffer::zeroed;
use crate::core::frame::{FrameOrigin, FrameRecord, RawImage, SampleEncoding, SampleType, Shape};
use crate::engine::{Engine, EngineEvent};
use crate::pipeline::Plan;
use crate::sources::{Bookmark, FeedFrame};
use crate::stages::Config;
use crate::stages::common::random::{philox, unit};

/// Timed runs, after one that warms up. Slow work gets fewer.
const REPEATS: usize = 7;

/// A run that needs no files.
#[derive(Clone)]
pub struct TestCase {
    /// In order.
    pub stages: Vec<Config>,
    /// Of every frame.
    pub shape: Shape,
    /// The pixels of each.
    pub frames: Vec<Vec<f32>>,
}

impl TestCase {
    /// One stage and one frame.
    pub fn new(stage: Config, shape: Shape, frame: Vec<f32>) -> Self {
        Self { stages: vec![stage], shape, frames: vec![frame] }
    }

    /// Pixels that are uniform from 0 to 1.
    pub fn random(shape: Shape, seed: u64) -> Result<Vec<f32>> {
        let mut pixels = zeroed(shape.pixels())?;
        pixels.par_chunks_mut(4).enumerate().for_each(|(group, pixels)| {
            pixels.copy_from_slice(&philox(seed, [group as u32, !0, 0, 0]).map(unit)[..pixels.len()]);
        });
        Ok(pixels)
    }

    /// The same, with a sprinkling of blank ones, the first among them.
    pub fn random_with_blanks(shape: Shape, seed: u64) -> Result<Vec<f32>> {
        let mut pixels = Self::random(shape, seed)?;
        pixels.iter_mut().step_by(997).for_each(|pixel| *pixel = f32::NAN);
        Ok(pixels)
    }

    /// The record of each frame, with its image and rows.
    pub fn run(&self, device: &Device) -> Result<Vec<FrameRecord>> {
        let (plan, mut records) = (self.plan(), Vec::new());
        plan.layouts(self.shape)?;
        let arrivals = (0..).zip(&self.frames).map(|(index, pixels)| FeedFrame {
            origin: FrameOrigin { index, ..FrameOrigin::default() },
            image: self.raw(pixels, device),
            bookmark: Bookmark::default(),
        });
        Engine { images: true, ..Engine::new(&plan, device) }.run(arrivals, |event| {
            if let EngineEvent::Frame(record) = event {
                records.push(record);
            }
            Ok(())
        })?;
        Ok(records)
    }

    /// Runs on `device` and on the CPU, and compares the images, and the rows if there are any.
    /// `limit` is for the largest difference, which counts as relative in values above 1.
    pub fn against_cpu(&self, name: &str, device: &Device, limit: f64) -> Result<Vec<ToleranceCheck>> {
        let both = [self.run(device)?, self.run(&Device::Cpu)?];
        let [ours, theirs] = both.each_ref().map(|records| pixels(records));
        let mut checks =
            vec![ToleranceCheck::new(name, "pixels from the CPU's, at most", worst(&ours, &theirs), limit)];
        if self.stages.iter().any(|stage| stage.table_builder().is_some()) {
            let [ours, theirs] = both.each_ref().map(|records| cells(records));
            checks.push(ToleranceCheck::new(
                name,
                "table from the CPU's, at most",
                worst(&ours, &theirs),
                limit,
            ));
        }
        Ok(checks)
    }

    /// The median time of the stages alone on the first frame, which is already on the device.
    pub fn seconds(&self, device: &Device) -> Result<f64> {
        let (plan, pixels) = (self.plan(), self.frames.first().context("there is no frame to time")?);
        let (engine, image) = (Engine::new(&plan, device), self.raw(pixels, device)?);
        let mut timer = engine.timer(&image)?;
        let repeats = if timer()? > 1.0 { 1 } else { REPEATS };
        let mut times = (0..repeats).map(|_| timer()).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        Ok(times[repeats / 2])
    }

    fn plan(&self) -> Plan {
        Plan::from_stages(self.stages.clone())
    }

    fn raw(&self, pixels: &[f32], device: &Device) -> Result<Arc<RawImage>> {
        let mut bytes = device.pool().take(size_of_val(pixels))?;
        bytes.copy_from_slice(bytemuck::cast_slice(pixels));
        Ok(Arc::new(RawImage { shape: self.shape, encoding: SampleEncoding::plain(SampleType::F32), bytes }))
    }
}

/// The pixels of all the records' images, one after the other.
pub fn pixels(records: &[FrameRecord]) -> Vec<f64> {
    let images = records.iter().flat_map(|record| &record.image);
    images.flat_map(|image| image.pixels()).map(|&pixel| pixel.into()).collect()
}

/// The same for the cells of their rows.
pub fn cells(records: &[FrameRecord]) -> Vec<f64> {
    records.iter().flat_map(|record| &record.rows).flat_map(|rows| &rows.cells).copied().collect()
}

/// The largest difference, as a share of the expected value where that is above 1. It is infinite if
/// the two differ in length or in their blanks, or are empty.
pub fn worst(found: &[f64], expected: &[f64]) -> f64 {
    let error = |(&found, &expected): (&f64, &f64)| match (found - expected).abs() / expected.abs().max(1.0) {
        _ if found == expected || (found.is_nan() && expected.is_nan()) => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error,
    };
    let errors = found.iter().zip(expected).map(error).reduce(f64::max);
    errors.filter(|_| found.len() == expected.len()).unwrap_or(f64::INFINITY)
}
