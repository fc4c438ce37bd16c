//! Keeps a faulty clock from splitting tracks, and its times out of the tables. The frames of every feed pass here.
//!
//! Before the stages, a [`StampCheck`] compares each stamp with those around it, and gives the frame a *steady
//! time*, which never steps. A step forward looks like a pause to it, so after the stages the [`movers`] tell which
//! it was. Wherever the steady time and the stated one then part, the clock has stepped.

mod movers;
mod stamps;

use std::mem;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tracing::warn;

use self::movers::RecentDetections;
pub use self::stamps::StampCheck;
use crate::core::frame::{Detection, FrameOrigin, FrameRecord, Pose};
use crate::formats::time::add_seconds;
use crate::sources::is_stream;

/// Nothing shows whether a clock was right before a step or after it, and no track may mix the two. So the later
/// times are left out, until the sequence ends or the clock has kept its new setting for this many frames.
const UNTIMED_FRAMES: u64 = 1000;
/// In seconds. A smaller change of a clock's offset is rounding.
const MIN_STEP: f64 = 1e-3;
/// A file's first frame is stamped as it arrives, and the others follow at a nominal rate. So with a sound clock the
/// next file may start early or late by this share of the file's length, up to a second.
const FILE_START_JITTER: f64 = 0.05;

/// The clock of the sequence that is under way. It must be shown every record, in order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SequenceClock {
    sequence: u32,
    recent: RecentDetections,
    /// Seconds in all by which the movers have shown it to step forward.
    stepped_forward: f64,
    /// Seconds by which the last stated time was ahead of the steady one.
    offset: Option<f64>,
    step: Option<ClockStep>,
    /// When the last frame's file starts, if it is one of several frames.
    file_start: Option<Timestamp>,
    #[serde(skip)]
    warned_of_no_time: bool,
}

/// A step after which times are being left out.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct ClockStep {
    frame: u64,
    offset_before: f64,
}

impl SequenceClock {
    /// Puts the record's steady time right, and takes its time away if that can't be trusted.
    pub fn check(&mut self, record: &mut FrameRecord) {
        let FrameRecord { origin, sequence, detections, pose, .. } = record;
        if *sequence != self.sequence {
            *self =
                Self { sequence: *sequence, warned_of_no_time: self.warned_of_no_time, ..Self::default() };
        }
        if let Some(pause) = origin.pause {
            match detections.as_ref().is_some_and(|found| self.has_stepped_forward(origin, found, *pose)) {
                true => self.stepped_forward += pause.seconds,
                false => self.recent.clear(),
            }
        }
        origin.steady_time = origin.steady_time.and_then(|time| add_seconds(time, -self.stepped_forward));
        if let Some(found) = detections {
            self.recent.add(origin, found, *pose);
            if origin.steady_time.is_none() && !mem::replace(&mut self.warned_of_no_time, true) {
                warn!(
                    "{} has no time, so what is found in such frames has none and can't be submitted; \
                    `skysift inspect` shows what is read, and `source.start` can give one",
                    origin.source
                );
            }
        }
        self.note_step(origin);
        self.leave_out_time(origin);
    }

    /// Whether the movers show that the pause before this frame, the next of the sequence, never was.
    pub fn has_stepped_forward(
        &self,
        origin: &FrameOrigin,
        detections: &[Detection],
        pose: Option<Pose>,
    ) -> bool {
        self.recent.rule_out_pause(origin, detections, pose)
    }

    /// Whether anything is moving by which a pause could be tested.
    pub fn has_movers(&self) -> bool {
        self.recent.has_movers()
    }

    fn note_step(&mut self, origin: &mut FrameOrigin) {
        let Some((time, steady)) = origin.time.zip(origin.steady_time) else { return };
        let offset = time.duration_since(steady).as_secs_f64();
        let before = self.offset.replace(offset).unwrap_or(offset);
        let seconds = (offset - before).abs();
        let since_last_file = self.note_file_start(time, origin.elapsed).filter(|_| seconds < 1.0);
        if seconds < MIN_STEP {
            return;
        }
        if since_last_file
            .is_some_and(|apart| apart.round() >= 1.0 && (apart - apart.round()).abs() < MIN_STEP)
        {
            origin.add_reason(
                "its file's start is stated in whole seconds, so its times may be up to a second off",
            );
            return;
        }
        if since_last_file.is_some_and(|apart| seconds < FILE_START_JITTER * apart) {
            origin.add_reason(format_args!("its file's start is {seconds:.3} s from the last one's end"));
            return;
        }
        let step =
            format!("the clock steps {} by {seconds:.3} s", if offset < before { "back" } else { "forward" });
        let offset_before = self.step.map_or(before, |earlier| earlier.offset_before);
        let has_returned = (offset - offset_before).abs() < (seconds / 10.0).min(1.0);
        self.step = (!has_returned).then_some(ClockStep { frame: origin.index, offset_before });
        let outcome = match has_returned {
            true => "it is as it was before",
            false => {
                "the times before it are wrong, or those after it, and nothing shows which. The later ones are \
                left out for now, and kept in the column `reason`"
            }
        };
        warn!(frame = origin.index, "{step} at {}: {outcome}", origin.source);
        origin.add_reason(step);
    }

    /// The seconds from the start of the last frame's video or cube to that of this one's.
    fn note_file_start(&mut self, time: Timestamp, elapsed: Option<f64>) -> Option<f64> {
        let start = elapsed.and_then(|elapsed| add_seconds(time, -elapsed));
        let apart = mem::replace(&mut self.file_start, start).zip(start);
        apart.map(|(earlier, later)| later.duration_since(earlier).as_secs_f64())
    }

    fn leave_out_time(&mut self, origin: &mut FrameOrigin) {
        let Some(ClockStep { frame, .. }) = self.step else { return };
        // A stream has this machine's time, which steps when it is set right.
        if origin.index >= frame + UNTIMED_FRAMES || is_stream(&origin.source) && !self.has_movers() {
            self.step = None;
        } else if let Some(time) = origin.time.take() {
            origin.add_reason(format_args!(
                "its time, {time}, may be wrong since the clock's step at frame {frame}"
            ));
        }
    }
}

#[cfg(test)]
mod tests;
