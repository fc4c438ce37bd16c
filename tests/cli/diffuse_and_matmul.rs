//! `diffuse` and `matmul` as a user meets them: their examples, their place in a search, and their refusals.

use std::f64::consts::PI;
use std::{env, fs};

use crate::common::{CPU, Device, Exit, Image, Night, list, on_each_device, skysift};
use crate::examples::run_example;

on_each_device!(hot_plate, fill_bad_pixels, extract_spectrum, binning_by_matrices_finds_what_calibrate_does);

const PLATE: &str = "pipelines/data/cold-plate.fits";
const PLATE_SIDE: usize = 64;

fn image(width: usize, height: usize, value: impl Fn(usize, usize) -> f32) -> Image {
    let mut image = Image::filled(width, height, 0.0);
    (0..).zip(&mut image.pixels).for_each(|(at, pixel)| *pixel = value(at % width, at / width));
    image
}

#[test]
fn the_cold_plate_is_all_zeros() {
    let plate = Image::filled(PLATE_SIDE, PLATE_SIDE, 0.0);
    if env::var_os("SKYSIFT_UPDATE_DOCS").is_some() {
        plate.write(PLATE);
    }
    assert_eq!(Image::read(PLATE).pixels, plate.pixels);
}

/// The Fourier series for a unit square that starts at 0 and has its edge y = 0 held at 1.
fn temperature(x: f64, y: f64, time: f64) -> f64 {
    let wave = |m: f64| {
        let steady = (m * PI * (1.0 - y)).sinh() / (m * PI).sinh();
        let fading = (1..20).map(f64::from).map(|n| {
            2.0 * n / (PI * (m * m + n * n)) * (n * PI * y).sin() * (-PI * PI * (m * m + n * n) * time).exp()
        });
        4.0 / (m * PI) * (m * PI * x).sin() * (steady - fading.sum::<f64>())
    };
    (1..200).step_by(2).map(f64::from).map(wave).sum()
}

fn hot_plate(device: Device) {
    let output = tempfile::tempdir().unwrap();
    let arguments = ["run", "pipelines/examples/hot-plate.toml", "--device", device.0, "--output"];
    Exit::expect(0, skysift(&arguments).arg(output.path()));
    let plate = Image::read(output.path().join("frames/cold-plate.fits"));
    assert_eq!(plate.pixels.len(), PLATE_SIDE * PLATE_SIDE);
    // The edges are one pixel outside the frame.
    let side = PLATE_SIDE as f64 + 1.0;
    for (at, &found) in plate.pixels.iter().enumerate() {
        let [x, y] = [at % PLATE_SIDE, at / PLATE_SIDE].map(|pixel| pixel as f64 + 1.0);
        let expected = temperature(x / side, y / side, 5000.0 * 0.1 / (side * side));
        let is_at_a_corner = x.min(side - x).hypot(y) < 10.0;
        assert!(
            is_at_a_corner || (f64::from(found) - expected).abs() < 1e-3,
            "({x}, {y}): {found}, {expected}"
        );
    }
}

fn fill_bad_pixels(device: Device) {
    let sky = |x, y| 1000.0 + 2.0 * x as f32 + y as f32;
    let is_bad =
        |x: usize, y: usize| (x == 40 && (5..45).contains(&y)) || (x.abs_diff(12) < 4 && y.abs_diff(20) < 4);
    let night = Night::of([image(61, 53, |x, y| if is_bad(x, y) { 65535.0 } else { sky(x, y) })]);
    image(61, 53, |x, y| is_bad(x, y).into()).write(night.path().join("mask.fits"));
    let filled = Image::read(run_example(device, "fill-bad-pixels", &night).path().join("frames/f0.fits"));
    for (at, expected) in image(61, 53, sky).pixels.into_iter().enumerate() {
        assert!((filled.pixels[at] - expected).abs() <= if is_bad(at % 61, at / 61) { 0.01 } else { 0.0 });
    }
}

