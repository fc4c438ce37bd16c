//! One table of a pipeline, with its settings from the file, the environment and `--set`.

use std::path::{MAIN_SEPARATOR_STR, Path};

use config::{ConfigError, Environment, Map, Source, ValueKind};
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};
use toml::Value;

use super::error::{PlanError, suggest};
use super::schema::{ComponentSchema, SectionKind};
use crate::sources::{ensure_not_address, is_stream};

/// At the start of a path, the folder that holds the frames.
pub const SEQUENCE: &str = "{sequence}";

const ENVIRONMENT_PREFIX: &str = "SKYSIFT";

/// The source, the output, a stage or a sink, on its way to becoming a `Config`.
#[derive(Clone)]
pub struct PipelineSection {
    pub component: &'static ComponentSchema,
    /// What overrides may call it in place of its type.
    pub name: Option<String>,
    /// Where its table starts.
    pub place: String,
    /// In rising precedence: the file's, the environment's, the command line's.
    settings: Vec<OptionSetting>,
}

/// One checked value, which remembers its place as its origin.
#[derive(Clone, Debug)]
struct OptionSetting {
    key: String,
    value: config::Value,
}

impl Source for OptionSetting {
    fn clone_into_box(&self) -> Box<dyn Source + Send + Sync> {
        Box::new(self.clone())
    }

    fn collect(&self) -> Result<Map<String, config::Value>, ConfigError> {
        Ok(Map::from([(self.key.clone(), self.value.clone())]))
    }
}

impl PipelineSection {
    pub fn new(component: &'static ComponentSchema, place: String) -> Self {
        Self { component, name: None, place, settings: Vec::new() }
    }

    /// Sets an option from a file in `folder`.
    pub fn set(&mut self, key: &str, mut value: Value, folder: &Path, place: &str) -> Result<(), PlanError> {
        let refuse = |problem| PlanError::new(place, problem);
        let rule = &self.component.field(key).map_err(refuse)?.rule;
        if let Value::String(path) = &mut value
            && rule.is_path()
            && !path.is_empty()
            && !is_stream(path)
        {
            let resolved = resolve_path(path, folder).map_err(refuse)?;
            if !Path::new(&resolved).exists() {
                ensure_not_address(path).map_err(|cause| refuse(cause.to_string()))?;
            }
            *path = resolved;
        }
        self.push(key, value, place).map_err(refuse)
    }

    /// Sets an option from the command line or the environment.
    pub fn set_text(&mut self, key: &str, text: &str, place: &str) -> Result<(), PlanError> {
        let refuse = |problem| PlanError::new(place, problem);
        let rule = &self.component.field(key).map_err(refuse)?.rule;
        if rule.is_path() && !is_stream(text) {
            ensure_not_address(text).map_err(|cause| refuse(cause.to_string()))?;
        }
        self.push(key, rule.read(text), place).map_err(refuse)
    }

    /// Each value is checked alone, as it arrives. Merged, it would have lost its line, and the `config`
    /// crate would round 2.7 to fit an integer.
    fn push(&mut self, key: &str, value: Value, place: &str) -> Result<(), String> {
        let option = format!("`{}.{key}`", self.component.name);
        self.component.field(key)?.rule.check(&value).map_err(|problem| format!("{option} {problem}"))?;
        (self.component.try_build)(self.tagged(json!({ key: value })))
            .map_err(|error| format!("{option}: {error}"))?;
        let value: config::Value = value.try_into().map_err(|error| format!("{option}: {error}"))?;
        let value = config::Value::new(Some(&place.to_owned()), value.kind);
        self.settings.push(OptionSetting { key: key.to_owned(), value });
        Ok(())
    }

    /// Lays the settings over each other, and over the defaults of `T`.
    pub fn build<T: DeserializeOwned>(&self) -> Result<T, PlanError> {
        let layers = config::Config::builder().add_source(self.settings.clone()).build();
        let options = layers
            .and_then(config::Config::try_deserialize)
            .map_err(|error| self.refuse(&error.to_string()))?;
        T::deserialize(self.tagged(options)).map_err(|error| self.refuse(&error.to_string()))
    }

    /// The paths of what it reads besides the frames, as the last layer sets them.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        let last = |key: &str| self.settings.iter().rfind(|setting| setting.key == key);
        self.file_keys().filter_map(move |key| match &last(key)?.value.kind {
            ValueKind::String(path) => Some(path.as_str()),
            _ => None,
        })
    }

    /// A copy in which each of those paths is changed.
    pub fn with_files(&self, change: impl Fn(&str) -> String) -> Self {
        let mut changed = self.clone();
        for OptionSetting { key, value } in &mut changed.settings {
            if let ValueKind::String(path) = &mut value.kind
                && self.file_keys().any(|file_key| file_key == key)
            {
                *path = change(path);
            }
        }
        changed
    }

    fn file_keys(&self) -> impl Iterator<Item = &str> {
        let reads_files = !matches!(self.component.section_kind, SectionKind::Source | SectionKind::Output);
        let fields = self.component.fields.iter().filter(move |field| reads_files && field.rule.is_path());
        fields.map(|field| field.key.as_str())
    }

    /// An error for a conflict between options. It points at the last setting that it names, or else at the table.
    pub fn refuse(&self, problem: &str) -> PlanError {
        let culprit = self.settings.iter().rfind(|setting| problem.contains(&setting.key));
        PlanError::new(culprit.and_then(|setting| setting.value.origin()).unwrap_or(&self.place), problem)
    }

    /// What an override may call it.
    fn names(&self) -> impl Iterator<Item = &str> {
        self.name.as_deref().into_iter().chain([self.component.name.as_str()])
    }

    fn is_named(&self, target: &str) -> bool {
        self.names().any(|name| name == target)
    }

    fn tagged(&self, mut options: Json) -> Json {
        if self.component.section_kind.repeats() {
            options["type"] = self.component.name.as_str().into();
        }
        options
    }
}

