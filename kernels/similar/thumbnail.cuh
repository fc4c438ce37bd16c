// The frame as a few cells. Mirrors src/stages/similar/thumbnail.rs.
#pragma once

#include "common.cuh"

constexpr int THUMBNAIL_SIDE = 32;

struct Thumbnail {
    float* means;
};

DEVICE int cell_start(int cell, int length) {
    return min(usize(cell) * max(length, THUMBNAIL_SIDE) / THUMBNAIL_SIDE, usize(length));
}

// One warp per cell. Reads the frame once.
KERNEL similar_thumbnail(CudaFrame frame, Thumbnail stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    int cell = global_thread() / WARP, column = cell % THUMBNAIL_SIDE, row = cell / THUMBNAIL_SIDE;
    int left = cell_start(column, frame.width), width = cell_start(column + 1, frame.width) - left;
    int top = cell_start(row, frame.height), height = cell_start(row + 1, frame.height) - top;
    double sum = 0;
    int known = 0;
#pragma unroll 8
    for (int n = lane(); n < width * height; n += WARP) {
        float value = load_read_only(frame.image + (top + n / width) * frame.width + left + n % width);
        sum += or_zero(value), known += !isnan(value);
    }
    float mean = warp_sum(sum) / warp_sum(known);
    if (lane() == 0) stage.means[cell] = mean;
}
