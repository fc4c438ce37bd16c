//! Turns what the line measured into records, in the input's own pixels.

use std::sync::Arc;

use tracing::warn;

use super::executor::PassResult;
use crate::core::cutout::Cutout;
use crate::core::frame::{Detection, FrameOrigin, FrameRecord, FrameStatus, Pose, SkyConditions};
use crate::core::layout::{ImageLayout, StageLayouts};
use crate::formats::fits;
use crate::stages::common::state::FrameState;
use crate::stages::search::detect::join_streaks;
use crate::stages::search::shift::SHARPEST_STAR;

/// Writes the records of one sequence.
pub struct RecordBuilder {
    sequence: u32,
    layout: ImageLayout,
    /// That of the last stage's image.
    image_layout: ImageLayout,
    warned_of_overflow: bool,
    warned_of_binning: bool,
}

impl RecordBuilder {
    pub fn new(sequence: u32, layouts: &StageLayouts) -> Self {
        Self {
            sequence,
            layout: layouts.searched(),
            image_layout: layouts.last(),
            warned_of_binning: false,
            warned_of_overflow: false,
        }
    }

    /// A frame that gave nothing.
    pub fn skipped(&self, origin: FrameOrigin, status: FrameStatus) -> FrameRecord {
        let (layout, image_layout) = (Some(self.layout), Some(self.image_layout));
        FrameRecord { layout, image_layout, ..bare(origin, self.sequence, status) }
    }

    /// A frame that was placed, if there is a `shift` to give it a pose.
    pub fn placed(
        &self,
        origin: FrameOrigin,
        status: FrameStatus,
        state: &FrameState,
        pose: Option<Pose>,
    ) -> FrameRecord {
        let star_sigma = state.star_sigma * self.layout.bin as f32;
        FrameRecord {
            pose: pose.map(|pose| self.layout.pose(pose)),
            conditions: pose.map(|_| SkyConditions { sky: state.sky, noise: state.noise, star_sigma }),
            ..self.skipped(origin, status)
        }
    }

    /// A frame that went through every stage.
    pub fn searched(&mut self, origin: FrameOrigin, outcome: PassResult, pose: Option<Pose>) -> FrameRecord {
        let PassResult { state, mut detections, mut cutouts, image, stage_output, .. } = outcome;
        self.check_binning(&state);
        if let Some(found) = &mut detections {
            if state.peaks as usize > found.len() && !std::mem::replace(&mut self.warned_of_overflow, true) {
                warn!(
                    "{} has {} detections, of which detect.limit keeps {}",
                    origin.source,
                    state.peaks,
                    found.len()
                );
            }
            let peaks = cutouts.is_some().then(|| found.clone());
            join_streaks(found, state.star_sigma);
            cutouts = peaks.zip(cutouts).map(|(peaks, cutouts)| cutouts_of(found, &peaks, &cutouts));
            found.iter_mut().for_each(|detection| *detection = self.layout.detection(*detection));
        }
        let image = image.map(Arc::new);
        let mut record = FrameRecord {
            detections,
            cutouts,
            image,
            stage_output,
            ..self.placed(origin, FrameStatus::Ok, &state, pose)
        };
        if !self.image_layout.is_whole() {
            record.origin.cards = fits::regridded(&record.origin.cards, &self.image_layout);
        }
        record
    }

    fn check_binning(&mut self, state: &FrameState) {
        let is_too_coarse = self.layout.bin > 1 && state.star_sigma > 0.0 && state.star_sigma < SHARPEST_STAR;
        if is_too_coarse && !std::mem::replace(&mut self.warned_of_binning, true) {
            warn!(
                "binned stars have a sigma below {SHARPEST_STAR} pixels, and may pass for hot pixels: lower calibrate.bin"
            );
        }
    }
}

/// The cut-out of each detection, from those of the first `peaks`. A joined streak takes the nearest.
fn cutouts_of(detections: &[Detection], peaks: &[Detection], cutouts: &[Cutout]) -> Vec<Cutout> {
    let mut next = 0;
    let mut slot_of = |found: &Detection| {
        let distance = |slot: &usize| (peaks[*slot].x - found.x).hypot(peaks[*slot].y - found.y);
        // Points keep their order, so the search for them goes on from the last.
        let same = peaks[next..].iter().position(|peak| peak == found).map(|skipped| next + skipped);
        next = same.map_or(next, |slot| slot + 1);
        same.or_else(|| (0..peaks.len()).min_by(|a, b| distance(a).total_cmp(&distance(b))))
    };
    detections
        .iter()
        .map(|found| *slot_of(found).and_then(|slot| cutouts.get(slot)).unwrap_or(&Cutout::BLANK))
        .collect()
}

/// The record of a frame that no stage has seen.
pub fn bare(origin: FrameOrigin, sequence: u32, status: FrameStatus) -> FrameRecord {
    FrameRecord {
        origin,
        sequence,
        layout: None,
        image_layout: None,
        status,
        pose: None,
        conditions: None,
        detections: None,
        image: None,
        raw: None,
        cutouts: None,
        stage_output: Vec::new(),
        rows: Vec::new(),
    }
}
