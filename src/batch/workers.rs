//! Runs sequences side by side, each on a thread with a device of its own, within a budget of memory.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use indicatif::HumanDuration;
use parking_lot::{Condvar, Mutex};
use tracing::{error, error_span, info};

use super::job::SequenceJob;
use super::progress::{BatchProgress, BatchSummary, ProgressAggregator};
use super::slurm;
use super::tasks::{Batch, SequenceTask, ShardTasks};
use crate::backend::{Device, DeviceRequest};
use crate::core::memory::free_memory;
use crate::core::summary::RunSummary;

/// While one opens a sequence or waits for the host, the other keeps the GPU busy.
const JOBS_PER_GPU: usize = 2;
/// The share of the free memory that jobs may use. The rest is for the system's cache of files, and for errors
/// of the estimates.
const USABLE_SHARE: f64 = 0.8;

/// The jobs of one process, and what they share.
pub struct WorkerPool {
    pub(super) slots: Vec<Arc<DeviceSlot>>,
    pub(super) memory: MemoryBudget,
    /// Held while a job gets ready and waits for memory, so that small sequences can't starve a large one.
    pub(super) admission: Mutex<()>,
}

/// A device that jobs run on.
pub(super) struct DeviceSlot {
    request: DeviceRequest,
    pub device: Device,
    /// A GPU's own memory.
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
            if devices.iter().all(|slot| slot.request != request) {
                let device = Device::open(request)?;
                let memory =
                    if let Device::Cuda(gpu) = &device { Some(usable(gpu.memory()?.0)) } else { None };
                devices.push(Arc::new(DeviceSlot { request, device, memory }));
            }
        }
        let capacity = |slot: &Arc<DeviceSlot>| match slot.device {
            Device::Cpu => rayon::current_num_threads(),
            Device::Cuda(_) => JOBS_PER_GPU,
        };
        let slots = assign(&Vec::from_iter(devices.iter().map(capacity)), jobs);
        let memory = match memory {
            Some(ByteSize(bytes)) => MemoryBudget::new(usize::try_from(bytes).unwrap_or(usize::MAX)),
            None => usable(free_memory().min(slurm::granted_memory().unwrap_or(usize::MAX))),
        };
        let slots = slots.into_iter().map(|device| Arc::clone(&devices[device])).collect();
        Ok(Self { slots, memory, admission: Mutex::default() })
    }

    /// Refuses a batch that one of the devices can't run.
    pub fn ensure_runs(&self, batch: &Batch) -> Result<()> {
        Ok(self.slots.iter().try_for_each(|slot| batch.pipeline.options().ensure_runs_on(&slot.device))?)
    }

    /// Does what is left of the work, or as much as comes before `stop` is raised.
    pub fn run(
        &self,
        batch: &Batch,
        shard: &ShardTasks,
        stop: &AtomicBool,
        show: &(dyn Fn(&BatchProgress) + Sync),
    ) -> Result<BatchSummary> {
        let outcomes: Vec<OnceLock<JobOutcome>> = shard.tasks.iter().map(|_| OnceLock::new()).collect();
        let mut waiting = Vec::from_iter(shard.tasks.iter().zip(&outcomes));
        waiting.retain(|(task, _)| task.finished.is_none());
        // The largest first, so that none is left to run alone at the end.
        waiting.sort_by_key(|(task, _)| Reverse(task.sequence.bytes));
        let bytes = waiting.iter().map(|(task, _)| task.sequence.bytes).sum();
        let aggregator = ProgressAggregator::new(waiting.len(), bytes, show);
        let slots = &self.slots[..self.slots.len().min(waiting.len())];
        info!("sequences to process: {}; at a time: up to {}", waiting.len(), slots.len());
        let queue = Mutex::new(waiting.into_iter());
        let next = || queue.lock().next().filter(|_| !stop.load(Ordering::Relaxed));
        let serve = |slot: &DeviceSlot| {
            let readers = slot.device.readers().div_ceil(slots.len());
            while let Some((task, outcome)) = next() {
                // At the highest level, so that --quiet still says which sequence a warning is about.
                let _span = error_span!("sequence", name = ?task.sequence.name()).entered();
                let progress = aggregator.job(task.sequence.bytes);
                let ended =
                    SequenceJob { batch, task, pool: self, slot, readers, stop, progress: &progress }.run();
                match &ended {
                    Ok(Some(summary)) => log_end(summary, &progress.end()),
                    Ok(None) => {}
                    Err(cause) => {
                        error!("{cause:#}");
                        progress.skip(u64::MAX);
                        progress.end();
                    }
                }
                outcome.get_or_init(|| ended);
            }
        };
        thread::scope(|scope| {
            slots.iter().enumerate().try_for_each(|(number, slot)| {
                let thread = thread::Builder::new().name(format!("job-{number}"));
                thread.spawn_scoped(scope, || serve(slot)).map(drop).context("can't start a job's thread")
            })
        })?;
        Ok(summarise(shard, &outcomes))
    }
}

