// What every kernel shares: the frame, its state, and small tools.
//
// Each kernel has a counterpart on the CPU under src/stages, where its mathematics is explained. The
// structs, enums and constants that both use are declared in Rust, and come here through generated/. Sums
// run in a fixed order, with no floating-point atomics, so that a run repeats bit for bit.
#pragma once
#include "generated/frame.cuh"
#include "generated/launch.cuh"
#include "generated/pass.cuh"
#include "generated/pose.cuh"

constexpr u32 ALL_LANES = 0xffffffff;
constexpr int WARPS = THREADS / WARP;
constexpr float PI = 3.14159265f;

// From Hopper on, a kernel may be started while the one before it still runs. Every kernel calls this
// first, which scripts/ptx.py checks.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's blocks take their places and wait there, before other streams' blocks fill the GPU.
// That pays only after a kernel that leaves most of the GPU idle.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Loads what no thread of this kernel writes, like `__ldg`. On Hopper the load must be coherent, since the
// driver's compiler may move one that is not ahead of the wait.
#if __CUDA_ARCH__ >= 900
#define READ_ONLY_LOAD "ld.global"
#else
#define READ_ONLY_LOAD "ld.global.nc"
#endif
DEVICE u8 load_read_only(const u8* from) {
    u32 value;
    asm volatile(READ_ONLY_LOAD ".u8 %0, [%1];" : "=r"(value) : "l"(from));
    return value;
}
DEVICE u32 load_read_only(const u32* from) {
    u32 value;
    asm volatile(READ_ONLY_LOAD ".u32 %0, [%1];" : "=r"(value) : "l"(from));
    return value;
}
DEVICE int load_read_only(const int* from) {
    int value;
    asm volatile(READ_ONLY_LOAD ".s32 %0, [%1];" : "=r"(value) : "l"(from));
    return value;
}
DEVICE float load_read_only(const float* from) {
    float value;
    asm volatile(READ_ONLY_LOAD ".f32 %0, [%1];" : "=f"(value) : "l"(from));
    return value;
}
DEVICE float2 load_read_only(const float2* from) {
    float2 v;
    asm volatile(READ_ONLY_LOAD ".v2.f32 {%0,%1}, [%2];" : "=f"(v.x), "=f"(v.y) : "l"(from));
    return v;
}
DEVICE float4 load_read_only(const float4* from) {
    float4 v;
    asm volatile(READ_ONLY_LOAD ".v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "l"(from));
    return v;
}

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

// Stars and detections

DEVICE bool is_found(const StarMatch& star) { return star.gain > 0; }
DEVICE float if_found(const StarMatch& star, float value) { return is_found(star) ? value : blank(); }

// Calls `visit(x, y)` for the pixels within `radius` of a detection. `threads` share them, and this is
// `thread`.
template <class Visit>
DEVICE void for_each_pixel_within(const Detection& detection, float radius, int width, int height, int thread,
                                  int threads, Visit visit) {
    const float &x = detection.x, &y = detection.y;
    auto [rx, ry] = detection.reach;
    int left = ceilf(x - fabsf(rx) - radius), columns = int(x + fabsf(rx) + radius) - left + 1;
    int top = ceilf(y - fabsf(ry) - radius), rows = int(y + fabsf(ry) + radius) - top + 1;
    for (int n = thread; n < columns * rows; n += threads) {
        int u = left + n % columns, v = top + n / columns;
        float dx = u - x, dy = v - y, along = (dx * rx + dy * ry) / (rx * rx + ry * ry);
        along = isnan(along) ? 0 : fminf(fmaxf(along, -1), 1);
        dx -= along * rx, dy -= along * ry;
        if (dx * dx + dy * dy <= radius * radius && u >= 0 && v >= 0 && u < width && v < height) visit(u, v);
    }
}

// Meshes

// A place between two cells' centres.
struct CellInterpolation {
    int before, after;
    float share;

    DEVICE MeshCell blend(MeshCell a, MeshCell b) const {
        return {a.level + clamp(share, -LEVEL_EXTRAPOLATION, 1 + LEVEL_EXTRAPOLATION) * (b.level - a.level),
                a.noise + clamp(share, 0.f, 1.f) * (b.noise - a.noise)};
    }
};

// Unfused, so that a tie rounds as it does on the CPU.
DEVICE int first_pixel(const MeshAxis& axis, int cell) { return __fmul_rn(cell, axis.spacing) + 0.5f; }

DEVICE CellInterpolation locate(const MeshAxis& axis, int pixel) {
    float position = (pixel - 0.5f * (MESH_CELL_SIDE - 1)) * reciprocal(axis.spacing);
    int before = clamp(int(position), 0, max(axis.cells - 2, 0));
    return {before, min(before + 1, axis.cells - 1), position - before};
}

DEVICE int cell_count(const CudaMesh& mesh) { return mesh.across.cells * mesh.down.cells; }

DEVICE MeshCell mesh_cell(const CudaMesh& mesh, int column, int row) {
    float2 both =
        load_read_only(reinterpret_cast<const float2*>(mesh.cells) + (row * mesh.across.cells + column));
    return {both.x, both.y};
}

// Interpolates to a pixel between the cells that `read(column, row)` gives.
template <class Read>
DEVICE MeshCell mesh_at(const CudaMesh& mesh, int x, int y, Read read) {
    CellInterpolation column = locate(mesh.across, x), row = locate(mesh.down, y);
    auto along = [&](int row) { return column.blend(read(column.before, row), read(column.after, row)); };
    return row.blend(along(row.before), along(row.after));
}

DEVICE MeshCell mesh_at(const CudaMesh& mesh, int x, int y) {
    return mesh_at(mesh, x, y, [&](int column, int row) { return mesh_cell(mesh, column, row); });
}

// Images

// An image that no thread of this kernel writes. Beyond its edges it repeats the nearest pixel.
struct ImageView {
    const float* pixels;
    int width, height;

    DEVICE bool holds(int left, int top, int side = 1) const {
        return left >= 0 && top >= 0 && left <= width - side && top <= height - side;
    }

    DEVICE float at(int x, int y) const {
        return load_read_only(&pixels[clamp(y, 0, height - 1) * width + clamp(x, 0, width - 1)]);
    }

    DEVICE float at_or_blank(int x, int y) const {
        return u32(x) < width && u32(y) < height ? load_read_only(&pixels[y * width + x]) : blank();
    }

    // A pixel's value as its neighbours predict it.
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

DEVICE ImageView image_view(const CudaFrame& frame, const float* pixels) {
    return {pixels, frame.width, frame.height};
}
DEVICE bool is_halted(const CudaFrame& frame) {
    return frame.state->registration != RegistrationStatus::REGISTERED;
}
DEVICE bool has_distortion(const CudaFrame& frame) { return frame.state->distortion.degree > 0; }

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
