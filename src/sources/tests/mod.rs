pub mod live;
pub mod resume;
mod times;

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tempfile::TempDir;

use super::{Config, InputFiles, read_all};
use crate::core::buffer::BufferPool;
use crate::core::frame::InputFrame;
use crate::formats::fixtures::{fits_image, saved, values};

/// A folder of one-pixel images, each holding its position in `names`.
fn folder_of(names: &[impl AsRef<Path>]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (position, name) in names.iter().enumerate() {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, fits_image(8, &[1, 1], &[], &[position as u8])).unwrap();
    }
    folder
}

fn numbered_folder(count: usize) -> TempDir {
    folder_of(&(0..count).map(|number| format!("{number}.fits")).collect::<Vec<_>>())
}

fn read(input: &Path, threads: usize) -> Vec<InputFrame> {
    InputFiles::list(input, &Config::default()).unwrap().read(BufferPool::on_heap(), threads).collect()
}

fn sources(input: &Path) -> Vec<String> {
    read(input, 2).into_iter().map(|input| input.origin.source).collect()
}

fn names(input: &Path) -> Vec<String> {
    read(input, 2).into_iter().map(|input| input.origin.name).collect()
}

fn pixel(input: &InputFrame) -> Option<f32> {
    input.image.as_ref().ok().map(|image| values(image)[0])
}

#[test]
fn a_folder_gives_its_visible_images_in_natural_order() {
    let folder = folder_of(&[
        "f10.fits",
        "f2.FIT",
        "f 2.FIT",
        "f1.fits.gz",
        "night.log",
        "._f1.fits",
        "d.fits/f0.fits",
    ]);
    assert_eq!(sources(folder.path()), ["f1.fits.gz", "f 2.FIT", "f2.FIT", "f10.fits"]);
    let files = InputFiles::list(folder.path(), &Config::default()).unwrap();
    assert_eq!((files.paths().len(), &files.paths()[3]), (4, &folder.path().join("f10.fits")));
}

#[test]
fn a_glob_spans_folders() {
    let folder = folder_of(&["n10/a.fits", "n2/a.fits", "n2/b.png", "n2/.a.fits", ".n/a.fits"]);
    let pattern = folder.path().join("./*/*.fits");
    assert_eq!(sources(&pattern), ["n2/a.fits", "n10/a.fits"]);
    assert_eq!(names(&pattern), ["n2_a", "n10_a"]);
}

#[test]
fn brackets_in_a_path_that_exists_are_literal() {
    let folder = folder_of(&["m[1]/a[2].fits", "m[1]/a2.fits", "m1/b.fits"]);
    assert_eq!(sources(&folder.path().join("m[1]/a[2].fits")), ["a[2].fits"]);
    assert_eq!(sources(&folder.path().join("m[1]/*.fits")), ["a2.fits", "a[2].fits"]);
    assert_eq!(sources(&folder.path().join("m[0-9]/b.fits")), ["m1/b.fits"]);
}

#[test]
fn a_single_file_needs_no_known_extension() {
    let folder = folder_of(&["sky.dat"]);
    assert_eq!(names(&folder.path().join("sky.dat")), ["sky"]);
}

#[test]
fn an_input_without_images_is_an_error() {
    let folder = folder_of(&["logs/a.txt", "logs/b.txt", "empty/.hidden.fits"]);
    for (input, cause) in [
        ("empty", "no FITS, TIFF, SER, NumPy, PNG, JPEG or video files"),
        ("logs", "only a.txt and 1 more"),
        ("*.fits", "no file matches"),
        ("a[.fits", "can't expand"),
        ("missing", "does not exist"),
    ] {
        let message =
            InputFiles::list(&folder.path().join(input), &Config::default()).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains(input), "{message}");
    }
}

#[test]
fn previews_are_skipped_but_a_stray_file_does_not_oust_the_frames() {
    let folder = folder_of(&["1.fits", "1.jpg", "1 small.jpg", "1.png"]);
    assert_eq!(sources(folder.path()), ["1.fits"]);
    let folder = folder_of(&["1.png", "2.png", "é [3].png", "1.jpg", "stack.fits"]);
    assert_eq!(sources(folder.path()), ["1.png", "2.png", "stack.fits", "é [3].png"]);
}

