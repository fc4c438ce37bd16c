// The product of the frame and a matrix of weights, on either side. See src/stages/ops/matmul, where
// factor.rs explains lines, terms, panels and masks.
#include "common.cuh"
#include "generated/matmul.cuh"
#include "generated/matmul_factor.cuh"

static_assert(WORD_TERMS == TILE);

DEVICE float& value_at(const CudaFactor& factor, int line, int term) {
    return factor.values[(usize(line / PANEL_LINES) * factor.words * WORD_TERMS + term) * PANEL_LINES +
                         line % PANEL_LINES];
}

DEVICE u32& mask_at(const CudaFactor& factor, int line, int word) {
    return factor.masks[(usize(line / PANEL_LINES) * factor.words + word) * PANEL_LINES + line % PANEL_LINES];
}

DEVICE CudaFactor pixel_factor(const CudaProduct& stage) {
    return stage.weights_are_left ? stage.right : stage.left;
}
DEVICE int2 span_at(const CudaProduct& stage, int x, int y) {
    return stage.spans[(stage.weights_are_left ? y : x) / BLOCK_LINES];
}

// One block per tile of lines across and terms down. Reads and writes 4 bytes per pixel, both along
// rows, by way of shared memory.
KERNEL matmul_pack(CudaFrame frame, CudaProduct stage) {
    wait_for_previous_kernel();
    __shared__ float square[TILE][TILE + 1];  // by term, then line
    if (is_halted(frame)) return;
    CudaFactor pixels = pixel_factor(stage);
    Tile tile(pixels.lines);
    bool lines_are_rows = !stage.weights_are_left;
    for (int j = 0; j < STRIP; j++) {
        int row = warp() * STRIP + j;
        int down = lines_are_rows ? lane() : row, across = lines_are_rows ? row : lane();
        int term = tile.top + down, line = tile.left + across;
        bool inside = term < stage.terms && line < pixels.lines;
        square[down][across] =
            inside ? stage.source[lines_are_rows ? line * stage.terms + term : term * pixels.lines + line]
                   : 0;
    }
    __syncthreads();
    for (int j = 0; j < STRIP; j++) {
        int n = warp() * STRIP + j;
        value_at(pixels, tile.x, tile.top + n) = or_zero(square[n][lane()]);
        u32 blanks = __ballot_sync(ALL_LANES, isnan(square[lane()][n]));
        if (lane() == 0) mask_at(pixels, tile.left + n, tile.top / WORD_TERMS) = blanks;
    }
}

// Lines are moved four at a time.
constexpr int QUAD = 4;
constexpr int BLOCK_QUADS = BLOCK_LINES / QUAD;
// Terms that a block shares at a time: one quad of each factor per thread.
constexpr int SLICE_TERMS = THREADS / BLOCK_QUADS;
// Lines of each factor that a thread multiplies.
constexpr int THREAD_LINES = 8;
// A warp's lanes lie 8 across and 4 down, which makes its reads of shared memory fewest.
constexpr int LANES_ACROSS = 8;
constexpr int LANES_DOWN = WARP / LANES_ACROSS;
constexpr int WARPS_ACROSS = BLOCK_LINES / (LANES_ACROSS * THREAD_LINES);
static_assert(THREADS * THREAD_LINES * THREAD_LINES == BLOCK_LINES * BLOCK_LINES && BLOCK_QUADS == WARP);

using Slice = float4[SLICE_TERMS][BLOCK_QUADS];

// Loads a factor for a thread: from device memory, through shared memory, into registers. Each of these is
// a step ahead of the next, so the arithmetic never waits. LANES of a warp lie along its lines.
template <int LANES>
struct FactorLoader {
    const float* next;
    int first;  // of the thread's quads in a slice
    float4 fetched;
    float values[2][THREAD_LINES];  // of an even term and an odd one

    DEVICE FactorLoader(const CudaFactor& factor, int line, int term, int warp_along, int lane_along)
        : next(&value_at(factor, line + lane() * QUAD, term + warp())),
          first(warp_along * LANES * THREAD_LINES / QUAD + lane_along) {}

    DEVICE void fetch() {
        fetched = load_read_only(reinterpret_cast<const float4*>(next));
        next += SLICE_TERMS * PANEL_LINES;
    }

    DEVICE void share(Slice& slice) const { slice[warp()][lane()] = fetched; }

