//! The stages of the search, from calibration to tracks.

pub mod calibrate;
pub mod detect;
pub mod shift;
pub mod stack;
pub mod track;
pub mod whiten;

#[cfg(test)]
mod tests;
