// The frame's peaks. They are listed in any order, and marked so that each can find its place in raster
// order.
#pragma once
#include "common.cuh"
#include "generated/detect.cuh"
#include "generated/detect_extended.cuh"

// In `peak_pixels`, marks a peak of the wide filter.
constexpr u32 WIDE_PEAK = SIGN;

// A row has a bit for each pixel, and then one for each node of the wide filter.
DEVICE int words_per_row(const CudaFrame& frame) {
    return (frame.width + frame.width / NODE_SPACING + WARP - 1) / WARP;
}
DEVICE int bit_in_row(const CudaFrame& frame, int x, u32 kind) {
    return kind == WIDE_PEAK ? frame.width + x / NODE_SPACING : x;
}

// One thread calls it.
DEVICE void list_peak(const CudaFrame& frame, const DetectKernelArgs& stage, int x, int y, u32 kind = 0) {
    int bit = bit_in_row(frame, x, kind);
    atomicOr(&stage.peak_bits[y * words_per_row(frame) + bit / WARP], 1u << bit % WARP);
    atomicAdd(&stage.row_peaks[y], 1);
    stage.peak_pixels[atomicAdd(&frame.state->peaks, 1)] = kind | (y * frame.width + x);
}

// Where the scatter around a peak of the wide filter waits for its fit.
DEVICE float& wide_scatter_at(const CudaFrame& frame, const DetectKernelArgs& stage, int x, int y) {
    constexpr int SIDE = 2 * NODE_SPACING;
    return stage.wide_scatters[y / SIDE * ((frame.width + SIDE - 1) / SIDE) + x / SIDE];
}

// How many peaks come before the one at this bit of a row. Every thread must call it, and gets it.
DEVICE u32 peaks_before(const CudaFrame& frame, const DetectKernelArgs& stage, int bit, int y) {
    u32 count[] = {0};
#pragma unroll 4
    for (int above = threadIdx.x; above < y; above += THREADS) count[0] += stage.row_peaks[above];
    for (int word = threadIdx.x; word <= bit / WARP; word += THREADS)
        count[0] += __popc(stage.peak_bits[y * words_per_row(frame) + word] &
                           (word < bit / WARP ? ~0u : (1u << bit % WARP) - 1));
    block_sums(count);
    return count[0];
}
