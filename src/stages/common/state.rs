//! What the host and the pixel stages tell each other about a frame, in the same layout on both back ends.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::distortion::Distortion;
use super::psf::MeasuredPsf;

/// Side of a reference star's patch, in pixels.
pub const STAR_PATCH_SIDE: usize = 16;
/// The most stars that a reference frame can have.
pub const MAX_REFERENCE_STARS: usize = 256;

/// A patch of pixels, row after row.
pub type StarPatch = [f32; STAR_PATCH_SIDE * STAR_PATCH_SIDE];

/// A patch of the reference frame around one star, which registration finds again in each frame.
///
/// The least-squares fit of a new patch to it is solved in advance, which leaves one dot product
/// per unknown. `gain`, `offset` and `blur` are their weights, for a patch in input units that has been
/// smoothed by a cubic B-spline.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ReferenceStar {
    /// Its top left pixel in the reference frame, were it not binned.
    pub corner: [i32; 2],
    /// The star's own position there, which a rotation carries along while the patch keeps its orientation.
    pub centre: [f32; 2],
    /// The variance of the position that it measures, both axes together, in square pixels.
    pub variance: f32,
    /// The patch itself, with zero mean and unit length.
    pub shape: StarPatch,
    /// Gives the brightness relative to the reference.
    pub gain: StarPatch,
    /// Give gain times the offset in x and in y, in pixels.
    pub offset: [StarPatch; 2],
    /// Gives gain times the growth of a star's variance, in square pixels.
    pub blur: StarPatch,
}

/// One pixel of a defect of the sensor.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DefectPixel {
    /// Its index in the frame.
    pub pixel: u32,
    /// What it adds, in input units; blank if that varies too much.
    pub light: f32,
}

/// The most of them that a frame of so many pixels can have.
pub fn max_defect_pixels(pixels: usize) -> usize {
    pixels.div_ceil(8)
}

/// How the pose follows the stars. A fixed camera's template is never matched to them, since its landscape
/// does not share their seeing or their cloud.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
pub struct CameraMotion(u32);

impl CameraMotion {
    /// The camera may move in any way.
    pub const FREE: Self = Self(0);
    /// It is fixed. The pose holds still, and the stages halt once the stars have moved.
    pub const STILL: Self = Self(1);
    /// It is fixed, but its stars shake or drift, and the pose follows them.
    pub const MOVING: Self = Self(2);
}

/// How sure the host is of where the field lies.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct HintKind(u32);

impl HintKind {
    /// It gives no hint, so the pose is predicted from earlier frames.
    pub const NONE: Self = Self(0);
    /// The reference stars must bear the hint out.
    pub const GUESSED: Self = Self(1);
    /// They need only refine it.
    pub const KNOWN: Self = Self(2);
}

/// What the host measured on the reference frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable, Serialize, Deserialize)]
pub struct ReferenceFrameStats {
    /// That frame's shift.
    pub pose: [f64; 2],
    /// How many reference stars there are. With none, the pose holds still.
    pub reference_stars: u32,
    /// Gaussian sigma of its stars, in pixels.
    pub star_sigma: f32,
    /// Its brightness relative to the sequence's first reference.
    pub transparency: f32,
    /// The value at which the sensor clips; infinite when unknown.
    pub saturation: f32,
    /// The history's fixed-point unit, the same for a whole sequence; 0 before its first reference.
    pub quantum: f32,
    /// Frames since it was taken.
    pub age: u32,
    /// The age at which the host wants to see a frame again.
    pub lifetime: u32,
    /// The frame's pixels along each side of a patch's pixel.
    pub patch_bin: u32,
    /// The light one pixel from a star's peak, as a share of the peak's.
    pub falloff: f32,
    /// How the pose follows the stars.
    pub camera: CameraMotion,
    /// Nonzero if its rows have offsets, and if its columns have.
    pub has_offsets: [u32; 2],
    /// The shape of its stars.
    pub psf: MeasuredPsf,
}

