//! From a TOML file to a checked plan.
//!
//! A document is read into sections, the environment and `--set` add their settings to those, and each
//! section then becomes a typed `Config`. Every value is checked against the catalog on the way in.

mod blueprint;
mod catalog;
mod document;
mod error;
mod fit;
mod overrides;
mod rule;
mod section;
mod station;
mod submission;
mod template;

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::blueprint::BatchPipeline;
use self::catalog::SectionKind;
pub use self::catalog::{CATALOG, ComponentSchema, OptionSchema};
use self::document::PipelineFile;
pub use self::error::PlanError;
use self::section::PipelineSection;
pub use self::station::DaemonConfig;
pub use self::template::PipelineTemplate;
use crate::core::table::TableSource;
use crate::{sinks, sky, sources, stages};

/// The name and text of each pipeline that is built in.
pub const BUILT_IN: &[(&str, &str)] = &[
    ("satellites", include_str!("../../pipelines/satellites.toml")),
    ("asteroids", include_str!("../../pipelines/asteroids.toml")),
    ("meteors", include_str!("../../pipelines/meteors.toml")),
    ("faint", include_str!("../../pipelines/faint.toml")),
    ("whiten", include_str!("../../pipelines/whiten.toml")),
];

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
    /// Where to write.
    #[serde(skip_serializing_if = "OutputConfig::is_default")]
    pub output: OutputConfig,
    /// How to run unattended.
    #[serde(skip_serializing_if = "DaemonConfig::is_default")]
    pub daemon: DaemonConfig,
    /// In order; never empty.
    #[serde(rename = "stage")]
    pub stages: Vec<stages::Config>,
    /// What results call each stage: its `name`, or else its type.
    #[serde(skip)]
    pub labels: Vec<String>,
    /// What to write besides the tables.
    #[serde(rename = "sink", skip_serializing_if = "Vec::is_empty")]
    pub sinks: Vec<sinks::Config>,
}

/// Where the results go.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OutputConfig {
    /// The output folder. `--output` overrides it.
    pub path: Option<PathBuf>,
    /// Seconds between checkpoints. By default 30, or more if that keeps their cost near 1%; for a stream, 2.
    #[schemars(range(min = 0, max = 1e9))]
    pub checkpoint_every: Option<f64>,
}

impl OutputConfig {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Plan {
    /// A plan of these stages alone, which the caller vouches for.
    pub fn from_stages(stages: Vec<stages::Config>) -> Self {
        Self { stages, ..Self::default() }
    }

    /// Reads a built-in pipeline or a file, then applies the environment, then each `TYPE.KEY=VALUE`.
    pub fn load(name_or_path: &str, overrides: &[String]) -> Result<Self, PlanError> {
        BatchPipeline::load(name_or_path, overrides)?.into_plan()
    }

    /// A built-in pipeline with these overrides, whatever the environment says.
    pub fn built_in(name: &str, overrides: &[&str]) -> Result<Self, PlanError> {
        BatchPipeline::from_document(PipelineFile::built_in(name)?, |_| Ok(()), overrides)?.into_plan()
    }

    /// The same for the text of a pipeline file.
    pub fn parse(text: &str, overrides: &[&str]) -> Result<Self, PlanError> {
        BatchPipeline::from_document(PipelineFile::from_text(text), |_| Ok(()), overrides)?.into_plan()
    }

    fn from_sections(name: String, sections: &[PipelineSection]) -> Result<Self, PlanError> {
        let mut plan = Self { name, ..Self::default() };
        sections.iter().try_for_each(|section| plan.add(section))?;
        Ok(plan)
    }

    /// Reads the files that its `sections` name.
    fn load_files(&mut self, sections: &[PipelineSection]) -> Result<(), PlanError> {
        let stage_sections = sections.iter().filter(|section| section.component.role == SectionKind::Stage);
        for (stage, section) in self.stages.iter_mut().zip(stage_sections) {
            let refuse = |error| section.refuse(&format!("{}: {error:#}", section.component.name));
            stage.load(&self.source).map_err(refuse)?;
        }
        self.load_sky(sections)
    }

    /// What results call the stage at this place.
    pub fn label(&self, stage: usize) -> String {
        self.labels.get(stage).cloned().unwrap_or_else(|| format!("stage {}", stage + 1))
    }

    /// The input that a flag names, or else the pipeline.
    pub fn input<'a>(&'a self, flag: Option<&'a Path>) -> Result<&'a Path, PlanError> {
        flag.or(self.source.path.as_deref()).ok_or_else(|| self.lacks("input", SectionKind::Source))
    }

    /// The output folder that a flag names, or else the pipeline.
    pub fn output<'a>(&'a self, flag: Option<&'a Path>) -> Result<&'a Path, PlanError> {
        flag.or(self.output.path.as_deref()).ok_or_else(|| self.lacks("output", SectionKind::Output))
    }

    fn lacks(&self, flag: &str, table: SectionKind) -> PlanError {
        PlanError::new(&self.name, format!("there is no {flag}; pass --{flag}, or set `path` under {table}"))
    }

    /// Whether it has the `report` sink, which needs cut-outs and a few raw frames.
    pub fn has_report(&self) -> bool {
        self.sinks.iter().any(|sink| sink.as_report().is_some())
    }

