//! The built-in solver, in `skysift solve` and in the pipelines, and the magnitudes that it gives.

use serde_json::Value;

use super::star_fields::{ARCSECONDS_PER_RADIAN, StarField, toward};
use super::*;
use crate::common::{
    CPU, Device, Exit, Results, SEARCH, Station, assert_same_results, on_each_device, rendered, rms, skysift,
};
use crate::report::assert_whole;
use crate::report_page::body_of;

on_each_device!(
    a_fixed_camera_is_solved_and_recognised_with_no_option,
    a_telescope_is_solved_from_its_pointing_and_measured_through_cloud
);

/// 30 arcminutes off, in hours that are not marked as such.
const POINTING: [&str; 4] = ["RA      = 10.025", "DEC     = 19.65", "FOCALLEN= 1000", "XPIXSZ  = 10"];

/// What three in four stay within. The others are where the mover crosses a star.
fn typical(mut errors: Vec<f64>) -> f64 {
    errors.sort_by(f64::total_cmp);
    errors[3 * errors.len() / 4]
}

#[track_caller]
fn assert_measured(field: &StarField, results: &Results, pixels: f64, magnitudes: f64) {
    let points = results.table("points.csv");
    let errors = points.column::<f64>("mag").into_iter().map(|mag| mag - field.mover_magnitude);
    let (position, brightness) = (typical(field.errors(&points)), typical(errors.map(f64::abs).collect()));
    assert!(
        points.len() > 15 && position < pixels && brightness < magnitudes,
        "{position} pixels, {brightness} magnitudes"
    );
}

fn a_fixed_camera_is_solved_and_recognised_with_no_option(device: Device) {
    let field = StarField::camera();
    let night = field.night(48, &[]);
    let results = device.run("satellites", night.frames());
    results.exit.assert_logged_once("the camera is fixed to the ground");
    assert_measured(&field, &results, 0.1, 0.1);
    let solutions = list(results.path().join("solutions"));
    assert!((3..6).contains(&solutions.len()), "{solutions:?}");
    let tracks = results.table("tracks.csv");
    let [[rate, angle, mag]] = tracks.numbers(["rate", "angle", "mag"])[..] else { panic!("not one track") };
    let expected = 2.0 / field.focal_length * ARCSECONDS_PER_RADIAN * 60.0 / field.cadence;
    assert!(
        (rate / expected - 1.0).abs() < 0.002 && angle.min(360.0 - angle) < 0.1 && (mag - 4.0).abs() < 0.1
    );
    assert_eq!(tracks.column::<String>("band"), ["G"]);
    let shown = &assert_whole(results.path())[0]["samples"][0];
    assert_eq!(
        [6, 7].map(|slot| shown[slot].as_f64().unwrap()),
        results.table("points.csv").numbers(["mag", "mag_error"])[0]
    );
    let times = results.table("points.csv").column::<String>("time");
    assert_eq!(
        ["start_time", "end_time"].map(|name| tracks.column::<String>(name).remove(0)),
        [times[0].clone(), times[times.len() - 1].clone()]
    );

    let reused = format!("satellites --set sky.fixed=true --set sky.solution={}", solutions[1].display());
    let again = device.run(&reused, night.frames());
    assert_measured(&field, &again, 0.1, 0.1);
    assert!(!again.path().join("solutions").exists());
}

#[test]
fn azimuth_and_elevation_are_those_of_the_site() {
    let night = StarField::camera().night(12, &[]);
    let results = CPU
        .run("satellites --set sky.latitude=52 --set sky.longitude=5.1 --set sky.height=10", night.frames());
    let points = results.table("points.csv").numbers(["frame", "ra", "dec", "azimuth", "elevation"]);
    assert!(points.len() > 8);
    for [frame, ra, dec, azimuth, elevation] in points {
        // The sidereal time at Greenwich at the start, and its rate.
        let hour_angle = (70.8713 + 0.041_780_7 * frame + 5.1 - ra).to_radians();
        let ((sin, cos), dec) = (52f64.to_radians().sin_cos(), dec.to_radians());
        let up = sin * dec.sin() + cos * dec.cos() * hour_angle.cos();
        let north = cos * dec.sin() - sin * dec.cos() * hour_angle.cos();
        let expected = [(-dec.cos() * hour_angle.sin()).atan2(north).to_degrees(), up.asin().to_degrees()];
        // Aberration and nutation come to 0.01 degrees.
        assert!(
            (azimuth - expected[0]).hypot(elevation - expected[1]) < 0.02,
            "{azimuth}, {elevation}, {expected:?}"
        );
    }
}

