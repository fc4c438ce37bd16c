//! The cells of a mesh.

pub use super::mesh::MeshCell;
