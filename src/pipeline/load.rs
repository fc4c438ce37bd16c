//! Builds a plan from a pipeline's sections, and checks how they fit together.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::error::PlanError;
use super::file::PipelineFile;
use super::schema::{ComponentSchema, SectionKind};
use super::section::{self, PipelineSection, SEQUENCE};
use super::{Plan, search_chain};
use crate::orbits::OrbitFiles;
use crate::{sinks, stages};

/// A checked pipeline in which a path may start with `{sequence}`, the folder that holds the frames.
pub struct CheckedPipeline {
    sections: Vec<PipelineSection>,
    plan: Plan,
}

impl CheckedPipeline {
    /// As [`Plan::load`]. Files are read at once, unless any depends on the sequence.
    pub fn load(name_or_path: &str, overrides: &[String]) -> Result<Self, PlanError> {
        Self::from_file(PipelineFile::open(name_or_path)?, section::apply_environment, overrides)
    }

    fn from_file(
        file: PipelineFile,
        apply_environment: fn(&mut [PipelineSection]) -> Result<(), PlanError>,
        overrides: &[impl AsRef<str>],
    ) -> Result<Self, PlanError> {
        let mut sections = file.sections()?;
        check_names(&sections)?;
        section::add_calibration(&mut sections, overrides);
        check_stages(&sections, &file.label)?;
        apply_environment(&mut sections)?;
        overrides.iter().try_for_each(|flag| section::apply_flag(&mut sections, flag.as_ref()))?;
        let mut plan = Plan::from_sections(file.name, &sections, per_sequence_section(&sections).is_none())?;
        plan.check_submissions(&sections)?;
        if !plan.sky.orbit_paths().into_iter().flatten().any(|path| path.starts_with(SEQUENCE)) {
            plan.orbits = plan.read_orbits(&sections)?;
        }
        Ok(Self { sections, plan })
    }

    /// The plan's options. It must not be run, because the files that it names may not have been read.
    pub fn options(&self) -> &Plan {
        &self.plan
    }

    /// The plan for frames that are in no particular folder.
    fn into_plan(self) -> Result<Plan, PlanError> {
        match per_sequence_section(&self.sections) {
            Some(section) => Err(section.refuse(&format!(
                "only `run` and `batch` know what `{SEQUENCE}` stands for; write the folder out"
            ))),
            None => Ok(self.plan),
        }
    }

    /// The plan for the frames in `folder`.
    pub fn plan_for(&self, folder: &Path) -> Result<Cow<'_, Plan>, PlanError> {
        let Some(section) = per_sequence_section(&self.sections) else {
            return Ok(Cow::Borrowed(&self.plan));
        };
        if folder.to_str().is_none() {
            return Err(section.refuse(&format!("the path {folder:?} is not UTF-8; rename it")));
        }
        let sections = self.with_files(|path| resolve_sequence(path, folder).to_string_lossy().into_owned());
        let plan = Plan::from_sections(self.plan.name.clone(), &sections, true)?;
        // A million orbits are read once for all sequences.
        let is_shared = plan.sky.orbit_paths() == self.plan.sky.orbit_paths();
        let orbits = if is_shared { self.plan.orbits.clone() } else { plan.read_orbits(&sections)? };
        Ok(Cow::Owned(Plan { orbits, ..plan }))
    }

    /// The files, folders and globs that the plan for `folder` reads besides the frames. Orbits are left out:
    /// they change daily, which must not redo an archive, and `identify` takes them up.
    pub fn files_for(&self, folder: &Path) -> Vec<PathBuf> {
        let orbits = self.plan.sky.orbit_paths();
        let paths = self.sections.iter().flat_map(PipelineSection::files);
        let paths = paths.filter(|path| !orbits.contains(&Some(Path::new(path))));
        paths.map(|path| resolve_sequence(path, folder)).collect()
    }

    /// Text that changes with every option that bears on the results, but not with where files lie.
    pub fn options_fingerprint(&self) -> anyhow::Result<String> {
        Ok(serde_json::to_string(&self.options_and_labels()?)?)
    }

    /// The same, as it was when the options were those that the `stored` pipeline spells out.
    pub fn options_fingerprint_as_of(&self, stored: &Json) -> anyhow::Result<String> {
        let (mut options, labels) = self.options_and_labels()?;
        for (name, value) in options.as_object_mut().into_iter().flatten() {
            match value {
                Json::Array(tables) => (tables.iter_mut().enumerate())
                    .for_each(|(index, table)| *table = table_as_of(table, name, &stored[name][index])),
                table => *table = table_as_of(table, name, &stored[name]),
            }
        }
        Ok(serde_json::to_string(&(options, labels))?)
    }

    fn options_and_labels(&self) -> anyhow::Result<(Json, Vec<String>)> {
        let plan = Plan::from_sections(String::new(), &self.with_files(|_| "file".to_owned()), false)?;
        Ok((plan.canonical_json()?, plan.labels))
    }

    fn with_files(&self, change: impl Fn(&str) -> String) -> Vec<PipelineSection> {
        self.sections.iter().map(|section| section.with_files(&change)).collect()
    }
}