fn extract_spectrum(device: Device) {
    let (star, sky) = (|x: usize| 500.0 - x as f32, |x: usize| 200.0 + 900.0 * f32::from(x % 17 == 3));
    let is_star = |y| (45..55).contains(&y);
    let night = Night::of([image(150, 100, |x, y| sky(x) + if is_star(y) { star(x) / 10.0 } else { 0.0 })]);
    let weight = |y, _| if is_star(y) { 1.0 } else { -0.25 * f32::from((25..75).contains(&y)) };
    let aperture = night.path().join("aperture.fits");
    image(100, 1, weight).write(&aperture);
    let arguments = format!("extract-spectrum --set matmul.left={}", aperture.display());
    let spectrum = Image::read(run_example(device, &arguments, &night).path().join("frames/f0.fits"));
    assert_eq!((spectrum.width, spectrum.height), (150, 1));
    assert!((0..).zip(spectrum.pixels).all(|(x, found)| (found - star(x)).abs() < 0.01));
}

/// Writes a pipeline of these stages beside the night's frames, and gives its path.
fn pipeline(night: &Night, stages: &str) -> String {
    let file = night.path().join("pipeline.toml");
    fs::write(&file, format!("stage = [{stages}]")).unwrap();
    file.display().to_string()
}

fn binning_by_matrices_finds_what_calibrate_does(device: Device) {
    let night = Night::simulate("--size 384x320 --frames 30 --movers 3 --snr 30");
    image(320, 160, |x, y| 0.5 * f32::from(x / 2 == y)).write(night.path().join("rows.fits"));
    image(192, 384, |x, y| 0.5 * f32::from(y / 2 == x)).write(night.path().join("columns.fits"));
    let places = |first: &str| {
        let stages = format!(
            "{{ {first} }}, {{ type = 'shift' }}, {{ type = 'whiten' }}, {{ type = 'detect', threshold = 8 }}"
        );
        device
            .run(&pipeline(&night, &stages), night.frames())
            .table("detections.csv")
            .numbers(["frame", "x", "y"])
    };
    let found = places("type = 'matmul', left = 'rows.fits', right = 'columns.fits'");
    let expected = places("type = 'calibrate', bin = 2");
    assert!(found.len() == expected.len() && found.len() > 20, "{} and {}", found.len(), expected.len());
    assert!(found.as_flattened().iter().zip(expected.as_flattened()).all(|(a, b)| (a - b).abs() < 0.05));
}

#[test]
fn mistakes_are_refused_before_anything_is_written() {
    let night = Night::of([Image::filled(37, 21, 1.0)]);
    Image::filled(37, 21, 1.0).write(night.path().join("ones.fits"));
    Image::filled(21, 2, f32::NAN).write(night.path().join("blank.fits"));
    for (stage, complaint) in [
        ("type = 'diffuse', rate = 0.26", "unstable; keep it to 0.25"),
        ("type = 'diffuse', rate = nan", "rate"),
        ("type = 'diffuse', boundary = 'wrap'", "reflect"),
        ("type = 'diffuse', boundary = { up = 1 }", "top, bottom, left and right"),
        ("type = 'diffuse', boundary = { top = 1e300 }", "boundary takes numbers"),
        ("type = 'matmul'", "name `left`, `right` or both"),
        ("type = 'matmul', left = 'absent.fits'", "absent.fits"),
        ("type = 'matmul', left = 'blank.fits'", "`left` has 42 blank"),
        (
            "type = 'matmul', left = 'ones.fits'",
            "`left` has 37 columns, but the frames that reach it have 21 rows",
        ),
        (
            "type = 'matmul', right = 'ones.fits'",
            "`right` has 21 rows, but the frames that reach it have 37 columns",
        ),
    ] {
        let results = CPU.run_expecting(2, &pipeline(&night, &format!("{{ {stage} }}")), night.frames());
        assert!(results.exit.log.contains(complaint), "{stage}: {}", results.exit.log);
        assert!(list(results.path()).is_empty());
    }
}
