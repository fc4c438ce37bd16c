//! Simulated nights with known truth, for the demo, the benchmarks and the tests.
//!
//! A [`Scene`] says what is wanted, a [`Night`] renders it, and [`score()`] compares tracks with its truth.

mod canvas;
mod flaws;
mod mover;
mod night;
mod picture;
mod reel;
mod rmat;
mod scene;
mod score;
#[cfg(test)]
mod tests;
mod view;
mod write;

pub use self::mover::Mover;
pub use self::night::Night;
pub use self::picture::BeforeAndAfter;
pub use self::reel::Reel;
pub use self::rmat::rmat;
pub use self::scene::{Preset, Scene};
pub use self::score::{Score, score};
