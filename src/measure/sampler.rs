//! What is kept of each frame while its pixels are at hand, since its tracks are known only much later.

use std::f32::consts::PI;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::comparison::ComparisonStars;
use super::facts::FrameFacts;
use super::keyframes::{Keyframe, is_keyframe};
use super::profile::LightSource;
use super::sampled_frames::DetectionPixels;
use super::stamp::{Grid, RawStamp, StampCutter};
use super::stars::{StarStamps, has_star_stamps};
use crate::core::frame::{Detection, FrameOrigin, FrameRecord, RawImage, timestamp_of};
use crate::core::statistics::{evenly_spaced, quantile};
use crate::stages::common::clock::MonotonicTime;
use crate::stages::common::distortion::WarpDirection;
use crate::stages::common::moments::GaussianEllipse;
use crate::stages::common::state::{CameraMotion, FrameState, ReferenceStar};
use crate::stages::search::SearchChain;
use crate::stages::search::calibrate::MasterFrames;
use crate::stages::search::whiten::MISMATCH_MARGIN;

/// A cutout holds a point up to this significance. Beyond it, its levels are coarser than the noise.
const MAX_CUTOUT_SNR: f32 = 16.0;
/// A frame's stamps have at most this many cells in all. The most significant detections come first.
const MAX_FRAME_CELLS: usize = 1 << 17;
/// The noise's scatter is judged on so many detections.
const SCATTER_SAMPLES: usize = 16;
/// The template's error on a star is at least this share of the light.
const MIN_MISMATCH: f32 = 0.03;
/// In exposures of fewer seconds stars twinkle, so a few bright ones say no more than the many that `shift` follows.
const MIN_COMPARED_EXPOSURE: f64 = 1.0;

/// The pixels of a searched frame that measuring may need.
pub struct FrameSample {
    pub(super) facts: FrameFacts,
    pub(super) pixels: DetectionPixels,
    pub(super) stars: Option<StarStamps>,
    pub(super) keyframe: Option<Keyframe>,
}

/// A sample that still holds its whole frame, so that another thread can cut the stamps.
pub struct UncutSample {
    facts: FrameFacts,
    /// Absent if a stage has altered the pixels.
    frame: Option<(Arc<RawImage>, Option<Arc<MasterFrames>>)>,
    /// The stars to cut out, the brightest first.
    stars: Vec<LightSource>,
}

impl UncutSample {
    /// Cuts out its stars, and those detections of its `record` that their cutouts do not hold well.
    pub fn cut(self, record: &FrameRecord) -> FrameSample {
        let Self { facts, frame, stars } = self;
        let Some((image, masters)) = frame else {
            let pixels = DetectionPixels::new(record, Vec::new());
            return FrameSample { facts, pixels, stars: None, keyframe: None };
        };
        let cutter = facts.cutter(&image, masters.as_deref());
        let stamps = detection_stamps(&facts, &cutter, record.detections.as_deref().unwrap_or_default());
        FrameSample {
            facts,
            pixels: DetectionPixels::new(record, stamps),
            stars: StarStamps::cut(facts, &cutter, stars),
            keyframe: is_keyframe(facts.serial)
                .then(|| Keyframe::new(facts, &record.origin, &image, masters)),
        }
    }
}

/// Takes the samples of one sequence.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FrameSampler {
    searched: u64,
    clock: MonotonicTime,
    comparison: ComparisonStars,
}

