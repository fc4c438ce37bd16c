//! `similar`: for each vector, the `k` others with the highest cosine, best first.
//!
//! Vectors are scaled to unit length once and multiplied in tiles, so the matrix of all cosines never
//! exists. Ties go to the lower index. The rows of a frame are compared on the device. Thumbnails and
//! cut-outs are few, and the [`SimilarityTable`] compares them with its history on the host.

mod history;
mod ranking;
mod rows;
mod scribe;
mod thumbnail;
mod units;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::{cpu, cuda};
use crate::core::frame::Shape;
use crate::core::layout::ImageLayout;
use crate::stages::common::{CpuStage, CudaStage};
pub use scribe::{SimilarityTable, TABLE};

/// The most rows of a frame times `k`. More would take minutes, and a gigabyte of table, per frame.
const MOST_MATCHES: usize = 1 << 23;
/// The most rows, whose pairs of panels still fit one launch.
const MOST_ROWS: usize = 1 << 22;

/// Lists each item's closest matches by cosine in `similar.csv`. It leaves the frame as it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// What the items are.
    pub over: ComparedItems,
    /// How many matches each one gets.
    #[schemars(range(min = 1, max = 100))]
    pub k: u32,
    /// How many of the latest frames or detections a new one is compared with.
    #[schemars(range(min = 1, max = 50_000))]
    pub history: u32,
    /// Matches with a lower cosine are left out.
    #[schemars(range(min = -1, max = 1))]
    pub min_cosine: f64,
}

/// What is compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ComparedItems {
    /// Each row of a frame with the frame's other rows.
    Rows,
    /// Each frame's thumbnail with those of earlier frames.
    Frames,
    /// The 8x8 pixels around each detection with those of detections in earlier frames.
    Detections,
}

impl Default for Config {
    fn default() -> Self {
        Self { over: ComparedItems::Rows, k: 3, history: 2000, min_cosine: -1.0 }
    }
}

impl Config {
    /// Checks that its items exist, given whether a `detect` comes earlier.
    pub fn validate(&self, after_detect: bool) -> Result<(), String> {
        if self.over == ComparedItems::Detections && !after_detect {
            return Err("over = \"detections\" needs a `detect` stage before it".to_owned());
        }
        Ok(())
    }

    /// The layout that it is given, if its table can hold a frame of that.
    pub fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
        let (rows, k) = (given.shape.height, self.k as usize);
        let most = MOST_ROWS.min(MOST_MATCHES / k);
        ensure!(
            self.over != ComparedItems::Rows || rows <= most,
            "the image has {rows} rows, and with k = {k} the limit is {most}; lower k, or crop the frames"
        );
        Ok(given)
    }

    /// Its work on the pixels, if it has any.
    pub fn on_cpu(&self, shape: Shape, arena: &mut cpu::CpuArena) -> Result<Option<Box<dyn CpuStage>>> {
        Ok(match self.over {
            ComparedItems::Rows => Some(Box::new(rows::Cpu::new(shape, self.k as usize, arena)?)),
            ComparedItems::Frames => Some(Box::new(thumbnail::Cpu::new(shape, arena)?)),
            ComparedItems::Detections => None,
        })
    }

    /// The same for a GPU.
    pub fn on_cuda(&self, shape: Shape, arena: &mut cuda::CudaArena) -> Result<Option<Box<dyn CudaStage>>> {
        Ok(match self.over {
            ComparedItems::Rows => Some(Box::new(rows::Cuda::new(shape, self.k as usize, arena)?)),
            ComparedItems::Frames => Some(Box::new(thumbnail::Cuda::new(arena)?)),
            ComparedItems::Detections => None,
        })
    }
}
