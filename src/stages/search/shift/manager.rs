//! The host's part of `shift`: it chooses what frames are registered on, and takes each new reference.
//! [`recovery`](super::recovery) has what it does about frames that fail.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use self::RegistrationMode::{Starless, Stars, StarsOnly, Texture, Unset};
use super::banding::has_offsets;
use super::config::Config;
use super::cross_correlation::CorrelationImage;
use super::pixel_range::clipped_noise;
use super::recovery::{BlindReason, HaltedFrame, RecoveryAction};
use super::reference::{Landmarks, PoseHint, ReferenceFrame};
use super::sparse_field::SparseField;
use super::spots::Spot;
use super::star_field::{STAR_FIELD_STARS, StarField, is_among, is_scattered, positions};
use super::star_selection::StarSelector;
use super::texture::{pixel_noise, strong_patches};
use crate::core::frame::{Pose, Shape};
use crate::core::statistics::quantile;
use crate::stages::common::distortion::Distortion;
use crate::stages::common::motion::{Vector, between, length};
use crate::stages::common::psf::MeasuredPsf;
use crate::stages::common::state::{CameraMotion, FrameState, ReferenceFrameStats, ReferenceStar};

/// A lone star may be the moving object itself, so frames are not registered on it.
pub(super) const MIN_STARS: usize = 2;
/// Fewer than this may be moving objects too, and are dropped as soon as they disagree.
pub(super) const DOUBTFUL_STARS: usize = 4;
/// A reference star's peak is this many times the noise of the despiked frame.
const MIN_SIGNIFICANCE: f32 = 10.0;
/// No spike in its patch is higher than this share of it.
const MAX_SPIKE_SHARE: f32 = 0.3;
/// Whatever has moved this many pixels is not fixed to the sensor.
pub(super) const MOVED_PIXELS: f64 = 1.0;
/// A reference of a few stars is replaced once the field has moved by this share of the frame, before they leave it.
const RENEWAL_SHARE: f64 = 0.125;
/// Stars that have brightened by less than this factor can't account for many new ones.
const CLEARING_GAIN: f32 = 1.5;
/// The most frames from one look for stars to the next, while there are none or they are in doubt.
const LOOK_INTERVAL: u32 = 32;
/// A fixed camera's first reference lasts this many frames, each next one that many times as long, and none
/// longer than the last figure.
const FIRST_LIFETIME: u32 = 4;
const MAX_LIFETIME: u32 = 256;
/// The history absorbs a drift that takes this many frames to be noticed.
const SLOW_DRIFT_FRAMES: u32 = 64;
/// It goes on following them while they move by this many pixels from one frame to the next.
const SHAKING_STEP: f32 = 0.25;

/// What the frames of a sequence are registered on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum RegistrationMode {
    /// No frame has been fit for a reference yet.
    #[default]
    Unset,
    Stars,
    /// Any other patches.
    Texture,
    /// No patches so far, so the field holds still unless its spots agree on a shift.
    Starless,
    /// The same, after the patches proved to be moving objects or noise. Only a star field is accepted now.
    StarsOnly,
}

/// Keeps a sequence's reference frame, replaces it, and decides on the frames that halt the stages.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ReferenceManager {
    pub(super) config: Config,
    pub(super) reference: ReferenceFrame,
    pub(super) mode: RegistrationMode,
    /// The reference frame's spots or, in a starless sky, those of the last frame in which one had moved.
    #[serde(with = "crate::core::packed")]
    pub(super) spots: Vec<Spot>,
    /// The index of that frame.
    pub(super) moved_at: Option<u64>,
    /// What the frames are placed by while stars are waited for.
    #[serde(default)]
    pub(super) sparse: SparseField,
    /// Where a fixed camera sees lights that stay while the stars move on.
    pub(super) lights: Vec<Vector>,
    /// How many reference stars the reference frame has, even if they are not followed.
    star_count: u32,
    /// Why the latest frames were blind, and how many in a row. Missing frames don't reset the count.
    pub(super) failures: Option<(BlindReason, u32)>,
    /// That of the latest frame that was registered.
    pub(super) exposure: Option<f64>,
    /// The reference frame's [`clipped_noise`].
    noise_floor: f32,
    has_warned: bool,
}

impl ReferenceManager {
    /// Starts without a reference.
    pub fn new(config: &Config) -> Self {
        let mut manager = Self { config: config.clone(), ..Self::default() };
        if config.is_fixed() {
            manager.reference.stats.camera = CameraMotion::STILL;
        }
        manager
    }

    /// The reference as the frame with this index sees it.
    pub fn reference(&self, index: u64) -> ReferenceFrameStats {
        ReferenceFrameStats { age: self.reference.age(index), ..self.reference.stats }
    }

