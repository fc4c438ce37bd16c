//! Measures the points of one object: first what they share is [`settle`]d, and then each is fitted by itself.

mod settle;

use rayon::prelude::*;

use super::coma::Coma;
use super::estimate::Estimate;
use super::facts::{FrameFacts, STAMP_WIDTHS};
use super::fit::{Expectation, Measurement, SourceFit};
use super::path::{ObjectPath, ObjectPoint};
use super::profile::{LightProfile, LightSource};
use super::sampled_frames::SampledFrames;
use super::stamp::RawStamp;
use super::template::{Difference, TemplatePatch, cutout_grid, stamp_of_cutout};
use crate::core::frame::Detection;
use crate::core::statistics::{evenly_spaced, median, quantile};
use crate::stages::common::motion::{Vector, between, length};

/// A template takes the keyframes that the object is near in only if it has fewer others.
const ENOUGH_KEYFRAMES: usize = 7;
/// The object's light reaches this many widths.
const WING_WIDTHS: f64 = 4.0;
/// The template of `whiten` serves if it would hide at most this many sigma of the object, even with none masked.
const MAX_HIDDEN_SIGMAS: f64 = 0.5;
/// Beforehand, the object's width is known to this share, and the square of the share of a frame's time in which it
/// trails to that much.
const WIDTH_ERROR: f64 = 0.2;
const TRAILING_ERROR: f64 = 0.5;
/// From point to point the width varies by this share, and that of an object which may swell by that.
const WIDTH_SCATTER: f64 = 0.03;
const EXTENDED_SCATTER: f64 = 0.2;
/// No stamp shows where an extended object ends, so its total light is known to this share at best.
const EXTENDED_TOTAL_ERROR: f64 = 0.03;
/// Unlike a fireball's, a comet's brighter detections have at most this many times the light of its usual ones.
const MAX_COMET_FLARE: f64 = 3.0;
/// A trail varies by this share of the variance along it, and by this many radians.
const TRAIL_SCATTER: f64 = 0.06;
const ANGLE_SCATTER: f64 = 0.05;
/// From this significance on, `detect` knows a streak's length.
const CLEAR_STREAK_SNR: f32 = 15.0;
/// A fit that ends more widths from its detection has found something else.
const MAX_MOVE_WIDTHS: f64 = 2.5;

/// The pixels on which the object is fitted in one frame.
enum FitPixels {
    /// They are already free of it.
    Whitened(Difference),
    Raw(RawStamp, Vec<TemplatePatch>),
}

/// What the path says of the object in one frame.
#[derive(Clone, Copy)]
struct ObjectView<'a> {
    frame: &'a FrameFacts,
    /// As it was detected there, or else nearby.
    detected: LightSource,
    snr: f32,
    /// The width that the detections around it have.
    usual_width: f64,
    is_extended: bool,
    velocity: Vector,
}

/// An object while it is measured.
pub struct ObjectModel<'a> {
    sampled: &'a SampledFrames,
    path: &'a ObjectPath<'a>,
    /// How many frames the template of `whiten` has.
    history: u64,
    /// That of a slow and steady object that is mostly extended.
    coma: Option<Coma>,
    /// By this factor the noise exceeds that of independent cells.
    scatter: f64,
    /// The logarithm of its width over the usual one.
    widening: Estimate,
    /// The square of its trail's length over its step from frame to frame.
    trailing: Estimate,
    /// That of an extended object, where it is not the stars'.
    own_profile: Option<LightProfile>,
    /// Its image in each keyframe, unless it is not there.
    in_keyframes: Vec<Option<(ObjectView<'a>, LightSource)>>,
}

