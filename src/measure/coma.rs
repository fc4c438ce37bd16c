//! A comet's coma, fitted to its images in all keyframes at once.
//!
//! A coma is wide and slow, so each keyframe's template holds some of it from the others. The fit allows for that, and
//! so its errors grow as the comet travels less.

use std::array::from_fn;

use super::fit::{SourceFit, normal_equations, unit_row};
use super::profile::{COMPONENTS, LightProfile, LightSource, PixelPlaces, Rendering};
use super::template::TemplatePatch;
use crate::core::least_squares::LeastSquares;
use crate::stages::common::motion::{advance, length};

/// The unknowns after the profile's shares. The centre and the lean each have two, along the motion and across it.
const CENTRE: usize = COMPONENTS;
const LEAN: usize = CENTRE + 2;
const WIDTH: usize = LEAN + 2;
const FLUX: usize = WIDTH + 1;
const UNKNOWNS: usize = FLUX + 1;

/// The shares of a coma that falls off about as one over the radius, and by how much each may differ.
const USUAL_SHARES: [f32; COMPONENTS] = [0.1, 0.1, 0.25, 0.35, 0.2];
const SHARE_ERROR: f64 = 0.12;
/// Its lean is expected within this.
const LEAN_ERROR: f64 = 0.3;
/// A step changes its width and its light by at most about this share, and moves it by as many widths.
const MAX_STEP: f64 = 0.4;
/// It is at most this many times as wide as its detections. Beyond that it is the sky that is fitted.
const MAX_WIDENING: f64 = 2.5;
/// It has settled once a step lowers the chi-square by less than this.
const SETTLED: f64 = 0.3;

/// The nucleus is off the fitted centre by this share of the lean, along either axis.
const NUCLEUS_ERROR: f64 = 0.2;

/// What all images of a comet share.
#[derive(Clone, Copy)]
pub struct Coma {
    pub profile: LightProfile,
    pub width: f64,
    /// That of its detections, from which the template has hidden some.
    detected_width: f64,
    /// The standard error of its centre along either axis, in pixels.
    pub centre_error: f64,
}

/// A comet in one keyframe.
pub struct ComaImage<'a> {
    pub fit: SourceFit<'a>,
    /// The patches of its template, each with the comet if that is near in it, placed and scaled as in this keyframe.
    pub template: Vec<(&'a TemplatePatch, Option<LightSource>)>,
}

/// How a step of the fit changes every image.
pub struct ComaStep {
    changes: [f64; UNKNOWNS],
    pub is_settled: bool,
}

type Columns = [Vec<f32>; UNKNOWNS];

impl Coma {
    /// The usual one of this width.
    pub fn new(width: f64) -> Self {
        let profile = LightProfile { total_error: MAX_STEP, ..LightProfile::of(USUAL_SHARES) };
        Self { profile, width, detected_width: width, centre_error: LEAN_ERROR * width }
    }

    /// Takes one Gauss-Newton step. The noise is `scatter` times that of independent cells.
    pub fn refine(&mut self, images: &[ComaImage], scatter: f64) -> Option<ComaStep> {
        let mut sums = LeastSquares::new(UNKNOWNS);
        images.iter().for_each(|image| sums.add_sums(&self.equations(image)));
        let LightProfile { shares, lean, .. } = self.profile;
        for (unknown, (share, usual)) in shares.into_iter().zip(USUAL_SHARES).enumerate() {
            sums.add(&unit_row::<UNKNOWNS>(unknown), (usual - share).into(), SHARE_ERROR.powi(-2));
        }
        for (unknown, lean) in (LEAN..).zip(lean) {
            sums.add(&unit_row::<UNKNOWNS>(unknown), (-lean).into(), LEAN_ERROR.powi(-2));
        }
        // The shares go on adding up to one.
        sums.add(&from_fn::<_, UNKNOWNS, _>(|unknown| f64::from(unknown < COMPONENTS)), 0.0, 1e9);
        let solved = sums.solve(&[MAX_STEP; UNKNOWNS])?;
        let share = solved.parameters.iter().map(|step| MAX_STEP / step.abs()).fold(1.0, f64::min);
        let mut changes: [f64; UNKNOWNS] = from_fn(|unknown| share * solved.parameters[unknown]);
        changes[WIDTH] = changes[WIDTH].min((MAX_WIDENING * self.detected_width / self.width).ln());
        self.profile.shares = from_fn(|unknown| shares[unknown] + changes[unknown] as f32);
        self.profile.lean = from_fn(|axis| lean[axis] + changes[LEAN + axis] as f32);
        self.width *= changes[WIDTH].exp();
        let error = |unknown| scatter * solved.variance(&unit_row::<UNKNOWNS>(unknown)).sqrt();
        let nucleus = NUCLEUS_ERROR * length(self.profile.lean.map(f64::from));
        self.profile.total_error = error(FLUX);
        self.centre_error = self.width * error(CENTRE).max(error(CENTRE + 1)).hypot(nucleus);
        Some(ComaStep { changes, is_settled: solved.improvement < SETTLED })
    }

