//! Takes the packets of one video stream out of a container, and notices when some are missing.

use std::collections::VecDeque;
use std::ffi::CString;
use std::fs::File;
use std::time::Duration;
use std::{ptr, thread};

use anyhow::{Context, Result, anyhow, ensure};
use ffmpeg_next::error::EAGAIN;
use ffmpeg_next::format::context::{Input, StreamIo};
use ffmpeg_next::format::stream::Disposition;
use ffmpeg_next::util::interrupt;
use ffmpeg_next::{Dictionary, Error, Packet, Stream, ffi, format, media};

use super::library::with_error_flag;
use super::timestamps::RESTART_SECONDS;

/// FFmpeg scores its recognition of a container out of 100. Up to here, it is only guessing.
const MAX_GUESS_SCORE: i32 = 24;
/// A whole file's packets end within this many frames of the length that its header states.
const SLACK_FRAMES: f64 = 1.5;
/// Where two recordings are joined, FFmpeg flags a packet as corrupt up to this many before the join.
const PACKETS_BEFORE_JOIN: usize = 2;
/// How often a device that has no frame yet is asked again.
const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// Options for live inputs. One that doesn't know an option ignores it.
const LIVE_OPTIONS: &[(&str, &str)] = &[
    // Over UDP, one lost packet spoils every frame up to the next key frame.
    ("rtsp_flags", "prefer_tcp"),
    // With sound, FFmpeg would shift the timestamps to keep the two in step.
    ("allowed_media_types", "video"),
    ("fpsprobesize", "0"),
];

/// What comes next in a stream.
pub enum DemuxedItem {
    Packet(Packet),
    /// A packet that can't be trusted, or a stretch of the file that was skipped.
    Damage,
    /// With the cause, if it came too early.
    End(Option<anyhow::Error>),
}

