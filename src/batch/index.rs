//! `index.html`: a page without scripts that leads to every sequence's results.

use std::path::Path;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::tally::{BatchProblem, BatchSummary, spelled};
use crate::core::frame::FrameStatus;
use crate::core::summary::RunSummary;
use crate::page::STYLE;
use crate::sinks::columns::{CsvRow, FrameRow, TrackRow};
use crate::sinks::report;

pub const NAME: &str = "index.html";
/// What a row links to, where it is there.
const FILES: [&str; 3] = [report::NAME, TrackRow::TABLE, FrameRow::TABLE];
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// A sequence that has results.
pub struct IndexRow<'a> {
    name: &'a Path,
    summary: RunSummary,
    files: Vec<&'static str>,
}

impl<'a> IndexRow<'a> {
    pub fn new(output: &Path, name: &'a Path, summary: RunSummary) -> Self {
        let files = FILES.into_iter().filter(|file| output.join(name).join(file).is_file()).collect();
        Self { name, summary, files }
    }

    fn html(&self) -> String {
        let Self { name, summary, files } = self;
        let folder = percent_encode(name.as_os_str().as_encoded_bytes(), ENCODED);
        let links =
            Vec::from_iter(files.iter().map(|file| format!("<a href=\"{folder}/{file}\">{file}</a>")));
        let others = summary.statuses.iter().filter(|(word, _)| *word != FrameStatus::Ok.as_str());
        let others = Vec::from_iter(others.map(|(word, count)| format!("{count} {word}")));
        format!(
            "<tr><th>{}<td class=count>{}<td class=count>{}<td>{}<td>{}\n",
            escape(&spelled(name)),
            summary.tracks.map(|tracks| tracks.to_string()).unwrap_or_default(),
            summary.frames(),
            escape(&others.join(", ")),
            links.join(" ")
        )
    }
}

pub fn page(pipeline: &str, tally: &BatchSummary, rows: &[IndexRow]) -> String {
    let total = |(label, text): &(&str, String)| format!("<div><dt>{label}<dd>{text}</div>");
    let trouble = |BatchProblem { word, name, cause }: &BatchProblem| {
        format!("<tr><th>{}<td class=bad>{word}<td>{}\n", escape(&spelled(name)), escape(cause))
    };
    format!(
        include_str!("index.html"),
        style = [STYLE, include_str!("index.css")].concat(),
        pipeline = escape(pipeline),
        totals = String::from_iter(tally.totals().iter().map(total)),
        troubles = table("Needs attention", "<th>State<th>Cause", tally.troubles().iter().map(trouble)),
        results = table(
            "Results",
            "<th class=count>Tracks<th class=count>Frames<th>Not searched<th>Files",
            rows.iter().map(IndexRow::html)
        ),
    )
}

/// Nothing, if there are no rows.
fn table(title: &str, columns: &str, rows: impl Iterator<Item = String>) -> String {
    match String::from_iter(rows) {
        rows if rows.is_empty() => rows,
        rows => format!(
            "<h2>{title}</h2>\n<div class=card><table>\n<thead><tr><th>Sequence{columns}\n<tbody>\n{rows}</table></div>\n"
        ),
    }
}

/// For text between tags.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
