//! Gives each frame its time, from what its file states, from the file's name and from the settings.
//!
//! Times in names look like `cam_20260301_211405.png` or `2026-03-01T21-14-05.250Z.tif`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::config::Config;
use crate::formats::time::{ExposureTiming, StatedTime, add_seconds, parse_timestamp};

/// When one frame was taken.
pub struct FrameTime {
    /// Mid-exposure.
    pub time: Option<Timestamp>,
    /// Where `time` came from.
    pub source: Option<String>,
    /// Seconds since the first frame of its file, if that has several.
    pub elapsed: Option<f64>,
}

impl FrameTime {
    /// The time of a file's first frame, read apart from any input. With no `path`, no name gives a time.
    pub fn of_first(timing: &ExposureTiming, path: Option<&Path>, config: &Config) -> Self {
        let name_time = path.filter(|_| config.time_in_name).and_then(time_of);
        Timestamper::new(config, TimestamperState::default()).next_time(timing, name_time, None)
    }
}

/// Times the frames of one input, which it must be shown in order.
pub struct Timestamper {
    config: Config,
    state: TimestamperState,
    /// The warnings given so far. Each is given only once.
    warnings: Vec<&'static str>,
}

/// What a [`Timestamper`] remembers of the frames so far.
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
    pub fn new(config: &Config, state: TimestamperState) -> Self {
        Self { config: config.clone(), state, warnings: Vec::new() }
    }

    pub fn state(&self) -> &TimestamperState {
        &self.state
    }

    /// Times the next frame, whose file has `name_time` in its name. It is at `position` if that has several.
    pub fn next_time(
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
            None => elapsed.and_then(|elapsed| offset_by(self.state.file_start.clone()?, elapsed)),
        };
        if self.state.frames == 0 {
            self.state.first = own.as_ref().map(|own| own.utc);
        }
        let stated = match self.config.start {
            Some(start) => self
                .since_first(own.map(|own| own.utc), elapsed)
                .and_then(|seconds| offset_by(StatedTime::start(start, "source.start"), seconds)),
            None => own,
        };
        self.state.frames += 1;
        let stated = stated.and_then(|stated| {
            let marks = self.config.time_marks.unwrap_or(stated.marks);
            offset_by(StatedTime { marks, ..stated }, self.config.time_offset)
        });
        FrameTime {
            time: stated.as_ref().and_then(|stated| stated.middle(timing.exposure)),
            source: stated.map(|stated| stated.source),
            elapsed,
        }
    }

    fn time_from_name(&mut self, time: Option<Timestamp>) -> Option<StatedTime> {
        if self.config.time_keyword.is_some() {
            self.warn_once("a file has no time in the card that `source.time_keyword` names");
        }
        let time = time?;
        if self.config.start.is_none() && self.config.time_offset == 0.0 {
            self.warn_once(
                "taking the times in file names as UTC; for local times, set `source.time_offset`",
            );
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
            self.warn_once("`source.start` dates only the first frame; set `source.interval` for the others");
        }
        seconds.or((self.state.frames == 0).then_some(0.0))
    }

    fn warn_once(&mut self, warning: &'static str) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
            tracing::warn!("{warning}");
        }
    }
}

fn offset_by(time: StatedTime, seconds: f64) -> Option<StatedTime> {
    Some(StatedTime { utc: add_seconds(time.utc, seconds)?, ..time })
}

/// The time in each file's name, or none at all if the names don't seem to time their own files.
pub fn times_in_names(paths: &[PathBuf], config: &Config) -> Vec<Option<Timestamp>> {
    let times: Vec<_> = paths.iter().map(|path| config.time_in_name.then(|| time_of(path))?).collect();
    if are_plausible(times.iter().copied().flatten()) { times } else { vec![None; paths.len()] }
}

/// Reads the times in the names of files that come one by one. Once the names prove not to be times, it
/// ignores them for good.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileNameTimes {
    first: Option<Timestamp>,
    /// The latest time, unless that is also the first.
    last: Option<Timestamp>,
    #[serde(rename = "are_refuted")]
    is_unreliable: bool,
}

