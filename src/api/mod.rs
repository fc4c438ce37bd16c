//! The library's public face: a pipeline on frames from memory.
//!
//! Its types are its own, made of the standard library's alone, so that all behind them is free to change.

mod error;
mod frame;
mod pipeline;
mod results;
mod search;

pub use self::error::Error;
pub use self::frame::Frame;
pub use self::pipeline::{Device, Pipeline};
pub use self::results::{Detection, Event, FrameResult, Image, Method, Point, Status, Track};
pub use self::search::Search;
