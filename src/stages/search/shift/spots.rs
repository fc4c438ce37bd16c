//! Spots: the compact patches of light in a frame, of any shape. Most are stars.
//!
//! A spot is the connected pixels above a share of its peak. That outline does not grow with the brightness,
//! holds a ring or a trail whole, and keeps neighbours apart in a crowded field.

use bytemuck::{Pod, Zeroable};
use multiversion::multiversion;
use rayon::prelude::*;

use super::despike::DespikedImage;
use crate::backend::cpu;
use crate::stages::common::image_view::{CORNERS, ImageView, SIDES};
use crate::stages::common::motion::Vector;

/// A spot's peak is this many times the noise of the despiked image.
pub const MIN_SIGNIFICANCE: f32 = 6.0;
/// Its outline lies at this share of its peak.
const OUTLINE_SHARE: f32 = 0.4;
/// Anything with more pixels in its outline is cloud, scenery or a nebula.
const MAX_OUTLINE_PIXELS: usize = 2000;
/// The search ends with this many spots, those with the highest peaks.
const MAX_SPOTS: usize = 1000;
/// The filter leaves too little of a spot with no more pixels than this to centre it on.
const SMALL_OUTLINE_PIXELS: usize = 5;
/// Stars with less falloff than this lose most of their light to a median.
pub const SHARP_FALLOFF: f32 = 0.35;
/// A hot pixel that a colour camera's software has interpolated has a falloff of up to a half.
pub const DEFECT_FALLOFF: f32 = 0.55;
/// Its opposite neighbours differ by less than this share of it, plus this many times the noise.
const DEFECT_ASYMMETRY: f32 = 0.1;
const DEFECT_ASYMMETRY_SIGMAS: f32 = 3.0;
/// So many such spots are no accident of where a few stars lie.
const MIN_COMMON_DEFECTS: usize = 4;
/// Where they are fewer, one below this significance is more likely a source that noise has sharpened.
const DOUBTFUL_DEFECT: f32 = 12.0;

/// A compact patch of light. Lengths are in the frame's pixels.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Spot {
    /// Its centroid.
    pub position: Vector,
    /// The light within its outline, in input units.
    pub flux: f32,
    /// Its peak over the noise there.
    pub significance: f32,
    /// The value of its brightest pixel, with the sky.
    pub peak: f32,
    /// That of its outline.
    pub area: f32,
    /// The outline's longest diameter.
    pub length: f32,
    /// The light one pixel from its peak, as a share of the peak's, in the direction in which it is narrowest.
    pub falloff: f32,
}

impl Spot {
    pub fn is_sharp(&self) -> bool {
        self.falloff < SHARP_FALLOFF
    }
}

/// Whether so many sharp spots that lie exactly on a pixel, beside so many `others`, are the sensor's own.
pub fn are_common(centred: usize, others: usize) -> bool {
    centred >= MIN_COMMON_DEFECTS && centred > others
}

/// The spots of a frame, the brightest first. `noise` is that of the frame's own pixels.
pub fn find_spots(image: ImageView, despiked: &DespikedImage, noise: f32) -> Vec<Spot> {
    let mut peaks: Vec<Peak> =
        (0..despiked.shape.height).into_par_iter().flat_map_iter(|y| peaks_in_row(despiked, y)).collect();
    peaks.par_sort_by(|a, b| b.light.total_cmp(&a.light));
    let mut outliner = Outliner { light: despiked.view(), owners: vec![0; despiked.shape.pixels()] };
    let spots = (1..)
        .zip(&peaks)
        .filter_map(|(number, peak)| measure(image, despiked, peak, &outliner.outline(peak, number)?, noise));
    let (mut kept, mut defects) = (Vec::new(), Vec::new());
    for (spot, is_defect) in spots {
        if is_defect {
            defects.push(spot);
        } else if kept.len() < MAX_SPOTS {
            kept.push(spot);
        } else {
            break;
        }
    }
    // Where most sharp spots are defects, the others are defects that overlap.
    let is_sharp = |spot: &Spot| spot.falloff < DEFECT_FALLOFF;
    if are_common(defects.len(), kept.iter().filter(|spot| is_sharp(spot)).count()) {
        kept.retain(|spot| !is_sharp(spot));
    } else if defects.len() < MIN_COMMON_DEFECTS {
        kept.extend(defects.into_iter().filter(|spot| spot.significance < DOUBTFUL_DEFECT));
    }
    kept.sort_by(|a, b| b.flux.total_cmp(&a.flux));
    kept
}

