//! skysift finds faint moving objects in telescope frames.

pub mod cli;

pub mod pipeline;

pub mod simulate;

pub mod sinks;

pub mod sources;

pub mod stages;

pub mod formats;

pub mod buffer;
pub mod frame;
