//! Tells a file that comes too late from one that merely sorts early.
//!
//! A series is the files of one folder whose names differ only in their numbers. A number within a
//! word, as in `M31_007` or `cam2_007`, is part of the name unless it is the last.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::formats::split_image_name;
use crate::sources::files::natural_order;

/// Only so many of the most recent series are remembered.
const MOST_SERIES: usize = 256;

#[derive(Default)]
pub struct FileSeries {
    /// The most recent first.
    ends: VecDeque<SeriesEnd>,
}

/// The last file that was processed of one series.
struct SeriesEnd {
    pattern: PathBuf,
    file: String,
    time: Option<Timestamp>,
}

impl FileSeries {
    /// Notes that `file`, taken at `time`, is processed.
    pub fn extend(&mut self, file: &str, time: Option<Timestamp>) {
        let pattern = pattern(file);
        let before = self.ends.iter().position(|end| end.pattern == pattern);
        let time = time.or(before.and_then(|before| self.ends.remove(before)?.time));
        self.ends.push_front(SeriesEnd { pattern, file: file.into(), time });
        self.ends.truncate(MOST_SERIES);
    }

    /// Whether `file` belongs before the last of its series.
    pub fn is_late(&self, file: &str, time: Option<Timestamp>) -> bool {
        let end = self.end(file).filter(|end| natural_order(Path::new(file), Path::new(&end.file)).is_lt());
        end.is_some_and(|end| match time.zip(end.time) {
            Some((time, last)) => time <= last,
            // Without times, only a counter proves an order.
            None => before_last_number(file) == before_last_number(&end.file),
        })
    }

    /// Whether `time` shows `file` to be newer than the last of its series. If that had the same name, any
    /// other time does, or one wrong date would silence a camera that has one name for every frame.
    pub fn is_newer(&self, file: &str, time: Option<Timestamp>) -> bool {
        let is_after = |end: &SeriesEnd| {
            time.zip(end.time).is_some_and(|(time, last)| time > last || end.file == file && time != last)
        };
        self.end(file).is_some_and(is_after)
    }

    fn end(&self, file: &str) -> Option<&SeriesEnd> {
        let pattern = pattern(file);
        self.ends.iter().find(|end| end.pattern == pattern)
    }
}

/// What the files of a series have in common.
fn pattern(file: &str) -> PathBuf {
    let stem = Path::new(stem(file));
    let name = stem.file_name().unwrap_or_default().to_string_lossy();
    let head = name.rfind(is_digit).map_or(&*name, |last| name[..last].trim_end_matches(is_digit));
    let words = head.split_inclusive(|letter: char| !letter.is_alphanumeric());
    let mut pattern: String = words
        .map(|word| if word.starts_with(is_digit) { word.replace(is_digit, "") } else { word.into() })
        .collect();
    pattern.push_str(name[head.len()..].trim_start_matches(is_digit));
    stem.with_file_name(pattern + "#")
}

fn before_last_number(file: &str) -> &str {
    stem(file).trim_end_matches(|letter| !is_digit(letter)).trim_end_matches(is_digit)
}

fn stem(file: &str) -> &str {
    split_image_name(file).map_or(file, |(stem, _)| stem)
}

fn is_digit(letter: char) -> bool {
    letter.is_ascii_digit()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_earlier_file_of_the_same_series_is_late() {
        let at = |second| Timestamp::from_second(second).ok();
        for (last, file, time, is_late) in [
            ("f10.fits", "f9.fits", at(9), true),
            ("f10.fits", "f9.fits", None, true),
            ("10.png", "9.png", None, true),
            ("n/2026-03-02T00-00-01_-10.1C.fits", "n/2026-03-01T23-59-59_-9.9C.fits", at(9), true),
            ("f10.fits", "f1.fits", at(11), false),
            ("f10.fits", "f11.fits", at(9), false),
            ("M42_010.fits", "M31_001.fits", at(9), false),
            ("NGC 7000_10.tif", "NGC 891_1.tif", None, false),
            ("n2/f10.fits", "n1/f9.fits", at(9), false),
            ("f10_red.fits", "f9_blue.fits", at(9), false),
        ] {
            let mut series = FileSeries::default();
            series.extend(last, at(10));
            series.extend("other_1.fits", at(0));
            assert_eq!(series.is_late(file, time), is_late, "{file} after {last}");
        }
    }

    #[test]
    fn one_wrong_date_does_not_silence_a_camera_with_one_file_name() {
        let (at, mut series) = (|second| Timestamp::from_second(second).ok(), FileSeries::default());
        series.extend("latest.fits", at(1_000_000));
        assert!(series.is_newer("latest.fits", at(11)) && !series.is_newer("latest.fits", at(1_000_000)));
    }
}
