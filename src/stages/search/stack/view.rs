//! The pixels around a path, summed over a few frames at a time, and the fits that are made on them.

use std::array::from_fn;
use std::iter::Sum;
use std::ops::{Add, Range};

use anyhow::Result;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::exposure::{LinearMotion, StoredFrame, mean_time};
use crate::stages::common::frame_store::{
    CoaddStamp, FrameStore, SIGNAL_UNIT, STAMP, StampCorner, WEIGHT_UNIT,
};
use crate::stages::common::vector::{Vector, advance, between};

/// The pixel of a stamp in which the path lies.
const CENTRE: f64 = (STAMP / 2) as f64;
/// Subjects are looked at this many at a time, which bounds the memory for their stamps.
const SUBJECTS_AT_ONCE: usize = 128;
/// Less weight than this is as good as none.
const NO_WEIGHT: f64 = 0.05;

/// The sums at one place of a path.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct PsiPhi {
    /// Of significances, each times the root of its weight.
    pub signal: f64,
    /// Of weights: about one for each frame.
    pub weight: f64,
}

impl PsiPhi {
    /// In sigma, if the frames' noise is independent.
    pub fn significance(self) -> f64 {
        if self.weight > NO_WEIGHT { self.signal / self.weight.sqrt() } else { 0.0 }
    }
}

impl Add for PsiPhi {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { signal: self.signal + other.signal, weight: self.weight + other.weight }
    }
}

impl Sum for PsiPhi {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

/// Some frames to be summed along a path. None is resampled, so the path lies within a pixel and not at its centre.
pub struct CoaddSpec {
    pub frames: Range<usize>,
    /// Their mean time.
    pub time: f64,
    /// The path's mean place in the stamp.
    origin: Vector,
    corners: Vec<StampCorner>,
}

impl CoaddSpec {
    /// `path` gives its place on the sensor.
    pub fn new(
        exposures: &[StoredFrame],
        frames: Range<usize>,
        path: impl Fn(&StoredFrame) -> Vector,
    ) -> Self {
        let (own, mut origin) = (&exposures[frames.clone()], [0.0; 2]);
        let corner = |exposure: &StoredFrame| {
            let place = path(exposure);
            let corner = place.map(|part| part.round() - CENTRE);
            origin = advance(origin, between(corner, place), 1.0 / own.len() as f64);
            StampCorner { slot: exposure.slot, at: corner.map(|part| part as i32) }
        };
        let corners = own.iter().map(corner).collect();
        Self { frames, time: mean_time(own), origin, corners }
    }
}

/// A pile, summed.
#[derive(Clone, Copy)]
pub struct Coadd<'a> {
    pub pile: &'a CoaddSpec,
    stamp: &'a CoaddStamp,
}

/// Has the piles that `aim` names for each subject summed, and gives what `read` makes of them.
pub fn look<S: Sync, T: Send>(
    frame_store: &dyn FrameStore,
    subjects: &[S],
    aim: impl Fn(&S) -> Vec<CoaddSpec> + Sync,
    read: impl Fn(&S, &[Coadd]) -> T + Sync,
) -> Result<Vec<T>> {
    let mut readings = Vec::with_capacity(subjects.len());
    for subjects in subjects.chunks(SUBJECTS_AT_ONCE) {
        let piles: Vec<Vec<CoaddSpec>> = subjects.par_iter().map(&aim).collect();
        let corners: Vec<&[StampCorner]> = piles.iter().flatten().map(|pile| &pile.corners[..]).collect();
        let stamps = frame_store.add_up(&corners)?;
        let mut stamps = stamps.iter();
        let views: Vec<Vec<Coadd>> = (piles.iter())
            .map(|piles| piles.iter().zip(&mut stamps).map(|(pile, stamp)| Coadd { pile, stamp }).collect())
            .collect();
        readings.par_extend(subjects.par_iter().zip(&views).map(|(subject, view)| read(subject, view)));
    }
    Ok(readings)
}

