//! The thread between the pixel stages and the linker. It does the host's work on a frame that needs no other frame,
//! which would otherwise make those two the slowest steps.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};

use super::messages::{LinkerMessage, PreparedRecord, UncutRecord};
use crate::core::cutout::CutoutPair;
use crate::core::trace;
use crate::pipeline::Plan;
use crate::stages::search::track::IndexedFrame;

/// Indexes each record's detections and cuts their stamps, after which the frame's pixels are free.
pub struct RecordPreparer {
    has_track: bool,
    /// Whether a stage stands between `whiten` and `detect`, so that frame less difference is not the template.
    is_difference_altered: bool,
}

impl RecordPreparer {
    pub fn new(plan: &Plan) -> Self {
        let (whiten, detect) = (plan.search.whiten.as_ref(), plan.search.detect.as_ref());
        Self {
            has_track: plan.search.track.is_some(),
            is_difference_altered: whiten
                .zip(detect)
                .is_some_and(|(whiten, detect)| detect.index > whiten.index + 1),
        }
    }

    /// Passes messages on until either side hangs up, which that side reports.
    pub fn run(
        &self,
        messages: Receiver<LinkerMessage<UncutRecord>>,
        to_linker: SyncSender<LinkerMessage<PreparedRecord>>,
    ) {
        let mut prepared = messages.into_iter().map(|message| match message {
            LinkerMessage::Record(uncut) => {
                let frame = Some(uncut.record.origin.index);
                LinkerMessage::Record(trace::in_span("prepare", frame, || self.prepare(*uncut)).into())
            }
            LinkerMessage::Notice(notice) => LinkerMessage::Notice(notice),
        });
        prepared.try_for_each(|message| to_linker.send(message).ok());
    }

    fn prepare(&self, UncutRecord { mut record, sample }: UncutRecord) -> PreparedRecord {
        if !self.has_track {
            return PreparedRecord { record, indexed: None, sample: None };
        }
        if self.is_difference_altered {
            record.cutouts.iter_mut().flat_map(Arc::make_mut).for_each(CutoutPair::drop_template);
        }
        let (indexed, sample) = (IndexedFrame::of(&record), sample.map(|sample| sample.cut(&record)));
        PreparedRecord { record, indexed, sample }
    }
}
