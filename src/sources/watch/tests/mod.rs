//! Which frames come from a watched folder, where files are looked for, and when they count as complete.

mod identity;
mod restarts;

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use tempfile::TempDir;

use super::events::{FileChange, FileEvent};
use super::index::IngestIndex;
use super::{FileFinder, FolderEvents, FolderTree, InputDecoder, ReadingDispatcher, WatchFeed, WatchScope};
use crate::core::buffer::BufferPool;
use crate::formats::fixtures::{fits_image, ser_file, values};
use crate::sources::tests::{assert_idle, drop_reason, frames_after, origins, take, wait_until};
use crate::sources::{Bookmark, Config};

/// A folder `in`, and a folder `out` inside it.
struct WatchSetup {
    folder: TempDir,
    config: Config,
    /// Whether the system reports changes, as it does not on a network share.
    has_events: bool,
    pool: BufferPool,
}

impl WatchSetup {
    /// A local disk with no rescans or timeouts, so that only the system's events can help.
    fn local() -> Self {
        let config = Config { rescan: 3600.0, file_timeout: 3600.0, ..Config::default() };
        let setup = Self {
            folder: tempfile::tempdir().unwrap(),
            config,
            has_events: true,
            pool: BufferPool::on_heap(),
        };
        fs::create_dir_all(setup.path("")).unwrap();
        if cfg!(target_os = "linux") { setup } else { setup.rescanning() }
    }

    fn share() -> Self {
        Self { has_events: false, ..Self::local().rescanning() }
    }

