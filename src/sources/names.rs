//! What images made from a frame are called: after its file, and never twice the same.

use std::collections::HashSet;
use std::path::{Path, is_separator};

use crate::formats::split_image_name;

/// The names of an input's files.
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
            let stem = unused(&stem(file), |name| names.taken.contains(name));
            names.taken.insert(stem.to_lowercase());
            names.stems.push(stem);
        }
        names
    }

    /// The name of a file's only frame, or of the frame at `position` among several.
    pub fn of(&self, file: usize, position: Option<u64>) -> String {
        of_frame(&self.stems[file], position, |name| self.taken.contains(name))
    }
}

/// What a file, which is relative to the input, would like to be called.
pub fn stem(file: &Path) -> String {
    match split_image_name(&file.to_string_lossy()) {
        Some((stem, _)) => stem.replace(is_separator, "_"),
        None => file.with_extension("").to_string_lossy().replace(is_separator, "_"),
    }
}

/// The name of a frame of the file that is called `stem`, at `position` if that has several.
pub fn of_frame(stem: &str, position: Option<u64>, is_taken: impl Fn(&str) -> bool) -> String {
    // Distinct stems give distinct names here, so only a file's own name can clash.
    position.map_or_else(|| stem.into(), |position| unused(&format!("{stem}_{position:06}"), is_taken))
}

/// The stem of the file that would have a frame called `name`.
pub fn file_of_frame(name: &str) -> Option<&str> {
    let (stem, position) = name.rsplit_once('_')?;
    (position.len() >= 6 && position.bytes().all(|byte| byte.is_ascii_digit())).then_some(stem)
}

/// `wanted`, with a number if need be. `is_taken` is asked about names in lower case.
pub fn unused(wanted: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut name = wanted.to_owned();
    let mut copy = 1;
    while is_taken(&name.to_lowercase()) {
        copy += 1;
        name = format!("{wanted}-{copy}");
    }
    name
}
