//! What images made from a frame are called: after its file, and never twice the same.

use std::collections::HashSet;
use std::path::{Path, is_separator};

use crate::formats::split_image_name;

/// The names of an input's files.
pub struct Names {
    stems: Vec<String>,
    /// In lower case, since some file systems don't tell the cases apart.
    taken: HashSet<String>,
}

impl Names {
    /// Names the `files`, which are relative to the input. Of two that clash, the later gets a number.
    pub fn new<'a>(files: impl Iterator<Item = &'a Path>) -> Self {
        let mut names = Self { stems: Vec::new(), taken: HashSet::new() };
        for file in files {
            let text = file.to_string_lossy();
            let stem = match split_image_name(&text) {
                Some((stem, _)) => stem.into(),
                None => file.with_extension("").to_string_lossy().into_owned(),
            };
            let stem = names.unused(&stem.replace(is_separator, "_"));
            names.taken.insert(stem.to_lowercase());
            names.stems.push(stem);
        }
        names
    }

    /// The name of a file's only frame, or of the frame at `position` among several.
    pub fn of(&self, file: usize, position: Option<u64>) -> String {
        let stem = &self.stems[file];
        match position {
            None => stem.clone(),
            // Distinct stems give distinct names here, so only a file's own name can clash.
            Some(position) => self.unused(&format!("{stem}_{position:06}")),
        }
    }

    fn unused(&self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        let mut copy = 1;
        while self.taken.contains(&name.to_lowercase()) {
            copy += 1;
            name = format!("{wanted}-{copy}");
        }
        name
    }
}
