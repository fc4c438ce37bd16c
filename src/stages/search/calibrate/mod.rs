//! `calibrate`: `(frame - dark) / flat`, with masked pixels blank, then cropped and binned.

mod masters;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use multiversion::multiversion;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::cpu;
use crate::backend::cuda::{CudaArena, DevicePointer, LaunchGrid, Launcher};
use crate::core::frame::Shape;
use crate::core::layout::ImageLayout;
use crate::sources;
use crate::stages::common::workspace::{CpuFrame, CudaFrame};
use crate::stages::common::{CpuStage, CudaStage, Pass};
use masters::MasterFrames;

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
    /// What `load` made of the files.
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

    /// What it makes of frames of this shape, if it fits them.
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
        Ok(ImageLayout::whole(input).binned(
            [left, top],
            bin,
            Shape { width: width / bin, height: height / bin },
        ))
    }

    /// The least that a pixel with the raw value `largest` becomes, on most of the sensor.
    pub fn ceiling(&self, largest: f32) -> f32 {
        self.masters.as_ref().map_or(largest, |masters| masters.ceiling(largest))
    }
}

/// The stage on the CPU.
pub struct Cpu {
    layout: ImageLayout,
    masters: Option<Arc<MasterFrames>>,
}

impl Cpu {
    /// It needs no memory of its own.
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
                .for_each(|((_, row), (dark, flat))| correct(dark, flat, row));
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
fn correct(dark: &[f32], response: &[f32], row: &mut [f32]) {
    for ((value, dark), response) in row.iter_mut().zip(dark).zip(response) {
        let corrected = (*value - dark) / response;
        *value = if corrected.is_finite() { corrected } else { f32::NAN };
    }
}

/// The stage on a GPU. Mirrors `Calibrate` in `kernels/calibrate.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Cuda {
    dark: DevicePointer<f32>,
    response: DevicePointer<f32>,
    corrects: i32,
    input_width: i32,
    corner: [i32; 2],
    bin: i32,
}

impl Cuda {
    /// Uploads the masters.
    pub fn new(config: &Config, layout: &ImageLayout, arena: &mut CudaArena) -> Result<Self> {
        let masters = config.masters.as_deref();
        Ok(Self {
            dark: arena.copy(masters.map_or(&[][..], |masters| &masters.dark))?,
            response: arena.copy(masters.map_or(&[][..], |masters| &masters.response))?,
            corrects: masters.is_some().into(),
            input_width: layout.input.width as i32,
            corner: layout.corner.map(|start| start as i32),
            bin: layout.bin as i32,
        })
    }
}

impl CudaStage for Cuda {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: `Self` mirrors the kernel's struct, and `Config::layout` keeps the crop and the
        // masters within the arrived frame.
        unsafe { gpu.launch("calibrate", LaunchGrid::threads(frame.shape().pixels()), *frame, *self) }
    }
}
