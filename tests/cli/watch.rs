//! The daemon on a folder, however its files get there.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use crate::common::{CPU, Night, Station, list};

/// Longer than a file takes to settle.
const PAUSE: Duration = Duration::from_millis(1300);

/// A station with an empty folder, and for each frame of a night its path there and its bytes.
fn station(frames: usize, settings: &str) -> (Station, Vec<(PathBuf, Vec<u8>)>) {
    let night = Night::simulate(&format!("--size 128x96 --frames {frames} --movers 2"));
    let station = Station::new(CPU, Night::of([]), &format!("[source]\n{settings}"));
    let file = |path: PathBuf| (station.input().join(path.file_name().unwrap()), fs::read(path).unwrap());
    let files = list(night.frames()).into_iter().map(file).collect();
    (station, files)
}

fn write_all(files: &[(PathBuf, Vec<u8>)]) {
    files.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
}

#[test]
fn slow_reopened_preallocated_and_renamed_files_give_the_tables_of_a_run() {
    let (station, files) = station(30, "file_timeout = 3600");
    write_all(&files[..10]);
    let daemon = station.start();
    for (index, keeps_open, preallocates) in
        [(10, true, false), (12, false, false), (14, true, true), (16, false, true)]
    {
        let (path, bytes) = &files[index];
        let mut file = File::create(path).unwrap();
        file.set_len(if preallocates { bytes.len() as u64 } else { 0 }).unwrap();
        file.write_all(&bytes[..bytes.len() / 2]).unwrap();
        let file = keeps_open.then_some(file);
        write_all(&files[index + 1..][..1]);
        sleep(PAUSE);
        match file {
            Some(mut file) => file.write_all(&bytes[bytes.len() / 2..]).unwrap(),
            None => File::options().write(true).open(path).unwrap().write_all(bytes).unwrap(),
        }
    }
    for (path, bytes) in &files[18..] {
        fs::write(path.with_extension("part"), bytes).unwrap();
        fs::rename(path.with_extension("part"), path).unwrap();
    }
    daemon.wait_for_frames(30);
    daemon.stop();
    station.assert_equals_run();
}

#[test]
fn a_file_that_stays_half_written_is_unreadable_as_in_a_run() {
    let (station, mut files) = station(24, "file_timeout = 2");
    files[12].1.truncate(10_000);
    let daemon = station.start();
    write_all(&files);
    daemon.wait_for_frames(24);
    daemon.stop();
    let run = CPU.run_expecting(3, &station.pipeline(), station.input());
    assert_eq!(run.statuses()[12], "unreadable");
    let [daemons, runs] =
        [&station.output, run.path()].map(|folder| fs::read(folder.join("frames.csv")).unwrap());
    assert!(daemons == runs);
}

#[test]
fn a_late_file_is_recorded_once_and_a_new_subfolder_is_followed() {
    let (station, mut files) = station(30, "");
    let late = files.remove(5);
    write_all(&files[..19]);
    let daemon = station.start();
    daemon.wait_for_frames(19);
    write_all(&[late]);
    daemon.wait_for_frames(20);
    let subfolder = station.input().join("another/target");
    fs::create_dir_all(&subfolder).unwrap();
    files.iter_mut().for_each(|(path, _)| *path = subfolder.join(path.file_name().unwrap()));
    write_all(&files[19..24]);
    daemon.wait_for_frames(25);
    assert!(daemon.stop().contains("dropping sky_00005.fits"));

    write_all(&files[24..]);
    let daemon = station.start();
    daemon.wait_for_frames(30);
    daemon.stop();
    let frames = station.table("frames.csv");
    assert_eq!(frames.column::<usize>("frame"), Vec::from_iter(0..30));
    let [sources, statuses] = ["source", "status"].map(|name| frames.column::<String>(name));
    assert_eq!([&sources[19], &sources[29]], ["sky_00005.fits", "another/target/sky_00029.fits"]);
    assert!(statuses.iter().enumerate().all(|(index, status)| (status == "dropped") == (index == 19)));
}

#[test]
fn images_in_an_output_folder_inside_the_input_are_not_taken() {
    let (mut station, files) = station(24, "[[sink]]\ntype = 'frames'");
    station.output = station.input().join("results");
    for (first, count) in [(0, 20), (20, 24)] {
        let daemon = station.start();
        write_all(&files[first..count]);
        daemon.wait_for_frames(count);
        daemon.stop();
        station.assert_whole(count);
    }
    assert_eq!(list(station.output.join("frames")).len(), 24);
}

#[test]
fn a_copy_beside_the_frames_changes_no_table_of_a_daemon_or_of_a_run() {
    let (station, files) = station(24, "");
    let daemon = station.start();
    for (path, bytes) in &files {
        write_all(&[(station.input().join("latest.fits"), bytes.clone()), (path.clone(), bytes.clone())]);
    }
    daemon.wait_for_frames(24);
    daemon.stop();
    station.assert_whole(24);
    station.assert_equals_run();
}

#[test]
fn a_daemon_that_can_read_no_file_is_not_healthy_until_it_can() {
    let (station, mut files) = station(24, "file_timeout = 0.2");
    files[..6].iter_mut().for_each(|(_, bytes)| bytes.truncate(10_000));
    let daemon = station.start();
    write_all(&files[..6]);
    daemon.wait_for_frames(6);
    let (code, text) = daemon.get("/healthz");
    assert!(code == 503 && text.contains("sky_00005.fits: truncated"), "{text}");
    write_all(&files[6..]);
    daemon.wait_for_frames(24);
    assert_eq!(daemon.get("/healthz").0, 200);
    daemon.stop();
}
