//! The stage on a GPU.

use anyhow::Result;

use super::factor::{BLOCK_LINES, BlankMask, FactorSide, PanelTerm};
use super::{Config, halfway_pixels};
use crate::backend::cuda::{CudaArena, DevicePointer, LaunchGrid, Launcher};
use crate::core::frame::Shape;
use crate::stages::common::workspace::CudaFrame;
use crate::stages::common::{CudaStage, Pass};

/// Mirrors `CudaFactor` in `kernels/matmul.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct CudaFactor {
    values: DevicePointer<PanelTerm>,
    marks: DevicePointer<BlankMask>,
    lines: i32,
    words: i32,
}

/// Mirrors `Product` in `kernels/matmul.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct CudaProduct {
    factors: [CudaFactor; 2],
    spans: DevicePointer<[i32; 2]>,
    source: DevicePointer<f32>,
    result: DevicePointer<f32>,
    terms: i32,
    weights_are_left: i32,
}

/// The stage on a GPU.
pub struct Cuda {
    products: Vec<(CudaProduct, [(&'static str, LaunchGrid); 3])>,
}

impl Cuda {
    /// Uploads the matrices, for images of this shape.
    pub fn new(config: &Config, shape: Shape, arena: &mut CudaArena) -> Result<Self> {
        let planned = config.products(shape);
        let halfway = arena.zeros(halfway_pixels(&planned))?;
        let mut products = Vec::new();
        for product in planned {
            let (weights, pixels) = (product.weights(), product.pixels());
            let launches = [
                ("matmul_pack", LaunchGrid::tiles(Shape { width: pixels.lines, height: pixels.terms })),
                ("matmul_multiply", LaunchGrid::blocks(weights.blocks() * pixels.blocks())),
                ("matmul_spread_blanks", LaunchGrid::tiles(product.result())),
            ];
            products.push((CudaProduct::new(&product, halfway, arena)?, launches));
        }
        Ok(Self { products })
    }
}

impl CudaProduct {
    /// It works from `halfway` to `halfway`, until it is given the frame's planes.
    fn new(
        planned: &super::MatrixProduct,
        halfway: DevicePointer<f32>,
        arena: &mut CudaArena,
    ) -> Result<Self> {
        let (packed, extent) = (planned.packed_weights()?, planned.pixels());
        let weights = CudaFactor {
            values: arena.copy(&packed.values)?,
            marks: arena.copy(&packed.marks)?,
            lines: packed.extent.lines as i32,
            words: extent.words() as i32,
        };
        let (values, marks) = (arena.zeros(extent.stored_terms())?, arena.zeros(extent.stored_marks())?);
        let pixels = CudaFactor { values, marks, lines: extent.lines as i32, ..weights };
        let spans = packed.spans(BLOCK_LINES).into_iter().map(|span| [span.start as i32, span.end as i32]);
        Ok(Self {
            factors: planned.side.arrange(weights, pixels),
            spans: arena.copy(&spans.collect::<Vec<_>>())?,
            source: halfway,
            result: halfway,
            terms: extent.terms as i32,
            weights_are_left: (planned.side == FactorSide::Left).into(),
        })
    }
}

impl CudaStage for Cuda {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        for (index, &(product, launches)) in self.products.iter().enumerate() {
            let source = if index == 0 { frame.source_image } else { product.source };
            let result = if index + 1 == self.products.len() { frame.image } else { product.result };
            for (kernel, grid) in launches {
                // SAFETY: `Product` mirrors the kernels' struct, and `Config::layout` has compared the shapes.
                unsafe { gpu.launch(kernel, grid, *frame, CudaProduct { source, result, ..product }) }?;
            }
        }
        Ok(())
    }
}
