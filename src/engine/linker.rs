//! The linker's thread. It passes the records on with the tracks that each one closes, and counts both.

use std::mem;
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::Instant;

use anyhow::{Context, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::measuring::MeasuringQueue;
use super::messages::{LinkerMessage, LinkerNotice, PreparedRecord};
use super::numbering::TrackNumbers;
use super::progress::ProgressTimer;
use super::records::TableBuilders;
use super::snapshot::{EngineState, RunProgress, Snapshot, StartPoint, write_host_state};
use crate::core::byte_stream::ByteStream;
use crate::core::field::{FieldSpan, FieldSurvey};
use crate::core::frame::{FrameRecord, Track};
use crate::core::rejection::RejectedCandidate;
use crate::core::summary::RunSummary;
use crate::core::trace;
use crate::identify::{IdentificationState, Identifier, kind_of};
use crate::measure::Measurer;
use crate::pipeline::Plan;
use crate::sky::Astrometry;
use crate::sources::Bookmark;
use crate::stages::search::track::Linker;

/// More threads gain little, because the tracklets that they find claim their detections one at a time.
const MAX_THREADS: usize = 8;

/// Threads for [`LinkerThread::run`], or for its measuring. It waits on channels, which would starve a shared pool.
pub fn thread_pool(name: &'static str, cores_per_thread: usize) -> Result<ThreadPool> {
    let threads = (rayon::current_num_threads() / cores_per_thread).clamp(1, MAX_THREADS);
    let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| name.to_owned());
    // Whoever waits for a job that has panicked reports that.
    pool.panic_handler(drop).build().with_context(|| format!("can't start the {name}'s threads"))
}

/// One result for the writer. Frames come in input order, and a track some time after its last frame.
#[expect(clippy::large_enum_variant, reason = "nearly every event is a frame")]
pub enum EngineEvent {
    /// A frame has been through the pixel stages.
    Frame(FrameRecord),
    /// A track has closed.
    Track(Track),
    /// A strong candidate has been turned down.
    Rejection(RejectedCandidate),
    /// Where the camera looked for a while, and the known objects that were there.
    Survey(FieldSurvey),
    /// The feed has had nothing for a moment.
    Idle,
    /// The work can be taken up again from here, in a new sequence.
    Progress(Box<RunProgress>),
    /// The work can be taken up again from here.
    Snapshot(Box<Snapshot>),
}

/// A record, with what the linker said right after it.
pub struct LinkedFrame {
    record: FrameRecord,
    horizon: u64,
    rejections: Vec<RejectedCandidate>,
}

/// The state of the thread that links detections into tracks and fills the stages' tables.
pub struct LinkerThread {
    /// Absent if the plan has no `track`.
    linker: Option<Linker>,
    measurer: Measurer,
    measuring: MeasuringQueue<LinkedFrame>,
    astrometry: Astrometry,
    identifier: Identifier,
    identification: IdentificationState,
    table_builders: TableBuilders,
    /// What an earlier run left open, which is reported first.
    left_open: (Vec<Track>, Vec<RejectedCandidate>, Vec<FieldSpan>),
    numbers: TrackNumbers,
    summary: RunSummary,
    /// When `summary.seconds` was last brought up to date.
    timed_at: Instant,
    has_ended: bool,
    /// Whether an earlier run, whose linker is gone, could have found a track.
    could_link_earlier: bool,
    progress: ProgressTimer,
    tolerate_refused_frames: bool,
    to_writer: SyncSender<EngineEvent>,
}

impl LinkerThread {
    /// Goes on with the linker and the table builders of `start`, or else makes the plan's.
    pub fn new(
        plan: &Plan,
        start: StartPoint,
        measuring: MeasuringQueue<LinkedFrame>,
        tolerate_refused_frames: bool,
        to_writer: SyncSender<EngineEvent>,
    ) -> Self {
        let RunProgress { mut summary, open_tracks, open_rejections, open_fields, numbers, .. } =
            start.progress;
        let new_linker = if plan.search.stack.is_some() { Linker::merging } else { Linker::new };
        summary.tracks = summary.tracks.or(plan.search.track.is_some().then_some(0));
        Self {
            could_link_earlier: start.linker.is_none()
                && summary.detections.is_some()
                && summary.why_no_track.is_none(),
            linker: start.linker.or_else(|| plan.search.track.as_ref().map(new_linker)),
            measurer: start.measurer.with_chain(&plan.search),
            measuring,
            astrometry: start.astrometry.with_config(&plan.sky),
            identifier: Identifier::new(&plan.orbits, plan.sky.time_uncertainty),
            identification: start.identification,
            table_builders: start.table_builders.unwrap_or_else(|| TableBuilders::new(plan, &summary)),
            left_open: (open_tracks, open_rejections, open_fields),
            numbers,
            summary,
            timed_at: Instant::now(),
            has_ended: false,
            progress: ProgressTimer::new(),
            tolerate_refused_frames,
            to_writer,
        }
    }

