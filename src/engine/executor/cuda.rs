//! The executor on a GPU.
//!
//! Each pass is recorded once, as two CUDA graphs. A frame then costs the host three launches, two or three
//! copies and one wait. The front graph ends with `shift`. It needs nothing from the later stages, so it may
//! run some frames ahead of the back graph. A graph fixes its kernels' arguments, so each frame in flight
//! has a slot with its own graphs and its own copy of what passes from the front to the back.

use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::{BufferMode, Executor, ExecutorSpec, FramePass, PassResult, StageRunSpec};
use crate::backend::cuda::{
    self, CapturedGraph, CompletedFrame, ComputeStream, CudaArena, DevicePointer, DownloadRange, Gpu,
    GpuStreams, LaunchGrid, Launcher, StreamMode,
};
use crate::core::buffer::{BufferPool, zeroed};
use crate::core::cutout::CutoutPair;
use crate::core::frame::{Detection, FloatImage, Shape};
use crate::core::trace;
use crate::stages::StageKind;
use crate::stages::common::Pass;
use crate::stages::common::samples::RawSamples;
use crate::stages::common::state::{
    DefectPixel, FrameParams, FrameState, MAX_REFERENCE_STARS, ReferenceStar, max_defect_pixels,
};
use crate::stages::common::workspace::{CudaFrame, DetectionLists};
use crate::stages::search::CudaPixelStage;
use crate::stages::search::stack::FrameStore;

cuda::kernels! {
    frame_arrive: fn(CudaFrame, FrameUpload);
    frame_copy: fn(CudaFrame, DeviceCopy);
}
crate::core::share_with_cuda!("executor");

/// The values that change with every frame, and so can't be part of a graph.
#[repr(C)]
#[derive(Clone, Copy)]
struct FrameUpload {
    params: FrameParams,
    samples: RawSamples,
}

/// A copy within the device, which a kernel makes four words at a time.
#[repr(C)]
#[derive(Clone, Copy)]
struct DeviceCopy {
    from: DevicePointer<[u32; 4]>,
    into: DevicePointer<[u32; 4]>,
    words: usize,
}

impl DeviceCopy {
    /// A copy of `count` values.
    fn of<T>(from: DevicePointer<T>, into: DevicePointer<T>, count: usize) -> Self {
        Self { from: from.cast(), into: into.cast(), words: count * size_of::<T>() / size_of::<u32>() }
    }

    /// Queues the copy.
    ///
    /// # Safety
    /// Both ends must be allocations of an arena, of at least `words` words.
    unsafe fn launch(self, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: the caller vouches for both ends.
        unsafe {
            gpu.queue(kernel::frame_copy, LaunchGrid::threads(self.words.div_ceil(4).max(1)), *frame, self)
        }
    }
}

/// A stage, with the buffer that the executor holds for it.
struct CudaStageSlot {
    placement: StageRunSpec,
    stage: CudaPixelStage,
    /// The stage's own plane, if it has one.
    plane: DevicePointer<f32>,
}

impl CudaStageSlot {
    fn allocate_all(spec: &ExecutorSpec, arena: &mut CudaArena) -> Result<Vec<Self>> {
        let mut stages = Vec::new();
        for (placement, kind) in spec.placements() {
            let stage = match kind {
                StageKind::Search(stage) => Some(stage.on_cuda(&placement.layout, arena)?),
                StageKind::Op(op) => op.on_cuda(&placement.layout, arena)?.map(CudaPixelStage::Other),
                StageKind::Track(_) => continue,
            };
            let Some(stage) = stage else { continue };
            let plane = arena.zeros(placement.own_plane().map_or(0, |shape| shape.pixels()))?;
            stages.push(Self { placement, stage, plane });
        }
        Ok(stages)
    }

    fn stream(&self) -> ComputeStream {
        if self.placement.is_up_to_shift { ComputeStream::Front } else { ComputeStream::Back }
    }

