//! What a candidate looks like, when its cutouts are stacked along its path.
//!
//! Whatever moves with it stays sharp in the stack, and all else fades. So a mover leaves one patch of light on a
//! flat sky, while a piece of something larger shows the rest of that thing.

use std::f32::consts::PI;

use serde::{Deserialize, Serialize};

use super::stamp::{MIDDLE, Stamp, significance};
use crate::core::cutout::{Cutout, CutoutPair, MAX_CUTOUT_SIGMA};
use crate::core::frame::{Detection, SkyConditions};
use crate::core::statistics::evenly_spaced;
use crate::stages::common::image_view::{median, or_zero};
use crate::stages::common::moments::GaussianEllipse;

/// Stacks are smoothed by this share of the object's sigma, and by no less than `MIN_SMOOTHING` pixels.
const SMOOTHING: f32 = 0.7;
const MIN_SMOOTHING: f32 = 0.8;
/// A single view's usual scatter is measured on this many.
const SCATTER_VIEWS: usize = 3;
/// What is less than this many times the noise of a stack is not held against a candidate.
const CLEAR: f32 = 3.0;

/// What is this many times as long as wide is drawn out, as trailed stars are. A comet with its tail is less so.
const TRAILED_RATIO: f32 = 2.0;
/// The sigma of a hot pixel that was resampled, or across a cosmic ray's trail, in working pixels.
const DEFECT_SIGMA: f32 = 0.4;
/// Nothing is too sharp that fits this sigma as well, or among stars that are sharper than this.
const OPTICAL_SIGMA: f32 = 0.9;
/// The sigmas of a narrow and of a wide object, in star sigmas. They fit best below 0.7 and above 1.3.
const NARROW_RATIO: f32 = 0.5;
const WIDE_RATIO: f32 = 1.7;
/// An image that the sharpest optical one fits less well than this share of a star is too wide for any defect.
const NEARLY: f32 = 0.93;
/// The difference in chi-square that decides between two widths.
const DECISIVE: f32 = 9.0;

/// A ridge is sought in twice this many directions.
const RIDGE_AXES: usize = 12;
/// Its sides are measured this many of the object's sigmas from its crest.
const FLANK: f32 = 2.5;
/// It keeps this share of the object's height to the stamp's border, if it runs both ways and if it runs one way.
const LOW_RIDGE: f32 = 0.4;
const HIGH_RIDGE: f32 = 0.7;
/// The cosine of the angle within which a ridge may be the object's own trail.
const TRAIL_COSINE: f32 = 0.8;
/// That of the angle within which a ridge and a path lie along the sensor's rows or columns.
const BLEED_COSINE: f32 = 0.995;
/// What one patch of light may leave unexplained, as a share of itself.
pub const MAX_MISFIT: f32 = 0.25;
/// A patch's sigma along its length is at most this many pixels of its stamp.
const LONGEST_PATCH: f32 = 4.0;
/// A round patch is at most this many times as long as wide. A slow mover's own trace flattens it a little.
const ROUND_RATIO: f32 = 1.5;
/// A star is this many times as bright as what subtracting it leaves. A slow mover's own trace is not.
const STAR_CONTRAST: f32 = 4.0;
/// A hole in the template explains a candidate if its depth is this share of that one's height.
const HOLE_SHARE: f32 = 0.6;
/// Subtracting a star beside a mover may leave this share of it.
const STAR_RESIDUAL: f32 = 0.1;
/// A misfit is what exceeds this many times the variance of the noise, which is known only roughly.
const NOISE_MARGIN: f32 = 1.5;

/// The stars of a frame.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct StarProfile {
    /// In the input's pixels, across any trail.
    pub sigma: f64,
    /// Otherwise `sigma` is assumed.
    pub is_measured: bool,
    /// The unit vector along which they are drawn out, if they are.
    pub trail: Option<[f32; 2]>,
    /// The input's pixels per working pixel.
    bin: f32,
}

impl StarProfile {
    pub fn new(conditions: &SkyConditions, bin: f32) -> Self {
        let ellipse = GaussianEllipse { centre: [0.0; 2], covariance: conditions.star_covariance };
        let [along, across] = ellipse.variances();
        let trail = (along > TRAILED_RATIO * TRAILED_RATIO * across).then(|| ellipse.direction());
        Self {
            sigma: conditions.star_sigma.into(),
            is_measured: conditions.measured_star_sigma.is_some(),
            trail,
            bin,
        }
    }
}

/// One view of a candidate.
pub struct CandidateView {
    difference: Stamp,
    /// The frame before its template was subtracted.
    frame: Stamp,
    /// The rest is in the pixels of those stamps.
    centre: [f32; 2],
    reach: [f32; 2],
    size: f32,
    /// How many of the input's pixels make one of them.
    bin: f32,
}

