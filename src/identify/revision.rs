//! Identifies the tracks of a stored result anew, without a frame.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use tracing::warn;

use super::fields::SURVEY_SPANS;
use super::{EarlierFits, Identifier, kind_of};
use crate::core::field::FieldSpan;
use crate::core::files::{cannot_write, create_aside, write_whole};
use crate::core::frame::Track;
use crate::core::identity::{ObjectKind, PredictedPass, TrackIdentity};
use crate::sinks::columns::{CsvRow, FieldRow, KnownRow, TrackRow};
use crate::sinks::{RevisedTracks, StoredTable, known_table, report};
use crate::store::{OutputFolder, StoredResult, StoredTrack};

/// What a track was taken for, and what it is taken for now.
pub struct RevisedIdentity {
    pub track: u64,
    pub before: TrackIdentity,
    pub after: TrackIdentity,
}

impl Identifier {
    /// Brings `tracks.csv`, `known.csv` and the report in `folder` up to date. `site` overrules the stored ones.
    ///
    /// What was found by orbits of a kind that it can't place at that time stays as it is.
    pub fn revise(&mut self, folder: &Path, site: Option<[f64; 3]>) -> Result<Vec<RevisedIdentity>> {
        let _lock = OutputFolder::lock(folder)?;
        let result = StoredResult::read(folder)?;
        ensure!(
            result.run.is_at_rest(),
            "{} is unfinished; carry it on first, with the command that began it",
            folder.display()
        );
        let mut spans = read_rows(folder, FieldRow::to_span)?;
        spans.iter_mut().for_each(|span| span.site = site.or(span.site));
        let site_at = |time: Timestamp| {
            let nearest = || spans.iter().min_by_key(|span| distance_in_time(span, time))?.site;
            site.or_else(nearest)
        };

        let mut tracks = Vec::from_iter(result.tracks.iter().map(StoredTrack::to_track));
        let before = Vec::from_iter(tracks.iter().map(|track| track.identity.clone()));
        self.rename(&mut tracks, site_at)?;
        let mut passes = read_rows(folder, KnownRow::to_pass)?;
        passes.retain(|pass| !self.can_predict(pass.object.kind, pass.times[0], site_at(pass.times[0])));
        passes.extend(self.passes_through(&spans));
        passes.sort_by_key(|pass| (pass.sequence, pass.times[0]));

        let revised = Vec::from_iter(tracks.iter().zip(before).map(|(track, before)| RevisedIdentity {
            track: track.id,
            before,
            after: track.identity.clone(),
        }));
        let table = RevisedTracks::of(&folder.join(TrackRow::TABLE), &tracks)?;
        if table.has_own_columns || revised.iter().any(RevisedIdentity::loses_name) {
            keep_copy(folder, &table.text)?;
        }
        replace(&folder.join(TrackRow::TABLE), &table.text)?;
        if !spans.is_empty() {
            replace(&folder.join(KnownRow::TABLE), &known_table(&passes)?)?;
        }
        report::refresh(folder)?;
        Ok(revised)
    }

    fn rename(
        &mut self,
        tracks: &mut [Track],
        site_at: impl Fn(Timestamp) -> Option<[f64; 3]>,
    ) -> Result<()> {
        let time_of = |track: &Track| track.points.iter().find_map(|point| point.time);
        let site_of = |track: &Track| time_of(track).and_then(&site_at);
        let mut fresh = Vec::new();
        for track in &*tracks {
            let TrackIdentity { kind, object, candidates, .. } = &track.identity;
            let is_by_orbit = object.is_some() || candidates.is_some();
            let is_beyond_these = is_by_orbit
                && matches!(kind, ObjectKind::Asteroid | ObjectKind::Satellite)
                && !time_of(track).is_some_and(|time| self.can_predict(*kind, time, site_of(track)));
            if !is_beyond_these {
                // The run knew more of the frames than the tables do.
                let is_kept = !is_by_orbit && *kind != ObjectKind::Unknown;
                let kind = if is_kept { *kind } else { kind_of(track, |_| None) };
                fresh.push(Track { identity: TrackIdentity { kind, ..Default::default() }, ..track.clone() });
            }
        }
        for together in fresh.chunk_by_mut(|one, next| site_of(one) == site_of(next)) {
            let site = site_of(&together[0]);
            self.name(together, site, &mut EarlierFits::default(), || Ok(Vec::new()))?;
        }
        for renamed in fresh {
            let place = tracks.partition_point(|track| track.id < renamed.id);
            tracks[place] = renamed;
        }
        Ok(())
    }

    /// As a run lists them.
    fn passes_through(&mut self, spans: &[FieldSpan]) -> Vec<PredictedPass> {
        let sequences = spans.chunk_by(|one, next| one.sequence == next.sequence);
        let surveys = sequences.flat_map(|spans| spans.chunks(SURVEY_SPANS));
        surveys.flat_map(|spans| self.survey(spans.to_vec()).passes).collect()
    }
}

impl RevisedIdentity {
    fn loses_name(&self) -> bool {
        let [before, after] = [&self.before, &self.after].map(|one| one.object.as_ref().map(|it| &it.id));
        before.is_some() && before != after
    }
}

fn distance_in_time(span: &FieldSpan, time: Timestamp) -> jiff::SignedDuration {
    span.times[0].duration_since(time).max(time.duration_since(span.times[1]))
}

/// What the rows of a table stand for. Release 0.1.0 wrote neither of the two.
fn read_rows<R: CsvRow, T>(folder: &Path, convert: impl Fn(&R) -> Option<T>) -> Result<Vec<T>> {
    let path = folder.join(R::TABLE);
    if !path.exists() {
        return Ok(Vec::new());
    }
    let read = |(number, row): (u64, Result<R>)| {
        convert(&row?).with_context(|| format!("can't read {}: row {number} is damaged", path.display()))
    };
    (1..).zip(StoredTable::open(&path)?.rows()).map(read).collect()
}

/// Copies `tracks.csv` aside, unless it already has the `new` text. The orbits that named it may be gone.
fn keep_copy(folder: &Path, new: &[u8]) -> Result<()> {
    let old = fs::read(folder.join(TrackRow::TABLE))?;
    if old != new {
        let copy = create_aside(folder)?.join(TrackRow::TABLE);
        fs::write(&copy, old).with_context(|| cannot_write(&copy))?;
        warn!("the table as it was is now {}", copy.display());
    }
    Ok(())
}

fn replace(path: &Path, text: &[u8]) -> Result<()> {
    write_whole(path, |file| Ok(file.write_all(text)?))
}