    fn enter(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if !self.stage.decodes(pass) {
            frame.decode(gpu)?;
        }
        if let Some(shape) = self.placement.own_plane() {
            frame.move_to(self.plane, shape);
        }
        if self.placement.buffer == BufferMode::Copy {
            let copy = DeviceCopy::of(frame.source_image, frame.image, frame.shape().pixels());
            // SAFETY: both are planes of the frame's shape.
            unsafe { copy.launch(frame, gpu) }?;
        }
        self.stage.process(pass, frame, gpu)
    }
}

/// One slot's graphs for one pass.
struct RecordedPass {
    front: CapturedGraph,
    back: CapturedGraph,
    /// The image as it leaves the last stage.
    last_image: DevicePointer<f32>,
}

impl RecordedPass {
    fn new(streams: &GpuStreams, stages: &[CudaStageSlot], pass: Pass, slot: &FrameSlot) -> Result<Self> {
        let run_stages = |stream: ComputeStream, frame: &mut CudaFrame, gpu: &Launcher| {
            let mut done = Vec::new();
            for each in stages.iter().filter(|each| each.stream() == stream && each.placement.runs_in(pass)) {
                each.enter(pass, frame, gpu)?;
                done.push((each, *frame));
            }
            done.iter().rev().try_for_each(|(each, frame)| each.stage.update_history(pass, frame, gpu))
        };
        let mut frame = slot.frame;
        let front = streams.capture(ComputeStream::Front, |gpu| {
            run_stages(ComputeStream::Front, &mut frame, gpu)?;
            move_into_slot(&mut frame, slot.results.state(), gpu)
        })?;
        let back =
            streams.capture(ComputeStream::Back, |gpu| run_stages(ComputeStream::Back, &mut frame, gpu))?;
        Ok(Self { front, back, last_image: frame.image })
    }
}

/// Moves the frame out of the memory that all front graphs share, which the next frame is about to take.
fn move_into_slot(frame: &mut CudaFrame, state: DevicePointer<FrameState>, gpu: &Launcher) -> Result<()> {
    frame.decode(gpu)?;
    // SAFETY: each end is a state, or a plane of the frame's shape.
    unsafe {
        DeviceCopy::of(frame.state, state, 1).launch(frame, gpu)?;
        if frame.image != frame.registration_image {
            DeviceCopy::of(frame.image, frame.registration_image, frame.shape().pixels())
                .launch(frame, gpu)?;
        }
    }
    (frame.state, frame.image) = (state, frame.registration_image);
    Ok(())
}

/// The memory that is downloaded for every frame: its state, its detections, and then their cutouts.
#[derive(Clone, Copy)]
struct FrameResultBuffer {
    start: DevicePointer<u8>,
    bytes: usize,
    /// The length of each list, if it is wanted.
    detections: Option<usize>,
    cutouts: Option<usize>,
}

impl FrameResultBuffer {
    fn new(spec: &ExecutorSpec, arena: &mut CudaArena) -> Result<Self> {
        let (detections, cutouts) = (spec.detection_limit(), spec.cutout_limit());
        let bytes = size_of::<FrameState>()
            + detections.unwrap_or(0) * size_of::<Detection>()
            + cutouts.unwrap_or(0) * size_of::<CutoutPair>();
        Ok(Self { start: arena.zeros(bytes)?, bytes, detections, cutouts })
    }

    fn state(self) -> DevicePointer<FrameState> {
        self.start.cast()
    }

    fn lists(self) -> DetectionLists {
        let detections = self.state().after(1);
        let cutouts = detections.after(self.detections.unwrap_or(0));
        DetectionLists { detections, cutouts, cutout_limit: self.cutouts.unwrap_or(0) as u32 }
    }

    /// Splits a downloaded block into its parts.
    fn parse(self, bytes: &[u8]) -> (FrameState, Option<&[Detection]>, Option<&[CutoutPair]>) {
        let (state, lists) = bytes.split_at(size_of::<FrameState>());
        let (detections, cutouts) = lists.split_at(self.detections.unwrap_or(0) * size_of::<Detection>());
        let state: FrameState = bytemuck::pod_read_unaligned(state);
        let found = |limit: usize| limit.min(state.peaks as usize);
        (
            state,
            self.detections.map(|limit| &bytemuck::cast_slice(detections)[..found(limit)]),
            self.cutouts.map(|limit| &bytemuck::cast_slice(cutouts)[..found(limit)]),
        )
    }
}

