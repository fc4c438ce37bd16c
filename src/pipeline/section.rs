//! One table of a pipeline, with its settings from every layer.

use std::path::{MAIN_SEPARATOR_STR, Path};

use config::{ConfigError, Map, Source, ValueKind};
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};
use toml::Value;

use super::catalog::{ComponentSchema, SectionKind};
use super::error::PlanError;
use crate::sources::is_stream;

/// At the start of a path, the folder that holds the frames.
pub const SEQUENCE: &str = "{sequence}";

/// The source, the output, a stage or a sink, on its way to becoming a `Config`.
#[derive(Clone)]
pub struct PipelineSection {
    pub component: &'static ComponentSchema,
    /// What overrides may call it in place of its type.
    pub name: Option<String>,
    /// Where its table starts.
    pub place: String,
    /// In rising precedence: the file's, the environment's, the command line's.
    settings: Vec<Setting>,
}

/// One checked value, which remembers its place as its origin.
#[derive(Clone, Debug)]
struct Setting {
    key: String,
    value: config::Value,
}

impl Source for Setting {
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
            *path = locate(path, folder).map_err(refuse)?;
        }
        self.push(key, value, place).map_err(refuse)
    }

    /// Sets an option from the command line or the environment.
    pub fn set_text(&mut self, key: &str, text: &str, place: &str) -> Result<(), PlanError> {
        let refuse = |problem| PlanError::new(place, problem);
        let value = self.component.field(key).map_err(refuse)?.rule.read(text);
        self.push(key, value, place).map_err(refuse)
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
        self.settings.push(Setting { key: key.to_owned(), value });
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

    /// A copy in which each of those is changed.
    pub fn with_files(&self, change: impl Fn(&str) -> String) -> Self {
        let mut changed = self.clone();
        for Setting { key, value } in &mut changed.settings {
            if let ValueKind::String(path) = &mut value.kind
                && self.file_keys().any(|file_key| file_key == key)
            {
                *path = change(path);
            }
        }
        changed
    }

    fn file_keys(&self) -> impl Iterator<Item = &str> {
        let reads_files = !matches!(self.component.role, SectionKind::Source | SectionKind::Output);
        let fields = self.component.fields.iter().filter(move |field| reads_files && field.rule.is_path());
        fields.map(|field| field.key.as_str())
    }

    /// Places a fault between options at the last setting that it names, or else at the table.
    pub fn refuse(&self, problem: &str) -> PlanError {
        let culprit = self.settings.iter().rfind(|setting| problem.contains(&setting.key));
        PlanError::new(culprit.and_then(|setting| setting.value.origin()).unwrap_or(&self.place), problem)
    }

    fn tagged(&self, mut options: Json) -> Json {
        if self.component.role.repeats() {
            options["type"] = self.component.name.as_str().into();
        }
        options
    }
}

/// How to write a path so that TOML leaves its backslashes alone.
pub const BACKSLASH_REMEDY: &str = "a backslash in double quotes starts an escape; \
    write a Windows path in single quotes ('D:\\night\\frames') or with forward slashes";

/// What a path in a file in `folder` stands for, whichever system the file was written on.
fn locate(path: &str, folder: &Path) -> Result<String, String> {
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
