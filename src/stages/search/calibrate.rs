//! `calibrate`: `(frame - dark) / flat`, with masked pixels blank, then cropped and binned.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use multiversion::multiversion;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::backend::cpu;
use crate::backend::cuda::{self, CudaArena, DevicePointer, LaunchGrid, Launcher};
use crate::core::frame::Shape;
use crate::core::layout::ImageLayout;
use crate::core::statistics::{quantile, sampled};
use crate::sources;
use crate::stages::common::image_view::median;
use crate::stages::common::workspace::{CpuFrame, CudaFrame};
use crate::stages::common::{CpuStage, CudaStage, Pass};

/// The most calibration frames in memory at once. A larger set is the mean of its groups' medians.
const GROUP_FRAMES: usize = 15;
/// A pixel that gets less than this share of the usual light is dead or in shadow.
const MIN_RESPONSE: f32 = 0.05;
/// How many pixels are sampled for a whole image's median.
const MEDIAN_SAMPLES: usize = 100_000;

/// Subtracts a dark, divides by a flat, masks, crops and bins. Results stay in the input's pixels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A dark frame, or a folder or glob of them, which are combined by their median.
    #[schemars(extend("format" = "path"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dark: Option<PathBuf>,
    /// A flat frame, or a folder or glob of them. Each is scaled to a median of 1.
    #[schemars(extend("format" = "path"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flat: Option<PathBuf>,
    /// Biases or darks to subtract from the flats, unless those are free of them already.
    #[schemars(extend("format" = "path"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flat_dark: Option<PathBuf>,
    /// An image that is 0 where pixels are good; all others are blanked.
    #[schemars(extend("format" = "path"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask: Option<PathBuf>,
    /// The part to keep: first column, first row, width and height, in the input's pixels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crop: Option<[u32; 4]>,
    /// Each square of this many pixels a side becomes their mean. Leftover rows and columns are dropped.
    #[schemars(range(min = 1, max = 64))]
    pub bin: u32,
    /// The master frames, once `load` has read them.
    #[serde(skip)]
    masters: Option<Arc<MasterFrames>>,
}

impl Default for Config {
    fn default() -> Self {
        Self { dark: None, flat: None, flat_dark: None, mask: None, crop: None, bin: 1, masters: None }
    }
}

impl Config {
    /// Checks what the range of a single option can't say.
    pub fn validate(&self) -> Result<(), String> {
        match self.crop {
            Some([_, _, width, height]) if width.min(height) < self.bin => {
                Err("crop is [column, row, width, height], and must hold at least one binned pixel"
                    .to_owned())
            }
            _ if self.flat_dark.is_some() && self.flat.is_none() => Err("flat_dark needs a flat".to_owned()),
            _ => Ok(()),
        }
    }

    /// Reads the files that it names, as `source` reads the frames.
    pub fn load(&mut self, source: &sources::Config) -> Result<()> {
        self.masters = MasterFrames::load(self, source)?.map(Arc::new);
        Ok(())
    }

    /// The layout of the cropped and binned image. Fails if the masters or the crop don't fit the frames.
    pub fn layout(&self, input: Shape) -> Result<ImageLayout> {
        if let Some(masters) = &self.masters {
            ensure!(
                masters.shape == input,
                "the calibration files are {}, but the frames are {input}",
                masters.shape
            );
        }
        let [left, top, width, height] =
            self.crop.map_or([0, 0, input.width, input.height], |crop| crop.map(|n| n as usize));
        ensure!(
            left + width <= input.width && top + height <= input.height,
            "calibrate.crop, {width}x{height} from column {left} and row {top}, reaches beyond the frames' {input}"
        );
        let bin = self.bin as usize;
        ensure!(width.min(height) >= bin, "calibrate.bin is {bin}, more than the frames' {input}");
        let shape = Shape { width: width / bin, height: height / bin };
        Ok(ImageLayout::whole(input).binned([left, top], bin, shape))
    }

    /// The calibrated value that the raw value `largest` exceeds on nine tenths of the sensor.
    pub fn calibrated_limit(&self, largest: f32) -> f32 {
        let Some(masters) = &self.masters else { return largest };
        let pixels = sampled(masters.dark.iter().zip(&masters.response), MEDIAN_SAMPLES);
        quantile(pixels.map(|(dark, response)| (largest - dark) / response), 0.1).unwrap_or(largest)
    }
}

/// The master dark and flat with which every frame is corrected.
#[derive(Debug, PartialEq)]
struct MasterFrames {
    /// The size of both images.
    shape: Shape,
    /// The master dark, in input units.
    dark: Vec<f32>,
    /// The master flat, with a median of 1. It is blank where a pixel is masked.
    response: Vec<f32>,
}

impl MasterFrames {
    /// Reads and combines the calibration frames. Returns `None` when the stage names no file.
    fn load(config: &Config, source: &sources::Config) -> Result<Option<Self>> {
        let mut reader = CalibrationReader { source, shape: None };
        let mut master_of = |key, path: &Option<_>| reader.master(key, path.as_deref(), |_| Ok(()));
        let dark = master_of("dark", &config.dark)?;
        let flat_dark = master_of("flat_dark", &config.flat_dark)?;
        let mask = master_of("mask", &config.mask)?;
        let flat = reader.master("flat", config.flat.as_deref(), |flat| {
            flat.iter_mut().zip(flat_dark.iter().flatten()).for_each(|(value, dark)| *value -= dark);
            let level = median(sampled(flat.iter().copied(), MEDIAN_SAMPLES));
            ensure!(level > 0.0, "a flat's median is {level}, so it holds no light");
            flat.iter_mut().for_each(|value| *value /= level);
            Ok(())
        })?;
        let Some(shape) = reader.shape else { return Ok(None) };

        let mut response = flat.unwrap_or_else(|| vec![1.0; shape.pixels()]);
        for (pixel, response) in response.iter_mut().enumerate() {
            if *response < MIN_RESPONSE || mask.as_ref().is_some_and(|mask| mask[pixel] != 0.0) {
                *response = f32::NAN;
            }
        }
        ensure!(
            response.iter().any(|response| !response.is_nan()),
            "the mask leaves no pixel; it must be 0 where pixels are good"
        );
        Ok(Some(Self { shape, dark: dark.unwrap_or_else(|| vec![0.0; shape.pixels()]), response }))
    }
}

