//! What each track is, and which known objects crossed the field. `docs/identify.md` gives the method.
//!
//! A track's [`kind_of`] rests on its motion and its light alone. The [`Identifier`] fits it to the orbits that come
//! near ([`fit`]), and weighs those fits against each other and against those of other tracks ([`assignment`]).
//! The [`FieldRecorder`] notes where the camera looked, from which the known objects' [`passes`] follow.

mod assignment;
mod fields;
mod fit;
mod kind;
mod passes;
mod revision;
mod settings;
mod targets;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::mem;

use anyhow::Result;
use jiff::Timestamp;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use tracing::warn;

pub use self::fields::FieldRecorder;
use self::fit::{DEFAULT_CLOCK_ERROR, ObservedArc, OrbitFit};
pub use self::kind::kind_of;
pub use self::revision::RevisedIdentity;
pub use self::settings::IdentifySettings;
pub use self::targets::TargetPredictor;
use crate::core::field::{FieldSpan, FieldSurvey};
use crate::core::frame::Track;
use crate::core::identity::ObjectKind;
use crate::orbits::{Ephemeris, MAX_AGE_DAYS, Observer, Orbit, OrbitFiles};

/// A track is weighed against this many earlier ones that an orbit fits.
const REMEMBERED_TRACKS: usize = 256;

/// What a checkpoint holds of the identification.
#[derive(Default, Serialize, Deserialize)]
pub struct IdentificationState {
    pub fields: FieldRecorder,
    pub earlier: EarlierFits,
}

/// The fits of the latest tracks that have any.
#[derive(Default, Serialize, Deserialize)]
pub struct EarlierFits(Vec<Vec<OrbitFit>>);

/// Why orbits that were given can't be used. Each is logged once.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
enum OrbitWarning {
    #[error(
        "a track can't be named without times and sky positions; `skysift solve` says why a frame has none"
    )]
    Unplaced,
    #[error("no satellite can be named without the site; set `sky.latitude` and `sky.longitude`")]
    NoSite,
    #[error(
        "no satellite can be named: no orbit in `sky.satellites` is from within {MAX_AGE_DAYS} days of the frames"
    )]
    Outdated,
}

/// Compares tracks and fields with the known orbits.
pub struct Identifier {
    ephemeris: Ephemeris,
    /// Seconds.
    clock_error: f64,
    warned: Vec<OrbitWarning>,
}

impl Identifier {
    /// `clock_error` is how far the frames' times may be off, in seconds.
    pub fn new(orbits: &OrbitFiles, clock_error: Option<f64>) -> Self {
        let mut ephemeris = Ephemeris::new(orbits);
        ephemeris.refresh();
        Self { ephemeris, clock_error: clock_error.unwrap_or(DEFAULT_CLOCK_ERROR), warned: Vec::new() }
    }

    /// Names the tracks that one orbit fits beyond doubt, and gives the others their candidates. They must have
    /// their kinds and no names.
    ///
    /// An object is in one place at a time, so they are weighed against the `earlier` and the still `open` tracks.
    pub fn name(
        &mut self,
        tracks: &mut [Track],
        site: Option<[f64; 3]>,
        earlier: &mut EarlierFits,
        open: impl FnOnce() -> Result<Vec<Track>>,
    ) -> Result<()> {
        if tracks.is_empty() || self.ephemeris.is_empty() {
            return Ok(());
        }
        self.ephemeris.refresh();
        let (mut fits, mut claimed) = (Vec::new(), Vec::new());
        for track in &*tracks {
            let arc = ObservedArc::of(track, site, self.clock_error);
            match &arc {
                Some(arc) => _ = self.check_satellites(arc.time(), site),
                None => self.warn_once(OrbitWarning::Unplaced),
            }
            let (own, orbits): (Vec<_>, Vec<_>) = arc.iter().flat_map(|arc| self.fits_of(arc)).unzip();
            fits.push(own);
            claimed.extend(orbits);
        }
        if claimed.is_empty() {
            return Ok(());
        }
        let open =
            Vec::from_iter(open()?.iter().filter_map(|track| ObservedArc::of(track, site, self.clock_error)));
        for rival in open.iter().filter(|arc| claimed.iter().any(|orbit| arc.fit(orbit).is_some())) {
            fits.push(self.fits_of(rival).into_iter().map(|(fit, _)| fit).collect());
        }
        let mut all = mem::take(&mut earlier.0);
        let first = all.len();
        all.append(&mut fits);
        let chances = assignment::chances(&all);
        for ((track, fits), chances) in tracks.iter_mut().zip(&all[first..]).zip(&chances[first..]) {
            assignment::conclude(&mut track.identity, fits, chances);
        }
        all.truncate(first + tracks.len());
        all.retain(|fits| !fits.is_empty());
        earlier.0 = all.split_off(all.len().saturating_sub(REMEMBERED_TRACKS));
        Ok(())
    }

    /// The spans, which must be of one sequence and in order, with the known objects that crossed them.
    pub fn survey(&mut self, spans: Vec<FieldSpan>) -> FieldSurvey {
        if self.ephemeris.is_empty() {
            return FieldSurvey { spans, passes: Vec::new() };
        }
        self.ephemeris.refresh();
        if let Some(span) = spans.first() {
            self.check_satellites(span.times[0], span.site);
        }
        FieldSurvey { passes: passes::through(&spans, &mut self.ephemeris), spans }
    }

    /// Whether its orbits place objects of this kind at this time and site. If they should but don't, the log says why.
    fn can_predict(&mut self, kind: ObjectKind, time: Timestamp, site: Option<[f64; 3]>) -> bool {
        self.ephemeris.lists(kind) && (kind != ObjectKind::Satellite || self.check_satellites(time, site))
    }

    /// Warns and gives `false` if there are satellites' orbits, and they are of no use at this time and site.
    fn check_satellites(&mut self, time: Timestamp, site: Option<[f64; 3]>) -> bool {
        if !self.ephemeris.lists(ObjectKind::Satellite) {
            return true;
        }
        let is_current = Observer::new(time, site).is_some_and(|now| self.ephemeris.has_satellites_for(&now));
        match (site, is_current) {
            (Some(_), true) => return true,
            (Some(_), false) => self.warn_once(OrbitWarning::Outdated),
            (None, _) => self.warn_once(OrbitWarning::NoSite),
        }
        false
    }

    /// The best first, and one for each object, though two files may list it.
    fn fits_of(&mut self, arc: &ObservedArc) -> Vec<(OrbitFit, Orbit)> {
        let near = arc.orbits_near(&mut self.ephemeris).into_par_iter();
        let mut fits: Vec<_> = near.filter_map(|orbit| Some((arc.fit(&orbit)?, orbit))).collect();
        fits.sort_by(|(a, _), (b, _)| b.odds.total_cmp(&a.odds));
        let mut seen = HashSet::new();
        fits.retain(|(fit, _)| seen.insert(fit.object.key()));
        fits
    }

    fn warn_once(&mut self, warning: OrbitWarning) {
        if !self.warned.contains(&warning) {
            self.warned.push(warning);
            warn!("{warning}");
        }
    }
}
