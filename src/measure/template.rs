//! The sky behind an object, from frames that have had the object taken out, and a stamp's difference from that.

use multiversion::multiversion;

use super::facts::{FrameFacts, STAMP_WIDTHS};
use super::keyframes::Keyframe;
use super::profile::{LightProfile, LightSource, PixelPlaces, Rendering, peak_height};
use super::stamp::{CellMap, Grid, RawStamp};
use crate::core::cutout::{Cutout, CutoutPair};
use crate::core::frame::Shape;
use crate::core::statistics::{median, sampled};
use crate::stages::common::image_view::{at_least, or_zero};
use crate::stages::common::motion::between;

/// The object's model in a keyframe is off by this share, and by the noise of its fit, which weighs as this many times
/// the sky's variance where it is brightest.
const MODEL_ERROR: f32 = 0.1;
const MODEL_NOISE: f32 = 4.0;
/// A keyframe's cell is left out if it is brighter than the others by this many sigma, and this share of their light.
const OUTLIER_SIGMAS: f32 = 4.0;
const OUTLIER_SHARE: f32 = 0.3;
/// The template is matched to the frame's seeing where it is this many sigma bright.
const STAR_SIGMAS: f32 = 5.0;
/// The sky's level is judged on about this many cells.
const LEVEL_SAMPLES: usize = 40;
/// How well `whiten` knows that level, in sigma of a cell.
const WHITENED_LEVEL_ERROR: f64 = 0.07;

/// A keyframe's pixels on the grid of a stamp.
pub struct TemplatePatch {
    /// Its keyframe's place in the list.
    pub keyframe: usize,
    map: CellMap,
    values: Vec<f32>,
    /// It scales them to units of the noise in the stamp's frame.
    scale: f32,
    /// That of a cell in those units.
    pub variance: f32,
    star_sigma: f32,
}

impl TemplatePatch {
    /// `None` if the keyframe does not show that part of the sky.
    pub fn new(slot: usize, keyframe: &Keyframe, frame: &FrameFacts, grid: &Grid) -> Option<Self> {
        let own = &keyframe.facts;
        let map = CellMap::through(grid, |position| own.pose.to_frame(frame.to_stars(position)))?;
        let gain = frame.gain / own.gain;
        (own.used.shape.holds(own.used.cell(map.at(grid.shape.centre()))) && gain.is_normal()).then(|| Self {
            keyframe: slot,
            map,
            values: keyframe.cutter().resample(grid, &map),
            scale: gain / cell_noise(frame, grid),
            variance: (gain * own.noise / frame.noise).powi(2),
            star_sigma: own.star_sigma as f32,
        })
    }

    /// Those of its cells once an object of this width is taken out, which gives them `flux` times `light`.
    pub fn variances_without(&self, width: f64, flux: f32, light: &[f32]) -> impl Iterator<Item = f32> {
        let (sky, peak) = (self.variance, peak_height(width));
        light.iter().map(move |light| {
            sky + MODEL_NOISE * sky * light.abs() / peak + (MODEL_ERROR * flux * light).powi(2)
        })
    }
}

/// The cells around an object with the static sky taken off, in units of the sky's noise in one.
#[derive(Default)]
pub struct Difference {
    pub places: PixelPlaces,
    pub values: Vec<f32>,
    /// Without the object's own photons.
    pub variances: Vec<f32>,
    /// 0 for a saturated cell, whose value is only a lower limit, and 1 for the others.
    pub is_linear: Vec<f32>,
    /// The light of one pixel that gives a value of one.
    pub unit: f64,
    /// The pixels of a cell, of which a value is the mean.
    pub area: f64,
    /// The variance for each unit of light.
    pub photon: f32,
    /// How well the level of the sky is known beforehand.
    pub level_error: f64,
}

/// The same on a whole grid, with the template beside it.
struct DifferencePlanes {
    grid: Grid,
    values: Vec<f32>,
    template: Vec<f32>,
    variances: Vec<f32>,
}

