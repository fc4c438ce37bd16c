//! The line on the CPU. One frame at a time, each stage spread over the cores.

use std::io::{Read, Write};
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use multiversion::multiversion;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::route::{BufferMode, StagePlacement, route};
use super::{Engine, Executor, FramePass, PassResult, cutout_limit, detection_limit, ensure_fits};
use crate::backend::cpu::{self, CpuArena};
use crate::backend::cuda::GpuTimings;
use crate::core::buffer::{BufferPool, zeroed};
use crate::core::cutout::Cutout;
use crate::core::frame::{Detection, FloatImage, SampleEncoding};
use crate::core::layout::StageLayouts;
use crate::core::table::StageOutput;
use crate::core::trace;
use crate::stages::Config;
use crate::stages::common::frame_store::FrameStore;
use crate::stages::common::state::{ReferenceStar, RegistrationStatus};
use crate::stages::common::workspace::CpuFrame;
use crate::stages::common::{CpuStage, Pass};

/// A thread that gets fewer rows of a frame costs more to wake than it saves.
const ROWS_PER_THREAD: usize = 2 * cpu::BAND;

/// A stage in its place.
struct CpuStageSlot {
    leg: StagePlacement,
    stage: Box<dyn CpuStage>,
    /// The leg's own plane, if it has one; while the frame has that, the image that it was given.
    plane: Vec<f32>,
}

impl CpuStageSlot {
    fn enter(&mut self, pass: Pass, frame: &mut CpuFrame) {
        match self.leg.canvas {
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
        if self.leg.canvas != BufferMode::Same {
            mem::swap(&mut frame.image, &mut self.plane);
            frame.shape = self.leg.layout.shape;
        }
    }

    fn stage_output(&self) -> Option<StageOutput> {
        let StagePlacement { stage, layout, .. } = self.leg;
        Some(StageOutput { stage, layout, words: self.stage.stage_output()?.to_vec() })
    }
}

pub struct CpuExecutor {
    frame: CpuFrame,
    steps: Vec<CpuStageSlot>,
    /// How many of them the frame has entered and not left. A halted one stays, for the host to look at.
    entered: usize,
    detects: bool,
    cutout_limit: Option<usize>,
    persistent_bytes: usize,
    /// Memory for the images that are kept.
    images: BufferPool,
    /// For frames that are too small for all the threads.
    few_threads: Option<Arc<ThreadPool>>,
    done: Option<PassResult>,
}

impl CpuExecutor {
    pub fn new(engine: &Engine, layouts: &StageLayouts) -> Result<Self> {
        let mut line = CpuArena::build(|arena| Self::allocate(engine, layouts, arena))?;
        line.persistent_bytes = line.persistent().map(|part| part.len()).sum();
        let useful = layouts.searched().shape.height.div_ceil(ROWS_PER_THREAD);
        let is_light = engine.plan.stages.iter().all(Config::is_light);
        if useful < rayon::current_num_threads() && is_light && engine.jobs == 1 {
            let pool =
                ThreadPoolBuilder::new().num_threads(useful).thread_name(|index| format!("few-{index}"));
            line.few_threads = Some(Arc::new(pool.build().context("can't start the threads")?));
        }
        Ok(line)
    }

    pub fn allocate(engine: &Engine, layouts: &StageLayouts, arena: &mut CpuArena) -> Result<Self> {
        let mut steps = Vec::new();
        for (leg, config) in route(engine.plan, layouts) {
            let Some(stage) = config.on_cpu(&leg.layout, arena)? else { continue };
            let plane = arena.zeros(leg.own_plane().map_or(0, |shape| shape.pixels()))?;
            steps.push(CpuStageSlot { leg, stage, plane });
        }
        Ok(Self {
            steps,
            entered: 0,
            frame: CpuFrame::new(layouts, arena)?,
            detects: detection_limit(engine.plan).is_some(),
            cutout_limit: cutout_limit(engine, layouts.searched().shape),
            persistent_bytes: 0,
            images: BufferPool::on_heap(),
            few_threads: None,
            done: None,
        })
    }

    fn persistent(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let state = bytemuck::bytes_of_mut(&mut self.frame.state);
        self.steps.iter_mut().flat_map(|step| step.stage.persistent()).chain([state])
    }

