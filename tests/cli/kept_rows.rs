//! No row is destroyed that could not be made again: not after a kill, an edit, or a change of input.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use crate::common::{CPU, Daemon, Exit, Night, Station, Table, list, wait_for};

const TABLES: [&str; 4] = ["frames.csv", "detections.csv", "tracks.csv", "points.csv"];

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn empty_camera(station: &Station) {
    list(station.input()).iter().for_each(|path| fs::remove_file(path).unwrap());
}

/// Kills a daemon that has taken 30 frames, and whose only checkpoint is from before the first.
fn killed_station() -> Station {
    let station = Station::new(CPU, Night::long(60), "output = { checkpoint_every = 3600 }");
    station.expose(0..30);
    let daemon = station.start();
    // The record's bookmark names the frames that it covers, in MessagePack.
    let covers_all = |record: Vec<u8>| record.windows(8).any(|bytes| bytes == b"\xa6frames\x1e");
    wait_for("the progress record", || {
        fs::read(station.output.join(".skysift-progress")).is_ok_and(covers_all).then_some(())
    });
    assert!(daemon.kill());
    station
}

#[test]
fn rows_and_open_tracks_outlive_a_kill_and_their_files() {
    let station = killed_station();
    let rows = read(station.output.join("frames.csv"));
    assert_eq!(station.table("tracks.csv").len(), 0);
    empty_camera(&station);
    assert!(station.observe(30..60).contains("their rows are kept"));
    station.assert_whole(60);
    assert!(read(station.output.join("frames.csv")).starts_with(&rows));
    assert!(station.table("tracks.csv").column::<u64>("last_frame").iter().any(|last| *last < 30));
    assert!(!station.output.join("earlier-1").exists());
}

#[test]
fn rows_beyond_the_progress_record_are_set_aside_only_if_their_files_are_gone() {
    for is_gone in [false, true] {
        let station = killed_station();
        let rows = read(station.output.join("frames.csv"));
        fs::remove_file(station.output.join(".skysift-progress")).unwrap();
        if is_gone {
            empty_camera(&station);
        }
        let daemon = station.start();
        daemon.wait_for_log("following");
        daemon.stop();
        assert_eq!(
            fs::read_to_string(station.output.join("earlier-1/frames.csv")).ok(),
            is_gone.then_some(rows)
        );
    }
}

#[test]
fn a_table_that_a_crash_has_torn_is_made_again() {
    let station = killed_station();
    let table = File::options().write(true).open(station.output.join("frames.csv")).unwrap();
    table.set_len(table.metadata().unwrap().len() - 40).unwrap();
    station.observe(30..60);
    station.assert_equals_run();
    assert!(!station.output.join("earlier-1").exists());
}

#[test]
fn an_edit_between_starts_stands_and_no_frame_comes_twice() {
    // The tracks were open at the stop, so their rows lie beyond the checkpoint.
    let edits: [fn(&str) -> String; 2] = [
        |table| table.replacen("link", "junk", 1),
        |table| String::from_iter(table.split_inclusive('\n').filter(|row| !row.starts_with("1,"))),
    ];
    for edit in edits {
        let station = Station::new(CPU, Night::long(60), "");
        station.observe(0..30);
        let path = station.output.join("tracks.csv");
        let edited = edit(&read(&path));
        assert_ne!(edited, read(&path));
        fs::write(&path, &edited).unwrap();
        assert!(station.observe(30..60).contains("tracks.csv has been edited"));
        assert!(read(&path).starts_with(&edited));
        assert_eq!(station.table("frames.csv").column::<usize>("frame"), Vec::from_iter(0..60));
        assert!(station.table("tracks.csv").column::<u64>("track").is_sorted_by(|one, next| one < next));
    }
}

#[test]
fn a_table_that_is_edited_after_a_kill_gets_no_frame_twice() {
    let station = killed_station();
    let path = station.output.join("frames.csv");
    let table = read(&path);
    let rows = Vec::from_iter(table.split_inclusive('\n'));
    // The kill came between this row and the progress record that would have covered it.
    let beyond = rows[30].replacen("29,", "30,", 1);
    fs::write(&path, [&rows[..1], &rows[2..], &[&*beyond]].concat().concat()).unwrap();
    station.expose(30..60);
    let daemon = station.start();
    wait_for("the last row", || read(&path).contains("\n59,").then_some(()));
    daemon.stop();
    assert_eq!(station.table("frames.csv").column::<usize>("frame"), Vec::from_iter(1..60));
    assert_eq!(read(station.output.join("earlier-1/frames.csv")), [rows[0], &beyond].concat());
}

#[test]
fn tables_that_a_spreadsheet_has_saved_go_on_as_if_it_had_not() {
    let save = |station: &Station| {
        for path in TABLES.map(|name| station.output.join(name)) {
            let rows =
                Vec::from_iter(read(&path).lines().map(|row| format!("\"{}\"", row.replace(',', "\",\""))));
            fs::write(path.with_extension("new"), format!("\u{feff}{}", rows.join("\r\n"))).unwrap();
            fs::rename(path.with_extension("new"), path).unwrap();
        }
    };
    let station = Station::new(CPU, Night::long(60), "");
    station.observe(0..20);
    save(&station);
    let daemon = station.start();
    station.expose(20..40);
    wait_for("the rows", || (read(station.output.join("frames.csv")).lines().count() > 40).then_some(()));
    save(&station);
    station.expose(40..60);
    daemon.wait_for_frames(60);
    daemon.stop();
    station.assert_equals_run();
    assert!(!station.output.join("earlier-1").exists());
}

#[test]
fn a_row_that_is_added_after_a_stop_is_set_aside() {
    let station = Station::new(CPU, Night::long(60), "");
    station.observe(0..30);
    let mut table = File::options().append(true).open(station.output.join("tracks.csv")).unwrap();
    table.write_all(b"checked by me\n").unwrap();
    station.observe(30..60);
    station.assert_equals_run();
    assert!(read(station.output.join("earlier-1/tracks.csv")).ends_with("\nchecked by me\n"));
    assert!(read(station.output.join("run.json")).contains("earlier-1"));
}

#[test]
fn a_stopped_run_whose_input_has_changed_is_set_aside() {
    let station = Station::new(CPU, Night::long(800), "output = { checkpoint_every = 0.02 }");
    station.expose(0..800);
    let command = || CPU.command(&station.pipeline(), station.input(), &station.output);
    let mut first = Daemon::start(&mut command());
    wait_for("a checkpoint", || station.output.join("skysift.checkpoint").exists().then_some(()));
    first.signal("TERM");
    assert_eq!(first.wait().code(), Some(130));
    let stopped = station.table("frames.csv").len();
    let frames = list(station.input());
    fs::remove_file(&frames[0]).unwrap();
    fs::write(&frames[0], "damaged").unwrap();
    Exit::expect(3, &mut command()).assert_logged_once("earlier-1");
    assert_eq!(Table::read(station.output.join("earlier-1/frames.csv")).len(), stopped);
    assert_eq!(station.table("frames.csv").column::<String>("status")[0], "unreadable");
}
