//! Right ascension and declination for the points of tracks. `docs/sky.md` gives the method.
//!
//! A solution comes with a frame, from its header or from the [`PlateSolver`], or else from a file. The
//! [`Astrometry`] carries it to the frames that have none, by the stars' motion or the Earth's (`earth`), and
//! measures how far each position can be trusted (`scatter`).

mod astrometer;
mod config;
mod earth;
mod remark;
mod scatter;
mod solver;
#[cfg(test)]
mod tests;
mod view;

pub use self::astrometer::Astrometry;
pub use self::config::{AstrometryProvenance, Config};
pub use self::solver::PlateSolver;
