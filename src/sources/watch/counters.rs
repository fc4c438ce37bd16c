//! Tells a file that comes too late from a counter that starts again, and from a clock that has stepped back.
//!
//! A file is late only if its number is one that the counter of its series has skipped, and its time is no later
//! than that of the last file.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};

use crate::sources::copies::{series_pattern, split_counter};

/// Only this many of the most recent series, and of the gaps in each, are remembered.
const MAX_SERIES: usize = 256;
const MAX_GAPS: usize = 64;
/// A file from before the first of its series is of another session if it is this much older than the last.
const SESSION_GAP: SignedDuration = SignedDuration::from_mins(10);

/// The counters of the files that have been processed.
#[derive(Default)]
pub struct FileCounters {
    /// The most recent first.
    series: VecDeque<SeriesCounter>,
}

/// One series' counter since it last started.
struct SeriesCounter {
    pattern: PathBuf,
    /// What stood before the number in the last name.
    prefix: String,
    first: u64,
    last: u64,
    time: Option<Timestamp>,
    /// Whether the last step, if there was one, was 1. Numbers that always leap are times, and skip nothing.
    is_counting: bool,
    gaps: VecDeque<Range<u64>>,
}

impl FileCounters {
    /// Notes that `file`, taken at `time`, is processed.
    pub fn advance(&mut self, file: &str, time: Option<Timestamp>) {
        let Some((prefix, number)) = split_counter(file) else { return };
        let (pattern, prefix) = (series_pattern(file), prefix.into());
        let place = self.series.iter().position(|series| series.pattern == pattern);
        let before = place.and_then(|place| self.series.remove(place)).filter(|before| before.last <= number);
        let gaps = VecDeque::new();
        let mut series =
            SeriesCounter { pattern, prefix, first: number, last: number, time, is_counting: true, gaps };
        if let Some(before) = before {
            (series.first, series.gaps) = (before.first, before.gaps);
            series.is_counting = number - before.last <= 1;
            if before.is_counting && !series.is_counting {
                series.gaps.push_front(before.last + 1..number);
                series.gaps.truncate(MAX_GAPS);
            }
        }
        self.series.push_front(series);
        self.series.truncate(MAX_SERIES);
    }

    /// Whether `file`, taken at `time`, belongs before the last of its series.
    pub fn is_late(&self, file: &str, time: Option<Timestamp>) -> bool {
        let pattern = series_pattern(file);
        let series = self.series.iter().find(|series| series.pattern == pattern);
        let Some((series, (prefix, number))) = series.zip(split_counter(file)) else { return false };
        let is_skipped = series.gaps.iter().any(|gap| gap.contains(&number));
        match time.zip(series.time) {
            Some((time, last)) if is_skipped => time <= last,
            // A counter that has rolled over comes back to far lower numbers.
            Some((time, last)) => {
                (series.first.saturating_sub(MAX_GAPS as u64)..series.first).contains(&number)
                    && series.is_counting
                    && time < last
                    && last.duration_since(time) < SESSION_GAP
            }
            None => is_skipped && prefix == series.prefix,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_its_counter_has_skipped_is_late() {
        let at = |second| Timestamp::from_second(second).ok();
        for (earlier, file, time, is_late) in [
            ("f7.fits f8.fits f10.fits", "f9.fits", at(999), true),
            ("f7.fits f8.fits f10.fits", "f9.fits", None, true),
            ("8.png 10.png", "9.png", None, true),
            ("L_-10.1C_1.fits L_-9.9C_3.fits", "L_-10.0C_2.fits", at(999), true),
            ("f5.fits f6.fits", "f4.fits", at(999), true),
            ("f5.fits f6.fits", "f4.fits", at(0), false),
            ("f8.fits f10.fits", "f9.fits", at(1001), false),
            ("f9.fits f10.fits", "f11.fits", at(999), false),
            ("f0.tif f1.tif f2.tif", "f0.tif", None, false),
            ("f0.fits f1.fits f2.fits", "f0.fits", at(999), false),
            ("f0.tif f2.tif f0.tif", "f1.tif", None, false),
            ("IMG_9998.tif IMG_9999.tif", "IMG_0000.tif", None, false),
            ("IMG_9998.fits IMG_9999.fits", "IMG_0000.fits", at(999), false),
            ("L_-10.0C_1.fits L_-10.2C_2.fits", "L_-10.1C_3.fits", at(999), false),
            ("t_211400.fits t_211405.fits t_211410.fits t_211415.fits", "t_211412.fits", at(999), false),
            ("M42_008.fits M42_010.fits", "M31_009.fits", at(999), false),
            ("NGC 7000_8.tif NGC 7000_10.tif", "NGC 891_9.tif", None, false),
            ("n2/f8.fits n2/f10.fits", "n1/f9.fits", at(999), false),
            ("f8_red.fits f10_red.fits", "f9_blue.fits", at(999), false),
        ] {
            let mut counters = FileCounters::default();
            earlier.split(' ').for_each(|file| counters.advance(file, at(1000)));
            counters.advance("other_1.fits", at(0));
            assert_eq!(counters.is_late(file, time), is_late, "{file} after {earlier}");
        }
    }
}
