//! The files that an observer may submit.
//!
//! IOD, TDM and ADES are also sinks. Like the tables, their files only grow, and each stays empty until there is a
//! position to put in it. The meteor networks' files are made whole, so only an export writes them.

pub mod ades;
mod designation;
pub mod ecsv;
mod format;
pub mod ftpdetectinfo;
pub mod iod;
mod labels;
mod meteor;
mod mpc;
mod observation;
pub mod tdm;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::collections::BTreeMap;
use std::fs;
use std::io::Write;

use anyhow::{Context, Result};
use tracing::warn;

pub use self::designation::designation_of;
pub use self::format::{
    ObjectLabel, PLACEHOLDER_TIME_UNCERTAINTY, SubmissionFormat, UNKNOWN_CATALOGUE, placeholder_caution,
    placeholders_of, suits,
};
pub use self::labels::UsedLabels;
pub use self::meteor::{Meteor, UNKNOWN_CAMERA};
pub use self::observation::{ObservedTrack, TrackNotice};
use super::result_file::ResultFile;
use super::sink::{OutputSpec, SharedFolder, Sink, SinkKind, SinkOffsets, SinkRole};
use crate::core::files::cannot_write;
use crate::core::frame::Track;
use crate::sky::AstrometryProvenance;

pub const NAMES: [&str; 3] = [iod::NAME, tdm::NAME, ades::NAME];

pub const KIND: SinkKind = SinkKind {
    name: "submissions",
    role: SinkRole::Essential,
    files: |spec| formats(spec).map(|format| format.file()).collect(),
    open: |spec, folder, offsets| Ok(Box::new(SubmissionSink::open(spec, folder, offsets)?)),
    is_part: |_| false,
};

/// A copy of a sink's options, if they are those of a submission.
pub fn format_of(options: &dyn Any) -> Option<Box<dyn SubmissionFormat>> {
    fn copy<T: SubmissionFormat + Clone>(options: &dyn Any) -> Option<Box<dyn SubmissionFormat>> {
        Some(Box::new(options.downcast_ref::<T>()?.clone()))
    }
    [copy::<iod::Config>, copy::<tdm::Config>, copy::<ades::Config>].iter().find_map(|copy| copy(options))
}

fn formats(spec: &OutputSpec) -> impl Iterator<Item = Box<dyn SubmissionFormat>> {
    spec.sinks.iter().filter_map(|options| format_of(&**options))
}

/// One sink for all formats, so that a point that is left out is warned of once.
struct SubmissionSink {
    formats: Vec<Box<dyn SubmissionFormat>>,
    /// Their files, and those that an earlier pipeline left.
    files: BTreeMap<&'static str, SubmissionFile>,
    provenance: Option<AstrometryProvenance>,
    warned: Vec<TrackNotice>,
}

impl SubmissionSink {
    fn open(spec: &OutputSpec, folder: &SharedFolder, offsets: &SinkOffsets) -> Result<Self> {
        let (formats, mut files) = (Vec::from_iter(formats(spec)), BTreeMap::new());
        for name in NAMES {
            let length = offsets.lengths.get(name).copied();
            if length.is_some() || formats.iter().any(|format| format.file() == name) {
                folder.claim(name)?;
                let log = ResultFile::open(folder.path(), name, Vec::new(), length.unwrap_or(0))?;
                files.insert(name, SubmissionFile { log, labels: None, has_preamble: false });
            }
        }
        for (format, provenance) in formats.iter().zip(spec.provenance.iter().cycle()) {
            let placeholders = placeholder_caution(placeholders_of(&**format, provenance));
            for caution in placeholders.into_iter().chain(format.cautions(provenance)) {
                warn!("{}: {caution}", format.file());
            }
        }
        Ok(Self { formats, files, provenance: spec.provenance.clone(), warned: Vec::new() })
    }
}

struct SubmissionFile {
    log: ResultFile,
    /// They are read when the first track comes.
    labels: Option<UsedLabels>,
    /// Whether it has the one that today's details need.
    has_preamble: bool,
}

impl SubmissionFile {
    fn append(
        &mut self,
        format: &dyn SubmissionFormat,
        mut track: ObservedTrack,
        provenance: &AstrometryProvenance,
        notify: &mut dyn FnMut(TrackNotice),
    ) -> Result<()> {
        let Self { log, labels, has_preamble } = self;
        let Some(end) = track.observations.last().map(|last| last.time) else { return Ok(()) };
        let labels = match labels {
            Some(labels) => labels,
            None => labels.insert(UsedLabels::in_text(format, &text_of(log)?)),
        };
        if !labels.make_unique(format, &mut track, notify) {
            return Ok(());
        }
        let mut text = format.lines(&track, provenance, notify);
        labels.add_written(format, &text);
        if !text.is_empty() && !std::mem::replace(has_preamble, true) {
            text.insert_str(0, &format.preamble(&text_of(log)?, end));
        }
        log.write_all(text.as_bytes()).with_context(|| cannot_write(log.path()))
    }
}

fn text_of(log: &mut ResultFile) -> Result<String> {
    // This puts back a file that has been removed.
    log.flush().with_context(|| cannot_write(log.path()))?;
    let bytes = fs::read(log.path()).with_context(|| format!("can't read {}", log.path().display()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl Sink for SubmissionSink {
    fn write_track(&mut self, track: &Track, _: &dyn Fn() -> bool) -> Result<()> {
        let Some(provenance) = self.provenance.as_ref().filter(|_| !self.formats.is_empty()) else {
            return Ok(());
        };
        let mut notify = |notice| {
            if !self.warned.contains(&notice) {
                warn!("track {} in the files to submit, and any like it: {notice}", track.id);
                self.warned.push(notice);
            }
        };
        let kind = track.identity.kind;
        let formats = Vec::from_iter(self.formats.iter().filter(|format| suits(kind, format.kind())));
        if formats.is_empty() {
            notify(TrackNotice::OtherKind(kind));
            return Ok(());
        }
        let observed = ObservedTrack::of(track, &mut notify);
        for format in formats {
            if let Some(file) = self.files.get_mut(format.file()) {
                file.append(&**format, observed.clone(), provenance, &mut notify)?;
            }
        }
        Ok(())
    }

    fn flush(&mut self, offsets: &mut SinkOffsets) -> Result<()> {
        for SubmissionFile { log, .. } in self.files.values_mut() {
            log.flush().with_context(|| cannot_write(log.path()))?;
            log.record(offsets);
        }
        Ok(())
    }
}
