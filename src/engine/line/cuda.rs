//! The line on a GPU. Each pass is recorded once as a graph; a frame then costs the host three
//! launches, two or three copies and one wait.

use anyhow::{Context, Result, ensure};

use super::{Engine, Job, Line, Outcome, cutout_limit, detection_limit, ensure_fits};
use crate::backend::cuda::{Arena, Download, Gpu, Graph, Grid, Launcher, Pointer, Transfer};
use crate::buffer::{Pool, zeroed};
use crate::cutout::Cutout;
use crate::frame::{Detection, Image, Shape};
use crate::layout::Layout;
use crate::stages::common::state::{Anchor, Cue, MAX_ANCHORS, State};
use crate::stages::common::workspace::CudaFrame;
use crate::stages::common::{CudaStage, Pass};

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

/// A pass through all stages, and the frame as it leaves them.
struct Recording {
    graph: Graph,
    frame: CudaFrame,
}

pub struct CudaLine {
    // First, so that the device is idle before anything that it uses is dropped.
    transfer: Transfer,
    /// By `Pass`.
    recordings: Vec<Recording>,
    frame: CudaFrame,
    input: Shape,
    slots: Vec<Slot>,
    limit: Option<usize>,
    results: Pool,
    cutout_limit: Option<usize>,
    /// Memory for the images that are kept.
    images: Pool,
    halted_image: Vec<f32>,
    arena: Arena,
}

impl CudaLine {
    pub fn new(engine: &Engine, gpu: &Gpu, layout: &Layout) -> Result<Self> {
        let shape = layout.shape;
        let limit = detection_limit(engine.plan);
        let cutout_limit = cutout_limit(engine, shape);
        let (room, cutouts) = (limit.unwrap_or(0), cutout_limit.unwrap_or(0));
        let kept_pixels = if engine.images || engine.previews { shape.pixels() } else { 0 };
        let (arena, (frame, stages, slots)) = Arena::build(gpu, |arena| {
            let stages =
                engine.plan.stages.iter().filter_map(|stage| stage.on_cuda(layout, arena).transpose());
            let stages = stages.collect::<Result<Vec<_>>>()?;
            let slot = |_| {
                let departure = Departure {
                    results: arena.zeros(Departure::results_bytes(room, cutouts))?,
                    image: arena.zeros(kept_pixels)?,
                    limit: room as u32,
                    pixels: kept_pixels as u32,
                    cutouts: cutouts as u32,
                };
                Ok(Slot { raw: arena.zeros(layout.input.pixels().next_multiple_of(SAMPLES))?, departure })
            };
            let slots = (0..Transfer::SLOTS).map(slot).collect::<Result<Vec<_>>>()?;
            Ok((CudaFrame::new(layout, room, arena)?, stages, slots))
        })?;
        let transfer = Transfer::new(gpu, engine.streams)?;
        let recordings = Pass::ALL.map(|pass| record(&transfer, &stages, pass, frame));
        Ok(Self {
            recordings: recordings.into_iter().collect::<Result<_>>()?,
            transfer,
            frame,
            input: layout.input,
            slots,
            limit,
            results: gpu.pinned_pool(),
            cutout_limit,
            images: gpu.pinned_pool(),
            halted_image: zeroed(shape.pixels())?,
            arena,
        })
    }
}

fn record(
    transfer: &Transfer,
    stages: &[Box<dyn CudaStage>],
    pass: Pass,
    mut frame: CudaFrame,
) -> Result<Recording> {
    let graph = transfer.capture(|gpu| {
        stages.iter().try_for_each(|stage| stage.process(pass, &mut frame, gpu))?;
        stages.iter().try_for_each(|stage| stage.absorb(pass, &frame, gpu))
    })?;
    Ok(Recording { graph, frame })
}

impl Line for CudaLine {
    fn depth(&self) -> usize {
        Transfer::SLOTS
    }

    fn submit(&mut self, Job { image, pass, cue, keeps_image, .. }: &Job) -> Result<()> {
        let (shape, encoding) = (self.input, image.encoding);
        ensure!(image.bytes.len() == shape.pixels() * encoding.sample.bytes(), "the frame is not {shape}");
        let Slot { raw, mut departure } = self.slots[self.transfer.next_slot()];
        let (sample, blank) = (encoding.sample as i32, encoding.blank.unwrap_or(i32::MIN));
        let arrival = Arrival {
            cue: *cue,
            raw,
            pixels: shape.pixels() as i32,
            sample,
            scale: encoding.scale,
            zero: encoding.zero,
            blank,
        };

        let results = self
            .results
            .take(Departure::results_bytes(departure.limit as usize, departure.cutouts as usize))?;
        let mut downloads = vec![Download { from: departure.results, into: results }];
        if *keeps_image && departure.pixels > 0 {
            let into = self.images.take(size_of::<f32>() * departure.pixels as usize)?;
            downloads.push(Download { from: departure.image.bytes(), into });
        } else {
            departure.pixels = 0;
        }
        let (recording, frame) = (&self.recordings[*pass as usize], self.frame);
        let compute = |gpu: &Launcher| {
            // SAFETY: both structs mirror kernels/frame.cu, and the slot was sized for this frame.
            unsafe {
                gpu.launch("frame_arrive", Grid::threads(shape.pixels().div_ceil(SAMPLES)), frame, arrival)?;
                recording.graph.replay()?;
                let copies = (departure.pixels as usize / SAMPLES)
                    .max(departure.cutouts as usize * Cutout::SIDE)
                    .max(Grid::THREADS * 4);
                gpu.launch("frame_depart", Grid::threads(copies), recording.frame, departure)
            }
        };
        // SAFETY: the slot is this frame's alone, and has the lengths checked and taken above.
        unsafe { self.transfer.submit(image, raw.bytes(), compute, downloads) }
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
        let image = buffers.next().map(|bytes| Image { shape: self.frame.shape(), bytes });
        Ok(Outcome { state, detections, cutouts, image, timings })
    }

    fn halted_image(&mut self) -> Result<&[f32]> {
        let image = self.recordings[Pass::Search as usize].frame.guide_image;
        // SAFETY: both are planes of the frame's shape.
        unsafe { self.transfer.read(image, &mut self.halted_image) }?;
        Ok(&self.halted_image)
    }

    fn set_anchors(&mut self, anchors: &[Anchor]) -> Result<()> {
        ensure!(anchors.len() <= MAX_ANCHORS, "there are too many anchors");
        // SAFETY: the frame has room for that many.
        unsafe { self.transfer.write(anchors, self.frame.anchors) }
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
