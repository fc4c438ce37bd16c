//! Listens, and gives each connection a thread. With no client, nothing runs.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};

use super::http::{self, HttpTimeouts};
use super::{Monitor, routes};

/// One more closes the oldest, so that no crowd of slow clients keeps a health check waiting.
pub(super) const MOST_CONNECTIONS: usize = 32;
const PATIENCE: HttpTimeouts =
    HttpTimeouts { request: Duration::from_secs(5), response: Duration::from_secs(30) };
/// After a failure such as running out of descriptors, which would recur at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Reads the value of `--listen`: `HOST:PORT`, or a bare port, which is on loopback.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = text.parse() {
        return Ok(SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    }
    let address = text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    address.ok_or_else(|| "give a port, as in 8080, or an address and a port, as in 0.0.0.0:8080".into())
}

/// Serves a [`Monitor`] over HTTP until it is dropped.
pub struct HttpServer {
    address: SocketAddr,
    is_stopping: Arc<AtomicBool>,
    listener: Option<JoinHandle<()>>,
}

impl HttpServer {
    /// Listens at `address`. With port 0 the system chooses one, which the log gives.
    pub fn start(address: SocketAddr, monitor: Monitor) -> Result<Self> {
        Self::with_patience(address, monitor, PATIENCE)
    }

    pub(super) fn with_patience(
        address: SocketAddr,
        monitor: Monitor,
        patience: HttpTimeouts,
    ) -> Result<Self> {
        let listener = TcpListener::bind(address)
            .with_context(|| format!("can't listen on {address}; give --listen another address or port"))?;
        let address = listener.local_addr()?;
        monitor.0.previews.start()?;
        let is_stopping = Arc::new(AtomicBool::new(false));
        let (flag, clients) = (is_stopping.clone(), HttpClients { monitor, patience, open: VecDeque::new() });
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
        let knock = TcpStream::connect_timeout(&self.local_address(), Duration::from_secs(1));
        if let (Ok(_), Some(listener)) = (knock, self.listener.take()) {
            let _ = listener.join();
        }
    }
}

struct HttpClients {
    monitor: Monitor,
    patience: HttpTimeouts,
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
        if self.open.len() == MOST_CONNECTIONS
            && let Some(oldest) = self.open.pop_front()
        {
            oldest.close();
        }
        let (stream, monitor, patience) = (Arc::new(stream), self.monitor.clone(), self.patience);
        let socket = Arc::downgrade(&stream);
        let thread = thread::Builder::new().name("http".into()).spawn(move || {
            if let Err(error) = http::exchange(&stream, patience, |target| routes::answer(&monitor, target)) {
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
