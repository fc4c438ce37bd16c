//! The executor on the CPU. It runs one frame at a time, and each stage spreads its work over the cores.

use std::io::{Read, Write};
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use multiversion::multiversion;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{BufferMode, Executor, ExecutorSpec, FramePass, PassResult, StageRunSpec};
use crate::backend::cpu::{self, CpuArena};
use crate::backend::cuda::GpuTimings;
use crate::core::buffer::BufferPool;
use crate::core::cutout::CutoutPair;
use crate::core::frame::{FloatImage, SampleEncoding};
use crate::core::trace;
use crate::stages::StageKind;
use crate::stages::common::state::{DefectPixel, ReferenceStar, RegistrationStatus};
use crate::stages::common::workspace::CpuFrame;
use crate::stages::common::{CpuStage, Pass};
use crate::stages::search::CpuPixelStage;
use crate::stages::search::detect::take_cutouts;
use crate::stages::search::stack::FrameStore;

/// A thread that gets fewer rows of a frame costs more to wake than it saves.
const ROWS_PER_THREAD: usize = 2 * cpu::BAND;

/// A stage, with the buffer that the executor holds for it.
struct CpuStageSlot {
    placement: StageRunSpec,
    stage: CpuPixelStage,
    /// The stage's own plane, if it has one. While the frame uses that, this holds the stage's input.
    plane: Vec<f32>,
}

impl CpuStageSlot {
    fn enter(&mut self, pass: Pass, frame: &mut CpuFrame) {
        match self.placement.buffer {
            BufferMode::Same => self.stage.process(pass, frame),
            BufferMode::Copy => {
                self.plane.copy_from_slice(&frame.image);
                mem::swap(&mut frame.image, &mut self.plane);
                self.stage.process(pass, frame);
            }
            BufferMode::New(shape) => {
                frame.source_image = mem::replace(&mut frame.image, mem::take(&mut self.plane));
                frame.shape = shape;
                self.stage.process(pass, frame);
                self.plane = mem::take(&mut frame.source_image);
            }
        }
    }

    /// Gives the frame back the image that it came with.
    fn leave(&mut self, frame: &mut CpuFrame) {
        if self.placement.buffer != BufferMode::Same {
            mem::swap(&mut frame.image, &mut self.plane);
            frame.shape = self.placement.layout.shape;
        }
    }
}

pub struct CpuExecutor {
    frame: CpuFrame,
    stages: Vec<CpuStageSlot>,
    /// How many stages the frame has entered and not left. A halted frame stays, for the host to examine.
    entered: usize,
    has_detect: bool,
    cutout_limit: Option<usize>,
    persistent_bytes: usize,
    /// Memory for the images that are kept.
    images: BufferPool,
    /// Used in place of the global pool when frames are too small to keep all of its threads busy.
    small_pool: Option<Arc<ThreadPool>>,
    result: Option<PassResult>,
}

impl CpuExecutor {
    /// Allocates the stages. `jobs` engines share the cores, this one included.
    pub fn new(spec: &ExecutorSpec, jobs: usize) -> Result<Self> {
        let mut executor = CpuArena::build(|arena| Self::allocate(spec, arena))?;
        executor.persistent_bytes = executor.persistent().map(|part| part.len()).sum();
        let useful = spec.layouts.searched().shape.height.div_ceil(ROWS_PER_THREAD);
        // A stage such as `similar` has far more work than the frame's size suggests.
        let has_ops = spec.plan.stages.iter().any(|stage| matches!(stage.kind(), StageKind::Op(_)));
        if useful < rayon::current_num_threads() && !has_ops && jobs == 1 {
            let pool =
                ThreadPoolBuilder::new().num_threads(useful).thread_name(|index| format!("pixels-{index}"));
            executor.small_pool = Some(Arc::new(pool.build().context("can't start the threads")?));
        }
        Ok(executor)
    }

    /// How many bytes [`Self::new`] would allocate.
    pub fn bytes_needed(spec: &ExecutorSpec) -> Result<usize> {
        CpuArena::count(|arena| Self::allocate(spec, arena))
    }

    fn allocate(spec: &ExecutorSpec, arena: &mut CpuArena) -> Result<Self> {
        let mut stages = Vec::new();
        for (placement, kind) in spec.placements() {
            let stage = match kind {
                StageKind::Search(stage) => Some(stage.on_cpu(&placement.layout, arena)?),
                StageKind::Op(op) => op.on_cpu(&placement.layout, arena)?.map(CpuPixelStage::Other),
                StageKind::Track(_) => continue,
            };
            let Some(stage) = stage else { continue };
            let plane = arena.zeros(placement.own_plane().map_or(0, |shape| shape.pixels()))?;
            stages.push(CpuStageSlot { placement, stage, plane });
        }
        Ok(Self {
            stages,
            entered: 0,
            frame: CpuFrame::new(spec.layouts, arena)?,
            has_detect: spec.detection_limit().is_some(),
            cutout_limit: spec.cutout_limit(),
            persistent_bytes: 0,
            images: BufferPool::on_heap(),
            small_pool: None,
            result: None,
        })
    }

    fn persistent(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let state = bytemuck::bytes_of_mut(&mut self.frame.state);
        self.stages.iter_mut().flat_map(|slot| slot.stage.persistent()).chain([state])
    }

