//! Video, which FFmpeg's libraries read and write in a build with the cargo feature `video`.

#[cfg_attr(not(feature = "video"), path = "absent.rs")]
mod ffmpeg;

pub(super) use self::ffmpeg::open;
pub use self::ffmpeg::{VideoConnection, VideoEncoder, ensure_available};

/// The endings of video files.
pub const EXTENSIONS: &[&str] = &[
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".flv",
    ".y4m", ".h264", ".264", ".h265", ".hevc", ".mjpeg", ".mjpg",
];

/// FFmpeg's names for the kinds of device that deliver video.
const DEVICES: &[&str] = &["v4l2", "avfoundation", "dshow", "decklink", "libdc1394", "lavfi"];

/// The kind and the name of a device that is written as `v4l2:/dev/video0`, or for that kind as its path.
pub fn split_device(address: &str) -> Option<(&str, &str)> {
    let is_camera = ["/dev/video", "/dev/v4l/"].iter().any(|start| address.starts_with(start));
    address
        .split_once(':')
        .filter(|(kind, _)| DEVICES.contains(kind))
        .or(is_camera.then_some(("v4l2", address)))
}

/// Whether a file's first bytes are those of a common container.
pub fn has_signature(start: &[u8]) -> bool {
    matches!(
        start,
        [_, _, _, _, b'f', b't', b'y', b'p', ..]
            | [0x1a, 0x45, 0xdf, 0xa3, ..]
            | [b'R', b'I', b'F', b'F', ..]
    )
}