/// A local maximum of the despiked image.
struct Peak {
    pixel: [i32; 2],
    light: f32,
    significance: f32,
}

#[multiversion(targets("x86_64+avx2"))]
fn peaks_in_row(despiked: &DespikedImage, y: usize) -> Vec<Peak> {
    let (view, mesh) = (despiked.view(), despiked.mesh.row(y));
    let mut is_high = vec![false; view.shape.width];
    for ((is_high, &light), noise) in is_high.iter_mut().zip(view.row(y as i32)).zip(mesh.noises()) {
        *is_high = light > MIN_SIGNIFICANCE * noise;
    }
    let peak = |column: usize| {
        let [x, y] = [column as i32, y as i32];
        let (light, mut neighbours) = (view.at(x, y), SIDES.iter().chain(&CORNERS));
        let is_peak = !neighbours.any(|[dx, dy]| view.at(x + dx, y + dy) > light);
        is_peak.then(|| Peak { pixel: [x, y], light, significance: light / mesh.noise(column) })
    };
    cpu::positions(&is_high, |is_high| is_high).filter_map(peak).collect()
}

/// Gives each pixel to the highest peak whose outline holds it.
struct Outliner<'a> {
    light: ImageView<'a>,
    /// The number of each pixel's peak, or 0.
    owners: Vec<u32>,
}

impl Outliner<'_> {
    /// The pixels within a peak's outline, unless that meets a higher peak's or the edge, or is too large.
    fn outline(&mut self, peak: &Peak, number: u32) -> Option<Vec<[i32; 2]>> {
        let (light, mut pixels, mut next) = (self.light, Vec::new(), 0);
        let mut claim = |pixels: &mut Vec<[i32; 2]>, [x, y]: [i32; 2]| {
            if !light.holds([x - 1, y - 1], 3) || pixels.len() == MAX_OUTLINE_PIXELS {
                return None;
            }
            let owner = &mut self.owners[y as usize * light.shape.width + x as usize];
            if *owner == 0 {
                *owner = number;
                pixels.push([x, y]);
            }
            (*owner == number).then_some(())
        };
        claim(&mut pixels, peak.pixel)?;
        while let Some(&[x, y]) = pixels.get(next) {
            next += 1;
            for [dx, dy] in SIDES.into_iter().chain(CORNERS) {
                if light.at(x + dx, y + dy) > OUTLINE_SHARE * peak.light {
                    claim(&mut pixels, [x + dx, y + dy])?;
                }
            }
        }
        Some(pixels)
    }
}