    fn arrive(&mut self, FramePass { image, params, .. }: &FramePass) {
        self.unwind(|_, _| {});
        let frame = &mut self.frame;
        (frame.state.params, frame.state.registration, frame.state.peaks) =
            (*params, RegistrationStatus::REGISTERED, 0);
        let stored_rows = image.bytes.par_chunks(image.shape.width * image.encoding.sample.bytes());
        (cpu::rows(&mut frame.image, image.shape.width).zip(stored_rows))
            .for_each(|((_, row), stored)| decode(&image.encoding, stored, row));
    }

    /// Runs down the line, to its end or to a halt, and returns the cut-outs that were taken on the way.
    fn process(&mut self, pass: Pass) -> Option<Vec<Cutout>> {
        let (frame, mut cutouts) = (&mut self.frame, None);
        for step in self.steps.iter_mut().take_while(|step| step.leg.takes(pass)) {
            step.enter(pass, frame);
            self.entered += 1;
            if frame.state.halted() {
                break;
            }
            if let Some(limit) = self.cutout_limit.filter(|_| step.leg.detects) {
                let first = frame.detections.par_iter().take(limit).with_min_len(8);
                cutouts = Some(first.map(|found| cutout(frame, found)).collect());
            }
        }
        cutouts
    }

    /// Goes back up the line, and shows each stage the frame as it left it.
    fn unwind(&mut self, visit: impl Fn(&mut dyn CpuStage, &CpuFrame)) {
        for step in self.steps[..mem::take(&mut self.entered)].iter_mut().rev() {
            visit(&mut *step.stage, &self.frame);
            step.leave(&mut self.frame);
        }
    }

    fn pass(&mut self, job: &FramePass) -> Result<PassResult> {
        let started = Instant::now();
        self.arrive(job);
        let cutouts = self.process(job.pass);
        let is_clear = !self.frame.state.halted();
        let image = (is_clear && job.keeps_image).then(|| self.copy_image()).transpose()?;
        if is_clear {
            self.unwind(|stage, frame| stage.update_history(job.pass, frame));
        }
        let searched = if is_clear && job.pass == Pass::Search { &self.steps[..] } else { &[] };
        Ok(PassResult {
            state: self.frame.state,
            image,
            cutouts,
            stage_output: searched.iter().filter_map(CpuStageSlot::stage_output).collect(),
            detections: self.detects.then(|| mem::take(&mut self.frame.detections)),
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

#[multiversion(targets("x86_64+avx2"))]
fn cutout(frame: &CpuFrame, detection: &Detection) -> Cutout {
    let (image, noise) = (frame.plane(), frame.state.noise);
    let sigmas = |x, y| if image.holds([x, y], 1) { image.at(x, y) / noise } else { f32::NAN };
    Cutout::around([detection.x, detection.y], sigmas)
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn decode(encoding: &SampleEncoding, stored: &[u8], values: &mut [f32]) {
    encoding.decode(stored, values);
}

impl Executor for CpuExecutor {
    fn depth(&self) -> usize {
        1
    }

    fn submit(&mut self, job: &FramePass) -> Result<()> {
        // On one of the pool's own threads, each parallel step starts without a thread being woken.
        let pass = || match self.few_threads.clone() {
            Some(pool) => pool.install(|| self.pass(job)),
            None => rayon::scope(|_| self.pass(job)),
        };
        self.done = Some(trace::during("compute", Some(job.params.index), pass)?);
        Ok(())
    }

    fn time(&mut self, job: &FramePass) -> Result<f64> {
        self.arrive(job);
        let started = Instant::now();
        rayon::scope(|_| self.process(job.pass));
        Ok(started.elapsed().as_secs_f64())
    }

    fn collect(&mut self) -> Result<PassResult> {
        self.done.take().context("no frame is in the line")
    }

    fn halted_image(&mut self) -> Result<&[f32]> {
        Ok(&self.frame.image)
    }

    fn set_reference_stars(&mut self, reference_stars: &[ReferenceStar]) -> Result<()> {
        self.frame.reference_stars = reference_stars.to_vec();
        Ok(())
    }

    fn frame_store(&self) -> Option<Box<dyn FrameStore + '_>> {
        self.steps.iter().find_map(|step| step.stage.frame_store())
    }

    fn persistent_bytes(&self) -> usize {
        self.persistent_bytes
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        let mut saved = zeroed(self.persistent_bytes)?;
        let mut rest = &mut saved[..];
        self.persistent().try_for_each(|part| rest.write_all(part))?;
        Ok(saved)
    }

    fn restore(&mut self, saved: Vec<u8>) -> Result<()> {
        ensure_fits(&saved, self)?;
        let mut rest = &saved[..];
        Ok(self.persistent().try_for_each(|part| rest.read_exact(part))?)
    }
}
