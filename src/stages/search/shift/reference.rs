//! The host's part of `shift`: it keeps the reference frame, and recovers when registration halts the stages.

use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use self::RegistrationMode::{HeldStill, Starless, Stars, StarsOnly, Texture, Unset};
use super::Config;
use super::cross_correlation::CorrelationImage;
use super::star_selection::{self, SelectedStar, are_stars};
use crate::core::frame::{Pose, Shape};
use crate::core::statistics::{quantile, sampled};
use crate::stages::common::image_view::{ImageView, median};
use crate::stages::common::state::{FrameState, ReferenceFrameStats, ReferenceStar};

/// A lone star may be the moving object itself, so frames are not registered on it.
const MIN_STARS: usize = 2;
/// Fewer than this may be moving objects too, and are dropped as soon as they disagree.
const DOUBTFUL_STARS: usize = 4;
/// This many stars are a star field beyond doubt.
const STAR_FIELD_STARS: usize = 8;
/// A sequence starts after this many frames in a row with another texture, or with stars under another sky.
const LASTING_FRAMES: u32 = 10;
/// The PSF sigma that is assumed for a field without stars, in pixels.
const DEFAULT_STAR_SIGMA: f32 = 1.4;
/// This many pixels with the same highest value show where the sensor clips.
const MIN_CLIPPED_PIXELS: usize = 6;

/// What the engine should do with a frame whose registration halted the stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryAction {
    /// Run it again with the current reference, which may have changed.
    Retry,
    /// The same, after resampling the history onto it, since it was distorted and is now the reference.
    Rebase,
    /// Skip it, with the status `blind`.
    Blind,
    /// It shows another field: start a sequence with it.
    NewField,
}

/// What the pixels that reach `shift` can hold, in input units.
#[derive(Clone, Copy, Debug)]
pub struct PixelValueRange {
    /// The step between neighbouring values; 0 for floats.
    pub step: f32,
    /// The largest value that the file's type is sure not to clip.
    pub largest: f32,
}

/// What the frames of a sequence are registered on.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum RegistrationMode {
    /// No frame has been fit for a reference yet.
    #[default]
    #[serde(rename = "Awaited")]
    Unset,
    /// A star field.
    Stars,
    /// Any other patches. They may yet prove to be moving objects or noise.
    Texture,
    /// Nothing so far, so the field is taken to hold still.
    #[serde(rename = "Adrift")]
    Starless,
    /// The same, after the patches proved to be moving objects or noise. Only a star field is accepted now.
    #[serde(rename = "Wary")]
    StarsOnly,
    /// Nothing, since the field is known to hold still.
    #[serde(rename = "Held")]
    HeldStill,
}

/// Why a frame could not be registered.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum RegistrationFailure {
    /// It is much dimmer or noisier than those before it.
    #[serde(rename = "Blinded")]
    Clouded,
    /// It shows nothing.
    Featureless,
    /// It shows an unknown texture.
    #[serde(rename = "Strange")]
    UnknownTexture,
}

/// Keeps a sequence's reference frame and stars, replaces them, and classifies frames that fail to register.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ReferenceManager {
    config: Config,
    reference: ReferenceFrameStats,
    /// The reference frame's own pose, once that is more than a shift.
    #[serde(rename = "base")]
    base_pose: Option<Pose>,
    /// The index of the frame that the reference was last taken from, or looked for in.
    taken_at: u64,
    #[serde(with = "crate::core::packed", rename = "anchors")]
    reference_stars: Vec<ReferenceStar>,
    #[serde(rename = "lock")]
    mode: RegistrationMode,
    /// The reference frame, for finding jumps. There is none without reference stars.
    #[serde(rename = "thumbnail")]
    binned: Option<CorrelationImage>,
    /// The latest failure, and how many frames in a row have had it. Missing frames don't reset the count.
    #[serde(rename = "spell")]
    failures: Option<(RegistrationFailure, u32)>,
}

impl ReferenceManager {
    /// Starts without a reference, so the first frame halts the stages to provide one.
    pub fn new(config: &Config) -> Self {
        let reference =
            ReferenceFrameStats { transparency: 1.0, saturation: f32::INFINITY, ..Default::default() };
        Self { config: config.clone(), reference, ..Self::default() }
    }

