//! The detections of the latest searched frames, fixed to the stars.

use std::collections::VecDeque;
use std::f64::consts::{PI, SQRT_2};
use std::ops::RangeInclusive;

use jiff::Timestamp;

use super::grid::{Grid, Vector, advance, distance_squared};
use crate::frame::{Detection, Point, Record};

/// Frames kept. A new track reaches back this far, and a slow one must show its motion within them.
const FRAMES: usize = 128;
/// Of a flooded frame, only this many of the most significant detections are kept.
const MAX_SPOTS: usize = 16384;
/// Brightness classes, each a factor of √2 in significance.
const CLASSES: usize = 32;
/// Pixels, for frames whose stars were not measured.
const USUAL_STAR_SIGMA: f64 = 1.5;
/// The position error of even the brightest detection, in pixels per axis.
const ERROR_FLOOR: f64 = 0.15;
/// A peak within this many star sigmas of one `GLARE_CONTRAST` times as significant is part of it.
const GLARE_RADIUS: f64 = 5.0;
const GLARE_CONTRAST: f32 = 8.0;

/// Clutter at a place is measured over this many frames before and after.
pub const CLUTTER_FRAMES: u64 = 16;
/// Clutter is counted within this many star sigmas,
const CLUTTER_RADIUS: f64 = 4.5;
/// and taken to fill only this share of that circle, since it gathers on stars.
const CLUTTER_SHARE: f64 = 0.2;

#[derive(Clone, Copy)]
struct Spot {
    at: Vector,
    detection: Detection,
    class: u8,
    /// It belongs to a track, or to a brighter detection.
    claimed: bool,
}

/// A detection with all that is needed to weigh it as part of a track, even after its frame is gone.
#[derive(Clone, Copy)]
pub struct Link {
    /// What is reported.
    pub point: Point,
    /// Among the stars, in pixels.
    pub at: Vector,
    /// Ticks.
    pub time: f64,
    /// Its frame's number among the searched frames of the sequence.
    pub serial: u64,
    /// Its place in that frame.
    slot: usize,
    /// Of `at`, in square pixels per axis.
    pub variance: f64,
    /// Pixels.
    pub star_sigma: f64,
    /// Its brightness class.
    pub class: f64,
    /// Detections of that class per pixel, over its whole frame.
    pub density: f64,
    /// Further detections per pixel and frame around this place; 0 until measured.
    pub clutter: f64,
}

/// One searched frame.
pub struct Frame {
    /// Position in the input.
    pub index: u64,
    /// Mid-exposure, as the file states it.
    pub stamp: Option<Timestamp>,
    /// Ticks; set once the clock has placed the frame.
    pub time: f64,
    /// Pixels.
    pub star_sigma: f64,
    serial: u64,
    pixels: f64,
    class_counts: [u32; CLASSES],
    grid: Grid,
    spots: Vec<Spot>,
}

impl Frame {
    fn new(record: &Record, detections: &[Detection], serial: u64) -> Self {
        let pose = record.pose.unwrap_or_default();
        let mut spots = Vec::with_capacity(detections.len());
        spots.extend(detections.iter().filter_map(|&detection| {
            let at = pose.to_stars(detection.x.into(), detection.y.into());
            let class = ((2.0 * detection.snr.log2()) as u8).min(CLASSES as u8 - 1);
            let usable = (at[0] + at[1] + f64::from(detection.snr)).is_finite() && detection.snr > 0.0;
            usable.then_some(Spot { at, detection, class, claimed: false })
        }));
        let mut class_counts = [0; CLASSES];
        for spot in &spots {
            class_counts[usize::from(spot.class)] += 1;
        }
        if spots.len() > MAX_SPOTS {
            spots.sort_by(|a, b| b.detection.snr.total_cmp(&a.detection.snr));
            spots.truncate(MAX_SPOTS);
        }
        let (grid, spots) = Grid::sort(&spots, |spot| spot.at);
        let measured = record.conditions.map(|conditions| f64::from(conditions.star_sigma));
        Self {
            index: record.origin.index,
            stamp: record.origin.time,
            time: 0.0,
            star_sigma: measured.filter(|sigma| (0.1..100.0).contains(sigma)).unwrap_or(USUAL_STAR_SIGMA),
            serial,
            pixels: record.shape.map_or(1, |shape| shape.pixels().max(1)) as f64,
            class_counts,
            grid,
            spots,
        }
    }

