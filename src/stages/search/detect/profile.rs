//! The PSF that one frame is filtered with: a Gaussian of its stars' width, or the measured terms.

use crate::core::frame::Shape;
use crate::stages::common::mesh::MESH_CELL_SIDE;
use crate::stages::common::psf::{MeasuredPsf, PSF_TERM_RADIUS, PSF_TERM_SIDE};
use crate::stages::common::state::FrameState;

/// The limits of a Gaussian filter's sigma, in pixels.
const MIN_FILTER_SIGMA: f32 = 0.6;
const MAX_FILTER_SIGMA: f32 = 4.0;
/// Its radius in pixels for a sigma up to `NARROW_SIGMA`, and for a wider one.
pub const NARROW_RADIUS: usize = 4;
pub const WIDE_RADIUS: usize = 8;
const NARROW_SIGMA: f32 = 1.9;
/// The largest radius of a measured filter, in pixels.
const MAX_FILTER_RADIUS: usize = 24;
/// A measured filter is stretched or shrunk by at most this factor, as the seeing changes.
const MAX_PSF_STRETCH: f32 = 1.3;
/// The significance image is smooth, so it is sampled at a spacing of one pixel for each this many of PSF sigma.
const SIGMA_PER_SPACING: f32 = 1.6;
/// Under a Gaussian filter, a peak is the highest within this many pixels for each of that spacing.
pub const PEAK_SEPARATION: usize = 2;

/// One separable term, at each pixel from `-radius` to `radius`: across, and down.
pub type FilterTerm = [Vec<f32>; 2];

/// A point source's image in the current frame, with a height of about one.
pub struct PsfProfile {
    /// In pixels.
    pub sigma: f32,
    /// In pixels. It is 0 beyond that along either axis.
    pub radius: usize,
    /// Whether its only term is a Gaussian with one of the two usual radii.
    pub is_gaussian: bool,
    pub terms: Vec<FilterTerm>,
}

impl PsfProfile {
    /// The profile of a frame in this state.
    pub fn new(state: &FrameState) -> Self {
        match &state.params.reference.psf {
            MeasuredPsf { terms: 0, .. } => Self::gaussian(state.star_sigma),
            psf => Self::measured(
                psf,
                (state.star_sigma / psf.sigma).clamp(1.0 / MAX_PSF_STRETCH, MAX_PSF_STRETCH),
            ),
        }
    }

    fn gaussian(star_sigma: f32) -> Self {
        let sigma = star_sigma.clamp(MIN_FILTER_SIGMA, MAX_FILTER_SIGMA);
        let radius = if sigma <= NARROW_SIGMA { NARROW_RADIUS } else { WIDE_RADIUS };
        let taps = tabulated(radius, |offset| (-0.5 * (offset / sigma).powi(2)).exp());
        Self { sigma, radius, is_gaussian: true, terms: vec![[taps.clone(), taps]] }
    }

    fn measured(psf: &MeasuredPsf, stretch: f32) -> Self {
        let radius = ((psf.radius as f32 * stretch + 0.5) as usize).clamp(PEAK_SEPARATION, MAX_FILTER_RADIUS);
        let taps = |samples: [f32; PSF_TERM_SIDE]| {
            tabulated(radius, |offset| {
                let place = offset / (stretch * psf.spacing() as f32) + PSF_TERM_RADIUS as f32;
                let place = place.clamp(0.0, (PSF_TERM_SIDE - 1) as f32);
                let [before, after] = [place.floor(), place.ceil()].map(|index| samples[index as usize]);
                before + place.fract() * (after - before)
            })
        };
        let terms = psf.samples[..psf.terms as usize].iter().map(|term| term.map(taps)).collect();
        Self { sigma: psf.sigma * stretch, radius, is_gaussian: false, terms }
    }

    /// Its height at an offset within its radius.
    #[inline]
    pub fn height(&self, dx: i32, dy: i32) -> f32 {
        let [column, row] = [dx, dy].map(|offset| (offset + self.radius as i32) as usize);
        self.terms.iter().map(|[across, down]| across[column] * down[row]).sum()
    }

    /// The sum of its heights.
    pub fn volume(&self) -> f32 {
        self.terms.iter().map(|term| term.iter().map(|taps| taps.iter().sum::<f32>()).product::<f32>()).sum()
    }

    /// How many pixels apart the significance image of a frame of this shape is sampled.
    pub fn spacing(&self, shape: Shape) -> usize {
        let most = shape.width.min(shape.height) / MESH_CELL_SIDE;
        ((self.sigma / SIGMA_PER_SPACING + 0.5) as usize).min(most).max(1)
    }

    /// A peak is the highest within this many pixels. A ring's filter has side lobes out to its radius.
    pub fn peak_separation(&self, shape: Shape) -> usize {
        if self.is_gaussian { PEAK_SEPARATION * self.spacing(shape) } else { self.radius }
    }
}

fn tabulated(radius: usize, tap: impl Fn(f32) -> f32) -> Vec<f32> {
    (0..=2 * radius).map(|index| tap(index as f32 - radius as f32)).collect()
}

crate::core::share_with_cuda!("detect_profile");