/// How to write a path so that TOML leaves its backslashes alone.
pub const BACKSLASH_REMEDY: &str = "a backslash in double quotes starts an escape; \
    write a Windows path in single quotes ('D:\\night\\frames') or with forward slashes";

/// What a path in a file in `folder` stands for, whichever system the file was written on.
fn resolve_path(path: &str, folder: &Path) -> Result<String, String> {
    if path.contains(char::is_control) {
        return Err(format!("the path {path:?} holds a control character: {BACKSLASH_REMEDY}"));
    }
    if matches!(path.as_bytes(), [drive, b':', b'\\' | b'/', ..] if drive.is_ascii_alphabetic()) {
        return Ok(path.to_owned());
    }
    let path = path.replace(['\\', '/'], MAIN_SEPARATOR_STR);
    let located = match (Path::new(&path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ if Path::new(&path).starts_with(SEQUENCE) => return Ok(path),
        _ => folder.join(&path),
    };
    located
        .into_os_string()
        .into_string()
        .map_err(|path| format!("the path {path:?} is not UTF-8; rename it"))
}

/// Applies every `SKYSIFT_TYPE__KEY`.
pub fn apply_environment(sections: &mut [PipelineSection]) -> Result<(), PlanError> {
    let environment =
        Environment::with_prefix(ENVIRONMENT_PREFIX).prefix_separator("_").separator("__").ignore_empty(true);
    let variables = environment.collect().map_err(|error| PlanError::new("the environment", error))?;
    let mut variables = Vec::from_iter(variables);
    variables.sort_by(|(a, _), (b, _)| a.cmp(b));
    for (path, value) in variables {
        let Some((target, key)) = path.split_once('.') else { continue };
        let place = format!("{ENVIRONMENT_PREFIX}_{}", path.replace('.', "__").to_uppercase());
        let text = value.to_string();
        match ComponentSchema::find(target) {
            // One environment serves many pipelines, so a stage that this one lacks is only checked.
            Some(component) if !sections.iter().any(|section| section.is_named(target)) => {
                PipelineSection::new(component, place.clone()).set_text(key, &text, &place)?;
            }
            _ => find(sections, target, &place)?.set_text(key, &text, &place)?,
        }
    }
    Ok(())
}

/// Puts `calibrate` at the top if a flag sets one of its options, so that any pipeline can be given a dark.
pub fn add_calibration(sections: &mut Vec<PipelineSection>, flags: &[impl AsRef<str>]) {
    let mut flags = flags.iter().map(AsRef::as_ref);
    let flag = flags.find(|flag| flag.trim_start().to_ascii_lowercase().starts_with("calibrate."));
    if let Some((flag, component)) = flag.zip(ComponentSchema::find("calibrate"))
        && !sections.iter().any(|section| section.is_named(&component.name))
    {
        sections.insert(0, PipelineSection::new(component, format!("--set {flag}")));
    }
}

/// Applies one `TYPE.KEY=VALUE`.
pub fn apply_flag(sections: &mut [PipelineSection], flag: &str) -> Result<(), PlanError> {
    let place = format!("--set {flag}");
    let parts = flag.split_once('=').and_then(|(path, text)| Some((path.trim().split_once('.')?, text)));
    let ((target, key), text) =
        parts.ok_or_else(|| PlanError::new(&place, "write TYPE.KEY=VALUE, as in whiten.history=30"))?;
    find(sections, &target.to_ascii_lowercase(), &place)?.set_text(key, text.trim(), &place)
}

fn find<'a>(
    sections: &'a mut [PipelineSection],
    target: &str,
    place: &str,
) -> Result<&'a mut PipelineSection, PlanError> {
    let found: Vec<usize> = (0..sections.len()).filter(|&index| sections[index].is_named(target)).collect();
    let problem = match found[..] {
        [index] => return Ok(&mut sections[index]),
        [] => {
            let remedy = suggest(target, sections.iter().flat_map(PipelineSection::names));
            format!("this pipeline has no `{target}`; {remedy}")
        }
        _ => format!("this pipeline has more than one `{target}`; give each a `name`, and use that"),
    };
    Err(PlanError::new(place, problem))
}
