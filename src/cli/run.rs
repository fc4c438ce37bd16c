//! `skysift run`.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use tracing::{info, warn};

use super::logging::Progress;
use super::{DeviceArgs, Outcome, PipelineArgs, print};
use crate::backend::Device;
use crate::engine::{Driver, Engine, Event, Start, Stop};
use crate::pipeline::PlanError;
use crate::sinks::Output;
use crate::sources::{Bookmark, Files};

/// More readers than this gain nothing, and each holds a few frames.
const MOST_READERS: usize = 12;

static STOP: AtomicBool = AtomicBool::new(false);

struct CtrlC;

impl Driver for CtrlC {
    fn stop(&self) -> Option<Stop> {
        STOP.load(Ordering::Relaxed).then_some(Stop::Pause)
    }
}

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

pub fn run(args: &Args) -> Result<Outcome> {
    args.device.start_threads()?;
    let plan = args.pipeline.load()?;
    let missing = |flag: &str, table: &str| {
        PlanError::new(
            &plan.name,
            format!("there is no {flag}; pass --{flag}, or set `path` under [{table}]"),
        )
    };
    let input =
        args.input.as_ref().or(plan.source.path.as_ref()).ok_or_else(|| missing("input", "source"))?;
    let folder = args.output.as_ref().or(plan.output.as_ref()).ok_or_else(|| missing("output", "output"))?;
    let files = Files::list(input, &plan.source)?;
    plan.admit(&files)?;
    let device = args.device.open()?;
    stop_on_ctrl_c()?;
    let mut output =
        Output::create(folder, &plan.contents(&device.to_string())?, files.paths(), args.overwrite)?;

    let mut feed = files.feed(device.pool(), readers(&device), &Bookmark::default());
    let mut progress = Progress::start(files.expected_frames());
    let engine = Engine { images: output.wants_images(), ..Engine::new(&plan, &device) };
    let report = engine.drive(&mut feed, &CtrlC, Start::default(), |event| match event {
        Event::Frame(record) => {
            progress.frame();
            output.frame(record)
        }
        Event::Track(track) => {
            progress.tracks(track.id);
            output.track(&track)
        }
        Event::Idle | Event::Snapshot(_) => Ok(()),
    });
    drop(progress);

    let (mut summary, interrupted) = (report?.summary, CtrlC.stop().is_some());
    summary.interrupted = interrupted;
    output.finish(&summary)?;
    if let Some(reason) = summary.why_nothing_was_processed() {
        warn!("no frame could be processed: {reason}");
    }
    print(&summary)?;
    Ok(match (interrupted, summary.skipped_input()) {
        (true, _) => Outcome::Interrupted,
        (false, true) => Outcome::Skipped,
        (false, false) => Outcome::Done,
    })
}

/// A GPU needs many readers to keep it fed; the CPU needs its cores for the stages.
fn readers(device: &Device) -> usize {
    let cores = rayon::current_num_threads();
    match device {
        Device::Cpu => cores / 4,
        Device::Cuda(_) => cores * 3 / 4,
    }
    .clamp(1, MOST_READERS)
}

fn stop_on_ctrl_c() -> Result<()> {
    let handler = || {
        if STOP.swap(true, Ordering::Relaxed) {
            std::process::exit(Outcome::Interrupted as i32);
        }
        info!("finishing the frames in flight; press Ctrl-C again to quit at once");
    };
    ctrlc::set_handler(handler).context("can't catch Ctrl-C")
}
