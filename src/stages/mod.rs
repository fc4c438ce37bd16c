//! The stages, one folder each. Stages never import each other.

pub mod detect;
pub mod shift;
pub mod track;
pub mod whiten;
