//! The files that an observer may submit: IOD, TDM and ADES. Like the tables, they only grow.
//!
//! Each stays empty until there is a position to put in it.

pub mod ades;
pub mod iod;
mod observation;
pub mod tdm;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use self::observation::{Observation, OmissionReason};
use super::{Config, OutputSpec};
use crate::core::frame::Track;
use crate::sky::AstrometryProvenance;
use crate::store::append_log::Appender;
use crate::store::folder::{OutputFolder, cannot_write};

const NAMES: [&str; 3] = [iod::NAME, tdm::NAME, ades::NAME];

/// One of the formats, with the station's details.
pub trait SubmissionFormat {
    /// The name of its file.
    fn file(&self) -> &'static str;

    /// Fails if a detail is missing, or has no place in the format.
    fn validate(&self) -> Result<()>;

    /// The most positions of one track that it takes.
    fn positions(&self) -> Option<usize>;

    /// What must come before the next track, whose `last` observation this is, in a file that holds `written`.
    fn preamble(&self, _written: &str, _last: &Observation) -> String {
        String::new()
    }

    /// The lines of a track that has some `observations`.
    fn track(&self, id: u64, observations: &[Observation], provenance: &AstrometryProvenance) -> String;
}

/// The files that the pipeline asks for, and those that an earlier pipeline left.
pub struct Submissions {
    files: BTreeMap<&'static str, SubmissionFile>,
    sinks: Vec<Config>,
    provenance: Option<AstrometryProvenance>,
    said: Vec<OmissionReason>,
}

struct SubmissionFile {
    path: PathBuf,
    appender: Appender,
    has_preamble: bool,
}

impl Submissions {
    /// The files that these contents have.
    pub fn names(contents: &OutputSpec) -> impl Iterator<Item = &'static str> {
        contents.sinks.iter().filter_map(Config::as_submission).map(SubmissionFormat::file)
    }

    /// Opens them at the `lengths` that `flush` once gave.
    pub fn open(
        folder: &OutputFolder,
        contents: &OutputSpec,
        lengths: &BTreeMap<String, u64>,
    ) -> Result<Self> {
        let is_kept =
            |name: &&str| lengths.contains_key(*name) || Self::names(contents).any(|own| own == *name);
        let open = |name| {
            let path = folder.claim(name)?;
            let appender = Appender::open(&path, lengths.get(name).copied().unwrap_or(0))?;
            Ok((name, SubmissionFile { path, appender, has_preamble: false }))
        };
        Ok(Self {
            files: NAMES.into_iter().filter(is_kept).map(open).collect::<Result<_>>()?,
            sinks: contents.sinks.iter().filter(|sink| sink.is_submission()).cloned().collect(),
            provenance: contents.provenance.clone(),
            said: Vec::new(),
        })
    }

    pub fn track(&mut self, track: &Track) -> Result<()> {
        let Some(provenance) = self.provenance.as_ref().filter(|_| !self.sinks.is_empty()) else {
            return Ok(());
        };
        let formats = || self.sinks.iter().filter_map(Config::as_submission);
        let (observations, omission) = observation::of(track);
        if let Some(omission) = omission.filter(|omission| !self.said.contains(omission)) {
            let names: Vec<&str> = formats().map(SubmissionFormat::file).collect();
            warn!("positions are left out of {}, from track {} on: {omission}", names.join(", "), track.id);
            self.said.push(omission);
        }
        let Some(last) = observations.last() else { return Ok(()) };
        for format in formats() {
            let Some(SubmissionFile { path, appender, has_preamble }) = self.files.get_mut(format.file())
            else {
                continue;
            };
            let mut text = String::new();
            if !std::mem::replace(has_preamble, true) {
                let written = fs::read(&path).with_context(|| format!("can't read {}", path.display()))?;
                text = format.preamble(&String::from_utf8_lossy(&written), last);
            }
            text +=
                &format.track(track.id, &observation::spaced(&observations, format.positions()), provenance);
            appender.write_all(text.as_bytes()).with_context(|| cannot_write(path))?;
        }
        Ok(())
    }

    /// Hands every line to the system, and gives the files' lengths.
    pub fn flush(&mut self) -> impl Iterator<Item = Result<(String, u64)>> {
        self.files.iter_mut().map(|(name, SubmissionFile { path, appender, .. })| {
            appender.flush().with_context(|| cannot_write(path))?;
            Ok((name.to_string(), appender.length()))
        })
    }
}

/// Keeps a user's text from breaking out of its line or its field.
fn ensure_plain(option: &str, text: &str, longest: usize) -> Result<()> {
    let is_plain = !text.contains(|letter: char| letter.is_control() || "|\u{2028}\u{2029}".contains(letter));
    ensure!(
        is_plain && !text.trim().is_empty() && text.chars().count() <= longest,
        "`{option}` must be one line of 1 to {longest} characters, without `|`"
    );
    Ok(())
}
