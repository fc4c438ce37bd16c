//! What can be worked out of a frame without the others, and so on another thread than the linker's.

use super::frame_detections::{ClassCounts, FrameDetections};
use crate::core::frame::FrameRecord;

/// A searched frame, ready for the linker.
pub struct IndexedFrame {
    pub(super) detections: FrameDetections,
    pub(super) class_counts: ClassCounts<u32>,
}

impl IndexedFrame {
    /// `None` if the frame was not searched.
    pub fn of(record: &FrameRecord) -> Option<Self> {
        let (mut detections, class_counts) = FrameDetections::new(record, record.detections.as_ref()?);
        detections.claim_glare();
        Some(Self { detections, class_counts })
    }
}
