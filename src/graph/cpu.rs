//! The search on the CPU: the pending vertices are a list, which each round shares among the threads.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::Result;
use rayon::prelude::*;

use super::{Arcs, FIRST_WIDTH, MAX_WIDTH_FACTOR, MIN_WIDTH_FACTOR};
use crate::backend::cpu::CpuArena;

/// A round looks at every pending vertex, and is worth that if it follows this many arcs for each.
const ARCS_PER_PENDING: f64 = 1.0;
/// Pending vertices per unit of parallel work.
const CHUNK_VERTICES: usize = 1024;

/// The memory of a search, and its result.
pub struct CpuPathSearch {
    /// The bits of each distance. Distances are not negative, so their bits sort as they do.
    distances: Vec<AtomicU64>,
    /// All false between searches.
    is_pending: Vec<AtomicBool>,
}

/// What one chunk of the pending vertices leaves after a round.
struct PathChunkResult {
    pending: Vec<u32>,
    arcs: usize,
    nearest_left: f64,
    nearest_reached: f64,
}

impl CpuPathSearch {
    /// For graphs of this many vertices.
    pub fn new(vertices: usize, arena: &mut CpuArena) -> Result<Self> {
        Ok(Self { distances: arena.zeros(vertices)?, is_pending: arena.zeros(vertices)? })
    }

    /// The distance from the last source; infinite where there is no path.
    #[inline(always)]
    pub fn distance(&self, vertex: u32) -> f64 {
        f64::from_bits(self.distances[vertex as usize].load(Relaxed))
    }

    /// Finds the distances from `source`.
    pub fn run(&mut self, graph: &impl Arcs, source: u32) {
        self.distances.par_iter_mut().for_each(|distance| *distance.get_mut() = f64::INFINITY.to_bits());
        *self.distances[source as usize].get_mut() = 0;
        // On one of the pool's threads, so that a small round wakes no other.
        rayon::scope(|_| self.rounds(graph, source));
    }

    /// Each round settles the nearest pending vertex for good, so the loop ends.
    fn rounds(&self, graph: &impl Arcs, source: u32) {
        let (mut pending, mut nearest, mut width) = (vec![source], 0.0, 0.0);
        while !pending.is_empty() {
            let chunks: Vec<PathChunkResult> = pending
                .par_chunks(CHUNK_VERTICES)
                .map(|chunk| self.relax(graph, chunk, nearest + width))
                .collect();
            let least = |of: fn(&PathChunkResult) -> f64| chunks.iter().map(of).fold(f64::INFINITY, f64::min);
            let nearest_left = least(|chunk| chunk.nearest_left);
            let arcs: usize = chunks.iter().map(|chunk| chunk.arcs).sum();
            let wanted = ARCS_PER_PENDING * pending.len() as f64;
            width = next_width(width, wanted / arcs as f64, nearest_left - nearest);
            nearest = nearest_left.min(least(|chunk| chunk.nearest_reached));
            pending.clear();
            chunks.iter().for_each(|chunk| pending.extend_from_slice(&chunk.pending));
        }
    }

    /// Follows the arcs of those `vertices` that are no farther than `bound`.
    fn relax(&self, graph: &impl Arcs, vertices: &[u32], bound: f64) -> PathChunkResult {
        let mut pending = Vec::with_capacity(2 * vertices.len());
        let (mut arcs, mut nearest_left, mut nearest_reached) = (0, f64::INFINITY, f64::INFINITY);
        for &vertex in vertices {
            let distance = self.distance(vertex);
            if distance > bound {
                pending.push(vertex);
                nearest_left = nearest_left.min(distance);
                continue;
            }
            // Whoever lowers the distance after this lists the vertex again. Whoever did before is
            // seen, because the distance is read anew.
            self.is_pending[vertex as usize].swap(false, AcqRel);
            graph.follow(vertex, self.distance(vertex), |head, distance| {
                arcs += 1;
                if distance < self.distance(head) {
                    self.distances[head as usize].fetch_min(distance.to_bits(), Relaxed);
                    nearest_reached = nearest_reached.min(distance);
                    if !self.is_pending[head as usize].swap(true, AcqRel) {
                        pending.push(head);
                    }
                }
            });
        }
        PathChunkResult { pending, arcs, nearest_left, nearest_reached }
    }
}

/// `gap` lies between the nearest vertex that the round took and the nearest that it left.
fn next_width(width: f64, wanted_over_done: f64, gap: f64) -> f64 {
    if wanted_over_done < 1.0 {
        width * wanted_over_done.max(MIN_WIDTH_FACTOR)
    } else if gap.is_infinite() {
        width
    } else if width > 0.0 {
        width * wanted_over_done.min(MAX_WIDTH_FACTOR)
    } else {
        gap * FIRST_WIDTH
    }
}
