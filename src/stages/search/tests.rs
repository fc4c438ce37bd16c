//! Compares each pixel stage of the search, on each back end, with a plain f64 reference.
//!
//! The frames' size is no multiple of a tile, and each has a blank pixel.

use std::fs;

use rand::SeedableRng;
use rand_distr::{Distribution, StandardNormal, Uniform};
use rand_pcg::Pcg64;

use crate::core::frame::{Detection, FrameOrigin, FrameRecord, FrameStatus, Shape};
use crate::formats::fits::write_f32;
use crate::stages::harness::testing::on_both_back_ends;
use crate::stages::harness::{ODD_SHAPE as SHAPE, TestCase, TestDevice};

const SHIFT: &str = "type = 'shift'";
const HELD_STILL: &str = "type = 'shift', hold_still = true";
const WHITEN: &str = "type = 'whiten'";
const NOISE: f64 = 10.0;

on_both_back_ends!(
    calibrate_follows_its_formula,
    shift_registers_stars_that_rotate_and_jump,
    shift_registers_a_texture,
    shift_blanks_hot_pixels_and_no_stars,
    whiten_subtracts_the_last_frames_and_no_others,
    frames_that_share_a_slot_leave_the_history_together,
    a_flash_leaves_nothing_in_the_slot_that_it_shares,
    the_edges_of_a_dithered_field_have_a_template,
    whiten_takes_off_lit_cloud_and_banding,
    whiten_leaves_no_patch_of_sky_where_banding_meets_a_glow,
    detect_measures_points_and_rejects_cosmic_rays,
    detect_finds_both_ends_of_a_streak,
    lost_rows_leave_no_hole_in_the_template,
    padding_leaves_no_hole_in_the_template,
    a_sloping_sky_leaves_nothing_in_the_template,
    a_clouded_or_flooded_frame_is_blind_and_stays_out_of_the_history,
);

type Pixels = Vec<f64>;

fn image(value: impl Fn(f64, f64) -> f64) -> Pixels {
    (0..SHAPE.pixels())
        .map(|pixel| value((pixel % SHAPE.width) as f64, (pixel / SHAPE.width) as f64))
        .collect()
}

fn noisy(seed: u64, mut pixels: Pixels) -> Pixels {
    let draws = StandardNormal.sample_iter(Pcg64::seed_from_u64(seed));
    pixels.iter_mut().zip(draws).for_each(|(pixel, draw): (_, f64)| *pixel += 500.0 + NOISE * draw);
    pixels[5 * SHAPE.width + 7] = f64::NAN;
    pixels
}

/// A Gaussian of sigma 1.4 and unit flux.
fn psf(dx: f64, dy: f64) -> f64 {
    let squared = dx * dx + dy * dy;
    if squared > 100.0 { 0.0 } else { (-squared / 3.92).exp() / (3.92 * std::f64::consts::PI) }
}

/// Stars on a jittered grid that reaches beyond the frame.
fn stars(x: f64, y: f64) -> f64 {
    let (column, row) = ((x / 30.0).floor(), (y / 30.0).floor());
    let hash = |salt: f64| ((column * 12.9898 + row * 78.233 + salt).sin() * 43758.5453).rem_euclid(1.0);
    let (u, v) = (30.0 * column + 9.0 + 12.0 * hash(1.0), 30.0 * row + 9.0 + 12.0 * hash(2.0));
    (4e3 + 3e4 * hash(3.0)) * psf(x - u, y - v)
}

fn run(device: &dyn TestDevice, stages: &[&str], frames: &[Pixels]) -> Vec<FrameRecord> {
    let stages = stages.iter().map(|&options| options.into()).collect();
    let frames = frames.iter().map(|frame| to_f32(frame)).collect();
    device.run(&TestCase { stages, shape: SHAPE, frames }).unwrap()
}

fn to_f32(pixels: &[f64]) -> Vec<f32> {
    pixels.iter().map(|&pixel| pixel as f32).collect()
}

