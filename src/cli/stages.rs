//! `skysift stages`.

use anyhow::Result;

use super::{CommandOutcome, print};
use crate::pipeline::{CATALOG, ComponentSchema, OptionSchema};

/// List the sources, stages and sinks with their options, units and defaults
#[derive(clap::Args)]
pub struct Args {
    /// Show only this one
    name: Option<String>,
    /// Print the reference in docs/pipeline.md
    #[arg(long, hide = true)]
    markdown: bool,
}

pub fn run(args: &Args) -> Result<CommandOutcome> {
    let components = match &args.name {
        Some(name) => std::slice::from_ref(ComponentSchema::named(name, "skysift stages")?),
        None => &CATALOG[..],
    };
    let describe = if args.markdown { as_markdown } else { as_text };
    print(components.iter().map(describe).collect::<Vec<_>>().join("\n\n"))?;
    Ok(CommandOutcome::Done)
}

fn as_text(component: &ComponentSchema) -> String {
    let ComponentSchema { name, role, fields, .. } = component;
    let mut lines = vec![if role.repeats() { format!("{role} {name}") } else { role.to_string() }];
    lines.push(format!("  {}", about(component)));
    for OptionSchema { key, about, rule, default } in fields {
        let default = default.as_deref().unwrap_or("none");
        lines.push(format!("\n  {key}: {rule} (default: {default})"));
        lines.push(format!("      {about}"));
        let explained = rule.choices().filter(|choice| !choice.about.is_empty());
        lines.extend(explained.map(|choice| format!("      - {}: {}", choice.word, choice.about)));
    }
    lines.join("\n")
}

fn as_markdown(component: &ComponentSchema) -> String {
    let ComponentSchema { name, role, fields, .. } = component;
    let title = if role.repeats() { format!("The `{name}` {}", role.key()) } else { format!("`{role}`") };
    let mut lines = vec![format!("### {title}\n\n{}\n", about(component))];
    lines.push("| Option | Takes | Default | Meaning |\n|---|---|---|---|".to_owned());
    for OptionSchema { key, about, rule, default } in fields {
        let default = default.as_ref().map_or("none".to_owned(), |default| format!("`{default}`"));
        let explained = rule.choices().filter(|choice| !choice.about.is_empty());
        let choices: String =
            explained.map(|choice| format!("<br>`{}`: {}", choice.word, choice.about)).collect();
        lines.push(format!("| `{key}` | {rule} | {default} | {about}{choices} |"));
    }
    lines.join("\n")
}

fn about(component: &ComponentSchema) -> String {
    match &component.needs {
        Some(needed) => format!("{} Needs `{needed}` before it.", component.about),
        None if component.repeats => format!("{} May appear more than once.", component.about),
        None => component.about.clone(),
    }
}
