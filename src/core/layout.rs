//! How the image that the stages work on lies within the input frame.

use anyhow::{Result, ensure};

use crate::core::frame::{Detection, Pose, Shape};

/// A crop and a binning, with the way back: every result is given in the input's own pixels.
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
    /// Whether there is a way back. Without one, `corner` and `bin` mean nothing.
    pub traceable: bool,
    /// Whether `shift` has measured the frame by now.
    pub placed: bool,
}

impl ImageLayout {
    /// The layout of frames that are worked on as they come.
    pub fn whole(shape: Shape) -> Self {
        Self { input: shape, shape, corner: [0; 2], bin: 1, traceable: true, placed: false }
    }

    /// The layout of the means of squares of `bin` working pixels a side, from `corner` on.
    pub fn binned(self, corner: [usize; 2], bin: usize, shape: Shape) -> Self {
        let corner = [0, 1].map(|axis| self.corner[axis] + corner[axis] * self.bin);
        Self { shape, corner, bin: self.bin * bin, ..self }
    }

    /// The layout of an image whose pixels have no places in the input, such as a transform.
    pub fn scrambled(self, shape: Shape) -> Self {
        Self { shape, traceable: false, ..self }
    }

    /// Itself, for a stage that reports positions, if it has the way back.
    pub fn with_positions(self) -> Result<Self> {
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

    /// Where a place in the working image is in the input.
    pub fn to_input(self, place: [f64; 2]) -> [f64; 2] {
        [0, 1].map(|axis| self.corner[axis] as f64 + (place[axis] + 0.5) * self.bin as f64 - 0.5)
    }

    /// Where a place in the input is in the working image.
    pub fn to_working(self, place: [f64; 2]) -> [f64; 2] {
        [0, 1].map(|axis| (place[axis] + 0.5 - self.corner[axis] as f64) / self.bin as f64 - 0.5)
    }

    /// A detection in the input's pixels. Binning takes means, so the flux grows too.
    pub fn detection(&self, found: Detection) -> Detection {
        let ([x, y], bin) = (self.to_input([found.x.into(), found.y.into()]), self.bin as f32);
        Detection {
            x: x as f32,
            y: y as f32,
            flux: found.flux * bin * bin,
            reach: found.reach.map(|part| part * bin),
            ..found
        }
    }

    /// A pose in the input's pixels.
    pub fn pose(&self, pose: Pose) -> Pose {
        if self.is_whole() {
            return pose;
        }
        Pose::fitted(self.input, |place| {
            let [x, y] = self.to_working(place);
            self.to_input(pose.to_stars(x, y))
        })
    }
}

/// The layout before each stage of a plan, and after the last.
#[derive(Clone, Debug)]
pub struct StageLayouts(Vec<ImageLayout>);

impl StageLayouts {
    /// Those of a plan with no stages.
    pub fn new(first: ImageLayout) -> Self {
        Self(vec![first])
    }

    /// Adds what one more stage leaves.
    pub fn push(&mut self, layout: ImageLayout) {
        self.0.push(layout);
    }

    /// What the stage at this place in the plan is given.
    pub fn before(&self, stage: usize) -> ImageLayout {
        self.0[stage]
    }

    /// That of the image that sinks get.
    pub fn last(&self) -> ImageLayout {
        self.before(self.0.len() - 1)
    }

    /// That in which poses and detections are measured; without `shift`, the last.
    pub fn searched(&self) -> ImageLayout {
        self.0.iter().copied().find(|layout| layout.placed).unwrap_or(self.last())
    }
}
