//! The search on a GPU: one launch, whose blocks meet at a barrier twice a round.

use anyhow::{Context, Result};

use super::{WeightedGraph, ensure_room};
use crate::backend::cuda::{CudaArena, DevicePointer, Gpu, GpuStreams, LaunchGrid, StreamMode};
use crate::core::buffer::zeroed;

const SEARCH_THREADS: usize = 1024;

/// The memory of a search. Mirrors `CudaPathSearch` in `kernels/paths/search.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CudaPathSearch {
    distances: DevicePointer<f64>,
    pending: DevicePointer<u32>,
    taken: DevicePointer<[u64; 2]>,
    tallies: DevicePointer<[u64; 4]>,
    arrivals: DevicePointer<u32>,
    vertices: u32,
    source: u32,
}

impl CudaPathSearch {
    /// What a kernel that searches must be launched with.
    pub const GRID: LaunchGrid = LaunchGrid::resident(SEARCH_THREADS);

    /// For graphs of this many vertices, of which `source` is one.
    pub fn new(vertices: usize, source: u32, arena: &mut CudaArena) -> Result<Self> {
        Ok(Self {
            distances: arena.zeros(vertices)?,
            pending: arena.zeros(vertices.div_ceil(32))?,
            taken: arena.zeros(vertices)?,
            tallies: arena.zeros(2)?,
            arrivals: arena.zeros(1)?,
            vertices: u32::try_from(vertices)?,
            source,
        })
    }
}

/// Mirrors `WeightedGraph` in `kernels/paths/graph.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
struct CudaWeightedGraph {
    first_arcs: DevicePointer<u32>,
    heads: DevicePointer<u32>,
    weights: DevicePointer<f64>,
}

/// A graph on a GPU, ready to be searched.
pub struct CudaPathSolver {
    // First, so that the device is idle before its memory is freed.
    transfer: GpuStreams,
    graph: CudaWeightedGraph,
    search: CudaPathSearch,
    _arena: CudaArena,
}

impl CudaPathSolver {
    pub(super) fn new(graph: &WeightedGraph, gpu: &Gpu) -> Result<Self> {
        ensure_room(
            WeightedGraph::bytes(graph.vertices(), graph.arcs()),
            gpu.memory()?.0,
            &format!("memory on {gpu}"),
        )
        .context("try --device cpu")?;
        let (arena, (graph, search)) = CudaArena::build(gpu, |arena| {
            let copy = CudaWeightedGraph {
                first_arcs: arena.copy(&graph.first_arcs)?,
                heads: arena.copy(&graph.heads)?,
                weights: arena.copy(&graph.weights)?,
            };
            Ok((copy, CudaPathSearch::new(graph.vertices(), 0, arena)?))
        })?;
        Ok(Self { transfer: GpuStreams::new(gpu, StreamMode::Single)?, graph, search, _arena: arena })
    }

    pub(super) fn search(&mut self, source: u32) -> Result<()> {
        let search = CudaPathSearch { source, ..self.search };
        // SAFETY: both structs mirror the kernel's, and `WeightedGraph::new` keeps every arc within the graph.
        self.transfer
            .run(|gpu| unsafe { gpu.launch("paths_in_graph", CudaPathSearch::GRID, self.graph, search) })
    }

    pub(super) fn distances(&self) -> Result<Vec<f64>> {
        let mut distances = zeroed(self.search.vertices as usize)?;
        // SAFETY: both have one value per vertex.
        unsafe { self.transfer.read(self.search.distances, &mut distances) }?;
        Ok(distances)
    }
}
