//! A pipeline to edit: a built-in one, with every option explained and those that it leaves out as comments.

use std::mem;

use super::catalog::{CATALOG, Component, Field, Role};

const WIDTH: usize = 110;
const HOW_TO_EDIT: &str =
    "To set an option, remove the `#` right before its name. The value shown is its default.";

/// The `text` of a built-in pipeline, made into a file that means the same.
pub fn template(text: &str) -> String {
    let (heading, rest) = text.split_once("\n\n").unwrap_or(("#", text));
    let mut paragraphs = vec![format!("{heading}\n#\n{}", comment(HOW_TO_EDIT))];
    let tables = tables(rest);
    for table in &tables {
        paragraphs.extend(
            CATALOG
                .iter()
                .filter(|component| table.is(component))
                .map(|component| table.annotated(component)),
        );
    }
    for role in Role::ALL {
        let absent = role.components().filter(|component| !tables.iter().any(|table| table.is(component)));
        if role.repeats() {
            paragraphs.extend(others(role, absent));
        } else {
            paragraphs.extend(absent.map(|component| Table::empty(component).annotated(component)));
        }
    }
    paragraphs.join("\n\n") + "\n"
}

/// The text of one table. Each part includes the comments above it.
struct Table {
    header: String,
    /// Each with its key.
    settings: Vec<(String, String)>,
}

fn tables(text: &str) -> Vec<Table> {
    let (mut tables, mut part) = (Vec::<Table>::new(), Vec::new());
    for line in text.lines().filter(|line| !line.is_empty()) {
        part.push(line);
        if line.starts_with('[') {
            tables.push(Table { header: mem::take(&mut part).join("\n"), settings: Vec::new() });
        } else if let Some((table, (key, _))) = tables.last_mut().zip(line.split_once(" = "))
            && !key.starts_with('#')
        {
            table.settings.push((key.to_owned(), mem::take(&mut part).join("\n")));
        }
    }
    tables
}

impl Table {
    fn empty(Component { about, role, .. }: &Component) -> Self {
        Self { header: format!("{}\n{role}", comment(about)), settings: Vec::new() }
    }

    fn setting(&self, key: &str) -> Option<&str> {
        self.settings.iter().find_map(|(own, text)| (own == key).then_some(text.as_str()))
    }

    fn is(&self, Component { role, name, .. }: &Component) -> bool {
        self.header.ends_with(&role.to_string())
            && self.setting("type").is_none_or(|text| text.contains(&format!("\"{name}\"")))
    }

    fn annotated(&self, component: &Component) -> String {
        let head = [Some(self.header.as_str()), self.setting("type"), self.setting("name")];
        let option = |field: &Field| {
            let unset = format!("#{} = {}", field.key, field.default.as_deref().unwrap_or_default());
            format!("\n\n{}\n{}", explanation(field), self.setting(&field.key).unwrap_or(unset.trim_end()))
        };
        Vec::from_iter(head.into_iter().flatten()).join("\n")
            + &String::from_iter(component.fields.iter().map(option))
    }
}

fn explanation(Field { about, rule, .. }: &Field) -> String {
    let mut lines = vec![comment(about), comment(&format!("Takes {rule}."))];
    let explained = rule.choices().filter(|choice| !choice.about.is_empty());
    lines.extend(explained.map(|choice| comment(&format!("- {}: {}", choice.word, choice.about))));
    lines.join("\n")
}

/// Names the stages or sinks that could be added.
fn others<'a>(role: Role, absent: impl Iterator<Item = &'a Component>) -> Option<String> {
    let names = Vec::from_iter(absent.map(|component| component.name.as_str())).join(", ");
    let text = format!("Types of {role} to add, each described by `skysift stages TYPE`: {names}.");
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
