//! The Minor Planet Center's ADES 2022, as pipe-separated values.

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::designation::{MinorBodyId, designation_of};
use super::format::{
    ObjectLabel, SOFTWARE, SubmissionFormat, UNKNOWN_CATALOGUE, ensure_plain, is_placeholder, rounded_up,
};
use super::mpc;
use super::observation::{Observation, ObservedTrack, TrackNotice};
use crate::core::identity::ObjectKind;
use crate::core::photometry::Magnitude;
use crate::sinks::cell;
use crate::sinks::sink::SinkOptions;
use crate::sky::AstrometryProvenance;

pub const NAME: &str = "tracks.psv";

const VERSION: &str = "# version=2022\n";
const BLOCK_START: &str = "# observatory\n";
const COLUMNS: &str = "permID|provID|trkSub|mode|stn|obsTime|ra|dec|rmsRA|rmsDec|astCat|\
    mag|rmsMag|band|photCat|logSNR|exp|uncTime|notes";
/// The code of an observatory that is asking for one.
const NEW_STATION: &str = "XXX";
/// What `pipelines/submit.toml` has, and what an export writes where the schema needs a value and none is set.
const PLACEHOLDER_NAME: &str = "YOUR NAME";
const PLACEHOLDER_DESIGN: &str = "YOUR TELESCOPE";
const PLACEHOLDER_APERTURE: f64 = 0.001;

/// Writes asteroids to tracks.psv, in the Minor Planet Center's ADES. Needs `catalogue` and `time_uncertainty` under `[sky]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The observatory's code; "XXX" only to ask for one.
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
    /// A placeholder.
    Unk,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            station: NEW_STATION.into(),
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
    fn mode(&self) -> &'static str {
        match self.detector {
            Some(AdesDetector::Ccd) => "CCD",
            Some(AdesDetector::Cmo) => "CMO",
            Some(AdesDetector::Vid) => "VID",
            Some(AdesDetector::Unk) | None => "UNK",
        }
    }

    fn block_header(&self) -> String {
        let entry = |key: &str, value: &str| format!("! {key} {value}\n");
        let entries =
            |key: &str, values: &[String]| String::from_iter(values.iter().map(|value| entry(key, value)));
        let submitter = entry("name", self.submitter.as_deref().unwrap_or(PLACEHOLDER_NAME));
        let measurers =
            if self.measurers.is_empty() { submitter.clone() } else { entries("name", &self.measurers) };
        let aperture = (self.aperture.unwrap_or(PLACEHOLDER_APERTURE) * 1e3).round() / 1e3;
        let telescope = [
            entry("design", self.design.as_deref().unwrap_or(PLACEHOLDER_DESIGN)),
            entry("aperture", &aperture.to_string()),
            entry("detector", self.mode()),
        ];
        let groups = [
            ("submitter", submitter),
            ("observers", entries("name", &self.observers)),
            ("measurers", measurers),
            ("telescope", telescope.concat()),
            ("software", entry("objectDetection", SOFTWARE)),
            ("comment", entries("line", self.comment.as_slice())),
        ];
        let groups = groups.iter().filter(|(_, lines)| !lines.is_empty());
        let groups: String = groups.map(|(name, lines)| format!("# {name}\n{lines}")).collect();
        format!("{BLOCK_START}! mpcCode {}\n{groups}{COLUMNS}\n", self.station)
    }

    fn check_texts(&self) -> Result<()> {
        let is_code = (3..=4).contains(&self.station.len())
            && self.station.bytes().all(|byte| byte.is_ascii_alphanumeric());
        ensure!(
            is_code,
            "`station` must be an observatory code of 3 or 4 letters and digits, such as \"G96\""
        );
        let lists = [
            ("submitter", self.submitter.as_slice(), 100),
            ("design", self.design.as_slice(), 35),
            ("observers", &self.observers, 100),
            ("measurers", &self.measurers, 100),
            ("comment", self.comment.as_slice(), 100),
        ];
        lists.iter().try_for_each(|(option, texts, longest)| {
            texts.iter().try_for_each(|text| ensure_plain(option, text, *longest))
        })
    }
}