    /// Handles messages until their sender hangs up.
    pub fn run(mut self, messages: Receiver<LinkerMessage<PreparedRecord>>) -> Result<RunSummary> {
        let (tracks, rejections, fields) = mem::take(&mut self.left_open);
        // No frame has told the site yet.
        self.report_placed(tracks, self.astrometry.site().or(fields.last().and_then(|span| span.site)))?;
        self.report_fields(fields)?;
        self.report_rejections(rejections)?;
        loop {
            let ready = messages.try_recv().ok();
            // Results are held back only for the sake of the next frame.
            self.report_frames(!matches!(ready, Some(LinkerMessage::Record(_))))?;
            match ready.or_else(|| messages.recv().ok()) {
                Some(LinkerMessage::Record(prepared)) => {
                    trace::in_span("link", Some(prepared.record.origin.index), || self.link(*prepared))?
                }
                Some(LinkerMessage::Notice(notice)) => self.handle(*notice)?,
                None => return Ok(self.summary()),
            }
        }
    }

    fn handle(&mut self, notice: LinkerNotice) -> Result<()> {
        match notice {
            LinkerNotice::Stacked(stacked) => {
                self.summary.stacked_speed = Some(stacked.speed);
                let merged = self.linker.as_mut().map(|linker| linker.merge(stacked));
                self.report_at_once(merged.unwrap_or_default())
            }
            LinkerNotice::Idle => self.report_progress(true).and_then(|()| self.send(EngineEvent::Idle)),
            LinkerNotice::Reached(bookmark) => {
                self.progress.reached = Some(bookmark);
                self.report_progress(false)
            }
            LinkerNotice::SaveProgress(position) => self.snapshot(position.bookmark, None),
            LinkerNotice::SaveState(position, saved, stage_memory) => {
                let (sender, host) = ByteStream::new();
                self.snapshot(position.bookmark.clone(), Some(EngineState { host, stage_memory }))?;
                let Self { linker, measurer, astrometry, identification, table_builders, .. } = &self;
                let (linker, saved) = (linker.as_ref(), saved.as_deref());
                let parts = (&position, linker, measurer, astrometry, identification, table_builders, saved);
                sender.send(|into| write_host_state(into, parts))
            }
            LinkerNotice::End => {
                self.has_ended = true;
                let closed = self.linker.as_mut().map(Linker::finish).transpose()?;
                self.report_at_once(closed.unwrap_or_default())?;
                let fields = self.identification.fields.finish(&self.astrometry);
                self.report_fields(fields)
            }
        }
    }

    fn link(&mut self, PreparedRecord { mut record, indexed, sample }: PreparedRecord) -> Result<()> {
        self.progress.reached = None;
        self.table_builders.write(&mut record, &self.summary, self.tolerate_refused_frames)?;
        let Some(linker) = &mut self.linker else { return self.report_frame(record) };
        let closed = linker.push(&record, indexed)?;
        let job = self.measurer.follow(&record, sample, linker, closed);
        let (horizon, rejections) = (linker.horizon(), linker.take_rejections());
        self.measuring.push(LinkedFrame { record, horizon, rejections }, job);
        Ok(())
    }

    /// Sends on the linked frames whose tracks have been measured, or `all` of them.
    fn report_frames(&mut self, all: bool) -> Result<()> {
        while let Some((LinkedFrame { record, horizon, rejections }, fitted)) = self.measuring.pop(all)? {
            self.astrometry.observe(&record);
            let fields = self.identification.fields.observe(&record, &self.astrometry, horizon);
            self.report_frame(record)?;
            if let Some(fitted) = fitted {
                let tracks = self.measurer.complete(fitted);
                trace::in_span("report", None, || self.report(tracks))?;
            }
            self.report_rejections(rejections)?;
            self.report_fields(fields)?;
            self.astrometry.drop_before(horizon);
        }
        Ok(())
    }

    /// It is counted only now, since the count sets the room for rejections, which must not depend on timing.
    fn report_frame(&mut self, record: FrameRecord) -> Result<()> {
        self.summary.count(&record);
        self.send(EngineEvent::Frame(record))
    }

    /// Measures and reports tracks that no frame has closed, with what was turned down meanwhile.
    fn report_at_once(&mut self, tracks: Vec<Track>) -> Result<()> {
        let job = self.measurer.job_for(tracks, self.linker.as_ref().filter(|_| !self.has_ended));
        let tracks = self.measurer.complete(job.run());
        self.report(tracks)?;
        let rejections = self.linker.as_mut().map(Linker::take_rejections);
        self.report_rejections(rejections.unwrap_or_default())
    }

