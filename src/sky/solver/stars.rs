//! Measures a frame's brightest stars: their centroids and their total light.

use std::f64::consts::PI;
use std::ops::Range;

use rayon::prelude::*;

use crate::core::frame::Shape;
use crate::core::statistics::{SIGMAS_PER_MAD, median, quantile};
use crate::stages::common::motion::distance_squared;

/// The most peaks that are measured.
const MAX_PEAKS: usize = 600;
/// Peaks are looked for in square cells of this side, each with its own sky, from this many samples each way.
const CELL_SIDE: usize = 32;
const CELL_SAMPLES: usize = 6;
/// No cell gives more, so that a lamp or a caption can't crowd out the stars.
const PEAKS_PER_CELL: usize = 4;
/// A peak's pixel is this many times the noise above the sky, and a star's light this many times its error.
const MIN_PEAK_SIGMAS: f32 = 3.0;
const MIN_SIGNIFICANCE: f64 = 5.0;
/// Along each axis, the pixels on either side of a star's peak hold this share of it. Those of a hot pixel don't,
/// and it is this many times the noise above the sky.
const MIN_SPREAD: f32 = 0.12;
const MIN_SPIKE_SIGMAS: f32 = 6.0;
/// The brightest peaks are each given a window of their own width, and show what is typical: from so many to so
/// many, by how many have light beside them of this many times the noise.
const SIZED_PEAKS: [usize; 2] = [5, 40];
const MIN_SIZED_SIGMAS: f32 = 12.0;
/// The range of a window's sigma, and the one that is tried first, in pixels.
const WINDOW_SIGMAS: Range<f64> = 0.8..16.0;
const FIRST_WINDOW_SIGMA: f64 = 2.0;
const MAX_STEPS: usize = 24;
/// A star has at least this share of the typical width.
const MIN_WIDTH_SHARE: f64 = 0.55;
/// The radius within which a star's light is summed, in sigmas, and the width of the ring of sky around that.
const APERTURE_SIGMAS: f64 = 5.0;
const RING_PIXELS: f64 = 4.0;
/// A peak within this many sigma of a brighter star is part of that.
const BLEND_SIGMAS: f64 = 4.0;
/// A star may be saturated if its peak has this share of the highest star's.
const SATURATION_SHARE: f32 = 0.8;

/// A star as a frame shows it.
#[derive(Clone, Copy, Debug)]
pub struct ImageStar {
    pub position: [f64; 2],
    /// What the sky's noise gives it along each axis, in square pixels.
    pub variance: f64,
    /// Its total light, in input units.
    pub flux: f64,
    /// The light of the Gaussian that fits it best, which lacks its wings.
    pub core_flux: f64,
    /// That over its error.
    pub significance: f64,
    pub is_saturated: bool,
}

/// The stars of a frame.
pub struct ImageStars {
    pub shape: Shape,
    /// The brightest first.
    pub stars: Vec<ImageStar>,
    /// Their typical Gaussian sigma, in pixels.
    pub sigma: f64,
}

/// A frame's values, of which the noise is taken to be no less than `noise_floor`.
#[derive(Clone, Copy)]
struct FramePixels<'a> {
    pixels: &'a [f32],
    shape: Shape,
    noise_floor: f32,
}

#[derive(Clone, Copy)]
struct StarPeak {
    pixel: [usize; 2],
    value: f32,
    sky: f32,
    noise: f32,
    /// The light beside it, along the axis that has less.
    spread_light: f32,
}

/// A Gaussian window that has settled on a star.
#[derive(Clone, Copy)]
struct CentroidWindow {
    position: [f64; 2],
    sigma: f64,
    /// The weighted light, and the sigma of a Gaussian star that would spread it as far.
    light: f64,
    width: f64,
}

/// The local maxima of a part of a frame.
#[derive(Default)]
struct LocalMaxima {
    peaks: Vec<StarPeak>,
    /// Each hot pixel's index, and the value that its neighbours give it.
    spikes: Vec<(usize, f32)>,
}

/// Finds the stars of a frame, whose noise is no less than `noise_floor`, and takes its hot pixels out.
pub fn find_stars(pixels: &mut [f32], shape: Shape, noise_floor: f32) -> ImageStars {
    let bands = FramePixels { pixels, shape, noise_floor }.maxima();
    bands.iter().flat_map(|band| &band.spikes).for_each(|&(pixel, value)| pixels[pixel] = value);
    let mut peaks = Vec::from_iter(bands.into_iter().flat_map(|band| band.peaks));
    keep_highest(&mut peaks, 0, MAX_PEAKS);
    FramePixels { pixels, shape, noise_floor }.stars_at(&peaks)
}

