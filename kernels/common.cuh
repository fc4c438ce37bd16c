// What every kernel shares: the frame, the state that steers it, and small tools.
//
// Each kernel mirrors CPU code under src/stages, where its mathematics is explained. A constant
// has the same name on both sides, and a test holds the two values equal. Sums run in a fixed
// order, with no floating-point atomics, so that a run repeats bit for bit.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using usize = unsigned long long;

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr int THREADS = 256;
constexpr int TILE = 32;
constexpr int PATCH = 16;
constexpr int MAX_ANCHORS = 256;
constexpr int CELL = 32;
constexpr float PI = 3.14159265f;

// src/stages/common/state.rs

struct Anchor {
    int corner[2];
    float variance;
    float shape[PATCH * PATCH];
    float gain[PATCH * PATCH];
    float offset[2][PATCH * PATCH];
    float blur[PATCH * PATCH];
};

struct Reference {
    double pose[2];
    u32 anchors;
    float star_sigma, transparency, saturation, quantum;
    u32 age;
};

struct Cue {
    Reference reference;
    double hint[2];
    u32 hinted, resume;
    int opening;
    u32 lesson;
    float noise_floor;
    u32 padding;
};

enum Verdict : u32 { CLEAR, LOST, STALE };

struct State {
    Cue cue;
    double pose[2];
    float steps[3][2];
    Verdict verdict;
    float sky, noise, star_sigma, transparency;
    u32 peaks;
};

struct Sighting {
    float offset[2];
    float gain, blur;
    u32 in_view;

    DEVICE bool found() const { return gain > 0; }
};

struct Detection {
    float x, y, flux, snr;
    float reach[2];
};

static_assert(sizeof(Anchor) == 5132);
static_assert(sizeof(State) == 144);
static_assert(sizeof(Sighting) == 20);

// Numbers

DEVICE float blank() { return __int_as_float(0x7fc00000); }
DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE float or_zero(float value) { return isnan(value) ? 0 : value; }
DEVICE float square(float value) { return value * value; }
DEVICE float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }
DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

// src/stages/common/mesh.rs

struct __align__(8) Cell {
    float level, noise;
};

// A place between two cells' centres.
struct Between {
    int before, after;
    float share;

    DEVICE Cell blend(Cell a, Cell b) const {
        return {a.level + clamp(share, -0.5f, 1.5f) * (b.level - a.level),
                a.noise + clamp(share, 0.f, 1.f) * (b.noise - a.noise)};
    }
};

struct Axis {
    int cells;
    float spacing;

    // Unfused, so that a tie rounds as it does on the CPU.
    DEVICE int first_pixel(int cell) const { return __fmul_rn(cell, spacing) + 0.5f; }

    DEVICE Between locate(int pixel) const {
        float position = __fdividef(pixel - 0.5f * (CELL - 1), spacing);
        int before = clamp(int(position), 0, max(cells - 2, 0));
        return {before, min(before + 1, cells - 1), position - before};
    }
};

struct Mesh {
    Axis across, down;
    Cell *measured, *cells, *typical;

    DEVICE Cell at(int x, int y) const {
        Between column = across.locate(x), row = down.locate(y);
        const float2* grid = reinterpret_cast<const float2*>(cells);
        auto cell = [&](int i, int j) {
            float2 pair = __ldg(grid + j * across.cells + i);
            return Cell{pair.x, pair.y};
        };
        auto along = [&](int j) { return column.blend(cell(column.before, j), cell(column.after, j)); };
        return row.blend(along(row.before), along(row.after));
    }
};

// src/stages/common/plane.rs

// An image that no thread of this kernel writes. Beyond its edges it repeats the nearest pixel.
struct Plane {
    const float* pixels;
    int width, height;

    DEVICE bool holds(int left, int top, int side = 1) const {
        return left >= 0 && top >= 0 && left <= width - side && top <= height - side;
    }

    DEVICE float at(int x, int y) const {
        return __ldg(pixels + clamp(y, 0, height - 1) * width + clamp(x, 0, width - 1));
    }

    DEVICE float at_or_blank(int x, int y) const { return holds(x, y) ? __ldg(pixels + y * width + x) : blank(); }

    // What a pixel's neighbours say that it should be.
    DEVICE float estimate(int x, int y) const {
        float sides[] = {at(x, y - 1), at(x - 1, y), at(x + 1, y), at(x, y + 1)};
        float corners = at(x - 1, y - 1) + at(x + 1, y - 1) + at(x - 1, y + 1) + at(x + 1, y + 1);
        float curved = 0.5f * (sides[0] + sides[1] + sides[2] + sides[3]) - 0.25f * corners;
        float sum = 0, known = 0;
        for (float side : sides) sum += or_zero(side), known += !isnan(side);
        return isnan(curved) ? sum / known : curved;
    }