    /// The least noise that frames are taken to have, in input units.
    pub fn noise_floor(&self) -> f32 {
        self.noise_floor
    }

    /// The stars on which frames are registered.
    pub fn reference_stars(&self) -> &[ReferenceStar] {
        &self.reference.stars
    }

    /// The pose of a frame that was registered on the current reference.
    pub fn pose(&self, shape: Shape, state: &FrameState) -> Pose {
        self.reference.pose(shape, state)
    }

    /// The hint with which a frame that has this pose is registered again.
    pub fn hint_for(&self, shape: Shape, pose: Pose) -> PoseHint {
        self.reference.hint_for(shape, pose)
    }

    /// How many reference stars a frame showed.
    pub fn stars_in(&self, state: &FrameState) -> u32 {
        match self.mode {
            Stars if self.config.hold_still => self.star_count,
            Stars => state.matched_stars,
            _ => 0,
        }
    }

    /// Whether stars are waited for, as under cloud. A fixed camera needs none.
    pub fn awaits_stars(&self) -> bool {
        matches!(self.mode, Starless | StarsOnly) && !self.config.is_fixed()
    }

    /// Whether the field would be recognised after a pause.
    pub fn knows_field(&self) -> bool {
        self.mode == Stars && !self.config.is_fixed()
    }

    /// Measures how sharp the stars are, before any pixel is taken to be hot, and returns their falloff.
    pub fn measure_sharpness(&mut self, frame: HaltedFrame) -> Result<f32> {
        let (HaltedFrame { image, state, range, .. }, mut stats) = (frame, self.reference.stats);
        if range.measure(image, state, &mut stats) {
            let falloff = StarField::of_spread_stars(image, state, stats.saturation)?.falloff();
            self.reference.stats.falloff = falloff.unwrap_or(stats.falloff);
        }
        self.noise_floor = clipped_noise(image);
        Ok(self.reference.stats.falloff)
    }

    /// Decides on a registered frame whose reference is out of date, or has reached its lifetime.
    pub(super) fn on_stale(&mut self, frame: HaltedFrame) -> Result<RecoveryAction> {
        let HaltedFrame { image, state, range, .. } = frame;
        if self.config.is_fixed() {
            return self.on_fixed_camera_stale(frame);
        }
        if !self.awaits_stars() && !range.measure(image, state, &mut self.reference.stats) {
            return Ok(RecoveryAction::Blind(BlindReason::Uniform));
        }
        let field = self.find_stars(frame)?;
        let stars = self.select_stars(frame, &field);
        let is_star_field = stars.len() >= STAR_FIELD_STARS;
        let is_review = !self.reference.stars.is_empty() && self.has_expired(state);
        let has_cleared = state.measured_transparency > CLEARING_GAIN * self.reference.stats.transparency;
        let has_new_stars = self.mode == Texture || stars.len() >= 3 * self.reference.stars.len();
        // The history holds none of these stars, so no template could subtract them.
        // Few of the first may have clean patches, since hot pixels are masked sparingly until stars are known.
        let have_come_out = self.have_stars_come_out(&field);
        let moved = length(between(self.reference.stats.pose, state.pose));
        let is_in_doubt = is_review && (self.mode == Texture || moved <= MOVED_PIXELS);
        if have_come_out || (is_star_field && is_in_doubt && has_new_stars && !has_cleared) {
            return Ok(RecoveryAction::NewField);
        }
        let has_left = moved > RENEWAL_SHARE * image.shape.width.min(image.shape.height) as f64;
        if is_review && !has_left && !(is_star_field && has_cleared) {
            return Ok(self.postpone_review(state));
        }
        Ok(self.choose_reference(frame, field, stars))
    }

    /// Takes the best patches that a frame has, if any. Spots that are followed give way only to a star field.
    fn choose_reference(
        &mut self,
        frame: HaltedFrame,
        field: StarField,
        stars: Vec<ReferenceStar>,
    ) -> RecoveryAction {
        let mut state = *frame.state;
        if self.mode == Unset || self.awaits_stars() {
            self.follow_spots(&state, &field);
            state.pose = self.sparse.expected_pose(state.params.index);
        }
        let (frame, state) = (HaltedFrame { state: &state, ..frame }, &state);
        let is_followed = self.followed_spots() > 0;
        let may_be_texture =
            stars.len() < DOUBTFUL_STARS && !is_followed && !matches!(self.mode, Stars | StarsOnly);
        let texture = if may_be_texture { self.select_texture(frame, &field) } else { Vec::new() };
        match self.mode {
            _ if texture.len() > 2 * stars.len() + MIN_STARS => {
                self.set_reference(Texture, texture, frame, field)
            }
            _ if is_followed && stars.len() >= STAR_FIELD_STARS => {
                self.set_reference(Stars, stars, frame, field)
            }
            Unset | Stars | Texture | Starless if stars.len() >= MIN_STARS && !is_followed => {
                self.set_reference(Stars, stars, frame, field)
            }
            Unset => self.without_stars(Starless, frame, field),
            Starless | StarsOnly => self.without_stars(self.mode, frame, field),
            Stars | Texture => {
                self.reference.taken_at = state.params.index;
                RecoveryAction::Retry(PoseHint::known(state))
            }
        }
    }

