//! `skysift run`.

use std::convert::Infallible;
use std::path::PathBuf;

use anyhow::Result;
use tracing::warn;

use super::common::{CommandOutcome, DeviceFlags, PipelineFlags, print};
use super::logging::RunProgressBar;
use super::signals;
use crate::engine::{Engine, EngineEvent, RunOutcome};
use crate::runner::{RunObserver, RunOptions, Runner};
use crate::sources::InputFiles;
use crate::store::LockedOutput;

/// Process one sequence: a folder, a glob, a multi-frame file or a video
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pipeline: PipelineFlags,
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
    device: DeviceFlags,
    /// What the shell makes of a glob without quotes; refused with that remedy.
    #[arg(hide = true, value_name = "FILE", value_parser = refuse_extra_file)]
    extra_files: Vec<Infallible>,
}

fn refuse_extra_file(_: &str) -> Result<Infallible, &'static str> {
    Err("name the frames with one --input, and put a glob in quotes: --input 'night/*.fits'")
}

pub fn run(args: &Args) -> Result<CommandOutcome> {
    args.device.start_threads()?;
    let pipeline = args.pipeline.load_for_folders()?;
    let options = pipeline.options();
    let (input, folder) = (options.input(args.input.as_deref())?, options.output(args.output.as_deref())?);
    let files = InputFiles::list(input, &options.source)?;
    let plan = pipeline.plan_for(files.folder())?;
    let device = args.device.open()?;
    plan.ensure_runs_on(&device)?;
    let engine = Engine::new(&plan, &device);
    plan.check_input(&files, |shape| engine.ensure_fits_somewhere(shape))?;
    let stop = signals::stop_flag()?;
    let spec = plan.output_spec(&device.to_string())?;
    let locked = LockedOutput::for_run(folder, &spec, files.paths(), args.overwrite)?;
    let runner = Runner::for_run(&plan, &device, locked, &files, None)?;

    let bookmark = &runner.progress().bookmark;
    let mut feed = files.feed(device.pool(), device.readers(), bookmark);
    let progress = RunProgressBar::start(bookmark.frames(), files.expected_frames());
    let ended = runner.run(&mut feed, &*stop, &progress, RunOptions::default());
    drop(progress);

    let (RunOutcome { summary, .. }, output) = ended?;
    output.finish(&summary)?;
    if let Some(reason) = summary.why_nothing_was_processed() {
        warn!("no frame could be processed: {reason}");
    }
    print(&summary)?;
    Ok(CommandOutcome::of(summary.interrupted, summary.has_unreadable_frames()))
}

impl RunObserver for RunProgressBar {
    fn on_event(&self, event: &EngineEvent) {
        match event {
            EngineEvent::Frame(_) => self.frame(),
            EngineEvent::Track(track) => self.tracks(track.id),
            EngineEvent::Rejection(_)
            | EngineEvent::Survey(_)
            | EngineEvent::Idle
            | EngineEvent::Progress(_)
            | EngineEvent::Snapshot(_) => {}
        }
    }
}
