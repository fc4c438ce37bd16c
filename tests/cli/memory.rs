//! Memory does not grow with the number of frames.

use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use tempfile::TempDir;

use crate::common::{Device, Exit, Night, on_each_device};

on_each_device!(a_long_run_needs_no_more_than_a_short_one);

fn a_long_run_needs_no_more_than_a_short_one(device: Device) {
    /// The file names take 1 MiB of it, and queues may happen to be fuller. One frame is 40 KiB.
    const ALLOWANCE_KIB: u64 = 4096;
    let [short, long] = [400, 4000].map(|frames| peak_kib(device, &Night::long(frames)));
    println!("{short} KiB, then {long} KiB");
    assert!(short > 0 && long < short + ALLOWANCE_KIB);
}

/// The last high-water mark of resident memory that the kernel showed for a run.
fn peak_kib(device: Device, night: &Night) -> u64 {
    let output = TempDir::new().unwrap();
    let mut command = device.command("satellites --quiet --threads 2", night.frames(), output.path());
    // The report grows with its tracks up to a limit, which both runs must reach.
    command.args(["--set", "report.max_tracks=10"]);
    // On a slow machine the longer run alone would copy its history for a checkpoint.
    command.args(["--set", "output.checkpoint_every=3600"]);
    // Huge pages, and freed ones that the allocator keeps for a while, make the peaks of equal runs differ.
    command.env("MIMALLOC_ALLOW_THP", "0").env("MIMALLOC_PURGE_DELAY", "0");
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    let mut peak = 0;
    while child.try_wait().unwrap().is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let mark = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        peak = mark.map_or(peak, |kib| kib.trim().parse().unwrap());
        thread::sleep(Duration::from_millis(5));
    }
    Exit::of(0, child.wait_with_output().unwrap());
    peak
}
