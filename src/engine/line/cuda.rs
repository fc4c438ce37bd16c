//! The line on a GPU. Each pass is recorded once; a frame then costs the host three launches, two or
//! three copies and one wait.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::recording::{Recording, Step, Words};
use super::results::Results;
use super::route::Leg;
use super::{Engine, Job, Line, Outcome, cutout_limit, detection_limit, ensure_fits};
use crate::backend::cuda::{Arena, Collected, Download, Gpu, Graph, Grid, Half, Launcher, Pointer, Transfer};
use crate::buffer::{Pool, zeroed};
use crate::frame::{Image, Shape};
use crate::layout::Layouts;
use crate::stages::common::Pass;
use crate::stages::common::samples::Samples;
use crate::stages::common::shelf::Shelf;
use crate::stages::common::state::{Anchor, Cue, MAX_ANCHORS};
use crate::stages::common::workspace::CudaFrame;
use crate::table::Findings;
use crate::timeline;

/// Mirrors `Arrival` in `kernels/frame.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Arrival {
    cue: Cue,
    samples: Samples,
}

/// The device memory of one frame in flight.
struct Slot {
    /// Room for the widest samples.
    raw: Pointer<u32>,
    /// As it arrives.
    frame: CudaFrame,
    results: Results,
    /// For the last stage's image, if that may be wanted.
    image: Option<Pointer<f32>>,
    /// By `Pass`, of those that the plan needs.
    recordings: Vec<Option<Recording>>,
}

