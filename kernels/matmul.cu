// The product of the frame and a matrix of weights, on either side. Mirrors src/stages/matmul, where
// factor.rs explains lines, terms, panels and marks.
#include "common.cuh"

constexpr int PANEL = 48;
constexpr int WORD = 32;
constexpr int BLOCK_LINES = 128;
static_assert(WORD == TILE);

struct Factor {
    float* values;
    u32* marks;
    int lines, words;

    DEVICE float& value(int line, int term) const {
        return values[(usize(line / PANEL) * words * WORD + term) * PANEL + line % PANEL];
    }

    DEVICE u32& mark(int line, int word) const {
        return marks[(usize(line / PANEL) * words + word) * PANEL + line % PANEL];
    }
};

struct Product {
    Factor left, right;
    const int2* spans;  // for each block of the weights' lines, the words outside which they are 0
    const float* source;
    float* result;
    int terms, weights_are_left;

    DEVICE Factor pixels() const { return weights_are_left ? right : left; }
    DEVICE int2 span(int x, int y) const { return spans[(weights_are_left ? y : x) / BLOCK_LINES]; }
};

// One block per tile of lines across and terms down. Reads and writes 4 bytes per pixel, both along
// rows, by way of shared memory.
KERNEL matmul_pack(CudaFrame frame, Product stage) {
    wait_for_previous_kernel();
    __shared__ float square[TILE][TILE + 1];  // by term, then line
    if (is_halted(frame)) return;
    Factor pixels = stage.pixels();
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
        pixels.value(tile.x, tile.top + n) = or_zero(square[n][lane()]);
        u32 blanks = __ballot_sync(ALL_LANES, isnan(square[lane()][n]));
        if (lane() == 0) pixels.mark(tile.left + n, tile.top / WORD) = blanks;
    }
}

// Lines are moved four at a time.
constexpr int QUAD = 4;
constexpr int BLOCK_QUADS = BLOCK_LINES / QUAD;
// Terms that a block shares at a time: one quad of each factor per thread.
constexpr int SLICE = THREADS / BLOCK_QUADS;
// Lines of each factor that a thread multiplies.
constexpr int OWN_LINES = 8;
// A warp's lanes lie 8 across and 4 down, which makes its reads of shared memory fewest.
constexpr int LANES_ACROSS = 8;
constexpr int LANES_DOWN = WARP / LANES_ACROSS;
constexpr int WARPS_ACROSS = BLOCK_LINES / (LANES_ACROSS * OWN_LINES);
static_assert(THREADS * OWN_LINES * OWN_LINES == BLOCK_LINES * BLOCK_LINES && BLOCK_QUADS == WARP);

using Slice = float4[SLICE][BLOCK_QUADS];

// A factor's way to a thread: from device memory, through shared memory, into registers. Each leg is
// a step ahead of the next, so the arithmetic never waits. LANES of a warp lie along its lines.
template <int LANES>
struct Feed {
    const float* next;
    int first;  // of the thread's quads in a slice
    float4 fetched;
    float values[2][OWN_LINES];  // of an even term and an odd one

    DEVICE Feed(const Factor& factor, int line, int term, int warp_along, int lane_along)
        : next(&factor.value(line + lane() * QUAD, term + warp())),
          first(warp_along * LANES * OWN_LINES / QUAD + lane_along) {}

    DEVICE void fetch() {
        fetched = load_read_only(reinterpret_cast<const float4*>(next));
        next += SLICE * PANEL;
    }

    DEVICE void share(Slice& slice) const { slice[warp()][lane()] = fetched; }

    DEVICE void read(const Slice& slice, int term) {
        for (int n = 0; n < OWN_LINES; n += QUAD) {
            float4 quad = slice[term][first + n / QUAD * LANES];
            float* own = values[term & 1] + n;
            own[0] = quad.x, own[1] = quad.y, own[2] = quad.z, own[3] = quad.w;
        }
    }

