use std::iter;

use super::*;
use crate::core::frame::Shape;
use crate::simulate::{RenderedFrames, Scene, SimulatedNight};
use crate::store::STATELESS_INTERVAL;

#[test]
fn in_a_run_the_end_of_a_sequence_brings_no_checkpoint_forward() {
    let (plan, device) = (Plan::load("satellites", &[]).unwrap(), Device::Cpu);
    let scene = Scene { shape: Shape { width: 96, height: 96 }, frames: 12, ..Scene::default() };
    let night = SimulatedNight::new(&scene).unwrap();
    let rendered = RenderedFrames::render(&night, &device.pool()).unwrap();
    let snapshots = |interval: Option<f64>| {
        let pause = iter::from_fn(|| {
            thread::sleep(Duration::from_secs_f64(STATELESS_INTERVAL));
            None
        });
        let (timer, mut count) = (CheckpointTimer::new(interval, true), 0);
        let write = |event| {
            count += u32::from(matches!(event, EngineEvent::Snapshot(_)));
            Ok(())
        };
        let engine = Engine { checkpoints: Some(&timer), ..Engine::new(&plan, &device) };
        engine.run(rendered.play(12).chain(pause), write).unwrap();
        count
    };
    assert_eq!([None, Some(STATELESS_INTERVAL)].map(snapshots), [0, 1]);
}
