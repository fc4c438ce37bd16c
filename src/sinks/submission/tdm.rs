//! The CCSDS Tracking Data Message 2.0, as keys and values: one segment for each track.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::designation::SatelliteId;
use super::format::{
    ObjectLabel, SubmissionFormat, UNKNOWN_CATALOGUE, bare_time, ensure_plain, is_placeholder, rounded_up,
};
use super::observation::{Observation, ObservedTrack, TrackNotice};
use crate::core::identity::ObjectKind;
use crate::sinks::sink::SinkOptions;
use crate::sky::{AstrometryProvenance, EarthState};

pub const NAME: &str = "tracks.tdm";

/// Writes satellites to tracks.tdm, a CCSDS Tracking Data Message. Needs `catalogue` and `time_uncertainty` under `[sky]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Who makes the message.
    pub originator: String,
    /// The station, by the name under which the recipient knows its site.
    pub station: String,
    /// The most positions of one track, evenly spaced. By default, all.
    #[schemars(range(min = 2, max = 100_000))]
    pub positions: Option<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self { originator: "UNKNOWN".into(), station: "UNKNOWN".into(), positions: None }
    }
}

impl SinkOptions for Config {
    fn validate(&self) -> Result<()> {
        for (option, text) in [("originator", &self.originator), ("station", &self.station)] {
            // Readers take what is in brackets for a unit.
            let is_plain = text.is_ascii() && !text.contains(['[', ']']);
            ensure!(is_plain, "`{option}` must be ASCII, without square brackets");
            ensure_plain(option, text, 100)?;
        }
        Ok(())
    }
}

impl SubmissionFormat for Config {
    fn file(&self) -> &'static str {
        NAME
    }

    fn kind(&self) -> ObjectKind {
        ObjectKind::Satellite
    }

    fn check(&self, _: &AstrometryProvenance) -> Result<()> {
        self.validate()
    }

    fn placeholders(&self, provenance: &AstrometryProvenance) -> Vec<(&'static str, bool)> {
        vec![
            ("tdm.originator", is_placeholder(&self.originator)),
            ("tdm.station", is_placeholder(&self.station)),
            ("sky.catalogue", provenance.catalogue == UNKNOWN_CATALOGUE),
        ]
    }

    fn label(&self, track: &ObservedTrack) -> ObjectLabel {
        let id = SatelliteId::of(track, &mut drop).shortest();
        id.map_or_else(|| ObjectLabel::Generated(format!("UNKNOWN-{}", track.number)), ObjectLabel::Given)
    }

    /// The message is dated by its first track and not by the clock, so that the same frames give the same file.
    fn preamble(&self, written: &str, end: Timestamp) -> String {
        if !written.is_empty() {
            return String::new();
        }
        format!(
            "CCSDS_TDM_VERS = 2.0\nCREATION_DATE = {}\nORIGINATOR = {}\n",
            bare_time(end),
            self.originator
        )
    }

    fn lines(
        &self,
        track: &ObservedTrack,
        provenance: &AstrometryProvenance,
        notify: &mut dyn FnMut(TrackNotice),
    ) -> String {
        let observations = track.thinned(self.positions).observations;
        let id = SatelliteId::of(track, notify);
        let label = self.label(track);
        let designator =
            id.international_designator().map(|text| format!("International designator: {text}"));
        let comments = designator.into_iter().chain(comments(&observations, provenance));
        // The format has one number for both angles, so it is the size of the correction.
        let middle = observations.get(observations.len() / 2);
        let aberration = middle.and_then(|one| Some(EarthState::at(one.time)?.aberration(one.sky.rounded())));
        let corrections = aberration.map(|degrees| {
            format!("CORRECTION_ABERRATION_YEARLY = {degrees:.6}\nCORRECTIONS_APPLIED = NO\n")
        });
        let records = |Observation { time, sky, .. }: &Observation| {
            let (time, [ra, dec]) = (bare_time(*time), sky.rounded());
            let magnitude = sky.magnitude.map(|measured| format!("MAG = {time} {:.2}\n", measured.value));
            format!("ANGLE_1 = {time} {ra:.7}\nANGLE_2 = {time} {dec:.7}\n{}", magnitude.unwrap_or_default())
        };
        format!(
            "META_START\n\
             {comments}\
             TIME_SYSTEM = UTC\n\
             PARTICIPANT_1 = {station}\n\
             PARTICIPANT_2 = {object}\n\
             MODE = SEQUENTIAL\n\
             PATH = 2,1\n\
             ANGLE_TYPE = RADEC\n\
             REFERENCE_FRAME = EME2000\n\
             {corrections}\
             META_STOP\n\
             DATA_START\n\
             {data}\
             DATA_STOP\n",
            comments = String::from_iter(comments.map(|comment| format!("COMMENT {comment}\n"))),
            station = self.station,
            object = label.text(),
            corrections = corrections.unwrap_or_default(),
            data = String::from_iter(observations.iter().map(records)),
        )
    }
}

/// What the format has no keys for.
fn comments(observations: &[Observation], provenance: &AstrometryProvenance) -> Vec<String> {
    let [east, north] = [0, 1].map(|axis| {
        let squares = observations.iter().map(|one| f64::from(one.sky.errors[axis]).powi(2));
        rounded_up((squares.sum::<f64>() / observations.len() as f64).sqrt(), 4)
    });
    let mut comments = vec![
        format!("Star catalogue: {}", provenance.catalogue),
        format!("Time uncertainty: {} s", provenance.time_uncertainty),
        format!("Position uncertainty: {east} arcsec in RA times cos(Dec), {north} arcsec in Dec"),
        "Angles are astrometric, measured against the stars. Annual aberration is not applied:".into(),
        "to apply it, move them toward the apex of the Earth's motion by the stated degrees.".into(),
    ];
    let band = observations.iter().find_map(|one| one.sky.magnitude).map(|measured| measured.band.as_str());
    comments.extend(band.map(|band| format!("Magnitude band: {band}")));
    let stacked = observations.iter().filter(|one| one.is_stacked).count();
    comments.extend((stacked > 0).then(|| format!("Stacked positions: {stacked} of {}", observations.len())));
    comments
}
