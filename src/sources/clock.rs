//! Gives each frame its time, from what its file states, from the file's name and from the settings.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Config;
use super::name_time::times_in_names;
use crate::formats::time::{ExposureTiming, StatedTime, add_seconds};

/// When one frame was taken.
pub struct FrameTime {
    /// Mid-exposure.
    pub time: Option<Timestamp>,
    /// Where `time` came from.
    pub source: Option<String>,
    /// Seconds since the first frame of its file, if that has several.
    pub elapsed: Option<f64>,
}

/// Times the frames of one input, which it must be shown in order.
pub struct Timestamper {
    config: Config,
    /// For each file.
    name_times: Vec<Option<Timestamp>>,
    state: TimestamperState,
    /// Each of these is said only once.
    remarks: Vec<&'static str>,
}

/// What a clock remembers of the frames so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimestamperState {
    frames: u64,
    files: u64,
    /// The first frame's own time.
    first: Option<Timestamp>,
    /// The time of the current file's first frame.
    file_start: Option<StatedTime>,
}

impl Timestamper {
    /// For an input of the given files.
    pub fn new(paths: &[PathBuf], config: &Config) -> Self {
        let name_times = if config.time_in_name { times_in_names(paths) } else { Vec::new() };
        Self { name_times, ..Self::resume(config, TimestamperState::default()) }
    }

    pub(super) fn resume(config: &Config, state: TimestamperState) -> Self {
        Self { config: config.clone(), name_times: Vec::new(), state, remarks: Vec::new() }
    }

    pub(super) fn state(&self) -> &TimestamperState {
        &self.state
    }

    /// Times the next frame, which is in the file numbered `file`, at `position` if that has several.
    pub fn read(&mut self, timing: &ExposureTiming, file: usize, position: Option<u64>) -> FrameTime {
        self.time(timing, self.name_times.get(file).copied().flatten(), position)
    }

    /// Times the next frame, whose file has `name_time` in its name.
    pub(super) fn time(
        &mut self,
        timing: &ExposureTiming,
        name_time: Option<Timestamp>,
        position: Option<u64>,
    ) -> FrameTime {
        let is_first_of_file = position.unwrap_or(0) == 0;
        if is_first_of_file {
            self.state.files += 1;
            self.state.file_start = timing.stated.clone().or_else(|| self.time_from_name(name_time));
        }
        let elapsed = position.and_then(|position| self.elapsed(timing, position));
        let own = match &timing.stated {
            _ if is_first_of_file => self.state.file_start.clone(),
            Some(stated) => Some(stated.clone()),
            None => {
                self.state.file_start.clone().zip(elapsed).and_then(|(start, elapsed)| later(start, elapsed))
            }
        };
        if self.state.frames == 0 {
            self.state.first = own.as_ref().map(|own| own.utc);
        }
        let stated = match self.config.start {
            Some(start) => self
                .since_first(own.map(|own| own.utc), elapsed)
                .and_then(|seconds| later(StatedTime::start(start, "source.start"), seconds)),
            None => own,
        };
        self.state.frames += 1;
        let stated = stated.and_then(|stated| {
            let marks = self.config.time_marks.unwrap_or(stated.marks);
            later(StatedTime { marks, ..stated }, self.config.time_offset)
        });
        FrameTime {
            time: stated.as_ref().and_then(|stated| stated.middle(timing.exposure)),
            source: stated.map(|stated| stated.source),
            elapsed,
        }
    }

    fn time_from_name(&mut self, time: Option<Timestamp>) -> Option<StatedTime> {
        if self.config.time_keyword.is_some() {
            self.remark("a file has no time in the card that `source.time_keyword` names");
        }
        let time = time?;
        if self.config.start.is_none() && self.config.time_offset == 0.0 {
            self.remark("taking the times in file names as UTC; for local times, set `source.time_offset`");
        }
        Some(StatedTime::start(time, "the file's name, taken as UTC"))
    }

    fn elapsed(&self, timing: &ExposureTiming, position: u64) -> Option<f64> {
        let measured = timing.stated.as_ref().zip(self.state.file_start.as_ref());
        let measured = measured.map(|(stated, start)| stated.utc.duration_since(start.utc).as_secs_f64());
        measured.or(self.config.interval.map(|interval| interval * position as f64)).or(timing.elapsed)
    }

    /// Seconds since the input's first frame, for a frame whose file gives it the time `own`.
    fn since_first(&mut self, own: Option<Timestamp>, elapsed: Option<f64>) -> Option<f64> {
        let measured = own.zip(self.state.first).map(|(own, first)| own.duration_since(first).as_secs_f64());
        let counted = self.config.interval.map(|interval| interval * self.state.frames as f64);
        let seconds = measured.or(counted).or(elapsed.filter(|_| self.state.files == 1));
        if self.state.frames > 0 && seconds.is_none() {
            self.remark("`source.start` dates only the first frame; set `source.interval` for the others");
        }
        seconds.or((self.state.frames == 0).then_some(0.0))
    }

    fn remark(&mut self, remark: &'static str) {
        if !self.remarks.contains(&remark) {
            self.remarks.push(remark);
            tracing::warn!("{remark}");
        }
    }
}

fn later(time: StatedTime, seconds: f64) -> Option<StatedTime> {
    Some(StatedTime { utc: add_seconds(time.utc, seconds)?, ..time })
}
