//! `matmul`: `left x frame x right`, in that order.
//!
//! A pixel of the result is blank when a blank pixel has a weight in it other than 0.

mod cpu;
mod factor;
pub mod selftest;

use anyhow::ensure;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::sources;
use crate::stages::common::operand::ImageOperand;
use crate::stages::op::prelude::*;
use cpu::Cpu;
use factor::{BLOCK_LINES, FactorSide, MatrixProduct, PanelTerm, PanelTermMask, intermediate_pixels};

/// Multiplies the frame by a matrix on either side or both: for binning, projections and transforms.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// An image with a column for each row of the frame. Each of its rows makes a row of the result.
    #[schemars(with = "Option<String>", extend("format" = "path"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left: Option<ImageOperand>,
    /// An image with a row for each column of the frame. Each of its columns makes a column of the result.
    #[schemars(with = "Option<String>", extend("format" = "path"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub right: Option<ImageOperand>,
}

impl Op for Config {
    fn validate(&self, _earlier: &[&str]) -> Result<(), String> {
        let missing = || "`matmul` needs a matrix; name `left`, `right` or both".to_owned();
        self.left.as_ref().or(self.right.as_ref()).map(drop).ok_or_else(missing)
    }

    fn load(&mut self, _source: &sources::Config) -> Result<()> {
        // The matrices did not come from the camera, so the source's options do not apply.
        let source = &sources::Config { bayer: Some(false), ..sources::Config::default() };
        for (key, operand) in [("left", &mut self.left), ("right", &mut self.right)] {
            let Some(operand) = operand else { continue };
            operand.load(key, source)?;
            let blanks = operand.view().pixels.iter().filter(|weight| weight.is_nan()).count();
            ensure!(blanks == 0, "`{key}` has {blanks} blank or infinite value(s); set them to 0");
        }
        Ok(())
    }

    fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
        let (mut shape, mut across, mut down) = (given.shape, Some(Binning::NONE), Some(Binning::NONE));
        for product in self.products(given.shape) {
            product.check()?;
            shape = product.result();
            match product.side {
                FactorSide::Left => down = Binning::of(&product),
                FactorSide::Right => across = Binning::of(&product),
            }
        }
        Ok(match across.zip(down) {
            Some((across, down)) if across.bin == down.bin => {
                given.binned([across.start, down.start], across.bin, shape)
            }
            _ => given.untraceable(shape),
        })
    }

    fn image_access(&self) -> ImageAccess {
        ImageAccess::Rewrites
    }

    fn on_cpu(&self, layout: &ImageLayout, arena: &mut CpuArena) -> Result<Option<Box<dyn CpuStage>>> {
        Ok(Some(Box::new(Cpu::new(&self.products(layout.shape), arena)?)))
    }

    fn on_cuda(&self, layout: &ImageLayout, arena: &mut CudaArena) -> Result<Option<Box<dyn CudaStage>>> {
        let planned = self.products(layout.shape);
        let intermediate = arena.zeros(intermediate_pixels(&planned))?;
        let products = planned.iter().map(|product| CudaProduct::new(product, intermediate, arena));
        Ok(Some(Box::new(Cuda(products.collect::<Result<_>>()?))))
    }
}

impl Config {
    /// The multiplications of an image of this shape, in order.
    fn products(&self, mut given: Shape) -> Vec<MatrixProduct<'_>> {
        let mut products = Vec::new();
        for (side, operand) in [(FactorSide::Left, &self.left), (FactorSide::Right, &self.right)] {
            let Some(operand) = operand else { continue };
            let product = MatrixProduct { side, matrix: operand.view(), given };
            given = product.result();
            products.push(product);
        }
        products
    }
}

/// The crop and binning that a matrix does along one axis. With it, later stages can report the input's pixels.
#[derive(Clone, Copy)]
struct Binning {
    /// The first pixel that is used.
    start: usize,
    /// How many pixels make one pixel of the result.
    bin: usize,
}

impl Binning {
    /// What an absent matrix does.
    const NONE: Self = Self { start: 0, bin: 1 };

