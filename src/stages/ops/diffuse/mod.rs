//! `diffuse`: the heat equation by the explicit scheme, `u += rate * (left + right + up + down - 4 u)`.
//!
//! No heat flows to or from a blank. So a reflecting boundary is a ring of blanks around the frame, and
//! a fixed one is a ring of values that never change.

pub mod selftest;

use std::mem;

use anyhow::ensure;
use bytemuck::Zeroable;
use multiversion::multiversion;
use num_traits::{AsPrimitive, Float};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::cpu;
use crate::stages::common::image_view::finite_or_blank;
use crate::stages::op::prelude::*;

/// Beyond this rate a chequered pattern grows with every step.
const MAX_STABLE_RATE: f64 = 0.25;
/// Sums of boundary values this large still fit an `f32`.
const MAX_EDGE_VALUE: f64 = 1e30;
/// Steps per launch on a GPU, and so the width of the border that a block reads around its tile.
const DIFFUSE_HALO: usize = 8;
/// Side of the tile that a block advances, in pixels.
const DIFFUSE_TILE: usize = 48;
/// The kernels index a field with 32 bits.
const MAX_FIELD_PIXELS: usize = 1 << 30;

/// Smooths the frame by the heat equation, or fills its blank pixels from their surroundings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Steps per frame. They smooth as a Gaussian of sqrt(2 x rate x steps) pixels does.
    #[schemars(range(min = 0, max = 100_000))]
    pub steps: u32,
    /// The share of a difference between neighbours that flows in one step; at most 0.25.
    #[schemars(range(min = 0.0))]
    pub rate: f64,
    /// Of the steps. The result is stored in 32 bits.
    pub precision: FloatPrecision,
    /// "reflect", or the values held just outside the frame, as in { top = 1, bottom = 0, left = 0,
    /// right = 0 }. A side that is left out is held at 0.
    pub boundary: BoundaryCondition,
    /// The pixels that change.
    pub only: DiffusedPixels,
}

/// The type that the steps are taken in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum FloatPrecision {
    /// The faster.
    F32,
    /// For thousands of steps.
    F64,
}

/// The pixels that change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum DiffusedPixels {
    /// Smooths the pixels that have a value. Blanks stay blank, and no heat crosses them.
    Known,
    /// Fills blanks up to `steps` pixels from a known one, and leaves the rest alone.
    Blank,
}

/// What lies outside the frame.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "boundary is \"reflect\", or a table of numbers for top, bottom, left and right"
)]
#[schemars(inline)]
pub enum BoundaryCondition {
    Named(NamedBoundaryCondition),
    Fixed(BoundaryValues),
}

/// A boundary that needs no values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum NamedBoundaryCondition {
    /// No heat leaves the frame.
    Reflect,
}

/// The values just outside the frame; `top` is above row 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(inline)]
pub struct BoundaryValues {
    pub top: f64,
    pub bottom: f64,
    pub left: f64,
    pub right: f64,
}

impl BoundaryCondition {
    fn edges(self) -> BoundaryValues {
        match self {
            Self::Named(NamedBoundaryCondition::Reflect) => {
                BoundaryValues { top: f64::NAN, bottom: f64::NAN, left: f64::NAN, right: f64::NAN }
            }
            Self::Fixed(edges) => edges,
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        let boundary = BoundaryCondition::Named(NamedBoundaryCondition::Reflect);
        Self { steps: 10, rate: 0.2, precision: FloatPrecision::F32, boundary, only: DiffusedPixels::Known }
    }
}

impl Op for Config {
    fn validate(&self, _earlier: &[&str]) -> Result<(), String> {
        if self.rate > MAX_STABLE_RATE {
            return Err(format!(
                "rate = {} is unstable; keep it to {MAX_STABLE_RATE} or less, and take more steps",
                self.rate
            ));
        }
        match self.boundary {
            BoundaryCondition::Fixed(BoundaryValues { top, bottom, left, right })
                if ![top, bottom, left, right].iter().all(|edge| edge.abs() <= MAX_EDGE_VALUE) =>
            {
                Err(format!("boundary takes numbers from -{MAX_EDGE_VALUE:e} to {MAX_EDGE_VALUE:e}"))
            }
            _ => Ok(()),
        }
    }