impl CandidateView {
    /// A detection in one frame, whose working pixels are `working_bin` of the input's wide.
    pub fn new(pair: &CutoutPair, found: &Detection, working_bin: f32) -> Self {
        let (difference, centre, bin) = (Stamp(pair.difference()), pair.centre, pair.bin * working_bin);
        // Where a star is too bright to be subtracted, the template holds the whole frame.
        let frame = Stamp(pair.template())
            .zip(&difference, |still, new| if new.is_nan() { still } else { still + new });
        let (reach, size) = (found.reach.map(|part| part / bin), found.size / bin);
        Self { difference, frame, centre, reach, size, bin }
    }
}

/// Which model fits the cross-section of a candidate best.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ImageWidth {
    /// Sharper than the optics allow.
    Sharp,
    /// Sharper than the stars, though a lens may be so in parts of its field.
    Narrow,
    /// Not clearly wider than a defect.
    Undecided,
    Starlike,
    Wide,
}

/// The stacked stamps of a candidate.
pub struct Appearance {
    pub width: ImageWidth,
    /// Whether a second patch of light moves with it, which the stamps leave out.
    pub has_partner: bool,
    /// The side of a stamp, in the input's pixels.
    pub side: f32,
    /// All three are smoothed.
    difference: Stamp,
    frame: Stamp,
    template: Stamp,
    /// The ellipse that fits `difference`, with its amplitude.
    patch: Option<(GaussianEllipse, f32)>,
    /// That of the object in `difference`.
    height: f32,
    /// That of a pixel of those stamps.
    noise: f32,
    /// That of the object in them, in their pixels.
    sigma: f32,
}

impl Appearance {
    /// `None` without a view.
    pub fn of(mut views: Vec<CandidateView>, stars: &StarProfile) -> Option<Self> {
        // An object that swells is judged at its usual size.
        let bin = median(views.iter().map(|seen| seen.bin));
        views.retain(|seen| seen.bin == bin);
        if views.is_empty() {
            return None;
        }
        let star_sigma = stars.sigma as f32 / bin;
        let sigma = median(views.iter().map(|seen| seen.size)).max(star_sigma).max(MIN_SMOOTHING);
        let smoothing = (SMOOTHING * sigma).max(MIN_SMOOTHING);
        let stack = |first: usize, step: usize| {
            Stamp::median_of(views.iter().skip(first).step_by(step).map(|seen| &seen.difference))
                .smoothed(smoothing)
        };
        // Noise that lasts from frame to frame, as a codec's does, is alike in both halves and counts as structure.
        let noise = match &views[..] {
            [only] => only.difference.scatter().max(1.0) / (2.0 * PI.sqrt() * smoothing),
            _ => stack(0, 2).zip(&stack(1, 2), |even, odd| 0.5 * (even - odd)).scatter(),
        };
        let (mut difference, sigma) = (stack(0, 1), smoothing.hypot(sigma));
        let mut frame = Stamp::median_of(views.iter().map(|seen| &seen.frame)).smoothed(smoothing);
        let width = width(&views, stars);
        // Satellites are stationed in pairs, and each of a pair is judged alone.
        let least = 0.5 * MAX_MISFIT * difference.height(sigma) + CLEAR * noise;
        let partner = difference.second_peak(sigma, least).filter(|_| width == ImageWidth::Starlike);
        if let Some(peak) = partner {
            (difference, frame) = (difference.without(peak), frame.without(peak));
        }
        Some(Self {
            width,
            has_partner: partner.is_some(),
            side: bin * Cutout::SIDE as f32,
            template: frame.zip(&difference, |all, new| all - or_zero(new)),
            patch: difference.fit(sigma),
            height: difference.height(sigma),
            difference,
            frame,
            noise,
            sigma,
        })
    }

    fn flank(&self) -> f32 {
        FLANK * self.sigma.min(MAX_CUTOUT_SIGMA)
    }

    /// In the input's pixels, with the stamps' smoothing.
    pub fn sigma_in_input(&self) -> f64 {
        (self.sigma * self.side / Cutout::SIDE as f32).into()
    }

    /// Whether it never leaves a star that is far brighter.
    pub fn is_on_star(&self) -> bool {
        self.template.height(self.sigma) > STAR_CONTRAST * self.height.max(CLEAR * self.noise)
    }

