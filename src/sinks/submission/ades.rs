//! The Minor Planet Center's ADES 2022, as pipe-separated values.

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::format::{Observation, SubmissionFormat, ensure_plain, rounded_up};
use crate::sinks::cell;
use crate::sinks::sink::SinkOptions;
use crate::sky::AstrometryProvenance;

pub const NAME: &str = "tracks.psv";

const VERSION: &str = "# version=2022\n";
const SOFTWARE: &str = concat!("skysift ", env!("CARGO_PKG_VERSION"));
const BLOCK_START: &str = "# observatory\n";
const COLUMNS: &str = "trkSub|mode|stn|obsTime|rmsTime|ra|dec|rmsRA|rmsDec|astCat|logSNR";

/// Writes tracks.psv, in the Minor Planet Center's ADES. Needs `catalogue` and `time_uncertainty` under `[sky]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The observatory's code; "XXX" until it has one.
    pub station: String,
    /// Who submits, as initials and a surname. Required.
    pub submitter: Option<String>,
    /// Who took the frames.
    pub observers: Vec<String>,
    /// Who measured them. By default, the submitter.
    pub measurers: Vec<String>,
    /// The telescope's design, as in "reflector". Required.
    pub design: Option<String>,
    /// Its aperture, in metres. Required.
    #[schemars(range(min = 0.001, max = 99))]
    pub aperture: Option<f64>,
    /// The kind of camera. Required.
    pub detector: Option<AdesDetector>,
    /// A line for the header, such as the site of an observatory that has no code.
    pub comment: Option<String>,
    /// The most positions of one track, evenly spaced.
    #[schemars(range(min = 2, max = 100_000))]
    pub positions: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum AdesDetector {
    /// A CCD.
    Ccd,
    /// A CMOS sensor.
    Cmo,
    /// A video camera.
    Vid,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            station: "XXX".into(),
            submitter: None,
            observers: Vec::new(),
            measurers: Vec::new(),
            design: None,
            aperture: None,
            detector: None,
            comment: None,
            positions: 3,
        }
    }
}

impl Config {
    fn mode(&self) -> String {
        self.detector.map(|detector| format!("{detector:?}").to_uppercase()).unwrap_or_default()
    }

    fn block_header(&self) -> String {
        let entries =
            |key: &str, values: &[String]| values.iter().map(|value| format!("! {key} {value}\n")).collect();
        let submitter = self.submitter.as_slice();
        let measurers = if self.measurers.is_empty() { submitter } else { &self.measurers };
        let aperture = self.aperture.map(|metres| ((metres * 1e3).round() / 1e3).to_string());
        let telescope = [
            entries("design", self.design.as_slice()),
            entries("aperture", aperture.as_slice()),
            entries("detector", &[self.mode()]),
        ];
        let groups: [(&str, String); 6] = [
            ("submitter", entries("name", submitter)),
            ("observers", entries("name", &self.observers)),
            ("measurers", entries("name", measurers)),
            ("telescope", telescope.concat()),
            ("software", entries("objectDetection", &[SOFTWARE.into()])),
            ("comment", entries("line", self.comment.as_slice())),
        ];
        let groups = groups.iter().filter(|(_, lines)| !lines.is_empty());
        let groups: String = groups.map(|(name, lines)| format!("# {name}\n{lines}")).collect();
        format!("{BLOCK_START}! mpcCode {}\n{groups}{COLUMNS}\n", self.station)
    }
}

impl SinkOptions for Config {
    fn validate(&self) -> Result<()> {
        let is_code = (3..=4).contains(&self.station.len())
            && self.station.bytes().all(|byte| byte.is_ascii_alphanumeric());
        ensure!(
            is_code,
            "`station` must be an observatory code of 3 or 4 letters and digits, such as \"G96\""
        );
        let missing = |option: &str| format!("ADES requires `{option}`; add it to this sink");
        ensure_plain("submitter", self.submitter.as_ref().with_context(|| missing("submitter"))?, 100)?;
        ensure_plain("design", self.design.as_ref().with_context(|| missing("design"))?, 35)?;
        self.aperture.with_context(|| missing("aperture"))?;
        self.detector.with_context(|| missing("detector"))?;
        let lists = [
            ("observers", &self.observers[..]),
            ("measurers", &self.measurers),
            ("comment", self.comment.as_slice()),
        ];
        lists
            .iter()
            .try_for_each(|(option, texts)| texts.iter().try_for_each(|text| ensure_plain(option, text, 100)))
    }
}

impl SubmissionFormat for Config {
    fn file(&self) -> &'static str {
        NAME
    }

    fn positions(&self) -> Option<usize> {
        Some(self.positions)
    }

    /// When a daemon's details have changed, a new block starts.
    fn preamble(&self, written: &str, _last: &Observation) -> String {
        let header = self.block_header();
        match written.rfind(&format!("\n{BLOCK_START}")) {
            Some(newline) if written[newline + 1..].starts_with(&header) => String::new(),
            Some(_) => header,
            None => format!("{VERSION}{header}"),
        }
    }

    fn track(&self, id: u64, observations: &[Observation], provenance: &AstrometryProvenance) -> String {
        let object = format!("t{:06}|{}|{}", id % 1_000_000, self.mode(), self.station);
        let (clock, catalogue) = (rounded_up(provenance.time_uncertainty, 6), &provenance.catalogue);
        let line = |Observation { time, sky, snr }: &Observation| {
            let (time, [ra, dec]) = (cell::time(Some(*time)), sky.rounded());
            let [east, north] = sky.errors.map(|error| rounded_up(error.into(), 4));
            let log_snr = snr.max(1.0).log10();
            format!("{object}|{time}|{clock}|{ra:.7}|{dec:.7}|{east}|{north}|{catalogue}|{log_snr:.2}\n")
        };
        observations.iter().map(line).collect()
    }
}
