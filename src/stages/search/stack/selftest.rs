//! The self-test and benchmark of `stack`'s sums. What the host makes of them is tested on whole nights.

use std::array::from_fn;
use std::time::Instant;

use anyhow::Result;
use bytesize::ByteSize;
use rayon::prelude::*;

use super::config::Config;
use super::cpu::Cpu;
use super::cuda::Cuda;
use super::frame_store::{FrameStore, SUBPIXELS, StampCorner, SubpixelCorner};
use super::seed_fit::SeedPath;
use super::summed_frames::SummedFrames;
use super::window::{StackWindow, StoredFrame};
use crate::backend::cuda::{GpuStreams, StreamMode};
use crate::backend::{Device, cpu, cuda};
use crate::core::frame::Shape;
use crate::core::layout::ImageLayout;
use crate::core::statistics::median;
use crate::stages::common::random::philox;
use crate::stages::harness::{ODD_SHAPE, SpeedFigure, TestDevice, ToleranceCheck};

const USUAL_SIZE: Shape = Shape { width: 2048, height: 2048 };
const USUAL_FRAMES: u32 = 32;
/// 13 blocks of 5 velocities along each axis.
const TIMED_RADIUS: i32 = 6;

type VelocitySearch = (SummedFrames, Vec<[i32; 2]>);

/// One window of frames, written directly into the first slots.
struct TestWindow {
    config: Config,
    stage: Cpu,
}

impl TestWindow {
    /// `pixel` gives the psi and phi that are stored at a position.
    fn new(shape: Shape, frames: u32, pixel: impl Fn(StampCorner) -> (i8, u8) + Sync) -> Result<Self> {
        let config = Config { frames, memory: ByteSize(0), ..Config::default() };
        let mut stage = cpu::CpuArena::build(|arena| Cpu::new(&config, shape, arena))?;
        for slot in 0..frames {
            stage.rows(slot).for_each(|(y, psis, phis)| {
                for x in 0..shape.width {
                    (psis[x], phis[x]) = pixel(StampCorner { slot, position: [x as i32, y as i32] });
                }
            });
        }
        Ok(Self { config, stage })
    }

    /// What `plan` makes of frames that were taken at these times, in a field that holds still, up to a speed.
    fn planned<T>(&self, times: &[f64], wanted_speed: f64, plan: impl Fn(&StackWindow) -> T) -> T {
        let exposure = |(slot, &time)| StoredFrame { time, slot, ..StoredFrame::default() };
        let exposures: &[StoredFrame] = &Vec::from_iter((0..).zip(times).map(exposure));
        let (size, layout) = (times.len(), &ImageLayout::whole(self.stage.layout.shape()));
        plan(&StackWindow {
            target_squares: None,
            star_sigma: 1.0,
            exposures,
            frames: 0..size,
            layout,
            size,
            false_tracks: 1.0,
            interval: 1.0,
            wanted_speed,
        })
    }

    /// The frames and the velocity blocks of such a search.
    fn velocity_search(&self, times: &[f64], speed: f64) -> VelocitySearch {
        self.planned(times, speed, |window| (window.summed_frames(), window.velocity_blocks()))
    }

    /// The search at an even cadence, over a square of velocity blocks of this radius.
    fn square_search(&self, radius: i32) -> VelocitySearch {
        let times: Vec<f64> = (0..self.config.frames).map(f64::from).collect();
        let blocks = (-radius..=radius).flat_map(|y| (-radius..=radius).map(move |x| [x, y])).collect();
        (self.velocity_search(&times, 1.0).0, blocks)
    }

    /// Puts the frames on a device, and works on them there.
    fn on_device<T>(&self, device: &Device, work: impl FnOnce(&dyn FrameStore) -> Result<T>) -> Result<T> {
        let Device::Cuda(gpu) = device else { return work(&&self.stage) };
        let shape = self.stage.layout.shape();
        let (_memory, copy) = cuda::CudaArena::build(gpu, |arena| Cuda::new(&self.config, shape, arena))?;
        let streams = GpuStreams::new(gpu, StreamMode::Single)?;
        work(&copy.copied_from(&self.stage, &streams)?)
    }
}

fn random_pixel(StampCorner { slot, position: [x, y] }: StampCorner) -> (i8, u8) {
    let [psi, phi, ..] = philox(1, [slot, x as u32, y as u32, 0]);
    ((psi as i8).max(-i8::MAX), phi as u8)
}

/// Four numbers from -1 to 1.
fn random_shares(counter: [u32; 4]) -> [f32; 4] {
    philox(4, counter).map(|word| f32::from(word as i16) / 32768.0)
}

