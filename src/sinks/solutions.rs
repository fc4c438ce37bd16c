//! Saves each solution of the built-in solver as a .wcs file, named after its frame.

use std::fs;
use std::io::Write;

use anyhow::{Context, Result};

use super::sink::{SharedFolder, Sink, SinkKind, SinkRole};
use crate::core::files::{cannot_write, write_whole};
use crate::core::frame::FrameRecord;
use crate::formats::fits;

/// The subfolder for the files.
pub const SOLUTIONS_FOLDER: &str = "solutions";

pub const KIND: SinkKind = SinkKind {
    name: "solutions",
    role: SinkRole::Summary,
    files: |_| Vec::new(),
    open: |_, folder, _| Ok(Box::new(SolutionSink(folder.clone()))),
    is_part: |_| false,
};

struct SolutionSink(SharedFolder);

impl Sink for SolutionSink {
    fn write_frame(&mut self, record: &FrameRecord, has_room: &dyn Fn() -> bool) -> Result<()> {
        let Some(fresh) = record.calibration.fresh.as_ref().filter(|_| has_room()) else { return Ok(()) };
        let path = self.0.claim(&format!("{SOLUTIONS_FOLDER}/{}.wcs", record.origin.name))?;
        fs::create_dir_all(self.0.path().join(SOLUTIONS_FOLDER)).with_context(|| cannot_write(&path))?;
        write_whole(&path, |file| {
            Ok(file.write_all(&fits::solution_file(&fresh.solution, fresh.time, fresh.site))?)
        })
    }
}
