//! Runs sequences side by side, each on a thread with a device of its own.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use indicatif::HumanDuration;
use parking_lot::Mutex;
use tracing::{error, error_span, info};

use super::budget::MemoryBudget;
use super::job::SequenceJob;
use super::progress::{BatchProgress, ProgressAggregator};
use super::{Batch, BatchSummary, SequenceTask, ShardTasks, slurm};
use crate::backend::cpu::free_memory;
use crate::backend::{Device, DeviceRequest};
use crate::core::summary::RunSummary;

/// While one opens a sequence or waits for the host, the other keeps the GPU busy.
const JOBS_PER_GPU: usize = 2;
/// Of the free memory. The rest is for the system's cache of files, and for errors of the estimates.
const USABLE_SHARE: f64 = 0.8;

/// The jobs of one process, and what they share.
pub struct WorkerPool {
    pub(super) seats: Vec<Arc<DeviceSlot>>,
    pub(super) memory: MemoryBudget,
    /// Held while a job gets ready and waits for memory, so that small sequences can't starve a large one.
    pub(super) turn: Mutex<()>,
}

/// A device that jobs run on.
pub(super) struct DeviceSlot {
    request: DeviceRequest,
    pub device: Device,
    /// A GPU's own.
    pub memory: Option<MemoryBudget>,
}

/// How a sequence ended. There is no summary if it was interrupted.
type JobOutcome = Result<Option<RunSummary>>;

impl WorkerPool {
    /// Opens the devices. By default there are enough jobs to fill them, within most of the free memory.
    pub fn new(requests: &[DeviceRequest], jobs: Option<usize>, memory: Option<ByteSize>) -> Result<Self> {
        let usable = |free: usize| MemoryBudget::new((free as f64 * USABLE_SHARE) as usize);
        let mut devices: Vec<Arc<DeviceSlot>> = Vec::new();
        for &request in requests {
            if devices.iter().all(|seat| seat.request != request) {
                let device = Device::open(request)?;
                let memory =
                    if let Device::Cuda(gpu) = &device { Some(usable(gpu.memory()?.0)) } else { None };
                devices.push(Arc::new(DeviceSlot { request, device, memory }));
            }
        }
        let appetite = |seat: &Arc<DeviceSlot>| match seat.device {
            Device::Cpu => rayon::current_num_threads(),
            Device::Cuda(_) => JOBS_PER_GPU,
        };
        let seats = assign(&Vec::from_iter(devices.iter().map(appetite)), jobs);
        let memory = match memory {
            Some(ByteSize(bytes)) => MemoryBudget::new(usize::try_from(bytes).unwrap_or(usize::MAX)),
            None => usable(free_memory().min(slurm::granted_memory().unwrap_or(usize::MAX))),
        };
        let seats = seats.into_iter().map(|device| Arc::clone(&devices[device])).collect();
        Ok(Self { seats, memory, turn: Mutex::default() })
    }

    /// Does what is left of the work, or as much as comes before `stop` is raised.
    pub fn run(
        &self,
        batch: &Batch,
        work: &ShardTasks,
        stop: &AtomicBool,
        show: &(dyn Fn(&BatchProgress) + Sync),
    ) -> Result<BatchSummary> {
        let endings: Vec<OnceLock<JobOutcome>> = work.tasks.iter().map(|_| OnceLock::new()).collect();
        let mut waiting = Vec::from_iter(work.tasks.iter().zip(&endings));
        waiting.retain(|(task, _)| task.finished.is_none());
        // The largest first, so that none is left to run alone at the end.
        waiting.sort_by_key(|(task, _)| Reverse(task.sequence.bytes));
        let meter = ProgressAggregator::new(
            waiting.len(),
            waiting.iter().map(|(task, _)| task.sequence.bytes).sum(),
            show,
        );
        let seats = &self.seats[..self.seats.len().min(waiting.len())];
        info!("sequences to process: {}; at a time: up to {}", waiting.len(), seats.len());
        let queue = Mutex::new(waiting.into_iter());
        let next = || queue.lock().next().filter(|_| !stop.load(Ordering::Relaxed));
        let serve = |seat: &DeviceSlot| {
            let readers = seat.device.readers().div_ceil(seats.len());
            while let Some((task, ending)) = next() {
                // At the highest level, so that --quiet still says which sequence a warning is about.
                let _span = error_span!("sequence", name = ?task.sequence.name()).entered();
                let dial = meter.dial(task.sequence.bytes);
                let ended = SequenceJob { batch, task, crew: self, seat, readers, stop, dial: &dial }.run();
                match &ended {
                    Ok(Some(summary)) => log_end(summary, &dial.end()),
                    Ok(None) => {}
                    Err(cause) => {
                        error!("{cause:#}");
                        dial.leap(u64::MAX);
                        dial.end();
                    }
                }
                ending.get_or_init(|| ended);
            }
        };
        thread::scope(|scope| {
            seats.iter().enumerate().try_for_each(|(number, seat)| {
                let thread = thread::Builder::new().name(format!("job-{number}"));
                thread.spawn_scoped(scope, || serve(seat)).map(drop).context("can't start a job's thread")
            })
        })?;
        Ok(tally(work, &endings))
    }
}

/// The device of each job. They take turns, each until it has the jobs that fill it, and then start again.
fn assign(appetites: &[usize], jobs: Option<usize>) -> Vec<usize> {
    let rounds = 0..appetites.iter().copied().max().unwrap_or(0);
    let full = rounds.flat_map(|round| (0..appetites.len()).filter(move |&device| round < appetites[device]));
    full.cycle().take(jobs.unwrap_or(appetites.iter().sum())).collect()
}

fn log_end(summary: &RunSummary, progress: &BatchProgress) {
    let tracks = summary.tracks.map(|tracks| format!(", tracks: {tracks}")).unwrap_or_default();
    let left = progress.time_left().filter(|_| progress.ended < progress.sequences);
    let left = left.map(|left| format!(", about {} left", HumanDuration(left))).unwrap_or_default();
    info!("frames: {}{tracks}; {} of {} done{left}", summary.frames(), progress.ended, progress.sequences);
}

fn tally(work: &ShardTasks, endings: &[OnceLock<JobOutcome>]) -> BatchSummary {
    let mut tally = BatchSummary::default();
    for (SequenceTask { sequence, finished, .. }, ending) in work.tasks.iter().zip(endings) {
        match (finished, ending.get()) {
            (Some(summary), _) => tally.add_results("up to date", sequence.name(), summary),
            (_, Some(Ok(Some(summary)))) => tally.add_results("processed", sequence.name(), summary),
            (_, Some(Err(cause))) => tally.add_trouble("failed", sequence.name(), &format!("{cause:#}")),
            (_, Some(Ok(None)) | None) => {
                tally.add("left to do");
                tally.interrupted = true;
            }
        }
    }
    work.unreadable.iter().for_each(|(folder, cause)| tally.add_unreadable_folder(folder, cause));
    tally
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_device_gets_a_job_before_any_gets_a_second() {
        assert_eq!(assign(&[2, 2, 2], None), [0, 1, 2, 0, 1, 2]);
        assert_eq!(assign(&[2, 2, 2], Some(4)), [0, 1, 2, 0]);
        assert_eq!(assign(&[2, 4], None), [0, 1, 0, 1, 1, 1]);
        assert_eq!(assign(&[2, 2], Some(6)), [0, 1, 0, 1, 0, 1]);
    }
}
