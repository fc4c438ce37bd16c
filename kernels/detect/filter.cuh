// The matched filter.
#pragma once
#include "cell.cuh"

struct Detect {
    u32 *peak_bits, *row_peaks, *places;
    float* summits;  // the highest score of each warp of each pane
    float threshold;
    u32 limit, streaks;
};

constexpr float NARROWEST = 0.6f;
constexpr float WIDEST = 4.0f;
constexpr int NARROW_RADIUS = 4;
constexpr int WIDE_RADIUS = 8;
constexpr float NARROW_SIGMA = 1.9f;
constexpr float LOG2_E = 1.44269504f;

// A star's profile along one axis, with a height of one.
struct Profile {
    float sigma;
    int radius;

    DEVICE explicit Profile(float star_sigma)
        : sigma(clamp(star_sigma, NARROWEST, WIDEST)),
          radius(sigma <= NARROW_SIGMA ? NARROW_RADIUS : WIDE_RADIUS) {}

    DEVICE float tap(int distance) const {
        return distance == 0 ? 1
                             : two_to_the(-0.5f * LOG2_E * distance * distance * reciprocal(sigma * sigma));
    }
};

DEVICE int words_per_row(const CudaFrame& frame) { return (frame.width + WARP - 1) / WARP; }

// Residual times weight, and weight: the two planes that are filtered side by side.
using Pair = float2;

// Filters neighbouring places from one run of values.
template <int REACH, int PLACES, class Read>
DEVICE void smooth_run(const Pair (&taps)[REACH + 1], Read read, Pair (&sums)[PLACES]) {
    for (Pair& sum : sums) sum = {0, 0};
#pragma unroll
    for (int n = 0; n < PLACES + 2 * REACH; n++) {
        Pair value = read(n);
#pragma unroll
        for (int j = 0; j < PLACES; j++) {
            int distance = abs(n - REACH - j);
            if (distance <= REACH)
                sums[j].x += taps[distance].x * value.x, sums[j].y += taps[distance].y * value.y;
        }
    }
}

// With the rim, three runs of this many rows are as near to one per thread as a pane's columns get.
constexpr int RUN_ROWS = 11;
constexpr int RUNS_DOWN = 3;

// Odd strides let lanes that read down a column fall into different banks.
struct ScoreMemory {
    Pair smoothed[RUNS_DOWN * RUN_ROWS][PANE_WIDTH + 2 * WIDE_RADIUS + 1];
    PanePixels scores;
};

template <int REACH>
DEVICE void score_pane(const CudaFrame& frame, const Pane& pane, const Profile& profile,
                       ScoreMemory& shared) {
    constexpr int COLUMNS = PANE_WIDTH + 2 * REACH;
    static_assert(RUNS_DOWN * COLUMNS <= THREADS && RUNS_DOWN * RUN_ROWS >= PANE_HEIGHT &&
                  PANE_HEIGHT == WARP);
    float per_sigma = reciprocal(frame.state->noise);
    Pair taps[REACH + 1];
    for (int distance = 0; distance <= REACH; distance++)
        taps[distance] = {profile.tap(distance), square(profile.tap(distance))};

    if (threadIdx.x < RUNS_DOWN * COLUMNS) {
        int column = threadIdx.x % COLUMNS, first = threadIdx.x / COLUMNS * RUN_ROWS;
        Pair sums[RUN_ROWS];
        pane.reading(REACH + RUNS_DOWN * RUN_ROWS - PANE_HEIGHT, [&](auto reader) {
            reader.x = pane.left + column - REACH, reader.y = pane.top + first - REACH;
            auto read = [&](int n) -> Pair {
                float weight = reader.at_or(0, frame.weight, 0, n);
                return {weight * or_zero(reader.at(frame.image, 0, n)), weight};
            };
            smooth_run<REACH>(taps, read, sums);
        });
        for (int j = 0; j < RUN_ROWS; j++) shared.smoothed[first + j][column] = sums[j];
    }
    __syncthreads();
    // Here a lane takes a row, and its run lies across.
    Pair sums[OWN_ROWS];
    smooth_run<REACH>(taps, [&](int n) { return shared.smoothed[lane()][warp() * OWN_ROWS + n]; }, sums);
    for (int i = 0; i < OWN_ROWS; i++)
        shared.scores[lane()][warp() * OWN_ROWS + i] =
            sums[i].y > 1e-37f ? sums[i].x * per_sigma * reciprocal_root(sums[i].y) : blank();
    __syncthreads();
}

// In panes. Reads 8 bytes per pixel and writes 4, and measures the cells. It also clears the last
// frame's peaks.
KERNEL __launch_bounds__(THREADS, 4) detect_score(CudaFrame frame, Detect stage) {
    wait_for_previous_kernel();
    __shared__ ScoreMemory shared;
    Pane pane = pane_on_cells(frame, downward());
    Profile profile(frame.state->star_sigma);
    if (is_halted(frame)) return;
    profile.radius == NARROW_RADIUS ? score_pane<NARROW_RADIUS>(frame, pane, profile, shared)
                                    : score_pane<WIDE_RADIUS>(frame, pane, profile, shared);
    float summit = blank();
    for (int j = 0; j < OWN_ROWS; j++) {
        float score = shared.scores[pane.row + j][pane.column];
        pane.write(frame.score, j, score), summit = fmaxf(summit, score);
    }
    summit = warp_max(summit);
    if (lane() == 0) stage.summits[pane.index * WARPS + warp()] = summit;
    if (global_thread() < frame.height) stage.row_peaks[global_thread()] = 0;
    if (global_thread() < frame.height * words_per_row(frame)) stage.peak_bits[global_thread()] = 0;
    measure_pane<MeshKind::Score>(frame, frame.scatter, pane, shared.scores);
}
