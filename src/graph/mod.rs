//! Weighted graphs, and the shortest paths from one vertex to all others.
//!
//! A vertex is *pending* from when its distance falls until its arcs are followed. Each round takes
//! the pending vertices within some *width* of the nearest, and follows their arcs in parallel. A
//! width of 0 is Dijkstra's method, which wastes no work, and an infinite one is Bellman and Ford's,
//! which needs the fewest rounds. The width is steered so that a round has just enough to do.
//!
//! Rounded addition is monotonic, so every order of work ends in the same distances, bit for bit.

pub mod cpu;
pub mod rmat;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use crate::backend::Device;
use crate::backend::cpu::CpuArena;
use crate::backend::cuda::{CudaArena, DevicePointer, Gpu, GpuStreams, LaunchGrid, StreamMode};
use crate::core::buffer::zeroed;
use crate::core::edge::{Edge, MAX_ARCS, ensure_graph_fits};
use crate::core::memory::free_memory;
use cpu::CpuPathSearch;

const SEARCH_THREADS: usize = 1024;
/// The most that the width changes from one round to the next.
const MAX_WIDTH_FACTOR: f64 = 2.0;
const MIN_WIDTH_FACTOR: f64 = 0.125;
/// The first width, as a fraction of the gap between the two nearest vertices. It errs on the narrow
/// side, since hubs may lie just beyond them.
const FIRST_WIDTH: f64 = 0.015625;

/// What the CPU's search needs to know of a graph.
pub trait Arcs: Sync {
    /// Calls `visit` with each vertex that an arc of `vertex` leads to, and its distance that way.
    /// That must not be below `distance`; NaN means that there is no arc.
    fn follow(&self, vertex: u32, distance: f64, visit: impl FnMut(u32, f64));
}

/// A graph as compressed rows: the arcs of each vertex lie together.
pub struct WeightedGraph {
    /// The index of each vertex's first arc, and then the number of arcs.
    first_arcs: Vec<u32>,
    heads: Vec<u32>,
    weights: Vec<f64>,
}

impl WeightedGraph {
    /// Bytes that a graph and its search take, on either device.
    fn bytes(vertices: usize, arcs: usize) -> usize {
        32 * vertices + 12 * arcs
    }

    /// Each edge is one arc, or two if `undirected`. Their ends must be below `vertices`.
    pub fn new(vertices: usize, edges: &[Edge], undirected: bool) -> Result<Self> {
        let ways = 1 + usize::from(undirected);
        let count = ways * edges.len();
        ensure!(
            vertices.max(count) <= MAX_ARCS,
            "the graph has {vertices} vertices and {count} arcs, and the limit of each is {MAX_ARCS}"
        );
        ensure_graph_fits(Self::bytes(vertices, count), free_memory(), "memory")?;
        let arcs = || edges.iter().flat_map(|edge| (0..ways).map(move |way| (edge, way)));

        // Each vertex's entry first marks the end of its arcs, and moves back as they are filled in.
        let mut first_arcs = zeroed::<u32>(vertices + 1)?;
        arcs().for_each(|(edge, way)| first_arcs[edge.ends[way] as usize] += 1);
        (0..vertices).for_each(|vertex| first_arcs[vertex + 1] += first_arcs[vertex]);
        let (mut heads, mut weights) = (zeroed(count)?, zeroed(count)?);
        for (edge, way) in arcs() {
            let arc = &mut first_arcs[edge.ends[way] as usize];
            *arc -= 1;
            (heads[*arc as usize], weights[*arc as usize]) = (edge.ends[1 - way], edge.weight);
        }
        Ok(Self { first_arcs, heads, weights })
    }

    /// How many vertices it has.
    pub fn vertices(&self) -> usize {
        self.first_arcs.len() - 1
    }

    /// How many arcs it has.
    pub fn arcs(&self) -> usize {
        self.heads.len()
    }

    /// The numbers of a vertex's arcs.
    pub fn arcs_of(&self, vertex: u32) -> Range<usize> {
        self.first_arcs[vertex as usize] as usize..self.first_arcs[vertex as usize + 1] as usize
    }
}

impl Arcs for WeightedGraph {
    #[inline(always)]
    fn follow(&self, vertex: u32, distance: f64, mut visit: impl FnMut(u32, f64)) {
        let arcs = self.arcs_of(vertex);
        for (&head, weight) in self.heads[arcs.clone()].iter().zip(&self.weights[arcs]) {
            visit(head, distance + weight);
        }
    }
}