/// A table's options with the keys of a `stored` one: without a newer option that has its default, and with one that
/// is gone.
fn table_as_of(table: &Json, name: &str, stored: &Json) -> Json {
    let schema = ComponentSchema::find(table["type"].as_str().unwrap_or(name));
    let field = |key: &str| schema.and_then(|schema| schema.field(key).ok());
    let mut options = stored.as_object().cloned().unwrap_or_default();
    options.retain(|key, _| table.get(key).is_some() || field(key).is_none());
    for (key, value) in table.as_object().into_iter().flatten() {
        let written = toml::Value::try_from(value).ok().map(|value| value.to_string());
        if options.contains_key(key) || field(key).is_none_or(|field| field.default != written) {
            options.insert(key.clone(), value.clone());
        }
    }
    options.into()
}

/// Puts `folder` in place of a leading `{sequence}`.
fn resolve_sequence(path: &str, folder: &Path) -> PathBuf {
    Path::new(path).strip_prefix(SEQUENCE).map_or_else(|_| path.into(), |rest| folder.join(rest))
}

/// The first section with a path that starts with `{sequence}`.
fn per_sequence_section(sections: &[PipelineSection]) -> Option<&PipelineSection> {
    sections.iter().find(|section| section.files().any(|path| Path::new(path).starts_with(SEQUENCE)))
}

fn of_kind(sections: &[PipelineSection], kind: SectionKind) -> impl Iterator<Item = &PipelineSection> {
    sections.iter().filter(move |section| section.component.section_kind == kind)
}

impl Plan {
    /// Reads a built-in pipeline or a file, then applies the environment, then each `TYPE.KEY=VALUE`.
    pub fn load(name_or_path: &str, overrides: &[String]) -> Result<Self, PlanError> {
        CheckedPipeline::load(name_or_path, overrides)?.into_plan()
    }

    /// A built-in pipeline with these overrides, whatever the environment says.
    pub fn built_in(name: &str, overrides: &[&str]) -> Result<Self, PlanError> {
        CheckedPipeline::from_file(PipelineFile::built_in(name)?, |_| Ok(()), overrides)?.into_plan()
    }

    /// The same for a built-in pipeline or a file.
    pub fn open(name_or_path: &str, overrides: &[&str]) -> Result<Self, PlanError> {
        CheckedPipeline::from_file(PipelineFile::open(name_or_path)?, |_| Ok(()), overrides)?.into_plan()
    }

    /// The same for the text of a pipeline file.
    pub fn parse(text: &str, overrides: &[&str]) -> Result<Self, PlanError> {
        CheckedPipeline::from_file(PipelineFile::from_text(text), |_| Ok(()), overrides)?.into_plan()
    }

    /// Builds and checks every section. With `load_files`, it then reads the files that they name, but for orbits.
    fn from_sections(
        name: String,
        sections: &[PipelineSection],
        load_files: bool,
    ) -> Result<Self, PlanError> {
        let mut plan = Self { name, ..Self::default() };
        sections.iter().try_for_each(|section| plan.add(section))?;
        let to_read = if load_files { sections } else { &[] };
        for (stage, section) in plan.stages.iter_mut().zip(of_kind(to_read, SectionKind::Stage)) {
            let refuse = |error| section.refuse(&format!("{}: {error:#}", section.component.name));
            stage.load(&plan.source).map_err(refuse)?;
        }
        // The chain holds copies of the stages, so it is built once they have their files.
        plan.search = search_chain(&plan.stages);
        plan.sky.holds_still = plan.search.shift.as_ref().is_some_and(|shift| shift.config.is_fixed());
        plan.sky.daemon_position = plan.daemon.latitude.zip(plan.daemon.longitude);
        for section in of_kind(to_read, SectionKind::Sky) {
            let refuse = |error| section.refuse(&format!("{error:#}"));
            plan.sky.load(&plan.source).map_err(refuse)?;
            if plan.daemon.nightly {
                plan.sky.ensure_dated("night").map_err(refuse)?;
            }
        }
        Ok(plan)
    }

