//! The line on the CPU. One frame at a time, each stage spread over the cores.

use std::io::{Read, Write};
use std::time::Instant;

use anyhow::{Context, Result};
use multiversion::multiversion;
use rayon::prelude::*;

use super::{Engine, Job, Line, Outcome, cutout_limit, detection_limit, ensure_fits};
use crate::backend::cpu::{self, Arena};
use crate::backend::cuda::Timings;
use crate::buffer::{Pool, zeroed};
use crate::cutout::Cutout;
use crate::frame::{Detection, Encoding, Image};
use crate::layout::Layout;
use crate::stages::common::CpuStage;
use crate::stages::common::state::{Anchor, Verdict};
use crate::stages::common::workspace::CpuFrame;

pub struct CpuLine {
    frame: CpuFrame,
    stages: Vec<Box<dyn CpuStage>>,
    detects: bool,
    cutout_limit: Option<usize>,
    kept_bytes: usize,
    /// Memory for the images that are kept.
    images: Pool,
    done: Option<Outcome>,
}

impl CpuLine {
    pub fn new(engine: &Engine, layout: &Layout) -> Result<Self> {
        let mut line = Arena::build(|arena| {
            let stages =
                engine.plan.stages.iter().filter_map(|stage| stage.on_cpu(layout, arena).transpose());
            Ok(Self {
                stages: stages.collect::<Result<_>>()?,
                frame: CpuFrame::new(layout, arena)?,
                detects: detection_limit(engine.plan).is_some(),
                cutout_limit: cutout_limit(engine, layout.shape),
                kept_bytes: 0,
                images: Pool::on_heap(),
                done: None,
            })
        })?;
        line.kept_bytes = line.kept().map(|part| part.len()).sum();
        Ok(line)
    }

    fn kept(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let state = bytemuck::bytes_of_mut(&mut self.frame.state);
        self.stages.iter_mut().flat_map(|stage| stage.kept()).chain([state])
    }

    fn cutout(&self, detection: &Detection) -> Cutout {
        let (image, noise) = (self.frame.plane(), self.frame.state.noise);
        let sigmas = |x, y| if image.holds([x, y], 1) { image.at(x, y) / noise } else { f32::NAN };
        Cutout::around([detection.x, detection.y], sigmas)
    }

    fn process(&mut self, Job { image, pass, cue, .. }: &Job) {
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

    fn copy_image(&self) -> Result<Image> {
        let pixels = bytemuck::cast_slice(&self.frame.image);
        let mut bytes = self.images.take(pixels.len())?;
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
        let cutouts =
            |limit| self.frame.detections.iter().take(limit).map(|found| self.cutout(found)).collect();
        self.done = Some(Outcome {
            state: self.frame.state,
            image: job.keeps_image.then(|| self.copy_image()).transpose()?,
            cutouts: self.cutout_limit.map(cutouts),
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

    fn kept_bytes(&self) -> usize {
        self.kept_bytes
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        let mut saved = zeroed(self.kept_bytes)?;
        let mut rest = &mut saved[..];
        self.kept().try_for_each(|part| rest.write_all(part))?;
        Ok(saved)
    }

    fn restore(&mut self, saved: Vec<u8>) -> Result<()> {
        ensure_fits(&saved, self)?;
        let mut rest = &saved[..];
        Ok(self.kept().try_for_each(|part| rest.read_exact(part))?)
    }
}
