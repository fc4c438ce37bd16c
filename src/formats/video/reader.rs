//! Decodes the frames of a video file or a live input, in the order that they are shown.
//!
//! A frame is coded as changes to others, so damage spoils every frame up to the next key frame. FFmpeg
//! would conceal it, and the concealment would give false detections. Here, those frames are unreadable.

use std::fs::File;

use anyhow::{Context, Result, anyhow};
use ffmpeg_next::{Dictionary, Error, Packet, codec, decoder, ffi, frame};

use super::demuxer::{DemuxedItem, Demuxer};
use super::library::{ensure_available, with_error_flag};
use super::pixels;
use super::timestamps::TimestampConverter;
use crate::core::buffer::BufferPool;
use crate::core::frame::MAX_PIXELS;
use crate::formats::reader::{DecodedFrame, FrameMetadata, FrameReader, checked_shape};
use crate::formats::time::ExposureTiming;

const DAMAGED: &str = "the video is damaged here";
const AFTER_DAMAGE: &str = "it builds on a damaged frame";

/// Opens the first video stream in a file.
pub fn open(file: File) -> Result<Box<dyn FrameReader>> {
    ensure_available()?;
    Ok(Box::new(VideoReader::new(Demuxer::open(file)?)?))
}

struct VideoReader {
    demuxer: Demuxer,
    decoder: decoder::Video,
    timestamps: Option<TimestampConverter>,
    state: DecoderState,
    /// Whether the decoder has concealed damage since the last key frame.
    is_spoiled: bool,
    /// The timestamps of the packets whose damage was only logged, until their pictures come.
    logged_damage: Vec<Option<i64>>,
    /// The number of frames so far, lost ones included.
    delivered: i64,
}

enum DecoderState {
    Decoding,
    /// Collecting the frames that the decoder held back, before a loss is reported or the video ends.
    Draining {
        loss: Option<anyhow::Error>,
        is_last: bool,
    },
    AwaitingKeyFrame,
    Ended,
}

impl VideoReader {
    fn new(demuxer: Demuxer) -> Result<Self> {
        let stream = demuxer.stream()?;
        let name = stream.parameters().id().name();
        let codec = decoder::find(stream.parameters().id())
            .with_context(|| format!("this FFmpeg has no decoder for the video's codec ({name})"))?;
        let mut options = Dictionary::new();
        options.set("max_pixels", &MAX_PIXELS.to_string());
        // With more threads, what is made of damage depends on their timing.
        options.set("threads", "1");
        let mut decoder = codec::Context::from_parameters(stream.parameters())?.decoder();
        decoder.set_packet_time_base(stream.time_base());
        let decoder = (decoder.open_as_with(codec, options).and_then(decoder::Opened::video))
            .with_context(|| format!("can't decode the {name} video"))?;
        checked_shape(decoder.width().into(), decoder.height().into())
            .context("the video's frame size is missing or too large")?;
        let start = Some(stream.start_time()).filter(|&start| start != ffi::AV_NOPTS_VALUE);
        let timestamps =
            demuxer.has_timestamps().then(|| TimestampConverter::new(stream.time_base().into(), start));
        let state = DecoderState::Decoding;
        Ok(Self {
            demuxer,
            decoder,
            timestamps,
            state,
            is_spoiled: false,
            logged_damage: Vec::new(),
            delivered: 0,
        })
    }

    /// The next frame, if the video has one.
    fn decode(&mut self, pool: &BufferPool) -> Option<DecodedFrame> {
        let frame = self
            .next_picture()?
            .map_or_else(DecodedFrame::unreadable, |picture| self.frame_of(&picture, pool));
        self.delivered += 1;
        Some(frame)
    }

    /// The next picture, or why one is lost.
    fn next_picture(&mut self) -> Option<Result<frame::Video>> {
        let mut picture = frame::Video::empty();
        while !matches!(self.state, DecoderState::Ended) {
            let loss = match (self.decoder.receive_frame(&mut picture), &mut self.state) {
                (Ok(()), _) => return Some(Ok(picture)),
                (Err(_), DecoderState::Draining { loss, is_last }) => {
                    let loss = loss.take();
                    self.state = if *is_last { DecoderState::Ended } else { DecoderState::AwaitingKeyFrame };
                    self.decoder.flush();
                    loss
                }
                (Err(Error::Other { errno: ffmpeg_next::error::EAGAIN }), _) => self.feed(),
                (Err(error), _) => self.drain(Some(anyhow!("{DAMAGED}: {error}")), error == Error::Eof),
            };
            if let Some(loss) = loss {
                return Some(Err(loss));
            }
        }
        None
    }

