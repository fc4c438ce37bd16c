//! Time within a sequence, counted in frames at the cadence of its opening.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::core::frame::FrameOrigin;
use crate::stages::common::clock::stamp;

/// By default, a frame's moment is its index.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FrameTimebase {
    /// A time at the start, and the seconds per frame, if the opening's times rise.
    beat: Option<(Timestamp, f64)>,
}

impl FrameTimebase {
    pub fn of<'a>(warm_up: impl Iterator<Item = &'a FrameOrigin>) -> Self {
        let stamped: Vec<_> = warm_up.filter_map(|origin| Some((origin.index, stamp(origin)?))).collect();
        let step = |[(from, earlier), (to, later)]: &[(u64, Timestamp); 2]| {
            later.duration_since(*earlier).as_secs_f64() / (to - from) as f64
        };
        let mut steps: Vec<f64> = stamped.array_windows().map(step).collect();
        steps.sort_by(f64::total_cmp);
        let rises = steps.first().is_some_and(|&least| least > 0.0);
        Self { beat: rises.then(|| (stamped[0].1, steps[(steps.len() - 1) / 2])) }
    }

    /// Only differences between moments mean anything.
    pub fn moment(&self, origin: &FrameOrigin) -> f64 {
        match self.beat.zip(stamp(origin)) {
            Some(((start, cadence), time)) => time.duration_since(start).as_secs_f64() / cadence,
            None => origin.index as f64,
        }
    }
}