    /// A few spots or a texture may be the sensor's own, under cloud, so the host keeps looking for stars. It needs no
    /// further look at a texture that has moved.
    fn postpone_review(&mut self, state: &FrameState) -> RecoveryAction {
        let (age, stats) = (self.reference.age(state.params.index), &mut self.reference.stats);
        let has_moved = length(between(stats.pose, state.pose)) > MOVED_PIXELS;
        stats.lifetime = if has_moved && self.mode == Texture {
            u32::MAX
        } else {
            age.saturating_add((age / 4).clamp(2, LOOK_INTERVAL))
        };
        RecoveryAction::Retry(PoseHint::known(state))
    }

    /// A fixed camera holds still with its landscape, but for the time after its stars have moved quickly.
    fn on_fixed_camera_stale(&mut self, frame: HaltedFrame) -> Result<RecoveryAction> {
        let (state, stats) = (frame.state, self.reference.stats);
        let was_moving = stats.camera == CameraMotion::MOVING;
        let is_shaking = state.steps.iter().any(|[dx, dy]| dx.hypot(*dy) > SHAKING_STEP);
        if was_moving && !(self.has_expired(state) && is_shaking) {
            let camera = if self.has_expired(state) { CameraMotion::STILL } else { CameraMotion::MOVING };
            return self.renew_fixed_camera(frame, camera);
        }
        let (age, moved) = (self.reference.age(state.params.index), length(between(stats.pose, state.pose)));
        let has_moved = !self.reference.stars.is_empty() && (moved > 0.0 || state.distortion.degree > 0);
        if was_moving || has_moved && (age < SLOW_DRIFT_FRAMES || moved > MOVED_PIXELS) {
            debug!(frame = state.params.index, "the fixed camera's stars move");
            self.reference.stats.camera = CameraMotion::MOVING;
            self.reference.stats.lifetime = age.saturating_add(MAX_LIFETIME);
            return Ok(RecoveryAction::Retry(PoseHint::known(state)));
        }
        let in_place = FrameState { pose: stats.pose, distortion: Distortion::default(), ..*state };
        self.renew_fixed_camera(HaltedFrame { state: &in_place, ..frame }, CameraMotion::STILL)
    }

    /// Makes this frame a fixed camera's reference, with or without stars.
    pub(super) fn renew_fixed_camera(
        &mut self,
        frame: HaltedFrame,
        camera: CameraMotion,
    ) -> Result<RecoveryAction> {
        let HaltedFrame { image, state, range, .. } = frame;
        if self.mode != Starless && !range.measure(image, state, &mut self.reference.stats) {
            return Ok(RecoveryAction::Blind(BlindReason::Uniform));
        }
        let field = self.find_stars(frame)?;
        if let Some(lights) = field.fixed_since(&self.spots) {
            self.lights = lights;
        }
        let bright = positions(&self.bright_stars(&field));
        let has_stars = bright.len() >= DOUBTFUL_STARS && is_scattered(&bright, image.shape);
        let stars = if has_stars { self.select_stars(frame, &field) } else { Vec::new() };
        let lifetime = match self.mode {
            _ if self.config.hold_still => MAX_LIFETIME,
            _ if stars.is_empty() => LOOK_INTERVAL,
            Stars => self.reference.stats.lifetime.saturating_mul(FIRST_LIFETIME).min(MAX_LIFETIME),
            _ => FIRST_LIFETIME,
        };
        let action = self.set_reference(if stars.is_empty() { Starless } else { Stars }, stars, frame, field);
        self.reference.stats.lifetime = lifetime;
        self.reference.stats.camera = if self.mode == Stars { camera } else { CameraMotion::STILL };
        Ok(action)
    }

    pub(super) fn find_stars(&self, frame: HaltedFrame) -> Result<StarField> {
        StarField::new(frame.image, frame.state, self.reference.stats.saturation)
    }

