//! `skysift paths`, and the example of the stage.

use std::fs;

use tempfile::TempDir;

use crate::common::{CPU, Device, Exit, Night, on_each_device, skysift};
use crate::examples::run_example;

on_each_device!(each_format_keeps_its_numbering, trail);

const ROADS: &str = "p sp 4 4\na 1 2 0.1\na 2 3 0.2\na 1 3 7\na 4 1 1\n";

/// Runs the command in a new folder that holds `graph`.
#[track_caller]
fn paths(device: Device, status: i32, graph: &str, flags: &str) -> (Exit, TempDir) {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("graph"), graph).unwrap();
    let mut command = skysift(&["paths", "graph", "--device", device.0]);
    (Exit::expect(status, command.args(flags.split(' ')).current_dir(folder.path())), folder)
}

fn each_format_keeps_its_numbering(device: Device) {
    let matrix = "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 2\n";
    for (graph, flags, rows) in [
        (ROADS, "--source 1", "1,0\n2,0.1\n3,0.30000000000000004\n4,inf\n"),
        (ROADS, "--source 2 --undirected", "1,0.1\n2,0\n3,0.2\n4,1.1\n"),
        (matrix, "--source 1", "1,0\n2,1\n3,2\n"),
        ("700 0 2.5\n0 31 4\n", "--source 700", "0,2.5\n31,6.5\n700,0\n"),
    ] {
        let expected = format!("vertex,distance\n{rows}");
        assert_eq!(paths(device, 0, graph, flags).0.stdout, expected);
        let (_, folder) = paths(device, 0, graph, &format!("{flags} --output out.csv"));
        assert_eq!(fs::read_to_string(folder.path().join("out.csv")).unwrap(), expected);
    }
}

fn trail(device: Device) {
    // A bow across a field of stars, dark for 10 pixels in every 50.
    let row = |x: f64| 40.0 + 0.005 * (x - 128.0).powi(2);
    let mut image = Night::simulate("--size 256x224 --frames 1 --movers 0").images().remove(0);
    for (pixel, value) in image.pixels.iter_mut().enumerate().filter(|(pixel, _)| pixel % 256 % 50 < 40) {
        *value += 100.0 * (-0.25 * ((pixel / 256) as f64 - row((pixel % 256) as f64)).powi(2)).exp() as f32;
    }
    let results =
        run_example(device, "trail --set paths.from=[8,112] --set paths.to=[228,90]", &Night::of([image]));
    let path = results.table("path.csv").numbers(["x", "y"]);
    assert_eq!((path[0], path[path.len() - 1]), ([8.0, 112.0], [228.0, 90.0]));
    assert!(path.iter().all(|&[x, y]| (y - row(x)).abs() < 8.0), "{path:?}");
}

#[test]
fn a_refusal_says_why_and_writes_nothing() {
    for (status, graph, flags, reason) in [
        (
            1,
            "1 2 3\n2 3 -1\n",
            "--source 1 --output out.csv",
            "can't read graph: line 2: the weight -1 is negative",
        ),
        (
            2,
            ROADS,
            "--source 0 --output out.csv",
            "--source: there is no vertex 0: the graph has 4, from 1 to 4",
        ),
        (2, ROADS, "--source 1 --output ./graph", "--output: that is the graph itself"),
        (1, ROADS, "--source 1 --output absent/out.csv", "can't write absent/out.csv"),
    ] {
        let (exit, folder) = paths(CPU, status, graph, flags);
        exit.assert_logged_once(reason);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        assert_eq!(fs::read_to_string(folder.path().join("graph")).unwrap(), graph);
    }
}
