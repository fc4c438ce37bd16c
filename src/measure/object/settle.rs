//! Fits an object's shape and its images in the keyframes in turn, since each keyframe's template is made of the others.

use super::{FitPixels, ObjectModel, ObjectView, TRAILING_ERROR, WIDTH_ERROR};
use crate::core::statistics::evenly_spaced;
use crate::measure::coma::ComaImage;
use crate::measure::estimate::Estimate;
use crate::measure::fit::SourceFit;
use crate::measure::profile::LightSource;
use crate::measure::stars::refined;
use crate::measure::template::TemplatePatch;
use crate::stages::common::motion::{distance_squared, length};

/// The object's shape is judged on so many of its points.
const SHAPE_POINTS: usize = 8;
/// The rounds of fitting end once nothing changes by this many of its errors.
const MAX_ROUNDS: usize = 12;
const SETTLED_SIGMAS: f64 = 0.5;
/// A profile has settled once none of its shares changes by more.
const SETTLED_SHARE: f32 = 0.02;
/// Beyond its track, an object is not there if a keyframe shows less than this share of its light.
const ABSENT_SHARE: f64 = 0.4;
/// A coma's stamps are cut anew once it has proved this many times as wide.
const MAX_UNCUT_WIDENING: f64 = 1.1;

impl ObjectModel<'_> {
    /// Fits the object's shape and its images in the keyframes, until neither changes. `slots` are the points to measure.
    pub(super) fn settle(&mut self, slots: &[usize]) {
        if self.coma.is_some() { self.settle_coma() } else { self.settle_shape(slots) }
    }

    fn settle_shape(&mut self, slots: &[usize]) {
        let sample = |&slot: &usize| {
            let seen = self.view(slot);
            Some((seen, self.pixels_of(slot, &seen)?, self.start_for(&seen)))
        };
        let mut samples = Vec::from_iter(evenly_spaced(slots, SHAPE_POINTS).filter_map(sample));
        let is_in_the_way = |&slot: &usize| {
            let seen = self.view(slot);
            self.has_own_template(slot, &seen)
                && self.keyframes_for(&seen).iter().any(|&(_, is_near)| is_near)
        };
        let keyframes = if slots.iter().any(is_in_the_way) { self.all_keyframe_pixels() } else { Vec::new() };
        for _ in 0..MAX_ROUNDS {
            let moved = keyframes.iter().filter(|(slot, pixels)| self.fit_keyframe(*slot, pixels)).count();
            if !self.fit_shape(&mut samples) && moved == 0 {
                break;
            }
        }
    }

    /// Fits a comet's images in the keyframes, one by one and then all at once, until they no longer change.
    fn settle_coma(&mut self) {
        let (mut keyframes, mut room) = (Vec::new(), 0.0);
        for _ in 0..MAX_ROUNDS {
            if let Some(coma) = self.coma.filter(|coma| coma.width > room) {
                (keyframes, room) = (self.all_keyframe_pixels(), MAX_UNCUT_WIDENING * coma.width);
            }
            let moved = keyframes.iter().filter(|(slot, pixels)| self.fit_keyframe(*slot, pixels)).count();
            if self.fit_coma(&keyframes) != Some(true) && moved == 0 {
                break;
            }
        }
    }

    /// Takes one step of the coma's fit, and tells whether that has changed it.
    fn fit_coma(&mut self, keyframes: &[(usize, FitPixels)]) -> Option<bool> {
        let mut coma = self.coma?;
        let shown = Vec::from_iter(keyframes.iter().filter_map(|(slot, pixels)| {
            let ((seen, source), FitPixels::Raw(_, patches)) = (self.in_keyframes[*slot]?, pixels) else {
                return None;
            };
            Some((seen, source, patches, self.difference(&seen, pixels)))
        }));
        let images = Vec::from_iter(shown.iter().map(|(seen, own, patches, difference)| {
            let seen_from_here = |patch: &TemplatePatch| {
                let (there, source) = self.image_near(patch.keyframe, seen)?;
                let centre = seen.frame.pose.to_frame(there.frame.to_stars(source.centre))?;
                let flux = source.flux * f64::from(seen.frame.gain / there.frame.gain);
                Some(LightSource { centre, flux, angle: own.angle, ..source })
            };
            let template = patches.iter().map(|patch| (patch, seen_from_here(patch))).collect();
            ComaImage { fit: SourceFit::unmoved(difference, &coma.profile, *own), template }
        }));
        let step = coma.refine(&images, self.scatter)?;
        self.in_keyframes.iter_mut().flatten().for_each(|(_, source)| *source = step.applied_to(*source));
        self.coma = Some(coma);
        Some(!step.is_settled)
    }

    /// Fits the object in a keyframe, and tells whether that has changed it.
    fn fit_keyframe(&mut self, slot: usize, pixels: &FitPixels) -> bool {
        let Some((seen, before)) = self.in_keyframes[slot] else { return false };
        let fitted = self.fit(&seen, pixels, before, |fit| (fit.source, fit.flux_error()));
        let Some((after, error)) = fitted else { return false };
        let is_absent = !self.path.spans(seen.frame) && after.flux < ABSENT_SHARE * seen.detected.flux;
        self.in_keyframes[slot] = (!is_absent).then_some((seen, after));
        let shift = distance_squared(before.centre, after.centre).sqrt() / after.width;
        (after.flux - before.flux).hypot(shift * after.flux) > SETTLED_SIGMAS * error
    }

    /// Fits the object's width, trail and profile to some points, and tells whether that has changed them.
    fn fit_shape(&mut self, samples: &mut [(ObjectView, FitPixels, LightSource)]) -> bool {
        let differences =
            Vec::from_iter(samples.iter().map(|(seen, pixels, _)| self.difference(seen, pixels)));
        let (mut widths, mut trails, mut extended) = (Vec::new(), Vec::new(), Vec::new());
        for ((seen, pixels, source), made) in samples.iter_mut().zip(&differences) {
            let difference = pixels.whitened_or(made);
            let Some(fit) = SourceFit::new(difference, self.profile(seen), *source, self.expectation(seen))
            else {
                continue;
            };
            *source = fit.source;
            let Some([(width, width_variance), (trail, trail_variance)]) = fit.free_shape() else { continue };
            let (errors, whole) = (self.scatters(seen), length(seen.velocity).powi(2) / 12.0);
            widths.push((width - seen.usual_width.ln(), width_variance + errors[0].powi(2)));
            trails.push((trail / whole, (trail_variance + errors[1].powi(2)) / whole.powi(2)));
            if seen.is_extended && difference.is_linear.iter().all(|&is_linear| is_linear > 0.0) {
                extended.push((*self.profile(seen), fit));
            }
        }
        let (profiles, fits): (Vec<_>, Vec<_>) = extended.into_iter().unzip();
        let own_profile = profiles.first().filter(|_| fits.len() >= 3).map(|profile| refined(profile, &fits));
        let widening = Estimate { value: 0.0, error: WIDTH_ERROR }.given(&widths);
        let trailing = Estimate { value: self.trailing.value, error: TRAILING_ERROR }.given(&trails);
        let is_new_profile = own_profile.zip(profiles.first()).is_some_and(|(new, old)| {
            new.shares.iter().zip(old.shares).any(|(new, old)| (new - old).abs() > SETTLED_SHARE)
        });
        let has_changed =
            is_new_profile || !widening.is_near(self.widening) || !trailing.is_near(self.trailing);
        (self.widening, self.trailing, self.own_profile) = (widening, trailing, own_profile);
        has_changed
    }
}
