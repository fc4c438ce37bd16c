//! The output folder: its lock, the manifest of its files, and the logs that grow in it.

pub mod append_log;
mod checkpoint;
pub mod folder;
pub mod handover;
pub mod manifest;
mod policy;
pub mod run_file;

pub use self::checkpoint::CheckpointTimer;
pub use self::folder::OutputFolder;
pub use self::handover::{hand_over, holds_run, written_in};
pub use self::policy::RunPolicy;
pub use crate::sinks::RunOutput;
