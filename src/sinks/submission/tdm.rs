//! The CCSDS Tracking Data Message 2.0, as keys and values: one segment for each track.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::format::{Observation, SubmissionFormat, ensure_plain, rounded_up};
use crate::sinks::cell;
use crate::sinks::sink::SinkOptions;
use crate::sky::AstrometryProvenance;

pub const NAME: &str = "tracks.tdm";

/// Writes tracks.tdm, a CCSDS Tracking Data Message. Needs `catalogue` and `time_uncertainty` under `[sky]`.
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

    fn positions(&self) -> Option<usize> {
        self.positions
    }

    /// The message is dated by its first track and not by the clock, so that the same frames give the same file.
    fn preamble(&self, written: &str, last: &Observation) -> String {
        if !written.is_empty() {
            return String::new();
        }
        format!("CCSDS_TDM_VERS = 2.0\nCREATION_DATE = {}\nORIGINATOR = {}\n", epoch(last), self.originator)
    }

    fn track(&self, id: u64, observations: &[Observation], provenance: &AstrometryProvenance) -> String {
        // The format has no keys for uncertainties.
        let [east, north] = [0, 1].map(|axis| {
            let squares = observations.iter().map(|one| f64::from(one.sky.errors[axis]).powi(2));
            rounded_up((squares.sum::<f64>() / observations.len() as f64).sqrt(), 4)
        });
        let lines = |observation: &Observation| {
            let (time, [ra, dec]) = (epoch(observation), observation.sky.rounded());
            format!("ANGLE_1 = {time} {ra:.7}\nANGLE_2 = {time} {dec:.7}\n")
        };
        format!(
            "META_START\n\
             COMMENT Star catalogue: {catalogue}\n\
             COMMENT Time uncertainty: {clock} s\n\
             COMMENT Position uncertainty: {east} arcsec in RA times cos(Dec), {north} arcsec in Dec\n\
             TIME_SYSTEM = UTC\n\
             PARTICIPANT_1 = {station}\n\
             PARTICIPANT_2 = UNKNOWN-{id}\n\
             MODE = SEQUENTIAL\n\
             PATH = 2,1\n\
             ANGLE_TYPE = RADEC\n\
             REFERENCE_FRAME = EME2000\n\
             META_STOP\n\
             DATA_START\n\
             {data}\
             DATA_STOP\n",
            catalogue = provenance.catalogue,
            clock = provenance.time_uncertainty,
            station = self.station,
            data = observations.iter().map(lines).collect::<String>(),
        )
    }
}

fn epoch(observation: &Observation) -> String {
    cell::time(Some(observation.time)).replace('Z', "")
}
