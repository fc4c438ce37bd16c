// The matched filter.
#pragma once
#include "common.cuh"

struct Detect {
    u32 *peak_bits, *row_peaks, *places;
    float threshold;
    u32 limit, streaks;
};

constexpr float NARROWEST = 0.6f;
constexpr float WIDEST = 4.0f;
constexpr int NARROW_RADIUS = 4;
constexpr int WIDE_RADIUS = 8;
constexpr float NARROW_SIGMA = 1.9f;

// A star's profile along one axis. A whole warp must build it.
struct Profile {
    float sigma, scale;
    int radius;

    DEVICE explicit Profile(float star_sigma) {
        sigma = clamp(star_sigma, NARROWEST, WIDEST);
        radius = sigma <= NARROW_SIGMA ? NARROW_RADIUS : WIDE_RADIUS;
        scale = 1;
        scale = __fdividef(1, warp_sum(lane() <= 2 * radius ? tap(lane() - radius) : 0));
    }

    DEVICE float tap(int distance) const {
        return scale * __expf(__fdividef(-0.5f * distance * distance, sigma * sigma));
    }
};

// Residual times weight, and weight: the two planes that are filtered side by side.
using Pair = float2;

// Filters `STRIP` neighbouring places from one run of values.
template <int REACH, class Read>
DEVICE void smooth_strip(const float (&taps)[REACH + 1], Read read, Pair (&sums)[STRIP]) {
    for (Pair& sum : sums) sum = {0, 0};
#pragma unroll
    for (int n = 0; n < STRIP + 2 * REACH; n++) {
        Pair value = read(n);
#pragma unroll
        for (int j = 0; j < STRIP; j++) {
            int distance = abs(n - REACH - j);
            if (distance <= REACH)
                sums[j].x += taps[distance] * value.x, sums[j].y += square(taps[distance]) * value.y;
        }
    }
}

template <int REACH>
DEVICE void score_tile(const Frame& frame, const Detect& stage, const Profile& profile, Pair* shared) {
    // An odd stride lets lanes that read down a column fall into different banks.
    constexpr int SIDE = TILE + 2 * REACH, STRIDE = SIDE + 1;
    Pair *input = shared, *smoothed = shared + SIDE * STRIDE, sums[STRIP];
    Tile tile(frame.width);
    float taps[REACH + 1], per_sigma = 1 / frame.state->noise;
    for (int distance = 0; distance <= REACH; distance++) taps[distance] = profile.tap(distance);

    for_each_in_square<SIDE>([&](int i, int j) {
        int x = tile.left + i - REACH, y = tile.top + j - REACH;
        float weight = or_zero(frame.plane(frame.weight).at_or_blank(x, y));
        input[j * STRIDE + i] = {weight * or_zero(frame.plane(frame.image).at_or_blank(x, y)) * per_sigma,
                                 weight};
    });
    __syncthreads();
    for (int item = threadIdx.x; item < SIDE * (TILE / STRIP); item += THREADS) {
        int i = item % SIDE, first = item / SIDE * STRIP;
        smooth_strip<REACH>(taps, [&](int n) { return input[(first + n) * STRIDE + i]; }, sums);
        for (int j = 0; j < STRIP; j++) smoothed[(first + j) * STRIDE + i] = sums[j];
    }
    __syncthreads();
    // Here a lane takes a row, and its strip lies across.
    smooth_strip<REACH>(taps, [&](int n) { return smoothed[lane() * STRIDE + warp() * STRIP + n]; }, sums);
    float* scores = reinterpret_cast<float*>(input);
    for (int i = 0; i < STRIP; i++) {
        scores[lane() * STRIDE + warp() * STRIP + i] =
            sums[i].y > 0 ? sums[i].x * rsqrtf(sums[i].y) : blank();
    }
    __syncthreads();
    for (int j = 0; j < STRIP && tile.x < frame.width && tile.y + j < frame.height; j++) {
        frame.score[(tile.y + j) * frame.width + tile.x] = scores[(warp() * STRIP + j) * STRIDE + lane()];
    }
}

// Tiled. Reads 8 bytes per pixel and writes 4.
KERNEL detect_score(Frame frame, Detect stage) {
    if (frame.halted()) return;
    constexpr int SIDE = TILE + 2 * WIDE_RADIUS;
    __shared__ Pair shared[(SIDE + TILE) * (SIDE + 1)];
    for (int row = global_thread(); row < frame.height; row += gridDim.x * THREADS) stage.row_peaks[row] = 0;
    Profile profile(frame.state->star_sigma);
    if (profile.radius == NARROW_RADIUS) {
        score_tile<NARROW_RADIUS>(frame, stage, profile, shared);
    } else {
        score_tile<WIDE_RADIUS>(frame, stage, profile, shared);
    }
}
