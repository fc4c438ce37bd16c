//! The `report` sink: one page, with nothing outside it, on which to review a night.
//!
//! The page is made from the tables, and from a [`journal`] of what they lack: pictures, and how the field
//! has turned. So it has nothing of its own to remember, and covers the frames from before it was asked for.

mod journal;
mod night;
mod rows;
mod tracks;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::ser::{Formatter, Serializer};
use tracing::warn;

use self::journal::{JournalEntry, JournalReader, JournalWriter, PICTURE_INTERVAL, PoseKeyframe};
use self::night::{NightStats, NightStatsBuilder};
use self::tracks::ReportTrack;
use super::columns::{CsvRow, FrameRow, TrackRow};
use super::sink::{
    FileLengths, OutputSpec, SharedFolder, Sink, SinkKind, SinkNeeds, SinkOffsets, SinkOptions, SinkRole,
};
use crate::core::files::{size_or_zero, write_whole};
use crate::core::frame::{FrameRecord, Track};
use crate::core::summary::RunSummary;
use crate::page;

/// The page's file.
pub const NAME: &str = "report.html";

/// A daemon writes its first page this soon, and later ones at least this far apart.
const FIRST_INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_secs(60);
/// They are also this many times further apart than one takes to write.
const SPACING: u32 = 100;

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

pub const KIND: SinkKind = SinkKind {
    name: "report",
    role: SinkRole::Summary,
    files: |spec| spec.options::<Config>().map(|_| NAME).collect(),
    open,
    is_part: |_| false,
};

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

impl SinkOptions for Config {
    fn needs(&self) -> SinkNeeds {
        SinkNeeds { images: false, raw_frame_interval: Some(PICTURE_INTERVAL) }
    }
}

fn open(spec: &OutputSpec, folder: &SharedFolder, offsets: &SinkOffsets) -> Result<Box<dyn Sink>> {
    let length = offsets.state(KIND.name);
    let is_free =
        || folder.ensure_ours(NAME).inspect_err(|cause| warn!("there will be no report: {cause:#}"));
    let Some(config) = spec.options::<Config>().next().filter(|_| is_free().is_ok()) else {
        return Ok(Box::new(UnusedJournal { length }));
    };
    Ok(Box::new(ReportSink {
        journal: JournalWriter::open(&folder.claim(journal::NAME)?, length)?,
        folder: folder.clone(),
        heading: ReportHeading { config: config.clone(), pipeline: spec.name.clone() },
        renderer: None,
        due: Instant::now() + FIRST_INTERVAL,
        rendered: FileLengths::new(),
    }))
}

/// In a run without a report, it keeps an earlier pipeline's journal for a later one.
struct UnusedJournal {
    length: u64,
}

impl Sink for UnusedJournal {
    fn flush(&mut self, offsets: &mut SinkOffsets) -> Result<()> {
        record_journal(self.length, offsets)
    }
}

fn record_journal(length: u64, offsets: &mut SinkOffsets) -> Result<()> {
    offsets.journals.insert(journal::NAME.to_owned(), length);
    offsets.set_state(KIND.name, length)
}

struct ReportSink {
    folder: SharedFolder,
    heading: ReportHeading,
    journal: JournalWriter,
    /// Writes a page in the background, and gives its size and when the next is due.
    renderer: Option<JoinHandle<(Result<u64>, Instant)>>,
    due: Instant,
    /// How far into the tables the last page went.
    rendered: FileLengths,
}

impl ReportSink {
    fn job(&self, offsets: &SinkOffsets, summary: Option<&RunSummary>) -> Result<ReportRenderJob> {
        Ok(ReportRenderJob {
            path: self.folder.claim(NAME)?,
            folder: self.folder.path().to_owned(),
            heading: self.heading.clone(),
            tables: offsets.lengths.clone(),
            journal: self.journal.length(),
            summary: summary.cloned(),
        })
    }

    fn join_renderer(&mut self) -> Result<u64> {
        let Some(renderer) = self.renderer.take() else { return Ok(0) };
        let (written, due) = renderer.join().map_err(|_| anyhow!("the report's thread crashed"))?;
        self.due = due;
        written.inspect_err(|_| self.rendered.clear())
    }
}

impl Sink for ReportSink {
    fn write_frame(&mut self, record: &FrameRecord, has_room: &dyn Fn() -> bool) -> Result<()> {
        self.journal.add_frame(record, has_room)
    }

    fn write_track(&mut self, track: &Track, has_room: &dyn Fn() -> bool) -> Result<()> {
        if has_room() { self.journal.add_track(track) } else { Ok(()) }
    }

    fn flush(&mut self, offsets: &mut SinkOffsets) -> Result<()> {
        record_journal(self.journal.length(), offsets)
    }

