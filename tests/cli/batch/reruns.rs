//! A second batch does only what is left, and loses nothing.

use std::fs::{self, File};
use std::path::Path;
use std::time::SystemTime;

use super::{Archive, HASTY, assert_says};
use crate::common::{Daemon, snapshot};

#[test]
fn only_what_has_changed_is_redone() {
    let mut archive = Archive::of(&["deleted", "grown", "kept", "older", "touched"]);
    archive.batch(0, "satellites");
    let kept = snapshot(archive.output.join("kept"));
    assert_says(
        &archive.batch(0, "satellites --jobs 1 --set output.checkpoint_every=9").stdout,
        "5 (5 up to date)",
    );

    let path = |name: &str| archive.input.join(name);
    File::open(path("touched/sky_00003.fits")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    fs::copy(path("grown/sky_00011.fits"), path("grown/sky_00012.fits")).unwrap();
    fs::write(path("kept/notes.txt"), "clear").unwrap();
    fs::remove_file(archive.output.join("deleted/tracks.csv")).unwrap();
    fs::write(archive.output.join("older/.skysift-receipt"), "of another release").unwrap();
    archive.add("new");
    let moved = archive.root.path().join("moved");
    fs::rename(&archive.input, &moved).unwrap();
    archive.input = moved;
    assert_eq!(archive.listed("up to date", "satellites"), ["kept"]);
    assert_says(&archive.batch(0, "satellites").stdout, "6 (5 processed, 1 up to date)");
    assert!(snapshot(archive.output.join("kept")) == kept);
    assert_eq!(archive.table("grown/frames.csv").len(), 13);
    assert_eq!(archive.listed("to do", "satellites --set detect.threshold=6").len(), 6);
}

#[test]
fn a_new_pipeline_replaces_the_old_files_and_no_others() {
    let archive = Archive::of(&["night"]);
    let result = |name: &str| archive.output.join("night").join(name);
    archive.batch(0, "whiten");
    fs::write(result("notes.txt"), "mine").unwrap();
    fs::write(result("points.csv"), "mine too").unwrap();
    let before = snapshot(result(""));
    assert_says(&archive.batch(3, "satellites").stdout, "points.csv is in the way");
    assert!(snapshot(result("")) == before);

    fs::remove_file(result("points.csv")).unwrap();
    let waiting = fs::read(archive.drafts()[0].join("run.json")).unwrap();
    // As if it had been killed while it moved the files.
    fs::rename(archive.drafts()[0].join("frames.csv"), result("frames.csv")).unwrap();
    fs::write(result(".skysift-receipt"), "").unwrap();
    archive.batch(0, "satellites");
    assert_eq!(fs::read(result("run.json")).unwrap(), waiting);
    archive.assert_equals_run("night", "satellites", "night");
    assert!(result("notes.txt").exists() && !result("frames").exists());
}

#[test]
fn old_results_stay_through_a_stop_and_a_kill_and_the_work_is_resumed() {
    let archive = Archive::of(&["night"]);
    archive.batch(0, HASTY);
    let old = snapshot(archive.output.join("night"));
    fs::remove_dir_all(archive.input.join("night")).unwrap();
    archive.add_long("night", 1000);

    let first = Daemon::start(&mut archive.command(HASTY));
    archive.await_checkpoint();
    assert!(first.kill());
    let mut second = Daemon::start(&mut archive.command(HASTY));
    second.wait_for_log("resuming it at frame");
    second.signal("TERM");
    assert_eq!(second.wait().code(), Some(130));
    assert!(snapshot(archive.output.join("night")) == old);
    assert_says(&archive.merge(3).stdout, "missing     night");

    archive.batch(0, HASTY).assert_logged_once("resuming it at frame");
    archive.assert_equals_run("night", "satellites", "night");
}

#[test]
fn work_on_a_frame_that_has_changed_since_is_not_resumed() {
    let archive = Archive::of(&[]);
    archive.add_long("night", 1000);
    let first = Daemon::start(&mut archive.command(HASTY));
    archive.await_checkpoint();
    assert!(first.kill());
    let frame = archive.input.join("night/sky_00001.fits");
    fs::remove_file(&frame).unwrap();
    fs::write(&frame, "damaged").unwrap();
    let exit = archive.batch(3, HASTY);
    assert_says(&exit.stdout, "incomplete  night: some frames are unreadable");
    assert_eq!(archive.table("night/frames.csv").column::<String>("status")[1], "unreadable");
    let unfinished = fs::read_to_string(archive.output.join("night/earlier-1/frames.csv")).unwrap();
    assert_says(&unfinished, "sky_00001.fits,ok");
}

#[test]
fn a_sequence_that_fails_keeps_its_old_results_and_is_tried_again() {
    let archive = Archive::of(&["bad", "good"]);
    archive.batch(0, "satellites");
    let old = snapshot(archive.output.join("bad"));
    for frame in crate::common::list(archive.input.join("bad")) {
        fs::write(frame, "").unwrap();
    }
    archive.add("later");
    let exit = archive.batch(3, "satellites");
    assert_says(&exit.stdout, "3 (1 failed, 1 up to date, 1 processed)");
    assert_says(&exit.stdout, "failed      bad: no frame can be read: the file is empty");
    assert!(snapshot(archive.output.join("bad")) == old);
    assert_says(&archive.merge(3).stdout, "failed      bad: no frame can be read");
    assert_eq!(archive.merged(), ["good", "later"]);

    archive.add("bad");
    assert_says(&archive.batch(0, "satellites").stdout, "3 (1 processed, 2 up to date)");
    archive.merge(0);
}

#[test]
fn results_are_set_aside_only_if_the_new_ones_do_not_supersede_them() {
    let archive = Archive::of(&["edited", "grown", "purged", "touched"]);
    archive.batch(0, "satellites");
    let (frame, result) = (|name: &str| archive.input.join(name), |name: &str| archive.output.join(name));
    let purged = snapshot(result("purged"));
    let edited = fs::read_to_string(result("edited/tracks.csv")).unwrap().replace("link", "mine");
    fs::write(result("edited/tracks.csv"), &edited).unwrap();
    for name in ["edited", "touched"] {
        File::open(frame(name).join("sky_00003.fits")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    let night = crate::common::list(frame("purged"));
    night[2..].iter().for_each(|path| fs::remove_file(path).unwrap());
    fs::copy(frame("grown/sky_00011.fits"), frame("grown/sky_00012.fits")).unwrap();

    let log = archive.batch(0, "satellites").log;
    assert_eq!(log.matches("earlier-1").count(), 2, "{log}");
    assert_eq!(fs::read_to_string(result("edited/earlier-1/tracks.csv")).unwrap(), edited);
    let mut aside = snapshot(result("purged/earlier-1"));
    aside.insert(".skysift-receipt".into(), purged[Path::new(".skysift-receipt")].clone());
    assert!(aside == purged);
    assert_eq!(archive.table("purged/frames.csv").len(), 2);
    archive.merge(0);
    assert_says(&archive.merged_files()[1], "purged/earlier-1");
}
