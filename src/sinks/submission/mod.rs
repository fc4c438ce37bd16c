//! The files that an observer may submit: IOD, TDM and ADES. Like the tables, they only grow.
//!
//! Each stays empty until there is a position to put in it.

pub mod ades;
mod format;
pub mod iod;
pub mod tdm;

use std::any::Any;
use std::collections::BTreeMap;
use std::fs;
use std::io::Write;

use anyhow::{Context, Result};
use tracing::warn;

use self::format::{OmissionReason, SubmissionFormat, observations_of, select_evenly};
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
    /// Their files and those that an earlier pipeline left, each with whether it has the preamble that it needs.
    files: BTreeMap<&'static str, (ResultFile, bool)>,
    provenance: Option<AstrometryProvenance>,
    warned: Vec<OmissionReason>,
}

impl SubmissionSink {
    fn open(spec: &OutputSpec, folder: &SharedFolder, offsets: &SinkOffsets) -> Result<Self> {
        let (formats, mut files) = (Vec::from_iter(formats(spec)), BTreeMap::new());
        for name in NAMES {
            let length = offsets.lengths.get(name).copied();
            if length.is_some() || formats.iter().any(|format| format.file() == name) {
                folder.claim(name)?;
                let log = ResultFile::open(folder.path(), name, Vec::new(), length.unwrap_or(0))?;
                files.insert(name, (log, false));
            }
        }
        Ok(Self { formats, files, provenance: spec.provenance.clone(), warned: Vec::new() })
    }
}

impl Sink for SubmissionSink {
    fn write_track(&mut self, track: &Track, _: &dyn Fn() -> bool) -> Result<()> {
        let Some(provenance) = self.provenance.as_ref().filter(|_| !self.formats.is_empty()) else {
            return Ok(());
        };
        let (observations, omission) = observations_of(track);
        if let Some(omission) = omission.filter(|omission| !self.warned.contains(omission)) {
            let names: Vec<&str> = self.formats.iter().map(|format| format.file()).collect();
            warn!("positions are left out of {}, from track {} on: {omission}", names.join(", "), track.id);
            self.warned.push(omission);
        }
        let Some(last) = observations.last() else { return Ok(()) };
        for format in &self.formats {
            let Some((log, has_preamble)) = self.files.get_mut(format.file()) else { continue };
            let mut text = String::new();
            if !std::mem::replace(has_preamble, true) {
                // This puts back a file that has been removed.
                log.flush().with_context(|| cannot_write(log.path()))?;
                let path = log.path();
                let written = fs::read(path).with_context(|| format!("can't read {}", path.display()))?;
                text = format.preamble(&String::from_utf8_lossy(&written), last);
            }
            text += &format.track(track.id, &select_evenly(&observations, format.positions()), provenance);
            log.write_all(text.as_bytes()).with_context(|| cannot_write(log.path()))?;
        }
        Ok(())
    }

    fn flush(&mut self, offsets: &mut SinkOffsets) -> Result<()> {
        for (log, _) in self.files.values_mut() {
            log.flush().with_context(|| cannot_write(log.path()))?;
            log.record(offsets);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::format::Observation;
    use super::*;
    use crate::core::frame::SkyPosition;

    fn observation(time: &str, ra: f64, dec: f64) -> Observation {
        Observation {
            time: time.parse().unwrap(),
            sky: SkyPosition { ra, dec, errors: [4.0, 4.2], ..SkyPosition::default() },
            snr: 10.0,
        }
    }

    fn written(format: &dyn SubmissionFormat, observation: Observation) -> String {
        let provenance = AstrometryProvenance { catalogue: "Gaia3".into(), time_uncertainty: 0.01 };
        format.track(1, &[observation], &provenance)
    }

    #[test]
    fn an_iod_line_has_its_columns() {
        let line =
            written(&iod::Config::default(), observation("2026-03-01T21:14:05.25Z", 150.123456, -5.654321));
        assert_eq!(line, "90001 26 560A   9999 G 20260301211405250 16 25 1000494-053926 17 S\n");
    }

    #[test]
    fn rounding_carries_and_a_small_declination_keeps_its_sign() {
        for (ra, dec, expected) in [
            (359.99999, 0.999999, "0000000+010000"),
            (14.99999, -0.5, "0100000-003000"),
            (0.0, -0.00001, "0000000+000000"),
            (180.0, -90.0, "1200000-900000"),
        ] {
            let line = written(&iod::Config::default(), observation("2026-12-31T23:59:59.9996Z", ra, dec));
            assert_eq!((&line[23..40], &line[47..61]), ("20270101000000000", expected));
        }
        let edge = observation("2026-03-01T23:59:59.9999996Z", 359.99999999, -0.00000001);
        let row = written(&ades::Config::default(), edge);
        assert!(
            row.contains("|2026-03-02T00:00:00.000000Z|0.010|0.0000000|0.0000000|4.0|4.2|Gaia3|"),
            "{row}"
        );
        assert!(
            written(&tdm::Config::default(), edge)
                .contains("ANGLE_1 = 2026-03-02T00:00:00.000000 0.0000000\n")
        );
    }
}
