//! What video brings: noise that persists, pictures that repeat, uneven steps, and fireballs.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::super::Config;
use super::stream::{DetectionStream, StreamSpec, point};
use super::{assert_clean, at_snr};
use crate::core::frame::{Detection, Track};

/// The tracks of a fixed camera, to each of whose frames `seen` adds detections.
pub fn tracks_of(frames: u64, mut seen: impl FnMut(u64, &mut Vec<Detection>)) -> Vec<Track> {
    let spec = StreamSpec {
        frames,
        life: frames,
        clumps: 0,
        hot_pixels: 0,
        cosmic_rays: 0,
        ..StreamSpec::still_and_empty()
    };
    DetectionStream::new(&spec, 1)
        .link(&Config::default(), |record| seen(record.origin.index, record.detections.as_mut().unwrap()))
}

/// The first and the last frame of each.
pub fn spans(tracks: &[Track]) -> Vec<[u64; 2]> {
    tracks.iter().map(|track| [track.points[0].frame, track.points[track.points.len() - 1].frame]).collect()
}

#[test]
fn flaws_that_last_and_creep_are_no_tracks_but_a_slow_satellite_among_them_is() {
    let mut random = Pcg64Mcg::seed_from_u64(1);
    let mut flaws: Vec<(Detection, [f32; 2])> = Vec::new();
    let tracks = tracks_of(200, |frame, detections| {
        flaws.retain(|_| random.random_bool(0.8));
        for _ in 0..20 {
            let [x, y] = [(); 2].map(|()| random.random_range(0.0..512.0));
            flaws.push((
                point(x, y, random.random_range(5.0..10.0)),
                [(); 2].map(|()| random.random_range(-0.3..0.3)),
            ));
        }
        for (flaw, [dx, dy]) in &mut flaws {
            (flaw.x, flaw.y) = (flaw.x + *dx, flaw.y + *dy);
        }
        detections.extend(flaws.iter().map(|(flaw, _)| flaw));
        detections.push(point(100.0 + 0.4 * frame as f32, 200.0, 12.0));
    });
    assert_eq!(spans(&tracks), [[0, 199]]);
}

#[test]
fn a_picture_that_is_sent_four_times_counts_once() {
    let spec = StreamSpec {
        frames: 160,
        life: 160,
        movers: 8,
        speeds: 0.6..1.0,
        noise: 4e-4,
        drift: 0.0,
        jitter: 0.0,
        hot_pixels: 0,
        ..at_snr(15.0)
    };
    let (mut stream, mut picture, mut score) = (DetectionStream::new(&spec, 1), None, Default::default());
    let tracks = stream.link(&Config::default(), |record| match record.origin.index % 4 {
        0 => picture.clone_from(&record.detections),
        _ => record.detections.clone_from(&picture),
    });
    stream.score(&tracks, &mut score);
    assert_clean(score);
}

#[test]
fn a_satellite_in_a_time_lapse_that_drops_frames_is_one_track() {
    let mut x = 10.0;
    let tracks = tracks_of(60, |frame, detections| {
        x += [6.0, 6.0, 8.0, 6.0, 4.5, 6.0, 9.0][frame as usize % 7];
        detections.push(point(x, 0.5 * x, 50.0));
    });
    assert_eq!(spans(&tracks), [[0, 59]]);
}

#[test]
fn a_satellite_in_a_time_lapse_that_changes_its_pace_is_one_track() {
    let mut x = 10.0;
    let tracks = tracks_of(100, |frame, detections| {
        x += if (20..80).contains(&frame) { 0.4 } else { 8.0 };
        detections.push(point(x, 0.5 * x, 80.0));
    });
    assert_eq!(spans(&tracks), [[0, 99]]);
}

#[test]
fn a_fireball_that_curves_swells_and_sheds_a_fragment_is_one_track() {
    let place = |age: f32| [40.0 + 420.0 * age.powf(1.6), 200.0 + 80.0 * (3.0 * age).sin()];
    let tracks = tracks_of(160, |frame, detections| {
        let Some(age) = (20..140).contains(&frame).then(|| (frame - 20) as f32 / 120.0) else { return };
        let snr = 20.0 * 50_f32.powf((3.0 * age).sin());
        let size = if snr > 200.0 { snr.sqrt() / 4.0 } else { 0.0 };
        let ([x, y], wobble) = (place(age), 0.2 * size * (2.3 * frame as f32).sin());
        detections.push(Detection { size, ..point(x + wobble, y - wobble, snr) });
        if age > 0.6 {
            let [x, y] = place(age - 0.06);
            detections.push(point(x, y, 0.25 * snr));
        }
    });
    assert_eq!(spans(&tracks), [[20, 139]]);
}

