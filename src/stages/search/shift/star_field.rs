//! Tells a frame's stars from its other spots, and finds the scale on which to work with them.

use anyhow::Result;

use super::clusters::ChanceClusters;
use super::despike::{DespikedImage, SpikeFilter};
use super::spots::{SHARP_FALLOFF, Spot, find_spots};
use super::star_patterns::{PatternMatch, match_patterns};
use crate::core::frame::Shape;
use crate::stages::common::image_view::{ImageView, median};
use crate::stages::common::motion::{Vector, distance_squared};
use crate::stages::common::state::{FrameState, STAR_PATCH_SIDE};

/// This many stars are a star field beyond doubt.
pub const STAR_FIELD_STARS: usize = 8;
/// A star's outline is to be no longer than this many binned pixels, so that a patch holds it.
const MAX_BINNED_LENGTH: f32 = 11.0;
const MAX_BIN: usize = 6;
/// The binning at which stars are looked for that are too wide to show in single pixels.
const TRIAL_BIN: usize = 4;
/// The brightest so many spots show what a star is like.
const TYPICAL_SPOTS: usize = 15;
/// A galaxy's knots hold more light than stars do, but are themselves the noise there, and so stay below this.
const CLEAR_SIGNIFICANCE: f32 = 20.0;
/// The fewest that the falloff is measured on.
const MIN_FALLOFF_STARS: usize = 3;
/// A star has at least this share of the typical falloff.
const MIN_FALLOFF_SHARE: f32 = 0.5;
/// A star's area is within this factor of the typical one, once these pixels are added to both.
const AREA_FACTOR: f32 = 2.0;
const AREA_ALLOWANCE: f32 = 4.0;
/// Stars are saturated above this share of the way from the sky to saturation.
const MAX_SATURATION_SHARE: f32 = 0.75;
/// Clipped stars have peaks within this share of each other, and outlines this many times those of fainter stars.
const CLIPPED_PEAK_SHARE: f32 = 0.85;
const CLIPPED_AREA_FACTOR: f32 = 1.5;
/// Compression leaves blocks of a few steps in a flat sky, so the noise is taken as this many times its floor.
const NOISE_FLOOR_FACTOR: f32 = 2.0;
/// Noise alone makes spikes of this many sigma in a patch.
const NOISE_SPIKE_SIGMAS: f32 = 3.0;
/// A spot has stayed in place within this many pixels, and has moved beyond twice that.
const STILL_PIXELS: f64 = 0.5;
/// Stars scatter by at least this share of the frame in every direction, and a few lie within this share of it
/// from its centre. Lamps on a horizon and the letters of a caption don't.
const MIN_SCATTER: f64 = 0.08;
const CENTRAL_SHARE: f64 = 0.3;
const MIN_CENTRAL_STARS: usize = 2;

/// The spots of one frame, at the scale of its stars.
pub struct StarField {
    /// The brightest first.
    pub spots: Vec<Spot>,
    /// The binning at which a patch holds a star.
    pub bin: usize,
    /// The value at which the sensor clips.
    pub saturation: f32,
    /// The value from which a pixel counts as saturated.
    pub ceiling: f32,
    /// The frame after a median, without binning.
    pub despiked: DespikedImage,
    chance: ChanceClusters,
}

impl StarField {
    /// Finds the stars that can't be taken for hot pixels, even if none of those is blank yet.
    pub fn of_spread_stars(image: ImageView, state: &FrameState, saturation: f32) -> Result<Self> {
        let despiked = DespikedImage::new(image, SpikeFilter::Median, noise_floor(state))?;
        let chance = ChanceClusters::new(image, &despiked)?;
        let spots = chance.sift(find_spots(image, &despiked, state.noise), |spikes| {
            filtered_spots(spikes, SpikeFilter::Median, 1, state)
        })?;
        let saturation = clipping_level(&spots, state.sky).map_or(saturation, |level| level.min(saturation));
        let ceiling = state.sky + MAX_SATURATION_SHARE * (saturation - state.sky);
        let mut field = Self { spots, bin: 1, saturation, ceiling, despiked, chance };
        let widest = (image.shape.width.min(image.shape.height) / (4 * STAR_PATCH_SIDE)).clamp(1, MAX_BIN);
        let binned_spots = |bin| {
            let spots = find_spots(image, &field.despiked.binned(bin)?, state.noise);
            field.chance.sift(spots, |spikes| filtered_spots(spikes, SpikeFilter::Median, bin, state))
        };
        let mut bin = field.bin_for(&field.spots).min(widest);
        if bin == 1 && field.spots.len() < STAR_FIELD_STARS && widest > 1 {
            let wide = binned_spots(TRIAL_BIN.min(widest))?;
            // Binning widens every outline, so only spots that single pixels did not show are evidence.
            if wide.len() >= STAR_FIELD_STARS.max(2 * field.spots.len()) {
                bin = field.bin_for(&wide).min(widest);
            }
        }
        if bin > 1 {
            (field.spots, field.bin) = (binned_spots(bin)?, bin);
        }
        Ok(field)
    }

