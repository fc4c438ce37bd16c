//! Tests that drive the real binary, from the repository's root.
//!
//! Those with `cuda` in their names need a GPU, and those with `real_data` need `SKYSIFT_REAL_DATA`. Both
//! are ignored unless asked for: see the Makefile. `SKYSIFT_BIN` names another binary to test, so that
//! this executable can be copied to another machine.

mod common;

mod accuracy;
mod bad_input;
mod bad_nights;
mod batch;
mod commands;
mod crashes;
mod daemon;
mod determinism;
mod diffuse_and_matmul;
mod disk;
mod examples;
mod file_formats;
mod graphs;
mod init;
mod library;
mod likeness;
mod manual;
#[cfg(target_os = "linux")]
mod memory;
mod monitor;
mod nights;
mod odd_frames;
mod other_stages;
mod output_folder;
mod pipeline_files;
mod real_data;
#[cfg(target_os = "linux")]
mod released;
mod report;
mod report_page;
mod sequences;
mod skies;
mod sky;
#[cfg(target_os = "linux")]
mod soak;
mod stack;
mod stream;
mod systemd;
mod watch;
