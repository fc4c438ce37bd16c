// The matched filter: the weighted difference image, correlated with a Gaussian PSF.
#pragma once
#include "mesh.cuh"
#include "generated/detect.cuh"
#include "generated/detect_matched_filter.cuh"

constexpr float LOG2_E = 1.44269504f;

// The PSF along one axis: a Gaussian with a height of one.
struct PsfProfile {
    float sigma;
    int radius;

    DEVICE explicit PsfProfile(float star_sigma)
        : sigma(clamp(star_sigma, MIN_FILTER_SIGMA, MAX_FILTER_SIGMA)),
          radius(sigma <= NARROW_SIGMA ? NARROW_RADIUS : WIDE_RADIUS) {}

    DEVICE float tap(int distance) const {
        return distance == 0 ? 1
                             : two_to_the(-0.5f * LOG2_E * distance * distance * reciprocal(sigma * sigma));
    }
};

DEVICE int words_per_row(const CudaFrame& frame) { return (frame.width + WARP - 1) / WARP; }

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
struct ScoreMemory {
    FilterSums smoothed[RUNS_DOWN * RUN_ROWS][REGION_WIDTH + 2 * WIDE_RADIUS + 1];
    RegionPixels scores;
};

template <int RADIUS>
DEVICE void score_region(const CudaFrame& frame, const BlockRegion& region, const PsfProfile& psf,
                         ScoreMemory& shared) {
    constexpr int COLUMNS = REGION_WIDTH + 2 * RADIUS;
    static_assert(RUNS_DOWN * COLUMNS <= THREADS && RUNS_DOWN * RUN_ROWS >= REGION_HEIGHT &&
                  REGION_HEIGHT == WARP);
    float inverse_noise = reciprocal(frame.state->noise);
    FilterSums taps[RADIUS + 1];
    for (int distance = 0; distance <= RADIUS; distance++)
        taps[distance] = {psf.tap(distance), square(psf.tap(distance))};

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
        shared.scores[lane()][warp() * OWN_ROWS + i] =
            sums[i].y > 1e-37f ? sums[i].x * inverse_noise * reciprocal_root(sums[i].y) : blank();
    __syncthreads();
}

// One block per region. Reads 8 bytes per pixel and writes 4, and measures the mesh cells. It also clears the
// last frame's peaks.
KERNEL __launch_bounds__(THREADS, 4) detect_score(CudaFrame frame, DetectKernelArgs stage) {
    wait_for_previous_kernel();
    __shared__ ScoreMemory shared;
    BlockRegion region = region_on_cells(frame, downward());
    PsfProfile psf(frame.state->star_sigma);
    if (is_halted(frame)) return;
    psf.radius == NARROW_RADIUS ? score_region<NARROW_RADIUS>(frame, region, psf, shared)
                                : score_region<WIDE_RADIUS>(frame, region, psf, shared);
    float highest = blank();
    for (int j = 0; j < OWN_ROWS; j++) {
        float score = shared.scores[region.row + j][region.column];
        region.write(frame.score, j, score), highest = fmaxf(highest, score);
    }
    highest = warp_max(highest);
    if (lane() == 0) stage.warp_maxima[region.index * WARPS + warp()] = highest;
    if (global_thread() < frame.height) stage.row_peaks[global_thread()] = 0;
    if (global_thread() < frame.height * words_per_row(frame)) stage.peak_bits[global_thread()] = 0;
    measure_region<MeshKind::Score>(frame, frame.score_noise, region, shared.scores);
}
