//! skysift finds faint moving objects in telescope frames.
//!
//! The crate's product is its command, [`main`]. The modules below are its map, and imports point
//! down the list.

// Ways to drive a pipeline.
mod cli;
mod daemon;
mod doctor;
mod monitor;
mod simulate;
mod trials;

// From a TOML file to a checked plan, and from a plan to results.
mod engine;
mod pipeline;
mod runner;

// The parts of a pipeline.
mod sinks;
mod sky;
mod sources;
mod stages;

// Bytes in, values out.
mod formats;

// Shortest paths, for a stage and for a command.
mod graph;

// Memory and launching.
mod backend;

// What flows between them all.
mod buffer;
mod cutout;
mod frame;
mod layout;
mod packed;
mod pose;
mod solve;
mod statistics;
mod table;
mod wcs;

pub use cli::main;