impl<'a> ObjectModel<'a> {
    pub fn new(sampled: &'a SampledFrames, path: &'a ObjectPath<'a>, history: u64) -> Self {
        let trailing = |slot: usize| {
            (f64::from(path.0[slot].detection.length()) / length(path.trailing_velocity(slot)))
                .powi(2)
                .min(4.0)
        };
        let slots = Vec::from_iter(0..path.0.len());
        let is_trailed = path.0.iter().any(|point| point.detection.length() > 0.0);
        // Noise more often cuts a streak short than it adds to it.
        let trailing = is_trailed.then(|| quantile(evenly_spaced(&slots, 32).copied().map(trailing), 0.75));
        let at_share = |share: f64, of: fn(&Detection) -> f32| {
            f64::from(quantile(path.0.iter().map(|point| of(&point.detection)), share).unwrap_or(0.0))
        };
        let size = at_share(0.5, |seen| seen.size);
        let is_steady = at_share(0.9, |seen| seen.flux) < MAX_COMET_FLARE * at_share(0.5, |seen| seen.flux);
        let is_comet = path.0.len() > 1 && 2.0 * length(path.mean_velocity()) < size && is_steady;
        let scatters = evenly_spaced(&path.0, 32).map(|point| point.frame.scatter);
        let mut model = Self {
            sampled,
            path,
            history,
            coma: is_comet.then(|| Coma::new(size)),
            scatter: median(scatters).unwrap_or(1.0).max(1.0).into(),
            widening: Estimate { value: 0.0, error: if is_comet { 0.0 } else { WIDTH_ERROR } },
            trailing: Estimate {
                value: trailing.flatten().filter(|_| !is_comet).unwrap_or(0.0),
                error: TRAILING_ERROR,
            },
            own_profile: None,
            in_keyframes: Vec::new(),
        };
        let in_keyframe = |frame| model.view_in(frame).map(|seen| (seen, model.start_for(&seen)));
        model.in_keyframes = sampled.keyframes.iter().map(|keyframe| in_keyframe(&keyframe.facts)).collect();
        model
    }

    /// Measures the points of the path with these indices.
    pub fn measure(mut self, slots: &[usize]) -> Vec<Option<Measurement>> {
        self.settle(slots);
        let measure = |&slot: &usize| {
            let seen = self.view(slot);
            let profile = self.profile(&seen);
            let total_error =
                profile.total_error.hypot(if seen.is_extended { EXTENDED_TOTAL_ERROR } else { 0.0 });
            let read = |fit: SourceFit| fit.measurement(profile, self.scatter, total_error);
            let mut measured =
                self.fit(&seen, &self.pixels_of(slot, &seen)?, self.start_for(&seen), read)??;
            measured.errors = measured.errors.widened(self.coma.map_or(0.0, |coma| coma.centre_error as f32));
            let LightSource { centre, width, .. } = measured.source;
            let reach = MAX_MOVE_WIDTHS * seen.detected.width.max(width.min(seen.usual_width));
            let is_same = measured.source.distances()(seen.detected.centre) <= reach;
            (is_same && seen.frame.used.shape.holds(seen.frame.used.cell(centre))).then_some(measured)
        };
        slots.par_iter().with_min_len(4).map(measure).collect()
    }

    fn fit<T>(
        &self,
        seen: &ObjectView,
        pixels: &FitPixels,
        start: LightSource,
        read: impl FnOnce(SourceFit) -> T,
    ) -> Option<T> {
        let made = self.difference(seen, pixels);
        SourceFit::new(pixels.whitened_or(&made), self.profile(seen), start, self.expectation(seen)).map(read)
    }

    /// That of raw pixels, with the object as it is now known taken out of their template.
    fn difference(&self, seen: &ObjectView, pixels: &FitPixels) -> Difference {
        let FitPixels::Raw(stamp, patches) = pixels else { return Difference::default() };
        let object_in = |keyframe: usize| {
            let (there, source) = self.image_near(keyframe, seen)?;
            Some((self.profile(&there), source))
        };
        Difference::of_stamp(seen.frame, stamp, patches, object_in, &self.start_for(seen))
    }

    fn profile(&self, seen: &ObjectView) -> &LightProfile {
        self.coma
            .as_ref()
            .map(|coma| &coma.profile)
            .or(self.own_profile.as_ref())
            .filter(|_| seen.is_extended)
            .unwrap_or_else(|| self.sampled.profile_at(seen.frame))
    }

