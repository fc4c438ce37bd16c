//! Decodes one version of a watched file, on a thread of its own.
//!
//! This is also the trial of whether the file is complete, so that a sound file is decoded once. A frame counts
//! only if the file is unchanged after it has been read.

use std::fs::File;
use std::path::PathBuf;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, TryRecvError};

use super::completion::{SettledFile, trailing_zeros};
use super::version::FileVersion;
use crate::formats::{DecodedFrame, ImageFile};
use crate::sources::copies::FrameFingerprint;
use crate::sources::readers::InputDecoder;

/// What a reading gives: frames, and then one of the others.
pub enum ReadingMessage {
    Frame(Box<WatchedFrame>),
    /// There are no more frames.
    End,
    /// It is a dark, a flat or a bias.
    Calibration,
    /// The end of the file is missing, and may yet come.
    Incomplete,
    /// The file has changed, or the reading has used up its bytes, at this time. Another must give the rest.
    Interrupted(Instant),
}

/// A frame of a watched file.
pub struct WatchedFrame {
    pub frame: DecodedFrame,
    /// Its position, if its file has several.
    pub position: Option<u64>,
    pub fingerprint: Option<FrameFingerprint>,
    /// The zero bytes that end it, as they do in a file that was given its full length at the start.
    pub trailing_zeros: usize,
}

/// How far a reading goes ahead of whoever takes its frames.
#[derive(Clone, Copy)]
pub enum ReadAhead {
    OneFrame,
    /// The first frame and as many more as start within these bytes, without waiting. Then it stops.
    Bytes(u64),
}

/// A reading that is under way. Dropping it stops its thread.
pub struct FileReading {
    pub file: SettledFile,
    pub started: Instant,
    /// For waiting on. Take messages with [`Self::next`].
    pub messages: Receiver<ReadingMessage>,
    peeked: Option<ReadingMessage>,
}

impl FileReading {
    /// Reads the file at `path` from its frame at the position `first`.
    pub fn start(
        decoder: &InputDecoder,
        path: PathBuf,
        file: SettledFile,
        first: u64,
        ahead: ReadAhead,
    ) -> Result<Self> {
        let (sender, messages) = match ahead {
            // A single frame and the end fit, so that its thread need not wait.
            ReadAhead::OneFrame => crossbeam_channel::bounded(2),
            ReadAhead::Bytes(_) => crossbeam_channel::unbounded(),
        };
        let (reader, span) =
            (VersionReader { decoder: decoder.clone(), path, file, ahead, sender }, tracing::Span::current());
        let work = move || span.in_scope(|| reader.read(first).map(|last| reader.sender.send(last).is_ok()));
        thread::Builder::new().name("reader".into()).spawn(work).context("can't start a thread")?;
        Ok(Self { file, started: Instant::now(), messages, peeked: None })
    }

    /// The next message, if it has come.
    pub fn peek(&mut self) -> Result<Option<&ReadingMessage>> {
        if self.peeked.is_none() {
            self.peeked = match self.messages.try_recv() {
                Err(TryRecvError::Empty) => None,
                received => Some(received.context("a reader's thread crashed")?),
            };
        }
        Ok(self.peeked.as_ref())
    }

    pub fn next(&mut self) -> Result<Option<ReadingMessage>> {
        self.peek()?;
        Ok(self.peeked.take())
    }
}

/// The state of a reading's thread. Its methods give `None` once nobody listens.
struct VersionReader {
    decoder: InputDecoder,
    path: PathBuf,
    file: SettledFile,
    ahead: ReadAhead,
    sender: Sender<ReadingMessage>,
}

impl VersionReader {
    /// Sends the frames, and returns the last message.
    fn read(&self, first: u64) -> Option<ReadingMessage> {
        // Through this, a file that is deleted or replaced meanwhile is seen to be unchanged.
        let handle = self.path.is_file().then(|| File::open(&self.path).ok()).flatten();
        let opened = self.decoder.open(&self.path);
        if FileVersion::at(&self.path) != self.file.version {
            return Some(ReadingMessage::Interrupted(Instant::now()));
        }
        let mut file = match opened {
            Ok(Some(file)) => file,
            Ok(None) => return Some(ReadingMessage::Calibration),
            Err(_) if !self.file.is_final => return Some(ReadingMessage::Incomplete),
            Err(cause) => {
                self.send(DecodedFrame::unreadable(cause), None, false)?;
                return Some(ReadingMessage::End);
            }
        };
        if !self.file.is_final
            && file.whole_frames().zip(file.frames()).is_some_and(|(whole, all)| whole < all)
        {
            return Some(ReadingMessage::Incomplete);
        }
        let is_unchanged = || {
            handle
                .as_ref()
                .is_none_or(|file| FileVersion::of(file.metadata().ok().as_ref()) == self.file.version)
        };
        self.send_frames(file, first, is_unchanged)
    }

    fn send_frames(
        &self,
        file: ImageFile,
        first: u64,
        is_unchanged: impl Fn() -> bool,
    ) -> Option<ReadingMessage> {
        let (count, may_be_unfilled) = (file.frames(), matches!(file.format(), "FITS" | "TIFF" | "SER"));
        let mut frames = self.decoder.frames(file, first).peekable();
        let mut bytes = 0;
        while let Some((frame, position)) = frames.next() {
            // Damage within a video is there to stay.
            let is_cut = frame.image.is_err() && !self.file.is_final && frames.peek().is_none();
            if !is_unchanged() {
                return Some(ReadingMessage::Interrupted(Instant::now()));
            } else if is_cut {
                return Some(ReadingMessage::Incomplete);
            }
            bytes += frame.image.as_ref().map_or(1, |image| image.bytes.len() as u64);
            self.send(frame, position, may_be_unfilled)?;
            let has_more = position.is_some_and(|position| Some(position + 1) != count);
            if has_more && matches!(self.ahead, ReadAhead::Bytes(limit) if bytes >= limit) {
                return Some(ReadingMessage::Interrupted(Instant::now()));
            }
        }
        Some(ReadingMessage::End)
    }

    fn send(&self, frame: DecodedFrame, position: Option<u64>, may_be_unfilled: bool) -> Option<()> {
        let fingerprint = FrameFingerprint::of(&frame, self.file.version.file_key(&self.path));
        let image = frame.image.as_ref().ok().filter(|_| may_be_unfilled);
        let trailing_zeros = image.map_or(0, |image| trailing_zeros(&image.bytes));
        let frame = WatchedFrame { frame, position, fingerprint, trailing_zeros };
        self.sender.send(ReadingMessage::Frame(Box::new(frame))).ok()
    }
}