#[test]
fn a_train_that_is_detected_as_long_streaks_is_no_track() {
    let tracks = tracks_of(100, |frame, detections| {
        let Some(age) = (10..90).contains(&frame).then(|| (frame - 10) as f32) else { return };
        let x = 60.0 + 4.0 * age;
        detections.push(point(x, 200.0, (40.0 + 30.0 * age).min(500.0)));
        if (40.0..60.0).contains(&age) {
            detections.push(Detection { reach: [14.0, 0.0], ..point(x - 24.0, 200.0, 70.0) });
        }
    });
    assert_eq!(spans(&tracks), [[10, 89]]);
}

#[test]
fn a_meteor_ends_where_its_train_is_all_that_is_left() {
    let tracks = tracks_of(100, |frame, detections| {
        let Some(age) = frame.checked_sub(20).filter(|&age| age < 50).map(|age| age as f32) else { return };
        // The train fades from its end, so its middle goes back along the path.
        let x = (100.0 + 16.0 * age + 5.0 * (2.3 * age).sin()).min(335.0 - age);
        let snr = (100.0 + 60.0 * age).min(6000.0 / age);
        detections.push(Detection { reach: [20.0, 0.0], ..point(x, 200.0, snr) });
    });
    let [[first, last]] = spans(&tracks)[..] else { panic!("{:?}", spans(&tracks)) };
    assert!(first == 20 && (33..=35).contains(&last), "{first} to {last}");
}

#[test]
fn an_aircraft_that_turns_round_is_followed_to_its_end() {
    let tracks = tracks_of(200, |frame, detections| {
        let (sin, cos) = (0.025 * frame as f32).sin_cos();
        detections.push(point(256.0 + 200.0 * cos, 256.0 + 200.0 * sin, 80.0));
    });
    assert_eq!(spans(&tracks), [[0, 199]]);
}

#[test]
fn a_fainter_satellite_close_behind_a_bright_one_is_no_wake() {
    let tracks = tracks_of(80, |frame, detections| {
        let x = 60.0 + 4.0 * frame as f32;
        detections.extend([point(x, 100.0, 120.0), point(x - 25.0, 100.0, 20.0)]);
    });
    assert_eq!(spans(&tracks), [[0, 79]; 2]);
}

#[test]
fn a_long_train_that_crosses_the_field_is_no_formation() {
    let tracks = tracks_of(330, |frame, detections| {
        let members =
            (0..30).map(|n| point(3.0 * frame as f32 - 15.0 * n as f32, 200.0 + (n * n % 5) as f32, 20.0));
        detections.extend(members.filter(|member| (0.0..512.0).contains(&member.x)));
    });
    assert_eq!(tracks.len(), 30);
}

#[test]
fn trails_across_the_field_may_cross_or_share_a_path() {
    let trail = |rise| Detection { reach: [250.0, rise], ..point(256.0, 256.0, 60.0) };
    let count =
        |seen: fn(u64) -> Option<f32>| tracks_of(60, |frame, all| all.extend(seen(frame).map(trail))).len();
    assert_eq!(
        count(|frame| [(20, 90.0), (30, -90.0)].iter().find(|seen| seen.0 == frame).map(|seen| seen.1)),
        2
    );
    assert_eq!(count(|frame| [20, 25, 30].contains(&frame).then_some(90.0)), 3);
    assert_eq!(count(|frame| (frame % 2 == 0).then_some(90.0)), 0);
}

#[test]
fn a_picture_is_a_repeat_though_the_codec_has_moved_its_streak_a_little() {
    let mut picture = Vec::new();
    let tracks = tracks_of(60, |frame, detections| {
        if frame % 2 == 0 {
            picture = detections.clone();
        }
        detections.clone_from(&picture);
        let x = 26.0 * (frame / 2) as f32 - 200.0 + 0.7 * (frame % 2) as f32;
        let streak = Detection { reach: [13.0, 0.0], ..point(x, 200.0, 25.0) };
        detections.extend((20..32).contains(&frame).then_some(streak));
    });
    let frames = |track: &Track| Vec::from_iter(track.points.iter().map(|point| point.frame));
    assert_eq!(Vec::from_iter(tracks.iter().map(frames)), [[20, 22, 24, 26, 28, 30]]);
}
