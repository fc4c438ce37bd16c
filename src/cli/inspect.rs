//! `skysift inspect`: shows how a file will be read.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::{Timestamp, Unit};
use serde::Serialize;

use super::{Outcome, print};
use crate::buffer::Pool;
use crate::formats::{Frame, ImageFile};
use crate::frame::RawImage;

/// Shows how a file will be read.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A FITS, TIFF or PNG file.
    pub file: PathBuf,
    /// Print JSON.
    #[arg(long)]
    pub json: bool,
}

/// The file, and from `width` on its first frame. The fields are the keys of the JSON.
#[derive(Debug, Serialize)]
struct Report {
    format: &'static str,
    frames: u64,
    width: usize,
    height: usize,
    mean: Option<f64>,
    blank: usize,
    header_time: Option<String>,
    time_source: Option<String>,
    time: Option<String>,
    exposure: Option<f64>,
    wcs: bool,
}

/// Prints the report to standard output.
pub fn run(args: &Args) -> Result<Outcome> {
    let report = Report::of(&args.file).with_context(|| format!("can't read {}", args.file.display()))?;
    let text = if args.json { serde_json::to_string_pretty(&report)? } else { report.to_text() };
    print(text)?;
    Ok(Outcome::Done)
}

impl Report {
    fn of(path: &Path) -> Result<Self> {
        let mut file = ImageFile::open(path)?;
        let Frame { metadata, image } = file.next_frame(&Pool::on_heap()).context("it holds no frame")?;
        let image = image?;
        let (mean, blank) = mean_and_blanks(&image);
        let timing = metadata.timing;
        Ok(Self {
            format: file.format(),
            frames: file.frames(),
            width: image.shape.width,
            height: image.shape.height,
            mean,
            blank,
            header_time: timing.start.as_ref().map(|start| to_the_millisecond(start.utc)),
            time: timing.middle().map(to_the_millisecond),
            time_source: timing.start.map(|start| start.source),
            exposure: timing.exposure,
            wcs: metadata.has_wcs,
        })
    }

    fn to_text(&self) -> String {
        let stated = self.header_time.as_ref().zip(self.time_source.as_ref());
        let rows = [
            ("format", Some(self.format.to_owned())),
            ("frames", Some(self.frames.to_string())),
            ("size", Some(format!("{}x{}", self.width, self.height))),
            ("mean", self.mean.map(|mean| (mean as f32).to_string())),
            ("blank pixels", Some(self.blank.to_string())),
            ("header time", stated.map(|(time, source)| format!("{time} ({source})"))),
            ("mid-exposure", self.time.clone()),
            ("exposure", self.exposure.map(|seconds| format!("{seconds} s"))),
            ("WCS", Some(if self.wcs { "yes" } else { "no" }.to_owned())),
        ];
        rows.map(|(label, value)| format!("{label:<14}{}", value.as_deref().unwrap_or("unknown"))).join("\n")
    }
}

/// The mean of the pixels that have a value, and the count of those that don't.
fn mean_and_blanks(image: &RawImage) -> (Option<f64>, usize) {
    const BATCH: usize = 4096;
    let sample_bytes = image.encoding.sample.bytes();
    let (mut sum, mut count) = (0.0, 0);
    let mut values = [0.0; BATCH];
    for stored in image.bytes.chunks(BATCH * sample_bytes) {
        let values = &mut values[..stored.len() / sample_bytes];
        image.encoding.decode(stored, values);
        for &value in values.iter().filter(|value| !value.is_nan()) {
            sum += f64::from(value);
            count += 1;
        }
    }
    ((count > 0).then(|| sum / count as f64), image.shape.pixels() - count)
}

fn to_the_millisecond(time: Timestamp) -> String {
    format!("{:.3}", time.round(Unit::Millisecond).unwrap_or(time))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::formats::fixtures::{fits_image, saved};

    #[test]
    fn reports_the_first_frame() {
        let cards = ["BLANK   = 9", "DATE-OBS= '2026-03-01'", "UT      = '23:59:59.4996'", "EXPTIME = 3"];
        let file = saved(&fits_image(8, &[3, 1, 2], &cards, &[1, 9, 4, 7, 7, 7]));
        let report = Report::of(file.path()).unwrap();
        let expected = json!({
            "format": "FITS", "frames": 2, "width": 3, "height": 1, "mean": 2.5, "blank": 1,
            "header_time": "2026-03-01T23:59:59.500Z", "time_source": "DATE-OBS and UT",
            "time": "2026-03-02T00:00:01.000Z", "exposure": 3.0, "wcs": false,
        });
        assert_eq!(json!(report), expected);
        assert!(report.to_text().contains("header time   2026-03-01T23:59:59.500Z (DATE-OBS and UT)\n"));
    }

    #[test]
    fn what_is_unknown_is_null() {
        let file = saved(&fits_image(-32, &[1, 1], &[], &f32::NAN.to_be_bytes()));
        let report = json!(Report::of(file.path()).unwrap());
        for key in ["mean", "header_time", "time", "exposure"] {
            assert_eq!(report.get(key), Some(&json!(null)), "{key}");
        }
    }
}
