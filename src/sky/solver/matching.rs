//! Tests a match of four stars on the others, and grows it to the edges of the frame.
//!
//! Each star of the catalogue is predicted from those before it, and multiplies the odds by how much likelier the
//! frame is if the match is true than if its stars lie at random. For a false match that factor has a mean of 1,
//! so the chance that its odds ever reach N is at most 1 in N.

use std::f64::consts::PI;

use super::lens::{LensModel, StarPair};
use super::stars::ImageStars;
use crate::core::statistics::median;
use crate::core::wcs::SkyDirection;
use crate::sky::catalogue::CatalogueStar;
use crate::stages::common::motion::distance_squared;

/// The chance that a frame shows one of the catalogue's bright stars.
const SEEN_SHARE: f64 = 0.5;
/// The test looks at the brightest so many in the frame, and gives up when the logarithm of its odds is this low.
const TESTED_STARS: usize = 80;
const HOPELESS_LOG_ODDS: f64 = -5.0;
/// The odds at which two stars are taken for the same.
const PAIRING_ODDS: f64 = 10.0;
/// Until it is measured, a centroid's error beyond its noise is this many pixels, or this share of a star's sigma.
const USUAL_SCATTER: f64 = 0.5;
const USUAL_SCATTER_SHARE: f64 = 0.25;
/// The density of stars is taken within this share of the frame's side, if it is higher there than overall.
const CROWDING_SHARE: f64 = 0.06;
const MAX_GROWTH_STEPS: usize = 12;
const REFINING_STEPS: usize = 4;
/// The median of a squared residual in two dimensions, over the variance along each.
const MEDIAN_CHI_SQUARED: f64 = 1.386;
/// A star that is further from its place than this many sigma is left out at the end.
const MAX_RESIDUAL_SIGMAS: f64 = 4.0;

/// A star of the frame and the same in the catalogue, by their ranks.
#[derive(Clone, Copy, PartialEq)]
pub struct MatchedStar {
    pub seen: usize,
    pub listed: usize,
}

/// A model that has been fitted to all the stars that it matches.
pub struct FittedField {
    pub lens: LensModel,
    pub matched: Vec<MatchedStar>,
    /// The stars' variance about it beyond their noise, along each axis, in square pixels.
    pub excess_variance: f64,
}

/// Where the model expects a star of the catalogue.
struct StarPrediction {
    listed: usize,
    /// Among those in the frame.
    rank: usize,
    place: [f64; 2],
    variance: f64,
}

/// The stars of a frame and of the catalogue around it, the brightest first.
pub struct StarMatcher<'a> {
    pub image: &'a ImageStars,
    pub listed: &'a [CatalogueStar],
}

impl ImageStars {
    /// The error of a centroid beyond its noise that is assumed at first, in pixels.
    pub fn usual_scatter(&self) -> f64 {
        USUAL_SCATTER.max(USUAL_SCATTER_SHARE * self.sigma)
    }

    pub fn pair(&self, seen: usize, direction: SkyDirection, excess_variance: f64) -> StarPair {
        let star = &self.stars[seen];
        StarPair { position: star.position, direction, variance: star.variance + excess_variance }
    }
}