    DEVICE void read(const Slice& slice, int term) {
        for (int n = 0; n < THREAD_LINES; n += QUAD) {
            float4 quad = slice[term][first + n / QUAD * LANES];
            float* own = values[term & 1] + n;
            own[0] = quad.x, own[1] = quad.y, own[2] = quad.z, own[3] = quad.w;
        }
    }

    // Where the thread's line `n` is in the block.
    DEVICE int line(int n) const { return (first + n / QUAD * LANES) * QUAD + n % QUAD; }
};

using Sums = float[THREAD_LINES][THREAD_LINES];

DEVICE void add_products(Sums& sums, const float* left, const float* right) {
#pragma unroll
    for (int j = 0; j < THREAD_LINES; j++) {
#pragma unroll
        for (int n = 0; n < THREAD_LINES; n++) {
            // Back and forth, so that each product shares a register with the last.
            int i = j & 1 ? THREAD_LINES - 1 - n : n;
            sums[j][i] += left[j] * right[i];
        }
    }
}

// One block per square of BLOCK_LINES of the result. It reads 1 KiB per term and makes 16,384
// multiply-adds of it, so arithmetic sets its speed.
KERNEL __launch_bounds__(THREADS, 2) matmul_multiply(CudaFrame frame, CudaProduct stage) {
    wait_for_previous_kernel();
    __shared__ Slice lefts[2], rights[2];
    if (is_halted(frame)) return;
    int across = (stage.right.lines + BLOCK_LINES - 1) / BLOCK_LINES;
    int row = blockIdx.x / across * BLOCK_LINES, column = blockIdx.x % across * BLOCK_LINES;
    int2 span = span_at(stage, column, row);
    FactorLoader<LANES_DOWN> left(stage.left, row, span.x * WORD_TERMS, warp() / WARPS_ACROSS,
                                  lane() / LANES_ACROSS);
    FactorLoader<LANES_ACROSS> right(stage.right, column, span.x * WORD_TERMS, warp() % WARPS_ACROSS,
                                     lane() % LANES_ACROSS);

    int buffer = 1;
    auto fetch = [&] { left.fetch(), right.fetch(); };
    auto read = [&](int term) { left.read(lefts[buffer], term), right.read(rights[buffer], term); };
    auto share = [&] {
        buffer ^= 1;
        left.share(lefts[buffer]), right.share(rights[buffer]);
        __syncthreads();
    };
    Sums sums = {};
    fetch(), share(), read(0);
#pragma unroll 1
    for (int slices = (span.y - span.x) * (WORD_TERMS / SLICE_TERMS); slices > 0; slices--) {
        fetch();
#pragma unroll
        for (int term = 0; term < SLICE_TERMS; term++) {
            if (term == SLICE_TERMS - 1) share();
            read((term + 1) % SLICE_TERMS);
            add_products(sums, left.values[term & 1], right.values[term & 1]);
        }
    }
#pragma unroll
    for (int j = 0; j < THREAD_LINES; j++) {
#pragma unroll
        for (int i = 0; i < THREAD_LINES; i++) {
            int x = column + right.line(i), y = row + left.line(j);
            if (x < stage.right.lines && y < stage.left.lines)
                stage.result[y * stage.right.lines + x] = finite_or_blank(sums[j][i]);
        }
    }
}

// One block per tile of the result. Unless a blank can reach the tile, it reads only a bit per term
// of the tile's lines of pixels.
KERNEL matmul_spread_blanks(CudaFrame frame, CudaProduct stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    Tile tile(stage.right.lines);
    int2 span = span_at(stage, tile.left, tile.top);
    int line = (stage.weights_are_left ? tile.left : tile.top) + lane();
    u32 blanks = 0;
    for (int word = span.x + warp(); word < span.y; word += WARPS)
        blanks |= mask_at(pixel_factor(stage), line, word);
    if (!__syncthreads_or(blanks)) return;

    u32 common_bits[STRIP] = {};
#pragma unroll 1
    for (int word = span.x; word < span.y; word++) {
        u32 column = mask_at(stage.right, tile.x, word);
        for (int j = 0; j < STRIP; j++) common_bits[j] |= column & mask_at(stage.left, tile.y + j, word);
    }
    // The padding has no mask bits, so this stays within the result.
    for (int j = 0; j < STRIP; j++) {
        if (common_bits[j]) stage.result[(tile.y + j) * stage.right.lines + tile.x] = blank();
    }
}
