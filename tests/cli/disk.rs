//! The quota, and a disk that fills up.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::common::{CPU, Daemon, Exit, Night, Station, list, wait_for};

const IMAGES: &str = "sink = [{ type = 'frames' }]\n";

#[test]
fn the_quota_takes_the_oldest_images_and_nothing_else() {
    let station = Station::new(CPU, Night::long(120), &format!("{IMAGES}daemon = {{ quota = '2 MB' }}"));
    station.observe(0..10);
    let mine = station.output.join("frames/mine.fits");
    fs::write(&mine, "mine").unwrap();
    station.observe(10..120);
    let images = list(station.output.join("frames"));
    let bytes: u64 = images.iter().map(|path| path.metadata().unwrap().len()).sum();
    assert!((1_000_000..2_000_000).contains(&bytes), "{bytes}");
    let newest =
        (121 - images.len()..120).map(|index| station.output.join(format!("frames/sky_{index:05}.fits")));
    assert_eq!(images, Vec::from_iter([mine].into_iter().chain(newest)));
    assert_eq!(list(station.input()).len(), 120);
    station.assert_equals_run();
}

/// A small file system, in the mount namespace of a process that only holds it.
struct SmallDisk {
    holder: Child,
    mount_point: TempDir,
}

impl SmallDisk {
    fn mount() -> Self {
        let mount_point = TempDir::new().unwrap();
        let script = "mount -t tmpfs -o size=24m tmpfs \"$0\" && echo mounted && exec cat";
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(mount_point.path());
        let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(holder.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "mounted");
        Self { holder, mount_point }
    }

    fn path(&self, name: &str) -> PathBuf {
        Path::new(&format!("/proc/{}/root{}", self.holder.id(), self.mount_point.path().display())).join(name)
    }

    fn fill(&self) {
        let filled =
            io::copy(&mut io::repeat(1).take(1 << 30), &mut File::create(self.path("ballast")).unwrap());
        assert_eq!(filled.unwrap_err().kind(), io::ErrorKind::StorageFull);
    }

    fn clear(&self) {
        fs::remove_file(self.path("ballast")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}

#[test]
#[ignore = "needs a mount namespace"]
fn a_full_disk_costs_only_images() {
    let disk = SmallDisk::mount();
    let night = Night::simulate("--size 160x128 --frames 120 --movers 2");
    let mut station = Station::new(CPU, night, &format!("{IMAGES}output = {{ checkpoint_every = 0.1 }}"));
    station.output = disk.path("out");
    station.expose(0..30);
    let daemon = station.start();
    let wait_for_health =
        |code| wait_for("the health check", || Some(daemon.get("/healthz")).filter(|reply| reply.0 == code));
    wait_for("an image", || station.output.join("frames/sky_00029.fits").exists().then_some(()));

    disk.fill();
    station.expose(30..90);
    daemon.wait_for_frames(90);
    assert!(wait_for_health(503).1.contains("disk"));
    disk.clear();
    wait_for_health(200);
    station.expose(90..120);
    let status = daemon.wait_for_frames(120);
    daemon.stop();

    station.assert_equals_run();
    let images = list(station.output.join("frames")).len();
    assert!((60..120).contains(&images) && station.output.join("frames/sky_00119.fits").exists(), "{images}");
    assert_eq!(status["process"]["images_skipped"], 120 - images);
}

#[test]
#[ignore = "needs a mount namespace"]
fn a_full_disk_at_the_start_is_waited_out() {
    let disk = SmallDisk::mount();
    let mut station = Station::new(CPU, Night::long(60), "");
    station.output = disk.path("out");
    station.observe(0..30);
    disk.fill();
    station.expose(30..60);
    let daemon = station.start();
    wait_for("ill health", || (daemon.get("/healthz").0 == 503).then_some(()));
    disk.clear();
    daemon.wait_for_status("recovery", |status| status["frames"] == 60 && status["healthy"] == true);
    daemon.stop();
    station.assert_equals_run();
}

#[test]
fn the_quota_leaves_the_results_of_a_run_alone() {
    let (night, output) = (Night::long(40), TempDir::new().unwrap());
    let whitened = output.path().join("whitened");
    Exit::expect(0, &mut CPU.command("whiten", night.frames(), &whitened));
    let daemon =
        Daemon::start(&mut CPU.daemon("whiten --set daemon.quota=200kB", night.frames(), output.path()));
    daemon.wait_for_frames(40);
    daemon.stop();
    assert!(list(output.path().join("frames")).len() < 3);
    assert_eq!(list(whitened.join("frames")).len(), 40);
}
