//! The values that flow between all other modules. It imports none of them.

pub mod append_log;
pub mod buffer;
pub mod byte_stream;
pub mod cadence;
pub mod cutout;
pub mod detection;
pub mod digest;
pub mod edge;
pub mod field;
pub mod files;
pub mod frame;
pub mod identity;
pub mod image;
pub mod input_file;
pub mod layout;
pub mod least_squares;
pub mod linear_system;
pub mod memory;
pub mod packed;
pub mod photometry;
pub mod pose;
pub mod rejection;
pub mod satellite_id;
pub mod sighting;
pub mod sky_track;
pub mod solution;
pub mod statistics;
pub mod summary;
pub mod table;
pub mod trace;
pub mod trail;
pub mod wcs;

/// Shares this file's `#[repr]` types, numeric constants and `kernels!` with the CUDA code: `make ptx` writes
/// them to `kernels/generated/NAME.cuh`. The macro includes assertions that fail once that header is stale.
macro_rules! share_with_cuda {
    ($name:literal) => {
        include!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/generated/", $name, ".rs"));
    };
}
pub(crate) use share_with_cuda;
