//! The commands that help to write a pipeline: `skysift init`, `check` and `stages`.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use super::common::{CommandOutcome, PipelineFlags, print};
use crate::pipeline::{COMPONENT_SCHEMAS, ComponentSchema, OptionSchema, StarterPipeline};

/// Write a commented copy of a built-in pipeline, to edit
#[derive(clap::Args)]
pub struct InitCommandFlags {
    /// The pipeline to start from
    #[arg(value_name = "NAME", default_value = "satellites", value_parser = templates())]
    template: StarterPipeline,
    /// The file to write, or - for standard output [default: NAME.toml]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
}

pub fn init(
    InitCommandFlags { template: starter, output, overwrite }: &InitCommandFlags,
) -> Result<CommandOutcome> {
    let path = output.clone().unwrap_or_else(|| format!("{}.toml", starter.name).into());
    let called = as_argument(&path);
    let text = starter.annotated_text(called);
    if path == Path::new("-") {
        print(text.trim_end())?;
    } else {
        write_copy(&path, &text, *overwrite)?;
        print(format_args!(
            "Wrote {}. Edit it, and then:\n\n    skysift run {called} --input frames/ --output results/",
            path.display()
        ))?;
    }
    Ok(CommandOutcome::Done)
}

fn templates() -> impl TypedValueParser<Value = StarterPipeline> {
    let names =
        StarterPipeline::all().map(|starter| PossibleValue::new(starter.name).help(starter.purpose()));
    PossibleValuesParser::new(names)
        .try_map(|name| StarterPipeline::all().find(|starter| starter.name == name).ok_or("no such pipeline"))
}

/// The path, if it can be typed as it is and can't be taken for a flag or a built-in pipeline; or else a placeholder.
fn as_argument(path: &Path) -> &str {
    let is_plain = |letter: char| letter.is_alphanumeric() || "._-/".contains(letter);
    let can_be_typed =
        |text: &&str| text.chars().all(is_plain) && text.contains('.') && !text.starts_with('-');
    path.to_str().filter(can_be_typed).unwrap_or("FILE")
}

fn write_copy(path: &Path, text: &str, overwrite: bool) -> Result<()> {
    let shown = path.display();
    match if overwrite { File::create(path) } else { File::create_new(path) } {
        Err(_) if path.is_dir() => bail!("{shown} is a folder; name a file with --output"),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{shown} exists; name another file with --output, or replace it with --overwrite")
        }
        file => file
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("can't write {shown}")),
    }
}

pub fn check(args: &PipelineFlags) -> Result<CommandOutcome> {
    let pipeline = args.load_for_folders()?;
    let plan = pipeline.options();
    let resolved = toml::to_string(plan)?;
    print(format_args!("# The pipeline {:?} is valid.\n\n{}", plan.name, resolved.trim_end()))?;
    Ok(CommandOutcome::Done)
}

/// List the sources, stages and sinks with their options, units and defaults
#[derive(clap::Args)]
pub struct StagesCommandFlags {
    /// Show only this one
    name: Option<String>,
    /// Print the reference in docs/pipeline.md
    #[arg(long, hide = true)]
    markdown: bool,
}

pub fn stages(args: &StagesCommandFlags) -> Result<CommandOutcome> {
    let components = match &args.name {
        Some(name) => std::slice::from_ref(ComponentSchema::named(name, "skysift stages")?),
        None => &COMPONENT_SCHEMAS[..],
    };
    let describe = if args.markdown { as_markdown } else { as_text };
    print(components.iter().map(describe).collect::<Vec<_>>().join("\n\n"))?;
    Ok(CommandOutcome::Done)
}

fn as_text(component: &ComponentSchema) -> String {
    let ComponentSchema { name, section_kind, fields, .. } = component;
    let mut lines = vec![if section_kind.repeats() {
        format!("{section_kind} {name}")
    } else {
        section_kind.to_string()
    }];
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
    let ComponentSchema { name, section_kind, fields, .. } = component;
    let title = if section_kind.repeats() {
        format!("The `{name}` {}", section_kind.key())
    } else {
        format!("`{section_kind}`")
    };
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
