//! The self-test and benchmark of `stack`'s sums. What the host makes of them is tested on whole nights.

use std::time::Instant;

use anyhow::Result;

use super::TestWindow;
use crate::backend::Device;
use crate::core::frame::Shape;
use crate::core::statistics::median;
use crate::stages::common::frame_store::{FrameStore, StampCorner, VelocitySearch};
use crate::stages::common::random::philox;
use crate::stages::harness::{ODD_SHAPE, SpeedFigure, TestDevice, ToleranceCheck};

const USUAL_SIZE: Shape = Shape { width: 2048, height: 2048 };
const USUAL_FRAMES: u32 = 32;
/// 13 fans of 5 velocities along each axis.
const TIMED_REACH: i32 = 6;

fn random_pixel(StampCorner { slot, at: [x, y] }: StampCorner) -> (i8, u8) {
    let [signal, weight, ..] = philox(1, [slot, x as u32, y as u32, 0]);
    ((signal as i8).max(-i8::MAX), weight as u8)
}

/// With uneven times, stars that wander, and lines that leave the frame.
fn awkward_sweep(stock: &TestWindow, frames: u32) -> VelocitySearch {
    let times: Vec<f64> = (0..frames).map(|frame| f64::from(frame).powf(1.2)).collect();
    let mut sweep = stock.sweep(&times, 30.0 / times[times.len() - 1]);
    for (number, drift) in (0..).zip(&mut sweep.drifts) {
        let [x, y, ..] = philox(2, [number, 0, 0, 0]);
        *drift = [x, y].map(|word| i32::from(word as i16) / if number % 7 == 0 { 1 } else { 16 });
    }
    sweep
}

/// Of every length up to `frames`, in and around a frame of the odd size.
fn awkward_piles(frames: u32) -> Vec<Vec<StampCorner>> {
    let corner = |pile: u32, slot: u32| {
        let [x, y, ..] = philox(3, [pile, slot, 0, 0]);
        StampCorner { slot, at: [x, y].map(|word| (word % 400) as i32 - 100) }
    };
    (0..=frames).map(|pile| (0..pile).map(|slot| corner(pile, slot)).collect()).collect()
}

pub fn compare(device: &dyn TestDevice) -> Result<Vec<ToleranceCheck>> {
    let stock = TestWindow::new(ODD_SHAPE, USUAL_FRAMES, random_pixel)?;
    let (sweep, piles) = (awkward_sweep(&stock, USUAL_FRAMES), awkward_piles(USUAL_FRAMES));
    let piles: Vec<&[StampCorner]> = piles.iter().map(Vec::as_slice).collect();
    let sums = |frame_store: &dyn FrameStore| Ok((frame_store.sweep(&sweep)?, frame_store.add_up(&piles)?));
    let (ours, theirs) = (stock.on(device.device(), sums)?, stock.on(&Device::Cpu, sums)?);
    Ok(vec![
        ToleranceCheck::new(
            "stack",
            "best sums that differ from the CPU's",
            differences(&ours.0, &theirs.0),
            0.0,
        ),
        ToleranceCheck::new(
            "stack",
            "stamps that differ from the CPU's",
            differences(&ours.1, &theirs.1),
            0.0,
        ),
    ])
}

fn differences<T: PartialEq>(ours: &[T], theirs: &[T]) -> f64 {
    (0..ours.len().max(theirs.len())).filter(|&place| ours.get(place) != theirs.get(place)).count() as f64
}