#[test]
fn a_camera_that_tracks_is_recognised_though_the_pipeline_expects_a_fixed_one() {
    let field = StarField { is_fixed: false, cadence: 20.0, ..StarField::camera() };
    let results = CPU.run("meteors", field.night(30, &[]).frames());
    results.exit.assert_logged_once("the camera is not fixed to the ground");
    assert_measured(&field, &results, 0.15, 0.2);
}

#[test]
fn a_time_lapse_whose_clock_is_that_of_its_playback_is_carried_by_its_stars() {
    let field = StarField { cadence: 30.0, ..StarField::camera() };
    let night = field.night(30, &[]);
    for frame in 0..30 {
        edit_header(&night.frame(frame), |header| {
            header[5] = format!("DATE-OBS= '2000-01-01T22:00:{:05.2}'", 0.04 * frame as f64)
        });
    }
    let results = CPU.run("meteors", night.frames());
    assert!(typical(field.errors(&results.table("points.csv"))) < 0.3, "{}", results.exit.log);
}

#[test]
fn a_video_whose_stars_show_only_in_a_mean_is_solved() {
    let field = StarField { cadence: 0.04, zero_point: 8.6, mover_magnitude: 0.5, ..StarField::camera() };
    let field =
        StarField { stars: field.stars.iter().map(|&(star, mag)| (star, mag.max(3.0))).collect(), ..field };
    let results = CPU.run("meteors", field.night(40, &[]).frames());
    let solved = results.table("frames.csv").column::<String>("solution_rms");
    assert!(solved[8].is_empty() && !solved[39].is_empty());
    assert!(rms(field.errors(&results.table("points.csv"))) < 0.3);
}

fn a_telescope_is_solved_from_its_pointing_and_measured_through_cloud(device: Device) {
    let field = StarField::telescope();
    let night = field.night(24, &POINTING);
    let results = device
        .run(&format!("satellites --set sky.stars={}", field.catalogue(&night).display()), night.frames());
    assert_measured(&field, &results, 0.1, 0.06);
    for [frame, zero_point, limit, scatter] in
        results.table("frames.csv").numbers(["frame", "zero_point", "limiting_mag", "solution_rms"])
    {
        let expected = field.zero_point + 2.5 * (field.transparency)(frame as usize).log10();
        // Five times the noise of 8, over the root of the sum of a star's squares.
        assert!(
            (zero_point - expected).abs() < 0.02 && (expected - 5.58 - limit).abs() < 0.2 && scatter < 0.5,
            "frame {frame}: {zero_point}, not {expected}; {limit}, {scatter}"
        );
    }
    assert_eq!(list(results.path().join("solutions")).len(), 1);
}

#[test]
fn a_field_that_gets_no_positions_says_why_once() {
    let results = CPU.run("satellites", StarField::telescope().night(24, &POINTING).frames());
    assert_no_positions(&results.table("points.csv"));
    results.exit.assert_logged_once("has no plate solution");
    results.exit.assert_logged_once("`sky.stars`");
}

#[test]
fn bad_seeing_in_the_first_frame_biases_no_magnitude_from_the_built_in_stars() {
    let field = StarField { seeing: |frame| if frame == 0 { 1.6 } else { 1.2 }, ..StarField::camera() };
    let results = CPU.run("satellites", field.night(24, &["EXPTIME = 0.1"]).frames());
    assert_measured(&field, &results, 0.1, 0.05);
}

#[test]
fn bad_seeing_is_not_taken_for_cloud() {
    let field = StarField { seeing: |frame| 1.2 + 0.025 * frame as f64, ..StarField::telescope() };
    let night = field.night(24, &[&POINTING[..], &["EXPTIME = 50"]].concat());
    let with_catalogue = format!("asteroids --set sky.stars={}", field.catalogue(&night).display());
    let [measured, plain] = [&with_catalogue, "asteroids"].map(|pipeline| CPU.run(pipeline, night.frames()));
    assert_measured(&field, &measured, 0.1, 0.06);
    let frames = plain.table("frames.csv").numbers(["frame", "transparency", "star_sigma"]);
    assert_eq!(frames.len(), 24);
    for [frame, transparency, sigma] in frames {
        let ratios =
            [transparency / (field.transparency)(frame as usize), sigma / (field.seeing)(frame as usize)];
        assert!(ratios.iter().all(|ratio| (ratio - 1.0).abs() < 0.025), "frame {frame}: {ratios:?}");
    }
}

