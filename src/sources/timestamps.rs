//! Gives each frame its time, from what its file states, from the file's name and from the settings.
//!
//! Times in names look like `cam_20260301_211405.png` or `2026-03-01T21-14-05.250Z.tif`. In
//! `..._21-14-05_250.png`, the last number is milliseconds unless the other names show that it counts.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::config::Config;
use crate::formats::time::{ExposureMoment, ExposureTiming, StatedTime, add_seconds, parse_timestamp};

/// When one frame was taken.
pub struct FrameTime {
    /// Mid-exposure.
    pub time: Option<Timestamp>,
    /// Where `time` came from.
    pub source: Option<String>,
    /// Seconds, by the file or else by the settings.
    pub exposure: Option<f64>,
    /// Seconds since the first frame of its file, if that has several.
    pub elapsed: Option<f64>,
}

impl FrameTime {
    /// The time of a file's first frame, read apart from any input. With no `path`, no name gives a time.
    pub fn of_first(timing: &ExposureTiming, path: Option<&Path>, config: &Config) -> Self {
        let name_time = path.filter(|_| config.time_in_name).and_then(time_among_neighbours);
        Timestamper::new(config, TimestamperState::default()).next_time(timing, name_time, None)
    }
}

/// Times the frames of one input, which it must be shown in order.
pub struct Timestamper {
    config: Config,
    state: TimestamperState,
    /// The warnings given so far. Each is given only once.
    warnings: Vec<String>,
    /// Whether `start` has dated a frame after the first. One that it then can't date is damaged.
    has_dated_others: bool,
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
        Self { config: config.clone(), state, warnings: Vec::new(), has_dated_others: false }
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
        let exposure = timing.exposure.or(self.config.exposure);
        if self.config.start.is_none() {
            timing.doubts.iter().for_each(|doubt| self.warn_once(doubt));
        }
        if exposure.is_none() && self.config.time_marks.is_some_and(|marks| marks != ExposureMoment::Middle) {
            self.warn_once(
                "`source.time_marks` changes nothing for files that state no exposure; set `source.exposure`",
            );
        }
        FrameTime {
            time: stated.as_ref().and_then(|stated| stated.middle(exposure)),
            exposure,
            source: stated.map(|stated| stated.source),
            elapsed,
        }
    }

    /// Times the frames that follow by a file's first frame, which has this timing.
    pub fn return_to_file(&mut self, first: &ExposureTiming, name_time: Option<Timestamp>) {
        self.state.file_start = first.stated.clone().or_else(|| self.time_from_name(name_time));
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
        self.has_dated_others |= self.state.frames > 0 && seconds.is_some();
        if self.state.frames > 0 && !self.has_dated_others {
            self.warn_once("`source.start` dates only the first frame; set `source.interval` for the others");
        }
        seconds.or((self.state.frames == 0).then_some(0.0))
    }

    fn warn_once(&mut self, warning: &str) {
        if !self.warnings.iter().any(|given| given == warning) {
            self.warnings.push(warning.into());
            tracing::warn!("{warning}");
        }
    }
}

fn offset_by(time: StatedTime, seconds: f64) -> Option<StatedTime> {
    Some(StatedTime { utc: add_seconds(time.utc, seconds)?, ..time })
}

/// The time in each file's name, or none at all if the names don't seem to time their own files.
pub fn times_in_names(paths: &[PathBuf], config: &Config) -> Vec<Option<Timestamp>> {
    let named: Vec<_> = paths.iter().map(|path| config.time_in_name.then(|| time_of(path))?).collect();
    let has_fraction = has_fraction(named.iter().copied().flatten());
    let times: Vec<_> = named.into_iter().map(|named| named?.time(has_fraction)).collect();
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
    /// Whether the number after the seconds is a fraction of one, once a name has had such a number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    has_fraction: Option<bool>,
}

impl FileNameTimes {
    /// The time in the name of the next file, checked against some of the names `ahead` of it.
    pub fn read<'a>(&mut self, file: &Path, ahead: impl Iterator<Item = &'a Path>) -> Option<Timestamp> {
        let (named, ahead) = (time_of(file)?, Vec::from_iter(ahead.filter_map(time_of)));
        if named.suffix.is_some() {
            self.has_fraction.get_or_insert_with(|| has_fraction(ahead.iter().copied().chain([named])));
        }
        let has_fraction = self.has_fraction.unwrap_or(false);
        let (time, ahead) =
            (named.time(has_fraction)?, ahead.iter().filter_map(|named| named.time(has_fraction)));
        let known = [self.first, self.last, Some(time)].into_iter().flatten();
        self.is_unreliable = self.is_unreliable || !are_plausible(known.chain(ahead));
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

/// What a name says of its time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct NamedTime {
    time: Timestamp,
    suffix: Option<NumberAfterSeconds>,
}

/// Three or six digits, which are a fraction of a second or a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct NumberAfterSeconds {
    value: u32,
    digits: u32,
    /// Whether it would pass for a fraction with no other name to go by.
    looks_like_fraction: bool,
}

impl NamedTime {
    fn time(self, has_fraction: bool) -> Option<Timestamp> {
        let fraction =
            |number: NumberAfterSeconds| f64::from(number.value) / f64::from(10_u32.pow(number.digits));
        add_seconds(self.time, self.suffix.filter(|_| has_fraction).map_or(0.0, fraction))
    }
}

