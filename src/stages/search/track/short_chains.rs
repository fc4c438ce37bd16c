//! Bright objects that were seen in too few frames for a tracklet. They are listed, so that the miss can be understood.

use std::iter::successors;

use super::history::DetectionHistory;
use super::linked_detection::LinkedDetection;
use super::tracklet::to_track;
use crate::core::rejection::{RejectedCandidate, RejectionReason};
use crate::stages::common::motion::LinearMotion;

/// Only this many of a frame's most significant detections are tried. Where there are more, chance lines some up.
const MAX_PER_FRAME: usize = 16;
/// A detection is in line with two others if it lies within this many of its sigmas of where they lead, and the error
/// of a streak's middle.
const IN_LINE: f64 = 1.0;

/// Claims and returns the chains that begin in a frame: three or more bright detections in line, in consecutive frames.
///
/// Call it only when no tracklet can reach back to that frame any more.
pub fn take_short_chains(
    history: &mut DetectionHistory,
    serial: u64,
    interval: f64,
) -> Vec<RejectedCandidate> {
    let (mut chains, mut seconds) = (Vec::new(), bright_detections(history, serial + 1));
    for first in bright_detections(history, serial) {
        let apart = seconds.iter().filter(|second| !first.overlaps(second));
        let Some(links) = apart.map(|&second| grow(history, first, second)).find(|links| links.len() >= 3)
        else {
            continue;
        };
        links.iter().for_each(|link| history.claim(link, [0.0; 2]));
        seconds.retain(|second| history.is_free(second));
        chains.push(RejectedCandidate::new(&to_track(&links, interval), RejectionReason::TooShort));
    }
    chains
}

/// Those of a frame that have just appeared, and are not claimed.
fn bright_detections(history: &DetectionHistory, serial: u64) -> Vec<LinkedDetection> {
    let Some(frame) = history.frame(serial) else { return Vec::new() };
    let standouts = frame.free_standouts().take(MAX_PER_FRAME);
    standouts.map(|peak| frame.link(peak.slot)).filter(LinkedDetection::is_bright).collect()
}

/// A pair, and the bright detections that go on from it.
fn grow(history: &DetectionHistory, first: LinkedDetection, second: LinkedDetection) -> Vec<LinkedDetection> {
    let next = |last: &LinkedDetection| {
        let frame = history.frame(last.serial + 1)?;
        let motion = LinearMotion::through((first.time, first.position), (last.time, last.position));
        let radius = IN_LINE * last.width() + first.end_error() + 2.0 * last.end_error();
        frame.free_link(frame.nearest(motion.at_time(frame.time), radius)?).filter(LinkedDetection::is_bright)
    };
    [first].into_iter().chain(successors(Some(second), next)).collect()
}
