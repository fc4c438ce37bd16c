//! The stages, one folder each. Stages never import each other.

pub mod common;
pub mod ops;
pub mod search;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::backend::{cpu, cuda};
use crate::core::frame::FrameRecord;
use crate::core::layout::ImageLayout;
use crate::core::table::{StageOutput, StageTable};
use crate::sources;
use common::{CpuStage, CudaStage, ImageAccess};
use ops::{add, diffuse, inject, matmul, noise, paths, similar};
use search::{calibrate, detect, shift, stack, track, whiten};

/// A `[[stage]]` of a pipeline file. `needs` names a stage that must come earlier, and one that
/// `repeats` may appear more than once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Config {
    Calibrate(calibrate::Config),
    Shift(shift::Config),
    #[schemars(extend("needs" = "shift"))]
    Whiten(whiten::Config),
    #[schemars(extend("needs" = "whiten"))]
    Detect(detect::Config),
    #[schemars(extend("needs" = "detect"))]
    Track(track::Config),
    #[schemars(extend("needs" = "detect"))]
    Stack(stack::Config),
    #[schemars(extend("repeats" = true))]
    Inject(inject::Config),
    #[schemars(extend("repeats" = true))]
    Add(add::Config),
    #[schemars(extend("repeats" = true))]
    Noise(noise::Config),
    #[schemars(extend("repeats" = true))]
    Diffuse(diffuse::Config),
    #[schemars(extend("repeats" = true))]
    Matmul(matmul::Config),
    #[schemars(extend("repeats" = true))]
    Similar(similar::Config),
    #[schemars(extend("repeats" = true))]
    Paths(paths::Config),
}

impl Config {
    /// Checks what the range of a single option can't say, and what its options ask of `earlier` stages.
    pub fn validate(&self, earlier: &[Self]) -> Result<(), String> {
        if earlier.iter().any(|other| self.draws_as(other)) {
            warn!("two stages have the same seed, and so draw the same numbers; give one another `seed`");
        }
        match self {
            Self::Calibrate(_) if !earlier.is_empty() => {
                Err("`calibrate` works on the frames as they come; move it to the top".to_owned())
            }
            Self::Calibrate(config) => config.validate(),
            Self::Track(config) => config.validate(),
            Self::Stack(config) => config.validate(),
            Self::Inject(config) => config.validate().and_then(|()| place_injection(earlier)),
            Self::Add(config) => config.validate(),
            Self::Diffuse(config) => config.validate(),
            Self::Matmul(config) => config.validate(),
            Self::Similar(config) => {
                config.validate(earlier.iter().any(|stage| matches!(stage, Self::Detect(_))))
            }
            _ => Ok(()),
        }
    }

