// The best matches of every row of the frame, and its thumbnail. See src/stages/ops/similar. The matches
// are the CPU's, bit for bit: a cosine is one chain of fused multiply-adds, in the order of the elements.
#include "common.cuh"
#include "generated/similar_rows.cuh"
#include "generated/similar_thumbnail.cuh"

constexpr int QUAD = 4;                                      // floats in a float4
constexpr int THREAD_ROWS = 2 * QUAD;                        // of each panel, that one thread multiplies
constexpr int PANEL_THREADS = GPU_PANEL_ROWS / THREAD_ROWS;  // threads along a panel
static_assert(PANEL_THREADS * PANEL_THREADS == THREADS && 2 * GPU_PANEL_ROWS == THREADS &&
              ELEMENTS_PER_STEP * GPU_PANEL_ROWS == QUAD * THREADS);

// A match as one number that sorts best last: the cosine's bits, then the inverted index. 0 is none.
using MatchSortKey = u64;

DEVICE MatchSortKey key_of(float cosine, u32 index) {
    return MatchSortKey(to_ordered(cosine + 0.f)) << 32 | ~index;
}
DEVICE float cosine_of(MatchSortKey key) { return key ? from_ordered(key >> 32) : -infinity(); }

// One warp per row of the whole panels. Reads the frame twice and writes it once. A row that is zero,
// holds a blank or lies beyond the frame becomes NaN, which no comparison lets through.
KERNEL similar_normalise(CudaFrame frame, RowMatchKernelArgs stage) {
    wait_for_previous_kernel();
    int row = global_thread() / WARP, width = row < frame.height ? frame.width : 0;
    if (is_halted(frame) || row >= stage.panels * GPU_PANEL_ROWS) return;
    const float* values = frame.image + usize(row) * frame.width;
    double squares = 0;
    for (int x = lane(); x < width; x += WARP) squares += double(values[x]) * values[x];
    double scale = 1 / sqrt(warp_sum(squares));
    float* unit =
        stage.units + usize(row / GPU_PANEL_ROWS) * stage.depth * GPU_PANEL_ROWS + row % GPU_PANEL_ROWS;
    for (int x = lane(); x < stage.depth; x += WARP)
        unit[usize(x) * GPU_PANEL_ROWS] = (x < width ? values[x] : 0) * scale;
    for (int key = global_thread(); key < stage.keys; key += gridDim.x * THREADS) stage.best[key] = 0;
}

// Each rank keeps the better key and hands the other down, so any order of arrival ends the same.
__device__ __noinline__ void offer(MatchSortKey* best, int k, MatchSortKey key) {
    if (key < __ldcg(best + k - 1)) return;
    for (int rank = 0; rank < k && key; rank++) key = min(key, atomicMax(best + rank, key));
}

// A thread takes two runs of four rows from each panel, half a panel apart.
DEVICE int row_in_panel(int thread, int n) {
    return n / QUAD * (GPU_PANEL_ROWS / 2) + thread * QUAD + n % QUAD;
}

DEVICE void load_rows(const float4* slice, int element, int thread, float (&values)[THREAD_ROWS]) {
    for (int n = 0; n < THREAD_ROWS; n += QUAD)
        *reinterpret_cast<float4*>(values + n) =
            slice[(element * GPU_PANEL_ROWS + row_in_panel(thread, n)) / QUAD];
}

// The cosines of a thread's rows of one panel with its rows of the other. While one slice is
// multiplied, the next is on its way through registers.
DEVICE void multiply(const RowMatchKernelArgs& stage, const int (&panels)[2], const int (&threads)[2],
                     float (&cosines)[THREAD_ROWS][THREAD_ROWS]) {
    __shared__ float4 slices[2][2][THREADS];
    int count = stage.depth / ELEMENTS_PER_STEP;
    float4 fetched[2];
    auto fetch = [&](int slice) {
        const float4* quads = reinterpret_cast<const float4*>(stage.units) + threadIdx.x;
        for (int side = 0; side < 2; side++)
            fetched[side] = load_read_only(quads + usize(panels[side] * count + slice) * THREADS);
    };
    fetch(0);
    for (int slice = 0; slice < count; slice++) {
        auto& shared = slices[slice % 2];
        for (int side = 0; side < 2; side++) shared[side][threadIdx.x] = fetched[side];
        __syncthreads();
        if (slice + 1 < count) fetch(slice + 1);
#pragma unroll
        for (int element = 0; element < ELEMENTS_PER_STEP; element++) {
            alignas(float4) float values[2][THREAD_ROWS];
            for (int side = 0; side < 2; side++)
                load_rows(shared[side], element, threads[side], values[side]);
            for (int i = 0; i < THREAD_ROWS; i++)
                for (int j = 0; j < THREAD_ROWS; j++)
                    cosines[i][j] = fmaf(values[0][i], values[1][j], cosines[i][j]);
        }
    }
}

// panels * (panels + 1) / 2 blocks: one for each pair of panels, whose cosines serve the rows of
// both. Neighbours come first, since they often raise the threshold. A block reads 1 KiB per element
// from the cache for 16384 multiply-adds, so arithmetic is the limit.
KERNEL __launch_bounds__(THREADS, 2) similar_compare(CudaFrame frame, RowMatchKernelArgs stage) {
    wait_for_previous_kernel();
    int first = blockIdx.x % stage.panels, apart = blockIdx.x / stage.panels;
    if (is_halted(frame)) return;
    int panels[] = {first, (first + apart) % stage.panels};
    int threads[] = {int(threadIdx.x) / PANEL_THREADS, int(threadIdx.x) % PANEL_THREADS};

    // What a match must beat. A stale value only lets more through to `offer`.
    __shared__ MatchSortKey thresholds[2][GPU_PANEL_ROWS];
    int own_side = threadIdx.x / GPU_PANEL_ROWS, own_row = threadIdx.x % GPU_PANEL_ROWS;
    int row = min((own_side ? panels[1] : panels[0]) * GPU_PANEL_ROWS + own_row, frame.height - 1);
    thresholds[own_side][own_row] = __ldcg(stage.best + (row + 1) * stage.k - 1);

    float cosines[THREAD_ROWS][THREAD_ROWS] = {};
    multiply(stage, panels, threads, cosines);

#pragma unroll
    for (int side = 0; side < 2; side++) {
        if (side == 1 && apart == 0) return;
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) {
            auto cosine = [&](int j) { return side ? cosines[j][i] : cosines[i][j]; };
            float highest = cosine(0);
            for (int j = 1; j < THREAD_ROWS; j++) highest = fmaxf(highest, cosine(j));
            MatchSortKey threshold = thresholds[side][row_in_panel(threads[side], i)];
            if (!(highest >= cosine_of(threshold))) continue;
            int item = panels[side] * GPU_PANEL_ROWS + row_in_panel(threads[side], i);
#pragma unroll
            for (int j = 0; j < THREAD_ROWS; j++) {
                int match = panels[1 - side] * GPU_PANEL_ROWS + row_in_panel(threads[1 - side], j);
                MatchSortKey key = key_of(cosine(j), match);
                if (key > threshold && match != item && !isnan(cosine(j)))
                    offer(stage.best + item * stage.k, stage.k, key);
            }
        }
    }
}

DEVICE int cell_start(int cell, int length) {
    return min(usize(cell) * max(length, THUMBNAIL_SIDE) / THUMBNAIL_SIDE, usize(length));
}

// One warp per cell. Reads the frame once.
KERNEL similar_thumbnail(CudaFrame frame, ThumbnailKernelArgs stage) {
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
