//! Knows a frame by its content, to tell a copy such as `latest.fits` from a new frame.
//!
//! A camera may send the same pixels twice, so equal files of one series are two frames. A *series* is the files
//! of one folder whose names differ only in their numbers.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::config::Config;
use crate::core::buffer::BufferPool;
use crate::formats::{DecodedFrame, ImageFile, split_image_name};

/// Where more files than this belong to no series, such names are simply those of the frames.
const MAX_LONE_FILES: usize = 8;
/// A lone file is compared with this many files on either side of it, at the end, and written at about its time.
const NEAR_FILES: usize = 2;

/// Hashes of a frame, which a change to the rest of its file leaves alone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FrameFingerprint {
    pub pixels: u64,
    /// Of the pixels and the stated time.
    pub identity: u64,
}

impl FrameFingerprint {
    /// `None` if the frame is unreadable. One with no time and no detail, as when it is saturated, looks like
    /// every other such frame, so `file_key` is added to its identity.
    pub fn of(frame: &DecodedFrame, file_key: u64) -> Option<Self> {
        let bytes = &*frame.image.as_ref().ok()?.bytes;
        let distinction = match &frame.metadata.timing.stated {
            Some(stated) => stated.utc.as_nanosecond() as u64,
            None if is_uniform(bytes) => file_key,
            None => 0,
        };
        let pixels = xxh3_64(bytes);
        Some(Self { pixels, identity: xxh3_64_with_seed(&pixels.to_le_bytes(), distinction) })
    }
}

/// Whether a frame's samples, of any type, are all alike.
pub fn is_uniform(bytes: &[u8]) -> bool {
    bytes.starts_with(bytes.get(size_of::<f32>()..).unwrap_or_default())
}

/// What the files of a series have in common. A number within a word, as in `M31_007` or `cam2_007`, is part of
/// the name unless it is the last.
pub fn series_pattern(file: &str) -> PathBuf {
    let stem = Path::new(stem(file));
    let name = stem.file_name().unwrap_or_default().to_string_lossy();
    let head = name.rfind(is_digit).map_or(&*name, |last| name[..last].trim_end_matches(is_digit));
    let words = head.split_inclusive(|letter: char| !letter.is_alphanumeric());
    let mut pattern: String = words
        .map(|word| if word.starts_with(is_digit) { word.replace(is_digit, "") } else { word.into() })
        .collect();
    pattern.push_str(name[head.len()..].trim_start_matches(is_digit));
    stem.with_file_name(pattern + "#")
}

/// The last number in a file's own name, with all that comes before it.
pub fn split_counter(file: &str) -> Option<(&str, u64)> {
    let numbered =
        stem(file).trim_end_matches(|letter| !is_digit(letter) && !std::path::is_separator(letter));
    let before = numbered.trim_end_matches(is_digit);
    Some((before, numbered[before.len()..].parse().ok()?))
}

/// Whether two paths differ only in their extensions, as do those of a file and of its compressed copy.
pub fn is_other_format(file: &str, other: &str) -> bool {
    file != other && stem(file) == stem(other)
}

fn stem(file: &str) -> &str {
    split_image_name(file).map_or(file, |(stem, _)| stem)
}

fn is_digit(letter: char) -> bool {
    letter.is_ascii_digit()
}

/// Splits `files`, which are relative to `root` and in order, into frames and copies of those.
///
/// Only a file that is compressed beside its original, or alone in its series, can be a copy. So most folders cost
/// no reading.
pub fn partition_copies(root: &Path, files: Vec<PathBuf>, config: &Config) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let (compressed, files): (Vec<_>, Vec<_>) =
        files.par_iter().cloned().partition(is_compressed_copy(root, &files, config));
    let (frames, lone) = partition_lone_copies(root, files, config);
    (frames, [compressed, lone].concat())
}

