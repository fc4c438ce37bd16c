//! Combines calibration frames into masters.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;
use tracing::warn;

use super::Config;
use crate::core::frame::Shape;
use crate::core::statistics::{quantile, sampled};
use crate::sources;
use crate::stages::common::image_view::median;

/// Frames in memory at once. A larger set is the mean of its groups' medians.
const GROUP: usize = 15;
/// A pixel that gets less than this share of the usual light is dead or in shadow.
const LEAST_RESPONSE: f32 = 0.05;
/// Pixels that a whole image's median is taken from.
const SAMPLES: usize = 100_000;

/// What every frame is corrected with.
#[derive(Debug, PartialEq)]
pub struct MasterFrames {
    /// Of both planes.
    pub shape: Shape,
    /// To subtract.
    pub dark: Vec<f32>,
    /// To divide by; blank where a pixel is masked.
    pub response: Vec<f32>,
}

impl MasterFrames {
    /// `None` when the stage names no file.
    pub fn load(config: &Config, source: &sources::Config) -> Result<Option<Self>> {
        let mut reader = CalibrationReader { source, shape: None };
        let mut plain = |key, path: &Option<_>| reader.master(key, path.as_deref(), |_| Ok(()));
        let (dark, flat_dark, mask) = (
            plain("dark", &config.dark)?,
            plain("flat_dark", &config.flat_dark)?,
            plain("mask", &config.mask)?,
        );
        let flat = reader.master("flat", config.flat.as_deref(), |flat| {
            flat.iter_mut().zip(flat_dark.iter().flatten()).for_each(|(value, dark)| *value -= dark);
            let level = median(sampled(flat.iter().copied(), SAMPLES));
            ensure!(level > 0.0, "a flat's median is {level}, so it holds no light");
            flat.iter_mut().for_each(|value| *value /= level);
            Ok(())
        })?;
        let Some(shape) = reader.shape else { return Ok(None) };

        let mut response = flat.unwrap_or_else(|| vec![1.0; shape.pixels()]);
        for (pixel, response) in response.iter_mut().enumerate() {
            if *response < LEAST_RESPONSE || mask.as_ref().is_some_and(|mask| mask[pixel] != 0.0) {
                *response = f32::NAN;
            }
        }
        ensure!(
            response.iter().any(|response| !response.is_nan()),
            "the mask leaves no pixel; it must be 0 where pixels are good"
        );
        Ok(Some(Self { shape, dark: dark.unwrap_or_else(|| vec![0.0; shape.pixels()]), response }))
    }

    /// The least that a pixel with the raw value `largest` becomes, on nine tenths of the sensor.
    pub fn ceiling(&self, largest: f32) -> f32 {
        let pixels = sampled(self.dark.iter().zip(&self.response), SAMPLES);
        quantile(pixels.map(|(dark, response)| (largest - dark) / response), 0.1).unwrap_or(largest)
    }
}

/// Reads sets of frames that must all have one shape.
struct CalibrationReader<'a> {
    source: &'a sources::Config,
    shape: Option<Shape>,
}

impl CalibrationReader<'_> {
    fn master(
        &mut self,
        key: &str,
        path: Option<&Path>,
        prepare: impl Fn(&mut [f32]) -> Result<()>,
    ) -> Result<Option<Vec<f32>>> {
        let combined =
            |path| self.combine(path, prepare).with_context(|| format!("can't use {key} = {path:?}"));
        path.map(combined).transpose()
    }

    fn combine(&mut self, path: &Path, prepare: impl Fn(&mut [f32]) -> Result<()>) -> Result<Vec<f32>> {
        let mut frames = self.usable_frames(path)?.peekable();
        let (mut master, mut count) = (Vec::new(), 0.0);
        while frames.peek().is_some() {
            let mut group = Vec::new();
            for mut values in frames.by_ref().take(GROUP) {
                prepare(&mut values)?;
                group.push(values);
            }
            // One or two frames left over have no median that would reject a cosmic ray.
            if count > 0.0 && group.len() < 3 {
                break;
            }
            count += group.len() as f32;
            master.resize(group[0].len(), 0.0);
            let share = group.len() as f32 / count;
            master
                .par_iter_mut()
                .enumerate()
                .for_each(|(pixel, mean)| *mean += share * (middle(&group, pixel) - *mean));
        }
        Ok(master)
    }

    /// The frames that can be read and have the set's usual shape. There is at least one.
    fn usable_frames<'p>(&mut self, path: &'p Path) -> Result<impl Iterator<Item = Vec<f32>> + use<'p>> {
        let mut frames = sources::read_all(path, self.source)?;
        let first: Vec<_> = frames.by_ref().take(GROUP).collect();
        let shapes = || first.iter().flatten().map(|(shape, _)| *shape);
        let Some(usual) =
            shapes().rev().max_by_key(|&shape| shapes().filter(|&other| other == shape).count())
        else {
            return Err(first
                .into_iter()
                .find_map(Result::err)
                .unwrap_or_else(|| anyhow!("it holds no frame")));
        };
        let expected = *self.shape.get_or_insert(usual);
        ensure!(usual == expected, "it has frames of {usual}, but other calibration frames are {expected}");
        Ok((1..).zip(first.into_iter().chain(frames)).filter_map(move |(number, frame)| {
            let cause = match frame {
                Ok((shape, values)) if shape == usual => return Some(values),
                Ok((shape, _)) => anyhow!("it is {shape}, and the others are {usual}"),
                Err(cause) => cause,
            };
            warn!("frame {number} of {} is left out of the master: {cause:#}", path.display());
            None
        }))
    }
}

/// The median of one pixel over a group, blanks aside.
fn middle(group: &[Vec<f32>], pixel: usize) -> f32 {
    let (mut values, mut known) = ([f32::NAN; GROUP], 0);
    for value in group.iter().map(|frame| frame[pixel]).filter(|value| !value.is_nan()) {
        values[known] = value;
        known += 1;
    }
    values[..known].sort_unstable_by(f32::total_cmp);
    values[known.saturating_sub(1) / 2].midpoint(values[known / 2])
}
