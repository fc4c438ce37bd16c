//! Video, which FFmpeg's libraries read and write in a build with the cargo feature `video`.

#[cfg_attr(not(feature = "video"), path = "absent.rs")]
mod ffmpeg;

pub(super) use self::ffmpeg::open;
pub use self::ffmpeg::{Encoder, ensure_available};

/// The endings of video files.
pub const EXTENSIONS: &[&str] = &[
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".flv",
    ".y4m", ".h264", ".264", ".h265", ".hevc", ".mjpeg", ".mjpg",
];

/// Whether a file's first bytes are those of a common container.
pub fn has_signature(start: &[u8]) -> bool {
    matches!(
        start,
        [_, _, _, _, b'f', b't', b'y', b'p', ..]
            | [0x1a, 0x45, 0xdf, 0xa3, ..]
            | [b'R', b'I', b'F', b'F', ..]
    )
}
