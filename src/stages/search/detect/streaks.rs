//! Line filters, which tell whether a peak is part of a streak.
//!
//! The significance image is already filtered with the PSF, so its mean along a segment is the matched filter
//! for a streak of that length. Running line filters over the whole frame would cost more than all other
//! stages together. A streak that can be found at all has peaks of its own, so lines are tried through those
//! only.

use std::array::from_fn;
use std::f32::consts::PI;

use multiversion::multiversion;

use crate::stages::common::image_view::{ImageView, or_zero};
use crate::stages::common::state::CameraMotion;

/// How many directions are tried through every peak.
const LINE_ANGLES: usize = 16;
/// The first look takes this many samples each way, this many PSF sigmas apart.
const COARSE_STEPS: usize = 6;
const COARSE_STRIDE: f32 = 1.5;
/// The significance of such a line that makes it worth refining.
const MIN_CANDIDATE_SNR: f32 = 5.0;
/// The least significance of a streak. Noise has many more chances to fake a streak than a point.
const MIN_STREAK_SNR: f32 = 6.0;
/// A streak is this many times as significant as the worst line through its peak, which a blob is not.
const MIN_ELONGATION: f32 = 1.12;
/// This many PSF sigmas to either side, a streak has faded to below this share; a cloud's edge has not.
const FLANK_DISTANCE: f32 = 4.0;
const FLANK_SHARE: f32 = 0.4;
/// A refinement may stray onto a brighter neighbour. The peak is then a point of its own if, this many PSF sigmas
/// toward that, the image is below this share of it.
const GAP_DISTANCE: f32 = 2.5;
const GAP_SHARE: f32 = 0.5;
/// Two points in a row show as peaks at least this many PSF sigmas to either side of a segment's
/// middle, together this many times as significant as the streak, with less than this share of their height
/// between them.
const PAIR_GAP: f32 = 1.5;
const PAIR_ADVANTAGE: f32 = 1.1;
const PAIR_DIP: f32 = 0.8;
/// Each end is tried at this many positions across the line, this many PSF sigmas apart.
const END_TRIALS: usize = 5;
const COARSE_END_STEP: f32 = 0.5;
const FINE_END_STEP: f32 = 0.2;
const MAX_REFINEMENTS: usize = 5;
/// A segment is refined again while it grows by this factor and a pixel.
const MIN_REFINED_GROWTH: f32 = 1.2;
/// A sample that lies this many pixels beyond a segment's end still counts.
const STEP_ROUNDING: f32 = 0.25;
/// The largest half length of a segment, in pixels. Longer streaks are joined from pieces.
pub const MAX_HALF_LENGTH: f32 = 64.0;
/// The most samples of a segment after its first.
const MAX_LINE_STEPS: usize = 2 * MAX_HALF_LENGTH as usize;

/// A line that has no ends yet.
#[derive(Clone, Copy)]
struct StreakLine {
    /// A point on it.
    origin: [f32; 2],
    /// A unit vector.
    direction: [f32; 2],
}

/// A segment of a line, and the significance of the image along it.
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
struct LineSampling {
    /// The distance between samples, in pixels.
    stride: f32,
    /// For each number of steps, the factor that turns the samples' sum into their significance.
    scales: [f32; MAX_LINE_STEPS + 1],
}

impl LineSampling {
    /// Samples `stride` pixels apart, in an image that a filter of this sigma has made.
    fn new(stride: f32, sigma: f32) -> Self {
        Self {
            stride,
            scales: from_fn(|steps| light_ratio(steps as f32 * stride, sigma).sqrt() / (steps + 1) as f32),
        }
    }
}

/// Finds the streaks through the peaks of one significance image.
pub struct StreakFinder<'a> {
    score: ImageView<'a>,
    /// The PSF sigma of the matched filter that made it, in pixels.
    sigma: f32,
    /// Whether a fainter peak belongs to a bright one beside it, as a meteor's fragments do before a fixed camera.
    joins_neighbours: bool,
    directions: [[f32; 2]; LINE_ANGLES],
    /// For the first look, and for refining.
    coarse: LineSampling,
    fine: LineSampling,
}