/// Reads sets of frames that must all have one shape.
struct CalibrationReader<'a> {
    source: &'a sources::Config,
    shape: Option<Shape>,
}

impl CalibrationReader<'_> {
    /// Combines the frames at `path`, each changed by `prepare` first. Errors name the option `key`.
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
            for mut values in frames.by_ref().take(GROUP_FRAMES) {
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
            let means = master.par_iter_mut().enumerate();
            means.for_each(|(pixel, mean)| *mean += share * (pixel_median(&group, pixel) - *mean));
        }
        Ok(master)
    }

    /// Returns the frames that can be read and have the set's usual shape. There is at least one.
    fn usable_frames<'p>(&mut self, path: &'p Path) -> Result<impl Iterator<Item = Vec<f32>> + use<'p>> {
        let mut frames = sources::read_all(path, self.source)?;
        let first: Vec<_> = frames.by_ref().take(GROUP_FRAMES).collect();
        let shapes = || first.iter().flatten().map(|(shape, _)| *shape);
        let frequency = |&shape: &Shape| shapes().filter(|&other| other == shape).count();
        let Some(usual) = shapes().rev().max_by_key(frequency) else {
            let cause = first.into_iter().find_map(Result::err);
            return Err(cause.unwrap_or_else(|| anyhow!("it holds no frame")));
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

/// The median of one pixel over a group of frames, ignoring blanks.
fn pixel_median(group: &[Vec<f32>], pixel: usize) -> f32 {
    let (mut values, mut known) = ([f32::NAN; GROUP_FRAMES], 0);
    for value in group.iter().map(|frame| frame[pixel]).filter(|value| !value.is_nan()) {
        values[known] = value;
        known += 1;
    }
    values[..known].sort_unstable_by(f32::total_cmp);
    values[known.saturating_sub(1) / 2].midpoint(values[known / 2])
}

/// The stage on the CPU.
pub struct Cpu {
    layout: ImageLayout,
    masters: Option<Arc<MasterFrames>>,
}

impl Cpu {
    /// Shares the config's master frames, and so allocates nothing.
    pub fn new(config: &Config, layout: &ImageLayout) -> Self {
        Self { layout: *layout, masters: config.masters.clone() }
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, _pass: Pass, frame: &mut CpuFrame) {
        let ImageLayout { input, shape, corner: [left, top], bin, .. } = self.layout;
        if let Some(masters) = &self.masters {
            let masters = masters.dark.par_chunks(input.width).zip(masters.response.par_chunks(input.width));
            cpu::rows(&mut frame.source_image, input.width)
                .zip(masters)
                .for_each(|((_, row), (dark, flat))| correct_row(dark, flat, row));
        }
        cpu::rows(&mut frame.image, shape.width).for_each(|(y, row)| {
            let source = &frame.source_image[(top + y * bin) * input.width + left..];
            if bin == 1 {
                return row.copy_from_slice(&source[..shape.width]);
            }
            for (x, mean) in row.iter_mut().enumerate() {
                let square = source[x * bin..].chunks(input.width).take(bin).flat_map(|row| &row[..bin]);
                let (sum, known) = square
                    .filter(|value| !value.is_nan())
                    .fold((0.0, 0.0), |(sum, known), value| (sum + value, known + 1.0));
                *mean = sum / known;
            }
        });
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn correct_row(dark: &[f32], response: &[f32], row: &mut [f32]) {
    for ((value, dark), response) in row.iter_mut().zip(dark).zip(response) {
        let corrected = (*value - dark) / response;
        *value = if corrected.is_finite() { corrected } else { f32::NAN };
    }
}

/// The arguments of the stage's kernel.
#[repr(C)]
#[derive(Clone, Copy)]
struct CalibrateKernelArgs {
    /// The masters have the input's shape, or are empty.
    dark: DevicePointer<f32>,
    response: DevicePointer<f32>,
    has_masters: i32,
    input_width: i32,
    corner: [i32; 2],
    bin: i32,
}

cuda::kernels! { calibrate: fn(CudaFrame, CalibrateKernelArgs) }

/// The stage on a GPU.
pub struct Cuda(CalibrateKernelArgs);

impl Cuda {
    /// Uploads the masters.
    pub fn new(config: &Config, layout: &ImageLayout, arena: &mut CudaArena) -> Result<Self> {
        let masters = config.masters.as_deref();
        Ok(Self(CalibrateKernelArgs {
            dark: arena.copy(masters.map_or(&[][..], |masters| &masters.dark))?,
            response: arena.copy(masters.map_or(&[][..], |masters| &masters.response))?,
            has_masters: masters.is_some().into(),
            input_width: layout.input.width as i32,
            corner: layout.corner.map(|start| start as i32),
            bin: layout.bin as i32,
        }))
    }
}

impl CudaStage for Cuda {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: `Config::layout` keeps the crop and the masters within the input frame.
        unsafe { gpu.queue(kernel::calibrate, LaunchGrid::threads(frame.shape().pixels()), *frame, self.0) }
    }
}

crate::core::share_with_cuda!("calibrate");