    /// The reference as the frame with this index sees it.
    pub fn reference(&self, index: u64) -> ReferenceFrameStats {
        let age = if self.mode == HeldStill { 0 } else { index.saturating_sub(self.taken_at) };
        ReferenceFrameStats { age: u32::try_from(age).unwrap_or(u32::MAX), ..self.reference }
    }

    /// The pose of a frame that was registered on the current reference.
    pub fn pose(&self, shape: Shape, state: &FrameState) -> Pose {
        let ([dx, dy], [base_dx, base_dy]) = (state.pose, self.reference.pose);
        if self.base_pose.is_none() && state.distortion.degree == 0 {
            return Pose::shifted(dx, dy);
        }
        let base_pose = self.base_pose.unwrap_or(Pose::shifted(base_dx, base_dy));
        Pose::fitted(shape, |[x, y]| {
            let [extra_x, extra_y] = state.distortion.at(shape, [x as f32, y as f32]).map(f64::from);
            base_pose.to_stars(x - (dx - base_dx) - extra_x, y - (dy - base_dy) - extra_y)
        })
    }

    /// The stars on which frames are registered.
    pub fn reference_stars(&self) -> &[ReferenceStar] {
        &self.reference_stars
    }

    /// Whether there is nothing to register on, as under cloud.
    pub fn is_starless(&self) -> bool {
        matches!(self.mode, Starless | StarsOnly)
    }

    /// Notes that a frame was registered.
    pub fn clear_failures(&mut self) {
        self.failures = None;
    }

    /// Notes that a frame was not registered, and returns how many in a row have failed in this way.
    fn count_failure(&mut self, failure: RegistrationFailure) -> u32 {
        let before = self.failures.filter(|&(last, _)| last == failure).map_or(0, |(_, count)| count);
        self.failures.insert((failure, before.saturating_add(1))).1
    }

    /// Poses worth trying for a frame whose stars were not where they were expected.
    pub fn candidate_poses(&self, image: ImageView, state: &FrameState) -> Vec<[f64; 2]> {
        let Some(binned) = &self.binned else { return Vec::new() };
        let [dx, dy] = self.reference.pose;
        let shifts = binned.shifts_to(&CorrelationImage::new(image, state.sky, state.noise));
        shifts.into_iter().map(|[x, y]| [dx + x, dy + y]).collect()
    }

    /// Decides on a frame in which the reference stars were found at no pose.
    pub fn on_lost(&mut self, image: ImageView, state: &FrameState, index: u64) -> RecoveryAction {
        let selected = self.select(image, state);
        if selected.len() < MIN_STARS {
            self.count_failure(RegistrationFailure::Featureless);
            return RecoveryAction::Blind;
        }
        let never_found = self.reference(index).age <= 1 && self.mode != Stars;
        if (never_found || self.reference_stars.len() < DOUBTFUL_STARS) && !is_star_field(&selected) {
            self.taken_at = index;
            return self.set_reference(StarsOnly, Vec::new(), image, state);
        }
        let has_stars = is_star_field(&selected) && 3 * selected.len() >= self.reference_stars.len();
        let is_new = has_stars || self.count_failure(RegistrationFailure::UnknownTexture) >= LASTING_FRAMES;
        if is_new { RecoveryAction::NewField } else { RecoveryAction::Blind }
    }

    /// Decides on a frame that is much dimmer or noisier than those before it. It starts a new sequence if it
    /// shows stars all the same, and either the change has lasted or the earlier frames showed none.
    pub fn on_clouded(&mut self, image: ImageView, state: &FrameState) -> RecoveryAction {
        let is_lasting = self.count_failure(RegistrationFailure::Clouded).is_multiple_of(LASTING_FRAMES);
        let is_new = (is_lasting || self.is_starless()) && is_star_field(&self.select(image, state));
        if is_new { RecoveryAction::NewField } else { RecoveryAction::Blind }
    }

    /// Takes a registered frame as the new reference, if it has enough stars or texture.
    pub fn on_stale(
        &mut self,
        image: ImageView,
        state: &FrameState,
        range: PixelValueRange,
        index: u64,
    ) -> RecoveryAction {
        if !self.is_starless() && !self.measure_range(image, state, range) {
            return RecoveryAction::Blind;
        }
        self.taken_at = index;
        let selected = self.select(image, state);
        let (has_stars, has_enough) = (is_star_field(&selected), selected.len() >= MIN_STARS);
        let (mode, selected) = match self.mode {
            Unset if self.config.hold_still => (HeldStill, if has_enough { selected } else { Vec::new() }),
            // The history holds no stars, so no template could subtract these.
            Starless | StarsOnly if has_stars => return RecoveryAction::NewField,
            StarsOnly | HeldStill => return RecoveryAction::Retry,
            _ if has_stars => (Stars, selected),
            _ if has_enough => (Texture, selected),
            Unset => (Starless, Vec::new()),
            _ => return RecoveryAction::Retry,
        };
        self.set_reference(mode, selected, image, state)
    }

