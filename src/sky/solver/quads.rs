//! Finds where a frame may lie on the sky, from the shapes of groups of four stars.
//!
//! A quad is a star and three of its nearest brighter neighbours. That picks the same groups in a frame as in a
//! catalogue, at any scale and depth. Its shape is its six distances over the longest, which no turn or mirror
//! changes. The frame's few quads go into a table, and the catalogue's are looked up in it, so they need no index.

use std::array::from_fn;
use std::f64::consts::PI;

use rayon::prelude::*;

use super::similarity::SkySimilarity;
use super::stars::ImageStars;
use crate::core::wcs::SkyDirection;
use crate::sky::catalogue::{StarPatterns, nearest_brighter};
use crate::stages::common::motion::distance_squared;

/// A star of the frame has this many neighbours, two more than in the catalogue, since some are no stars.
const IMAGE_NEIGHBOURS: usize = 6;
/// It has quads if fewer than this many brighter stars are nearer to the centre, where a lens distorts least.
const MAX_BRIGHTER_WITHIN: usize = 16;
/// Only the brightest so many stars make quads, and only within this many radians of the lens's axis.
const QUAD_STARS: usize = 200;
const MAX_ANGLE: f32 = 0.8;
/// Shapes may differ by this share, by what an error of so many pixels gives, and by this times the square of the
/// angle from the lens's axis.
const SHAPE_ERROR: f32 = 0.002;
const CENTROID_ERROR: f32 = 0.7;
const LENS_ERROR: f32 = 0.25;
/// The limit of that sum for quads of less than `WIDE_QUAD` radians, which are by far the most, and for the others.
const MAX_ERRORS: [f32; 2] = [0.008, 0.03];
const WIDE_QUAD: f32 = 0.07;
/// The table's cells along each of three ratios.
const CELLS: usize = 40;
/// The logarithm of the odds that the stars around a quad must give it.
const MIN_SUPPORT: f64 = 4.0;

/// Four stars of the frame, by their ranks, with the catalogue's that have the same shape.
pub struct QuadMatch {
    pub pairs: [(usize, SkyDirection); 4],
    /// The logarithm of the odds that their neighbours give it.
    support: f64,
}

/// What a search has found.
pub struct QuadMatches {
    /// Those that their neighbours support, the best first.
    pub supported: Vec<QuadMatch>,
    /// How many had the same shape.
    pub count: usize,
}

#[derive(Clone, Copy)]
struct QuadShape {
    /// The five shorter distances over the longest, rising.
    ratios: [f32; 5],
    size: f32,
}

struct ImageQuad {
    stars: [usize; 4],
    shape: QuadShape,
    /// The distance of its farthest star from the frame's centre, over its size.
    reach: f32,
    /// By how much its shape may be off without any distortion.
    least_error: f32,
}

/// Lists a frame's quads under every cell that their shapes may truly lie in.
struct QuadTable {
    starts: Vec<u32>,
    quads: Vec<u32>,
}

/// A frame's quads, ready to be matched.
pub struct QuadMatcher<'a> {
    image: &'a ImageStars,
    quads: Vec<ImageQuad>,
    /// One for each of `MAX_ERRORS`.
    tables: [QuadTable; 2],
}