impl NumberAfterSeconds {
    /// Reads one at the start of `text`, unless it has a unit or decimals.
    fn read(text: &str) -> Option<Self> {
        let text = text.strip_prefix(['_', '-'])?;
        let rest = text.trim_start_matches(is_digit);
        let number = &text[..text.len() - rest.len()];
        let has_number_after =
            |separator| rest.strip_prefix(separator).is_some_and(|rest| rest.starts_with(is_digit));
        let has_unit = rest.trim_start_matches('Z').starts_with(char::is_alphabetic);
        if !matches!(number.len(), 3 | 6) || has_unit || has_number_after('.') {
            return None;
        }
        let looks_like_fraction = has_number_after('_') || !number.starts_with('0');
        Some(Self { value: number.parse().ok()?, digits: number.len() as u32, looks_like_fraction })
    }
}

/// Whether the numbers after the seconds of these names are fractions. A counter mostly rises by little.
fn has_fraction(names: impl Iterator<Item = NamedTime>) -> bool {
    const MAX_COUNTER_STEP: u32 = 3;
    let mut names = Vec::from_iter(names.filter_map(|named| Some((named.time, named.suffix?))));
    names.sort_unstable();
    let steps =
        || names.array_windows().map(|[(_, earlier), (_, later)]| later.value.wrapping_sub(earlier.value));
    if steps().all(|step| step == 0) {
        return names.first().is_some_and(|(_, number)| number.looks_like_fraction);
    }
    2 * steps().filter(|step| (1..=MAX_COUNTER_STEP).contains(step)).count() < names.len() - 1
}

/// The time in a file's name, read as it is among the other files of its folder.
fn time_among_neighbours(path: &Path) -> Option<Timestamp> {
    let named = time_of(path)?;
    let is_fraction = || {
        let entries = Path::new(".").join(path).parent().and_then(|folder| folder.read_dir().ok());
        let others = entries.into_iter().flatten().filter_map(|entry| time_of(&entry.ok()?.path()));
        has_fraction(others.filter(|other| *other != named).chain([named]))
    };
    named.time(named.suffix.is_some() && is_fraction())
}

fn time_of(path: &Path) -> Option<NamedTime> {
    time_in(&path.file_name()?.to_string_lossy())
}

fn time_in(name: &str) -> Option<NamedTime> {
    let follows_digit = |start: usize| name[..start].ends_with(is_digit);
    name.match_indices(is_digit)
        .filter(|&(start, _)| !follows_digit(start))
        .find_map(|(start, _)| time_at(&name[start..]))
}

/// Reads the year down to the second, with or without a separator between fields.
fn time_at(mut text: &str) -> Option<NamedTime> {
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
    let time = parse_timestamp(&format!("{year}-{month}-{day}T{hour}:{minute}:{second}.{fraction}"))?;
    Some(NamedTime { time, suffix: NumberAfterSeconds::read(text) })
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
            assert_eq!(
                time_in(name).map(|named| named.time),
                Some(format!("2026-03-01T{clock}Z").parse().unwrap()),
                "{name}"
            );
        }
    }

    #[test]
    fn a_damaged_frame_of_a_video_asks_for_no_interval() {
        let warnings = |elapsed: [Option<f64>; 3]| {
            let config = Config { start: Some(Timestamp::UNIX_EPOCH), ..Config::default() };
            let mut timestamper = Timestamper::new(&config, TimestamperState::default());
            for (position, elapsed) in (0..).zip(elapsed) {
                timestamper.next_time(
                    &ExposureTiming { elapsed, ..Default::default() },
                    None,
                    Some(position),
                );
            }
            timestamper.warnings.len()
        };
        assert_eq!((warnings([Some(0.0), Some(0.04), None]), warnings([None; 3])), (0, 1));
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
    fn the_other_names_tell_milliseconds_from_a_counter() {
        for (endings, expected) in [
            ("05_250 05_750 06_250", &[5250, 5750, 6250][..]),
            ("05-007 06-040 07-073", &[5007, 6040, 7073]),
            ("05_000040 05_500045", &[5000, 5500]),
            ("05_250 06_251 07_252", &[5000, 6000, 7000]),
            ("05_001 06_001", &[5000, 6000]),
            ("05_300s 06_120s", &[5000, 6000]),
            ("05_082_0115712", &[5082]),
            ("05_982_0115712 16_222_0115968", &[5982, 16_222]),
            ("05_250", &[5250]),
            ("05_007", &[5000]),
        ] {
            let names = Vec::from_iter(
                endings.split(' ').map(|end| PathBuf::from(format!("FF_20230421_2122{end}.png"))),
            );
            let times = times_in_names(&names, &Config::default());
            let milliseconds =
                Vec::from_iter(times.iter().flatten().map(|time| time.as_millisecond() % 60_000));
            assert_eq!(milliseconds, expected, "{endings}");

            let mut live = FileNameTimes::default();
            let read = |place: usize| {
                live.read(&names[place], names[place + 1..].iter().take(1).map(PathBuf::as_path))
            };
            assert_eq!(Vec::from_iter((0..names.len()).map(read)), times, "{endings}");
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
