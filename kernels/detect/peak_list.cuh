// The frame's peaks. They are listed in any order, and marked so that each can find its place in raster
// order.
#pragma once
#include "common.cuh"
#include "generated/detect.cuh"
#include "generated/detect_extended.cuh"

// In `peak_pixels`, marks the peak of an extended object.
constexpr u32 EXTENDED_PEAK = SIGN;

DEVICE int words_per_row(const CudaFrame& frame) { return (frame.width + WARP - 1) / WARP; }

// One thread calls it. A pixel that is listed already stays as it is.
DEVICE void list_peak(const CudaFrame& frame, const DetectKernelArgs& stage, int x, int y, u32 kind = 0) {
    u32 bit = 1u << x % WARP;
    if (atomicOr(&stage.peak_bits[y * words_per_row(frame) + x / WARP], bit) & bit) return;
    atomicAdd(&stage.row_peaks[y], 1);
    stage.peak_pixels[atomicAdd(&frame.state->peaks, 1)] = kind | (y * frame.width + x);
}

// Where the extended object with this peak waits for its place in the list.
DEVICE Detection& extended_at(const CudaFrame& frame, const DetectKernelArgs& stage, int x, int y) {
    constexpr int SIDE = 2 * NODE_SPACING;
    return stage.extended[y / SIDE * ((frame.width + SIDE - 1) / SIDE) + x / SIDE];
}

// How many peaks come before this one in raster order. Every thread must call it, and gets it.
DEVICE u32 peaks_before(const CudaFrame& frame, const DetectKernelArgs& stage, int x, int y) {
    u32 count[] = {0};
#pragma unroll 4
    for (int above = threadIdx.x; above < y; above += THREADS) count[0] += stage.row_peaks[above];
    for (int word = threadIdx.x; word <= x / WARP; word += THREADS)
        count[0] += __popc(stage.peak_bits[y * words_per_row(frame) + word] &
                           (word < x / WARP ? ~0u : (1u << x % WARP) - 1));
    block_sums(count);
    return count[0];
}