impl FrameSampler {
    /// For a sequence whose first frames show whether their times hold.
    pub fn starting_with<'a>(warm_up: impl Iterator<Item = &'a FrameOrigin>) -> Self {
        let mut sampler = Self::default();
        warm_up.for_each(|origin| sampler.clock.observe(origin.index, timestamp_of(origin), origin.exposure));
        sampler
    }

    /// That of the next searched frame, if the plan has tracks. It refines the record's transparency and seeing if its
    /// exposure is long, or if it `has_magnitudes`, which depend on them.
    pub fn sample(
        &mut self,
        chain: &SearchChain,
        record: &mut FrameRecord,
        state: &FrameState,
        image: &Arc<RawImage>,
        reference_stars: &[ReferenceStar],
        has_magnitudes: bool,
    ) -> Option<UncutSample> {
        chain.track.as_ref().and(record.detections.as_ref())?;
        let timing = self.clock.estimate_cadence();
        let moment = self.clock.place(record.origin.index, timestamp_of(&record.origin), timing);
        let mut facts = self.facts_of(chain, record, moment, state)?;
        self.searched += 1;
        if chain.has_altered_pixels {
            return Some(UncutSample { facts, frame: None, stars: Vec::new() });
        }
        let masters = chain.masters_for(&record.origin);
        let cutter = facts.cutter(image, masters.as_deref());
        let (seen, brightest) =
            (record.conditions.as_mut()?, |facts: &FrameFacts| stars_in(facts, state, reference_stars));
        let shows_stars = seen.measured_star_sigma.is_some();
        let is_compared = has_magnitudes || record.origin.exposure >= Some(MIN_COMPARED_EXPOSURE);
        // A fixed camera's landscape shares neither the stars' cloud nor their seeing.
        if shows_stars && is_compared && state.params.reference.camera == CameraMotion::FREE {
            facts = self.comparison.corrected(facts, &cutter, brightest);
            seen.transparency = seen.transparency.and(Some(facts.gain));
            seen.measured_star_sigma = Some(facts.star_sigma as f32);
        }
        let stars = if shows_stars && has_star_stamps(facts.serial) { brightest(&facts) } else { Vec::new() };
        Some(UncutSample { facts, frame: Some((Arc::clone(image), masters)), stars })
    }

    fn facts_of(
        &self,
        chain: &SearchChain,
        record: &FrameRecord,
        moment: f64,
        state: &FrameState,
    ) -> Option<FrameFacts> {
        let (layout, seen, reference) = (record.layout?, record.conditions?, &state.params.reference);
        // Binning takes means, so each input pixel is noisier.
        let (noise, area) = (seen.noise * layout.bin as f32, layout.bin.pow(2) as f32);
        let is_point = |found: &&Detection| found.size == 0.0 && found.reach == [0.0; 2];
        let points = evenly_spaced(record.detections.as_ref()?, SCATTER_SAMPLES).filter(is_point);
        // Stars raise the noise of some detections.
        let flux_error = quantile(points.map(|found| found.flux / found.snr), 0.25).unwrap_or(f32::NAN);
        let masks_hot_pixels = chain.shift.as_ref().is_some_and(|shift| shift.config.mask_hot_pixels);
        Some(FrameFacts {
            index: record.origin.index,
            sequence: record.sequence,
            serial: self.searched,
            moment,
            row_time: record.origin.row_time,
            is_warm_up: state.params.warm_up >= 0,
            pose: record.pose?,
            used: Grid {
                corner: layout.corner.map(|part| part as i32),
                bin: layout.bin,
                shape: layout.shape,
            },
            star_sigma: seen.star_sigma.into(),
            gain: state.transparency,
            noise,
            photon: state.photon * seen.noise * area,
            mismatch: (MISMATCH_MARGIN * state.mismatch).max(MIN_MISMATCH),
            scatter: flux_error / (2.0 * PI.sqrt() * seen.star_sigma * noise),
            saturation: reference.saturation,
            falloff: masks_hot_pixels.then_some(reference.falloff),
        })
    }
}

fn detection_stamps(
    facts: &FrameFacts,
    cutter: &StampCutter,
    detections: &[Detection],
) -> Vec<(Detection, RawStamp)> {
    let needs_stamp =
        |found: &&Detection| found.snr > MAX_CUTOUT_SNR || found.size > 0.0 || found.reach != [0.0; 2];
    let mut wanted = Vec::from_iter(detections.iter().filter(needs_stamp));
    wanted.sort_by(|a, b| b.snr.total_cmp(&a.snr));
    let mut room = MAX_FRAME_CELLS;
    let cut = |found: &Detection| {
        let grid = facts.grid_for(&facts.source_of(found));
        room = room.checked_sub(grid.shape.pixels())?;
        Some((*found, cutter.cut(grid)))
    };
    wanted.into_iter().filter_map(cut).collect()
}

/// The reference stars as this frame should show them, the brightest first.
fn stars_in(facts: &FrameFacts, state: &FrameState, stars: &[ReferenceStar]) -> Vec<LightSource> {
    let (reference, used) = (&state.params.reference, facts.used);
    let shape = GaussianEllipse { centre: [0.0; 2], covariance: reference.psf.covariance };
    let ([long, short], [cos, sin]) = (shape.variances(), shape.direction());
    let mut stars = Vec::from_iter(stars);
    stars.sort_by(|a, b| a.variance.total_cmp(&b.variance));
    let source = |star: &ReferenceStar| {
        let shifted = [0, 1].map(|axis| star.centre[axis] + (state.pose[axis] - reference.pose[axis]) as f32);
        let place = state.distortion.source(used.shape, WarpDirection::Undistort, shifted);
        LightSource {
            centre: used.position(place.map(f64::from)),
            flux: 0.0,
            width: facts.star_sigma,
            trail: f64::from(long - short) * used.bin.pow(2) as f64,
            angle: sin.atan2(cos).into(),
        }
    };
    stars.into_iter().map(source).collect()
}