impl<'a> QuadMatcher<'a> {
    pub fn new(image: &'a ImageStars) -> Self {
        let centre = image.shape.centre();
        let radii =
            Vec::from_iter(image.stars.iter().map(|star| distance_squared(star.position, centre).sqrt()));
        let points = Vec::from_iter(
            image
                .stars
                .iter()
                .take(QUAD_STARS)
                .map(|star| [star.position[0] as f32, star.position[1] as f32, 0.0]),
        );
        let is_central = |star: usize| {
            radii[..star].iter().filter(|&&radius| radius < radii[star]).count() < MAX_BRIGHTER_WITHIN
        };
        let mut groups = Vec::new();
        for (star, neighbours) in nearest_brighter::<IMAGE_NEIGHBOURS>(&points).iter().enumerate() {
            if is_central(star) {
                groups.extend(quads_of(star, neighbours).map(|mut stars| {
                    stars.sort_unstable();
                    stars
                }));
            }
        }
        groups.sort_unstable();
        groups.dedup();
        let quads = Vec::from_iter(groups.into_iter().map(|stars| {
            let shape = QuadShape::of(stars.map(|star| points[star]));
            ImageQuad {
                stars: in_order_of_shape(stars, &points),
                shape,
                reach: stars.iter().map(|&star| radii[star] as f32).fold(0.0, f32::max) / shape.size,
                least_error: SHAPE_ERROR + CENTROID_ERROR / shape.size,
            }
        }));
        Self { image, tables: MAX_ERRORS.map(|error| QuadTable::new(&quads, error)), quads }
    }

    pub fn search(&self, patterns: &StarPatterns) -> QuadMatches {
        let at_star = |(star, neighbours)| self.matches_at(star, neighbours, patterns);
        let mut supported: Vec<_> =
            patterns.neighbours.par_iter().enumerate().flat_map_iter(at_star).collect();
        let count = supported.len();
        supported.retain(|found| found.support > MIN_SUPPORT);
        supported.sort_by(|a, b| b.support.total_cmp(&a.support));
        QuadMatches { supported, count }
    }

    fn matches_at(&self, star: usize, neighbours: &[u16; 4], patterns: &StarPatterns) -> Vec<QuadMatch> {
        let mut found = Vec::new();
        let [a, b, c, d] = neighbours.map(usize::from);
        for stars in [[star, a, b, c], [star, a, b, d], [star, a, c, d], [star, b, c, d]] {
            let shape = QuadShape::of(stars.map(|star| patterns.directions[star]));
            let class = usize::from(shape.size > WIDE_QUAD);
            for &quad in self.tables[class].near(&shape) {
                let quad = &self.quads[quad as usize];
                let angle = quad.reach * shape.size;
                let error = (quad.least_error + LENS_ERROR * angle * angle).min(MAX_ERRORS[class]);
                let is_alike = |index: usize| (shape.ratios[index] - quad.shape.ratios[index]).abs() < error;
                // The table has not looked at the first two of these.
                if [2, 4, 0, 1, 3].into_iter().all(is_alike) && angle < MAX_ANGLE {
                    let stars = in_order_of_shape(stars, &patterns.directions);
                    found.push(self.paired(quad, stars, error.into(), patterns));
                }
            }
        }
        found
    }

    /// Looks for the catalogue's neighbours of a quad in the frame. They are brighter, so they should be there.
    fn paired(&self, quad: &ImageQuad, stars: [usize; 4], error: f64, patterns: &StarPatterns) -> QuadMatch {
        let ImageStars { shape, stars: seen, .. } = self.image;
        let direction = |star: usize| patterns.directions[star].map(f64::from);
        let pairs: [_; 4] = from_fn(|index| (quad.stars[index], direction(stars[index])));
        let placed = pairs.map(|(star, direction)| (seen[star].position, direction));
        let similarity = SkySimilarity::about(pairs[0].1, &placed);
        let mut around =
            Vec::from_iter(stars.iter().flat_map(|&star| patterns.neighbours[star].map(usize::from)));
        around.sort_unstable();
        around.dedup();
        around.retain(|star| !stars.contains(star));
        let faintest = quad.stars.into_iter().max().unwrap_or(0);
        let bright = &seen[..seen.len().min(2 * faintest + 10)];
        let log_odds = |position: [f64; 2]| {
            let span = distance_squared(position, placed[0].0).sqrt().max(quad.shape.size.into());
            let radius = 2.0 * error * span * span / f64::from(quad.shape.size);
            let chance = bright.len() as f64 * PI * radius * radius / shape.pixels() as f64;
            let is_seen =
                bright.iter().any(|star| distance_squared(star.position, position) < radius * radius);
            if chance > 0.5 { 0.0 } else { (if is_seen { 0.5 / chance } else { 0.5 }).ln() }
        };
        let positions = around.into_iter().map(|star| similarity.position(&direction(star)));
        QuadMatch { pairs, support: positions.filter(|&position| shape.holds(position)).map(log_odds).sum() }
    }
}

