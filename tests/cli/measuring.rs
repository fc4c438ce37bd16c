//! The positions, the fluxes and the stated errors of points, against the truth of simulated nights.

use std::fs;

use crate::common::{CPU, Device, Night, SEARCH, Station, Table, on_each_device, rms};

on_each_device! {
    slow_movers_are_measured_from_the_first_frame_on,
    the_stated_errors_are_true,
    a_fireball_and_a_comet_have_their_total_light,
}

/// One arcsecond to a pixel, with the east along x, so that the errors on the sky are those in pixels.
const SOLUTION: &str = "CTYPE1  = 'RA---TAN'\nCTYPE2  = 'DEC--TAN'\nCRVAL1  = 100.0\nCRVAL2  = 0.0\nCRPIX1  = 128.0\n\
                        CRPIX2  = 128.0\nCD1_1   = 2.777778E-4\nCD2_2   = 2.777778E-4\nEND\n";

/// How far a point is from the truth.
struct PointOffset {
    frame: f64,
    pixels: f64,
    flux_share: f64,
    /// Of its column, its row and its flux, over their stated errors.
    sigmas: [f64; 3],
}

/// Those of the points that lie on a mover, which must be nearly all.
fn offsets(device: Device, pipeline: &str, flags: &str) -> Vec<PointOffset> {
    let night = Night::simulate(flags);
    let solution = night.path().join("field.wcs");
    fs::write(&solution, SOLUTION).unwrap();
    let results =
        device.run(&format!("{pipeline} --set sky.solution={}", solution.display()), night.frames());
    let truth = Table::read(night.path().join("truth.csv")).numbers(["frame", "x", "y", "flux"]);
    let points = results.table("points.csv").numbers([
        "frame",
        "x",
        "y",
        "flux",
        "ra_error",
        "dec_error",
        "flux_error",
    ]);
    // A position on the sky also has the error of its frame's shift.
    let [shifts, true_shifts] = [results.table("frames.csv"), Table::read(night.path().join("shifts.csv"))]
        .map(|table| table.numbers(["dx", "dy"]));
    let slip = |frame: f64, axis: usize| true_shifts[frame as usize][axis] - shifts[frame as usize][axis];
    let offset = |&[frame, x, y, flux, x_error, y_error, flux_error]: &[f64; 7]| {
        let from = |&[_, true_x, true_y, true_flux]: &[f64; 4]| PointOffset {
            frame,
            pixels: (x - true_x).hypot(y - true_y),
            flux_share: flux / true_flux - 1.0,
            sigmas: [
                (x - true_x + slip(frame, 0)) / x_error,
                (y - true_y + slip(frame, 1)) / y_error,
                (flux - true_flux) / flux_error,
            ],
        };
        let nearest =
            truth.iter().filter(|row| row[0] == frame).map(from).min_by(|a, b| a.pixels.total_cmp(&b.pixels));
        nearest.filter(|offset| offset.pixels < 4.0)
    };
    let offsets = Vec::from_iter(points.iter().filter_map(offset));
    assert!(offsets.len() >= 30 && 10 * offsets.len() > 9 * points.len(), "{flags}: {}", offsets.len());
    offsets
}

/// What nine in ten stay within.
fn usual_limit(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values.map(f64::abs));
    values.sort_by(f64::total_cmp);
    values[values.len() * 9 / 10]
}

fn slow_movers_are_measured_from_the_first_frame_on(device: Device) {
    // The longer night drops the pixels of its first frames while their tracks are open.
    for (frames, size) in [(60, "384x320"), (200, "256x256")] {
        let flags = format!("--size {size} --frames {frames} --movers 5 --snr 100 --speed 0.15..1");
        let offsets = offsets(device, "asteroids", &flags);
        for end in [16.0, f64::INFINITY] {
            let taken = || offsets.iter().filter(|offset| offset.frame < end);
            let pixels = usual_limit(taken().map(|offset| offset.pixels));
            let flux = usual_limit(taken().map(|offset| offset.flux_share));
            assert!(pixels < 0.08 && flux < 0.05, "{frames} frames, before {end}: {pixels} px, {flux}");
        }
    }
}

fn the_stated_errors_are_true(device: Device) {
    for (pipeline, scene, movers, nights) in [
        ("satellites", "--scene all", 12, 1),
        ("satellites", "--scene rotate --snr 40", 12, 1),
        ("satellites", "--scene streaks --snr 25", 12, 1),
        ("asteroids", "--scene slow --snr 12", 12, 1),
        ("faint", "--scene faint", 12, 1),
        // All points of a comet share some of their errors, as do all of a night with few clean stars.
        ("satellites", "--trouble comets --snr 30 --speed 0.4..1.5", 3, 12),
        ("satellites", "--trouble fireballs --snr 300 --speed 3..4", 2, 3),
        ("satellites", "--trouble defocused --snr 30", 5, 6),
    ] {
        let flags = |seed| format!("{scene} --size 384x320 --frames 64 --movers {movers} --seed {seed}");
        let offsets = Vec::from_iter((1..=nights).flat_map(|seed| offsets(device, pipeline, &flags(seed))));
        let position = rms(offsets.iter().flat_map(|offset| [offset.sigmas[0], offset.sigmas[1]]));
        let flux = rms(offsets.iter().map(|offset| offset.sigmas[2]));
        assert!([position, flux].iter().all(|rms| (0.8..1.25).contains(rms)), "{scene}: {position}, {flux}");
    }
}

fn a_fireball_and_a_comet_have_their_total_light(device: Device) {
    // The fireball saturates.
    for (scene, limit) in
        [("fireballs --snr 300 --speed 3..4", 0.06), ("comets --snr 40 --speed 0.4..0.6", 0.15)]
    {
        let offsets = offsets(
            device,
            "satellites",
            &format!("--trouble {scene} --size 384x320 --frames 60 --movers 1"),
        );
        let flux = usual_limit(offsets.iter().map(|offset| offset.flux_share));
        assert!(flux < limit, "{scene}: {flux}");
    }
}

#[test]
fn binned_frames_give_the_input_s_pixels_and_light() {
    let folder = tempfile::TempDir::new().unwrap();
    let pipeline = folder.path().join("binned.toml");
    fs::write(&pipeline, SEARCH.replacen('[', "[{ type = 'calibrate', bin = 2 }, ", 1)).unwrap();
    for (snr, limits) in [(12, [1.0, 0.22]), (80, [0.16, 0.06])] {
        let flags = format!("--size 512x384 --frames 30 --movers 4 --star-sigma 2.6 --snr {snr}");
        let offsets = offsets(CPU, pipeline.to_str().unwrap(), &flags);
        let pixels = usual_limit(offsets.iter().map(|offset| offset.pixels));
        let flux = usual_limit(offsets.iter().map(|offset| offset.flux_share));
        assert!(pixels < limits[0] && flux < limits[1], "{snr}: {pixels} px, {flux}");
    }
}

#[test]
fn a_daemon_that_is_stopped_measures_as_one_run_does() {
    let night = Night::simulate("--size 192x160 --frames 200 --movers 3 --snr 40 --speed 0.2..0.5");
    let station = Station::new(CPU, night, "");
    for frames in [0..30, 30..185, 185..200] {
        station.observe(frames);
    }
    station.assert_equals_run_but_for_numbers();
    assert!(station.table("points.csv").len() > 100);
}
