//! `run.json`: what was run, on what, and how far it got.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::folder::{OutputFolder, RUN_FILE};
use crate::core::summary::RunSummary;
use crate::sinks::{OutputSpec, cell, without_summaries};

/// Rises when a key or a column changes its meaning or goes away.
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct RunJson {
    format_version: u32,
    product_version: String,
    state: RunStatus,
    pub started: String,
    device: String,
    pipeline_name: String,
    pipeline: serde_json::Value,
    input: RunInput,
    /// The counts, once the run has ended.
    #[serde(flatten, skip_deserializing)]
    end: Option<serde_json::Value>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RunStatus {
    Running,
    Finished,
    Interrupted,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum RunInput {
    Files { files: usize, first: Option<String>, last: Option<String> },
    Followed { follows: String },
}

impl RunJson {
    pub fn new(spec: &OutputSpec, inputs: &[PathBuf]) -> Self {
        let full = |path: &PathBuf| path.canonicalize().as_ref().unwrap_or(path).display().to_string();
        let (first, last) = (inputs.first().map(full), inputs.last().map(full));
        Self::starting(spec, RunInput::Files { files: inputs.len(), first, last })
    }

    /// That of a daemon.
    pub fn following(spec: &OutputSpec, input: &str) -> Self {
        Self::starting(spec, RunInput::Followed { follows: input.to_owned() })
    }

    fn starting(spec: &OutputSpec, input: RunInput) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            product_version: env!("CARGO_PKG_VERSION").to_owned(),
            state: RunStatus::Running,
            started: cell::time(Some(Timestamp::now())),
            device: spec.device.clone(),
            pipeline_name: spec.name.clone(),
            pipeline: spec.pipeline.clone(),
            input,
            end: None,
        }
    }

    /// The run in `folder`, if skysift made one there.
    pub fn read(folder: &Path) -> Option<Self> {
        let path = Some(folder.join(RUN_FILE)).filter(|path| path.is_file())?;
        serde_json::from_reader(BufReader::new(File::open(path).ok()?)).ok()
    }

    /// Whether `earlier` is this same run, cut short.
    pub fn resumes(&self, earlier: &Self) -> bool {
        let is_same_work = without_summaries(&earlier.pipeline) == without_summaries(&self.pipeline);
        earlier.state != RunStatus::Finished && is_same_work && earlier.input == self.input
    }

    /// Whether it is that of a daemon.
    pub fn is_following(&self) -> bool {
        matches!(self.input, RunInput::Followed { .. })
    }

    /// Writes the file at the start of a run, or with a summary at its end.
    pub fn write(&self, folder: &OutputFolder, summary: Option<&RunSummary>) -> Result<()> {
        let state = match summary {
            None => RunStatus::Running,
            Some(summary) if summary.interrupted => RunStatus::Interrupted,
            Some(_) => RunStatus::Finished,
        };
        let end = summary.map(RunSummary::to_json);
        let mut bytes = serde_json::to_vec_pretty(&Self { state, end, ..self.clone() })?;
        bytes.push(b'\n');
        folder.replace(RUN_FILE, &bytes)
    }
}
