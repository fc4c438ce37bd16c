//! The output folder and its transactions: the lock, the manifest, checkpoints, roll-back and the quota.
//!
//! It drives the sinks, which only encode.

mod checkpoint;
mod folder;
mod output;
mod policy;
mod run_json;
#[cfg(test)]
mod tests;

pub use self::checkpoint::{Checkpoint, CheckpointHeader, CheckpointTimer};
pub use self::folder::{OutputFolder, ensure_apart_from_inputs, holds_run, move_results, written_in};
pub use self::output::{LockedOutput, RunOutput};
pub use self::policy::{DiskQuota, DiskStatus, RunPolicy, disk_shortage};
