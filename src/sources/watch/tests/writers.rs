//! The ways in which files get written.

use std::fs::File;
use std::io::Write;

use super::*;
use crate::formats::fixtures::{ser_file, values};

/// Where the pixels of a frame start, and a place among them.
const HEADER: usize = 2880;
const HALF: usize = HEADER + 512;
/// Seconds, and longer than a file takes to settle.
const PAUSE: f64 = 1.3;

/// Writes `1.fits` in parts, by means of `write`, while a newer file waits.
fn is_waited_for(station: &WatchedFolders, mut write: impl FnMut(usize)) {
    let mut watch = station.watch();
    write(0);
    station.add("2.fits");
    for length in [HEADER, HALF] {
        write(length);
        assert_idle(&mut watch, PAUSE);
    }
    write(HEADER + 1024);
    drop(write);
    let arrivals = take(&mut watch, 2);
    assert_eq!([&arrivals[0].origin.source, &arrivals[1].origin.source], ["1.fits", "2.fits"]);
    assert_eq!(values(arrivals[0].image.as_ref().unwrap()), [7.0; 1024]);
}

#[test]
fn a_slow_writer_is_waited_for() {
    for station in [WatchedFolders::local(), WatchedFolders::share()] {
        let (path, mut file, mut written) = (station.path("1.fits"), None, 0);
        is_waited_for(&station, move |length| {
            file.get_or_insert_with(|| File::create(&path).unwrap())
                .write_all(&frame(&[])[written..length])
                .unwrap();
            written = length;
        });
    }
}

#[test]
fn a_writer_that_closes_in_between_is_waited_for_even_if_it_preallocates() {
    for (station, room) in [
        (WatchedFolders::local(), 0),
        (WatchedFolders::local(), 2 * HEADER),
        (WatchedFolders::share(), 2 * HEADER),
    ] {
        is_waited_for(&station, |length| {
            let mut file = File::options()
                .create(true)
                .write(true)
                .truncate(false)
                .open(station.path("1.fits"))
                .unwrap();
            file.set_len(room.max(length) as u64).unwrap();
            file.write_all(&frame(&[])[..length]).unwrap();
        });
    }
}

#[test]
fn a_file_that_is_renamed_in_is_taken() {
    let station = WatchedFolders::local();
    let mut watch = station.watch();
    for (from, to) in [("1.fits.part", "1.fits"), ("../2.fits", "2.fits")] {
        station.add(from);
        fs::rename(station.path(from), station.path(to)).unwrap();
        expect(&mut watch, to);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_recording_is_taken_when_it_is_closed() {
    let station = WatchedFolders::local();
    let mut watch = station.watch();
    let mut file = File::create(station.path("a.ser")).unwrap();
    file.write_all(&ser_file([0, 0, 1, 1, 8, 0], &[1], &[])).unwrap();
    assert_idle(&mut watch, PAUSE);
    file.write_all(&[2]).unwrap();
    drop(file);
    expect(&mut watch, "a.ser a.ser");
}

#[test]
fn a_file_that_stays_incomplete_is_unreadable_and_one_that_goes_is_nothing() {
    let mut station = WatchedFolders::local();
    station.config.file_timeout = 0.5;
    station.write("1.fits", &frame(&[])[..HALF]);
    station.add("2.fits");
    expect(&mut station.watch(), "1.fits? 2.fits");

    station.config.file_timeout = 3600.0;
    let mut watch = station.watch();
    wait_until(|| watch.status().get().waiting == 2);
    fs::remove_file(station.path("1.fits")).unwrap();
    expect(&mut watch, "2.fits");
}