pub struct Demuxer {
    input: Input,
    /// The video stream's number.
    index: usize,
    /// The number of its packets so far.
    packets: i64,
    /// The latest end of any stream's packets, in seconds.
    reached: f64,
    /// What has been read ahead.
    held: VecDeque<DemuxedItem>,
    /// Tells a live input when to stop waiting. A file has none.
    should_abort: Option<Box<dyn Fn() -> bool>>,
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
        ensure!(input.probe_score() > MAX_GUESS_SCORE, "FFmpeg does not recognise the video's container");
        Self::of(input, None)
    }

    /// Opens a live input, which is waited for until `should_abort` turns true.
    pub fn connect(
        device_kind: Option<&str>,
        name: &str,
        options: &[(String, String)],
        should_abort: impl Fn() -> bool + Clone + Send + 'static,
    ) -> Result<Self> {
        let mut dictionary = Dictionary::new();
        let chosen = options.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        for (key, value) in LIVE_OPTIONS.iter().copied().chain(chosen) {
            ensure!(!key.contains('\0') && !value.contains('\0'), "an option holds a null character");
            dictionary.set(key, value);
        }
        let input = open_input(device_kind, name, dictionary, should_abort.clone())?;
        Self::of(input, Some(Box::new(should_abort)))
    }

    fn of(input: Input, should_abort: Option<Box<dyn Fn() -> bool>>) -> Result<Self> {
        let is_video = |stream: &Stream| {
            stream.parameters().medium() == media::Type::Video
                && !stream.disposition().contains(Disposition::ATTACHED_PIC)
        };
        let index = input.streams().find(is_video).context("the file holds no video")?.index();
        Ok(Self {
            input,
            index,
            packets: 0,
            reached: 0.0,
            held: VecDeque::new(),
            should_abort,
            failure: None,
        })
    }

    pub fn stream(&self) -> Result<Stream<'_>> {
        self.input.stream(self.index).context("the video stream has gone")
    }

    pub fn is_live(&self) -> bool {
        self.should_abort.is_some()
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

    pub fn next_item(&mut self) -> DemuxedItem {
        match self.held.pop_front().unwrap_or_else(|| self.read_item()) {
            DemuxedItem::Packet(packet) if packet.is_corrupt() && !self.restarts_after(&packet) => {
                DemuxedItem::Damage
            }
            item => item,
        }
    }

    /// Whether the timestamps restart just after this packet.
    fn restarts_after(&mut self, packet: &Packet) -> bool {
        while self.held.len() < PACKETS_BEFORE_JOIN && !matches!(self.held.back(), Some(DemuxedItem::End(_)))
        {
            // The packet that follows damage is held as it is read, and belongs behind it.
            let (place, item) = (self.held.len(), self.read_item());
            self.held.insert(place, item);
        }
        let tick = self.stream().map_or(0.0, |stream| stream.time_base().into());
        let seconds_to = |item: &DemuxedItem| match item {
            DemuxedItem::Packet(later) => Some(later.dts()?.saturating_sub(packet.dts()?) as f64 * tick),
            _ => None,
        };
        self.held.iter().filter_map(seconds_to).any(|seconds| !(0.0..RESTART_SECONDS).contains(&seconds))
    }

    fn read_item(&mut self) -> DemuxedItem {
        let mut has_skipped = false;
        loop {
            let mut packet = Packet::empty();
            // SAFETY: the address is only compared.
            let context = unsafe { self.input.as_ptr() }.cast();
            let (result, logged_error) = with_error_flag(context, || packet.read(&mut self.input));
            has_skipped |= logged_error;
            let should_abort = self.should_abort.as_ref().map(|should_abort| should_abort());
            match if should_abort == Some(true) { Err(Error::Exit) } else { result } {
                Ok(()) => self.count(&packet),
                Err(Error::Other { errno: EAGAIN }) if should_abort.is_some() => thread::sleep(POLL_INTERVAL),
                // No frame is lost where a live input breaks off.
                Err(error) if should_abort.is_some() => {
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
            if has_skipped {
                self.held.extend((!packet.is_corrupt()).then_some(DemuxedItem::Packet(packet)));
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

/// Calls FFmpeg directly, since its Rust wrapper can't both name a kind of device and be interrupted.
fn open_input(
    device_kind: Option<&str>,
    name: &str,
    options: Dictionary,
    should_abort: impl Fn() -> bool + Send + 'static,
) -> Result<Input> {
    let text = |text: &str| CString::new(text).ok().context("the address holds a null character");
    let format = match device_kind {
        Some(kind) => {
            // SAFETY: the name is a C string that outlives the call.
            let format = unsafe { ffi::av_find_input_format(text(kind)?.as_ptr()) };
            ensure!(!format.is_null(), "this FFmpeg has no {kind} devices");
            format
        }
        // Before FFmpeg 5, formats are not constant.
        None => ptr::null_mut(),
    };
    let name = text(name)?;
    let interrupt = interrupt::new(Box::new(should_abort));
    // SAFETY: FFmpeg frees the context if it can't open it, and otherwise `Input` owns it, together with
    // its callback. What FFmpeg leaves of the options is taken back and freed.
    unsafe {
        let mut context = ffi::avformat_alloc_context();
        ensure!(!context.is_null(), "out of memory");
        (*context).interrupt_callback = interrupt.interrupt;
        let mut options = options.disown();
        // A device never asks the callback, so its reads must not wait.
        (*context).flags |= if format.is_null() { 0 } else { ffi::AVFMT_FLAG_NONBLOCK };
        let status = ffi::avformat_open_input(&mut context, name.as_ptr(), format, &mut options);
        Dictionary::own(options);
        ensure!(status >= 0, Error::from(status));
        let mut input = Input::wrap_with_interrupt(context, interrupt.guard);
        let status = ffi::avformat_find_stream_info(input.as_mut_ptr(), ptr::null_mut());
        ensure!(status >= 0, Error::from(status));
        Ok(input)
    }
}