    /// The stars that are bright enough to register on. What saturates a fixed camera may be a lamp or a caption.
    pub(super) fn bright_stars(&self, field: &StarField) -> Vec<Spot> {
        let mut stars = field.stars(&self.lights);
        stars.retain(|star| star.significance >= MIN_SIGNIFICANCE);
        stars.retain(|star| !(self.config.is_fixed() && field.is_saturated(star)));
        stars
    }

    pub(super) fn select_stars(&self, frame: HaltedFrame, field: &StarField) -> Vec<ReferenceStar> {
        let (image, noise) = (frame.image, frame.state.noise);
        let selector = StarSelector { image, bin: field.bin, noise, ceiling: field.ceiling };
        let stars = self.bright_stars(field);
        let shares: Vec<f32> = stars.iter().map(|star| field.spike_share(image, star, noise)).collect();
        // Where no patch is clean, the cleanest must do.
        let cleanest = quantile(shares.iter().copied(), DOUBTFUL_STARS as f64 / shares.len() as f64);
        let limit = MAX_SPIKE_SHARE.max(cleanest.unwrap_or(0.0)) * field.bin.pow(2) as f32;
        let clean =
            stars.iter().zip(shares).filter(|(_, share)| *share <= limit).map(|(star, _)| star.position);
        selector.select(&Vec::from_iter(clean), self.config.anchors as usize)
    }

    pub(super) fn select_texture(&self, frame: HaltedFrame, field: &StarField) -> Vec<ReferenceStar> {
        let (image, noise) = (frame.image, pixel_noise(frame.image).max(0.01 * frame.state.noise));
        let selector = StarSelector { image, bin: 1, noise, ceiling: field.ceiling };
        selector.select(&strong_patches(field.despiked.view(), noise), self.config.anchors as usize)
    }

    fn has_expired(&self, state: &FrameState) -> bool {
        self.reference.age(state.params.index) >= self.reference.stats.lifetime
    }

    pub(super) fn warn_once(&mut self, message: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            warn!("{message}");
        }
    }

    /// Makes this frame the reference, with these patches.
    pub(super) fn set_reference(
        &mut self,
        mode: RegistrationMode,
        mut selected: Vec<ReferenceStar>,
        HaltedFrame { image, state, .. }: HaltedFrame,
        field: StarField,
    ) -> RecoveryAction {
        let ReferenceFrame { stats, landmarks, .. } = &mut self.reference;
        let is_doubtful = mode == Texture || selected.len() < STAR_FIELD_STARS;
        stats.lifetime = if selected.is_empty() {
            1
        } else if is_doubtful {
            2
        } else {
            u32::MAX
        };
        stats.has_offsets = has_offsets(image).map(u32::from);
        (stats.patch_bin, *landmarks) = match mode {
            Stars => {
                let stars = field.stars(&self.lights);
                // The reference stars are spread over the frame, so no caption or tree can give most of them.
                let spread: Vec<Vector> = selected.iter().map(|star| star.centre.map(f64::from)).collect();
                let shows_psf = |star: &&Spot| !self.config.is_fixed() || is_among(star, &spread);
                let centres: Vec<_> = stars
                    .iter()
                    .filter(shows_psf)
                    .map(|star| star.position.map(|part| part as f32))
                    .collect();
                stats.saturation = field.saturation;
                let below = |limit| MeasuredPsf::of_stars(image, &centres, limit);
                if let Some(psf) = below(field.ceiling).or_else(|| below(field.saturation)) {
                    (stats.psf, stats.star_sigma) = (psf, psf.sigma);
                }
                stats.falloff = field.falloff().unwrap_or(stats.falloff);
                (field.bin as u32, Landmarks::Stars(positions(&stars)))
            }
            Texture => (1, Landmarks::Texture(CorrelationImage::new(image, state.sky, state.noise))),
            Unset | Starless | StarsOnly => (1, Landmarks::None),
        };
        let ReferenceFrameStats { star_sigma, falloff, patch_bin, has_offsets, .. } = *stats;
        let (spots, anchors) = (field.spots.len(), selected.len());
        debug!(?mode, spots, anchors, star_sigma, falloff, patch_bin, ?has_offsets, "new reference");
        self.noise_floor = clipped_noise(image);
        (self.mode, self.star_count, self.spots) = (mode, anchors as u32, field.spots);
        if self.config.hold_still {
            selected.clear();
        }
        self.reference.move_to(image.shape, state, selected);
        let hint = PoseHint { distortion: Distortion::default(), ..PoseHint::known(state) };
        if state.distortion.degree > 0 { RecoveryAction::Rebase(hint) } else { RecoveryAction::Retry(hint) }
    }
}