    fn draws_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Inject(one), Self::Inject(other)) => one.seed == other.seed,
            (Self::Noise(one), Self::Noise(other)) => {
                (one.seed, one.distribution) == (other.seed, other.distribution)
            }
            _ => false,
        }
    }

    /// Reads the files that it names, as `source` reads the frames.
    pub fn load(&mut self, source: &sources::Config) -> Result<()> {
        match self {
            Self::Calibrate(config) => config.load(source),
            Self::Add(config) => config.load(source),
            Self::Matmul(config) => config.load(),
            _ => Ok(()),
        }
    }

    /// What it makes of an image with this layout, if it fits that.
    pub fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
        match self {
            Self::Calibrate(config) => config.layout(given.input),
            Self::Shift(_) => Ok(ImageLayout { placed: true, ..given.with_positions()? }),
            Self::Inject(_) => given.with_positions(),
            Self::Add(config) => config.layout(given),
            Self::Matmul(config) => config.layout(given),
            Self::Similar(config) => config.layout(given),
            Self::Paths(config) => config.layout(given),
            _ => Ok(given),
        }
    }

    /// Whether it uses what `shift` has measured, and so needs the same grid of pixels.
    pub fn builds_on_shift(&self) -> bool {
        matches!(self, Self::Whiten(_) | Self::Detect(_) | Self::Stack(_) | Self::Inject(_))
    }

    /// Whether a small frame gives it little work. One such as `similar` has far more than the size says.
    pub fn is_light(&self) -> bool {
        use Config::{Calibrate, Detect, Shift, Stack, Track, Whiten};
        matches!(self, Calibrate(_) | Shift(_) | Whiten(_) | Detect(_) | Track(_) | Stack(_))
    }

    /// Whether it reads the cut-outs of the detections.
    pub fn needs_cutouts(&self) -> bool {
        matches!(self, Self::Similar(config) if config.over == similar::ComparedItems::Detections)
    }

    /// What it does to the image.
    pub fn image_access(&self) -> ImageAccess {
        match self {
            Self::Calibrate(_) | Self::Matmul(_) => ImageAccess::Rewrites,
            Self::Shift(_)
            | Self::Whiten(_)
            | Self::Inject(_)
            | Self::Add(_)
            | Self::Noise(_)
            | Self::Diffuse(_)
            | Self::Paths(_) => ImageAccess::Alters,
            Self::Detect(_) | Self::Track(_) | Self::Stack(_) | Self::Similar(_) => ImageAccess::Reads,
        }
    }

    /// What writes its table, if it has one.
    pub fn table_builder(&self) -> Option<TableBuilder> {
        match self {
            Self::Inject(_) => Some(TableBuilder::Inject(inject::InjectionTable::default())),
            Self::Similar(config) => Some(TableBuilder::Similar(similar::SimilarityTable::new(config))),
            Self::Paths(config) => Some(TableBuilder::Paths(paths::PathTable::new(config))),
            _ => None,
        }
    }

    /// Builds the stage for the CPU and the layout that it is given; `None` if it works on records and not on pixels.
    pub fn on_cpu(
        &self,
        layout: &ImageLayout,
        arena: &mut cpu::CpuArena,
    ) -> Result<Option<Box<dyn CpuStage>>> {
        Ok(Some(match self {
            Self::Calibrate(config) => Box::new(calibrate::Cpu::new(config, &config.layout(layout.input)?)),
            Self::Shift(config) => Box::new(shift::Cpu::new(config, layout.shape, arena)?),
            Self::Whiten(config) => Box::new(whiten::Cpu::new(config, layout.shape, arena)?),
            Self::Detect(config) => Box::new(config.clone()),
            Self::Stack(config) => Box::new(stack::Cpu::new(config, layout.shape, arena)?),
            Self::Inject(config) => Box::new(inject::Cpu::new(config, layout, arena)?),
            Self::Add(config) => Box::new(config.clone()),
            Self::Diffuse(config) => config.on_cpu(layout.shape, arena)?,
            Self::Matmul(config) => Box::new(matmul::Cpu::new(config, layout.shape, arena)?),
            Self::Similar(config) => return config.on_cpu(layout.shape, arena),
            Self::Paths(config) => Box::new(paths::Cpu::new(config, layout, arena)?),
            Self::Noise(config) => Box::new(noise::NoiseArgs::new(config)),
            Self::Track(_) => return Ok(None),
        }))
    }

    /// The same for a GPU.
    pub fn on_cuda(
        &self,
        layout: &ImageLayout,
        arena: &mut cuda::CudaArena,
    ) -> Result<Option<Box<dyn CudaStage>>> {
        Ok(Some(match self {
            Self::Calibrate(config) => {
                Box::new(calibrate::Cuda::new(config, &config.layout(layout.input)?, arena)?)
            }
            Self::Shift(config) => Box::new(shift::Cuda::new(config, layout.shape, arena)?),
            Self::Whiten(config) => Box::new(whiten::Cuda::new(config, layout.shape, arena)?),
            Self::Detect(config) => Box::new(detect::Cuda::new(config, layout.shape, arena)?),
            Self::Stack(config) => Box::new(stack::Cuda::new(config, layout.shape, arena)?),
            Self::Inject(config) => Box::new(inject::Cuda::new(config, layout, arena)?),
            Self::Add(config) => Box::new(add::Cuda::new(config, arena)?),
            Self::Diffuse(config) => Box::new(diffuse::Cuda::new(config, layout.shape, arena)?),
            Self::Matmul(config) => Box::new(matmul::Cuda::new(config, layout.shape, arena)?),
            Self::Similar(config) => return config.on_cuda(layout.shape, arena),
            Self::Paths(config) => Box::new(paths::Cuda::new(config, layout, arena)?),
            Self::Noise(config) => Box::new(noise::NoiseArgs::new(config)),
            Self::Track(_) => return Ok(None),
        }))
    }
}

/// Refuses a place for `inject` in which its count of recovered movers would mislead.
fn place_injection(earlier: &[Config]) -> Result<(), String> {
    let mut since_shift = earlier.iter().skip_while(|stage| !matches!(stage, Config::Shift(_)));
    let problem = since_shift.find_map(|stage| match stage {
        Config::Detect(_) => Some("`inject` comes too late to be detected; move it above `detect`"),
        Config::Noise(_) | Config::Diffuse(_) | Config::Paths(_) => {
            Some("`inject` goes by the noise that `shift` measured, which a stage between them changes; move that stage above `shift`")
        }
        _ => None,
    });
    problem.map_or(Ok(()), |problem| Err(problem.to_owned()))
}

/// Every table that a scribe may write.
pub const TABLES: &[StageTable] = &[inject::TABLE, similar::TABLE, paths::TABLE];

/// The host's part of a stage that has a table. It runs on the linker's thread, and checkpoints hold it.
#[derive(Clone, Serialize, Deserialize)]
pub enum TableBuilder {
    Inject(inject::InjectionTable),
    Similar(similar::SimilarityTable),
    Paths(paths::PathTable),
}

impl TableBuilder {
    /// What it writes.
    pub fn table(&self) -> &'static StageTable {
        match self {
            Self::Inject(_) => &inject::TABLE,
            Self::Similar(_) => &similar::TABLE,
            Self::Paths(_) => &paths::TABLE,
        }
    }

    /// Takes every record in order, with the stage's findings if the frame was searched and the number
    /// of detections in earlier frames, and gives the cells of the frame's rows.
    pub fn write(
        &mut self,
        record: &FrameRecord,
        stage_output: Option<&StageOutput>,
        detected: u64,
    ) -> Result<Vec<f64>> {
        Ok(match (self, stage_output) {
            (Self::Inject(table_builder), Some(stage_output)) => {
                table_builder.write(record.origin.index, stage_output)
            }
            (Self::Similar(table_builder), _) => table_builder.write(record, stage_output, detected)?,
            (Self::Paths(table_builder), Some(stage_output)) => {
                table_builder.write(&record.origin, stage_output)?
            }
            (_, None) => Vec::new(),
        })
    }
}