/// Measures the spot with this outline, and tells whether it is a defect.
fn measure(
    image: ImageView,
    despiked: &DespikedImage,
    peak: &Peak,
    outline: &[[i32; 2]],
    noise: f32,
) -> Option<(Spot, bool)> {
    let (bin, light) = (despiked.bin as f64, |&[x, y]: &[i32; 2]| despiked.view().at(x, y));
    let in_frame = |position: Vector| position.map(|part| (part + 0.5) * bin - 0.5);
    // Weights that reach zero at the outline keep the centroid from jumping as pixels cross it.
    let mut position =
        in_frame(centroid(outline.iter().map(|pixel| (*pixel, light(pixel) - OUTLINE_SHARE * peak.light))));
    let brightest = in_frame(peak.pixel.map(f64::from)).map(|part| part as i32);
    let core = SpotCore::around(image, brightest, despiked.sky_at(peak.pixel));
    if despiked.bin == 1 && outline.len() <= SMALL_OUTLINE_PIXELS {
        position = core.centroid();
    }
    let spot = Spot {
        position,
        flux: outline.iter().map(light).sum::<f32>() * (bin * bin) as f32,
        significance: peak.significance,
        peak: image.patched(core.pixel[0], core.pixel[1]),
        area: outline.len() as f32 * (bin * bin) as f32,
        length: (longest_diameter(outline) * bin) as f32,
        falloff: core.falloff(),
    };
    position.iter().all(|part| part.is_finite()).then_some((spot, despiked.bin == 1 && core.is_defect(noise)))
}

fn centroid(weighted: impl Iterator<Item = ([i32; 2], f32)>) -> Vector {
    let (mut sums, mut total) = ([0.0; 2], 0.0);
    for (pixel, weight) in weighted {
        sums = [0, 1].map(|axis| sums[axis] + f64::from(weight) * f64::from(pixel[axis]));
        total += f64::from(weight);
    }
    sums.map(|sum| sum / total)
}

/// Twice the distance from the pixels' middle to the far side of the farthest.
fn longest_diameter(pixels: &[[i32; 2]]) -> f64 {
    let [x, y] = centroid(pixels.iter().map(|pixel| (*pixel, 1.0)));
    let squared = |&[u, v]: &[i32; 2]| (f64::from(u) - x).powi(2) + (f64::from(v) - y).powi(2);
    2.0 * pixels.iter().map(squared).fold(0.0, f64::max).sqrt() + 1.0
}

/// The frame's own 3x3 pixels around the brightest of a spot, less the sky.
pub struct SpotCore {
    pixel: [i32; 2],
    centre: f32,
    sides: [f32; 4],
    corners: [f32; 4],
}

impl SpotCore {
    pub fn around(image: ImageView, [x, y]: [i32; 2], sky: f32) -> Self {
        let light = |[x, y]: [i32; 2]| image.patched(x, y) - sky;
        let neighbours = SIDES.into_iter().chain(CORNERS).map(|[dx, dy]| [x + dx, y + dy]);
        let pixel =
            neighbours.fold([x, y], |best, other| if light(other) > light(best) { other } else { best });
        let [sides, corners] =
            [SIDES, CORNERS].map(|offsets| offsets.map(|[dx, dy]| light([pixel[0] + dx, pixel[1] + dy])));
        Self { pixel, centre: light(pixel), sides, corners }
    }

    pub fn falloff(&self) -> f32 {
        let least_pair = |[a, b, c, d]: [f32; 4]| (0.5 * (a + d).min(b + c) / self.centre).clamp(0.0, 1.0);
        // A Gaussian falls off along a diagonal as the square of what it does along an axis.
        least_pair(self.sides).min(least_pair(self.corners).sqrt())
    }

    /// Whether it is sharp and lies exactly on one pixel, as few stars do.
    pub fn is_defect(&self, noise: f32) -> bool {
        let ([north, west, east, south], centre) = (self.sides, self.centre);
        let asymmetry = (north - south).abs().max((west - east).abs());
        self.falloff() < DEFECT_FALLOFF
            && asymmetry < DEFECT_ASYMMETRY * centre + DEFECT_ASYMMETRY_SIGMAS * noise
    }

    fn centroid(&self) -> Vector {
        let neighbours = SIDES.into_iter().zip(self.sides).chain(CORNERS.into_iter().zip(self.corners));
        let offset =
            centroid(neighbours.chain([([0; 2], self.centre)]).map(|(at, light)| (at, light.max(0.0))));
        [0, 1].map(|axis| f64::from(self.pixel[axis]) + offset[axis])
    }
}
