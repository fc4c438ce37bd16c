//! `skysift run`.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use tracing::warn;

use super::common::{CommandOutcome, DeviceArgs, PipelineArgs, print};
use super::logging::RunProgressBar;
use super::signals;
use crate::engine::{EngineEvent, StopMode};
use crate::runner::{RunObserver, Runner};
use crate::sinks::LockedOutput;
use crate::sources::InputFiles;

/// Process one sequence: a folder, a glob, a multi-frame file or a video
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pipeline: PipelineArgs,
    /// The frames; overrides the pipeline's source.path
    #[arg(long, short, value_name = "PATH")]
    input: Option<PathBuf>,
    /// The folder for the results; overrides the pipeline's output.path
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Replace an earlier run in that folder; only files that skysift wrote are removed
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    device: DeviceArgs,
    /// What the shell makes of a glob without quotes; refused with that remedy.
    #[arg(hide = true, value_name = "FILE", value_parser = refuse_stray)]
    stray: Vec<Infallible>,
}

fn refuse_stray(_: &str) -> Result<Infallible, &'static str> {
    Err("name the frames with one --input, and put a glob in quotes: --input 'night/*.fits'")
}

pub fn run(args: &Args) -> Result<CommandOutcome> {
    args.device.start_threads()?;
    let blueprint = args.pipeline.blueprint()?;
    let outline = blueprint.outline();
    let (input, folder) = (outline.input(args.input.as_deref())?, outline.output(args.output.as_deref())?);
    let files = InputFiles::list(input, &outline.source)?;
    let plan = blueprint.plan_for(files.folder())?;
    plan.admit(&files)?;
    let device = args.device.open()?;
    let stop = signals::stop_flag()?;
    let contents = plan.contents(&device.to_string())?;
    let runner = Runner::for_run(
        &plan,
        &device,
        LockedOutput::for_run(folder, &contents, files.paths(), args.overwrite)?,
    )?;

    let bookmark = &runner.progress().bookmark;
    let mut feed = files.feed(device.pool(), device.readers(), bookmark);
    let onlooker = CliObserver {
        stop: &stop,
        progress: RunProgressBar::start(bookmark.frames(), files.expected_frames()),
    };
    let ended = runner.run(&mut feed, &onlooker);
    drop(onlooker);

    let summary = ended?.finish()?;
    if let Some(reason) = summary.why_nothing_was_processed() {
        warn!("no frame could be processed: {reason}");
    }
    print(&summary)?;
    Ok(CommandOutcome::of(summary.interrupted, summary.skipped_input()))
}

/// The person at the terminal, who watches the progress and may lose patience.
struct CliObserver<'a> {
    stop: &'a AtomicBool,
    progress: RunProgressBar,
}

impl RunObserver for CliObserver<'_> {
    fn stop(&self) -> Option<StopMode> {
        self.stop.load(Ordering::Relaxed).then_some(StopMode::Pause)
    }

    fn sees(&self, event: &EngineEvent) {
        match event {
            EngineEvent::Frame(_) => self.progress.frame(),
            EngineEvent::Track(track) => self.progress.tracks(track.id),
            EngineEvent::Idle | EngineEvent::Snapshot(_) => {}
        }
    }
}
