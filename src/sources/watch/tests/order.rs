//! Which frames come, and in what order.

use super::*;
use crate::sources::tests::resume::{after, origins};

/// More files than the queue holds, of every kind that is treated in a way of its own.
fn night() -> Vec<(String, Vec<u8>)> {
    let cube = fits_image(8, &[1, 1, 3], &["FPS     = 4"], &[1, 2, 3]);
    let mut files =
        vec![("a.jpg".into(), frame(&[])), ("a.fits".into(), frame_at(0)), ("a.tif".into(), frame(&[]))];
    files.extend([("b_20260301_190000.fits".into(), cube), ("c.fits".into(), frame(&["IMAGETYP= 'DARK'"]))]);
    files.extend((1..=40).map(|number| (format!("f{number}.fits"), frame_at(number))));
    files.extend(
        ["f40.txt", "g_20260301_200000.fits", "n/f1.fits", "n_f1.fits"].map(|name| (name.into(), frame(&[]))),
    );
    files
}

#[test]
fn the_frames_are_those_of_a_run_whenever_their_files_come() {
    for (station, backlog) in
        [(WatchedFolders::local(), 0), (WatchedFolders::local(), 30), (WatchedFolders::share(), 0)]
    {
        let files = night();
        files[..backlog].iter().for_each(|(name, bytes)| station.write(name, bytes));
        let mut watch = station.watch();
        files[backlog..].iter().for_each(|(name, bytes)| station.write(name, bytes));
        let run = after(&station.path("**/*"), &station.config, &Bookmark::default());
        assert_eq!(origins(&take(&mut watch, run.len())), origins(&run));
        assert_idle(&mut watch, 0.3);
    }
}

#[test]
fn every_bookmark_leads_to_the_same_frames() {
    let mut station = WatchedFolders::local();
    (station.config.start, station.config.interval) = ("2026-03-01T12:00:00Z".parse().ok(), Some(2.0));
    night().iter().for_each(|(name, bytes)| station.write(name, bytes));
    let run = after(&station.path("**/*"), &station.config, &Bookmark::default());
    let mut bookmark = Bookmark::default();
    for done in 0..run.len() {
        let mut watch = station.open("", &bookmark);
        let mut arrivals = take(&mut watch, 20.min(run.len() - done));
        assert_eq!(origins(&arrivals), origins(&run[done..][..arrivals.len()]));
        bookmark = arrivals.swap_remove(0).bookmark;
    }
    assert_idle(&mut station.open("", &bookmark), 0.3);
}

#[test]
fn a_burst_loses_nothing() {
    let station = WatchedFolders::local();
    let mut watch = station.watch();
    let names: Vec<String> = (0..400).map(|number| format!("{number}.fits")).collect();
    station.add(&names.join(" "));
    expect(&mut watch, &names.join(" "));
    assert_idle(&mut watch, 0.3);
    assert_eq!(watch.status().get().waiting, 0);
}

#[test]
fn a_late_file_is_dropped_and_one_that_only_sorts_early_is_not() {
    let station = WatchedFolders::local();
    station.write("m42_5.fits", &frame_at(5));
    let mut watch = station.watch();
    let bookmark = expect(&mut watch, "m42_5.fits");
    drop(watch);
    for (name, second) in [("a/m42_2.fits", 2), ("m31_1.fits", 1), ("m42_4.fits", 4)] {
        station.write(name, &frame_at(second));
    }
    let mut watch = station.open("", &bookmark);
    expect(&mut watch, "a/m42_2.fits m31_1.fits m42_4.fits!");
    station.write("m42_1.fits", &frame_at(9));
    expect(&mut watch, "m42_1.fits");
}

#[test]
fn a_name_is_taken_again_only_with_a_later_time() {
    let station = WatchedFolders::local();
    let mut watch = station.watch();
    station.write("1.fits", &frame_at(1));
    expect(&mut watch, "1.fits");
    station.write("1.fits", &frame(&["DATE-OBS= '2026-03-01T18:00:01'", "SOLVED  = T"]));
    assert_idle(&mut watch, 0.3);
    station.write("1.fits", &frame_at(2));
    assert_eq!(take(&mut watch, 1)[0].origin.name, "1-1");
}

#[test]
fn names_that_share_a_time_or_hold_only_pictures_are_read_as_in_a_run() {
    let station = WatchedFolders::local();
    station.add(
        "20260301_211405_1.png 20260301_211405_1.jpg 20260301_211405_2.png 20260301_211405_3.png z.fits",
    );
    let run = after(&station.path(""), &station.config, &Bookmark::default());
    assert_eq!((run.len(), run[0].origin.time), (4, None));
    assert_eq!(origins(&take(&mut station.watch(), 4)), origins(&run));
}