fn pixels(record: &FrameRecord) -> Pixels {
    record.image.as_ref().unwrap().pixels().iter().map(|&pixel| pixel.into()).collect()
}

fn rms(values: impl Iterator<Item = f64>) -> f64 {
    let known: Pixels = values.filter(|value| !value.is_nan()).collect();
    (known.iter().map(|value| value * value).sum::<f64>() / known.len() as f64).sqrt()
}

fn calibrate_follows_its_formula(device: &dyn TestDevice) {
    let folder = tempfile::tempdir().unwrap();
    let save = |name: &str, pixels: &Pixels| {
        write_f32(&folder.path().join(name), SHAPE, &to_f32(pixels), &FrameOrigin::default()).unwrap();
    };
    let (dark, flat) = (image(|x, y| 0.1 * x + 0.2 * y), image(|x, _| 1.0 + (x - 101.0) / 500.0));
    let mask = image(|x, y| f64::from(x < 22.0 && y < 30.0));
    fs::create_dir(folder.path().join("darks")).unwrap();
    for (name, offset) in [("a", -1.0), ("b", 0.0), ("c", 900.0)] {
        save(&format!("darks/{name}.fits"), &dark.iter().map(|value| value + offset).collect());
    }
    save("flat.fits", &flat.iter().map(|value| 2e4 * value).collect());
    save("mask.fits", &mask);
    let frame = noisy(1, image(stars));
    let [darks, flats, masks] = ["darks", "flat.fits", "mask.fits"].map(|name| folder.path().join(name));
    let files = format!("dark = {darks:?}, flat = {flats:?}, mask = {masks:?}");
    let options = format!("type = 'calibrate', {files}, crop = [5, 3, 190, 140], bin = 3");
    let found = pixels(&run(device, &[&options], std::slice::from_ref(&frame))[0]);

    assert_eq!(found.len(), 63 * 46);
    for (index, found) in found.into_iter().enumerate() {
        let sources = (0..9).map(|n| (3 + index / 63 * 3 + n / 3) * SHAPE.width + 5 + index % 63 * 3 + n % 3);
        let corrected = sources.filter(|&n| mask[n] == 0.0).map(|n| (frame[n] - dark[n]) / flat[n]);
        let known: Pixels = corrected.filter(|value| !value.is_nan()).collect();
        let expected = known.iter().sum::<f64>() / known.len() as f64;
        assert!(
            (found - expected).abs() < 0.01 || (found.is_nan() && expected.is_nan()),
            "{index}: {found}, {expected}"
        );
    }
}

fn shift_registers_stars_that_rotate_and_jump(device: &dyn TestDevice) {
    // Far enough for several new references.
    let shift = |frame: f64| [1.7 * frame + if frame > 20.0 { 31.0 } else { 0.0 }, -0.6 * frame];
    let to_stars = |frame: f64, x: f64, y: f64| {
        let ((sin, cos), [dx, dy]) = ((0.003 * frame).sin_cos(), shift(frame));
        let (x, y) = (x - 101.0 - dx, y - 78.0 - dy);
        [101.0 + cos * x + sin * y, 78.0 - sin * x + cos * y]
    };
    let moved_stars = |frame: u64, x, y| {
        let [u, v] = to_stars(frame as f64, x, y);
        stars(u, v)
    };
    let render = |frame| noisy(frame, image(|x, y| moved_stars(frame, x, y)));
    let records = run(device, &[SHIFT, WHITEN], &(0..50).map(render).collect::<Vec<_>>());
    for (frame, record) in (0..).map(f64::from).zip(&records) {
        let (pose, [dx, dy]) = (record.pose.unwrap(), shift(frame));
        let ([x, y], [u, v]) = (pose.to_stars(190.0, 12.0), to_stars(frame, 190.0, 12.0));
        assert!((pose.dx - dx).hypot(pose.dy - dy) < 0.05 && (x - u).hypot(y - v) < 0.1, "{frame}: {pose:?}");
        let residual = rms(pixels(record).into_iter().map(|pixel| pixel.clamp(-8.0 * NOISE, 8.0 * NOISE)));
        assert!(residual < 1.4 * NOISE, "{frame}: {residual}");
    }
}

