//! The frame as the pixel stages see it, on each back end.

use anyhow::Result;

use super::image_view::ImageView;
use super::mesh::{CpuMesh, CudaMesh};
use super::samples::RawSamples;
use super::state::{
    DefectPixel, FrameState, MAX_REFERENCE_STARS, ReferenceStar, StarMatch, max_defect_pixels,
};
use crate::backend::cuda::{DevicePointer, LaunchGrid, Launcher};
use crate::backend::{cpu, cuda};
use crate::core::cutout::CutoutPair;
use crate::core::frame::{Detection, Shape};
use crate::core::layout::StageLayouts;

/// The shape of the planes that only `shift` and the later search stages use. Without `shift`, it is one pixel.
fn searched_shape(layouts: &StageLayouts) -> Shape {
    let searched = layouts.searched();
    if searched.registered { searched.shape } else { Shape { width: 1, height: 1 } }
}

/// The frame in host memory. Planes have one value per pixel.
pub struct CpuFrame {
    /// The size of the image.
    pub shape: Shape,
    /// What is known of the frame so far.
    pub state: FrameState,
    /// For a stage that rewrites the image: the one that it is given. Empty for any other.
    pub source_image: Vec<f32>,
    /// The latest stage's output.
    pub image: Vec<f32>,
    /// From `shift`: the sky and its noise.
    pub sky: CpuMesh,
    /// From the host: the defects that `shift` subtracts, in raster order.
    pub defects: Vec<DefectPixel>,
    /// From the host: the stars on which `shift` registers the frame.
    pub reference_stars: Vec<ReferenceStar>,
    /// From `shift`: where each reference star is now.
    pub star_matches: Vec<StarMatch>,
    /// From `whiten`: the image that it was given.
    pub unsubtracted: Vec<f32>,
    /// From `whiten`: `state.noise` squared over each pixel's variance; 0 where it is blank.
    pub weight: Vec<f32>,
    /// From `whiten` and `detect`: nonzero where a pixel is to stay out of the history.
    pub mask: Vec<u8>,
    /// From `detect`: each pixel's significance to the matched filter.
    pub score: Vec<f32>,
    /// From `detect`: the measured noise of `score`.
    pub score_noise: CpuMesh,
    /// From `detect`, in raster order.
    pub detections: Vec<Detection>,
}

impl CpuFrame {
    /// Allocates the planes.
    pub fn new(layouts: &StageLayouts, arena: &mut cpu::CpuArena) -> Result<Self> {
        let (input, shape) = (layouts.last().input, searched_shape(layouts));
        Ok(Self {
            shape: input,
            state: FrameState::default(),
            source_image: Vec::new(),
            image: arena.zeros(input.pixels())?,
            sky: CpuMesh::new(shape, arena)?,
            defects: Vec::new(),
            reference_stars: Vec::new(),
            star_matches: Vec::new(),
            unsubtracted: arena.zeros(shape.pixels())?,
            weight: arena.zeros(shape.pixels())?,
            mask: arena.zeros(shape.pixels())?,
            score: arena.zeros(shape.pixels())?,
            score_noise: CpuMesh::new(shape, arena)?,
            detections: Vec::new(),
        })
    }

    /// The latest stage's output.
    pub fn plane(&self) -> ImageView<'_> {
        ImageView::new(&self.image, self.shape)
    }
}

/// Where on a GPU `detect` lists what it finds in one frame.
#[derive(Clone, Copy)]
pub struct DetectionLists {
    /// It has room for as many as `detect.limit` allows.
    pub detections: DevicePointer<Detection>,
    /// The cutouts of the detections.
    pub cutouts: DevicePointer<CutoutPair>,
    /// How many cutouts there is room for.
    pub cutout_limit: u32,
}