    /// Finds the stars of a frame, however sharp.
    pub fn new(image: ImageView, state: &FrameState, saturation: f32) -> Result<Self> {
        let mut field = Self::of_spread_stars(image, state, saturation)?;
        let may_be_sharp = field.falloff().is_none_or(|falloff| falloff < SHARP_FALLOFF);
        if field.bin == 1 && may_be_sharp {
            let find = |image: ImageView| filtered_spots(image, SpikeFilter::BothAxes, 1, state);
            let sharp = field.chance.sift(find(image)?, find)?;
            if sharp.len() >= STAR_FIELD_STARS.max(field.spots.len()) {
                field.spots = sharp;
            }
        }
        Ok(field)
    }

    /// The spots of the stars' size, the brightest first, but for those at the `fixed` positions.
    pub fn stars(&self, fixed: &[Vector]) -> Vec<Spot> {
        let mut stars: Vec<Spot> = self.spots.iter().filter(|spot| !is_among(spot, fixed)).copied().collect();
        let typical = self.typical(&stars, |spot| spot.area) + AREA_ALLOWANCE;
        // The single pixels of a star that needs binning are too noisy to tell its falloff.
        let least_falloff =
            if self.bin == 1 { MIN_FALLOFF_SHARE * self.typical(&stars, |spot| spot.falloff) } else { 0.0 };
        stars.retain(|spot| {
            let ratio = (spot.area + AREA_ALLOWANCE) / typical;
            spot.falloff >= least_falloff
                && ratio > 1.0 / AREA_FACTOR
                && (ratio < AREA_FACTOR || self.is_saturated(spot))
        });
        stars
    }

    /// The stars' [falloff](Spot::falloff), if there are enough to tell.
    pub fn falloff(&self) -> Option<f32> {
        let unsaturated = self.spots.iter().filter(|spot| !self.is_saturated(spot)).count();
        (unsaturated >= MIN_FALLOFF_STARS).then(|| self.typical(&self.spots, |spot| spot.falloff))
    }

    pub fn is_saturated(&self, spot: &Spot) -> bool {
        spot.peak >= self.ceiling
    }

    /// How high the worst spike in a star's patch stands, as a share of the star's own peak. A defect that is not
    /// blank would hold the patch to the sensor.
    pub fn spike_share(&self, image: ImageView, star: &Spot, noise: f32) -> f32 {
        let ([x, y], half) = (star.position.map(|part| part.round() as i32), STAR_PATCH_SIDE as i32 / 2);
        let (sky, own_radius) = (self.despiked.sky_at([x, y]), 0.5 * star.length + 1.0);
        let offsets = (-half..half).flat_map(|dy| (-half..half).map(move |dx| [dx, dy]));
        let around = offsets.filter(|&[dx, dy]| (dx * dx + dy * dy) as f32 > own_radius * own_radius);
        let spikes =
            around.map(|[dx, dy]| image.at(x + dx, y + dy) - sky - self.despiked.view().at(x + dx, y + dy));
        (spikes.fold(0.0, f32::max) - NOISE_SPIKE_SIGMAS * noise) / (star.peak - sky)
    }

    /// The spots that are where they were in an `earlier` frame, if the stars have moved on since.
    pub fn fixed_since(&self, earlier: &[Spot]) -> Option<Vec<Vector>> {
        let (now, before) = (positions(&self.spots), positions(earlier));
        let (still, others): (Vec<Spot>, Vec<Spot>) =
            self.spots.iter().partition(|spot| is_among(spot, &before));
        let gone: Vec<Spot> = earlier.iter().filter(|spot| !is_among(spot, &now)).copied().collect();
        let shape = self.despiked.shape;
        let PatternMatch { motion, matched, .. } =
            match_patterns(&positions(&others), &positions(&gone), shape)?;
        let has_moved = |&at: &Vector| distance_squared(at, motion.apply(at)) > (2.0 * STILL_PIXELS).powi(2);
        let moved: Vec<Vector> = matched.into_iter().filter(has_moved).collect();
        (moved.len() >= STAR_FIELD_STARS && is_scattered(&moved, shape))
            .then(|| positions(&still).into_iter().filter(has_moved).collect())
    }

