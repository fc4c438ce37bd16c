//! The distortion that field rotation and a wide lens add to a plain shift, and resampling by it.
//! The GPU's version is `kernels/distortion.cuh`.

use std::array::from_fn;
use std::f32::consts::PI;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use super::image_view::{ImageView, at_least, at_most, or_zero};
use super::motion::Vector;
use crate::backend::cpu;
use crate::core::frame::Shape;
use crate::core::pose::{Pose, TERMS, monomials};

/// Pixels each way that one resampled value is made of.
const SINC_TAPS: usize = 8;
/// How many of those come before the pixel at or just below its position.
const SINC_LEAD: i32 = 3;
/// Where the window of the sinc closes, in pixels.
const SINC_WINDOW: f32 = 4.5;
/// Fractions of a pixel for which the taps are tabled.
const PHASES: usize = 512;

/// A fitted term that moves no pixel by this many pixels is rounding.
const NEGLIGIBLE_TERM: f64 = 0.005;

/// A displacement that is zero at the frame's centre: a polynomial in a pixel's place, scaled to -1..1.
///
/// The star at pixel `p` would be at `p - distortion.at(p)` if the field had only shifted since the reference.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable, Serialize, Deserialize)]
pub struct Distortion {
    /// 0 while a shift explains everything, which lets `whiten` skip all resampling.
    pub degree: u32,
    /// For x and for y, in pixels; the first of each is 0.
    pub coefficients: [[f32; TERMS]; 2],
}

/// Which way an image is resampled.
#[repr(i32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WarpDirection {
    /// From a field that has only shifted, onto the frame.
    Distort,
    /// From the frame, onto a field that has only shifted.
    Undistort,
}

/// How many monomials a polynomial of this degree has in two variables.
pub const fn term_count(degree: u32) -> usize {
    ((degree + 1) * (degree + 2) / 2) as usize
}

/// The monomials of a pixel's place.
#[inline(always)]
pub fn terms_at(shape: Shape, [x, y]: [f32; 2]) -> [f32; TERMS] {
    monomials([(x + 0.5) * (2.0 / shape.width as f32) - 1.0, (y + 0.5) * (2.0 / shape.height as f32) - 1.0])
}

impl Distortion {
    /// The displacement at a pixel.
    #[inline(always)]
    pub fn at(&self, shape: Shape, pixel: [f32; 2]) -> [f32; 2] {
        self.truncated_at::<TERMS>(shape, pixel)
    }

    /// The same from the first `N` terms.
    #[inline(always)]
    fn truncated_at<const N: usize>(&self, shape: Shape, pixel: [f32; 2]) -> [f32; 2] {
        let terms = terms_at(shape, pixel);
        let along =
            |axis: usize| (1..N).fold(0.0, |sum, term| sum + self.coefficients[axis][term] * terms[term]);
        [along(0), along(1)]
    }

    /// The shift and the distortion of a frame whose pixels `to_reference` takes onto the reference's.
    pub fn fitted(shape: Shape, to_reference: impl Fn(Vector) -> Vector) -> (Vector, Self) {
        let [across, down] = Pose::fitted(shape, to_reference).coefficients();
        let last = (1..TERMS).rfind(|&term| across[term].hypot(down[term]) > NEGLIGIBLE_TERM).unwrap_or(0);
        let degree = (0..3).take_while(|&degree| term_count(degree) <= last).count() as u32;
        let negated = |terms: [f64; TERMS]| {
            from_fn(|term| if (1..term_count(degree)).contains(&term) { -terms[term] as f32 } else { 0.0 })
        };
        ([-across[0], -down[0]], Self { degree, coefficients: [across, down].map(negated) })
    }

    /// Where the star at a pixel would be if the field had only shifted.
    pub fn removed_from(&self, shape: Shape, pixel: Vector) -> Vector {
        let displacement = self.at(shape, pixel.map(|part| part as f32));
        from_fn(|axis| pixel[axis] - f64::from(displacement[axis]))
    }

    /// How much the displacement grows over a `step` from the frame's centre.
    #[inline(always)]
    pub fn slope(&self, shape: Shape, step: [f32; 2]) -> [f32; 2] {
        let [x, y] = [step[0] * (2.0 / shape.width as f32), step[1] * (2.0 / shape.height as f32)];
        let along = |axis: usize| self.coefficients[axis][1] * x + self.coefficients[axis][2] * y;
        [along(0), along(1)]
    }

    /// Where a pixel of the resampled image is found in the original.
    #[inline(always)]
    pub fn source(&self, shape: Shape, direction: WarpDirection, pixel: [f32; 2]) -> [f32; 2] {
        self.truncated_source::<TERMS>(shape, direction, pixel)
    }

    /// The same from the first `N` terms.
    #[inline(always)]
    fn truncated_source<const N: usize>(
        &self,
        shape: Shape,
        direction: WarpDirection,
        [x, y]: [f32; 2],
    ) -> [f32; 2] {
        let [dx, dy] = self.truncated_at::<N>(shape, [x, y]);
        if direction == WarpDirection::Distort {
            return [x - dx, y - dy];
        }
        // Newton's method with the slopes at the centre is exact for a rotation of any size.
        let ([a, c], [b, d]) = (self.slope(shape, [1.0, 0.0]), self.slope(shape, [0.0, 1.0]));
        let scale = 1.0 / ((1.0 - a) * (1.0 - d) - b * c);
        let step = |u: f32, v: f32| [scale * ((1.0 - d) * u + b * v), scale * (c * u + (1.0 - a) * v)];
        let [u, v] = step(dx, dy);
        let [dx, dy] = self.truncated_at::<N>(shape, [x + u, y + v]);
        let [more_u, more_v] = step(dx - u, dy - v);
        [x + (u + more_u), y + (v + more_v)]
    }
}

