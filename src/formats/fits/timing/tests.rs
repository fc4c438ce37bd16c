use std::fs;

use jiff::Timestamp;

use super::exposure_timing;
use crate::core::frame::{FrameOrigin, Shape};
use crate::formats::ReadOptions;
use crate::formats::fits::header::FitsHeader;
use crate::formats::fits::write_f32;
use crate::formats::fixtures::{fits_image, frames, saved};
use crate::formats::time::{ExposureMoment, ExposureTiming};

/// Cards are given between bars, with `@` for the day and the hour.
fn cards(text: &str) -> Vec<String> {
    let card =
        |card: &str| card.split_once('=').map(|(keyword, value)| format!("{keyword:<8}= {value}")).unwrap();
    text.replace('@', "2026-04-02T22:").split(" | ").map(card).collect()
}

fn read_with(text: &str, options: &ReadOptions, frames: u64) -> ExposureTiming {
    exposure_timing(&FitsHeader::of_lines(cards(text).iter().map(String::as_bytes)), options, frames)
}

fn read(text: &str) -> ExposureTiming {
    read_with(text, &ReadOptions::default(), 1)
}

fn at(minute_and_second: &str) -> Option<Timestamp> {
    Some(format!("2026-04-02T22:{minute_and_second}Z").parse().unwrap())
}

/// Headers that leave no doubt, with their mid-exposures.
#[rustfmt::skip]
const CERTAIN: &[(&str, &str)] = &[
    ("EXPTIME=20 | DATE-OBS='@00:00' / start of exposure, not its end", "00:10"),
    ("EXPTIME=20 | DATE-OBS='@00:10' / Mid-exposure", "00:10"),
    ("EXPTIME=20 | DATE-OBS='@00:20' / when the shutter closed", "00:10"),
    ("EXPTIME=20 | DATE-OBS='2026-04-02' | TIME-OBS='22:00:20' / UT at end", "00:10"),
    ("EXPTIME=20 | DATE-OBS='@00:10' | DATE-BEG='@00:00'", "00:10"),
    ("EXPTIME='1,5' | DATE-OBS='@00:00,125'", "00:00.875"),
    ("DATE-BEG='@00:00' | DATE-END='@00:08'", "00:04"),
    ("EXPTIME=20 | DATE-OBS='@00:00' | DATE-END='@00:26'", "00:10"),
    // Stacks.
    ("EXPTIME=90 | DATE-OBS='@00:00' | DATE-AVG='@03:00' | DATE-END='@08:00'", "03:00"),
    ("EXPTIME=90 | DATE-OBS='@00:00' | DATE-END='@02:00' | STACKCNT=9", "01:00"),
    ("EXPTIME=90 | JD_UTC=2461133.41875", "03:00"),
    ("EXPTIME=90 | DATE-OBS='@00:00' | JD_UTC=2461133.41875 | NCOMBINE=3", "03:00"),
    // A middle with too few digits, and one at the Sun.
    ("EXPTIME=1 | DATE-OBS='@00:00.25' | DATE-AVG='@00:01'", "00:00.75"),
    ("EXPTIME=20 | DATE-OBS='@00:00' | JD=2461133.41875 / Heliocentric, at mid-exposure", "00:10"),
    // The order of day and month.
    ("DATE-OBS='04/02/2026' / MM/DD/YYYY | UT='22:00:00'", "00:00"),
    ("DATE-OBS='04/02/26' / mm/dd/yy | UT='22:00:00'", "00:00"),
    ("DATE-OBS='26/04/02' / yy/mm/dd | UT='22:00:00'", "00:00"),
    ("DATE-OBS='02.04.2026 22:00:00' / dd.mm.yyyy", "00:00"),
    ("DATE-OBS='04/02/2026 22:00:00' | DATE='2026-04-03'", "00:00"),
    ("DATE-OBS='04/02/26' | UT='22:00:00' | MJD=61132", "00:00"),
    // GPS by N.I.N.A., by INDI, and by an INDI that repeats the start.
    ("EXPTIME=2 | DATE-AVG='@00:01' | GPS_SUTC='@00:04' | GPS_EUTC='@00:06.2' | GPS_SST='locked and valid'", "00:05.1"),
    ("DATE-OBS='@00:00' | GPS_ST='@00:04' | GPS_ET='@00:06' | GPS_SFLG=51", "00:05"),
    ("EXPTIME=2 | DATE-OBS='@00:00' | GPS_ST='@00:04' | GPS_ET='@00:04'", "00:05"),
    ("EXPTIME=2 | TIMESYS='TAI' | DATE-OBS='@00:37' | GPS_ST='@00:04'", "00:05"),
];

