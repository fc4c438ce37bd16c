//! `skysift bench`.

use std::fmt::Write;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;
use tracing::info;

use super::common::{CommandOutcome, DeviceFlags, print};
use super::simulate::{SceneFlags, parse_size};
use crate::backend::Device;
use crate::backend::cuda::{GpuTimings, StreamMode};
use crate::core::frame::Shape;
use crate::core::statistics::quantile;
use crate::engine::{Engine, EngineEvent, StartPoint};
use crate::pipeline::{Plan, PlanError};
use crate::selftest;
use crate::simulate::{RenderedFrames, Scene, ScenePreset, SimulatedNight};
use crate::sources::{Feed, FeedFrame, FeedPoll};
use crate::stages::harness::{SelfTest, SpeedFigure};
use crate::store::RunOutput;

/// Frames that are played in a loop: more than any history holds, so that none is in its own template.
const LOOP_FRAMES: u64 = 72;
/// Frames before the clock starts, in which the history fills.
const WARM_UP_FRAMES: u64 = LOOP_FRAMES;

/// Time a pipeline on simulated 16-bit frames held in memory, with its tables written, or one stage alone
#[derive(clap::Args)]
pub struct Args {
    #[arg(default_value = "satellites", help = subject_help())]
    pipeline: String,
    /// Override an option, as in whiten.history=30; may be repeated
    #[arg(long = "set", value_name = "TYPE.KEY=VALUE")]
    overrides: Vec<String>,
    /// The frames' size in pixels [default: 2048x2048 for a pipeline; a stage has its own]
    #[arg(long, value_name = "WxH", value_parser = parse_size)]
    size: Option<Shape>,
    /// How many frames to time [default: 4000 on a GPU, 200 on the CPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    frames: Option<u64>,
    #[command(flatten)]
    field: SceneFlags,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

struct SpeedMeasurement {
    frames_per_second: f64,
    detections_per_frame: f64,
    timings: Option<GpuTimings>,
}

/// Times the frames that pass one point of the pipeline, from the last frame of the warm-up.
struct Stopwatch(Range<Instant>);

impl Stopwatch {
    fn new() -> Self {
        Self(Instant::now()..Instant::now())
    }

    fn record(&mut self, index: u64) {
        *(if index < WARM_UP_FRAMES { &mut self.0.start } else { &mut self.0.end }) = Instant::now();
    }

