// The matched filter for a measured PSF, which is a sum of separable terms.
#pragma once
#include "detect/profile.cuh"
#include "generated/detect_measured_filter.cuh"
#include "mesh.cuh"

struct MeasuredFilterMemory {
    // Across, and down.
    float taps[2][2 * MAX_FILTER_RADIUS + 1];
    float columns[REGION_HEIGHT][REGION_WIDTH + 2 * MAX_FILTER_RADIUS];
};

// Filters the plane that `read(pixel)` gives with the term `tap(axis, offset)`, and adds that to the sums of
// a thread's pixels. The whole block calls it.
template <class Tap, class Read>
DEVICE void add_filtered(const CudaFrame& frame, const BlockRegion& region, int radius, Tap tap, Read read,
                         MeasuredFilterMemory& shared, float (&sums)[OWN_ROWS]) {
    int side = 2 * radius + 1, width = REGION_WIDTH + 2 * radius;
    if (int axis = threadIdx.x / side, index = threadIdx.x % side; axis < 2)
        shared.taps[axis][index] = tap(axis, index - radius);
    __syncthreads();
    for (int n = threadIdx.x; n < width * REGION_HEIGHT; n += THREADS) {
        int x = region.left - radius + n % width, top = region.top - radius + n / width;
        int end = u32(x) < frame.width ? min(top + side, frame.height) : 0;
        float sum = 0;
#pragma unroll 4
        for (int y = max(top, 0); y < end; y++) sum += shared.taps[1][y - top] * read(y * frame.width + x);
        shared.columns[n / width][n % width] = sum;
    }
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < side; index++) {
        for (int j = 0; j < OWN_ROWS; j++)
            sums[j] += shared.taps[0][index] * shared.columns[region.row + j][region.column + index];
    }
    __syncthreads();
}

DEVICE void score_measured(const CudaFrame& frame, const BlockRegion& region, const PsfProfile& psf,
                           MeasuredFilterMemory& shared, RegionPixels& scores) {
    auto weight = [&](int pixel) { return load_read_only(frame.weight + pixel); };
    auto product = [&](int pixel) { return weight(pixel) * or_zero(load_read_only(frame.image + pixel)); };
    float signal[OWN_ROWS] = {}, information[OWN_ROWS] = {};
#pragma unroll 1
    for (int one = 0; one < psf.terms; one++) {
        auto tap = [&](int axis, int offset) { return psf.measured_tap(one, axis, offset); };
        add_filtered(frame, region, psf.radius, tap, product, shared, signal);
#pragma unroll 1
        for (int other = 0; other <= one; other++) {
            auto pair = [&](int axis, int offset) {
                return (axis == 0 && other != one ? 2 : 1) * tap(axis, offset) *
                       psf.measured_tap(other, axis, offset);
            };
            add_filtered(frame, region, psf.radius, pair, weight, shared, information);
        }
    }
    for (int j = 0; j < OWN_ROWS; j++)
        scores[region.row + j][region.column] = information[j] > MIN_INFORMATION
                                                    ? signal[j] / frame.state->noise * rsqrtf(information[j])
                                                    : blank();
    __syncthreads();
}
