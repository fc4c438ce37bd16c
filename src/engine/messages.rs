//! What travels from the pixel stages to the linker.

use super::snapshot::{InputPosition, SavedSequence};
use crate::core::byte_stream::ByteStream;
use crate::core::frame::FrameRecord;
use crate::measure::{FrameSample, UncutSample};
use crate::sources::Bookmark;
use crate::stages::common::trajectory::StackResult;
use crate::stages::search::track::IndexedFrame;

/// A frame's record in one of its two forms, or what happened between two frames.
pub enum LinkerMessage<Record> {
    Record(Box<Record>),
    Notice(Box<LinkerNotice>),
}

/// A record as it leaves the pixel stages.
pub struct UncutRecord {
    pub record: FrameRecord,
    pub sample: Option<UncutSample>,
}

/// A record as the linker takes it.
pub struct PreparedRecord {
    pub record: FrameRecord,
    pub indexed: Option<IndexedFrame>,
    pub sample: Option<FrameSample>,
}

pub enum LinkerNotice {
    Stacked(StackResult),
    Idle,
    /// Every frame before this bookmark has its record, and none after it.
    Reached(Bookmark),
    /// Asks for a snapshot without the stages' state.
    SaveProgress(InputPosition),
    /// Asks for a snapshot with it. The stream has the executor's memory.
    SaveState(InputPosition, Option<Box<SavedSequence>>, ByteStream),
    /// The last sequence has ended. This is not sent if the pixel stages fail.
    End,
}
