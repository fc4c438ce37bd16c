//! Adaptive moments: the elliptical Gaussian that best matches a patch of light.
//!
//! Under a Gaussian weight of its own shape, a Gaussian's second moments are half its covariance. So the
//! weight is set to twice the moments again and again. The GPU's version is `kernels/moments.cuh`.

/// The place and the shape of an elliptical Gaussian.
#[derive(Clone, Copy, Debug)]
pub struct GaussianEllipse {
    /// In pixels.
    pub centre: [f32; 2],
    /// `xx`, `xy` and `yy`, in square pixels.
    pub covariance: [f32; 3],
}

impl GaussianEllipse {
    /// A round one.
    pub fn round(centre: [f32; 2], sigma: f32) -> Self {
        Self { centre, covariance: [sigma * sigma, 0.0, sigma * sigma] }
    }

    /// Its variances along its longest and its shortest axis.
    pub fn variances(&self) -> [f32; 2] {
        let [xx, xy, yy] = self.covariance;
        let (mean, excess) = (0.5 * (xx + yy), (0.5 * (xx - yy)).hypot(xy));
        [mean + excess, mean - excess]
    }

    /// A unit vector along its longest axis.
    pub fn direction(&self) -> [f32; 2] {
        let [xx, xy, yy] = self.covariance;
        let (sin, cos) = (0.5 * (2.0 * xy).atan2(xx - yy)).sin_cos();
        [cos, sin]
    }

    /// The square of a position's distance from its centre, in its sigmas.
    #[inline(always)]
    pub fn sigmas_squared(&self, [x, y]: [f32; 2]) -> f32 {
        let ([xx, xy, yy], dx, dy) = (self.covariance, x - self.centre[0], y - self.centre[1]);
        (yy * dx * dx - 2.0 * xy * dx * dy + xx * dy * dy) / (xx * yy - xy * xy)
    }

    /// Its height at a position, which is one at its centre.
    #[inline(always)]
    pub fn height(&self, position: [f32; 2]) -> f32 {
        (-0.5 * self.sigmas_squared(position)).exp()
    }

    /// One step toward the Gaussian that matches these positions and values, and the sum of the values
    /// under this one's weight. Returns `None` if there is no patch of light.
    pub fn refined(&self, samples: impl Iterator<Item = ([f32; 2], f32)>) -> Option<(Self, f32)> {
        let mut sums = [0.0; 6];
        for (position, value) in samples {
            let terms = self.moment_terms(position, value * self.height(position));
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
        Some((self.matching(sums)?, sums[0]))
    }

    /// What a `weighted` value adds to the moments about its centre, up to the second.
    #[inline(always)]
    pub fn moment_terms(&self, [x, y]: [f32; 2], weighted: f32) -> [f32; 6] {
        let (dx, dy) = (x - self.centre[0], y - self.centre[1]);
        [1.0, dx, dy, dx * dx, dx * dy, dy * dy].map(|term| weighted * term)
    }

    /// The step of [`Self::refined`], from the sums of those terms.
    pub fn matching(&self, sums: [f32; 6]) -> Option<Self> {
        let [_, x, y, xx, xy, yy] = sums.map(|sum| sum / sums[0]);
        let next = Self {
            centre: [self.centre[0] + x, self.centre[1] + y],
            covariance: [xx - x * x, xy - x * y, yy - y * y].map(|moment| 2.0 * moment),
        };
        (sums[0] > 0.0 && next.variances()[1] > 0.0).then_some(next)
    }
}
