//! Objects that leave few detections: in a survey's short sets, between pauses, in flashes, or in a moment.

use std::array::from_fn;

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

use super::super::{Config, Linker};
use super::stream::{DetectionStream, StreamSpec, point};
use super::{assert_clean, at_snr, score, score_edited};
use crate::core::frame::{Detection, Track};
use crate::core::rejection::RejectionReason;
use crate::stages::common::motion::Speed;

/// As in the pipeline `asteroids`.
fn survey_config() -> Config {
    Config { false_tracks: 0.01, ..Config::default() }
}

/// The tracks in 120 frames of noise, to which `seen` adds an object's position and significance.
fn tracks_of(config: &Config, seen: impl Fn(f32) -> Option<[f32; 3]>) -> Vec<Track> {
    let spec = StreamSpec { side: 1024, cosmic_rays: 1, clumps: 2, ..StreamSpec::still_and_empty() };
    DetectionStream::new(&spec, 1).link(config, |record| {
        let detection = seen(record.origin.index as f32).map(|[x, y, snr]| point(x, y, snr));
        record.detections.as_mut().unwrap().extend(detection);
    })
}

fn lengths(tracks: &[Track]) -> Vec<usize> {
    tracks.iter().map(|track| track.points.len()).collect()
}

#[test]
fn links_a_surveys_three_or_four_frames() {
    for (frames, snr) in [(3, 25.0), (4, 10.0)] {
        let spec = StreamSpec {
            frames,
            life: frames,
            movers: 5,
            speeds: 8.0..30.0,
            cosmic_rays: 1,
            clumps: 2,
            hot_pixels: 0,
            ..at_snr(snr)
        };
        let score = score(&spec, &survey_config());
        assert!(score.found * 100 >= score.movers * 95 && score.false_tracks == 0, "{frames}: {score:?}");
    }
}

#[test]
fn chance_forms_about_as_many_tracks_as_the_option_says() {
    for frames in [3, 4, 40] {
        let spec = StreamSpec { frames, life: frames, cosmic_rays: 30, ..StreamSpec::still_and_empty() };
        let false_tracks = score(&spec, &Config { false_tracks: 0.5, ..Config::default() }).false_tracks;
        assert!(false_tracks <= 30, "{frames} frames: {false_tracks}, where 10 were allowed for");
    }
}

#[test]
fn bridges_pauses_of_hours_between_bursts() {
    let time = |frame| (frame % 8 + frame / 8 * 400) as f64;
    let spec = StreamSpec {
        side: 2048,
        frames: 24,
        life: 24,
        time,
        movers: 6,
        speeds: 0.6..1.0,
        drift: 0.0,
        ..at_snr(12.0)
    };
    assert_clean(score(&spec, &survey_config()));
}

#[test]
fn a_slow_object_whose_first_burst_is_too_fast_is_one_track() {
    let time = |frame| (frame % 8 + frame / 8 * 28) as f64;
    let spec = StreamSpec { frames: 24, life: 24, time, clumps: 0, ..StreamSpec::still_and_empty() };
    let tracks = DetectionStream::new(&spec, 1).link(&survey_config(), |record| {
        let now = time(record.origin.index) as f32;
        let push = if now < 8.0 { 0.3 * (now - 3.5) } else { 0.0 };
        record.detections.as_mut().unwrap().push(point(100.0 + 0.5 * now + push, 100.0, 12.0));
    });
    assert_eq!(lengths(&tracks), [24]);
}

#[test]
fn two_things_that_stand_still_in_turn_are_no_track() {
    let time = |frame| (frame % 5 + frame / 5 * 200) as f64;
    let spec = StreamSpec { frames: 10, life: 10, time, clumps: 0, ..StreamSpec::still_and_empty() };
    assert_clean(score_edited(&spec, &survey_config(), |record| {
        let x = if record.origin.index < 5 { 100.0 } else { 130.0 };
        record.detections.as_mut().unwrap().push(point(x, 100.0, 20.0));
    }));
}

#[test]
fn follows_an_object_from_flash_to_flash() {
    for period in [3, 4, 7, 12, 23] {
        let flashes = |frame: f32| (frame as usize).is_multiple_of(period);
        let tracks = tracks_of(&Config::default(), |frame| {
            flashes(frame).then_some([50.0 + 5.0 * frame, 700.0 - 3.0 * frame, 25.0])
        });
        assert_eq!(lengths(&tracks), [120_usize.div_ceil(period)], "every {period} frames");
    }
}

#[test]
fn five_strong_detections_are_a_meteor_though_it_brakes_and_flares() {
    let meteor = [
        [300.0, 400.0, 18.0],
        [319.0, 407.0, 45.0],
        [336.0, 413.5, 110.0],
        [349.0, 418.5, 60.0],
        [359.0, 422.0, 20.0],
    ];
    let tracks =
        tracks_of(&Config::default(), |frame| meteor.get((frame as usize).checked_sub(50)?).copied());
    assert_eq!(lengths(&tracks), [5]);
}

#[test]
fn a_bright_point_is_linked_at_any_speed_unless_a_limit_is_set() {
    let seen = |frame: f32| (50.0..57.0).contains(&frame).then_some([150.0 * (frame - 49.5), 300.0, 30.0]);
    assert_eq!(lengths(&tracks_of(&Config::default(), seen)), [7]);
    let limited = Config { max_speed: Some(Speed::Number(40.0)), ..Config::default() };
    assert_eq!(lengths(&tracks_of(&limited, seen)), [0; 0]);
}