impl SinkOptions for Config {
    fn validate(&self) -> Result<()> {
        self.check_texts()?;
        let required = [
            ("submitter", self.submitter.is_some()),
            ("design", self.design.is_some()),
            ("aperture", self.aperture.is_some()),
            ("detector", self.detector.is_some()),
        ];
        match required.iter().find(|(_, is_set)| !is_set) {
            Some((option, _)) => bail!("ADES requires `{option}`; add it to this sink"),
            None => Ok(()),
        }
    }
}

impl SubmissionFormat for Config {
    fn file(&self) -> &'static str {
        NAME
    }

    fn kind(&self) -> ObjectKind {
        ObjectKind::Asteroid
    }

    fn check(&self, provenance: &AstrometryProvenance) -> Result<()> {
        self.check_texts()?;
        mpc::catalogue_code(&provenance.catalogue).map(drop)
    }

    fn placeholders(&self, provenance: &AstrometryProvenance) -> Vec<(&'static str, bool)> {
        vec![
            ("ades.station", self.station == NEW_STATION && self.comment.is_none()),
            ("ades.submitter", self.submitter.as_deref().is_none_or(is_placeholder)),
            ("ades.design", self.design.as_deref().is_none_or(is_placeholder)),
            ("ades.aperture", self.aperture.is_none_or(|metres| metres == PLACEHOLDER_APERTURE)),
            ("ades.detector", self.detector.is_none_or(|detector| detector == AdesDetector::Unk)),
            ("sky.catalogue", catalogue_of(provenance) == UNKNOWN_CATALOGUE),
        ]
    }

    fn cautions(&self, provenance: &AstrometryProvenance) -> Vec<String> {
        let (catalogue, mut cautions) = (catalogue_of(provenance), Vec::new());
        if self.station == NEW_STATION {
            cautions
                .push("station XXX is only for asking for a code, with the site in `ades.comment`".into());
        }
        if catalogue != UNKNOWN_CATALOGUE && mpc::is_deprecated(catalogue) {
            cautions.push(format!(
                "the catalogue {catalogue} is deprecated for new submissions; solve with Gaia's"
            ));
        }
        let names = self.submitter.iter().chain(&self.observers).chain(&self.measurers);
        let misshapen = names.filter(|name| !is_placeholder(name) && !mpc::is_personal_name(name));
        cautions.extend(misshapen.map(|name| {
            format!(
                "write the name {name:?} as initials and a surname in mixed case, as in \"A. B. Surname\""
            )
        }));
        cautions
    }

    fn label(&self, track: &ObservedTrack) -> ObjectLabel {
        designation_of(track, self.kind())
            .map_or_else(|| ObjectLabel::Generated(tag(track)), ObjectLabel::Given)
    }

    fn label_in(&self, line: &str) -> Option<ObjectLabel> {
        let (tag, _) = line.strip_prefix("||")?.split_once('|')?;
        let is_generated = tag.strip_prefix('t').is_some_and(|digits| digits.parse::<u32>().is_ok());
        Some(if is_generated { ObjectLabel::Generated(tag.into()) } else { ObjectLabel::Given(tag.into()) })
    }

    /// When the details have changed, a new block starts.
    fn preamble(&self, written: &str, _end: Timestamp) -> String {
        let header = self.block_header();
        match written.rfind(&format!("\n{BLOCK_START}")) {
            Some(newline) if written[newline + 1..].starts_with(&header) => String::new(),
            Some(_) => header,
            None => format!("{VERSION}{header}"),
        }
    }

    fn lines(
        &self,
        track: &ObservedTrack,
        provenance: &AstrometryProvenance,
        notify: &mut dyn FnMut(TrackNotice),
    ) -> String {
        let observations = track.thinned(Some(self.positions)).observations;
        if observations.len() < 2 {
            notify(TrackNotice::SinglePosition);
            return String::new();
        }
        let (id, catalogue) = (MinorBodyId::of(track, notify), catalogue_of(provenance));
        let has_magnitude = observations.iter().any(|one| photometry(one.sky.magnitude, catalogue).is_some());
        if self.station == NEW_STATION && !(has_magnitude && matches!(id, Some(MinorBodyId::Permanent(_)))) {
            notify(TrackNotice::UnfitForNewStation);
        }
        let names = match id {
            Some(MinorBodyId::Permanent(id)) => format!("{id}||"),
            Some(MinorBodyId::Provisional(id)) => format!("|{id}|"),
            Some(MinorBodyId::Temporary(id)) => {
                notify(TrackNotice::TemporaryName);
                format!("||{id}")
            }
            None => format!("||{}", tag(track)),
        };
        let (mode, station, clock) = (self.mode(), &self.station, rounded_up(provenance.time_uncertainty, 6));
        let line = |Observation { time, detection, sky, exposure, is_stacked, .. }: &Observation| {
            let (time, [ra, dec]) = (cell::time(Some(*time)), sky.rounded());
            let [east, north] = sky.errors.map(|error| rounded_up(error.into(), 4));
            let (photometry, exposure) = (photometry(sky.magnitude, catalogue), exposure.and_then(seconds));
            let notices = [
                (TrackNotice::UnusableMagnitude, sky.magnitude.is_some() && photometry.is_none()),
                (TrackNotice::Stacked, *is_stacked),
                (TrackNotice::NoExposure, *is_stacked && exposure.is_none()),
            ];
            notices.into_iter().filter(|(_, holds)| *holds).for_each(|(notice, _)| notify(notice));
            let (photometry, exposure) = (photometry.unwrap_or("|||".into()), exposure.unwrap_or_default());
            let log_snr = format!("{:.2}", ((detection.snr * 100.0).round() / 100.0).max(1.0).log10());
            let notes = if *is_stacked { "K" } else { "" };
            format!(
                "{names}|{mode}|{station}|{time}|{ra:.7}|{dec:.7}|{east}|{north}|{catalogue}|\
                 {photometry}|{log_snr}|{exposure}|{clock}|{notes}\n"
            )
        };
        observations.iter().map(line).collect()
    }
}

