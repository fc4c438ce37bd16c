//! `skysift check`.

use anyhow::Result;

use super::{CommandOutcome, PipelineArgs, print};

/// Validate a pipeline without reading frames, and print it with every option filled in
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pipeline: PipelineArgs,
}

pub fn run(args: &Args) -> Result<CommandOutcome> {
    let blueprint = args.pipeline.blueprint()?;
    let plan = blueprint.outline();
    let resolved = toml::to_string(plan)?;
    print(format_args!("# The pipeline {:?} is valid.\n\n{}", plan.name, resolved.trim_end()))?;
    Ok(CommandOutcome::Done)
}
