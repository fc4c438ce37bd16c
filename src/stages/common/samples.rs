//! A frame on a GPU, still in the file's own sample type.

use crate::backend::cuda::DevicePointer;
use crate::core::frame::{SampleEncoding, SampleType};

/// Where the samples are, and how they are read.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RawSamples {
    plane: DevicePointer<u32>,
    bytes: u32,
    order: u32,
    scale: f32,
    zero: f32,
    missing: i32,
}

impl RawSamples {
    /// Describes the samples in `plane`.
    pub fn new(
        plane: DevicePointer<u32>,
        SampleEncoding { sample, scale, zero, blank, .. }: SampleEncoding,
    ) -> Self {
        // Each digit picks a byte of the result: 4 is a zero, and 8 the sign of the sample's first byte.
        let order = match sample {
            SampleType::U8 => 0x4440,
            SampleType::U16 => 0x4410,
            SampleType::I16BigEndian => 0x8801,
            SampleType::F32 => 0x3210,
            SampleType::F32BigEndian => 0x0123,
        };
        Self { plane, bytes: sample.bytes() as u32, order, scale, zero, missing: blank.unwrap_or(i32::MIN) }
    }
}

crate::core::share_with_cuda!("samples");
