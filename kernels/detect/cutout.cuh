// The pixels around a detection. Mirrors src/cutout.rs.
#pragma once
#include "common.cuh"

// For a block, whose threads each take a pixel.
DEVICE void cut_out(const CudaFrame& frame, const Detection& found, Cutout& cutout) {
    static_assert(CUTOUT_SIDE * CUTOUT_SIDE == THREADS);
    int column = threadIdx.x % CUTOUT_SIDE, row = threadIdx.x / CUTOUT_SIDE;
    int left = floorf(found.x + 0.5f) - CUTOUT_SIDE / 2, top = floorf(found.y + 0.5f) - CUTOUT_SIDE / 2;
    float sigmas = image_view(frame, frame.image).at_or_blank(left + column, top + row) / frame.state->noise;
    cutout.levels[row * CUTOUT_SIDE + column] =
        isnan(sigmas) ? -128 : rintf(clamp(CUTOUT_LEVELS * sigmas, -127.f, 127.f));
}
