//! The line on a GPU. Each pass is recorded once; a frame then costs the host three launches, two or
//! three copies and one wait.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::recording::{CudaStageSlot, RecordedPass, WordCopy};
use super::results::ResultBlock;
use super::route::StagePlacement;
use super::{Engine, Executor, FramePass, PassResult, cutout_limit, detection_limit, ensure_fits};
use crate::backend::cuda::{
    CapturedGraph, CompletedFrame, ComputeStream, CudaArena, DevicePointer, Download, Gpu, GpuStreams,
    LaunchGrid, Launcher,
};
use crate::core::buffer::{BufferPool, zeroed};
use crate::core::frame::{FloatImage, Shape};
use crate::core::layout::StageLayouts;
use crate::core::table::StageOutput;
use crate::core::trace;
use crate::stages::common::Pass;
use crate::stages::common::frame_store::FrameStore;
use crate::stages::common::samples::RawSamples;
use crate::stages::common::state::{FrameParams, MAX_REFERENCE_STARS, ReferenceStar};
use crate::stages::common::workspace::CudaFrame;

/// Mirrors `FrameUpload` in `kernels/frame.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct FrameUpload {
    params: FrameParams,
    samples: RawSamples,
}

/// The device memory of one frame in flight.
struct FrameSlot {
    /// Room for the widest samples.
    raw: DevicePointer<u32>,
    /// As it arrives.
    frame: CudaFrame,
    results: ResultBlock,
    /// For the last stage's image, if that may be wanted.
    image: Option<DevicePointer<f32>>,
    /// By `Pass`, of those that the plan needs.
    recordings: Vec<Option<RecordedPass>>,
}

impl FrameSlot {
    /// Allocates them, with nothing recorded yet.
    fn all(engine: &Engine, layouts: &StageLayouts, arena: &mut CudaArena) -> Result<Vec<Self>> {
        let searched = layouts.searched();
        let (detections, cutouts) = (detection_limit(engine.plan), cutout_limit(engine, searched.shape));
        let results = (0..GpuStreams::SLOTS).map(|_| ResultBlock::new(detections, cutouts, arena));
        let results = results.collect::<Result<Vec<_>>>()?;
        let frames = CudaFrame::for_slots(layouts, results.iter().map(|block| block.lists()), arena)?;
        let keeps_images = engine.images || engine.previews;
        let slot = |(frame, results)| {
            let image = keeps_images.then(|| arena.zeros(layouts.last().shape.pixels())).transpose()?;
            Ok(Self {
                raw: arena.zeros(searched.input.pixels())?,
                frame,
                results,
                image,
                recordings: Vec::new(),
            })
        };
        frames.into_iter().zip(results).map(slot).collect()
    }
}

/// A stage's findings on their way to the host.
struct StageOutputDownload {
    leg: StagePlacement,
    half: ComputeStream,
    /// By slot.
    copies: Vec<WordCopy>,
    pool: BufferPool,
}

impl StageOutputDownload {
    fn new(step: &CudaStageSlot, gpu: &Gpu, arena: &mut CudaArena) -> Result<Option<Self>> {
        let Some((from, count)) = step.stage.stage_output() else { return Ok(None) };
        let copies = (0..GpuStreams::SLOTS).map(|_| Ok(WordCopy { from, into: arena.zeros(count)?, count }));
        let copies = copies.collect::<Result<_>>()?;
        Ok(Some(Self { leg: step.leg, half: step.half(), copies, pool: gpu.pinned_pool() }))
    }
}

pub struct CudaExecutor {
    // First, so that the device is idle before anything that it uses is dropped.
    transfer: GpuStreams,
    steps: Vec<CudaStageSlot>,
    slots: Vec<FrameSlot>,
    outboxes: Vec<StageOutputDownload>,
    last_shape: Shape,
    results: BufferPool,
    /// Memory for the images that are kept.
    images: BufferPool,
    /// That of the frame that halted the line, until it resumes.
    halted_slot: Option<usize>,
    halted_image: Vec<f32>,
    arena: CudaArena,
}

impl CudaExecutor {
    pub fn new(engine: &Engine, gpu: &Gpu, layouts: &StageLayouts) -> Result<Self> {
        let searched = layouts.searched();
        let (arena, (steps, mut slots, outboxes)) = CudaArena::build(gpu, |arena| {
            let (steps, slots) =
                (CudaStageSlot::all(engine.plan, layouts, arena)?, FrameSlot::all(engine, layouts, arena)?);
            let outboxes =
                steps.iter().filter_map(|step| StageOutputDownload::new(step, gpu, arena).transpose());
            let outboxes = outboxes.collect::<Result<_>>()?;
            Ok((steps, slots, outboxes))
        })?;
        let transfer = GpuStreams::new(gpu, engine.streams)?;
        for FrameSlot { frame, results, recordings, .. } in &mut slots {
            for pass in Pass::ALL {
                let record = || RecordedPass::new(&transfer, &steps, pass, *frame, results.state());
                recordings.push((searched.placed || pass == Pass::Search).then(record).transpose()?);
            }
        }
        Ok(Self {
            transfer,
            steps,
            slots,
            outboxes,
            last_shape: layouts.last().shape,
            results: gpu.pinned_pool(),
            images: gpu.pinned_pool(),
            halted_slot: None,
            halted_image: zeroed(if searched.placed { searched.shape.pixels() } else { 0 })?,
            arena,
        })
    }

    /// What is fetched of a frame: its results, every outbox, and then perhaps its image.
    fn downloads(&self, slot: usize, image: Option<WordCopy>) -> Result<Vec<Download>> {
        let outboxes = self.outboxes.iter().map(|outbox| (outbox.copies[slot], &outbox.pool));
        let mut downloads = vec![self.slots[slot].results.download(&self.results)?];
        for (WordCopy { into, count, .. }, pool) in outboxes.chain(image.map(|copy| (copy, &self.images))) {
            downloads.push(Download { from: into.bytes(), into: pool.take(size_of::<u32>() * count)? });
        }
        Ok(downloads)
    }

