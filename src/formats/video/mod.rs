//! Video, which FFmpeg's libraries read and write in a build with the cargo feature `video`.
//!
//! FFmpeg is handed open files and never their names, so no name can pass for a URL or a pattern.
//! Only a [`VideoConnection`] takes an address.

mod demuxer;
mod encoder;
mod library;
mod pixels;
mod reader;
mod timestamps;

pub use self::encoder::VideoEncoder;
pub use self::library::ensure_available;
pub use self::reader::VideoConnection;
pub(super) use self::reader::open;
