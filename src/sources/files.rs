//! A fixed list of files: which ones an input names, and the feed of their frames.

use std::collections::VecDeque;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use crossbeam_channel::Receiver;
use jiff::Timestamp;
use rayon::prelude::*;

use super::address::{is_stream, redact};
use super::bookmark::{Bookmark, FeedPosition};
use super::config::Config;
use super::copies::partition_copies;
use super::digest::InputDigest;
use super::feed::{Feed, FeedFrame, FeedPoll};
use super::labeller::{FrameLabeller, InputFile, OutputStems};
use super::order::sort_by_time;
use super::readers::{ReaderMessage, ReaderPool};
use super::selection::{
    canonical_path, is_calibration, is_folder, is_glob, is_hidden, natural_order, partition_frames,
};
use super::timestamps::times_in_names;
use crate::core::buffer::BufferPool;
use crate::core::frame::Shape;
use crate::formats::{FORMATS, ImageFile};

/// The image files of one input, in the order that they were taken. There is at least one.
#[derive(Clone, Debug)]
pub struct InputFiles {
    /// The folder that every path starts with.
    root: PathBuf,
    /// The input's canonical path and when its folder was made, by which a bookmark tells it from a copy.
    identity: String,
    paths: Arc<[PathBuf]>,
    config: Config,
}

