//! Defects of several pixels: clusters, hot pixels with a tail, and those that a colour camera has interpolated.
//!
//! One frame can't tell them from stars, and blanks so large would leave few stars whole. So the host looks for
//! peaks that are sharper than the stars and the same in a sequence's first frames. Their light is then taken off
//! every frame, as a dark would be.

use std::array::from_fn;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::bad_lines::bad_line_pixels;
use super::recovery::HaltedFrame;
use super::spots::{DEFECT_FALLOFF, SpotCore, are_common};
use crate::backend::cpu;
use crate::core::buffer::zeroed;
use crate::core::frame::Shape;
use crate::core::statistics::SIGMAS_PER_MAD;
use crate::stages::common::image_view::{CORNERS, ImageView, SIDES, at_most, median};
use crate::stages::common::state::{DefectPixel, max_defect_pixels};

/// A defect reaches at most this many pixels from its peak.
const RADIUS: i32 = 3;
const SIDE: usize = 2 * RADIUS as usize + 1;
/// Its peak stands this many sigma above the sky, and its other pixels this many.
const PEAK_SIGMAS: f32 = 4.0;
const PIXEL_SIGMAS: f32 = 1.2;
/// In one frame, so does a neighbour of the peak by this many, or their mean by as many times its error.
const NEIGHBOUR_SIGMAS: f32 = 3.0;
/// A peak of this many sigma shows its shape clearly. A sensor without one is not surveyed further.
const BRIGHT_SIGMAS: f32 = 15.0;
/// A defect's sigma is less than this share of the stars', or than this one where hot pixels are interpolated.
const MAX_WIDTH_RATIO: f32 = 0.7;
const MAX_INTERPOLATED_RATIO: f32 = 0.85;
/// Whatever has more falloff than this may have come through the optics.
const MAX_FALLOFF: f32 = 0.65;
/// Among stars that are as sharp, so many peaks that lie exactly on a pixel may be targets that the mount follows.
const MAX_FOLLOWED_TARGETS: usize = 16;
/// No pixel of its core changes by this share of its light plus this many sigma, in two frames out of three. A
/// star's do if it moves by a fifth of a pixel.
const MAX_CHANGE: f32 = 0.15;
const MAX_CHANGE_SIGMAS: f32 = 3.5;
/// A star lies under it if half of 3x3 pixels are this many sigma above the sky.
const STAR_SIGMAS: f32 = 1.5;
/// An interpolated pixel gives each side a quarter of its light or more, and surely this share.
const MIN_SPREAD_SHARE: f32 = 0.15;
/// It may have wings of this share of its peak.
const MAX_WING_SHARE: f32 = 0.1;
/// A cluster may fill the 3x3 around its peak, but so brightly that a star would show beside them.
const FILLED_SIGMAS: f32 = 6.0;
const MIN_FRAMES: usize = 2;
/// A pixel that scatters by this many times the sky's noise is blanked.
const MAX_SCATTER: f32 = 3.0;
/// The mask of hot pixels copes with so many side by side. A sensor with nothing larger needs no list.
const MAX_MASKED_PIXELS: usize = 2;
/// The most peaks that are followed, the brightest first.
const MAX_PEAKS: usize = 1 << 16;

/// The light of a sensor's defects.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SensorDefects {
    /// In raster order.
    #[serde(with = "crate::core::packed")]
    pub pixels: Vec<DefectPixel>,
    /// That of the frame in which they were measured, in seconds.
    exposure: Option<f64>,
}

impl SensorDefects {
    /// The factor by which they are brighter in a frame of this exposure.
    pub fn scale_for(&self, exposure: Option<f64>) -> f32 {
        let ratio = exposure.zip(self.exposure).map(|(now, then)| (now / then) as f32);
        ratio.filter(|ratio| ratio.is_normal()).unwrap_or(1.0)
    }
}

/// Takes the defects' light off an image.
pub fn subtract(image: &mut [f32], defects: &[DefectPixel], scale: f32) {
    defects.iter().for_each(|defect| image[defect.pixel as usize] -= scale * defect.light);
}

