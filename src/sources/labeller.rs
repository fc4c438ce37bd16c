//! Gives decoded frames their numbers, times and names.
//!
//! Images made from a frame are named after its file, and no two get the same name.

use std::collections::HashSet;
use std::path::{Path, PathBuf, is_separator};

use jiff::Timestamp;

use super::bookmark::FileProgress;
use super::config::Config;
use super::timestamps::{Timestamper, TimestamperState};
use crate::core::frame::FrameOrigin;
use crate::formats::time::ExposureTiming;
use crate::formats::{FrameMetadata, split_image_name};

/// A file of the input, with the time that its name gives.
#[derive(Clone, Debug)]
pub struct InputFile {
    /// Relative to the input.
    pub file: PathBuf,
    /// The time in its name, if the names are plausible times.
    pub name_time: Option<Timestamp>,
}

/// Labels the frames of one input, which it must be shown in order.
pub struct FrameLabeller {
    timestamper: Timestamper,
    row_time: f64,
    has_skipped: bool,
    frames: u64,
}

impl FrameLabeller {
    /// Starts after `frames` frames.
    pub fn new(config: &Config, frames: u64, timestamper: TimestamperState) -> Self {
        Self {
            timestamper: Timestamper::new(config, timestamper),
            row_time: config.row_time,
            has_skipped: false,
            frames,
        }
    }

    /// The number of frames so far.
    pub fn frames(&self) -> u64 {
        self.frames
    }

    /// Labels the next frame, which is at `position` if its file has several.
    pub fn label(
        &mut self,
        input: &InputFile,
        name: String,
        metadata: FrameMetadata,
        position: Option<u64>,
    ) -> (FrameOrigin, FileProgress) {
        let frame_time = self.timestamper.next_time(&metadata.timing, input.name_time, position);
        let origin = FrameOrigin {
            index: self.frames,
            source: input.file.to_string_lossy().into_owned(),
            name,
            time: frame_time.time,
            exposure: frame_time.exposure,
            elapsed: frame_time.elapsed,
            row_time: self.row_time,
            star_delay: metadata.star_delay,
            cards: metadata.cards,
            wcs: metadata.wcs,
            ..FrameOrigin::default()
        };
        self.frames += 1;
        let next = position.map(|position| position + 1);
        (origin, FileProgress { next, timestamper: self.timestamper.state().clone() })
    }

    /// Prepares for later frames of a file whose first frame, with this timing, was labelled earlier.
    pub fn return_to_file(&mut self, first: &ExposureTiming, name_time: Option<Timestamp>) {
        self.timestamper.return_to_file(first, name_time);
    }

    /// Logs the first dark, flat or bias that is skipped.
    pub fn skip(&mut self, input: &InputFile) {
        if !std::mem::replace(&mut self.has_skipped, true) {
            let first = input.file.display();
            tracing::info!("skipping darks, flats and biases, of which {first} is the first");
        }
    }
}

/// The output names of a fixed list of files, without extensions.
pub struct OutputStems {
    stems: Vec<String>,
    /// In lower case, since some file systems don't tell the cases apart.
    taken: HashSet<String>,
}

impl OutputStems {
    /// Names the `files`, which are relative to the input. Of two that clash, the later gets a number.
    pub fn new<'a>(files: impl Iterator<Item = &'a Path>) -> Self {
        let mut names = Self { stems: Vec::new(), taken: HashSet::new() };
        for file in files {
            let stem = unused_name(&output_stem(file), |name| names.taken.contains(name));
            names.taken.insert(stem.to_lowercase());
            names.stems.push(stem);
        }
        names
    }

    /// The name of a file's only frame, or of the frame at `position` among several.
    pub fn frame_name(&self, file: usize, position: Option<u64>) -> String {
        frame_name(&self.stems[file], position, |name| self.taken.contains(name))
    }
}

/// The output name of a file, which is relative to the input, before clashes are resolved.
pub fn output_stem(file: &Path) -> String {
    match split_image_name(&file.to_string_lossy()) {
        Some((stem, _)) => stem.replace(is_separator, "_"),
        None => file.with_extension("").to_string_lossy().replace(is_separator, "_"),
    }
}

/// The name of a frame of the file that is called `stem`, at `position` if that has several.
pub fn frame_name(stem: &str, position: Option<u64>, is_taken: impl Fn(&str) -> bool) -> String {
    // Distinct stems give distinct names here, so only a file's own name can clash.
    position.map_or_else(|| stem.into(), |position| unused_name(&format!("{stem}_{position:06}"), is_taken))
}

/// The stem of the file that would have a frame called `name`.
pub fn stem_of_frame_name(name: &str) -> Option<&str> {
    let (stem, position) = name.rsplit_once('_')?;
    (position.len() >= 6 && position.bytes().all(|byte| byte.is_ascii_digit())).then_some(stem)
}

/// `wanted`, with a number if need be. `is_taken` is asked about names in lower case.
pub fn unused_name(wanted: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut name = wanted.to_owned();
    let mut copy = 1;
    while is_taken(&name.to_lowercase()) {
        copy += 1;
        name = format!("{wanted}-{copy}");
    }
    name
}
