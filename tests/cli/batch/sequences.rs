//! What counts as a sequence, and what its results are.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use super::{Archive, assert_same_tables, assert_says};
use crate::common::{CPU, Device, Exit, Image, Night, TESTDATA, list, on_each_device, skysift, snapshot};

on_each_device!(jobs_side_by_side_give_the_tables_of_run);

fn jobs_side_by_side_give_the_tables_of_run(device: Device) {
    let archive = Archive::of(&["", "night2", "night2/late", "2026/night10"]);
    fs::rename(Night::simulate("--size 96x80 --frames 20").frames(), archive.folder("other")).unwrap();
    let names = ["2026/night10", "night2", "night2/late", "other", "top-level"];
    assert_eq!(archive.listed("to do", "satellites"), names);
    assert!(!archive.output.exists());
    let exit = archive.batch(0, &format!("satellites --jobs 3 --device {}", device.0));
    assert_says(&exit.stdout, "5 (5 processed)");
    for name in names {
        let run = device.run("satellites", archive.input.join(name.replace("top-level", "")));
        assert_same_tables(&archive.output.join(name), run.path());
    }
    assert!(archive.table("night2/tracks.csv").len() > 0 && archive.drafts().is_empty());
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_and_the_cpu_share_a_batch() {
    let archive = Archive::of(&[]);
    ["a", "b"].iter().for_each(|name| archive.add_long(name, 1000));
    archive.batch(0, "satellites --device cuda:0 --device cpu --jobs 2");
    let run_files =
        ["a", "b"].map(|name| fs::read_to_string(archive.output.join(name).join("run.json")).unwrap());
    assert_eq!(run_files.iter().filter(|text| text.contains("\"device\": \"cuda:0")).count(), 1);
}

/// Copies a FITS file, with more cards in its header.
fn copy_with_cards(from: &Path, to: &Path, cards: &[&str]) {
    let mut bytes = fs::read(from).unwrap();
    let end = 80 * bytes.chunks(80).position(|card| card.starts_with(b"END ")).unwrap();
    let text = String::from_iter(cards.iter().chain(&["END"]).map(|card| format!("{card:<80}")));
    bytes[..2880][end..end + text.len()].copy_from_slice(text.as_bytes());
    fs::write(to, bytes).unwrap();
}

#[test]
fn fields_that_were_observed_in_turn_are_sorted_apart() {
    let archive = Archive::of(&[]);
    let fields = [
        ("a", "M_31_R", ["OBJECT  = 'M 31'", "RA      = 10.68", "DEC     = 41.27", "FILTER  = 'R'"]),
        ("b", "M_31_V", ["OBJECT  = 'M 31'", "RA      = 10.68", "DEC     = 41.27", "FILTER  = 'V'"]),
        (
            "c",
            "M_31_R-2",
            ["OBJECT  = 'M 31'", "OBJCTRA = '00 50 00'", "OBJCTDEC= '+41 16'", "FILTER  = 'R'"],
        ),
    ];
    for (seed, (letter, _, cards)) in fields.iter().enumerate() {
        let night = Night::simulate(&format!("--size 96x96 --frames 10 --seed {seed}"));
        for round in 0..10 {
            copy_with_cards(
                &night.frame(round),
                &archive.folder("night").join(format!("{round}{letter}.fits")),
                cards,
            );
        }
    }
    assert_says(&archive.batch(0, "satellites").stdout, "3 (3 processed)");
    for (letter, name, _) in fields {
        archive.assert_equals_run(&format!("night/{name}"), "satellites", &format!("night/*{letter}.fits"));
    }
}

#[test]
fn each_cube_and_movie_is_a_sequence_and_darks_and_previews_are_none() {
    let archive = Archive::of(&["night", "night/darks", ".trash"]);
    let (night, movies) = (archive.folder("night"), archive.folder("movies"));
    fs::copy("testdata/specimens/rice_u16_cube.fz", night.join("cube.fz")).unwrap();
    for name in ["a.ser", "a.png", "b.mp4", "notes.txt"] {
        fs::write(movies.join(name), "cut short").unwrap();
    }
    let frame = &list(TESTDATA)[0];
    copy_with_cards(frame, &archive.folder("morning").join("1.fits"), &["IMAGETYP= 'Flat Field'"]);
    assert_eq!(
        archive.listed("to do", "satellites"),
        ["movies/a.ser", "movies/b.mp4", "night", "night/cube.fz"]
    );
    let exit = archive.batch(3, "satellites");
    assert_says(&exit.stdout, "failed      movies/a.ser: no frame can be read: ");
    archive.assert_equals_run("night/cube.fz", "satellites", "night/cube.fz");
    archive.assert_equals_run("night", "satellites", "night/*.fits");
}

#[test]
fn calibration_may_lie_beside_each_sequence() {
    let archive = Archive::of(&["clear", "masked", "without"]);
    let Image { width, height, .. } = Image::read(&list(TESTDATA)[0]);
    for (night, hidden) in [("clear", 0), ("masked", width * height / 2)] {
        let mut mask = Image::filled(width, height, 0.0);
        mask.pixels[..hidden].fill(1.0);
        mask.write(archive.folder(format!("{night}/setup")).join("mask.fits"));
    }
    let pipeline = archive.root.path().join("masked.toml");
    let stages = "{type='shift'}, {type='whiten'}, {type='detect'}, {type='track'}";
    fs::write(
        &pipeline,
        format!("stage = [{{type='calibrate', mask='{{sequence}}/setup/*.fits'}}, {stages}]"),
    )
    .unwrap();
    let pipeline = pipeline.to_str().unwrap();
    Exit::expect(0, &mut skysift(&["check", pipeline]));
    let exit = archive.batch(3, pipeline);
    assert_says(&exit.stdout, "3 (2 processed, 1 failed)");
    assert_says(&exit.stdout, "archive/without/setup/*.fits");
    assert!(archive.table("masked/detections.csv").len() < archive.table("clear/detections.csv").len());
    archive.assert_equals_run("masked", pipeline, "masked");

    Image::filled(width, height, 0.0).write(archive.input.join("masked/setup/mask.fits"));
    assert_eq!(archive.listed("to do", pipeline), ["masked", "without"]);
    let daemon = Exit::expect(2, &mut CPU.daemon(pipeline, &archive.input, &archive.output));
    assert_says(&daemon.log, "only `run` and `batch` know");
}

#[test]
fn a_pipeline_that_no_sequence_could_run_is_refused_at_once() {
    let archive = Archive::of(&["night"]);
    let flags = "pipelines/submit.toml --set sky.solution={sequence}/field.wcs";
    assert_says(&archive.batch(3, flags).stdout, "archive/night/field.wcs");
    let pipeline = archive.root.path().join("vague.toml");
    let text = fs::read_to_string("pipelines/submit.toml").unwrap();
    fs::write(&pipeline, text.replace("time_uncertainty =", "#")).unwrap();
    let flags = flags.replace("pipelines/submit.toml", pipeline.to_str().unwrap());
    assert_says(&archive.batch(2, &flags).log, "needs `time_uncertainty`");
}

#[test]
fn loops_and_results_inside_the_archive_do_no_harm() {
    let mut archive = Archive::of(&["night"]);
    archive.output = archive.input.join("results");
    let elsewhere = Night::simulate("--size 64x64 --frames 4");
    for (link, target) in
        [("night/up", ".."), ("above", ".."), ("alias", "night"), ("self", "self"), ("out", "results")]
    {
        symlink(target, archive.input.join(link)).unwrap();
    }
    symlink(elsewhere.frames(), archive.input.join("disk2")).unwrap();
    Exit::expect(0, &mut CPU.command("whiten", TESTDATA, &archive.input.join("earlier")));
    assert_says(&archive.batch(0, "whiten").stdout, "2 (2 processed)");
    assert_eq!(list(archive.output.join("night/frames")).len(), 12);
    assert_eq!(archive.listed("up to date", "whiten"), ["disk2", "night"]);
    assert_says(&archive.batch(0, "whiten").stdout, "2 (2 up to date)");
}

#[test]
fn a_night_on_a_disk_that_is_gone_is_named() {
    let (archive, disk) = (Archive::of(&["night"]), Archive::of(&["other"]));
    symlink(&disk.input, archive.input.join("disk2")).unwrap();
    archive.batch(0, "satellites");
    drop(disk);
    assert_says(&archive.batch(3, "satellites").stdout, "unreadable  disk2");
    assert_says(&archive.merge(3).stdout, "unreadable  disk2");
    fs::remove_file(archive.input.join("disk2")).unwrap();
    archive.batch(0, "satellites");
}

#[test]
fn frames_that_are_passed_over_are_logged() {
    let mut archive = Archive::of(&["night", "offset", "taken"]);
    archive.output = archive.input.join("taken");
    let exit = archive.batch(0, "satellites");
    exit.assert_logged_once("offset, taken for darks, flats or biases");
    exit.assert_logged_once("what it holds already is not searched");
    assert!(!archive.batch(0, "satellites").log.contains("is not searched"));
}

#[test]
fn tables_from_before_a_second_field_arrived_are_called_out_of_date() {
    let archive = Archive::of(&["night"]);
    archive.batch(0, "satellites");
    let frame = |name: &str| archive.input.join("night").join(name);
    copy_with_cards(&frame("sky_00000.fits"), &frame("v_1.fits"), &["FILTER  = 'V'"]);
    copy_with_cards(&frame("sky_00001.fits"), &frame("v_2.fits"), &["FILTER  = 'V'"]);
    archive.batch(0, "satellites").assert_logged_once("night are out of date");
    archive.merge(0);
    assert_eq!(archive.merged(), ["night/field"]);
}

#[test]
fn an_unreadable_folder_is_named_and_the_rest_is_done() {
    const NOBODY: u32 = 65534;
    let archive = Archive::of(&["locked", "open"]);
    let set_mode = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    set_mode(&archive.input.join("locked"), 0);
    let mut command = archive.command("satellites");
    // Nothing is closed to root, and the build folder may be closed to others.
    if archive.input.metadata().unwrap().uid() == 0 {
        let copy = archive.root.path().join("skysift");
        let copied = Command::new("cp").arg(command.get_program()).arg(&copy).status().unwrap();
        assert!(copied.success());
        set_mode(archive.root.path(), 0o777);
        let mut as_nobody = Command::new(copy);
        as_nobody.args(command.get_args()).uid(NOBODY).gid(NOBODY);
        command = as_nobody;
    }
    let exit = Exit::expect(3, &mut command);
    set_mode(&archive.input.join("locked"), 0o700);
    assert_says(&exit.stdout, "unreadable  locked: can't list the folder: Permission denied");
    assert_says(&archive.merge(3).stdout, "unreadable  locked");
    assert_eq!(archive.merged(), ["open"]);
}

#[test]
fn folders_that_would_lose_something_are_refused() {
    let mut archive = Archive::of(&["night"]);
    Exit::expect(0, &mut CPU.command("asteroids", TESTDATA, &archive.output.join("night")));
    let by_hand = snapshot(archive.output.join("night"));
    assert_says(&archive.batch(3, "satellites").stdout, "holds results that no batch made; pass --overwrite");
    assert!(snapshot(archive.output.join("night")) == by_hand);
    archive.batch(0, "satellites --overwrite");
    archive.assert_equals_run("night", "satellites", "night");

    let mut other = Archive::of(&["night"]);
    other.output.clone_from(&archive.output);
    assert_says(&other.batch(1, "satellites").log, "holds the results of another archive");
    other.output.push("night");
    assert_says(&other.batch(1, "satellites").log, "holds the results of one run");
    archive.output.clone_from(&archive.input);
    assert_says(&archive.batch(1, "satellites").log, "is the archive itself");

    let mut inner = Archive::of(&["archive", "night"]);
    inner.output = inner.root.path().to_owned();
    assert_says(
        &inner.batch(3, "satellites").stdout,
        "failed      archive: its results would land in the archive",
    );
    inner.input = inner.folder("empty");
    inner.output.push("results");
    assert_says(&inner.batch(1, "satellites").log, "no light frames");
}

#[test]
fn a_small_memory_budget_runs_one_sequence_at_a_time() {
    let archive = Archive::of(&["a", "b", "c"]);
    let exit = archive.batch(0, "satellites --jobs 3 --memory 1MiB");
    assert_says(&exit.log, "sequence{name=\"b\"}: it may need");
    let mut spans = ["a", "b", "c"].map(|name| {
        let folder = archive.output.join(name);
        let run: serde_json::Value =
            serde_json::from_slice(&fs::read(folder.join("run.json")).unwrap()).unwrap();
        let started: jiff::Timestamp = run["started"].as_str().unwrap().parse().unwrap();
        let last_write = folder.join("run.json").metadata().unwrap();
        (started, jiff::Timestamp::new(last_write.mtime(), last_write.mtime_nsec() as i32).unwrap())
    });
    spans.sort();
    assert!(spans.windows(2).all(|pair| pair[0].1 <= pair[1].0), "{spans:?}");
    assert_says(&archive.batch(2, "satellites --memory 16").log, "with its unit");
}
