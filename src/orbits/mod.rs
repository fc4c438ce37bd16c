//! Where the known satellites and asteroids are, as seen from a site. `docs/identify.md` gives the method.
//!
//! [`OrbitFiles`] holds what the user's files say. An [`Ephemeris`] picks the [`Orbit`]s that come near a part of
//! the sky, and each of those gives a [`Prediction`] for any [`Observer`], which is a site at one moment.

mod asteroid;
mod ephemeris;
mod files;
#[cfg(test)]
pub mod fixtures;
mod mpcorb;
mod observer;
mod omm;
mod planets;
mod prediction;
mod satellite;
#[cfg(test)]
mod tests;
mod text;
mod tle;

pub use self::ephemeris::{Ephemeris, Orbit};
pub use self::files::OrbitFiles;
pub use self::mpcorb::unpacked_designation;
pub use self::observer::Observer;
pub use self::prediction::{Prediction, ViewCone};
pub use self::satellite::MAX_AGE_DAYS;
