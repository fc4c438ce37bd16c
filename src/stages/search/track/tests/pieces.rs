//! One object gives one track with only its own points, whatever its tracklets meet on the way.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::stream::point;
use super::video::{spans, tracks_of};
use crate::core::frame::Track;

#[test]
fn a_satellite_whose_image_freezes_for_a_while_is_one_track() {
    for speed in [1.5, 2.5, 4.5] {
        for (frozen, hidden) in [(40..46, 40..41), (40..50, 40..45), (40..80, 40..48)] {
            let place = |frame: u64| 20.0 + speed * frame as f32 + (2.3 * frame as f32).sin();
            let tracks = tracks_of(80, |frame, detections| {
                detections.extend(frozen.contains(&frame).then(|| point(20.0 + speed * 40.0, 200.0, 14.0)));
                detections.extend((!hidden.contains(&frame)).then(|| point(place(frame), 200.0, 30.0)));
            });
            assert_eq!(spans(&tracks), [[0, 79]], "{speed} px per frame, frozen in {frozen:?}");
        }
    }
}

#[test]
fn a_satellite_that_passes_a_bright_residual_is_one_track() {
    for speed in [0.7, 1.1, 2.7, 3.3] {
        let tracks = tracks_of(120, |frame, detections| {
            let x = 256.0 + speed * (frame as f32 - 60.0);
            detections.push(point(256.0 + 0.3 * (1.7 * frame as f32).sin(), 201.0, 40.0));
            detections.extend(((x - 256.0).abs() > 4.0).then(|| point(x, 200.0, 25.0)));
        });
        assert_eq!(spans(&tracks), [[0, 119]], "{speed} px per frame");
    }
}

#[test]
fn a_flaw_where_a_satellite_appears_or_fades_is_no_part_of_its_track() {
    for (speed, lasting) in [(0.8, 15), (0.8, 40), (2.3, 6), (2.3, 40), (3.7, 40)] {
        let place = |frame: u64| 20.0 + speed * frame as f32 + 0.6 * (2.3 * frame as f32).sin();
        let tracks = tracks_of(150, |frame, detections| {
            detections.extend((45 - lasting..=45).contains(&frame).then(|| point(place(45), 200.0, 25.0)));
            detections.extend((46..105).contains(&frame).then(|| point(place(frame), 200.0, 50.0)));
            detections.extend((105..105 + lasting).contains(&frame).then(|| point(place(105), 200.0, 25.0)));
        });
        let [[first, last]] = spans(&tracks)[..] else { panic!("{speed}, {lasting}: {:?}", spans(&tracks)) };
        assert!(
            (45..55).contains(&first) && (96..=105).contains(&last),
            "{speed}, {lasting}: {first} to {last}"
        );
    }
}

#[test]
fn a_satellite_whose_image_is_often_a_frame_or_two_late_is_one_track() {
    let is_whole = |seed: &u64| {
        let (mut random, mut shown) = (Pcg64Mcg::seed_from_u64(*seed), 0);
        let speed = random.random_range(1.0..3.5);
        let tracks = tracks_of(120, |frame, detections| {
            if frame - shown > 2 || random.random_bool(0.6) {
                shown = frame;
            }
            detections.push(point(20.0 + speed * shown as f32, 200.0 + random.random_range(-0.2..0.2), 60.0));
        });
        tracks.len() == 1
    };
    let whole = (0..40).filter(is_whole).count();
    assert!(whole >= 36, "{whole} of 40");
}

#[test]
fn two_satellites_on_one_path_that_flash_in_turn_are_two_tracks() {
    let tracks = tracks_of(120, |frame, detections| {
        let x = 60.0 + 3.0 * frame as f32;
        detections.push(point(if frame % 8 < 4 { x } else { x - 30.0 }, 200.0, 60.0));
    });
    assert_eq!(spans(&tracks), [[0, 115], [4, 119]]);
}

#[test]
fn a_satellite_that_flashes_close_behind_a_steady_one_is_its_own_track() {
    let tracks = tracks_of(90, |frame, detections| {
        let x = 30.0 + 5.0 * frame as f32;
        detections.push(point(x, 200.0, 20.0));
        detections.extend((frame % 10 == 0).then(|| point(x - 12.0, 200.0, 60.0)));
    });
    assert_eq!(tracks.len(), 2, "{:?}", spans(&tracks));
}

#[test]
fn a_slow_object_that_hardly_leaves_its_spot_keeps_its_ends() {
    for seed in 0..60 {
        let (mut random, frames) = (Pcg64Mcg::seed_from_u64(seed), 40 + seed / 3);
        let tracks = tracks_of(frames, |frame, detections| {
            let [dx, dy] = [(); 2].map(|()| random.random_range(-0.3..0.3));
            detections.push(point(100.0 + 0.11 * frame as f32 + dx, 200.0 + dy, 18.0));
        });
        assert_eq!(spans(&tracks), [[0, frames - 1]], "seed {seed}");
    }
}

#[test]
fn two_satellites_that_blend_as_they_cross_keep_their_own_tracks() {
    let mut random = Pcg64Mcg::seed_from_u64(1);
    let is_mixed_up = |_: &u32| {
        let speeds = [0.7..1.2, 1.0..1.5].map(|range| random.random_range(range));
        let (angle, snr): (f32, f32) = (random.random_range(0.3..0.6), random.random_range(30.0..90.0));
        let place = |object: usize, frame: u64| {
            let (way, (sin, cos)) =
                (speeds[object] * (frame as f32 - 60.0), (angle * object as f32).sin_cos());
            [256.0 + way * cos, 256.0 + way * sin]
        };
        let tracks = tracks_of(120, |frame, detections| {
            let seen = |object| place(object, frame).map(|part| part + random.random_range(-0.5..0.5));
            let [[x, y], [u, v]] = [0, 1].map(seen);
            if (x - u).hypot(y - v) < 4.0 {
                detections.push(point(x.midpoint(u), y.midpoint(v), 1.5 * snr));
            } else {
                detections.extend([point(x, y, snr), point(u, v, snr)]);
            }
        });
        let is_of = |track: &Track, object| {
            track.points.iter().all(|point| point.detection.distance_to(place(object, point.frame)) < 3.0)
        };
        spans(&tracks) != [[0, 119]; 2] || !tracks.iter().all(|track| is_of(track, 0) || is_of(track, 1))
    };
    let mixed_up = (0..40).filter(is_mixed_up).count();
    assert!(mixed_up <= 1, "{mixed_up} of 40");
}