    fn on_cpu(&self, layout: &ImageLayout, arena: &mut CpuArena) -> Result<Option<Box<dyn CpuStage>>> {
        Ok(Some(match self.precision {
            FloatPrecision::F32 => Box::new(Cpu::<f32>::new(self, layout.shape, arena)?),
            FloatPrecision::F64 => Box::new(Cpu::<f64>::new(self, layout.shape, arena)?),
        }))
    }

    fn on_cuda(&self, layout: &ImageLayout, arena: &mut CudaArena) -> Result<Option<Box<dyn CudaStage>>> {
        Ok(Some(Box::new(Cuda::new(self, layout.shape, arena)?)))
    }
}

/// `f32` or `f64`.
trait Real: Float + From<f32> + AsPrimitive<f32> + Zeroable + Send + Sync {}
impl Real for f32 {}
impl Real for f64 {}

fn nearest<T: Real>(value: f64) -> T {
    num_traits::cast(value).unwrap_or_else(T::nan)
}

/// The stage on the CPU. A field is the frame with a border of one pixel, which holds the boundary.
struct Cpu<T> {
    config: Config,
    pitch: usize,
    field: Vec<T>,
    next: Vec<T>,
}

impl<T: Real> Cpu<T> {
    fn new(config: &Config, shape: Shape, arena: &mut CpuArena) -> Result<Self> {
        let (pitch, rows) = (shape.width + 2, shape.height + 2);
        let (field, next) = (arena.zeros(pitch * rows)?, arena.zeros(pitch * rows)?);
        Ok(Self { config: config.clone(), pitch, field, next })
    }

