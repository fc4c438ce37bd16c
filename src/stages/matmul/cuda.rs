//! The stage on a GPU.

use anyhow::Result;

use super::factor::{BLOCK_LINES, Marks, Side, Term};
use super::{Config, halfway_pixels};
use crate::backend::cuda::{Arena, Grid, Launcher, Pointer};
use crate::frame::Shape;
use crate::stages::common::workspace::CudaFrame;
use crate::stages::common::{CudaStage, Pass};

/// Mirrors `Factor` in `kernels/matmul.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Factor {
    values: Pointer<Term>,
    marks: Pointer<Marks>,
    lines: i32,
    words: i32,
}

/// Mirrors `Product` in `kernels/matmul.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Product {
    factors: [Factor; 2],
    spans: Pointer<[i32; 2]>,
    source: Pointer<f32>,
    result: Pointer<f32>,
    terms: i32,
    weights_are_left: i32,
}

/// The stage on a GPU.
pub struct Cuda {
    products: Vec<(Product, [(&'static str, Grid); 3])>,
}

impl Cuda {
    /// Uploads the matrices, for images of this shape.
    pub fn new(config: &Config, shape: Shape, arena: &mut Arena) -> Result<Self> {
        let planned = config.products(shape);
        let halfway = arena.zeros(halfway_pixels(&planned))?;
        let mut products = Vec::new();
        for product in planned {
            let (weights, pixels) = (product.weights(), product.pixels());
            let launches = [
                ("matmul_pack", Grid::tiles(Shape { width: pixels.lines, height: pixels.terms })),
                ("matmul_multiply", Grid::blocks(weights.blocks() * pixels.blocks())),
                ("matmul_spread_blanks", Grid::tiles(product.result())),
            ];
            products.push((Product::new(&product, halfway, arena)?, launches));
        }
        Ok(Self { products })
    }
}

impl Product {
    /// It works from `halfway` to `halfway`, until it is given the frame's planes.
    fn new(planned: &super::Product, halfway: Pointer<f32>, arena: &mut Arena) -> Result<Self> {
        let (packed, extent) = (planned.packed_weights()?, planned.pixels());
        let weights = Factor {
            values: arena.copy(&packed.values)?,
            marks: arena.copy(&packed.marks)?,
            lines: packed.extent.lines as i32,
            words: extent.words() as i32,
        };
        let (values, marks) = (arena.zeros(extent.stored_terms())?, arena.zeros(extent.stored_marks())?);
        let pixels = Factor { values, marks, lines: extent.lines as i32, ..weights };
        let spans = packed.spans(BLOCK_LINES).into_iter().map(|span| [span.start as i32, span.end as i32]);
        Ok(Self {
            factors: planned.side.arrange(weights, pixels),
            spans: arena.copy(&spans.collect::<Vec<_>>())?,
            source: halfway,
            result: halfway,
            terms: extent.terms as i32,
            weights_are_left: (planned.side == Side::Left).into(),
        })
    }
}

impl CudaStage for Cuda {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        for (index, &(product, launches)) in self.products.iter().enumerate() {
            let source = if index == 0 { frame.arrived } else { product.source };
            let result = if index + 1 == self.products.len() { frame.image } else { product.result };
            for (kernel, grid) in launches {
                // SAFETY: `Product` mirrors the kernels' struct, and `Config::layout` has compared the shapes.
                unsafe { gpu.launch(kernel, grid, *frame, Product { source, result, ..product }) }?;
            }
        }
        Ok(())
    }
}
