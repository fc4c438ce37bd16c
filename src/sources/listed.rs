//! The feed of a fixed list of files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::bookmark::{FeedPosition, FileProgress};
use super::files::natural_order;
use super::label::{FrameLabeller, InputFile};
use super::name_time::times_in_names;
use super::names::OutputStems;
use super::readers::{ReaderMessage, ReaderPool};
use super::{Bookmark, Feed, FeedFrame, FeedPoll, InputFiles};
use crate::core::buffer::BufferPool;
use crate::core::frame::InputFrame;

/// The frames of [`InputFiles`].
pub struct FileListFeed {
    files: InputFiles,
    names: OutputStems,
    name_times: Vec<Option<Timestamp>>,
    readers: ReaderPool,
    labeller: FrameLabeller,
    /// The number of the file that the next frame is in, and of the first that the readers don't have.
    current: usize,
    undealt: usize,
}

impl FileListFeed {
    pub fn start(files: InputFiles, pool: &BufferPool, threads: usize, bookmark: &Bookmark) -> Self {
        let InputFiles { paths, config, .. } = &files;
        let (current, progress) = resume(&files, bookmark).unwrap_or_default();
        let mut readers = ReaderPool::start(config, pool, threads.min(paths.len()));
        let mut undealt = current;
        if let Some(position) = progress.next {
            readers.deal(paths[current].clone(), position);
            undealt += 1;
        }
        let mut listed = Self {
            names: OutputStems::new(paths.iter().map(|path| files.relative(path))),
            name_times: if config.time_in_name { times_in_names(paths) } else { Vec::new() },
            labeller: FrameLabeller::new(config, bookmark.frames(), progress.clock),
            files,
            readers,
            current,
            undealt,
        };
        listed.deal();
        listed
    }

    /// The next frame, and the place after it.
    pub fn next_input(&mut self) -> Option<(InputFrame, Bookmark)> {
        loop {
            let number = self.current;
            let file = self.files.relative(self.files.paths.get(number)?);
            let entry =
                || InputFile { file: file.into(), name_time: self.name_times.get(number).copied().flatten() };
            match self.readers.receive(None)? {
                ReaderMessage::Frame(frame, position) => {
                    let name = self.names.of(number, position);
                    let (origin, progress) = self.labeller.label(&entry(), name, frame.metadata, position);
                    let (input, file) = (self.files.identity.clone(), origin.source.clone());
                    let bookmark = Bookmark::new(
                        self.labeller.frames(),
                        FeedPosition::Files { input, number, file, progress },
                    );
                    return Some((InputFrame { origin, image: frame.image }, bookmark));
                }
                ReaderMessage::Skipped => self.labeller.skip(&entry()),
                ReaderMessage::EndOfFile => {
                    self.current += 1;
                    self.deal();
                }
            }
        }
    }

    fn deal(&mut self) {
        while let Some(path) = self.files.paths.get(self.undealt).filter(|_| self.readers.has_room()) {
            self.readers.deal(path.clone(), 0);
            self.undealt += 1;
        }
    }
}

impl Feed for FileListFeed {
    fn next(&mut self, _: Duration) -> Result<FeedPoll> {
        Ok(self.next_input().map_or(FeedPoll::End, |(InputFrame { origin, image }, bookmark)| {
            FeedPoll::Frame(FeedFrame { origin, image: image.map(Arc::new), bookmark })
        }))
    }
}

/// The number of the file to carry on with, and how far into it. Files may have come and gone meanwhile.
fn resume(files: &InputFiles, bookmark: &Bookmark) -> Option<(usize, FileProgress)> {
    let FeedPosition::Files { input, number, file, progress } = bookmark.place()? else { return None };
    if *input != files.identity {
        return None;
    }
    let is_it = |number: usize| {
        files.paths.get(number).is_some_and(|path| files.relative(path).to_string_lossy() == **file)
    };
    let is_before = |path: &PathBuf| natural_order(files.relative(path), Path::new(file)).is_lt();
    let number = if is_it(*number) { *number } else { files.paths.partition_point(is_before) };
    let next = progress.next.filter(|_| is_it(number));
    let is_finished = is_it(number) && next.is_none();
    Some((number + usize::from(is_finished), FileProgress { next, clock: progress.clock.clone() }))
}
