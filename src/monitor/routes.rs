//! Which address gives what.

use std::time::Instant;

use serde_json::Value;

use super::condition::title_of;
use super::http::{HttpResponse, HttpStatus};
use super::previews::{Preview, PreviewPanel};
use super::{Monitor, api, metrics};
use crate::page;

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The answer to a GET of `target`, which is a path and perhaps a query.
pub fn answer(monitor: &Monitor, target: &str) -> HttpResponse {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let now = Instant::now();
    match path {
        "/" => asset("text/html; charset=utf-8", include_str!("page/index.html")),
        "/style.css" => {
            asset("text/css; charset=utf-8", &[page::STYLE, include_str!("page/live.css")].concat())
        }
        "/draw.js" => asset(SCRIPT, page::SCRIPT),
        "/live.js" => asset(SCRIPT, include_str!("page/live.js")),
        "/icon.svg" => asset("image/svg+xml", page::ICON),
        "/healthz" => health(monitor),
        "/metrics" => match metrics::encode(&monitor.state(), now) {
            Ok(text) => HttpResponse::ok(metrics::CONTENT_TYPE, text.into_bytes()),
            Err(error) => {
                HttpResponse::text(HttpStatus::UNAVAILABLE, &format!("can't encode the metrics: {error}"))
            }
        },
        "/api/status" => json(&api::status(monitor, now)),
        "/api/tracks" => json(&api::tracks(monitor)),
        "/api/preview" => json(&api::preview(monitor, now)),
        "/api/history" => json(&api::history(monitor)),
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
    match monitor.state().illness() {
        None => HttpResponse::text(HttpStatus::OK, "ok"),
        Some((trouble, cause)) => {
            HttpResponse::text(HttpStatus::UNAVAILABLE, &format!("{}: {cause}", title_of(trouble)))
        }
    }
}

fn picture(monitor: &Monitor, id: &str, panel: fn(&Preview) -> Option<&PreviewPanel>) -> HttpResponse {
    match monitor.0.previews.look(id.parse().ok(), Instant::now()).as_deref().and_then(panel) {
        Some(panel) => HttpResponse::ok("image/png", panel.png.clone()),
        None => HttpResponse::text(HttpStatus::NOT_FOUND, "there is no such picture of a recent frame"),
    }
}