/// Tells the files that `gzip` or `fpack` has made of others among `files`.
fn is_compressed_copy(root: &Path, files: &[PathBuf], config: &Config) -> impl Fn(&PathBuf) -> bool {
    let all = HashSet::<&OsStr>::from_iter(files.iter().map(|file| file.as_os_str()));
    move |file| {
        let content = |file: &Path| first_content(&root.join(file), config, 0);
        file.extension().is_some_and(|extension| extension == "gz" || extension == "fz") && {
            let original = file.with_extension("");
            all.contains(original.as_os_str())
                && content(file).is_some_and(|own| content(&original) == Some(own))
        }
    }
}

/// A file's first frame and its number of frames, since two recordings may start alike and go on differently.
fn first_content(path: &Path, config: &Config, file_key: u64) -> Option<(FrameFingerprint, Option<u64>)> {
    let mut file = ImageFile::open(path, &config.options()).ok()?;
    let frames = file.expected_frames();
    Some((FrameFingerprint::of(&file.next_frame(&BufferPool::on_heap())?, file_key)?, frames))
}

fn partition_lone_copies(root: &Path, files: Vec<PathBuf>, config: &Config) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let lone = lone_files(&files);
    if lone.is_empty() || lone.len() > MAX_LONE_FILES || files.len() == 1 {
        return (files, Vec::new());
    }
    let modified: Vec<_> =
        files.par_iter().map(|file| root.join(file).metadata().ok()?.modified().ok()).collect();
    let mut by_age = Vec::from_iter(0..files.len());
    by_age.sort_by_key(|&place| modified[place]);
    let mut known = HashMap::new();
    let mut content = |place: usize| {
        *known
            .entry(place)
            .or_insert_with(|| first_content(&root.join(&files[place]), config, 1 + place as u64))
    };
    let around = |place: usize| place.saturating_sub(NEAR_FILES)..files.len().min(place + NEAR_FILES + 1);
    let mut copies = BTreeSet::new();
    for &place in &lone {
        let age = by_age.iter().position(|&other| other == place).unwrap_or(0);
        let near = around(place).chain(around(files.len() - 1)).chain(around(age).map(|age| by_age[age]));
        let mut others = near.filter(|other| *other != place && !copies.contains(other));
        if content(place).is_some_and(|own| others.any(|other| content(other) == Some(own))) {
            copies.insert(place);
        }
    }
    let mut places = 0..;
    files.into_iter().partition(|_| places.next().is_some_and(|place| !copies.contains(&place)))
}

/// The places of the files that are alone in their series, the likeliest to be a copy first.
fn lone_files(files: &[PathBuf]) -> Vec<usize> {
    let patterns: Vec<_> = files.par_iter().map(|file| series_pattern(&file.to_string_lossy())).collect();
    let mut only_member = HashMap::new();
    for (place, pattern) in patterns.iter().enumerate() {
        only_member.entry(pattern).and_modify(|only| *only = None).or_insert(Some(place));
    }
    let mut lone = Vec::from_iter(only_member.into_values().flatten());
    lone.sort_by_key(|&place| (split_counter(&files[place].to_string_lossy()).is_some(), usize::MAX - place));
    lone
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::fixtures::fits_image;

    #[test]
    fn only_a_lone_file_with_the_pixels_and_the_time_of_another_is_a_copy() {
        let folder = tempfile::tempdir().unwrap();
        let dated = ["DATE-OBS= '2026-03-01T18:00:00'"];
        let files = [
            ("black.fits", 0, &[][..]),
            ("blank.fits", 0, &[]),
            ("latest.fits", 9, &[]),
            ("other.fits", 9, &dated),
            ("sky_1.fits", 1, &[]),
            ("sky_2.fits", 1, &[]),
            ("sky_3.fits", 3, &[]),
            ("sky_4.fits", 9, &[]),
        ];
        for (name, first, cards) in files {
            let image = fits_image(8, &[4, 2], cards, &[first, 0, 0, 0, 0, 0, 0, 0]);
            std::fs::write(folder.path().join(name), image).unwrap();
        }
        let names = files.map(|(name, ..)| name.into()).into();
        let (frames, copies) = partition_copies(folder.path(), names, &Config::default());
        assert_eq!((frames.len(), copies), (7, vec!["latest.fits".into()]));
    }
}
