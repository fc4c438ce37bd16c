//! The Earth, which carries a fixed camera: it turns about the pole of date, and its motion displaces the stars.
//!
//! Refraction and the wander of the pole on the ground turn with the camera, so the solution holds them already.

use jiff::Timestamp;
use sofars::consts::{DAYSEC, DC};
use sofars::vm::{pdp, rz, sxp};
use sofars::{astro, eph, erst, pnp};

use crate::wcs::{Direction, turned, unturned};

/// The Julian date at which timestamps start.
const UNIX_EPOCH: f64 = 2_440_587.5;

/// The Earth at one moment.
pub struct Earth {
    /// From the ICRS to axes that turn with the ground.
    attitude: [[f64; 3]; 3],
    /// About the barycentre, as a share of the speed of light.
    velocity: [f64; 3],
}

impl Earth {
    /// `None` outside the years 1900 to 2100. UTC serves for every time scale, since only differences count.
    pub fn at(time: Timestamp) -> Option<Self> {
        let days = time.as_duration().as_secs_f64() / DAYSEC;
        let (_, [_, velocity]) = eph::epv00(UNIX_EPOCH, days)?;
        let mut attitude = pnp::c2i00b(UNIX_EPOCH, days);
        rz(erst::era00(UNIX_EPOCH, days), &mut attitude);
        Some(Self { attitude, velocity: sxp(1.0 / DC, &velocity) })
    }

    /// What a camera that looks at `star` now will look at `later`.
    pub fn carry(&self, star: &Direction, later: &Self) -> Direction {
        let from_the_ground = turned(&self.attitude, &aberrated(star, &self.velocity));
        aberrated(&unturned(&later.attitude, &from_the_ground), &sxp(-1.0, &later.velocity))
    }
}

fn aberrated(star: &Direction, velocity: &[f64; 3]) -> Direction {
    /// From the Sun, in astronomical units. It counts for less than a microarcsecond.
    const DISTANCE: f64 = 1.0;
    astro::ab(star, velocity, DISTANCE, (1.0 - pdp(velocity, velocity)).sqrt())
}
