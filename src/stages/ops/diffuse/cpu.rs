//! The steps on the CPU: one sweep each, from one field into another.

use std::mem;

use anyhow::Result;
use bytemuck::Zeroable;
use multiversion::multiversion;
use num_traits::{AsPrimitive, Float};
use rayon::prelude::*;

use super::{Config, EdgeValues, PixelSelection};
use crate::backend::cpu::{self, CpuArena};
use crate::core::frame::Shape;
use crate::stages::common::image_view::finite_or_blank;
use crate::stages::common::workspace::CpuFrame;
use crate::stages::common::{CpuStage, Pass};

/// `f32` or `f64`.
pub trait Real: Float + From<f32> + AsPrimitive<f32> + Zeroable + Send + Sync {
    /// The nearest one.
    fn near(value: f64) -> Self;
}

impl Real for f32 {
    fn near(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    fn near(value: f64) -> Self {
        value
    }
}

/// The stage on the CPU. A field is the frame with one ring around it, for the boundary.
pub struct Cpu<T> {
    config: Config,
    pitch: usize,
    field: Vec<T>,
    next: Vec<T>,
}

impl<T: Real> Cpu<T> {
    pub fn new(config: &Config, shape: Shape, arena: &mut CpuArena) -> Result<Self> {
        let (pitch, rows) = (shape.width + 2, shape.height + 2);
        let (field, next) = (arena.zeros(pitch * rows)?, arena.zeros(pitch * rows)?);
        Ok(Self { config: config.clone(), pitch, field, next })
    }

    /// Into both fields, since steps write only the pixels that change.
    fn enter(&mut self, image: &[f32], Shape { width, height }: Shape) {
        let EdgeValues { top, bottom, left, right } = self.config.boundary.edges();
        let rows = cpu::rows(&mut self.field, self.pitch).zip(self.next.par_chunks_mut(self.pitch));
        rows.for_each(|((y, row), twin)| {
            if y == 0 || y > height {
                row.fill(T::near(if y == 0 { top } else { bottom }));
            } else {
                (row[0], row[width + 1]) = (T::near(left), T::near(right));
                let pixels = &image[(y - 1) * width..][..width];
                row[1..].iter_mut().zip(pixels).for_each(|(value, &pixel)| *value = pixel.into());
            }
            twin.copy_from_slice(row);
        });
    }

    /// `advance` gets a row's number, that row of the field between its neighbours, and its next pixels.
    fn take_steps(&mut self, height: usize, advance: impl Fn(usize, [&[T]; 3], &mut [T]) + Sync) {
        let pitch = self.pitch;
        for _ in 0..self.config.steps {
            cpu::rows(&mut self.next[pitch..][..height * pitch], pitch).for_each(|(y, next)| {
                let rows = [0, 1, 2].map(|down| &self.field[(y + down) * pitch..][..pitch]);
                advance(y, rows, &mut next[1..pitch - 1]);
            });
            mem::swap(&mut self.field, &mut self.next);
        }
    }
}

impl<T: Real> CpuStage for Cpu<T> {
    fn process(&mut self, _pass: Pass, frame: &mut CpuFrame) {
        let (Shape { width, height }, rate) = (frame.shape, T::near(self.config.rate));
        self.enter(&frame.image, frame.shape);
        match self.config.only {
            PixelSelection::Known => self.take_steps(height, |_, rows, next| smooth(rate, rows, next)),
            PixelSelection::Blank => {
                let blanks = |(_, row): (_, &mut [f32])| cpu::positions(row, f32::is_nan);
                let holes: Vec<_> = cpu::rows(&mut frame.image, width).map(blanks).collect();
                self.take_steps(height, |y, rows, next| fill(rate, holes[y].as_slice(), rows, next));
            }
        }
        cpu::rows(&mut frame.image, width).for_each(|(y, row)| {
            let values = &self.field[(y + 1) * self.pitch + 1..];
            row.iter_mut().zip(values).for_each(|(pixel, value)| *pixel = finite_or_blank(value.as_()));
        });
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn smooth<T: Real>(rate: T, [above, row, below]: [&[T]; 3], next: &mut [T]) {
    let width = next.len();
    let (left, here, right) = (&row[..width], &row[1..][..width], &row[2..][..width]);
    let (up, down) = (&above[1..][..width], &below[1..][..width]);
    for x in 0..width {
        next[x] = advanced(rate, here[x], [left[x], right[x], up[x], down[x]]);
    }
}

/// A blank starts at the mean of its known neighbours, as soon as it has any.
fn fill<T: Real>(rate: T, holes: &[usize], [above, row, below]: [&[T]; 3], next: &mut [T]) {
    for &x in holes {
        let (here, around) = (row[x + 1], [row[x], row[x + 2], above[x + 1], below[x + 1]]);
        next[x] = if here.is_nan() { known_mean(around) } else { advanced(rate, here, around) };
    }
}

fn known_mean<T: Real>(values: [T; 4]) -> T {
    let known = values.into_iter().filter(|value| !value.is_nan());
    let (sum, count) =
        known.fold((T::zero(), T::zero()), |(sum, count), value| (sum + value, count + T::one()));
    sum / count
}

#[inline(always)]
fn advanced<T: Real>(rate: T, here: T, [left, right, up, down]: [T; 4]) -> T {
    let rise = |to: T| if to.is_nan() { T::zero() } else { to - here };
    here + rate * ((rise(left) + rise(right)) + (rise(up) + rise(down)))
}
