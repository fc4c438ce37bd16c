//! Turns what the line measured into records, in the input's own pixels.

use tracing::warn;

use super::line::Outcome;
use crate::frame::{Conditions, Origin, Pose, Record, Status};
use crate::layout::Layout;
use crate::stages::common::state::State;
use crate::stages::detect::join_streaks;

/// Writes the records of one sequence.
pub struct Recorder {
    sequence: u32,
    layout: Layout,
    warned_of_overflow: bool,
}

impl Recorder {
    pub fn new(sequence: u32, layout: Layout) -> Self {
        Self { sequence, layout, warned_of_overflow: false }
    }

    /// A frame that gave nothing.
    pub fn skipped(&self, origin: Origin, status: Status) -> Record {
        Record { sequence: self.sequence, layout: Some(self.layout), status, ..unreadable(origin) }
    }

    /// A frame that was placed, if there is a `shift` to give it a pose.
    pub fn placed(&self, origin: Origin, status: Status, state: &State, pose: Option<Pose>) -> Record {
        let star_sigma = state.star_sigma * self.layout.bin as f32;
        Record {
            pose: pose.map(|pose| self.layout.pose(pose)),
            conditions: pose.map(|_| Conditions { sky: state.sky, noise: state.noise, star_sigma }),
            ..self.skipped(origin, status)
        }
    }

    /// A frame that went through every stage.
    pub fn searched(&mut self, origin: Origin, outcome: Outcome, pose: Option<Pose>) -> Record {
        let Outcome { state, mut detections, image, .. } = outcome;
        if let Some(found) = &mut detections {
            if state.peaks as usize > found.len() && !std::mem::replace(&mut self.warned_of_overflow, true) {
                warn!(
                    "{} has {} detections, of which detect.limit keeps {}",
                    origin.source,
                    state.peaks,
                    found.len()
                );
            }
            join_streaks(found, state.star_sigma);
            found.iter_mut().for_each(|detection| *detection = self.layout.detection(*detection));
        }
        let mut record = Record { detections, image, ..self.placed(origin, Status::Ok, &state, pose) };
        if !self.layout.is_whole() {
            // They would describe another grid of pixels.
            record.origin.cards.retain(|card| !crate::formats::fits::is_wcs(card));
        }
        record
    }
}

/// The record of an unreadable frame that comes before any readable one.
pub fn unreadable(origin: Origin) -> Record {
    let status = Status::Unreadable;
    Record {
        origin,
        sequence: 0,
        layout: None,
        status,
        pose: None,
        conditions: None,
        detections: None,
        image: None,
    }
}