    /// Claims the lesser peaks beside bright detections, which would follow a bright object as its ghosts.
    fn claim_glare(&mut self) {
        let faintest = self.spots.iter().map(|spot| spot.detection.snr).fold(f32::MAX, f32::min);
        for slot in 0..self.spots.len() {
            let Spot { at, detection, .. } = self.spots[slot];
            let glare = detection.snr / GLARE_CONTRAST;
            if glare <= faintest {
                continue;
            }
            let radius = GLARE_RADIUS * self.star_sigma;
            self.grid.visit(at, radius, |other| {
                let other = &mut self.spots[other];
                other.claimed |=
                    other.detection.snr < glare && distance_squared(other.at, at) <= radius * radius;
            });
        }
    }

    /// The slots of all detections, the most significant first.
    pub fn brightest_first(&self) -> Vec<usize> {
        // Positive floats sort as their bits do.
        let key = |(slot, spot): (usize, &Spot)| u64::from(!spot.detection.snr.to_bits()) << 32 | slot as u64;
        let mut keys: Vec<u64> = self.spots.iter().enumerate().map(key).collect();
        keys.sort_unstable();
        keys.into_iter().map(|key| key as u32 as usize).collect()
    }

    /// The detection in `slot`, unless it is claimed.
    pub fn free_link(&self, slot: usize) -> Option<Link> {
        (!self.spots[slot].claimed).then(|| self.link(slot))
    }

    /// Visits the slots of the unclaimed detections within `radius` of `centre`.
    #[inline(always)]
    pub fn visit_near(&self, centre: Vector, radius: f64, mut visit: impl FnMut(usize)) {
        self.grid.visit(centre, radius, |slot| {
            let spot = &self.spots[slot];
            if distance_squared(spot.at, centre) <= radius * radius && !spot.claimed {
                visit(slot);
            }
        });
    }

    /// The detection in `slot`.
    #[inline]
    pub fn link(&self, slot: usize) -> Link {
        let Spot { at, detection, class, .. } = self.spots[slot];
        Link {
            point: Point { frame: self.index, time: self.stamp, detection },
            at,
            time: self.time,
            serial: self.serial,
            slot,
            variance: (SQRT_2 * self.star_sigma / f64::from(detection.snr)).powi(2) + ERROR_FLOOR.powi(2),
            star_sigma: self.star_sigma,
            class: class.into(),
            density: f64::from(self.class_counts[usize::from(class)]) / self.pixels,
            clutter: 0.0,
        }
    }
}

/// The latest searched frames of a sequence, found by their serial numbers.
#[derive(Default)]
pub struct History {
    frames: VecDeque<Frame>,
    oldest: u64,
}

impl History {
    /// Adds a searched frame, and forgets the oldest if there are too many.
    pub fn push(&mut self, record: &Record, detections: &[Detection]) {
        if self.frames.len() == FRAMES {
            self.frames.pop_front();
            self.oldest += 1;
        }
        let mut frame = Frame::new(record, detections, self.searched());
        frame.claim_glare();
        self.frames.push_back(frame);
    }

    /// How many frames were ever added.
    pub fn searched(&self) -> u64 {
        self.oldest + self.frames.len() as u64
    }

    /// A frame, if it is still kept.
    pub fn frame(&self, serial: u64) -> Option<&Frame> {
        self.frames.get(serial.checked_sub(self.oldest)? as usize)
    }

    /// A frame, if it is still kept.
    pub fn frame_mut(&mut self, serial: u64) -> Option<&mut Frame> {
        self.frames.get_mut(serial.checked_sub(self.oldest)? as usize)
    }

    /// Those of `serials` that are kept.
    pub fn frames(&self, serials: RangeInclusive<u64>) -> impl Iterator<Item = &Frame> {
        serials.filter_map(|serial| self.frame(serial))
    }

    /// Keeps a detection from other tracks.
    pub fn claim(&mut self, link: &Link) {
        if let Some(frame) = self.frame_mut(link.serial) {
            frame.spots[link.slot].claimed = true;
        }
    }

    /// How often detections recur around `link`, per pixel and frame, beyond those of an object that
    /// passes through it at `velocity` and beyond those that chance puts there.
    pub fn clutter(&self, link: &Link, velocity: Vector) -> f64 {
        let radius = CLUTTER_RADIUS * link.star_sigma;
        let area = PI * radius * radius;
        let own_radius_squared = 9.0 * link.variance + (0.5 * link.star_sigma).powi(2);
        // One bystander is no pattern.
        let (mut excess, mut frames) = (-1.0, 0.0);
        for frame in self.frames(link.serial.saturating_sub(CLUTTER_FRAMES)..=link.serial + CLUTTER_FRAMES) {
            let object = advance(link.at, velocity, frame.time - link.time);
            frame.visit_near(link.at, radius, |slot| {
                excess += f64::from(distance_squared(frame.spots[slot].at, object) > own_radius_squared);
            });
            excess -= area * frame.spots.len() as f64 / frame.pixels;
            frames += 1.0;
        }
        f64::max(excess, 0.0) / (frames * area * CLUTTER_SHARE)
    }
}