/// The frame in device memory, which is every kernel's first argument. [`CpuFrame`] describes its planes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CudaFrame {
    width: i32,
    height: i32,
    pub state: DevicePointer<FrameState>,
    /// Null once the frame has been decoded.
    raw_samples: DevicePointer<RawSamples>,
    pub source_image: DevicePointer<f32>,
    pub image: DevicePointer<f32>,
    /// Where `shift` leaves the image: for the later stages or, if it halts the executor, for the host.
    pub registration_image: DevicePointer<f32>,
    pub sky: CudaMesh,
    pub defects: DevicePointer<DefectPixel>,
    pub reference_stars: DevicePointer<ReferenceStar>,
    star_matches: DevicePointer<StarMatch>,
    pub unsubtracted: DevicePointer<f32>,
    weight: DevicePointer<f32>,
    mask: DevicePointer<u8>,
    pub score: DevicePointer<f32>,
    pub score_noise: CudaMesh,
    detections: DevicePointer<Detection>,
    cutouts: DevicePointer<CutoutPair>,
    cutout_limit: u32,
    /// From `detect`: the most detections that it lists.
    pub detection_limit: u32,
}

impl CudaFrame {
    /// Allocates one for each frame in flight, from its lists. They share every buffer that does not pass
    /// from the front graph to the back one.
    pub fn for_slots(
        layouts: &StageLayouts,
        is_shift_first: bool,
        lists: impl Iterator<Item = DetectionLists>,
        arena: &mut cuda::CudaArena,
    ) -> Result<Vec<Self>> {
        let (input, shape, placed) =
            (layouts.last().input, searched_shape(layouts), layouts.searched().registered);
        let (state, raw_samples, reference_stars) =
            (arena.persistent(1)?, arena.zeros(1)?, arena.zeros(MAX_REFERENCE_STARS)?);
        let defects = arena.zeros(max_defect_pixels(shape.pixels()))?;
        let (weight, mask) = (arena.zeros(shape.pixels())?, arena.zeros(shape.pixels())?);
        let (score, score_noise) = (arena.zeros(shape.pixels())?, CudaMesh::new(shape, arena)?);
        // Only the stages before `shift` need a plane other than the one that passes from one graph to the other.
        let shared = (placed && !is_shift_first).then(|| arena.zeros(input.pixels())).transpose()?;
        let frame = |DetectionLists { detections, cutouts, cutout_limit }| {
            let registration_image = arena.zeros(if placed { shape } else { input }.pixels())?;
            let image = shared.unwrap_or(registration_image);
            Ok(Self {
                width: i32::try_from(input.width)?,
                height: i32::try_from(input.height)?,
                state,
                raw_samples,
                source_image: image,
                image,
                registration_image,
                sky: CudaMesh::new(shape, arena)?,
                defects,
                reference_stars,
                star_matches: arena.zeros(MAX_REFERENCE_STARS)?,
                unsubtracted: registration_image,
                weight,
                mask,
                score,
                score_noise,
                detections,
                cutouts,
                cutout_limit,
                detection_limit: 0,
            })
        };
        lists.map(frame).collect()
    }

    /// Fills the image from the file's samples, unless that has been done.
    pub fn decode(&mut self, gpu: &Launcher) -> Result<()> {
        if self.raw_samples != DevicePointer::NULL {
            // SAFETY: `frame_arrive` has described samples of the frame's shape there.
            unsafe {
                gpu.queue(kernel::frame_decode, LaunchGrid::regions(self.shape()), *self, self.raw_samples)
            }?;
            self.decoded_into(self.image);
        }
        Ok(())
    }

    /// Notes that a kernel has decoded the frame.
    pub fn decoded_into(&mut self, image: DevicePointer<f32>) {
        (self.raw_samples, self.image) = (DevicePointer::NULL, image);
    }

    /// Moves on to another image, and leaves the present one as `source_image`.
    pub fn move_to(&mut self, image: DevicePointer<f32>, shape: Shape) {
        (self.source_image, self.image) = (self.image, image);
        (self.width, self.height) = (shape.width as i32, shape.height as i32);
    }

    /// The size of the image.
    pub fn shape(&self) -> Shape {
        Shape { width: self.width as usize, height: self.height as usize }
    }
}

cuda::kernels! { frame_decode: fn(CudaFrame, DevicePointer<RawSamples>) }
crate::core::share_with_cuda!("frame");