impl Difference {
    /// A stamp less the mean of these patches. `object_in` gives the object in a keyframe, if it is near.
    pub fn of_stamp<'a>(
        frame: &FrameFacts,
        stamp: &RawStamp,
        patches: &[TemplatePatch],
        object_in: impl Fn(usize) -> Option<(&'a LightProfile, LightSource)>,
        around: &LightSource,
    ) -> Self {
        let (grid, mut sums) = (stamp.grid, TemplateSums::new(stamp.values.len()));
        let (mut object, mut seeing, mut weights) = (Rendering::default(), 0.0, 0.0);
        for patch in patches {
            let mut values = Vec::from_iter(patch.values.iter().map(|value| value * patch.scale));
            let mut variances = vec![patch.variance; values.len()];
            if let Some((profile, source)) = object_in(patch.keyframe) {
                profile.render(&source, &patch.map.places(grid.shape, frame.blur_of(&grid)), &mut object);
                let flux = source.flux as f32 * patch.scale;
                values.iter_mut().zip(&object.light).for_each(|(value, light)| *value -= flux * light);
                variances = patch.variances_without(source.width, flux, &object.light).collect();
            }
            add_patch(&mut sums, &values, level(&values), &variances);
            seeing += patch.star_sigma.powi(2) / patch.variance;
            weights += patch.variance.recip();
        }
        let (mut template, variances) = sums.finish();
        // The ratio makes a star's peak right however much the seeing differs.
        let (before, now) = (seeing / weights, frame.star_sigma.powi(2) as f32);
        let growth = (now - before) * before / now / grid.bin.pow(2) as f32;
        widen_stars(&mut template, &variances, grid.shape, or_zero(growth));
        let scale = cell_noise(frame, &grid).recip();
        let mut values =
            Vec::from_iter(stamp.values.iter().zip(&template).map(|(own, sky)| own * scale - sky));
        let level = level(&values);
        values.iter_mut().for_each(|value| *value -= level);
        Self::new(frame, DifferencePlanes { grid, values, template, variances }, &stamp.clipped, around)
    }

    /// A stamp less its sky, for a star.
    pub fn of_star(frame: &FrameFacts, stamp: &RawStamp, around: &LightSource) -> Self {
        let (grid, zeros) = (stamp.grid, vec![0.0; stamp.values.len()]);
        let (scale, level) = (cell_noise(frame, &grid).recip(), level(&stamp.values));
        let values = Vec::from_iter(stamp.values.iter().map(|value| (value - level) * scale));
        let planes = DifferencePlanes { grid, values, template: zeros.clone(), variances: zeros };
        Self::new(frame, planes, &stamp.clipped, around)
    }

    /// The difference that `whiten` made, where its template holds nothing of the object.
    pub fn of_cutout(frame: &FrameFacts, grid: Grid, pair: &CutoutPair, around: &LightSource) -> Self {
        let (values, template) = (pair.difference().into(), pair.template().map(or_zero).into());
        let planes = DifferencePlanes { grid, values, template, variances: vec![0.0; Cutout::PIXELS] };
        Self { level_error: WHITENED_LEVEL_ERROR, ..Self::new(frame, planes, &[], around) }
    }

    /// The plain sum within `radius` of a source's centre.
    pub fn light_within(&self, source: &LightSource, radius: f64) -> f64 {
        let PixelPlaces { origin, x, y, .. } = &self.places;
        let [left, top] = between(*origin, source.centre).map(|part| part as f32);
        let is_within =
            |&cell: &usize| (x[cell] - left).powi(2) + (y[cell] - top).powi(2) < (radius * radius) as f32;
        let sum: f32 = (0..x.len()).filter(is_within).map(|cell| self.values[cell]).sum();
        f64::from(sum) * self.unit * self.area
    }

    /// Takes the cells that are known, and lie near a source.
    fn new(frame: &FrameFacts, planes: DifferencePlanes, clipped: &[u32], around: &LightSource) -> Self {
        let DifferencePlanes { grid, values, template, variances } = planes;
        let (noise, nearby) = (cell_noise(frame, &grid), brightest_nearby(&template, grid.shape));
        let photon = frame.photon / grid.bin.pow(2) as f32 / noise;
        let mut places = grid.map().places(grid.shape, frame.blur_of(&grid));
        // A trail may prove longer than it seemed, but no wider.
        let ([cos, sin], origin) = (around.heading().map(|part| part as f32), places.origin);
        let middle =
            ((around.centre[1] - origin[1]) as f32) * cos - ((around.centre[0] - origin[0]) as f32) * sin;
        let reach = ((STAMP_WIDTHS + 1.0) * around.width + 0.1 * around.half_length()) as f32;
        let is_used = |&cell: &usize| {
            (places.y[cell] * cos - places.x[cell] * sin - middle).abs() <= reach && values[cell].is_finite()
        };
        let cells = Vec::from_iter((0..values.len()).filter(is_used));
        let picked = |value: &dyn Fn(usize) -> f32| Vec::from_iter(cells.iter().map(|&cell| value(cell)));
        (places.x, places.y) = (picked(&|cell| places.x[cell]), picked(&|cell| places.y[cell]));
        Self {
            places,
            values: picked(&|cell| values[cell]),
            variances: picked(&|cell| {
                let stars = photon * at_least(template[cell], 0.0) + (frame.mismatch * nearby[cell]).powi(2);
                1.0 + variances[cell] + stars
            }),
            is_linear: picked(&|cell| clipped.binary_search(&(cell as u32)).is_err().into()),
            unit: noise.into(),
            area: grid.bin.pow(2) as f64,
            photon,
            level_error: f64::INFINITY,
        }
    }
}