impl FileNameTimes {
    /// The time in the name of the next file, checked against some of the names `ahead` of it.
    pub fn read<'a>(&mut self, file: &Path, ahead: impl Iterator<Item = &'a Path>) -> Option<Timestamp> {
        let time = time_of(file)?;
        let known = [self.first, self.last, Some(time)].into_iter().flatten();
        self.is_unreliable = self.is_unreliable || !are_plausible(known.chain(ahead.filter_map(time_of)));
        *(if self.first.is_none() { &mut self.first } else { &mut self.last }) = Some(time);
        (!self.is_unreliable).then_some(time)
    }

    /// Whether `file` would be the first with a time in its name.
    pub fn would_start_with(&self, file: &Path) -> bool {
        self.first.is_none() && time_of(file).is_some()
    }
}

fn are_plausible(mut times: impl Iterator<Item = Timestamp>) -> bool {
    // Names that share a time tell when the capture began, or are coarser than the cadence.
    let mut seen = HashSet::new();
    let repeats = !times.all(|time| seen.insert(time));
    // A date and a six-digit counter look like the first seconds of the day.
    let counts = seen.len() > 1 && seen.iter().min().is_some_and(|first| first.as_second() % 86_400 <= 1);
    !repeats && !counts
}

fn time_of(path: &Path) -> Option<Timestamp> {
    time_in(&path.file_name()?.to_string_lossy())
}

fn time_in(name: &str) -> Option<Timestamp> {
    let follows_digit = |start: usize| name[..start].ends_with(is_digit);
    name.match_indices(is_digit)
        .filter(|&(start, _)| !follows_digit(start))
        .find_map(|(start, _)| time_at(&name[start..]))
}

/// Reads the year down to the second, with or without a separator between fields.
fn time_at(mut text: &str) -> Option<Timestamp> {
    let mut field = |digits| {
        let (field, rest) =
            text.trim_start_matches(['-', '_', '.', ':', ' ', 'T', 'h', 'm']).split_at_checked(digits)?;
        text = rest;
        field.chars().all(is_digit).then_some(field)
    };
    let year = field(4).filter(|year| ("1990".."2100").contains(year))?;
    let [month, day, hour, minute, second] = [field(2)?, field(2)?, field(2)?, field(2)?, field(2)?];
    // Digits after any other separator may as well be a counter.
    let decimals = text.strip_prefix('.').unwrap_or(text);
    let (fraction, rest) =
        decimals.split_at(decimals.find(|letter| !is_digit(letter)).unwrap_or(decimals.len()));
    let half_of_day =
        rest.trim_start_matches([' ', '_']).split(|letter: char| !letter.is_alphabetic()).next();
    if matches!(half_of_day, Some("AM" | "PM" | "am" | "pm")) || rest.starts_with('+') {
        return None;
    }
    parse_timestamp(&format!("{year}-{month}-{day}T{hour}:{minute}:{second}.{fraction}"))
}

fn is_digit(letter: char) -> bool {
    letter.is_ascii_digit()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_usual_spellings() {
        for (name, clock) in [
            ("cam3_20260301_211405.png", "21:14:05"),
            ("é 0042 2026-03-01T21-14-05.250Z.tif", "21:14:05.25"),
            ("20260301211405250.jpg", "21:14:05.25"),
            ("2026_03_01 21h14m05s.ser", "21:14:05"),
            ("Light_2026-03-01_21-14-05_007.fits", "21:14:05"),
        ] {
            assert_eq!(time_in(name), Some(format!("2026-03-01T{clock}Z").parse().unwrap()), "{name}");
        }
    }

    #[test]
    fn guesses_nothing() {
        for name in [
            "20260301_0042.png",
            "20261301_211405.png",
            "920260301211405.png",
            "2026-03-01 09.14.05 PM.png",
            "2026-03-01T21-14-05+0200.png",
        ] {
            assert_eq!(time_in(name), None, "{name}");
        }
    }

    #[test]
    fn counters_and_shared_times_are_no_times() {
        let timed = |names: [&str; 2]| {
            times_in_names(&names.map(PathBuf::from), &Config::default()).iter().flatten().count()
        };
        assert_eq!(timed(["20260301_235959.png", "20260302_000000.png"]), 2);
        assert_eq!(timed(["20260301_000001.png", "20260301_000002.png"]), 0);
        assert_eq!(timed(["20260301_211405_1.png", "20260301_211405_2.png"]), 0);
    }
}
