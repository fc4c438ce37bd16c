//! The model of an object's image: a round profile of a few Gaussians, drawn out along a trail.

use std::array::from_fn;
use std::f32::consts::{PI, TAU};

use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use crate::core::frame::distance_to_segment;
use crate::stages::common::moments::gaussian;
use crate::stages::common::motion::{Vector, between};

/// The sigmas of a profile's Gaussians, in widths. Together they follow a sharp core, wide wings or a ring.
const COMPONENT_SIGMAS: [f32; COMPONENTS] = [0.45, 0.7, 1.0, 1.6, 2.7];
pub const COMPONENTS: usize = 5;
/// Up to this share of a Gaussian's variance, a trail only stretches it.
const SHORT_TRAIL: f32 = 0.3;
/// No Gaussian is squeezed to less than this share of its variance.
const MIN_STRETCH: f32 = 0.25;

/// How an object's light is spread.
#[derive(Clone, Copy, Debug)]
pub struct LightProfile {
    /// Of the total light, in each of the Gaussians. They add up to about one, and some may be negative.
    pub shares: [f32; COMPONENTS],
    /// The share that a fit of them leaves in the aperture, where they can't follow the true shape.
    pub leftover: f64,
    /// The standard error of its total, as a share, where that was measured.
    pub total_error: f64,
    /// A Gaussian lies off the centre by this times its [`Self::leverage`], along the trail and across it, in widths.
    pub lean: [f32; 2],
}

/// An object in one frame, in the input's pixels and units.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LightSource {
    pub centre: Vector,
    /// Its total light.
    pub flux: f64,
    /// The scale of its profile, which is about the sigma of its core.
    pub width: f64,
    /// The variance that its motion adds along `angle`. Noise may make it a little negative.
    pub trail: f64,
    /// In radians, from x toward y.
    pub angle: f64,
}

impl LightSource {
    /// An even line of half length `h` has a variance of `h^2 / 3`.
    pub fn half_length(&self) -> f64 {
        (3.0 * self.trail.max(0.0)).sqrt()
    }

    /// The unit vector along its trail.
    pub fn heading(&self) -> Vector {
        let (sin, cos) = self.angle.sin_cos();
        [cos, sin]
    }

    /// From its centre to either end of its trail.
    pub fn reach(&self) -> Vector {
        self.heading().map(|part| part * self.half_length())
    }

    /// A function that gives a position's distance from its trail.
    pub fn distances(&self) -> impl Fn(Vector) -> f64 + use<> {
        let (centre, reach) = (self.centre, self.reach());
        move |position| distance_to_segment(between(centre, position), reach)
    }
}

/// Where some pixels lie. Offsets from an origin nearby keep their precision.
#[derive(Clone, Default)]
pub struct PixelPlaces {
    pub origin: Vector,
    pub x: Vec<f32>,
    pub y: Vec<f32>,
    /// The variance that binning has added to every image, in square pixels.
    pub blur: f32,
}

/// A source of unit flux on some pixels, and its derivatives.
#[derive(Default)]
pub struct Rendering {
    /// Each pixel's offset from the source's centre, along its trail and across it.
    pub along: Vec<f32>,
    pub across: Vec<f32>,
    pub light: Vec<f32>,
    /// By a move of the source along its trail and across it, by the logarithm of its width, and by its trail.
    pub slopes: [Vec<f32>; 4],
}

impl LightProfile {
    /// What is assumed where no stars show the wings.
    pub const GAUSSIAN: Self = Self { total_error: 0.05, ..Self::of([0.0, 0.0, 1.0, 0.0, 0.0]) };

    pub const fn of(shares: [f32; COMPONENTS]) -> Self {
        Self { shares, leftover: 0.0, total_error: 0.0, lean: [0.0; 2] }
    }

    /// One of its Gaussians, with all the light.
    pub fn only(&self, component: usize) -> Self {
        Self { shares: from_fn(|other| f32::from(other == component)), ..*self }
    }