impl Coadd<'_> {
    /// At an offset from the path, by a cubic through the pixels. Beyond the stamp there is none.
    pub fn at(&self, offset: Vector) -> PsiPhi {
        let place = advance(self.pile.origin, offset, 1.0);
        if !place.iter().all(|part| (1.0..STAMP as f64 - 2.0).contains(part)) {
            return PsiPhi::default();
        }
        let ([left, top], [across, down]) = (
            place.map(|part| part as usize - 1),
            place.map(|part| catmull_rom(part - (part as usize) as f64)),
        );
        let (mut signal, mut weight) = (0.0, 0.0);
        for (y, down) in (top..).zip(down) {
            for (x, across) in (left..).zip(across) {
                signal += down * across * f64::from(self.stamp.signal[y][x]);
                weight += down * across * f64::from(self.stamp.weight[y][x]);
            }
        }
        in_units(signal, weight.max(0.0))
    }

    /// That of a line within the stamp.
    pub fn along(&self, line: &LinearMotion) -> PsiPhi {
        self.at(line.at_time(self.pile.time))
    }

    /// Every `step`th pixel each way.
    pub fn pixels(&self, step: usize) -> impl Iterator<Item = PsiPhi> {
        let places =
            (0..STAMP).step_by(step).flat_map(move |y| (0..STAMP).step_by(step).map(move |x| (x, y)));
        places.map(|(x, y)| in_units(self.stamp.signal[y][x].into(), self.stamp.weight[y][x].into()))
    }
}

fn in_units(signal: f64, weight: f64) -> PsiPhi {
    PsiPhi { signal: signal / f64::from(SIGNAL_UNIT), weight: weight / f64::from(WEIGHT_UNIT) }
}

fn catmull_rom(share: f64) -> [f64; 4] {
    let (rest, dip) = (1.0 - share, -0.5 * share * (1.0 - share));
    let near = |distance: f64| 1.0 + distance * distance * (1.5 * distance - 2.5);
    [dip * rest, near(share), near(rest), dip * share]
}

/// The sum of the layers along a line within their stamps.
pub fn along(layers: &[Coadd], line: &LinearMotion) -> PsiPhi {
    layers.iter().map(|layer| layer.along(line)).sum()
}

/// The best line, to a pixel or so, of those that a fan and a plot hold. `duration` is the window's.
pub fn rough_line(layers: &[Coadd], time: f64, duration: f64) -> LinearMotion {
    /// The travels over the window that are tried along each axis, in pixels.
    const TRAVELS: [f64; 7] = [-6.0, -4.0, -2.0, 0.0, 2.0, 4.0, 6.0];
    /// The side of the square of places: a plot and a margin.
    const PLACES: usize = 12;
    let mut best = (i32::MIN, LinearMotion::default());
    for velocity in TRAVELS.into_iter().flat_map(|y| TRAVELS.map(|x| [x / duration, y / duration])) {
        let mut sums = [[0; PLACES]; PLACES];
        for Coadd { pile, stamp } in layers {
            let place = advance(pile.origin, velocity, pile.time - time);
            let [left, top] =
                place.map(|part| ((part + 0.5) as usize).saturating_sub(PLACES / 2).min(STAMP - PLACES));
            for (sums, row) in sums.iter_mut().zip(&stamp.signal[top..]) {
                sums.iter_mut()
                    .zip(&row[left..left + PLACES])
                    .for_each(|(sum, &signal)| *sum += i32::from(signal));
            }
        }
        for (pixel, &sum) in sums.as_flattened().iter().enumerate() {
            if sum > best.0 {
                let at = [pixel % PLACES, pixel / PLACES].map(|part| part as f64 - (PLACES / 2) as f64);
                best = (sum, LinearMotion { time, at, velocity });
            }
        }
    }
    best.1
}

/// The most significant line near `start`. There must be a layer.
pub fn polished(layers: &[Coadd], start: &LinearMotion) -> LinearMotion {
    let (first, last) = (layers[0].pile.time, layers[layers.len() - 1].pile.time);
    // About their middle, and per half of their time, the four numbers are independent and alike in scale.
    let (time, half) = (0.5 * (first + last), 0.5 * (last - first).max(f64::MIN_POSITIVE));
    let line = |[x, y, u, v]: [f64; 4]| LinearMotion {
        time,
        at: advance(start.at_time(time), [x, y], 1.0),
        velocity: advance(start.velocity, [u, v], 1.0 / half),
    };
    line(climb(|numbers| along(layers, &line(numbers)).significance()))
}

/// The summit of `height` that is reached from zero, in steps of a pixel and then ever smaller ones.
pub fn climb<const N: usize>(height: impl Fn([f64; N]) -> f64) -> [f64; N] {
    const STEPS: [f64; 7] = [1.0, 1.0, 0.5, 0.5, 0.25, 0.125, 0.0625];
    let (mut place, mut highest) = ([0.0; N], height([0.0; N]));
    for (step, axis) in STEPS.into_iter().flat_map(|step| (0..N).map(move |axis| (step, axis))) {
        for way in [step, -step] {
            let tried = from_fn(|other| place[other] + if other == axis { way } else { 0.0 });
            let there = height(tried);
            if there > highest {
                (place, highest) = (tried, there);
                break;
            }
        }
    }
    place
}
