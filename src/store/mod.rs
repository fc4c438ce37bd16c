//! The output folder: its lock, the manifest of its files, and the logs that grow in it.

pub mod append_log;
pub mod folder;
pub mod handover;
pub mod manifest;
pub mod run_file;