#[test]
fn the_pointing_finds_a_field_in_a_large_catalogue_and_a_small_one_needs_none() {
    let mut field = StarField::telescope();
    let [pointed, lost] =
        [&POINTING[..], &["RA      = 200", "DEC     = -40"]].map(|cards| field.night(1, cards));
    let solve = |status, night: &Night, field: &StarField| {
        let stars = format!("sky.stars={}", field.catalogue(night).display());
        Exit::expect(status, skysift(&["solve", "--set", &stars]).arg(night.frame(0)))
    };
    let centre = |exit: Exit| exit.stdout.lines().next().unwrap().to_owned();
    let found = centre(solve(0, &lost, &field));
    field.stars.extend(
        (0..40_000).map(|n| (toward([f64::from(n) * 0.618 % 360.0, 50.0 + f64::from(n) * 7e-4]), 9.0)),
    );
    assert_eq!(centre(solve(0, &pointed, &field)), found);
    solve(1, &lost, &field)
        .assert_logged_once("none of the 0 that `sky.stars` has around RA 200.000 and Dec -40.000");
}

#[test]
fn a_header_is_trusted_unless_a_catalogue_shows_it_to_be_off() {
    let field = StarField::telescope();
    let cards = [
        "CTYPE1  = 'RA---TAN'",
        "CTYPE2  = 'DEC--TAN'",
        "CRVAL1  = 150",
        "CRVAL2  = 20",
        "CRPIX1  = 163.5",
        "CRPIX2  = 120.5",
        "CD1_1   = 0.000572958",
        "CD2_2   = 0.000572958",
    ];
    let night = field.night(20, &cards);
    let trusted = CPU.run("satellites", night.frames());
    assert!((rms(field.errors(&trusted.table("points.csv"))) - 3.0).abs() < 0.1);
    let checked =
        CPU.run(&format!("satellites --set sky.stars={}", field.catalogue(&night).display()), night.frames());
    checked.exit.assert_logged_once("so the stars' own solution is used");
    assert_measured(&field, &checked, 0.1, 0.06);
}

#[test]
fn the_results_are_the_same_on_any_number_of_threads_and_the_solver_can_be_left_out() {
    let night = StarField::camera().night(16, &[]);
    let [one, three] = [1, 3].map(|threads| CPU.run(&format!("meteors --threads {threads}"), night.frames()));
    assert_eq!(list(one.path().join("solutions")).len(), 3);
    assert_same_results(one.path(), three.path());
    assert_no_positions(
        &CPU.run("satellites --set sky.match_stars=false", night.frames()).table("points.csv"),
    );
}

#[test]
fn a_daemon_that_is_stopped_within_a_mean_and_killed_writes_what_one_run_does() {
    let station = Station::new(CPU, StarField { cadence: 0.04, ..StarField::camera() }.night(44, &[]), "");
    station.edit(&SEARCH.replace("'shift'", "'shift', fixed_camera = true"));
    station.observe(0..20);
    station.expose(20..36);
    let daemon = station.start();
    daemon.wait_for_frames(36);
    assert!(daemon.kill());
    station.observe(36..44);
    station.assert_equals_run();
    let solutions =
        ["sky_00000.wcs", "sky_00032.wcs"].map(|name| station.output.join("solutions").join(name));
    assert_eq!(list(station.output.join("solutions")), solutions);
    assert!(station.table("points.csv").numbers(["ra", "mag"]).len() > 30);
}

