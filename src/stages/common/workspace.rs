//! The frame as the pixel stages see it, on each back end.

use anyhow::Result;

use super::mesh::{CpuMesh, CudaMesh};
use super::plane::Plane;
use super::state::{Anchor, MAX_ANCHORS, Sighting, State};
use crate::backend::cuda::Pointer;
use crate::backend::{cpu, cuda};
use crate::frame::{Detection, Shape};
use crate::layout::Layout;

/// The frame in host memory. Planes have one value per pixel.
pub struct CpuFrame {
    /// The size of every plane.
    pub shape: Shape,
    /// What is known of the frame so far.
    pub state: State,
    /// The frame as it came, in the input's shape, when `calibrate` makes the first image; else empty.
    pub arrived: Vec<f32>,
    /// The latest stage's output.
    pub image: Vec<f32>,
    /// From `shift`: the sky and its noise.
    pub sky: CpuMesh,
    /// From the host: the patches that `shift` follows.
    pub anchors: Vec<Anchor>,
    /// From `shift`: where each anchor is now.
    pub sightings: Vec<Sighting>,
    /// From `whiten`: `state.noise` squared over each pixel's variance; 0 where it is blank.
    pub weight: Vec<f32>,
    /// From `whiten` and `detect`: nonzero where a pixel is to stay out of the history.
    pub mask: Vec<u8>,
    /// From `detect`, in raster order.
    pub detections: Vec<Detection>,
}

impl CpuFrame {
    /// Allocates it.
    pub fn new(layout: &Layout, arena: &mut cpu::Arena) -> Result<Self> {
        let shape = layout.shape;
        Ok(Self {
            shape,
            state: State::default(),
            arrived: arena.zeros(if layout.calibrated { layout.input.pixels() } else { 0 })?,
            image: arena.zeros(shape.pixels())?,
            sky: CpuMesh::new(shape, arena)?,
            anchors: Vec::new(),
            sightings: Vec::new(),
            weight: arena.zeros(shape.pixels())?,
            mask: arena.zeros(shape.pixels())?,
            detections: Vec::new(),
        })
    }

    /// The latest stage's output.
    pub fn plane(&self) -> Plane<'_> {
        Plane::new(&self.image, self.shape)
    }
}

/// The same in device memory. Mirrors `Frame` in `kernels/common.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CudaFrame {
    width: i32,
    height: i32,
    pub state: Pointer<State>,
    /// The first image itself, without `calibrate`.
    arrived: Pointer<f32>,
    pub image: Pointer<f32>,
    /// The image on which `shift` halts the line.
    pub guide_image: Pointer<f32>,
    pub sky: CudaMesh,
    pub anchors: Pointer<Anchor>,
    sightings: Pointer<Sighting>,
    weight: Pointer<f32>,
    mask: Pointer<u8>,
    detections: Pointer<Detection>,
}

impl CudaFrame {
    /// Allocates it, with room for `detections`.
    pub fn new(layout: &Layout, detections: usize, arena: &mut cuda::Arena) -> Result<Self> {
        let shape = layout.shape;
        let image = arena.zeros(shape.pixels())?;
        Ok(Self {
            width: i32::try_from(shape.width)?,
            height: i32::try_from(shape.height)?,
            state: arena.kept(1)?,
            arrived: if layout.calibrated { arena.zeros(layout.input.pixels())? } else { image },
            image,
            guide_image: image,
            sky: CudaMesh::new(shape, arena)?,
            anchors: arena.zeros(MAX_ANCHORS)?,
            sightings: arena.zeros(MAX_ANCHORS)?,
            weight: arena.zeros(shape.pixels())?,
            mask: arena.zeros(shape.pixels())?,
            detections: arena.zeros(detections)?,
        })
    }

    /// The size of every plane.
    pub fn shape(&self) -> Shape {
        Shape { width: self.width as usize, height: self.height as usize }
    }
}
