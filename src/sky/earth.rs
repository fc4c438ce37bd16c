//! The Earth, which carries a fixed camera: it turns about the pole of date, and sees the stars displaced by
//! its motion and by the Sun's gravity.
//!
//! Refraction and the wander of the pole on the ground turn with the camera, so the solution holds them already.

use jiff::Timestamp;
use sofars::consts::{DAYSEC, DC};
use sofars::vm::{pdp, pmp, pn, ppp, rz, sxp};
use sofars::{astro, eph, erst, pnp};

use crate::core::wcs::{SkyDirection, turned, unturned};

/// The Julian date at which timestamps start.
const UNIX_EPOCH: f64 = 2_440_587.5;

/// The Earth at one moment.
pub struct EarthState {
    /// From the ICRS to axes that turn with the ground.
    attitude: [[f64; 3]; 3],
    /// About the barycentre, as a share of the speed of light.
    velocity: [f64; 3],
    /// From the Sun: the distance in astronomical units, and the direction.
    place: (f64, SkyDirection),
}

impl EarthState {
    /// `None` outside the years 1900 to 2100. UTC serves for every time scale, since only differences count.
    pub fn at(time: Timestamp) -> Option<Self> {
        let days = time.as_duration().as_secs_f64() / DAYSEC;
        let ([place, _], [_, velocity]) = eph::epv00(UNIX_EPOCH, days)?;
        let mut attitude = pnp::c2i00b(UNIX_EPOCH, days);
        rz(erst::era00(UNIX_EPOCH, days), &mut attitude);
        Some(Self { attitude, velocity: sxp(1.0 / DC, &velocity), place: pn(&place) })
    }

    /// What a camera that looks at `star` now will look at `later`.
    pub fn carry(&self, star: &SkyDirection, later: &Self) -> SkyDirection {
        let from_the_ground = turned(&self.attitude, &self.displaced(star));
        later.restored(&unturned(&later.attitude, &from_the_ground))
    }

    /// Where a star appears.
    fn displaced(&self, star: &SkyDirection) -> SkyDirection {
        let (distance, from_the_sun) = self.place;
        let contraction = (1.0 - pdp(&self.velocity, &self.velocity)).sqrt();
        astro::ab(&astro::ldsun(*star, from_the_sun, distance), &self.velocity, distance, contraction)
    }

    /// The way back. Each step leaves a ten-thousandth of the error.
    fn restored(&self, apparent: &SkyDirection) -> SkyDirection {
        (0..3).fold(*apparent, |star, _| pn(&ppp(&star, &pmp(apparent, &self.displaced(&star)))).1)
    }
}