impl QuadShape {
    #[inline(always)]
    fn of([a, b, c, d]: [[f32; 3]; 4]) -> Self {
        let mut sides = [[a, b], [a, c], [a, d], [b, c], [b, d], [c, d]].map(|[from, to]| distance(from, to));
        // A sorting network, which has no branch to mispredict.
        for [low, high] in
            [[0, 5], [1, 3], [2, 4], [1, 2], [3, 4], [0, 3], [2, 5], [0, 1], [2, 3], [4, 5], [1, 2], [3, 4]]
        {
            let (one, other) = (sides[low], sides[high]);
            (sides[low], sides[high]) =
                (if one < other { one } else { other }, if one < other { other } else { one });
        }
        Self { ratios: from_fn(|index| sides[index] / sides[5]), size: sides[5] }
    }

    /// Its cell along each axis of the table, once `offset` is added to its ratios.
    fn cell(&self, offset: f32) -> [usize; 3] {
        [0, 1, 3].map(|index| (((self.ratios[index] + offset) * CELLS as f32) as usize).min(CELLS - 1))
    }
}

impl QuadTable {
    fn new(quads: &[ImageQuad], error: f32) -> Self {
        let mut entries = Vec::new();
        for (index, quad) in (0..).zip(quads) {
            let (low, high) = (quad.shape.cell(-error), quad.shape.cell(error));
            for (x, y) in (low[0]..=high[0]).flat_map(|x| (low[1]..=high[1]).map(move |y| (x, y))) {
                entries.extend((low[2]..=high[2]).map(|z| (Self::place([x, y, z]), index)));
            }
        }
        // A counting sort.
        let (mut starts, mut quads) = (vec![0; CELLS.pow(3) + 1], vec![0; entries.len()]);
        entries.iter().for_each(|&(place, _)| starts[place] += 1);
        (1..starts.len()).for_each(|place| starts[place] += starts[place - 1]);
        for (place, quad) in entries {
            starts[place] -= 1;
            quads[starts[place] as usize] = quad;
        }
        Self { starts, quads }
    }

    fn near(&self, shape: &QuadShape) -> &[u32] {
        let place = Self::place(shape.cell(0.0));
        &self.quads[self.starts[place] as usize..self.starts[place + 1] as usize]
    }

    fn place([x, y, z]: [usize; 3]) -> usize {
        (x * CELLS + y) * CELLS + z
    }
}

/// A star with every three of its neighbours.
fn quads_of(star: usize, neighbours: &[u16]) -> impl Iterator<Item = [usize; 4]> {
    let triples =
        (0..neighbours.len()).flat_map(|c| (0..c).flat_map(move |b| (0..b).map(move |a| [a, b, c])));
    triples
        .map(|triple| triple.map(|index| usize::from(neighbours[index])))
        .map(move |[a, b, c]| [star, a, b, c])
}

/// From the innermost star to the outermost, so that two quads of one shape list theirs alike.
fn in_order_of_shape(stars: [usize; 4], points: &[[f32; 3]]) -> [usize; 4] {
    let mut keyed = stars
        .map(|star| (stars.iter().map(|&other| distance(points[star], points[other])).sum::<f32>(), star));
    keyed.sort_by(|a, b| a.0.total_cmp(&b.0));
    keyed.map(|(_, star)| star)
}

#[inline(always)]
fn distance(from: [f32; 3], to: [f32; 3]) -> f32 {
    ((from[0] - to[0]).powi(2) + (from[1] - to[1]).powi(2) + (from[2] - to[2]).powi(2)).sqrt()
}