    /// Gives the decoder one item from the file. The result is the cause, if that is a frame to report as lost now.
    fn feed(&mut self) -> Option<anyhow::Error> {
        match self.demuxer.next_item() {
            DemuxedItem::Packet(packet) => self.send(&packet),
            DemuxedItem::Damage => self.drain(Some(anyhow!(DAMAGED)), false),
            DemuxedItem::End(cause) => self.drain(cause, true),
        }
    }

    fn send(&mut self, packet: &Packet) -> Option<anyhow::Error> {
        if matches!(self.state, DecoderState::AwaitingKeyFrame) && !packet.is_key() {
            return Some(anyhow!(AFTER_DAMAGE));
        }
        self.state = DecoderState::Decoding;
        // SAFETY: the address is only compared.
        let context = unsafe { self.decoder.as_ptr() }.cast();
        let (sent, logged_error) = with_error_flag(context, || self.decoder.send_packet(packet));
        // Before FFmpeg 5, a decoder conceals damage without flagging the picture.
        if logged_error && sent.is_ok() && codec::version() >> 16 < 59 {
            self.logged_damage.push(packet.pts());
        }
        let error = sent.err()?;
        self.drain(Some(anyhow!("{DAMAGED}: {error}")), false)
    }

    /// Puts a loss off until the frames before it are out.
    fn drain(&mut self, loss: Option<anyhow::Error>, is_last: bool) -> Option<anyhow::Error> {
        self.state = DecoderState::Draining { loss, is_last };
        // A decoder that refuses gives no more frames, which ends the draining too.
        let _ = self.decoder.send_eof();
        None
    }

    fn frame_of(&mut self, picture: &frame::Video, pool: &BufferPool) -> DecodedFrame {
        let logged = self.logged_damage.iter().position(|&timestamp| timestamp == picture.pts());
        let was_logged = logged.map(|place| self.logged_damage.swap_remove(place)).is_some();
        let is_damaged = was_logged || picture.is_corrupt() || picture.has_decode_errors();
        self.is_spoiled = is_damaged || self.is_spoiled && !picture.is_key();
        let image = match (is_damaged, self.is_spoiled) {
            (true, _) => Err(anyhow!(DAMAGED)),
            (false, true) => Err(anyhow!(AFTER_DAMAGE)),
            (false, false) => pixels::brightness(picture, pool),
        };
        let timing = match &mut self.timestamps {
            // A stream's own clock sees how long a restart took.
            Some(converter) => converter.timing(picture.timestamp(), self.delivered, !self.demuxer.is_live()),
            None => ExposureTiming::default(),
        };
        DecodedFrame { metadata: FrameMetadata::with_timing(timing), image }
    }
}

impl FrameReader for VideoReader {
    fn format(&self) -> &'static str {
        "video"
    }

    /// Headers count dropped frames, fields and frames that were edited out, or nothing at all.
    fn frames(&self) -> Option<u64> {
        None
    }

    fn expected_frames(&self) -> Option<u64> {
        self.demuxer.expected_frames()
    }

    fn is_mosaic(&self) -> bool {
        pixels::mosaic_as_grey(self.decoder.format()).is_some()
    }

    fn next_frame(&mut self, pool: &BufferPool) -> Option<DecodedFrame> {
        let frame = self.decode(pool);
        let is_empty = self.delivered == 0;
        self.delivered += i64::from(is_empty);
        frame.or_else(|| {
            is_empty
                .then(|| DecodedFrame::unreadable(anyhow!("the video holds no frame that can be decoded")))
        })
    }
}

/// The frames of a live input, until it fails.
///
/// FFmpeg's log is never shown and its errors are bare codes, so neither can give away a password.
pub struct VideoConnection(VideoReader);

impl VideoConnection {
    /// Opens a URL, or a device of the given kind, with FFmpeg's `options`.
    /// This and every read fail soon after `should_abort` turns true.
    pub fn open(
        device_kind: Option<&str>,
        name: &str,
        options: &[(String, String)],
        should_abort: impl Fn() -> bool + Clone + Send + 'static,
    ) -> Result<Self> {
        ensure_available()?;
        VideoReader::new(Demuxer::connect(device_kind, name, options, should_abort)?).map(Self)
    }

    /// Whether its pixels lie under a 2x2 pattern of colour filters.
    pub fn is_mosaic(&self) -> bool {
        self.0.is_mosaic()
    }

    /// Whether its frames tell how far apart they are.
    pub fn has_timestamps(&self) -> bool {
        self.0.demuxer.has_timestamps()
    }

    /// The next frame, with its pixels in a buffer from `pool`, or why there will be no more.
    pub fn next_frame(&mut self, pool: &BufferPool) -> Result<DecodedFrame> {
        self.0.decode(pool).ok_or_else(|| match self.0.demuxer.failure {
            None | Some(Error::Eof) => anyhow!("it has ended"),
            Some(error) => error.into(),
        })
    }
}
