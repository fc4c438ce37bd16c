//! The line on a GPU. Each pass is recorded once as a graph; a frame then costs the host three
//! launches, two or three copies and one wait.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::recording::{Recording, Step, Words};
use super::route::Leg;
use super::{Engine, Job, Line, Outcome, cutout_limit, detection_limit, ensure_fits};
use crate::backend::cuda::{Arena, Download, Gpu, Graph, Grid, Launcher, Pointer, Transfer};
use crate::buffer::{Pool, zeroed};
use crate::cutout::Cutout;
use crate::frame::{Detection, Image, Shape};
use crate::layout::Layouts;
use crate::stages::common::Pass;
use crate::stages::common::shelf::Shelf;
use crate::stages::common::state::{Anchor, Cue, MAX_ANCHORS, State};
use crate::stages::common::workspace::CudaFrame;
use crate::table::Findings;

/// Samples per thread of `frame_arrive`.
const SAMPLES: usize = 4;

/// Mirrors `Arrival` in `kernels/frame.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Arrival {
    cue: Cue,
    raw: Pointer<f32>,
    pixels: i32,
    sample: i32,
    scale: f32,
    zero: f32,
    blank: i32,
}

/// Mirrors `Departure` in `kernels/frame.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Departure {
    /// The state, then `limit` detections, and then `cutouts` cut-outs.
    results: Pointer<u8>,
    /// The last stage's image, and where it goes.
    last: Pointer<f32>,
    image: Pointer<f32>,
    limit: u32,
    /// 0 when the image is not wanted.
    pixels: u32,
    cutouts: u32,
}

impl Departure {
    fn results_bytes(limit: usize, cutouts: usize) -> usize {
        size_of::<State>() + limit * size_of::<Detection>() + cutouts * size_of::<Cutout>()
    }
}

/// The device memory of one frame in flight.
#[derive(Clone, Copy)]
struct Slot {
    /// Room for the widest samples.
    raw: Pointer<f32>,
    departure: Departure,
}

/// A stage's findings on their way to the host.
struct Outbox {
    leg: Leg,
    /// By slot.
    copies: Vec<Words>,
    pool: Pool,
}

impl Outbox {
    fn new(step: &Step, gpu: &Gpu, arena: &mut Arena) -> Result<Option<Self>> {
        let Some((from, count)) = step.stage.findings() else { return Ok(None) };
        let copies = (0..Transfer::SLOTS).map(|_| Ok(Words { from, into: arena.zeros(count)?, count }));
        Ok(Some(Self { leg: step.leg, copies: copies.collect::<Result<_>>()?, pool: gpu.pinned_pool() }))
    }
}

pub struct CudaLine {
    // First, so that the device is idle before anything that it uses is dropped.
    transfer: Transfer,
    steps: Vec<Step>,
    /// By `Pass`, of those that the plan needs.
    recordings: Vec<Option<Recording>>,
    /// As it arrives.
    frame: CudaFrame,
    last_shape: Shape,
    slots: Vec<Slot>,
    outboxes: Vec<Outbox>,
    limit: Option<usize>,
    results: Pool,
    cutout_limit: Option<usize>,
    /// Memory for the images that are kept.
    images: Pool,
    halted_image: Vec<f32>,
    arena: Arena,
}

impl CudaLine {
    pub fn new(engine: &Engine, gpu: &Gpu, layouts: &Layouts) -> Result<Self> {
        let (searched, last_shape) = (layouts.searched(), layouts.last().shape);
        let limit = detection_limit(engine.plan);
        let cutout_limit = cutout_limit(engine, searched.shape);
        let (room, cutouts) = (limit.unwrap_or(0), cutout_limit.unwrap_or(0));
        let kept_pixels = if engine.images || engine.previews { last_shape.pixels() } else { 0 };
        let (arena, (frame, steps, slots, outboxes)) = Arena::build(gpu, |arena| {
            let (steps, frame) =
                (Step::all(engine.plan, layouts, arena)?, CudaFrame::new(layouts, room, arena)?);
            let slot = |_| {
                let departure = Departure {
                    results: arena.zeros(Departure::results_bytes(room, cutouts))?,
                    last: frame.image,
                    image: arena.zeros(kept_pixels)?,
                    limit: room as u32,
                    pixels: kept_pixels as u32,
                    cutouts: cutouts as u32,
                };
                Ok(Slot { raw: arena.zeros(searched.input.pixels())?, departure })
            };
            let slots = (0..Transfer::SLOTS).map(slot).collect::<Result<Vec<_>>>()?;
            let outboxes = steps.iter().filter_map(|step| Outbox::new(step, gpu, arena).transpose());
            let outboxes = outboxes.collect::<Result<_>>()?;
            Ok((frame, steps, slots, outboxes))
        })?;
        let transfer = Transfer::new(gpu, engine.streams)?;
        let recordings = Pass::ALL.map(|pass| {
            let is_needed = searched.placed || pass == Pass::Search;
            is_needed.then(|| Recording::new(&transfer, &steps, pass, frame)).transpose()
        });
        Ok(Self {
            recordings: recordings.into_iter().collect::<Result<_>>()?,
            transfer,
            steps,
            frame,
            last_shape,
            slots,
            outboxes,
            limit,
            results: gpu.pinned_pool(),
            cutout_limit,
            images: gpu.pinned_pool(),
            halted_image: zeroed(if searched.placed { searched.shape.pixels() } else { 0 })?,
            arena,
        })
    }

