//! `sky.solve`, with scripts in the place of `solve-field` and with the real one.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::*;
use crate::common::{CPU, Exit, Image, Results, wait_for};

/// Runs with a `solve-field` that is this shell script, in which `$wcs` is the file to write.
fn solving_with(script: &str, flags: &str, night: &Night) -> Results {
    let (program, folder) = (night.path().join("solve-field"), TempDir::new().unwrap());
    let start =
        "#!/bin/sh\n[ \"$1\" = --version ] && exit\ncd \"${0%/*}\"\nfor last; do wcs=${last%.fits}.wcs; done";
    fs::write(night.path().join("script"), format!("{start}\n{script}\n")).unwrap();
    // Copied by another process: a file that this one had open for writing may be busy when it is run.
    assert!(Command::new("cp").arg(night.path().join("script")).arg(&program).status().unwrap().success());
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let mut run =
        CPU.command(&format!("satellites --set sky.solve=true {flags}"), night.frames(), folder.path());
    run.env("PATH", format!("{}:{}", night.path().display(), std::env::var("PATH").unwrap()));
    Results { exit: Exit::expect(0, &mut run), folder }
}

#[test]
fn a_failure_is_told_and_a_later_frame_serves_the_earlier_ones() {
    let night = drifting_night();
    fs::write(night.path().join("fifth.wcs"), solution(shifts(&night)[4]).join("\n")).unwrap();
    let script = "[ -e tried ] && exec cp fifth.wcs \"$wcs\"\ntouch tried; echo Error: cloud; exit 1";
    let results = solving_with(script, "", &night);
    results.exit.assert_logged_once("failed: Error: cloud");
    results.exit.assert_logged_once("sky_00004.fits is solved");
    results.exit.assert_logged_once("set `sky.solution_error`");
    assert!(worst_error(&night, &results.table("points.csv")) < 0.5);
}

#[test]
#[cfg(target_os = "linux")]
fn one_that_hangs_is_stopped_with_what_it_started() {
    let night = solved_night();
    let results = solving_with("sleep 600 & echo $! > child; wait", "--set sky.solve_timeout=0.5", &night);
    assert!(results.exit.log.contains("took over 0.5 s"), "{}", results.exit.log);
    assert_no_positions(&results.table("points.csv"));
    let child = fs::read_to_string(night.path().join("child")).unwrap();
    // A process that has ended has no command line, even before it is reaped.
    let has_ended = || fs::read(format!("/proc/{}/cmdline", child.trim())).unwrap_or_default().is_empty();
    wait_for("the child's end", || has_ended().then_some(()));
}

#[test]
#[ignore = "needs astrometry.net and its Tycho-2 index files"]
fn solve_field_places_a_mover_in_orion() {
    const SIDE: usize = 320;
    const CENTRE: [f64; 2] = [83.0, 0.0];
    /// Pixels per radian, for a field of 10 degrees.
    const FOCAL_LENGTH: f64 = 1833.0;
    let project = |[ra, dec]: [f64; 2]| {
        let (ra, dec) = ((ra - CENTRE[0]).to_radians(), dec.to_radians());
        [-ra.tan(), dec.tan() / ra.cos()].map(|part| 0.5 * SIDE as f64 + FOCAL_LENGTH * part)
    };
    let index =
        list("/usr/share/astrometry").into_iter().find(|path| path.to_string_lossy().contains("tycho2-15"));
    let mut query = Command::new("query-starkd");
    let listed = Exit::expect(0, query.args("-r 83 -d 0 -R 8".split(' ')).arg(index.unwrap())).stdout;
    let star =
        |line: &str| line.split_once(", ").and_then(|(ra, dec)| Some([ra.parse().ok()?, dec.parse().ok()?]));
    let stars: Vec<[f64; 2]> = listed.lines().filter_map(star).map(project).collect();
    let mover = |frame: f64| [81.0 + 0.1 * frame, 1.0 + 0.05 * frame];
    let mut random = rand_pcg::Pcg64::seed_from_u64(1);
    let night = Night::of((0..12).map(|frame| {
        let mut image = Image::filled(SIDE, SIDE, 0.0);
        let sources = stars.iter().map(|&star| (star, 3e3)).chain([(project(mover(frame.into())), 150.0)]);
        let sources: Vec<_> = sources.collect();
        for (index, pixel) in image.pixels.iter_mut().enumerate() {
            let light = sources.iter().map(|([x, y], peak)| {
                let squared = ((index % SIDE) as f64 - x).powi(2) + ((index / SIDE) as f64 - y).powi(2);
                if squared < 64.0 { peak * (-squared / 3.0).exp() } else { 0.0 }
            });
            *pixel = (500.0 + light.sum::<f64>() + 10.0 * random.sample::<f64, _>(rand_distr::StandardNormal))
                as f32;
        }
        image
    }));
    let results = CPU.run("satellites --set sky.solve=true --set sky.solve_timeout=120", night.frames());
    results.exit.assert_logged_once("is solved");
    assert!(!results.exit.log.contains("sky.solution_error"), "{}", results.exit.log);
    let points = results.table("points.csv").numbers(["frame", "ra", "dec"]);
    assert!(points.len() >= 10);
    for [frame, ra, dec] in points {
        let ([x, y], [true_x, true_y]) = (project([ra, dec]), project(mover(frame)));
        assert!((x - true_x).hypot(y - true_y) < 0.4, "{ra}, {dec} in frame {frame}");
    }
}
