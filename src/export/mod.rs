//! Makes the files to submit from finished results, without a frame. The formats are those of the sinks.

mod frames;
mod labels;
mod notices;
mod selection;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::frames::TrackFrames;
use self::notices::ExportNotices;
pub use self::selection::TrackChoice;
use self::selection::{ChosenTrack, TrackSelector};
use crate::batch::result_folders;
use crate::core::frame::{SkyPosition, Track};
use crate::core::identity::ObjectKind;
use crate::pipeline::{PlanError, StationSettings};
use crate::sinks::submission::{
    Meteor, PLACEHOLDER_TIME_UNCERTAINTY, TrackNotice, UNKNOWN_CAMERA, UNKNOWN_CATALOGUE, placeholders_of,
};
use crate::sky::AstrometryProvenance;
use crate::store::{REVIEW_FILE, RunJson, StoredResult};

/// That of the stars in the program.
const EMBEDDED_CATALOGUE: &str = "Gaia3";

/// What is to be exported.
pub struct Export<'a> {
    /// The output folder of a run, a batch or a daemon.
    pub folder: &'a Path,
    pub station: StationSettings,
    pub choice: TrackChoice,
}

impl Export<'_> {
    /// The file that the sink of this type would write. It is empty if it has no track.
    pub fn submission(&self, sink: &str) -> Result<String> {
        let (mut parts, mut selector, mut notices) =
            (Vec::new(), TrackSelector::new(&self.choice), ExportNotices::default());
        for result in self.results()? {
            let result = result?;
            let stored = result.run.pipeline();
            let (sky, options) = (self.station.sky(stored)?, self.station.sink(sink, stored)?);
            let format = options.submission_format().with_context(|| format!("`{sink}` is no submission"))?;
            let tracks = selector.choose(&result, format.kind(), |_| {}, &mut notices)?;
            let provenance = AstrometryProvenance {
                catalogue: sky.catalogue.map_or_else(|| catalogue_of(&result, &tracks), Ok)?,
                time_uncertainty: sky.time_uncertainty.unwrap_or(PLACEHOLDER_TIME_UNCERTAINTY),
            };
            format.check(&provenance).map_err(|problem| PlanError::new(sink, problem))?;
            notices.note_placeholders(placeholders_of(&*format, &provenance));
            notices.caution(format.cautions(&provenance));
            parts.push((format, provenance, tracks));
        }
        selector.ensure_all_found()?;
        let tracks = parts.iter_mut().flat_map(|(format, _, tracks)| {
            let format = &**format;
            tracks.iter_mut().map(move |track| (format, track))
        });
        labels::make_unique(tracks.collect(), &mut notices)?;

        let mut text = String::new();
        for (format, provenance, tracks) in &parts {
            let mut has_preamble = false;
            for ChosenTrack { label, observed } in tracks {
                let lines = format.lines(observed, provenance, &mut |notice| notices.note(label, notice));
                let Some(last) = observed.observations.last().filter(|_| !lines.is_empty()) else { continue };
                if !std::mem::replace(&mut has_preamble, true) {
                    text += &format.preamble(&text, last.time);
                }
                text += &lines;
                notices.count_written(label);
            }
        }
        notices.log();
        Ok(text)
    }

    /// The meteors. Unless the format `needs_sky`, one that has no sky position at all comes with NaN for them.
    pub fn meteors(&self, needs_sky: bool) -> Result<Vec<Meteor>> {
        let (mut meteors, mut selector, mut notices) =
            (Vec::new(), TrackSelector::new(&self.choice), ExportNotices::default());
        let unplaced = SkyPosition { ra: f64::NAN, dec: f64::NAN, ..SkyPosition::default() };
        for result in self.results()? {
            let result = result?;
            let sky = self.station.sky(result.run.pipeline())?;
            let site = sky.site().map_or_else(|| result.site(), |site| Ok(Some(site)))?;
            let has_height = sky.height.is_some() || site.is_some_and(|[.., height]| height != 0.0);
            let fill = |track: &mut Track| {
                if !needs_sky && track.points.iter().all(|point| point.sky.is_none()) {
                    track.points.iter_mut().for_each(|point| point.sky = Some(unplaced));
                }
            };
            let tracks = selector.choose(&result, ObjectKind::Meteor, fill, &mut notices)?;
            let frames = TrackFrames::read(&result, &tracks)?;
            for ChosenTrack { label, observed } in tracks {
                let Some(interval) = frames.interval(&observed) else {
                    notices.note(&label, TrackNotice::SinglePosition);
                    continue;
                };
                if observed.observations[0].sky.ra.is_nan() {
                    notices.note(&label, TrackNotice::Uncalibrated);
                }
                let (file, camera) = (frames.first_file(&observed), sky.camera.clone());
                let meteor = Meteor { track: observed, camera, site, file, interval };
                let unset = [
                    ("sky.camera", meteor.camera() == UNKNOWN_CAMERA),
                    ("sky.latitude", site.is_none()),
                    ("sky.longitude", site.is_none()),
                    ("sky.height", !has_height && needs_sky),
                ];
                notices.note_placeholders(
                    unset.into_iter().filter_map(|(name, is_unset)| is_unset.then_some(name)),
                );
                notices.count_written(&label);
                meteors.push(meteor);
            }
        }
        selector.ensure_all_found()?;
        notices.log();
        meteors.sort_by_key(Meteor::start);
        Ok(meteors)
    }

    /// One at a time, since an archive has thousands.
    fn results(&self) -> Result<impl Iterator<Item = Result<StoredResult>>> {
        let (folders, name) = (result_folders(self.folder)?, self.folder.display());
        ensure!(
            RunJson::read(self.folder).is_some() || !self.folder.join(REVIEW_FILE).exists(),
            "each result in {name} numbers its tracks anew; move {REVIEW_FILE} into the folder that it is of"
        );
        ensure!(
            folders.len() == 1 || self.choice.numbers.is_empty(),
            "each result in {name} numbers its tracks anew; with --track, name one of their folders"
        );
        Ok(folders.into_iter().map(|folder| {
            let result = StoredResult::read(&folder)?;
            let mut stages = result.run.pipeline()["stage"].as_array().into_iter().flatten();
            ensure!(
                !stages.any(|stage| stage["type"] == "inject"),
                "{} holds simulated objects, from `inject`; run without it to have something to submit",
                folder.display()
            );
            Ok(result)
        }))
    }
}

/// The star catalogue of tracks for which none is set. Only the embedded one is known by name.
fn catalogue_of(result: &StoredResult, tracks: &[ChosenTrack]) -> Result<String> {
    let frames = TrackFrames::read(result, tracks)?;
    let is_embedded = result.run.pipeline()["sky"]["stars"].is_null()
        && tracks.iter().all(|track| frames.has_own_solution(&track.observed));
    Ok(if is_embedded { EMBEDDED_CATALOGUE } else { UNKNOWN_CATALOGUE }.into())
}
