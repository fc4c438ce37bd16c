//! What sky positions, and the sinks that submit them, need of the rest of a plan.

use super::catalog::SectionKind;
use super::section::PipelineSection;
use super::{Plan, PlanError};
use crate::stages::Config;

impl Plan {
    /// Reads the solution.
    pub(super) fn load_sky(&mut self, sections: &[PipelineSection]) -> Result<(), PlanError> {
        let holds_still =
            self.stages.iter().any(|stage| matches!(stage, Config::Shift(shift) if shift.hold_still));
        for section in with_role(sections, SectionKind::Sky) {
            let refuse = |error| section.refuse(&format!("{error:#}"));
            self.sky.load(&self.source, holds_still).map_err(refuse)?;
            if self.daemon.nightly {
                self.sky.ensure_dated("night").map_err(refuse)?;
            }
        }
        Ok(())
    }

    /// Refuses a sink whose file could not be true.
    pub(super) fn check_submissions(&self, sections: &[PipelineSection]) -> Result<(), PlanError> {
        let mut sinks = self.sinks.iter().zip(with_role(sections, SectionKind::Sink));
        match sinks.find(|(sink, _)| sink.is_submission()).zip(self.lack()) {
            Some(((_, section), lack)) => {
                Err(PlanError::new(&section.place, format!("`{}` needs {lack}", section.component.name)))
            }
            None => Ok(()),
        }
    }

    fn lack(&self) -> Option<&'static str> {
        if !self.stages.iter().any(|stage| matches!(stage, Config::Track(_))) {
            Some("tracks; add a [[stage]] with `type = \"track\"`")
        } else if self.stages.iter().any(|stage| matches!(stage, Config::Inject(_))) {
            Some("real objects, and `inject` adds simulated ones; remove one of the two")
        } else {
            self.sky.provenance().err()
        }
    }
}

fn with_role(sections: &[PipelineSection], role: SectionKind) -> impl Iterator<Item = &PipelineSection> {
    sections.iter().filter(move |section| section.component.role == role)
}