fn shift_registers_a_texture(device: &dyn TestDevice) {
    let draws: Pixels =
        Uniform::new(-1.0, 1.0).unwrap().sample_iter(Pcg64::seed_from_u64(9)).take(120).collect();
    let texture = |x: f64, y: f64| {
        draws.chunks(3).map(|wave| 40.0 * (0.5 * (wave[0] * x + wave[1] * y) + 3.0 * wave[2]).sin()).sum()
    };
    let shifts = [[0.0, 0.0], [0.37, -0.81], [2.5, 1.25], [-19.3, 12.6]];
    let frames: Vec<_> = (0..)
        .zip(shifts)
        .map(|(seed, [dx, dy])| noisy(seed, image(|x, y| texture(x - dx, y - dy))))
        .collect();
    for (record, [dx, dy]) in run(device, &[SHIFT], &frames).iter().zip(shifts) {
        let pose = record.pose.unwrap();
        assert!((pose.dx - dx).hypot(pose.dy - dy) < 0.03, "{pose:?}");
    }
}

fn shift_blanks_hot_pixels_and_no_stars(device: &dyn TestDevice) {
    let hot =
        [0, 2 * SHAPE.width + 30, 60 * SHAPE.width + 202, 156 * SHAPE.width + 90].map(|pixel| pixel + 1);
    let render = |seed| {
        let mut frame = noisy(seed, image(stars));
        hot.iter().for_each(|&pixel| frame[pixel] += 150.0);
        frame
    };
    let frames: Vec<_> = (0..10).map(render).collect();
    for (record, frame) in run(device, &[SHIFT], &frames).iter().zip(&frames) {
        for (pixel, (found, given)) in pixels(record).into_iter().zip(frame).enumerate() {
            assert_eq!(found.is_nan(), given.is_nan() || hot.contains(&pixel), "{pixel}");
        }
    }
}

fn whiten_subtracts_the_last_frames_and_no_others(device: &dyn TestDevice) {
    // With the field held still and nothing to fit, three methods are the mean, and one the median.
    let frames: Vec<_> = (0..17).map(|seed| noisy(seed, image(|x, _| 0.05 * x))).collect();
    for method in ["matched", "polynomial", "regression", "median"] {
        let whiten = format!("{WHITEN}, history = 5, method = '{method}'");
        let records = run(device, &[HELD_STILL, &whiten], &frames);
        for (frame, record) in records.iter().enumerate() {
            let others: Vec<usize> = if frame < 5 {
                (0..5).filter(|other| frame.abs_diff(*other) > 1).collect()
            } else {
                (frame - 5..frame).collect()
            };
            let errors = pixels(record).into_iter().enumerate().map(|(pixel, found)| {
                let mut history: Pixels = others.iter().map(|&other| frames[other][pixel]).collect();
                history.sort_by(f64::total_cmp);
                let median = history[(history.len() - 1) / 2].midpoint(history[history.len() / 2]);
                let mean = history.iter().sum::<f64>() / history.len() as f64;
                found - (frames[frame][pixel] - if method == "median" { median } else { mean })
            });
            // What is left is the error of the smooth sky.
            let error = rms(errors);
            assert!(error < 0.08 * NOISE, "{method}, frame {frame}: {error}");
        }
    }
}

