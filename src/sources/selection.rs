//! Which of the files that lie together are light frames.

use std::path::{Path, PathBuf};

use crate::formats::{FormatFidelity, ImageFile, names_calibration, split_image_name};

/// A program saves at most this many previews of one grade for each frame.
const MAX_PREVIEWS_PER_FRAME: usize = 2;

/// How many files there are of each grade.
#[derive(Clone, Copy, Default)]
pub struct FormatCounts([usize; 4]);

/// Which grades are frames: this one and those above it, or videos alone.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct FormatSelection(FormatFidelity);

impl FormatCounts {
    pub fn add(&mut self, grade: FormatFidelity) {
        self.0[grade as usize] += 1;
    }

    /// There is none without files.
    pub fn choice(&self) -> Option<FormatSelection> {
        let count = |grade: FormatFidelity| self.0[grade as usize];
        let ranked = [FormatFidelity::Raw, FormatFidelity::Picture, FormatFidelity::Lossy];
        // A video holds many frames, so it outranks a thumbnail or two.
        let stills: usize = ranked.map(count).iter().sum();
        if count(FormatFidelity::Raw) == 0 && stills <= count(FormatFidelity::Video) * MAX_PREVIEWS_PER_FRAME
        {
            return (count(FormatFidelity::Video) > 0).then_some(FormatSelection(FormatFidelity::Video));
        }
        // The best grade that is more than a stray file or two among many.
        let most = ranked.map(count).into_iter().max()?;
        ranked.into_iter().find(|&grade| count(grade) * MAX_PREVIEWS_PER_FRAME >= most).map(FormatSelection)
    }
}

impl FormatSelection {
    pub const BEST: Self = Self(FormatFidelity::Raw);

    pub fn takes(self, grade: FormatFidelity) -> bool {
        if self.0 == FormatFidelity::Video { grade == FormatFidelity::Video } else { grade >= self.0 }
    }
}

/// Splits `files` into frames and others: logs, and the previews of frames in a better format.
pub fn split_off_others(files: Vec<PathBuf>) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let grade = |file: &PathBuf| split_image_name(&file.to_string_lossy()).map(|(_, grade)| grade);
    let mut census = FormatCounts::default();
    files.iter().filter_map(grade).for_each(|grade| census.add(grade));
    let choice = census.choice();
    files
        .into_iter()
        .partition(|file| choice.zip(grade(file)).is_some_and(|(choice, grade)| choice.takes(grade)))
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
        |next: &str| next.len() > 2 && next.chars().all(char::is_alphabetic) && !names_calibration(next);
    names_calibration(first.trim_end_matches(|letter: char| letter.is_ascii_digit()))
        && !words.next().is_some_and(is_word)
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
            assert_eq!(split_off_others(paths(files)).0, paths(frames));
        }
    }
}
