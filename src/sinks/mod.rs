//! Where results go.

pub mod frames;
