//! The frame as the pixel stages see it, on each back end.

use anyhow::Result;

use super::mesh::{CpuMesh, CudaMesh};
use super::plane::Plane;
use super::state::{Anchor, MAX_ANCHORS, Sighting, State};
use crate::backend::cuda::Pointer;
use crate::backend::{cpu, cuda};
use crate::frame::{Detection, Shape};

/// The frame in host memory. Planes have one value per pixel.
pub struct CpuFrame {
    /// The size of every plane.
    pub shape: Shape,
    /// What is known of the frame so far.
    pub state: State,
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
    pub fn new(shape: Shape, arena: &mut cpu::Arena) -> Result<Self> {
        Ok(Self {
            shape,
            state: State::default(),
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
    pub fn new(shape: Shape, detections: usize, arena: &mut cuda::Arena) -> Result<Self> {
        let image = arena.zeros(shape.pixels())?;
        Ok(Self {
            width: i32::try_from(shape.width)?,
            height: i32::try_from(shape.height)?,
            state: arena.zeros(1)?,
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
