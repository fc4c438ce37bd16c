//! The stages that can stand anywhere in a pipeline, and more than once.

pub mod add;
pub mod diffuse;
pub mod inject;
pub mod matmul;
pub mod noise;
pub mod paths;
pub mod similar;
