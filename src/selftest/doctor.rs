//! Holds a device to the truth of simulated nights, and to the CPU, stage by stage.
//!
//! The nights have an odd size, drift, a knock, weather, hot pixels, cosmic rays and blank pixels, so
//! that edges, halts and the ring's wrap-around are all on the way. One also turns, and has streaks.

use anyhow::Result;

use crate::backend::Device;
use crate::core::frame::{Detection, FrameRecord, Shape, Track};
use crate::engine::{Engine, EngineEvent};
use crate::pipeline::Plan;
use crate::selftest::ToleranceCheck;
use crate::simulate::{RenderedFrames, Scene, ScenePreset, SimulatedNight, score};
use crate::stages::Config;
use crate::stages::search::{calibrate, detect, shift, track, whiten};

const FRAMES: u64 = 48;
/// How far the back ends' pixels may differ, in sigma RMS.
const ROUNDING: f64 = 0.02;

/// A simulated night.
pub struct TestNight {
    /// What sets it apart.
    pub name: &'static str,
    night: SimulatedNight,
}

struct TestNightResults {
    records: Vec<FrameRecord>,
    tracks: Vec<Track>,
}

impl TestNight {
    /// Lays out the nights.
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
        let TestNightResults { records, tracks } = self.run(device, search())?;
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

        let (ours, theirs) = both(vec![shift()])?;
        let poses =
            ours.records.iter().zip(&theirs.records).flat_map(|pair| match (pair.0.pose, pair.1.pose) {
                (Some(ours), Some(theirs)) => [ours.dx - theirs.dx, ours.dy - theirs.dy],
                _ => [f64::NAN; 2],
            });
        let mut checks = vec![ToleranceCheck::new("shift", "from the CPU, px RMS", rms(poses), 0.001)];
        checks.extend(compare_images("shift", &ours, &theirs, ROUNDING));

        let mut calibrate = calibrate::Config::default();
        (calibrate.crop, calibrate.bin) = (Some([7, 5, 301, 231]), 2);
        let (ours, theirs) = both(vec![Config::Calibrate(calibrate)])?;
        checks.extend(compare_images("calibrate", &ours, &theirs, ROUNDING));

        use whiten::TemplateMethod::{Matched, Median, Polynomial, Regression};
        for method in [Matched, Polynomial, Regression, Median] {
            let whiten = Config::Whiten(whiten::Config { method, history: 13, ..Default::default() });
            let (ours, theirs) = both(vec![shift(), whiten])?;
            // Its weights are large and of either sign, and magnify what resampling a turning field rounds.
            let limit = if method == Polynomial { 4.0 * ROUNDING } else { ROUNDING };
            checks.extend(compare_images(
                &format!("whiten {method:?}").to_lowercase(),
                &ours,
                &theirs,
                limit,
            ));
        }

        let (ours, theirs) = both(search())?;
        let points = |results: &TestNightResults| {
            results.tracks.iter().map(|track| track.points.len()).sum::<usize>() as f64
        };
        checks.push(ToleranceCheck::new(
            "detect",
            "detections unlike the CPU's, share",
            unmatched_share(&ours, &theirs),
            0.02,
        ));
        checks.push(ToleranceCheck::new(
            "track",
            "points more or fewer, share",
            (points(&ours) / points(&theirs) - 1.0).abs(),
            0.02,
        ));
        Ok(checks)
    }

    fn run(&self, device: &Device, stages: Vec<Config>) -> Result<TestNightResults> {
        let plan = Plan::from_stages(stages);
        let reel = RenderedFrames::render_with_blanks(&self.night, &device.pool())?;
        let mut results = TestNightResults { records: Vec::new(), tracks: Vec::new() };
        Engine { images: true, ..Engine::new(&plan, device) }.run(reel.play(FRAMES), |event| {
            match event {
                EngineEvent::Frame(record) => results.records.push(record),
                EngineEvent::Track(track) => results.tracks.push(track),
                EngineEvent::Idle | EngineEvent::Snapshot(_) => {}
            }
            Ok(())
        })?;
        Ok(results)
    }
}

fn search() -> Vec<Config> {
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
    ours: &TestNightResults,
    theirs: &TestNightResults,
    limit: f64,
) -> [ToleranceCheck; 2] {
    let (mut pixels, mut unlike, mut errors) = (0.0, 0.0, Vec::new());
    for (ours, theirs) in ours.records.iter().zip(&theirs.records) {
        // Without `shift`, the noise is unknown, and more than one input unit.
        let noise = theirs.conditions.map_or(1.0, |conditions| conditions.noise);
        let (Some(our_image), Some(their_image)) = (&ours.image, &theirs.image) else {
            errors.push(f64::NAN);
            continue;
        };
        for (our_pixel, their_pixel) in our_image.pixels().iter().zip(their_image.pixels()) {
            pixels += 1.0;
            match (our_pixel.is_nan(), their_pixel.is_nan()) {
                (false, false) => errors.push(f64::from((our_pixel - their_pixel) / noise)),
                (ours, theirs) => unlike += f64::from(ours != theirs),
            }
        }
    }
    [
        ToleranceCheck::new(stage, "pixels from the CPU's, sigma RMS", rms(errors.into_iter()), limit),
        ToleranceCheck::new(stage, "pixels blank on one side only, share", unlike / pixels, 0.0001),
    ]
}

/// The share of either side's detections that the other lacks, in place, significance or flux.
fn unmatched_share(ours: &TestNightResults, theirs: &TestNightResults) -> f64 {
    let alike = |a: &Detection, b: &Detection| {
        (a.x - b.x).hypot(a.y - b.y) < 0.05
            && (a.snr / b.snr - 1.0).abs() < 0.02
            && (a.flux / b.flux - 1.0).abs() < 0.02
    };
    let (mut all, mut unmatched) = (0, 0);
    for (ours, theirs) in ours.records.iter().zip(&theirs.records) {
        let [ours, theirs] = [ours, theirs].map(|record| record.detections.as_deref().unwrap_or_default());
        for (one, other) in [(ours, theirs), (theirs, ours)] {
            all += one.len();
            unmatched += one.iter().filter(|a| !other.iter().any(|b| alike(a, b))).count();
        }
    }
    unmatched as f64 / all as f64
}
