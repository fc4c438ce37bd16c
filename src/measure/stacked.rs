//! Corrects the points that were measured on sums of difference images, whose single frames are not kept.
//!
//! An object that is too faint to be detected is not masked, so the template is a plain mean that holds its images
//! from the other frames. Their places follow from its path, so they can be taken out of the template's effect.

use std::f64::consts::SQRT_2;

use super::facts::FrameFacts;
use super::fit::Measurement;
use super::path::ObjectPath;
use super::profile::LightSource;
use super::sampled_frames::SampledFrames;
use crate::core::frame::{PointErrors, TrackPoint};
use crate::core::statistics::evenly_spaced;
use crate::stages::common::motion::{Vector, advance, between};

/// The template's effect is averaged over so many of a point's frames.
const MAX_FRAMES: usize = 8;
/// No point is taken to keep less than this share of its light.
const MIN_RESPONSE: f64 = 0.25;

/// Measures a point of a path. `history` is the length of the template, and `is_masked` tells the frames in which the
/// object was detected.
pub fn corrected(
    sampled: &SampledFrames,
    path: &ObjectPath,
    point: &TrackPoint,
    history: usize,
    is_masked: impl Fn(u64) -> bool,
) -> Option<Measurement> {
    let (middle, count) = (sampled.slot_of(point.frame)?, point.exposure.stacked.unwrap_or(1) as usize);
    let frame = &sampled.facts[middle];
    let (profile, motion, width) = (sampled.profile_at(frame), path.motion_at(frame), frame.star_sigma);
    let summed =
        Vec::from_iter(middle.saturating_sub(count / 2)..sampled.facts.len().min(middle + count.div_ceil(2)));
    // The first point's frames begin before its own.
    let first = path.0[0].frame.index.saturating_sub(count as u64 / 2);

    // What the matched filter finds of unit flux at the true place: its value, its slope and its curvature.
    let [whole, own_slope] = profile.filtered(0.0);
    let (mut lost, mut slope, mut frames): (f64, Vector, f64) = (0.0, [0.0; 2], 0.0);
    for &slot in evenly_spaced(&summed, MAX_FRAMES) {
        let (own, (others, length)) = (&sampled.facts[slot], template_frames(sampled, slot, history));
        for other in others.filter(|other| other.index >= first && !is_masked(other.index)) {
            let offset =
                between(motion.at_time(own.moment), motion.at_time(other.moment)).map(|part| part / width);
            let [value, by_square] = profile.filtered(offset[0].powi(2) + offset[1].powi(2));
            (lost, slope) = (lost + value / length, advance(slope, offset, 2.0 * by_square / length));
        }
        frames += 1.0;
    }
    let response = (whole - lost / frames).max(MIN_RESPONSE * whole);
    // The trough behind the object pushes its peak ahead, and the peak is higher than the true place.
    let bias = slope.map(|part| part / frames / (-2.0 * own_slope));
    let response = response - own_slope * (bias[0].powi(2) + bias[1].powi(2));
    let source = frame.source_of(&point.detection);
    let centre = frame.pose.to_frame(advance(frame.to_stars(source.centre), bias, -width))?;
    let (snr, flux) = (f64::from(point.detection.snr), source.flux / response);
    let variance = (SQRT_2 * width / snr).powi(2) as f32;
    let errors = PointErrors { flux: (flux / snr) as f32, covariance: [variance, 0.0, variance] };
    Some(Measurement { source: LightSource { centre, flux, ..source }, errors, end_errors: errors })
}

/// The frames of the template for the one in `slot` that are kept, and how many it had.
fn template_frames(
    sampled: &SampledFrames,
    slot: usize,
    history: usize,
) -> (impl Iterator<Item = &FrameFacts>, f64) {
    let own = &sampled.facts[slot];
    let others = if own.is_warm_up {
        // A warm-up's frames are searched against each other, but for their neighbours.
        let warm_up = sampled.facts.iter().take_while(|other| other.is_warm_up);
        Vec::from_iter(warm_up.filter(|other| other.serial.abs_diff(own.serial) > 1))
    } else {
        sampled.facts.range(slot.saturating_sub(history)..slot).collect()
    };
    let length = if own.is_warm_up { others.len() } else { history.min(own.serial as usize) };
    (others.into_iter(), length.max(1) as f64)
}