    /// Measures where the sensor clips and, on the first reference, the history's fixed-point unit. Returns
    /// false for a uniform frame, which can't be the first reference.
    fn measure_range(&mut self, image: ImageView, state: &FrameState, range: PixelValueRange) -> bool {
        let (bottom, top) =
            image.pixels.iter().fold((f32::MAX, f32::MIN), |(low, high), &v| (low.min(v), high.max(v)));
        if self.mode == Unset {
            if top <= bottom {
                return false;
            }
            self.reference.quantum =
                quantum(range.step, state.noise, (top - bottom).min(plausible_range(image, state)));
            self.reference.star_sigma = DEFAULT_STAR_SIGMA;
        }
        // A 16-bit file may clip at 4095, so the pixels are trusted before the type.
        let is_clipped = image.pixels.iter().filter(|&&pixel| pixel == top).count() >= MIN_CLIPPED_PIXELS;
        if is_clipped && top > state.sky + 20.0 * state.noise {
            self.reference.saturation = top;
        } else if top > self.reference.saturation || self.reference.saturation.is_infinite() {
            self.reference.saturation = range.largest;
        }
        true
    }

    fn select(&self, image: ImageView, state: &FrameState) -> Vec<SelectedStar> {
        star_selection::select(image, state, self.reference.saturation, self.config.anchors as usize)
    }

    /// Makes this frame the reference, with these stars.
    fn set_reference(
        &mut self,
        mode: RegistrationMode,
        mut selected: Vec<SelectedStar>,
        image: ImageView,
        state: &FrameState,
    ) -> RecoveryAction {
        if are_stars(&selected) {
            self.reference.star_sigma = median(selected.iter().filter_map(|star| star.star_sigma));
        }
        self.mode = mode;
        if !self.reference_stars.is_empty() && state.transparency > 0.0 {
            self.reference.transparency = state.transparency;
        }
        if mode == HeldStill {
            selected.clear();
        }
        if self.base_pose.is_some() || state.distortion.degree > 0 {
            self.base_pose = Some(self.pose(image.shape, state).limit_stretch(image.shape));
        }
        self.reference_stars = selected.into_iter().map(|star| star.reference).collect();
        self.reference.reference_stars = self.reference_stars.len() as u32;
        self.reference.pose = state.pose;
        if self.reference_stars.is_empty() {
            if self.is_starless() {
                warn!("there is nothing to lock on, so the field is taken to hold still");
            }
            self.binned = None;
        } else {
            debug!(
                anchors = self.reference_stars.len(),
                star_sigma = self.reference.star_sigma,
                "new reference"
            );
            self.binned = Some(CorrelationImage::new(image, state.sky, state.noise));
        }
        if state.distortion.degree > 0 { RecoveryAction::Rebase } else { RecoveryAction::Retry }
    }
}

fn is_star_field(selected: &[SelectedStar]) -> bool {
    selected.len() >= STAR_FIELD_STARS && are_stars(selected)
}

/// An upper bound on the brightest star, in input units, that one corrupt pixel does not move.
fn plausible_range(image: ImageView, state: &FrameState) -> f32 {
    let deviations = sampled(image.pixels.iter(), 100_000).map(|pixel| (pixel - state.sky).abs());
    // In a small image the brightest thousandth is a single pixel.
    let share = 0.999 - 2.0 / image.pixels.len() as f64;
    match quantile(deviations, share) {
        Some(bright) if bright > 0.0 => (64.0 * bright).max(1e5 * state.noise),
        _ => f32::INFINITY,
    }
}

/// A fixed-point unit far below the noise, with which the history's 24 bits still span the brightest star.
fn quantum(step: f32, noise: f32, range: f32) -> f32 {
    let fine = if step > 0.0 { step / 64.0 } else { noise / 256.0 };
    fine.max(range / (1 << 22) as f32).clamp(f32::MIN_POSITIVE, 1e30)
}
