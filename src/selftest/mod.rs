//! Runs the stages' self-tests through the engine, for `doctor`, `bench` and the unit tests.

pub mod doctor;

use std::sync::Arc;

use anyhow::{Context, Result};

use crate::backend::Device;
use crate::core::frame::{FrameOrigin, FrameRecord, RawImage, SampleEncoding, SampleType, Shape, Track};
use crate::core::statistics::median;
use crate::engine::{Engine, EngineEvent};
use crate::pipeline::Plan;
use crate::sources::{Bookmark, FeedFrame};
use crate::stages::harness::{SelfTest, TestCase, TestDevice, TestStage};
use crate::stages::{Config, SELF_TESTS};

/// Timed runs, after one that warms up. Work that takes over a second gets one.
const TIMED_RUNS: usize = 7;

/// Every self-test, in the order that `doctor` runs them. The two simplest stages go first, since a failure
/// there points at the device.
pub fn all() -> Vec<SelfTest> {
    let mut tests = SELF_TESTS.to_vec();
    tests.sort_by_key(|test| !["add", "noise"].contains(&test.name));
    tests
}

impl TestDevice for Device {
    fn device(&self) -> &Device {
        self
    }

    fn run(&self, case: &TestCase) -> Result<Vec<FrameRecord>> {
        let plan = plan(case)?;
        plan.layouts(case.shape)?;
        let frames = (0..).zip(&case.frames).map(|(index, pixels)| FeedFrame {
            origin: FrameOrigin { index, ..FrameOrigin::default() },
            image: raw_image(case.shape, pixels, self),
            bookmark: Bookmark::default(),
        });
        Ok(run_engine(&plan, self, frames)?.records)
    }

    fn run_on_cpu(&self, case: &TestCase) -> Result<Vec<FrameRecord>> {
        Self::Cpu.run(case)
    }

    fn seconds(&self, case: &TestCase) -> Result<f64> {
        let (plan, pixels) = (plan(case)?, case.frames.first().context("there is no frame to time")?);
        let mut timer = Engine::new(&plan, self).stage_timer(&raw_image(case.shape, pixels, self)?)?;
        let runs = if timer()? > 1.0 { 1 } else { TIMED_RUNS };
        let times = (0..runs).map(|_| timer()).collect::<Result<Vec<_>>>()?;
        Ok(median(times).unwrap_or(f64::NAN))
    }
}

/// All that a run gave. The records have their images.
struct TestRunResults {
    records: Vec<FrameRecord>,
    tracks: Vec<Track>,
}

fn run_engine(
    plan: &Plan,
    device: &Device,
    frames: impl Iterator<Item = FeedFrame>,
) -> Result<TestRunResults> {
    let mut results = TestRunResults { records: Vec::new(), tracks: Vec::new() };
    Engine { images: true, ..Engine::new(plan, device) }.run(frames, |event| {
        match event {
            EngineEvent::Frame(record) => results.records.push(record),
            EngineEvent::Track(track) => results.tracks.push(track),
            EngineEvent::Rejection(_)
            | EngineEvent::Survey(_)
            | EngineEvent::Idle
            | EngineEvent::Progress(_)
            | EngineEvent::Snapshot(_) => {}
        }
        Ok(())
    })?;
    Ok(results)
}

fn plan(case: &TestCase) -> Result<Plan> {
    let config = |stage: &TestStage| match stage {
        TestStage::Op(op) => Config::from_op(&**op).context("the op is not registered"),
        #[cfg(test)]
        TestStage::Toml(options) => {
            let mut config: Config = options.parse::<toml::Value>()?.try_into()?;
            config.load(&crate::sources::Config::default()).map(|()| config)
        }
    };
    Ok(Plan::from_stages(case.stages.iter().map(config).collect::<Result<_>>()?))
}

fn raw_image(shape: Shape, pixels: &[f32], device: &Device) -> Result<Arc<RawImage>> {
    let mut bytes = device.pool().take(size_of_val(pixels))?;
    bytes.copy_from_slice(bytemuck::cast_slice(pixels));
    Ok(Arc::new(RawImage { shape, encoding: SampleEncoding::plain(SampleType::F32), bytes }))
}

/// Ops that alter the frame, before and after a search.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulate::{Scene, ScenePreset, SimulatedNight};
    use crate::stages::common::operand::ImageOperand;
    use crate::stages::harness::*;
    use crate::stages::ops::add;

    on_both_back_ends!(a_stage_after_the_search_leaves_it_alone, noise_is_the_same_on_every_pass);

    /// `doctor` runs these only where there is a GPU, and `kernel` runs nowhere else.
    #[test]
    fn every_self_test_passes_on_the_cpu_and_can_be_timed() {
        for test in all().into_iter().filter(|test| test.name != "kernel") {
            let checks = (test.compare)(&Device::Cpu).unwrap();
            assert!(!checks.is_empty(), "{}", test.name);
            checks.iter().for_each(|check| assert!(check.passed(), "{check}"));
            let figures = (test.time)(&Device::Cpu, Some(Shape { width: 40, height: 30 })).unwrap();
            assert!(figures[0].name.starts_with(test.name) && figures[0].value > 0.0, "{}", test.name);
        }
    }

    /// A search with `extra` at `index` among its stages. A jump in the pointing makes the executor halt.
    fn search(index: usize, extra: &[TestStage]) -> TestCase {
        let scene = Scene { shape: ODD_SHAPE, frames: 24, movers: 3, snr: 20.0, ..ScenePreset::All.into() };
        let night = SimulatedNight::new(&scene).unwrap();
        let frames = (0..24).map(|frame| night.render(frame).into_iter().map(f32::from).collect()).collect();
        let mut stages =
            Vec::from(["type = 'shift'", "type = 'whiten'", "type = 'detect'"].map(TestStage::from));
        stages.splice(index..index, extra.iter().cloned());
        TestCase { stages, shape: ODD_SHAPE, frames }
    }

    fn a_stage_after_the_search_leaves_it_alone(device: &dyn TestDevice) {
        let plain = device.run(&search(0, &[])).unwrap();
        let with = Some(ImageOperand::new(ODD_SHAPE, vec![-400.0; ODD_SHAPE.pixels()]));
        let altered = device.run(&search(3, &[add::Config { with, scale: -2.5 }.into()])).unwrap();
        assert!(plain.iter().zip(&altered).all(|(plain, altered)| plain.detections == altered.detections));
        let expected: Vec<f64> = pixels(&plain).iter().map(|pixel| pixel + 1000.0).collect();
        assert!(max_error(&pixels(&altered), &expected) < 1e-6);
    }

    fn noise_is_the_same_on_every_pass(device: &dyn TestDevice) {
        let noise = ["type = 'noise', sigma = 20".into()];
        let noisy = device.run(&TestCase { stages: noise.to_vec(), ..search(0, &[]) }).unwrap();
        let frames =
            noisy.iter().flat_map(|record| &record.image).map(|image| image.pixels().to_vec()).collect();
        let beforehand = device.run(&TestCase { frames, ..search(0, &[]) }).unwrap();
        assert_eq!(max_error(&pixels(&device.run(&search(0, &noise)).unwrap()), &pixels(&beforehand)), 0.0);
    }
}
