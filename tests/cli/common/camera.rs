//! A network camera on loopback: the RTSP server mediamtx, to which the `ffmpeg` command publishes noise.
//!
//! `scripts/install-mediamtx.sh` and `scripts/install-ffmpeg.sh --for-tests` install the two.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use tempfile::TempDir;

/// The server asks everyone for it.
pub const PASSWORD: &str = "hunter2sesame";
/// Frames a second.
pub const RATE: f64 = 10.0;

pub struct Camera {
    folder: TempDir,
    port: u16,
    server: Option<Process>,
    publisher: Option<Process>,
}

/// Ends with this value.
struct Process(Child);

impl Camera {
    /// With a port of its own, on which nothing listens yet.
    pub fn off() -> Self {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
        let folder = tempfile::tempdir().unwrap();
        let settings = format!(
            "rtspAddress: 127.0.0.1:{port}\nrtspTransports: [tcp]\n\
             rtmp: false\nhls: false\nwebrtc: false\nsrt: false\n\
             authInternalUsers:\n\
             - {{ user: admin, pass: {PASSWORD}, permissions: [{{ action: publish }}, {{ action: read }}] }}\n\
             paths: {{ sky: }}\n"
        );
        fs::write(folder.path().join("mediamtx.yml"), settings).unwrap();
        Self { folder, port, server: None, publisher: None }
    }

    /// With the password.
    pub fn url(&self) -> String {
        format!("rtsp://admin:{PASSWORD}@127.0.0.1:{}/sky", self.port)
    }

    /// Starts the server and the publisher, or starts them anew.
    pub fn start(&mut self) {
        self.stop();
        let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/mediamtx/bin/mediamtx");
        let mut command = Command::new(if installed.exists() { &*installed } else { Path::new("mediamtx") });
        let mut server = Process::start(command.arg("mediamtx.yml").current_dir(self.folder.path()));
        while TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).is_err() {
            assert!(server.0.try_wait().unwrap().is_none(), "mediamtx has ended");
            sleep(Duration::from_millis(20));
        }
        self.server = Some(server);
        self.start_publisher();
    }

    /// Kills both.
    pub fn stop(&mut self) {
        (self.server, self.publisher) = (None, None);
    }

    pub fn start_publisher(&mut self) {
        let arguments = format!(
            "-re -f lavfi -i color=gray:size=128x96:rate={RATE},noise=alls=12:allf=t \
             -c:v libx264 -preset ultrafast -tune zerolatency -g 5 -f rtsp -rtsp_transport tcp {}",
            self.url()
        );
        self.publisher = Some(Process::start(Command::new("ffmpeg").args(arguments.split_whitespace())));
    }

    /// The server stays up, with nothing to show.
    pub fn stop_publisher(&mut self) {
        self.publisher = None;
    }

    /// Halts the server with its connections open, until the next start or stop.
    pub fn freeze(&self) {
        let server = self.server.as_ref().expect("the server is not running");
        assert!(Command::new("kill").args(["-STOP", &server.0.id().to_string()]).status().unwrap().success());
    }
}

impl Process {
    fn start(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        Self(child.unwrap_or_else(|error| panic!("can't start {:?}: {error}", command.get_program())))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