    fn rescanning(mut self) -> Self {
        self.config.rescan = 0.05;
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("in").join(name)
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Writes a frame of its own, with no time, under each of the `names`, which stand between spaces.
    fn add(&self, names: &str) {
        names.split(' ').for_each(|name| self.write(name, &numbered(crc32fast::hash(name.as_bytes()), &[])));
    }

    /// Sets a file's time to so many `seconds` after 1970.
    fn touch(&self, name: &str, seconds: u64) {
        let file = File::options().write(true).open(self.path(name)).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
    }

    fn output(&self) -> PathBuf {
        self.folder.path().join(if self.path("").exists() { "in/out" } else { "out" })
    }

    fn open(&self, input: &str, bookmark: &Bookmark) -> WatchFeed {
        self.open_with(
            if self.has_events { FolderEvents::start() } else { FolderEvents::none() },
            input,
            bookmark,
        )
    }

    fn open_with(&self, events: FolderEvents, input: &str, bookmark: &Bookmark) -> WatchFeed {
        let bookmark = serde_json::from_str(&serde_json::to_string(bookmark).unwrap()).unwrap();
        let readers = ReadingDispatcher::new(InputDecoder::new(&self.config, &self.pool), &self.config, 2);
        WatchFeed::start(&self.path(input), &self.config, &self.output(), &bookmark, readers, events).unwrap()
    }

    /// A watch that has found its folder.
    fn watch(&self) -> WatchFeed {
        let watch = self.open("", &Bookmark::default());
        wait_until(|| watch.status().get().connected);
        watch
    }
}

/// 32x32 pixels, none of them 0.
fn frame(cards: &[&str]) -> Vec<u8> {
    fits_image(8, &[32, 32], cards, &[7; 1024])
}

/// 32x32 pixels that start with the bytes of `number`.
fn numbered_pixels(number: u32) -> Vec<u8> {
    [&number.to_le_bytes()[..], &[7; 1020]].concat()
}

fn numbered(number: u32, cards: &[&str]) -> Vec<u8> {
    fits_image(8, &[32, 32], cards, &numbered_pixels(number))
}

fn frame_at(second: u32) -> Vec<u8> {
    frame(&[&format!("DATE-OBS= '2026-03-01T18:00:{second:02}'")])
}

/// Checks the files of the next frames, given between spaces, with `!` if dropped or `?` if unreadable.
#[track_caller]
fn expect(watch: &mut WatchFeed, files: &str) -> Bookmark {
    let mut frames = take(watch, files.split(' ').count());
    let shown = frames.iter().map(|fed| match (&fed.image, drop_reason(fed)) {
        (Ok(_), _) => fed.origin.source.clone(),
        (_, Some(_)) => format!("{}!", fed.origin.source),
        (_, None) => format!("{}?", fed.origin.source),
    });
    assert_eq!(Vec::from_iter(shown).join(" "), files);
    frames.pop().unwrap().bookmark
}

/// More files than events are kept for, of every kind that is treated in a way of its own.
fn night() -> Vec<(String, Vec<u8>)> {
    let cube = fits_image(8, &[1, 1, 3], &["FPS     = 4"], &[1, 2, 3]);
    let mut files = vec![
        ("a.jpg".into(), frame(&[])),
        ("a.fits".into(), frame(&["DATE-OBS= '2026-03-01T17:00:00'"])),
        ("a.tif".into(), frame(&[])),
    ];
    files.extend([("b_20260301_173000.fits".into(), cube), ("c.fits".into(), frame(&["IMAGETYP= 'DARK'"]))]);
    files.extend((1..=40).map(|number| (format!("f{number}.fits"), frame_at(number))));
    files.extend(
        ["f40.txt", "g_20260301_200000.fits", "n/f1.fits", "n_f1.fits"].map(|name| (name.into(), frame(&[]))),
    );
    files
}

#[test]
fn the_frames_are_those_of_a_run_whenever_their_files_come() {
    for (setup, backlog) in [(WatchSetup::local(), 0), (WatchSetup::local(), 30), (WatchSetup::share(), 0)] {
        let files = night();
        // The first file of a new subfolder may be found after a later one outside it.
        fs::create_dir_all(setup.path("n")).unwrap();
        files[..backlog].iter().for_each(|(name, bytes)| setup.write(name, bytes));
        let mut watch = setup.watch();
        files[backlog..].iter().for_each(|(name, bytes)| setup.write(name, bytes));
        let run = frames_after(&setup.path("**/*"), &setup.config, &Bookmark::default());
        assert_eq!(origins(&take(&mut watch, run.len())), origins(&run));
        assert_idle(&mut watch, 0.3);
    }
}

#[test]
fn a_name_without_a_number_keeps_its_place_among_the_files_that_come_with_it() {
    let names = ["a.fits", "b_1.fits", "c.fits", "d_1.fits", "d_2.fits"];
    for is_listed_first in [false, true] {
        let (setup, mut index) = (WatchSetup::local(), IngestIndex::default());
        let ((sender, queue), mut events) = (crossbeam_channel::unbounded(), FolderEvents::none());
        events.queue = queue;
        let scope = WatchScope::new(&setup.path(""), &setup.output()).unwrap();
        let tree = FolderTree::new(scope, events, Default::default());
        let mut finder = FileFinder::new(tree, Duration::from_secs(3600));
        if !is_listed_first {
            finder.update(&mut index);
        }
        for name in names {
            setup.add(name);
            for change in [FileChange::Unspecified, FileChange::Written, FileChange::Finished] {
                let (path, time) = (setup.path(name), Instant::now());
                sender.send(FileEvent { path, change, is_deletion: false, time }).unwrap();
            }
        }
        finder.update(&mut index);
        let decoder = InputDecoder::new(&setup.config, &setup.pool);
        ReadingDispatcher::new(decoder, &setup.config, 2).read_rewrites(&mut finder).unwrap();
        assert_eq!(Vec::from_iter(finder.queue.turns.iter().map(|turn| turn.file.to_str().unwrap())), names);
    }
}

#[test]
fn every_bookmark_leads_to_the_same_frames() {
    let mut setup = WatchSetup::local();
    (setup.config.start, setup.config.interval) = ("2026-03-01T12:00:00Z".parse().ok(), Some(2.0));
    night().iter().for_each(|(name, bytes)| setup.write(name, bytes));
    let run = frames_after(&setup.path("**/*"), &setup.config, &Bookmark::default());
    let mut bookmark = Bookmark::default();
    for done in 0..run.len() {
        let mut watch = setup.open("", &bookmark);
        let mut frames = take(&mut watch, 20.min(run.len() - done));
        assert_eq!(origins(&frames), origins(&run[done..][..frames.len()]));
        bookmark = frames.swap_remove(0).bookmark;
    }
    assert_idle(&mut setup.open("", &bookmark), 0.3);
}

#[test]
fn a_burst_loses_nothing() {
    let setup = WatchSetup::local();
    let mut watch = setup.watch();
    let names: Vec<String> = (0..400).map(|number| format!("{number}.fits")).collect();
    setup.add(&names.join(" "));
    expect(&mut watch, &names.join(" "));
    assert_idle(&mut watch, 0.3);
    assert_eq!(watch.status().get().waiting, 0);
}

#[test]
fn a_late_file_is_dropped_and_one_that_only_sorts_early_is_not() {
    let setup = WatchSetup::local();
    setup.write("m42_5.fits", &frame_at(5));
    let mut watch = setup.watch();
    let bookmark = expect(&mut watch, "m42_5.fits");
    drop(watch);
    for (name, second) in [("a/m42_2.fits", 2), ("m31_1.fits", 1), ("m42_4.fits", 4)] {
        setup.write(name, &frame_at(second));
    }
    let mut watch = setup.open("", &bookmark);
    expect(&mut watch, "m31_1.fits a/m42_2.fits m42_4.fits!");
    setup.write("m42_1.fits", &frame_at(9));
    expect(&mut watch, "m42_1.fits");
}

#[test]
fn names_that_share_a_time_or_hold_only_pictures_are_read_as_in_a_run() {
    let setup = WatchSetup::local();
    setup.add(
        "20260301_211405_1.png 20260301_211405_1.jpg 20260301_211405_2.png 20260301_211405_3.png z.fits",
    );
    let run = frames_after(&setup.path(""), &setup.config, &Bookmark::default());
    assert_eq!((run.len(), run[0].origin.time), (4, None));
    assert_eq!(origins(&take(&mut setup.watch(), 4)), origins(&run));
}

#[test]
fn subfolders_are_followed_but_not_the_output_nor_temporary_names() {
    for setup in [WatchSetup::local(), WatchSetup::share()] {
        let mut watch = setup.watch();
        setup.add("out/frames/1.fits .1.fits .cache/1.fits 1.fits.part 1.tmp.fits tmpx1.fits n/deep/1.fits");
        expect(&mut watch, "n/deep/1.fits");
        fs::rename(setup.path(".cache"), setup.path("a")).unwrap();
        expect(&mut watch, "a/1.fits");
        fs::remove_dir_all(setup.path("a")).unwrap();
        setup.add("a/2.fits");
        expect(&mut watch, "a/2.fits");
    }
}

#[test]
fn a_glob_is_followed_into_folders_that_come_later() {
    let setup = WatchSetup::local().rescanning();
    let mut watch = setup.open("site/n*/*.fits", &Bookmark::default());
    setup.add("site/1.fits site/m1/1.fits site/n1/1.fit site/n1/deep/1.fits site/n1/2.fits");
    expect(&mut watch, "n1/2.fits");
    assert_idle(&mut watch, 0.3);
}

#[test]
fn a_folder_that_is_missing_or_vanishes_is_waited_for() {
    for setup in [WatchSetup::local().rescanning(), WatchSetup::share()] {
        fs::remove_dir(setup.path("")).unwrap();
        let mut watch = setup.open("", &Bookmark::default());
        let status = watch.status();
        wait_until(|| status.get().last_error.is_some());
        setup.add("1.fits");
        expect(&mut watch, "1.fits");
        let away = setup.folder.path().join("away");
        fs::rename(setup.path(""), &away).unwrap();
        wait_until(|| !status.get().connected);
        fs::rename(away, setup.folder.path().join("in")).unwrap();
        setup.add("2.fits");
        expect(&mut watch, "2.fits");
        assert_eq!(status.get().reconnections, 1);
    }
}

#[test]
#[cfg(unix)]
fn links_give_each_file_once() {
    let setup = WatchSetup::local();
    setup.add("n/1.fits ../far/1.fits out/frames/1.fits");
    for (link, target) in [
        ("a", "n"),
        ("b", "../far"),
        ("c", "../far"),
        ("d", "out/frames"),
        ("n/up", "../.."),
        ("../far/me", "."),
    ] {
        std::os::unix::fs::symlink(target, setup.path(link)).unwrap();
    }
    let mut watch = setup.watch();
    expect(&mut watch, "b/1.fits n/1.fits");
    assert_idle(&mut watch, 0.3);
}

#[test]
fn another_folder_with_the_same_names_is_new_and_the_first_stays_known() {
    let setup = WatchSetup::local();
    setup.add("a/1.fits b/1.fits");
    setup.touch("a/1.fits", 1);
    let bookmark = expect(&mut setup.open("a", &Bookmark::default()), "1.fits");
    let bookmark = expect(&mut setup.open("b", &bookmark), "1.fits");
    assert_eq!(bookmark.frames(), 2);
    assert_idle(&mut setup.open("b/../a/", &bookmark), 0.3);
}

#[test]
fn the_output_may_not_be_the_watched_folder() {
    let setup = WatchSetup::local();
    let folder = setup.path("");
    assert!(
        WatchFeed::open(&folder, &setup.config, &folder, &Bookmark::default(), BufferPool::on_heap(), 1)
            .is_err()
    );
}

/// Where the pixels of a frame start, and a place among them.
const HEADER: usize = 2880;
const HALF: usize = HEADER + 512;
/// Seconds, and longer than a file takes to settle.
const PAUSE: f64 = 1.3;

/// Writes `1.fits` in parts, by means of `write`, while a newer file waits.
fn assert_waited_for(setup: &WatchSetup, mut write: impl FnMut(usize)) {
    let mut watch = setup.watch();
    write(0);
    setup.add("2.fits");
    for length in [HEADER, HALF] {
        write(length);
        assert_idle(&mut watch, PAUSE);
    }
    write(HEADER + 1024);
    drop(write);
    let frames = take(&mut watch, 2);
    assert_eq!([&frames[0].origin.source, &frames[1].origin.source], ["1.fits", "2.fits"]);
    assert_eq!(values(frames[0].image.as_ref().unwrap()), [7.0; 1024]);
}

#[test]
fn a_slow_writer_is_waited_for() {
    for setup in [WatchSetup::local(), WatchSetup::share()] {
        let (path, mut file, mut written) = (setup.path("1.fits"), None, 0);
        assert_waited_for(&setup, move |length| {
            file.get_or_insert_with(|| File::create(&path).unwrap())
                .write_all(&frame(&[])[written..length])
                .unwrap();
            written = length;
        });
    }
}

#[test]
fn a_writer_that_closes_in_between_is_waited_for_even_if_it_preallocates() {
    for (setup, room) in
        [(WatchSetup::local(), 0), (WatchSetup::local(), 2 * HEADER), (WatchSetup::share(), 2 * HEADER)]
    {
        assert_waited_for(&setup, |length| {
            let mut file =
                File::options().create(true).write(true).truncate(false).open(setup.path("1.fits")).unwrap();
            file.set_len(room.max(length) as u64).unwrap();
            file.write_all(&frame(&[])[..length]).unwrap();
        });
    }
}

#[test]
fn a_file_that_is_renamed_in_is_taken() {
    let setup = WatchSetup::local();
    let mut watch = setup.watch();
    for (from, to) in [("1.fits.part", "1.fits"), ("../2.fits", "2.fits")] {
        setup.add(from);
        fs::rename(setup.path(from), setup.path(to)).unwrap();
        expect(&mut watch, to);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_recording_is_taken_when_it_is_closed() {
    let setup = WatchSetup::local();
    let mut watch = setup.watch();
    let mut file = File::create(setup.path("a.ser")).unwrap();
    file.write_all(&ser_file([0, 0, 1, 1, 8, 0], &[1], &[])).unwrap();
    assert_idle(&mut watch, PAUSE);
    file.write_all(&[2]).unwrap();
    drop(file);
    expect(&mut watch, "a.ser a.ser");
}

#[test]
fn a_file_that_stays_incomplete_is_unreadable_and_one_that_goes_is_nothing() {
    let mut setup = WatchSetup::local();
    setup.config.file_timeout = 0.5;
    setup.write("1.fits", &frame(&[])[..HALF]);
    setup.add("2.fits");
    expect(&mut setup.watch(), "1.fits? 2.fits");

    setup.config.file_timeout = 3600.0;
    fs::remove_dir_all(setup.path("")).and_then(|()| fs::create_dir(setup.path(""))).unwrap();
    let mut watch = setup.watch();
    let mut open = File::create(setup.path("1.fits")).unwrap();
    open.write_all(&frame(&[])[..HALF]).unwrap();
    setup.add("2.fits");
    wait_until(|| watch.status().get().waiting == 2);
    fs::remove_file(setup.path("1.fits")).unwrap();
    expect(&mut watch, "2.fits");
}

#[test]
fn a_stored_bookmark_keeps_its_form() {
    let stored = serde_json::json!({
        "frames": 3,
        "place": { "watch": {
            "input": "/in",
            "ledger": 120,
            "clock": { "frames": 3, "files": 1, "first": null, "file_start": null },
            "name_times": { "first": null, "last": null, "are_refuted": true },
            "unfinished": null,
        } },
        "ledgers": { "/earlier": 60 },
    });
    let bookmark: Bookmark = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(serde_json::to_value(bookmark).unwrap(), stored);
}
