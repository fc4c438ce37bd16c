//! What a feed makes of a backlog, and of the log and the bookmark that an earlier one has left.

use std::fs;

use super::identity::{expect_numbers, recording};
use super::{WatchSetup, expect, frame_at, numbered};
use crate::sources::tests::{
    assert_idle, drop_reason, frames_after, origins, pixels, station_night, take, wait_until,
};
use crate::sources::watch::ingest::IngestLog;
use crate::sources::watch::version::FileVersion;
use crate::sources::{Bookmark, FrameDropReason, InputSince, input_since};

#[test]
fn a_backlog_and_its_replay_are_in_order_of_time() {
    let setup = WatchSetup::local();
    let names =
        Vec::from_iter((0..40).map(|number| format!("Light_-10.{}C_{number:04}.fit", number * 7 % 3)));
    (0..).zip(&names).for_each(|(second, name)| setup.write(name, &frame_at(second)));
    let mut watch = setup.watch();
    let bookmark = expect(&mut watch, &names[..10].join(" "));
    expect(&mut watch, &names[10..].join(" "));
    drop(watch);
    expect(&mut setup.open("", &bookmark), &names[10..].join(" "));
}

#[test]
fn a_replay_keeps_the_order_in_which_the_files_came() {
    let setup = WatchSetup::local();
    let mut watch = setup.watch();
    let bookmarks = ["9998.fits", "9999.fits", "0000.fits", "0001.fits"].map(|name| {
        setup.add(name);
        expect(&mut watch, name)
    });
    drop(watch);
    setup.add("0002.fits");
    expect(&mut setup.open("", &bookmarks[0]), "9999.fits 0000.fits 0001.fits 0002.fits");
}

#[test]
fn an_ff_file_is_carried_on_from_within() {
    let setup = WatchSetup::local();
    station_night().iter().for_each(|(name, bytes)| setup.write(name, bytes));
    let run = frames_after(&setup.path(""), &setup.config, &Bookmark::default());
    assert_eq!(run.len(), 8);
    let mut bookmark = Bookmark::default();
    for done in 0..run.len() {
        let mut rest = take(&mut setup.open("", &bookmark), run.len() - done);
        assert_eq!((origins(&rest), pixels(&rest)), (origins(&run[done..]), pixels(&run[done..])));
        bookmark = rest.swap_remove(0).bookmark;
    }
    assert_idle(&mut setup.open("", &bookmark), 0.3);
}

#[test]
fn a_clock_that_steps_back_drops_nothing() {
    let setup = WatchSetup::local();
    let mut watch = setup.watch();
    for (number, second) in [50, 51, 52, 10, 11, 12].into_iter().enumerate() {
        let name = format!("Light_-10.{}C_{number:04}.fit", 9 - number);
        setup.write(&name, &frame_at(second));
        expect(&mut watch, &name);
    }
}

#[test]
#[cfg(unix)]
fn the_same_frames_under_another_path_are_not_taken_again() {
    let setup = WatchSetup::local();
    (0..3).for_each(|number| setup.write(&format!("camera/{number}.fits"), &numbered(number, &[])));
    let mut bookmark = expect_numbers(&mut setup.open("camera", &Bookmark::default()), 0..3);
    std::os::unix::fs::symlink("camera", setup.path("link")).unwrap();
    for (number, input) in (3..).zip(["link", "copy", "camera"]) {
        if input == "copy" {
            (0..4).for_each(|number| setup.write(&format!("copy/{number}.fits"), &numbered(number, &[])));
        }
        setup.write(&format!("{input}/{number}.fits"), &numbered(number, &[]));
        bookmark = expect_numbers(&mut setup.open(input, &bookmark), [number]);
    }
}

#[test]
fn a_restart_reads_none_of_the_files_that_were_taken() {
    let setup = WatchSetup::local();
    setup.write("1.fits", &numbered(1, &[]));
    setup.touch("1.fits", 1);
    let bookmark = expect_numbers(&mut setup.watch(), [1]);
    // Only reading it would show the change.
    setup.write("1.fits", &numbered(2, &[]));
    setup.touch("1.fits", 1);
    setup.write("3.fits", &numbered(3, &[]));
    expect_numbers(&mut setup.open("", &bookmark), [3]);
}

#[test]
fn files_since_a_bookmark_are_intact_until_one_is_gone_or_overwritten() {
    let setup = WatchSetup::local();
    (1..=3).for_each(|number| setup.write(&format!("{number}.fits"), &numbered(number, &[])));
    setup.write("4.ser", &recording(4..6));
    setup.touch("4.ser", 1);
    let bookmarks = Vec::from_iter(take(&mut setup.watch(), 5).into_iter().map(|frame| frame.bookmark));
    let since = |frame: usize| input_since(&setup.path(""), &setup.output(), &bookmarks[frame], &[]);
    setup.touch("2.fits", 1);
    setup.write("4.ser", &recording(4..7));
    fs::remove_file(setup.path("1.fits")).unwrap();
    assert_eq!([since(0), since(3)], [InputSince::Intact; 2]);
    setup.write("3.fits", &numbered(9, &[]));
    setup.touch("3.fits", 1);
    assert_eq!([since(1), since(2)], [InputSince::Gone, InputSince::Intact]);
    fs::remove_file(setup.path("4.ser")).unwrap();
    assert_eq!(since(3), InputSince::Gone);
    fs::remove_dir_all(setup.output()).unwrap();
    assert_eq!(since(0), InputSince::Unlogged);
}

