//! Follows every detection for as long as others recur on it, whether it is of an object, a star or a flaw.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::frame_detections::{FrameDetections, Novelty};
use super::linked_detection::{OVERLAP, RegisteredPeak};
use crate::stages::common::motion::{Vector, distance_squared};

/// What has recurred may go unseen for this many frames, so that a faint slow object is not taken to have ended.
const MAX_MISSES: u64 = 6;
/// The length of a step by which it advances, in star sigmas.
const ADVANCE: f64 = 0.7;

/// Detections that follow each other at one place, each overlapping the one before.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Recurrence {
    /// The positions of the first and the latest, among the stars.
    ends: [Vector; 2],
    /// The serial and the slot of the latest.
    pub serial: u64,
    pub slot: usize,
    /// How many there are.
    count: u32,
    /// The square of the furthest distance from the first.
    pub travel_squared: f64,
    /// The highest brightness class.
    pub class: u8,
}

/// The recurrences of the frames in the history.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Recurrences {
    ongoing: Vec<Recurrence>,
    /// Those of two or more detections, the oldest first.
    pub ended: VecDeque<Recurrence>,
}

impl Recurrences {
    /// Follows them into the next frame, and gives its detections their novelty.
    pub fn follow(&mut self, frame: &mut FrameDetections) {
        let serial = frame.serial;
        let begun = |RegisteredPeak { slot, position, class }| {
            let ends = [position; 2];
            Recurrence { ends, serial, slot, count: 1, travel_squared: 0.0, class }
        };
        let mut ongoing: Vec<Recurrence> = frame.peaks().map(begun).collect();
        for earlier in &self.ongoing {
            match frame.nearest(earlier.ends[1], OVERLAP * frame.star_sigma) {
                // Where two meet, the longer goes on.
                Some(slot) if ongoing[slot].count > earlier.count => {}
                Some(slot) => {
                    let next = &mut ongoing[slot];
                    (next.ends[0], next.count) = (earlier.ends[0], earlier.count.saturating_add(1));
                    next.travel_squared =
                        distance_squared(next.ends[0], next.ends[1]).max(earlier.travel_squared);
                    next.class = next.class.max(earlier.class);
                    let steps =
                        |travel_squared: f64| (travel_squared.sqrt() / (ADVANCE * frame.star_sigma)) as u32;
                    let has_advanced = steps(next.travel_squared) > steps(earlier.travel_squared);
                    frame.set_novelty(slot, if has_advanced { Novelty::Advanced } else { Novelty::Stayed });
                }
                None if earlier.count == 1 => {}
                None if serial - earlier.serial <= MAX_MISSES => ongoing.push(*earlier),
                None => self.ended.push_back(*earlier),
            }
        }
        self.ongoing = ongoing;
    }

    /// Forgets those that ended before the frame `serial`.
    pub fn forget_before(&mut self, serial: u64) {
        let forgotten = self.ended.partition_point(|ended| ended.serial < serial);
        self.ended.drain(..forgotten);
    }
}
