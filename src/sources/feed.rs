//! What every source of frames offers to the engine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Bookmark;
use crate::core::frame::{FrameOrigin, RawImage};

/// A source of frames, in order.
pub trait Feed {
    /// Waits up to `patience` for a frame; with zero it does not wait. A finite feed may take longer.
    fn next(&mut self, patience: Duration) -> Result<FeedPoll>;
}

/// When `patience` runs out, which may be too long to add to a time.
pub(super) fn deadline(patience: Duration) -> Instant {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    Instant::now() + patience.min(YEAR)
}

/// A feed's answer.
#[expect(clippy::large_enum_variant, reason = "nearly every answer is a frame")]
pub enum FeedPoll {
    /// The next frame.
    Frame(FeedFrame),
    /// None has come yet.
    Idle,
    /// None will come.
    End,
}

/// A frame for the engine. Its pixels are shared, so that a frame in memory can be fed many times.
pub struct FeedFrame {
    /// Where it came from.
    pub origin: FrameOrigin,
    /// Its pixels, or why they can't be read, or why it was [`DropReason`].
    pub image: Result<Arc<RawImage>>,
    /// A feed that is opened with this delivers the frames after this one.
    pub bookmark: Bookmark,
}

/// Why a frame that may be sound is passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DropReason {
    /// A live frame made room for a newer one.
    #[error("the stream brings frames faster than they are processed")]
    Overload,
    /// A file belongs before frames that have been processed.
    #[error("the file came after later ones of its series")]
    Late,
}
