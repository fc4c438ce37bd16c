//! A very long night, with reloads: nothing may pile up but a few bytes for each file read.

use std::fs;

use crate::common::{CPU, Daemon, Night, SEARCH, Station, list};

const FRAMES: usize = 200_000;
const ROUNDS: usize = 40;
/// The daemon remembers each file that it has read, for as long as it is there.
const BYTES_PER_FILE: usize = 160;

/// KiB of resident memory, and open files.
fn footprint(daemon: &Daemon) -> [f64; 2] {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.id())).unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    let files =
        list(format!("/proc/{}/fd", daemon.id())).into_iter().filter_map(|path| fs::read_link(path).ok());
    // The test's own requests come and go.
    let files = files.filter(|target| !target.to_string_lossy().starts_with("socket:"));
    [resident.trim_end_matches("kB").trim().parse().unwrap(), files.count() as f64]
}

#[test]
#[ignore = "takes minutes; run `make soak`"]
fn memory_grows_only_by_the_list_of_files_and_no_file_stays_open() {
    let lap = Night::simulate("--size 96x96 --frames 100 --movers 3 --loop");
    let (lap_files, station) = (list(lap.frames()), Station::new(CPU, Night::of([]), ""));
    let daemon = station.start();
    let mut footprints = Vec::new();
    for round in 0..ROUNDS {
        let frames = round * FRAMES / ROUNDS..(round + 1) * FRAMES / ROUNDS;
        for index in frames.clone() {
            let name = format!("sky_{index:06}.fits");
            fs::hard_link(&lap_files[index % lap_files.len()], station.input().join(name)).unwrap();
        }
        daemon.wait_for_frames(frames.end);
        footprints.push(footprint(&daemon));
        let threshold = 3.8 + 0.01 * ((round + 1) % 2) as f64;
        station.edit(&SEARCH.replace("'detect'", &format!("'detect', threshold = {threshold}")));
        daemon.signal("HUP");
        daemon.wait_for_log(&format!("from frame {}", frames.end));
    }
    daemon.stop();
    station.assert_whole(FRAMES);
    println!("KiB and open files after each round: {footprints:?}");
    let [settled_memory, settled_files] = footprints[ROUNDS / 10];
    for (round, [memory, files]) in footprints.into_iter().enumerate().skip(ROUNDS / 10) {
        let remembered = (round - ROUNDS / 10) * FRAMES / ROUNDS * BYTES_PER_FILE / 1024;
        assert!(memory <= 1.05 * settled_memory + remembered as f64, "in round {round}");
        assert!((files / settled_files - 1.0).abs() <= 0.05, "in round {round}");
    }
}
