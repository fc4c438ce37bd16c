//! The built-in plate solver. `docs/sky.md` says what it solves.
//!
//! It measures the frame's [`stars`], finds [`quads`] of them in a catalogue, tests each such match on the other
//! stars and grows it ([`matching`]), and so fits the [`lens`] and the [`zero_point`].

mod lens;
mod matching;
mod quads;
mod similarity;
mod standard_form;
mod stars;
#[cfg(test)]
mod tests;
mod zero_point;

use std::f64::consts::PI;

use anyhow::{Result, bail, ensure};
use sofars::consts::DR2AS;
use sofars::vm::sepp;

use self::lens::LensModel;
use self::matching::{FittedField, StarMatcher};
use self::quads::{QuadMatcher, QuadMatches};
pub use self::stars::{ImageStars, find_stars};
use super::catalogue::{CatalogueStar, SkyCone, StarCatalogue, StarPatterns};
use crate::core::solution::{ErrorMap, PlateSolution};
use crate::core::wcs::{SkyDirection, Wcs, toward};

/// The most that the chance may be that a search accepts a field whose stars lie at random. A frame has a few.
const FALSE_MATCH_PROBABILITY: f64 = 1e-10;
/// Fewer stars can't give such odds.
const MIN_STARS: usize = 8;
/// The most matches of quads that a search tests.
const MAX_TESTED_QUADS: usize = 6;
/// How far a header's pointing may be off, in degrees: by a mount's error, and by precession if it is of date.
const POINTING_ERROR: f64 = 1.0;
/// The radius of a field whose header states no scale is taken to be up to this many degrees.
const USUAL_FIELD_RADIUS: f64 = 0.5;
/// The catalogue's quads are made of this many stars for each area of a frame, within these limits in all.
const PATTERN_STARS_PER_FRAME: f64 = 150.0;
const PATTERN_STARS: [usize; 2] = [2000, 40_000];
/// The catalogue's stars that are fitted, for each of the frame's, and at least. They fill a circle around it.
const LISTED_PER_SEEN: usize = 3;
const MIN_LISTED: usize = 200;
/// A model that leaves the stars more than this many times their usual scatter is no solution.
const MAX_SCATTER_FACTOR: f64 = 3.0;

/// What is known of a frame before it is solved.
#[derive(Clone, Default)]
pub struct FieldHints {
    /// Where its centre may be, in degrees, the likeliest first.
    pub positions: Vec<[f64; 2]>,
    /// Degrees per pixel.
    pub scale: Option<f64>,
    /// When it was taken, as a Julian year.
    pub year: Option<f64>,
}

/// One attempt on one frame.
struct SolverAttempt<'a> {
    image: &'a ImageStars,
    hints: &'a FieldHints,
    quads: QuadMatcher<'a>,
}

/// Solves a frame against the user's `catalogue`, or else the embedded one. The error says why it can't.
pub fn solve(
    image: &ImageStars,
    hints: &FieldHints,
    catalogue: Option<&StarCatalogue>,
) -> Result<PlateSolution> {
    let count = image.stars.len();
    ensure!(count >= MIN_STARS, "it shows {count} stars, and at least {MIN_STARS} are needed");
    let search = SolverAttempt { image, hints, quads: QuadMatcher::new(image) };
    let embedded = StarCatalogue::embedded();
    let (nearby, (cones, depth)) = (catalogue.unwrap_or(&embedded), search.cones());
    let mut listed = 0;
    for cone in cones {
        let stars = nearby.brightest(cone, depth, hints.year)?;
        listed += stars.len();
        if let Some(solution) = search.among(&StarPatterns::of(&stars), &[nearby])? {
            return Ok(solution);
        }
    }
    let catalogues = Vec::from_iter(catalogue.into_iter().chain([&embedded]));
    if let Some(solution) = search.among(&StarPatterns::embedded(), &catalogues)? {
        return Ok(solution);
    }
    if let Some(catalogue) = catalogue {
        // A catalogue of one field says where that is, whatever the header does.
        let stars = catalogue.brightest(SkyCone::WHOLE_SKY, PATTERN_STARS[1], hints.year)?;
        if let Some(solution) = search.among(&StarPatterns::of(&stars), &[catalogue])? {
            return Ok(solution);
        }
    }
    match (catalogue, hints.positions.first()) {
        (None, _) => bail!(
            "its {count} stars match none of the built-in ones; a field of under 5 degrees needs `sky.stars`"
        ),
        (Some(_), None) => {
            bail!("its {count} stars match none of `sky.stars`, and its header does not say where it points")
        }
        (Some(_), Some([ra, dec])) => bail!(
            "its {count} stars match none of the {listed} that `sky.stars` has around RA {ra:.3} and Dec {dec:.3}, \
             where it is said to point"
        ),
    }
}