/// The device memory of one frame in flight.
struct FrameSlot {
    /// Room for a frame of the widest samples, which it shares with another slot.
    raw: DevicePointer<u32>,
    /// The frame as the first stage gets it.
    frame: CudaFrame,
    results: FrameResultBuffer,
    /// Room for the last stage's image, if that may be wanted.
    image: Option<DevicePointer<f32>>,
    /// Indexed by `Pass`. Without `shift`, only the search pass is recorded.
    passes: Vec<Option<RecordedPass>>,
}

impl FrameSlot {
    /// Allocates every slot, with nothing recorded yet.
    fn allocate_all(spec: &ExecutorSpec, arena: &mut CudaArena) -> Result<Vec<Self>> {
        let results = (0..GpuStreams::SLOTS).map(|_| FrameResultBuffer::new(spec, arena));
        let results = results.collect::<Result<Vec<_>>>()?;
        let is_shift_first = spec.plan.search.shift.as_ref().is_some_and(|shift| shift.index == 0);
        let lists = results.iter().map(|block| block.lists());
        let frames = CudaFrame::for_slots(spec.layouts, is_shift_first, lists, arena)?;
        let raws =
            (0..GpuStreams::UPLOAD_BUFFERS).map(|_| arena.zeros(spec.layouts.searched().input.pixels()));
        let raws = raws.collect::<Result<Vec<_>>>()?;
        let slot = |((frame, results), &raw)| {
            let image = spec.images.then(|| arena.zeros(spec.layouts.last().shape.pixels())).transpose()?;
            Ok(Self { raw, frame, results, image, passes: Vec::new() })
        };
        frames.into_iter().zip(results).zip(raws.iter().cycle()).map(slot).collect()
    }
}

/// The copies that bring one stage's output to the host.
struct StageOutputDownload {
    placement: StageRunSpec,
    stream: ComputeStream,
    /// Indexed by slot. The stage has one buffer, which the next frame may overwrite before the download.
    copies: Vec<DeviceCopy>,
    pool: BufferPool,
}

impl StageOutputDownload {
    fn new(slot: &CudaStageSlot, gpu: &Gpu, arena: &mut CudaArena) -> Result<Option<Self>> {
        let Some((from, count)) = slot.stage.stage_output() else { return Ok(None) };
        let copies = (0..GpuStreams::SLOTS).map(|_| Ok(DeviceCopy::of(from, arena.zeros(count)?, count)));
        let copies = copies.collect::<Result<_>>()?;
        Ok(Some(Self { placement: slot.placement, stream: slot.stream(), copies, pool: gpu.pinned_pool() }))
    }
}

pub struct CudaExecutor {
    // This comes first, so that the device is idle before anything that it uses is dropped.
    streams: GpuStreams,
    stages: Vec<CudaStageSlot>,
    slots: Vec<FrameSlot>,
    outputs: Vec<StageOutputDownload>,
    last_shape: Shape,
    /// Pinned memory for the result blocks, and for the images that are kept.
    results: BufferPool,
    images: BufferPool,
    /// The slot of the frame that caused a halt, until the executor resumes.
    halted_slot: Option<usize>,
    halted_image: Vec<f32>,
    arena: CudaArena,
}

impl CudaExecutor {
    /// Allocates the stages and records their graphs.
    pub fn new(spec: &ExecutorSpec, gpu: &Gpu, mode: StreamMode) -> Result<Self> {
        let searched = spec.layouts.searched();
        let (arena, (stages, mut slots, outputs)) =
            CudaArena::build(gpu, |arena| Self::allocate(spec, gpu, arena))?;
        let streams = GpuStreams::new(gpu, mode)?;
        for slot in &mut slots {
            for pass in Pass::ALL {
                let record = || RecordedPass::new(&streams, &stages, pass, slot);
                slot.passes.push((searched.registered || pass == Pass::Search).then(record).transpose()?);
            }
        }
        Ok(Self {
            streams,
            stages,
            slots,
            outputs,
            last_shape: spec.layouts.last().shape,
            results: gpu.pinned_pool(),
            images: gpu.pinned_pool(),
            halted_slot: None,
            halted_image: zeroed(if searched.registered { searched.shape.pixels() } else { 0 })?,
            arena,
        })
    }

