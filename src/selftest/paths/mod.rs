//! The trials of `paths`, on frames and on graphs.

#[cfg(test)]
mod tests;

use std::f32::consts::PI;
use std::time::Instant;

use anyhow::Result;
use rand::SeedableRng;
use rand::seq::IteratorRandom;
use rand_pcg::Pcg64;

use super::case::worst;
use super::{ODD, SelfTest, SpeedFigure, TestCase, ToleranceCheck};
use crate::backend::Device;
use crate::core::frame::Shape;
use crate::graph::{PathSolver, WeightedGraph};
use crate::simulate::rmat;
use crate::stages::Config;
use crate::stages::ops::paths::{self, PixelCost};

pub const ENTRY: SelfTest = SelfTest { name: "paths", compare, time };

const USUAL_FRAME: Shape = Shape { width: 2048, height: 2048 };
/// Of the graphs that are timed. The larger takes 3 GiB, and is left to GPUs.
const SCALES: [u32; 2] = [20, 22];
const SOURCES: usize = 8;

/// The row of an arch that spans the frame.
fn arch(shape: Shape, x: usize) -> f32 {
    (shape.height - 1) as f32 * (0.8 - 0.6 * (PI * x as f32 / shape.width as f32).sin())
}

/// Noise from 0 to 1 with a trail along the arch, which is dark for a tenth of the way, and the stage
/// that traces it.
fn trail(shape: Shape, cost: PixelCost) -> Result<TestCase> {
    let mut pixels = TestCase::random(shape, 1)?;
    for (pixel, value) in pixels.iter_mut().enumerate() {
        let (x, y) = (pixel % shape.width, pixel / shape.width);
        let is_lit = 30 * x / shape.width % 10 != 5 && (y as f32 - arch(shape, x)).abs() < 1.5;
        *value += if is_lit { 2.0 } else { 0.0 };
    }
    let [from, to] = [0, shape.width - 1].map(|x| Some([x as u32, arch(shape, x) as u32]));
    Ok(TestCase::new(Config::Paths(paths::Config { from, to, cost }), shape, pixels))
}

/// An undirected R-MAT graph, and some vertices of it that have arcs.
fn network(scale: u32) -> Result<(WeightedGraph, Vec<u32>)> {
    let graph = WeightedGraph::new(1 << scale, &rmat(scale, 1)?, true)?;
    let linked = (0..1 << scale).filter(|&vertex| !graph.arcs_of(vertex).is_empty());
    let sources = linked.sample(&mut Pcg64::seed_from_u64(1), SOURCES);
    Ok((graph, sources))
}

fn distances(graph: &WeightedGraph, source: u32, device: &Device) -> Result<Vec<f64>> {
    let mut solver = PathSolver::new(graph, device)?;
    solver.search(source)?;
    solver.distances()
}

fn compare(device: &Device) -> Result<Vec<ToleranceCheck>> {
    let mut checks = Vec::new();
    for (name, cost) in [("paths value", PixelCost::Value), ("paths darkness", PixelCost::Darkness)] {
        let mut case = trail(ODD, cost)?;
        case.frames[0].iter_mut().step_by(97).for_each(|wall| *wall = f32::NAN);
        checks.extend(case.against_cpu(name, device, 0.0)?);
    }
    let (graph, sources) = network(12)?;
    let error = worst(&distances(&graph, sources[0], device)?, &distances(&graph, sources[0], &Device::Cpu)?);
    checks.push(ToleranceCheck::new("paths in a graph", "distances from the CPU's, at most", error, 0.0));
    Ok(checks)
}

fn time(device: &Device, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(USUAL_FRAME);
    let value = 1e3 * trail(shape, PixelCost::Darkness)?.seconds(device)?;
    let mut figures = vec![SpeedFigure { name: format!("paths.darkness.{shape}"), value, unit: "ms" }];
    let scales = match (size, device) {
        (Some(_), _) => &[],
        (None, Device::Cpu) => &SCALES[..1],
        (None, Device::Cuda(_)) => &SCALES[..],
    };
    for &scale in scales {
        let value = arcs_per_second(scale, device)? / 1e9;
        figures.push(SpeedFigure { name: format!("paths.rmat{scale}"), value, unit: "G arcs/s" });
    }
    Ok(figures)
}

/// The graph's arcs over the mean time of a search, with the graph already on the device.
fn arcs_per_second(scale: u32, device: &Device) -> Result<f64> {
    let (graph, sources) = network(scale)?;
    let mut solver = PathSolver::new(&graph, device)?;
    solver.search(sources[0])?;
    let started = Instant::now();
    sources.iter().try_for_each(|&source| solver.search(source))?;
    Ok((SOURCES * graph.arcs()) as f64 / started.elapsed().as_secs_f64())
}
