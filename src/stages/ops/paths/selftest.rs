//! The self-test and benchmark of `paths`, on frames and on graphs, and its tests against Dijkstra's method.

use std::f32::consts::PI;
use std::time::Instant;

use anyhow::Result;
use rand::SeedableRng;
use rand::seq::IteratorRandom;
use rand_pcg::Pcg64;

use super::{Config, PixelCost};
use crate::graph::rmat::rmat;
use crate::graph::{PathSolver, WeightedGraph};
use crate::stages::harness::*;

const BENCH_SHAPE: Shape = Shape { width: 2048, height: 2048 };
/// The timed graphs have `2^scale` vertices. The larger takes 3 GiB, and is left to GPUs.
const BENCH_SCALES: [u32; 2] = [20, 22];
const SOURCES: usize = 8;

/// The row of an arch that spans the frame.
fn arch(shape: Shape, x: usize) -> f32 {
    (shape.height - 1) as f32 * (0.8 - 0.6 * (PI * x as f32 / shape.width as f32).sin())
}

/// Noise from 0 to 1 with a trail along the arch, which is dark for a tenth of the way, and the stage
/// that traces it.
fn trail(shape: Shape, cost: PixelCost) -> Result<TestCase> {
    let mut pixels = random_pixels(shape, 1)?;
    for (pixel, value) in pixels.iter_mut().enumerate() {
        let (x, y) = (pixel % shape.width, pixel / shape.width);
        let is_lit = 30 * x / shape.width % 10 != 5 && (y as f32 - arch(shape, x)).abs() < 1.5;
        *value += if is_lit { 2.0 } else { 0.0 };
    }
    let [from, to] = [0, shape.width - 1].map(|x| Some([x as u32, arch(shape, x) as u32]));
    Ok(TestCase::new(Config { from, to, cost }, shape, pixels))
}

