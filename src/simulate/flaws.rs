//! What darks and flats would remove: vignetting, dust, a bias and an overscan strip.

use rand::{Rng, RngExt};

use super::canvas::ElectronImage;
use crate::core::frame::Shape;

/// The share of light lost in the corners.
const VIGNETTING: f64 = 0.4;
const DUST_GRAINS: usize = 8;
/// Electrons in every pixel, lit or not.
const BIAS: f64 = 300.0;
/// One column in this many is overscan, at the right.
const COLUMNS_PER_OVERSCAN: usize = 32;

/// The shadow of a grain of dust: a ring, since it is an image of the telescope's aperture.
struct DustShadow {
    centre: [f64; 2],
    radius: f64,
    depth: f64,
}

impl DustShadow {
    fn transmission(&self, [x, y]: [f64; 2]) -> f64 {
        let radii = ((x - self.centre[0]).powi(2) + (y - self.centre[1]).powi(2)).sqrt() / self.radius;
        1.0 - self.depth * (1.0 - (2.5 * (radii - 1.0)).powi(2)).max(0.0)
    }
}

/// The columns that see the sky.
pub fn lit_columns(shape: Shape) -> usize {
    shape.width - shape.width.div_ceil(COLUMNS_PER_OVERSCAN)
}

/// Passes the light through the optics, and adds the bias.
pub fn apply(canvas: &mut ElectronImage, shape: Shape, random: &mut impl Rng) {
    let sides = [shape.width as f64, shape.height as f64];
    let shadows = [(); DUST_GRAINS].map(|()| DustShadow {
        centre: sides.map(|side| side * random.random::<f64>()),
        radius: random.random_range(6.0..20.0),
        depth: random.random_range(0.05..0.25),
    });
    let corner_squared = 0.25 * (sides[0].powi(2) + sides[1].powi(2));
    canvas.change(|[x, y], light| {
        if x >= lit_columns(shape) as f64 {
            return BIAS;
        }
        let off_axis = ((x - 0.5 * sides[0]).powi(2) + (y - 0.5 * sides[1]).powi(2)) / corner_squared;
        let dust: f64 = shadows.iter().map(|shadow| shadow.transmission([x, y])).product();
        BIAS + light * dust * (1.0 - VIGNETTING * off_axis)
    });
}