/// What the host tells the stages about one frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct FrameParams {
    /// The current reference.
    pub reference: ReferenceFrameStats,
    /// The frame's place in the input.
    pub index: u64,
    /// Its time, in frames at the cadence of the sequence's warm-up.
    pub moment: f64,
    /// Where to look for the field, if `hinted`.
    pub hint: [f64; 2],
    /// Whether `hint` replaces the prediction from earlier frames.
    pub hinted: HintKind,
    /// Nonzero if a frame whose stars are not found is taken to be where it was expected.
    pub is_held: u32,
    /// Nonzero if the running means of the usual noise and transparency start afresh with this frame.
    pub resets_usual: u32,
    /// Nonzero to end a halt.
    pub resume: u32,
    /// The frame's slot of the history in the warm-up, or -1 after it.
    pub warm_up: i32,
    /// This frame's share in the evidence for hot pixels, in 256ths.
    pub hot_pixel_weight: u32,
    /// How many pixels the sensor's defects have.
    pub defect_pixels: u32,
    /// The factor by which their light is multiplied for this frame's exposure.
    pub defect_scale: f32,
    /// The least noise that a pixel is taken to have, in input units.
    pub noise_floor: f32,
    /// The same in the difference image, where it includes the noise that compression has taken out.
    pub difference_noise_floor: f32,
    /// The distortion to expect, if `hinted`.
    pub distortion_hint: Distortion,
    /// Makes the size a multiple of 8.
    pub padding: u32,
}

/// The result of registration. Anything but `REGISTERED` halts the stages until [`FrameParams::resume`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct RegistrationStatus(u32);

impl RegistrationStatus {
    /// The field is where it was expected.
    pub const REGISTERED: Self = Self(0);
    /// The reference stars were not found.
    pub const LOST: Self = Self(1);
    /// The frame is registered, but it is time for a new reference.
    pub const STALE: Self = Self(2);
    /// The frame is registered, but its stars are far dimmer than usual.
    pub const CLOUDED: Self = Self(3);
    /// The frame is flooded with stray light.
    pub const FLOODED: Self = Self(4);
}

/// What the stages know of the current frame. It lives beside the pixels, on the device.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct FrameState {
    /// From the host.
    pub params: FrameParams,
    /// The shifts of the frame's centre since the sequence's first frame, added up, in pixels.
    pub pose: [f64; 2],
    /// The last three changes of `pose`, newest first.
    pub steps: [[f32; 2]; 3],
    /// The result of registration.
    pub registration: RegistrationStatus,
    /// Median sky level, in input units.
    pub sky: f32,
    /// Median noise per pixel of the current image, in input units.
    pub noise: f32,
    /// Gaussian sigma of a star, in pixels.
    pub star_sigma: f32,
    /// Brightness of the field relative to the sequence's first reference, by which templates are scaled.
    pub transparency: f32,
    /// That of the stars, which differs only for a fixed camera; 0 if none was found.
    pub measured_transparency: f32,
    /// How many reference stars agree on the pose.
    pub matched_stars: u32,
    /// A running mean of the raw frames' noise; 0 before the first.
    pub usual_noise: f32,
    /// A running mean of their transparency; 0 before the first.
    pub usual_transparency: f32,
    /// Peaks found, including those beyond the list's limit.
    pub peaks: u32,
    /// The motion since the reference frame, apart from the shift.
    pub distortion: Distortion,
    /// A running mean of the share of a frame that is free of stray light; 0 before the first.
    pub usual_clear: f32,
    /// From `whiten`: the variance per unit of star light, with both in units of `noise`.
    pub photon: f32,
    /// From `whiten`: the template's error, as a share of the brightest star light nearby.
    pub mismatch: f32,
}

impl FrameState {
    /// Whether the stages are waiting for the host.
    pub fn halted(&self) -> bool {
        self.registration != RegistrationStatus::REGISTERED
    }
}

/// Where one reference star was found in the current frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct StarMatch {
    /// How far it has moved since the reference frame, in pixels.
    pub offset: [f32; 2],
    /// Its brightness relative to the reference; 0 when it was not recognised.
    pub gain: f32,
    /// Growth of a star's variance, in square pixels.
    pub blur: f32,
    /// Nonzero when its place lies within the frame.
    pub in_view: u32,
}

impl StarMatch {
    /// Whether the star was recognised.
    pub fn found(&self) -> bool {
        self.gain > 0.0
    }
}

crate::core::share_with_cuda!("state");
