//! Compares a device's search with the truth of simulated nights, and with the CPU's, stage by stage.
//!
//! The nights have an odd size, drift, a jump in the pointing, weather, hot pixels, cosmic rays and blank
//! pixels. So they exercise edges, halts and the history's wrap-around. One also rotates, and has streaks.

use anyhow::Result;

use super::{TestRunResults, run_engine};
use crate::backend::Device;
use crate::core::frame::{Detection, Shape, Track};
use crate::pipeline::Plan;
use crate::simulate::{RenderedFrames, Scene, ScenePreset, SimulatedNight, score};
use crate::stages::Config;
use crate::stages::harness::ToleranceCheck;
use crate::stages::search::{calibrate, detect, shift, track, whiten};

const FRAMES: u64 = 48;
/// How far the back ends' pixels may differ, in sigma RMS.
const PIXEL_TOLERANCE: f64 = 0.02;
/// Rounding decides about one detection in a hundred, of which a night has a few hundred: those at the threshold, and
/// those with two pixels or ends that fit alike.
const TIED_SHARE: f64 = 0.04;

/// A simulated night that `doctor` searches.
pub struct TestNight {
    /// What the report calls it.
    pub name: &'static str,
    night: SimulatedNight,
}

impl TestNight {
    pub fn all() -> Result<[Self; 2]> {
        let shape = Shape { width: 333, height: 251 };
        let drifting =
            Scene { shape, frames: FRAMES, movers: 4, snr: 15.0, drift: 0.9, ..ScenePreset::All.into() };
        let turning = Scene {
            rotation: 0.08,
            speeds: [7.0, 9.0],
            trail: 1.0,
            snr: 25.0,
            drift: 0.3,
            ..drifting.clone()
        };
        Ok([
            Self { name: "a drifting field", night: SimulatedNight::new(&drifting)? },
            Self { name: "a turning field with streaks", night: SimulatedNight::new(&turning)? },
        ])
    }

    /// Runs the whole search, and compares it with what was simulated.
    pub fn against_truth(&self, device: &Device) -> Result<Vec<ToleranceCheck>> {
        let TestRunResults { records, tracks } = self.run(device, search_stages())?;
        let errors = records.iter().flat_map(|record| {
            let truth = self.night.shift(record.origin.index);
            record.pose.map_or([f64::NAN; 2], |pose| [pose.dx - truth.dx, pose.dy - truth.dy])
        });
        let score = score(&self.night, &tracks);
        let wrong = score.outcomes.len() - score.found() + score.false_tracks.len();
        Ok(vec![
            ToleranceCheck::new("shift", "from the truth, px RMS", rms(errors), 0.03),
            ToleranceCheck::new("detect, track", "movers missed, and false tracks", wrong as f64, 0.0),
        ])
    }

    /// Runs each stage on `device` and on the CPU, and compares the two.
    pub fn against_cpu(&self, device: &Device) -> Result<Vec<ToleranceCheck>> {
        let both = |stages: Vec<Config>| {
            Ok::<_, anyhow::Error>((self.run(device, stages.clone())?, self.run(&Device::Cpu, stages)?))
        };
        let shift = || Config::Shift(shift::Config::default());

        let (found, expected) = both(vec![shift()])?;
        let poses =
            found.records.iter().zip(&expected.records).flat_map(|pair| match (pair.0.pose, pair.1.pose) {
                (Some(found), Some(expected)) => [found.dx - expected.dx, found.dy - expected.dy],
                _ => [f64::NAN; 2],
            });
        let mut checks = vec![ToleranceCheck::new("shift", "from the CPU, px RMS", rms(poses), 0.001)];
        checks.extend(compare_images("shift", &found, &expected, PIXEL_TOLERANCE));

        let mut calibrate = calibrate::Config::default();
        (calibrate.crop, calibrate.bin) = (Some([7, 5, 301, 231]), 2);
        let (found, expected) = both(vec![Config::Calibrate(calibrate)])?;
        checks.extend(compare_images("calibrate", &found, &expected, PIXEL_TOLERANCE));

        use whiten::TemplateMethod::{Matched, Median, Polynomial, Regression};
        for method in [Matched, Polynomial, Regression, Median] {
            let whiten = Config::Whiten(whiten::Config { method, history: 13, ..Default::default() });
            let (found, expected) = both(vec![shift(), whiten])?;
            // The polynomial's weights are large, and magnify the rounding errors of resampling.
            let limit = if method == Polynomial { 4.0 * PIXEL_TOLERANCE } else { PIXEL_TOLERANCE };
            let name = format!("whiten {method:?}").to_lowercase();
            checks.extend(compare_images(&name, &found, &expected, limit));
        }

        let (found, expected) = both(search_stages())?;
        let points = |tracks: &[Track]| tracks.iter().map(|track| track.points.len()).sum::<usize>() as f64;
        let unmatched = unmatched_share(&found, &expected);
        let surplus = points(&found.tracks) / points(&expected.tracks) - 1.0;
        checks.push(ToleranceCheck::new(
            "detect",
            "detections unlike the CPU's, share",
            unmatched,
            TIED_SHARE,
        ));
        checks.push(ToleranceCheck::new("track", "points more or fewer, share", surplus.abs(), 0.02));
        Ok(checks)
    }

