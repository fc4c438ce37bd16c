//! `matmul`: `left x frame x right`, in that order.
//!
//! A pixel of the result is blank when a blank pixel has a weight in it other than 0.

mod binning;
mod cpu;
mod cuda;
mod factor;
mod multiply;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::cpu::CpuArena;
use crate::core::frame::{MAX_PIXELS, Shape};
use crate::core::layout::ImageLayout;
use crate::sources;
use crate::stages::common::image_view::ImageView;
use crate::stages::common::operand::ImageOperand;
use binning::Binning;
pub use cpu::Cpu;
pub use cuda::Cuda;
use factor::{FactorSide, FactorSize, PackedFactor};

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

impl Config {
    /// Checks what the range of a single option can't say.
    pub fn validate(&self) -> Result<(), String> {
        let missing = || "`matmul` needs a matrix; name `left`, `right` or both".to_owned();
        self.left.as_ref().or(self.right.as_ref()).map(drop).ok_or_else(missing)
    }

    /// Reads the matrices.
    pub fn load(&mut self) -> Result<()> {
        // They did not come from the camera.
        let source = &sources::Config { bayer: Some(false), ..sources::Config::default() };
        for (key, operand) in [("left", &mut self.left), ("right", &mut self.right)] {
            let Some(operand) = operand else { continue };
            operand.load(key, source)?;
            let blanks = operand.plane().pixels.iter().filter(|weight| weight.is_nan()).count();
            ensure!(blanks == 0, "`{key}` has {blanks} blank or infinite value(s); set them to 0");
        }
        Ok(())
    }

    /// What it makes of an image with this layout, if the matrices fit that.
    pub fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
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
            _ => given.scrambled(shape),
        })
    }

    /// What is done to an image of this shape, in order.
    fn products(&self, mut given: Shape) -> Vec<MatrixProduct<'_>> {
        let mut products = Vec::new();
        for (side, operand) in [(FactorSide::Left, &self.left), (FactorSide::Right, &self.right)] {
            let Some(operand) = operand else { continue };
            let product = MatrixProduct { side, matrix: operand.plane(), given };
            given = product.result();
            products.push(product);
        }
        products
    }
}

/// The size of `left x frame` when `right` is still to come; else 0.
fn halfway_pixels(products: &[MatrixProduct]) -> usize {
    if let [first, _] = products { first.result().pixels() } else { 0 }
}

/// One matrix, on one side of an image.
struct MatrixProduct<'a> {
    side: FactorSide,
    matrix: ImageView<'a>,
    given: Shape,
}

impl MatrixProduct<'_> {
    fn weights(&self) -> FactorSize {
        FactorSize::new(self.side, self.matrix.shape)
    }

    fn pixels(&self) -> FactorSize {
        FactorSize::new(self.side.opposite(), self.given)
    }

    fn result(&self) -> Shape {
        let [height, width] = self.side.arrange(self.weights().lines, self.pixels().lines);
        Shape { width, height }
    }

    fn check(&self) -> Result<()> {
        let (key, [own, other]) = match self.side {
            FactorSide::Left => ("left", ["columns", "rows"]),
            FactorSide::Right => ("right", ["rows", "columns"]),
        };
        let (found, needed, result) = (self.weights().terms, self.pixels().terms, self.result());
        ensure!(
            found == needed,
            "`{key}` has {found} {own}, but the frames that reach it have {needed} {other}; the two must be equal"
        );
        ensure!(
            result.width.saturating_mul(result.height) <= MAX_PIXELS,
            "`{key}` would make an image of {result}, and the limit is {MAX_PIXELS} pixels"
        );
        Ok(())
    }

    /// The matrix as a factor, with a mark on each weight that counts.
    fn packed_weights(&self) -> Result<PackedFactor> {
        let mut weights = CpuArena::build(|arena| PackedFactor::new(self.weights(), arena))?;
        weights.pack(self.matrix.pixels, |weight| weight != 0.0);
        Ok(weights)
    }
}
