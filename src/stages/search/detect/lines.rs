//! The significance along straight lines. Several are worked on at once, each in a SIMD lane of its own.

use std::array::from_fn;
use std::f32::consts::PI;

use multiversion::multiversion;

use crate::stages::common::image_view::{ImageView, or_zero};

/// The longest half of a piece, in pixels. Longer streaks are joined from pieces.
pub const LONGEST_REACH: f32 = 64.0;
/// The most samples of a stretch, past its first.
const MOST_STEPS: usize = 2 * LONGEST_REACH as usize;

/// A line that has no ends yet.
#[derive(Clone, Copy)]
pub struct StreakLine {
    /// A point on it.
    pub origin: [f32; 2],
    /// A unit vector.
    pub direction: [f32; 2],
}

/// A stretch of a line, and the significance of the image along it.
#[derive(Clone, Copy)]
pub struct StreakSegment {
    /// Its middle.
    pub centre: [f32; 2],
    /// A unit vector.
    pub direction: [f32; 2],
    /// Half its length, in pixels.
    pub reach: f32,
    /// In the image's units.
    pub significance: f32,
}

/// How closely a line is sampled.
pub struct LineSampling {
    /// Pixels.
    stride: f32,
    /// By the number of steps: what turns the samples' sum into their significance.
    scales: [f32; MOST_STEPS + 1],
}

impl LineSampling {
    /// Samples `stride` pixels apart, in an image that a filter of this sigma has made.
    pub fn new(stride: f32, sigma: f32) -> Self {
        Self {
            stride,
            scales: from_fn(|steps| stretch(steps as f32 * stride, sigma).sqrt() / (steps + 1) as f32),
        }
    }
}

/// How many times more light a streak holds than a point with the same mean significance.
pub fn stretch(length: f32, sigma: f32) -> f32 {
    let correlation_length = 2.0 * PI.sqrt() * sigma;
    (1.0 + (length / correlation_length).powi(2)).sqrt()
}

/// The most significant stretch of each line that holds its origin, within `steps` samples either way.
/// Each end in turn is put where it does best.
#[multiversion(targets("x86_64+avx2"))]
pub fn best_stretches<const N: usize>(
    score: ImageView,
    lines: &[StreakLine; N],
    steps: usize,
    sampling: &LineSampling,
) -> [StreakSegment; N] {
    let sums = [sampling.stride, -sampling.stride].map(|way| running_sums(score, lines, steps, way));
    let middle = sample(score, &lines.map(|line| line.origin[0]), &lines.map(|line| line.origin[1]));
    let (mut ends, mut best) = ([[0u32; N]; 2], [0.0; N]);
    for side in [0, 1, 0] {
        let other_end = ends[1 - side];
        let rest: [f32; N] = from_fn(|lane| middle[lane] + sums[1 - side][other_end[lane] as usize][lane]);
        let mut end = [0; N];
        best = [f32::NEG_INFINITY; N];
        for (step, sums) in (0..).zip(&sums[side]) {
            let mut scales = [0.0; N];
            for lane in 0..N {
                scales[lane] = sampling.scales[MOST_STEPS.min((other_end[lane] + step) as usize)];
            }
            for lane in 0..N {
                let trial = (rest[lane] + sums[lane]) * scales[lane];
                // Steps rise, so a maximum can stand in for a store under a mask, which is slow.
                end[lane] = end[lane].max(if trial > best[lane] { step } else { 0 });
                best[lane] = best[lane].max(trial);
            }
        }
        ends[side] = end;
    }
    from_fn(|lane| {
        let StreakLine { origin, direction } = lines[lane];
        let [ahead, behind] = [0, 1].map(|side| 0.5 * ends[side][lane] as f32 * sampling.stride);
        let centre = from_fn(|axis| origin[axis] + (ahead - behind) * direction[axis]);
        StreakSegment { centre, direction, reach: ahead + behind, significance: best[lane] }
    })
}

/// For each count of steps from 0, the sum of that many samples, `way` pixels apart, past each line's origin.
#[multiversion(targets("x86_64+avx2"))]
fn running_sums<const N: usize>(
    score: ImageView,
    lines: &[StreakLine; N],
    steps: usize,
    way: f32,
) -> Vec<[f32; N]> {
    let [x, y] = [0, 1].map(|axis| lines.map(|line| line.origin[axis]));
    let [dx, dy] = [0, 1].map(|axis| lines.map(|line| line.direction[axis]));
    let mut sums = vec![[0.0; N]; steps + 1];
    for step in 1..steps + 1 {
        let (distance, mut columns, mut rows) = (step as f32 * way, x, y);
        for lane in 0..N {
            columns[lane] += distance * dx[lane];
            rows[lane] += distance * dy[lane];
        }
        let (samples, before) = (sample(score, &columns, &rows), sums[step - 1]);
        for lane in 0..N {
            sums[step][lane] = before[lane] + samples[lane];
        }
    }
    sums
}

/// The image at these places. Bilinear; 0 where it is blank or ends.
#[inline(always)]
pub fn sample<const N: usize>(image: ImageView, x: &[f32; N], y: &[f32; N]) -> [f32; N] {
    let width = image.shape.width;
    let [last_column, last_row] = [width, image.shape.height].map(|length| (length - 1) as f32);
    let mut corners = [0; N];
    for lane in 0..N {
        let inside = (x[lane] >= 0.0) & (x[lane] < last_column) & (y[lane] >= 0.0) & (y[lane] < last_row);
        let corner = whole(y[lane].floor()).wrapping_mul(width as u32).wrapping_add(whole(x[lane].floor()));
        corners[lane] = if inside { corner } else { u32::MAX };
    }
    let [mut upper, mut lower] = [[[0.0; 2]; N]; 2];
    for lane in 0..N {
        let corner = corners[lane] as usize;
        if let Some(pixels) = image.pixels.get(corner..corner + width + 2) {
            (upper[lane], lower[lane]) = ([pixels[0], pixels[1]], [pixels[width], pixels[width + 1]]);
        }
    }
    let blend = |[from, to]: [f32; 2], place: f32| from + (place - place.floor()) * (to - from);
    let mut samples = [0.0; N];
    for lane in 0..N {
        samples[lane] = or_zero(blend([blend(upper[lane], x[lane]), blend(lower[lane], x[lane])], y[lane]));
    }
    samples
}

/// A whole number below 2^23 as an integer: adding 2^23 leaves it in the mantissa. A cast does not vectorise.
#[inline(always)]
fn whole(number: f32) -> u32 {
    const MANTISSA: u32 = (1 << 23) - 1;
    (number + (MANTISSA + 1) as f32).to_bits() & MANTISSA
}
