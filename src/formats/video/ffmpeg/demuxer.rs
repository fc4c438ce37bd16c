//! Takes the packets of one video stream out of a container, and notices when some are missing.

use std::fs::File;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ffmpeg_next::error::EAGAIN;
use ffmpeg_next::format::context::{Input, StreamIo};
use ffmpeg_next::format::stream::Disposition;
use ffmpeg_next::{Dictionary, Error, Packet, Stream, ffi, format, media};

use super::log;

/// FFmpeg scores its recognition of a container out of 100. Up to here, it is only guessing.
const GUESSED: i32 = 24;
/// A whole file's packets end within this many frames of the length that its header states.
const SLACK_FRAMES: f64 = 1.5;
/// How often a device that has no frame yet is asked again.
const POLL: Duration = Duration::from_millis(2);

/// What comes next in a stream.
pub enum DemuxedItem {
    Packet(Packet),
    /// A packet that can't be trusted, or a stretch of the file that was passed over.
    Damage,
    /// With the cause, if it came too early.
    End(Option<anyhow::Error>),
}

pub struct Demuxer {
    input: Input,
    /// The video stream's number.
    index: usize,
    /// Its packets so far.
    packets: i64,
    /// The latest end of any stream's packets, in seconds.
    reached: f64,
    /// The packet that follows damage which has just been reported.
    held: Option<Packet>,
    /// Only a live input has this.
    gives_up: Option<Box<dyn Fn() -> bool>>,
    /// What ended a live input.
    pub failure: Option<Error>,
}

impl Demuxer {
    pub fn open(file: File) -> Result<Self> {
        let mut options = Dictionary::new();
        // With no protocol, a playlist can't lead to another file or to the network.
        options.set("protocol_whitelist", "none");
        let input = format::input_from_stream(StreamIo::from_read_seek(file)?, None, Some(options))
            .context("the video is damaged, cut short or of a kind that FFmpeg can't open")?;
        ensure!(input.probe_score() > GUESSED, "FFmpeg does not recognise the video's container");
        Self::of(input, None)
    }

    /// For a live input, which is waited for until `gives_up`.
    pub fn live(input: Input, gives_up: Box<dyn Fn() -> bool>) -> Result<Self> {
        Self::of(input, Some(gives_up))
    }

    fn of(input: Input, gives_up: Option<Box<dyn Fn() -> bool>>) -> Result<Self> {
        let is_video = |stream: &Stream| {
            stream.parameters().medium() == media::Type::Video
                && !stream.disposition().contains(Disposition::ATTACHED_PIC)
        };
        let index = input.streams().find(is_video).context("the file holds no video")?.index();
        Ok(Self { input, index, packets: 0, reached: 0.0, held: None, gives_up, failure: None })
    }

    pub fn stream(&self) -> Result<Stream<'_>> {
        self.input.stream(self.index).context("the video stream has gone")
    }

    /// False for a bare stream or a run of pictures, whose timestamps FFmpeg makes up.
    pub fn has_timestamps(&self) -> bool {
        // SAFETY: an open input has a format, which is a static of FFmpeg's.
        let flags = unsafe { (*self.input.format().as_ptr()).flags };
        flags & ffi::AVFMT_NOTIMESTAMPS == 0 && !self.input.format().name().ends_with("_pipe")
    }

    /// About how many frames the header promises.
    pub fn expected_frames(&self) -> Option<u64> {
        let frames = self.stated_seconds()? * f64::from(self.stream().ok()?.avg_frame_rate());
        (frames >= 0.5).then(|| frames.round() as u64)
    }

    pub fn next_piece(&mut self) -> DemuxedItem {
        if let Some(packet) = self.held.take() {
            return DemuxedItem::Packet(packet);
        }
        let mut has_skipped = false;
        loop {
            let mut packet = Packet::empty();
            // SAFETY: the address is only compared.
            let context = unsafe { self.input.as_ptr() }.cast();
            let (result, complained) = log::watching(context, || packet.read(&mut self.input));
            has_skipped |= complained;
            let gives_up = self.gives_up.as_ref().map(|gives_up| gives_up());
            match if gives_up == Some(true) { Err(Error::Exit) } else { result } {
                Ok(()) => self.count(&packet),
                Err(Error::Other { errno: EAGAIN }) if gives_up.is_some() => thread::sleep(POLL),
                // No frame is lost where a live input breaks off.
                Err(error) if gives_up.is_some() => {
                    self.failure = Some(error);
                    return DemuxedItem::End(None);
                }
                Err(Error::Eof) if has_skipped || self.is_short() => {
                    return DemuxedItem::End(Some(anyhow!("truncated: the video breaks off")));
                }
                Err(Error::Eof) => return DemuxedItem::End(None),
                Err(error) => {
                    return DemuxedItem::End(Some(anyhow!("can't read the rest of the video: {error}")));
                }
            }
            // An empty packet stands for a dropped frame, and would tell the decoder to finish.
            if packet.stream() != self.index || packet.size() == 0 {
                continue;
            }
            if packet.is_corrupt() {
                return DemuxedItem::Damage;
            }
            if has_skipped {
                self.held = Some(packet);
                return DemuxedItem::Damage;
            }
            return DemuxedItem::Packet(packet);
        }
    }

    fn count(&mut self, packet: &Packet) {
        self.packets += i64::from(packet.stream() == self.index);
        if let Some((stream, start)) = self.input.stream(packet.stream()).zip(packet.pts().or(packet.dts())) {
            let end = start.saturating_add(packet.duration());
            self.reached = self.reached.max(end as f64 * f64::from(stream.time_base()));
        }
    }

    /// Whether the packets so far fall short of what the header promises.
    fn is_short(&self) -> bool {
        let (Ok(stream), Some(stated)) = (self.stream(), self.stated_seconds()) else { return false };
        let has_every_frame = (1..=self.packets).contains(&stream.frames());
        !has_every_frame && (stated - self.reached) * f64::from(stream.avg_frame_rate()) > SLACK_FRAMES
    }

    /// The length in the header. For other containers than these, FFmpeg's figure may be an estimate.
    fn stated_seconds(&self) -> Option<f64> {
        let stream = self.stream().ok()?;
        let seconds = match self.input.format().name().split(',').next()? {
            // FFmpeg shortens the duration of a truncated AVI, but leaves its count of ticks.
            "avi" => stream.frames() as f64 * f64::from(stream.time_base()),
            "mov" | "matroska" => self.input.duration() as f64 / f64::from(ffi::AV_TIME_BASE),
            _ => return None,
        };
        (seconds > 0.0).then_some(seconds)
    }
}