    DEVICE float patched(int x, int y) const {
        float value = at(x, y);
        return isnan(value) ? estimate(x, y) : value;
    }
};

// src/stages/common/workspace.rs

struct Frame {
    int width, height;
    State* state;
    float *image, *guide_image;
    Mesh sky;
    const Anchor* anchors;
    Sighting* sightings;
    float* weight;
    u8* mask;
    Detection* detections;

    DEVICE bool halted() const { return state->verdict != CLEAR; }
    DEVICE Plane plane(const float* pixels) const { return {pixels, width, height}; }
};

// Threads

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }
DEVICE int global_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Rows of a tile that one thread takes. Their loads are independent, so they are in flight together.
constexpr int STRIP = TILE * TILE / THREADS;

// In a tiled kernel, a block covers a square of pixels and each thread a strip of one column of it.
struct Tile {
    int left, top;  // of the block
    int x, y;       // of this thread's first pixel

    DEVICE explicit Tile(int width) {
        int across = (width + TILE - 1) / TILE;
        left = blockIdx.x % across * TILE, top = blockIdx.x / across * TILE;
        x = left + lane(), y = top + warp() * STRIP;
    }
};

// Calls `visit(i, j)` once for each place of a SIDE x SIDE square, shared among a block's threads.
template <int SIDE, class Visit>
DEVICE void for_each_in_square(Visit visit) {
#pragma unroll
    for (int round = 0; round < (SIDE * SIDE + THREADS - 1) / THREADS; round++) {
        int index = round * THREADS + threadIdx.x;
        if (index < SIDE * SIDE) visit(index % SIDE, index / SIDE);
    }
}

// Every lane gets the sum.
template <class T>
DEVICE T warp_sum(T value) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// Replaces each of a thread's values by its sum over the block. Every thread must call it.
template <int N>
DEVICE void block_sums(float (&values)[N]) {
    __shared__ float partial[N][WARP];
    __syncthreads();
    for (int n = 0; n < N; n++) {
        float sum = warp_sum(values[n]);
        if (lane() == 0) partial[n][warp()] = sum;
    }
    __syncthreads();
    for (int n = 0; n < N; n++) values[n] = warp_sum(lane() < blockDim.x / WARP ? partial[n][lane()] : 0);
}

// The median of the values that the first `count` of THREADS threads hold, blanks aside: the upper
// one of an even number, or blank. Every thread must call it, and gets the result.
DEVICE float block_median(float value, int count) {
    __shared__ __align__(16) float values[THREADS];
    __shared__ float median;
    int me = threadIdx.x;
    if (me >= count) value = blank();
    __syncthreads();
    values[me] = value;
    int known = __syncthreads_count(!isnan(value)), below = 0;
    if (!isnan(value)) {
#pragma unroll 4
        for (int other = 0; other < count; other += 4) {
            float4 four = *reinterpret_cast<float4*>(values + other);
            auto precedes = [&](float theirs, int index) { return theirs < value || (theirs == value && index < me); };
            below += precedes(four.x, other) + precedes(four.y, other + 1) + precedes(four.z, other + 2) +
                     precedes(four.w, other + 3);
        }
        if (below == known / 2) median = value;
    }
    __syncthreads();
    return known > 0 ? median : blank();
}

// Solves `n` symmetric positive-definite equations in shared memory, each a row of n + 1 numbers,
// and leaves the solution in the last column. False when they are singular. Every thread must call it.
DEVICE bool solve(double* rows, int n) {
    int stride = n + 1;
    for (int step = 0; step < n; step++) {
        __syncthreads();
        double pivot = rows[step * stride + step];
        if (!(pivot > 0)) return false;
        double inverse = __drcp_rn(pivot);
        // Neither the pivot's row nor its column is written, so one barrier per step is enough.
        for (int i = warp(); i < n; i += blockDim.x / WARP) {
            if (i == step) continue;
            double factor = rows[i * stride + step] * inverse;
            for (int j = step + 1 + lane(); j <= n; j += WARP) rows[i * stride + j] -= factor * rows[step * stride + j];
        }
    }
    __syncthreads();
    bool finite = true;
    if (threadIdx.x < n) {
        double* row = rows + threadIdx.x * stride;
        row[n] /= row[threadIdx.x];
        finite = isfinite(row[n]);
    }
    return __syncthreads_and(finite);
}
