//! How the image that the stages work on lies within the input frame.

use anyhow::{Result, ensure};

use super::detection::Detection;
use super::image::Shape;
use super::pose::Pose;

/// The crop and binning from the input frame to the working image. Results are mapped back through it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageLayout {
    /// The input frame's shape.
    pub input: Shape,
    /// The working image's shape.
    pub shape: Shape,
    /// The input's column and row at which the working image starts.
    pub corner: [usize; 2],
    /// Input pixels per working pixel, along each axis.
    pub bin: usize,
    /// Whether working pixels can be mapped back to the input. If not, `corner` and `bin` mean nothing.
    pub traceable: bool,
    /// Whether `shift` has registered the frame by this point of the plan.
    pub registered: bool,
}

impl ImageLayout {
    /// The layout of a frame that is neither cropped nor binned.
    pub fn whole(shape: Shape) -> Self {
        Self { input: shape, shape, corner: [0; 2], bin: 1, traceable: true, registered: false }
    }

    /// The layout of the means of squares of `bin` working pixels a side, from `corner` on.
    pub fn binned(self, corner: [usize; 2], bin: usize, shape: Shape) -> Self {
        let corner = [0, 1].map(|axis| self.corner[axis] + corner[axis] * self.bin);
        Self { shape, corner, bin: self.bin * bin, ..self }
    }

    /// The layout of an image whose pixels have no positions in the input, such as a transform.
    pub fn untraceable(self, shape: Shape) -> Self {
        Self { shape, traceable: false, ..self }
    }

    /// Refuses a layout that can't be mapped back to the input, for a stage that reports positions.
    pub fn ensure_traceable(self) -> Result<Self> {
        ensure!(
            self.traceable,
            "it works in the input's pixels, and an earlier stage that neither bins nor crops has lost them; \
             move that stage further down"
        );
        Ok(self)
    }

    /// Whether the working image has the input's own pixel grid.
    pub fn is_whole(&self) -> bool {
        self.traceable && self.shape == self.input
    }

    /// The size of the part of the input that is used.
    pub fn covered(&self) -> Shape {
        Shape { width: self.shape.width * self.bin, height: self.shape.height * self.bin }
    }

    /// Where a position in the working image is in the input.
    pub fn to_input(self, position: [f64; 2]) -> [f64; 2] {
        [0, 1].map(|axis| self.corner[axis] as f64 + (position[axis] + 0.5) * self.bin as f64 - 0.5)
    }

    /// Where a position in the input is in the working image.
    pub fn to_working(self, position: [f64; 2]) -> [f64; 2] {
        [0, 1].map(|axis| (position[axis] + 0.5 - self.corner[axis] as f64) / self.bin as f64 - 0.5)
    }

    /// A detection in the input's pixels. Binning takes means, so the flux grows too.
    pub fn detection(&self, found: Detection) -> Detection {
        let ([x, y], bin) = (self.to_input([found.x.into(), found.y.into()]), self.bin as f32);
        Detection {
            x: x as f32,
            y: y as f32,
            flux: found.flux * bin * bin,
            reach: found.reach.map(|part| part * bin),
            size: found.size * bin,
            ..found
        }
    }

    /// A pose in the input's pixels.
    pub fn pose(&self, pose: Pose) -> Pose {
        if self.is_whole() {
            return pose;
        }
        Pose::fitted(self.input, |position| {
            let [x, y] = self.to_working(position);
            self.to_input(pose.to_stars(x, y))
        })
    }
}

/// The layout before each stage of a plan, and after the last.
#[derive(Clone, Debug)]
pub struct StageLayouts(Vec<ImageLayout>);

impl StageLayouts {
    /// The layouts of a plan with no stages.
    pub fn new(first: ImageLayout) -> Self {
        Self(vec![first])
    }

    /// Adds the layout of one more stage's output.
    pub fn push(&mut self, layout: ImageLayout) {
        self.0.push(layout);
    }

    /// The layout of the input of the stage at this index in the plan.
    pub fn before(&self, stage: usize) -> ImageLayout {
        self.0[stage]
    }

    /// The layout of the image that sinks get.
    pub fn last(&self) -> ImageLayout {
        self.before(self.0.len() - 1)
    }

    /// The layout in which poses and detections are measured; without `shift`, the last.
    pub fn searched(&self) -> ImageLayout {
        self.0.iter().copied().find(|layout| layout.registered).unwrap_or(self.last())
    }
}