    fn run(&self, device: &Device, stages: Vec<Config>) -> Result<TestRunResults> {
        let frames = RenderedFrames::render_with_blanks(&self.night, &device.pool())?;
        run_engine(&Plan::from_stages(stages), device, frames.play(FRAMES))
    }
}

fn search_stages() -> Vec<Config> {
    vec![
        Config::Shift(shift::Config::default()),
        Config::Whiten(whiten::Config::default()),
        Config::Detect(detect::Config::default()),
        Config::Track(track::Config::default()),
    ]
}

fn rms(errors: impl Iterator<Item = f64>) -> f64 {
    let (count, squares) =
        errors.fold((0.0, 0.0), |(count, squares), error| (count + 1.0, squares + error * error));
    f64::sqrt(squares / count)
}

fn compare_images(
    stage: &str,
    found: &TestRunResults,
    expected: &TestRunResults,
    limit: f64,
) -> [ToleranceCheck; 2] {
    let (mut pixels, mut mismatched, mut errors) = (0.0, 0.0, Vec::new());
    for (found, expected) in found.records.iter().zip(&expected.records) {
        // Without `shift`, the noise is unknown, and more than one input unit.
        let noise = expected.conditions.map_or(1.0, |conditions| conditions.noise);
        let (Some(image), Some(expected_image)) = (&found.image, &expected.image) else {
            errors.push(f64::NAN);
            continue;
        };
        for (pixel, expected_pixel) in image.pixels().iter().zip(expected_image.pixels()) {
            pixels += 1.0;
            match (pixel.is_nan(), expected_pixel.is_nan()) {
                (false, false) => errors.push(f64::from((pixel - expected_pixel) / noise)),
                (found, expected) => mismatched += f64::from(found != expected),
            }
        }
    }
    [
        ToleranceCheck::new(stage, "pixels from the CPU's, sigma RMS", rms(errors.into_iter()), limit),
        ToleranceCheck::new(stage, "pixels blank on one side only, share", mismatched / pixels, 0.0001),
    ]
}

/// The share of either side's detections that the other lacks, in position, significance or flux.
fn unmatched_share(found: &TestRunResults, expected: &TestRunResults) -> f64 {
    let alike = |a: &Detection, b: &Detection| {
        (a.x - b.x).hypot(a.y - b.y) < 0.05
            && (a.snr / b.snr - 1.0).abs() < 0.02
            && (a.flux / b.flux - 1.0).abs() < 0.02
    };
    let (mut all, mut unmatched) = (0, 0);
    for (found, expected) in found.records.iter().zip(&expected.records) {
        let [found, expected] =
            [found, expected].map(|record| record.detections.as_deref().unwrap_or_default());
        for (one, other) in [(found, expected), (expected, found)] {
            all += one.len();
            unmatched += one.iter().filter(|a| !other.iter().any(|b| alike(a, b))).count();
        }
    }
    unmatched as f64 / all as f64
}
