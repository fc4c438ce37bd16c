// Reads a frame in the file's own sample type.
#pragma once
#include "block_region.cuh"

// The samples of the frame's image, whether or not it has been decoded.
DEVICE RawSamples samples_of(const CudaFrame& frame) {
    return frame.raw_samples ? *frame.raw_samples
                             : RawSamples{reinterpret_cast<u32*>(frame.image), 4, 0x3210, 1, 0};
}

// Calls `read(plane)`, with a pointer to unsigned numbers of the samples' size.
template <class Read>
DEVICE auto with_plane(const RawSamples& samples, Read read) {
    const void* plane = samples.plane;
    return samples.bytes == 2   ? read(static_cast<const u16*>(plane))
           : samples.bytes == 1 ? read(static_cast<const u8*>(plane))
                                : read(static_cast<const u32*>(plane));
}

// The physical value at a place of that plane.
template <class PixelReader, class T>
DEVICE float sample_at(const RawSamples& samples, PixelReader reader, const T* plane, int dx, int dy) {
    constexpr bool IS_FLOAT = sizeof(T) == 4;
    int bits = reader.at(plane, dx, dy);
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(bits) : "r"(samples.order));
    float value = __fadd_rn(samples.zero, __fmul_rn(samples.scale, IS_FLOAT ? __int_as_float(bits) : bits));
    return isfinite(value) & (IS_FLOAT | (bits != samples.missing)) ? value : blank();
}
