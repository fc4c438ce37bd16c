//! A checked pipeline, and where to run it.

use std::fmt;
use std::sync::Arc;

use super::{Error, Search};
use crate::backend::DeviceRequest;
use crate::pipeline::{Plan, PlanError};

/// Where pixels are processed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU if there is one, or else the CPU.
    #[default]
    Auto,
    /// This machine's cores.
    Cpu,
    /// The NVIDIA GPU with this number, from 0. If it is missing, that is an error.
    Cuda(usize),
}

/// A checked pipeline, which can [start](Self::start) any number of searches.
///
/// **It writes no files.** Its sinks and the paths of its input and output are checked, and then left out: the
/// results are a search's [events](crate::Event). Unlike the command, it takes no options from the environment.
#[derive(Clone)]
#[must_use]
pub struct Pipeline {
    pub(super) plan: Arc<Plan>,
    pub(super) device: DeviceRequest,
    pub(super) threads: usize,
    pub(super) images: bool,
}

impl Pipeline {
    /// A built-in pipeline, such as `"satellites"`. Overrides are written as for `--set`: `"whiten.history=30"`.
    pub fn built_in(name: &str, overrides: &[&str]) -> Result<Self, Error> {
        Self::new(Plan::built_in(name, overrides))
    }

    /// The pipeline in the text of a pipeline file, whose paths are relative to the working folder.
    pub fn from_toml(text: &str, overrides: &[&str]) -> Result<Self, Error> {
        Self::new(Plan::parse(text, overrides))
    }

    /// Chooses the device, in place of [`Device::Auto`].
    pub fn device(self, device: Device) -> Self {
        let device = match device {
            Device::Auto => DeviceRequest::Auto,
            Device::Cpu => DeviceRequest::Cpu,
            Device::Cuda(number) => DeviceRequest::Cuda(number),
        };
        Self { device, ..self }
    }

    /// Gives each search this many threads for pixels on the CPU. The default, 0, is one per core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Whether each frame's result carries the last stage's [`Image`](crate::Image). By default it does not.
    pub fn images(self, images: bool) -> Self {
        Self { images, ..self }
    }

    /// Opens the device, and starts a search that waits for frames.
    pub fn start(&self) -> Result<Search, Error> {
        Search::start(self.clone())
    }

    fn new(plan: Result<Plan, PlanError>) -> Result<Self, Error> {
        let plan = plan.map_err(|error| Error::Pipeline(error.to_string()))?;
        let plan = Arc::new(Plan { sinks: Vec::new(), ..plan });
        Ok(Self { plan, device: DeviceRequest::Auto, threads: 0, images: false })
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pipeline").field("stages", &self.plan.labels).finish_non_exhaustive()
    }
}
