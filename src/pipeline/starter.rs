//! The starter files of `skysift init`: the shipped pipelines, with every option explained and the unset ones as comments.

use std::mem;

use super::schema::{COMPONENT_SCHEMAS, ComponentSchema, OptionSchema, SectionKind};

/// The name and text of every `pipelines/*.toml`: the built-in ones, and those that need a user's own details.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/pipelines.rs"));
const WIDTH: usize = 110;
const HOW_TO_EDIT: &str =
    "To set an option, remove the `#` right before its name. A value that is shown there is its default.";

/// A file of `pipelines/`. It opens with a paragraph of comment, and each setting has one line.
#[derive(Clone, Copy)]
pub struct StarterPipeline {
    /// Without the extension.
    pub name: &'static str,
    text: &'static str,
}

impl StarterPipeline {
    /// In order of name.
    pub fn all() -> impl Iterator<Item = Self> {
        FILES.iter().map(|&(name, text)| Self { name, text })
    }

    /// The first sentence of its heading.
    pub fn purpose(self) -> String {
        let lines = Vec::from_iter(self.text.lines().map_while(|line| line.strip_prefix("# "))).join(" ");
        lines.split(". ").next().unwrap_or_default().trim_end_matches('.').to_owned()
    }

    /// An annotated pipeline with the same meaning. The commands in its comments name it as `called`.
    pub fn annotated_text(self, called: &str) -> String {
        let command = |pipeline: &str| format!("skysift run {pipeline} ");
        let own_names = [format!("{}.toml", self.name), self.name.to_owned()];
        own_names.iter().fold(annotated(self.text), |text, own| text.replace(&command(own), &command(called)))
    }
}

fn annotated(text: &str) -> String {
    let (heading, rest) = text.split_once("\n\n").unwrap_or(("#", text));
    let mut paragraphs = vec![format!("{heading}\n#\n{}", comment(HOW_TO_EDIT))];
    let tables = tables(rest);
    for table in &tables {
        let component = COMPONENT_SCHEMAS.iter().find(|component| table.is(component));
        paragraphs.extend(component.map(|component| table.annotated(component)));
    }
    for section_kind in SectionKind::ALL {
        let absent =
            section_kind.schemas().filter(|component| !tables.iter().any(|table| table.is(component)));
        if section_kind.repeats() {
            paragraphs.extend(list_absent_types(section_kind, absent));
        } else {
            paragraphs.extend(absent.map(|component| StarterTable::empty(component).annotated(component)));
        }
    }
    paragraphs.join("\n\n") + "\n"
}

/// The text of one table. Each part includes the comments right above it.
#[derive(Default)]
struct StarterTable {
    header: String,
    /// Each with its key.
    settings: Vec<(String, String)>,
    /// Comments that have nothing right below them.
    remarks: Vec<String>,
}

fn tables(text: &str) -> Vec<StarterTable> {
    let (mut tables, mut comments) = (Vec::<StarterTable>::new(), String::new());
    for line in text.lines().chain([""]) {
        if line.starts_with('#') {
            comments.extend([line, "\n"]);
        } else if line.starts_with('[') {
            let header = mem::take(&mut comments) + line;
            tables.push(StarterTable { header, ..StarterTable::default() });
        } else if let Some(table) = tables.last_mut() {
            let part = mem::take(&mut comments) + line;
            match line.split_once('=') {
                Some((key, _)) => table.settings.push((key.trim().to_owned(), part)),
                None => table.remarks.extend(part.lines().map(str::to_owned)),
            }
        }
    }
    tables
}

impl StarterTable {
    fn empty(ComponentSchema { about, section_kind, .. }: &ComponentSchema) -> Self {
        Self { header: format!("{}\n{section_kind}", comment(about)), ..Self::default() }
    }

    fn setting(&self, key: &str) -> Option<&str> {
        self.settings.iter().find_map(|(own, text)| (own == key).then_some(text.as_str()))
    }

    fn is(&self, ComponentSchema { section_kind, name, .. }: &ComponentSchema) -> bool {
        self.header.ends_with(&section_kind.to_string())
            && self.setting("type").is_none_or(|text| text.contains(&format!("\"{name}\"")))
    }

    fn annotated(&self, component: &ComponentSchema) -> String {
        let head = [Some(self.header.as_str()), self.setting("type"), self.setting("name")];
        let head = head.into_iter().flatten().chain(self.remarks.iter().map(String::as_str));
        let option = |field: &OptionSchema| {
            let unset = format!("#{} = {}", field.key, field.default.as_deref().unwrap_or_default());
            format!("\n\n{}\n{}", explanation(field), self.setting(&field.key).unwrap_or(unset.trim_end()))
        };
        Vec::from_iter(head).join("\n") + &String::from_iter(component.fields.iter().map(option))
    }
}

fn explanation(OptionSchema { about, rule, .. }: &OptionSchema) -> String {
    let mut lines = vec![comment(about), comment(&format!("Takes {rule}."))];
    let explained = rule.choices().filter(|choice| !choice.about.is_empty());
    lines.extend(explained.map(|choice| comment(&format!("- {}: {}", choice.word, choice.about))));
    lines.join("\n")
}

/// Names the stages or sinks that could be added.
fn list_absent_types<'a>(
    section_kind: SectionKind,
    absent: impl Iterator<Item = &'a ComponentSchema>,
) -> Option<String> {
    let names = Vec::from_iter(absent.map(|component| component.name.as_str())).join(", ");
    let text = format!("Types of {section_kind} to add, each described by `skysift stages TYPE`: {names}.");
    (!names.is_empty()).then(|| comment(&text))
}

/// `text` as lines of comment.
fn comment(text: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < WIDTH => line.extend([" ", word]),
            _ => lines.push(format!("# {word}")),
        }
    }
    lines.join("\n")
}