impl<'a> StreakFinder<'a> {
    /// Prepares to search an image that a matched filter of this sigma has made.
    pub fn new(score: ImageView<'a>, sigma: f32, camera: CameraMotion) -> Self {
        let directions = from_fn(|angle| {
            let (sin, cos) = (PI * angle as f32 / LINE_ANGLES as f32).sin_cos();
            [cos, sin]
        });
        Self {
            score,
            sigma,
            joins_neighbours: camera != CameraMotion::FREE,
            directions,
            coarse: LineSampling::new(COARSE_STRIDE * sigma, sigma),
            fine: LineSampling::new(1.0, sigma),
        }
    }

    /// The streak through a peak, if there is one. `scatter` is the image's noise there.
    pub fn find(&self, peak: [f32; 2], scatter: f32) -> Option<StreakSegment> {
        let lines: [StreakLine; LINE_ANGLES] =
            from_fn(|angle| StreakLine { origin: peak, direction: self.directions[angle] });
        let lines = best_segments(self.score, &lines, COARSE_STEPS, &self.coarse);
        let worst = lines.iter().fold(f32::INFINITY, |worst, line| worst.min(line.significance));
        let mut best = most_significant(lines)?;
        if best.significance < (MIN_CANDIDATE_SNR * scatter).max(MIN_ELONGATION.sqrt() * worst) {
            return None;
        }
        for _ in 0..MAX_REFINEMENTS {
            let before = best.reach;
            best = self.refined(best, COARSE_END_STEP)?;
            if best.reach < MIN_REFINED_GROWTH * before + 1.0 {
                break;
            }
        }
        let line = self.refined(best, FINE_END_STEP)?;
        if !self.joins_neighbours && self.is_apart(peak, line) {
            return None;
        }
        let (mean, _) = self.mean_and_max(line, 0.0);
        let is_narrow = [-FLANK_DISTANCE, FLANK_DISTANCE]
            .iter()
            .all(|&sideways| self.mean_and_max(line, sideways).0 < FLANK_SHARE * mean);
        let is_significant = line.significance >= (MIN_STREAK_SNR * scatter).max(MIN_ELONGATION * worst);
        (is_significant && is_narrow && !self.is_pair(line)).then_some(line)
    }

    /// Whether a gap lies between a peak and a segment.
    fn is_apart(&self, [x, y]: [f32; 2], line: StreakSegment) -> bool {
        let ([u, v], [dx, dy]) = ([line.centre[0] - x, line.centre[1] - y], line.direction);
        let along = (u * dx + v * dy).clamp(-line.reach, line.reach);
        let [u, v] = [u - along * dx, v - along * dy];
        let share = GAP_DISTANCE * self.sigma / u.hypot(v);
        let at = |share: f32| sample(self.score, &[x + share * u], &[y + share * v])[0];
        share < 1.0 && at(share) < GAP_SHARE * at(0.0)
    }

    /// Whether two points, one to either side of a segment's middle, explain it better.
    fn is_pair(&self, line: StreakSegment) -> bool {
        let gap = PAIR_GAP * self.sigma;
        let reach = 0.5 * (line.reach - gap).max(0.0);
        let [behind, ahead] = [-(gap + reach), gap + reach].map(|along| {
            let centre = from_fn(|axis| line.centre[axis] + along * line.direction[axis]);
            self.mean_and_max(StreakSegment { centre, reach, ..line }, 0.0).1
        });
        let [middle] = sample(self.score, &[line.centre[0]], &[line.centre[1]]);
        behind.hypot(ahead) > PAIR_ADVANTAGE * line.significance && middle < PAIR_DIP * 0.5 * (behind + ahead)
    }

    /// The image's mean and maximum over a segment, moved sideways by this many PSF sigmas.
    fn mean_and_max(&self, line: StreakSegment, sideways: f32) -> (f32, f32) {
        let ([x, y], [dx, dy], sideways) = (line.centre, line.direction, sideways * self.sigma);
        let steps = (line.reach + STEP_ROUNDING) as i32;
        let at = |along: f32| {
            sample(self.score, &[x + along * dx - sideways * dy], &[y + along * dy + sideways * dx])[0]
        };
        let samples = (-steps..=steps).map(|step| at(step as f32));
        let (sum, highest) =
            samples.fold((0.0, 0.0), |(sum, highest), value| (sum + value, value.max(highest)));
        (sum / (2 * steps + 1) as f32, highest)
    }