    /// Queues a frame, whose pass through the back half is started by `replay`.
    fn enqueue(
        &mut self,
        job: &FramePass,
        mut replay: impl FnMut(&CapturedGraph, &Launcher) -> Result<()>,
    ) -> Result<()> {
        let FramePass { image, pass, params, keeps_image, .. } = job;
        let slot = self.transfer.next_slot();
        let FrameSlot { raw, frame, image: kept_image, recordings, .. } = &self.slots[slot];
        let (shape, encoding) = (frame.shape(), image.encoding);
        ensure!(image.bytes.len() == shape.pixels() * encoding.sample.bytes(), "the frame is not {shape}");
        let recording = recordings[*pass as usize].as_ref().context("the plan has no such pass")?;
        let arrival = FrameUpload { params: *params, samples: RawSamples::new(*raw, encoding) };
        let image_copy = kept_image
            .filter(|_| *keeps_image)
            .map(|into| WordCopy::of(recording.last, into, self.last_shape.pixels()));
        let downloads = self.downloads(slot, image_copy)?;
        let compute = |half, gpu: &Launcher| {
            match half {
                ComputeStream::Front => {
                    // SAFETY: `FrameUpload` mirrors the kernel's struct, and the slot was sized for this frame.
                    unsafe { gpu.launch("frame_arrive", LaunchGrid::single(1), *frame, arrival) }?;
                    recording.front.replay()?;
                }
                ComputeStream::Back => replay(&recording.back, gpu)?,
            }
            let outboxes = self.outboxes.iter().filter(|outbox| outbox.half == half);
            let copies = outboxes.map(|outbox| outbox.copies[slot]);
            // SAFETY: each copy's ends were allocated for it.
            copies
                .chain(image_copy.filter(|_| half == ComputeStream::Back))
                .try_for_each(|copy| unsafe { copy.copy(frame, gpu) })
        };
        self.halted_slot.take_if(|_| params.resume != 0);
        // SAFETY: the slot is this frame's alone, and has the lengths checked and taken above.
        unsafe { self.transfer.submit(params.index, image, raw.bytes(), compute, downloads) }
    }
}

impl Executor for CudaExecutor {
    fn depth(&self) -> usize {
        GpuStreams::SLOTS
    }

    fn submit(&mut self, job: &FramePass) -> Result<()> {
        trace::during("submit", Some(job.params.index), || self.enqueue(job, |graph, _| graph.replay()))
    }

    fn time(&mut self, job: &FramePass) -> Result<f64> {
        let mut seconds = 0.0;
        self.enqueue(job, |graph, gpu| {
            gpu.wait()?;
            let started = Instant::now();
            graph.replay()?;
            gpu.wait().map(|()| seconds = started.elapsed().as_secs_f64())
        })?;
        self.collect().map(|_| seconds)
    }

    fn collect(&mut self) -> Result<PassResult> {
        let CompletedFrame { slot, downloads, timings } = self.transfer.collect()?;
        let mut buffers = downloads.into_iter().map(|download| download.into);
        let results = buffers.next().context("the frame left no results")?;
        let (state, detections, cutouts) = self.slots[slot].results.read(&results);
        if state.halted() {
            self.halted_slot.get_or_insert(slot);
        }
        let stage_output =
            self.outboxes.iter().zip(&mut buffers).map(|(StageOutputDownload { leg, .. }, bytes)| {
                StageOutput {
                    stage: leg.stage,
                    layout: leg.layout,
                    words: bytemuck::cast_slice(&bytes).to_vec(),
                }
            });
        let stage_output = stage_output.collect();
        let image = buffers.next().map(|bytes| FloatImage { shape: self.last_shape, bytes });
        Ok(PassResult { state, detections, cutouts, image, stage_output, timings })
    }

    fn halted_image(&mut self) -> Result<&[f32]> {
        let slot = &self.slots[self.halted_slot.context("the line is not halted")?];
        // SAFETY: both are planes of the shape that `shift` sees.
        unsafe { self.transfer.read(slot.frame.registration_image, &mut self.halted_image) }?;
        Ok(&self.halted_image)
    }

    fn set_reference_stars(&mut self, reference_stars: &[ReferenceStar]) -> Result<()> {
        ensure!(reference_stars.len() <= MAX_REFERENCE_STARS, "there are too many anchors");
        // SAFETY: the slots share room for that many.
        unsafe { self.transfer.write(reference_stars, self.slots[0].frame.reference_stars) }
    }

    fn frame_store(&self) -> Option<Box<dyn FrameStore + '_>> {
        self.steps.iter().find_map(|step| step.stage.frame_store(&self.transfer))
    }

    fn persistent_bytes(&self) -> usize {
        self.arena.kept_ranges().iter().map(|(_, length)| length).sum()
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        let (mut saved, mut start) = (zeroed(self.persistent_bytes())?, 0);
        for &(pointer, length) in self.arena.kept_ranges() {
            // SAFETY: the arena allocated that length.
            unsafe { self.transfer.read(pointer, &mut saved[start..][..length]) }?;
            start += length;
        }
        Ok(saved)
    }

    fn restore(&mut self, saved: Vec<u8>) -> Result<()> {
        ensure_fits(&saved, self)?;
        let mut start = 0;
        for &(pointer, length) in self.arena.kept_ranges() {
            // SAFETY: the arena allocated that length.
            unsafe { self.transfer.write(&saved[start..][..length], pointer) }?;
            start += length;
        }
        Ok(())
    }
}