impl InputFiles {
    /// Lists a folder, a glob or one file, to be read as `config` says. A path that exists is never a glob.
    pub fn list(input: &Path, config: &Config) -> Result<Self> {
        if let Some(url) = input.to_str().filter(|input| is_stream(input)) {
            bail!("{} is a stream, which has no end; follow it with `skysift daemon`", redact(url));
        }
        let (root, mut files) = match fs::metadata(input) {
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
        sort_by_time(root, &mut files, config);
        let (files, copies) = partition_copies(root, files, config);
        if let Some(first) = copies.first() {
            tracing::info!("skipping copies of other frames, of which {} is the first", first.display());
        }
        let mut files = Self::new(input, root, &files, config);
        if config.lights_only && !files.has_lights() {
            tracing::warn!("{} holds only darks, flats or biases; reading them", input.display());
            files.config.lights_only = false;
        }
        Ok(files)
    }

    /// Takes the given files of a folder, which must be in order already.
    pub fn within(folder: &Path, names: &[impl AsRef<Path>], config: &Config) -> Self {
        Self::new(folder, folder, names, config)
    }

    fn new(input: &Path, root: &Path, files: &[impl AsRef<Path>], config: &Config) -> Self {
        Self {
            root: root.into(),
            identity: identity(input, root),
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

    /// Whether the files up to `bookmark` are still those that were read, or copies of them.
    pub fn can_resume(&self, bookmark: &Bookmark) -> bool {
        let Some(FeedPosition::Files { input, number, digest, .. }) = bookmark.position() else {
            return bookmark.frames() == 0;
        };
        let Some(now) = self.digest_through(*number) else { return false };
        if *input == self.identity { now == *digest } else { now.has_content_of(*digest) }
    }

    /// The frames after `bookmark`, of which [`Self::can_resume`] must hold, decoded ahead by up to `threads`
    /// threads into buffers from `pool`.
    ///
    /// Each thread holds one frame, or three of a multi-frame file. Dropping the feed stops them.
    pub fn feed(&self, pool: BufferPool, threads: usize, bookmark: &Bookmark) -> impl Feed + Send + use<> {
        FileListFeed::start(self.clone(), &pool, threads, bookmark)
    }

    /// Every frame in order, decoded as for [`Self::feed`].
    pub fn read(&self, pool: BufferPool, threads: usize) -> impl Iterator<Item = FeedFrame> + use<> {
        let mut feed = FileListFeed::start(self.clone(), &pool, threads, &Bookmark::default());
        std::iter::from_fn(move || feed.next_frame())
    }

    /// The digest of the files up to and with the one at `last`, if there are so many.
    fn digest_through(&self, last: usize) -> Option<InputDigest> {
        let digests: Vec<_> =
            self.paths.get(..=last)?.par_iter().map(|path| InputDigest::of_file(path)).collect();
        Some(digests.into_iter().fold(InputDigest::default(), InputDigest::then))
    }

    fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.root).unwrap_or(path)
    }
}

/// The values of every frame in a file, a folder or a glob, one frame at a time, darks and flats included.
pub fn read_all(
    input: &Path,
    config: &Config,
) -> Result<impl Iterator<Item = Result<(Shape, Vec<f32>)>> + use<>> {
    // The times are not used, so no warning about them is wanted.
    let config = Config { lights_only: false, time_in_name: false, time_keyword: None, ..config.clone() };
    let frames = InputFiles::list(input, &config)?.read(BufferPool::on_heap(), 1);
    Ok(frames.map(|FeedFrame { origin, image, .. }| {
        let image = image.with_context(|| format!("can't read {}", origin.source))?;
        Ok((image.shape, image.values()?))
    }))
}

fn identity(input: &Path, root: &Path) -> String {
    let created = canonical_path(root).metadata().and_then(|status| status.created()).ok();
    let created = created.and_then(|time| Timestamp::try_from(time).ok()).unwrap_or_default();
    format!("{} {created}", canonical_path(input).display())
}

/// The visible images among the `files` of `input`, in natural order.
fn images_among(input: &Path, mut files: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    files.retain(|file| !is_hidden(file));
    files.sort_by(|a, b| natural_order(a, b));
    let (images, others) = partition_frames(files);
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

/// The feed of the frames of [`InputFiles`].
struct FileListFeed {
    files: InputFiles,
    names: OutputStems,
    name_times: Vec<Option<Timestamp>>,
    readers: ReaderPool,
    labeller: FrameLabeller,
    /// The index of the file that the next frame is in.
    current: usize,
    /// The index of the first file that the readers have not been given.
    unsubmitted: usize,
    /// Of so many files, from the first on. The readers send that of each later one.
    digested: usize,
    digest: InputDigest,
    file_digests: VecDeque<Receiver<InputDigest>>,
}

impl FileListFeed {
    fn start(files: InputFiles, pool: &BufferPool, threads: usize, bookmark: &Bookmark) -> Self {
        let InputFiles { paths, config, .. } = &files;
        let (read, digest, progress) = match bookmark.position() {
            Some(FeedPosition::Files { input, number, digest, progress }) => {
                let of_copy = (*input != files.identity).then(|| files.digest_through(*number));
                (number + 1, of_copy.flatten().unwrap_or(*digest), progress.clone())
            }
            _ => Default::default(),
        };
        let (mut readers, mut current) = (ReaderPool::start(config, pool, threads.min(paths.len())), read);
        if let Some(position) = progress.next {
            current -= 1;
            paths.get(current).into_iter().for_each(|path| readers.submit(path.clone(), position));
        }
        let mut feed = Self {
            names: OutputStems::new(paths.iter().map(|path| files.relative(path))),
            name_times: times_in_names(paths, config),
            labeller: FrameLabeller::new(config, bookmark.frames(), progress.timestamper),
            files,
            readers,
            current,
            unsubmitted: read,
            digest,
            file_digests: VecDeque::new(),
            digested: read,
        };
        feed.fill_readers();
        feed
    }

    fn next_frame(&mut self) -> Option<FeedFrame> {
        loop {
            let number = self.current;
            if self.digested == number {
                let next = self.file_digests.pop_front()?.recv().unwrap_or_default();
                (self.digested, self.digest) = (number + 1, self.digest.then(next));
            }
            let file = self.files.relative(self.files.paths.get(number)?);
            let entry = || InputFile { file: file.into(), name_time: self.name_times[number] };
            match self.readers.receive(None)? {
                ReaderMessage::Frame(frame, position) => {
                    let name = self.names.frame_name(number, position);
                    let (origin, progress) = self.labeller.label(&entry(), name, frame.metadata, position);
                    let (input, digest) = (self.files.identity.clone(), self.digest);
                    let position = FeedPosition::Files { input, number, digest, progress };
                    let bookmark = Bookmark::new(self.labeller.frames(), position);
                    return Some(FeedFrame { origin, image: frame.image.map(Arc::new), bookmark });
                }
                ReaderMessage::Skipped => self.labeller.skip(&entry()),
                ReaderMessage::EndOfFile => {
                    self.current += 1;
                    self.fill_readers();
                }
            }
        }
    }

    fn fill_readers(&mut self) {
        while let Some(path) = self.files.paths.get(self.unsubmitted).filter(|_| self.readers.has_room()) {
            self.file_digests.push_back(self.readers.submit_for_digest(path.clone()));
            self.unsubmitted += 1;
        }
    }
}

impl Feed for FileListFeed {
    fn next(&mut self, _: Duration) -> Result<FeedPoll> {
        Ok(self.next_frame().map_or(FeedPoll::End, FeedPoll::Frame))
    }
}
