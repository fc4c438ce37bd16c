//! Simulated nights with known truth, for the demo, the benchmarks and the tests.
//!
//! A [`Scene`] says what is wanted, a [`SimulatedNight`] renders it, and [`score()`] compares tracks with its truth.

mod canvas;
mod flaws;
mod mover;
mod night;
mod picture;
mod reel;
mod scene;
mod score;
#[cfg(test)]
mod tests;
mod view;
mod write;

pub use self::mover::SimulatedMover;
pub use self::night::SimulatedNight;
pub use self::picture::BeforeAndAfterPicture;
pub use self::reel::RenderedFrames;
pub use self::scene::{Scene, ScenePreset};
pub use self::score::{TruthScore, score};