    /// What is fetched of a frame: its results, every outbox, and then perhaps its image.
    fn downloads(&self, slot: usize, departure: &Departure) -> Result<Vec<Download>> {
        let results = Departure::results_bytes(departure.limit as usize, departure.cutouts as usize);
        let mut downloads = vec![Download { from: departure.results, into: self.results.take(results)? }];
        for Outbox { copies, pool, .. } in &self.outboxes {
            let Words { into, count, .. } = copies[slot];
            downloads.push(Download { from: into.bytes(), into: pool.take(size_of::<u32>() * count)? });
        }
        if departure.pixels > 0 {
            let into = self.images.take(size_of::<f32>() * departure.pixels as usize)?;
            downloads.push(Download { from: departure.image.bytes(), into });
        }
        Ok(downloads)
    }

    /// Queues a frame, whose pass through the stages is started by `replay`.
    fn enqueue(&mut self, job: &Job, replay: impl FnOnce(&Graph, &Launcher) -> Result<()>) -> Result<()> {
        let Job { image, pass, cue, keeps_image, .. } = job;
        let (frame, shape, encoding) = (self.frame, self.frame.shape(), image.encoding);
        ensure!(image.bytes.len() == shape.pixels() * encoding.sample.bytes(), "the frame is not {shape}");
        let recording = self.recordings[*pass as usize].as_ref().context("the plan has no such pass")?;
        let slot = self.transfer.next_slot();
        let Slot { raw, departure } = self.slots[slot];
        let arrival = Arrival {
            cue: *cue,
            raw,
            pixels: shape.pixels() as i32,
            sample: encoding.sample as i32,
            scale: encoding.scale,
            zero: encoding.zero,
            blank: encoding.blank.unwrap_or(i32::MIN),
        };
        let pixels = if *keeps_image { departure.pixels } else { 0 };
        let departure = Departure { last: recording.last.image, pixels, ..departure };
        let downloads = self.downloads(slot, &departure)?;
        let compute = |gpu: &Launcher| {
            let copies = (pixels as usize / SAMPLES)
                .max(departure.cutouts as usize * Cutout::SIDE)
                .max(Grid::THREADS * 4);
            // SAFETY: both structs mirror kernels/frame.cu, and the slot was sized for this frame.
            unsafe {
                gpu.launch("frame_arrive", Grid::threads(shape.pixels().div_ceil(SAMPLES)), frame, arrival)?;
                replay(&recording.graph, gpu)?;
                self.outboxes.iter().try_for_each(|outbox| outbox.copies[slot].copy(&frame, gpu))?;
                gpu.launch("frame_depart", Grid::threads(copies), recording.searched, departure)
            }
        };
        // SAFETY: the slot is this frame's alone, and has the lengths checked and taken above.
        unsafe { self.transfer.submit(image, raw.bytes(), compute, downloads) }
    }
}

impl Line for CudaLine {
    fn depth(&self) -> usize {
        Transfer::SLOTS
    }

    fn submit(&mut self, job: &Job) -> Result<()> {
        self.enqueue(job, |graph, _| graph.replay())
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
        let (downloads, timings) = self.transfer.collect()?;
        let mut buffers = downloads.into_iter().map(|download| download.into);
        let results = buffers.next().context("the frame left no results")?;
        let (state, lists) = results.split_at(size_of::<State>());
        let (detections, cutouts) = lists.split_at(self.limit.unwrap_or(0) * size_of::<Detection>());
        let state: State = bytemuck::pod_read_unaligned(state);
        let found = state.peaks as usize;
        let detections =
            self.limit.map(|limit| bytemuck::cast_slice(detections)[..limit.min(found)].to_vec());
        let cutouts =
            self.cutout_limit.map(|limit| bytemuck::cast_slice(cutouts)[..limit.min(found)].to_vec());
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
        let search = self.recordings[Pass::Search as usize].as_ref().context("the plan has no search")?;
        // SAFETY: both are planes of the shape that `shift` sees.
        unsafe { self.transfer.read(search.last.guide_image, &mut self.halted_image) }?;
        Ok(&self.halted_image)
    }

    fn set_anchors(&mut self, anchors: &[Anchor]) -> Result<()> {
        ensure!(anchors.len() <= MAX_ANCHORS, "there are too many anchors");
        // SAFETY: the frame has room for that many.
        unsafe { self.transfer.write(anchors, self.frame.anchors) }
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