/// With uneven times, a field that warps and jumps, and paths that leave the frame.
fn awkward_search(window: &TestWindow, frames: u32) -> VelocitySearch {
    let times: Vec<f64> = (0..frames).map(|frame| f64::from(frame).powf(1.2)).collect();
    let (mut summed, blocks) = window.velocity_search(&times, 30.0 / times[times.len() - 1]);
    for frame in &mut summed.frames {
        let pixels = if frame.slot % 7 == 0 { 100.0 } else { 3.0 };
        let share = |axis: usize, term: usize| random_shares([frame.slot, term as u32, 1, 0])[axis];
        frame.drift = from_fn(|axis| from_fn(|term| pixels * share(axis, term)));
    }
    (summed, blocks)
}

/// In and around a frame of the odd size.
fn awkward_seeds() -> Vec<SeedPath> {
    let seed = |number: u32| {
        let [x, y, across, down] = random_shares([number, 0, 0, 0]).map(|part| 200.0 * part);
        SeedPath { position: [x + 100.0, y + 100.0], travel: [across, down] }
    };
    (0..500).map(seed).collect()
}

/// Of every length up to `frames`, in and around a frame of the odd size.
fn awkward_coadds(frames: u32) -> Vec<Vec<SubpixelCorner>> {
    let corner = |coadd: u32, slot: u32| {
        let [x, y, across, down] = philox(3, [coadd, slot, 0, 0]);
        let pixel = StampCorner { slot, position: [x, y].map(|word| (word % 400) as i32 - 100) };
        SubpixelCorner { pixel, offset: [across, down].map(|word| word % SUBPIXELS) }
    };
    (0..=frames).map(|coadd| (0..coadd).map(|slot| corner(coadd, slot)).collect()).collect()
}

pub fn compare(device: &dyn TestDevice) -> Result<Vec<ToleranceCheck>> {
    let window = TestWindow::new(ODD_SHAPE, USUAL_FRAMES, random_pixel)?;
    let ((frames, blocks), coadds) = (awkward_search(&window, USUAL_FRAMES), awkward_coadds(USUAL_FRAMES));
    let coadds: Vec<&[SubpixelCorner]> = coadds.iter().map(Vec::as_slice).collect();
    let sums = |store: &dyn FrameStore| {
        Ok((
            store.search_velocities(&frames, &blocks)?,
            store.coadd(&coadds)?.to_vec(),
            store.fit_seeds(&frames, &awkward_seeds())?,
        ))
    };
    let (ours, theirs) = (window.on_device(device.device(), sums)?, window.on_device(&Device::Cpu, sums)?);
    let check = |what, count| ToleranceCheck::new("stack", what, count, 0.0);
    Ok(vec![
        check("best sums that differ from the CPU's", differences(&ours.0, &theirs.0)),
        check("stamps that differ from the CPU's", differences(&ours.1, &theirs.1)),
        check("fits of seeds that differ from the CPU's", differences(&ours.2, &theirs.2)),
    ])
}

fn differences<T: PartialEq>(ours: &[T], theirs: &[T]) -> f64 {
    (0..ours.len().max(theirs.len())).filter(|&place| ours.get(place) != theirs.get(place)).count() as f64
}

