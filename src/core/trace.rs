//! What `--trace` writes: when each thread and each of the GPU's streams worked on each frame.
//!
//! Like the log, there is one for the process. The file has the Trace Event format, which Perfetto
//! opens even when a kill has cut it short.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::ThreadId;
use std::time::Instant;
use std::{process, thread};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tracing::warn;

/// This many spans take about 100 MB. A daemon must not fill its disk with them.
const MAX_SPANS: usize = 1_000_000;
/// How the file begins.
const FILE_START: &[u8] = br#"[{"ph":"#;

static WRITER: Mutex<Option<TraceWriter>> = Mutex::new(None);
static IS_ON: AtomicBool = AtomicBool::new(false);

/// Starts the file. It may replace an earlier trace, and nothing else.
pub fn start(path: &Path) -> Result<()> {
    if path.is_file() {
        let mut start = Vec::new();
        let read =
            File::open(path).and_then(|file| file.take(FILE_START.len() as u64).read_to_end(&mut start));
        read.with_context(|| cannot_write(path))?;
        ensure!(FILE_START.starts_with(&start), "{}: that file exists, and is no trace", cannot_write(path));
    }
    let is_new = path.symlink_metadata().is_err();
    // An earlier trace stays whole until there is something to put in its place.
    let file = File::options().write(true).create(true).truncate(false).open(path);
    *WRITER.lock() = Some(TraceWriter {
        file: BufWriter::new(file.with_context(|| cannot_write(path))?),
        path: path.to_owned(),
        is_new,
        origin: Instant::now(),
        lanes: HashMap::new(),
        spans: 0,
        written: Ok(()),
    });
    IS_ON.store(true, Ordering::Relaxed);
    Ok(())
}

/// Ends the file, if there is one, and says whether all of it was written. A command that `has_failed`
/// before its first step writes nothing.
pub fn finish(has_failed: bool) -> Result<()> {
    IS_ON.store(false, Ordering::Relaxed);
    let Some(mut writer) = WRITER.lock().take() else { return Ok(()) };
    if writer.spans == 0 {
        if has_failed {
            if writer.is_new {
                let _ = fs::remove_file(&writer.path);
            }
            return Ok(());
        }
        writer.begin();
    }
    let TraceWriter { mut file, path, written, .. } = writer;
    written
        .and_then(|()| writeln!(file, "]"))
        .and_then(|()| file.flush())
        .with_context(|| cannot_write(&path))
}

/// Whether a trace is being written.
pub fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

/// Records that a lane, which is a thread or a GPU stream, was busy with a step.
pub fn record_span(lane: &str, step: &str, frame: Option<u64>, time: &Range<Instant>) {
    if is_on()
        && let Some(writer) = &mut *WRITER.lock()
    {
        writer.add(lane, step, frame, time);
    }
}

/// Runs `work`, and records it as a step in this thread's lane.
pub fn in_span<T>(step: &str, frame: Option<u64>, work: impl FnOnce() -> T) -> T {
    let started = is_on().then(Instant::now);
    let result = work();
    if let Some(started) = started {
        record_span(thread::current().name().unwrap_or("unnamed"), step, frame, &(started..Instant::now()));
    }
    result
}

fn cannot_write(path: &Path) -> String {
    format!("can't write the trace {}", path.display())
}

struct TraceWriter {
    file: BufWriter<File>,
    path: PathBuf,
    /// Whether nothing had that path before.
    is_new: bool,
    origin: Instant,
    /// Numbered as they are first seen. The jobs of a batch have threads of the same names.
    lanes: HashMap<(ThreadId, String), usize>,
    spans: usize,
    /// The first failure waits for the end, so that it stops no search.
    written: io::Result<()>,
}

impl TraceWriter {
    fn begin(&mut self) {
        // A pipe has no length to cut.
        if self.file.get_ref().metadata().is_ok_and(|status| status.is_file()) {
            self.written = self.file.get_ref().set_len(0);
        }
        let args = json!({ "name": "skysift" });
        self.write('[', &json!({ "ph": "M", "name": "process_name", "pid": process::id(), "args": args }));
    }

    fn add(&mut self, lane: &str, step: &str, frame: Option<u64>, time: &Range<Instant>) {
        if self.spans == 0 {
            self.begin();
        }
        let (process, unused) = (process::id(), self.lanes.len() + 1);
        let number = *self.lanes.entry((thread::current().id(), lane.to_owned())).or_insert(unused);
        if number == unused {
            let args = json!({ "name": lane });
            self.write(
                ',',
                &json!({ "ph": "M", "name": "thread_name", "pid": process, "tid": number, "args": args }),
            );
        }
        let microseconds = |from, to: Instant| to.duration_since(from).as_nanos() as f64 / 1e3;
        let span = json!({
            "ph": "X", "name": step, "pid": process, "tid": number,
            "ts": microseconds(self.origin, time.start), "dur": microseconds(time.start, time.end),
            "args": frame.map_or(json!({}), |frame| json!({ "frame": frame })),
        });
        self.write(',', &span);
        self.spans += 1;
        if self.spans == MAX_SPANS {
            warn!("the trace ends here, after {MAX_SPANS} steps");
            IS_ON.store(false, Ordering::Relaxed);
        }
    }

    fn write(&mut self, separator: char, event: &Value) {
        if self.written.is_ok() {
            self.written = writeln!(self.file, "{separator}{event}");
        }
    }
}
