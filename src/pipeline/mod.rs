//! From a TOML file to a checked plan.
//!
//! A file is read into sections, the environment and `--set` add their settings to those, and each
//! section then becomes a typed `Config`. Every value is checked against its schema on the way in.

mod error;
mod file;
mod load;
mod rule;
mod schema;
mod section;
mod settings;
mod starter;
mod station;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

pub use self::error::PlanError;
pub use self::file::BUILT_IN;
pub use self::load::CheckedPipeline;
use self::schema::SectionKind;
pub use self::schema::{COMPONENT_SCHEMAS, ComponentSchema, OptionSchema};
pub use self::settings::DaemonConfig;
use self::settings::OutputConfig;
pub use self::starter::StarterPipeline;
pub use self::station::StationSettings;
use crate::backend::Device;
use crate::core::buffer::BufferPool;
use crate::core::frame::{MAX_PIXELS, Shape};
use crate::core::layout::{ImageLayout, StageLayouts};
use crate::core::table::TableSource;
use crate::formats::ImageFile;
use crate::orbits::OrbitFiles;
use crate::sources::InputFiles;
use crate::stages::StageKind;
use crate::stages::common::ImageAccess;
use crate::stages::search::SearchChain;
use crate::{sinks, sky, sources, stages};

/// How many files are tried before a run, in case the first are damaged.
const TRIED_FILES: usize = 64;
/// How many readable ones are tried, in case the first is a lone exception in size.
const TRIED_SHAPES: usize = 2;

const NEEDS_SAME_GRID: &str =
    "needs the pixels that `shift` measured, and a stage in between changes their grid";

/// A pipeline that has passed every check that needs no frames.
///
/// It serialises as a pipeline file with every option spelled out.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Plan {
    /// The built-in's name, or the file's without its extension.
    #[serde(skip)]
    pub name: String,
    /// What to read.
    pub source: sources::Config,
    /// Where sky positions come from.
    #[serde(skip_serializing_if = "sky::Config::is_default")]
    pub sky: sky::Config,
    /// What `sky.satellites` and `sky.asteroids` hold.
    #[serde(skip)]
    pub orbits: OrbitFiles,
    /// Where to write.
    #[serde(skip_serializing_if = "is_default")]
    pub output: OutputConfig,
    /// How to run unattended.
    #[serde(skip_serializing_if = "is_default")]
    pub daemon: DaemonConfig,
    /// Every stage, in the file's order. There is at least one.
    #[serde(rename = "stage")]
    pub stages: Vec<stages::Config>,
    /// The search stages among them, by name.
    #[serde(skip)]
    pub search: SearchChain,
    /// What results call each stage: its `name`, or else its type.
    #[serde(skip)]
    pub labels: Vec<String>,
    /// What to write besides the tables.
    #[serde(rename = "sink", skip_serializing_if = "Vec::is_empty")]
    pub sinks: Vec<sinks::Config>,
}

fn is_default<T: Default + PartialEq>(table: &T) -> bool {
    *table == T::default()
}

impl Plan {
    /// A plan of these stages alone. It checks nothing.
    pub fn from_stages(stages: Vec<stages::Config>) -> Self {
        Self { search: search_chain(&stages), stages, ..Self::default() }
    }

    /// What results call the stage at this index.
    pub fn label(&self, stage: usize) -> String {
        self.labels.get(stage).cloned().unwrap_or_else(|| format!("stage {}", stage + 1))
    }

    /// The input that a flag names, or else the pipeline.
    pub fn input<'a>(&'a self, flag: Option<&'a Path>) -> Result<&'a Path, PlanError> {
        flag.or(self.source.path.as_deref()).ok_or_else(|| self.missing_path("input", SectionKind::Source))
    }

    /// The output folder that a flag names, or else the pipeline.
    pub fn output<'a>(&'a self, flag: Option<&'a Path>) -> Result<&'a Path, PlanError> {
        flag.or(self.output.path.as_deref()).ok_or_else(|| self.missing_path("output", SectionKind::Output))
    }

    fn missing_path(&self, flag: &str, table: SectionKind) -> PlanError {
        PlanError::new(&self.name, format!("there is no {flag}; pass --{flag}, or set `path` under {table}"))
    }

    /// Which pixels the sinks need with the records.
    pub fn sink_needs(&self) -> sinks::SinkNeeds {
        sinks::SinkNeeds::of(&self.sinks)
    }

    /// Whether an op before `shift` gives the pixels another range of values than the sensor's.
    pub fn rescales_before_shift(&self) -> bool {
        let end = self.search.shift.as_ref().map_or(self.stages.len(), |shift| shift.index);
        let mut ops = self.stages[..end].iter().filter(|stage| matches!(stage.kind(), StageKind::Op(_)));
        ops.any(|op| op.image_access() != ImageAccess::Reads && !op.injects_objects())
    }

    /// Refuses a device that one of its stages can't run on.
    pub fn ensure_runs_on(&self, device: &Device) -> Result<(), PlanError> {
        self.stages.iter().enumerate().try_for_each(|(index, stage)| {
            let StageKind::Op(op) = stage.kind() else { return Ok(()) };
            let refuse = |cause| PlanError::new(&self.name, format!("`{}`: {cause:#}", self.label(index)));
            op.ensure_runs_on(device).map_err(refuse)
        })
    }