    /// How many bytes of the device [`Self::new`] would allocate.
    pub fn bytes_needed(spec: &ExecutorSpec, gpu: &Gpu) -> Result<usize> {
        CudaArena::count(gpu, |arena| Self::allocate(spec, gpu, arena))
    }

    fn allocate(
        spec: &ExecutorSpec,
        gpu: &Gpu,
        arena: &mut CudaArena,
    ) -> Result<(Vec<CudaStageSlot>, Vec<FrameSlot>, Vec<StageOutputDownload>)> {
        let stages = CudaStageSlot::allocate_all(spec, arena)?;
        let slots = FrameSlot::allocate_all(spec, arena)?;
        let output = |stage| StageOutputDownload::new(stage, gpu, arena).transpose();
        let outputs = stages.iter().filter_map(output).collect::<Result<_>>()?;
        Ok((stages, slots, outputs))
    }

    /// What is downloaded of a frame, in order: its result block, each stage's output, and perhaps its image.
    fn downloads(&self, slot: usize, image: Option<DeviceCopy>) -> Result<Vec<DownloadRange>> {
        let FrameResultBuffer { start, bytes, .. } = self.slots[slot].results;
        let mut downloads = vec![DownloadRange { from: start, into: self.results.take(bytes)? }];
        let outputs = self.outputs.iter().map(|output| (output.copies[slot], &output.pool));
        for (DeviceCopy { into, words, .. }, pool) in outputs.chain(image.map(|copy| (copy, &self.images))) {
            downloads.push(DownloadRange { from: into.bytes(), into: pool.take(size_of::<u32>() * words)? });
        }
        Ok(downloads)
    }

    /// Queues a frame. `replay_back` starts its back graph.
    fn enqueue(
        &mut self,
        FramePass { image, pass, params, masters, keeps_image, .. }: &FramePass,
        mut replay_back: impl FnMut(&CapturedGraph, &Launcher) -> Result<()>,
    ) -> Result<()> {
        if let (Some(masters), Some(CudaStageSlot { stage: CudaPixelStage::Calibrate(stage), .. })) =
            (masters, self.stages.first_mut())
        {
            stage.set_masters(masters, &self.streams)?;
        }
        let slot = self.streams.next_slot();
        let FrameSlot { raw, frame, image: kept_image, passes, .. } = &self.slots[slot];
        let (shape, encoding) = (frame.shape(), image.encoding);
        ensure!(image.bytes.len() == shape.pixels() * encoding.sample.bytes(), "the frame is not {shape}");
        let recorded = passes[*pass as usize].as_ref().context("the plan has no such pass")?;
        let upload = FrameUpload { params: *params, samples: RawSamples::new(*raw, encoding) };
        let image_copy = kept_image
            .filter(|_| *keeps_image)
            .map(|into| DeviceCopy::of(recorded.last_image, into, self.last_shape.pixels()));
        let downloads = self.downloads(slot, image_copy)?;
        let compute = |stream, gpu: &Launcher| {
            match stream {
                ComputeStream::Front => {
                    // SAFETY: the slot was sized for this frame.
                    unsafe { gpu.queue(kernel::frame_arrive, LaunchGrid::single(1), *frame, upload) }?;
                    recorded.front.replay()?;
                }
                ComputeStream::Back => replay_back(&recorded.back, gpu)?,
            }
            let outputs = self.outputs.iter().filter(|output| output.stream == stream);
            // SAFETY: each copy's ends were allocated for it.
            (outputs.map(|output| output.copies[slot]))
                .chain(image_copy.filter(|_| stream == ComputeStream::Back))
                .try_for_each(|copy| unsafe { copy.launch(frame, gpu) })
        };
        self.halted_slot.take_if(|_| params.resume != 0);
        // SAFETY: the slot has the lengths checked and taken above, and shares only `raw`, in turn.
        unsafe { self.streams.submit(params.index, image, raw.bytes(), compute, downloads) }
    }
}

