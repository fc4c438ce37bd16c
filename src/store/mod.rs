//! The output folder and its transactions: the lock, the manifest, checkpoints, roll-back and the quota.
//!
//! It drives the sinks, which only encode.

mod aside;
mod checkpoint;
mod folder;
mod output;
mod policy;
mod review;
mod run_json;
mod stored_result;
#[cfg(test)]
mod tests;

pub use self::aside::{
    TailFrames, is_half_set_aside, is_superseded, results_checksum, set_aside, set_later_rows_aside,
    set_tails_aside, tail_rows,
};
#[cfg(test)]
pub use self::checkpoint::STATELESS_INTERVAL;
pub use self::checkpoint::{Checkpoint, CheckpointHeader, CheckpointTimer};
pub use self::folder::{
    OutputFolder, RUN_FILE, ensure_apart_from_inputs, holds_run, move_results, written_in,
};
pub use self::output::{LockedOutput, RunOutput};
pub use self::policy::{DiskQuota, DiskStatus, RunPolicy, disk_shortage};
pub use self::review::{REVIEW_FILE, Review, Verdict};
pub use self::run_json::{RunJson, stored_pipeline};
pub use self::stored_result::{StoredResult, StoredTrack};
