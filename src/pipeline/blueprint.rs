//! A pipeline for many sequences, whose files may lie beside each of them.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use super::document::PipelineFile;
use super::section::{PipelineSection, SEQUENCE};
use super::{Plan, PlanError, check_names, check_stages, overrides};

/// A checked pipeline in which a path may start with `{sequence}`, the folder that holds the frames.
pub struct BatchPipeline {
    sections: Vec<PipelineSection>,
    outline: Plan,
}

impl BatchPipeline {
    /// As [`Plan::load`]. Files are read at once, unless any depends on the sequence.
    pub fn load(name_or_path: &str, overrides: &[String]) -> Result<Self, PlanError> {
        Self::from_document(PipelineFile::open(name_or_path)?, overrides::apply_environment, overrides)
    }

    pub(super) fn from_document(
        document: PipelineFile,
        apply_environment: fn(&mut [PipelineSection]) -> Result<(), PlanError>,
        overrides: &[impl AsRef<str>],
    ) -> Result<Self, PlanError> {
        let overrides = &Vec::from_iter(overrides.iter().map(|flag| flag.as_ref().to_owned()));
        let mut sections = document.sections()?;
        check_names(&sections)?;
        overrides::add_calibration(&mut sections, overrides);
        check_stages(&sections, &document.label)?;
        apply_environment(&mut sections)?;
        for flag in overrides {
            overrides::apply_flag(&mut sections, flag)?;
        }
        let mut blueprint = Self { outline: Plan::from_sections(document.name, &sections)?, sections };
        if blueprint.varying_section().is_none() {
            blueprint.outline.load_files(&blueprint.sections)?;
        }
        blueprint.outline.check_submissions(&blueprint.sections)?;
        Ok(blueprint)
    }

    /// The options. It is not to be run, as its files may not have been read.
    pub fn outline(&self) -> &Plan {
        &self.outline
    }

    /// The plan for frames that have no one folder.
    pub(super) fn into_plan(self) -> Result<Plan, PlanError> {
        match self.varying_section() {
            Some(section) => Err(section.refuse(&format!(
                "only `run` and `batch` know what `{SEQUENCE}` stands for; write the folder out"
            ))),
            None => Ok(self.outline),
        }
    }

    /// The plan for the frames in `folder`.
    pub fn plan_for(&self, folder: &Path) -> Result<Cow<'_, Plan>, PlanError> {
        let Some(section) = self.varying_section() else { return Ok(Cow::Borrowed(&self.outline)) };
        if folder.to_str().is_none() {
            return Err(section.refuse(&format!("the path {folder:?} is not UTF-8; rename it")));
        }
        let sections = self.with_files(|path| resolve(path, folder).to_string_lossy().into_owned());
        let mut plan = Plan::from_sections(self.outline.name.clone(), &sections)?;
        plan.load_files(&sections)?;
        Ok(Cow::Owned(plan))
    }

    /// The files, folders and globs that the plan for `folder` reads besides the frames.
    pub fn files_for(&self, folder: &Path) -> Vec<PathBuf> {
        self.sections.iter().flat_map(PipelineSection::files).map(|path| resolve(path, folder)).collect()
    }

    /// Text that changes with every option that bears on the results, but not with where files lie.
    pub fn recipe(&self) -> anyhow::Result<String> {
        let plan = Plan::from_sections(String::new(), &self.with_files(|_| "file".to_owned()))?;
        Ok(serde_json::to_string(&(plan.essence()?, plan.labels))?)
    }

    fn varying_section(&self) -> Option<&PipelineSection> {
        self.sections.iter().find(|section| section.files().any(|path| Path::new(path).starts_with(SEQUENCE)))
    }

    fn with_files(&self, change: impl Fn(&str) -> String) -> Vec<PipelineSection> {
        self.sections.iter().map(|section| section.with_files(&change)).collect()
    }
}

fn resolve(path: &str, folder: &Path) -> PathBuf {
    Path::new(path).strip_prefix(SEQUENCE).map_or_else(|_| path.into(), |rest| folder.join(rest))
}
