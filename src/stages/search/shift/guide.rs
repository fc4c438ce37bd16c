//! The host's half of `shift`: keeps the reference, and decides what to do when the line halts.

use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use super::Config;
use super::anchors::{self, SelectedStar, are_stars};
use super::correlate::Thumbnail;
use crate::core::frame::{Pose, Shape};
use crate::core::statistics::{quantile, sampled};
use crate::stages::common::image_view::{ImageView, median};
use crate::stages::common::state::{FrameState, ReferenceFrameStats, ReferenceStar};

/// A lone anchor may be the mover itself, and is not followed.
const LEAST_ANCHORS: usize = 2;
/// Fewer than this may be too, and are dropped as soon as they disagree.
const DOUBTFUL_ANCHORS: usize = 4;
/// This many are a field beyond doubt.
const SURE_ANCHORS: usize = 8;
/// Frames in a row that must show some other texture, or stars under another sky, to start a sequence.
const PATIENCE: u32 = 10;
/// The star sigma of a field without stars, in pixels.
const DEFAULT_STAR_SIGMA: f32 = 1.4;
/// The fewest pixels at the very same top value that show where the sensor clips.
const PLATEAU: usize = 6;

/// What the engine should do with a frame that halted the line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryAction {
    /// Run it again with the guide's reference and anchors, which may have changed.
    Retry,
    /// The same, after moving the history onto it: it was bent, and is now the reference.
    Rebase,
    /// Give it up.
    Blind,
    /// It shows another field: start a sequence with it.
    NewField,
}

/// What the pixels that reach `shift` can hold, in input units.
#[derive(Clone, Copy, Debug)]
pub struct PixelRange {
    /// Between neighbouring values; 0 for floats.
    pub step: f32,
    /// The most that is sure not to be clipped by the file's type.
    pub largest: f32,
}

/// What the frames are placed by.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum RegistrationMode {
    /// No frame has been fit for a reference yet.
    Awaited,
    /// Stars, and enough to be sure of it.
    Stars,
    /// Any other anchors. They may yet prove to be movers or noise.
    Texture,
    /// Nothing so far, so the field is taken to hold still.
    Adrift,
    /// The same, after anchors proved to be movers or noise. Only a star field will do now.
    Wary,
    /// Nothing, since the field is known to hold still.
    Held,
}

/// Why a frame was not placed.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum RegistrationFailure {
    /// It is much dimmer or noisier than those before it.
    Blinded,
    /// It shows nothing.
    Featureless,
    /// It shows an unknown texture.
    Strange,
}

/// The reference of one sequence.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReferenceManager {
    config: Config,
    reference: ReferenceFrameStats,
    /// The reference frame's own pose, once that is more than a shift.
    base: Option<Pose>,
    /// The index of the frame that the reference was last taken from, or looked for in.
    taken_at: u64,
    #[serde(with = "crate::core::packed")]
    #[serde(rename = "anchors")]
    reference_stars: Vec<ReferenceStar>,
    lock: RegistrationMode,
    thumbnail: Option<Thumbnail>,
    /// The latest frames' trouble, and how many in a row have had it. Frames that never arrive break no spell.
    spell: Option<(RegistrationFailure, u32)>,
}

