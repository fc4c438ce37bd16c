//! Listens, and answers each connection on a thread of its own. With no client, nothing runs.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;

use super::address::ListenAddress;
use super::http::{self, HttpRequest, HttpResponse, HttpStatus, HttpTimeouts};
use super::previews::{Preview, PreviewPanel};
use super::state::Monitor;
use super::{documents, metrics};
use crate::page;

/// One more connection closes the oldest, so that no crowd of slow clients keeps a health check waiting.
pub(super) const MAX_CONNECTIONS: usize = 32;
const TIMEOUTS: HttpTimeouts =
    HttpTimeouts { request: Duration::from_secs(5), response: Duration::from_secs(30) };
/// After a failure such as running out of descriptors, which would recur at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

/// Serves a [`Monitor`] over HTTP until it is dropped.
pub struct HttpServer {
    address: SocketAddr,
    is_stopping: Arc<AtomicBool>,
    listener: Option<JoinHandle<()>>,
}

impl HttpServer {
    /// Listens. With port 0 the system chooses one, which the log gives.
    pub fn start(listen: ListenAddress, monitor: Monitor) -> Result<Self> {
        Self::with_timeouts(listen, monitor, TIMEOUTS)
    }

    pub(super) fn with_timeouts(
        listen: ListenAddress,
        monitor: Monitor,
        timeouts: HttpTimeouts,
    ) -> Result<Self> {
        let address = listen.socket;
        let listener = TcpListener::bind(address)
            .with_context(|| format!("can't listen on {address}; give --listen another address or port"))?;
        let address = listener.local_addr()?;
        monitor.0.previews.start()?;
        let is_stopping = Arc::new(AtomicBool::new(false));
        let (flag, clients) =
            (is_stopping.clone(), HttpClients { listen, monitor, timeouts, open: VecDeque::new() });
        let thread = thread::Builder::new().name("monitor".into());
        let listener =
            thread.spawn(move || clients.serve(&listener, &flag)).context("can't start a thread")?;
        tracing::info!("listening on http://{address}");
        Ok(Self { address, is_stopping, listener: Some(listener) })
    }

    /// Where a client on this machine finds it.
    pub fn local_address(&self) -> SocketAddr {
        match self.address {
            SocketAddr::V4(any) if any.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, any.port()).into(),
            SocketAddr::V6(any) if any.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, any.port()).into(),
            address => address,
        }
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        self.is_stopping.store(true, Ordering::SeqCst);
        // Only a connection wakes the listener. If none can be made, it ends with the process.
        let wake_up = TcpStream::connect_timeout(&self.local_address(), Duration::from_secs(1));
        if let (Ok(_), Some(listener)) = (wake_up, self.listener.take()) {
            let _ = listener.join();
        }
    }
}

struct HttpClients {
    listen: ListenAddress,
    monitor: Monitor,
    timeouts: HttpTimeouts,
    /// The oldest first.
    open: VecDeque<HttpConnection>,
}

impl HttpClients {
    fn serve(mut self, listener: &TcpListener, is_stopping: &AtomicBool) {
        for stream in listener.incoming().take_while(|_| !is_stopping.load(Ordering::SeqCst)) {
            if let Err(error) = stream.and_then(|stream| self.admit(stream)) {
                tracing::debug!("the monitor can't take a connection: {error}");
                thread::sleep(PAUSE_AFTER_FAILURE);
            }
        }
        self.open.into_iter().for_each(HttpConnection::close);
    }

    fn admit(&mut self, stream: TcpStream) -> io::Result<()> {
        self.open.retain(|connection| !connection.thread.is_finished());
        if self.open.len() == MAX_CONNECTIONS
            && let Some(oldest) = self.open.pop_front()
        {
            oldest.close();
        }
        let (stream, monitor, timeouts) = (Arc::new(stream), self.monitor.clone(), self.timeouts);
        let (socket, listen) = (Arc::downgrade(&stream), self.listen.clone());
        let thread = thread::Builder::new().name("http".into()).spawn(move || {
            if let Err(error) =
                http::exchange(&stream, timeouts, |request| answer(&listen, &monitor, request))
            {
                tracing::debug!("the monitor lost a client: {error}");
            }
        })?;
        self.open.push_back(HttpConnection { socket, thread });
        Ok(())
    }
}