/// Headers with their mid-exposures, and a part of the one doubt about each.
#[rustfmt::skip]
const DOUBTFUL: &[(&str, &str, &str)] = &[
    ("DATE-OBS='@00:00' | GPS_SUTC='@00:04' | GPS_SST='not locked but data valid'", "00:00", "not locked"),
    ("DATE-OBS='@00:00' | GPS_ST='@00:04' | GPS_SFLG=17", "00:00", "not locked"),
    ("DATE-OBS='@00:00' | GPS_ST='1995-10-10T00:00:04'", "00:00", "over a day"),
    ("DATE-OBS='@00:00' | GPS_ST='@00:04' | GPS_ET='@00:03'", "00:00", "closes before"),
    ("EXPTIME=2 | GPS_ST='@00:04' | GPS_ET='@00:30'", "00:05", "GPS_ET contradicts GPS_ST"),
    ("EXPTIME=10 | DATE-OBS='@00:00' | CREATOR='ZWO Seestar S50'", "00:05", "Seestar"),
    ("EXPTIME=10 | DATE-OBS='@00:00' / Image created time", "00:05", "Seestar"),
    ("DATE-OBS='@00:00' | MJD-OBS=61132.75000", "00:00", "MJD-OBS contradicts DATE-OBS"),
    ("EXPTIME=10 | DATE-OBS='@00:00' | DATE-AVG='1970-01-01T00:00:00'", "00:05", "DATE-AVG contradicts"),
    ("EXPTIME=10 | DATE-OBS='@00:10' | DATE-AVG='@00:05'", "00:05", "DATE-OBS contradicts"),
    ("EXPTIME=60 | DATE-OBS='@00:00' | DATE-END='@00:00'", "00:30", "DATE-END contradicts"),
    ("EXPTIME=90 | DATE-OBS='@00:00' | DATE-END='@08:00'", "04:00", "as a stack"),
];

#[test]
fn the_best_card_gives_mid_exposure() {
    for (text, middle) in CERTAIN {
        let timing = read(text);
        assert_eq!((timing.middle(), timing.doubts), (at(middle), vec![]), "{text}");
    }
}

#[test]
fn a_doubtful_time_comes_with_the_reason() {
    for (text, middle, reason) in DOUBTFUL {
        let timing = read(text);
        assert_eq!(timing.middle(), at(middle), "{text}");
        assert!(matches!(&timing.doubts[..], [doubt] if doubt.contains(reason)), "{text}: {timing:?}");
    }
}

#[test]
fn a_date_that_may_be_in_either_order_is_refused() {
    let timing = read("DATE-OBS='04/02/2026' | TIME-OBS='22:00:00'");
    assert!(timing.stated.is_none() && timing.doubts[0].contains("day or its month"), "{timing:?}");
}

#[test]
fn the_exposure_is_read_in_its_own_unit() {
    for text in [
        "EXPTIME=120000000 / [us]",
        "EXPTIME=120000000 / exposure, \u{b5}s",
        "EXPTIME=120000000 / in micro-seconds",
        "EXPTIME=120000 / the camera's exposure in milliseconds",
        "EXPTIME=120 / min exposure (s)",
        "EXPTIME='120000 ms'",
        "EXPOSURE=2,0 / [min]",
        "XPOSURE=2 | TIMEUNIT='min'",
        "XPOSURE=120 / [s] | TIMEUNIT='d'",
        "EXPTIME=120 | TIMEUNIT='d'",
    ] {
        assert!((read(text).exposure.unwrap() - 120.0).abs() < 1e-9, "{text}");
    }
}

#[test]
fn the_middle_of_a_cube_is_not_that_of_its_first_frame() {
    let text = "EXPTIME=2 | DATE-OBS='@00:00' | DATE-AVG='@01:40' | DATE-END='@03:20'";
    let timing = read_with(text, &ReadOptions::default(), 100);
    assert_eq!((timing.middle(), timing.doubts), (at("00:01"), vec![]));
}

#[test]
fn what_the_user_says_of_the_usual_card_is_applied_to_no_other() {
    let options = ReadOptions { time_marks: Some(ExposureMoment::End), ..ReadOptions::default() };
    let timing = read_with("DATE-OBS='@00:10' | DATE-AVG='@00:05' | CREATOR='Seestar'", &options, 1);
    assert_eq!((timing.stated.map(|stated| stated.utc), timing.doubts), (at("00:10"), vec![]));
}

#[test]
fn a_written_frame_reads_back_with_the_time_that_it_was_given() {
    let texts = CERTAIN.iter().map(|case| case.0).chain(DOUBTFUL.iter().map(|case| case.0));
    for text in texts.chain(["XPOSURE=2 | TIMEUNIT='min' | DATE-BEG='@00:00'"]) {
        let cards = cards(text);
        let file = fits_image(8, &[1, 1], &Vec::from_iter(cards.iter().map(String::as_str)), &[0]);
        let original = frames(&file).remove(0).metadata;
        for time in [original.timing.middle(), at("40:00.5"), None] {
            let (exposure, cards, file) = (original.timing.exposure, original.cards.clone(), saved(&[]));
            let origin = FrameOrigin { time, exposure, cards, ..FrameOrigin::default() };
            write_f32(file.path(), Shape { width: 1, height: 1 }, &[1.0], &origin).unwrap();
            let copy = frames(&fs::read(file.path()).unwrap()).remove(0).metadata.timing;
            assert_eq!((copy.middle(), copy.exposure), (time, exposure), "{text}");
        }
    }
}
