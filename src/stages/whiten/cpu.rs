//! `whiten` on the CPU.

use anyhow::Result;
use bytemuck::Zeroable;

use super::combine::combine;
use super::recipe::Recipe;
use super::ring::{Exclusions, Ring};
use super::subtract::subtract;
use super::{Config, Method, fit, variance};
use crate::backend::cpu::Arena;
use crate::frame::Shape;
use crate::stages::common::mesh::{CpuMesh, Subject};
use crate::stages::common::plane::Plane;
use crate::stages::common::workspace::CpuFrame;
use crate::stages::common::{CpuStage, Pass};

/// The stage on the CPU.
pub struct Cpu {
    config: Config,
    recipe: Recipe,
    ring: Ring,
    model: Vec<f32>,
    /// Receives the residual, and trades places with the frame's image, so that `absorb` has both.
    other_image: Vec<f32>,
    leftover: CpuMesh,
}

impl Cpu {
    /// Allocates it.
    pub fn new(config: &Config, shape: Shape, arena: &mut Arena) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            recipe: Recipe::zeroed(),
            ring: Ring::new(shape, config.history as usize, arena)?,
            model: arena.zeros(shape.pixels())?,
            other_image: arena.zeros(shape.pixels())?,
            leftover: CpuMesh::new(shape, arena)?,
        })
    }

    fn whiten(&mut self, frame: &mut CpuFrame) {
        let Self { config, recipe, ring, model, other_image: residual, leftover } = self;
        let (shape, cue) = (frame.shape, frame.state.cue);
        if fit::unknowns(config) > 0 {
            combine(Method::Matched, ring, recipe, cue.reference.quantum, shape, model);
            fit::fit(config, frame, ring, Plane::new(model, shape), recipe);
        }
        if config.method != Method::Matched {
            combine(config.method, ring, recipe, cue.reference.quantum, shape, model);
        }
        let model = Plane::new(model, shape);
        subtract(frame, model, &recipe.kernel, residual);
        leftover.measure(Plane::new(residual, shape), Subject::Residual, cue.noise_floor);
        frame.state.noise = leftover.typical.noise;
        variance::measure(frame, model, Plane::new(residual, shape), leftover, recipe);
        variance::finish(frame, ring, model, leftover, recipe, residual);
        std::mem::swap(&mut frame.image, residual);
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame) {
        if pass == Pass::Survey {
            return;
        }
        self.recipe.begin(&self.config, &frame.state);
        self.ring.uncover(&self.recipe);
        if pass == Pass::Search {
            if frame.state.cue.opening >= 0 {
                self.ring.forget(&self.recipe);
            }
            self.whiten(frame);
        }
    }

    fn absorb(&mut self, pass: Pass, frame: &CpuFrame) {
        match pass {
            Pass::Survey => return,
            Pass::Prime => self.ring.absorb(&self.recipe, frame, frame.plane(), None),
            Pass::Search => {
                let exclusions = Exclusions { residual: &frame.image, hold: self.config.hold as u8 };
                self.ring.absorb(
                    &self.recipe,
                    frame,
                    Plane::new(&self.other_image, frame.shape),
                    Some(exclusions),
                );
            }
        }
        self.recipe.commit(&self.config, &frame.state);
    }
}