    /// The best of the lines whose ends lie a little to either side, each free to grow.
    fn refined(&self, line: StreakSegment, end_step: f32) -> Option<StreakSegment> {
        let ([x, y], [dx, dy], half_length) = (line.centre, line.direction, line.reach.max(2.0 * self.sigma));
        let steps = (2.0 * half_length + 4.0).min(MAX_HALF_LENGTH) as usize;
        let trials: [StreakLine; END_TRIALS * END_TRIALS] = from_fn(|trial| {
            let [back, front] = [trial % END_TRIALS, trial / END_TRIALS]
                .map(|n| (n as f32 - (END_TRIALS / 2) as f32) * end_step * self.sigma);
            let (sideways, turn) = (0.5 * (front + back), 0.5 * (front - back) / half_length);
            let direction = [dx - dy * turn, dy + dx * turn].map(|part| part / (1.0 + turn * turn).sqrt());
            StreakLine { origin: [x - dy * sideways, y + dx * sideways], direction }
        });
        most_significant(best_segments(self.score, &trials, steps, &self.fine))
    }
}

/// Ties go to the first.
fn most_significant(lines: impl IntoIterator<Item = StreakSegment>) -> Option<StreakSegment> {
    lines.into_iter().reduce(|best, line| if line.significance > best.significance { line } else { best })
}

/// How many times more light a streak holds than a point with the same mean significance.
pub fn light_ratio(length: f32, sigma: f32) -> f32 {
    let correlation_length = 2.0 * PI.sqrt() * sigma;
    (1.0 + (length / correlation_length).powi(2)).sqrt()
}

/// The most significant segment of each line that holds its origin, within `steps` samples either way. Each
/// end in turn is moved to where it does best. Each line has a SIMD lane of its own.
#[multiversion(targets("x86_64+avx2"))]
fn best_segments<const N: usize>(
    score: ImageView,
    lines: &[StreakLine; N],
    steps: usize,
    sampling: &LineSampling,
) -> [StreakSegment; N] {
    let sums = [sampling.stride, -sampling.stride].map(|stride| running_sums(score, lines, steps, stride));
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
                scales[lane] = sampling.scales[MAX_LINE_STEPS.min((other_end[lane] + step) as usize)];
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

/// For each count of steps from 0, the sum of that many samples, `stride` pixels apart, along each line.
#[multiversion(targets("x86_64+avx2"))]
fn running_sums<const N: usize>(
    score: ImageView,
    lines: &[StreakLine; N],
    steps: usize,
    stride: f32,
) -> Vec<[f32; N]> {
    let [x, y] = [0, 1].map(|axis| lines.map(|line| line.origin[axis]));
    let [dx, dy] = [0, 1].map(|axis| lines.map(|line| line.direction[axis]));
    let mut sums = vec![[0.0; N]; steps + 1];
    for step in 1..steps + 1 {
        let (distance, mut columns, mut rows) = (step as f32 * stride, x, y);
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

/// Interpolates the image bilinearly at these positions. It is 0 where the image is blank or ends.
#[inline(always)]
fn sample<const N: usize>(image: ImageView, x: &[f32; N], y: &[f32; N]) -> [f32; N] {
    let width = image.shape.width;
    let [last_column, last_row] = [width, image.shape.height].map(|length| (length - 1) as f32);
    let mut corners = [0; N];
    for lane in 0..N {
        let inside = (x[lane] >= 0.0) & (x[lane] < last_column) & (y[lane] >= 0.0) & (y[lane] < last_row);
        let corner =
            to_integer(y[lane].floor()).wrapping_mul(width as u32).wrapping_add(to_integer(x[lane].floor()));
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
fn to_integer(number: f32) -> u32 {
    const MANTISSA: u32 = (1 << 23) - 1;
    (number + (MANTISSA + 1) as f32).to_bits() & MANTISSA
}

crate::core::share_with_cuda!("detect_streaks");