/// The grid of a detection's cutouts.
pub fn cutout_grid(frame: &FrameFacts, centre: [f32; 2], pair: &CutoutPair) -> Grid {
    let (used, centre) = (frame.used, frame.used.cell(centre.map(f64::from)));
    let first = |axis: usize| (centre[axis] + 0.5 - f64::from((pair.centre[axis] + 0.5) * pair.bin)).round();
    Grid {
        corner: [0, 1].map(|axis| used.corner[axis] + first(axis) as i32 * used.bin as i32),
        bin: pair.bin as usize * used.bin,
        shape: Shape { width: Cutout::SIDE, height: Cutout::SIDE },
    }
}

/// The frame as its cutouts give it.
pub fn stamp_of_cutout(frame: &FrameFacts, grid: Grid, pair: &CutoutPair) -> RawStamp {
    let (noise, planes) = (cell_noise(frame, &grid), pair.difference().into_iter().zip(pair.template()));
    let values = planes.map(|(difference, template)| (difference + template) * noise).collect();
    RawStamp { grid, values, clipped: Vec::new() }
}

fn cell_noise(frame: &FrameFacts, grid: &Grid) -> f32 {
    frame.noise / grid.bin as f32
}

fn level(values: &[f32]) -> f32 {
    median(sampled(values.iter().copied(), LEVEL_SAMPLES)).unwrap_or(0.0)
}

/// For each cell, the weighted sum of the patches, and the one that is highest above the noise.
struct TemplateSums {
    sums: Vec<f32>,
    weights: Vec<f32>,
    highest: Vec<f32>,
    highest_weights: Vec<f32>,
}

impl TemplateSums {
    fn new(cells: usize) -> Self {
        let zeros = vec![0.0; cells];
        Self { sums: zeros.clone(), weights: zeros.clone(), highest: zeros.clone(), highest_weights: zeros }
    }

    /// The mean without other objects and cosmic rays, and its variance. A cell that no patch has is plain sky.
    fn finish(self) -> (Vec<f32>, Vec<f32>) {
        let Self { mut sums, mut weights, highest, highest_weights } = self;
        for ((sum, weight), (top, top_weight)) in
            sums.iter_mut().zip(&mut weights).zip(highest.into_iter().zip(highest_weights))
        {
            let others_weight = *weight - top_weight;
            let others = (*sum - top * top_weight) / others_weight;
            let excess = top - others - OUTLIER_SHARE * others.abs();
            let limit = OUTLIER_SIGMAS.powi(2) * (top_weight.recip() + others_weight.recip());
            (*sum, *weight) = match *weight > 0.0 {
                true if others_weight > 0.01 * top_weight && excess > 0.0 && excess * excess > limit => {
                    (others, others_weight.recip())
                }
                true => (*sum / *weight, weight.recip()),
                false => (0.0, 1.0),
            };
        }
        (sums, weights)
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add_patch(into: &mut TemplateSums, values: &[f32], level: f32, variances: &[f32]) {
    let totals = into.sums.iter_mut().zip(&mut into.weights);
    let tops = into.highest.iter_mut().zip(&mut into.highest_weights);
    for (((sum, total), (top, top_weight)), (value, variance)) in
        totals.zip(tops).zip(values.iter().zip(variances))
    {
        let (value, weight) = if value.is_nan() { (0.0, 0.0) } else { (value - level, variance.recip()) };
        (*sum, *total) = (*sum + weight * value, *total + weight);
        let is_higher = value * value.abs() * weight > *top * *top * *top_weight;
        (*top, *top_weight) = if is_higher { (value, weight) } else { (*top, *top_weight) };
    }
}

/// Adds `growth` square cells to the variance of the template's stars, to first order.
fn widen_stars(template: &mut [f32], variances: &[f32], Shape { width, height }: Shape, growth: f32) {
    let is_bright = |cell: &usize| {
        template[*cell] > 0.0 && template[*cell].powi(2) > STAR_SIGMAS.powi(2) * variances[*cell]
    };
    let inner = (1..height - 1).flat_map(|y| y * width + 1..(y + 1) * width - 1);
    let change = |cell: usize| {
        let sides = template[cell - 1] + template[cell + 1] + template[cell - width] + template[cell + width];
        (cell, 0.5 * growth * (sides - 4.0 * template[cell]))
    };
    for (cell, change) in Vec::from_iter(inner.filter(is_bright).map(change)) {
        template[cell] += change;
    }
}

/// For each cell, the brightest of it and those beside it. The ends of rows meet, which only errs toward caution.
fn brightest_nearby(template: &[f32], shape: Shape) -> Vec<f32> {
    let mut nearby = Vec::from_iter(template.iter().map(|&light| at_least(light, 0.0)));
    for step in [1, shape.width] {
        nearby.iter_mut().zip(&template[step..]).for_each(|(most, &light)| *most = at_least(light, *most));
        nearby[step..].iter_mut().zip(template).for_each(|(most, &light)| *most = at_least(light, *most));
    }
    nearby
}
