// The best matches of every row of the frame. Mirrors src/stages/similar/{units,ranking}.rs,
// bit for bit: a cosine is one chain of fused multiply-adds, in the order of the elements.
#pragma once

#include "common.cuh"

constexpr int BLOCK_ROWS = 128;                   // rows of the frame in a panel
constexpr int SLAB = 8;                           // elements of each that are in shared memory at once
constexpr int QUAD = 4;                           // floats in a float4
constexpr int THREAD_ROWS = 2 * QUAD;             // of each panel, that one thread multiplies
constexpr int PLACES = BLOCK_ROWS / THREAD_ROWS;  // of threads along a panel
static_assert(PLACES * PLACES == THREADS && 2 * BLOCK_ROWS == THREADS && SLAB * BLOCK_ROWS == QUAD * THREADS);

// A match as one number that sorts best last: the cosine's bits, then the inverted index. 0 is none.
using Key = usize;

struct Rows {
    float* units;  // [panel][element][row in the panel]
    Key* best;     // [row][rank]
    int k;
    int depth;  // the frame's width, rounded up to whole slabs
    int panels, keys;
};

DEVICE Key key_of(float cosine, u32 index) { return Key(to_ordered(cosine + 0.f)) << 32 | ~index; }
DEVICE float cosine_of(Key key) { return key ? from_ordered(key >> 32) : -infinity(); }

// One warp per row of the whole panels. Reads the frame twice and writes it once. A row that is zero,
// holds a blank or lies beyond the frame becomes NaN, which no comparison lets through.
KERNEL similar_normalise(CudaFrame frame, Rows stage) {
    wait_for_previous_kernel();
    int row = global_thread() / WARP, width = row < frame.height ? frame.width : 0;
    if (is_halted(frame) || row >= stage.panels * BLOCK_ROWS) return;
    const float* values = frame.image + usize(row) * frame.width;
    double squares = 0;
    for (int x = lane(); x < width; x += WARP) squares += double(values[x]) * values[x];
    double scale = 1 / sqrt(warp_sum(squares));
    float* unit = stage.units + usize(row / BLOCK_ROWS) * stage.depth * BLOCK_ROWS + row % BLOCK_ROWS;
    for (int x = lane(); x < stage.depth; x += WARP)
        unit[usize(x) * BLOCK_ROWS] = (x < width ? values[x] : 0) * scale;
    for (int key = global_thread(); key < stage.keys; key += gridDim.x * THREADS) stage.best[key] = 0;
}

// Each rank keeps the better key and hands the other down, so any order of arrival ends the same.
__device__ __noinline__ void offer(Key* best, int k, Key key) {
    if (key < __ldcg(best + k - 1)) return;
    for (int rank = 0; rank < k && key; rank++) key = min(key, atomicMax(best + rank, key));
}

// A thread takes two runs of four rows from each panel, half a panel apart.
DEVICE int row_in_panel(int place, int n) { return n / QUAD * (BLOCK_ROWS / 2) + place * QUAD + n % QUAD; }

DEVICE void load_rows(const float4* slab, int element, int place, float (&values)[THREAD_ROWS]) {
    for (int n = 0; n < THREAD_ROWS; n += QUAD)
        *reinterpret_cast<float4*>(values + n) = slab[(element * BLOCK_ROWS + row_in_panel(place, n)) / QUAD];
}

// The cosines of a thread's rows of one panel with its rows of the other. While one slab is
// multiplied, the next is on its way through registers.
DEVICE void multiply(const Rows& stage, const int (&panels)[2], const int (&places)[2],
                     float (&cosines)[THREAD_ROWS][THREAD_ROWS]) {
    __shared__ float4 slabs[2][2][THREADS];
    int count = stage.depth / SLAB;
    float4 coming[2];
    auto fetch = [&](int slab) {
        const float4* quads = reinterpret_cast<const float4*>(stage.units) + threadIdx.x;
        for (int side = 0; side < 2; side++)
            coming[side] = load_read_only(quads + usize(panels[side] * count + slab) * THREADS);
    };
    fetch(0);
    for (int slab = 0; slab < count; slab++) {
        auto& shared = slabs[slab % 2];
        for (int side = 0; side < 2; side++) shared[side][threadIdx.x] = coming[side];
        __syncthreads();
        if (slab + 1 < count) fetch(slab + 1);
#pragma unroll
        for (int element = 0; element < SLAB; element++) {
            alignas(float4) float values[2][THREAD_ROWS];
            for (int side = 0; side < 2; side++) load_rows(shared[side], element, places[side], values[side]);
            for (int i = 0; i < THREAD_ROWS; i++)
                for (int j = 0; j < THREAD_ROWS; j++)
                    cosines[i][j] = fmaf(values[0][i], values[1][j], cosines[i][j]);
        }
    }
}

// panels * (panels + 1) / 2 blocks: one for each pair of panels, whose cosines serve the rows of
// both. Neighbours come first, since they often set the bar high. A block reads 1 KiB per element
// from the cache for 16384 multiply-adds, so arithmetic is the limit.
KERNEL __launch_bounds__(THREADS, 2) similar_compare(CudaFrame frame, Rows stage) {
    wait_for_previous_kernel();
    int first = blockIdx.x % stage.panels, apart = blockIdx.x / stage.panels;
    if (is_halted(frame)) return;
    int panels[] = {first, (first + apart) % stage.panels};
    int places[] = {int(threadIdx.x) / PLACES, int(threadIdx.x) % PLACES};

    // What a match must beat. An old value only lets more through to `offer`.
    __shared__ Key bars[2][BLOCK_ROWS];
    int own_side = threadIdx.x / BLOCK_ROWS, own_row = threadIdx.x % BLOCK_ROWS;
    int row = min((own_side ? panels[1] : panels[0]) * BLOCK_ROWS + own_row, frame.height - 1);
    bars[own_side][own_row] = __ldcg(stage.best + (row + 1) * stage.k - 1);

    float cosines[THREAD_ROWS][THREAD_ROWS] = {};
    multiply(stage, panels, places, cosines);

#pragma unroll
    for (int side = 0; side < 2; side++) {
        if (side == 1 && apart == 0) return;
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) {
            auto cosine = [&](int j) { return side ? cosines[j][i] : cosines[i][j]; };
            float highest = cosine(0);
            for (int j = 1; j < THREAD_ROWS; j++) highest = fmaxf(highest, cosine(j));
            Key bar = bars[side][row_in_panel(places[side], i)];
            if (!(highest >= cosine_of(bar))) continue;
            int item = panels[side] * BLOCK_ROWS + row_in_panel(places[side], i);
#pragma unroll
            for (int j = 0; j < THREAD_ROWS; j++) {
                int match = panels[1 - side] * BLOCK_ROWS + row_in_panel(places[1 - side], j);
                Key key = key_of(cosine(j), match);
                if (key > bar && match != item && !isnan(cosine(j)))
                    offer(stage.best + item * stage.k, stage.k, key);
            }
        }
    }
}