    /// How each stage sees frames of this shape, or why one can't.
    pub fn layouts(&self, input: Shape) -> Result<StageLayouts> {
        let mut layouts = StageLayouts::new(ImageLayout::whole(input));
        for (index, stage) in self.stages.iter().enumerate() {
            let (label, given) = (self.label(index), layouts.last());
            ensure!(
                !stage.builds_on_shift() || given == layouts.searched(),
                "`{label}` {NEEDS_SAME_GRID}; move that stage above `shift`"
            );
            let layout =
                stage.layout(given).with_context(|| format!("`{label}` can't take frames of {input}"))?;
            let Shape { width, height } = layout.shape;
            ensure!(
                width.saturating_mul(height) <= MAX_PIXELS,
                "`{label}` would make frames of {}, and the limit is {MAX_PIXELS} pixels",
                layout.shape
            );
            layouts.push(layout);
        }
        let marks_tracks = self.sinks.iter().any(|sink| matches!(sink, sinks::Config::Video(_)))
            && self.search.track.is_some();
        ensure!(!marks_tracks || layouts.last() == layouts.searched(), "the `video` sink {NEEDS_SAME_GRID}");
        Ok(layouts)
    }

    /// Refuses an input whose first frames don't fit the stages or the memory, so that nothing is written for
    /// it. Returns what `ensure_memory` gives for their shape.
    pub fn check_input<T>(
        &self,
        files: &InputFiles,
        ensure_memory: impl Fn(Shape) -> Result<T>,
    ) -> Result<Option<T>, PlanError> {
        if let Some(calibrate) = &self.search.calibrate {
            let checked = calibrate.config.check_files(files.paths(), &self.source);
            checked.map_err(|cause| PlanError::new(&self.name, format!("{cause:#}")))?;
        }
        let (options, pool) = (self.source.options(), BufferPool::on_heap());
        let shape_in =
            |path| Some(ImageFile::open(path, &options).ok()?.next_frame(&pool)?.image.ok()?.shape);
        let shapes = files.paths().iter().take(TRIED_FILES).filter_map(|path| shape_in(path));
        let mut refusal = Ok(None);
        for shape in shapes.take(TRIED_SHAPES) {
            match self.layouts(shape).and_then(|_| ensure_memory(shape)) {
                Ok(memory) => return Ok(Some(memory)),
                Err(cause) => refusal = Err(PlanError::new(&self.name, format!("{cause:#}"))),
            }
        }
        refusal
    }

    /// What a run of this plan on `device` puts in its output folder.
    pub fn output_spec(&self, device: &str) -> serde_json::Result<sinks::OutputSpec> {
        let table = |(stage, config): (usize, &stages::Config)| {
            Some(TableSource { stage, label: self.label(stage), table: config.table_builder()?.table() })
        };
        Ok(sinks::OutputSpec {
            name: self.name.clone(),
            pipeline: self.canonical_json()?,
            place: sinks::ResultPlace::default(),
            device: device.to_owned(),
            detections: self.search.detect.is_some(),
            tracks: self.search.track.is_some(),
            stage_tables: self.stages.iter().enumerate().filter_map(table).collect(),
            sinks: self.sinks.iter().map(sinks::Config::options).collect(),
            provenance: self.sky.provenance().ok(),
        })
    }

    /// Text that changes whenever the same frames would give other results: with an option, or a stage's file.
    pub fn fingerprint(&self) -> serde_json::Result<String> {
        let options = sinks::without_summaries(&self.canonical_json()?);
        let files = options["stage"].as_array().into_iter().flatten().flat_map(|stage| {
            let schema = stage["type"].as_str().and_then(ComponentSchema::find);
            let fields = schema.into_iter().flat_map(|schema| &schema.fields);
            fields.filter(|field| field.rule.is_path()).filter_map(|field| stage[&field.key].as_str())
        });
        let files =
            files.chain(["solution", "stars"].into_iter().filter_map(|key| options["sky"][key].as_str()));
        let size_and_time = |path: &str| {
            let file = std::fs::metadata(path).ok()?;
            Some((file.len(), file.modified().ok()?))
        };
        serde_json::to_string(&(&options, Vec::from_iter(files.map(size_and_time))))
    }

    /// The plan without its input, output and daemon settings, which have no bearing on the results.
    fn canonical_json(&self) -> serde_json::Result<serde_json::Value> {
        let mut plan =
            Self { output: OutputConfig::default(), daemon: DaemonConfig::default(), ..self.clone() };
        plan.source.path = None;
        serde_json::to_value(plan)
    }
}

fn search_chain(stages: &[stages::Config]) -> SearchChain {
    let mut chain = SearchChain::default();
    for (index, stage) in stages.iter().enumerate() {
        match stage.kind() {
            StageKind::Search(stage) => chain.insert(index, stage),
            StageKind::Track(config) => chain.track = Some(config.clone()),
            StageKind::Op(op) => {
                chain.has_altered_pixels |= chain.detect.is_none() && op.image_access() != ImageAccess::Reads;
            }
        }
    }
    chain
}
