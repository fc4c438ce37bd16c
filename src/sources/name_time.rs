//! Times in file names, such as `cam_20260301_211405.png` and `2026-03-01T21-14-05.250Z.tif`.

use std::collections::HashSet;
use std::path::PathBuf;

use jiff::Timestamp;

use crate::formats::time::parse_timestamp;

/// The time in each file's name, or none at all if the names don't seem to time their own files.
pub fn times_in_names(paths: &[PathBuf]) -> Vec<Option<Timestamp>> {
    let times: Vec<_> = paths.iter().map(|path| time_in(&path.file_name()?.to_string_lossy())).collect();
    // Names that share a time tell when the capture began, or are coarser than the cadence.
    let mut seen = HashSet::new();
    let repeats = !times.iter().flatten().all(|time| seen.insert(time));
    // A date and a six-digit counter look like the first seconds of the day.
    let counts = seen.len() > 1 && seen.iter().min().is_some_and(|first| first.as_second() % 86_400 <= 1);
    if repeats || counts { vec![None; paths.len()] } else { times }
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