    fn seconds(&self) -> f64 {
        (self.0.end - self.0.start).as_secs_f64()
    }
}

fn subject_help() -> String {
    let names: Vec<&str> = selftest::all().iter().map(|test| test.name).collect();
    format!("A TOML file, a built-in pipeline, or one of the stages {}", names.join(", "))
}

pub fn run(args: &Args) -> Result<CommandOutcome> {
    args.device.start_threads()?;
    match selftest::all().iter().find(|test| test.name == args.pipeline) {
        Some(test) => time_stage(test, args),
        None => time_pipeline(args),
    }
}

/// Prints a line `NAME VALUE UNIT` for each figure.
fn time_stage(test: &SelfTest, args: &Args) -> Result<CommandOutcome> {
    let Scene { seed, crowding, movers, .. } = Scene::default();
    let has_field = (args.field.seed, args.field.crowding, args.field.movers) != (seed, crowding, movers);
    if !args.overrides.is_empty() || args.frames.is_some() || has_field {
        let why = "a stage is timed on set work; leave out --set, --frames, --seed, --crowding and --movers";
        return Err(PlanError::new(test.name, why).into());
    }
    let device = args.device.open()?;
    let figures = (test.time)(&device, args.size)?;
    if args.json {
        print(json!({ "stage": test.name, "device": device.to_string(), "figures": figures }))?;
    } else {
        for SpeedFigure { name, value, unit } in figures {
            print(format_args!("{name:<44} {value:>12.3} {unit}"))?;
        }
    }
    Ok(CommandOutcome::Done)
}

fn time_pipeline(args: &Args) -> Result<CommandOutcome> {
    let size = args.size.unwrap_or(Shape { width: 2048, height: 2048 });
    let plan = Plan::load(&args.pipeline, &args.overrides)?;
    plan.layouts(size).map_err(|cause| PlanError::new("--size", format!("{cause:#}")))?;
    let device = args.device.open()?;
    plan.ensure_runs_on(&device)?;
    let on_gpu = matches!(device, Device::Cuda(_));
    let frames = args.frames.unwrap_or(if on_gpu { 4000 } else { 200 });
    let SceneFlags { seed, crowding, movers } = args.field;
    let looped = Scene { frames: LOOP_FRAMES, looped: true, ..ScenePreset::Weather.into() };
    let scene = Scene { shape: size, seed, crowding, movers, ..looped };
    let night = SimulatedNight::new(&scene).map_err(|error| PlanError::new("bench", error))?;
    info!("simulating {LOOP_FRAMES} frames of {size}");
    let rendered = RenderedFrames::render(&night, &device.pool())?;

    // Images are fetched if a sink wants them, but not written: that would time the disk.
    let engine = Engine { images: plan.sink_needs().images, ..Engine::new(&plan, &device) };
    let single = measure(&Engine { streams: StreamMode::Single, ..engine }, &rendered, frames)?;
    let overlapped = on_gpu.then(|| measure(&engine, &rendered, frames)).transpose()?;
    let rate = overlapped.as_ref().unwrap_or(&single).frames_per_second;
    let GpuTimings { upload, compute, download } =
        single.timings.context("no frame could be searched")?.times(1e3);
    let latencies = on_gpu.then(|| latencies(&engine, &rendered, frames)).transpose()?.unwrap_or_default();
    let [median, p99] = [0.5, 0.99].map(|share| quantile(latencies.iter().copied(), share));
    let period_over_slowest = 1e3 / rate / upload.max(compute).max(download);

    if args.json {
        print(json!({
            "pipeline": plan.name, "width": size.width, "height": size.height, "frames": frames,
            "device": device.to_string(), "upload_ms": upload, "compute_ms": compute, "download_ms": download,
            "frames_per_second": rate, "single_stream_frames_per_second": on_gpu.then_some(single.frames_per_second),
            "period_over_slowest_step": period_over_slowest, "median_latency_ms": median, "p99_latency_ms": p99,
            "detections_per_frame": single.detections_per_frame,
        }))?;
        return Ok(CommandOutcome::Done);
    }
    let mut text = format!("{}, {size} 16-bit, {frames} frames from host memory, on {device}\n\n", plan.name);
    if let Some((median, p99)) = median.zip(p99) {
        for (step, milliseconds) in [("upload", upload), ("compute", compute), ("download", download)] {
            writeln!(text, "{step:<14}{milliseconds:>9.3} ms per frame")?;
        }
        writeln!(text, "one stream    {:>9.0} frames/s", single.frames_per_second)?;
        writeln!(text, "four streams  {rate:>9.0} frames/s")?;
        write!(text, "one frame     {median:>9.3} ms from host memory to its detections; p99 {p99:.3} ms")?;
    } else {
        writeln!(text, "compute       {compute:>9.3} ms per frame, with nothing to upload or download")?;
        write!(text, "rate          {rate:>9.1} frames/s")?;
    }
    print(text)?;
    Ok(CommandOutcome::Done)
}

fn measure(engine: &Engine, rendered: &RenderedFrames, frames: u64) -> Result<SpeedMeasurement> {
    let folder = tempfile::tempdir().context("can't make a temporary folder")?;
    let mut spec = engine.plan.output_spec(&engine.device.to_string())?;
    spec.sinks.retain(|sink| !sink.needs().images);
    let mut output = RunOutput::create(folder.path(), &spec, &[], false)?;
    let (mut fed, mut written, mut detections) = (Stopwatch::new(), Stopwatch::new(), 0);
    let played = rendered.play(WARM_UP_FRAMES + frames).inspect(|frame| fed.record(frame.origin.index));
    let report = engine.run(played, |event| match event {
        EngineEvent::Frame(record) => {
            let index = record.origin.index;
            detections += record.detections.as_ref().filter(|_| index >= WARM_UP_FRAMES).map_or(0, Vec::len);
            output.write_frame(&record).map(|_| written.record(index))
        }
        EngineEvent::Track(track) => output.write_track(&track),
        EngineEvent::Rejection(rejected) => output.write_rejection(&rejected),
        EngineEvent::Survey(survey) => output.write_survey(&survey),
        EngineEvent::Idle | EngineEvent::Progress(_) | EngineEvent::Snapshot(_) => Ok(()),
    })?;
    Ok(SpeedMeasurement {
        // The queues between the two ends make one of them look too fast, so the slower one counts.
        frames_per_second: frames as f64 / fed.seconds().max(written.seconds()),
        detections_per_frame: detections as f64 / frames as f64,
        timings: report.timings,
    })
}

/// The milliseconds until the host has a frame's detections, when the frame has the engine to itself.
fn latencies(engine: &Engine, rendered: &RenderedFrames, frames: u64) -> Result<Vec<f32>> {
    let frames = rendered.play(WARM_UP_FRAMES + frames);
    let mut feed = LatencyFeed { frames, fed: 0, since: None, latencies: Vec::new() };
    engine.run_from(&mut feed, &AtomicBool::new(false), StartPoint::default(), |_| Ok(()))?;
    Ok(feed.latencies)
}

/// After the warm-up, it gives a frame only when the engine is willing to wait, which means that it is empty.
struct LatencyFeed<I> {
    frames: I,
    fed: u64,
    /// When the frame that is being timed was fed.
    since: Option<Instant>,
    latencies: Vec<f32>,
}

impl<I: Iterator<Item = FeedFrame>> Feed for LatencyFeed<I> {
    fn next(&mut self, timeout: Duration) -> Result<FeedPoll> {
        let is_warm = self.fed >= WARM_UP_FRAMES;
        if is_warm && timeout.is_zero() {
            return Ok(FeedPoll::Idle);
        }
        self.latencies.extend(self.since.take().map(|since| 1e3 * since.elapsed().as_secs_f32()));
        let Some(frame) = self.frames.next() else { return Ok(FeedPoll::End) };
        (self.fed, self.since) = (self.fed + 1, is_warm.then(Instant::now));
        Ok(FeedPoll::Frame(frame))
    }
}
