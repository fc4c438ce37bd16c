//! Everything a pipeline can name, read from the schemas of the `Config` types.
//!
//! Validation, suggestions, `skysift stages` and the reference in the docs all come from here, so a
//! field with a doc comment and a range is all that a new option needs.

use std::fmt;
use std::sync::LazyLock;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::error::{PlanError, suggest};
use super::rule::{OptionRule, description};
use super::settings::{DaemonConfig, OutputConfig};
use crate::{sinks, sky, sources, stages};

/// The source, every stage, every sink, the sky, the output and the daemon, in that order.
pub static COMPONENT_SCHEMAS: LazyLock<Vec<ComponentSchema>> = LazyLock::new(|| {
    [
        schemas::<sources::Config>(SectionKind::Source),
        schemas::<stages::Config>(SectionKind::Stage),
        schemas::<sinks::Config>(SectionKind::Sink),
        schemas::<sky::Config>(SectionKind::Sky),
        schemas::<OutputConfig>(SectionKind::Output),
        schemas::<DaemonConfig>(SectionKind::Daemon),
    ]
    .concat()
});

/// The kinds of table in a pipeline file. Displays as the table's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SectionKind {
    Source,
    Stage,
    Sink,
    Sky,
    Output,
    Daemon,
}

impl SectionKind {
    pub(super) const ALL: [Self; 6] =
        [Self::Source, Self::Stage, Self::Sink, Self::Sky, Self::Output, Self::Daemon];

    /// The table's name.
    pub fn key(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Stage => "stage",
            Self::Sink => "sink",
            Self::Sky => "sky",
            Self::Output => "output",
            Self::Daemon => "daemon",
        }
    }

    /// Whether a file may have several, each with a `type`.
    pub fn repeats(self) -> bool {
        matches!(self, Self::Stage | Self::Sink)
    }

    pub(super) fn schemas(self) -> impl Iterator<Item = &'static ComponentSchema> {
        COMPONENT_SCHEMAS.iter().filter(move |component| component.section_kind == self)
    }
}

impl fmt::Display for SectionKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, close) = if self.repeats() { ("[[", "]]") } else { ("[", "]") };
        write!(formatter, "{open}{}{close}", self.key())
    }
}

/// The schema of one table of a pipeline file: the source, the output, or a type of stage or sink.
#[derive(Clone, Debug)]
pub struct ComponentSchema {
    /// The kind of table that it is written in.
    pub section_kind: SectionKind,
    /// Its `type`, or the name of its table.
    pub name: String,
    /// What it does.
    pub about: String,
    /// A stage that must come earlier.
    pub needs: Option<String>,
    /// Whether a pipeline may have this stage more than once.
    pub repeats: bool,
    /// Its options.
    pub fields: Vec<OptionSchema>,
    /// Tries to build its `Config`, which checks the strings, lists and tables that rules can't.
    pub(super) try_build: fn(Json) -> serde_json::Result<()>,
}

/// The schema of one option.
#[derive(Clone, Debug)]
pub struct OptionSchema {
    /// As it is written in a file.
    pub key: String,
    /// What it means, with its unit.
    pub about: String,
    /// What it takes.
    pub rule: OptionRule,
    /// As it would be written in a file.
    pub default: Option<String>,
}

impl ComponentSchema {
    /// Looks up a name that a user typed at `place`.
    pub fn named(name: &str, place: &str) -> Result<&'static Self, PlanError> {
        Self::find(name).ok_or_else(|| {
            let remedy = suggest(name, COMPONENT_SCHEMAS.iter().map(|component| component.name.as_str()));
            PlanError::new(place, format!("there is no stage or sink `{name}`; {remedy}"))
        })
    }

    pub(super) fn find(name: &str) -> Option<&'static Self> {
        COMPONENT_SCHEMAS.iter().find(|component| component.name == name)
    }

    pub(super) fn field(&self, key: &str) -> Result<&OptionSchema, String> {
        self.fields.iter().find(|field| field.key == key).ok_or_else(|| {
            let remedy = match Self::owner_of(key) {
                Some(owner) => format!("it belongs to `{}`", owner.name),
                None => suggest(key, self.fields.iter().map(|field| field.key.as_str())),
            };
            format!("`{}` has no option `{key}`; {remedy}", self.name)
        })
    }

    /// The first component that has an option `key`.
    pub(super) fn owner_of(key: &str) -> Option<&'static Self> {
        COMPONENT_SCHEMAS.iter().find(|component| component.fields.iter().any(|field| field.key == key))
    }
}

/// One component for a struct, or one for each variant of an enum that is tagged with `type`.
fn schemas<T: JsonSchema + DeserializeOwned>(section_kind: SectionKind) -> Vec<ComponentSchema> {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    let root = settings.into_generator().into_root_schema_for::<T>().to_value();
    let variants = root["oneOf"].as_array().map_or(std::slice::from_ref(&root), Vec::as_slice);
    let component = |schema: &Json| ComponentSchema {
        section_kind,
        name: schema["properties"]["type"]["const"].as_str().unwrap_or(section_kind.key()).to_owned(),
        about: description(schema),
        needs: schema["needs"].as_str().map(str::to_owned),
        repeats: schema["repeats"] == true,
        fields: fields(schema),
        try_build: |options| T::deserialize(options).map(drop),
    };
    variants.iter().map(component).collect()
}

fn fields(schema: &Json) -> Vec<OptionSchema> {
    let field = |(key, schema): (&String, &Json)| OptionSchema {
        key: key.clone(),
        about: description(schema),
        rule: OptionRule::from_schema(key, schema),
        default: toml::Value::try_from(&schema["default"]).ok().map(|value| value.to_string()),
    };
    let properties = schema["properties"].as_object().into_iter().flatten();
    properties.filter(|(key, _)| *key != "type").map(field).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everything_is_described_and_every_default_is_within_its_range() {
        for component in COMPONENT_SCHEMAS.iter() {
            assert_ne!(component.about, "", "{} has no doc comment", component.name);
            assert!(component.needs.as_deref().is_none_or(|name| ComponentSchema::find(name).is_some()));
            for OptionSchema { key, about, rule, default } in &component.fields {
                assert_ne!(about, "", "{key} has no doc comment");
                assert_ne!(rule.to_string(), "", "{key} has a schema that can't be read");
                if let Some(default) = default {
                    assert_eq!(rule.check(&default.parse().unwrap()), Ok(()), "{key}");
                }
            }
        }
    }
}