#[test]
fn darks_among_lights_are_skipped_unless_they_are_wanted() {
    let folder = folder_of(&["Dark_300s.fits", "dark_sky_1.fits", "master flat.fits"]);
    for (name, kind) in [("a.fits", "Bias Frame"), ("b.fits", "FLAT"), ("flat_1.fits", "Light Frame")] {
        let file = fits_image(8, &[1, 1], &[&format!("IMAGETYP= '{kind}'")], &[7]);
        fs::write(folder.path().join(name), file).unwrap();
    }
    assert_eq!(sources(folder.path()), ["dark_sky_1.fits", "flat_1.fits"]);
    assert_eq!(sources(&folder.path().join("[ab].fits")), ["a.fits", "b.fits"]);
    let all = read_all(folder.path(), &Config::default()).unwrap();
    assert_eq!(all.map(|frame| frame.unwrap().1[0]).collect::<Vec<_>>(), [0.0, 7.0, 7.0, 1.0, 7.0, 2.0]);
}

#[test]
fn a_mosaic_is_blended_unless_the_settings_say_otherwise() {
    let file = saved(&fits_image(8, &[2, 2], &["BAYERPAT= 'RGGB'"], &[10, 40, 40, 30]));
    let read = |bayer| read_all(file.path(), &Config { bayer, ..Config::default() }).unwrap().next().unwrap();
    assert_eq!(read(None).unwrap().1, [30.0; 4]);
    assert_eq!(read(Some(false)).unwrap().1, [10.0, 40.0, 40.0, 30.0]);
}

#[test]
fn names_are_unique() {
    let folder = folder_of(&["a.fits", "a.ser", "A.tif", "movie_000001.fits.gz"]);
    fs::write(folder.path().join("movie.fits"), fits_image(8, &[1, 1, 2], &[], &[0, 1])).unwrap();
    assert_eq!(names(folder.path()), ["A", "a-2", "a-3", "movie_000000", "movie_000001-2", "movie_000001"]);
}

#[test]
fn frames_arrive_in_order_with_any_number_of_threads() {
    let folder = numbered_folder(7);
    fs::write(folder.path().join("1.fits"), "rubbish").unwrap();
    fs::write(folder.path().join("3.fits"), &fits_image(8, &[1, 1, 9], &[], &[30, 31, 32])[..2883]).unwrap();
    let expected = [0, -1, 2, 30, 31, 32, -1, 4, 5, 6].map(|value| (value >= 0).then_some(value as f32));
    for threads in [0, 1, 2, 3, 64] {
        let inputs = read(folder.path(), threads);
        assert_eq!(inputs.iter().map(pixel).collect::<Vec<_>>(), expected);
        assert!(inputs.iter().map(|input| input.origin.index).eq(0..10));
    }
}

#[test]
fn reading_ahead_is_bounded_and_ends_with_the_iterator() {
    let folder = numbered_folder(200);
    let allocations = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&allocations);
    let pool = BufferPool::new(move |words| {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(Box::new(vec![0; words]))
    });
    assert_eq!(
        InputFiles::list(folder.path(), &Config::default()).unwrap().read(pool, 3).take(100).count(),
        100
    );
    assert!(allocations.load(Ordering::Relaxed) <= 3 * 2 + 1);
    assert_eq!(Arc::strong_count(&allocations), 1, "a thread still holds the pool");
}

#[cfg(unix)]
#[test]
fn fifos_and_broken_links_are_unreadable_frames() {
    let folder = folder_of(&["c.fits"]);
    assert!(
        std::process::Command::new("mkfifo").arg(folder.path().join("a.fits")).status().unwrap().success()
    );
    std::os::unix::fs::symlink("gone", folder.path().join("b.fits")).unwrap();
    assert_eq!(read(folder.path(), 1).iter().map(pixel).collect::<Vec<_>>(), [None, None, Some(0.0)]);
}
