//! Stamps that are coadded along a path, a few frames at a time, and the fits that are made on them.

use std::array::from_fn;
use std::iter::Sum;
use std::ops::{Add, Range};

use anyhow::Result;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::frame_store::{
    COADD_SIDE, CoaddStamp, FrameStore, PHI_UNIT, PSI_UNIT, SUBPIXELS, StampCorner, SubpixelCorner,
};
use super::window::StoredFrame;
use crate::core::trace;
use crate::stages::common::motion::{LinearMotion, Vector, advance};

/// The pixel of a stamp in which the path lies.
const CENTRE: f64 = (COADD_SIDE / 2) as f64;
/// Items are coadded this many at a time, which bounds the memory for their stamps. With up to 66 for each, they fit
/// one of the GPU's pinned buffers.
const ITEMS_PER_BATCH: usize = 60;
/// Less weight than this is as good as none.
const MIN_PHI: f64 = 0.05;

/// The two sums along a path.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct PsiPhi {
    /// The sum of significances, each times the root of its weight.
    #[serde(rename = "signal")]
    pub psi: f64,
    /// The sum of weights: about one for each frame.
    #[serde(rename = "weight")]
    pub phi: f64,
}

impl PsiPhi {
    /// From sums in the frame store's units.
    pub fn stored(psi: f64, phi: f64) -> Self {
        Self { psi: psi / f64::from(PSI_UNIT), phi: phi / f64::from(PHI_UNIT) }
    }

    /// In sigma, if the frames' noise is independent.
    pub fn significance(self) -> f64 {
        if self.phi > MIN_PHI { self.psi / self.phi.sqrt() } else { 0.0 }
    }

    /// The significance that it has in one frame of weight 1.
    pub fn brightness(self) -> f64 {
        self.psi / self.phi.max(MIN_PHI)
    }
}

impl Add for PsiPhi {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { psi: self.psi + other.psi, phi: self.phi + other.phi }
    }
}

impl Sum for PsiPhi {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

/// Frames to be coadded along a path, which lies on the stamp's central pixel. Rounding it to whole pixels instead
/// would smear away 2% of a usual star, and more of a sharp one.
pub struct CoaddSpec {
    pub frames: Range<usize>,
    /// Their mean time.
    pub time: f64,
    /// Interpolation lowers the noise, and a point source by as much. This factor undoes that.
    gain: f64,
    corners: Vec<SubpixelCorner>,
}

impl CoaddSpec {
    /// `frames` index `all` the stored ones, and `path` gives the position on the sensor in each.
    pub fn new(all: &[StoredFrame], frames: Range<usize>, path: impl Fn(&StoredFrame) -> Vector) -> Self {
        let own = &all[frames.clone()];
        let corner = |exposure: &StoredFrame| {
            let steps = path(exposure).map(|part| ((part - CENTRE) * f64::from(SUBPIXELS)).round() as i32);
            let position = steps.map(|steps| steps.div_euclid(SUBPIXELS as i32));
            let offset = steps.map(|steps| steps.rem_euclid(SUBPIXELS as i32) as u32);
            SubpixelCorner { pixel: StampCorner { slot: exposure.slot, position }, offset }
        };
        let corners = Vec::from_iter(own.iter().map(corner));
        // That of neighbouring pixels, which the matched filter has given them.
        let correlation = (-0.25 / own[0].star_sigma.powi(2)).exp();
        let variance = |corner: &SubpixelCorner| -> f64 {
            let shares = corner.offset.map(|offset| f64::from(offset) / f64::from(SUBPIXELS));
            shares.iter().map(|share| 1.0 - 2.0 * share * (1.0 - share) * (1.0 - correlation)).product()
        };
        let gain = (own.len() as f64 / corners.iter().map(variance).sum::<f64>()).sqrt();
        let time = own.iter().map(|exposure| exposure.time).sum::<f64>() / own.len() as f64;
        Self { frames, time, gain, corners }
    }

    /// The same, so many whole pixels away.
    pub fn moved(&self, pixels: [i32; 2]) -> Self {
        let mut corners = self.corners.clone();
        for StampCorner { position, .. } in corners.iter_mut().map(|corner| &mut corner.pixel) {
            *position = from_fn(|axis| position[axis].saturating_add(pixels[axis]));
        }
        Self { frames: self.frames.clone(), corners, ..*self }
    }

    /// Along a motion among the stars.
    pub fn along(all: &[StoredFrame], frames: Range<usize>, motion: &LinearMotion) -> Self {
        Self::new(all, frames, |exposure| exposure.locate(motion))
    }
}

/// A stamp that is summed along a path.
#[derive(Clone, Copy)]
pub struct Coadd<'a> {
    pub spec: &'a CoaddSpec,
    stamp: &'a CoaddStamp,
}

