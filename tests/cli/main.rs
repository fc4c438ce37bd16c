//! Tests that drive the real binary, from the repository's root.
//!
//! Those that need a GPU, a tool or real frames are ignored with that reason, by which
//! `scripts/test-ignored.sh` runs them. `SKYSIFT_BIN` names another binary to test, so that this executable
//! can be copied to another machine.

mod common;

mod accuracy;
mod bad_input;
mod bad_nights;
mod batch;
mod clock;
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
mod kept_rows;
mod kernel;
mod library;
mod manual;
mod measuring;
#[cfg(target_os = "linux")]
mod memory;
mod meteor_station;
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
mod review;
mod review_page;
mod sequences;
mod silence;
mod similar;
mod skies;
mod sky;
#[cfg(target_os = "linux")]
mod soak;
mod stack;
mod stream;
mod systemd;
mod troubles;
mod watch;
