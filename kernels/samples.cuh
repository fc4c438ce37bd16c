// Reads a frame in the file's own sample type. Mirrors src/stages/common/samples.rs.
#pragma once
#include "pane.cuh"

struct Samples {
    const void* plane;
    u32 bytes;
    u32 order;  // `prmt`'s selector, from a sample's bytes to an int's or a float's
    float scale, zero;
    int missing;

    // Those of the frame's image, whether or not it has been decoded.
    DEVICE static Samples of(const Frame& frame) {
        return frame.stored ? *frame.stored : Samples{frame.image, 4, 0x3210, 1, 0};
    }

    // Calls `read(plane)`, with a pointer to unsigned numbers of the samples' size.
    template <class Read>
    DEVICE auto reading(Read read) const {
        return bytes == 2   ? read(static_cast<const u16*>(plane))
               : bytes == 1 ? read(static_cast<const u8*>(plane))
                            : read(static_cast<const u32*>(plane));
    }

    // The physical value at a place of that plane.
    template <class Reader, class T>
    DEVICE float at(Reader reader, const T* plane, int dx, int dy) const {
        constexpr bool IS_FLOAT = sizeof(T) == 4;
        int bits = reader.at(plane, dx, dy);
        asm("prmt.b32 %0, %0, 0, %1;" : "+r"(bits) : "r"(order));
        float value = __fadd_rn(zero, __fmul_rn(scale, IS_FLOAT ? __int_as_float(bits) : bits));
        return isfinite(value) & (IS_FLOAT | (bits != missing)) ? value : blank();
    }
};