/// From the host's plan to the best sums in host memory.
pub fn time(device: &dyn TestDevice, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(USUAL_SIZE);
    let window = TestWindow::new(shape, USUAL_FRAMES, random_pixel)?;
    let (frames, blocks) = window.square_search(TIMED_RADIUS);
    let times: Vec<f64> = window.on_device(device.device(), |store| {
        let seconds = |_| {
            let start = Instant::now();
            store.search_velocities(&frames, &blocks).map(|_| start.elapsed().as_secs_f64())
        };
        (0..7).map(seconds).collect()
    })?;
    let value = 1e3 * median(times).unwrap_or(f64::NAN);
    Ok(vec![SpeedFigure { name: format!("stack.sweep.{USUAL_FRAMES}x{shape}.65x65"), value, unit: "ms" }])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stages::harness::testing::on_both_back_ends;
    use crate::stages::search::stack::coadd::{CoaddSpec, with_coadds};
    use crate::stages::search::stack::frame_store::*;

    on_both_back_ends!(
        each_cell_gets_its_highest_sum,
        stamps_are_interpolated_sums_with_zeros_beyond_the_frame,
        a_mover_at_any_velocity_keeps_its_signal,
        a_seed_is_led_to_the_mover_beside_it,
        a_mover_between_pixels_is_coadded_without_loss,
        the_longest_window_does_not_overflow,
    );

    fn best_sums(
        window: &TestWindow,
        device: &dyn TestDevice,
        (frames, blocks): &VelocitySearch,
    ) -> Vec<BestVelocitySum> {
        window.on_device(device.device(), |store| store.search_velocities(frames, blocks)).unwrap()
    }

    fn within(shape: Shape, corner: StampCorner) -> (i32, i32) {
        let [x, y] = corner.position;
        let is_inside = (0..shape.width as i32).contains(&x) && (0..shape.height as i32).contains(&y);
        let (psi, phi) = if is_inside { random_pixel(corner) } else { (0, 0) };
        (psi.into(), phi.into())
    }

    /// One frame at a time, along one of a block's velocities.
    fn plain_sum(
        shape: Shape,
        summed: &SummedFrames,
        pixel: [usize; 2],
        block: [i32; 2],
        steps: [i32; 2],
    ) -> i32 {
        let sides = [STACK_TILE_WIDTH, STACK_TILE_HEIGHT];
        let centre = from_fn(|axis| (pixel[axis] / sides[axis] * sides[axis] + sides[axis] / 2) as f32);
        let psis = (0..).zip(&summed.frames).map(|(number, frame)| {
            let quarter = summed.eighth_ends.iter().position(|&end| number < end).unwrap() / 2;
            let position = [0, 1].map(|axis| {
                let drift = f64::from(frame.locate(shape, centre)[axis] - centre[axis]);
                let shifted = (drift + f64::from(block[axis]) * BLOCK_STEP * f64::from(frame.share)).round();
                let stepped = f64::from(steps[axis]) * 8.0 / 3.0 * (quarter as f64 - 1.5) / 4.0;
                pixel[axis] as i32 + (shifted + stepped.round()) as i32
            });
            within(shape, StampCorner { slot: frame.slot, position }).0
        });
        psis.sum()
    }

    fn each_cell_gets_its_highest_sum(device: &dyn TestDevice) {
        let shape = Shape { width: 70, height: 37 };
        let window = TestWindow::new(shape, 9, random_pixel).unwrap();
        let (frames, blocks) = awkward_search(&window, 9);
        let search = (frames, Vec::from_iter(blocks.into_iter().step_by(7)));
        let (frames, blocks) = &search;
        assert!(blocks.len() >= 3);
        let found = best_sums(&window, device, &search);
        assert_eq!(found.len(), cells(shape).pixels());
        for (cell, best) in found.iter().enumerate() {
            let [left, top] =
                [cell % cells(shape).width, cell / cells(shape).width].map(|index| index * STACK_CELL);
            let highest = |&block: &[i32; 2]| {
                let paths = (0..STACK_CELL * STACK_CELL).flat_map(|n| (0..25).map(move |step| (n, step)));
                let sum = |(n, step): (usize, i32)| {
                    let pixel = [left + n % STACK_CELL, top + n / STACK_CELL];
                    plain_sum(shape, frames, pixel, block, [step % 5 - 2, step / 5 - 2])
                };
                paths.map(sum).max().unwrap()
            };
            assert_eq!(Some((best.sum(), best.block())), blocks.iter().map(highest).zip(0..).max());
        }
    }

    fn stamps_are_interpolated_sums_with_zeros_beyond_the_frame(device: &dyn TestDevice) {
        let (window, coadds) = (TestWindow::new(ODD_SHAPE, 12, random_pixel).unwrap(), awkward_coadds(12));
        let lists: Vec<&[SubpixelCorner]> = coadds.iter().map(Vec::as_slice).collect();
        let stamps = window.on_device(device.device(), |store| Ok(store.coadd(&lists)?.to_vec())).unwrap();
        assert_eq!(stamps.len(), coadds.len());
        for (coadd, stamp) in coadds.iter().zip(stamps) {
            for (x, y) in (0..COADD_SIDE * COADD_SIDE).map(|n| (n % COADD_SIDE, n / COADD_SIDE)) {
                let share = |corner: &SubpixelCorner, steps: [i32; 2]| {
                    let weight = |axis: usize| 16 - (corner.offset[axis] as i32 - 16 * steps[axis]).abs();
                    let position =
                        from_fn(|axis| corner.pixel.position[axis] + [x, y][axis] as i32 + steps[axis]);
                    let (psi, phi) = within(ODD_SHAPE, StampCorner { position, ..corner.pixel });
                    (weight(0) * weight(1) * psi, weight(0) * weight(1) * phi)
                };
                let around = [[0, 0], [0, 1], [1, 0], [1, 1]];
                let pixels = coadd.iter().flat_map(|corner| around.map(|steps| share(corner, steps)));
                let sums = pixels.fold((0, 0), |sums, pixel| (sums.0 + pixel.0, sums.1 + pixel.1));
                assert_eq!((stamp.psi[y][x], stamp.phi[y][x]), sums);
            }
        }
    }

    /// A star of 3 pixels' FWHM has a sigma of 1.8 in a significance image.
    fn a_mover_at_any_velocity_keeps_its_signal(device: &dyn TestDevice) {
        let shape = Shape { width: 128, height: 128 };
        let times: Vec<f64> = (0..32).map(|n| f64::from(n + 3 * (n / 10)) + 0.3 * f64::from(n % 3)).collect();
        for turn in (0..12).map(f64::from) {
            let (sin, cos) = (2.4 * turn).sin_cos();
            let spot = |StampCorner { slot, position: [x, y] }| {
                let way = 0.18 * turn * (times[slot as usize] - 20.0);
                let off =
                    (f64::from(x) - 63.3 - way * cos).hypot(f64::from(y) - 64.0 + 0.1 * turn - way * sin);
                ((100.0 * (-0.5 * (off / 1.8).powi(2)).exp()).round() as i8, 1)
            };
            let window = TestWindow::new(shape, 32, spot).unwrap();
            let best = best_sums(&window, device, &window.velocity_search(&times, 2.0));
            let share = f64::from(best.iter().max().unwrap().sum()) / 3200.0;
            assert!((0.85..=1.0).contains(&share), "{share} at turn {turn}");
        }
    }

    fn a_seed_is_led_to_the_mover_beside_it(device: &dyn TestDevice) {
        let (shape, times) = (Shape { width: 128, height: 96 }, Vec::from_iter((0..96).map(f64::from)));
        let truth = SeedPath { position: [60.0, 50.0], travel: [74.0, -31.0] };
        let drift = |slot: u32| [0.1 * slot as f32, 0.0];
        let spot = |StampCorner { slot, position }| {
            let share = (slot as f32 - 47.5) / 96.0;
            let [x, y] = from_fn(|axis| {
                position[axis] as f32 - truth.position[axis] - share * truth.travel[axis] - drift(slot)[axis]
            });
            ((100.0 * (-0.5 * (x.hypot(y) / 1.8).powi(2)).exp()).round() as i8, 7)
        };
        let window = TestWindow::new(shape, 96, spot).unwrap();
        let mut frames = window.planned(&times, 1.0, |window| window.summed_frames());
        frames.frames.iter_mut().for_each(|frame| frame.drift[0][0] = drift(frame.slot)[0]);
        let seeds = [truth, SeedPath { position: [64.0, 47.0], travel: [68.0, -27.0] }];
        let fits = window.on_device(device.device(), |store| store.fit_seeds(&frames, &seeds)).unwrap();
        for (fit, seed) in fits.iter().zip(&seeds) {
            assert_eq!((fit.path(seed).position, fit.path(seed).travel), (truth.position, truth.travel));
            assert!(fit.psi > 90 * 96 && fit.phi == 7 * 96, "{fit:?}");
        }
    }

    fn a_mover_between_pixels_is_coadded_without_loss(device: &dyn TestDevice) {
        let star_sigma = 1.1;
        let place = |slot: u32| [40.0 + 0.37 * f64::from(slot), 30.0 + 0.61 * f64::from(slot)];
        let spot = |StampCorner { slot, position }| {
            let [x, y] = from_fn(|axis| f64::from(position[axis]) - place(slot)[axis]);
            (
                (4.0 * f64::from(PSI_UNIT) * (-(0.5 * x.hypot(y) / star_sigma).powi(2)).exp()).round() as i8,
                PHI_UNIT as u8,
            )
        };
        let window = TestWindow::new(Shape { width: 96, height: 80 }, 25, spot).unwrap();
        let frames =
            Vec::from_iter((0..25).map(|slot| StoredFrame { slot, star_sigma, ..Default::default() }));
        let spec = |_: &()| vec![CoaddSpec::new(&frames, 0..25, |frame| place(frame.slot))];
        let peak =
            |store: &dyn FrameStore| with_coadds(store, &[()], spec, |_, coadds| coadds[0].sample([0.0; 2]));
        let significance = window.on_device(device.device(), peak).unwrap()[0].significance();
        assert!((significance - 20.0).abs() < 0.15, "{significance}");
    }

    fn the_longest_window_does_not_overflow(device: &dyn TestDevice) {
        for psi in [i8::MAX, -i8::MAX] {
            let window = TestWindow::new(ODD_SHAPE, 128, |_| (psi, u8::MAX)).unwrap();
            let best = best_sums(&window, device, &window.square_search(0));
            assert_eq!(best[8 * cells(ODD_SHAPE).width + 8].sum(), 128 * i32::from(psi));
        }
    }
}