    fn read_orbits(&self, sections: &[PipelineSection]) -> Result<OrbitFiles, PlanError> {
        let Some(section) = of_kind(sections, SectionKind::Sky).next() else {
            return Ok(OrbitFiles::default());
        };
        OrbitFiles::open(self.sky.orbit_paths()).map_err(|error| section.refuse(&format!("{error:#}")))
    }

    fn add(&mut self, section: &PipelineSection) -> Result<(), PlanError> {
        match section.component.section_kind {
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
                // A number after a space can't clash with a `name`, which holds no spaces.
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

    /// Refuses a sink that submits observations, unless the plan gives true sky positions of real objects.
    fn check_submissions(&self, sections: &[PipelineSection]) -> Result<(), PlanError> {
        for (sink, section) in self.sinks.iter().zip(of_kind(sections, SectionKind::Sink)) {
            let Some(format) = sink.submission_format() else { continue };
            let provenance = if self.search.track.is_none() {
                Err("tracks; add a [[stage]] with `type = \"track\"`")
            } else if self.stages.iter().any(stages::Config::injects_objects) {
                Err("real objects, and `inject` adds simulated ones; remove one of the two")
            } else {
                self.sky.provenance()
            };
            let refuse = |problem| PlanError::new(&section.place, problem);
            let provenance =
                provenance.map_err(|need| refuse(format!("`{}` needs {need}", section.component.name)))?;
            format.check(&provenance).map_err(|problem| refuse(problem.to_string()))?;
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
            let problem = format!("the name `{name}` is taken; choose another");
            return Err(PlanError::new(&section.place, problem));
        }
    }
    Ok(())
}

/// Checks the stages' number and order. `label` is what messages call the file.
fn check_stages(sections: &[PipelineSection], label: &str) -> Result<(), PlanError> {
    let stages = Vec::from_iter(of_kind(sections, SectionKind::Stage));
    if stages.is_empty() {
        let problem = "there are no stages; start with [[stage]] and `type = \"shift\"`";
        return Err(PlanError::new(label, problem));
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

#[cfg(test)]
mod tests {
    use super::*;

    fn pipeline(overrides: &[&str]) -> CheckedPipeline {
        CheckedPipeline::from_file(PipelineFile::built_in("satellites").unwrap(), |_| Ok(()), overrides)
            .unwrap()
    }

    #[test]
    fn an_edited_kernel_changes_what_runs_and_batches_resume_by() {
        let folder = tempfile::tempdir().unwrap();
        let (file, ptx) =
            (folder.path().join("mine.ptx"), include_str!("../../pipelines/examples/crosstalk.ptx"));
        let flags = [format!("kernel.file={}", file.display())];
        let [before, after] = [ptx.to_owned(), ptx.replace("sub.f32", "add.rn.f32")].map(|code| {
            std::fs::write(&file, code).unwrap();
            let pipeline = CheckedPipeline::load("pipelines/examples/crosstalk.toml", &flags).unwrap();
            assert_eq!(pipeline.files_for(folder.path()), [&*file]);
            pipeline.plan.fingerprint().unwrap()
        });
        assert_ne!(before, after);
    }

    #[test]
    fn an_option_that_was_added_changes_the_fingerprint_only_once_it_is_set() {
        let (mut stored, labels) = pipeline(&[]).options_and_labels().unwrap();
        stored["source"].as_object_mut().unwrap().shift_remove("rescan").unwrap();
        stored["stage"][0]["withdrawn"] = 3.into();
        let then = serde_json::to_string(&(&stored, labels)).unwrap();
        let holds = |overrides| pipeline(overrides).options_fingerprint_as_of(&stored).unwrap() == then;
        assert!(holds(&[]));
        assert!(!holds(&["source.rescan=9"]) && !holds(&["detect.threshold=9"]));
    }
}
