//! The search on a GPU: one launch, whose blocks meet at a barrier twice a round.

use anyhow::{Context, Result};

use super::{Graph, ensure_room};
use crate::backend::cuda::{Arena, Gpu, Grid, Pointer, Streams, Transfer};
use crate::buffer::zeroed;

const SEARCH_THREADS: usize = 1024;

/// The memory of a search. Mirrors `Search` in `kernels/paths/search.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Search {
    distances: Pointer<f64>,
    pending: Pointer<u32>,
    taken: Pointer<[u64; 2]>,
    tallies: Pointer<[u64; 4]>,
    arrivals: Pointer<u32>,
    vertices: u32,
    source: u32,
}

impl Search {
    /// What a kernel that searches must be launched with.
    pub const GRID: Grid = Grid::resident(SEARCH_THREADS);

    /// For graphs of this many vertices, of which `source` is one.
    pub fn new(vertices: usize, source: u32, arena: &mut Arena) -> Result<Self> {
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

/// Mirrors `Graph` in `kernels/paths/graph.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
struct CudaGraph {
    first_arcs: Pointer<u32>,
    heads: Pointer<u32>,
    weights: Pointer<f64>,
}

/// A graph on a GPU, ready to be searched.
pub struct Solver {
    // First, so that the device is idle before its memory is freed.
    transfer: Transfer,
    graph: CudaGraph,
    search: Search,
    _arena: Arena,
}

impl Solver {
    pub(super) fn new(graph: &Graph, gpu: &Gpu) -> Result<Self> {
        ensure_room(
            Graph::bytes(graph.vertices(), graph.arcs()),
            gpu.memory()?.0,
            &format!("memory on {gpu}"),
        )
        .context("try --device cpu")?;
        let (arena, (graph, search)) = Arena::build(gpu, |arena| {
            let copy = CudaGraph {
                first_arcs: arena.copy(&graph.first_arcs)?,
                heads: arena.copy(&graph.heads)?,
                weights: arena.copy(&graph.weights)?,
            };
            Ok((copy, Search::new(graph.vertices(), 0, arena)?))
        })?;
        Ok(Self { transfer: Transfer::new(gpu, Streams::Single)?, graph, search, _arena: arena })
    }

    pub(super) fn search(&mut self, source: u32) -> Result<()> {
        let search = Search { source, ..self.search };
        // SAFETY: both structs mirror the kernel's, and `Graph::new` keeps every arc within the graph.
        self.transfer.run(|gpu| unsafe { gpu.launch("paths_in_graph", Search::GRID, self.graph, search) })
    }

    pub(super) fn distances(&self) -> Result<Vec<f64>> {
        let mut distances = zeroed(self.search.vertices as usize)?;
        // SAFETY: both have one value per vertex.
        unsafe { self.transfer.read(self.search.distances, &mut distances) }?;
        Ok(distances)
    }
}
