// The matched filter for a Gaussian PSF, which is separable and symmetric.
#pragma once
#include "detect/profile.cuh"
#include "mesh.cuh"

// The difference times its weight, and the weight: the two planes that are filtered side by side.
using FilterSums = float2;

// Filters PLACES neighbouring pixels from one run of values.
template <int RADIUS, int PLACES, class Read>
DEVICE void smooth_run(const FilterSums (&taps)[RADIUS + 1], Read read, FilterSums (&sums)[PLACES]) {
    for (FilterSums& sum : sums) sum = {0, 0};
#pragma unroll
    for (int n = 0; n < PLACES + 2 * RADIUS; n++) {
        FilterSums value = read(n);
#pragma unroll
        for (int j = 0; j < PLACES; j++) {
            int distance = abs(n - RADIUS - j);
            if (distance <= RADIUS)
                sums[j].x += taps[distance].x * value.x, sums[j].y += taps[distance].y * value.y;
        }
    }
}

// With the halo, three runs of this many rows per column give nearly one run per thread.
constexpr int RUN_ROWS = 11;
constexpr int RUNS_DOWN = 3;

// Odd strides let lanes that read down a column fall into different banks.
struct GaussianFilterMemory {
    FilterSums smoothed[RUNS_DOWN * RUN_ROWS][REGION_WIDTH + 2 * WIDE_RADIUS + 1];
};

template <int RADIUS>
DEVICE void score_gaussian(const CudaFrame& frame, const BlockRegion& region, const PsfProfile& psf,
                           GaussianFilterMemory& shared, RegionPixels& scores) {
    constexpr int COLUMNS = REGION_WIDTH + 2 * RADIUS;
    static_assert(RUNS_DOWN * COLUMNS <= THREADS && RUNS_DOWN * RUN_ROWS >= REGION_HEIGHT &&
                  REGION_HEIGHT == WARP);
    float inverse_noise = reciprocal(frame.state->noise);
    FilterSums taps[RADIUS + 1];
    for (int distance = 0; distance <= RADIUS; distance++)
        taps[distance] = {psf.gaussian_tap(distance), square(psf.gaussian_tap(distance))};

    if (threadIdx.x < RUNS_DOWN * COLUMNS) {
        int column = threadIdx.x % COLUMNS, first = threadIdx.x / COLUMNS * RUN_ROWS;
        FilterSums sums[RUN_ROWS];
        region.reading(RADIUS + RUNS_DOWN * RUN_ROWS - REGION_HEIGHT, [&](auto reader) {
            reader.x = region.left + column - RADIUS, reader.y = region.top + first - RADIUS;
            auto read = [&](int n) -> FilterSums {
                float weight = reader.at_or(0, frame.weight, 0, n);
                return {weight * or_zero(reader.at(frame.image, 0, n)), weight};
            };
            smooth_run<RADIUS>(taps, read, sums);
        });
        for (int j = 0; j < RUN_ROWS; j++) shared.smoothed[first + j][column] = sums[j];
    }
    __syncthreads();
    // Here a lane takes a row, and its run lies across.
    FilterSums sums[OWN_ROWS];
    smooth_run<RADIUS>(taps, [&](int n) { return shared.smoothed[lane()][warp() * OWN_ROWS + n]; }, sums);
    for (int i = 0; i < OWN_ROWS; i++)
        scores[lane()][warp() * OWN_ROWS + i] =
            sums[i].y > 1e-37f ? sums[i].x * inverse_noise * reciprocal_root(sums[i].y) : blank();
    __syncthreads();
}