impl Executor for CudaExecutor {
    fn depth(&self) -> usize {
        GpuStreams::SLOTS
    }

    fn persistent_bytes(&self) -> usize {
        self.arena.persistent_ranges().iter().map(|(_, length)| length).sum()
    }

    fn submit(&mut self, job: &FramePass) -> Result<()> {
        trace::in_span("submit", Some(job.params.index), || self.enqueue(job, |graph, _| graph.replay()))
    }

    fn collect(&mut self) -> Result<PassResult> {
        let CompletedFrame { slot, downloads, timings } = self.streams.collect()?;
        let mut buffers = downloads.into_iter().map(|download| download.into);
        let results = buffers.next().context("the frame left no results")?;
        let (state, detections, cutouts) = self.slots[slot].results.parse(&results);
        let (detections, cutouts) = (detections.map(Vec::from), cutouts.map(Arc::from));
        if state.halted() {
            self.halted_slot.get_or_insert(slot);
        }
        let stage_output = (self.outputs.iter().zip(&mut buffers))
            .map(|(output, bytes)| output.placement.output(bytemuck::cast_slice(&bytes)))
            .collect();
        let image = buffers.next().map(|bytes| FloatImage { shape: self.last_shape, bytes });
        Ok(PassResult { state, detections, cutouts, image, stage_output, timings })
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

    fn halted_image(&mut self) -> Result<&[f32]> {
        let slot = &self.slots[self.halted_slot.context("the executor is not halted")?];
        // SAFETY: both are planes of the shape that `shift` sees.
        unsafe { self.streams.read(slot.frame.registration_image, &mut self.halted_image) }?;
        Ok(&self.halted_image)
    }

    fn set_defects(&mut self, defects: &[DefectPixel]) -> Result<()> {
        // Without `shift` there are none, and no room for a halted image either.
        let room = max_defect_pixels(self.halted_image.len());
        ensure!(defects.len() <= room, "there are too many defects");
        // SAFETY: the slots share room for that many.
        unsafe { self.streams.write(defects, self.slots[0].frame.defects) }
    }

    fn set_reference_stars(&mut self, reference_stars: &[ReferenceStar]) -> Result<()> {
        ensure!(reference_stars.len() <= MAX_REFERENCE_STARS, "there are too many reference stars");
        // SAFETY: the slots share room for that many.
        unsafe { self.streams.write(reference_stars, self.slots[0].frame.reference_stars) }
    }

    fn frame_store(&self) -> Option<Box<dyn FrameStore + '_>> {
        self.stages.iter().find_map(|slot| match &slot.stage {
            CudaPixelStage::Stack(stack) => Some(stack.frame_store(&self.streams)),
            CudaPixelStage::Calibrate(_) | CudaPixelStage::Other(_) => None,
        })
    }

    fn save(&mut self, saved: &mut dyn Write) -> Result<()> {
        const PIECE_BYTES: usize = 4 << 20;
        let mut room = vec![0; PIECE_BYTES];
        for &(pointer, length) in self.arena.persistent_ranges() {
            for start in (0..length).step_by(PIECE_BYTES) {
                let piece = &mut room[..PIECE_BYTES.min(length - start)];
                // SAFETY: the arena allocated that length.
                unsafe { self.streams.read(pointer.after(start), piece) }?;
                saved.write_all(piece)?;
            }
        }
        Ok(())
    }

    fn restore(&mut self, mut saved: &[u8]) -> Result<()> {
        self.arena.persistent_ranges().iter().try_for_each(|&(pointer, length)| {
            let part = saved.split_off(..length).context("the saved state is too short")?;
            // SAFETY: the arena allocated that length.
            unsafe { self.streams.write(part, pointer) }
        })
    }
}