/// An undirected R-MAT graph, and some vertices of it that have arcs.
fn rmat_graph(scale: u32) -> Result<(WeightedGraph, Vec<u32>)> {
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

pub fn compare(device: &dyn TestDevice) -> Result<Vec<ToleranceCheck>> {
    let mut checks = Vec::new();
    for (name, cost) in [("paths value", PixelCost::Value), ("paths darkness", PixelCost::Darkness)] {
        let mut case = trail(ODD_SHAPE, cost)?;
        case.frames[0].iter_mut().step_by(97).for_each(|wall| *wall = f32::NAN);
        checks.extend(case.against_cpu(name, device, 0.0)?);
    }
    let (graph, sources) = rmat_graph(12)?;
    let found = distances(&graph, sources[0], device.device())?;
    let error = max_error(&found, &distances(&graph, sources[0], &Device::Cpu)?);
    checks.push(ToleranceCheck::new("paths in a graph", "distances from the CPU's, at most", error, 0.0));
    Ok(checks)
}

pub fn time(device: &dyn TestDevice, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(BENCH_SHAPE);
    let value = 1e3 * device.seconds(&trail(shape, PixelCost::Darkness)?)?;
    let mut figures = vec![SpeedFigure { name: format!("paths.darkness.{shape}"), value, unit: "ms" }];
    let scales = match (size, device.device()) {
        (Some(_), _) => &[],
        (None, Device::Cpu) => &BENCH_SCALES[..1],
        (None, Device::Cuda(_)) => &BENCH_SCALES[..],
    };
    for &scale in scales {
        let value = arcs_per_second(scale, device.device())? / 1e9;
        figures.push(SpeedFigure { name: format!("paths.rmat{scale}"), value, unit: "G arcs/s" });
    }
    Ok(figures)
}

/// The graph's arcs over the mean time of a search, with the graph already on the device.
fn arcs_per_second(scale: u32, device: &Device) -> Result<f64> {
    let (graph, sources) = rmat_graph(scale)?;
    let mut solver = PathSolver::new(&graph, device)?;
    solver.search(sources[0])?;
    let started = Instant::now();
    sources.iter().try_for_each(|&source| solver.search(source))?;
    Ok((SOURCES * graph.arcs()) as f64 / started.elapsed().as_secs_f64())
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;
    use std::collections::BinaryHeap;

    use rand::RngExt;

    use super::*;
    use crate::core::edge::Edge;

    on_both_back_ends!(
        graphs_have_dijkstras_distances_to_the_bit,
        values_are_costs_and_blanks_are_walls,
        darkness_follows_a_curved_and_broken_trail,
        free_ground_is_crossed_in_the_fewest_steps,
        positions_are_in_the_inputs_pixels,
        a_negative_cost_is_refused,
    );

    fn dijkstra(vertices: usize, edges: &[Edge], undirected: bool, source: u32) -> Vec<f64> {
        let mut arcs = vec![Vec::new(); vertices];
        for &Edge { ends: [from, to], weight } in edges {
            arcs[from as usize].push((to, weight));
            arcs[to as usize].extend(undirected.then_some((from, weight)));
        }
        let (mut distances, mut heap) =
            (vec![f64::INFINITY; vertices], BinaryHeap::from([Reverse((0, source))]));
        while let Some(Reverse((bits, vertex))) = heap.pop() {
            let (distance, vertex) = (f64::from_bits(bits), vertex as usize);
            if distance < distances[vertex] {
                distances[vertex] = distance;
                heap.extend(
                    arcs[vertex].iter().map(|(to, weight)| Reverse(((distance + weight).to_bits(), *to))),
                );
            }
        }
        distances
    }

    fn graphs_have_dijkstras_distances_to_the_bit(device: &dyn TestDevice) {
        let mut random = Pcg64::seed_from_u64(1);
        let hubs = rmat(14, 2).unwrap();
        let mut weighted = |weight: fn(f64) -> f64| -> Vec<Edge> {
            let mut edge = || Edge {
                ends: [(); 2].map(|()| random.random_range(0..5003)),
                weight: weight(random.random()),
            };
            (0..15_000).map(|_| edge()).chain([Edge { ends: [5002, 7], weight: 0.0 }]).collect()
        };
        let (ties, any_scale) =
            (weighted(|share| (3.0 * share).floor()), weighted(|share| 10f64.powf(600.0 * share - 300.0)));
        let chain = (1..2001).map(|to| Edge { ends: [to - 1, to], weight: 0.1 }).collect();
        let star = (1..70_001).map(|to| Edge { ends: [0, to], weight: f64::from(to % 7) }).collect();
        for (vertices, edges) in
            [(1, vec![]), (1 << 14, hubs), (5003, ties), (5003, any_scale), (2001, chain), (70_001, star)]
        {
            for undirected in [false, true] {
                let graph = WeightedGraph::new(vertices, &edges, undirected).unwrap();
                let mut solver = PathSolver::new(&graph, device.device()).unwrap();
                for source in [edges.first().map_or(0, |edge| edge.ends[0]), vertices as u32 - 1] {
                    solver.search(source).unwrap();
                    let same = solver.distances().unwrap() == dijkstra(vertices, &edges, undirected, source);
                    assert!(same, "{vertices} vertices, from {source}");
                }
            }
        }
    }

    /// The cost of a step between two pixels, if they are neighbours and neither is a wall.
    fn step(shape: Shape, costs: &[f64], [a, b]: [usize; 2]) -> Option<f64> {
        let (dx, dy) =
            ((a % shape.width).abs_diff(b % shape.width), (a / shape.width).abs_diff(b / shape.width));
        let cost = (dx as f64).hypot(dy as f64) * (costs.get(a)? + costs.get(b)?) / 2.0;
        (dx.max(dy) == 1 && !cost.is_nan()).then_some(cost)
    }

    /// Checks the image, and that the path is a shortest one, and gives its pixels.
    #[track_caller]
    fn assert_shortest(
        records: &[FrameRecord],
        shape: Shape,
        costs: &[f64],
        ends: [[usize; 2]; 2],
    ) -> Vec<[usize; 2]> {
        let (width, [from, to]) = (shape.width, ends.map(|[x, y]| y * shape.width + x));
        let pairs =
            (0..shape.pixels()).flat_map(|a| [1, width - 1, width, width + 1].map(|apart| [a, a + apart]));
        let edges = pairs.filter_map(|ends| {
            Some(Edge { ends: ends.map(|end| end as u32), weight: step(shape, costs, ends)? })
        });
        let mut expected = dijkstra(shape.pixels(), &Vec::from_iter(edges), true, from as u32);
        for (distance, cost) in expected.iter_mut().zip(costs) {
            *distance = if distance.is_finite() && !cost.is_nan() { *distance } else { f64::NAN };
        }
        assert_pixels(records, expected.clone(), 5e-7);

        let (mut path, mut travelled) = (Vec::new(), 0.0);
        for &[number, x, y, distance] in cells(records).as_chunks().0 {
            let pixel = y as usize * width + x as usize;
            travelled +=
                path.last().map_or(0.0, |&last| step(shape, costs, [last, pixel]).expect("no such step"));
            assert_eq!(number as usize, path.len());
            assert!(max_error(&[travelled, distance], &[expected[pixel]; 2]) < 5e-7, "step {number}");
            path.push(pixel);
        }
        assert_eq!(path.first().zip(path.last()), (!expected[to].is_nan()).then_some((&from, &to)));
        path.into_iter().map(|pixel| [pixel % width, pixel / width]).collect()
    }

    fn by_value(
        device: &dyn TestDevice,
        shape: Shape,
        frame: &[f32],
        ends @ [from, to]: [[usize; 2]; 2],
    ) -> Vec<[usize; 2]> {
        // The first frame's shorter distances must be forgotten.
        let stage = format!("type = 'paths', from = {from:?}, to = {to:?}");
        let records = run_stage(device, stage.as_str(), shape, vec![vec![0.0; frame.len()], frame.to_vec()]);
        assert_shortest(&records[1..], shape, &Vec::from_iter(frame.iter().map(|&cost| cost.into())), ends)
    }

    fn values_are_costs_and_blanks_are_walls(device: &dyn TestDevice) {
        for (width, height) in [(1, 1), (1, 70), (70, 1), (3, 2)] {
            let shape = Shape { width, height };
            by_value(device, shape, &random_pixels(shape, 1).unwrap(), [[width - 1, 0], [0, height - 1]]);
        }
        // A wall with its gap at the bottom, and another that shuts off the last columns.
        let mut frame = random_with_blanks(ODD_SHAPE, 1).unwrap();
        for (y, row) in frame.chunks_mut(ODD_SHAPE.width).enumerate() {
            (row[100], row[190]) = (if y < 150 { f32::NAN } else { 1.0 }, f32::NAN);
        }
        assert!(by_value(device, ODD_SHAPE, &frame, [[3, 4], [180, 2]]).len() > 290);
        for ends in [[[3, 4], [200, 9]], [[3, 4], [100, 9]], [[100, 9], [3, 4]], [[100, 9], [100, 9]]] {
            assert!(by_value(device, ODD_SHAPE, &frame, ends).is_empty());
        }
    }

    fn darkness_follows_a_curved_and_broken_trail(device: &dyn TestDevice) {
        let case = trail(ODD_SHAPE, PixelCost::Darkness).unwrap();
        let frame = Vec::from_iter(case.frames[0].iter().map(|&value| f64::from(value)));
        let Shape { width, height } = ODD_SHAPE;
        let along = |n: usize, length: usize| (2 * n + 1) * length / 64;
        let lattice = (0..1024).map(|n| frame[along(n / 32, height) * width + along(n % 32, width)]);
        let median = |mut values: Vec<f64>| *values.select_nth_unstable_by(512, f64::total_cmp).1;
        let sky = median(lattice.clone().collect());
        let noise = 1.4826 * median(lattice.map(|value| (value - sky).abs()).collect());
        let costs =
            Vec::from_iter(frame.iter().map(|value| 1.0 / (1.0 + ((value - sky) / noise).max(0.0).powi(2))));
        let ends = [0, ODD_SHAPE.width - 1].map(|x| [x, arch(ODD_SHAPE, x) as usize]);
        for [x, y] in assert_shortest(&device.run(&case).unwrap(), ODD_SHAPE, &costs, ends) {
            assert!((y as f32 - arch(ODD_SHAPE, x)).abs() < 6.0, "the path strays to {x}, {y}");
        }
    }

    fn free_ground_is_crossed_in_the_fewest_steps(device: &dyn TestDevice) {
        let mut frame = vec![0.0; ODD_SHAPE.pixels()];
        frame[9 * ODD_SHAPE.width + 5] = 1.0;
        assert_eq!(by_value(device, ODD_SHAPE, &frame, [[5, 9], [105, 40]]).len(), 101);
    }

    fn positions_are_in_the_inputs_pixels(device: &dyn TestDevice) {
        let case = |from| {
            let stages = [
                "type = 'calibrate', crop = [10, 20, 40, 30], bin = 2",
                &format!("type = 'paths', from = {from}, to = [15, 24]"),
            ];
            TestCase {
                stages: stages.map(TestStage::from).into(),
                shape: ODD_SHAPE,
                frames: vec![vec![3.0; ODD_SHAPE.pixels()]],
            }
        };
        let expected = [[0.0, 10.5, 24.5, 0.0], [1.0, 12.5, 24.5, 3.0], [2.0, 14.5, 24.5, 6.0]];
        assert_eq!(cells(&device.run(&case("[10, 25]")).unwrap()), expected.as_flattened());
        let error = format!("{:#}", device.run(&case("[9, 25]")).err().unwrap());
        assert!(
            error.contains("from = [9, 25] lies outside the image, which has columns 10 to 49"),
            "{error}"
        );
    }

    fn a_negative_cost_is_refused(device: &dyn TestDevice) {
        let mut frame = vec![1.0; ODD_SHAPE.pixels()];
        frame[50 * ODD_SHAPE.width + 7..].fill(-1e-3);
        let case = TestCase::new("type = 'paths'", ODD_SHAPE, frame);
        let error = format!("{:#}", device.run(&case).err().unwrap());
        assert!(error.contains("the pixel at [7, 50] is negative"), "{error}");
    }
}