fn frames_that_share_a_slot_leave_the_history_together(device: &dyn TestDevice) {
    let frames: Vec<_> = (0..44).map(|seed| noisy(seed, image(|_, _| 0.0))).collect();
    let records = run(device, &[HELD_STILL, &format!("{WHITEN}, history = 18")], &frames);
    for frame in 36..44 {
        let error = |length: &usize| {
            let mean = |pixel| {
                frames[frame - length..frame].iter().map(|own| own[pixel]).sum::<f64>() / *length as f64
            };
            rms((0..)
                .zip(pixels(&records[frame]))
                .map(|(pixel, found)| found - frames[frame][pixel] + mean(pixel)))
        };
        let best = (15..21).min_by(|a, b| error(a).total_cmp(&error(b))).unwrap();
        assert!(best == 18 - frame % 2 && error(&best) < 0.08 * NOISE, "frame {frame}: {best} frames");
    }
}

fn a_flash_leaves_nothing_in_the_slot_that_it_shares(device: &dyn TestDevice) {
    // Frame 9 joins frame 8. Near the top of the history's range, their sum is rounded by several sigma.
    let last_difference = |flash: f64| {
        let light =
            |frame, x: f64, y: f64| stars(x, y) + f64::from(frame == 9) * flash * psf(x - 90.0, y - 60.0);
        let frames = Vec::from_iter((0..11).map(|frame| noisy(frame, image(|x, y| light(frame, x, y)))));
        pixels(&run(device, &[SHIFT, WHITEN, "type = 'detect'"], &frames)[10])
    };
    let (dim, bright) = (last_difference(2e4), last_difference(6e6));
    let core = (0..9).map(|n| (59 + n / 3) * SHAPE.width + 89 + n % 3);
    let change = rms(core.map(|pixel| bright[pixel] - dim[pixel]));
    assert!(change < 0.03 * NOISE, "{change}");
}

fn the_edges_of_a_dithered_field_have_a_template(device: &dyn TestDevice) {
    let frame = |seed: u64| noisy(seed, image(|x, y| stars(x - (seed % 2 * 20) as f64, y)));
    for record in &run(device, &[SHIFT, WHITEN], &Vec::from_iter((0..52).map(frame)))[50..] {
        let pixels = pixels(record);
        let blanks = pixels.iter().filter(|pixel| pixel.is_nan()).count();
        let residual = rms(pixels.into_iter().map(|pixel| pixel.clamp(-8.0 * NOISE, 8.0 * NOISE)));
        assert!(blanks < SHAPE.height && residual < 1.1 * NOISE, "{blanks} blanks, {residual}");
    }
}

fn whiten_takes_off_lit_cloud_and_banding(device: &dyn TestDevice) {
    let line =
        |index: f64| 2.0 * NOISE * (2.0 * ((index * 12.9898).sin() * 43758.5453).rem_euclid(1.0) - 1.0);
    let cloud = |x: f64, y: f64| 8.0 * NOISE * (x / 15.0 + y / 40.0).sin() * (y / 13.0).cos();
    let backgrounds: [&dyn Fn(f64, f64) -> f64; 3] = [&cloud, &|_, y| line(y), &|x, _| line(x)];
    for (kind, background) in backgrounds.into_iter().enumerate() {
        let shape = Shape { width: 2 * SHAPE.width, height: 2 * SHAPE.height };
        let frame = |seed: u64| {
            let draws = StandardNormal.sample_iter(Pcg64::seed_from_u64(seed));
            let value = |(pixel, draw): (usize, f64)| {
                let (x, y) = ((pixel % shape.width) as f64, (pixel / shape.width) as f64);
                (500.0 + NOISE * draw + if seed == 8 { background(x, y) } else { 0.0 }) as f32
            };
            (0..shape.pixels()).zip(draws).map(value).collect()
        };
        let stages = vec![HELD_STILL.into(), format!("{WHITEN}, history = 8").as_str().into()];
        let records = device.run(&TestCase { stages, shape, frames: (0..9).map(frame).collect() }).unwrap();
        // The template's noise alone makes it 1.06, and each background would make it 1.5 or more.
        let left = rms(pixels(&records[8]).into_iter()) / NOISE;
        assert!((1.0..1.1).contains(&left), "background {kind}: {left}");
    }
}

