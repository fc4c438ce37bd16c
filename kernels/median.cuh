// Medians over a warp's or a block's threads.
#pragma once
#include "common.cuh"

// Sorts each of the N values across the lanes of a warp, with a bitonic network.
template <int N>
DEVICE void warp_sort(u32 (&values)[N]) {
#pragma unroll
    for (int run = 2; run <= WARP; run *= 2) {
#pragma unroll
        for (int distance = run / 2; distance > 0; distance /= 2) {
            bool takes_less = !(lane() & run) == !(lane() & distance);
            for (u32& value : values) {
                u32 other = __shfl_xor_sync(ALL_LANES, value, distance);
                value = takes_less ? min(value, other) : max(value, other);
            }
        }
    }
}

// Blanks sort last.
DEVICE u32 sort_key(float value) { return isnan(value) ? ~0u : to_ordered(value); }

// Of the warp's values, the one that has `rank` others below it.
DEVICE float warp_ranked(float value, int rank) {
    u32 keys[] = {sort_key(value)};
    warp_sort(keys);
    return from_ordered(__shfl_sync(ALL_LANES, keys[0], rank));
}

// Replaces each of a thread's values by its median over the block, blanks aside: the upper one of an
// even number, or blank. Each warp sorts its values, and each value is then ranked in every warp's
// list. All SIZE threads must call it.
template <int SIZE = THREADS, int N>
DEVICE void block_medians(float (&values)[N]) {
    __shared__ u32 lists[N][SIZE], medians[N];
    u32 keys[N], ranks[N] = {}, middles[N];
    for (int n = 0; n < N; n++) {
        keys[n] = sort_key(values[n]);
        middles[n] = __syncthreads_count(!isnan(values[n])) / 2;
    }
    warp_sort(keys);
    for (int n = 0; n < N; n++) lists[n][threadIdx.x] = keys[n];
    if (threadIdx.x < N) medians[threadIdx.x] = 0;
    __syncthreads();
    for (int n = 0; n < N; n++) {
#pragma unroll 8
        for (int first = 0; first < SIZE; first += WARP) {
            const u32* list = lists[n] + first;
            int below = 0;
            for (int step = WARP / 2; step > 0; step /= 2)
                below += list[below + step - 1] < keys[n] ? step : 0;
            ranks[n] += list[WARP - 1] < keys[n] ? WARP : below;
        }
    }
    for (int n = 0; n < N; n++) {
        // Of a warp's values that are low enough, the last is the highest.
        if (__popc(__ballot_sync(ALL_LANES, ranks[n] <= middles[n])) == lane() + 1)
            atomicMax(&medians[n], keys[n]);
    }
    __syncthreads();
    for (int n = 0; n < N; n++) values[n] = from_ordered(medians[n]);
}

template <int SIZE = THREADS>
DEVICE float block_median(float value) {
    float values[] = {value};
    block_medians<SIZE>(values);
    return values[0];
}
