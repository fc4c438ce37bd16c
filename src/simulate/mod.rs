//! Simulated nights with known truth, for the demo, the benchmarks and the tests.
//!
//! A [`Scene`] says what is wanted, a [`SimulatedNight`] renders it, and [`score()`] compares tracks with its truth.

mod artefacts;
mod motion;
mod night;
mod output;
mod picture;
mod profile;
mod scene;
mod score;
mod sensor;
#[cfg(test)]
mod tests;
mod trouble;

pub use self::night::SimulatedNight;
pub use self::output::RenderedFrames;
pub use self::picture::BeforeAndAfterPicture;
pub use self::scene::{Scene, ScenePreset};
pub use self::score::{TruthScore, score};
pub use self::trouble::Trouble;