    /// Sunlight pushes a comet's dust away by the square of how far it has spread. The narrowest Gaussian stays.
    pub fn leverage(component: usize) -> f32 {
        COMPONENT_SIGMAS[component].powi(2) - COMPONENT_SIGMAS[0].powi(2)
    }

    /// Draws a source, whatever its flux, as one of unit flux.
    pub fn render(&self, source: &LightSource, places: &PixelPlaces, into: &mut Rendering) {
        let [left, top] = between(places.origin, source.centre).map(|part| part as f32);
        let [cos, sin] = source.heading().map(|part| part as f32);
        let offsets = || places.x.iter().zip(&places.y).map(|(x, y)| (x - left, y - top));
        for plane in into.slopes.iter_mut().chain([&mut into.light]) {
            plane.clear();
            plane.resize(places.x.len(), 0.0);
        }
        into.along.clear();
        into.along.extend(offsets().map(|(x, y)| x * cos + y * sin));
        into.across.clear();
        into.across.extend(offsets().map(|(x, y)| y * cos - x * sin));
        for (index, share) in self.shares.into_iter().enumerate().filter(|(_, share)| *share != 0.0) {
            let own = (COMPONENT_SIGMAS[index] * source.width as f32).powi(2);
            let centre = self.lean.map(|lean| lean * Self::leverage(index) * source.width as f32);
            let component =
                Component { share, centre, own, variance: own + places.blur, trail: source.trail as f32 };
            let [along, across, width, trail] = &mut into.slopes;
            add_component(component, &into.along, &into.across, &mut into.light, along, across, width, trail);
        }
    }

    /// The flux that the matched filter of a Gaussian of one width finds in a source of unit flux, at this square of
    /// the distance in widths; and the first derivative of that by the square.
    pub fn filtered(&self, squared: f64) -> [f64; 2] {
        self.shares.into_iter().zip(COMPONENT_SIGMAS).fold([0.0; 2], |[value, slope], (share, sigma)| {
            let variance = f64::from(1.0 + sigma * sigma);
            let part = 2.0 * f64::from(share) / variance * (-0.5 * squared / variance).exp();
            [value + part, slope - 0.5 * part / variance]
        })
    }
}

/// One Gaussian of a source. Variances are in square pixels.
#[derive(Clone, Copy)]
struct Component {
    share: f32,
    /// Along the trail and across it.
    centre: [f32; 2],
    /// The part of `variance` that grows with the source's width.
    own: f32,
    variance: f32,
    trail: f32,
}

#[multiversion(targets("x86_64+avx2"))]
#[allow(clippy::too_many_arguments, reason = "only separate slices are known not to overlap")]
fn add_component(
    Component { share, centre, own, variance, trail }: Component,
    along: &[f32],
    across: &[f32],
    light: &mut [f32],
    by_along: &mut [f32],
    by_across: &mut [f32],
    by_width: &mut [f32],
    by_trail: &mut [f32],
) {
    let count = along.len();
    let (across, light, by_along) = (&across[..count], &mut light[..count], &mut by_along[..count]);
    let (by_across, by_width, by_trail) =
        (&mut by_across[..count], &mut by_width[..count], &mut by_trail[..count]);
    let (round, stretched) = (Bell::new(variance), Bell::new((variance + trail).max(MIN_STRETCH * variance)));
    // A closure would not be compiled for the wider instructions.
    macro_rules! add_each {
        ($offset:ident => $lengthwise:expr) => {
            for pixel in 0..count {
                let $offset = along[pixel] - centre[0];
                let [value, slope, curvature, growth] = $lengthwise;
                let [side, side_slope, side_curvature, _] = round.at(across[pixel] - centre[1]);
                light[pixel] += share * value * side;
                by_along[pixel] -= share * slope * side;
                by_across[pixel] -= share * value * side_slope;
                by_width[pixel] += share * own * (curvature * side + value * side_curvature);
                by_trail[pixel] += share * growth * side;
            }
        };
    }
    if trail <= SHORT_TRAIL * variance {
        add_each!(offset => stretched.at(offset));
    } else {
        let half_length = (3.0 * trail).sqrt();
        add_each!(offset => round.trailed(offset, half_length));
    }
}

