//! `calibrate`: `(frame - dark) / flat`, with masked pixels blank, then cropped and binned.

mod masters;
mod scale;
mod sets;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use multiversion::multiversion;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::masters::CalibrationLibrary;
pub use self::masters::MasterFrames;
use self::scale::ValueScale;
use self::sets::{CaptureSettings, MasterRole};
use crate::backend::cpu;
use crate::backend::cuda::{self, CudaArena, DevicePointer, GpuStreams, LaunchGrid, Launcher};
use crate::core::frame::{FrameOrigin, RawImage, Shape};
use crate::core::layout::ImageLayout;
use crate::formats::ImageFile;
use crate::formats::fits::filter_in;
use crate::sources::{self, is_named_as_calibration};
use crate::stages::common::workspace::{CpuFrame, CudaFrame};
use crate::stages::common::{CpuStage, CudaStage, Pass};

/// Subtracts a dark, divides by a flat, masks, crops and bins. Results stay in the input's pixels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A dark frame, or a folder or glob whose darks of a frame's exposure are combined by their median.
    #[schemars(extend("format" = "path"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dark: Option<PathBuf>,
    /// A flat frame, or a folder or glob whose flats of a frame's filter are combined. Each is scaled to a median of 1.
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
    /// The files, once `load` has listed them.
    #[serde(skip)]
    library: Option<Arc<CalibrationLibrary>>,
}

impl Default for Config {
    fn default() -> Self {
        Self { dark: None, flat: None, flat_dark: None, mask: None, crop: None, bin: 1, library: None }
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
        let options = [
            (MasterRole::Dark, &self.dark),
            (MasterRole::Flat, &self.flat),
            (MasterRole::FlatDark, &self.flat_dark),
            (MasterRole::Mask, &self.mask),
        ];
        let paths =
            Vec::from_iter(options.into_iter().filter_map(|(role, path)| Some((role, path.as_ref()?))));
        if !paths.is_empty() {
            self.library = Some(Arc::new(CalibrationLibrary::open(&paths, source)?));
        }
        Ok(())
    }

    /// The layout of the cropped and binned image. Fails if the masters or the crop don't fit the frames.
    pub fn layout(&self, input: Shape) -> Result<ImageLayout> {
        if let Some(library) = &self.library {
            library.only_masters()?.map_or(Ok(()), |masters| masters.ensure_shape(input))?;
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

    /// The masters that fit a frame's exposure and filter. `None` if the stage names no file.
    pub fn masters_for(&self, frame: &FrameOrigin) -> Result<Option<Arc<MasterFrames>>> {
        let settings = || CaptureSettings { exposure: frame.exposure, filter: filter_in(&frame.cards) };
        let scale = frame.dark_scale.unwrap_or(1.0);
        self.library.as_ref().map(|library| library.masters_for(&settings(), scale)).transpose()
    }

    /// Sets a frame's `dark_scale`, or fails if no masters fit it. What [`Self::layout`] refuses is left to that.
    pub fn fit_to_frame(&self, frame: &mut FrameOrigin, image: &RawImage) -> Result<()> {
        let masters = self.masters_for(frame)?.filter(|_| self.layout(image.shape).is_ok());
        let Some(masters) = masters else { return Ok(()) };
        frame.dark_scale = masters.stored_scale.map(|dark| dark.factor_for(ValueScale::of_light(image)));
        masters.ensure_shape(image.shape)
    }

    /// Fails if no light among these `files` has masters that fit it, or if the masters are made of lights.
    pub fn check_files(&self, files: &[PathBuf], source: &sources::Config) -> Result<()> {
        let Some(library) = &self.library else { return Ok(()) };
        let (mut outcome, mut tried) = (Ok(()), Vec::new());
        for path in files {
            let Ok(file) = ImageFile::open(path, &source.options()) else { continue };
            if file.is_calibration().unwrap_or_else(|| is_named_as_calibration(path)) {
                continue;
            }
            let exposure = file.first_timing().exposure.or(source.exposure);
            let settings = CaptureSettings { exposure, filter: file.pointing().filter };
            if tried.contains(&settings) {
                continue;
            }
            library.ensure_apart_from(path)?;
            match library.masters_for(&settings, 1.0) {
                Ok(_) => return Ok(()),
                Err(cause) => outcome = outcome.and(Err(cause)),
            }
            tried.push(settings);
        }
        outcome
    }
}

/// The stage on the CPU.
pub struct Cpu {
    layout: ImageLayout,
    masters: Option<Arc<MasterFrames>>,
}

impl Cpu {
    /// Allocates nothing.
    pub fn new(layout: &ImageLayout) -> Self {
        Self { layout: *layout, masters: None }
    }

    /// Corrects the next frames with these.
    pub fn set_masters(&mut self, masters: &Arc<MasterFrames>) {
        self.masters = Some(Arc::clone(masters));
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
pub struct Cuda {
    args: CalibrateKernelArgs,
    /// The length of each master's room on the device.
    pixels: usize,
    uploaded: Option<Arc<MasterFrames>>,
}

impl Cuda {
    /// Makes room for the masters.
    pub fn new(config: &Config, layout: &ImageLayout, arena: &mut CudaArena) -> Result<Self> {
        let pixels = if config.library.is_some() { layout.input.pixels() } else { 0 };
        let args = CalibrateKernelArgs {
            dark: arena.zeros(pixels)?,
            response: arena.zeros(pixels)?,
            has_masters: config.library.is_some().into(),
            input_width: layout.input.width as i32,
            corner: layout.corner.map(|start| start as i32),
            bin: layout.bin as i32,
        };
        Ok(Self { args, pixels, uploaded: None })
    }

    /// Corrects the next frames with these. A change waits for the frames in flight.
    pub fn set_masters(&mut self, masters: &Arc<MasterFrames>, streams: &GpuStreams) -> Result<()> {
        if self.uploaded.as_ref().is_some_and(|uploaded| Arc::ptr_eq(uploaded, masters)) {
            return Ok(());
        }
        ensure!(masters.dark.len() == self.pixels, "the masters are not of the frames' size");
        // SAFETY: both masters have the length that was allocated for each.
        unsafe {
            streams.write(&masters.dark, self.args.dark)?;
            streams.write(&masters.response, self.args.response)?;
        }
        self.uploaded = Some(Arc::clone(masters));
        Ok(())
    }
}

impl CudaStage for Cuda {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: `Config::layout` keeps the crop and the masters within the input frame.
        unsafe {
            gpu.queue(kernel::calibrate, LaunchGrid::threads(frame.shape().pixels()), *frame, self.args)
        }
    }
}

crate::core::share_with_cuda!("calibrate");