fn whiten_leaves_no_patch_of_sky_where_banding_meets_a_glow(device: &dyn TestDevice) {
    let shape = Shape { width: 320, height: 256 };
    let frame = |seed: u64| {
        let mut draws = StandardNormal.sample_iter(Pcg64::seed_from_u64(seed));
        let offsets: Pixels = draws.by_ref().take(shape.height).collect();
        let value = |(pixel, draw): (usize, f64)| {
            let (x, y) = (pixel % shape.width, pixel / shape.width);
            let glow = 100.0 * (-(x as f64).hypot(y as f64) / 40.0).exp();
            (500.0 + NOISE * (draw + offsets[y] + glow)) as f32
        };
        (0..shape.pixels()).zip(draws).map(value).collect()
    };
    let stages = vec![HELD_STILL.into(), WHITEN.into()];
    for record in device.run(&TestCase { stages, shape, frames: (0..16).map(frame).collect() }).unwrap() {
        let pixels = pixels(&record);
        // The squares of 32 pixels beyond the glow's steep core. Noise gives their means 0.03 sigma.
        for [left, top] in (2..10).flat_map(|column| (0..8).map(move |row| [32 * column, 32 * row])) {
            let sum: f64 = (0..1024).map(|n| pixels[(top + n / 32) * shape.width + left + n % 32]).sum();
            assert!(sum.abs() < 0.15 * NOISE * 1024.0, "{}: {left}, {top}: {sum}", record.origin.index);
        }
    }
}

/// The detections in a frame that follows a full history of stars, and has this on top.
fn detections_of(device: &dyn TestDevice, extra: impl Fn(f64, f64) -> f64) -> Vec<Detection> {
    let mut frames: Vec<_> = (0..24).map(|seed| noisy(seed, image(stars))).collect();
    frames.push(noisy(24, image(|x, y| stars(x, y) + extra(x, y))));
    let stages = &[SHIFT, WHITEN, "type = 'detect', threshold = 5"];
    run(device, stages, &frames).pop().unwrap().detections.unwrap()
}

fn detect_measures_points_and_rejects_cosmic_rays(device: &dyn TestDevice) {
    let points = [[60.3, 30.4, 1500.0], [149.8, 89.5, 4000.0]];
    let cosmic_ray = |x, y| if (x, y) == (90.0, 120.0) { 3000.0 } else { 0.0 };
    let found = detections_of(device, |x, y| {
        points.iter().map(|[u, v, flux]| flux * psf(x - u, y - v)).sum::<f64>() + cosmic_ray(x, y)
    });
    assert_eq!(found.len(), 2, "{found:?}");
    let flux_noise = NOISE * (1.0f64 + 1.0 / 24.0).sqrt()
        / image(|x, y| psf(x - 50.0, y - 50.0).powi(2)).iter().sum::<f64>().sqrt();
    for (found, [x, y, flux]) in found.iter().zip(points) {
        assert!(
            (f64::from(found.x) - x).hypot(f64::from(found.y) - y) < 0.25 && found.ends().is_none(),
            "{found:?}"
        );
        assert!((f64::from(found.flux) - flux).abs() < 3.5 * flux_noise + 0.03 * flux, "{found:?}");
        assert!((f64::from(found.snr) * flux_noise / flux - 1.0).abs() < 0.2, "{found:?}");
    }
}

fn lost_rows_leave_no_hole_in_the_template(device: &dyn TestDevice) {
    let lost = |seed: u64, y: f64| if seed == 9 && (58.0..63.0).contains(&y) { 20.0 * NOISE } else { 0.0 };
    let frames: Vec<_> = (0..11).map(|seed| noisy(seed, image(|x, y| stars(x, y) - lost(seed, y)))).collect();
    let last = run(device, &[SHIFT, WHITEN, "type = 'detect', threshold = 5"], &frames).pop().unwrap();
    assert_eq!(last.detections.unwrap(), []);
}