    fn bin_for(&self, spots: &[Spot]) -> usize {
        ((self.typical(spots, |spot| spot.length) / MAX_BINNED_LENGTH).ceil() as usize).max(1)
    }

    /// The median over the brightest spots, without the saturated or the unclear ones if there are others.
    fn typical(&self, spots: &[Spot], value: impl Fn(&Spot) -> f32) -> f32 {
        let mut spots = Vec::from_iter(spots);
        if spots.iter().any(|spot| !self.is_saturated(spot)) {
            spots.retain(|spot| !self.is_saturated(spot));
        }
        let is_clear = |spot: &&Spot| spot.significance >= CLEAR_SIGNIFICANCE;
        if spots.iter().filter(|spot| is_clear(spot) && !spot.is_sharp()).count() >= MIN_FALLOFF_STARS {
            spots.retain(is_clear);
        }
        median(spots.into_iter().take(TYPICAL_SPOTS).map(value))
    }
}

/// The spots of an image after this filter and this binning.
fn filtered_spots(
    image: ImageView,
    filter: SpikeFilter,
    bin: usize,
    state: &FrameState,
) -> Result<Vec<Spot>> {
    let despiked = DespikedImage::new(image, filter, noise_floor(state))?;
    Ok(find_spots(image, &if bin > 1 { despiked.binned(bin)? } else { despiked }, state.noise))
}

/// Where the brightest stars are clipped, if they are. After a flat, or at a full well, no two pixels share that value.
fn clipping_level(spots: &[Spot], sky: f32) -> Option<f32> {
    let top = spots.iter().filter(|spot| !spot.is_sharp()).map(|spot| spot.peak).reduce(f32::max)?;
    let (highest, others): (Vec<&Spot>, Vec<&Spot>) =
        spots.iter().partition(|spot| spot.peak - sky > CLIPPED_PEAK_SHARE * (top - sky));
    let area =
        |spots: &[&Spot]| median(spots.iter().take(TYPICAL_SPOTS).map(|spot| spot.area + AREA_ALLOWANCE));
    let is_clipped = highest.len().min(others.len()) >= MIN_FALLOFF_STARS
        && area(&highest) > CLIPPED_AREA_FACTOR * area(&others);
    is_clipped.then(|| median(highest.iter().map(|spot| spot.peak)))
}

fn noise_floor(state: &FrameState) -> f32 {
    NOISE_FLOOR_FACTOR * state.params.noise_floor
}

pub fn positions(spots: &[Spot]) -> Vec<Vector> {
    spots.iter().map(|spot| spot.position).collect()
}

/// Whether a spot lies at one of these positions.
pub fn is_among(spot: &Spot, positions: &[Vector]) -> bool {
    positions.iter().any(|&position| distance_squared(position, spot.position) < STILL_PIXELS.powi(2))
}

/// Whether these positions are scattered over the frame as stars are.
pub fn is_scattered(positions: &[Vector], shape: Shape) -> bool {
    let from_centre = |&[x, y]: &Vector| [x / shape.width as f64 - 0.5, y / shape.height as f64 - 0.5];
    let mean = |value: &dyn Fn(Vector) -> f64| {
        positions.iter().map(from_centre).map(value).sum::<f64>() / positions.len() as f64
    };
    let centre = [0, 1].map(|axis| mean(&|at| at[axis]));
    let [xx, xy, yy] =
        [[0, 0], [0, 1], [1, 1]].map(|[i, j]| mean(&|at| (at[i] - centre[i]) * (at[j] - centre[j])));
    let least_variance = 0.5 * (xx + yy) - (0.5 * (xx - yy)).hypot(xy);
    let is_central = |[x, y]: &Vector| x.abs().max(y.abs()) < CENTRAL_SHARE;
    least_variance > MIN_SCATTER.powi(2)
        && positions.iter().map(from_centre).filter(is_central).count() >= MIN_CENTRAL_STARS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_knots_of_a_galaxy_are_not_its_stars() {
        let shape = Shape { width: 64, height: 64 };
        let pixels = vec![0.0; shape.pixels()];
        let mut field = StarField::new(ImageView::new(&pixels, shape), &FrameState::default(), 6e4).unwrap();
        let knot = Spot { flux: 4e5, significance: 8.0, area: 120.0, falloff: 0.93, ..Spot::default() };
        let star = Spot { flux: 1e5, significance: 50.0, area: 14.0, falloff: 0.76, ..Spot::default() };
        field.spots = [vec![knot; 20], vec![star; 5]].concat();
        assert_eq!(Vec::from_iter(field.stars(&[]).iter().map(|spot| spot.area)), [star.area; 5]);
        assert_eq!(field.falloff(), Some(star.falloff));
    }
}
