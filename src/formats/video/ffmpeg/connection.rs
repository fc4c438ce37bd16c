//! A live input: a URL or a device.
//!
//! FFmpeg's log is never shown and its errors are bare codes, so neither can give away a password.

use std::ffi::CString;
use std::ptr;

use anyhow::{Context, Result, anyhow, ensure};
use ffmpeg_next::format::context::Input;
use ffmpeg_next::util::interrupt;
use ffmpeg_next::{Dictionary, Error, ffi};

use super::demuxer::Demuxer;
use super::ensure_available;
use super::reader::VideoReader;
use crate::core::buffer::BufferPool;
use crate::formats::video::split_device;
use crate::formats::{DecodedFrame, FrameReader};

/// An input that doesn't know one of these ignores it.
const DEFAULTS: &[(&str, &str)] = &[
    // Over UDP, one lost packet spoils every frame up to the next key frame.
    ("rtsp_flags", "prefer_tcp"),
    // With sound, FFmpeg would shift the timestamps to keep the two in step.
    ("allowed_media_types", "video"),
    ("fpsprobesize", "0"),
];

/// The frames of a live input, until it fails.
pub struct VideoConnection(VideoReader);

impl VideoConnection {
    /// Opens `address` with FFmpeg's `options`. This and every read fail soon after `gives_up` turns true.
    pub fn open(
        address: &str,
        options: &[(String, String)],
        gives_up: impl Fn() -> bool + Clone + Send + 'static,
    ) -> Result<Self> {
        ensure_available()?;
        let mut dictionary = Dictionary::new();
        let chosen = options.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        for (key, value) in DEFAULTS.iter().copied().chain(chosen) {
            ensure!(!key.contains('\0') && !value.contains('\0'), "an option holds a null character");
            dictionary.set(key, value);
        }
        let input = open_input(address, dictionary, gives_up.clone())?;
        VideoReader::new(Demuxer::live(input, Box::new(gives_up))?).map(Self)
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

/// The wrapper can't both name a kind of device and be interrupted.
fn open_input(
    address: &str,
    options: Dictionary,
    gives_up: impl Fn() -> bool + Send + 'static,
) -> Result<Input> {
    let text = |text: &str| CString::new(text).ok().context("the address holds a null character");
    let (format, name) = match split_device(address) {
        Some((kind, name)) => {
            // SAFETY: the name is a C string that outlives the call.
            let format = unsafe { ffi::av_find_input_format(text(kind)?.as_ptr()) };
            ensure!(!format.is_null(), "this FFmpeg has no {kind} devices");
            (format, text(name)?)
        }
        None => (ptr::null(), text(address)?),
    };
    let interrupt = interrupt::new(Box::new(gives_up));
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
