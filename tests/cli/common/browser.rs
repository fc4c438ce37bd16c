//! Headless Chromium.

use std::process::Command;

/// The markup of the page at `url`, once its scripts have run. Fails if the console has anything to say.
pub fn rendered(url: &str) -> String {
    let profile = tempfile::tempdir().unwrap();
    let output = Command::new("chromium")
        .args(["--headless", "--dump-dom", "--virtual-time-budget=3000", "--enable-logging=stderr"])
        // Its sandbox refuses root, which containers run as. It gets to see no host but ours.
        .args(["--no-sandbox", "--no-proxy-server", "--disable-background-networking"])
        .arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .args(["--window-size=1280,900", url])
        .output()
        .expect("chromium must be installed");
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains(":CONSOLE"), "{log}");
    String::from_utf8(output.stdout).unwrap()
}