/// The device of each job. They take turns, each until it has the jobs that fill it, and then start again.
fn assign(capacities: &[usize], jobs: Option<usize>) -> Vec<usize> {
    let rounds = 0..capacities.iter().copied().max().unwrap_or(0);
    let full =
        rounds.flat_map(|round| (0..capacities.len()).filter(move |&device| round < capacities[device]));
    full.cycle().take(jobs.unwrap_or(capacities.iter().sum())).collect()
}

fn log_end(summary: &RunSummary, progress: &BatchProgress) {
    let tracks = summary.tracks.map(|tracks| format!(", tracks: {tracks}")).unwrap_or_default();
    let left = progress.time_left().filter(|_| progress.ended < progress.sequences);
    let left = left.map(|left| format!(", about {} left", HumanDuration(left))).unwrap_or_default();
    info!("frames: {}{tracks}; {} of {} done{left}", summary.frames(), progress.ended, progress.sequences);
}

fn summarise(shard: &ShardTasks, outcomes: &[OnceLock<JobOutcome>]) -> BatchSummary {
    let mut totals = BatchSummary::default();
    for (SequenceTask { sequence, finished, .. }, outcome) in shard.tasks.iter().zip(outcomes) {
        match (finished, outcome.get()) {
            (Some(summary), _) => totals.add_results("up to date", sequence.name(), summary),
            (_, Some(Ok(Some(summary)))) => totals.add_results("processed", sequence.name(), summary),
            (_, Some(Err(cause))) => {
                totals.add_without_results("failed", sequence.name(), &format!("{cause:#}"))
            }
            (_, Some(Ok(None)) | None) => {
                totals.add("left to do");
                totals.interrupted = true;
            }
        }
    }
    shard.unreadable.iter().for_each(|(folder, cause)| totals.add_unreadable_folder(folder, cause));
    totals
}

/// A number of bytes, of which jobs reserve parts.
pub struct MemoryBudget {
    pub limit: usize,
    reserved: Mutex<usize>,
    released: Condvar,
}

/// Part of a budget, released when it is dropped.
pub struct MemoryReservation<'a> {
    budget: &'a MemoryBudget,
    bytes: usize,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, reserved: Mutex::new(0), released: Condvar::new() }
    }

    /// Waits until so much is free. Whoever needs more than there is gets all of it.
    pub fn reserve(&self, bytes: usize) -> MemoryReservation<'_> {
        let bytes = bytes.min(self.limit);
        let mut reserved = self.reserved.lock();
        self.released.wait_while(&mut reserved, |reserved| bytes > self.limit - *reserved);
        *reserved += bytes;
        MemoryReservation { budget: self, bytes }
    }
}

impl Drop for MemoryReservation<'_> {
    fn drop(&mut self) {
        *self.budget.reserved.lock() -= self.bytes;
        self.budget.released.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn reservations_never_exceed_the_limit_and_a_large_one_is_alone() {
        let (budget, in_use) = (&MemoryBudget::new(10), &AtomicUsize::new(0));
        thread::scope(|scope| {
            for bytes in [3, 4, 5, 6, 25] {
                scope.spawn(move || {
                    for _ in 0..200 {
                        let _reservation = budget.reserve(bytes);
                        let others = in_use.fetch_add(bytes, SeqCst);
                        thread::yield_now();
                        in_use.fetch_sub(bytes, SeqCst);
                        assert!(others == 0 || others + bytes <= 10, "{bytes} beside {others}");
                    }
                });
            }
        });
        let _side_by_side = [budget.reserve(4), budget.reserve(6)];
    }

    #[test]
    fn every_device_gets_a_job_before_any_gets_a_second() {
        assert_eq!(assign(&[2, 2, 2], None), [0, 1, 2, 0, 1, 2]);
        assert_eq!(assign(&[2, 2, 2], Some(4)), [0, 1, 2, 0]);
        assert_eq!(assign(&[2, 4], None), [0, 1, 0, 1, 1, 1]);
        assert_eq!(assign(&[2, 2], Some(6)), [0, 1, 0, 1, 0, 1]);
    }
}
