//! Times in file names, such as `cam_20260301_211405.png` and `2026-03-01T21-14-05.250Z.tif`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::formats::time::parse_timestamp;

/// The time in each file's name, or none at all if the names don't seem to time their own files.
pub fn times_in_names(paths: &[PathBuf]) -> Vec<Option<Timestamp>> {
    let times: Vec<_> = paths.iter().map(|path| time_of(path)).collect();
    if are_credible(times.iter().copied().flatten()) { times } else { vec![None; paths.len()] }
}

/// The same for files that come one by one. Once their names lose its trust, they never regain it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileNameTimes {
    first: Option<Timestamp>,
    /// Unless it is the first.
    last: Option<Timestamp>,
    are_refuted: bool,
}

impl FileNameTimes {
    /// The time in the name of the next file, judged beside some of those `ahead` of it.
    pub fn read<'a>(&mut self, file: &Path, ahead: impl Iterator<Item = &'a Path>) -> Option<Timestamp> {
        let time = time_of(file)?;
        let known = [self.first, self.last, Some(time)].into_iter().flatten();
        self.are_refuted = self.are_refuted || !are_credible(known.chain(ahead.filter_map(time_of)));
        *(if self.first.is_none() { &mut self.first } else { &mut self.last }) = Some(time);
        (!self.are_refuted).then_some(time)
    }

    /// Whether `file` would be the first with a time in its name.
    pub fn would_start_with(&self, file: &Path) -> bool {
        self.first.is_none() && time_of(file).is_some()
    }
}

fn are_credible(mut times: impl Iterator<Item = Timestamp>) -> bool {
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
        let timed = |names: [&str; 2]| times_in_names(&names.map(PathBuf::from)).iter().flatten().count();
        assert_eq!(timed(["20260301_235959.png", "20260302_000000.png"]), 2);
        assert_eq!(timed(["20260301_000001.png", "20260301_000002.png"]), 0);
        assert_eq!(timed(["20260301_211405_1.png", "20260301_211405_2.png"]), 0);
    }
}