/// Coadds what `specs_of` asks for each item, and returns what `measure` makes of those coadds.
pub fn with_coadds<S: Sync, T: Send>(
    store: &dyn FrameStore,
    items: &[S],
    specs_of: impl Fn(&S) -> Vec<CoaddSpec> + Sync,
    measure: impl Fn(&S, &[Coadd]) -> T + Sync,
) -> Result<Vec<T>> {
    let mut results = Vec::with_capacity(items.len());
    for items in items.chunks(ITEMS_PER_BATCH) {
        let specs: Vec<Vec<CoaddSpec>> = items.par_iter().map(&specs_of).collect();
        let corners: Vec<&[SubpixelCorner]> = specs.iter().flatten().map(|spec| &spec.corners[..]).collect();
        let stamps = (!corners.is_empty())
            .then(|| trace::in_span("coadd", None, || store.coadd(&corners)))
            .transpose()?;
        let mut stamps = stamps.iter().flat_map(|stamps| stamps.iter());
        let coadds: Vec<Vec<Coadd>> = (specs.iter())
            .map(|specs| specs.iter().zip(&mut stamps).map(|(spec, stamp)| Coadd { spec, stamp }).collect())
            .collect();
        results.par_extend(items.par_iter().zip(&coadds).map(|(item, coadds)| measure(item, coadds)));
    }
    Ok(results)
}

impl Coadd<'_> {
    /// The sums at an offset from the path, by bicubic interpolation. Beyond the stamp they are zero.
    pub fn sample(&self, offset: Vector) -> PsiPhi {
        let point = advance([CENTRE; 2], offset, 1.0);
        if !point.iter().all(|part| (1.0..COADD_SIDE as f64 - 2.0).contains(part)) {
            return PsiPhi::default();
        }
        let [left, top] = point.map(|part| part as usize - 1);
        let [across, down] = point.map(|part| catmull_rom(part - (part as usize) as f64));
        let interpolated = |plane: &[[i32; COADD_SIDE]; COADD_SIDE]| {
            let mut columns = [0.0; 4];
            for (row, down) in plane[top..top + 4].iter().zip(down) {
                columns
                    .iter_mut()
                    .zip(&row[left..left + 4])
                    .for_each(|(sum, &value)| *sum += down * f64::from(value));
            }
            (across[0] * columns[0] + across[2] * columns[2])
                + (across[1] * columns[1] + across[3] * columns[3])
        };
        let (psi, phi) = (interpolated(&self.stamp.psi), interpolated(&self.stamp.phi));
        self.scaled(psi, phi.max(0.0))
    }

    /// The sums on a motion within the stamp.
    pub fn along(&self, motion: &LinearMotion) -> PsiPhi {
        self.sample(motion.at_time(self.spec.time))
    }

    /// Every `step`th pixel each way.
    pub fn pixels(&self, step: usize) -> impl Iterator<Item = PsiPhi> {
        let points = (0..COADD_SIDE)
            .step_by(step)
            .flat_map(move |y| (0..COADD_SIDE).step_by(step).map(move |x| (x, y)));
        points.map(|(x, y)| self.scaled(self.stamp.psi[y][x].into(), self.stamp.phi[y][x].into()))
    }

    fn scaled(&self, psi: f64, phi: f64) -> PsiPhi {
        let unit = f64::from(SUBPIXELS.pow(2));
        PsiPhi::stored(self.spec.gain * psi / unit, phi / unit)
    }
}

fn catmull_rom(share: f64) -> [f64; 4] {
    let (rest, dip) = (1.0 - share, -0.5 * share * (1.0 - share));
    let near = |distance: f64| 1.0 + distance * distance * (1.5 * distance - 2.5);
    [dip * rest, near(share), near(rest), dip * share]
}

/// The total of the coadds along a motion within their stamps.
pub fn sum_along(coadds: &[Coadd], motion: &LinearMotion) -> PsiPhi {
    coadds.iter().map(|coadd| coadd.along(motion)).sum()
}

/// The most significant motion near `start`. There must be at least one coadd.
pub fn refine(coadds: &[Coadd], start: &LinearMotion) -> LinearMotion {
    let (first, last) = (coadds[0].spec.time, coadds[coadds.len() - 1].spec.time);
    // About their middle, and per half of their time, the four numbers are independent and alike in scale.
    let (time, half) = (0.5 * (first + last), 0.5 * (last - first).max(f64::MIN_POSITIVE));
    let motion = |[x, y, u, v]: [f64; 4]| LinearMotion {
        time,
        position: advance(start.at_time(time), [x, y], 1.0),
        velocity: advance(start.velocity, [u, v], 1.0 / half),
    };
    motion(find_peak(|offsets| sum_along(coadds, &motion(offsets)).significance()))
}

/// The peak of `objective` that is reached from zero, in steps of a pixel and then ever smaller ones.
pub fn find_peak<const N: usize>(objective: impl Fn([f64; N]) -> f64) -> [f64; N] {
    const STEPS: [f64; 7] = [1.0, 1.0, 0.5, 0.5, 0.25, 0.125, 0.0625];
    let (mut point, mut highest) = ([0.0; N], objective([0.0; N]));
    for (step, axis) in STEPS.into_iter().flat_map(|step| (0..N).map(move |axis| (step, axis))) {
        for change in [step, -step] {
            let tried = from_fn(|other| point[other] + if other == axis { change } else { 0.0 });
            let there = objective(tried);
            if there > highest {
                (point, highest) = (tried, there);
                break;
            }
        }
    }
    point
}
