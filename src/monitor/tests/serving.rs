use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use super::{FOR_EVER, connect, get, send, watching};
use crate::monitor::http::{self, HttpResponse, HttpTimeouts};
use crate::monitor::server::MOST_CONNECTIONS;
use crate::monitor::{HttpServer, Monitor, parse_address};

const BRIEF: Duration = Duration::from_millis(200);

fn server(patience: Duration) -> HttpServer {
    let patience = HttpTimeouts { request: patience, response: patience };
    HttpServer::with_patience(parse_address("0").unwrap(), Monitor::new(), patience).unwrap()
}

fn is_closed(mut stream: &TcpStream) -> bool {
    stream.read(&mut [0]).map_or_else(|error| error.kind() == ErrorKind::ConnectionReset, |count| count == 0)
}

#[test]
fn a_bare_port_is_on_loopback() {
    let parsed = |text| parse_address(text).map(|address| address.to_string());
    assert_eq!(parsed("8080").unwrap(), "127.0.0.1:8080");
    assert_eq!(parsed("0.0.0.0:80").unwrap(), "0.0.0.0:80");
    assert_eq!(parsed("[::1]:0").unwrap(), "[::1]:0");
    assert!(["", "70000", "127.0.0.1"].iter().all(|text| parsed(text).is_err()));
}

#[test]
fn a_port_in_use_is_named() {
    let (monitor, first) = watching();
    let error = HttpServer::start(first.local_address(), monitor).err().unwrap().to_string();
    assert!(error.starts_with(&format!("can't listen on {}", first.local_address())), "{error}");
}

#[test]
fn all_that_the_page_names_is_served_from_here() {
    let (_, server) = watching();
    let page = get(&server, "/");
    assert!(page.head.contains("Content-Security-Policy: default-src 'none';"));
    let links = ["src=\"", "href=\""].iter().flat_map(|attribute| page.text().split(attribute).skip(1));
    let links = Vec::from_iter(links.map(|rest| rest.split_once('"').unwrap().0));
    assert!(links.contains(&"live.js"));
    for link in links {
        assert_eq!(get(&server, &format!("/{link}")).code, 200, "{link}");
    }
}

#[test]
fn head_is_get_without_the_body() {
    let (_, server) = watching();
    let (whole, head) = (get(&server, "/healthz?probe"), send(&server, "HEAD /healthz HTTP/1.0\r\n\r\n"));
    assert_eq!((whole.text(), head.text()), ("ok\n", ""));
    assert_eq!(whole.head, head.head);
}

#[test]
fn other_requests_are_refused_with_their_reason() {
    let (_, server) = watching();
    let long = "x".repeat(20_000);
    for (request, code) in [
        ("GET /Cargo.toml HTTP/1.1\r\n\r\n".to_owned(), 404),
        ("GET /raw.png HTTP/1.1\r\n\r\n".to_owned(), 404),
        (format!("POST /api/status HTTP/1.1\r\nContent-Length: 20000\r\n\r\n{long}"), 405),
        ("\u{16}\u{3}\u{1} as TLS begins".to_owned(), 400),
        (format!("GET /{long} HTTP/1.1\r\n\r\n"), 431),
        (format!("GET / HTTP/1.1\r\n{}\r\n", "A: b\r\n".repeat(100)), 431),
    ] {
        assert_eq!(send(&server, &request).code, code, "{request:.40}");
    }
}

#[test]
fn idle_clients_make_way_for_a_health_check_and_go_with_the_server() {
    let server = server(10 * FOR_EVER);
    let idle = Vec::from_iter((0..2 * MOST_CONNECTIONS).map(|_| connect(&server)));
    assert_eq!(get(&server, "/healthz").code, 200);
    assert!(idle[..=MOST_CONNECTIONS].iter().all(is_closed));
    drop(server);
    assert!(idle.iter().all(is_closed));
}

#[test]
fn a_request_that_trickles_in_is_cut_off() {
    let server = server(BRIEF);
    let (idle, mut slow) = (connect(&server), connect(&server));
    slow.write_all(b"GET /").unwrap();
    let is_cut_off = (0..2000).any(|_| {
        thread::sleep(BRIEF / 10);
        slow.write_all(b"x").is_err()
    });
    assert!(is_cut_off && is_closed(&idle));
}

#[test]
fn a_response_that_is_not_read_is_given_up() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let patience = HttpTimeouts { request: FOR_EVER, response: BRIEF };
    let more_than_sockets_hold = |_: &str| HttpResponse::ok("image/png", vec![0; 64 << 20]);
    let error = http::exchange(&listener.accept().unwrap().0, patience, more_than_sockets_hold).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock), "{error}");
}
