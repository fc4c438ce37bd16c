//! The edges of a graph, and the limits on its size, which its file formats and its search share.

use anyhow::{Result, ensure};
use bytemuck::Zeroable;

/// The most vertices of a graph, and the most arcs.
pub const MAX_ARCS: usize = 1 << 31;

/// A link between two vertices, which are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Zeroable)]
pub struct Edge {
    /// From and to.
    pub ends: [u32; 2],
    /// Finite, and not negative.
    pub weight: f64,
}

/// Refuses a graph that needs more bytes than `memory` has free.
pub fn ensure_graph_fits(needed: usize, free: usize, memory: &str) -> Result<()> {
    let (needed_mib, free_mib) = (needed.div_ceil(1 << 20), free >> 20);
    ensure!(needed <= free, "the graph needs {needed_mib} MiB of {memory}, but only {free_mib} MiB is free");
    Ok(())
}