impl ReferenceManager {
    /// A guide with no reference yet. The first frame halts the line to give it one.
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            base: None,
            reference: ReferenceFrameStats {
                transparency: 1.0,
                saturation: f32::INFINITY,
                ..ReferenceFrameStats::default()
            },
            taken_at: 0,
            reference_stars: Vec::new(),
            lock: RegistrationMode::Awaited,
            thumbnail: None,
            spell: None,
        }
    }

    /// The reference as the frame with this index sees it.
    pub fn reference(&self, index: u64) -> ReferenceFrameStats {
        let age = if self.lock == RegistrationMode::Held { 0 } else { index.saturating_sub(self.taken_at) };
        ReferenceFrameStats { age: u32::try_from(age).unwrap_or(u32::MAX), ..self.reference }
    }

    /// The pose of a frame that was placed against the current reference.
    pub fn pose(&self, shape: Shape, state: &FrameState) -> Pose {
        let ([dx, dy], [base_dx, base_dy]) = (state.pose, self.reference.pose);
        if self.base.is_none() && state.distortion.degree == 0 {
            return Pose::shifted(dx, dy);
        }
        let base = self.base.unwrap_or(Pose::shifted(base_dx, base_dy));
        Pose::fitted(shape, |[x, y]| {
            let [bent_x, bent_y] = state.distortion.at(shape, [x as f32, y as f32]).map(f64::from);
            base.to_stars(x - (dx - base_dx) - bent_x, y - (dy - base_dy) - bent_y)
        })
    }

    /// The patches to follow.
    pub fn reference_stars(&self) -> &[ReferenceStar] {
        &self.reference_stars
    }

    /// Whether there is nothing to lock on, as under cloud.
    pub fn is_adrift(&self) -> bool {
        matches!(self.lock, RegistrationMode::Adrift | RegistrationMode::Wary)
    }

    /// Notes that a frame was placed.
    pub fn end_spell(&mut self) {
        self.spell = None;
    }

    /// Notes that a frame was not, and returns how many in a row have had this trouble.
    fn extend_spell(&mut self, trouble: RegistrationFailure) -> u32 {
        let before = self.spell.filter(|spell| spell.0 == trouble).map_or(0, |spell| spell.1);
        self.spell.insert((trouble, before.saturating_add(1))).1
    }

    /// Poses worth trying for a frame whose anchors were not where they were expected.
    pub fn search(&self, image: ImageView, state: &FrameState) -> Vec<[f64; 2]> {
        let Some(thumbnail) = &self.thumbnail else { return Vec::new() };
        let [dx, dy] = self.reference.pose;
        let shifts = thumbnail.shifts_to(&Thumbnail::new(image, state.sky, state.noise));
        shifts.into_iter().map(|[x, y]| [dx + x, dy + y]).collect()
    }

    /// Judges a frame in which the field was found nowhere.
    pub fn give_up(&mut self, image: ImageView, state: &FrameState, index: u64) -> RecoveryAction {
        let choices = self.choose(image, state);
        if choices.len() < LEAST_ANCHORS {
            self.extend_spell(RegistrationFailure::Featureless);
            return RecoveryAction::Blind;
        }
        let never_found = self.reference(index).age <= 1 && self.lock != RegistrationMode::Stars;
        if (never_found || self.reference_stars.len() < DOUBTFUL_ANCHORS) && !is_star_field(&choices) {
            self.taken_at = index;
            return self.adopt(RegistrationMode::Wary, Vec::new(), image, state);
        }
        let starry = is_star_field(&choices) && 3 * choices.len() >= self.reference_stars.len();
        if starry || self.extend_spell(RegistrationFailure::Strange) >= PATIENCE {
            RecoveryAction::NewField
        } else {
            RecoveryAction::Blind
        }
    }

    /// Judges a frame that is much dimmer or noisier than those before it. If it shows stars all the
    /// same, and the change has lasted or those frames showed none, it is they that don't belong.
    pub fn reconsider(&mut self, image: ImageView, state: &FrameState) -> RecoveryAction {
        let lasting = self.extend_spell(RegistrationFailure::Blinded).is_multiple_of(PATIENCE);
        if (lasting || self.is_adrift()) && is_star_field(&self.choose(image, state)) {
            RecoveryAction::NewField
        } else {
            RecoveryAction::Blind
        }
    }

    /// Takes a placed frame as the new reference, if it has anchors to offer.
    pub fn renew(
        &mut self,
        image: ImageView,
        state: &FrameState,
        range: PixelRange,
        index: u64,
    ) -> RecoveryAction {
        if !self.is_adrift() && !self.learn_range(image, state, range) {
            return RecoveryAction::Blind;
        }
        self.taken_at = index;
        let choices = self.choose(image, state);
        let (starry, enough) = (is_star_field(&choices), choices.len() >= LEAST_ANCHORS);
        match self.lock {
            RegistrationMode::Awaited if self.config.hold_still => {
                self.adopt(RegistrationMode::Held, if enough { choices } else { Vec::new() }, image, state)
            }
            // The history holds no stars, and could not explain these.
            RegistrationMode::Adrift | RegistrationMode::Wary if starry => RecoveryAction::NewField,
            RegistrationMode::Wary | RegistrationMode::Held => RecoveryAction::Retry,
            _ if starry => self.adopt(RegistrationMode::Stars, choices, image, state),
            _ if enough => self.adopt(RegistrationMode::Texture, choices, image, state),
            RegistrationMode::Awaited => self.adopt(RegistrationMode::Adrift, Vec::new(), image, state),
            _ => RecoveryAction::Retry,
        }
    }

    /// Learns where the sensor clips and, from a first reference, the history's unit. A flat frame can't be that.
    fn learn_range(&mut self, image: ImageView, state: &FrameState, range: PixelRange) -> bool {
        let (bottom, top) =
            image.pixels.iter().fold((f32::MAX, f32::MIN), |(low, high), &v| (low.min(v), high.max(v)));
        if self.lock == RegistrationMode::Awaited {
            if top <= bottom {
                return false;
            }
            self.reference.quantum =
                quantum(range.step, state.noise, (top - bottom).min(plausible_range(image, state)));
            self.reference.star_sigma = DEFAULT_STAR_SIGMA;
        }
        self.learn_saturation(image, state, range, top);
        true
    }

    fn choose(&self, image: ImageView, state: &FrameState) -> Vec<SelectedStar> {
        anchors::choose(
            image,
            state.sky,
            state.noise,
            self.reference.saturation,
            self.config.anchors as usize,
        )
    }

    fn adopt(
        &mut self,
        lock: RegistrationMode,
        mut choices: Vec<SelectedStar>,
        image: ImageView,
        state: &FrameState,
    ) -> RecoveryAction {
        if are_stars(&choices) {
            self.reference.star_sigma = median(choices.iter().filter_map(|choice| choice.star_sigma));
        }
        self.lock = lock;
        if !self.reference_stars.is_empty() && state.transparency > 0.0 {
            self.reference.transparency = state.transparency;
        }
        if lock == RegistrationMode::Held {
            choices.clear();
        }
        if self.base.is_some() || state.distortion.degree > 0 {
            self.base = Some(self.pose(image.shape, state).tamed(image.shape));
        }
        self.reference_stars = choices.into_iter().map(|choice| choice.reference_star).collect();
        self.reference.reference_stars = self.reference_stars.len() as u32;
        self.reference.pose = state.pose;
        if self.reference_stars.is_empty() {
            if self.is_adrift() {
                warn!("there is nothing to lock on, so the field is taken to hold still");
            }
            self.thumbnail = None;
        } else {
            debug!(
                reference_stars = self.reference_stars.len(),
                star_sigma = self.reference.star_sigma,
                "new reference"
            );
            self.thumbnail = Some(Thumbnail::new(image, state.sky, state.noise));
        }
        if state.distortion.degree > 0 { RecoveryAction::Rebase } else { RecoveryAction::Retry }
    }

    /// A 16-bit file may clip at 4095, so the pixels are trusted before the type.
    fn learn_saturation(&mut self, image: ImageView, state: &FrameState, range: PixelRange, top: f32) {
        let flat_topped = image.pixels.iter().filter(|&&pixel| pixel == top).count() >= PLATEAU;
        if flat_topped && top > state.sky + 20.0 * state.noise {
            self.reference.saturation = top;
        } else if top > self.reference.saturation || self.reference.saturation.is_infinite() {
            self.reference.saturation = range.largest;
        }
    }
}

fn is_star_field(choices: &[SelectedStar]) -> bool {
    choices.len() >= SURE_ANCHORS && are_stars(choices)
}

/// A bound on the brightest star that one wild pixel does not move.
fn plausible_range(image: ImageView, state: &FrameState) -> f32 {
    let deviations = sampled(image.pixels.iter(), 100_000).map(|pixel| (pixel - state.sky).abs());
    // In a small image the brightest thousandth is a single pixel.
    let share = 0.999 - 2.0 / image.pixels.len() as f64;
    match quantile(deviations, share) {
        Some(bright) if bright > 0.0 => (64.0 * bright).max(1e5 * state.noise),
        _ => f32::INFINITY,
    }
}

/// A unit far below the noise, of which the history's 24 bits still span the brightest star.
fn quantum(step: f32, noise: f32, range: f32) -> f32 {
    let fine = if step > 0.0 { step / 64.0 } else { noise / 256.0 };
    fine.max(range / (1 << 22) as f32).clamp(f32::MIN_POSITIVE, 1e30)
}
