//! What the formats share: their trait, how numbers are rounded, and which texts are safe.

use anyhow::{Result, ensure};
use jiff::Timestamp;

use super::observation::{ObservedTrack, TrackNotice};
use crate::core::identity::ObjectKind;
use crate::sinks::cell;
use crate::sinks::sink::SinkOptions;
use crate::sky::AstrometryProvenance;

pub const SOFTWARE: &str = concat!("skysift ", env!("CARGO_PKG_VERSION"));
/// The `sky.catalogue` that stands for one that is not known.
pub const UNKNOWN_CATALOGUE: &str = "UNK";
/// The `sky.time_uncertainty` that stands for one that is not known: a second, but not as an observer would type it.
pub const PLACEHOLDER_TIME_UNCERTAINTY: f64 = 0.999;

/// What an object is called in a file.
pub enum ObjectLabel {
    /// From its orbit or from the observer. Tracks that share one are of one object.
    Given(String),
    /// Made from its track's number.
    Generated(String),
}

impl ObjectLabel {
    pub fn text(&self) -> &str {
        let (Self::Given(text) | Self::Generated(text)) = self;
        text
    }
}

/// A format whose file grows by one track at a time, with the station's details.
pub trait SubmissionFormat: SinkOptions {
    /// The name of its sink's file.
    fn file(&self) -> &'static str;

    /// What it is meant for.
    fn kind(&self) -> ObjectKind;

    /// Fails if the details that are given would spoil the file.
    fn check(&self, _provenance: &AstrometryProvenance) -> Result<()> {
        Ok(())
    }

    /// The options that it writes, each with whether it is still a placeholder.
    fn placeholders(&self, provenance: &AstrometryProvenance) -> Vec<(&'static str, bool)>;

    /// What else its recipient would object to in the details.
    fn cautions(&self, _provenance: &AstrometryProvenance) -> Vec<String> {
        Vec::new()
    }

    /// What tells a track's object from the others of the file.
    fn label(&self, track: &ObservedTrack) -> ObjectLabel;

    /// The label on a line that it has written, if a generated one could be the same.
    fn label_in(&self, _line: &str) -> Option<ObjectLabel> {
        None
    }

    /// What must come before the next track, which ends at `end`, in a file that holds `written`.
    fn preamble(&self, _written: &str, _end: Timestamp) -> String {
        String::new()
    }

    /// The lines of a track that has some observations. They are empty if it is left out.
    fn lines(
        &self,
        track: &ObservedTrack,
        provenance: &AstrometryProvenance,
        notify: &mut dyn FnMut(TrackNotice),
    ) -> String;
}

/// Whether a track of the kind `found` goes into a format that is `meant` for one. An unknown one may be anything.
pub fn suits(found: ObjectKind, meant: ObjectKind) -> bool {
    found == meant || found == ObjectKind::Unknown
}

/// The options of a format that are still placeholders.
pub fn placeholders_of(
    format: &dyn SubmissionFormat,
    provenance: &AstrometryProvenance,
) -> impl Iterator<Item = &'static str> + use<> {
    let clock = ("sky.time_uncertainty", provenance.time_uncertainty == PLACEHOLDER_TIME_UNCERTAINTY);
    let options = format.placeholders(provenance).into_iter().chain([clock]);
    options.filter_map(|(name, is_placeholder)| is_placeholder.then_some(name))
}

/// The caution for these placeholders, if there are any.
pub fn placeholder_caution<'a>(options: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let names = Vec::from_iter(options.into_iter().map(|name| format!("`{name}`")));
    (!names.is_empty()).then(|| format!("placeholders remain; before you submit, set {}", names.join(", ")))
}

/// Whether a text is a default, or still that of `pipelines/submit.toml`.
pub fn is_placeholder(text: &str) -> bool {
    text == "UNKNOWN" || text.starts_with("YOUR ") || text.starts_with("YOUR-")
}

/// ISO 8601 to the microsecond, without a zone.
pub fn bare_time(time: Timestamp) -> String {
    cell::time(Some(time)).replace('Z', "")
}

/// An uncertainty from 0.000001 to 99999, rounded up to two digits or to a whole number.
pub fn rounded_up(uncertainty: f64, most_decimals: usize) -> String {
    let decimals = ((1.0 - uncertainty.log10().floor()) as usize).min(most_decimals);
    let scale = 10f64.powi(decimals as i32);
    format!("{:.decimals$}", (ceiling(uncertainty * scale).max(1.0) / scale).min(99_999.0))
}

/// The next whole number, unless only the error of binary fractions lifts it above one.
pub fn ceiling(value: f64) -> f64 {
    (value * (1.0 - 1e-6)).ceil()
}

/// Keeps a user's text from breaking out of its line or its field.
pub fn ensure_plain(option: &str, text: &str, longest: usize) -> Result<()> {
    let is_plain = !text.contains(|letter: char| letter.is_control() || "|\u{2028}\u{2029}".contains(letter));
    ensure!(
        is_plain && !text.trim().is_empty() && text.chars().count() <= longest,
        "`{option}` must be one line of 1 to {longest} characters, without `|`"
    );
    Ok(())
}