#[test]
fn a_frame_that_was_read_ahead_and_is_gone_is_dropped_after_a_restart() {
    let setup = WatchSetup::local();
    for number in 1..=3 {
        setup.write(&format!("{number}.fits"), &numbered(number, &[]));
        setup.touch(&format!("{number}.fits"), number.into());
    }
    let bookmark = take(&mut setup.watch(), 3).remove(0).bookmark;
    fs::remove_file(setup.path("2.fits")).unwrap();
    fs::rename(setup.path("3.fits"), setup.path("4.fits")).unwrap();
    let mut watch = setup.open("", &bookmark);
    let dropped = take(&mut watch, 1).remove(0);
    assert_eq!(
        (&*dropped.origin.source, drop_reason(&dropped)),
        ("2.fits", Some(FrameDropReason::Interrupted))
    );
    expect_numbers(&mut watch, [3]);
}

#[test]
fn a_recording_is_carried_on_from_within_after_it_has_grown() {
    let setup = WatchSetup::local();
    setup.write("a.ser", &recording(0..4));
    setup.touch("a.ser", 1);
    let bookmark = take(&mut setup.watch(), 4).remove(1).bookmark;
    setup.write("a.ser", &recording(0..6));
    setup.touch("a.ser", 2);
    expect_numbers(&mut setup.open("", &bookmark), 2..6);
}

#[test]
fn files_that_are_still_there_outlast_the_forgetting_of_those_that_are_gone() {
    let setup = WatchSetup::local();
    setup.add("stays.fits");
    let mut watch = setup.watch();
    let mut bookmark = expect(&mut watch, "stays.fits");
    for number in 0..250 {
        let name = format!("{number}.fits");
        setup.add(&name);
        bookmark = expect(&mut watch, &name);
        fs::remove_file(setup.path(&name)).unwrap();
    }
    drop(watch);
    setup.touch("stays.fits", 1);
    setup.add("0.fits 249.fits");
    let mut watch = setup.open("", &bookmark);
    let forgotten = take(&mut watch, 1).remove(0).origin;
    assert_eq!([forgotten.source, forgotten.name], ["0.fits", "0-251"]);
    wait_until(|| watch.status().get().waiting == 0);
    assert_idle(&mut watch, 0.3);
}

#[test]
fn the_logs_and_the_bookmark_of_the_first_release_take_no_file_twice() {
    let setup = WatchSetup::local();
    setup.write("b/1.fits", &frame_at(1));
    setup.add("a/7.fits b/2.fits b/3.fits");
    setup.write("b/4.ser", &recording(0..4));
    setup.touch("b/4.ser", 1);
    fs::create_dir(setup.output()).unwrap();
    let log = |input: &str, files: &[&str]| {
        let lines = String::from_iter(files.iter().map(|&file| {
            let stamp = FileVersion::at(&setup.path(input).join(file));
            let time = (file == "1.fits").then_some("2026-03-01T18:00:01Z");
            let line = serde_json::json!({
                "file": file, "stamp": stamp, "stem": file, "has_several": file == "4.ser", "is_processed": true, "time": time,
            });
            format!("{line}\n")
        }));
        let input = setup.path(input).canonicalize().unwrap().to_str().unwrap().to_owned();
        fs::write(IngestLog::path(&setup.output(), &input), &lines).unwrap();
        (input, lines.len())
    };
    let ((a, a_length), (b, b_length)) =
        (log("a", &["7.fits"]), log("b", &["1.fits", "2.fits", "3.fits", "4.ser"]));
    let bookmark: Bookmark = serde_json::from_value(serde_json::json!({
        "frames": 6,
        "place": { "watch": {
            "input": b,
            "ledger": b_length,
            "clock": { "frames": 5, "files": 4, "first": null, "file_start": null },
            "name_times": { "first": null, "last": null, "are_refuted": false },
            "unfinished": { "file": { "Unix": b"4.ser" }, "name_time": null, "stem": "4", "is_late": false, "next": 2 },
        } },
        "ledgers": { a: a_length },
    }))
    .unwrap();
    setup.touch("b/1.fits", 1);
    fs::create_dir(setup.path("b/done")).unwrap();
    fs::rename(setup.path("b/2.fits"), setup.path("b/done/2.fits")).unwrap();
    let bookmark = expect_numbers(&mut setup.open("b", &bookmark), 2..4).with_earlier_folders(&bookmark);
    setup.write("a/8.fits", &numbered(8, &[]));
    expect_numbers(&mut setup.open("a", &bookmark), [8]);
}