/// Follows the sharp peaks that two frames share through a few more. None of their pixels is masked.
pub struct DefectSurvey {
    /// The first frame, until there is a second.
    first: Option<Vec<f32>>,
    shape: Shape,
    /// The first frame's.
    sky: f32,
    noise: f32,
    star_falloff: f32,
    peaks: Vec<SurveyedPeak>,
    line_pixels: BTreeSet<u32>,
    defects: SensorDefects,
}

impl DefectSurvey {
    /// Starts with the first frame, whose stars have this falloff.
    pub fn new(HaltedFrame { image, state, exposure, .. }: HaltedFrame, star_falloff: f32) -> Result<Self> {
        let mut first = zeroed(image.pixels.len())?;
        first.copy_from_slice(image.pixels);
        Ok(Self {
            first: Some(first),
            shape: image.shape,
            sky: state.sky,
            noise: state.noise,
            star_falloff,
            peaks: Vec::new(),
            line_pixels: BTreeSet::new(),
            defects: SensorDefects { pixels: Vec::new(), exposure },
        })
    }

    /// Whether another frame is worth looking at.
    pub fn wants_more(&self) -> bool {
        self.first.is_some()
            || self.peaks.first().is_some_and(|peak| peak.height > BRIGHT_SIGMAS * self.noise)
    }

    /// Takes another frame. The second should be the one in which the stars have moved furthest.
    pub fn add(&mut self, frame: HaltedFrame) {
        let scale = 1.0 / self.defects.scale_for(frame.exposure);
        if let Some(mut shared) = self.first.take() {
            let first = ImageView::new(&shared, self.shape);
            self.line_pixels = bad_line_pixels([(first, self.noise), (frame.image, frame.state.noise)]);
            // The lesser of the two has no cosmic ray, and shows a defect that a star hides in either.
            let (sky, pixels) = (self.sky, shared.par_iter_mut().zip(frame.image.pixels));
            pixels.with_min_len(1 << 14).for_each(|(first, second)| {
                *first = at_most(*first - sky, scale * (second - frame.state.sky));
            });
            self.peaks = self.sharp_peaks(ImageView::new(&shared, self.shape));
        }
        self.peaks.par_iter_mut().for_each(|peak| {
            peak.cuts.push(PeakCut(PeakCut::around(frame.image, peak.pixel).0.map(|light| scale * light)));
        });
    }

    /// The peaks of an image without sky that may be defects, the highest first.
    fn sharp_peaks(&self, image: ImageView) -> Vec<SurveyedPeak> {
        let (noise, falloff) = (self.noise, self.falloff_at(MAX_INTERPOLATED_RATIO).max(DEFECT_FALLOFF));
        let in_row = |y: i32| {
            let columns = cpu::positions(image.row(y), |value| value > PEAK_SIGMAS * noise);
            columns.filter_map(move |x| SurveyedPeak::at(image, [x as i32, y], noise, falloff))
        };
        let mut peaks: Vec<_> = (0..self.shape.height as i32).into_par_iter().flat_map_iter(in_row).collect();
        peaks.sort_by(|a, b| b.height.total_cmp(&a.height));
        peaks.truncate(MAX_PEAKS);
        peaks
    }

    /// The falloff of a Gaussian with this share of the stars' sigma, as far as a defect may have it.
    fn falloff_at(&self, width_ratio: f32) -> f32 {
        self.star_falloff.powf(width_ratio.powi(-2)).min(MAX_FALLOFF)
    }

