//! The scribes of a plan's stages, which turn findings into the rows of their tables.

use std::collections::BTreeMap;
use std::mem;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::core::frame::{FrameRecord, InjectionRecovery, Track};
use crate::core::summary::RunSummary;
use crate::core::table::StageRows;
use crate::pipeline::Plan;
use crate::stages::TableBuilder;

#[derive(Clone, Serialize, Deserialize)]
pub struct TableBuilders {
    /// Each with its stage's place in the plan, and its label.
    all: Vec<(usize, String, TableBuilder)>,
    /// What the run had counted before these took over.
    earlier: BTreeMap<String, InjectionRecovery>,
}

impl TableBuilders {
    pub fn new(plan: &Plan, so_far: &RunSummary) -> Self {
        let stages = plan.stages.iter().enumerate();
        let all =
            stages.filter_map(|(stage, config)| Some((stage, plan.label(stage), config.table_builder()?)));
        Self { all: all.collect(), earlier: so_far.injections.clone() }
    }

    /// Replaces the record's findings by rows. If it is `lenient`, a frame that is refused only loses its image.
    pub fn write(&mut self, record: &mut FrameRecord, so_far: &RunSummary, lenient: bool) -> Result<()> {
        let stage_output = mem::take(&mut record.stage_output);
        for (stage, label, table_builder) in &mut self.all {
            let found = stage_output.iter().find(|found| found.stage == *stage);
            let cells = table_builder
                .write(record, found, so_far.detections.unwrap_or(0))
                .with_context(|| format!("`{label}` can't use {}", record.origin.source));
            match cells {
                Ok(cells) => record.rows.push(StageRows { stage: *stage, cells }),
                Err(cause) if lenient => {
                    tracing::warn!("{cause:#}");
                    record.image = None;
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// Holds tracks against the injected movers.
    pub fn credit(&mut self, tracks: &[Track]) {
        for (_, _, table_builder) in &mut self.all {
            table_builder.credit(tracks);
        }
    }

    /// The count of each `inject` stage, by its label.
    pub fn injections(&self) -> BTreeMap<String, InjectionRecovery> {
        let mut counts = self.earlier.clone();
        for (_, label, table_builder) in &self.all {
            if let Some(recovery) = table_builder.recovery() {
                let count = counts.entry(label.clone()).or_default();
                *count = *count + recovery;
            }
        }
        counts
    }
}
