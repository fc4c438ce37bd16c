//! `whiten` on the CPU.

use anyhow::Result;
use bytemuck::Zeroable;
use rayon::prelude::*;

use super::absorb::{HistoryUpdate, rebase};
use super::combine::{combine, mean_row};
use super::recipe::TemplateModel;
use super::ring::HistoryBuffer;
use super::subtract::{is_identity, subtract, subtract_model};
use super::{Config, TemplateMethod, fit, variance};
use crate::backend::cpu::{self, CpuArena};
use crate::core::frame::Shape;
use crate::stages::common::distortion::{WarpDirection, resample_row};
use crate::stages::common::image_view::ImageView;
use crate::stages::common::mesh::{CpuMesh, MeshKind};
use crate::stages::common::workspace::CpuFrame;
use crate::stages::common::{CpuStage, Pass};

/// The stage on the CPU.
pub struct Cpu {
    config: Config,
    recipe: TemplateModel,
    ring: HistoryBuffer,
    model: Vec<f32>,
    /// Receives the residual, and trades places with the frame's image, so that `update_history` has both.
    other_image: Vec<f32>,
    leftover: CpuMesh,
}

impl Cpu {
    /// Allocates it.
    pub fn new(config: &Config, shape: Shape, arena: &mut CpuArena) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            recipe: TemplateModel::zeroed(),
            ring: HistoryBuffer::new(shape, config.history as usize, arena)?,
            model: arena.zeros(shape.pixels())?,
            other_image: arena.zeros(shape.pixels())?,
            leftover: CpuMesh::new(shape, arena)?,
        })
    }

    fn whiten(&mut self, frame: &mut CpuFrame) {
        let is_plain = self.config.method == TemplateMethod::Matched
            && frame.reference_stars.is_empty()
            && is_identity(&self.recipe.kernel);
        if is_plain {
            self.subtract_mean(frame);
        } else {
            self.subtract_prediction(frame);
        }
        let Self { recipe, ring, model, other_image: residual, leftover, .. } = self;
        let (shape, model) = (frame.shape, ImageView::new(model, frame.shape));
        leftover.measure(ImageView::new(residual, shape), MeshKind::Residual, frame.state.params.noise_floor);
        frame.state.noise = leftover.typical.noise;
        variance::measure(frame, model, ImageView::new(residual, shape), leftover, recipe);
        variance::finish(frame, ring, model, leftover, recipe, residual);
        std::mem::swap(&mut frame.image, residual);
    }

    /// With nothing to fit, resample or bend, the model and the residual are made in one pass.
    fn subtract_mean(&mut self, frame: &CpuFrame) {
        let (width, quantum) = (frame.shape.width, frame.state.params.reference.quantum);
        let rows = cpu::rows(&mut self.model, width).zip(self.other_image.par_chunks_mut(width));
        rows.for_each(|((y, model), residual)| {
            mean_row(&self.ring, &self.recipe, y, quantum, model);
            subtract_model(frame, y, model, residual);
        });
    }

    fn subtract_prediction(&mut self, frame: &CpuFrame) {
        let Self { config, recipe, ring, model, other_image: residual, .. } = self;
        let (shape, params) = (frame.shape, frame.state.params);
        let mut build_model = |method: TemplateMethod, recipe: &TemplateModel, model: &mut [f32]| {
            if frame.state.distortion.degree == 0 {
                return combine(method, ring, recipe, params.reference.quantum, shape, model);
            }
            combine(method, ring, recipe, params.reference.quantum, shape, residual);
            let straight = ImageView::new(residual, shape);
            cpu::rows(model, shape.width).for_each(|(y, row)| {
                resample_row(straight, &frame.state.distortion, WarpDirection::Distort, y, row)
            });
        };
        if fit::unknowns(config) > 0 {
            build_model(TemplateMethod::Matched, recipe, model);
            fit::fit(config, frame, ring, ImageView::new(model, shape), recipe);
        }
        if config.method != TemplateMethod::Matched {
            build_model(config.method, recipe, model);
        }
        subtract(frame, ImageView::new(model, shape), &recipe.kernel, residual);
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame) {
        if pass == Pass::HotPixelScan {
            return;
        }
        self.recipe.begin(&self.config, frame.shape, &frame.state);
        self.ring.uncover(&self.recipe);
        if pass == Pass::Rebase {
            rebase(frame, &mut self.ring, &self.recipe, &mut self.model);
        } else if pass == Pass::Search {
            if frame.state.params.warm_up >= 0 {
                self.ring.replace(&self.recipe, self.recipe.slot as usize, 1.0, |_, row| row.fill(f32::NAN));
            }
            self.whiten(frame);
        }
    }

    fn update_history(&mut self, pass: Pass, frame: &CpuFrame) {
        let (input, hold) = match pass {
            Pass::HotPixelScan | Pass::Rebase => return,
            Pass::FillHistory => (frame.plane(), None),
            Pass::Search => (ImageView::new(&self.other_image, frame.shape), Some(self.config.hold as u8)),
        };
        HistoryUpdate { frame, input, hold }.update_history(&mut self.ring, &self.recipe, &mut self.model);
        self.recipe.commit(&self.config, &frame.state);
    }

    fn persistent(&mut self) -> Vec<&mut [u8]> {
        self.ring.planes().chain([bytemuck::bytes_of_mut(&mut self.recipe)]).collect()
    }
}
