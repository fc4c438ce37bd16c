//! The `report` sink: one page, with nothing outside it, on which to review a night.
//!
//! The page is made from the tables, and from a [`journal`] of what they lack: pictures, and how the field
//! has turned. So it has nothing of its own to remember, and covers the frames from before it was asked for.

mod document;
mod illustrator;
mod journal;
mod night;
mod press;
mod rows;
#[cfg(test)]
mod tests;
mod tracks;

use std::collections::BTreeMap;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::warn;

use self::document::ReportHeading;
use self::illustrator::ThumbnailSelector;
pub use self::illustrator::{CANDIDATE_EVERY, considers};
pub use self::journal::NAME as JOURNAL;
use self::press::ReportWriter;
use super::OutputSpec;
use crate::core::frame::{FrameRecord, Track};
use crate::core::summary::RunSummary;
use crate::store::folder::{OutputFolder, remove};

/// The page's file.
pub const NAME: &str = "report.html";

/// Writes `report.html`: one page that opens offline, with the field, every track's cut-outs and light
/// curve, and the night's conditions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Heads the page, as the name of a station or a target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    /// The most tracks on the page, at about 5 kB each. Of more, the most significant are shown.
    #[schemars(range(min = 1, max = 100_000))]
    pub max_tracks: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self { title: None, max_tracks: 10_000 }
    }
}

/// Bytes of each table.
type TableLengths = BTreeMap<String, u64>;

/// A resolved pipeline without its report. That changes no other result, so a run may be carried on with it
/// added, altered or removed.
pub fn left_out_of(pipeline: &Value) -> Value {
    let mut rest = pipeline.clone();
    if let Some(tables) = rest.as_object_mut()
        && let Some(Value::Array(sinks)) = tables.get_mut("sink")
    {
        sinks.retain(|sink| sink["type"] != "report");
        if sinks.is_empty() {
            tables.shift_remove("sink");
        }
    }
    rest
}

/// A report in the making. Without the sink, it only keeps what an earlier pipeline left.
pub struct ReportSink {
    folder: OutputFolder,
    /// The journal's length when it was opened.
    start: u64,
    work: Option<(ThumbnailSelector, ReportWriter)>,
}

impl ReportSink {
    /// Opens it with its journal cut back to `mark`.
    pub fn open(folder: &OutputFolder, contents: &OutputSpec, mark: u64) -> Result<Self> {
        let mut report = Self { folder: folder.clone(), start: mark, work: None };
        let Some(config) = contents.sinks.iter().find_map(super::Config::as_report) else {
            return Ok(report);
        };
        match folder.ensure_ours(NAME) {
            Ok(()) => {
                let heading = ReportHeading { config: config.clone(), pipeline: contents.name.clone() };
                report.work =
                    Some((ThumbnailSelector::open(folder, mark)?, ReportWriter::new(folder, heading)));
            }
            Err(cause) => warn!("there will be no report: {cause:#}"),
        }
        Ok(report)
    }

    /// Notes what the tables don't say of a frame. Its picture is taken only if the disk `has_room`.
    pub fn frame(&mut self, record: &FrameRecord, has_room: impl FnOnce() -> bool) -> Result<()> {
        self.work.as_mut().map_or(Ok(()), |(illustrator, _)| illustrator.frame(record, has_room))
    }

    /// Keeps a track's cut-outs, on the same condition.
    pub fn track(&mut self, track: &Track, has_room: impl FnOnce() -> bool) -> Result<()> {
        self.work.as_mut().filter(|_| has_room()).map_or(Ok(()), |(illustrator, _)| illustrator.track(track))
    }

    /// The journal's length.
    pub fn mark(&self) -> u64 {
        self.work.as_ref().map_or(self.start, |(illustrator, _)| illustrator.mark())
    }

    /// As [`ReportWriter::refresh`].
    pub fn refresh(&mut self, tables: &TableLengths) -> Result<u64> {
        self.work.as_mut().map_or(Ok(0), |(illustrator, press)| press.refresh(tables, illustrator.mark()))
    }

    /// Writes the last page.
    pub fn finish(&mut self, tables: &TableLengths, summary: &RunSummary) -> Result<()> {
        let Some((illustrator, press)) = &mut self.work else { return Ok(()) };
        press.finish(tables, illustrator.mark(), summary)
    }

    /// Removes the journal of results that nothing will be added to.
    pub fn close_for_good(&self) -> Result<()> {
        remove(&self.folder.path_of(JOURNAL))
    }
}
