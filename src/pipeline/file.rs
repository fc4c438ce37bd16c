//! The text of a pipeline, read into sections that know their lines.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::de::{DeTable, DeValue};
use toml::{Spanned, Value};

use super::error::{PlanError, suggest};
use super::schema::{ComponentSchema, SectionKind};
use super::section::{BACKSLASH_REMEDY, PipelineSection};
use crate::sources::redact;

/// The name and text of each pipeline that is built in.
pub const BUILT_IN: &[(&str, &str)] = &[
    ("satellites", include_str!("../../pipelines/satellites.toml")),
    ("asteroids", include_str!("../../pipelines/asteroids.toml")),
    ("meteors", include_str!("../../pipelines/meteors.toml")),
    ("faint", include_str!("../../pipelines/faint.toml")),
    ("whiten", include_str!("../../pipelines/whiten.toml")),
];

/// Keeps a frame or a video, given by mistake, from being read whole.
const MAX_BYTES: u64 = 1 << 18;

type TomlValue<'a> = Spanned<DeValue<'a>>;

/// A pipeline file, or a built-in pipeline.
pub struct PipelineFile {
    /// The built-in's name, or the file's without its extension.
    pub name: String,
    /// What messages call it.
    pub label: String,
    /// What its paths are relative to.
    folder: PathBuf,
    text: String,
}

impl PipelineFile {
    pub fn open(name_or_path: &str) -> Result<Self, PlanError> {
        if let Ok(built_in) = Self::built_in(name_or_path) {
            return Ok(built_in);
        }
        let path = Path::new(name_or_path);
        Ok(Self {
            name: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
            label: name_or_path.to_owned(),
            folder: path.parent().map(Path::to_owned).unwrap_or_default(),
            text: read(path).map_err(|problem| PlanError::new(name_or_path, problem))?,
        })
    }

    pub fn built_in(name: &str) -> Result<Self, PlanError> {
        let Some((_, text)) = BUILT_IN.iter().find(|(known, _)| *known == name) else {
            let remedy = suggest(name, BUILT_IN.iter().map(|(name, _)| *name));
            return Err(PlanError::new(name, format!("there is no such built-in pipeline; {remedy}")));
        };
        let label = format!("built-in pipeline {name}");
        Ok(Self { name: name.to_owned(), label, ..Self::from_text(text) })
    }

    /// A pipeline that has no file, so that its paths are relative to the working folder.
    pub fn from_text(text: &str) -> Self {
        let name = "pipeline".to_owned();
        Self { label: name.clone(), name, folder: PathBuf::new(), text: text.to_owned() }
    }

    /// Every table, with stages and sinks in the file's order. Tables of the other kinds are added if absent.
    pub fn sections(&self) -> Result<Vec<PipelineSection>, PlanError> {
        let root = DeTable::parse(&self.text).map_err(|error| self.syntax_error(&error))?;
        let mut sections = Vec::new();
        for (key, item) in root.get_ref() {
            let section_kind =
                kind_named(key.get_ref()).map_err(|problem| PlanError::new(self.place(key), problem))?;
            let items = match item.get_ref() {
                DeValue::Array(items) if section_kind.repeats() => &items[..],
                DeValue::Table(_) if !section_kind.repeats() => std::slice::from_ref(item),
                _ => return Err(PlanError::new(self.place(key), wrong_header(section_kind))),
            };
            for item in items {
                sections.push(self.section(section_kind, item)?);
            }
        }
        for component in SectionKind::ALL
            .into_iter()
            .filter(|section_kind| !section_kind.repeats())
            .flat_map(SectionKind::schemas)
        {
            if !root.get_ref().contains_key(component.section_kind.key()) {
                sections.push(PipelineSection::new(component, self.label.clone()));
            }
        }
        Ok(sections)
    }

    fn section(&self, section_kind: SectionKind, item: &TomlValue) -> Result<PipelineSection, PlanError> {
        let place = self.place(item);
        let table =
            item.get_ref().as_table().ok_or_else(|| PlanError::new(&place, wrong_header(section_kind)))?;
        let mut section = PipelineSection::new(self.component(section_kind, table, &place)?, place);
        for (key, item) in table {
            let place = self.place(key);
            let value = Value::deserialize(item.clone().into_deserializer())
                .map_err(|error| PlanError::new(&place, error.message()))?;
            match key.get_ref().as_ref() {
                "type" if section_kind.repeats() => {}
                "name" if section_kind.repeats() => section.name = Some(name(&value, &place)?),
                key => section.set(key, value, &self.folder, &place)?,
            }
        }
        Ok(section)
    }