/// A windowed sinc, which moves a well-sampled star with an error of a few thousandths of its peak.
static TAPS: LazyLock<[[f32; SINC_TAPS]; PHASES + 1]> = LazyLock::new(|| {
    from_fn(|phase| {
        let taps: [f32; SINC_TAPS] = from_fn(|tap| {
            let distance = (tap as i32 - SINC_LEAD) as f32 - phase as f32 / PHASES as f32;
            let sinc = if distance == 0.0 { 1.0 } else { (PI * distance).sin() / (PI * distance) };
            sinc * (1.0 - (distance / SINC_WINDOW).powi(2)).powi(3)
        });
        taps.map(|tap| tap / taps.iter().sum::<f32>())
    })
});

/// The first pixel that a sample at `position` reads, and its phase.
#[inline(always)]
fn first_tap_and_phase(position: f32) -> (i32, usize) {
    const FAR: f32 = (1 << 30) as f32;
    let position = at_most(at_least(position, -FAR), FAR);
    let whole = position.floor();
    // SAFETY: both are finite and in range. The checked conversion does not vectorise.
    let [whole, phase]: [i32; 2] =
        unsafe { [whole.to_int_unchecked(), ((position - whole) * PHASES as f32 + 0.5).to_int_unchecked()] };
    (whole - SINC_LEAD, phase as usize)
}

/// An image's value between its pixels. It is blank where the nearest pixel is blank or outside;
/// other blanks count as 0.
pub fn sample(shape: Shape, read: impl Fn(i32, i32) -> f32, [x, y]: [f32; 2]) -> f32 {
    let (width, height) = (shape.width as i32, shape.height as i32);
    let [column, row] = [x, y].map(|position| (position + 0.5).floor() as i32);
    if !(0..width).contains(&column) || !(0..height).contains(&row) || read(column, row).is_nan() {
        return f32::NAN;
    }
    let ((left, across), (top, down)) = (first_tap_and_phase(x), first_tap_and_phase(y));
    let along = |y: i32| -> f32 {
        (left..).zip(TAPS[across]).map(|(x, tap)| tap * or_zero(read(x.clamp(0, width - 1), y))).sum()
    };
    (top..).zip(TAPS[down]).map(|(y, tap)| tap * along(y.clamp(0, height - 1))).sum()
}

/// Row `y` of `image`, resampled, with `offset` added to where each pixel is found in it.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn resample_row(
    image: ImageView,
    distortion: &Distortion,
    direction: WarpDirection,
    offset: [f32; 2],
    y: usize,
    row: &mut [f32],
) {
    // Most distortions are rotations, whose coordinates need only the linear terms.
    match distortion.degree {
        ..=1 => resample_by_terms::<{ term_count(1) }>(image, distortion, direction, offset, y, row),
        _ => resample_by_terms::<TERMS>(image, distortion, direction, offset, y, row),
    }
}

#[inline(always)]
fn resample_by_terms<const N: usize>(
    image: ImageView,
    distortion: &Distortion,
    direction: WarpDirection,
    offset: [f32; 2],
    y: usize,
    row: &mut [f32],
) {
    const RUN: usize = 64;
    let (taps, shape) = (&*TAPS, image.shape);
    let last = [shape.width, shape.height].map(|side| side as i32 - SINC_TAPS as i32);
    let span = (SINC_TAPS - 1) * shape.width + SINC_TAPS;
    for (first, values) in (0..).step_by(RUN).zip(row.chunks_mut(RUN)) {
        let (mut xs, mut ys, mut corners, mut phases) = ([0.0; RUN], [0.0; RUN], [0; RUN], [[0; RUN]; 2]);
        for n in 0..RUN {
            let [u, v] =
                distortion.truncated_source::<N>(shape, direction, [(first + n as i32) as f32, y as f32]);
            [xs[n], ys[n]] = [u + offset[0], v + offset[1]];
            let ((left, across), (top, down)) = (first_tap_and_phase(xs[n]), first_tap_and_phase(ys[n]));
            let is_inside = (0..=last[0]).contains(&left) & (0..=last[1]).contains(&top);
            corners[n] = if is_inside {
                top.wrapping_mul(shape.width as i32).wrapping_add(left) as u32
            } else {
                u32::MAX
            };
            (phases[0][n], phases[1][n]) = (across as u32, down as u32);
        }
        let mut terms = [[f32::NAN; SINC_TAPS]; RUN];
        for (n, terms) in terms.iter_mut().enumerate() {
            let Some(square) = image.pixels.get(corners[n] as usize..corners[n] as usize + span) else {
                continue;
            };
            let mut columns = [0.0; SINC_TAPS];
            for (j, tap) in taps[phases[1][n] as usize].iter().enumerate() {
                // SAFETY: the square spans all of its rows.
                let pixels = unsafe { square.get_unchecked(j * shape.width..j * shape.width + SINC_TAPS) };
                (0..SINC_TAPS).for_each(|i| columns[i] += tap * pixels[i]);
            }
            let across = &taps[phases[0][n] as usize];
            (0..SINC_TAPS).for_each(|i| terms[i] = columns[i] * across[i]);
        }
        for (value, [a, b, c, d, e, f, g, h]) in values.iter_mut().zip(std::hint::black_box(&terms)) {
            *value = ((a + b) + (c + d)) + ((e + f) + (g + h));
        }
        for n in cpu::positions(values, f32::is_nan) {
            values[n] = sample(shape, |x, y| image.at(x, y), [xs[n], ys[n]]);
        }
    }
}

crate::core::share_with_cuda!("distortion");
