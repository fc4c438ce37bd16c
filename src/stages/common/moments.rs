//! Adaptive moments: the elliptical Gaussian that best matches a patch of light.
//!
//! Under a Gaussian weight of its own shape, a Gaussian's second moments are half its covariance. So the
//! weight is set to twice the moments again and again. The GPU's version is `kernels/moments.cuh`.

use super::image_view::at_least;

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

    /// Its height at a position, which is one at its centre.
    #[inline(always)]
    pub fn height(&self, position: [f32; 2]) -> f32 {
        gaussian(self.sigmas_squared(position))
    }

    /// The square of a position's distance from its centre, in its sigmas.
    #[inline(always)]
    pub fn sigmas_squared(&self, [x, y]: [f32; 2]) -> f32 {
        let ([xx, xy, yy], dx, dy) = (self.covariance, x - self.centre[0], y - self.centre[1]);
        (yy * dx * dx - 2.0 * xy * dx * dy + xx * dy * dy) * (xx * yy - xy * xy).recip()
    }

    /// One step toward the Gaussian that matches the values in these `columns` of some `rows`, and the sum of the
    /// values under this one's weight. Returns `None` if there is no patch of light.
    pub fn refined(
        &self,
        columns: &[f32],
        rows: impl Iterator<Item = (f32, impl AsRef<[f32]>)>,
    ) -> Option<(Self, f32)> {
        // Each column has its own sums, by the power of y, so that the loop vectorises.
        let mut by_column = [(); 3].map(|()| vec![0.0; columns.len()]);
        for (y, values) in rows {
            let (dy, [plain, linear, square]) = (y - self.centre[1], &mut by_column);
            let sums = plain.iter_mut().zip(linear).zip(square);
            for (((plain, linear), square), (&x, value)) in sums.zip(columns.iter().zip(values.as_ref())) {
                let weighted = value * self.height([x, y]);
                (*plain, *linear, *square) =
                    (*plain + weighted, *linear + weighted * dy, *square + weighted * dy * dy);
            }
        }
        let sum = |x_power, y_power: usize| -> f32 {
            columns
                .iter()
                .zip(&by_column[y_power])
                .map(|(x, sum)| (x - self.centre[0]).powi(x_power) * sum)
                .sum()
        };
        let light = sum(0, 0);
        let [x, y, xx, xy, yy] =
            [sum(1, 0), sum(0, 1), sum(2, 0), sum(1, 1), sum(0, 2)].map(|sum| sum / light);
        let next = Self {
            centre: [self.centre[0] + x, self.centre[1] + y],
            covariance: [xx - x * x, xy - x * y, yy - y * y].map(|moment| 2.0 * moment),
        };
        (light > 0.0 && next.variances()[1] > 0.0).then_some((next, light))
    }
}

/// A Gaussian's height at this square of the distance in sigmas, to 2e-5 of its peak. Unlike `exp`, it vectorises.
#[inline(always)]
pub fn gaussian(sigmas_squared: f32) -> f32 {
    // The 32nd power of a short series. Beyond 6.3 sigma it stays at 2e-9, clear of the subnormal numbers.
    let part = at_least(-sigmas_squared / 64.0, -0.625);
    (1.0 + part * (1.0 + part * (0.5 + part * (1.0 / 6.0)))).powi(32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_is_a_gaussian() {
        for sigmas in (0..200).map(|tenths| 0.1 * tenths as f32) {
            assert!((gaussian(sigmas * sigmas) - (-0.5 * sigmas * sigmas).exp()).abs() < 2e-5, "{sigmas}");
        }
    }
}
