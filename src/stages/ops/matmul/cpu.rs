//! The stage on the CPU.

use std::ops::Range;

use anyhow::Result;

use super::factor::{FactorSide, PANEL, PackedFactor};
use super::multiply::multiply;
use super::{Config, halfway_pixels};
use crate::backend::cpu::CpuArena;
use crate::core::frame::Shape;
use crate::stages::common::workspace::CpuFrame;
use crate::stages::common::{CpuStage, Pass};

/// The stage on the CPU.
pub struct Cpu {
    products: Vec<CpuProduct>,
    /// `left x frame`, when `right` is still to come.
    halfway: Vec<f32>,
}

struct CpuProduct {
    weights: PackedFactor,
    /// For each panel of the weights.
    spans: Vec<Range<usize>>,
    pixels: PackedFactor,
}

impl Cpu {
    /// For images of this shape.
    pub fn new(config: &Config, shape: Shape, arena: &mut CpuArena) -> Result<Self> {
        let planned = config.products(shape);
        let halfway = arena.zeros(halfway_pixels(&planned))?;
        let mut products = Vec::new();
        for product in planned {
            let (weights, pixels) = (product.packed_weights()?, PackedFactor::new(product.pixels(), arena)?);
            products.push(CpuProduct { spans: weights.spans(PANEL), weights, pixels });
        }
        Ok(Self { products, halfway })
    }
}

impl CpuProduct {
    fn apply(&mut self, image: &[f32], result: &mut [f32]) {
        self.pixels.pack(image, f32::is_nan);
        let side = self.weights.extent.side;
        let span = |[down, across]: [usize; 2]| {
            self.spans[if side == FactorSide::Left { down } else { across }].clone()
        };
        multiply(side.arrange(&self.weights, &self.pixels), span, result);
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, _pass: Pass, frame: &mut CpuFrame) {
        if let [first, second] = &mut self.products[..] {
            first.apply(&frame.source_image, &mut self.halfway);
            second.apply(&self.halfway, &mut frame.image);
        } else if let [only] = &mut self.products[..] {
            only.apply(&frame.source_image, &mut frame.image);
        }
    }
}