    /// Decodes the frame's samples into the first stage's input.
    fn load(&mut self, FramePass { image, params, masters, .. }: &FramePass) {
        self.unwind(|_, _| {});
        if let (Some(masters), Some(CpuStageSlot { stage: CpuPixelStage::Calibrate(stage), .. })) =
            (masters, self.stages.first_mut())
        {
            stage.set_masters(masters);
        }
        let frame = &mut self.frame;
        (frame.state.params, frame.state.registration, frame.state.peaks) =
            (*params, RegistrationStatus::REGISTERED, 0);
        let stored_rows = image.bytes.par_chunks(image.shape.width * image.encoding.sample.bytes());
        (cpu::rows(&mut frame.image, image.shape.width).zip(stored_rows))
            .for_each(|((_, row), stored)| decode(&image.encoding, stored, row));
    }

    /// Runs the stages to the last or to a halt, and returns the cutouts that were taken on the way.
    fn process(&mut self, pass: Pass) -> Option<Arc<[CutoutPair]>> {
        let (frame, mut cutouts) = (&mut self.frame, None);
        for slot in self.stages.iter_mut().take_while(|slot| slot.placement.runs_in(pass)) {
            slot.enter(pass, frame);
            self.entered += 1;
            if frame.state.halted() {
                break;
            }
            if let Some(limit) = self.cutout_limit.filter(|_| slot.placement.is_detect) {
                cutouts = Some(take_cutouts(frame, limit).into());
            }
        }
        cutouts
    }

    /// Goes back through the stages, and shows each one the frame as that stage left it.
    fn unwind(&mut self, visit: impl Fn(&mut dyn CpuStage, &CpuFrame)) {
        for slot in self.stages[..mem::take(&mut self.entered)].iter_mut().rev() {
            visit(&mut *slot.stage, &self.frame);
            slot.leave(&mut self.frame);
        }
    }

    fn run(&mut self, job: &FramePass) -> Result<PassResult> {
        let started = Instant::now();
        self.load(job);
        let cutouts = self.process(job.pass);
        let is_complete = !self.frame.state.halted();
        let image = (is_complete && job.keeps_image).then(|| self.copy_image()).transpose()?;
        if is_complete {
            self.unwind(|stage, frame| stage.update_history(job.pass, frame));
        }
        let searched = if is_complete && job.pass == Pass::Search { &self.stages[..] } else { &[] };
        let output = |slot: &CpuStageSlot| Some(slot.placement.output(slot.stage.stage_output()?));
        Ok(PassResult {
            state: self.frame.state,
            image,
            cutouts,
            stage_output: searched.iter().filter_map(output).collect(),
            detections: self.has_detect.then(|| mem::take(&mut self.frame.detections)),
            timings: Some(GpuTimings { compute: started.elapsed().as_secs_f64(), ..GpuTimings::default() }),
        })
    }

    fn copy_image(&self) -> Result<FloatImage> {
        let pixels = bytemuck::cast_slice(&self.frame.image);
        let mut bytes = self.images.take(pixels.len())?;
        bytes.copy_from_slice(pixels);
        Ok(FloatImage { shape: self.frame.shape, bytes })
    }
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn decode(encoding: &SampleEncoding, stored: &[u8], values: &mut [f32]) {
    encoding.decode(stored, values);
}

impl Executor for CpuExecutor {
    fn depth(&self) -> usize {
        1
    }

    fn persistent_bytes(&self) -> usize {
        self.persistent_bytes
    }

    fn submit(&mut self, job: &FramePass) -> Result<()> {
        let run = || match self.small_pool.clone() {
            Some(pool) => pool.install(|| self.run(job)),
            None => cpu::in_pool(|| self.run(job)),
        };
        self.result = Some(trace::in_span("compute", Some(job.params.index), run)?);
        Ok(())
    }

    fn collect(&mut self) -> Result<PassResult> {
        self.result.take().context("no frame is in flight")
    }

    fn time(&mut self, job: &FramePass) -> Result<f64> {
        self.load(job);
        let started = Instant::now();
        cpu::in_pool(|| self.process(job.pass));
        Ok(started.elapsed().as_secs_f64())
    }

    fn halted_image(&mut self) -> Result<&[f32]> {
        Ok(&self.frame.image)
    }

    fn set_defects(&mut self, defects: &[DefectPixel]) -> Result<()> {
        self.frame.defects = defects.to_vec();
        Ok(())
    }

    fn set_reference_stars(&mut self, reference_stars: &[ReferenceStar]) -> Result<()> {
        self.frame.reference_stars = reference_stars.to_vec();
        Ok(())
    }

    fn frame_store(&self) -> Option<Box<dyn FrameStore + '_>> {
        self.stages.iter().find_map(|slot| match &slot.stage {
            CpuPixelStage::Stack(stack) => Some(stack.frame_store()),
            CpuPixelStage::Calibrate(_) | CpuPixelStage::Other(_) => None,
        })
    }

    fn save(&mut self, saved: &mut dyn Write) -> Result<()> {
        Ok(self.persistent().try_for_each(|part| saved.write_all(part))?)
    }

    fn restore(&mut self, mut saved: &[u8]) -> Result<()> {
        Ok(self.persistent().try_for_each(|part| saved.read_exact(part))?)
    }
}