    // Where the thread's line `n` is in the block.
    DEVICE int line(int n) const { return (first + n / QUAD * LANES) * QUAD + n % QUAD; }
};

using Sums = float[OWN_LINES][OWN_LINES];

DEVICE void add_products(Sums& sums, const float* left, const float* right) {
#pragma unroll
    for (int j = 0; j < OWN_LINES; j++) {
#pragma unroll
        for (int n = 0; n < OWN_LINES; n++) {
            // To and fro, so that each product shares a register with the last.
            int i = j & 1 ? OWN_LINES - 1 - n : n;
            sums[j][i] += left[j] * right[i];
        }
    }
}

// One block per square of BLOCK_LINES of the result. It reads 1 KiB per term and makes 16,384
// multiply-adds of it, so arithmetic sets its speed.
KERNEL __launch_bounds__(THREADS, 2) matmul_multiply(CudaFrame frame, Product stage) {
    wait_for_previous_kernel();
    __shared__ Slice lefts[2], rights[2];
    if (is_halted(frame)) return;
    int across = (stage.right.lines + BLOCK_LINES - 1) / BLOCK_LINES;
    int row = blockIdx.x / across * BLOCK_LINES, column = blockIdx.x % across * BLOCK_LINES;
    int2 span = stage.span(column, row);
    Feed<LANES_DOWN> left(stage.left, row, span.x * WORD, warp() / WARPS_ACROSS, lane() / LANES_ACROSS);
    Feed<LANES_ACROSS> right(stage.right, column, span.x * WORD, warp() % WARPS_ACROSS,
                             lane() % LANES_ACROSS);

    int turn = 1;
    auto fetch = [&] { left.fetch(), right.fetch(); };
    auto read = [&](int term) { left.read(lefts[turn], term), right.read(rights[turn], term); };
    auto share = [&] {
        turn ^= 1;
        left.share(lefts[turn]), right.share(rights[turn]);
        __syncthreads();
    };
    Sums sums = {};
    fetch(), share(), read(0);
#pragma unroll 1
    for (int slices = (span.y - span.x) * (WORD / SLICE); slices > 0; slices--) {
        fetch();
#pragma unroll
        for (int term = 0; term < SLICE; term++) {
            if (term == SLICE - 1) share();
            read((term + 1) % SLICE);
            add_products(sums, left.values[term & 1], right.values[term & 1]);
        }
    }
#pragma unroll
    for (int j = 0; j < OWN_LINES; j++) {
#pragma unroll
        for (int i = 0; i < OWN_LINES; i++) {
            int x = column + right.line(i), y = row + left.line(j);
            if (x < stage.right.lines && y < stage.left.lines)
                stage.result[y * stage.right.lines + x] = finite_or_blank(sums[j][i]);
        }
    }
}

// One block per tile of the result. Unless a blank can reach the tile, it reads only a bit per term
// of the tile's lines of pixels.
KERNEL matmul_spread_blanks(CudaFrame frame, Product stage) {
    wait_for_previous_kernel();
    if (is_halted(frame)) return;
    Tile tile(stage.right.lines);
    int2 span = stage.span(tile.left, tile.top);
    int line = (stage.weights_are_left ? tile.left : tile.top) + lane();
    u32 blanks = 0;
    for (int word = span.x + warp(); word < span.y; word += WARPS) blanks |= stage.pixels().mark(line, word);
    if (!__syncthreads_or(blanks)) return;

    u32 met[STRIP] = {};
#pragma unroll 1
    for (int word = span.x; word < span.y; word++) {
        u32 column = stage.right.mark(tile.x, word);
        for (int j = 0; j < STRIP; j++) met[j] |= column & stage.left.mark(tile.y + j, word);
    }
    // The padding has no marks, so this stays within the result.
    for (int j = 0; j < STRIP; j++) {
        if (met[j]) stage.result[(tile.y + j) * stage.right.lines + tile.x] = blank();
    }
}
