//! What values an option takes, read from its JSON schema.

use std::fmt;

use serde_json::Value as Json;
use toml::Value;

use super::error::suggest;

/// One form that an option's value may have. Most options have just one.
#[derive(Clone, Debug)]
enum OptionValueForm {
    Boolean,
    Integer(OptionBounds),
    Number(OptionBounds),
    Text,
    Path,
    Word(OptionChoice),
    List,
    Table,
}

/// One of the words that an option takes.
#[derive(Clone, Debug)]
pub struct OptionChoice {
    /// As it is written in a file.
    pub word: String,
    /// What it does; may be empty.
    pub about: String,
}

/// The values that an option takes. Displays as a phrase, such as "a whole number from 2 to 64".
#[derive(Clone, Debug)]
pub struct OptionRule {
    forms: Vec<OptionValueForm>,
}

impl OptionRule {
    /// An option is a path if it is called `path` or has `#[schemars(extend("format" = "path"))]`.
    pub(super) fn from_schema(key: &str, schema: &Json) -> Self {
        let is_path = key == "path" || schema["format"] == "path";
        Self { forms: if is_path { vec![OptionValueForm::Path] } else { forms(schema) } }
    }

    /// The words that it takes, if any.
    pub fn choices(&self) -> impl Iterator<Item = &OptionChoice> {
        self.forms.iter().filter_map(|form| match form {
            OptionValueForm::Word(choice) => Some(choice),
            _ => None,
        })
    }

    pub(super) fn is_path(&self) -> bool {
        matches!(self.forms[..], [OptionValueForm::Path])
    }

    /// Reads a value from the command line or the environment, where text needs no quotes.
    pub(super) fn read(&self, text: &str) -> Value {
        let bare = Value::from(text);
        // Rust's number syntax covers what TOML's leaves out, such as `.5` and `030`.
        let number = || text.parse().map(Value::Integer).or_else(|_| text.parse().map(Value::Float)).ok();
        match text.parse::<Value>().ok().or_else(number) {
            Some(typed) if self.has_type_of(&typed) || !self.admits(&bare) => typed,
            _ => bare,
        }
    }

    /// Says what is wrong with `value`, in words that follow the option's name.
    pub(super) fn check(&self, value: &Value) -> Result<(), String> {
        if self.admits(value) {
            return Ok(());
        }
        let remedy = match value.as_str() {
            Some(text) if self.admits(&self.read(text)) => "; remove the quotes".to_owned(),
            Some(text) if self.choices().next().is_some() => {
                format!("; {}", suggest(text, self.choices().map(|choice| choice.word.as_str())))
            }
            _ => String::new(),
        };
        Err(format!("must be {self}, not {value}{remedy}"))
    }

    fn has_type_of(&self, value: &Value) -> bool {
        self.forms.iter().any(|form| form.has_type_of(value))
    }

    fn admits(&self, value: &Value) -> bool {
        self.forms.iter().any(|form| form.admits(value))
    }
}

impl fmt::Display for OptionRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Vec::from_iter(self.forms.iter().map(OptionValueForm::to_string)).as_slice() {
            [first @ .., last] if !first.is_empty() => write!(formatter, "{} or {last}", first.join(", ")),
            only => write!(formatter, "{}", only.concat()),
        }
    }
}

