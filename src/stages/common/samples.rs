//! A frame on a GPU, still in the file's own sample type.

use crate::backend::cuda::Pointer;
use crate::frame::{Encoding, Sample};

/// Where the samples are, and how they are read. Mirrors `Samples` in `kernels/samples.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Samples {
    plane: Pointer<u32>,
    bytes: u32,
    order: u32,
    scale: f32,
    zero: f32,
    missing: i32,
}

impl Samples {
    /// Those that fill `plane`.
    pub fn new(plane: Pointer<u32>, Encoding { sample, scale, zero, blank }: Encoding) -> Self {
        // Each digit picks a byte of the result: 4 is a zero, and 8 the sign of the sample's first byte.
        let order = match sample {
            Sample::U8 => 0x4440,
            Sample::U16 => 0x4410,
            Sample::I16BigEndian => 0x8801,
            Sample::F32 => 0x3210,
            Sample::F32BigEndian => 0x0123,
        };
        Self { plane, bytes: sample.bytes() as u32, order, scale, zero, missing: blank.unwrap_or(i32::MIN) }
    }
}
