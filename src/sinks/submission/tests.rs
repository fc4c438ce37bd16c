use jiff::{SignedDuration, Timestamp};

use super::observation::{rounded_up, spaced};
use super::*;
use crate::core::frame::{Detection, SkyPosition, TrackMethod, TrackPoint};

fn observation(time: &str, ra: f64, dec: f64) -> Observation {
    Observation { time: time.parse().unwrap(), sky: SkyPosition { ra, dec, errors: [4.0, 4.2] }, snr: 10.0 }
}

fn written(format: &dyn SubmissionFormat, observation: Observation) -> String {
    format.track(
        1,
        &[observation],
        &AstrometryProvenance { catalogue: "Gaia3".into(), time_uncertainty: 0.01 },
    )
}

#[test]
fn an_iod_line_has_its_columns() {
    let line =
        written(&iod::Config::default(), observation("2026-03-01T21:14:05.25Z", 150.123456, -5.654321));
    assert_eq!(line, "90001 26 560A   9999 G 20260301211405250 16 25 1000494-053926 17 S\n");
}

#[test]
fn rounding_carries_and_a_small_declination_keeps_its_sign() {
    for (ra, dec, expected) in [
        (359.99999, 0.999999, "0000000+010000"),
        (14.99999, -0.5, "0100000-003000"),
        (0.0, -0.00001, "0000000+000000"),
        (180.0, -90.0, "1200000-900000"),
    ] {
        let line = written(&iod::Config::default(), observation("2026-12-31T23:59:59.9996Z", ra, dec));
        assert_eq!((&line[23..40], &line[47..61]), ("20270101000000000", expected));
    }
    let edge = observation("2026-03-01T23:59:59.9999996Z", 359.99999999, -0.00000001);
    let row = written(&ades::Config::default(), edge);
    assert!(row.contains("|2026-03-02T00:00:00.000000Z|0.010|0.0000000|0.0000000|4.0|4.2|Gaia3|"), "{row}");
    assert!(
        written(&tdm::Config::default(), edge).contains("ANGLE_1 = 2026-03-02T00:00:00.000000 0.0000000\n")
    );
}

#[test]
fn an_uncertainty_is_never_rounded_down_nor_too_wide() {
    let texts = [0.0, 1e-9, 0.0301, 0.4, 9.99, 123.4, 1e9].map(|value| rounded_up(value, 4));
    assert_eq!(texts, ["0.0001", "0.0001", "0.031", "0.40", "10.0", "124", "99999"]);
}

#[test]
fn few_positions_are_far_apart_and_avoid_a_bad_one() {
    let mut all: Vec<_> = (0..41).map(|step| observation("2026-03-01T00:00:00Z", step.into(), 0.0)).collect();
    all[0].sky.errors = [30.0; 2];
    let chosen: Vec<f64> = spaced(&all, Some(3)).iter().map(|one| one.sky.ra).collect();
    assert!(chosen.len() == 3 && (1.0..=5.0).contains(&chosen[0]) && chosen[2] >= 35.0, "{chosen:?}");
    for count in 2..50 {
        let chosen = spaced(&all, Some(count));
        assert!(chosen.len() == count.min(41) && chosen.is_sorted_by(|a, b| a.sky.ra < b.sky.ra));
    }
}

#[test]
fn points_without_a_time_of_their_own_are_left_out() {
    let kept = |method, seconds: &[i64]| {
        let point = |&second| TrackPoint {
            frame: 0,
            time: Some(Timestamp::UNIX_EPOCH + SignedDuration::from_secs(second)),
            detection: Detection::default(),
            sky: Some(SkyPosition { ra: 1.0, dec: 2.0, errors: [1.0; 2] }),
        };
        let points = seconds.iter().map(point).collect();
        let track = Track { id: 1, points, velocity: [0.0; 2], snr: 9.0, method, cutouts: Vec::new() };
        let (observations, omission) = observation::of(&track);
        (observations.len(), omission)
    };
    assert_eq!(kept(TrackMethod::Link, &[1, 2, 3]), (3, None));
    assert_eq!(kept(TrackMethod::Link, &[1, 3, 2, 4]), (3, Some(OmissionReason::Unordered)));
    assert_eq!(kept(TrackMethod::Link, &[1, 1, 1]), (0, Some(OmissionReason::Unordered)));
    assert_eq!(kept(TrackMethod::Streak, &[1, 2]), (0, Some(OmissionReason::LoneStreak)));
}
