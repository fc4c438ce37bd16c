//! The line on the CPU. One frame at a time, each stage spread over the cores.

use std::time::Instant;

use anyhow::{Context, Result};
use multiversion::multiversion;
use rayon::prelude::*;

use super::{Engine, Job, Line, Outcome, detection_limit};
use crate::backend::cpu::{self, Arena};
use crate::backend::cuda::Timings;
use crate::buffer::Pool;
use crate::frame::{Encoding, Image};
use crate::layout::Layout;
use crate::stages::common::state::{Anchor, Verdict};
use crate::stages::common::workspace::CpuFrame;
use crate::stages::common::{CpuStage, Pass};

pub struct CpuLine {
    frame: CpuFrame,
    stages: Vec<Box<dyn CpuStage>>,
    detects: bool,
    /// Memory for the images, if they are kept.
    images: Option<Pool>,
    done: Option<Outcome>,
}

impl CpuLine {
    pub fn new(engine: &Engine, layout: &Layout) -> Result<Self> {
        Arena::build(|arena| {
            let stages =
                engine.plan.stages.iter().filter_map(|stage| stage.on_cpu(layout, arena).transpose());
            Ok(Self {
                stages: stages.collect::<Result<_>>()?,
                frame: CpuFrame::new(layout, arena)?,
                detects: detection_limit(engine.plan).is_some(),
                images: engine.images.then(Pool::on_heap),
                done: None,
            })
        })
    }

    fn process(&mut self, Job { image, pass, cue }: &Job) {
        let frame = &mut self.frame;
        (frame.state.cue, frame.state.verdict, frame.state.peaks) = (*cue, Verdict::CLEAR, 0);
        let arrived = if frame.arrived.is_empty() { &mut frame.image } else { &mut frame.arrived };
        let stored_rows = image.bytes.par_chunks(image.shape.width * image.encoding.sample.bytes());
        (cpu::rows(arrived, image.shape.width).zip(stored_rows))
            .for_each(|((_, row), stored)| decode(&image.encoding, stored, row));
        for stage in &mut self.stages {
            stage.process(*pass, frame);
            if frame.state.halted() {
                return;
            }
        }
        self.stages.iter_mut().for_each(|stage| stage.absorb(*pass, frame));
    }

    fn copy_image(&self, pool: &Pool) -> Result<Image> {
        let pixels = bytemuck::cast_slice(&self.frame.image);
        let mut bytes = pool.take(pixels.len())?;
        bytes.copy_from_slice(pixels);
        Ok(Image { shape: self.frame.shape, bytes })
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn decode(encoding: &Encoding, stored: &[u8], values: &mut [f32]) {
    encoding.decode(stored, values);
}

impl Line for CpuLine {
    fn depth(&self) -> usize {
        1
    }

    fn submit(&mut self, job: &Job) -> Result<()> {
        let started = Instant::now();
        // On one of the pool's own threads, each parallel step starts without a thread being woken.
        rayon::scope(|_| self.process(job));
        let timings = Some(Timings { compute: started.elapsed().as_secs_f64(), ..Timings::default() });
        let pool = self.images.as_ref().filter(|_| job.pass == Pass::Search);
        self.done = Some(Outcome {
            state: self.frame.state,
            image: pool.map(|pool| self.copy_image(pool)).transpose()?,
            detections: self.detects.then(|| std::mem::take(&mut self.frame.detections)),
            timings,
        });
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome> {
        self.done.take().context("no frame is in the line")
    }

    fn halted_image(&mut self) -> Result<&[f32]> {
        Ok(&self.frame.image)
    }

    fn set_anchors(&mut self, anchors: &[Anchor]) -> Result<()> {
        self.frame.anchors = anchors.to_vec();
        Ok(())
    }
}
