//! Picks the brightest stars of a cone from a sky that is divided into cells, each listed from bright to faint.

use std::f64::consts::{FRAC_PI_2, PI, TAU};

use sofars::vm::{c2s, pdp};

use crate::core::wcs::SkyDirection;

/// A star as a catalogue lists it.
#[derive(Clone, Copy, Debug)]
pub struct CatalogueStar {
    pub direction: SkyDirection,
    pub magnitude: f32,
}

/// The part of the sky within `radius` radians of a direction.
#[derive(Clone, Copy)]
pub struct SkyCone {
    pub centre: SkyDirection,
    pub radius: f64,
}

impl SkyCone {
    pub const WHOLE_SKY: Self = Self { centre: [0.0, 0.0, 1.0], radius: PI };

    /// The cells that it may touch, of a ring that has `cells` of them from 0 hours on, between two declinations.
    pub fn cells_in_ring(
        &self,
        [south, north]: [f64; 2],
        cells: usize,
    ) -> impl Iterator<Item = usize> + use<> {
        let (ra, dec) = c2s(&self.centre);
        let holds_pole = dec.abs() + self.radius >= FRAC_PI_2;
        let half_width = if holds_pole { PI } else { (self.radius.sin() / dec.cos()).asin() };
        let [first, last] =
            [ra - half_width, ra + half_width].map(|ra| (ra / TAU * cells as f64).floor() as i64);
        let touches = dec - self.radius <= north && dec + self.radius >= south;
        (first..=last)
            .take(if touches { cells } else { 0 })
            .map(move |cell| cell.rem_euclid(cells as i64) as usize)
    }
}

/// The brightest stars of a cone among those that it has been offered.
pub struct BrightestStars {
    pub cone: SkyCone,
    least_cosine: f64,
    count: usize,
    stars: Vec<CatalogueStar>,
    /// No star as faint as this is among them.
    limit: f32,
}

impl BrightestStars {
    pub fn new(cone: SkyCone, count: usize) -> Self {
        Self { cone, least_cosine: cone.radius.cos(), count, stars: Vec::new(), limit: f32::INFINITY }
    }

    /// False if the star is too faint, and so is the rest of its cell.
    #[inline]
    pub fn offer(&mut self, star: CatalogueStar) -> bool {
        let is_bright = star.magnitude < self.limit;
        if is_bright && pdp(&star.direction, &self.cone.centre) >= self.least_cosine {
            self.stars.push(star);
            if self.stars.len() > self.count + self.count / 2 {
                self.keep_brightest();
                self.limit = self.stars.last().map_or(f32::NEG_INFINITY, |star| star.magnitude);
            }
        }
        is_bright
    }

    pub fn into_sorted(mut self) -> Vec<CatalogueStar> {
        self.keep_brightest();
        self.stars
    }

    fn keep_brightest(&mut self) {
        self.stars.sort_by(|a, b| a.magnitude.total_cmp(&b.magnitude));
        self.stars.truncate(self.count);
    }
}
