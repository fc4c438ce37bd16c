//! Turns matches into the rows of `similar.csv`.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::history::VectorHistory;
use super::ranking::{CosineMatch, MatchKey};
use super::{ComparedItems, Config, thumbnail};
use crate::core::cutout::Cutout;
use crate::core::frame::FrameRecord;
use crate::core::table::NumberFormat::{Fixed, Whole};
use crate::core::table::{StageOutput, StageTable};
use crate::stages::common::image_view::or_zero;

/// A row for each match.
pub const TABLE: StageTable = StageTable {
    file: "similar.csv",
    columns: &[("item", Whole), ("rank", Whole), ("match", Whole), ("cosine", Fixed(7))],
};

/// Side of the middle of a cut-out, which is what is compared.
const CORE_SIDE: usize = 8;

/// The options, and the history of frames or detections.
#[derive(Clone, Serialize, Deserialize)]
pub struct SimilarityTable {
    config: Config,
    history: VectorHistory,
}

impl SimilarityTable {
    /// With an empty history.
    pub fn new(config: &Config) -> Self {
        let length =
            if config.over == ComparedItems::Frames { thumbnail::CELLS } else { CORE_SIDE * CORE_SIDE };
        Self { config: config.clone(), history: VectorHistory::new(config.history as usize, length) }
    }

    /// The rows of a frame, before which there were `detected` detections.
    pub fn write(
        &mut self,
        record: &FrameRecord,
        stage_output: Option<&StageOutput>,
        detected: u64,
    ) -> Result<Vec<f64>> {
        let k = self.config.k as usize;
        let matches: Vec<CosineMatch> = match (self.config.over, stage_output, &record.cutouts) {
            (ComparedItems::Rows, Some(StageOutput { words, .. }), _) => {
                let keys = words.as_chunks::<{ MatchKey::WORDS }>().0.iter().map(|&key| bytemuck::cast(key));
                CosineMatch::all(keys, k).collect()
            }
            (ComparedItems::Frames, Some(StageOutput { words, .. }), _) => {
                let detail = thumbnail::detail(bytemuck::cast_slice(words));
                self.history.compare_and_keep(record.origin.index, &detail, k)?
            }
            (ComparedItems::Detections, _, Some(cutouts)) => {
                let cores: Vec<f32> = cutouts.iter().flat_map(core).collect();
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
fn core(cutout: &Cutout) -> [f32; CORE_SIDE * CORE_SIDE] {
    const MARGIN: usize = (Cutout::SIDE - CORE_SIDE) / 2;
    let sigmas = cutout.sigmas();
    std::array::from_fn(|pixel| {
        or_zero(sigmas[(MARGIN + pixel / CORE_SIDE) * Cutout::SIDE + MARGIN + pixel % CORE_SIDE])
    })
}