/// That of an unknown object.
fn tag(track: &ObservedTrack) -> String {
    format!("t{:06}", track.number % 1_000_000)
}

fn catalogue_of(provenance: &AstrometryProvenance) -> &'static str {
    mpc::catalogue_code(&provenance.catalogue).unwrap_or(UNKNOWN_CATALOGUE)
}

/// The fields from `mag` to `photCat`.
fn photometry(magnitude: Option<Magnitude>, catalogue: &str) -> Option<String> {
    let Magnitude { value, error, band } =
        magnitude.filter(|measured| (-5.0..=35.0).contains(&measured.value))?;
    let band = mpc::band_code(band, catalogue)?;
    // The embedded stars give Gaia's magnitudes also where the positions are from a header.
    let is_catalogues =
        catalogue != UNKNOWN_CATALOGUE && band.starts_with('G') == catalogue.starts_with("Gaia");
    let error = if error.is_finite() { rounded_up(error.into(), 3) } else { String::new() };
    Some(format!("{value:.2}|{error}|{band}|{}", if is_catalogues { catalogue } else { "" }))
}

/// An exposure in the six characters that the schema allows, if it fits them.
fn seconds(exposure: f64) -> Option<String> {
    let scale = 10f64.powi(4 - exposure.max(1.0).log10() as i32);
    let rounded = (exposure * scale).round() / scale;
    (rounded > 0.0 && rounded < 1e5).then(|| rounded.to_string())
}