    /// The bad lines, and the defects among the peaks.
    pub fn finish(self) -> SensorDefects {
        let noise = self.noise;
        let steady: Vec<_> =
            self.peaks.par_iter().filter_map(|peak| Some((peak, peak.steady_light(noise)?))).collect();
        // Where the sensor's hot pixels are interpolated, their shape gives them away without any star.
        let bright = steady.iter().map(|(_, cut)| cut).filter(|cut| cut.peak() > BRIGHT_SIGMAS * noise);
        let (centred, others): (Vec<_>, Vec<_>) =
            bright.partition(|cut| cut.is_spread() && cut.core(0.0).is_defect(0.0));
        let is_below = |cut: &PeakCut, falloff: f32| cut.core(0.5 * noise).falloff() < falloff;
        let sharp = self.falloff_at(MAX_WIDTH_RATIO);
        let is_interpolated =
            are_common(centred.len(), others.into_iter().filter(|cut| !is_below(cut, sharp)).count())
                && (centred.len() > MAX_FOLLOWED_TARGETS || self.star_falloff > MAX_FALLOFF);
        let limit = if is_interpolated { self.falloff_at(MAX_INTERPOLATED_RATIO) } else { sharp };

        let room = max_defect_pixels(self.shape.pixels());
        let (mut lights, mut outgrows_mask) = (BTreeMap::new(), false);
        for (peak, cut) in &steady {
            let is_centred = is_interpolated && cut.is_spread() && cut.core(0.0).is_defect(0.5 * noise);
            if lights.len() + SIDE * SIDE > room {
                break;
            }
            if !(is_centred || is_below(cut, limit)) {
                continue;
            }
            // Subtracting a part of a star would leave a hole once the star has moved on, so it is blanked.
            let is_on_star = cut.is_on_star(noise, is_centred);
            let footprint = cut.footprint(noise);
            let clear = footprint.iter().filter(|&&at| cut.at(at) > NEIGHBOUR_SIGMAS * noise);
            outgrows_mask |= !is_on_star && clear.count() > MAX_MASKED_PIXELS;
            for offset in footprint {
                let [x, y] = [0, 1].map(|axis| (peak.pixel[axis] + offset[axis]) as usize);
                let is_known = !is_on_star && peak.scatter_at(offset, cut) <= MAX_SCATTER * noise;
                let light = if is_known { cut.at(offset) } else { f32::NAN };
                lights.entry((y * self.shape.width + x) as u32).or_insert(light);
            }
        }
        if !outgrows_mask {
            lights.clear();
        }
        lights.extend(self.line_pixels.into_iter().take(room - lights.len()).map(|pixel| (pixel, f32::NAN)));
        let pixels = lights.into_iter().map(|(pixel, light)| DefectPixel { pixel, light }).collect();
        SensorDefects { pixels, ..self.defects }
    }
}

/// A peak, and what each frame after the first shows there.
struct SurveyedPeak {
    pixel: [i32; 2],
    height: f32,
    cuts: Vec<PeakCut>,
}

impl SurveyedPeak {
    /// The peak at this pixel, if there is one of several pixels that may have less than this falloff.
    fn at(image: ImageView, pixel @ [x, y]: [i32; 2], noise: f32, falloff: f32) -> Option<Self> {
        let neighbours = [SIDES, CORNERS].map(|offsets| image.around(x, y, offsets));
        if neighbours.as_flattened().iter().any(|&neighbour| neighbour > image.at(x, y)) {
            return None;
        }
        let cut = PeakCut::around(image, pixel);
        let lights = || SIDES.into_iter().chain(CORNERS).map(|offset| cut.at(offset));
        let spread = lights().fold(lights().sum::<f32>() / 8f32.sqrt(), f32::max);
        let is_candidate = cut.peak() > PEAK_SIGMAS * noise
            && spread > NEIGHBOUR_SIGMAS * noise
            && cut.core(-noise).falloff() < falloff;
        is_candidate.then(|| Self { pixel, height: cut.peak(), cuts: Vec::new() })
    }

    /// The frames' median, if they agree on it.
    fn steady_light(&self, noise: f32) -> Option<PeakCut> {
        let usual = PeakCut(from_fn(|index| median(self.cuts.iter().map(|cut| cut.0[index]))));
        let core = || SIDES.into_iter().chain(CORNERS).chain([[0; 2]]);
        let limit = |offset| MAX_CHANGE * usual.at(offset) + MAX_CHANGE_SIGMAS * noise;
        let has_changed =
            |cut: &&PeakCut| core().any(|offset| (cut.at(offset) - usual.at(offset)).abs() > limit(offset));
        let is_steady = 3 * self.cuts.iter().filter(has_changed).count() <= self.cuts.len();
        (is_steady && self.cuts.len() >= MIN_FRAMES && usual.peak() > PEAK_SIGMAS * noise).then_some(usual)
    }

    /// The standard deviation of one pixel about its `usual` light.
    fn scatter_at(&self, offset: [i32; 2], usual: &PeakCut) -> f32 {
        SIGMAS_PER_MAD * median(self.cuts.iter().map(|cut| (cut.at(offset) - usual.at(offset)).abs()))
    }
}