impl Slot {
    /// Allocates them, with nothing recorded yet.
    fn all(engine: &Engine, layouts: &Layouts, arena: &mut Arena) -> Result<Vec<Self>> {
        let searched = layouts.searched();
        let (detections, cutouts) = (detection_limit(engine.plan), cutout_limit(engine, searched.shape));
        let results = (0..Transfer::SLOTS).map(|_| Results::new(detections, cutouts, arena));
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
struct Outbox {
    leg: Leg,
    half: Half,
    /// By slot.
    copies: Vec<Words>,
    pool: Pool,
}

impl Outbox {
    fn new(step: &Step, gpu: &Gpu, arena: &mut Arena) -> Result<Option<Self>> {
        let Some((from, count)) = step.stage.findings() else { return Ok(None) };
        let copies = (0..Transfer::SLOTS).map(|_| Ok(Words { from, into: arena.zeros(count)?, count }));
        let copies = copies.collect::<Result<_>>()?;
        Ok(Some(Self { leg: step.leg, half: step.half(), copies, pool: gpu.pinned_pool() }))
    }
}

pub struct CudaLine {
    // First, so that the device is idle before anything that it uses is dropped.
    transfer: Transfer,
    steps: Vec<Step>,
    slots: Vec<Slot>,
    outboxes: Vec<Outbox>,
    last_shape: Shape,
    results: Pool,
    /// Memory for the images that are kept.
    images: Pool,
    /// That of the frame that halted the line, until it resumes.
    halted_slot: Option<usize>,
    halted_image: Vec<f32>,
    arena: Arena,
}

impl CudaLine {
    pub fn new(engine: &Engine, gpu: &Gpu, layouts: &Layouts) -> Result<Self> {
        let searched = layouts.searched();
        let (arena, (steps, mut slots, outboxes)) = Arena::build(gpu, |arena| {
            let (steps, slots) =
                (Step::all(engine.plan, layouts, arena)?, Slot::all(engine, layouts, arena)?);
            let outboxes = steps.iter().filter_map(|step| Outbox::new(step, gpu, arena).transpose());
            let outboxes = outboxes.collect::<Result<_>>()?;
            Ok((steps, slots, outboxes))
        })?;
        let transfer = Transfer::new(gpu, engine.streams)?;
        for Slot { frame, results, recordings, .. } in &mut slots {
            for pass in Pass::ALL {
                let record = || Recording::new(&transfer, &steps, pass, *frame, results.state());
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
    fn downloads(&self, slot: usize, image: Option<Words>) -> Result<Vec<Download>> {
        let outboxes = self.outboxes.iter().map(|outbox| (outbox.copies[slot], &outbox.pool));
        let mut downloads = vec![self.slots[slot].results.download(&self.results)?];
        for (Words { into, count, .. }, pool) in outboxes.chain(image.map(|copy| (copy, &self.images))) {
            downloads.push(Download { from: into.bytes(), into: pool.take(size_of::<u32>() * count)? });
        }
        Ok(downloads)
    }

    /// Queues a frame, whose pass through the back half is started by `replay`.
    fn enqueue(&mut self, job: &Job, mut replay: impl FnMut(&Graph, &Launcher) -> Result<()>) -> Result<()> {
        let Job { image, pass, cue, keeps_image, .. } = job;
        let slot = self.transfer.next_slot();
        let Slot { raw, frame, image: kept_image, recordings, .. } = &self.slots[slot];
        let (shape, encoding) = (frame.shape(), image.encoding);
        ensure!(image.bytes.len() == shape.pixels() * encoding.sample.bytes(), "the frame is not {shape}");
        let recording = recordings[*pass as usize].as_ref().context("the plan has no such pass")?;
        let arrival = Arrival { cue: *cue, samples: Samples::new(*raw, encoding) };
        let image_copy = kept_image
            .filter(|_| *keeps_image)
            .map(|into| Words::of(recording.last, into, self.last_shape.pixels()));
        let downloads = self.downloads(slot, image_copy)?;
        let compute = |half, gpu: &Launcher| {
            match half {
                Half::Front => {
                    // SAFETY: `Arrival` mirrors the kernel's struct, and the slot was sized for this frame.
                    unsafe { gpu.launch("frame_arrive", Grid::single(1), *frame, arrival) }?;
                    recording.front.replay()?;
                }
                Half::Back => replay(&recording.back, gpu)?,
            }
            let outboxes = self.outboxes.iter().filter(|outbox| outbox.half == half);
            let copies = outboxes.map(|outbox| outbox.copies[slot]);
            // SAFETY: each copy's ends were allocated for it.
            copies
                .chain(image_copy.filter(|_| half == Half::Back))
                .try_for_each(|copy| unsafe { copy.copy(frame, gpu) })
        };
        self.halted_slot.take_if(|_| cue.resume != 0);
        // SAFETY: the slot is this frame's alone, and has the lengths checked and taken above.
        unsafe { self.transfer.submit(cue.index, image, raw.bytes(), compute, downloads) }
    }
}

impl Line for CudaLine {
    fn depth(&self) -> usize {
        Transfer::SLOTS
    }

    fn submit(&mut self, job: &Job) -> Result<()> {
        timeline::during("submit", Some(job.cue.index), || self.enqueue(job, |graph, _| graph.replay()))
    }

    fn time(&mut self, job: &Job) -> Result<f64> {
        let mut seconds = 0.0;
        self.enqueue(job, |graph, gpu| {
            gpu.wait()?;
            let started = Instant::now();
            graph.replay()?;
            gpu.wait().map(|()| seconds = started.elapsed().as_secs_f64())
        })?;
        self.collect().map(|_| seconds)
    }

    fn collect(&mut self) -> Result<Outcome> {
        let Collected { slot, downloads, timings } = self.transfer.collect()?;
        let mut buffers = downloads.into_iter().map(|download| download.into);
        let results = buffers.next().context("the frame left no results")?;
        let (state, detections, cutouts) = self.slots[slot].results.read(&results);
        if state.halted() {
            self.halted_slot.get_or_insert(slot);
        }
        let findings = self.outboxes.iter().zip(&mut buffers).map(|(Outbox { leg, .. }, bytes)| Findings {
            stage: leg.stage,
            layout: leg.layout,
            words: bytemuck::cast_slice(&bytes).to_vec(),
        });
        let findings = findings.collect();
        let image = buffers.next().map(|bytes| Image { shape: self.last_shape, bytes });
        Ok(Outcome { state, detections, cutouts, image, findings, timings })
    }

    fn halted_image(&mut self) -> Result<&[f32]> {
        let slot = &self.slots[self.halted_slot.context("the line is not halted")?];
        // SAFETY: both are planes of the shape that `shift` sees.
        unsafe { self.transfer.read(slot.frame.guide_image, &mut self.halted_image) }?;
        Ok(&self.halted_image)
    }

    fn set_anchors(&mut self, anchors: &[Anchor]) -> Result<()> {
        ensure!(anchors.len() <= MAX_ANCHORS, "there are too many anchors");
        // SAFETY: the slots share room for that many.
        unsafe { self.transfer.write(anchors, self.slots[0].frame.anchors) }
    }

    fn shelf(&self) -> Option<Box<dyn Shelf + '_>> {
        self.steps.iter().find_map(|step| step.stage.shelf(&self.transfer))
    }

    fn kept_bytes(&self) -> usize {
        self.arena.kept_ranges().iter().map(|(_, length)| length).sum()
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        let (mut saved, mut start) = (zeroed(self.kept_bytes())?, 0);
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
