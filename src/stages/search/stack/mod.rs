//! `stack`: finds objects that no single frame shows. `docs/stack.md` gives the method.
//!
//! On the device, the stage only shelves each frame's significance image ([`cpu`], [`cuda`]). Twice per
//! window the host's [`StackSearch`] has the shelf summed along every velocity ([`sweep`]), and takes the best
//! sums as leads ([`window`]). It fits each lead on small sums of a few frames ([`view`], [`candidate`]), keeps
//! those that noise and artefacts can't explain ([`judge`]), and follows them from then on ([`follow`]).

mod candidate;
mod cpu;
mod cuda;
mod exposure;
mod follow;
mod judge;
pub mod selftest;
mod shelving;
mod stacker;
mod stock;
mod sweep;
mod view;
mod window;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::cpu::Cpu;
pub use self::cuda::Cuda;
pub use self::stacker::StackSearch;
pub use self::stock::TestWindow;
use self::window::LONGEST_WINDOW;
pub use crate::stages::common::frame_store::FrameStore;
use crate::stages::common::speed::{PixelSpeed, Speed};

/// Sums overlapping windows of frames along every velocity, to find objects that no single frame shows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Frames in a window. Four times as many reach half the brightness, at sixteen times the work.
    #[schemars(range(min = 8, max = LONGEST_WINDOW))]
    pub frames: u32,
    /// The fastest object, in pixels per frame at the median cadence, or with a unit: "3 px/s", "2 arcsec/min".
    pub max_speed: Speed,
    /// Arcseconds per pixel. Needed only for a speed given as an angle.
    #[schemars(range(min = 1e-6, max = 1e6))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pixel_scale: Option<f64>,
    /// The most tracks that noise may form in 1,000 frames, on average. The threshold follows from it.
    #[schemars(range(min = 1e-30, max = 1000.0))]
    pub false_tracks: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { frames: 32, max_speed: Speed::Number(2.0), pixel_scale: None, false_tracks: 0.1 }
    }
}

impl Config {
    /// Checks the speed and its unit.
    pub fn validate(&self) -> Result<(), String> {
        if self.rate()?.pixels == 0.0 { Err("max_speed must be above 0".to_owned()) } else { Ok(()) }
    }

    fn rate(&self) -> Result<PixelSpeed, String> {
        PixelSpeed::new("max_speed", &self.max_speed, self.pixel_scale)
    }

    fn window(&self) -> usize {
        self.frames as usize
    }

    /// Frames from one search to the next.
    fn hop(&self) -> usize {
        self.window() / 2
    }

    /// Frames that are shelved. What is found in a window is weighed on those before it too.
    fn slots(&self) -> usize {
        2 * self.window()
    }
}