fn padding_leaves_no_hole_in_the_template(device: &dyn TestDevice) {
    let padded = |seed: u64| {
        let mut pixels = noisy(seed, image(stars));
        pixels[..(5 - seed.min(5) as usize) * 2 * SHAPE.width].fill(0.0);
        pixels
    };
    let last = run(device, &[SHIFT, WHITEN], &Vec::from_iter((0..11).map(padded))).pop().unwrap();
    let residual = rms(pixels(&last)[..10 * SHAPE.width].iter().copied());
    assert!(residual < 1.3 * NOISE, "{residual}");
}

/// The last frame's middle shows the stars that the others have in a corner.
fn a_sloping_sky_leaves_nothing_in_the_template(device: &dyn TestDevice) {
    let frame = |seed: u64| {
        let shift = if seed == 10 { 30.0 } else { 0.0 };
        noisy(seed, image(|x, y| stars(x - shift, y - shift) + 0.4 * (x + y)))
    };
    let last = run(device, &[SHIFT, WHITEN], &Vec::from_iter((0..11).map(frame))).pop().unwrap();
    let (pixels, corner) = (pixels(&last), |n: usize| (31 + n / 8) * SHAPE.width + 31 + n % 8);
    let mean = (0..64).map(|n| pixels[corner(n)]).sum::<f64>() / 64.0;
    assert!(last.sequence == 0 && mean.abs() < 0.5 * NOISE, "{mean}");
}

fn detect_finds_both_ends_of_a_streak(device: &dyn TestDevice) {
    for [x0, y0, x1, y1] in [[52.0, 60.5, 70.0, 58.0], [12.0, 20.0, 190.0, 140.0], [30.0, 90.2, 170.0, 90.2]]
    {
        let length = f64::hypot(x1 - x0, y1 - y0);
        let shares = (0..length as u32).map(|step| (f64::from(step) + 0.5) / length.floor());
        let streak = |x: f64, y: f64| {
            shares
                .clone()
                .map(|share| 250.0 * psf(x - x0 - share * (x1 - x0), y - y0 - share * (y1 - y0)))
                .sum()
        };
        let found = detections_of(device, streak);
        assert_eq!(found.len(), 1, "{found:?}");
        let ends = found[0].ends().unwrap();
        let is_near =
            |x: f64, y: f64| ends.iter().any(|&[u, v]| (f64::from(u) - x).hypot(f64::from(v) - y) < 3.0);
        assert!(is_near(x0, y0) && is_near(x1, y1), "{ends:?}");
        assert!((f64::from(found[0].flux) / (250.0 * length) - 1.0).abs() < 0.25, "{found:?}");
    }
}

fn a_clouded_or_flooded_frame_is_blind_and_stays_out_of_the_history(device: &dyn TestDevice) {
    let mut frames: Vec<_> = (0..16).map(|seed| noisy(seed, image(stars))).collect();
    frames[10] = noisy(10, image(|x, y| 0.15 * stars(x, y)));
    frames[11] = noisy(11, image(|_, _| 0.0));
    frames[12] = noisy(12, image(|x, y| stars(x, y) / 8.0)).into_iter().map(|pixel| 8.0 * pixel).collect();
    let stages = &[SHIFT, WHITEN];
    let records = run(device, stages, &frames);
    let blind = records.iter().filter(|record| record.status == FrameStatus::Blind);
    assert_eq!(blind.map(|record| record.origin.index).collect::<Vec<_>>(), [10, 11, 12]);
    frames.drain(10..13);
    let without = pixels(&run(device, stages, &frames)[12]);
    assert!(rms(pixels(&records[15]).into_iter().zip(without).map(|(a, b)| a - b)) < 0.02 * NOISE);
}