    fn component(
        &self,
        section_kind: SectionKind,
        table: &DeTable,
        place: &str,
    ) -> Result<&'static ComponentSchema, PlanError> {
        let names = || section_kind.schemas().map(|component| component.name.as_str());
        let (name, place) = match table.get("type") {
            _ if !section_kind.repeats() => (section_kind.key(), place.to_owned()),
            Some(item) => {
                let as_written = self.text.get(item.span()).unwrap_or_default();
                (item.get_ref().as_str().unwrap_or(as_written), self.place(item))
            }
            None => {
                let problem =
                    format!("this {section_kind} needs a line `type = \"...\"`; {}", suggest("", names()));
                return Err(PlanError::new(place, problem));
            }
        };
        let remedy = match ComponentSchema::find(name) {
            Some(component) if component.section_kind == section_kind => return Ok(component),
            Some(component) => format!("it belongs under {}", component.section_kind),
            None => suggest(name, names()),
        };
        Err(PlanError::new(place, format!("there is no {} `{name}`; {remedy}", section_kind.key())))
    }

    fn syntax_error(&self, error: &toml::de::Error) -> PlanError {
        let Some(span) = error.span() else { return PlanError::new(&self.label, error.message()) };
        let number = self.line_number(span.start);
        let line = self.text.lines().nth(number - 1).unwrap_or_default().trim();
        let remedy = if line.contains('\r') {
            "; save the file with LF or CRLF line ends".to_owned()
        } else if line.contains('\\') {
            format!("; {BACKSLASH_REMEDY}")
        } else if line.contains(['“', '”', '‘', '’']) {
            "; use straight quotes".to_owned()
        } else if line.contains(|letter: char| letter.is_whitespace() && !letter.is_ascii()) {
            "; type its spaces again, as one of them is a special character".to_owned()
        } else {
            String::new()
        };
        let line = redact(&line.replace(char::is_control, " "));
        let problem = format!("`{line:.100}` is not valid TOML: {}{remedy}", error.message());
        PlanError::new(format!("{}:{number}", self.label), problem)
    }

    fn place<T>(&self, item: &Spanned<T>) -> String {
        format!("{}:{}", self.label, self.line_number(item.span().start))
    }

    fn line_number(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }
}

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && path.extension().is_none() => {
            let remedy = suggest(&path.to_string_lossy(), BUILT_IN.iter().map(|(name, _)| *name));
            Err(format!("there is no such file or built-in pipeline; {remedy}"))
        }
        Err(error) => Err(format!("can't read the pipeline: {error}")),
        Ok(length) if length as u64 > MAX_BYTES => {
            Err(format!("over {} KiB is too large for a pipeline; frames go after --input", MAX_BYTES >> 10))
        }
        Ok(_) => String::from_utf8(bytes).map_err(|_| "this is not UTF-8 text; save it as UTF-8".to_owned()),
    }
}

fn kind_named(key: &str) -> Result<SectionKind, String> {
    SectionKind::ALL.into_iter().find(|section_kind| section_kind.key() == key).ok_or_else(|| {
        let remedy = match (ComponentSchema::find(key), ComponentSchema::owner_of(key)) {
            (Some(component), _) => format!("write {} and then `type = \"{key}\"`", component.section_kind),
            (None, Some(owner)) => format!("move it into the table of `{}`", owner.name),
            (None, None) => suggest(key, SectionKind::ALL.map(SectionKind::key)),
        };
        format!("a pipeline has no table or key `{key}`; {remedy}")
    })
}

fn wrong_header(section_kind: SectionKind) -> String {
    format!("write this as {section_kind}, with its options on the lines below")
}

/// Names are kept to what a variable can spell.
fn name(value: &Value, place: &str) -> Result<String, PlanError> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '_' | '-');
    let name = value.as_str().filter(|name| !name.is_empty() && name.chars().all(is_plain));
    name.map(str::to_ascii_lowercase).ok_or_else(|| {
        PlanError::new(place, format!("`name` must be a string of letters, digits, `_` and `-`, not {value}"))
    })
}
