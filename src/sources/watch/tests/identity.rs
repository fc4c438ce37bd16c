//! Every new frame is taken once, whatever its file is called and however often that is written.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use tiff::encoder::{TiffEncoder, colortype};

use super::{WatchFeed, WatchSetup, expect, frame, frame_at, numbered, numbered_pixels};
use crate::core::buffer::BufferPool;
use crate::formats::fixtures::{fits_image, ser_file};
use crate::sources::tests::{assert_idle, drop_reason, frames_after, origins, take, wait_until};
use crate::sources::watch::events::FolderEvents;
use crate::sources::{Bookmark, FeedFrame, FrameDropReason};

/// Longer than a version must last to count as a frame.
const CADENCE: Duration = Duration::from_millis(60);

/// The number that a frame's pixels start with.
fn number(frame: &FeedFrame) -> u32 {
    u32::from_le_bytes(*frame.image.as_ref().unwrap().bytes.first_chunk().unwrap())
}

/// Checks that the next frames have these numbers, and that no more come.
#[track_caller]
pub fn expect_numbers(watch: &mut WatchFeed, numbers: impl IntoIterator<Item = u32>) -> Bookmark {
    let numbers = Vec::from_iter(numbers);
    let mut frames = take(watch, numbers.len());
    assert_eq!(Vec::from_iter(frames.iter().map(number)), numbers);
    assert_idle(watch, 0.3);
    frames.pop().unwrap().bookmark
}

/// A SER file of the frames with these numbers.
pub fn recording(numbers: impl IntoIterator<Item = u32>) -> Vec<u8> {
    let pixels = Vec::from_iter(numbers.into_iter().flat_map(numbered_pixels));
    ser_file([0, 0, 32, 32, 8, pixels.len() as u32 / 1024], &pixels, &[])
}

fn stack(frames: u32) -> Vec<u8> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut bytes).unwrap();
    for number in 0..frames {
        encoder.write_image::<colortype::Gray8>(32, 32, &numbered_pixels(number)).unwrap();
    }
    bytes.into_inner()
}

/// Writes a version of a file, and waits until the feed has started on it, though none of its frames is taken.
fn overwrite(setup: &WatchSetup, decoded: &AtomicUsize, name: &str, bytes: &[u8]) {
    let before = decoded.load(Ordering::SeqCst);
    setup.write(name, bytes);
    wait_until(|| decoded.load(Ordering::SeqCst) > before);
    sleep(CADENCE);
}

/// A setup that counts the buffers that it makes. While no frame is dropped, those are the frames decoded.
fn counting(setup: WatchSetup) -> (WatchSetup, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let shared = Arc::clone(&count);
    let pool = BufferPool::new(move |words| {
        shared.fetch_add(1, Ordering::SeqCst);
        Ok(Box::new(vec![0; words]))
    });
    (WatchSetup { pool, ..setup }, count)
}