    /// What a run of this plan on `device` puts in its output folder.
    pub fn contents(&self, device: &str) -> serde_json::Result<sinks::OutputSpec> {
        let author = |(stage, config): (usize, &stages::Config)| {
            Some(TableSource { stage, label: self.label(stage), table: config.table_builder()?.table() })
        };
        Ok(sinks::OutputSpec {
            name: self.name.clone(),
            pipeline: self.essence()?,
            device: device.to_owned(),
            detections: self.stages.iter().any(|stage| matches!(stage, stages::Config::Detect(_))),
            tracks: self.stages.iter().any(|stage| matches!(stage, stages::Config::Track(_))),
            authors: self.stages.iter().enumerate().filter_map(author).collect(),
            sinks: self.sinks.clone(),
            provenance: self.sky.provenance().ok(),
        })
    }

    /// Text that changes whenever the same frames would give other results: with an option, or a stage's file.
    pub fn fingerprint(&self) -> serde_json::Result<String> {
        let essence = sinks::report::left_out_of(&self.essence()?);
        let files = essence["stage"].as_array().into_iter().flatten().flat_map(|stage| {
            let fields = stage["type"]
                .as_str()
                .and_then(ComponentSchema::find)
                .into_iter()
                .flat_map(|stage| &stage.fields);
            fields.filter(|field| field.rule.is_path()).filter_map(|field| stage[&field.key].as_str())
        });
        let files = files.chain(essence["sky"]["solution"].as_str());
        let stamp = |path: &str| {
            let file = std::fs::metadata(path).ok()?;
            Some((file.len(), file.modified().ok()?))
        };
        serde_json::to_string(&(&essence, Vec::from_iter(files.map(stamp))))
    }

    /// What stays the same however the input and the output are spelled, and however it is run.
    fn essence(&self) -> serde_json::Result<serde_json::Value> {
        let mut placeless =
            Self { output: OutputConfig::default(), daemon: DaemonConfig::default(), ..self.clone() };
        placeless.source.path = None;
        serde_json::to_value(placeless)
    }

    fn add(&mut self, section: &PipelineSection) -> Result<(), PlanError> {
        match section.component.role {
            SectionKind::Source => self.source = section.build()?,
            SectionKind::Sky => self.sky = section.build()?,
            SectionKind::Output => self.output = section.build()?,
            SectionKind::Daemon => {
                self.daemon = section.build()?;
                self.daemon.validate().map_err(|problem| section.refuse(problem))?;
            }
            SectionKind::Stage => {
                let stage: stages::Config = section.build()?;
                stage.validate(&self.stages).map_err(|problem| section.refuse(&problem))?;
                let label = section.name.as_ref().unwrap_or(&section.component.name);
                // No name can hold a space.
                let numbered = (2..).map(|count| format!("{label} {count}"));
                let mut labels = [label.clone()].into_iter().chain(numbered);
                self.labels.extend(labels.find(|label| !self.labels.contains(label)));
                self.stages.push(stage);
            }
            SectionKind::Sink => {
                let sink: sinks::Config = section.build()?;
                sink.validate().map_err(|problem| PlanError::new(&section.place, problem.to_string()))?;
                if self.sinks.iter().any(|earlier| earlier.clashes_with(&sink)) {
                    let problem = "this sink would write the same files as an earlier one; remove it";
                    return Err(PlanError::new(&section.place, problem));
                }
                self.sinks.push(sink);
            }
        }
        Ok(())
    }
}

/// A name must point at one section, or an override would be ambiguous.
fn check_names(sections: &[PipelineSection]) -> Result<(), PlanError> {
    for (index, section) in sections.iter().enumerate() {
        let Some(name) = &section.name else { continue };
        let is_other_type = *name != section.component.name && ComponentSchema::find(name).is_some();
        if is_other_type || sections[..index].iter().any(|earlier| earlier.name == section.name) {
            return Err(PlanError::new(
                &section.place,
                format!("the name `{name}` is taken; choose another"),
            ));
        }
    }
    Ok(())
}

fn check_stages(sections: &[PipelineSection], label: &str) -> Result<(), PlanError> {
    let stages: Vec<&PipelineSection> =
        sections.iter().filter(|section| section.component.role == SectionKind::Stage).collect();
    if stages.is_empty() {
        return Err(PlanError::new(
            label,
            "there are no stages; start with [[stage]] and `type = \"shift\"`",
        ));
    }
    let position = |name: &str| stages.iter().position(|stage| stage.component.name == name);
    for (index, stage) in stages.iter().enumerate() {
        let ComponentSchema { name, needs, repeats, .. } = stage.component;
        let refuse = |problem| Err(PlanError::new(&stage.place, problem));
        if !repeats && position(name) != Some(index) {
            return refuse(format!("`{name}` appears twice; keep one"));
        }
        let Some(needed) = needs else { continue };
        let remedy = match position(needed) {
            Some(found) if found < index => continue,
            Some(_) => format!("move `{needed}` above it"),
            None => format!("add a [[stage]] with `type = \"{needed}\"` above it"),
        };
        return refuse(format!("`{name}` needs `{needed}` before it; {remedy}"));
    }
    if let (Some(stack), None) = (position("stack"), position("track")) {
        let problem = "`stack` reports through `track`; add a [[stage]] with `type = \"track\"`";
        return Err(PlanError::new(&stages[stack].place, problem));
    }
    Ok(())
}
