//! Each star's nearest brighter neighbours, of which the solver makes its patterns.

use std::borrow::Cow;

use rayon::prelude::*;

use super::cells::CatalogueStar;
use super::embedded::EmbeddedStars;

/// Stars, of which the first have their neighbours listed.
pub struct StarPatterns {
    pub directions: Cow<'static, [[f32; 3]]>,
    pub neighbours: Cow<'static, [[u16; 4]]>,
}

impl StarPatterns {
    pub fn embedded() -> Self {
        let EmbeddedStars { directions, neighbours, .. } = EmbeddedStars::get();
        Self { directions: directions.into(), neighbours: neighbours.into() }
    }

    /// Takes up to 65,536 stars, the brightest first.
    pub fn of(stars: &[CatalogueStar]) -> Self {
        let directions = Vec::from_iter(stars.iter().map(|star| star.direction.map(|part| part as f32)));
        Self { neighbours: nearest_brighter(&directions).into(), directions: directions.into() }
    }
}

/// For each point, the `N` nearest of those before it. The first few have each other. Too few points have none.
pub fn nearest_brighter<const N: usize>(points: &[[f32; 3]]) -> Vec<[u16; N]> {
    let range = |axis: usize| {
        let parts = || points.iter().map(|point| point[axis]);
        parts().fold(f32::MIN, f32::max) - parts().fold(f32::MAX, f32::min)
    };
    let axis = (0..3).max_by(|&a, &b| range(a).total_cmp(&range(b))).unwrap_or(0);
    let (mut neighbours, mut sorted) = (Vec::new(), Vec::<(u16, [f32; 3])>::new());
    // The points join a list along that axis in ever larger batches, so that at least half of it comes before each.
    while points.len() > N && sorted.len() < points.len() {
        let batch = sorted.len()..points.len().min(2 * sorted.len() + N + 1);
        sorted.extend(batch.clone().map(|index| (index as u16, points[index])));
        sorted.sort_by(|a, b| a.1[axis].total_cmp(&b.1[axis]));
        neighbours.par_extend(batch.into_par_iter().map(|own| nearest_in(&sorted, axis, own, points[own])));
    }
    neighbours
}

fn nearest_in<const N: usize>(
    sorted: &[(u16, [f32; 3])],
    axis: usize,
    own: usize,
    point: [f32; 3],
) -> [u16; N] {
    let mut nearest = [(f32::INFINITY, 0); N];
    let mut is_within_reach = |&(index, other): &(u16, [f32; 3])| {
        let squared: f32 = (0..3).map(|axis| (other[axis] - point[axis]).powi(2)).sum();
        if squared < nearest[N - 1].0 && usize::from(index) != own && usize::from(index) <= own.max(N) {
            nearest[N - 1] = (squared, index);
            nearest.sort_by(|a, b| a.0.total_cmp(&b.0));
        }
        (other[axis] - point[axis]).powi(2) < nearest[N - 1].0
    };
    let (below, above) = sorted.split_at(sorted.partition_point(|other| other.1[axis] < point[axis]));
    // Outward both ways, until the distance along the axis alone is too large.
    for step in 0.. {
        let sides = [below.iter().nth_back(step), above.get(step)];
        if sides.map(|other| other.is_some_and(&mut is_within_reach)) == [false; 2] {
            break;
        }
    }
    nearest.map(|(_, index)| index)
}