#[test]
fn each_version_of_one_name_is_a_frame_while_nobody_takes_them() {
    let whole_seconds = |number: u32| format!("DATE-OBS= '2026-03-01T18:00:{:02}'", number / 2);
    for (setup, name, has_times) in [
        (WatchSetup::local(), "latest.fits", false),
        (WatchSetup::local(), "cam1.fits", true),
        (WatchSetup::share(), "latest.fits", true),
    ] {
        let (setup, decoded) = counting(setup);
        let mut watch = setup.watch();
        for number in 0..8 {
            let card = has_times.then(|| whole_seconds(number));
            overwrite(&setup, &decoded, name, &numbered(number, card.as_deref().as_slice()));
        }
        expect_numbers(&mut watch, 0..8);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn versions_for_which_there_is_no_room_are_dropped_with_their_reason() {
    let (setup, decoded) = counting(WatchSetup::local());
    let mut watch = setup.watch();
    // One is delivered, and three more fill the memory for versions that wait.
    let large = |number| fits_image(8, &[1024, 24], &[], &numbered_pixels(number).repeat(24));
    (0..4).for_each(|number| overwrite(&setup, &decoded, "latest.fits", &large(number)));
    for number in 4..9 {
        setup.write("latest.fits", &large(number));
        sleep(CADENCE);
    }
    assert_eq!(decoded.load(Ordering::SeqCst), 4);
    let frames = take(&mut watch, 9);
    let taken =
        Vec::from_iter(frames.iter().map(|frame| drop_reason(frame).map_or_else(|| Ok(number(frame)), Err)));
    assert_eq!(taken[..4], [0, 1, 2, 3].map(Ok));
    assert_eq!(
        taken[4..],
        [Err(FrameDropReason::Overwritten); 4].into_iter().chain([Ok(8)]).collect::<Vec<_>>()
    );
}

#[test]
fn a_name_that_is_always_broken_is_unreadable() {
    let mut setup = WatchSetup::local();
    setup.config.file_timeout = 0.3;
    let mut watch = setup.watch();
    for number in 0..30 {
        setup.write("latest.fits", &numbered(number, &[])[..super::HALF]);
        sleep(CADENCE);
    }
    expect(&mut watch, "latest.fits? latest.fits?");
}

#[test]
fn counters_may_restart_and_roll_over() {
    let setup = WatchSetup::local();
    let mut watch = setup.watch();
    let mut names = Vec::new();
    for (number, counter) in (0..).zip([9998, 9999, 0, 1, 0, 1, 2]) {
        setup.write(&format!("IMG_{counter:04}.fits"), &numbered(number, &[]));
        let frame = take(&mut watch, 1).remove(0);
        assert_eq!(self::number(&frame), number);
        names.push(frame.origin.name);
    }
    assert_eq!(names[2..], ["IMG_0000", "IMG_0001", "IMG_0000-4", "IMG_0001-5", "IMG_0002"]);
}

#[test]
fn a_recording_that_grows_gives_each_frame_once() {
    for (name, version) in
        [("a.tif", stack as fn(u32) -> Vec<u8>), ("a_1.ser", |frames| recording(0..frames))]
    {
        let setup = WatchSetup::local();
        let mut watch = setup.watch();
        let mut taken = 0;
        for frames in [1, 2, 3, 7] {
            let mut file =
                File::options().create(true).write(true).truncate(false).open(setup.path(name)).unwrap();
            file.write_all(&version(frames)).unwrap();
            drop(file);
            expect_numbers(&mut watch, taken..frames);
            taken = frames;
        }
    }
}

#[test]
fn a_recording_that_only_starts_like_the_one_before_is_new() {
    let setup = WatchSetup::local();
    let mut watch = setup.watch();
    for numbers in [[0, 1, 2, 3], [0, 4, 5, 6]] {
        setup.write("clip.ser", &recording(numbers));
        expect_numbers(&mut watch, numbers);
    }
}

#[test]
fn the_frames_of_a_cube_that_grows_keep_their_times_after_another_file() {
    let setup = WatchSetup::local();
    let mut watch = setup.watch();
    let cards = ["DATE-OBS= '2026-03-01T18:00:00'", "FPS     = 1"];
    let cube = |frames: u8| fits_image(8, &[1, 1, frames.into()], &cards, &Vec::from_iter(1..=frames));
    setup.write("cube_1.fits", &cube(2));
    setup.write("other_1.fits", &frame_at(30));
    expect(&mut watch, "cube_1.fits cube_1.fits other_1.fits");
    setup.write("cube_1.fits", &cube(3));
    assert_eq!(take(&mut watch, 1)[0].origin.time, "2026-03-01T18:00:02Z".parse().ok());
}

#[test]
fn a_copy_beside_the_frames_is_left_out_as_in_a_run() {
    for order in [["sky_#.fits", "latest.fits"], ["latest.fits", "sky_#.fits"]] {
        let setup = WatchSetup::local();
        let mut watch = setup.watch();
        for number in 0..4 {
            order.iter().for_each(|name| {
                setup.write(&name.replace('#', &number.to_string()), &numbered(number, &[]))
            });
            sleep(CADENCE);
        }
        let frames = frames_after(&setup.path(""), &setup.config, &Bookmark::default());
        let run = origins(&frames);
        assert_eq!((run.len(), origins(&take(&mut watch, 4))), (4, run.clone()));
        assert_idle(&mut watch, 1.3);
        drop(watch);
        assert_eq!(origins(&take(&mut setup.watch(), 4)), run);
    }
}

#[test]
fn equal_pixels_are_frames_if_they_are_of_one_series_or_have_other_times() {
    let setup = WatchSetup::local();
    let mut watch = setup.watch();
    for (name, bytes) in [
        ("f1.fits", numbered(1, &[])),
        ("f2.fits", numbered(1, &[])),
        ("latest.fits", frame_at(1)),
        ("latest.fits", frame_at(2)),
        ("saturated.fits", frame(&[])),
        ("saturated.fits", frame(&[])),
    ] {
        sleep(CADENCE);
        setup.write(name, &bytes);
        expect(&mut watch, name);
    }
}

#[test]
fn files_that_are_touched_edited_renamed_or_moved_are_not_taken_again() {
    for setup in [WatchSetup::local(), WatchSetup::share()] {
        (1..=4).for_each(|number| setup.write(&format!("f{number}.fits"), &numbered(number, &[])));
        setup.write("g.ser", &recording(5..8));
        setup.touch("g.ser", 1);
        let mut watch = setup.watch();
        expect_numbers(&mut watch, 1..8);
        setup.touch("f1.fits", 1);
        setup.touch("g.ser", 2);
        setup.write("f2.fits", &numbered(2, &["SOLVED  = T"]));
        fs::rename(setup.path("f3.fits"), setup.path("f30.fits")).unwrap();
        fs::create_dir(setup.path("done")).unwrap();
        fs::rename(setup.path("f4.fits"), setup.path("done/f4.fits")).unwrap();
        setup.write("f40.fits", &numbered(8, &[]));
        expect_numbers(&mut watch, [8]);
        assert_idle(&mut watch, 1.3);
    }
}

#[test]
fn a_file_that_is_deleted_while_it_waits_is_dropped_and_one_that_is_moved_is_not() {
    let setup = WatchSetup::local();
    for number in 0..12 {
        setup.write(&format!("{number}.fits"), &numbered(number, &[]));
        setup.touch(&format!("{number}.fits"), number.into());
    }
    let mut watch = setup.watch();
    wait_until(|| watch.status().get().waiting > 0);
    fs::remove_file(setup.path("10.fits")).unwrap();
    fs::rename(setup.path("11.fits"), setup.path("12.fits")).unwrap();
    let frames = take(&mut watch, 12);
    assert_eq!(
        (&*frames[10].origin.source, drop_reason(&frames[10])),
        ("10.fits", Some(FrameDropReason::Deleted))
    );
    assert_eq!(number(&frames[11]), 11);
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_that_is_deleted_before_it_is_heard_of_is_dropped_and_one_that_is_moved_is_not() {
    let setup = WatchSetup::local();
    let (sender, queue) = crossbeam_channel::unbounded();
    // These events reach the feed only when all has happened.
    let (mut system, mut delayed) = (FolderEvents::start(), FolderEvents::none());
    system.watch(&setup.path(""));
    setup.add("1.fits 2.fits 3.fits");
    fs::remove_file(setup.path("1.fits")).unwrap();
    fs::rename(setup.path("2.fits"), setup.path("4.fits")).unwrap();
    setup.write("end.txt", &[]);
    let events = system.queue.iter().take_while(|event| !event.path.ends_with("end.txt"));
    events.for_each(|event| sender.send(event).unwrap());
    delayed.queue = queue;
    expect(&mut setup.open_with(delayed, "", &Bookmark::default()), "1.fits! 3.fits 4.fits");
}

#[test]
fn a_file_that_is_compressed_is_not_taken_again_nor_twice_in_a_run() {
    let setup = WatchSetup::local();
    let compress = |name: &str, bytes: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(bytes).unwrap();
        setup.write(name, &encoder.finish().unwrap());
    };
    (1..=2).for_each(|number| setup.write(&format!("f{number}.fits"), &numbered(number, &[])));
    let mut watch = setup.watch();
    expect_numbers(&mut watch, 1..=2);
    compress("f1.fits.gz", &numbered(1, &[]));
    compress("f2.fits.gz", &numbered(3, &[]));
    expect_numbers(&mut watch, [3]);
    let run = frames_after(&setup.path(""), &setup.config, &Bookmark::default());
    assert_eq!(Vec::from_iter(run.iter().map(number)), [1, 2, 3]);
}

#[test]
fn a_version_that_seemed_unfilled_and_was_overwritten_is_dropped() {
    let dated = |second: u32| format!("DATE-OBS= '2026-03-01T18:00:{second:02}'");
    let version = |number, filled: usize, card: Option<String>| {
        let pixels = [&numbered_pixels(number)[..filled], &vec![0; 1024 - filled]].concat();
        fits_image(8, &[32, 32], card.as_deref().as_slice(), &pixels)
    };
    for (first, second, expected) in [
        (version(1, 960, None), version(2, 960, None), "latest.fits! latest.fits"),
        (version(1, 0, Some(dated(1))), version(2, 1024, Some(dated(2))), "latest.fits! latest.fits"),
        (version(1, 512, Some(dated(1))), version(1, 1024, Some(dated(1))), "latest.fits"),
    ] {
        let (setup, decoded) = counting(WatchSetup::local());
        let mut watch = setup.watch();
        overwrite(&setup, &decoded, "latest.fits", &first);
        setup.write("latest.fits", &second);
        expect(&mut watch, expected);
    }
}

#[test]
fn each_file_is_decoded_once() {
    let (setup, decoded) = counting(WatchSetup::local());
    (0..20).for_each(|number| setup.write(&format!("{number}.fits"), &numbered(number, &[])));
    let mut watch = setup.watch();
    let mut frames = take(&mut watch, 20);
    setup.write("a.ser", &recording(20..30));
    frames.extend(take(&mut watch, 10));
    assert_eq!(decoded.load(Ordering::SeqCst), 30);
}
