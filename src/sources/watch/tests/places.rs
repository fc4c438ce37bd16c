//! Where files are looked for.

use super::*;

#[test]
fn subfolders_are_followed_but_not_the_output_nor_passing_names() {
    for station in [WatchedFolders::local(), WatchedFolders::share()] {
        let mut watch = station.watch();
        station
            .add("out/frames/1.fits .1.fits .cache/1.fits 1.fits.part 1.tmp.fits tmpx1.fits n/deep/1.fits");
        expect(&mut watch, "n/deep/1.fits");
        fs::rename(station.path(".cache"), station.path("a")).unwrap();
        expect(&mut watch, "a/1.fits");
        fs::remove_dir_all(station.path("a")).unwrap();
        station.add("a/2.fits");
        expect(&mut watch, "a/2.fits");
    }
}

#[test]
fn a_glob_is_followed_into_folders_that_come_later() {
    let station = WatchedFolders::local().rescanning();
    let mut watch = station.open("site/n*/*.fits", &Bookmark::default());
    station.add("site/1.fits site/m1/1.fits site/n1/1.fit site/n1/deep/1.fits site/n1/2.fits");
    expect(&mut watch, "n1/2.fits");
    assert_idle(&mut watch, 0.3);
}

#[test]
fn a_folder_that_is_missing_or_vanishes_is_waited_for() {
    for station in [WatchedFolders::local().rescanning(), WatchedFolders::share()] {
        fs::remove_dir(station.path("")).unwrap();
        let mut watch = station.open("", &Bookmark::default());
        let status = watch.status();
        wait_until(|| status.get().last_error.is_some());
        station.add("1.fits");
        expect(&mut watch, "1.fits");
        let away = station.folder.path().join("away");
        fs::rename(station.path(""), &away).unwrap();
        wait_until(|| !status.get().connected);
        fs::rename(away, station.folder.path().join("in")).unwrap();
        station.add("2.fits");
        expect(&mut watch, "2.fits");
        assert_eq!(status.get().reconnections, 1);
    }
}

#[test]
#[cfg(unix)]
fn links_give_each_file_once() {
    let station = WatchedFolders::local();
    station.add("n/1.fits ../far/1.fits out/frames/1.fits");
    for (link, target) in [
        ("a", "n"),
        ("b", "../far"),
        ("c", "../far"),
        ("d", "out/frames"),
        ("n/up", "../.."),
        ("../far/me", "."),
    ] {
        std::os::unix::fs::symlink(target, station.path(link)).unwrap();
    }
    let mut watch = station.watch();
    expect(&mut watch, "b/1.fits n/1.fits");
    assert_idle(&mut watch, 0.3);
}

#[test]
fn another_input_only_carries_on_the_numbering() {
    let station = WatchedFolders::local();
    station.add("a/1.fits b/1.fits");
    let bookmark = expect(&mut station.open("a", &Bookmark::default()), "1.fits");
    assert_eq!(expect(&mut station.open("b", &bookmark), "1.fits").frames(), 2);
    assert_idle(&mut station.open("b/../a/", &bookmark), 0.3);
}

#[test]
fn the_output_may_not_be_the_watched_folder() {
    let station = WatchedFolders::local();
    let folder = station.path("");
    assert!(
        WatchFeed::open(&folder, &station.config, &folder, &Bookmark::default(), BufferPool::on_heap(), 1)
            .is_err()
    );
}