/// A Gaussian of unit area along one axis.
#[derive(Clone, Copy)]
struct Bell {
    inverse_variance: f32,
    inverse_sigma: f32,
    height: f32,
}

impl Bell {
    fn new(variance: f32) -> Self {
        let inverse_sigma = variance.sqrt().recip();
        Self { inverse_variance: variance.recip(), inverse_sigma, height: inverse_sigma / TAU.sqrt() }
    }

    /// Its value, its first and second derivatives, and that by its variance.
    #[inline(always)]
    fn at(self, offset: f32) -> [f32; 4] {
        let squared = offset * offset * self.inverse_variance;
        let value = self.height * gaussian(squared);
        let curvature = (squared - 1.0) * self.inverse_variance * value;
        [value, -offset * self.inverse_variance * value, curvature, 0.5 * curvature]
    }

    /// The same when it is spread evenly along a line, with the last by the line's variance.
    #[inline(always)]
    fn trailed(self, offset: f32, half_length: f32) -> [f32; 4] {
        let (density, [from, to]) = (0.5 / half_length, [offset + half_length, offset - half_length]);
        let ([first, first_slope, ..], [last, last_slope, ..]) = (self.at(from), self.at(to));
        let value = density * (self.area_to(from, first) - self.area_to(to, last));
        let growth = (0.5 * (first + last) - value) * 6.0 * density * density;
        [value, density * (first - last), density * (first_slope - last_slope), growth]
    }

    /// The area from its centre to an offset at which it has this value, to 1e-5: Abramowitz and Stegun, 26.2.16.
    #[inline(always)]
    fn area_to(self, offset: f32, value: f32) -> f32 {
        let step = 1.0 / (1.0 + 0.33267 * self.inverse_sigma * offset.abs());
        let series = step * (0.436_183_6 + step * (-0.120_167_6 + step * 0.937_298));
        (0.5 - value * series * self.inverse_sigma.recip()).copysign(offset)
    }
}

/// The height of a Gaussian of unit flux and this width.
pub fn peak_height(width: f64) -> f32 {
    0.5 / (PI * (width * width) as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINGED: LightProfile = LightProfile::of([0.1, -0.1, 0.8, 0.1, 0.1]);

    fn rendered(source: LightSource) -> Rendering {
        let (x, y) = (0..80 * 80).map(|pixel| ((pixel % 80) as f32, (pixel / 80) as f32)).unzip();
        let mut rendering = Rendering::default();
        WINGED.render(&source, &PixelPlaces { origin: [-40.0; 2], x, y, blur: 0.1 }, &mut rendering);
        rendering
    }

    #[test]
    fn a_source_has_unit_flux_and_the_slopes_that_small_steps_show() {
        const STEP: f64 = 0.02;
        for trail in [-0.1, 0.05, 4.0, 60.0] {
            let source = LightSource { centre: [0.3, -0.2], flux: 7.0, width: 1.5, trail, angle: 0.6 };
            let ([cos, sin], Rendering { light, slopes, .. }) = (source.heading(), rendered(source));
            assert!((light.iter().sum::<f32>() - 1.0).abs() < 1e-3, "{trail}");
            let changes: [&dyn Fn(f64) -> LightSource; 4] = [
                &|step| LightSource { centre: [0.3 + step * cos, -0.2 + step * sin], ..source },
                &|step| LightSource { centre: [0.3 - step * sin, -0.2 + step * cos], ..source },
                &|step| LightSource { width: 1.5 * step.exp(), ..source },
                &|step| LightSource { trail: trail + step, ..source },
            ];
            for (changed, slopes) in changes.iter().zip(slopes) {
                let [before, after] = [-STEP, STEP].map(|step| rendered(changed(step)).light);
                let steepest = slopes.iter().fold(0.0, |most, slope| slope.abs().max(most));
                for ((before, after), slope) in before.iter().zip(after).zip(slopes) {
                    assert!(
                        ((after - before) / (2.0 * STEP as f32) - slope).abs() < 0.03 * steepest,
                        "{trail}"
                    );
                }
            }
        }
    }
}
