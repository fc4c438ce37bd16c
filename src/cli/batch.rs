//! `skysift batch` and `skysift merge`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use bytesize::ByteSize;

use super::common::{CommandOutcome, PipelineFlags, ThreadFlags, print, printed};
use super::logging::BatchProgressBar;
use super::signals;
use crate::backend::DeviceRequest;
use crate::batch::{
    Batch, BatchSummary, SequenceTask, Shard, ShardTasks, SlurmOptions, WorkerPool, escape_name, gpu_count,
};

/// Process every sequence in a tree of folders, skipping those that are up to date
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pipeline: PipelineFlags,
    /// The archive; overrides the pipeline's source.path
    #[arg(long, short, value_name = "ARCHIVE")]
    input: Option<PathBuf>,
    /// The folder for the results, which mirror the archive; overrides the pipeline's output.path
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// List the sequences, or with --slurm print the job scripts, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also replace the results of `run`, or of another archive; only files that skysift wrote are removed
    #[arg(long)]
    overwrite: bool,
    /// Where pixels are processed: auto, cpu, cuda or cuda:N; may be repeated
    #[arg(long = "device", value_name = "DEVICE", default_value = "auto", value_delimiter = ',')]
    devices: Vec<DeviceRequest>,
    /// Sequences at a time [default: one per core, or two per GPU]
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
    /// What all jobs together may use, as in 16GiB [default: 80% of the free memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    memory: Option<ByteSize>,
    #[command(flatten)]
    threads: ThreadFlags,
    /// Do only part I of N, counted from 0, of a list that all parts share
    #[arg(long, value_name = "I/N", help_heading = "Cluster")]
    shard: Option<Shard>,
    /// Submit N shards as a Slurm job array, and a merge after it
    #[arg(long, value_name = "N", help_heading = "Cluster", conflicts_with = "shard")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    slurm: Option<u32>,
    /// Slurm's partition for both jobs
    #[arg(long, value_name = "NAME", help_heading = "Cluster", requires = "slurm")]
    partition: Option<String>,
    /// GPUs for each shard, which uses them all
    #[arg(long, value_name = "[TYPE:]N", help_heading = "Cluster", requires = "slurm", value_parser = parse_gpus)]
    gpus: Option<String>,
    /// More options for sbatch, as in -- --time=4:00:00 --account=sky
    #[arg(last = true, value_name = "SBATCH_OPTION", help_heading = "Cluster", requires = "slurm")]
    sbatch: Vec<OsString>,
}

pub fn run(args: &Args, program: Option<&Path>) -> Result<CommandOutcome> {
    args.threads.start()?;
    let pipeline = args.pipeline.load_for_folders()?;
    let archive = pipeline.options().input(args.input.as_deref())?.to_owned();
    let output = pipeline.options().output(args.output.as_deref())?.to_owned();
    let batch = Batch::new(pipeline, &archive, &output, args.overwrite)?;
    match (args.slurm.map(|tasks| args.slurm(program, tasks, &archive, &output)), args.dry_run) {
        (Some(slurm), true) => printed(io::stdout().write_all(&slurm.scripts()?))?,
        (Some(slurm), false) => batch.freeze().and_then(|()| print(slurm.submit()?))?,
        (None, true) => print(listing(&batch.tasks(args.shard, true)?))?,
        (None, false) => return process(&batch, args),
    }
    Ok(CommandOutcome::Done)
}

fn process(batch: &Batch, args: &Args) -> Result<CommandOutcome> {
    let pool = WorkerPool::new(&args.devices, args.jobs.map(usize::from), args.memory)?;
    pool.ensure_runs(batch)?;
    let work = batch.tasks(args.shard, false)?;
    let (stop, bar) = (signals::stop_flag()?, BatchProgressBar::start());
    let summary = pool.run(batch, &work, &stop, &|progress| bar.show(progress));
    drop(bar);
    print_summary(&summary?)
}

pub fn merge(output: &Path) -> Result<CommandOutcome> {
    print_summary(&crate::batch::merge(output)?)
}

fn print_summary(summary: &BatchSummary) -> Result<CommandOutcome> {
    print(summary)?;
    Ok(CommandOutcome::of(summary.interrupted, summary.skipped_input()))
}

fn listing(work: &ShardTasks) -> String {
    let line = |state: &str, files: &str, size: &str, name: &str| {
        format!("{state:<10} {files:>6} {size:>10}  {}", name.replace(char::is_control, "?"))
    };
    let lines = work.tasks.iter().map(|SequenceTask { sequence, finished, .. }| {
        let state = if finished.is_some() { "up to date" } else { "to do" };
        let (files, size) = (sequence.files.len().to_string(), ByteSize(sequence.bytes).to_string());
        line(state, &files, &size, &escape_name(sequence.name()))
    });
    Vec::from_iter([line("state", "files", "size", "sequence")].into_iter().chain(lines)).join("\n")
}

impl Args {
    /// The same batch, as Slurm's tasks are to run it.
    fn slurm<'a>(
        &'a self,
        program: Option<&'a Path>,
        tasks: u32,
        archive: &Path,
        output: &'a Path,
    ) -> SlurmOptions<'a> {
        let devices = match self.gpus.as_deref().and_then(gpu_count) {
            // By name, so that a task without its GPUs fails, and does not crawl on the CPU.
            Some(count) if self.devices == [DeviceRequest::Auto] => {
                (0..count.into()).map(DeviceRequest::Cuda).collect()
            }
            _ => self.devices.clone(),
        };
        let mut arguments =
            vec![(&self.pipeline.pipeline).into(), option("input", archive), option("output", output)];
        arguments.extend(self.pipeline.overrides.iter().map(|setting| option("set", setting)));
        arguments.extend(devices.iter().map(|device| option("device", device.to_string())));
        arguments.extend(self.jobs.map(|jobs| option("jobs", jobs.to_string())));
        arguments.extend(self.threads.threads.map(|threads| option("threads", threads.to_string())));
        arguments.extend(self.memory.map(|memory| option("memory", memory.as_u64().to_string())));
        arguments.extend(self.overwrite.then(|| "--overwrite".into()));
        let partition = self.partition.iter().map(|name| option("partition", name));
        let options = partition.chain(self.sbatch.iter().cloned()).collect();
        SlurmOptions { program, tasks, arguments, output, gpus: self.gpus.as_deref(), options }
    }
}

/// As one word, since the value may start with a dash.
fn option(name: &str, value: impl Into<OsString>) -> OsString {
    OsString::from_iter([format!("--{name}=").into(), value.into()])
}

fn parse_memory(text: &str) -> Result<ByteSize, &'static str> {
    // Less is a number whose unit was forgotten.
    text.parse()
        .ok()
        .filter(|size| *size >= ByteSize::mb(1))
        .ok_or("expected a size with its unit, as in 16GiB")
}

fn parse_gpus(text: &str) -> Result<String, &'static str> {
    gpu_count(text).map(|_| text.to_owned()).ok_or("expected a number of GPUs, as in 2 or a100:2")
}
