//! Which folders and files an input takes in, whether or not they exist yet.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};

use crate::formats::{FormatFidelity, split_image_name};
use crate::sources::bookmark::resolve;
use crate::sources::files::{is_glob, is_hidden};

#[derive(Clone)]
pub struct WatchScope {
    /// The folder that files are named from. It is absolute.
    pub root: PathBuf,
    /// The same for every spelling of the input.
    pub identity: String,
    glob: Option<GlobPattern>,
    /// With its links resolved.
    output: PathBuf,
}

#[derive(Clone)]
struct GlobPattern {
    files: Pattern,
    /// For the folders at each depth, down to the files or to a `**`.
    folders: Vec<Pattern>,
    is_deep: bool,
}

impl WatchScope {
    /// A folder with its subfolders, a glob, or one file. A path that exists is never a glob.
    pub fn new(input: &Path, output: &Path) -> Result<Self> {
        let input = path::absolute(input).with_context(|| format!("can't follow {}", input.display()))?;
        let existing = input.ancestors().find(|folder| folder.is_dir()).unwrap_or(&input);
        let is_literal = |path: &&Path| !path.is_file() && !path.strip_prefix(existing).is_ok_and(is_glob);
        let root = input.ancestors().find(is_literal).unwrap_or(existing);
        let rest = input.strip_prefix(root)?;
        let glob = match &*rest.to_string_lossy() {
            "" => None,
            name if input.is_file() => Some(GlobPattern::new(&Pattern::escape(name))?),
            pattern => {
                Some(GlobPattern::new(pattern).with_context(|| format!("can't expand {}", input.display()))?)
            }
        };
        let output = resolve(output);
        ensure!(
            resolve(root) != output,
            "the output folder is the watched folder, {}; choose another, which may lie inside it",
            root.display()
        );
        // The last part stays as it is, since it may be a link that leads to another folder each night.
        let place = root.parent().zip(root.file_name()).map(|(parent, name)| resolve(parent).join(name));
        let identity = place.unwrap_or_else(|| resolve(root)).to_string_lossy().into_owned();
        Ok(Self { root: root.into(), identity, glob, output })
    }

    /// The grade of `file`, if it is an image of the input. It is relative, and in a folder that belongs.
    pub fn grade(&self, file: &Path) -> Option<FormatFidelity> {
        let name = file.file_name()?.to_string_lossy();
        let (stem, grade) = split_image_name(&name)?;
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let matches = self.glob.as_ref().is_none_or(|glob| glob.files.matches_path_with(file, options));
        (matches && !is_passing(stem) && !is_hidden(file)).then_some(grade)
    }

    /// Whether a folder may hold files of the input. It is relative, and its parent belongs.
    pub fn may_enter(&self, folder: &Path) -> bool {
        let Some(name) = folder.file_name() else { return true };
        let matches = |glob: &GlobPattern| match glob.folders.get(folder.components().count() - 1) {
            Some(pattern) => pattern.matches_path(name.as_ref()),
            None => glob.is_deep,
        };
        !is_passing(&name.to_string_lossy()) && !is_hidden(folder) && self.glob.as_ref().is_none_or(matches)
    }

    /// Whether a folder holds results. Both paths have their links resolved.
    pub fn is_output(&self, folder: &Path, root: &Path) -> bool {
        // The input itself may lie in the output folder.
        folder.starts_with(&self.output) && !(root.starts_with(&self.output) && folder.starts_with(root))
    }
}

impl GlobPattern {
    fn new(pattern: &str) -> Result<Self> {
        let parts: Vec<&str> = pattern.split(path::is_separator).collect();
        let depth = parts.iter().position(|&part| part == "**");
        let folders = parts[..depth.unwrap_or(parts.len() - 1)].iter().map(|part| Pattern::new(part));
        Ok(Self {
            files: Pattern::new(pattern)?,
            folders: folders.collect::<Result<_, _>>()?,
            is_deep: depth.is_some(),
        })
    }
}

/// Whether a name is one that programs use until they rename what has it.
fn is_passing(name: &str) -> bool {
    let name = name.to_lowercase();
    ["~", "tmp"].iter().any(|start| name.starts_with(start))
        || [".tmp", ".temp", ".part", ".partial"].iter().any(|end| name.ends_with(end))
}