    /// `None` unless each line gives one and the same weight to the next `bin` pixels, and none to the rest.
    fn of(product: &MatrixProduct) -> Option<Self> {
        let size = product.weights();
        let weight = |line, term| product.matrix.pixels[size.index(line, term)];
        let start = (0..size.terms).find(|&term| weight(0, term) != 0.0)?;
        let bin_weight = weight(0, start);
        let bin = (start..size.terms).take_while(|&term| weight(0, term) == bin_weight).count();
        let is_a_bin = |line: usize| {
            let own = start + line * bin..start + (line + 1) * bin;
            own.end <= size.terms
                && (0..size.terms)
                    .all(|term| weight(line, term) == if own.contains(&term) { bin_weight } else { 0.0 })
        };
        (0..size.lines).all(is_a_bin).then_some(Self { start, bin })
    }
}

/// A `PackedFactor` in device memory.
#[repr(C)]
#[derive(Clone, Copy)]
struct CudaFactor {
    values: DevicePointer<f32>,
    masks: DevicePointer<u32>,
    lines: i32,
    words: i32,
}

/// One multiplication on a GPU.
#[repr(C)]
#[derive(Clone, Copy)]
struct CudaProduct {
    left: CudaFactor,
    right: CudaFactor,
    /// For each block of the weights' lines, the words outside which they are 0.
    spans: DevicePointer<[i32; 2]>,
    source: DevicePointer<f32>,
    result: DevicePointer<f32>,
    terms: i32,
    weights_are_left: i32,
}

/// The stage on a GPU.
struct Cuda(Vec<CudaProduct>);

impl CudaProduct {
    /// Uploads the matrix. Its source and result are `intermediate`, until a launch gives it the frame's.
    fn new(planned: &MatrixProduct, intermediate: DevicePointer<f32>, arena: &mut CudaArena) -> Result<Self> {
        let (packed, size) = (planned.packed_weights()?, planned.pixels());
        let weights = CudaFactor {
            values: arena.copy(&packed.values)?.cast(),
            masks: arena.copy(&packed.masks)?.cast(),
            lines: packed.size.lines as i32,
            words: size.words() as i32,
        };
        let values = arena.zeros::<PanelTerm>(size.stored_terms())?.cast();
        let masks = arena.zeros::<PanelTermMask>(size.stored_masks())?.cast();
        let pixels = CudaFactor { values, masks, lines: size.lines as i32, ..weights };
        let spans = packed.spans(BLOCK_LINES).into_iter().map(|span| [span.start as i32, span.end as i32]);
        let [left, right] = planned.side.arrange(weights, pixels);
        Ok(Self {
            left,
            right,
            spans: arena.copy(&spans.collect::<Vec<_>>())?,
            source: intermediate,
            result: intermediate,
            terms: size.terms as i32,
            weights_are_left: (planned.side == FactorSide::Left).into(),
        })
    }
}

impl CudaStage for Cuda {
    fn process(&self, _pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        for (index, &product) in self.0.iter().enumerate() {
            let source = if index == 0 { frame.source_image } else { product.source };
            let result = if index + 1 == self.0.len() { frame.image } else { product.result };
            let [height, width] = [product.left, product.right].map(|factor| factor.lines as usize);
            let pixel_lines = if product.weights_are_left == 1 { width } else { height };
            let blocks = height.div_ceil(BLOCK_LINES) * width.div_ceil(BLOCK_LINES);
            for (kernel, grid) in [
                (
                    kernel::matmul_pack,
                    LaunchGrid::tiles(Shape { width: pixel_lines, height: product.terms as usize }),
                ),
                (kernel::matmul_multiply, LaunchGrid::blocks(blocks)),
                (kernel::matmul_spread_blanks, LaunchGrid::tiles(Shape { width, height })),
            ] {
                // SAFETY: `Config::layout` has compared the shapes.
                unsafe { gpu.queue(kernel, grid, *frame, CudaProduct { source, result, ..product }) }?;
            }
        }
        Ok(())
    }
}

kernels! { matmul_pack, matmul_multiply, matmul_spread_blanks: fn(CudaFrame, CudaProduct) }
share_with_cuda!("matmul");
