//! `similar`: for each vector, the `k` others with the highest cosine, best first.
//!
//! Vectors are scaled to unit length once and multiplied in tiles, so the matrix of all cosines never
//! exists. Ties go to the lower index. The rows of a frame are compared on the device. Thumbnails and
//! cutouts are few, and the [`SimilarityTable`] compares them with its history on the host.

mod ranking;
mod rows;
pub mod selftest;
mod thumbnail;
mod vectors;

use anyhow::ensure;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::core::cutout::{Cutout, CutoutPair};
use crate::core::table::NumberFormat::{Fixed, Whole};
use crate::stages::common::image_view::or_zero;
use crate::stages::op::prelude::*;
use ranking::{CosineMatch, MatchSortKey, VectorHistory};
use rows::RowMatchKernelArgs;
use thumbnail::{THUMBNAIL_CELLS, ThumbnailKernelArgs};

/// The most rows of a frame times `k`. More would take minutes, and a gigabyte of table, per frame.
const MAX_MATCHES: usize = 1 << 23;
/// The most rows for which all pairs of panels fit one launch.
const MAX_ROWS: usize = 1 << 22;
/// Side of the middle of a cutout, which is the part that is compared, in pixels.
const CORE_SIDE: usize = 8;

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

impl Op for Config {
    fn validate(&self, earlier: &[&str]) -> Result<(), String> {
        if self.needs_cutouts() && !earlier.contains(&"detect") {
            return Err("over = \"detections\" needs a `detect` stage before it".to_owned());
        }
        Ok(())
    }

    fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
        let (rows, k) = (given.shape.height, self.k as usize);
        let most = MAX_ROWS.min(MAX_MATCHES / k);
        ensure!(
            self.over != ComparedItems::Rows || rows <= most,
            "the image has {rows} rows, and with k = {k} the limit is {most}; lower k, or crop the frames"
        );
        Ok(given)
    }

    fn image_access(&self) -> ImageAccess {
        ImageAccess::Reads
    }

    fn needs_cutouts(&self) -> bool {
        self.over == ComparedItems::Detections
    }

    fn on_cpu(&self, layout: &ImageLayout, arena: &mut CpuArena) -> Result<Option<Box<dyn CpuStage>>> {
        Ok(match self.over {
            ComparedItems::Rows => Some(Box::new(rows::Cpu::new(layout.shape, self.k as usize, arena)?)),
            ComparedItems::Frames => Some(Box::new(thumbnail::Cpu::new(layout.shape, arena)?)),
            ComparedItems::Detections => None,
        })
    }

    fn on_cuda(&self, layout: &ImageLayout, arena: &mut CudaArena) -> Result<Option<Box<dyn CudaStage>>> {
        Ok(match self.over {
            ComparedItems::Rows => {
                Some(Box::new(RowMatchKernelArgs::new(layout.shape, self.k as usize, arena)?))
            }
            ComparedItems::Frames => Some(Box::new(ThumbnailKernelArgs::new(arena)?)),
            ComparedItems::Detections => None,
        })
    }
}

/// Builds `similar.csv`, which has a row for each match, and keeps the history of frames or detections.
#[derive(Clone, Serialize, Deserialize)]
pub struct SimilarityTable {
    config: Config,
    history: VectorHistory,
}

impl From<&Config> for SimilarityTable {
    fn from(config: &Config) -> Self {
        let length =
            if config.over == ComparedItems::Frames { THUMBNAIL_CELLS } else { CORE_SIDE * CORE_SIDE };
        Self { config: config.clone(), history: VectorHistory::new(config.history as usize, length) }
    }
}

impl OpTable for SimilarityTable {
    const TABLE: StageTable = StageTable {
        file: "similar.csv",
        columns: &[("item", Whole), ("rank", Whole), ("match", Whole), ("cosine", Fixed(7))],
    };

    fn write(
        &mut self,
        record: &FrameRecord,
        output: Option<&StageOutput>,
        detected: u64,
    ) -> Result<Vec<f64>> {
        let k = self.config.k as usize;
        let matches: Vec<CosineMatch> = match (self.config.over, output, &record.cutouts) {
            (ComparedItems::Rows, Some(StageOutput { words, .. }), _) => {
                let keys =
                    words.as_chunks::<{ MatchSortKey::WORDS }>().0.iter().map(|&key| bytemuck::cast(key));
                CosineMatch::all(keys, k).collect()
            }
            (ComparedItems::Frames, Some(StageOutput { words, .. }), _) => {
                let thumbnail = thumbnail::high_pass(bytemuck::cast_slice(words));
                self.history.compare_and_keep(record.origin.index, &thumbnail, k)?
            }
            (ComparedItems::Detections, _, Some(cutouts)) => {
                let cores: Vec<f32> = cutouts.iter().flat_map(central_pixels).collect();
                self.history.compare_and_keep(detected, &cores, k)?
            }
            _ => Vec::new(),
        };
        let ranked = matches.chunk_by(|a, b| a.item == b.item).flat_map(|matches| matches.iter().zip(1..));
        let rows = ranked.map(|(&CosineMatch { item, other, cosine }, rank)| {
            [item as f64, f64::from(rank), other as f64, cosine.clamp(-1.0, 1.0)]
        });
        Ok(rows.filter(|[.., cosine]| *cosine >= self.config.min_cosine).flatten().collect())
    }
}

/// A blank pixel counts as sky, so that a detection at an edge or beside a mask is compared too.
fn central_pixels(pair: &CutoutPair) -> [f32; CORE_SIDE * CORE_SIDE] {
    const MARGIN: usize = (Cutout::SIDE - CORE_SIDE) / 2;
    let sigmas = pair.cutout().sigmas();
    std::array::from_fn(|pixel| {
        or_zero(sigmas[(MARGIN + pixel / CORE_SIDE) * Cutout::SIDE + MARGIN + pixel % CORE_SIDE])
    })
}
