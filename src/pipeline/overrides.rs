//! Settings from the environment and from `--set`.

use config::{Environment, Source};

use super::catalog::ComponentSchema;
use super::error::{PlanError, suggest};
use super::section::PipelineSection;

const PREFIX: &str = "SKYSIFT";

/// Applies every `SKYSIFT_TYPE__KEY`.
pub fn apply_environment(sections: &mut [PipelineSection]) -> Result<(), PlanError> {
    let environment =
        Environment::with_prefix(PREFIX).prefix_separator("_").separator("__").ignore_empty(true);
    let variables = environment.collect().map_err(|error| PlanError::new("the environment", error))?;
    let mut variables = Vec::from_iter(variables);
    variables.sort_by(|(a, _), (b, _)| a.cmp(b));
    for (path, value) in variables {
        let Some((target, key)) = path.split_once('.') else { continue };
        let place = format!("{PREFIX}_{}", path.replace('.', "__").to_uppercase());
        let text = value.to_string();
        match ComponentSchema::find(target) {
            // One environment serves many pipelines, so a stage that this one lacks is only checked.
            Some(component) if !sections.iter().any(|section| answers_to(section, target)) => {
                PipelineSection::new(component, place.clone()).set_text(key, &text, &place)?;
            }
            _ => find(sections, target, &place)?.set_text(key, &text, &place)?,
        }
    }
    Ok(())
}

/// Puts `calibrate` at the top if a flag sets one of its options, so that any pipeline can be given a dark.
pub fn add_calibration(sections: &mut Vec<PipelineSection>, flags: &[String]) {
    let flag = flags.iter().find(|flag| flag.trim_start().to_ascii_lowercase().starts_with("calibrate."));
    if let Some((flag, component)) = flag.zip(ComponentSchema::find("calibrate"))
        && !sections.iter().any(|section| answers_to(section, &component.name))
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
    let found: Vec<usize> =
        (0..sections.len()).filter(|&index| answers_to(&sections[index], target)).collect();
    let problem = match found[..] {
        [index] => return Ok(&mut sections[index]),
        [] => {
            format!("this pipeline has no `{target}`; {}", suggest(target, sections.iter().flat_map(names)))
        }
        _ => format!("this pipeline has more than one `{target}`; give each a `name`, and use that"),
    };
    Err(PlanError::new(place, problem))
}

fn answers_to(section: &PipelineSection, target: &str) -> bool {
    names(section).any(|name| name == target)
}

fn names(section: &PipelineSection) -> impl Iterator<Item = &str> {
    section.name.as_deref().into_iter().chain([section.component.name.as_str()])
}
