//! The simulator's pixels against its own truth.

use std::fs;

use super::{Night, Preset, Scene, score};
use crate::frame::{Detection, Point, Shape, Track};

fn small(preset: Preset) -> Scene {
    Scene { shape: Shape { width: 161, height: 120 }, frames: 40, movers: 1, ..preset.into() }
}

fn night(scene: &Scene) -> Night {
    Night::new(scene).unwrap()
}

/// The light that the movers add to a frame. The noise cancels, since it is keyed by frame and pixel.
fn movers_light(scene: &Scene, frame: u64) -> Vec<f64> {
    let without = night(&Scene { movers: 0, ..scene.clone() }).render(frame);
    night(scene)
        .render(frame)
        .iter()
        .zip(without)
        .map(|(&with, without)| f64::from(with) - f64::from(without))
        .collect()
}

#[test]
fn movers_are_drawn_where_the_truth_says() {
    let scene = Scene { snr: 500.0, ..small(Preset::All) };
    let night = night(&scene);
    let path = night.path(&night.movers()[0]);
    assert!(path.len() > 15);
    let mut offsets = Vec::new();
    for (frame, [x, y]) in path {
        let light = movers_light(&scene, frame);
        let mean = |value: fn(usize) -> usize| {
            light.iter().enumerate().map(|(pixel, light)| light * value(pixel) as f64).sum::<f64>()
                / light.iter().sum::<f64>()
        };
        offsets.push((mean(|pixel| pixel % 161) - x).hypot(mean(|pixel| pixel / 161) - y));
    }
    offsets.sort_by(f64::total_cmp);
    assert!(offsets[offsets.len() / 2] < 0.02, "{offsets:?}");
}

#[test]
fn movers_have_the_stated_significance() {
    let scene = Scene { snr: 100.0, jitter: 0.0, ..small(Preset::Steady) };
    let night = night(&scene);
    let (first, second) = (night.render(0), night.render(1));
    let mut steps: Vec<u16> =
        first.iter().zip(second).map(|(first, second)| first.abs_diff(second)).collect();
    steps.sort_unstable();
    // The median of a Gaussian's magnitude is 0.6745 sigma.
    let noise = f64::from(steps[steps.len() / 2]) / 0.6745 / 2.0_f64.sqrt();
    let light = movers_light(&scene, night.movers()[0].first_frame);
    let snr = light.iter().map(|light| light * light).sum::<f64>().sqrt() / noise;
    assert!((snr - 100.0).abs() < 7.0, "{snr}");
}

#[test]
fn stars_move_by_the_stated_shift() {
    let night = night(&Scene { movers: 0, drift: 0.5, ..small(Preset::Drift) });
    let (first, last, shift) = (night.render(0), night.render(39), night.shift(39));
    let likeness = |[dx, dy]: [i64; 2]| -> i64 {
        let light = |frame: &[u16], x: i64, y: i64| i64::from(frame[(y * 161 + x) as usize].min(1500)) - 900;
        let pixels = (45..116).flat_map(|x| (45..75).map(move |y| (x, y)));
        pixels.map(|(x, y)| -(light(&first, x, y) - light(&last, x + dx, y + dy)).pow(2)).sum()
    };
    let [dx, dy] =
        (-44..=44).flat_map(|dx| (-44..=44).map(move |dy| [dx, dy])).max_by_key(|&at| likeness(at)).unwrap();
    assert!(
        (dx as f64 - shift.dx).abs() < 0.7 && (dy as f64 - shift.dy).abs() < 0.7,
        "{dx},{dy} for {shift:?}"
    );
    assert_eq!(night.shift(0), Default::default());
}

#[test]
fn pixels_depend_only_on_scene_seed_and_frame() {
    let scene = small(Preset::All);
    assert_eq!(night(&scene).render(7), night(&scene).render(7));
    assert_ne!(night(&scene).render(7), night(&Scene { seed: 2, ..scene }).render(7));
}