    /// Fills both fields, since a step writes only the pixels that change.
    fn load_fields(&mut self, image: &[f32], Shape { width, height }: Shape) {
        let BoundaryValues { top, bottom, left, right } = self.config.boundary.edges();
        let rows = cpu::rows(&mut self.field, self.pitch).zip(self.next.par_chunks_mut(self.pitch));
        rows.for_each(|((y, row), next_row)| {
            if y == 0 || y > height {
                row.fill(nearest(if y == 0 { top } else { bottom }));
            } else {
                (row[0], row[width + 1]) = (nearest(left), nearest(right));
                let pixels = &image[(y - 1) * width..][..width];
                row[1..].iter_mut().zip(pixels).for_each(|(value, &pixel)| *value = pixel.into());
            }
            next_row.copy_from_slice(row);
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
        let (Shape { width, height }, rate) = (frame.shape, nearest::<T>(self.config.rate));
        self.load_fields(&frame.image, frame.shape);
        match self.config.only {
            DiffusedPixels::Known => self.take_steps(height, |_, rows, next| smooth(rate, rows, next)),
            DiffusedPixels::Blank => {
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
        next[x] = next_value(rate, here[x], [left[x], right[x], up[x], down[x]]);
    }
}

/// A blank starts at the mean of its known neighbours, as soon as it has any.
fn fill<T: Real>(rate: T, holes: &[usize], [above, row, below]: [&[T]; 3], next: &mut [T]) {
    for &x in holes {
        let (here, around) = (row[x + 1], [row[x], row[x + 2], above[x + 1], below[x + 1]]);
        next[x] = if here.is_nan() { known_mean(around) } else { next_value(rate, here, around) };
    }
}

fn known_mean<T: Real>(values: [T; 4]) -> T {
    let known = values.into_iter().filter(|value| !value.is_nan());
    let (sum, count) =
        known.fold((T::zero(), T::zero()), |(sum, count), value| (sum + value, count + T::one()));
    sum / count
}

#[inline(always)]
fn next_value<T: Real>(rate: T, here: T, [left, right, up, down]: [T; 4]) -> T {
    let rise = |to: T| if to.is_nan() { T::zero() } else { to - here };
    here + rate * ((rise(left) + rise(right)) + (rise(up) + rise(down)))
}

#[repr(C)]
#[derive(Clone, Copy)]
struct DiffuseKernelArgs {
    /// A field is whole tiles with a halo around them: `rows` of `pitch` values, in `f64` if `is_f64`.
    from: DevicePointer<u8>,
    to: DevicePointer<u8>,
    rate: f64,
    edges: BoundaryValues,
    pitch: i32,
    rows: i32,
    is_f64: i32,
    /// The steps of this launch, up to `DIFFUSE_HALO`.
    steps: i32,
}

/// The stage on a GPU.
struct Cuda {
    fields: DiffuseKernelArgs,
    kernel: Kernel<CudaFrame, DiffuseKernelArgs>,
    tiles: usize,
    steps: usize,
}

impl Cuda {
    fn new(config: &Config, shape: Shape, arena: &mut CudaArena) -> Result<Self> {
        let tiles = [shape.width, shape.height].map(|side| side.div_ceil(DIFFUSE_TILE));
        let [pitch, rows] = tiles.map(|tiles| tiles * DIFFUSE_TILE + 2 * DIFFUSE_HALO);
        ensure!(
            pitch * rows <= MAX_FIELD_PIXELS,
            "frames of {shape} are too thin to diffuse on a GPU; use the CPU"
        );
        let is_f64 = config.precision == FloatPrecision::F64;
        let bytes = pitch * rows * if is_f64 { size_of::<f64>() } else { size_of::<f32>() };
        let fields = DiffuseKernelArgs {
            from: arena.zeros(bytes)?,
            to: arena.zeros(bytes)?,
            rate: config.rate,
            edges: config.boundary.edges(),
            pitch: pitch as i32,
            rows: rows as i32,
            is_f64: is_f64.into(),
            steps: 0,
        };
        let kernel = match (config.only, config.precision) {
            (DiffusedPixels::Known, FloatPrecision::F32) => kernel::diffuse_smooth_f32,
            (DiffusedPixels::Known, FloatPrecision::F64) => kernel::diffuse_smooth_f64,
            (DiffusedPixels::Blank, FloatPrecision::F32) => kernel::diffuse_fill_f32,
            (DiffusedPixels::Blank, FloatPrecision::F64) => kernel::diffuse_fill_f64,
        };
        Ok(Self { fields, kernel, tiles: tiles[0] * tiles[1], steps: config.steps as usize })
    }
}

impl CudaStage for Cuda {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: the fields cover the frame with whole tiles.
        let launch =
            |kernel, grid, fields: DiffuseKernelArgs| unsafe { gpu.queue(kernel, grid, *frame, fields) };
        let mut fields = self.fields;
        launch(kernel::diffuse_load, LaunchGrid::threads((fields.pitch * fields.rows) as usize), fields)?;
        for taken in (0..self.steps).step_by(DIFFUSE_HALO) {
            fields.steps = DIFFUSE_HALO.min(self.steps - taken) as i32;
            launch(self.kernel, LaunchGrid::blocks(self.tiles), fields)?;
            mem::swap(&mut fields.from, &mut fields.to);
        }
        launch(kernel::diffuse_store, LaunchGrid::threads(frame.shape().pixels()), fields)
    }
}

kernels! {
    diffuse_load, diffuse_store: fn(CudaFrame, DiffuseKernelArgs);
    diffuse_smooth_f32, diffuse_smooth_f64, diffuse_fill_f32, diffuse_fill_f64: fn(CudaFrame, DiffuseKernelArgs);
}
share_with_cuda!("diffuse");