    fn view(&self, slot: usize) -> ObjectView<'a> {
        let (ObjectPoint { frame, detection, .. }, around) = (self.path.0[slot], self.path.around(slot));
        let size = median(around.iter().map(|point| point.detection.size)).unwrap_or(0.0);
        // A coma's lean goes by its heading, which a few of its points don't show.
        let steady = self.coma.and_then(|_| self.path.0[slot].in_frame(self.path.mean_velocity()));
        ObjectView {
            frame,
            detected: frame.source_of(&detection),
            snr: detection.snr,
            usual_width: frame.star_sigma.max(self.coma.map_or(size.into(), |coma| coma.width)),
            is_extended: self.coma.is_some() || around.iter().any(|point| point.detection.size > 0.0),
            velocity: steady.unwrap_or_else(|| self.path.trailing_velocity(slot)),
        }
    }

    /// That in a keyframe, unless the path leaves its field.
    fn view_in(&self, frame: &'a FrameFacts) -> Option<ObjectView<'a>> {
        let nearest = self.view(self.path.nearest(frame));
        if nearest.frame.index == frame.index {
            return Some(nearest);
        }
        let centre = frame.pose.to_frame(self.path.motion_at(frame).at_time(frame.moment))?;
        let (sin, cos) = (nearest.frame.pose.rotation() - frame.pose.rotation()).sin_cos();
        let ([x, y], flux) =
            (nearest.velocity, nearest.detected.flux * f64::from(frame.gain / nearest.frame.gain));
        let usual_width = if nearest.is_extended { nearest.usual_width } else { frame.star_sigma };
        // A single streak does not show where its object was at any other time.
        (self.path.0.len() > 1 && frame.used.shape.holds(frame.used.cell(centre))).then_some(ObjectView {
            frame,
            detected: LightSource { centre, flux, width: usual_width, trail: 0.0, angle: 0.0 },
            snr: 0.0,
            usual_width,
            velocity: [cos * x - sin * y, sin * x + cos * y],
            ..nearest
        })
    }

    /// By how much the object's width, as a share, and its trail vary from point to point.
    fn scatters(&self, seen: &ObjectView) -> [f64; 2] {
        let LightSource { width, trail, .. } = self.expected_source(seen);
        let scatter = if seen.is_extended && self.coma.is_none() { EXTENDED_SCATTER } else { 0.0 };
        [WIDTH_SCATTER.max(scatter), TRAIL_SCATTER.max(scatter) * (width * width + trail.max(0.0))]
    }

    fn expected_source(&self, seen: &ObjectView) -> LightSource {
        let width = self.coma.map_or(seen.usual_width * self.widening.value.exp(), |coma| coma.width);
        let [x, y] = seen.velocity;
        let trail = (self.trailing.value * (x * x + y * y) / 12.0).max(-0.3 * width * width);
        match self.path.0.len() {
            1 => LightSource { width, ..seen.detected },
            _ => LightSource { width, trail, angle: y.atan2(x), ..seen.detected },
        }
    }

    fn expectation(&self, seen: &ObjectView) -> Expectation {
        let (source, [width, trail]) = (self.expected_source(seen), self.scatters(seen));
        let unknown_trail = match self.path.0.len() {
            1 => source.trail,
            _ => self.trailing.error * length(seen.velocity).powi(2) / 12.0,
        };
        let (along, across) = (2.0 * (source.width + source.half_length()), 2.0 * source.width);
        let errors =
            [along, across, width.hypot(self.widening.error), trail.hypot(unknown_trail), ANGLE_SCATTER];
        Expectation { source, errors }
    }

    fn start_for(&self, seen: &ObjectView) -> LightSource {
        let (expected, detected) = (self.expected_source(seen), seen.detected);
        if detected.trail == 0.0 || seen.snr < CLEAR_STREAK_SNR {
            return expected;
        }
        // A streak points either way.
        let turn = (2.0 * (detected.angle - expected.angle)).sin_cos();
        LightSource { trail: detected.trail, angle: expected.angle + 0.5 * turn.0.atan2(turn.1), ..expected }
    }

    /// Whether a point needs a template from the keyframes.
    fn has_own_template(&self, slot: usize, seen: &ObjectView) -> bool {
        let ObjectPoint { frame, detection, .. } = self.path.0[slot];
        if self.sampled.keyframes.is_empty() {
            return false;
        }
        // An object's earlier images overlap its own as a sum of Gaussians, which this integral bounds.
        let step = length(self.path.motion_at(frame).velocity) / frame.star_sigma;
        let overlap =
            (std::f64::consts::PI.sqrt() / step - 0.5).max(0.0) / frame.serial.min(self.history) as f64;
        frame.is_warm_up
            || seen.is_extended
            || overlap * f64::from(detection.snr) > MAX_HIDDEN_SIGMAS
            || self.sampled.pixels_of(frame.index).is_some_and(|pixels| pixels.stamp(&detection).is_some())
    }

    fn pixels_of(&self, slot: usize, seen: &ObjectView) -> Option<FitPixels> {
        let ObjectPoint { frame, detection, .. } = self.path.0[slot];
        let pixels = self.sampled.pixels_of(frame.index)?;
        let cutouts = pixels.cutouts(&detection);
        let cutouts = cutouts.map(|pair| (cutout_grid(frame, [detection.x, detection.y], pair), pair));
        let raw = || {
            let of_cutouts = || cutouts.map(|(grid, pair)| stamp_of_cutout(frame, grid, pair));
            self.with_template(seen, pixels.stamp(&detection).cloned().or_else(of_cutouts)?)
        };
        let whitened = |(grid, pair)| Difference::of_cutout(frame, grid, pair, &self.start_for(seen));
        self.has_own_template(slot, seen)
            .then(raw)
            .flatten()
            .or_else(|| cutouts.map(whitened).map(FitPixels::Whitened))
    }

    /// Those of each keyframe that shows the object, with its place in the list.
    fn all_keyframe_pixels(&self) -> Vec<(usize, FitPixels)> {
        let cut = |slot: usize| {
            let (seen, source) = self.in_keyframes[slot]?;
            let stamp = self.sampled.keyframes[slot].cutter().cut(seen.frame.grid_for(&source));
            Some((slot, self.with_template(&seen, stamp)?))
        };
        (0..self.in_keyframes.len()).filter_map(cut).collect()
    }

    fn with_template(&self, seen: &ObjectView, stamp: RawStamp) -> Option<FitPixels> {
        let patch =
            |(slot, _)| TemplatePatch::new(slot, &self.sampled.keyframes[slot], seen.frame, &stamp.grid);
        let patches = Vec::from_iter(self.keyframes_for(seen).into_iter().filter_map(patch));
        (!patches.is_empty()).then_some(FitPixels::Raw(stamp, patches))
    }

    /// The keyframes of a template, each with whether the object is near in it.
    fn keyframes_for(&self, seen: &ObjectView) -> Vec<(usize, bool)> {
        let is_other = |&slot: &usize| self.sampled.keyframes[slot].facts.index != seen.frame.index;
        let others = (0..self.sampled.keyframes.len()).filter(is_other);
        let mut chosen = Vec::from_iter(others.map(|slot| (slot, self.image_near(slot, seen).is_some())));
        if chosen.iter().filter(|(_, is_near)| !is_near).count() >= ENOUGH_KEYFRAMES {
            chosen.retain(|(_, is_near)| !is_near);
        }
        chosen
    }

    /// Its image in a keyframe, if the light of that reaches the sky around a view.
    fn image_near(&self, keyframe: usize, seen: &ObjectView) -> Option<(ObjectView<'a>, LightSource)> {
        self.in_keyframes[keyframe].filter(|(there, source)| {
            let own = self.expected_source(seen);
            let apart = length(between(seen.frame.to_stars(own.centre), there.frame.to_stars(source.centre)));
            apart - own.half_length() - source.half_length()
                < STAMP_WIDTHS * own.width + WING_WIDTHS * source.width
        })
    }
}

impl FitPixels {
    fn whitened_or<'a>(&'a self, made: &'a Difference) -> &'a Difference {
        if let Self::Whitened(difference) = self { difference } else { made }
    }
}