#[test]
fn a_looped_night_carries_its_movers_over_the_seam() {
    let night = night(&Scene { looped: true, movers: 20, jitter: 0.0, ..small(Preset::Weather) });
    assert_eq!(night.render(3), night.render(83));
    let crossing: Vec<_> =
        night.movers().iter().filter(|mover| mover.first_frame + mover.life > 40).collect();
    assert!(!crossing.is_empty());
    for mover in crossing {
        let [before, after] = [39, 0].map(|frame| night.position(mover, frame).unwrap());
        assert!((after[0] - before[0] - mover.velocity[0]).abs() < 1e-9);
    }
}

#[test]
fn any_small_scene_renders_and_shows_every_mover() {
    for (width, height, frames) in [(16, 16, 1), (16, 301, 2), (97, 16, 500)] {
        for speeds in [[0.0, 0.0], [1.0, 4.0], [900.0, 1000.0]] {
            let night =
                night(&Scene { shape: Shape { width, height }, frames, speeds, ..Preset::All.into() });
            assert_eq!(night.render(frames - 1).len(), width * height);
            assert!(night.movers().iter().all(|mover| !night.path(mover).is_empty()));
        }
    }
}

#[test]
fn impossible_scenes_are_refused() {
    for (scene, cause) in [
        (Scene { shape: Shape { width: 15, height: 99 }, ..Scene::default() }, "size"),
        (Scene { shape: Shape { width: usize::MAX, height: 99 }, ..Scene::default() }, "size"),
        (Scene { frames: 0, ..Scene::default() }, "frames"),
        (Scene { snr: f64::NAN, ..Scene::default() }, "SNR"),
        (Scene { speeds: [2.0, 1.0], ..Scene::default() }, "fastest"),
        (Scene { first_mover: 120, ..Scene::default() }, "first mover"),
        (Scene { looped: true, ..Preset::Drift.into() }, "looped"),
    ] {
        let message = Night::new(&scene).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn an_earlier_night_is_replaced_only_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, shorter) = (folder.path(), night(&Scene { frames: 2, ..small(Preset::Steady) }));
    night(&Scene { frames: 3, ..small(Preset::Steady) }).write(folder, false).unwrap();
    fs::write(folder.join("frames/sky_flat.fits"), "mine").unwrap();

    assert!(shorter.write(folder, false).unwrap_err().to_string().contains("--overwrite"));
    assert!(folder.join("frames/sky_00002.fits").exists());
    shorter.write(folder, true).unwrap();
    let exists = |name| folder.join("frames").join(name).exists();
    assert!(exists("sky_00001.fits") && !exists("sky_00002.fits") && exists("sky_flat.fits"));
    let lines = |name| fs::read_to_string(folder.join(name)).unwrap().lines().count();
    assert_eq!((lines("truth.csv"), lines("shifts.csv")), (3, 3));
}

#[test]
fn tracks_are_given_to_their_movers() {
    let night = night(&Scene { movers: 3, ..small(Preset::Drift) });
    let track = |id, mover: usize, offset: f32| {
        let point = |(frame, [x, y]): (u64, [f64; 2])| Point {
            frame,
            time: None,
            detection: Detection { x: x as f32 + offset, y: y as f32, flux: 1.0, snr: 8.0, reach: [0.0; 2] },
        };
        let points = night.path(&night.movers()[mover]).into_iter().map(point).collect();
        Track { id, points, velocity: [0.0; 2], snr: 8.0, method: "link" }
    };
    let tracks = [track(1, 2, 1.0), track(2, 0, 4.0), track(3, 2, 0.0)];
    let score = score(&night, &tracks);
    let counts: Vec<usize> = score.outcomes.iter().map(|outcome| outcome.tracks.len()).collect();
    assert_eq!((counts, score.found(), score.false_tracks), (vec![0, 0, 2], 1, vec![&tracks[1]]));
}
