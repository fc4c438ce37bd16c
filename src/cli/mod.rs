//! The commands, one file each.

pub mod inspect;

pub mod simulate;
