//! The values that flow between all other modules. It imports none of them.

pub mod append_log;
pub mod buffer;
pub mod cutout;
pub mod detection;
pub mod edge;
pub mod files;
pub mod frame;
pub mod image;
pub mod layout;
pub mod linear_system;
pub mod packed;
pub mod pose;
pub mod statistics;
pub mod summary;
pub mod table;
pub mod trace;
pub mod wcs;
