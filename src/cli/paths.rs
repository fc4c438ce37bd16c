//! `skysift paths`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use tracing::info;

use super::common::{CommandOutcome, DeviceFlags, printed};
use crate::formats::graph::{self, GraphFile, VertexNumbering};
use crate::graph::{PathSolver, WeightedGraph};
use crate::pipeline::PlanError;

/// Find the shortest distances from one vertex of a graph to all others
#[derive(clap::Args)]
pub struct Args {
    /// A DIMACS .gr file, a Matrix Market file, or a list of edges as FROM TO or FROM TO WEIGHT; may be gzipped
    graph: PathBuf,
    /// The vertex to start from, as the file numbers it
    #[arg(long, value_name = "V")]
    source: u64,
    /// Let every edge go both ways, as those of a symmetric matrix always do
    #[arg(long)]
    undirected: bool,
    /// Where to write the CSV `vertex,distance`, with `inf` for what can't be reached [default: standard output]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(args: &Args) -> Result<CommandOutcome> {
    if args.output.as_deref().is_some_and(|output| is_same_file(output, &args.graph)) {
        return Err(PlanError::new("--output", "that is the graph itself; name another file").into());
    }
    args.device.start_threads()?;
    let device = args.device.open()?;
    let GraphFile { numbering, edges, undirected } = graph::read(&args.graph)?;
    let source = numbering.vertex(args.source).map_err(|error| PlanError::new("--source", error))?;
    let graph = WeightedGraph::new(numbering.vertices(), &edges, undirected || args.undirected)?;
    drop(edges);

    let mut solver = PathSolver::new(&graph, &device)?;
    let started = Instant::now();
    solver.search(source)?;
    let (elapsed, distances) = (started.elapsed(), solver.distances()?);
    let reached = distances.iter().filter(|distance| distance.is_finite()).count();
    info!("reached {reached} of {} vertices, over {} arcs, in {elapsed:.1?}", graph.vertices(), graph.arcs());

    match &args.output {
        Some(path) => File::create(path)
            .and_then(|file| write_table(file, &numbering, &distances))
            .with_context(|| format!("can't write {}", path.display()))?,
        None => printed(write_table(io::stdout().lock(), &numbering, &distances))?,
    }
    Ok(CommandOutcome::Done)
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// Each distance has the fewest digits that read back as the same number.
fn write_table(into: impl Write, numbering: &VertexNumbering, distances: &[f64]) -> io::Result<()> {
    let mut into = BufWriter::new(into);
    writeln!(into, "vertex,distance")?;
    for (vertex, distance) in distances.iter().enumerate() {
        writeln!(into, "{},{distance}", numbering.number(vertex))?;
    }
    into.flush()
}