/// From the host's plan to the best sums in host memory.
pub fn time(device: &dyn TestDevice, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(USUAL_SIZE);
    let stock = TestWindow::new(shape, USUAL_FRAMES, random_pixel)?;
    let sweep = stock.square_sweep(TIMED_REACH);
    let times: Vec<f64> = stock.on(device.device(), |frame_store| {
        let seconds = |_| {
            let start = Instant::now();
            frame_store.sweep(&sweep).map(|_| start.elapsed().as_secs_f64())
        };
        (0..7).map(seconds).collect()
    })?;
    let value = 1e3 * median(times).unwrap_or(f64::NAN);
    Ok(vec![SpeedFigure { name: format!("stack.sweep.{USUAL_FRAMES}x{shape}.65x65"), value, unit: "ms" }])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stages::common::frame_store::{PLOT, STAMP, SWATH_HEIGHT, SWATH_WIDTH, plots, swaths};
    use crate::stages::harness::testing::on_both_back_ends;

    on_both_back_ends!(
        each_plot_gets_its_highest_sum,
        stamps_are_sums_with_zeros_beyond_the_frame,
        a_line_at_any_velocity_keeps_its_light,
        the_longest_window_does_not_overflow,
    );

    fn within(shape: Shape, corner: StampCorner) -> (i32, i32) {
        let [x, y] = corner.at;
        let is_inside = (0..shape.width as i32).contains(&x) && (0..shape.height as i32).contains(&y);
        let (signal, weight) = if is_inside { random_pixel(corner) } else { (0, 0) };
        (signal.into(), weight.into())
    }

    /// One frame at a time, along one of a fan's velocities.
    fn plain_sum(
        shape: Shape,
        sweep: &VelocitySearch,
        pixel: [usize; 2],
        fan: [i32; 2],
        steps: [i32; 2],
    ) -> i32 {
        let swath = pixel[1] / SWATH_HEIGHT * swaths(shape).width + pixel[0] / SWATH_WIDTH;
        let frames = sweep.frames.iter().zip(&sweep.drifts[swath * sweep.frames.len()..]);
        let signals = (0..).zip(frames).map(|(number, (frame, drift))| {
            let quarter = sweep.ends.iter().position(|&end| number < end).unwrap();
            let at = [0, 1].map(|axis| {
                let led = (f64::from(drift[axis] + fan[axis] * frame.lead) / 256.0 + 0.5).floor();
                let stepped = f64::from(steps[axis]) * 8.0 / 3.0 * (quarter as f64 - 1.5) / 4.0;
                pixel[axis] as i32 + (led + stepped.round()) as i32
            });
            within(shape, StampCorner { slot: frame.slot, at }).0
        });
        signals.sum()
    }

    fn each_plot_gets_its_highest_sum(device: &dyn TestDevice) {
        let shape = Shape { width: 70, height: 37 };
        let stock = TestWindow::new(shape, 9, random_pixel).unwrap();
        let mut sweep = awkward_sweep(&stock, 9);
        sweep.fans = sweep.fans.into_iter().step_by(7).collect();
        assert!(sweep.fans.len() >= 3);
        let found = stock.on(device.device(), |frame_store| frame_store.sweep(&sweep)).unwrap();
        assert_eq!(found.len(), plots(shape).pixels());
        for (plot, best) in found.iter().enumerate() {
            let [left, top] = [plot % plots(shape).width, plot / plots(shape).width].map(|at| at * PLOT);
            let highest = |&fan: &[i32; 2]| {
                let lines = (0..PLOT * PLOT).flat_map(|n| (0..25).map(move |step| (n, step)));
                let sum = |(n, step): (usize, i32)| {
                    plain_sum(
                        shape,
                        &sweep,
                        [left + n % PLOT, top + n / PLOT],
                        fan,
                        [step % 5 - 2, step / 5 - 2],
                    )
                };
                lines.map(sum).max().unwrap()
            };
            assert_eq!(Some((best.sum(), best.fan())), sweep.fans.iter().map(highest).zip(0..).max());
        }
    }

    fn stamps_are_sums_with_zeros_beyond_the_frame(device: &dyn TestDevice) {
        let (stock, piles) = (TestWindow::new(ODD_SHAPE, 12, random_pixel).unwrap(), awkward_piles(12));
        let lists: Vec<&[StampCorner]> = piles.iter().map(Vec::as_slice).collect();
        let stamps = stock.on(device.device(), |frame_store| frame_store.add_up(&lists)).unwrap();
        assert_eq!(stamps.len(), piles.len());
        for (pile, stamp) in piles.iter().zip(stamps) {
            for (x, y) in (0..STAMP * STAMP).map(|n| (n % STAMP, n / STAMP)) {
                let moved = |&StampCorner { slot, at }| StampCorner {
                    slot,
                    at: [at[0] + x as i32, at[1] + y as i32],
                };
                let pixels = pile.iter().map(|corner| within(ODD_SHAPE, moved(corner)));
                let sums = pixels.fold((0, 0), |sums, pixel| (sums.0 + pixel.0, sums.1 + pixel.1));
                assert_eq!((stamp.signal[y][x].into(), stamp.weight[y][x].into()), sums);
            }
        }
    }

    /// A star of 3 pixels' FWHM has a sigma of 1.8 in a significance image.
    fn a_line_at_any_velocity_keeps_its_light(device: &dyn TestDevice) {
        let shape = Shape { width: 128, height: 128 };
        let times: Vec<f64> = (0..32).map(|n| f64::from(n + 3 * (n / 10)) + 0.3 * f64::from(n % 3)).collect();
        for turn in (0..12).map(f64::from) {
            let (sin, cos) = (2.4 * turn).sin_cos();
            let spot = |StampCorner { slot, at: [x, y] }| {
                let way = 0.18 * turn * (times[slot as usize] - 20.0);
                let off =
                    (f64::from(x) - 63.3 - way * cos).hypot(f64::from(y) - 64.0 + 0.1 * turn - way * sin);
                ((100.0 * (-0.5 * (off / 1.8).powi(2)).exp()).round() as i8, 1)
            };
            let stock = TestWindow::new(shape, 32, spot).unwrap();
            let best = stock
                .on(device.device(), |frame_store| frame_store.sweep(&stock.sweep(&times, 2.0)))
                .unwrap();
            let share = f64::from(best.iter().max().unwrap().sum()) / 3200.0;
            assert!((0.85..=1.0).contains(&share), "{share} at turn {turn}");
        }
    }

    fn the_longest_window_does_not_overflow(device: &dyn TestDevice) {
        for signal in [i8::MAX, -i8::MAX] {
            let stock = TestWindow::new(ODD_SHAPE, 128, |_| (signal, u8::MAX)).unwrap();
            let best =
                stock.on(device.device(), |frame_store| frame_store.sweep(&stock.square_sweep(0))).unwrap();
            assert_eq!(best[8 * plots(ODD_SHAPE).width + 8].sum(), 128 * i32::from(signal));
        }
    }
}