    /// Whether stars outshine it on most of its `length` in the input's pixels, along this unit vector. What subtracting
    /// two of them leaves passes for a streak between them.
    pub fn runs_over_stars(&self, [cos, sin]: [f32; 2], length: f64) -> bool {
        let half_stamp = Cutout::SIDE as i32 / 2;
        let reach = ((length as f32 / self.side * half_stamp as f32) as i32).min(half_stamp - 1);
        let sky = self.template.median();
        let is_outshone = |step: &i32| {
            let place = [MIDDLE[0] + *step as f32 * cos, MIDDLE[1] + *step as f32 * sin];
            self.template.at(place) - sky > self.difference.at(place).max(CLEAR * self.noise)
        };
        (-reach..=reach).filter(is_outshone).count() > reach as usize
    }

    /// Whether its light is not in the frames, but only missing from the template, where dust or dark rows have been.
    pub fn is_hole_in_template(&self) -> bool {
        let depth = self.template.median().min(0.0) - self.template.at(MIDDLE);
        // What is as wide as a star is only passing over such a place.
        self.width != ImageWidth::Starlike && depth > HOLE_SHARE * self.height.max(CLEAR * self.noise)
    }

    /// Whether it is a place on a ridge, such as a ghost's rim or a bright star's spike or bleed.
    ///
    /// Along the unit vectors in `trails` a mover is drawn out too, though not in the template. A galaxy's knots also
    /// stack to ridges, so in the frames only a bleed counts against what is as wide as a star. That has a row's or a
    /// column's `heading`.
    pub fn is_on_ridge(&self, heading: [f32; 2], trails: &[[f32; 2]]) -> bool {
        let (flank, height, floor) = (self.flank(), self.height, CLEAR * self.noise);
        let lowest = |crest: &[f32]| crest.iter().copied().map(or_zero).fold(f32::MAX, f32::min);
        (0..RIDGE_AXES).any(|axis| {
            let (sin, cos) = (PI * axis as f32 / RIDGE_AXES as f32).sin_cos();
            let is_along = |[x, y]: &[f32; 2]| (x * cos + y * sin).abs() > TRAIL_COSINE;
            let may_be_own = trails.iter().any(is_along);
            let may_be_bleed = heading
                .iter()
                .zip([cos, sin])
                .any(|(path, ridge)| path.abs().min(ridge.abs()) > BLEED_COSINE);
            let rays = [[cos, sin], [-cos, -sin]];
            let new = rays.map(|ray| lowest(&self.difference.crest(ray, flank)));
            let exceeds = |ridge: f32, share: f32| ridge > floor.max(share * height);
            let is_new_ridge = !may_be_own
                && (new.iter().all(|&ridge| exceeds(ridge, LOW_RIDGE))
                    || new.iter().any(|&ridge| exceeds(ridge, HIGH_RIDGE)));
            // A star beside the candidate gives a crest too, but one that dips before it or falls behind it.
            let is_in_frame = |ray| {
                let all = self.frame.crest(ray, flank);
                let highest = all.into_iter().fold(0.0, f32::max);
                exceeds(highest, HIGH_RIDGE)
                    && lowest(&all[1..]) > LOW_RIDGE * highest
                    && lowest(&all[all.len() / 2..]) > HIGH_RIDGE * highest
                    && (!may_be_own || exceeds(self.template.crest(ray, flank)[all.len() - 1], HIGH_RIDGE))
            };
            is_new_ridge
                || (self.width != ImageWidth::Starlike || may_be_bleed) && rays.into_iter().any(is_in_frame)
        })
    }

    /// Whether the patch that fits it runs out of the stamp, as on a ridge that is too curved for [`Self::is_on_ridge`].
    /// What `may_be_comet` must also be longer than a tail makes it.
    pub fn is_drawn_out(&self, may_be_comet: bool) -> bool {
        let is_long = |(ellipse, _): (GaussianEllipse, _)| {
            let [length, width] = ellipse.variances().map(f32::sqrt);
            length > LONGEST_PATCH && (!may_be_comet || length > TRAILED_RATIO * width)
        };
        self.patch.is_some_and(is_long) && !self.is_one_patch_in_frames(None, MAX_MISFIT)
    }

    /// Whether the difference shows one round patch, whatever stars the frames show around it.
    pub fn is_round_patch(&self) -> bool {
        let is_round = |[long, short]: [f32; 2]| long <= ROUND_RATIO * ROUND_RATIO * short;
        self.patch.is_some_and(|(ellipse, _)| is_round(ellipse.variances()))
            && self.misfit(&self.difference, self.patch, None) <= MAX_MISFIT
    }

    /// Whether its patch lies along a step in the frames, as the leading edge of something larger does.
    pub fn is_leading_edge(&self) -> bool {
        self.patch.is_some_and(|(ellipse, _)| self.has_step(&self.frame, ellipse.direction()))
    }

    /// Whether it is far brighter on one side of this unit vector than on the other, as along a cloud's edge
    /// or a dark border. Subtracting the background turns such a step into a ridge.
    pub fn runs_along_step(&self, direction: [f32; 2]) -> bool {
        self.has_step(&self.frame, direction) || self.has_step(&self.difference, direction)
    }