    /// Those of one image, on its own level of sky.
    fn equations(&self, ComaImage { fit, template }: &ComaImage) -> LeastSquares {
        let (places, unit) = (&fit.difference.places, fit.difference.unit);
        let zeros = vec![0.0; places.x.len()];
        let (mut hidden, mut weights): (Columns, _) = (from_fn(|_| zeros.clone()), zeros);
        for (patch, source) in template {
            let Some(source) = source else {
                weights.iter_mut().for_each(|weight| *weight += patch.variance.recip());
                continue;
            };
            let (columns, flux) = (self.derivatives(source, places), (source.flux / unit) as f32);
            let variances = patch.variances_without(source.width, flux, &columns[FLUX]);
            for (cell, variance) in variances.enumerate() {
                weights[cell] += variance.recip();
                hidden
                    .iter_mut()
                    .zip(&columns)
                    .for_each(|(sum, own)| sum[cell] += flux * own[cell] / variance);
            }
        }
        let (mut columns, flux) = (self.derivatives(&fit.source, places), (fit.source.flux / unit) as f32);
        for (column, hidden) in columns.iter_mut().zip(hidden) {
            for (own, (hidden, weight)) in column.iter_mut().zip(hidden.into_iter().zip(&weights)) {
                *own = flux * *own - hidden / weight;
            }
            fit.take_level_off(column);
        }
        normal_equations(columns.each_ref().map(Vec::as_slice), [1.0; UNKNOWNS], &fit.residuals, &fit.weights)
    }

    /// Of an image of unit flux, by each unknown.
    fn derivatives(&self, source: &LightSource, places: &PixelPlaces) -> Columns {
        let (mut columns, mut part): (Columns, _) =
            (from_fn(|_| vec![0.0; places.x.len()]), Rendering::default());
        for (component, share) in self.profile.shares.into_iter().enumerate() {
            self.profile.only(component).render(source, places, &mut part);
            let (moved, [along, across, width, _]) = (share * source.width as f32, &part.slopes);
            let leant = moved * LightProfile::leverage(component);
            for (unknown, factor, plane) in [
                (component, 1.0, &part.light),
                (CENTRE, moved, along),
                (CENTRE + 1, moved, across),
                (LEAN, leant, along),
                (LEAN + 1, leant, across),
                (WIDTH, share, width),
                (FLUX, share, &part.light),
            ] {
                columns[unknown].iter_mut().zip(plane).for_each(|(sum, value)| *sum += factor * value);
            }
        }
        columns
    }
}

impl ComaStep {
    pub fn applied_to(&self, source: LightSource) -> LightSource {
        let (LightSource { centre, flux, width, .. }, [cos, sin]) = (source, source.heading());
        let [along, across] = [CENTRE, CENTRE + 1].map(|unknown| self.changes[unknown] * width);
        LightSource {
            centre: advance(advance(centre, [cos, sin], along), [-sin, cos], across),
            flux: flux * (1.0 + self.changes[FLUX]),
            width: width * self.changes[WIDTH].exp(),
            ..source
        }
    }
}
