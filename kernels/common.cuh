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
using isize = long long;

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int TILE = 32;
constexpr int PATCH = 16;
constexpr int MAX_REFERENCE_STARS = 256;
constexpr int CELL = 32;
constexpr int TERMS = 10;
constexpr float PI = 3.14159265f;

// Numbers

DEVICE float blank() { return __int_as_float(0x7fc00000); }
DEVICE float finite_or_blank(float value) { return isfinite(value) ? value : blank(); }
DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE float or_zero(float value) { return isnan(value) ? 0 : value; }
DEVICE float square(float value) { return value * value; }
DEVICE float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }
DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

// One instruction each, for a value that is far from the ends of the floats' range.
DEVICE float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
DEVICE float reciprocal_root(float value) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
DEVICE float two_to_the(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// A float's bits, changed so that they sort as the floats do, and the way back.
constexpr u32 SIGN = 0x80000000;
DEVICE u32 to_ordered(float value) {
    u32 bits = __float_as_uint(value);
    return bits & SIGN ? ~bits : bits | SIGN;
}
DEVICE float from_ordered(u32 bits) { return __uint_as_float(bits & SIGN ? bits ^ SIGN : ~bits); }

// src/stages/common/state.rs

struct Anchor {
    int corner[2];
    float variance;
    float shape[PATCH * PATCH];
    float gain[PATCH * PATCH];
    float offset[2][PATCH * PATCH];
    float blur[PATCH * PATCH];
};

struct Bend {
    u32 degree;
    float coefficients[2][TERMS];
};

struct Reference {
    double pose[2];
    u32 reference_stars;
    float star_sigma, transparency, saturation, quantum;
    u32 age;
};

struct Cue {
    Reference reference;
    usize index;
    double moment;
    double hint[2];
    u32 hinted, resume;
    int warm_up;
    u32 hot_pixel_weight;
    float noise_floor;
    Bend distortion_hint;
};

enum Verdict : u32 { REGISTERED, LOST, STALE, BLIND };
enum Pass : u32 { HOT_PIXEL_SCAN_PASS, FILL_HISTORY_PASS, SEARCH_PASS, REBASE_PASS };

struct State {
    Cue params;
    double pose[2];
    float steps[3][2];
    Verdict registration;
    float sky, noise, star_sigma, transparency;
    float usual_noise, usual_transparency;
    u32 peaks;
    Bend distortion;
    float usual_clear;
};

struct Sighting {
    float offset[2];
    float gain, blur;
    u32 in_view;

    DEVICE bool found() const { return gain > 0; }
    DEVICE float if_found(float value) const { return found() ? value : blank(); }
};

struct Detection {
    float x, y, flux, snr;
    float reach[2];

    // Calls `visit(x, y)` for the pixels within `radius` of it. `threads` share them, and this is `thread`.
    template <class Visit>
    DEVICE void for_each_pixel_within(float radius, int width, int height, int thread, int threads,
                                      Visit visit) const {
        auto [rx, ry] = reach;
        int left = ceilf(x - fabsf(rx) - radius), columns = int(x + fabsf(rx) + radius) - left + 1;
        int top = ceilf(y - fabsf(ry) - radius), rows = int(y + fabsf(ry) + radius) - top + 1;
        for (int n = thread; n < columns * rows; n += threads) {
            int u = left + n % columns, v = top + n / columns;
            float dx = u - x, dy = v - y, along = (dx * rx + dy * ry) / (rx * rx + ry * ry);
            along = isnan(along) ? 0 : fminf(fmaxf(along, -1), 1);
            dx -= along * rx, dy -= along * ry;
            if (dx * dx + dy * dy <= radius * radius && u >= 0 && v >= 0 && u < width && v < height)
                visit(u, v);
        }
    }
};

static_assert(sizeof(Anchor) == 5132);
static_assert(sizeof(State) == 336);
static_assert(sizeof(Sighting) == 20);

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

    // In cells from the first one's centre.
    DEVICE float position(int pixel) const { return (pixel - 0.5f * (CELL - 1)) * reciprocal(spacing); }

    DEVICE Between locate(int pixel) const {
        float position = this->position(pixel);
        int before = clamp(int(position), 0, max(cells - 2, 0));
        return {before, min(before + 1, cells - 1), position - before};
    }
};

struct Mesh {
    Axis across, down;
    Cell *measured, *cells, *typical;

    DEVICE int count() const { return across.cells * down.cells; }

    DEVICE Cell cell(int column, int row) const {
        float2 both = __ldg(reinterpret_cast<const float2*>(cells) + (row * across.cells + column));
        return {both.x, both.y};
    }

    // Between the cells that `read(column, row)` gives.
    template <class Read>
    DEVICE Cell at(int x, int y, Read read) const {
        Between column = across.locate(x), row = down.locate(y);
        auto along = [&](int row) { return column.blend(read(column.before, row), read(column.after, row)); };
        return row.blend(along(row.before), along(row.after));
    }

    DEVICE Cell at(int x, int y) const {
        return at(x, y, [&](int column, int row) { return cell(column, row); });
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
        return __ldg(&pixels[clamp(y, 0, height - 1) * width + clamp(x, 0, width - 1)]);
    }

    DEVICE float at_or_blank(int x, int y) const {
        return u32(x) < width && u32(y) < height ? __ldg(&pixels[y * width + x]) : blank();
    }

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
    struct Samples* stored;
    float *source_image, *image, *registration_image;
    Mesh sky;
    const Anchor* reference_stars;
    Sighting* star_matches;
    float* weight;
    u8* mask;
    float* score;
    Mesh scatter;
    Detection* detections;
    struct Cutout* cutouts;
    u32 most_cutouts, listed;

    DEVICE bool halted() const { return state->registration != REGISTERED; }
    DEVICE bool is_distorted() const { return state->distortion.degree > 0; }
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

    DEVICE explicit Tile(int width, int index = blockIdx.x) {
        int across = (width + TILE - 1) / TILE;
        left = index % across * TILE, top = index / across * TILE;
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

// Every lane gets the sum: of the warp, or of the LANES in a row that it is one of.
template <int LANES = WARP, class T>
DEVICE T warp_sum(T value) {
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// Every lane gets the largest; blanks don't count.
DEVICE float warp_max(float value) {
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// Every lane gets the least.
DEVICE double warp_min(double value) {
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = fmin(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// Each lane gets the sum up to and including its own.
template <class T>
DEVICE T warp_running_sum(T value) {
    for (int distance = 1; distance < WARP; distance *= 2) {
        T below = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane() >= distance) value += below;
    }
    return value;
}

// Waits for every thread of a resident launch, and shows each what the others wrote. `arrivals`
// starts at 0. The blocks' shares add up to its top bit, which so flips once per barrier.
DEVICE void grid_barrier(u32* arrivals) {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        u32 before = atomicAdd(arrivals, blockIdx.x == 0 ? SIGN - (gridDim.x - 1) : 1);
        while (!((before ^ *static_cast<volatile u32*>(arrivals)) & SIGN)) continue;
        __threadfence();
    }
    __syncthreads();
}

DEVICE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }

// Replaces each of a thread's values by its sum over the block. Every thread must call it.
template <int N, class T>
DEVICE void block_sums(T (&values)[N]) {
    __shared__ T partial[N][WARP];
    __syncthreads();
    for (int n = 0; n < N; n++) {
        T sum = warp_sum(values[n]);
        if (lane() == 0) partial[n][warp()] = sum;
    }
    __syncthreads();
    for (int n = 0; n < N; n++) values[n] = warp_sum(lane() < blockDim.x / WARP ? partial[n][lane()] : 0);
}
