//! Lists the candidates that are no movers, each once although many seeds and windows find it.

use std::mem;

use serde::{Deserialize, Serialize};

use super::candidate::StackCandidate;
use super::window::StackWindow;
use crate::core::frame::TrackMethod;
use crate::core::rejection::{RejectedCandidate, RejectionReason};
use crate::stages::common::motion::{Vector, distance_squared};

/// A candidate is listed from this many sigma on. Below that, noise on a star would fill the list.
const LISTED_SNR: f64 = 10.0;
/// Candidates within this many star sigmas of each other are one thing.
const SAME_PLACE: f64 = 8.0;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RejectionLog {
    unreported: Vec<RejectedCandidate>,
    /// Where a rejected candidate was among the stars and on the sensor, with the index of its last frame.
    places: Vec<([Vector; 2], u64)>,
}

impl RejectionLog {
    pub fn note(&mut self, candidate: &StackCandidate, reason: RejectionReason, window: &StackWindow) {
        let (motion, frames) = (&candidate.motion, &window.exposures[candidate.frames.clone()]);
        let [first, middle, last] = [0, frames.len() / 2, frames.len() - 1].map(|n| &frames[n]);
        let snr = candidate.sum().significance() / candidate.noise;
        if snr < LISTED_SNR {
            return;
        }
        let place = [motion.at_time(middle.time), middle.locate(motion)];
        let is_near = |a, b| distance_squared(a, b) < (SAME_PLACE * window.star_sigma).powi(2);
        if let Some(known) = self
            .places
            .iter_mut()
            .find(|(known, _)| is_near(known[0], place[0]) || is_near(known[1], place[1]))
        {
            known.1 = known.1.max(last.origin.index);
            return;
        }
        self.places.push((place, last.origin.index));
        self.unreported.push(RejectedCandidate {
            frames: [first, last].map(|frame| frame.origin.index),
            ends: [first, last]
                .map(|frame| window.layout.to_input(frame.locate(motion)).map(|part| part as f32)),
            points: candidate.bins.len() as u64,
            velocity: motion.velocity.map(|per_tick| per_tick * window.interval * window.layout.bin as f64),
            snr,
            method: TrackMethod::Stack,
            reason,
            stack: None,
        });
    }

    /// Returns those noted since the last call, and forgets what was last seen before the frame `since`.
    pub fn take(&mut self, since: u64) -> Vec<RejectedCandidate> {
        self.places.retain(|(_, frame)| *frame >= since);
        mem::take(&mut self.unreported)
    }
}
