//! The shapes of sources that are no points: the rings of a defocused telescope, and comets.

use std::f64::consts::TAU;

use super::sensor::{ElectronImage, psf_components};

/// The radius of a defocused star, in core sigmas, and how many points make its ring smooth.
const RING_RADIUS: f64 = 4.0;
const RING_POINTS: usize = 24;
/// A nucleus, a coma that falls off about as one over the radius, and a short tail.
const COMET: [ProfilePart; 4] = [
    ProfilePart { offset: [0.0, 0.0], share: 0.04, width: 1.0 },
    ProfilePart { offset: [0.0, 0.0], share: 0.21, width: 2.4 },
    ProfilePart { offset: [0.4, 0.3], share: 0.55, width: 5.0 },
    ProfilePart { offset: [6.4, 4.8], share: 0.20, width: 5.0 },
];

/// A star's image, moved and widened. The `offset` and the `width` are in core sigmas.
#[derive(Clone, Copy)]
struct ProfilePart {
    offset: [f64; 2],
    share: f64,
    width: f64,
}

/// How a source's light is spread.
pub struct SourceProfile(Vec<ProfilePart>);

impl SourceProfile {
    pub fn point() -> Self {
        Self(vec![ProfilePart { offset: [0.0; 2], share: 1.0, width: 1.0 }])
    }

    pub fn comet() -> Self {
        Self(COMET.into())
    }

    /// The same source out of focus, through a telescope with a central obstruction.
    pub fn defocused(self) -> Self {
        let ring = |part: ProfilePart| {
            (0..RING_POINTS).map(move |point| {
                let (sin, cos) = (TAU * point as f64 / RING_POINTS as f64).sin_cos();
                let offset = [part.offset[0] + RING_RADIUS * cos, part.offset[1] + RING_RADIUS * sin];
                ProfilePart { offset, share: part.share / RING_POINTS as f64, ..part }
            })
        };
        Self(self.0.into_iter().flat_map(ring).collect())
    }

    /// Adds the source as it moves between two `ends`, when stars have a core of this `sigma`.
    pub fn draw(&self, image: &mut ElectronImage, ends: [[f64; 2]; 2], flux: f64, sigma: f64) {
        for &ProfilePart { offset: [right, down], share, width } in &self.0 {
            image.add_trail(
                ends.map(|[x, y]| [x + right * sigma, y + down * sigma]),
                share * flux,
                width * sigma,
            );
        }
    }

    /// How many times a point's flux it needs to be as significant, each to its own matched filter.
    pub fn flux_ratio(&self, sigma: f64) -> f64 {
        (Self::point().sum_of_squares(sigma) / self.sum_of_squares(sigma)).sqrt()
    }

    /// Over the pixels of a source of unit flux.
    fn sum_of_squares(&self, sigma: f64) -> f64 {
        let gaussians = self.0.iter().flat_map(|part| {
            psf_components(part.width * sigma)
                .map(|(share, variance)| (part.offset, part.share * share, variance))
        });
        let gaussians = Vec::from_iter(gaussians);
        let mut sum = 0.0;
        for &([x, y], share, variance) in &gaussians {
            for &([u, v], other_share, other_variance) in &gaussians {
                let (apart, variance) = (sigma * (x - u).hypot(y - v), variance + other_variance);
                sum += share * other_share / (TAU * variance) * (-0.5 * apart * apart / variance).exp();
            }
        }
        sum
    }
}