impl SolverAttempt<'_> {
    /// The parts of the sky to search first, and how many stars of each.
    fn cones(&self) -> (Vec<SkyCone>, usize) {
        let (FieldHints { positions, scale, .. }, [fewest, most]) = (self.hints, PATTERN_STARS);
        let [x, y] = self.image.shape.centre();
        let radius = POINTING_ERROR + scale.map_or(USUAL_FIELD_RADIUS, |scale| scale * x.hypot(y));
        let frames = scale.map(|scale| PI * (radius / scale).powi(2) / self.image.shape.pixels() as f64);
        let cone = |&[ra, dec]: &[f64; 2]| SkyCone {
            centre: toward([ra, dec]),
            radius: radius.to_radians().min(PI),
        };
        let mut cones: Vec<SkyCone> = Vec::new();
        for cone in positions.iter().map(cone) {
            let is_searched = cones
                .iter()
                .any(|earlier| sepp(&earlier.centre, &cone.centre).to_degrees() < 0.25 * POINTING_ERROR);
            cones.extend((!is_searched).then_some(cone));
        }
        let depth = frames.map_or(most, |frames| (PATTERN_STARS_PER_FRAME * frames) as usize);
        (cones, depth.clamp(fewest, most))
    }

    /// Looks for the frame's quads among `patterns`, and fits it to the first of the `catalogues` that bears one out.
    fn among(&self, patterns: &StarPatterns, catalogues: &[&StarCatalogue]) -> Result<Option<PlateSolution>> {
        let QuadMatches { supported, count } = self.quads.search(patterns);
        // Any of the matches might have been the one to pass by chance.
        let log_odds = (count as f64 / FALSE_MATCH_PROBABILITY).ln();
        let image = self.image;
        for quad in supported.iter().take(MAX_TESTED_QUADS) {
            let pairs = quad
                .pairs
                .map(|(seen, direction)| image.pair(seen, direction, image.usual_scatter().powi(2)));
            let Some(lens) = LensModel::of_quad(image, &pairs) else { continue };
            for catalogue in catalogues {
                let listed = self.stars_around(&lens, catalogue)?;
                let verified =
                    StarMatcher { image, listed: &listed }.verify(lens.clone(), &quad.pairs, log_odds);
                let Some(lens) = verified else { continue };
                let listed = self.stars_around(&lens, catalogue)?;
                let field = StarMatcher { image, listed: &listed }.grow(lens);
                if let Some(solution) = field.and_then(|field| self.solution(&field, &listed, catalogue)) {
                    return Ok(Some(solution));
                }
            }
        }
        Ok(None)
    }

    fn stars_around(&self, lens: &LensModel, catalogue: &StarCatalogue) -> Result<Vec<CatalogueStar>> {
        let cone = SkyCone { centre: lens.axes()[2], radius: (1.15 * lens.field_radius()).min(PI) };
        catalogue.brightest(cone, MIN_LISTED.max(LISTED_PER_SEEN * self.image.stars.len()), self.hints.year)
    }

    fn solution(
        &self,
        field: &FittedField,
        listed: &[CatalogueStar],
        catalogue: &StarCatalogue,
    ) -> Option<PlateSolution> {
        let (FittedField { lens, matched, excess_variance }, ImageStars { shape, stars, .. }) =
            (field, self.image);
        if matched.len() < MIN_STARS
            || excess_variance.sqrt() > MAX_SCATTER_FACTOR * self.image.usual_scatter()
        {
            return None;
        }
        let wcs = standard_form::wcs_of(lens, *shape)?;
        let pairs = matched.iter().map(|star| (stars[star.seen], listed[star.listed]));
        let apart = |position, direction: SkyDirection| DR2AS * sepp(&wcs.direction(position), &direction);
        let squares: f64 =
            pairs.clone().map(|(seen, listed)| apart(seen.position, listed.direction).powi(2)).sum();
        let errors = ErrorMap::new(*shape, |position| {
            (lens.variance(&wcs.direction(position), position) + excess_variance).sqrt()
                * wcs.scale_at(position)
        });
        Some(PlateSolution {
            stars: matched.len() as u32,
            rms: (squares / matched.len() as f64).sqrt(),
            zero_point: zero_point::fit_zero_point(
                pairs.map(|(seen, listed)| (seen, listed.magnitude)),
                *shape,
                catalogue.band(),
            ),
            wcs: Wcs { error: errors.typical(), ..wcs },
            errors,
        })
    }
}
