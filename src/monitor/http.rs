//! One HTTP/1.1 exchange on one connection, bounded in size and in time.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Room for a browser's headers, with the cookies that other services on the same host have set.
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 64;
/// The most that is read, and thrown away, after the response.
const MAX_LEFTOVER_BYTES: u64 = 64 << 10;

/// The page may load its own files and nothing else, and no script may turn a string into markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

/// How long a client may take in all, however it spaces its bytes.
#[derive(Clone, Copy)]
pub struct HttpTimeouts {
    pub request: Duration,
    pub response: Duration,
}

/// A status line's code and reason.
#[derive(Clone, Copy)]
pub struct HttpStatus(&'static str);

impl HttpStatus {
    pub const OK: Self = Self("200 OK");
    pub const BAD_REQUEST: Self = Self("400 Bad Request");
    pub const FORBIDDEN: Self = Self("403 Forbidden");
    pub const NOT_FOUND: Self = Self("404 Not Found");
    pub const NOT_ALLOWED: Self = Self("405 Method Not Allowed");
    pub const TOO_LARGE: Self = Self("431 Request Header Fields Too Large");
    pub const UNAVAILABLE: Self = Self("503 Service Unavailable");
}

pub struct HttpResponse {
    code: HttpStatus,
    content_type: &'static str,
    body: Arc<[u8]>,
}

impl HttpResponse {
    pub fn ok(content_type: &'static str, body: impl Into<Arc<[u8]>>) -> Self {
        Self { code: HttpStatus::OK, content_type, body: body.into() }
    }

    pub fn text(code: HttpStatus, line: &str) -> Self {
        Self { code, ..Self::ok("text/plain; charset=utf-8", format!("{line}\n").into_bytes()) }
    }

    fn head(&self) -> String {
        let Self { code: HttpStatus(code), content_type, body } = self;
        format!(
            "HTTP/1.1 {code}\r\n\
             Content-Type: {content_type}\r\n\
             Content-Length: {}\r\n\
             Allow: GET, HEAD\r\n\
             Cache-Control: no-store\r\n\
             Connection: close\r\n\
             Content-Security-Policy: {CONTENT_SECURITY_POLICY}\r\n\
             X-Content-Type-Options: nosniff\r\n\r\n",
            body.len()
        )
    }
}

/// Reads a request, and sends what `answer` gives for it.
pub fn exchange(
    stream: &TcpStream,
    timeouts: HttpTimeouts,
    answer: impl Fn(&HttpRequest) -> HttpResponse,
) -> io::Result<()> {
    let (response, wants_body) = match read_request(&mut DeadlineSocket::new(stream, timeouts.request))? {
        Ok(request) if request.method == "GET" || request.method == "HEAD" => {
            (answer(&request), request.method == "GET")
        }
        Ok(_) => (HttpResponse::text(HttpStatus::NOT_ALLOWED, "the monitor is read-only"), true),
        Err(refusal) => (refusal, true),
    };
    stream.set_nodelay(true)?;
    let mut client = DeadlineSocket::new(stream, timeouts.response);
    client.write_all(response.head().as_bytes())?;
    if wants_body {
        client.write_all(&response.body)?;
    }
    // Closing on unread bytes would reset the connection, and the client might lose the response.
    stream.shutdown(Shutdown::Write)?;
    io::copy(&mut DeadlineSocket::new(stream, timeouts.request).take(MAX_LEFTOVER_BYTES), &mut io::sink())
        .map(drop)
}

pub struct HttpRequest {
    method: String,
    /// A path, and perhaps a query.
    pub target: String,
    /// The values of its `Host` headers. A browser sends one, and an HTTP/1.0 probe none.
    pub hosts: Vec<String>,
}

/// A request, or the response that refuses it.
fn read_request(client: &mut impl Read) -> io::Result<Result<HttpRequest, HttpResponse>> {
    let (mut bytes, mut length) = (vec![0; MAX_REQUEST_BYTES], 0);
    while length < bytes.len() {
        match client.read(&mut bytes[length..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            count => length += count?,
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..length]) {
            Ok(httparse::Status::Partial) => {}
            Ok(httparse::Status::Complete(_)) => {
                let [method, target] = [request.method, request.path].map(|part| part.unwrap_or("").into());
                let hosts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
                let hosts = hosts.map(|header| String::from_utf8_lossy(header.value).into()).collect();
                return Ok(Ok(HttpRequest { method, target, hosts }));
            }
            Err(httparse::Error::TooManyHeaders) => break,
            Err(error) => return Ok(Err(HttpResponse::text(HttpStatus::BAD_REQUEST, &error.to_string()))),
        }
    }
    Ok(Err(HttpResponse::text(HttpStatus::TOO_LARGE, "the request is too large")))
}

/// A socket with one deadline for all its reads and writes.
struct DeadlineSocket<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> DeadlineSocket<'a> {
    fn new(stream: &'a TcpStream, allowed: Duration) -> Self {
        Self { stream, deadline: Instant::now() + allowed }
    }

    fn time_left(&self) -> io::Result<Duration> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(left) }
    }
}

impl Read for DeadlineSocket<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.time_left()?))?;
        self.stream.read(bytes)
    }
}

impl Write for DeadlineSocket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.time_left()?))?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
