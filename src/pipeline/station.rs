//! A station's details for an export: those that a result was run with, under those that are given now.

use std::path::Path;

use serde_json::Value as Json;

use super::error::PlanError;
use super::file::PipelineFile;
use super::schema::SectionKind;
use super::section::{self, PipelineSection};
use super::settings::DaemonConfig;
use crate::sinks::submission::{PLACEHOLDER_TIME_UNCERTAINTY, UNKNOWN_CATALOGUE};
use crate::{sinks, sky};

/// What messages call a result's own pipeline.
const STORED: &str = "run.json";

/// A pipeline and its overrides. It needs no stages, and the files that it names are not read.
pub struct StationSettings {
    sections: Vec<PipelineSection>,
    overrides: Vec<String>,
}

impl StationSettings {
    pub fn open(name_or_path: Option<&str>, overrides: &[String]) -> Result<Self, PlanError> {
        let file = name_or_path.map_or(Ok(PipelineFile::from_text("")), PipelineFile::open)?;
        Ok(Self { sections: file.sections()?, overrides: overrides.to_vec() })
    }

    /// `[sky]`. The details that it leaves open are those of the `stored` pipeline.
    pub fn sky(&self, stored: &Json) -> Result<sky::Config, PlanError> {
        let (section, stored) = (self.section("sky", stored)?, &stored["sky"]);
        let (mut sky, daemon): (sky::Config, DaemonConfig) =
            (section.build()?, self.section("daemon", &Json::Null)?.build()?);
        let text = |key: &str| stored[key].as_str().map(str::to_owned);
        let is_known = |name: &String| name != UNKNOWN_CATALOGUE;
        sky.catalogue = sky.catalogue.filter(is_known).or(text("catalogue").filter(is_known));
        let stated = [sky.time_uncertainty, stored["time_uncertainty"].as_f64()].into_iter().flatten();
        sky.time_uncertainty = stated.min_by_key(|&seconds| seconds == PLACEHOLDER_TIME_UNCERTAINTY);
        sky.camera = sky.camera.or(text("camera"));
        if sky.latitude.is_none() && sky.longitude.is_none() {
            sky.latitude = stored["latitude"].as_f64().or(daemon.latitude);
            sky.longitude = stored["longitude"].as_f64().or(daemon.longitude);
            sky.height = sky.height.or(stored["height"].as_f64());
        }
        sky.validate().map_err(|problem| section.refuse(&problem.to_string()))?;
        Ok(sky)
    }

    /// The sink of this type: the pipeline's, or else the `stored` one's, or else one with the defaults.
    pub fn sink(&self, name: &str, stored: &Json) -> Result<sinks::Config, PlanError> {
        self.section(name, stored)?.build()
    }

    fn section(&self, name: &str, stored: &Json) -> Result<PipelineSection, PlanError> {
        let mut sections = self.sections.clone();
        for component in SectionKind::Sink.schemas() {
            if sections.iter().any(|section| section.component.name == component.name) {
                continue;
            }
            let mut sink = PipelineSection::new(component, STORED.into());
            let mut sinks = stored["sink"].as_array().into_iter().flatten();
            let options =
                sinks.find(|sink| sink["type"] == name && component.name == name).and_then(Json::as_object);
            for (key, value) in options.into_iter().flatten().filter(|(key, _)| *key != "type") {
                // An option that was not set is null, which TOML lacks.
                if let Ok(value) = toml::Value::try_from(value) {
                    sink.set(key, value, Path::new(""), STORED)?;
                }
            }
            sections.push(sink);
        }
        section::apply_environment(&mut sections)?;
        self.overrides.iter().try_for_each(|flag| section::apply_flag(&mut sections, flag))?;
        let found = sections.into_iter().find(|section| section.component.name == name);
        found.ok_or_else(|| PlanError::new(name, "there is no such table"))
    }
}
