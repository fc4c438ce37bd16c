//! What flows through a pipeline: frames going in, and records of them coming out.
//!
//! `x` is the column and `y` the row, from 0, with pixel centres at integers. A blank pixel is NaN.

mod detection;
mod input;
mod pixels;
mod record;
mod track;

pub use self::detection::{Detection, distance_to_segment};
pub use self::input::{FrameOrigin, InputFrame};
pub use self::pixels::{FloatImage, MAX_PIXELS, RawImage, SampleEncoding, SampleType, Shape};
pub use self::record::{FrameRecord, FrameStatus, SkyConditions};
pub use self::track::{InjectionRecovery, SkyPosition, Track, TrackMethod, TrackPoint};
pub use crate::core::pose::Pose;