struct HttpConnection {
    /// Weak, so that the socket closes as soon as its thread is done.
    socket: Weak<TcpStream>,
    thread: JoinHandle<()>,
}

impl HttpConnection {
    /// Makes the thread's reads and writes fail, and waits for it to notice.
    fn close(self) {
        if let Some(socket) = self.socket.upgrade() {
            let _ = socket.shutdown(Shutdown::Both);
        }
        let _ = self.thread.join();
    }
}

fn answer(listen: &ListenAddress, monitor: &Monitor, request: &HttpRequest) -> HttpResponse {
    if request.hosts.iter().all(|host| listen.answers_to(host)) {
        return route(monitor, &request.target);
    }
    let remedy =
        "this is not the monitor's host name; for a proxy's, start the daemon with --allow-host NAME";
    HttpResponse::text(HttpStatus::FORBIDDEN, remedy)
}

/// The answer to a GET of `target`, which is a path and perhaps a query.
fn route(monitor: &Monitor, target: &str) -> HttpResponse {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let now = Instant::now();
    match path {
        "/" => asset("text/html; charset=utf-8", include_str!("page/index.html")),
        "/style.css" => {
            asset("text/css; charset=utf-8", &[page::STYLE, include_str!("page/live.css")].concat())
        }
        "/draw.js" => asset(JAVASCRIPT, page::SCRIPT),
        "/live.js" => asset(JAVASCRIPT, include_str!("page/live.js")),
        "/icon.svg" => asset("image/svg+xml", page::ICON),
        "/healthz" => health(monitor),
        "/metrics" => match metrics::encode(&monitor.status(), now) {
            Ok(text) => HttpResponse::ok(metrics::CONTENT_TYPE, text.into_bytes()),
            Err(error) => {
                HttpResponse::text(HttpStatus::UNAVAILABLE, &format!("can't encode the metrics: {error}"))
            }
        },
        "/api/status" => json(&documents::status(monitor, now)),
        "/api/tracks" => json(&documents::tracks(monitor)),
        "/api/preview" => json(&documents::preview(monitor, now)),
        "/api/history" => json(&documents::history(monitor)),
        "/raw.png" => picture(monitor, query, |preview| Some(&preview.raw)),
        "/whitened.png" => picture(monitor, query, |preview| preview.whitened.as_ref()),
        _ => {
            HttpResponse::text(HttpStatus::NOT_FOUND, "try /, /healthz, /metrics, /api/status or /api/tracks")
        }
    }
}

fn asset(content_type: &'static str, text: &str) -> HttpResponse {
    HttpResponse::ok(content_type, text.as_bytes())
}

fn json(document: &Value) -> HttpResponse {
    HttpResponse::ok("application/json", format!("{document}\n").into_bytes())
}

fn health(monitor: &Monitor) -> HttpResponse {
    match monitor.status().failing_fault() {
        None => HttpResponse::text(HttpStatus::OK, "ok"),
        Some((fault, cause)) => {
            HttpResponse::text(HttpStatus::UNAVAILABLE, &format!("{}: {cause}", fault.title()))
        }
    }
}

fn picture(monitor: &Monitor, id: &str, panel: fn(&Preview) -> Option<&PreviewPanel>) -> HttpResponse {
    match monitor.0.previews.request(id.parse().ok(), Instant::now()).as_deref().and_then(panel) {
        Some(panel) => HttpResponse::ok("image/png", panel.png.clone()),
        None => HttpResponse::text(HttpStatus::NOT_FOUND, "there is no such picture of a recent frame"),
    }
}