#[test]
fn a_bright_object_outside_the_speeds_is_listed_as_such() {
    let config =
        Config { min_speed: Speed::Number(2.0), max_speed: Some(Speed::Number(3.0)), ..Config::default() };
    for (speed, reason) in [(0.3, "too_slow"), (7.0, "too_fast")] {
        let spec = StreamSpec {
            movers: 1,
            snr: 40.0,
            speeds: speed..speed + 1e-6,
            clumps: 0,
            hot_pixels: 0,
            ..StreamSpec::still_and_empty()
        };
        let (mut stream, mut linker) = (DetectionStream::new(&spec, 1), Linker::new(&config));
        (0..spec.frames).for_each(|_| assert!(linker.index_and_push(&stream.record()).unwrap().is_empty()));
        assert!(linker.finish().unwrap().is_empty());
        let reasons: Vec<_> =
            linker.take_rejections().iter().map(|rejected| rejected.reason.as_str()).collect();
        assert_eq!(reasons, [reason]);
    }
}

#[test]
fn says_when_no_track_was_possible() {
    let why = |frames, options: &str| {
        let mut stream = DetectionStream::new(&StreamSpec::still_and_empty(), 1);
        let mut linker = Linker::new(&toml::from_str(options).unwrap());
        // A short sequence follows, which changes nothing.
        for frame in 0..frames + 2 {
            let mut record = stream.record();
            record.sequence = u32::from(frame >= frames);
            linker.index_and_push(&record).unwrap();
        }
        linker.finish().unwrap();
        linker.why_no_track_was_possible().unwrap_or_default()
    };
    assert_eq!([why(3, ""), why(5, "min_points = 5"), why(40, "max_speed = 0.1")], [""; 3]);
    assert_eq!(why(4, "min_points = 5"), "min_points is 5, and the longest sequence has 4 searched frames");
    assert!(why(20, "max_speed = 0.1").contains("at max_speed"));
    assert!(why(20, "min_speed = 400\nmax_speed = 500").contains("at min_speed"));
}

#[test]
fn a_meteor_does_not_go_on_as_what_flickers_further_along_its_line() {
    let seen = |frame: f32| match frame as u32 {
        20..34 => Some([5.0 * frame, 300.0, 20.0]),
        44..90 => Some([220.0 + 0.7 * (1.3 * frame).sin(), 300.0, 25.0]),
        _ => None,
    };
    assert_eq!(lengths(&tracks_of(&Config::default(), seen)), [14]);
}

#[test]
fn a_short_meteor_is_linked_though_its_images_are_misplaced() {
    let config = Config { min_points: Some(3), ..Config::default() };
    let is_linked = |&seed: &u64| {
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        let offsets: [[f32; 2]; 9] = from_fn(|_| from_fn(|_| 0.8 * random.sample::<f32, _>(StandardNormal)));
        let seen = |frame: f32| {
            let [dx, dy] = offsets.get((frame as usize).checked_sub(40)?)?;
            Some([200.0 + frame + dx, 100.0 + 2.2 * frame + dy, 20.0])
        };
        matches!(lengths(&tracks_of(&config, seen))[..], [points] if points >= 7)
    };
    let linked = (0..40).filter(is_linked).count();
    assert!(linked >= 34, "{linked} of 40");
}

#[test]
fn a_bright_object_below_the_slowest_speed_is_listed_though_it_fades() {
    let config = Config { min_speed: Speed::Number(1.0), ..Config::default() };
    let (mut stream, mut linker) =
        (DetectionStream::new(&StreamSpec::still_and_empty(), 1), Linker::new(&config));
    for frame in (0..40).map(|frame| frame as f32) {
        let mut record = stream.record();
        record.detections.as_mut().unwrap().push(point(
            100.0 + 0.3 * frame,
            100.0,
            (20.0 - 4.0 * frame).max(9.0),
        ));
        linker.index_and_push(&record).unwrap();
    }
    assert!(linker.finish().unwrap().is_empty());
    assert!(linker.take_rejections().iter().any(|rejected| rejected.reason == RejectionReason::TooSlow));
}

#[test]
fn three_bright_detections_are_listed_only_if_no_track_takes_them_later() {
    let outcome = |period: u64, half_length: f32| {
        let (mut stream, mut linker) =
            (DetectionStream::new(&StreamSpec::still_and_empty(), 1), Linker::new(&Config::default()));
        let mut tracks = Vec::new();
        for frame in 0..200 {
            let mut record = stream.record();
            if (10..100).contains(&frame) && (frame - 10) % period < 3 {
                let reach = [if frame == 11 { half_length } else { 0.0 }, 0.0];
                let seen = Detection { reach, ..point(4.0 * frame as f32, 100.0, 30.0) };
                record.detections.as_mut().unwrap().push(seen);
            }
            tracks.extend(linker.index_and_push(&record).unwrap());
        }
        let listed = linker.take_rejections();
        tracks.extend(linker.finish().unwrap());
        (tracks.len(), Vec::from_iter(listed.iter().map(|rejected| (rejected.frames, rejected.reason))))
    };
    assert_eq!(outcome(24, 0.0), (1, vec![]));
    for half_length in [0.0, 2.0] {
        assert_eq!(outcome(1000, half_length), (0, vec![([10, 12], RejectionReason::TooShort)]));
    }
}