    fn has_step(&self, stamp: &Stamp, direction: [f32; 2]) -> bool {
        stamp.step(direction, self.flank()).abs() > (LOW_RIDGE * self.height).max(CLEAR * self.noise)
    }

    /// Whether one patch of light explains it but for the noise, and for this `share` of that patch.
    ///
    /// A slow mover's trace in the template spoils the difference, and a star nearby the frames, so either will do.
    /// With a `path`, whatever lies along that unit vector is let be: a wake, or the next of a train.
    pub fn is_one_patch(&self, path: Option<[f32; 2]>, share: f32) -> bool {
        self.misfit(&self.difference, self.patch, path) <= share || self.is_one_patch_in_frames(path, share)
    }

    /// The same in the frames alone. Of something large that creeps, the difference shows only the leading edge.
    pub fn is_one_patch_in_frames(&self, path: Option<[f32; 2]>, share: f32) -> bool {
        self.misfit(&self.frame, self.frame.fit(self.sigma), path) <= share
    }

    fn misfit(&self, stamp: &Stamp, patch: Option<(GaussianEllipse, f32)>, path: Option<[f32; 2]>) -> f32 {
        let sky = self.template.median();
        let stars = self.template.map(|_, value| (value - sky).max(0.0));
        let is_off_path = |[x, y]: [f32; 2]| {
            path.is_none_or(|[cos, sin]| {
                ((y - MIDDLE[1]) * cos - (x - MIDDLE[0]) * sin).abs() > 1.5 * self.sigma
            })
        };
        let Some((ellipse, amplitude)) = patch else { return f32::INFINITY };
        let model = stamp.map(|at, _| amplitude * ellipse.height(at));
        let rest = stamp.zip(&model, |value, model| value - model);
        let rest = rest.map(|at, value| if is_off_path(at) { value } else { f32::NAN });
        let level = rest.median();
        let unexplained = rest.zip(&stars, |value, stars| {
            // The template holds a slow mover's own trace, which leaves a trough.
            let allowed = stars * if value < level { 1.0 } else { STAR_RESIDUAL };
            let beyond = (value - level).abs() - allowed;
            beyond * beyond * f32::from(beyond > 0.0) - NOISE_MARGIN * self.noise.powi(2)
        });
        let light = stamp.zip(&model, |value, model| if value.is_nan() { value } else { model * model });
        (unexplained.sum().max(0.0) / light.sum()).sqrt()
    }
}

/// Compares models of several widths on each view, at its own centre.
fn width(views: &[CandidateView], stars: &StarProfile) -> ImageWidth {
    let noise = median(evenly_spaced(views, SCATTER_VIEWS).map(|seen| seen.difference.scatter())).max(1.0);
    let chi_square = |sigma: f32, reach: [f32; 2]| {
        let seen_as = |seen: &CandidateView| {
            let reach = if seen.reach == [0.0; 2] { reach.map(|part| part / seen.bin) } else { seen.reach };
            significance(&seen.difference, seen.centre, reach, sigma / seen.bin)
        };
        (views.iter().map(seen_as).sum::<f32>().max(0.0) / noise).powi(2) / views.len() as f32
    };
    let round = |sigma: f32| chi_square(sigma, [0.0; 2]);
    let [narrow, starlike, wide] =
        [NARROW_RATIO, 1.0, WIDE_RATIO].map(|ratio| round(ratio * stars.sigma as f32));
    // One pixel, or a short row of them in any direction.
    let defects = [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.8, 0.8], [0.8, -0.8]]
        .map(|reach| reach.map(|part| part * stars.bin));
    let optical = OPTICAL_SIGMA * stars.bin;
    let is_sharp = || {
        let sharpest = round(optical);
        // In a binned stamp, a row of defects is as wide as an image that is a little wider than the sharpest.
        let wider = || if 1.5 * optical < stars.sigma as f32 { round(1.5 * optical) } else { 0.0 };
        sharpest + DECISIVE > NEARLY * starlike && {
            let bar = sharpest.max(wider()).max(starlike + DECISIVE);
            defects.into_iter().any(|reach| chi_square(DEFECT_SIGMA * stars.bin, reach) > bar)
        }
    };
    let are_stars_resolved = stars.is_measured && stars.sigma as f32 >= optical;
    if wide > starlike + DECISIVE {
        ImageWidth::Wide
    } else if are_stars_resolved && is_sharp() {
        ImageWidth::Sharp
    } else if are_stars_resolved && narrow > starlike {
        ImageWidth::Narrow
    } else if starlike > narrow + DECISIVE {
        ImageWidth::Starlike
    } else {
        ImageWidth::Undecided
    }
}