/// A schema's doc comment, on one line.
pub(super) fn description(schema: &Json) -> String {
    schema["description"].as_str().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

fn forms(schema: &Json) -> Vec<OptionValueForm> {
    let word = |word: &str, about| OptionValueForm::Word(OptionChoice { word: word.to_owned(), about });
    if let Some(branches) = schema["oneOf"].as_array().or(schema["anyOf"].as_array()) {
        return branches.iter().flat_map(forms).collect();
    }
    if let Some(constant) = schema["const"].as_str() {
        return vec![word(constant, description(schema))];
    }
    if let Some(words) = schema["enum"].as_array() {
        return words.iter().filter_map(Json::as_str).map(|text| word(text, String::new())).collect();
    }
    let bounds = OptionBounds { min: schema["minimum"].as_f64(), max: schema["maximum"].as_f64() };
    let types = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let form = |name: &Json| match name.as_str()? {
        "boolean" => Some(OptionValueForm::Boolean),
        "integer" => Some(OptionValueForm::Integer(bounds)),
        "number" => Some(OptionValueForm::Number(bounds)),
        "string" => Some(OptionValueForm::Text),
        "array" => Some(OptionValueForm::List),
        "object" => Some(OptionValueForm::Table),
        _ => None,
    };
    types.iter().filter_map(form).collect()
}

impl OptionValueForm {
    fn has_type_of(&self, value: &Value) -> bool {
        match self {
            Self::Boolean => value.is_bool(),
            Self::Integer(_) => value.is_integer(),
            Self::Number(_) => value.is_integer() || value.is_float(),
            Self::Text | Self::Path | Self::Word(_) => value.is_str(),
            Self::List => value.is_array(),
            Self::Table => value.is_table(),
        }
    }

    fn admits(&self, value: &Value) -> bool {
        match (self, value) {
            (Self::Integer(bounds) | Self::Number(bounds), Value::Integer(number)) => {
                bounds.contain(*number as f64)
            }
            (Self::Number(bounds), Value::Float(number)) => bounds.contain(*number),
            (Self::Word(choice), Value::String(text)) => choice.word == *text,
            (Self::Path, Value::String(text)) => !text.is_empty(),
            _ => self.has_type_of(value),
        }
    }
}

impl fmt::Display for OptionValueForm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Boolean => write!(formatter, "true or false"),
            Self::Integer(bounds) => write!(formatter, "a whole number{bounds}"),
            Self::Number(bounds) => write!(formatter, "a number{bounds}"),
            Self::Text => write!(formatter, "a string"),
            Self::Path => write!(formatter, "a path"),
            Self::Word(choice) => write!(formatter, "\"{}\"", choice.word),
            Self::List => write!(formatter, "a list"),
            Self::Table => write!(formatter, "a table"),
        }
    }
}

/// Inclusive limits.
#[derive(Clone, Copy, Debug)]
struct OptionBounds {
    min: Option<f64>,
    max: Option<f64>,
}

impl OptionBounds {
    /// Never true of NaN or infinity.
    fn contain(self, number: f64) -> bool {
        (self.min.unwrap_or(f64::MIN)..=self.max.unwrap_or(f64::MAX)).contains(&number)
    }
}

impl fmt::Display for OptionBounds {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // `Debug` switches to an exponent for very small and very large numbers.
        let short = |limit: f64| format!("{limit:?}").trim_end_matches(".0").to_owned();
        match (self.min.map(short), self.max.map(short)) {
            (Some(min), Some(max)) => write!(formatter, " from {min} to {max}"),
            (Some(min), None) => write!(formatter, " of at least {min}"),
            (None, Some(max)) => write!(formatter, " of at most {max}"),
            (None, None) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn bare_text_is_read_by_the_options_type() {
        let path = OptionRule::from_schema("path", &json!({ "type": ["string", "null"] }));
        assert_eq!(path.read("2026-03-01"), Value::from("2026-03-01"));
        assert_eq!(path.read("007"), Value::from("007"));

        let either = OptionRule::from_schema(
            "speed",
            &json!({ "anyOf": [{ "type": "number" }, { "type": "string" }] }),
        );
        assert_eq!(either.read(".5"), Value::from(0.5));
        assert_eq!(either.read("3 px/s"), Value::from("3 px/s"));
        assert_eq!(either.read("'3 px/s'"), Value::from("3 px/s"));
    }

    #[test]
    fn limits_are_inclusive_and_no_number_may_be_infinite() {
        let rule = OptionRule::from_schema("gain", &json!({ "type": "number", "minimum": 1e-9 }));
        assert_eq!(rule.check(&Value::from(1e-9)), Ok(()));
        assert_eq!(rule.check(&Value::from(0)), Err("must be a number of at least 1e-9, not 0".to_owned()));
        assert!(rule.check(&Value::from(f64::INFINITY)).is_err());
    }
}