/// The pixels around a peak, row after row, less the level of the outermost. Blank beyond the frame.
struct PeakCut([f32; SIDE * SIDE]);

impl PeakCut {
    fn offset_of(index: usize) -> [i32; 2] {
        [index % SIDE, index / SIDE].map(|place| place as i32 - RADIUS)
    }

    fn around(image: ImageView, [x, y]: [i32; 2]) -> Self {
        let pixels: [f32; SIDE * SIDE] = from_fn(|index| {
            let [dx, dy] = Self::offset_of(index);
            if image.holds([x + dx, y + dy], 1) { image.at(x + dx, y + dy) } else { f32::NAN }
        });
        let is_outermost = |&index: &usize| Self::offset_of(index).iter().any(|part| part.abs() == RADIUS);
        let level = median((0..pixels.len()).filter(is_outermost).map(|index| pixels[index]));
        Self(pixels.map(|pixel| pixel - level))
    }

    fn view(&self) -> ImageView<'_> {
        ImageView::new(&self.0, Shape { width: SIDE, height: SIDE })
    }

    fn at(&self, [dx, dy]: [i32; 2]) -> f32 {
        self.view().at(RADIUS + dx, RADIUS + dy)
    }

    fn peak(&self) -> f32 {
        self.at([0; 2])
    }

    /// Whether the peak has passed its light on to all four sides, as interpolation does.
    fn is_spread(&self) -> bool {
        SIDES.into_iter().all(|side| self.at(side) > MIN_SPREAD_SHARE * self.peak())
    }

    /// Its core with this much light added to each pixel, which allows for noise in its falloff.
    fn core(&self, added: f32) -> SpotCore {
        SpotCore::around(self.view(), [RADIUS; 2], -added)
    }

    /// Whether a star may lie under the peak.
    fn is_on_star(&self, noise: f32, is_interpolated: bool) -> bool {
        let level = |[x, y]: [i32; 2]| median((0..9).map(|n| self.at([x + n % 3 - 1, y + n / 3 - 1])));
        let (corners, middle) = (CORNERS.map(level), level([0; 2]));
        let [lowest, highest] = [f32::min, f32::max].map(|pick| corners.into_iter().fold(f32::NAN, pick));
        let light = if is_interpolated {
            // Its own wings are the same all round.
            highest - lowest.clamp(0.0, MAX_WING_SHARE * self.peak())
        } else if middle < FILLED_SIGMAS * noise {
            highest.max(middle)
        } else {
            highest
        };
        light > STAR_SIGMAS * noise
    }

    /// The pixels that fall away from the peak. A lone one is left to the mask, and a bad column is no peak, so
    /// neither has any.
    fn footprint(&self, noise: f32) -> Vec<[i32; 2]> {
        // With the least light on the way to each, so that small steps can't climb onto a star nearby.
        let (mut offsets, mut least, mut next) = (vec![[0; 2]], vec![self.peak()], 0);
        while let Some((&[x, y], &least_here)) = offsets.get(next).zip(least.get(next)) {
            next += 1;
            let lights = PIXEL_SIGMAS * noise..least_here + PIXEL_SIGMAS * noise;
            for offset in SIDES.into_iter().chain(CORNERS).map(|[dx, dy]| [x + dx, y + dy]) {
                let is_within = offset.iter().all(|part| part.abs() <= RADIUS);
                if is_within && lights.contains(&self.at(offset)) && !offsets.contains(&offset) {
                    offsets.push(offset);
                    least.push(least_here.min(self.at(offset)));
                }
            }
        }
        let is_line = |[dx, dy]: [i32; 2]| {
            [-RADIUS, RADIUS].iter().all(|end| self.at([end * dx, end * dy]) > 0.5 * self.peak())
        };
        if offsets.len() == 1 || is_line([1, 0]) || is_line([0, 1]) { Vec::new() } else { offsets }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_footprint_does_not_climb_onto_a_faint_star() {
        let mut cut = PeakCut([0.0; SIDE * SIDE]);
        cut.0[SIDE * SIDE / 2..][..4].copy_from_slice(&[100.0, 1.5, 2.5, 3.5]);
        assert_eq!(cut.footprint(1.0), [[0, 0], [1, 0], [2, 0]]);
    }
}
