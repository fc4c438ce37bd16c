//! A monitor is told of made-up frames, and asked over loopback.

mod documents;
mod serving;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

use super::{DaemonActivity, HttpServer, Monitor, parse_address};
use crate::core::frame::{FrameOrigin, FrameRecord, FrameStatus, Pose, Shape, SkyConditions};
use crate::core::layout::ImageLayout;

const SHAPE: Shape = Shape { width: 2100, height: 60 };
/// Only a test that would otherwise hang waits this long.
const FOR_EVER: Duration = Duration::from_secs(60);

/// A frame of a field that drifts along the rows by a pixel a frame.
pub fn record(index: u64) -> FrameRecord {
    FrameRecord {
        origin: FrameOrigin { index, source: format!("f{index}.fits"), ..FrameOrigin::default() },
        sequence: 0,
        layout: Some(ImageLayout::whole(SHAPE)),
        status: FrameStatus::Ok,
        pose: Some(Pose::shifted(index as f64, 0.0)),
        conditions: Some(SkyConditions { sky: 100.0, noise: 0.1, star_sigma: 1.5 }),
        detections: Some(Vec::new()),
        image: None,
        raw: None,
        cutouts: None,
        image_layout: None,
        stage_output: Vec::new(),
        rows: Vec::new(),
    }
}

fn skipped(index: u64, status: FrameStatus) -> FrameRecord {
    FrameRecord { status, pose: None, conditions: None, detections: None, ..record(index) }
}

fn watching() -> (Monitor, HttpServer) {
    let monitor = Monitor::new();
    monitor.set_activity(DaemonActivity::Watching);
    (monitor.clone(), HttpServer::start(parse_address("0").unwrap(), monitor).unwrap())
}

struct Reply {
    code: u16,
    head: String,
    body: Vec<u8>,
}

impl Reply {
    fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }
}

fn connect(server: &HttpServer) -> TcpStream {
    let stream = TcpStream::connect(server.local_address()).unwrap();
    stream.set_read_timeout(Some(FOR_EVER)).unwrap();
    stream
}

fn send(server: &HttpServer, request: &str) -> Reply {
    let (mut stream, mut bytes) = (connect(server), Vec::new());
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_end(&mut bytes).unwrap();
    let body = bytes.split_off(bytes.windows(4).position(|four| four == b"\r\n\r\n").unwrap() + 4);
    let head = String::from_utf8(bytes).unwrap();
    Reply { code: head["HTTP/1.1 ".len()..][..3].parse().unwrap(), head, body }
}

fn get(server: &HttpServer, target: &str) -> Reply {
    send(server, &format!("GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n"))
}

fn json(server: &HttpServer, target: &str) -> Value {
    serde_json::from_slice(&get(server, target).body).unwrap()
}
