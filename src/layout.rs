//! How the image that the stages work on lies within the input frame.

use crate::frame::{Detection, Pose, Shape};

/// A crop and a binning, with the way back: every result is given in the input's own pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The input frame's shape.
    pub input: Shape,
    /// The working image's shape.
    pub shape: Shape,
    /// The input's column and row at which the working image starts.
    pub corner: [usize; 2],
    /// Input pixels per working pixel, along each axis.
    pub bin: usize,
    /// Whether `calibrate` stands between the two.
    pub calibrated: bool,
}

impl Layout {
    /// The layout of frames that are worked on as they come.
    pub fn whole(shape: Shape) -> Self {
        Self { input: shape, shape, corner: [0; 2], bin: 1, calibrated: false }
    }

    /// Whether the working image has the input's own pixel grid.
    pub fn is_whole(&self) -> bool {
        self.shape == self.input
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
