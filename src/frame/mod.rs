//! What flows through a pipeline: frames going in, and records of them coming out.
//!
//! `x` is the column and `y` the row, from 0, with pixel centres at integers. A blank pixel is NaN.

mod detection;
mod input;
mod pixels;
mod record;
mod track;

pub use self::detection::{Detection, distance_to_segment};
pub use self::input::{Input, Origin};
pub use self::pixels::{Encoding, Image, MAX_PIXELS, RawImage, Sample, Shape};
pub use self::record::{Conditions, Record, Status};
pub use self::track::{Method, Point, Recovery, SkyPosition, Track};
pub use crate::pose::Pose;