impl FramePixels<'_> {
    fn stars_at(self, peaks: &[StarPeak]) -> ImageStars {
        let clear = peaks.iter().filter(|peak| peak.spread_light > MIN_SIZED_SIGMAS * peak.noise).count();
        let sized: Vec<_> = peaks
            .par_iter()
            .take(clear.clamp(SIZED_PEAKS[0], SIZED_PEAKS[1]))
            .map(|peak| self.settle(peak, peak.sky, None))
            .collect();
        let sigma = median(sized.iter().flatten().map(|window| window.sigma)).unwrap_or(FIRST_WINDOW_SIGMA);
        let width = median(sized.iter().flatten().map(|window| window.width)).unwrap_or(0.0);
        let measure = |(rank, peak): (usize, &StarPeak)| {
            // Saturation widens the brightest.
            let own = sized.get(rank).copied().flatten().filter(|window| window.sigma > sigma);
            let first = own.or_else(|| self.settle(peak, peak.sky, Some(sigma)))?;
            let (star, window) = self.measure(peak, first)?;
            (window.width > MIN_WIDTH_SHARE * width).then_some((star, window.sigma, *peak))
        };
        let mut measured: Vec<_> = peaks.par_iter().enumerate().filter_map(measure).collect();
        // For faint stars the core's light is far less noisy than the total.
        measured.sort_by(|a, b| b.0.core_flux.total_cmp(&a.0.core_flux));
        let ceiling = measured.iter().map(|(.., peak)| peak.value).fold(f32::MIN, f32::max);
        let mut kept: Vec<(ImageStar, f64)> = Vec::new();
        for (star, sigma, StarPeak { value, sky, .. }) in measured {
            let is_part_of = |(brighter, sigma): &(ImageStar, f64)| {
                distance_squared(brighter.position, star.position) < (BLEND_SIGMAS * sigma).powi(2)
            };
            if !kept.iter().any(is_part_of) {
                let is_saturated = value - sky > SATURATION_SHARE * (ceiling - sky);
                kept.push((ImageStar { is_saturated, ..star }, sigma));
            }
        }
        ImageStars { shape: self.shape, stars: kept.into_iter().map(|(star, _)| star).collect(), sigma }
    }

    /// Those of each row of cells.
    fn maxima(self) -> Vec<LocalMaxima> {
        let cells = |length: usize| {
            let end = length.saturating_sub(1);
            (1..end).step_by(CELL_SIDE).map(move |start| start..end.min(start + CELL_SIDE))
        };
        let in_rows = |rows: Range<usize>| {
            let mut found = LocalMaxima::default();
            cells(self.shape.width).for_each(|columns| self.scan_cell(columns, rows.clone(), &mut found));
            found
        };
        Vec::from_iter(cells(self.shape.height)).into_par_iter().map(in_rows).collect()
    }

    fn scan_cell(self, columns: Range<usize>, rows: Range<usize>, found: &mut LocalMaxima) {
        let spaced = |range: &Range<usize>, step: usize| range.start + step * range.len() / CELL_SAMPLES;
        let samples = (0..CELL_SAMPLES * CELL_SAMPLES)
            .map(|n| self.at(spaced(&columns, n % CELL_SAMPLES), spaced(&rows, n / CELL_SAMPLES)));
        let Some((sky, noise)) = self.level_and_noise(samples.collect()) else { return };
        let (threshold, earlier) = (sky + MIN_PEAK_SIGMAS * noise, found.peaks.len());
        for y in rows {
            let row = &self.pixels[y * self.shape.width..][columns.clone()];
            // Without a branch, this test of the whole row is vectorised.
            if !row.iter().fold(false, |any, &value| any | (value > threshold)) {
                continue;
            }
            for (x, &value) in columns.clone().zip(row).filter(|(_, value)| **value > threshold) {
                let [west, north, east, south] =
                    [(x - 1, y), (x, y - 1), (x + 1, y), (x, y + 1)].map(|(x, y)| self.at(x, y));
                let spread_light = (west + east).min(north + south) - 2.0 * sky;
                if spread_light < MIN_SPREAD * (value - sky) && value > sky + MIN_SPIKE_SIGMAS * noise {
                    found.spikes.push((y * self.shape.width + x, sky + 0.5 * spread_light));
                } else if spread_light > noise
                    && value > west
                    && value > north
                    && value >= east
                    && value >= south
                {
                    found.peaks.push(StarPeak { pixel: [x, y], value, sky, noise, spread_light });
                }
            }
        }
        keep_highest(&mut found.peaks, earlier, PEAKS_PER_CELL);
    }

    /// Moves a window from a peak to the centroid of the light. Without a `sigma`, it takes on the star's width.
    fn settle(self, peak: &StarPeak, sky: f32, sigma: Option<f64>) -> Option<CentroidWindow> {
        let position = peak.pixel.map(|part| part as f64);
        let start =
            CentroidWindow { position, sigma: sigma.unwrap_or(FIRST_WINDOW_SIGMA), light: 0.0, width: 0.0 };
        self.settle_from(start, sky, sigma.is_none())
    }

    fn settle_from(self, mut window: CentroidWindow, sky: f32, adapts: bool) -> Option<CentroidWindow> {
        for _ in 0..MAX_STEPS {
            let CentroidWindow { position, sigma, .. } = window;
            let [light, x, y, squares] = self.moments(position, sigma, sky)?;
            let offset = [x / light, y / light];
            let shift = distance_squared(offset, [0.0; 2]);
            let spread = (0.5 * (squares / light - shift)).max(0.0);
            // The window hides half of a matching star's offset and of its variance.
            window = CentroidWindow {
                position: [0, 1].map(|axis| position[axis] + 1.7 * offset[axis]),
                sigma: if adapts { (2.0 * spread).sqrt().max(WINDOW_SIGMAS.start) } else { sigma },
                light,
                width: (spread / (1.0 - spread / (sigma * sigma)).max(0.1)).sqrt(),
            };
            if !(light > 0.0 && window.sigma < WINDOW_SIGMAS.end) {
                return None;
            }
            if shift.sqrt() < 2e-3 * sigma && (window.sigma / sigma - 1.0).abs() < 0.01 {
                return Some(window);
            }
        }
        None
    }

    /// The sums of the weighted light times 1, x, y and the squared radius.
    fn moments(self, centre: [f64; 2], sigma: f64, sky: f32) -> Option<[f64; 4]> {
        let [columns, rows] = self.square(centre, 3.0 * sigma + 0.5)?;
        let weighted = |pixel: usize, centre: f64| {
            let offset = pixel as f64 - centre;
            (offset, (-0.5 * (offset / sigma).powi(2)).exp())
        };
        let across = Vec::from_iter(columns.clone().map(|x| weighted(x, centre[0])));
        let mut sums = [0.0; 4];
        for y in rows {
            let (dy, row_weight) = weighted(y, centre[1]);
            for (value, (dx, weight)) in
                self.pixels[y * self.shape.width..][columns.clone()].iter().zip(&across)
            {
                let light = f64::from(value - sky) * weight * row_weight;
                sums = [
                    sums[0] + light,
                    sums[1] + light * dx,
                    sums[2] + light * dy,
                    sums[3] + light * (dx * dx + dy * dy),
                ];
            }
        }
        Some(sums)
    }

    /// Measures a star against the ring of sky around it, which also tells it from a piece of something larger.
    fn measure(self, peak: &StarPeak, first: CentroidWindow) -> Option<(ImageStar, CentroidWindow)> {
        let radius = APERTURE_SIGMAS * first.sigma + 0.5;
        let (mut inside, mut ring) = (Vec::new(), Vec::new());
        let [columns, rows] = self.square(first.position, radius + RING_PIXELS)?;
        for (x, y) in rows.flat_map(|y| columns.clone().map(move |x| (x, y))) {
            let is_inside = distance_squared([x as f64, y as f64], first.position) < radius * radius;
            if is_inside { &mut inside } else { &mut ring }.push(self.at(x, y));
        }
        let (level, noise) = self.level_and_noise(ring.clone())?;
        // The median of whole numbers is too coarse to subtract from a sum.
        ring.retain(|value| (value - level).abs() <= 3.0 * noise);
        let sky = level + ring.iter().map(|value| value - level).sum::<f32>() / ring.len() as f32;
        let window = self.settle_from(first, sky, false)?;
        let significance = window.light / (f64::from(noise) * PI.sqrt() * window.sigma);
        let star = ImageStar {
            position: window.position,
            variance: 2.0 * (window.sigma / significance).powi(2),
            flux: inside.iter().map(|value| f64::from(value - sky)).sum(),
            core_flux: 2.0 * window.light,
            significance,
            is_saturated: false,
        };
        let has_stayed =
            distance_squared(star.position, peak.pixel.map(|part| part as f64)) < radius * radius;
        (has_stayed && significance > MIN_SIGNIFICANCE && star.flux > 0.0).then_some((star, window))
    }

    /// The columns and rows within `reach` of a position, if the frame holds them all.
    fn square(self, centre: [f64; 2], reach: f64) -> Option<[Range<usize>; 2]> {
        let span = |centre: f64, length: usize| {
            let (first, last) = ((centre - reach).round(), (centre + reach).round());
            (first >= 0.0 && last < length as f64).then(|| first as usize..last as usize + 1)
        };
        Some([span(centre[0], self.shape.width)?, span(centre[1], self.shape.height)?])
    }

    fn level_and_noise(self, values: Vec<f32>) -> Option<(f32, f32)> {
        let level = median(values.iter().copied())?;
        let deviation = quantile(values.iter().map(|value| (value - level).abs()), 0.5)?;
        Some((
            level,
            (SIGMAS_PER_MAD * deviation).max(self.noise_floor).max(f32::EPSILON * level.abs()).max(1e-30),
        ))
    }

    fn at(self, x: usize, y: usize) -> f32 {
        self.pixels[y * self.shape.width + x]
    }
}

/// Sorts the peaks from `start` on into falling order, and keeps `count` of them.
fn keep_highest(peaks: &mut Vec<StarPeak>, start: usize, count: usize) {
    peaks[start..].sort_by(|a, b| b.spread_light.total_cmp(&a.spread_light));
    peaks.truncate(start + count);
}
