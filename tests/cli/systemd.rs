//! The unit file, and what the daemon tells systemd.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::common::{CPU, Daemon, Night, Station, skysift};

/// Stands in for systemd.
struct Manager {
    socket: UnixDatagram,
    _folder: TempDir,
}

impl Manager {
    fn start(command: &mut Command) -> (Self, Daemon) {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("notify");
        let socket = UnixDatagram::bind(&path).unwrap();
        // As systemd does, it names the process that the watchdog is meant for.
        let mut shell = Command::new("sh");
        shell
            .args(["-c", "WATCHDOG_PID=$$ exec \"$@\"", "sh"])
            .arg(command.get_program())
            .args(command.get_args());
        let daemon = Daemon::start(shell.env("NOTIFY_SOCKET", path).env("WATCHDOG_USEC", "2000000"));
        (Self { socket, _folder: folder }, daemon)
    }

    fn receive(&self, patience: Duration) -> Option<String> {
        let mut bytes = [0; 4096];
        self.socket.set_read_timeout(Some(patience)).unwrap();
        self.socket.recv(&mut bytes).ok().map(|length| String::from_utf8_lossy(&bytes[..length]).into_owned())
    }

    #[track_caller]
    fn expect(&self, text: &str) -> String {
        let mut messages = std::iter::from_fn(|| self.receive(Duration::from_secs(60))).take(1000);
        messages.find(|message| message.contains(text)).unwrap_or_else(|| panic!("no {text}"))
    }
}

#[test]
fn it_reports_its_start_its_pulse_a_reload_and_its_stop() {
    let station = Station::new(CPU, Night::long(40), "");
    let (manager, daemon) = Manager::start(&mut station.command());
    manager.expect("READY=1");
    // With no frame at all.
    (0..5).for_each(|_| drop(manager.expect("WATCHDOG=1")));
    station.expose(0..40);
    assert!(manager.expect("(frames 40").starts_with("STATUS="));
    daemon.signal("HUP");
    assert!(manager.expect("RELOADING=1").contains("MONOTONIC_USEC="));
    manager.expect("READY=1");
    daemon.signal("TERM");
    manager.expect("STOPPING=1");
}

#[test]
fn a_pipeline_that_hangs_starves_the_watchdog() {
    let station = Station::new(CPU, Night::long(40), "");
    station.observe(0..10);
    // Opening a pipe that nobody writes to never returns, as on a dead network share.
    let checkpoint = station.output.join("skysift.checkpoint");
    fs::remove_file(&checkpoint).unwrap();
    assert!(Command::new("mkfifo").arg(checkpoint).status().unwrap().success());
    let (manager, daemon) = Manager::start(&mut station.command());
    manager.expect("READY=1");
    let messages = Vec::from_iter(std::iter::from_fn(|| manager.receive(Duration::from_secs(2))).take(10));
    assert!(messages.iter().filter(|message| message.contains("WATCHDOG")).count() <= 1, "{messages:?}");
    assert_eq!(daemon.status()["state"], "starting");
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_analyze_accepts_the_unit() {
    // It insists on finding the programs, and looks only in the system's own folders.
    let (folder, binary) = (TempDir::new().unwrap(), skysift(&[]).get_program().to_str().unwrap().to_owned());
    let unit = fs::read_to_string("systemd/skysift@.service")
        .unwrap()
        .replace("=skysift check", &format!("={binary} check"));
    let verifies = |unit: &str| {
        let path = folder.path().join("skysift@north.service");
        fs::write(&path, unit.replace("=skysift daemon", &format!("={binary} daemon"))).unwrap();
        Command::new("systemd-analyze")
            .args(["verify", "--recursive-errors=no"])
            .arg(path)
            .status()
            .unwrap()
            .success()
    };
    assert!(verifies(&unit));
    assert!(!verifies(&unit.replace("WatchdogSec", "Watchdog")));
}
