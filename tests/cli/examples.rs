//! Each file in `pipelines/examples/` does its job. A test has its example's name.

use std::fs;

use crate::common::{Device, Image, Night, Results, list, on_each_device};

on_each_device!(moonlight, sensitivity, subtract_glow);

/// Runs an example, with any flags after its name, from the night's folder, where its files should be.
#[track_caller]
pub fn run_example(device: Device, arguments: &str, night: &Night) -> Results {
    let (name, flags) = arguments.split_once(' ').unwrap_or((arguments, ""));
    let copy = night.path().join(format!("{name}.toml"));
    fs::copy(format!("pipelines/examples/{name}.toml"), &copy).unwrap();
    device.run(&format!("{} {flags}", copy.display()), night.frames())
}

#[test]
fn every_example_has_a_test() {
    let tests: String = list("tests/cli").iter().flat_map(fs::read_to_string).collect();
    for path in list("pipelines/examples") {
        let name = path.file_stem().unwrap().to_str().unwrap().replace('-', "_");
        assert!(tests.contains(&format!("fn {name}(device: Device)")), "{} has none", path.display());
    }
}

fn moonlight(device: Device) {
    let night = Night::simulate("--size 256x224 --frames 40 --movers 3 --snr 15");
    let (dark, moonlit) =
        (device.run("satellites", night.frames()), run_example(device, "moonlight", &night));
    let noise = |results: &Results| results.table("frames.csv").column::<f64>("noise")[39];
    assert!((noise(&moonlit) / noise(&dark).hypot(30.0) - 1.0).abs() < 0.04);
    assert_eq!(moonlit.table("tracks.csv").len(), 3);
}

fn sensitivity(device: Device) {
    let night = Night::simulate("--scene all --size 384x320 --frames 60 --movers 0");
    let recovered = |snr: u32| {
        let results = run_example(device, &format!("sensitivity --set inject.snr={snr}"), &night);
        let count = &results.run_file()["injections"][0];
        let line = format!("injected    {} movers, {} recovered", count["injected"], count["recovered"]);
        assert!(results.exit.stdout.contains(&line), "{}", results.exit.stdout);
        assert!(results.table("injected.csv").len() > 900 && count["injected"].as_u64() > Some(17));
        count["recovered"].as_f64().unwrap() / count["injected"].as_f64().unwrap()
    };
    assert!(recovered(8) >= 0.9);
    assert_eq!(recovered(1), 0.0);
}

fn subtract_glow(device: Device) {
    let night = Night::of([Image::filled(37, 21, 500.0)]);
    Image::filled(37, 21, 400.0).write(night.path().join("glow.fits"));
    let results = run_example(device, "subtract-glow", &night);
    assert_eq!(Image::read(results.path().join("frames/f0.fits")).pixels, [400.0; 37 * 21]);
}