    /// Starts a page of the night so far, if one is due.
    fn publish(&mut self, offsets: &SinkOffsets) -> Result<u64> {
        if self.renderer.as_ref().is_some_and(JoinHandle::is_finished) {
            return self.join_renderer();
        }
        let started = Instant::now();
        if self.renderer.is_none() && started >= self.due && offsets.lengths != self.rendered {
            self.due = started + INTERVAL;
            let job = self.job(offsets, None)?;
            let render = move || (job.write(), started + INTERVAL.max(SPACING * started.elapsed()));
            let thread = thread::Builder::new().name("report".to_owned()).spawn(render);
            self.renderer = Some(thread.context("can't start a thread")?);
            self.rendered = offsets.lengths.clone();
        }
        Ok(0)
    }

    fn finish(&mut self, offsets: &SinkOffsets, summary: &RunSummary) -> Result<()> {
        // Whatever became of that page, this one replaces it.
        let _ = self.join_renderer();
        self.job(offsets, Some(summary))?.write().map(drop)
    }
}

impl Drop for ReportSink {
    /// The renderer reads files that the next run cuts back.
    fn drop(&mut self) {
        let _ = self.join_renderer();
    }
}

/// What every page of a report says of itself.
#[derive(Clone, Serialize)]
struct ReportHeading {
    #[serde(flatten)]
    config: Config,
    pipeline: String,
}

/// One page that is to be written. Its files may grow meanwhile.
struct ReportRenderJob {
    path: PathBuf,
    folder: PathBuf,
    heading: ReportHeading,
    tables: FileLengths,
    /// The journal's length.
    journal: u64,
    /// `None` while the work goes on.
    summary: Option<RunSummary>,
}

/// The JSON document from which the page's scripts draw everything. It holds no clock time and no device, so
/// the same tables give the same page.
#[derive(Serialize)]
struct ReportData<'a> {
    #[serde(flatten)]
    heading: &'a ReportHeading,
    version: &'static str,
    /// As in `run.json`.
    state: &'static str,
    speeds: Option<[f64; 2]>,
    stacked_speed: Option<f64>,
    why_no_track: Option<&'a str>,
    night: NightStats,
    /// `None` if the pipeline looks for none.
    track_count: Option<u64>,
    tracks: Vec<ReportTrack>,
}

impl ReportRenderJob {
    /// Replaces the page atomically, and returns its size.
    fn write(&self) -> Result<u64> {
        let document = self.gather()?;
        write_whole(&self.path, |file| Ok(write_page(&document, BufWriter::with_capacity(1 << 16, file))?))?;
        Ok(size_or_zero(&self.path))
    }

    fn entries(&self) -> Result<JournalReader> {
        JournalReader::open(&self.folder.join(journal::NAME), self.journal)
    }

    fn gather(&self) -> Result<ReportData<'_>> {
        let (mut tracks, count) =
            tracks::read(&self.folder, &self.tables, self.heading.config.max_tracks, self.entries()?)?;
        let mut night = self.summarise_frames(&mut tracks)?;
        night.add_field_pictures(self.entries()?.filter_map(|entry| match entry {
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
            why_no_track: self.summary.as_ref().and_then(|summary| summary.why_no_track.as_deref()),
            stacked_speed: self.summary.as_ref().and_then(|summary| summary.stacked_speed),
            night,
            track_count: self.tables.contains_key(TrackRow::TABLE).then_some(count),
            tracks,
        })
    }

    /// Sums up the frames, and places the tracks' points among the stars as their frames go by.
    fn summarise_frames(&self, tracks: &mut [ReportTrack]) -> Result<NightStats> {
        let mut waiting = Vec::new();
        for (track, ReportTrack { samples, .. }) in tracks.iter().enumerate() {
            waiting.extend(samples.iter().enumerate().map(|(slot, sample)| (sample.frame, track, slot)));
        }
        waiting.sort_unstable();
        let mut waiting = waiting.into_iter().peekable();
        let keyframes = self.entries()?.filter_map(|entry| match entry {
            JournalEntry::Pose(keyframe) => Some(keyframe),
            _ => None,
        });
        let (mut keyframes, mut keyframe, mut stats) =
            (keyframes.peekable(), PoseKeyframe::default(), NightStatsBuilder::new());
        rows::read(&self.folder, &self.tables, |row: FrameRow| {
            while let Some(next) = keyframes.next_if(|next| next.frame <= row.frame) {
                keyframe = next;
            }
            let (shift, mut has_tracks) = ([row.dx, row.dy].map(Option::unwrap_or_default), false);
            while let Some((_, track, slot)) = waiting.next_if(|(frame, ..)| *frame <= row.frame) {
                let sample = &mut tracks[track].samples[slot];
                let transparency = row.transparency.filter(|&share| share > 0.0).unwrap_or(1.0);
                sample.flux = sample.flux.map(|flux| flux / transparency as f32);
                sample.star = keyframe.to_stars(sample.place, shift);
                (tracks[track].sequence, has_tracks) = (row.sequence, true);
            }
            stats.add(row, has_tracks);
        })?;
        Ok(stats.finish())
    }
}

fn write_page(document: &ReportData, mut out: impl Write) -> io::Result<()> {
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
