//! Gathers the page's data, and writes the page. Its scripts draw everything from that one JSON document.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::Result;
use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use super::journal::{JournalEntry, JournalReader, PoseKeyframe};
use super::night::{NightStats, NightStatsBuilder};
use super::rows;
use super::tracks::{self, ReportTrack};
use super::{Config, TableLengths};
use crate::core::summary::RunSummary;
use crate::page;
use crate::sinks::columns::{CsvRow, FrameRow, TrackRow};
use crate::store::folder::{OutputFolder, write_whole};

const STYLES: [&str; 2] = [page::STYLE, include_str!("page/report.css")];
const SCRIPTS: [&str; 9] = [
    page::SCRIPT,
    include_str!("page/words.js"),
    include_str!("page/data.js"),
    include_str!("page/verdicts.js"),
    include_str!("page/list.js"),
    include_str!("page/field.js"),
    include_str!("page/track.js"),
    include_str!("page/night.js"),
    include_str!("page/review.js"),
];

/// What every page of a report says of itself.
#[derive(Clone, Serialize)]
pub struct ReportHeading {
    #[serde(flatten)]
    pub config: Config,
    pub pipeline: String,
}

/// One page that is to be written. Its files may grow meanwhile.
pub struct ReportRenderJob {
    pub path: PathBuf,
    pub folder: OutputFolder,
    pub heading: ReportHeading,
    pub tables: TableLengths,
    /// The journal's length.
    pub journal: u64,
    /// `None` while the work goes on.
    pub summary: Option<RunSummary>,
}

/// It holds no clock time and no device, so the same tables give the same page.
#[derive(Serialize)]
struct ReportData<'a> {
    #[serde(flatten)]
    heading: &'a ReportHeading,
    version: &'static str,
    /// As in `run.json`.
    state: &'static str,
    speeds: Option<[f64; 2]>,
    stacked_speed: Option<f64>,
    night: NightStats,
    /// `None` if the pipeline looks for none.
    track_count: Option<u64>,
    tracks: Vec<ReportTrack>,
}

impl ReportRenderJob {
    /// Replaces the page at one stroke, and returns its size.
    pub fn write(&self) -> Result<u64> {
        let document = self.gather()?;
        write_whole(&self.path, |file| Ok(print(&document, BufWriter::with_capacity(1 << 16, file))?))?;
        Ok(self.path.metadata().map_or(0, |file| file.len()))
    }

    pub fn entries(&self) -> Result<JournalReader> {
        JournalReader::of(&self.folder, self.journal)
    }

    fn gather(&self) -> Result<ReportData<'_>> {
        let (mut tracks, count) =
            tracks::read(self.folder.path(), &self.tables, self.heading.config.max_tracks, self.entries()?)?;
        let mut night = self.follow_frames(&mut tracks)?;
        night.illustrate(self.entries()?.filter_map(|entry| match entry {
            JournalEntry::Field(field) => Some(field),
            _ => None,
        }));
        tracks.iter_mut().for_each(|track| track.draw(night.to_picture(track.sequence)));
        Ok(ReportData {
            heading: &self.heading,
            version: env!("CARGO_PKG_VERSION"),
            state: match &self.summary {
                None => "running",
                Some(summary) if summary.interrupted => "interrupted",
                Some(_) => "finished",
            },
            speeds: self.summary.as_ref().and_then(|summary| summary.speeds),
            stacked_speed: self.summary.as_ref().and_then(|summary| summary.stacked_speed),
            night,
            track_count: self.tables.contains_key(TrackRow::TABLE).then_some(count),
            tracks,
        })
    }

    /// Sums up the frames, and places the tracks' points among the stars as their frames go by.
    fn follow_frames(&self, tracks: &mut [ReportTrack]) -> Result<NightStats> {
        let mut waiting = Vec::new();
        for (track, ReportTrack { samples, .. }) in tracks.iter().enumerate() {
            waiting.extend(samples.iter().enumerate().map(|(slot, sample)| (sample.frame, track, slot)));
        }
        waiting.sort_unstable();
        let mut waiting = waiting.into_iter().peekable();
        let bearings = self.entries()?.filter_map(|entry| match entry {
            JournalEntry::Bearing(bearing) => Some(bearing),
            _ => None,
        });
        let (mut bearings, mut bearing, mut chronicler) =
            (bearings.peekable(), PoseKeyframe::default(), NightStatsBuilder::new());
        rows::read(self.folder.path(), &self.tables, |row: FrameRow| {
            while let Some(next) = bearings.next_if(|next| next.frame <= row.frame) {
                bearing = next;
            }
            let (shift, mut has_tracks) = ([row.dx, row.dy].map(Option::unwrap_or_default), false);
            while let Some((_, track, slot)) = waiting.next_if(|(frame, ..)| *frame <= row.frame) {
                let sample = &mut tracks[track].samples[slot];
                sample.star = bearing.to_stars(sample.place, shift);
                (tracks[track].sequence, has_tracks) = (row.sequence, true);
            }
            chronicler.add(row, has_tracks);
        })?;
        Ok(chronicler.finish())
    }
}

fn print(document: &ReportData, mut out: impl Write) -> io::Result<()> {
    let icon =
        format!("data:image/svg+xml;base64,{}", Base64Display::new(page::ICON.as_ref(), &BASE64_STANDARD));
    let markup =
        include_str!("page/index.html").replace("{icon}", &icon).replace("{style}", &STYLES.concat());
    write!(out, "{markup}<script id=\"data\" type=\"application/json\">")?;
    document.serialize(&mut Serializer::with_formatter(&mut out, ScriptSafeJson))?;
    write!(out, "</script>\n<script>\n{}</script>\n</body>\n</html>\n", SCRIPTS.join("\n"))?;
    out.flush()
}

/// JSON that no text can break out of a `script` element from, with bytes as Base64.
struct ScriptSafeJson;

impl Formatter for ScriptSafeJson {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if text.contains('<') {
            return out.write_all(text.replace('<', "\\u003c").as_bytes());
        }
        out.write_all(text.as_bytes())
    }

    fn write_byte_array<W: ?Sized + Write>(&mut self, out: &mut W, bytes: &[u8]) -> io::Result<()> {
        write!(out, "\"{}\"", Base64Display::new(bytes, &BASE64_STANDARD))
    }
}
