//! Memory does not grow with the number of frames, and frames that do not fit it stop nothing.

use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Resource, Rlimit, setrlimit};
use tempfile::TempDir;

use crate::common::{
    CPU, CUDA, Daemon, Device, Exit, Night, Station, Table, assert_same_tables, header, on_each_device,
};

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
    // On a slow machine the longer run alone would write a checkpoint.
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

/// As `ulimit -d` does. It leaves room for small frames, and none for those of [`write_large_frame`].
fn within_three_gibibytes(mut command: Command) -> Command {
    let limit = Rlimit { current: Some(3 << 30), maximum: None };
    // SAFETY: it makes one system call, and allocates nothing.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Data, limit)?)) };
    command
}

/// A sparse file, whose stages and frames do not fit that limit.
fn write_large_frame(path: &Path) {
    const SIDE: usize = 5000;
    let header = header(SIDE, SIDE, None);
    fs::write(path, &header).unwrap();
    // A file that ends in zeros is taken to be unfinished.
    let last_row = (header.len() + 4 * SIDE * (SIDE - 1)) as u64;
    fs::File::options().write(true).open(path).unwrap().write_all_at(&[0x40; 4 * SIDE], last_row).unwrap();
}

#[test]
fn frames_that_are_too_large_are_named_and_the_daemon_goes_on() {
    let station = Station::new(CPU, Night::simulate("--size 160x128 --frames 12"), "");
    let large = ["a0.fits", "a1.fits", "a2.fits"];
    large.iter().for_each(|name| write_large_frame(&station.input().join(name)));
    let daemon = Daemon::start(&mut within_three_gibibytes(station.command()));
    daemon.wait_for_log("a0.fits is unreadable: it is 5000x5000: the pipeline needs");
    daemon.kill();

    station.expose(0..12);
    let daemon = Daemon::start(&mut within_three_gibibytes(station.command()));
    daemon.wait_for_frames(15);
    daemon.stop();
    let frames = Table::read(station.output.join("frames.csv"));
    assert_eq!(frames.column::<String>("status"), [&["unreadable"; 3][..], &["ok"; 12]].concat());
}

#[test]
fn a_run_of_frames_that_are_too_large_is_refused_before_any_work() {
    let folder = TempDir::new().unwrap();
    let (frame, output) = (folder.path().join("large.fits"), folder.path().join("out"));
    write_large_frame(&frame);
    let exit = Exit::expect(2, &mut within_three_gibibytes(CPU.command("satellites", &frame, &output)));
    assert!(exit.log.contains("MiB of memory for frames of this size") && !output.exists(), "{}", exit.log);
}

#[test]
#[ignore = "needs a GPU"]
fn only_device_auto_takes_the_cpu_when_the_pipeline_does_not_fit_cuda() {
    let (night, folder) = (Night::simulate("--size 256x256 --frames 20"), TempDir::new().unwrap());
    let run = |device: Device, status| {
        let mut command = device.command("satellites", night.frames(), &folder.path().join(device.0));
        Exit::expect(status, command.env("SKYSIFT_CUDA_MEMORY", "1MB")).log
    };
    assert!(run(Device("auto"), 0).contains("for frames of 256x256: the pipeline needs"));
    assert!(run(CUDA, 2).contains("memory on cuda:0"));
    run(CPU, 0);
    assert_same_tables(&folder.path().join("auto"), &folder.path().join("cpu"));
}
