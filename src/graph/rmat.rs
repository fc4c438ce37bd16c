//! R-MAT graphs (Chakrabarti, Zhan and Faloutsos, 2004): a few hubs and many leaves, as in social networks.

use anyhow::Result;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rayon::prelude::*;

use crate::core::buffer::zeroed;
use crate::core::edge::{Edge, ensure_graph_fits};
use crate::core::memory::free_memory;

/// The chances of the matrix's quadrants, 0.57, 0.19, 0.19 and 0.05, added up: those of Graph 500.
const QUADRANTS: [f32; 3] = [0.57, 0.76, 0.95];
const EDGES_PER_VERTEX: usize = 16;
/// Edges that come from one stream of random numbers.
const EDGES_PER_STREAM: usize = 1 << 14;

/// The edges among `2^scale` vertices, which are numbered at random. Weights are uniform from 0 to 1.
pub fn rmat(scale: u32, seed: u64) -> Result<Vec<Edge>> {
    ensure_graph_fits((EDGES_PER_VERTEX * size_of::<Edge>()) << scale, free_memory(), "memory")?;
    let mut edges = zeroed::<Edge>(EDGES_PER_VERTEX << scale)?;
    let mut labels: Vec<u32> = (0..1 << scale).collect();
    labels.shuffle(&mut Pcg64::seed_from_u64(seed));
    edges.par_chunks_mut(EDGES_PER_STREAM).enumerate().for_each(|(batch, edges)| {
        let mut random = Pcg64::seed_from_u64(seed ^ (batch as u64 + 1) << 32);
        edges.fill_with(|| {
            let ends = (0..scale).fold([0, 0], |[row, column], _| {
                let draw: f32 = random.random();
                let quadrant = QUADRANTS.iter().filter(|&&chance| draw >= chance).count();
                [2 * row + quadrant / 2, 2 * column + quadrant % 2]
            });
            Edge { ends: ends.map(|end| labels[end]), weight: random.random() }
        });
    });
    Ok(edges)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_hub_has_the_share_that_the_chances_give() {
        let (edges, mut degrees) = (rmat(12, 1).unwrap(), [0.0; 1 << 12]);
        edges.iter().flat_map(|edge| edge.ends).for_each(|end| degrees[end as usize] += 1.0);
        let (largest, expected) = (degrees.into_iter().fold(0.0, f64::max), 32.0 * (2.0 * 0.76f64).powi(12));
        assert!((largest - expected).abs() < 5.0 * expected.sqrt(), "{largest}, not {expected}");
    }
}