/// A vertex whose arcs a round follows on a GPU. The round numbers all its arcs consecutively.
#[repr(C, align(16))]
#[derive(Clone, Copy)]
struct FrontierVertex {
    distance: f64,
    arcs_before: u32,
    /// Added to the round's number of an arc, it gives the graph's.
    to_graph: u32,
}

/// What all threads add up in one round.
#[repr(C)]
#[derive(Clone, Copy)]
struct PathRoundTotals {
    /// Vertices in the upper half and arcs in the lower, so that one atomic claims both.
    taken: u64,
    pending: u64,
    nearest_left: f64,
    nearest_reached: f64,
}

/// The memory of a search on a GPU. It is one launch, whose blocks meet at a barrier twice a round.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CudaPathSearch {
    distances: DevicePointer<f64>,
    /// One bit per vertex.
    pending: DevicePointer<u32>,
    taken: DevicePointer<FrontierVertex>,
    /// For even and odd rounds.
    tallies: DevicePointer<PathRoundTotals>,
    /// The counter of the barrier.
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

/// A [`WeightedGraph`] in device memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CudaWeightedGraph {
    first_arcs: DevicePointer<u32>,
    heads: DevicePointer<u32>,
    weights: DevicePointer<f64>,
}

/// Searches one graph on one device, from any number of sources in turn.
pub enum PathSolver<'a> {
    Cpu(&'a WeightedGraph, CpuPathSearch),
    /// The streams come first, so that the device is idle before the arena's memory is freed.
    Cuda(Box<GpuStreams>, CudaWeightedGraph, CudaPathSearch, #[expect(dead_code)] CudaArena),
}

impl<'a> PathSolver<'a> {
    /// Allocates what a search needs. A GPU gets a copy of the graph.
    pub fn new(graph: &'a WeightedGraph, device: &Device) -> Result<Self> {
        let on_cpu =
            || Ok(Self::Cpu(graph, CpuArena::build(|arena| CpuPathSearch::new(graph.vertices(), arena))?));
        let Device::Cuda(gpu) = device else { return on_cpu() };
        match Self::on_gpu(graph, gpu) {
            Err(cause) if gpu.is_optional() => {
                warn!("using {}: {}", Device::Cpu, cause.root_cause());
                on_cpu()
            }
            solver => solver,
        }
    }

    fn on_gpu(graph: &WeightedGraph, gpu: &Gpu) -> Result<Self> {
        gpu.ensure_allows_long_launch()?;
        let bytes = WeightedGraph::bytes(graph.vertices(), graph.arcs());
        ensure_graph_fits(bytes, gpu.memory()?.0, &format!("memory on {gpu}")).context("try --device cpu")?;
        let (arena, (graph, search)) = CudaArena::build(gpu, |arena| {
            let copy = CudaWeightedGraph {
                first_arcs: arena.copy(&graph.first_arcs)?,
                heads: arena.copy(&graph.heads)?,
                weights: arena.copy(&graph.weights)?,
            };
            Ok((copy, CudaPathSearch::new(graph.vertices(), 0, arena)?))
        })?;
        Ok(Self::Cuda(Box::new(GpuStreams::new(gpu, StreamMode::Single)?), graph, search, arena))
    }

    /// Finds the distances from `source`, which must be a vertex, and leaves them on the device.
    pub fn search(&mut self, source: u32) -> Result<()> {
        match self {
            Self::Cpu(graph, search) => search.run(*graph, source),
            Self::Cuda(streams, graph, search, _) => {
                search.source = source;
                // SAFETY: `WeightedGraph::new` keeps every arc within the graph.
                streams.run(|gpu| unsafe {
                    gpu.queue(kernel::paths_in_graph, CudaPathSearch::GRID, *graph, *search)
                })?;
            }
        }
        Ok(())
    }

    /// The distances of the last search, by vertex; infinite where there is no path.
    pub fn distances(&self) -> Result<Vec<f64>> {
        match self {
            Self::Cpu(graph, search) => {
                Ok((0..graph.vertices() as u32).map(|vertex| search.distance(vertex)).collect())
            }
            Self::Cuda(streams, _, search, _) => {
                let mut distances = zeroed(search.vertices as usize)?;
                // SAFETY: both have one value per vertex.
                unsafe { streams.read(search.distances, &mut distances) }?;
                Ok(distances)
            }
        }
    }
}

crate::backend::cuda::kernels! { paths_in_graph: fn(CudaWeightedGraph, CudaPathSearch) }
crate::core::share_with_cuda!("graph");
