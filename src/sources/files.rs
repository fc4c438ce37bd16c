//! Which files an input names, and in what order.

use std::cmp::Ordering;
use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::bookmark::resolve;
use super::listed::FileListFeed;
use super::selection::{is_calibration, split_off_others};
use super::{Bookmark, Config, Feed, is_stream, redact};
use crate::core::buffer::BufferPool;
use crate::core::frame::InputFrame;
use crate::formats::{FORMATS, ImageFile};

/// The image files of one input, in natural order. There is at least one.
#[derive(Clone, Debug)]
pub struct InputFiles {
    /// The folder that every path starts with.
    root: PathBuf,
    /// Of the input, for bookmarks.
    pub(super) identity: String,
    pub(super) paths: Arc<[PathBuf]>,
    pub(super) config: Config,
}

impl InputFiles {
    /// Lists a folder, a glob or one file, to be read as `config` says. A path that exists is never a glob.
    pub fn list(input: &Path, config: &Config) -> Result<Self> {
        if let Some(url) = input.to_str().filter(|input| is_stream(input)) {
            bail!("{} is a stream, which has no end; follow it with `skysift daemon`", redact(url));
        }
        let (root, files) = match fs::metadata(input) {
            Ok(status) if status.is_dir() => {
                let names = list_folder(input).with_context(|| format!("can't list {}", input.display()))?;
                (input, images_among(input, names)?)
            }
            Ok(_) => {
                (input.parent().unwrap_or(input), input.file_name().into_iter().map(PathBuf::from).collect())
            }
            Err(_) if is_glob(input) => {
                let (root, matches) =
                    expand_glob(input).with_context(|| format!("can't expand {}", input.display()))?;
                if matches.is_empty() {
                    bail!("no file matches {}", input.display());
                }
                (root, images_among(input, matches)?)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("the input {} does not exist", input.display())
            }
            Err(error) => return Err(error).with_context(|| format!("can't read {}", input.display())),
        };
        let mut files = Self::new(input, root, &files, config);
        if config.lights_only && !files.has_lights() {
            tracing::warn!("{} holds only darks, flats or biases; reading them", input.display());
            files.config.lights_only = false;
        }
        Ok(files)
    }

    /// Some of the files in a folder, which are in order already.
    pub fn within(folder: &Path, names: &[impl AsRef<Path>], config: &Config) -> Self {
        Self::new(folder, folder, names, config)
    }

    fn new(input: &Path, root: &Path, files: &[impl AsRef<Path>], config: &Config) -> Self {
        Self {
            root: root.into(),
            identity: resolve(input).to_string_lossy().into(),
            paths: files.iter().map(|file| root.join(file)).collect(),
            config: config.clone(),
        }
    }

    /// The folder that they lie in; for a glob, the deepest that it spells out.
    pub fn folder(&self) -> &Path {
        if self.root.as_os_str().is_empty() { Path::new(".") } else { &self.root }
    }

    /// Whether any file is not a dark, a flat or a bias. It reads headers until it finds one.
    pub fn has_lights(&self) -> bool {
        let options = self.config.options();
        self.paths
            .iter()
            .any(|path| !ImageFile::open(path, &options).is_ok_and(|file| is_calibration(&file, path)))
    }

    /// About how many frames there are, if the headers tell.
    pub fn expected_frames(&self) -> Option<u64> {
        let options = self.config.options();
        let frames_in =
            |path: &PathBuf| ImageFile::open(path, &options).map_or(Some(1), |file| file.expected_frames());
        // Single frames come by the thousand, and opening them all would hold up the start.
        if self.paths.first().and_then(frames_in) == Some(1) {
            return Some(self.paths.len() as u64);
        }
        self.paths.iter().try_fold(0, |total: u64, path| Some(total.saturating_add(frames_in(path)?)))
    }

    /// The files, in order.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// The frames after `bookmark`, decoded ahead by up to `threads` threads into buffers from `pool`.
    ///
    /// Each thread holds two frames, or three of a multi-frame file. Dropping the feed stops them.
    pub fn feed(&self, pool: BufferPool, threads: usize, bookmark: &Bookmark) -> impl Feed + Send + use<> {
        FileListFeed::start(self.clone(), &pool, threads, bookmark)
    }

    /// Every frame in order, decoded as for [`Self::feed`].
    pub fn read(&self, pool: BufferPool, threads: usize) -> impl Iterator<Item = InputFrame> + Send + use<> {
        let mut listed = FileListFeed::start(self.clone(), &pool, threads, &Bookmark::default());
        std::iter::from_fn(move || Some(listed.next_input()?.0))
    }

    pub(super) fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.root).unwrap_or(path)
    }
}

/// `frame2` before `frame10`.
pub fn natural_order(a: &Path, b: &Path) -> Ordering {
    // It ignores spaces, so it needs a tie-break.
    natord::compare(&a.to_string_lossy(), &b.to_string_lossy()).then_with(|| a.cmp(b))
}

/// The visible images among the `files` of `input`, in order.
fn images_among(input: &Path, mut files: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    files.retain(|file| !is_hidden(file));
    files.sort_by(|a, b| natural_order(a, b));
    let (images, others) = split_off_others(files);
    let others = match &others[..] {
        [] => None,
        [only] => Some(only.display().to_string()),
        [first, rest @ ..] => Some(format!("{} and {} more", first.display(), rest.len())),
    };
    match (images.is_empty(), others) {
        (true, None) => bail!("no {FORMATS} files in {}", input.display()),
        (true, Some(others)) => bail!("no {FORMATS} files in {}, only {others}", input.display()),
        (false, Some(others)) => tracing::info!("skipping previews and what is not {FORMATS}: {others}"),
        (false, None) => {}
    }
    Ok(images)
}

/// The names of everything in `folder` but its subfolders.
fn list_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !is_folder(&entry) {
            names.push(entry.file_name().into());
        }
    }
    Ok(names)
}

/// The deepest folder of `pattern` that exists, taken literally, and the matching files relative to it.
fn expand_glob(pattern: &Path) -> Result<(&Path, Vec<PathBuf>)> {
    let root = pattern.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(""));
    // The glob crate respells paths with `.` in them; an absolute one comes back as it went in.
    let absolute = Path::new(".").join(root).canonicalize()?;
    let escaped = glob::Pattern::escape(absolute.to_str().context("the folder's name is not UTF-8")?);
    let full_pattern = Path::new(&escaped).join(pattern.strip_prefix(root)?);
    let mut files = Vec::new();
    for path in glob::glob(&full_pattern.to_string_lossy())? {
        let path = path?;
        if !path.is_dir() {
            files.push(path.strip_prefix(&absolute)?.into());
        }
    }
    Ok((root, files))
}

/// Whether it is a folder, or a link to one.
pub fn is_folder(entry: &fs::DirEntry) -> bool {
    // The listing itself gives the type of all but links, which saves a call per file.
    !entry.file_type().is_ok_and(|kind| kind.is_file()) && entry.path().is_dir()
}

pub(super) fn is_glob(path: &Path) -> bool {
    path.to_string_lossy().contains(['*', '?', '['])
}

/// Whether any part of it starts with a dot.
pub fn is_hidden(file: &Path) -> bool {
    file.components()
        .any(|part| matches!(part, Component::Normal(name) if name.as_encoded_bytes().starts_with(b".")))
}