    /// Gives the tracks their sky positions and kinds, and reports them.
    fn report(&mut self, mut tracks: Vec<Track>) -> Result<()> {
        for track in &mut tracks {
            self.astrometry.report(track);
            track.identity.kind = kind_of(track, |frame| self.astrometry.image_of(frame));
        }
        self.report_placed(tracks, self.astrometry.site())
    }

    /// Names and numbers the tracks, and sends them on.
    fn report_placed(&mut self, mut tracks: Vec<Track>, site: Option<[f64; 3]>) -> Result<()> {
        self.table_builders.match_injections(&tracks);
        let open = || close_sequence(self.linker.clone().as_mut(), &self.measurer, &self.astrometry);
        self.identifier.name(&mut tracks, site, &mut self.identification.earlier, open)?;
        tracks.into_iter().try_for_each(|mut track| {
            let count = self.summary.tracks.get_or_insert(0);
            track.id = self.numbers.assign(&track, *count);
            *count += 1;
            self.send(EngineEvent::Track(track))
        })
    }

    /// The strongest go first, in case the table has no room for all.
    fn report_rejections(&mut self, mut rejections: Vec<RejectedCandidate>) -> Result<()> {
        rejections.sort_by(|a, b| b.snr.total_cmp(&a.snr));
        rejections.retain(|rejected| self.summary.count_rejection(rejected.reason));
        rejections.into_iter().try_for_each(|rejected| self.send(EngineEvent::Rejection(rejected)))
    }

    fn report_fields(&mut self, spans: Vec<FieldSpan>) -> Result<()> {
        if spans.is_empty() {
            return Ok(());
        }
        let survey = self.identifier.survey(spans);
        self.send(EngineEvent::Survey(survey))
    }

    fn snapshot(&mut self, bookmark: Bookmark, state: Option<EngineState<ByteStream>>) -> Result<()> {
        let progress = self.progress_at(bookmark)?;
        self.send(EngineEvent::Snapshot(Box::new(Snapshot { progress, state, is_last: self.has_ended })))
    }

    fn report_progress(&mut self, is_idle: bool) -> Result<()> {
        let Some(bookmark) = self.progress.take_if_due(is_idle, self.has_ended) else { return Ok(()) };
        let progress = self.progress_at(bookmark)?;
        self.progress.end();
        self.send(EngineEvent::Progress(Box::new(progress)))
    }

    fn progress_at(&mut self, bookmark: Bookmark) -> Result<RunProgress> {
        let mut copy = self.linker.clone();
        let mut open_tracks = close_sequence(copy.as_mut(), &self.measurer, &self.astrometry)?;
        let open_rejections = copy.as_mut().map(Linker::take_rejections).unwrap_or_default();
        for track in &mut open_tracks {
            track.id = self.numbers.reserved_for(track).unwrap_or(0);
        }
        let open_fields = self.identification.fields.pending(&self.astrometry);
        // A run that carries on without the state can no longer match those tracks with injected objects.
        let mut table_builders = self.table_builders.clone();
        table_builders.match_injections(&open_tracks);
        let summary = RunSummary { injections: table_builders.injections(), ..self.summary() };
        let numbers = self.numbers.clone();
        Ok(RunProgress { bookmark, summary, open_tracks, open_rejections, open_fields, numbers })
    }

    fn summary(&mut self) -> RunSummary {
        let now = Instant::now();
        self.summary.seconds += (now - mem::replace(&mut self.timed_at, now)).as_secs_f64();
        if let Some(linker) = &self.linker {
            self.summary.speeds = linker.searched_speeds().or(self.summary.speeds);
            self.summary.streak_speed = linker.searched_streak_speed().or(self.summary.streak_speed);
            let was_possible = self.could_link_earlier
                || self.summary.tracks > Some(0)
                || self.summary.stacked_speed.is_some();
            self.summary.why_no_track = linker.why_no_track_was_possible().filter(|_| !was_possible);
        }
        self.summary.injections = self.table_builders.injections();
        self.summary.clone()
    }

    fn send(&self, event: EngineEvent) -> Result<()> {
        self.to_writer.send(event).ok().context("the writer has stopped")
    }
}

/// Ends the sequence in a copy of the linker, and gives the tracks that were open, with their positions and kinds.
fn close_sequence(
    copy: Option<&mut Linker>,
    measurer: &Measurer,
    astrometry: &Astrometry,
) -> Result<Vec<Track>> {
    let mut tracks = measurer.preview(copy.map(Linker::finish).transpose()?.unwrap_or_default());
    for track in &mut tracks {
        astrometry.locate(track);
        track.identity.kind = kind_of(track, |frame| astrometry.image_of(frame));
    }
    Ok(tracks)
}