#[test]
fn solve_prints_one_frames_solution_or_why_there_is_none() {
    let solve = |status, night: &Night, flags: &[&str]| {
        Exit::expect(status, skysift(&["solve"]).arg(night.frame(0)).args(flags))
    };
    let (field, telescope) = (StarField::camera(), StarField::telescope());
    let (wide, narrow) = (field.night(1, &[]), telescope.night(1, &POINTING));
    let output = wide.path().join("f0.wcs");
    let stars = format!("sky.stars={}", telescope.catalogue(&narrow).display());
    for (field, night, flags) in
        [(&field, &wide, ["--output", output.to_str().unwrap()]), (&telescope, &narrow, ["--set", &stars])]
    {
        let report: Value =
            serde_json::from_str(&solve(0, night, &[&flags[..], &["--json"]].concat()).stdout).unwrap();
        let [ra, dec, scale, stars, rms, zero_point] =
            ["ra", "dec", "scale", "stars", "rms", "zero_point"].map(|key| report[key].as_f64().unwrap());
        assert!(3600.0 * (ra - field.centre[0]).hypot(dec - field.centre[1]) < 0.1 * scale, "{report}");
        assert!(
            (scale * field.focal_length / ARCSECONDS_PER_RADIAN - 1.0).abs() < 0.002 && stars > 50.0,
            "{report}"
        );
        assert!(rms < 0.3 * scale && (zero_point - field.zero_point).abs() < 0.03, "{report}");
    }
    assert!(fs::read_to_string(output).unwrap().contains("CTYPE1  = 'RA---TAN-SIP'"));
    solve(1, &narrow, &[]).assert_logged_once("needs `sky.stars`");
    for precious in [wide.frame(0), telescope.catalogue(&narrow)] {
        solve(1, &wide, &["--output", precious.to_str().unwrap()]).assert_logged_once("would be replaced");
    }
    solve(2, &wide, &["--set", "sky.stars=README.md"]).assert_logged_once("no columns such as ra and dec");
}

#[test]
#[ignore = "needs SKYSIFT_REAL_DATA"]
fn real_wide_frames_are_solved_where_astrometry_net_has_them() {
    let folder = Path::new(&std::env::var("SKYSIFT_REAL_DATA").unwrap()).join("wide");
    let centres = Table::read(folder.join("centres.csv"));
    assert!(centres.len() > 0);
    for (file, [ra, dec]) in centres.column::<String>("file").iter().zip(centres.numbers(["ra", "dec"])) {
        let report: Value = serde_json::from_str(
            &Exit::expect(0, skysift(&["solve", "--json"]).arg(folder.join(file))).stdout,
        )
        .unwrap();
        let [east, north] =
            [("ra", ra), ("dec", dec)].map(|(key, angle)| 3600.0 * (report[key].as_f64().unwrap() - angle));
        assert!((east * dec.to_radians().cos()).hypot(north) < 30.0, "{report}");
    }
}

#[test]
#[ignore = "needs chromium"]
fn chromium_shows_the_nights_limiting_magnitude() {
    let results = CPU.run("satellites", StarField::camera().night(24, &[]).frames());
    let mut limits = results.table("frames.csv").column::<f64>("limiting_mag");
    limits.sort_by(f64::total_cmp);
    let (page, median) = (body_of(&results.path().join("report.html")), limits[limits.len() / 2]);
    let heading = page.split_once(" G</span></dd>").unwrap().0.rsplit_once('>').unwrap().1;
    assert!((heading.parse::<f64>().unwrap() - median).abs() < 0.051, "{heading} for {median}");
    assert!(page.contains(&format!("</i>{median:.3}</b>G<")), "{page}");
}

#[test]
#[ignore = "needs chromium"]
fn chromium_shows_a_magnitude_with_its_error_live_and_in_the_report() {
    let more = "daemon.close_after = 1\nsink = [{ type = 'report' }]";
    let station = Station::new(CPU, StarField::camera().night(24, &[]), more);
    station.expose(0..24);
    let daemon = station.start();
    daemon.wait_for_frames(24);
    daemon.wait_for_status("the track", |status| status["tracks"] == 1);
    let live = rendered(&format!("http://{}/", daemon.address()));
    daemon.stop();
    let mag = station.table("tracks.csv").column::<f64>("mag")[0];
    let error = typical(station.table("points.csv").column("mag_error"));
    let report = body_of(&station.output.join("report.html"));
    let points = station.table("points.csv").numbers(["mag", "mag_error"]);
    let is_read_out =
        |[mag, error]: &[f64; 2]| report.contains(&format!("</i>{mag:.3} ± {error:.3}</b>mag (G)<"));
    assert!(points.iter().any(is_read_out), "{report}");
    for (page, before) in [(live, "<p>mag "), (report, "Magnitude</dt><dd>")] {
        let words = Vec::from_iter(page.split_once(before).expect(&page).1.split(' ').take(3));
        let shown = [words[0], words[2]].map(|word| word.parse::<f64>().unwrap());
        assert!(
            words[1] == "±" && (shown[0] - mag).abs() < 0.006 && (shown[1] - error).abs() < 0.011,
            "{words:?} for {mag} and {error}"
        );
    }
}
