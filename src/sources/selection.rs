//! Which files of a folder are light frames, and the order of their names.

use std::cmp::Ordering;
use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::formats::{FormatFidelity, ImageFile, is_calibration_word, split_image_name};

/// A program saves at most this many previews of one fidelity for each frame.
const MAX_PREVIEWS_PER_FRAME: usize = 2;

/// How many files there are of each fidelity.
#[derive(Clone, Copy, Default)]
pub struct FormatCounts([usize; 5]);

/// Which files are frames: those of this fidelity and above, or videos alone.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct FormatSelection(FormatFidelity);

impl FormatCounts {
    pub fn add(&mut self, fidelity: FormatFidelity) {
        self.0[fidelity as usize] += 1;
    }

    /// Which of the files to take as frames; `None` if there are no files.
    pub fn selection(&self) -> Option<FormatSelection> {
        let count = |fidelity: FormatFidelity| self.0[fidelity as usize];
        if count(FormatFidelity::Packed) > 0 {
            return Some(FormatSelection(FormatFidelity::Packed));
        }
        let ranked = [FormatFidelity::Raw, FormatFidelity::Picture, FormatFidelity::Lossy];
        // A video holds many frames, so it outranks a thumbnail or two.
        let stills: usize = ranked.map(count).iter().sum();
        if count(FormatFidelity::Raw) == 0 && stills <= count(FormatFidelity::Video) * MAX_PREVIEWS_PER_FRAME
        {
            return (count(FormatFidelity::Video) > 0).then_some(FormatSelection(FormatFidelity::Video));
        }
        // The best fidelity that is more than a stray file or two among many.
        let most = ranked.map(count).into_iter().max()?;
        ranked
            .into_iter()
            .find(|&fidelity| count(fidelity) * MAX_PREVIEWS_PER_FRAME >= most)
            .map(FormatSelection)
    }
}

impl FormatSelection {
    pub const BEST: Self = Self(FormatFidelity::Raw);

    pub fn includes(self, fidelity: FormatFidelity) -> bool {
        if self.0 == FormatFidelity::Video { fidelity == FormatFidelity::Video } else { fidelity >= self.0 }
    }
}

/// Splits `files` into frames and others: logs, and the previews of frames in a better format.
pub fn partition_frames(files: Vec<PathBuf>) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let fidelity = |file: &PathBuf| split_image_name(&file.to_string_lossy()).map(|(_, fidelity)| fidelity);
    let mut counts = FormatCounts::default();
    files.iter().filter_map(fidelity).for_each(|fidelity| counts.add(fidelity));
    let selection = counts.selection();
    files.into_iter().partition(|file| {
        selection.zip(fidelity(file)).is_some_and(|(selection, fidelity)| selection.includes(fidelity))
    })
}

/// Whether a file holds darks, flats or biases. Its header decides, or else its name.
pub fn is_calibration(file: &ImageFile, path: &Path) -> bool {
    file.is_calibration().unwrap_or_else(|| is_named_as_calibration(path))
}

/// True of `dark_001.tif` and `Master flat 2s.png`, but not of `dark_sky_001.tif`.
pub fn is_named_as_calibration(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let stem = split_image_name(&name).map_or(&*name, |(stem, _)| stem);
    let mut words = stem.split(|letter: char| !letter.is_alphabetic() && !letter.is_ascii_digit());
    let first = words.find(|word| *word != "master").unwrap_or_default();
    let is_word =
        |next: &str| next.len() > 2 && next.chars().all(char::is_alphabetic) && !is_calibration_word(next);
    is_calibration_word(first.trim_end_matches(|letter: char| letter.is_ascii_digit()))
        && !words.next().is_some_and(is_word)
}

/// Puts `frame2` before `frame10`.
pub fn natural_order(a: &Path, b: &Path) -> Ordering {
    // The comparison ignores spaces, so it needs a tie-break.
    natord::compare(&a.to_string_lossy(), &b.to_string_lossy()).then_with(|| a.cmp(b))
}

/// Whether an entry is a folder, or a link to one.
pub fn is_folder(entry: &fs::DirEntry) -> bool {
    // The listing itself gives the type of all but links, which saves a call per file.
    !entry.file_type().is_ok_and(|kind| kind.is_file()) && entry.path().is_dir()
}

/// Whether a path has any wildcard.
pub fn is_glob(path: &Path) -> bool {
    path.to_string_lossy().contains(['*', '?', '['])
}

/// Whether any part of a path starts with a dot.
pub fn is_hidden(file: &Path) -> bool {
    file.components()
        .any(|part| matches!(part, Component::Normal(name) if name.as_encoded_bytes().starts_with(b".")))
}

/// The canonical form of a path, of which only the start need exist.
pub fn canonical_path(path: &Path) -> PathBuf {
    let path = Path::new(".").join(path);
    let resolved = path
        .ancestors()
        .find_map(|start| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)));
    resolved.as_ref().unwrap_or(&path).components().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn videos_outrank_their_thumbnails_but_not_the_frames_that_they_were_made_from() {
        for (files, frames) in [
            ("a.mp4 a.jpg b.MKV b.png log.txt", "a.mp4 b.MKV"),
            ("1.png 2.png 3.png night.mp4", "1.png 2.png 3.png"),
            ("cube.fits night.mp4", "cube.fits"),
        ] {
            let paths = |names: &str| Vec::from_iter(names.split(' ').map(PathBuf::from));
            assert_eq!(partition_frames(paths(files)).0, paths(frames));
        }
    }
}
