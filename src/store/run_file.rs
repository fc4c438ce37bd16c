//! `run.json`: what was run, on what, and how far it got.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::folder::OutputFolder;
use crate::core::summary::RunSummary;
use crate::sinks::{OutputSpec, cell, report};

pub const NAME: &str = "run.json";
/// Rises when a key or a column changes its meaning or goes away.
const FORMAT_VERSION: u32 = 1;

/// What is known when a run starts.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunFile {
    format_version: u32,
    product_version: String,
    state: RunStatus,
    started: String,
    device: String,
    pipeline_name: String,
    pipeline: serde_json::Value,
    input: RunInput,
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

impl RunFile {
    pub fn new(contents: &OutputSpec, inputs: &[PathBuf]) -> Self {
        let full = |path: &PathBuf| path.canonicalize().as_ref().unwrap_or(path).display().to_string();
        let (first, last) = (inputs.first().map(full), inputs.last().map(full));
        Self::starting(contents, RunInput::Files { files: inputs.len(), first, last })
    }

    /// That of a daemon.
    pub fn following(contents: &OutputSpec, input: &str) -> Self {
        Self::starting(contents, RunInput::Followed { follows: input.to_owned() })
    }

    /// The same, as the continuation of an `earlier` one.
    pub fn continuing(self, earlier: Option<&Self>) -> Self {
        Self { started: earlier.map_or(self.started, |earlier| earlier.started.clone()), ..self }
    }

    fn starting(contents: &OutputSpec, input: RunInput) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            product_version: env!("CARGO_PKG_VERSION").to_owned(),
            state: RunStatus::Running,
            started: cell::time(Some(Timestamp::now())),
            device: contents.device.clone(),
            pipeline_name: contents.name.clone(),
            pipeline: contents.pipeline.clone(),
            input,
        }
    }

    /// The run in `folder`, if skysift made one there.
    pub fn read(folder: &Path) -> Option<Self> {
        let path = Some(folder.join(NAME)).filter(|path| path.is_file())?;
        serde_json::from_reader(BufReader::new(File::open(path).ok()?)).ok()
    }

    /// Whether `earlier` is this same run, cut short.
    pub fn resumes(&self, earlier: &Self) -> bool {
        let is_same_work = report::left_out_of(&earlier.pipeline) == report::left_out_of(&self.pipeline);
        earlier.state != RunStatus::Finished && is_same_work && earlier.input == self.input
    }

    pub fn is_following(&self) -> bool {
        matches!(self.input, RunInput::Followed { .. })
    }

    /// Writes the file at the start of a run, or with a summary at its end.
    pub fn write(&self, folder: &OutputFolder, summary: Option<&RunSummary>) -> Result<()> {
        #[derive(Serialize)]
        struct RunFileContents {
            #[serde(flatten)]
            start: RunFile,
            #[serde(flatten)]
            end: Option<serde_json::Value>,
        }
        let state = match summary {
            None => RunStatus::Running,
            Some(summary) if summary.interrupted => RunStatus::Interrupted,
            Some(_) => RunStatus::Finished,
        };
        let mut bytes = serde_json::to_vec_pretty(&RunFileContents {
            start: Self { state, ..self.clone() },
            end: summary.map(RunSummary::to_json),
        })?;
        bytes.push(b'\n');
        folder.replace(NAME, &bytes)
    }
}
