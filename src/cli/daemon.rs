//! `skysift daemon`.

use std::path::PathBuf;

use anyhow::Result;

use super::common::{CommandOutcome, DeviceFlags, PipelineFlags, print};
use super::signals;
use crate::core::summary::RunSummary;
use crate::daemon::{self, DaemonOptions};
use crate::http::ListenAddress;
use crate::pipeline::Plan;

/// Follow a folder or a stream until stopped; SIGHUP reloads the pipeline
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pipeline: PipelineFlags,
    /// The folder, glob or stream to follow; overrides the pipeline's source.path
    #[arg(long, short, value_name = "PATH_OR_URL")]
    input: Option<PathBuf>,
    /// The folder for the results, whose contents are carried on; overrides the pipeline's output.path
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Serve a live page, a health check and metrics; a bare port means this machine only
    #[arg(long, value_name = "ADDR")]
    listen: Option<ListenAddress>,
    /// On loopback, also answer to this host name, under which a proxy serves the page; may be repeated
    #[arg(long, value_name = "NAME", requires = "listen")]
    allow_host: Vec<String>,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(args: &Args) -> Result<CommandOutcome> {
    let (stop, reload) = (signals::stop_flag()?, signals::reload_flag()?);
    args.device.start_threads()?;
    let (plan, device) = (args.pipeline.load()?, args.device.open()?);
    let checked = |plan: Plan| plan.ensure_runs_on(&device).map(|()| plan);
    let options = DaemonOptions {
        load: &|| args.pipeline.load().and_then(checked),
        input: args.input.as_deref(),
        output: args.output.as_deref(),
        listen: args.listen.clone().map(|listen| listen.allowing(&args.allow_host)),
        stop,
        reload,
    };
    if let Some(summary) = daemon::run(checked(plan)?, &device, options)? {
        // Being stopped is how a daemon ends.
        print(RunSummary { interrupted: false, ..summary })?;
    }
    Ok(CommandOutcome::Done)
}