impl StarMatcher<'_> {
    /// The model of the stars that bring the odds of a quad to `log_odds`, if they do.
    pub fn verify(
        &self,
        mut lens: LensModel,
        quad: &[(usize, SkyDirection)],
        log_odds: f64,
    ) -> Option<LensModel> {
        let excess = self.image.usual_scatter().powi(2);
        let mut pairs =
            Vec::from_iter(quad.iter().map(|&(seen, direction)| self.image.pair(seen, direction, excess)));
        let mut is_used = vec![false; self.image.stars.len()];
        quad.iter().for_each(|&(seen, _)| is_used[seen] = true);
        let (mut is_tested, mut evidence) = (vec![false; self.listed.len()], 0.0);
        while (HOPELESS_LOG_ODDS..log_odds).contains(&evidence) {
            let mut predictions = self.predict(&lens, TESTED_STARS);
            predictions.retain(|star| !is_tested[star.listed]);
            // The surest first: bright stars near those that are known.
            let doubt = |star: &StarPrediction| (star.variance + excess) * rivals(star.rank) as f64;
            predictions.sort_by(|a, b| doubt(a).total_cmp(&doubt(b)));
            predictions.first()?;
            let places = self.places(&lens);
            for star in predictions.iter().take(pairs.len().max(8)) {
                is_tested[star.listed] = true;
                let (seen, odds) = self.nearest(star, &places, excess);
                // A star counts once, though the catalogue may list it as a double.
                if odds < 1.0 || !std::mem::replace(&mut is_used[seen], true) {
                    evidence += (1.0 - SEEN_SHARE + SEEN_SHARE * odds).ln();
                    let direction = self.listed[star.listed].direction;
                    pairs.extend((odds > PAIRING_ODDS).then(|| self.image.pair(seen, direction, excess)));
                }
            }
            lens.refit(&pairs)?;
        }
        (evidence >= log_odds).then_some(lens)
    }

    /// Matches ever more stars as the model gets surer of them, and then fits it as closely as they allow.
    pub fn grow(&self, mut lens: LensModel) -> Option<FittedField> {
        let (mut excess_variance, mut matched) = (self.image.usual_scatter().powi(2), Vec::new());
        for _ in 0..MAX_GROWTH_STEPS {
            let earlier = std::mem::replace(&mut matched, self.match_all(&lens, excess_variance));
            lens.refit(&self.pairs(&matched, excess_variance))?;
            if matched.len() <= earlier.len() + earlier.len() / 100 {
                break;
            }
        }
        for _ in 0..REFINING_STEPS {
            excess_variance = excess_variance_of(&lens, &self.pairs(&matched, 0.0))?;
            lens.refine(&self.pairs(&matched, excess_variance))?;
        }
        matched.retain(|star| {
            let pair = self.image.pair(star.seen, self.listed[star.listed].direction, excess_variance);
            distance_squared(lens.residual(&pair), [0.0; 2]) < MAX_RESIDUAL_SIGMAS.powi(2) * pair.variance
        });
        Some(FittedField { lens, matched, excess_variance })
    }

    fn pairs(&self, matched: &[MatchedStar], excess_variance: f64) -> Vec<StarPair> {
        let pair = |star: &MatchedStar| {
            self.image.pair(star.seen, self.listed[star.listed].direction, excess_variance)
        };
        matched.iter().map(pair).collect()
    }

    fn match_all(&self, lens: &LensModel, excess_variance: f64) -> Vec<MatchedStar> {
        let (places, mut is_used) = (self.places(lens), vec![false; self.image.stars.len()]);
        let matched = self.predict(lens, usize::MAX).into_iter().filter_map(|star| {
            let (seen, odds) = self.nearest(&star, &places, excess_variance);
            (odds > PAIRING_ODDS && !std::mem::replace(&mut is_used[seen], true))
                .then_some(MatchedStar { seen, listed: star.listed })
        });
        matched.collect()
    }

    /// The brightest `count` stars of the catalogue that lie in the frame.
    fn predict(&self, lens: &LensModel, count: usize) -> Vec<StarPrediction> {
        let in_frame = self.listed.iter().enumerate().filter_map(|(listed, star)| {
            let place = lens.project(&star.direction);
            let position = lens.distort(place, 3);
            self.image
                .shape
                .holds(position)
                .then(|| (listed, place, lens.variance(&star.direction, position)))
        });
        // Far beyond the stars that it knows, the projection may fold back into the frame.
        let known = in_frame.filter(|&(.., variance)| variance < self.image.shape.pixels() as f64 / 16.0);
        let ranked = known.take(count).enumerate();
        ranked
            .map(|(rank, (listed, place, variance))| StarPrediction { listed, rank, place, variance })
            .collect()
    }

    fn places(&self, lens: &LensModel) -> Vec<[f64; 2]> {
        self.image.stars.iter().map(|star| lens.undistort(star.position)).collect()
    }

    /// The frame's star that is nearest to a prediction, and the odds that it is no chance neighbour.
    fn nearest(&self, star: &StarPrediction, places: &[[f64; 2]], excess_variance: f64) -> (usize, f64) {
        let (places, area) =
            (&places[..places.len().min(rivals(star.rank))], self.image.shape.pixels() as f64);
        let (reach_squared, mut crowd, mut best) = (CROWDING_SHARE.powi(2) * area, 0.0, (0, f64::INFINITY));
        for (seen, &place) in places.iter().enumerate() {
            let squared = distance_squared(place, star.place);
            crowd += f64::from(squared < reach_squared);
            best = if squared < best.1 { (seen, squared) } else { best };
        }
        let density = (places.len() as f64 / area).max((crowd - 1.0) / (PI * reach_squared));
        let variance = star.variance + self.image.stars[best.0].variance + excess_variance;
        (best.0, (-0.5 * best.1 / variance).exp() / (2.0 * PI * variance * density))
    }
}

/// How many of the frame's brightest stars may be the one that has this rank in the catalogue.
fn rivals(rank: usize) -> usize {
    3 * rank + 20
}

/// The variance that must be added to the stars' own for their residuals to be as expected.
fn excess_variance_of(lens: &LensModel, pairs: &[StarPair]) -> Option<f64> {
    // A fit takes up part of each residual: as much as its own variance there.
    let excess = |pair: &StarPair| {
        let squared = distance_squared(lens.residual(pair), [0.0; 2]);
        squared / MEDIAN_CHI_SQUARED + lens.variance(&pair.direction, pair.position) - pair.variance
    };
    // It shows best in the brighter half.
    let typical = median(pairs.iter().map(|pair| pair.variance))?;
    Some(median(pairs.iter().filter(|pair| pair.variance <= typical).map(excess))?.max(1e-5))
}
