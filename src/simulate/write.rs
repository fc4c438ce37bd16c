//! Writes a night and its truth to a folder.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::night::SimulatedNight;
use crate::formats::fits;

const TRUTH: &str = "truth.csv";
const SHIFTS: &str = "shifts.csv";

impl SimulatedNight {
    /// Writes `frames/sky_00000.fits` and so on, `truth.csv` and `shifts.csv`.
    ///
    /// An earlier night in `folder` is an error, unless `overwrite` allows removing it. Other files stay.
    pub fn write(&self, folder: &Path, overwrite: bool) -> Result<()> {
        let frames = folder.join("frames");
        fs::create_dir_all(&frames).with_context(|| format!("can't create {}", frames.display()))?;
        for path in earlier_night(folder, &frames)? {
            ensure!(overwrite, "{} exists: choose another folder, or pass --overwrite", path.display());
            fs::remove_file(&path).with_context(|| format!("can't remove {}", path.display()))?;
        }
        (0..self.scene().frames).into_par_iter().try_for_each(|frame| {
            let start = self.start(frame).context("the night runs beyond the calendar")?;
            let path = frames.join(self.origin(frame).source);
            fits::write_u16(&path, self.scene().shape, &self.render(frame), start, self.exposure())
        })?;
        let truth = self.movers().iter().enumerate().flat_map(|(number, mover)| {
            self.path(mover).into_iter().map(move |(frame, [x, y])| format!("{number},{frame},{x:.3},{y:.3}"))
        });
        write_table(&folder.join(TRUTH), "mover,frame,x,y", truth)?;
        let shifts = (0..self.scene().frames).map(|frame| {
            let shift = self.shift(frame);
            format!("{frame},{:.5},{:.5}", shift.dx, shift.dy)
        });
        write_table(&folder.join(SHIFTS), "frame,dx,dy", shifts)
    }
}

/// The files that have the names of a night's own, in order.
fn earlier_night(folder: &Path, frames: &Path) -> Result<Vec<PathBuf>> {
    let mut paths: Vec<PathBuf> = fs::read_dir(frames)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .with_context(|| format!("can't list {}", frames.display()))?;
    paths.retain(|path| {
        let number =
            path.file_name().and_then(|name| name.to_str()?.strip_prefix("sky_")?.strip_suffix(".fits"));
        number.is_some_and(|number| number.len() >= 5 && number.bytes().all(|byte| byte.is_ascii_digit()))
    });
    paths.sort();
    paths.extend([TRUTH, SHIFTS].map(|name| folder.join(name)).into_iter().filter(|path| path.exists()));
    Ok(paths)
}

fn write_table(path: &Path, header: &str, mut rows: impl Iterator<Item = String>) -> Result<()> {
    let written = File::create(path).map(BufWriter::new).and_then(|mut file| {
        writeln!(file, "{header}")?;
        rows.try_for_each(|row| writeln!(file, "{row}"))?;
        file.flush()
    });
    written.with_context(|| format!("can't write {}", path.display()))
}
